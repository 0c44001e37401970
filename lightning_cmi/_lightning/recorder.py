"""Follows the real training passes, and turns those of one update into a step."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.tensors import filled, norm, scaled
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._data.examples import Source
from lightning_cmi._data.loaders import poisson_rate
from lightning_cmi._data.tracking import Record, Tracker
from lightning_cmi._lightning import internals
from lightning_cmi._lightning.namespaces import classes, is_ours, overrides
from lightning_cmi._lightning.patches import patched
from lightning_cmi._lightning.problems import moved_weights
from lightning_cmi._lightning.runner import Context, LightningRunner, loss_of, moved_since
from lightning_cmi._lightning.unoptimized import optimized
from lightning_cmi._measure.calibration.plan import PendingReading
from lightning_cmi._measure.checks.ledger import NOT_ZEROED, Checks
from lightning_cmi._measure.comparisons.weighting import Clipping
from lightning_cmi._measure.step import MicroBatch, Step
from lightning_cmi._optim.base import Update

_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")
_ONE_PASS = (
    "Each update must follow exactly one `training_step` per batch, but `optimizer_step` {}. "
    "Call `optimizer.step(closure=optimizer_closure)` once, and not the closure itself."
)
Listen = Callable[[Tensor, MicroBatch, Tensor | float, bool], PendingReading | None]


def untracked(loader: Any) -> str:
    """The problem with a batch that has no record."""
    return (
        f"`{type(loader).__name__}` gives batches that are not the objects which its `collate_fn` made, so their "
        "examples are unknown. Use a plain DataLoader, and change batches in its `collate_fn`."
    )


class Recorder:
    """Keeps the micro-batches whose gradients are in ``grad``, from ``zero_grad`` until the update.

    ``listen`` may read the members' rows from a real backward pass.
    """

    def __init__(
        self, trainer: Any, runner: LightningRunner, checks: Checks, listen: Listen
    ) -> None:
        self._trainer, self._runner, self._checks, self._listen = trainer, runner, checks, listen
        self._window: list[MicroBatch] = []
        self._record: Record | None = None
        self._context: Context | None = None
        self._pending: PendingReading | None = None
        self._raw: dict[Tensor, Tensor] | None = None
        self._versions: list[int] = []
        self._steps = 0
        later = takewhile(lambda callback: not is_ours(callback), reversed(trainer.callbacks))
        self._starts_last = not any(
            overrides(callback, "on_train_batch_start") for callback in later
        )
        self.params = list(trainer.lightning_module.parameters())
        self._may_accumulate = trainer.accumulate_grad_batches > 1 or any(
            isinstance(callback, classes("callbacks.GradientAccumulationScheduler"))
            for callback in trainer.callbacks
        )

    @property
    def _is_edited(self) -> bool:
        """Whether the gradient is known to be changed, other than by the Trainer's clipping by norm."""
        clips_by_value = (
            bool(self._trainer.gradient_clip_val)
            and self._trainer.gradient_clip_algorithm == "value"
        )
        return clips_by_value or overrides(
            self._trainer.lightning_module, "configure_gradient_clipping"
        )

    @property
    def _clipping(self) -> Clipping:
        """The Trainer's clipping by norm. A schedule may change it from step to step."""
        limit = self._trainer.gradient_clip_val
        return Clipping(float(limit) if limit and not self._is_edited else None)

    @property
    def _may_change_gradient(self) -> bool:
        return self._has_hooks or bool(self._trainer.gradient_clip_val)

    @property
    def _has_hooks(self) -> bool:
        """Whether the user's code may edit the gradient. A hook can be set on an instance at any time."""
        module = self._trainer.lightning_module
        if overrides(module, "optimizer_step") or overrides(module, "configure_gradient_clipping"):
            return True
        return any(
            overrides(owner, hook)
            for owner in (module, *self._trainer.callbacks)
            for hook in _GRADIENT_HOOKS
        )

    def follow(
        self, tracker: Tracker, train: Source, members: Collection[int], hidden: bool
    ) -> None:
        """Take batches from this loader from now on. If they are ``hidden``, every one of them is measured."""
        self._tracker, self._train, self._members, self._hidden = tracker, train, members, hidden

    def attach(self, stack: UndoStack) -> None:
        """Wrap three methods of the strategy and its precision plugin, until the stack is closed."""
        strategy, plugin = self._trainer.strategy, self._trainer.precision_plugin
        stack.enter_context(
            patched(strategy, training_step=partial(self._training_step, strategy.training_step))
        )
        convert_input = partial(self._convert_input, plugin.convert_input)
        post_backward = partial(self._post_backward, plugin.post_backward)
        stack.enter_context(
            patched(plugin, convert_input=convert_input, post_backward=post_backward)
        )

    def batch_starts(self, batch_index: int) -> None:
        """The module's own ``on_train_batch_start`` is about to run."""
        if (
            self._context is not None
            and self._runner.has_start_hook
            and self._record is not None
            and self._record.keep
        ):
            # Side passes run the hook again, so they need the state from before it.
            state = self._runner.snapshot() if self._starts_last else None
            self._context = replace(
                self._context,
                batch_index=batch_index,
                at_start=self._runner.streams.save(),
                state=state,
            )

    def gradients_zeroed(self) -> bool:
        """Only the current micro-batch counts from here on. True if earlier ones never led to an update."""
        dropped, self._window, self._raw = len(self._window) > 1, self._window[-1:], None
        return dropped

    def backward_starts(self) -> None:
        """The first backward pass of a step must find no gradient from an earlier one."""
        params = optimized(self._trainer.optimizers[0]) if len(self._window) == 1 else []
        if stale := [p.grad.to_dense() for p in params if p.grad is not None]:
            self._checks.refuse_if(norm(stale) > 0, NOT_ZEROED)

    def keep_raw_gradient(self, scale: Tensor | float = 1.0) -> None:
        """Copy the gradient before clipping or hooks get to it."""
        needed = not self._steps or self._hidden or any(micro.member_rows for micro in self._window)
        if needed and self._raw is None and self._may_change_gradient:
            self._raw = {p: p.grad.to_dense() / scale for p in self.params if p.grad is not None}

    def finish(self, update: Update) -> Step:
        """The step that this update ends, as far as this process knows it."""
        window, raw, params, rate = self._window, self._raw, update.params, None
        if not window or self._record is None:
            raise UnsupportedSetupError(_ONE_PASS.format("steps without one, or twice"))
        if moved := moved_since(self.params, self._versions):
            where = "a hook between `training_step` and the update"
            raise UnsupportedSetupError(moved_weights(self._runner.module, moved, where))
        self._window, self._raw, self._steps = [], None, self._steps + 1
        self._tracker.wanted = None if self._hidden or self._may_accumulate else self._members
        if self._hidden:
            rate = poisson_rate(self._tracker.loader)
        final = filled(params, [p.grad for p in params])
        return Step(
            self._steps,
            update,
            window,
            raw=final if raw is None else filled(params, [raw.get(p) for p in params]),
            final=final,
            clipping=self._clipping,
            has_hooks=self._has_hooks,
            is_edited=self._is_edited,
            world_size=self._trainer.world_size,
            rate=rate,
        )

    def _convert_input(self, real: Any, batch: Any) -> Any:
        """Lightning calls this right after it has fetched a batch, before any hook."""
        if self._trainer.training:
            record = self._record = self._tracker.claim(batch)
            if record is None:
                raise UnsupportedSetupError(untracked(self._trainer.train_dataloader))
            state = (
                self._runner.streams.save()
                if record.keep and self._runner.transforms_batches
                else None
            )
            self._context = Context(
                self._tracker.collator, at_collate=record.collate_state, at_transfer=state
            )
        return real(batch)

    def _training_step(self, real: Any, batch: Any, *arguments: Any) -> Any:
        micro, runner = self._open(arguments), self._runner
        self._versions = [p._version for p in self.params]
        output = real(batch, *arguments)
        if moved := moved_since(self.params, self._versions):
            raise UnsupportedSetupError(moved_weights(runner.module, moved))
        if (loss := loss_of(output)) is not None:
            micro = replace(micro, loss=loss.detach() * runner.weight)
            if micro.examples:
                micro = replace(
                    micro, has_drawn=_has_drawn(micro.context.at_step, runner.streams.save())
                )
            if micro.member_rows or self._hidden:
                factor = 1 / (self._trainer.world_size * runner.real_scale())
                self._pending = self._listen(
                    scaled(loss, runner.weight), micro, factor, runner.weight == 1
                )
        self._window.append(micro)
        return output

    def _open(self, arguments: tuple[Any, ...]) -> MicroBatch:
        record, context, self._context = self._record, self._context, None
        if record is None or context is None:
            raise UnsupportedSetupError(_ONE_PASS.format("runs the closure twice"))
        indices, members = self._train.offered(record.indices), self._members
        rows = [row for row, index in enumerate(indices) if index in members]
        if not (
            rows or not self._steps or self._hidden or self._trainer.accumulate_grad_batches > 1
        ):
            return MicroBatch(indices, (), context)
        examples = record.unpacked_examples()
        self.params, state = (
            list(self._runner.module.parameters()),
            context.state or self._runner.snapshot(),
        )
        context = replace(
            context, arguments=arguments, state=state, at_step=self._runner.streams.save()
        )
        has_batch_hooks = self._runner.transforms_batches or self._runner.has_start_hook
        is_plainly_made = context.collator.is_default and not has_batch_hooks
        return MicroBatch(indices, examples, context, rows, is_plainly_made=is_plainly_made)

    def _post_backward(self, real: Any, *arguments: Any) -> Any:
        """Lightning calls this right after the backward pass, before any hook."""
        if self._pending is not None:
            self._window[-1], self._pending = (
                replace(self._window[-1], reading=self._pending.finish()),
                None,
            )
        if self._may_change_gradient and not internals.is_accumulating(self._trainer):
            with torch.no_grad():
                self.keep_raw_gradient(self._runner.real_scale())
        return real(*arguments)


def _has_drawn(before: list[Any], after: list[Any]) -> bool:
    """Whether one of torch's generators has moved between two states of the random streams."""
    states = zip(before, after, strict=True)
    return any(
        not np.array_equal(one, other)
        for one, other in states
        if isinstance(one, Tensor | np.ndarray)
    )
