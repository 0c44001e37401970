"""Gives the rows of a small side pass the dropout masks, and other random draws, that chosen rows had in the real pass.

Masks are taken from the real pass's graph. Draws that it does not keep are made again, by running the real batch as far
as the last of them. A twin thus shares its member's masks, as it does under replay. Where a side pass is padded to
another length, the masks are cut short or go on with fresh values. A fused kernel that hides its mask gets a fresh one.
Operations that are not listed here run as they are; if that matters, the checks show it.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._base.tensors import upload
from lightning_cmi._measure.calibration.plan import Draw, Plan
from lightning_cmi._measure.checks.tolerance import narrowest
from lightning_cmi._measure.step import MicroBatch, NeedsReplay, Runner

_aten = torch.ops.aten
_BERNOULLI, _FUSED_DROPOUT = _aten.bernoulli_.float, _aten.native_dropout.default
_IN_PLACE = (_BERNOULLI, _aten.uniform_.default, _aten.normal_.default)
_FILLS = {
    _aten.rand: _aten.uniform_.default,
    _aten.rand_like: _aten.uniform_.default,
    _aten.randn: _aten.normal_.default,
    _aten.randn_like: _aten.normal_.default,
}
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.linear, _aten.convolution)
_VARIES = "the random draws of the training step vary in number or shape (dropout and `randn_like` are fast)"
Fill = Callable[[Tensor, torch.Generator], Tensor]


@cache
def _is_listed(op: Any) -> bool:
    return op in _IN_PLACE or op is _FUSED_DROPOUT or op.overloadpacket in _FILLS


@cache
def _dropout_argument(op: Any) -> int | None:
    names = [argument.name for argument in op._schema.arguments]
    return names.index("dropout_p") if "dropout_p" in names else None


def _hides_mask(op: Any, args: Sequence[Any]) -> bool:
    """Whether this is a fused kernel, such as attention's on CUDA, with dropout inside it."""
    place = _dropout_argument(op)
    return place is not None and place < len(args) and args[place] > 0


class _Enough(BaseException):
    """Ends a pass whose draws have all been seen. The user's code does not catch it."""


class DrawRecorder(TorchDispatchMode):
    """Keeps the random tensors of a pass as they were drawn, up to ``limit``, and notes the shapes of all others."""

    def __init__(self, limit: int | None = None) -> None:
        super().__init__()
        self.drawn: list[Tensor] = []
        self.shapes: set[torch.Size] = set()
        self._originals: list[tuple[Tensor, bool]] = []
        #: The narrowest type in which the pass has multiplied matrices.
        self.narrowest = torch.float64
        self._limit, self.has_hidden_masks, self.has_other_draws = limit, False, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not result.is_nested:
            self.shapes.add(result.shape)
        if op.overloadpacket in _PRODUCTS and result.is_floating_point():
            self.narrowest = narrowest([self.narrowest, result.dtype])
        self.has_hidden_masks |= _hides_mask(op, args)
        if _is_listed(op):
            tensor = result[1] if op is _FUSED_DROPOUT else result
            self._originals.append((tensor, op in (_BERNOULLI, _FUSED_DROPOUT)))
            self.drawn.append(tensor.clone())
            if len(self.drawn) == self._limit:
                raise _Enough
        elif torch.Tag.nondeterministic_seeded in op.tags and _dropout_argument(op) is None:
            self.has_other_draws = True
        return result

    def layout(self, other: "DrawRecorder", factors: Sequence[Tensor | None]) -> list[Draw]:
        """From this pass, with its graph's ``factors``, and from a pass of another batch size."""
        if [x.ndim for x in self.drawn] != [x.ndim for x in other.drawn]:
            raise NeedsReplay(_VARIES)
        places = {(x.data_ptr(), x.shape): k for k, x in enumerate(factors) if x is not None}
        draws = []
        for drawn, (now, is_mask), second in zip(
            self.drawn, self._originals, other.drawn, strict=True
        ):
            is_intact = (
                torch.equal(now != 0, drawn != 0) if is_mask else torch.equal(now, drawn)
            )  # masks get scaled
            dim = next(
                (dim for dim, size in enumerate(drawn.shape) if size != second.shape[dim]), None
            )
            draws.append(Draw(dim, places.get((now.data_ptr(), now.shape)) if is_intact else None))
        return draws


