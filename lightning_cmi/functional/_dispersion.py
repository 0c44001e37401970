"""The results that rest on gradient dispersion: Theorems 7, 8 and 10 of Wang's 2023 tutorial.

The metrics of the ``GradientDispersion`` callback call these functions. The symbols are:

- V, a step's dispersion: the squared distance of its gradient from the mean held-out gradient.
- η and σ: the step's learning rate, and the standard deviation of the noise on its weights.
- d, n and T: the numbers of parameters, of training examples and of steps.
- H: the Hessian of the training loss at the final weights.

Every tensor is a scalar, apart from the parameters.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def dispersion_increment(scaled_dispersion: Tensor, num_parameters: int) -> Tensor:
    """Return one step's d ln(1 + η²V/(dσ²)), from its ``scaled_dispersion`` η²V/σ²."""
    return num_parameters * torch.log1p(scaled_dispersion / num_parameters)


def dispersion_bound(total: Tensor, n: int) -> Tensor:
    """Return the bound √(total/4n) on the expected gap (Theorem 7).

    ``total`` is the sum over steps of ``dispersion_increment``, or of the larger η²V/σ² itself.
    """
    return (total / (4 * n)).sqrt()


def domain_adaptation_bound(total: Tensor, n: int, domain_kl: float) -> Tensor:
    """Return the bound √(total/4n) + √(KL/2) of Theorem 10.

    ``total`` is Σ η²V/σ², and ``domain_kl`` is the KL divergence between the two domains.
    """
    return dispersion_bound(total, n) + (domain_kl / 2) ** 0.5


def trajectory_flatness(
    total: Tensor, hessian_trace: Tensor, steps: Tensor, n: int, subgaussian: float
) -> Tensor:
    """Return (3/2)(R² (T/n) Σ η²V · tr H)^(1/3), the result for plain SGD (Theorem 8).

    ``total`` is Σ η²V, and ``subgaussian`` is R, the subgaussian constant of the loss. The result
    is NaN if the trace is negative, as it can be away from a minimum.
    """
    return 1.5 * (subgaussian**2 * steps / n * total * hessian_trace) ** (1 / 3)


def hessian_probe(loss: Tensor, params: Sequence[Tensor], generator: torch.Generator) -> Tensor:
    """Return vᵀHv for a vector v of random signs. Its mean is tr H (Hutchinson's estimator).

    Args:
        loss: A scalar, with its autograd graph.
        params: The parameters that the Hessian is taken in.
        generator: On the CPU. It draws the signs.
    """
    grads = torch.autograd.grad(loss, params, create_graph=True, materialize_grads=True)
    signs = [_random_signs(param, generator) for param in params]
    slope = _inner_product(grads, signs)
    if not slope.requires_grad:  # the loss is linear in the parameters, so H is 0
        return slope * 0
    hessian_times_signs = torch.autograd.grad(slope, params, materialize_grads=True)
    return _inner_product(hessian_times_signs, signs)


def _random_signs(param: Tensor, generator: torch.Generator) -> Tensor:
    """Draw ±1 in the shape, dtype and device of a parameter."""
    bits = torch.randint(2, param.shape, generator=generator, device="cpu")
    return (bits * 2 - 1).to(param)


def _inner_product(grads: Sequence[Tensor], signs: Sequence[Tensor]) -> Tensor:
    """Return the inner product over all parameters. A gradient may be sparse."""
    products = [(grad.to_dense() * sign).sum() for grad, sign in zip(grads, signs, strict=True)]
    return torch.stack(products).sum()
