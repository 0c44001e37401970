"""The layer rules: how one example's gradient follows from a layer's input and output gradient.

A rule is keyed by an autograd node, not by a module type. So it also serves layers that call
``torch.nn.functional`` themselves, as attention does, and no use of a parameter can go unseen.

A rule takes the node, the position of the parameter among the node's inputs, and the parameter's shape there.
It returns None if it does not cover that use.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch.nn.grad as grad
from torch import Tensor

from lightning_cmi._per_example.blocks import Block, Dense, Lookup, Outer, outer_is_cheaper


@dataclass(frozen=True)
class Recipe:
    """How to build a block for one use of a parameter.

    ``build`` gets the output gradient and then each saved tensor, cut to (rows, positions, *its last dimensions*).
    ``dims``, and the number beside each saved tensor, count those; all earlier dimensions are examples and positions.
    Where the output gradient is laid out otherwise, the two dimensions in ``swap`` are exchanged first.
    """

    build: Callable[..., Block]
    dims: int
    saved: tuple[tuple[Tensor, int], ...] = ()
    swap: tuple[int, int] | None = None


Rule = Callable[[Any, int, torch.Size], Recipe | None]


def output_shape(node: Any, output: int = 0) -> torch.Size:
    """The shape of the tensor that a node made in the forward pass."""
    return torch.Size(node._input_metadata[output].shape)


def saved(node: Any, name: str) -> Tensor | None:
    """A tensor that a node has saved. None under activation checkpointing, where reading it runs the pass again."""
    is_packed = getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", None)
    return None if is_packed else getattr(node, f"_saved_{name}")


def _recipe(node: Any, build: Callable[..., Block], dims: int, **saved_dims: int) -> Recipe | None:
    found = tuple(
        (tensor, n) for name, n in saved_dims.items() if (tensor := saved(node, name)) is not None
    )
    return Recipe(build, dims, found) if len(found) == len(saved_dims) else None


def matrix(d: Tensor, a: Tensor) -> Outer:
    """The gradient of W in ``a @ W``."""
    return Outer(a, d)


def _mm(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    """Also a batch of one matrix, which is what ``einsum`` makes of a parameter."""
    if shape[:-2].numel() > 1:
        return None
    if position == 1:
        return _recipe(node, matrix, 1, **{"self": 1})
    columns = saved(node, "mat2")
    return None if columns is None else Recipe(Outer, 1, ((columns.mT, 1),), swap=(-1, -2))


def _addmm(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    if node._saved_alpha != 1 or node._saved_beta != 1 or position == 1:
        return None
    return _recipe(node, matrix, 1, mat1=1) if position == 2 else _broadcast(node, position, shape)


def _linear(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    if position == 1:
        return _recipe(node, Outer, 1, input=1)
    return _broadcast(node, position, shape) if position == 2 else None


def _mv(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    return (
        _recipe(node, lambda d, a: _reduce_to(shape, d[..., None], a), 0, **{"self": 1})
        if position
        else None
    )


def _reduce_to(shape: torch.Size, d: Tensor, a: Tensor | None = None) -> Dense:
    values = d if a is None else d * a
    values = values.squeeze(1) if values.shape[1] == 1 else values.sum(1)
    if values.shape[1:] != shape:
        values = values.sum_to_size(len(values), *shape)
    return Dense(values if values.ndim == 2 else values.reshape(len(values), -1))


def _broadcast(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    """A parameter that is repeated for every example: a bias, a class token, a table of positions."""
    while shape and shape[0] == 1:
        shape = shape[1:]
    whole = output_shape(node)
    if len(whole) > len(shape):
        return Recipe(partial(_reduce_to, shape), len(shape))
    if (
        len(whole) == len(shape) > 2
        and shape[1] == 1
        and (whole[1] > 1 or node.name() != "MulBackward0")
    ):
        return Recipe(
            partial(_reduce_to, shape[:1] + shape[2:]), len(shape) - 1, swap=(0, 1)
        )  # the sequence first
    return None


def _repeat(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    whole = output_shape(node)
    is_broadcast = all(
        size in (1, total) for size, total in zip(shape[::-1], whole[::-1], strict=False)
    )
    return _broadcast(node, position, shape) if is_broadcast else None


def _add(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    return _broadcast(node, position, shape) if node._saved_alpha == 1 else None


def _times(
    node: Any, position: int, shape: torch.Size, factor: Callable[[], Tensor | None]
) -> Recipe | None:
    """A repeated parameter in an elementwise operation, whose derivative ``factor`` gives."""
    if (plain := _broadcast(node, position, shape)) is None:
        return None
    with torch.no_grad():
        found = factor()
    if found is None:
        return None
    whole = found.expand(output_shape(node))
    return replace(
        plain, saved=((whole.transpose(*plain.swap) if plain.swap else whole, plain.dims),)
    )


def _mul(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    return _times(node, position, shape, partial(saved, node, "self" if position else "other"))


def _sub(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    plain, sign = _broadcast(node, position, shape), -node._saved_alpha if position else 1
    return plain and replace(plain, build=lambda d: plain.build(d * sign))


def _div(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    def derivative() -> Tensor | None:
        below = saved(node, "other")
        above = saved(node, "self") if position else below
        return (
            None if above is None or below is None else -above / below**2 if position else 1 / below
        )

    return _times(node, position, shape, derivative)


def _where(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    chosen = saved(node, "condition")
    return (
        None
        if chosen is None
        else _times(node, position, shape, lambda: ~chosen if position else chosen)
    )


def _prelu(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    a = saved(node, "self") if position else None
    return None if a is None else _times(node, position, shape, lambda: a.clamp_max(0))


def _embedding(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    padding = node._saved_padding_idx

    def build(d: Tensor, indices: Tensor) -> Block:
        indices = indices[..., None].long()
        return Lookup(indices, d * (indices != padding) if 0 <= padding < shape[0] else d, shape[0])

    return None if node._saved_scale_grad_by_freq else _recipe(node, build, 1, indices=0)


def _layer_norm(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    def build(d: Tensor, a: Tensor, mean: Tensor, inverse_deviation: Tensor) -> Block:
        return _reduce_to(shape, d, (a - mean) * inverse_deviation)

    if position == 1:
        return _recipe(
            node, build, len(shape), input=len(shape), result1=len(shape), result2=len(shape)
        )
    return _broadcast(node, position, shape) if position == 2 else None


def _rms_norm(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    a, inverse = saved(node, "input"), saved(node, "result1")
    if position != 1 or a is None or inverse is None:
        return None
    pieces = ((a, len(shape)), (inverse.reshape(-1, *[1] * len(shape)), len(shape)))
    return Recipe(lambda d, a, inverse: _reduce_to(shape, d, a * inverse), len(shape), pieces)


def _per_channel(values: Tensor) -> Dense:
    return Dense(values.sum((1, *range(3, values.ndim))))


def _channel_norm(
    node: Any, position: int, normalise: Callable[..., Tensor], **statistics: int
) -> Recipe | None:
    def build(d: Tensor, *saved: Tensor) -> Block:
        return _per_channel(
            d * normalise(*(tensor.flatten(0, 1) for tensor in saved)).reshape(d.shape)
        )

    dims = len(output_shape(node)) - 1
    if position == 1:
        return _recipe(node, build, dims, input=dims, **statistics)
    return Recipe(_per_channel, dims) if position == 2 else None


def _group_norm(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    def normalise(a: Tensor, mean: Tensor, inverse_deviation: Tensor) -> Tensor:
        return (a.reshape(*mean.shape, -1) - mean[..., None]) * inverse_deviation[..., None]

    return _channel_norm(node, position, normalise, result1=1, result2=1)


def _frozen_batch_norm(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    if getattr(node, "_saved_training", False):
        return None
    eps = node._saved_epsilon if hasattr(node, "_saved_epsilon") else node._saved_eps
    statistics = {"running_mean": node._saved_running_mean, "running_var": node._saved_running_var}
    return _channel_norm(node, position, partial(F.batch_norm, **statistics, eps=eps))


def _convolution(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    dims = len(output_shape(node)) - 1
    if position != 1:
        return Recipe(_per_channel, dims) if position == 2 else None
    geometry = (
        shape,
        node._saved_stride,
        node._saved_padding,
        node._saved_dilation,
        node._saved_groups,
    )
    kernel = partial(_kernel, *geometry)
    # A transposed convolution is a convolution with input and output gradient exchanged.
    build = (
        (lambda d, a: kernel(a, d))
        if getattr(node, "_saved_transposed", "Transpose" in node.name())
        else kernel
    )
    return _recipe(
        node, build, dims, **{"input" if hasattr(node, "_raw_saved_input") else "self": dims}
    )


def _kernel(
    shape: torch.Size, stride: Any, padding: Any, dilation: Any, groups: int, d: Tensor, a: Tensor
) -> Block:
    """With few positions, a convolution is a linear layer on patches. With many, its gradients are written out."""
    rows, sizes, space, width = len(d), d.shape[3:], len(shape) - 2, math.prod(shape[1:])
    if groups > 1 or not outer_is_cheaper(d.shape[1] * math.prod(sizes), shape[0], width):
        # The examples become groups of one convolution, whose weight gradient then holds each one's own.
        d, a = (tensor.transpose(0, 1).flatten(1, 2) for tensor in (d, a))
        weight_gradient = getattr(grad, f"conv{space}d_weight")
        values = weight_gradient(
            a, (rows * shape[0], *shape[1:]), d, stride, padding, dilation, rows * groups
        )
        return Dense(values.reshape(rows, -1))
    a = F.pad(a, [side for pad in reversed(padding) for side in (pad, pad)])
    steps = a.stride()[3:]
    patches = a.as_strided(
        (*a.shape[:3], *shape[2:], *sizes),
        (*a.stride()[:3], *map(operator.mul, steps, dilation), *map(operator.mul, steps, stride)),
    )
    right = patches.movedim(1, 2 + space).reshape(rows, width, -1).mT
    return Outer(d.movedim(1, 2).reshape(rows, shape[0], -1).mT, right)


#: The nodes of BatchNorm, on any device.
BATCH_NORMS = (
    "NativeBatchNormBackward0",
    "NativeBatchNormLegitBackward0",
    "NativeBatchNormLegitNoTrainingBackward0",
    "BatchNormNoUpdateBackward0",
    "CudnnBatchNormBackward0",
    "MiopenBatchNormBackward0",
)
_CONVOLUTIONS = (
    "Convolution",
    "ConvolutionOverrideable",
    "MpsConvolution",
    "MpsConvolutionTranspose",
)
RULES: dict[str, Rule] = {
    "AddmmBackward0": _addmm,
    "MmBackward0": _mm,
    "BmmBackward0": _mm,
    "MvBackward0": _mv,
    "LinearBackward0": _linear,  # MPS
    "AddBackward0": _add,
    "SubBackward0": _sub,
    "MulBackward0": _mul,
    "DivBackward0": _div,
    "WhereBackward0": _where,
    "PreluKernelBackward0": _prelu,
    "ExpandBackward0": _broadcast,
    "RepeatBackward0": _repeat,
    "EmbeddingBackward0": _embedding,
    "NativeLayerNormBackward0": _layer_norm,
    "NativeGroupNormBackward0": _group_norm,
    "FusedRmsNormBackward0": _rms_norm,  # CUDA
    **dict.fromkeys(BATCH_NORMS, _frozen_batch_norm),
    **{f"{name}Backward0": _convolution for name in _CONVOLUTIONS},
}
