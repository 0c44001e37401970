"""Per-example gradients of one parameter, in whichever form is cheapest to take inner products of.

A block has one row per example. ``join`` puts k members above their k twins; ``gram`` then gives each pair's
2 × 2 inner products, and ``project`` the rows' inner products with a tensor of the parameter's shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_ALL = slice(None)


@dataclass
class Dense:
    """The gradients written out: (rows, elements)."""

    values: Tensor

    def dense(self) -> Tensor:
        return self.values

    def gram(self) -> Tensor:
        return _self_products(self.values[:, None])

    def project(self, vector: Tensor, rows: slice = _ALL) -> Tensor:
        return torch.mv(self.values[rows], vector.reshape(-1))


@dataclass
class Outer:
    """Sums of outer products, Σ_t left_t ⊗ right_t: (rows, positions, m) and (rows, positions, n)."""

    left: Tensor
    right: Tensor

    def dense(self) -> Tensor:
        return (self.left.mT @ self.right).flatten(1)

    def gram(self) -> Tensor:
        return _sum_positions(_self_products(self.left) * _self_products(self.right))

    def project(self, vector: Tensor, rows: slice = _ALL) -> Tensor:
        return F.linear(self.right[rows], vector.reshape(self.left.shape[2], -1)).mul_(self.left[rows]).sum((1, 2))


@dataclass
class Lookup:
    """An embedding's gradient: ``right`` (rows, positions, n), added at the indices ``left`` (rows, positions, 1)."""

    left: Tensor
    right: Tensor
    table_size: int

    def dense(self) -> Tensor:
        table = self.right.new_zeros(len(self.right), self.table_size, self.right.shape[2])
        return table.scatter_add_(1, self.left.expand_as(self.right), self.right).flatten(1)

    def gram(self) -> Tensor:
        indices = _by_pair(self.left)
        return _sum_positions((indices == indices.mT) * _self_products(self.right))

    def project(self, vector: Tensor, rows: slice = _ALL) -> Tensor:
        return (vector[self.left[rows, :, 0]] * self.right[rows]).sum((1, 2))


Block = Dense | Outer | Lookup


def outer_is_cheaper(positions: int, m: int, n: int) -> bool:
    """Compare multiplications. Writing out and reading back one element costs about as much as 30 of them."""
    return positions * (2 * positions * (m + n) + m * n) < 30 * m * n


def join(members: Sequence[Block], twins: Sequence[Block]) -> Block:
    """One block from every use of a parameter in two passes. Uses add up, and a missing side is zero."""
    blocks = [*members, *twins]
    first = blocks[0]
    if members and twins and not isinstance(first, Dense) and all(type(block) is type(first) for block in blocks):
        left, right = (_stack_factors(members, twins, name) for name in ("left", "right"))
        if isinstance(first, Lookup):
            return Lookup(left, right, first.table_size)
        joined = Outer(left, right)
        return joined if outer_is_cheaper(left.shape[1], left.shape[2], right.shape[2]) else Dense(joined.dense())
    sides = [_total([block.dense() for block in side]) if side else None for side in (members, twins)]
    known = next(side for side in sides if side is not None)
    return Dense(torch.cat([torch.zeros_like(known) if side is None else side for side in sides]))


def _total(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])


def _stack_factors(members: Sequence[Block], twins: Sequence[Block], name: str) -> Tensor:
    """Uses become further positions. The side with fewer positions is padded with zeros, which add nothing."""
    factors = [[getattr(block, name) for block in side] for side in (members, twins)]
    sides = [side[0] if len(side) == 1 else torch.cat(side, 1) for side in factors]
    positions = max(side.shape[1] for side in sides)
    return torch.cat([x if x.shape[1] == positions else F.pad(x, (0, 0, 0, positions - x.shape[1])) for x in sides])


def _by_pair(factor: Tensor) -> Tensor:
    return factor.unflatten(0, (2, -1)).transpose(0, 1).flatten(1, 2)


def _self_products(factor: Tensor) -> Tensor:
    by_pair = _by_pair(factor)
    return torch.bmm(by_pair, by_pair.mT)


def _sum_positions(products: Tensor) -> Tensor:
    positions = products.shape[1] // 2
    return products if positions == 1 else products.view(-1, 2, positions, 2, positions).sum((2, 4))
