"""The replay engine: the definition of the shift, carried out as it is written."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from lightning_cmi._base.tensors import add, gradient, inner, subtract, upload
from lightning_cmi._measure.checks.ledger import NOT_REPEATABLE, Checks
from lightning_cmi._measure.comparisons.comparison import Request, Swap, swapped
from lightning_cmi._measure.engines.draws import BatchDraws
from lightning_cmi._measure.step import MicroBatch, Runner, Step, side_loss
from lightning_cmi._measure.terms import Gradients, Measurement, Terms

DrawsOf = Callable[[MicroBatch], BatchDraws | None]


class Replay:
    """Runs one step's micro-batches again, with the same state and draws, and with one pair swapped.

    Args:
        is_chained: A micro-batch leaves state that the next one reads, so a swap reaches to the end of the step.
    """

    def __init__(self, runner: Runner, checks: Checks, step: Step, *, is_chained: bool) -> None:
        self._runner, self._checks, self._step = runner, checks, step
        self.is_chained = is_chained
        self._last_rerun: tuple[list[MicroBatch], list[Tensor]] = ([], [])
        self._has_repeated = False

    def measure(self, request: Request, draws_of: DrawsOf) -> Measurement:
        """The shift of every pair that is present."""
        result, pairs = Measurement(), request.by_pair()
        for pair, swaps in pairs.items():
            difference = self.difference(swaps, draws_of)
            if pair in request.shared:
                result.written_out[pair] = Gradients(difference)
            else:
                result.terms.append(([pair], self.shift(difference)))
        return result

    def difference(self, swaps: Sequence[Swap], draws_of: DrawsOf) -> list[Tensor]:
        """This process's part of the raw gradient, less the same after one pair's swaps."""
        step = self._step
        touched = [
            m
            for m in step.micro_batches
            if self.is_chained or any(swap.micro is m for swap in swaps)
        ]
        is_raw = (
            step.world_size == 1
            and touched == step.micro_batches
            and not isinstance(self._runner.scale, Tensor)
        )
        if is_raw and self._last_rerun[0] != touched:
            self._check_losses(touched)
            real = step.raw
        else:
            real = self.rerun(touched)
        total: list[Tensor] = []
        for micro in touched:
            (examples, rows), draws = swapped(micro, swaps), draws_of(micro)
            mode, rewind = draws and draws.mode(rows), not (self.is_chained and total)
            loss = side_loss(self._runner, micro, examples, mode, rewind) if examples else None
            total = self._add_gradient(total, loss)
        return subtract(real, total)

    def shift(self, difference: list[Tensor]) -> Terms:
        """‖δ‖² and ⟨ε, δ⟩, from the difference of the raw gradients."""
        step, clip = self._step, self._step.clipping.of_gradient
        if (
            step.has_hooks or step.is_edited
        ):  # they may act on a twin's gradient, and not on the real one
            other = self._runner.edit_gradient(step.update.params, subtract(step.raw, difference))
            difference = subtract(step.final, other)
        elif step.clipping:
            difference = subtract(clip(step.raw), clip(subtract(step.raw, difference)))
        gains = upload(step.update.gains, difference[0].device)
        squared, product = (
            gains.square() @ inner(difference, difference),
            gains @ inner(step.update.noise, difference),
        )
        return {"squared_shift": squared[None], "noise_product": product[None]}

    def rerun(self, micro_batches: list[MicroBatch]) -> list[Tensor]:
        """The gradient of some micro-batches, unchanged. Their losses must be those of the real passes."""
        if self._last_rerun[0] != micro_batches:
            total: list[Tensor] = []
            for loss in self._checked_losses(micro_batches):
                total = self._add_gradient(total, loss)
            self._last_rerun = (micro_batches, total)
        return self._last_rerun[1]

    def _check_losses(self, micro_batches: list[MicroBatch]) -> None:
        """A swap is compared with the real pass, so the step must repeat. Forward passes show that."""
        if not self._has_repeated:
            self._has_repeated = True
            for _ in self._checked_losses(micro_batches):
                pass

    def _checked_losses(self, micro_batches: list[MicroBatch]) -> Iterator[Tensor | None]:
        """The loss of each micro-batch, run again and compared with the real one."""
        for number, micro in enumerate(micro_batches):
            batch = self._runner.make_batch(micro, micro.examples, not (self.is_chained and number))
            loss = self._runner.loss(micro, batch)
            self._checks.refuse_if(losses_differ(loss, micro.loss, self._checks), NOT_REPEATABLE)
            yield loss

    def _add_gradient(self, total: list[Tensor], loss: Tensor | None) -> list[Tensor]:
        grads = gradient(loss, self._step.update.params, self._runner.scale)
        return add(total, grads) if total else grads


def losses_differ(loss: Tensor | None, real: Tensor | None, checks: Checks) -> Tensor:
    """Whether a rerun gave another loss than the real pass."""
    if loss is None or real is None:
        return upload((loss is None) != (real is None), checks.failures.device).bool()
    return (
        (loss.detach() - real.detach()).abs() > 100 * checks.tolerance.unit * real.detach().abs()
    ).any()
