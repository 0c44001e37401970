"""Per-example gradients of one parameter, in the form whose inner products are cheapest.

The layer rules in ``rules.py`` build blocks, ``join`` merges them, and ``products.py`` takes their
inner products. The words and the symbols in the shapes:

- A *block* holds the gradients of one parameter for some examples. It is a ``Dense``, an ``Outer``
  or a ``Lookup``, which all have the same methods.
- A *row* is one example of a block.
- A *position* is one of the places where a layer applies its weight to one example: a token of a
  sequence, or a patch of an image. An example's gradient is the sum over its positions.
- A *side* is a set of ``count`` rows that is compared row by row with other such sets. For
  instance, some members are one side and their twins another. A block of several sides holds one
  after the other, so that rows = sides × count.
- ``width`` is the number of elements of the parameter.
- To *materialize* a gradient is to compute each of those elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_cmi._base.tensors import flat

#: Selects every row. It is compared by identity, which saves an indexing operation.
ALL = slice(None)
#: Storing one element and reading it back takes about as long as this many multiplications.
_MEMORY_COST = 30


@dataclass
class Dense:
    """Materialized gradients. The methods of all three kinds of block are described here.

    Attributes:
        values: (rows, width), each example's flattened gradient.
    """

    values: Tensor

    @property
    def width(self) -> int:
        """The number of elements of the parameter."""
        return self.values.shape[1]

    def dense(self) -> Tensor:
        """The materialized gradients: (rows, width)."""
        return self.values

    def add_to(self, total: Tensor) -> None:
        """Add the materialized gradients to ``total``, (rows, width), in place."""
        total.add_(self.values)

    def gram(self, sides: int) -> Tensor:
        """For each i, the products among the i-th rows of all sides: (count, sides, sides)."""
        return _position_products(self.values[:, None], sides)

    def project(self, vector: Tensor, rows: slice = ALL) -> Tensor:
        """The inner product of each of ``rows`` with a tensor of the parameter's shape: (rows,)."""
        return torch.mv(_select(self.values, rows), flat(vector))


@dataclass
class Outer:
    """The gradients of an (m, n) matrix, each held as Σ_t left_t ⊗ right_t over its positions t.

    For the weight of ``nn.Linear``, ``left`` is the output gradient and ``right`` the input.

    Attributes:
        left: (rows, positions, m).
        right: (rows, positions, n).
    """

    left: Tensor
    right: Tensor

    @property
    def width(self) -> int:
        """The number of elements of the parameter, m × n."""
        return self.left.shape[2] * self.right.shape[2]

    def dense(self) -> Tensor:
        """The materialized gradients: (rows, width)."""
        return (self.left.mT @ self.right).flatten(1)

    def write_to(self, total: Tensor) -> None:
        """Overwrite ``total``, (rows, width), which may be uninitialized, with the gradients."""
        # This cannot be `baddbmm_(beta=0)`: on MPS, that lets a NaN in the old memory through.
        torch.bmm(self.left.mT, self.right, out=self._as_matrices(total))

    def add_to(self, total: Tensor) -> None:
        """Add the materialized gradients to ``total``, (rows, width), in place."""
        self._as_matrices(total).baddbmm_(self.left.mT, self.right)

    def gram(self, sides: int) -> Tensor:
        """As ``Dense.gram``, by ⟨a ⊗ b, c ⊗ d⟩ = ⟨a, c⟩ ⟨b, d⟩ for every two positions."""
        products = _position_products(self.left, sides) * _position_products(self.right, sides)
        return _sum_positions(products, sides)

    def project(self, vector: Tensor, rows: slice = ALL) -> Tensor:
        """As ``Dense.project``, by ⟨a ⊗ b, V⟩ = ⟨a, V b⟩ for every position."""
        matrix = vector.reshape(self.left.shape[2], -1)  # (m, n)
        products = F.linear(_select(self.right, rows), matrix)  # (rows, positions, m)
        return products.mul_(_select(self.left, rows)).sum((1, 2))

    def _as_matrices(self, total: Tensor) -> Tensor:
        """View (rows, width) as (rows, m, n)."""
        return total.view(len(total), self.left.shape[2], -1)


@dataclass
class Lookup:
    """The gradients of a (table_size, n) embedding. Each position adds a vector to one entry.

    This is an ``Outer`` whose left factor is one-hot, and so is held as an index.

    Attributes:
        left: (rows, positions, 1), the index that each position looked up.
        right: (rows, positions, n), the gradient of what was looked up.
        table_size: The number of entries in the embedding.
    """

    left: Tensor
    right: Tensor
    table_size: int

    @property
    def width(self) -> int:
        """The number of elements of the parameter, table_size × n."""
        return self.table_size * self.right.shape[2]

    def dense(self) -> Tensor:
        """The materialized gradients: (rows, width)."""
        total = self.right.new_zeros(len(self.right), self.width)
        self.add_to(total)
        return total

    def add_to(self, total: Tensor) -> None:
        """Add the materialized gradients to ``total``, (rows, width), in place."""
        tables = total.view(len(total), self.table_size, -1)  # (rows, table_size, n)
        tables.scatter_add_(1, self.left.expand_as(self.right), self.right)

    def gram(self, sides: int) -> Tensor:
        """As ``Dense.gram``. Two positions contribute only if they looked up the same index."""
        indices = _group_sides(self.left, sides)  # (count, sides × positions, 1)
        is_same_index = indices == indices.mT
        return _sum_positions(is_same_index * _position_products(self.right, sides), sides)

    def project(self, vector: Tensor, rows: slice = ALL) -> Tensor:
        """As ``Dense.project``. Only the entries of ``vector`` that were looked up are read."""
        entries = vector[self.left[rows, :, 0]]  # (rows, positions, n)
        return (entries * self.right[rows]).sum((1, 2))


