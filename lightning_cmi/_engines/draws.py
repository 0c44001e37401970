"""Gives the rows of a small side pass the dropout masks that chosen rows had in the real pass.

Nothing is recorded in the real pass. With its random state restored, each random operation of the side pass is
run at the real batch's shape, which draws the real masks again, and the wanted rows are taken from them. A twin
thus shares its member's masks, as it does under replay. Operations that are not listed here run as they are; if
that matters, the probes show it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_cmi._engines.step import Inexact, upload

_aten = torch.ops.aten
_IN_PLACE = (_aten.bernoulli_.float, _aten.uniform_.default, _aten.normal_.default)
_FILLS = {
    _aten.rand: _aten.uniform_.default,
    _aten.rand_like: _aten.uniform_.default,
    _aten.randn: _aten.normal_.default,
    _aten.randn_like: _aten.normal_.default,
}
_FUSED_DROPOUT = _aten.native_dropout.default


def _is_listed(op: Any) -> bool:
    return op in _IN_PLACE or op is _FUSED_DROPOUT or op.overloadpacket in _FILLS


@dataclass(frozen=True)
class Draw:
    """Which dimension of a random tensor runs over the examples, if any, and the order of its dimensions in memory."""

    dim: int | None
    order: tuple[int, ...]


class Survey(TorchDispatchMode):
    """Notes the shapes of the tensors of a pass, and of the random ones in their order."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[torch.Size, tuple[int, ...]]] = []
        self._shapes: set[torch.Size] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not result.is_nested:
            self._shapes.add(result.shape)
        if _is_listed(op):
            tensor = args[0] if op is _FUSED_DROPOUT else result
            self.found.append((tensor.shape, tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))))
        return result

    def has_pairwise_tensor(self, other: "Survey", size: int, other_size: int) -> bool:
        """Whether a tensor has two dimensions that both grow with the batch, as a table of distances has."""
        for shape in self._shapes - other._shapes:
            grown = [
                sum(a != b for a, b in zip(shape, candidate, strict=True))
                for candidate in other._shapes
                if len(candidate) == len(shape)
                and all(a == b or a * other_size == b * size for a, b in zip(shape, candidate, strict=True))
            ]
            if min(grown, default=0) > 1:
                return True
        return False

    def against(self, other: "Survey") -> list[Draw]:
        """The dimension that differs between two batch sizes is the one that runs over the examples."""
        if [len(shape) for shape, _ in self.found] != [len(shape) for shape, _ in other.found]:
            raise Inexact("the random draws of the training step depend on the batch size")
        return [
            Draw(next((dim for dim, size in enumerate(shape) if size != second[dim]), None), order)
            for (shape, order), (second, _) in zip(self.found, other.found, strict=True)
        ]


class SharedDraws(TorchDispatchMode):
    """Row i of the pass gets the draws of real row ``rows[i]``.

    The first ``fresh`` rows get new draws from ``seed`` instead. ``cache`` keeps the real draws between the passes
    of one micro-batch.
    """

    def __init__(
        self, draws: Sequence[Draw], size: int, rows: Sequence[int], cache: dict[Any, Tensor], fresh: int, seed: int
    ) -> None:
        super().__init__()
        self._draws, self._size, self._rows, self._cache = enumerate(draws), size, rows, cache
        self._fresh, self._seed = fresh, seed

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_listed(op):
            return op(*args, **kwargs)
        number, draw = next(self._draws, (0, None))
        if draw is None:
            raise Inexact("the number of random draws in the training step varies")
        if op is _FUSED_DROPOUT:
            source, p = args[:2]
            mask = self._take(number, draw, source, lambda wide: op(wide.fill_(1), *args[1:])[1], _keeper(p))
            return source * mask * (1 / (1 - p) if p < 1 else 0), mask
        generator = kwargs.get("generator")
        if op in _IN_PLACE:
            target, fill, rest = args[0], op, args[1:]
        else:
            options = {key: value for key, value in kwargs.items() if key != "generator"}
            empty = torch.empty_like if isinstance(args[0], Tensor) else torch.empty
            target, fill, rest = empty(args[0], **options), _FILLS[op.overloadpacket], ()

        def sample(tensor: Tensor, generator: Any = generator) -> Tensor:
            return fill(tensor, *rest, generator=generator)

        return target.copy_(self._take(number, draw, target, sample, sample))

    def _take(self, number: int, draw: Draw, like: Tensor, real: Any, fresh: Any) -> Tensor:
        shape, dim, count = list(like.shape), draw.dim, len(self._rows)
        if len(shape) != len(draw.order) or (dim is not None and shape[dim] % count):
            raise Inexact("the shapes of the random draws in the training step vary")
        if dim is not None:
            shape[dim] = shape[dim] // count * self._size
        key = (number, *shape)
        if key not in self._cache:
            self._cache[key] = real(torch.empty_permuted(shape, draw.order, dtype=like.dtype, device=like.device))
        if dim is None:
            return self._cache[key]
        index = upload(self._rows, like.device, torch.long)
        taken = self._cache[key].unflatten(dim, (self._size, -1)).index_select(dim, index)
        if self._fresh:
            fresh(taken.narrow(dim, 0, self._fresh), torch.Generator(like.device).manual_seed(self._seed + number))
        return taken.flatten(dim, dim + 1)


def _keeper(p: float) -> Any:
    return lambda mask, generator: mask.bernoulli_(1 - p, generator=generator)
