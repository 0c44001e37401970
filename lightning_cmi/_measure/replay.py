"""The replay engine: the definition of the shift, carried out as it is written."""

from collections.abc import Callable, Sequence

from torch import Tensor

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.tensors import add, gradient, inner, subtract, upload
from lightning_cmi._measure.checks import NOT_REPEATABLE, Checks
from lightning_cmi._measure.comparison import Request, Swap, swapped
from lightning_cmi._measure.draws import BatchDraws
from lightning_cmi._measure.step import BatchRejected, MicroBatch, Runner, Step, side_loss
from lightning_cmi._measure.terms import Gradients, Measurement, Terms

DrawsOf = Callable[[MicroBatch], BatchDraws | None]


class Replay:
    """Runs one step's micro-batches again, with the same state and draws, and with one pair swapped.

    Args:
        is_chained: A micro-batch leaves state that the next one reads, so a swap reaches to the end of the step.
        is_edited: Hooks change the gradient, so they have to be run for every swap.
    """

    def __init__(self, runner: Runner, checks: Checks, step: Step, is_chained: bool, is_edited: bool) -> None:
        self._runner, self._checks, self._step = runner, checks, step
        self.is_chained, self.is_edited = is_chained, is_edited
        self._last_rerun: tuple[list[MicroBatch], list[Tensor]] = ([], [])

    def measure(self, request: Request, draws_of: DrawsOf) -> Measurement:
        """The shift of every pair that is present."""
        result, pairs = Measurement(), request.by_pair()
        # Running the unchanged batch as well checks that it still repeats. It is done when it adds little.
        rerun = len(pairs) >= 8 or self._step.number % 8 == 0
        for pair, swaps in pairs.items():
            difference = self.difference(swaps, draws_of, rerun)
            if pair in request.shared:
                result.written_out[pair] = Gradients(difference)
            else:
                result.terms.append(([pair], self.shift(difference)))
        return result

    def difference(self, swaps: Sequence[Swap], draws_of: DrawsOf, rerun: bool = False) -> list[Tensor]:
        """This process's part of the raw gradient, less the same after one pair's swaps."""
        step = self._step
        touched = [m for m in step.micro_batches if self.is_chained or any(swap.micro is m for swap in swaps)]
        is_raw = step.world_size == 1 and touched == step.micro_batches and not isinstance(self._runner.scale, Tensor)
        real = step.raw if is_raw and not rerun and self._last_rerun[0] != touched else self.rerun(touched)
        total: list[Tensor] = []
        for micro in touched:
            (examples, rows), draws = swapped(micro, swaps), draws_of(micro)
            try:
                mode, rewind = draws and draws.mode(rows), not (self.is_chained and total)
                loss = side_loss(self._runner, micro, examples, mode, rewind) if examples else None
            except BatchRejected as error:
                raise UnsupportedSetupError(_rejected(error.__cause__, len(examples) < micro.size)) from error
            total = self._add_gradient(total, loss)
        return subtract(real, total)

    def shift(self, difference: list[Tensor]) -> Terms:
        """‖δ‖² and ⟨ε, δ⟩, from the difference of the raw gradients."""
        step, clip = self._step, self._step.clipping.of_gradient
        if self.is_edited:
            other = self._runner.edit_gradient(step.update.params, subtract(step.raw, difference))
            difference = subtract(step.final, other)
        elif step.clipping:
            difference = subtract(clip(step.raw), clip(subtract(step.raw, difference)))
        gains = upload(step.update.gains, difference[0].device)
        squared, product = gains.square() @ inner(difference, difference), gains @ inner(step.update.noise, difference)
        return {"squared_shift": squared[None], "noise_product": product[None]}

    def rerun(self, micro_batches: list[MicroBatch]) -> list[Tensor]:
        """The gradient of some micro-batches, unchanged. Their losses must be those of the real passes."""
        if self._last_rerun[0] != micro_batches:
            runner, total = self._runner, []  # type: ignore[var-annotated]
            for micro in micro_batches:
                loss = runner.loss(micro, runner.make_batch(micro, micro.examples, not (self.is_chained and total)))
                self._checks.refuse_if(losses_differ(loss, micro.loss, self._checks), NOT_REPEATABLE)
                total = self._add_gradient(total, loss)
            self._last_rerun = (micro_batches, total)
        return self._last_rerun[1]

    def _add_gradient(self, total: list[Tensor], loss: Tensor | None) -> list[Tensor]:
        try:
            grads = gradient(loss, self._step.update.params, self._runner.scale)
        except RuntimeError as error:
            if "use_reentrant" not in str(error) and "Checkpointing is not compatible" not in str(error):
                raise
            remedy = "Reentrant activation checkpointing allows no gradient on the side. Pass `use_reentrant=False`."
            raise UnsupportedSetupError(remedy) from error
        return add(total, grads) if total else grads


def losses_differ(loss: Tensor | None, real: Tensor | None, checks: Checks) -> Tensor:
    """Whether a rerun gave another loss than the real pass."""
    if loss is None or real is None:
        return upload((loss is None) != (real is None), checks.failures.device).bool()
    return ((loss.detach() - real.detach()).abs() > 100 * checks.tolerance.unit * real.detach().abs()).any()


def _rejected(error: BaseException | None, is_shorter: bool) -> str:
    cause = f"{type(error).__name__}: {error}"
    if is_shorter:
        return f"The training step fails on a batch with one example fewer ({cause}). Let it take batches of any size."
    return (
        f"The training step fails with a twin in the batch ({cause}). Twins must have the form of training "
        "examples: pass `twins=`, a held-out dataset with the training transforms."
    )
