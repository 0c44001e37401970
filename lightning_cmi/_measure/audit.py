"""Now and then, one pair's terms are compared with the definition."""

import torch
from torch import Tensor

from lightning_cmi._base.tensors import inner, upload
from lightning_cmi._measure.checks import COUPLED, Checks
from lightning_cmi._measure.comparison import Request
from lightning_cmi._measure.replay import DrawsOf, Replay
from lightning_cmi._measure.step import RareCoupling, Step
from lightning_cmi._measure.terms import Measurement


class Audit:
    """Replays one pair of a step that the layer-wise engine has measured."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._suspect: Tensor | bool = False
        self._largest: Tensor | None = None

    def check(
        self, step: Step, request: Request, found: Measurement, replay: Replay, draws_of: DrawsOf, strict: bool
    ) -> None:
        """Fail on a large error, or on a small one twice in a row: once may be a ReLU that rounding flipped."""
        shifts = [(pairs, terms) for pairs, terms in found.terms if "squared_shift" in terms]
        shifts += [([pair], replay.shift(gradients.difference)) for pair, gradients in found.written_out.items()]
        checks, gain = self._checks, max(step.update.gains)
        if not shifts or not gain:
            return
        sizes = torch.cat([terms["squared_shift"] for _, terms in shifts]).sqrt()
        products = torch.cat([terms["noise_product"] for _, terms in shifts])
        place = int(checks.read(sizes.argmax())) if checks.are_immediate else 0
        pair = [pair for pairs, _ in shifts for pair in pairs][place]
        literal = replay.shift(replay.difference(request.by_pair()[pair], draws_of))
        size = literal["squared_shift"][0].sqrt()
        error = torch.maximum((sizes[place] - size).abs(), (products[place] - literal["noise_product"][0]).abs())
        error = error - self._rounding(step, request, sizes.max() / gain) * gain
        suspect = error > checks.tolerance.smooth * size
        failed = (error > checks.tolerance.kinked * size) | (suspect & (strict or self._suspect))
        self._suspect = suspect
        if checks.fails(failed):
            raise RareCoupling(COUPLED)

    def _rounding(self, step: Step, request: Request, contribution: Tensor) -> Tensor:
        """Replay subtracts two whole gradients, each a rounded sum over the batch."""
        self._largest = contribution if self._largest is None else torch.fmax(self._largest, contribution)
        noised = upload([gain > 0 for gain in step.update.gains], contribution.device)
        whole = (noised @ inner(step.raw, step.raw)).sqrt()
        return 32 * self._checks.tolerance.unit * (whole + request.num_examples**0.5 * self._largest)
