"""Runs the user's training step on the side, and leaves no trace of it."""

import inspect
import io
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.gradients import gradients_replaced
from lightning_cmi._base.interrupts import interruptible, interrupts_held
from lightning_cmi._base.tensors import filled
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._data.collator import Collator
from lightning_cmi._lightning import internals
from lightning_cmi._lightning.namespaces import Callback, classes, overrides
from lightning_cmi._lightning.patches import patched
from lightning_cmi._lightning.problems import moved_weights
from lightning_cmi._lightning.unoptimized import Unoptimized
from lightning_cmi._measure.step import MicroBatch
from lightning_cmi._state.modes import TorchModes
from lightning_cmi._state.randomness import Streams
from lightning_cmi._state.snapshot import Snapshot

_TRAINER_PARTS = ("Trainer", "loggers.Logger", "strategies.Strategy", "plugins.Precision")
#: What a module may refer to, but is no part of its state.
NOT_STATE = (
    *(kind for name in _TRAINER_PARTS for kind in classes(name)),
    Callback,
    DataLoader,
    Dataset,
    Optimizer,
)
_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)
_COLLECTIVES = [
    name
    for name in dir(dist)
    if name.startswith(("all_", "broadcast", "gather", "scatter", "reduce", "barrier"))
    and name != "reduce_op"
]


@dataclass(frozen=True)
class Context:
    """How a real micro-batch came about: the module's state before it, and the random state at each stage."""

    collator: Collator
    batch_index: int = 0
    arguments: tuple[Any, ...] = ()  # of ``training_step``, after the batch
    state: Snapshot | None = None
    at_collate: list[Any] | None = None
    at_transfer: list[Any] | None = None
    at_start: list[Any] | None = None
    at_step: list[Any] | None = None


