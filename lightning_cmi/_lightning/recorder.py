"""Follows the real training passes, and hands them to the engines as one step."""

from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._data.pairs import Pairs
from lightning_cmi._data.tracking import Record, Tracker
from lightning_cmi._engines.auto import Auto
from lightning_cmi._engines.step import MicroBatch, Slot, Step, filled, norm
from lightning_cmi._engines.verdicts import NOT_REPEATABLE, Verdicts
from lightning_cmi._errors import UnsupportedSetupError
from lightning_cmi._lightning import internals
from lightning_cmi._lightning.namespaces import classes, overrides
from lightning_cmi._lightning.patches import patched
from lightning_cmi._lightning.rehearsal import WEIGHTS_MOVED, Context, LightningRehearsal, loss_of
from lightning_cmi._lightning.watcher import Watcher
from lightning_cmi._optim.base import Update

_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")
UNTRACKED = (
    "A batch reached the training step that is not the object which the DataLoader made, so its examples are unknown. "
    "Pass one plain DataLoader, and change batches in its `collate_fn` or in `on_after_batch_transfer`."
)
_ONE_PASS = (
    "Each update must follow exactly one `training_step` per batch, but `optimizer_step` runs the closure or the "
    "optimizer twice, or moves the weights in between. Call `optimizer.step(closure=optimizer_closure)` once."
)


