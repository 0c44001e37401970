"""Checks, at every measured step, that examples have gradients of their own.

Examples of the real batch join the side pass. In a separable step their gradients do not depend on their neighbours, so
they must come out the same in both passes. The quick check takes one member, and the last layers alone: these see all
of its forward pass, and all that the loss does with it. The full check takes two more examples, and every layer.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._base.tensors import norm, subtract
from lightning_cmi._measure.checks import COUPLED, Checks
from lightning_cmi._measure.step import NeedsReplay, RareCoupling
from lightning_cmi._per_example.blocks import Block, join
from lightning_cmi._per_example.reader import RowGradients

#: The checked rows' gradients in one pass: all that was read from it, and where they are among those rows.
Picked = tuple[RowGradients, Tensor | slice]


def compare_rows(parts: Iterable[tuple[Sequence[Block], Sequence[Block], Tensor]]) -> tuple[Tensor, Tensor]:
    """How far each row's gradient differs between two passes, and its size.

    Each part has a parameter's blocks in both, and a standard normal tensor. The norms are compared, and the products
    with that tensor. The norm of the difference itself would lose half of the digits.
    """
    squares: Any = 0
    projections: Any = 0
    for one, other, noise in parts:
        block = join(one, other)
        squares, projections = squares + block.gram(2).diagonal(0, 1, 2).T, projections + block.project(noise)
    sizes = squares.clamp_min(0).sqrt()
    return torch.cat([sizes, projections.view(2, -1)], 1).diff(dim=0).abs().view(2, -1).amax(0), sizes.amax(0)


class RowCheck:
    """Lives as long as one plan."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._largest: Tensor | None = None
        self._has_quick_checks = False

    def quick(self, real: Picked, side: Picked, noise: dict[Tensor, Tensor], divisor: Tensor | float) -> bool:
        """False if the full check should decide: this one failed, or the row has too little gradient to tell."""
        checks, last = self._checks, real[0].last
        if not last:
            return False
        error, size = self._compare(real, side, last[:1], noise)
        floor = self._floor(size, divisor)
        failed = error - floor > checks.tolerance.smooth * size
        if last[1:]:
            others, sizes = self._compare(real, side, last[1:], noise)
            failed |= others - floor > checks.tolerance.kinked * sizes
        if checks.fails((failed | (size <= 100 * floor) if checks.are_immediate else failed).any()):
            return False
        self._has_quick_checks = True
        return True

    def full(self, real: Picked, side: Picked, noise: dict[Tensor, Tensor], divisor: Tensor | float) -> None:
        """Compare the rows in the layer nearest to the loss, which is continuous in the input, and in all layers."""
        checks, params = self._checks, list(dict.fromkeys([*real[0].uses, *side[0].uses]))
        if not params:
            return
        (error, size), (errors, sizes) = (
            self._compare(real, side, x, noise) for x in (real[0].last[:1] or params, params)
        )
        floor = self._floor(sizes, divisor)
        failed = error - floor > checks.tolerance.smooth * size
        # One row may sit on a kink. A row without a gradient has no vote.
        wrong, silent = errors - floor > checks.tolerance.kinked * sizes, sizes <= floor
        if checks.fails(failed.any() | (wrong.any() & (wrong | silent).all())):
            # A divisor or a statistic of the batch moves every row. A coupling of a few examples spares some.
            relative = error / (size + floor)
            spared = (relative < relative.max() / 100) & (size * relative.max() > 100 * floor)
            was_missed = spared.any() or (self._has_quick_checks and not failed.any())
            raise (RareCoupling if was_missed else NeedsReplay)(COUPLED)

    def penalties(self, real: RowGradients, side: RowGradients, rescaling: Tensor | float) -> None:
        """The gradient through uses without a rule must be the same whatever the examples are."""
        if real.undivided or side.undivided:
            raise NeedsReplay("a layer's input does not keep the examples apart")
        if real.unmatched.keys() != side.unmatched.keys():
            raise NeedsReplay(COUPLED)
        if ours := list(real.unmatched.values()):
            error = norm(subtract(ours, [side.unmatched[param] / rescaling for param in real.unmatched]))
            if self._checks.fails(error > self._checks.tolerance.smooth * norm(ours)):
                raise NeedsReplay(COUPLED)

    def sums(self, each: list[Tensor], together: list[Tensor], divisor: Tensor | float) -> None:
        """Gradients that were taken one example at a time must add up to the gradient of their batch."""
        error = norm(subtract([rows.sum(0) for rows in each], [total.reshape(-1) for total in together]))
        size = norm(each)
        if self._checks.fails(
            error / len(each[0]) ** 0.5 > self._checks.tolerance.smooth * size + self._floor(size, divisor)
        ):
            raise NeedsReplay(COUPLED)

    def _compare(
        self, real: Picked, side: Picked, params: list[Tensor], noise: dict[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        parts = [(real[0].blocks(p, real[1]), side[0].blocks(p, side[1]), noise[p]) for p in params]
        if not any(one or other for one, other, _ in parts):  # no gradient reached these layers
            zero = noise[params[0]].new_zeros(1)
            return zero, zero
        return compare_rows(part for part in parts if part[0] or part[1])

    def _floor(self, sizes: Tensor, divisor: Tensor | float) -> Tensor:
        """Well-fitted examples have gradients that are mostly rounding error, on the scale of the ill-fitted ones."""
        largest = sizes.amax() * divisor
        self._largest = largest if self._largest is None else torch.fmax(self._largest, largest)
        return self._largest * (100 * self._checks.tolerance.unit / divisor)
