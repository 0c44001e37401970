"""Inner products over all parameters, among per-example gradients and a few whole vectors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lightning_cmi._base.tensors import flat, inner, upload
from lightning_cmi._per_example.blocks import ALL, Block, Dense

_SMALL = 4096  # elements, below which handling a block costs more than copying it


@dataclass(frozen=True)
class Grams:
    """For each i, the Gram matrix of the i-th gradient of each side, and then of the whole vectors.

    There are three: with each parameter's part weighted by 1, by its gain, and by the square of its gain. A linear
    combination of those vectors is held as its coefficients, and never written out.
    """

    plain: Tensor
    gained: Tensor
    scaled: Tensor

    @property
    def units(self) -> tuple[Tensor, ...]:
        """The coefficients of each vector itself."""
        return _units(self.plain.shape[-1], self.plain.dtype, self.plain.device)


def product(gram: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The inner product of two combinations."""
    return (gram * x[..., :, None] * y[..., None, :]).sum((-1, -2))


def square(gram: Tensor, x: Tensor) -> Tensor:
    """The squared norm of a combination."""
    return product(gram, x, x).clamp_min(0)


class Basis:
    """Whole vectors, each a list that follows ``params``, against which per-example gradients are measured.

    The last vector's own square is left at 0. Unless the basis is ``complete``, so are the products of the others
    with it, and with every side but the first.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        gains: Sequence[float],
        vectors: Sequence[Sequence[Tensor]],
        complete: bool,
    ) -> None:
        self._places, self._gains = {param: place for place, param in enumerate(params)}, gains
        self._vectors, self._complete, self._device = vectors, complete, params[0].device
        wanted = _whole_products(len(vectors), complete)
        products = [inner(vectors[i], vectors[j]) for i, j in wanted]
        self._whole = (
            self._weights(range(len(params))) @ torch.stack(products, 1)
            if products
            else self._weights(())
        )

    def grams(self, blocks: Iterable[tuple[Tensor, Block]], sides: int, count: int) -> Grams:
        """From each parameter's block of ``sides`` × ``count`` rows. The blocks are let go of one by one."""
        found, places, small = [], [], {}  # type: ignore[var-annotated]
        for param, block in blocks:
            place = self._places[param]
            if isinstance(block, Dense) and param.numel() < _SMALL:
                small.setdefault((self._gains[place], param.dtype), []).append(
                    (place, block.values)
                )
            else:
                found += self._products(
                    block, [vector[place] for vector in self._vectors], sides, count
                )
                places.append(place)
        for group in small.values():
            vectors = [
                torch.cat([flat(vector[place]) for place, _ in group]) for vector in self._vectors
            ]
            found += self._products(
                Dense(torch.cat([values for _, values in group], 1)), vectors, sides, count
            )
            places.append(group[0][0])
        index, length = _layout(sides, count, len(self._vectors), self._complete, self._device)
        if found:
            sums = self._weights(places) @ torch.cat(found).view(len(places), -1).to(
                self._whole.dtype
            )
        else:  # no gradient reached any parameter
            sums = self._whole.new_zeros(3, length)
        return Grams(*torch.cat([sums, self._whole, sums.new_zeros(3, 1)], 1)[:, index].unbind())

    def _products(
        self, block: Block, vectors: list[Tensor], sides: int, count: int
    ) -> list[Tensor]:
        rows = ALL if self._complete or sides == 1 else slice(count)
        projections = [block.project(vector, rows) for vector in vectors[:-1]]
        return [block.gram(sides).reshape(-1), *projections, block.project(vectors[-1])]

    def _weights(self, places: Iterable[int]) -> Tensor:
        gains = [self._gains[place] for place in places]
        return upload([[gain**power for gain in gains] for power in range(3)], self._device)


def _whole_products(count: int, complete: bool) -> list[tuple[int, int]]:
    return [(i, j) for i in range(count - 1) for j in range(i, count - 1 + complete)]


@lru_cache(maxsize=64)
def _layout(
    sides: int, count: int, vectors: int, complete: bool, device: torch.device
) -> tuple[Tensor, int]:
    """Where each entry of the Gram matrices is among a block's products, then the whole ones, then a zero.

    Returns also the number of a block's products.
    """
    size, taken = sides + vectors, count * sides * sides
    index = np.full((count, size, size), -1)
    index[:, :sides, :sides] = np.arange(taken).reshape(count, sides, sides)
    for k in range(sides, size):
        known = sides if complete or k == size - 1 else 1
        index[:, k, :known] = index[:, :known, k] = (
            taken + np.arange(known * count).reshape(known, count).T
        )
        taken += known * count
    for place, (i, j) in enumerate(_whole_products(vectors, complete), taken):
        index[:, sides + i, sides + j] = index[:, sides + j, sides + i] = place
    return upload(index, device, torch.long), taken


@lru_cache(maxsize=16)
def _units(size: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    return torch.eye(size, dtype=dtype, device=device).unbind()
