"""Names the operation that couples the examples of a batch, for the message that says why a step is replayed."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_cmi._measure.step import BatchRejected, MicroBatch, Runner, side_loss

_LIBRARIES = tuple(str(Path(file).parents[up]) for file, up in ((torch.__file__, 0), (__file__, 1)))
_LINEAR = (
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "_to_copy",
    "view",
    "clone",
    "detach",
    "stack",
    "sum",
    "mean",
)
_REORDERS = ("sort", "topk", "cumsum", "roll", "randperm")


@dataclass(frozen=True)
class _Operation:
    name: str
    inputs: list[Tensor]
    output: Tensor
    place: str
    is_random: bool


class _Trace(TorchDispatchMode):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.operations: list[_Operation] = []
        self._layers = {id(layer): name for name, layer in module.named_modules()}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        inputs, outputs = (
            [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]
            for tree in (args, result)
        )
        name, is_random = op.overloadpacket.__name__, torch.Tag.nondeterministic_seeded in op.tags
        self.operations += [
            _Operation(name, inputs, x, self._place(), is_random)
            for x in outputs
            if not x.is_nested
        ]
        return result

    def _place(self) -> str:
        frame, layer, line = inspect.currentframe(), "", ""
        while frame is not None and not (layer and line):
            layer = layer or self._layers.get(id(frame.f_locals.get("self")), "")
            if not line and not frame.f_code.co_filename.startswith(_LIBRARIES):
                line = f" at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            frame = frame.f_back
        return f" in `{layer}`{line}" if layer else line


def find_culprit(runner: Runner, micro: MicroBatch) -> str | None:
    """The likeliest one, from the shapes of all tensors on the way to the loss in batches of two sizes."""
    traces, losses = [_Trace(runner.module), _Trace(runner.module)], []
    for trace, size in zip(traces, (7, 11), strict=True):
        try:
            losses.append(side_loss(runner, micro, ([*micro.examples[:7]] * size)[:size], trace))
        except BatchRejected:
            return None
    small, large = (
        _leading_to(loss, trace.operations) for loss, trace in zip(losses, traces, strict=True)
    )
    if [x.name for x in small] != [x.name for x in large]:
        return None
    pooled: dict[
        int, _Operation
    ] = {}  # for a tensor that sums up the batch, the operation that first did so
    suspects = []
    for one, other in zip(small, large, strict=True):
        dims = _grown(one.output, other.output)
        source = next((pooled[id(x)] for x in one.inputs if id(x) in pooled), None)
        if (
            dims > 1
            or (dims and source)
            or one.name in _REORDERS
            or (one.is_random and not one.output.is_floating_point())
        ):
            return _describe(source if dims == 1 and source else one)
        if not dims and (source or any(map(_grown, one.inputs, other.inputs))):
            pooled[id(one.output)] = source or one
            suspects += [one] * (one.name not in _LINEAR and "nll_loss" not in one.name)
            suspects += [
                pooled[id(x)] for x in one.inputs[1:] if one.name == "div" and id(x) in pooled
            ]
    return _describe(suspects[0]) if suspects else None


def _leading_to(loss: Tensor | None, operations: Sequence[_Operation]) -> list[_Operation]:
    needed, kept = {id(loss)}, []
    for operation in reversed(operations):
        if id(operation.output) in needed:
            needed.update(map(id, operation.inputs))
            kept.append(operation)
    return kept[::-1]


def _grown(small: Tensor, large: Tensor) -> int:
    """How many dimensions grow with the batch."""
    return sum(a != b for a, b in zip(small.shape, large.shape, strict=False))


def _describe(operation: _Operation) -> str:
    return f"`{operation.name}`{operation.place}"