Block = Dense | Outer | Lookup
#: For each side, one block for each use of the parameter.
_FactoredSides = Sequence[Sequence[Outer | Lookup]]


def outer_is_cheaper(positions: int, m: int, n: int) -> bool:
    """Whether the gradients of an (m, n) matrix are cheaper to keep factored than to materialize.

    The costs are those of one example, counted in multiplications.
    """
    factored_cost = positions * (2 * positions * (m + n) + m * n)
    return factored_cost < _MEMORY_COST * m * n


def join(*sides: Sequence[Block]) -> Block:
    """Merge the blocks of one parameter into one block of sides × count rows.

    Args:
        *sides: For each side, one block of ``count`` rows for each use of the parameter. The uses
            add up, as those of tied weights do. A side without any use has zero gradients.
    """
    blocks = [block for side in sides for block in side]
    first = blocks[0]
    is_one_kind = all(sides) and all(type(block) is type(first) for block in blocks)
    if not is_one_kind:
        return _materialize(sides, first)
    if isinstance(first, Dense):
        if len(blocks) == len(sides):  # one use on each side, so there is nothing to add up
            return Dense(_cat([block.dense() for block in blocks]))
        return _materialize(sides, first)
    factored = cast(_FactoredSides, sides)
    if isinstance(first, Lookup):
        return Lookup(*_stack_factors(factored), first.table_size)
    positions = max(sum(block.left.shape[1] for block in side) for side in factored)
    if outer_is_cheaper(positions, first.left.shape[2], first.right.shape[2]):
        return Outer(*_stack_factors(factored))
    return _materialize(sides, first)


def _materialize(sides: Sequence[Sequence[Block]], first: Block) -> Dense:
    """Add up each side's uses, element by element. ``first`` gives the sizes, type and device."""
    like = first.values if isinstance(first, Dense) else first.right
    values = like.new_empty(len(sides), len(like), first.width)  # (sides, count, width)
    for side, total in zip(sides, values, strict=True):
        # An `Outer` goes first if there is one, since it needs no zeros to start from.
        remaining = sorted(side, key=lambda block: not isinstance(block, Outer))
        if remaining and isinstance(leading := remaining[0], Outer):
            leading.write_to(total)
            del remaining[0]
        else:
            total.zero_()
        for block in remaining:
            block.add_to(total)
    return Dense(values.flatten(0, 1))


def _stack_factors(sides: _FactoredSides) -> tuple[Tensor, Tensor]:
    """The left and right factors of all sides. A side's further uses become further positions."""
    lefts = [_cat([block.left for block in side], dim=1) for side in sides]
    rights = [_cat([block.right for block in side], dim=1) for side in sides]
    return _pad_and_cat(lefts), _pad_and_cat(rights)


def _pad_and_cat(factors: list[Tensor]) -> Tensor:
    """From each side's (count, its own positions, n) to (sides × count, most positions, n).

    A side with fewer positions is padded with zeros, which add nothing to a gradient.
    """
    positions = max(factor.shape[1] for factor in factors)
    padded = []
    for factor in factors:
        missing = positions - factor.shape[1]
        padded.append(F.pad(factor, (0, 0, 0, missing)) if missing else factor)
    return _cat(padded)


def _cat(parts: list[Tensor], dim: int = 0) -> Tensor:
    """``torch.cat``, without a copy where there is only one part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _select(tensor: Tensor, rows: slice) -> Tensor:
    """``tensor[rows]``, without an operation where that is all of it."""
    return tensor if rows is ALL else tensor[rows]


def _group_sides(factor: Tensor, sides: int) -> Tensor:
    """From (sides × count, positions, n) to (count, sides × positions, n)."""
    if sides == 1:
        return factor
    rows, positions, features = factor.shape
    count = rows // sides
    if positions == 1:  # the same result in fewer operations
        return factor.reshape(sides, count, features).transpose(0, 1)
    return factor.reshape(sides, count, positions, features).transpose(0, 1).flatten(1, 2)


def _position_products(factor: Tensor, sides: int) -> Tensor:
    """For each i, the inner products among all positions of the i-th rows of all sides.

    From (sides × count, positions, n) to (count, sides × positions, sides × positions).
    """
    grouped = _group_sides(factor, sides)
    if grouped.shape[1] == 1:  # the only product is a squared norm
        return torch.linalg.vector_norm(grouped, dim=2, keepdim=True).square()
    return torch.bmm(grouped, grouped.mT)


def _sum_positions(products: Tensor, sides: int) -> Tensor:
    """From (count, sides × positions, sides × positions) to (count, sides, sides)."""
    positions = products.shape[1] // sides
    if positions == 1:
        return products
    return products.view(-1, sides, positions, sides, positions).sum((2, 4))
