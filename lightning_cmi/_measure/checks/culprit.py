"""Names the operation that couples the examples of a batch, for the note on why a step is replayed.

It traces the training step at two batch sizes. A dimension that differs between the two traces
*grows* with the batch. A tensor without such a dimension that is made from one with it is *pooled*,
as a batch's mean is. The result is only a hint for the user: no number depends on it.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_cmi._measure.step import BatchRejected, MicroBatch, Runner, side_loss

_SIZES = (7, 11)  # primes, so that hardly any other dimension has one of them
#: Files in these folders, torch's and ours, are not the user's code.
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))
#: These may be applied to a pooled tensor without coupling anything, as in a plain mean.
_LINEAR = {
    *("add", "sub", "mul", "div", "neg", "stack", "sum", "mean"),
    *("_to_copy", "view", "clone", "detach"),
}
_REORDERS = ("sort", "topk", "cumsum", "roll", "randperm")


@dataclass(frozen=True)
class _Operation:
    """One output of one of torch's operations. ``place`` names the layer and the user's line."""

    name: str
    inputs: list[Tensor]
    output: Tensor
    place: str
    is_random: bool

    @property
    def moves_rows(self) -> bool:
        """Whether it reorders, or draws whole numbers, which usually serve as indices."""
        return self.name in _REORDERS or (self.is_random and not self.output.is_floating_point())

    def __str__(self) -> str:
        return f"`{self.name}`{self.place}"


class _Trace(TorchDispatchMode):
    """Under this mode a pass runs as usual, and all its operations are listed."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.operations: list[_Operation] = []
        self._layer_names = {id(layer): name for name, layer in module.named_modules()}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name, inputs = op.overloadpacket.__name__, _tensors(args)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        for output in _tensors(result):
            if not output.is_nested:
                self.operations.append(_Operation(name, inputs, output, self._place(), is_random))
        return result

    def _place(self) -> str:
        """The innermost layer that is running, and the innermost line of the user's code."""
        frame, layer, line = inspect.currentframe(), "", ""
        while frame is not None and not (layer and line):
            layer = layer or self._layer_names.get(id(frame.f_locals.get("self")), "")
            if not line and not frame.f_code.co_filename.startswith(_LIBRARIES):
                line = f" at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            frame = frame.f_back
        return f" in `{layer}`{line}" if layer else line


def find_culprit(runner: Runner, micro: MicroBatch) -> str | None:
    """The operation that most likely couples the examples, with its place, or else None."""
    traces = []
    for size in _SIZES:
        examples = list(islice(cycle(micro.examples[: _SIZES[0]]), size))
        trace = _Trace(runner.module)
        try:
            loss = side_loss(runner, micro, examples, trace)
        except BatchRejected:
            return None
        traces.append(_leading_to(loss, trace.operations))
    small, large = traces
    if [operation.name for operation in small] != [operation.name for operation in large]:
        return None
    culprit = _likeliest(small, large)
    return None if culprit is None else str(culprit)


def _likeliest(small: Sequence[_Operation], large: Sequence[_Operation]) -> _Operation | None:
    """The first sure coupling in two matching traces, or else the first suspicious operation."""
    pooled_by: dict[int, _Operation] = {}  # for each pooled tensor's id, what first pooled it
    suspects = []
    for operation, in_large in zip(small, large, strict=True):
        num_grown = _num_grown(operation.output, in_large.output)
        pooling = next((pooled_by[id(x)] for x in operation.inputs if id(x) in pooled_by), None)
        if num_grown == 1 and pooling:  # a statistic of the batch flows back into the examples
            return pooling
        if num_grown > 1 or operation.moves_rows:
            return operation
        if num_grown or not (pooling or any(map(_num_grown, operation.inputs, in_large.inputs))):
            continue
        pooled_by[id(operation.output)] = pooling or operation
        if operation.name not in _LINEAR and "nll_loss" not in operation.name:
            suspects.append(operation)
        if operation.name == "div":  # by something that was pooled, as in a weighted mean
            suspects += [pooled_by[id(x)] for x in operation.inputs[1:] if id(x) in pooled_by]
    return suspects[0] if suspects else None


def _leading_to(loss: Tensor | None, operations: Sequence[_Operation]) -> list[_Operation]:
    """Those of a trace's operations that the loss depends on."""
    needed, kept = {id(loss)}, []
    for operation in reversed(operations):
        if id(operation.output) in needed:
            needed.update(map(id, operation.inputs))
            kept.append(operation)
    return kept[::-1]


def _num_grown(small: Tensor, large: Tensor) -> int:
    """How many of a tensor's dimensions grow with the batch."""
    return sum(one != other for one, other in zip(small.shape, large.shape, strict=False))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
