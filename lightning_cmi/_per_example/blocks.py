"""Per-example gradients of one parameter, in whichever form is cheapest to take inner products of.

A block has one row per example. ``join`` stacks some sides of k rows each. ``gram`` then gives the inner products
among the i-th rows of all sides, (k, sides, sides), and ``project`` the rows' inner products with a tensor of the
parameter's shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_cmi._base.tensors import flat

ALL = slice(None)


@dataclass
class Dense:
    """The gradients written out: (rows, elements)."""

    values: Tensor

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def dense(self) -> Tensor:
        return self.values

    def add_to(self, rows: Tensor, is_first: bool) -> None:
        rows.add_(self.values)

    def gram(self, sides: int) -> Tensor:
        return _self_products(self.values[:, None], sides)

    def project(self, vector: Tensor, rows: slice = ALL) -> Tensor:
        return torch.mv(_rows(self.values, rows), flat(vector))


@dataclass
class Outer:
    """Sums of outer products, Σ_t left_t ⊗ right_t: (rows, positions, m) and (rows, positions, n)."""

    left: Tensor
    right: Tensor

    @property
    def width(self) -> int:
        return self.left.shape[2] * self.right.shape[2]

    def dense(self) -> Tensor:
        return (self.left.mT @ self.right).flatten(1)

    def add_to(self, rows: Tensor, is_first: bool) -> None:
        matrices = rows.view(len(rows), self.left.shape[2], -1)
        if (
            is_first
        ):  # `rows` is uninitialised, and on MPS `baddbmm_` lets a NaN through even with `beta=0`
            torch.bmm(self.left.mT, self.right, out=matrices)
        else:
            matrices.baddbmm_(self.left.mT, self.right)

    def gram(self, sides: int) -> Tensor:
        return _sum_positions(
            _self_products(self.left, sides) * _self_products(self.right, sides), sides
        )

    def project(self, vector: Tensor, rows: slice = ALL) -> Tensor:
        products = F.linear(_rows(self.right, rows), vector.reshape(self.left.shape[2], -1))
        return products.mul_(_rows(self.left, rows)).sum((1, 2))


@dataclass
class Lookup:
    """An embedding's gradient: ``right`` (rows, positions, n), added at the indices ``left`` (rows, positions, 1)."""

    left: Tensor
    right: Tensor
    table_size: int

    @property
    def width(self) -> int:
        return self.table_size * self.right.shape[2]

    def dense(self) -> Tensor:
        rows = self.right.new_zeros(len(self.right), self.width)
        self.add_to(rows, is_first=True)
        return rows

    def add_to(self, rows: Tensor, is_first: bool) -> None:
        rows.view(len(rows), self.table_size, -1).scatter_add_(
            1, self.left.expand_as(self.right), self.right
        )

    def gram(self, sides: int) -> Tensor:
        indices = _across_sides(self.left, sides)
        return _sum_positions((indices == indices.mT) * _self_products(self.right, sides), sides)

    def project(self, vector: Tensor, rows: slice = ALL) -> Tensor:
        return (vector[self.left[rows, :, 0]] * self.right[rows]).sum((1, 2))


Block = Dense | Outer | Lookup


def outer_is_cheaper(positions: int, m: int, n: int) -> bool:
    """Compare multiplications. Writing out and reading back one element costs about as much as 30 of them."""
    return positions * (2 * positions * (m + n) + m * n) < 30 * m * n


def join(*sides: Sequence[Block]) -> Block:
    """One block from every use of a parameter on each side. Uses add up, and a side without one is zero."""
    blocks = [block for side in sides for block in side]
    first = blocks[0]
    if (
        all(sides)
        and not isinstance(first, Dense)
        and all(type(block) is type(first) for block in blocks)
    ):
        if isinstance(first, Lookup):
            return Lookup(
                _stack_factors(sides, "left"), _stack_factors(sides, "right"), first.table_size
            )
        positions = max(
            sum(x.left.shape[1] for x in side if isinstance(x, Outer)) for side in sides
        )
        if outer_is_cheaper(positions, first.left.shape[2], first.right.shape[2]):
            return Outer(_stack_factors(sides, "left"), _stack_factors(sides, "right"))
    if all(len(side) == 1 and isinstance(side[0], Dense) for side in sides):
        return Dense(_cat([block.dense() for block in blocks]))
    like = first.values if isinstance(first, Dense) else first.right
    values = like.new_empty(len(sides), len(like), first.width)
    for side, rows in zip(sides, values, strict=True):
        ordered = sorted(side, key=lambda block: not isinstance(block, Outer))
        if not (
            ordered and isinstance(ordered[0], Outer)
        ):  # a product needs no zeros to start from
            rows.zero_()
        for number, block in enumerate(ordered):
            block.add_to(rows, is_first=not number)
    return Dense(values.flatten(0, 1))


def _cat(parts: list[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _rows(tensor: Tensor, rows: slice) -> Tensor:
    return tensor if rows is ALL else tensor[rows]


def _stack_factors(sides: Sequence[Sequence[Block]], name: str) -> Tensor:
    """Uses become further positions. A side with fewer positions is padded with zeros, which add nothing."""
    factors = [_cat([getattr(block, name) for block in side], 1) for side in sides]
    positions = max(factor.shape[1] for factor in factors)
    return _cat(
        [
            x if x.shape[1] == positions else F.pad(x, (0, 0, 0, positions - x.shape[1]))
            for x in factors
        ]
    )


def _across_sides(factor: Tensor, sides: int) -> Tensor:
    if sides == 1:
        return factor
    rows, positions, width = factor.shape
    if positions == 1:
        return factor.reshape(sides, rows // sides, width).transpose(0, 1)
    return factor.reshape(sides, rows // sides, positions, width).transpose(0, 1).flatten(1, 2)


def _self_products(factor: Tensor, sides: int) -> Tensor:
    grouped = _across_sides(factor, sides)
    if grouped.shape[1] == 1:
        return torch.linalg.vector_norm(grouped, dim=2, keepdim=True).square()
    return torch.bmm(grouped, grouped.mT)


def _sum_positions(products: Tensor, sides: int) -> Tensor:
    positions = products.shape[1] // sides
    return (
        products
        if positions == 1
        else products.view(-1, sides, positions, sides, positions).sum((2, 4))
    )
