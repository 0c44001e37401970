"""The type that sums are kept in, and arithmetic on gradients, which are lists with one tensor per parameter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def wide_dtype(device: torch.device) -> torch.dtype:
    """float64 where the device has it."""
    return torch.float32 if device.type == "mps" else torch.float64


def transfer(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A copy on this device, of this type.

    To or from MPS, one ``to`` that also converts float64 raises or gives garbage.
    So the type changes on the host.
    """
    if tensor.is_mps == (device.type == "mps"):
        return tensor.to(device, dtype, copy=True)
    return tensor.cpu().to(dtype).to(device)


def off_mps(values: Any) -> Any:
    """A tensor on MPS, which has no float64, moves to the CPU. Anything else is returned as it is."""
    return values.cpu() if isinstance(values, Tensor) and values.is_mps else values


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Host values as a tensor on the device, without waiting for the device where that is safe."""
    tensor = torch.tensor(values, dtype=dtype or wide_dtype(device), device="cpu")
    # CUDA has copied pageable memory by the time it returns. MPS may read it after it has been freed.
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=device.type == "cuda")


def flat(tensor: Tensor) -> Tensor:
    """As a vector, without an operation where it is one."""
    return tensor if tensor.ndim == 1 else tensor.reshape(-1)


def inner(xs: Sequence[Tensor], ys: Sequence[Tensor]) -> Tensor:
    """One inner product per parameter."""
    products = [torch.dot(flat(x), flat(y)) for x, y in zip(xs, ys, strict=True)]
    return torch.stack(products).to(wide_dtype(xs[0].device))


def norm(xs: Sequence[Tensor]) -> Tensor:
    """The norm over all parameters."""
    return inner(xs, xs).sum().sqrt()


def add(xs: Sequence[Tensor], ys: Sequence[Tensor]) -> list[Tensor]:
    """The sum, parameter by parameter."""
    return [x + y for x, y in zip(xs, ys, strict=True)]


def subtract(xs: Sequence[Tensor], ys: Sequence[Tensor]) -> list[Tensor]:
    """The difference, parameter by parameter."""
    return [x - y for x, y in zip(xs, ys, strict=True)]


def scaled(tensor: Tensor, factor: Tensor | float) -> Tensor:
    """The product, without an operation where the factor is known to be 1."""
    return tensor if not isinstance(factor, Tensor) and factor == 1 else tensor * factor


def filled(params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor]:
    """Gradients as dense tensors, with zeros for None."""
    return [
        torch.zeros_like(p) if g is None else g.to_dense()
        for p, g in zip(params, grads, strict=True)
    ]


def gradient(loss: Tensor | None, params: Sequence[Tensor], scale: Tensor | float) -> list[Tensor]:
    """The gradient of a side pass. It never touches ``grad``, and so stays out of DDP's sight."""
    if loss is None or not loss.requires_grad:
        return filled(params, [None] * len(params))
    grads = torch.autograd.grad(scaled(loss, scale), params, allow_unused=True)
    return [scaled(grad, 1 / scale) for grad in filled(params, grads)]
