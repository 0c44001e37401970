"""The replay engine: the definition of the shift, carried out as it is written."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_cmi._engines.step import MicroBatch, Numbers, Rehearsal, Step, gradient, inner, norm, subtract, upload
from lightning_cmi._engines.verdicts import GRADIENT_EDITED, NOT_REPEATABLE, NOT_SEPARABLE, Tolerance, Verdicts
from lightning_cmi._errors import UnsupportedSetupError


class Replay:
    """Runs a step's micro-batches again, with the same state and draws, and one twin in its member's place."""

    def __init__(self, rehearsal: Rehearsal, verdicts: Verdicts, tolerance: Tolerance) -> None:
        self._rehearsal, self._verdicts, self._tolerance = rehearsal, verdicts, tolerance
        #: A micro-batch leaves state that the next one reads, so a swap reaches to the end of the window.
        self.chained = False
        #: Hooks change the gradient, so they have to be run for every twin.
        self.reshaped = False
        self._base: tuple[list[MicroBatch], list[Tensor]] = ([], [])

    def forget(self) -> None:
        """Drop what was kept for the current step."""
        self._base = ([], [])

    def check_repeatable(self, step: Step) -> None:
        """Refuse unless running the whole step again, unchanged, gives what training got."""
        window = step.micro_batches
        if len(window) > 1 and not self.chained and self._verdicts.immediate:
            # Run the second micro-batch from the state that the first one started with.
            self._rehearsal.prepare(window[0], window[0].examples)
            stale = self._rehearsal.loss(window[1], self._rehearsal.prepare(window[1], window[1].examples, False))
            self.chained = self._verdicts.fails(self.loss_differs(stale, window[1]), NOT_REPEATABLE)
        again = self._unchanged(step, window, reuse=False)
        if step.world_size == 1:
            self._verdicts.refuse_if(self._differ(again, step.raw, self._tolerance.loose), NOT_REPEATABLE)

    def carries_examples(self, micro: MicroBatch, stranger: Any) -> bool:
        """Whether the loss of a batch depends on which examples the step before it saw."""
        losses = []
        with suppress(Exception):  # a step that cannot take these batches is judged by the other checks
            for before in (micro.examples, [stranger] * micro.size):
                self._rehearsal.loss(micro, self._rehearsal.prepare(micro, before))
                loss = self._rehearsal.loss(micro, self._rehearsal.prepare(micro, micro.examples, rewind=False))
                losses.append(None if loss is None else loss.detach())
            return bool(self.loss_differs(losses[0], replace(micro, loss=losses[1])))
        return False

    def check_hooks(self, step: Step, thorough: bool) -> None:
        """Notice when user code changes the gradient, and refuse if that cannot be repeated."""
        self.reshaped |= step.reshaped
        if not step.hooked:
            return
        params, tight = step.update.params, self._tolerance.tight
        if not self.reshaped:
            edited = self._differ(_clipped(step.raw, step.max_norm), step.final, tight)
            if thorough:
                # Clipping may be idle on this gradient and yet act on a twin's.
                large = [grad * 1e6 for grad in step.raw]
                edited |= self._differ(_clipped(large, step.max_norm), self._rehearsal.finish(params, large), tight)
            self.reshaped = self._verdicts.fails(edited, NOT_SEPARABLE)
        if self.reshaped:
            again = self._rehearsal.finish(params, step.raw)
            self._verdicts.refuse_if(self._differ(again, step.final, tight), GRADIENT_EDITED)

    def difference(self, step: Step, pair: int, reuse: bool = True) -> list[Tensor]:
        """This process's part of the raw gradient, less the same with the pair's twin swapped in."""
        window = step.micro_batches
        touched = [micro for micro in window if any(slot.pair == pair for slot in micro.slots)]
        if self.chained:
            touched = window
        return subtract(self._unchanged(step, touched, reuse), self._run(step, touched, pair))

    def shift(self, step: Step, pair: int, difference: list[Tensor]) -> Numbers:
        """‖δ‖² and ⟨ε, δ⟩, from the difference of the raw gradients."""
        update = step.update
        if self.reshaped:
            difference = subtract(step.final, self._rehearsal.finish(update.params, subtract(step.raw, difference)))
        elif step.max_norm is not None:
            swapped = subtract(step.raw, difference)
            difference = subtract(_clipped(step.raw, step.max_norm), _clipped(swapped, step.max_norm))
        gains = upload(update.gains, difference[0].device)
        squared, product = gains.square() @ inner(difference, difference), gains @ inner(update.noise, difference)
        return Numbers([pair], {"squared_shift": squared[None], "noise_product": product[None]})

    def _unchanged(self, step: Step, micro_batches: list[MicroBatch], reuse: bool) -> list[Tensor]:
        if self._base[0] == micro_batches:
            return self._base[1]
        is_whole = step.world_size == 1 and len(micro_batches) == len(step.micro_batches)
        if reuse and is_whole and not isinstance(self._rehearsal.scale, Tensor):
            return step.raw
        self._base = (micro_batches, self._run(step, micro_batches, None))
        return self._base[1]

    def _run(self, step: Step, micro_batches: list[MicroBatch], pair: int | None) -> list[Tensor]:
        total: list[Tensor] = []
        for micro in micro_batches:
            try:
                batch = self._rehearsal.prepare(micro, micro.swapped(pair), not (self.chained and total))
                loss = self._rehearsal.loss(micro, batch)
                grads = gradient(loss, step.update.params, self._rehearsal.scale)
            except UnsupportedSetupError:
                raise
            except Exception as error:
                raise UnsupportedSetupError(_explain(error, pair)) from error
            if pair is None:
                self._verdicts.refuse_if(self.loss_differs(loss, micro), NOT_REPEATABLE)
            total = [x + y for x, y in zip(total, grads, strict=True)] if total else grads
        return total

    def loss_differs(self, loss: Tensor | None, micro: MicroBatch) -> Tensor:
        """Whether a rerun gave another loss than the real pass."""
        if loss is None or micro.loss is None:
            return upload((loss is None) != (micro.loss is None), micro.device).bool()
        return ((loss.detach() - micro.loss).abs() > 100 * self._tolerance.unit * micro.loss.abs()).any()

    @staticmethod
    def _differ(xs: list[Tensor], ys: list[Tensor], tolerance: float) -> Tensor:
        return norm(subtract(xs, ys)) > tolerance * norm(ys)


def clip_factor(size: Tensor, max_norm: float) -> Tensor:
    """What ``torch.nn.utils.clip_grad_norm_`` multiplies a gradient of this norm by."""
    return (max_norm / (size + 1e-6)).clamp_max(1)


def _clipped(grads: list[Tensor], max_norm: float | None) -> list[Tensor]:
    if max_norm is None:
        return grads
    factor = clip_factor(norm(grads), max_norm)
    return [grad * factor for grad in grads]


def _explain(error: Exception, pair: int | None) -> str:
    cause = f"{type(error).__name__}: {error}"
    if "use_reentrant" in str(error) or "Checkpointing is not compatible" in str(error):
        return "Reentrant activation checkpointing allows no gradient on the side. Pass `use_reentrant=False`."
    if pair is None:
        return f"The training step fails when it is run a second time ({cause}). It must only compute the loss."
    return (
        f"The training step fails with a twin in the batch ({cause}). Twins must have the form of training "
        "examples: pass `twins=`, a held-out dataset with the training transforms."
    )
