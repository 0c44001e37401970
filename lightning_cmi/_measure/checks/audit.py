"""Now and then, one pair's terms are compared with the definition."""

import torch
from torch import Tensor

from lightning_cmi._base.tensors import inner, upload
from lightning_cmi._measure.checks.ledger import Checks
from lightning_cmi._measure.checks.verdict import PASSED, Verdict
from lightning_cmi._measure.comparisons.comparison import Request
from lightning_cmi._measure.engines.replay import DrawsOf, Replay
from lightning_cmi._measure.step import Step
from lightning_cmi._measure.terms import Measurement

_MIXED_PAIRS = 8


class Audit:
    """Replays one pair of a step that the layer-wise engine has measured, or several under mixed precision."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._was_off: Tensor | None = None
        self._largest: Tensor | None = None
        self._sums = upload([0, 0], checks.failures.device)

    def drift(self) -> Tensor:
        """By what share the audited pairs' summed ‖δ‖² differs from replay's."""
        return (self._sums[0] / self._sums[1] - 1).abs().nan_to_num(0)

    def check(
        self,
        step: Step,
        request: Request,
        found: Measurement,
        replay: Replay,
        draws_of: DrawsOf,
        *,
        strict: bool,
    ) -> Verdict:
        """Fail on an error twice in a row, or on one too large to be a ReLU that rounding has flipped."""
        shifts = [(pairs, terms) for pairs, terms in found.terms if "squared_shift" in terms]
        shifts += [
            ([pair], replay.shift(gradients.difference))
            for pair, gradients in found.written_out.items()
        ]
        checks, gain = self._checks, max(step.update.gains)
        if not shifts or not gain:
            return PASSED
        squares, products = (
            torch.cat([x[name] for _, x in shifts]) for name in ("squared_shift", "noise_product")
        )
        pairs, sizes = [pair for pairs, _ in shifts for pair in pairs], squares.sqrt()
        first = int(checks.read(sizes.argmax())) if checks.are_immediate else 0
        places = list(dict.fromkeys([first, *range(len(pairs))]))[
            : _MIXED_PAIRS if checks.is_mixed else 1
        ]
        literal = [
            replay.shift(replay.difference(request.by_pair()[pairs[place]], draws_of))
            for place in places
        ]
        for place, terms in zip(places, literal, strict=True):
            self._sums = self._sums + torch.stack([squares[place], terms["squared_shift"][0]])
        size, tolerance = literal[0]["squared_shift"][0].sqrt(), checks.tolerance
        error = torch.maximum(
            (sizes[first] - size).abs(), (products[first] - literal[0]["noise_product"][0]).abs()
        )
        error = error - self._rounding(step, request, sizes.max() / gain) * gain
        is_off, is_large = error > tolerance.likely * size, error > tolerance.kinked * size
        failed = (
            is_large
            if self._was_off is None
            else (is_large & tolerance.is_fine) | (is_off & self._was_off)
        )
        self._was_off = is_off
        failed = failed | (is_off & tolerance.is_fine & strict)
        # The row checks have passed, so they may have missed the cause in earlier steps too.
        return Verdict(failed=failed, may_be_old=failed)

    def _rounding(self, step: Step, request: Request, contribution: Tensor) -> Tensor:
        """Replay subtracts two whole gradients, each a rounded sum over the batch."""
        self._largest = (
            contribution if self._largest is None else torch.fmax(self._largest, contribution)
        )
        noised = upload([gain > 0 for gain in step.update.gains], contribution.device)
        whole = (noised @ inner(step.raw, step.raw)).sqrt()
        return (
            32 * self._checks.tolerance.unit * (whole + request.num_examples**0.5 * self._largest)
        )
