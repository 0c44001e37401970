"""Now and then, one pair's numbers are compared with the definition."""

import torch
from torch import Tensor

from lightning_cmi._engines.replay import Replay
from lightning_cmi._engines.step import COUPLED, Elusive, Numbers, Step, inner, upload
from lightning_cmi._engines.verdicts import NOT_SEPARABLE, Tolerance, Verdicts


class Audit:
    """Replays one pair of a step that the separable engine has measured."""

    def __init__(self, replay: Replay, verdicts: Verdicts, tolerance: Tolerance) -> None:
        self._replay, self._verdicts, self._tolerance = replay, verdicts, tolerance
        self._suspect: Tensor | bool = False
        self._largest: Tensor | None = None

    def check(self, step: Step, found: list[Numbers], strict: bool) -> None:
        """Fail on a large error, or on a small one twice in a row: once may be a ReLU that rounding flipped."""
        found = [numbers for numbers in found if "squared_shift" in numbers.columns]
        gain = max(step.update.gains)
        if not found or not gain:
            return
        pairs = [pair for numbers in found for pair in numbers.pairs]
        sizes = torch.cat([numbers.columns["squared_shift"] for numbers in found]).sqrt()
        products = torch.cat([numbers.columns["noise_product"] for numbers in found])
        place = int(self._verdicts.read(sizes.argmax())) if self._verdicts.immediate else 0
        literal = self._replay.shift(step, pairs[place], self._replay.difference(step, pairs[place])).columns
        size = literal["squared_shift"][0].sqrt()
        error = torch.maximum((sizes[place] - size).abs(), (products[place] - literal["noise_product"][0]).abs())
        error = error - self._rounding(step, sizes.max() / gain) * gain
        suspect = error > self._tolerance.tight * size
        failed = (error > self._tolerance.loose * size) | (suspect & (strict or self._suspect))
        self._suspect = suspect
        if self._verdicts.fails(failed, NOT_SEPARABLE):
            raise Elusive(COUPLED)

    def _rounding(self, step: Step, contribution: Tensor) -> Tensor:
        """Replay subtracts two whole gradients, each a rounded sum over the batch."""
        self._largest = contribution if self._largest is None else torch.fmax(self._largest, contribution)
        noised = upload([gain > 0 for gain in step.update.gains], contribution.device)
        whole = (noised @ inner(step.raw, step.raw)).sqrt()
        return 32 * self._tolerance.unit * (whole + step.num_examples**0.5 * self._largest)