class BatchDraws:
    """The random tensors of a batch of ``size`` examples. Further rows and positions are drawn from ``seed``."""

    def __init__(
        self, runner: Runner, plan: Plan, tensors: Sequence[Tensor], size: int, seed: int
    ) -> None:
        self._streams, self._layout, self._seed = runner.streams, plan.draws, seed
        self._is_needed, self._reseeds = bool(plan.draws or plan.unfused), 0
        self._tensors = [
            _rows_first(x, draw.dim, size) for x, draw in zip(tensors, plan.draws, strict=True)
        ]

    @classmethod
    def of(
        cls, runner: Runner, plan: Plan, micro: MicroBatch, known: dict[int, Tensor], seed: int
    ) -> "BatchDraws":
        """Those of a real micro-batch, of which some are ``known`` from its graph."""
        if not (
            plan.draws or micro.is_plainly_made
        ):  # a collator that has begun to draw changes no graph
            with DrawRecorder() as recorder:
                runner.make_batch(micro, micro.examples[:2])
            if recorder.drawn:
                raise NeedsReplay(_VARIES)
        if missing := [number for number in range(len(plan.draws)) if number not in known]:
            with suppress(_Enough), DrawRecorder(missing[-1] + 1) as recorder:
                runner.loss(micro, runner.make_batch(micro, micro.examples))
            if len(recorder.drawn) <= missing[-1]:
                raise NeedsReplay(_VARIES)
            known = known | dict(enumerate(recorder.drawn))
        return cls(
            runner, plan, [known[number] for number in range(len(plan.draws))], micro.size, seed
        )

    def only(self, rows: Sequence[int], seed: int) -> "BatchDraws":
        """Some of the rows, renumbered from 0. Further ones are fresh."""
        part, draws = copy.copy(self), zip(self._tensors, self._layout, strict=True)
        part._tensors, part._seed = (
            [x if draw.dim is None else _select(x, rows) for x, draw in draws],
            seed,
        )
        return part

    def mode(self, rows: Sequence[int]) -> TorchDispatchMode | None:
        """Under it, row i of a pass gets the draws of ``rows[i]``."""
        return _SharedDraws(self, rows) if self._is_needed else None

    @contextmanager
    def reseeded(self) -> Iterator[None]:
        """Inside, the random streams give values that they give nowhere else."""
        self._reseeds += 1
        with self._streams.forked():
            self._streams.seed(derive_seed(self._seed, "hidden masks", self._reseeds))
            yield

    def take(self, number: int, like: Tensor, rows: Sequence[int], fill: Fill) -> Tensor:
        """A draw in the shape of ``like``."""
        if number >= len(self._layout):
            raise NeedsReplay(_VARIES)
        dim, have = self._layout[number].dim, self._tensors[number]
        shape = _rows_first(like, dim, len(rows)).shape
        if len(shape) != have.ndim:
            raise NeedsReplay(_VARIES)
        needed = list(map(max, have.shape, shape if dim is None else (max(rows) + 1, *shape[1:])))
        if needed != list(have.shape):
            generator = torch.Generator(have.device).manual_seed(
                derive_seed(self._seed, number, needed)
            )
            self._tensors[number] = fill(have.new_empty(needed), generator)
            self._tensors[number][tuple(map(slice, have.shape))] = have
        taken = self._tensors[number] if dim is None else _select(self._tensors[number], rows)
        taken = taken if taken.shape == shape else taken[tuple(map(slice, shape))]
        return taken if dim is None else taken.movedim(0, dim).flatten(dim, dim + 1)


def _select(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    return tensor.index_select(0, upload(rows, tensor.device, torch.long))


def _rows_first(tensor: Tensor, dim: int | None, count: int) -> Tensor:
    if dim is None:
        return tensor
    if dim >= tensor.ndim or tensor.shape[dim] % count:
        raise NeedsReplay(_VARIES)
    return tensor.unflatten(dim, (count, tensor.shape[dim] // count)).movedim(dim, 0)


class _SharedDraws(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch would otherwise wrap the call for each operation, which costs as much as a small one does."""
        return False

    def __init__(self, draws: BatchDraws, rows: Sequence[int]) -> None:
        super().__init__()
        self._draws, self._rows, self._count = draws, rows, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _hides_mask(
            op, args
        ):  # from the real pass's random state it would repeat another example's mask
            with self._draws.reseeded():
                return op(*args, **(kwargs or {}))
        if not _is_listed(op):
            return op(*args, **(kwargs or {}))
        if op is _FUSED_DROPOUT:
            source, p = args[:2]
            mask = self._take(source, _BERNOULLI, (1 - p,))
            return source * mask * (1 / (1 - p) if p < 1 else 0), mask
        if op in _IN_PLACE:
            return args[0].copy_(self._take(args[0], op, args[1:]))
        options = {key: value for key, value in (kwargs or {}).items() if key != "generator"}
        target = (torch.empty_like if isinstance(args[0], Tensor) else torch.empty)(
            args[0], **options
        )
        return target.copy_(self._take(target, _FILLS[op.overloadpacket], ()))

    def _take(self, like: Tensor, op: Any, arguments: Sequence[Any]) -> Tensor:
        self._count += 1
        taken = self._draws.take(
            self._count - 1, like, self._rows, lambda x, g: op(x, *arguments, generator=g)
        )
        return taken != 0 if op is _BERNOULLI else taken
