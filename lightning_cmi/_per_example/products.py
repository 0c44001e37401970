"""Inner products over all parameters, among per-example gradients and a few whole vectors.

An engine makes a ``Basis`` of one step's whole vectors, and hands it the blocks that were read. The
``Grams`` that it gets back are all that ``_measure/terms.py`` needs to compute the step's terms.

- A *whole vector* has one tensor for each parameter, such as the batch's gradient or the noise.
- A *block* holds one parameter's per-example gradients, one in each *row* (see ``blocks.py``).
- A *side* is a set of ``count`` rows, such as some members, or their twins. The i-th row of a side
  is compared with the i-th rows of the other sides, and with the whole vectors.
- ``size`` is the number of sides plus the number of whole vectors.
- A parameter's *gain* turns a change of its gradient into a shift: η/σ for Langevin dynamics.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_cmi._base.tensors import flat, inner, upload
from lightning_cmi._per_example.blocks import ALL, Block, Dense

#: Dense blocks of parameters with fewer elements are concatenated, and handled as one. At that
#: size, the operations on a block cost more than a copy of it.
_SMALL_PARAMETER = 4096
#: The powers of the gain that weight ``plain``, ``gained`` and ``scaled``.
_GAIN_POWERS = (0, 1, 2)


@dataclass(frozen=True)
class Grams:
    """For each i, the Gram matrix of the i-th row of each side, followed by the whole vectors.

    With members and twins as the sides, and the gradient G and the noise ε as the whole vectors,
    the i-th matrix holds the inner products among (member i, twin i, G, ε). A linear combination of
    those is never materialized. It is held as its ``size`` coefficients: member i minus twin i is
    (1, -1, 0, 0).

    Attributes:
        plain: (count, size, size), the inner products as they are.
        gained: The same, with each parameter's part multiplied by its gain.
        scaled: The same, with each parameter's part multiplied by the square of its gain.
    """

    plain: Tensor
    gained: Tensor
    scaled: Tensor

    @property
    def units(self) -> tuple[Tensor, ...]:
        """The coefficients, (size,), of each side and then of each whole vector by itself."""
        return _unit_vectors(self.plain.shape[-1], self.plain.dtype, self.plain.device)


def product(gram: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The inner product of two linear combinations: (..., count).

    ``gram`` is (count, size, size). The coefficients ``x`` and ``y`` broadcast to
    (..., count, size).
    """
    return (gram * x[..., :, None] * y[..., None, :]).sum((-1, -2))


def square(gram: Tensor, x: Tensor) -> Tensor:
    """The squared norm of a linear combination, kept from being rounded below 0: (..., count)."""
    return product(gram, x, x).clamp_min(0)


class _SmallBlock(NamedTuple):
    """A small parameter's place among the parameters, and its gradients: (rows, width)."""

    place: int
    values: Tensor


