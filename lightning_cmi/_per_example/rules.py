"""The layer rules: how one example's gradient follows from a layer's input and output gradient.

A rule is keyed by an autograd node, not by a module type. So it also serves layers that call
``torch.nn.functional`` themselves, as attention does, and no use of a parameter can go unseen.

A rule takes the node, the position of the parameter among the node's inputs, and the parameter's shape there.
It returns None if it does not cover that use.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch.nn.grad as grad
from torch import Tensor

from lightning_cmi._per_example.blocks import Block, Dense, Lookup, Outer, outer_is_cheaper


@dataclass
class Recipe:
    """How to build a block for one use of a parameter.

    ``build`` gets the output gradient and then each saved tensor, cut to (rows, positions, *its last dimensions*).
    ``dims``, and the number beside each saved tensor, count those; all earlier dimensions are examples and positions.
    """

    build: Callable[..., Block]
    dims: int
    saved: tuple[tuple[Tensor, int], ...] = ()


Rule = Callable[[Any, int, torch.Size], Recipe | None]


def output_shape(node: Any, output: int = 0) -> torch.Size:
    """The shape of the tensor that a node made in the forward pass."""
    return torch.Size(node._input_metadata[output].shape)


def _recipe(node: Any, build: Callable[..., Block], dims: int, **saved_dims: int) -> Recipe | None:
    # Under activation checkpointing, reading a saved tensor would run the forward pass again.
    if any(getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", None) for name in saved_dims):
        return None
    return Recipe(build, dims, tuple((getattr(node, f"_saved_{name}"), n) for name, n in saved_dims.items()))


def matrix(d: Tensor, a: Tensor) -> Outer:
    """The gradient of W in ``a @ W``."""
    return Outer(a, d)


def _mm(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    return _recipe(node, matrix, 1, **{"self": 1}) if position == 1 else None


def _addmm(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    if node._saved_alpha != 1 or node._saved_beta != 1 or position == 1:
        return None
    return _recipe(node, matrix, 1, mat1=1) if position == 2 else _broadcast(node, position, shape)


def _reduce_to(shape: torch.Size, d: Tensor, a: Tensor | None = None) -> Dense:
    values = (d if a is None else d * a).sum(1)
    return Dense(values.sum_to_size(len(values), *shape).reshape(len(values), -1))


def _broadcast(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    """A parameter that is repeated for every example: a bias, a class token, a table of positions."""
    while shape and shape[0] == 1:
        shape = shape[1:]
    return Recipe(partial(_reduce_to, shape), len(shape)) if len(output_shape(node)) > len(shape) else None


def _add(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    return _broadcast(node, position, shape) if node._saved_alpha == 1 else None


def _mul(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    plain = _broadcast(node, position, shape)
    recipe = plain and _recipe(node, plain.build, plain.dims, **{"self" if position else "other": plain.dims})
    return recipe if recipe and recipe.saved[0][0].shape == output_shape(node) else None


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
        return _recipe(node, build, len(shape), input=len(shape), result1=len(shape), result2=len(shape))
    return _broadcast(node, position, shape) if position == 2 else None


def _per_channel(values: Tensor) -> Dense:
    return Dense(values.sum((1, *range(3, values.ndim))))


def _channel_norm(node: Any, position: int, normalise: Callable[..., Tensor], **statistics: int) -> Recipe | None:
    def build(d: Tensor, *saved: Tensor) -> Block:
        return _per_channel(d * normalise(*(tensor.flatten(0, 1) for tensor in saved)).reshape(d.shape))

    dims = len(output_shape(node)) - 1
    if position == 1:
        return _recipe(node, build, dims, input=dims, **statistics)
    return Recipe(_per_channel, dims) if position == 2 else None


def _group_norm(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    def normalise(a: Tensor, mean: Tensor, inverse_deviation: Tensor) -> Tensor:
        return (a.reshape(*mean.shape, -1) - mean[..., None]) * inverse_deviation[..., None]

    return _channel_norm(node, position, normalise, result1=1, result2=1)


def _frozen_batch_norm(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    if node._saved_training:
        return None
    statistics = {"running_mean": node._saved_running_mean, "running_var": node._saved_running_var}
    return _channel_norm(node, position, partial(F.batch_norm, **statistics, eps=node._saved_eps))


def _convolution(node: Any, position: int, shape: torch.Size) -> Recipe | None:
    dims = len(output_shape(node)) - 1
    if position != 1:
        return Recipe(_per_channel, dims) if position == 2 else None
    geometry = (shape, node._saved_stride, node._saved_padding, node._saved_dilation, node._saved_groups)
    kernel = partial(_kernel, *geometry)
    # A transposed convolution is a convolution with input and output gradient exchanged.
    return _recipe(node, (lambda d, a: kernel(a, d)) if node._saved_transposed else kernel, dims, input=dims)


def _kernel(shape: torch.Size, stride: Any, padding: Any, dilation: Any, groups: int, d: Tensor, a: Tensor) -> Block:
    """With few positions, a convolution is a linear layer on patches. With many, its gradients are written out."""
    rows, sizes, space, width = len(d), d.shape[3:], len(shape) - 2, math.prod(shape[1:])
    if groups > 1 or not outer_is_cheaper(d.shape[1] * math.prod(sizes), shape[0], width):
        # The examples become groups of one convolution, whose weight gradient then holds each one's own.
        d, a = (tensor.transpose(0, 1).flatten(1, 2) for tensor in (d, a))
        weight_gradient = getattr(grad, f"conv{space}d_weight")
        values = weight_gradient(a, (rows * shape[0], *shape[1:]), d, stride, padding, dilation, rows * groups)
        return Dense(values.reshape(rows, -1))
    a = F.pad(a, [side for pad in reversed(padding) for side in (pad, pad)])
    steps = a.stride()[3:]
    patches = a.as_strided(
        (*a.shape[:3], *shape[2:], *sizes),
        (*a.stride()[:3], *map(operator.mul, steps, dilation), *map(operator.mul, steps, stride)),
    )
    right = patches.movedim(1, 2 + space).reshape(rows, width, -1).mT
    return Outer(d.movedim(1, 2).reshape(rows, shape[0], -1).mT, right)


RULES: dict[str, Rule] = {
    "AddmmBackward0": _addmm,
    "MmBackward0": _mm,
    "AddBackward0": _add,
    "ExpandBackward0": _broadcast,
    "MulBackward0": _mul,
    "EmbeddingBackward0": _embedding,
    "NativeLayerNormBackward0": _layer_norm,
    "NativeGroupNormBackward0": _group_norm,
    "NativeBatchNormBackward0": _frozen_batch_norm,
    "ConvolutionBackward0": _convolution,
}