def loss_of(output: Any) -> Tensor | None:
    """The loss in whatever ``training_step`` returned."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) else None


def moved_since(params: Sequence[Tensor], versions: Sequence[int]) -> list[Tensor]:
    """The parameters that have been written to since they had these versions."""
    return [p for p, version in zip(params, versions, strict=True) if p._version != version]


class LightningRunner:
    """The engines' view of a Trainer and its module. Use it only inside ``isolated``."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.module = trainer, trainer.lightning_module
        plugin = trainer.precision_plugin
        self._convert_input = partial(
            type(plugin).convert_input, plugin
        )  # not the recorder's wrapper
        owners = (self.module, trainer.datamodule)
        self.transforms_batches = any(
            overrides(owner, hook) for owner in owners for hook in _TRANSFER_HOOKS
        )
        self.has_start_hook = overrides(self.module, "on_train_batch_start")
        self.collator = Collator(
            trainer.train_dataloader.collate_fn, trainer.train_dataloader.dataset
        )
        self.streams = Streams(self.snapshot().generators, self.module.device)
        self._silenced = [
            (module, _silencers(module, trainer.world_size)) for module in self.module.modules()
        ]
        self._silenced = [
            (module, attributes) for module, attributes in self._silenced if attributes
        ]
        self.scale: Tensor | float = 1.0
        self._frozen_moved: dict[tuple[int, ...], tuple[Sequence[Tensor], Tensor]] = {}
        self.unoptimized = Unoptimized(self.module, trainer.optimizers[0])

    @property
    def weight(self) -> float:
        return 1 / (self._trainer.accumulate_grad_batches * self._trainer.world_size)

    def context(self, batch_index: int) -> Context:
        """For a batch that is made on the side alone, from the module's current state."""
        takes_index = len(inspect.signature(self.module.training_step).parameters) > 1
        return Context(self.collator, batch_index, (batch_index,) * takes_index)

    def real_scale(self) -> Tensor | float:
        """What a GradScaler multiplies the real loss by."""
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return 1.0 if scaler is None else scaler.scale(torch.ones((), device=self.module.device))

    def snapshot(self) -> Snapshot:
        """The state of the module, and of what else a training step may touch."""
        trainer = self._trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        others = [
            trainer.datamodule if self.transforms_batches else None,
            self.collator.collate_fn,
            *schedulers,
        ]
        return Snapshot([self.module], NOT_STATE).extend(
            [*others, *trainer.optimizers[0].param_groups]
        )

    @contextmanager
    def isolated(self, *, copy_weights: bool) -> Iterator[None]:
        """Undo, afterwards, whatever the side passes did. ``copy_weights`` also keeps a copy of the parameters.

        Inside, Ctrl-C waits until the user's ``training_step`` next runs, or else until the end.
        """
        trainer, params, scale = self._trainer, list(self.module.parameters()), self.real_scale()
        # A GradScaler keeps the real pass just below overflow. A twin's gradient needs room above it.
        self.scale = (
            scale if isinstance(scale, float) else torch.maximum(scale / 16, scale.clamp_max(1))
        )
        with interrupts_held(), UndoStack() as undo:
            undo.callback(TorchModes.current(self.module.device).restore)
            # The training step may call `zero_grad` or `backward` itself.
            undo.enter_context(gradients_replaced(params, [None] * len(params)))
            undo.callback(self.streams.load, self.streams.save())
            state = self.snapshot()
            undo.callback(state.restore)
            state.shield_iterators()
            self._silence()
            undo.enter_context(internals.loggers_muted(trainer))
            undo.enter_context(patched(trainer, should_stop=trainer.should_stop))
            undo.enter_context(patched(sys, stdout=io.StringIO()))
            if trainer.world_size > 1:
                undo.enter_context(patched(dist, **_REFUSED_COLLECTIVES))
            torch.set_grad_enabled(True)
            with self._weights_watched(params, keep_copy=copy_weights):
                yield

    @contextmanager
    def _weights_watched(self, params: list[Tensor], *, keep_copy: bool) -> Iterator[None]:
        """Refuse a step that writes to the parameters. With a copy, they are also put back."""
        versions = [p._version for p in params]
        copies = [(p, p.detach().clone()) for p in params if keep_copy]
        frozen = [p for p in params if not p.requires_grad and p.is_floating_point()]
        sizes = _sizes(frozen)
        moved: list[Tensor] = []

        def find_moved() -> None:
            moved.extend(moved_since(params, versions))
            for param, saved in copies:
                if not torch.allclose(param, saved, rtol=0, atol=0, equal_nan=True):
                    param.data.copy_(saved)
                    moved.append(param)
            if frozen and not moved:  # an average kept through `.data` moves no version counter
                _, earlier = self._frozen_moved.get(key := tuple(map(id, frozen)), (None, False))
                self._frozen_moved[key] = frozen, ((_sizes(frozen) - sizes).abs() > 0) | earlier

        try:
            with UndoStack() as undo:
                undo.callback(find_moved)
                yield
        finally:
            if moved:
                raise UnsupportedSetupError(moved_weights(self.module, moved))

    def problem(self) -> str | None:
        """Wait for the device, and say if a parameter has moved without noise."""
        moved = [
            p
            for params, flags in self._frozen_moved.values()
            for p in compress(params, flags.tolist())
        ]
        return moved_weights(self.module, moved) if moved else self.unoptimized.problem()

    def collate(self, micro: MicroBatch, examples: Sequence[Any]) -> Any:
        return micro.context.collator(examples, micro.context.at_collate)

    def make_batch(self, micro: MicroBatch, examples: Sequence[Any], rewind: bool = True) -> Any:
        context: Context = micro.context
        if rewind and context.state is not None:
            context.state.restore()
            context.state.shield_iterators()
            self._silence()
        batch = self.collate(micro, examples)
        self._load(context.at_transfer)
        batch = internals.before_transfer(self.module, self._convert_input(batch))
        batch = self._trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        if self.has_start_hook:
            self._load(context.at_start)
            self.module.on_train_batch_start(batch, context.batch_index)
        return batch

    def loss(self, micro: MicroBatch, batch: Any) -> Tensor | None:
        self._load(micro.context.at_step)
        with self._trainer.precision_plugin.train_step_context(), interruptible():
            loss = loss_of(self.module.training_step(batch, *micro.context.arguments))
        return loss if loss is None or self.weight == 1 else loss * self.weight

    def edit_gradient(self, params: list[Tensor], raw: list[Tensor]) -> list[Tensor]:
        trainer = self._trainer
        with gradients_replaced(params, [grad.clone() for grad in raw]):
            self.module.on_after_backward()
            self.module.on_before_optimizer_step(trainer.optimizers[0])
            self.module.configure_gradient_clipping(
                trainer.optimizers[0],
                gradient_clip_val=trainer.gradient_clip_val,
                gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            )
            return filled(params, [p.grad for p in params])

    def _load(self, state: list[Any] | None) -> None:
        if state is not None:
            self.streams.load(state)

    def _silence(self) -> None:
        """Restoring a snapshot undoes this."""
        for module, attributes in self._silenced:
            vars(module).update(attributes)


def _sizes(params: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(params)) if params else torch.empty(0)


def _silencers(module: Any, world_size: int) -> dict[str, Any]:
    if hasattr(module, "log_dict"):
        return {"log": ignore, "log_dict": ignore}
    if isinstance(module, Metric) and world_size > 1:
        return {"_to_sync": False, "sync_on_compute": False, "dist_sync_on_step": False}
    return {}


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stands in for ``log``."""


def _refuse_collective(name: str, /, *args: Any, **kwargs: Any) -> None:
    raise UnsupportedSetupError(
        f"The training step exchanges tensors between processes, by `{name}`, so one process cannot repeat it alone. "
        "Compute the loss from the local batch (`self.log(..., sync_dist=True)` is fine)."
    )


_REFUSED_COLLECTIVES = {name: partial(_refuse_collective, name) for name in _COLLECTIVES}
