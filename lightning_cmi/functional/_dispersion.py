"""The results that rest on gradient dispersion: Theorems 7, 8 and 10 of Wang's 2023 tutorial."""

from collections.abc import Sequence

import torch
from torch import Tensor


def dispersion_increment(scaled_dispersion: Tensor, num_parameters: int) -> Tensor:
    """One step's d ln(1 + η²V/(dσ²)), from η²V/σ²."""
    return num_parameters * torch.log1p(scaled_dispersion / num_parameters)


def dispersion_bound(total: Tensor, n: int) -> Tensor:
    """√(total/4n), where the total is a sum of ``dispersion_increment``, or of the larger η²V/σ² itself."""
    return (total / (4 * n)).sqrt()


def domain_adaptation_bound(total: Tensor, n: int, domain_kl: float) -> Tensor:
    """√(Σ η²V/σ² / 4n) + √(KL/2)."""
    return dispersion_bound(total, n) + (domain_kl / 2) ** 0.5


def trajectory_flatness(
    total: Tensor, hessian_trace: Tensor, steps: Tensor, n: int, subgaussian: float
) -> Tensor:
    """(3/2)(R² (T/n) Σ η²V · tr H)^(1/3). It is NaN where the trace is negative, away from any minimum."""
    return 1.5 * (subgaussian**2 * steps / n * total * hessian_trace) ** (1 / 3)


def hessian_probe(loss: Tensor, params: Sequence[Tensor], generator: torch.Generator) -> Tensor:
    """vᵀHv for random signs v. Its mean is the trace of the Hessian H (Hutchinson's estimator)."""
    grads = torch.autograd.grad(loss, params, create_graph=True, materialize_grads=True)
    signs = [
        (torch.randint(2, p.shape, generator=generator, device="cpu") * 2 - 1).to(p) for p in params
    ]
    slope = torch.stack(
        [(grad.to_dense() * v).sum() for grad, v in zip(grads, signs, strict=True)]
    ).sum()
    if not slope.requires_grad:
        return slope * 0
    products = torch.autograd.grad(slope, params, materialize_grads=True)
    return torch.stack(
        [(product.to_dense() * v).sum() for product, v in zip(products, signs, strict=True)]
    ).sum()
