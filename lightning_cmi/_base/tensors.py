"""Moving numbers between the host and a device, and arithmetic on whole vectors.

A *vector* here is a sequence with one tensor for each parameter, in that parameter's shape. A
gradient is one, and so is the noise. The engines and the metrics build on these functions.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def wide_dtype(device: torch.device) -> torch.dtype:
    """The type that sums are kept in: float64, or float32 on MPS, which has no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def transfer(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A copy of a tensor on this device, and of this type."""
    crosses_mps = tensor.is_mps != (device.type == "mps")
    if crosses_mps:
        # To or from MPS, a single `to` that also converts float64 raises or gives garbage. So the
        # type changes on the host.
        return tensor.cpu().to(dtype).to(device)
    return tensor.to(device, dtype, copy=True)


def off_mps(values: Any) -> Any:
    """Move a tensor from MPS, which has no float64, to the CPU. Return anything else as it is."""
    return values.cpu() if isinstance(values, Tensor) and values.is_mps else values


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Host values as a tensor on the device, without waiting for the device where that is safe.

    The type is ``wide_dtype`` unless another is given.
    """
    tensor = torch.tensor(values, dtype=dtype or wide_dtype(device), device="cpu")
    if device.type == "cpu":
        return tensor
    # CUDA has copied pageable memory by the time it returns. MPS may read it after it is freed.
    return tensor.to(device, non_blocking=device.type == "cuda")


def flat(tensor: Tensor) -> Tensor:
    """A tensor with one dimension, without an operation if it has only one already."""
    return tensor if tensor.ndim == 1 else tensor.reshape(-1)


def scaled(tensor: Tensor, factor: Tensor | float) -> Tensor:
    """``tensor * factor``, without an operation if the factor is the Python number 1."""
    is_one = not isinstance(factor, Tensor) and factor == 1
    return tensor if is_one else tensor * factor


def inner(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """Each parameter's part of two vectors' inner product: (parameters,), in the wide type."""
    products = [torch.dot(flat(x), flat(y)) for x, y in zip(first, second, strict=True)]
    return torch.stack(products).to(wide_dtype(first[0].device))


def norm(vector: Sequence[Tensor]) -> Tensor:
    """The Euclidean norm of a vector over all parameters: a scalar, in the wide type."""
    return inner(vector, vector).sum().sqrt()


def add(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    """The sum of two vectors."""
    return [x + y for x, y in zip(first, second, strict=True)]


def subtract(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    """The difference ``first - second`` of two vectors."""
    return [x - y for x, y in zip(first, second, strict=True)]


def filled(params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor]:
    """The gradients of some parameters as a vector of dense tensors, with zeros for each None."""
    return [
        torch.zeros_like(param) if grad is None else grad.to_dense()
        for param, grad in zip(params, grads, strict=True)
    ]


def gradient(loss: Tensor | None, params: Sequence[Tensor], scale: Tensor | float) -> list[Tensor]:
    """The gradient of a side pass, as a vector. It never touches ``grad``, so DDP does not see it.

    Args:
        loss: A scalar. If it is None or needs no gradient, the result is zero.
        params: The parameters to differentiate by.
        scale: The loss scale, which keeps half-precision gradients from underflowing. The result is
            divided by it again.
    """
    if loss is None or not loss.requires_grad:
        return filled(params, [None] * len(params))
    grads = torch.autograd.grad(scaled(loss, scale), params, allow_unused=True)
    return [scaled(grad, 1 / scale) for grad in filled(params, grads)]