class Basis:
    """The whole vectors of one step, against which per-example gradients are measured.

    Products that no term needs are not computed, and are 0 in the Gram matrices. The last vector
    is the noise, or takes its place, and its own square is never computed.

    Args:
        params: The parameters. A *place* is an index into them.
        gains: The gain of each parameter.
        vectors: The whole vectors, each with one tensor for each parameter.
        complete: Whether to compute every other product. If not, the vectors before the last are
            multiplied only with each other and with the first side.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        gains: Sequence[float],
        vectors: Sequence[Sequence[Tensor]],
        *,
        complete: bool,
    ) -> None:
        self._places = {param: place for place, param in enumerate(params)}
        self._gains = gains
        self._vectors = vectors
        self._complete = complete
        self._device = params[0].device
        self._whole_products = self._multiply_whole_vectors()  # (3, products)

    def grams(self, blocks: Iterable[tuple[Tensor, Block]], sides: int, count: int) -> Grams:
        """Add up the inner products over all parameters, and arrange them as Gram matrices.

        Args:
            blocks: Each parameter with its block of sides × count rows. A large block is dropped
                before the next is asked for, so a generator keeps few of them in memory.
            sides: The number of sides.
            count: The number of rows on each side.
        """
        products, places = self._multiply_blocks(blocks, sides, count)
        index, per_block = _gram_index(
            sides, count, len(self._vectors), self._device, complete=self._complete
        )
        whole = self._whole_products
        if products:
            by_block = torch.cat(products).view(len(places), -1)  # (blocks, per_block)
            sums = self._gain_powers(places) @ by_block.to(whole.dtype)  # (3, per_block)
        else:  # no gradient reached any parameter
            sums = whole.new_zeros(len(_GAIN_POWERS), per_block)
        zero = sums.new_zeros(len(_GAIN_POWERS), 1)
        entries = torch.cat([sums, whole, zero], dim=1)
        return Grams(*entries[:, index].unbind())

    def _multiply_whole_vectors(self) -> Tensor:
        """The products that ``_whole_indices`` lists, for each power of the gain: (3, products)."""
        vectors = self._vectors
        indices = _whole_indices(len(vectors), complete=self._complete)
        if not indices:
            return self._gain_powers(places=())  # (3, 0)
        by_parameter = torch.stack([inner(vectors[i], vectors[j]) for i, j in indices], dim=1)
        return self._gain_powers(range(len(by_parameter))) @ by_parameter

    def _multiply_blocks(
        self, blocks: Iterable[tuple[Tensor, Block]], sides: int, count: int
    ) -> tuple[list[Tensor], list[int]]:
        """The products of one block after the other, and for each block a place with its gain."""
        products: list[Tensor] = []
        places = []
        small: dict[tuple[float, torch.dtype], list[_SmallBlock]] = {}  # by gain and type
        for param, block in blocks:
            place = self._places[param]
            if isinstance(block, Dense) and param.numel() < _SMALL_PARAMETER:
                group = small.setdefault((self._gains[place], param.dtype), [])
                group.append(_SmallBlock(place, block.values))
            else:
                parts = [vector[place] for vector in self._vectors]
                products += self._multiply_block(block, parts, sides, count)
                places.append(place)
        for group in small.values():
            merged = Dense(torch.cat([entry.values for entry in group], dim=1))
            parts = [
                torch.cat([flat(vector[entry.place]) for entry in group])
                for vector in self._vectors
            ]
            products += self._multiply_block(merged, parts, sides, count)
            places.append(group[0].place)
        return products, places

    def _multiply_block(
        self, block: Block, parts: list[Tensor], sides: int, count: int
    ) -> list[Tensor]:
        """One block's products, flat: among its sides, and then with each whole vector.

        ``parts`` has each whole vector's tensor for the block's parameter.
        """
        *earlier, last = parts
        rows = ALL if self._complete or sides == 1 else slice(count)  # or only the first side
        projections = [block.project(part, rows) for part in earlier]
        return [block.gram(sides).reshape(-1), *projections, block.project(last)]

    def _gain_powers(self, places: Iterable[int]) -> Tensor:
        """Each power of the gains of some parameters: (3, places)."""
        gains = [self._gains[place] for place in places]
        return upload([[gain**power for gain in gains] for power in _GAIN_POWERS], self._device)


def _whole_indices(num_vectors: int, *, complete: bool) -> list[tuple[int, int]]:
    """The (i, j), with i ≤ j, for which whole vector i is multiplied with whole vector j."""
    last = num_vectors - 1
    stop = num_vectors if complete else last
    return [(i, j) for i in range(last) for j in range(i, stop)]


@lru_cache(maxsize=64)
def _gram_index(
    sides: int, count: int, num_vectors: int, device: torch.device, *, complete: bool
) -> tuple[Tensor, int]:
    """Where each entry of the Gram matrices is found in the flat list of products.

    That list has a block's products in the order of ``Basis._multiply_block``, then those among the
    whole vectors, and at its end a zero for the entries that are not computed.

    Returns:
        The index, (count, size, size), and the number of products of one block.
    """
    size = sides + num_vectors
    index = np.full((count, size, size), -1)  # -1 is the zero at the end
    per_block = count * sides * sides
    index[:, :sides, :sides] = np.arange(per_block).reshape(count, sides, sides)
    for vector in range(sides, size):
        is_last = vector == size - 1
        projected = sides if complete or is_last else 1  # how many sides it is multiplied with
        found_at = per_block + np.arange(projected * count).reshape(projected, count).T
        index[:, vector, :projected] = found_at
        index[:, :projected, vector] = found_at
        per_block += projected * count
    for offset, (i, j) in enumerate(_whole_indices(num_vectors, complete=complete)):
        index[:, sides + i, sides + j] = per_block + offset
        index[:, sides + j, sides + i] = per_block + offset
    return upload(index, device, torch.long), per_block


@lru_cache(maxsize=16)
def _unit_vectors(size: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """The rows of the (size, size) identity matrix."""
    return torch.eye(size, dtype=dtype, device=device).unbind()
