"""The audit: now and then, a pair that the layer-wise engine has measured is replayed.

The row checks test that a step is separable. The audit tests the result itself, against the
definition of the shift, so it also catches what they cannot see. Under mixed precision it replays
several pairs, to tell how far rounding takes the two engines apart.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_cmi._base.tensors import inner, upload
from lightning_cmi._measure.checks.tolerance import Rounding
from lightning_cmi._measure.checks.verdict import Verdict, both
from lightning_cmi._measure.step import Step
from lightning_cmi._measure.terms import Terms


class Shifts(NamedTuple):
    """Some pairs, with their ‖δ‖² and ⟨ε, δ⟩. Both tensors are (pairs,)."""

    pairs: list[int]
    squared: Tensor
    noise_products: Tensor

    @classmethod
    def of(cls, parts: Sequence[tuple[list[int], Terms]]) -> "Shifts":
        """From one or more groups of pairs, each with its terms."""
        return cls(
            pairs=[pair for pairs, _ in parts for pair in pairs],
            squared=torch.cat([terms["squared_shift"] for _, terms in parts]),
            noise_products=torch.cat([terms["noise_product"] for _, terms in parts]),
        )

    def at(self, places: Sequence[int]) -> "Shifts":
        """Some of them, by their places."""
        index = upload(places, self.squared.device, torch.long)
        pairs = [self.pairs[place] for place in places]
        return Shifts(pairs, self.squared[index], self.noise_products[index])


def check_shift(
    fast: Shifts, replayed: Shifts, floor: Tensor, rounding: Rounding, *, is_only_check: bool
) -> Verdict:
    """Compare the first pair's shift between the two engines.

    A ReLU that rounding has flipped gives a moderate error now and then, so such an error is only
    suspect. It is a failure at once if no row check stands behind this one.

    Args:
        fast: From the layer-wise engine.
        replayed: The same pairs, by replay.
        floor: The absolute error that replay itself may have, from ``replay_floor``.
        rounding: Gives the relative errors that are allowed.
        is_only_check: Whether the step's rows cannot be checked.
    """
    tolerance = rounding.tolerance
    size = replayed.squared[0].sqrt()
    size_error = (fast.squared[0].sqrt() - size).abs()
    noise_error = (fast.noise_products[0] - replayed.noise_products[0]).abs()
    error = torch.maximum(size_error, noise_error) - floor
    is_off = error > tolerance.typical_rtol * size
    is_far_off = error > tolerance.relu_rtol * size
    failed = both(is_off if is_only_check else is_far_off, tolerance.is_precise)
    # The row checks have passed, so they may have missed the cause in earlier steps too.
    return Verdict(failed=failed, doubts_earlier_steps=failed, is_suspect=is_off)


def replay_floor(step: Step, num_examples: int, weight: float, rounding: Rounding) -> Tensor:
    """The rounding error of a replayed shift, which is the difference of two whole gradients.

    Each is a sum over ``num_examples`` examples of this ``weight``, whose errors add up at random.
    """
    gains = step.update.gains
    is_noised = upload([gain > 0 for gain in gains], step.raw[0].device)
    whole_norm = (is_noised @ inner(step.raw, step.raw)).sqrt()
    return max(gains) * (rounding.error_of(whole_norm) + num_examples**0.5 * rounding.floor(weight))


class Drift:
    """Adds up the audited pairs' ‖δ‖² by each of the two engines, over a whole fit."""

    def __init__(self, device: torch.device) -> None:
        self._fast = upload(0.0, device)
        self._replayed = upload(0.0, device)

    def add(self, fast: Shifts, replayed: Shifts) -> None:
        """Count the same pairs on both sides."""
        self._fast = self._fast + fast.squared.sum()
        self._replayed = self._replayed + replayed.squared.sum()

    def share(self) -> Tensor:
        """By what share the layer-wise sum differs from replay's. It is 0 before any audit."""
        return (self._fast / self._replayed - 1).abs().nan_to_num(0)