class Recorder:
    """Keeps the micro-batches whose gradients are in ``grad``, from ``zero_grad`` until the update."""

    def __init__(
        self, trainer: Any, rehearsal: LightningRehearsal, engines: Auto, verdicts: Verdicts, hidden: bool
    ) -> None:
        self._trainer, self._rehearsal, self._engines, self._verdicts = trainer, rehearsal, engines, verdicts
        self._hidden, self._is_first = hidden, True
        self.window: list[MicroBatch] = []
        self.record: Record | None = None
        self._context: Context | None = None
        self._raw: dict[Tensor, Tensor] | None = None
        self._versions: list[int] = []
        module, algorithm = trainer.lightning_module, trainer.gradient_clip_algorithm
        others = [callback for callback in trainer.callbacks if not isinstance(callback, Watcher)]
        later = takewhile(lambda callback: not isinstance(callback, Watcher), reversed(trainer.callbacks))
        self._starts_last = not any(overrides(callback, "on_train_batch_start") for callback in later)
        self.params = list(module.parameters())
        self._reshaped = overrides(module, "configure_gradient_clipping")
        self._reshaped |= bool(trainer.gradient_clip_val) and algorithm == "value"
        self._max_norm = None if self._reshaped or not trainer.gradient_clip_val else float(trainer.gradient_clip_val)
        self._hooked = self._reshaped or overrides(module, "optimizer_step")
        self._hooked |= any(overrides(owner, hook) for owner in (module, *others) for hook in _GRADIENT_HOOKS)
        self._may_accumulate = trainer.accumulate_grad_batches > 1 or any(
            isinstance(callback, classes("callbacks.GradientAccumulationScheduler")) for callback in others
        )

    def follow(self, tracker: Tracker, pairs: Pairs) -> None:
        """Take batches from this loader from now on."""
        self._tracker, self._pairs = tracker, pairs

    def attach(self, stack: ExitStack) -> None:
        """Wrap three methods of the strategy and its precision plugin, until the stack is closed."""
        strategy, plugin = self._trainer.strategy, self._trainer.precision_plugin
        stack.enter_context(patched(strategy, training_step=partial(self._training_step, strategy.training_step)))
        convert_input = partial(self._convert_input, plugin.convert_input)
        post_backward = partial(self._post_backward, plugin.post_backward)
        stack.enter_context(patched(plugin, convert_input=convert_input, post_backward=post_backward))

    def batch_starts(self, batch_index: int) -> None:
        """The module's own ``on_train_batch_start`` is about to run."""
        if self._context is not None:
            self._context.batch_index = batch_index
            if self._rehearsal.has_start_hook and self.record is not None and self.record.keep:
                self._context.at_start = self._rehearsal.streams.save()
                if self._starts_last:  # side passes run the hook again, so they need the state from before it
                    self._context.state = self._rehearsal.snapshot()

    def gradients_zeroed(self) -> bool:
        """Only the current micro-batch counts from here on. True if earlier ones never led to an update."""
        dropped, self.window = len(self.window) > 1, self.window[-1:]
        self._raw = None
        return dropped

    def backward_starts(self) -> None:
        """The first backward pass of a step must find no gradient from an earlier one."""
        if len(self.window) == 1 and (stale := [p.grad.to_dense() for p in self.params if p.grad is not None]):
            self._verdicts.refuse_if(norm(stale) > 0, NOT_REPEATABLE)

    def keep_raw_gradient(self, scale: Tensor | float = 1.0) -> None:
        """Copy the gradient before clipping or hooks get to it."""
        needed = self._is_first or self._hidden or any(micro.slots for micro in self.window)
        if needed and self._raw is None and (self._hooked or self._max_norm is not None):
            self._raw = {p: p.grad.to_dense() / scale for p in self.params if p.grad is not None}

    def take(self, update: Update) -> Step:
        """The finished step, as far as this process knows it."""
        window, raw, params = self.window, self._raw, update.params
        if not window or self._versions != [p._version for p in self.params]:
            raise UnsupportedSetupError(_ONE_PASS)
        self.window, self._raw, self._is_first = [], None, False
        self._tracker.wanted = None if self._hidden or self._may_accumulate else self._pairs.pair_of
        final = filled(params, [p.grad for p in params])
        return Step(
            update,
            window,
            raw=final if raw is None else filled(params, [raw.get(p) for p in params]),
            final=final,
            max_norm=self._max_norm,
            hooked=self._hooked,
            reshaped=self._reshaped,
            world_size=self._trainer.world_size,
            num_examples=sum(micro.size for micro in window),
        )

    def _convert_input(self, real: Any, batch: Any) -> Any:
        """Lightning calls this right after it has fetched a batch, before any hook."""
        if self._trainer.training:
            self.record = self._tracker.claim(batch)
            if self.record is None:
                raise UnsupportedSetupError(UNTRACKED)
            self._context = Context(self._rehearsal.collator, at_collate=self.record.collate_state)
            if self.record.keep and self._rehearsal.transforms_batches:
                self._context.at_transfer = self._rehearsal.streams.save()
        return real(batch)

    def _training_step(self, real: Any, batch: Any, *arguments: Any) -> Any:
        micro, rehearsal = self._open(arguments), self._rehearsal
        self._versions = [p._version for p in self.params]
        output = real(batch, *arguments)
        if self._versions != [p._version for p in self.params]:
            raise UnsupportedSetupError(WEIGHTS_MOVED)
        if (loss := loss_of(output)) is not None:
            micro.loss = loss.detach() * rehearsal.weight
            if micro.slots or self._hidden:
                world_size = self._trainer.world_size
                self._engines.watch(
                    micro, loss, 1 / (world_size * rehearsal.real_scale()), self._hidden and world_size > 1
                )
        self.window.append(micro)
        return output

    def _open(self, arguments: tuple[Any, ...]) -> MicroBatch:
        record, context, self._context = self.record, self._context, None
        if record is None or context is None:
            raise UnsupportedSetupError(_ONE_PASS)
        micro = MicroBatch(len(record.indices), self._rehearsal.module.device, [], context)
        micro.slots = [Slot(pair, row, None) for pair, row in self._pairs.locate(record.indices)]
        if micro.slots or self._is_first or self._hidden or self._trainer.accumulate_grad_batches > 1:
            micro.examples = record.unpacked_examples()
            if not isinstance(micro.examples, list | tuple) or len(micro.examples) != micro.size:
                raise UnsupportedSetupError(
                    "The dataset's `__getitems__` does not return a list with one example per index. Make it do so."
                )
            self.params = list(self._rehearsal.module.parameters())
            context.arguments, context.state = arguments, context.state or self._rehearsal.snapshot()
            context.at_step = self._rehearsal.streams.save()
        return micro

    def _post_backward(self, real: Any, *arguments: Any) -> Any:
        """Lightning calls this right after the backward pass, before any hook."""
        if (tap := self.window[-1].tap) is not None:
            tap.close()
        if (self._hooked or self._max_norm is not None) and not internals.is_accumulating(self._trainer):
            with torch.no_grad():
                self.keep_raw_gradient(self._rehearsal.real_scale())
        return real(*arguments)
