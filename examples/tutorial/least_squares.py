"""The SDE view of SGD: least squares in two dimensions, with normal inputs and noise.

The SDE takes full-batch steps, and adds normal noise that has a minibatch's covariance. Its
information is finite, where that of SGD is not. Both train on half the squared residual. Their gaps
are in the squared residual, cut off at 1, since the bound needs a loss in [0, 1].

No formula gives these gaps, so they and the bound's inputs are means over many simulated runs.
"""

import math

import torch
from torch import Tensor

from lightning_cmi.functional import iomi_bound, sde_information

TITLE = "Least squares: SGD beside its SDE"
QUANTITY = "Expected gap"
SIZES = [8, 16, 32, 64, 128, 256]
STEPS = 20
LR = 0.2
BATCH_SIZE = 4
TRUE_WEIGHTS = torch.tensor([1.0, 0.0], dtype=torch.float64)
NOISE_STD = 0.5


class Runs:
    """Many runs at once, each with its own training set of n examples."""

    def __init__(self, n: int, count: int) -> None:
        self.generator = torch.Generator().manual_seed(n)
        self.inputs = self.normal(count, n, 2)
        self.targets = self.inputs @ TRUE_WEIGHTS + NOISE_STD * self.normal(count, n)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal values."""
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def residuals(self, weights: Tensor) -> Tensor:
        """(runs, n), at weights of shape (runs, 2)."""
        return (self.inputs @ weights[..., None])[..., 0] - self.targets

    def gradients(self, weights: Tensor) -> Tensor:
        """Each example's, (runs, n, 2)."""
        return self.residuals(weights)[..., None] * self.inputs

    def sgd(self) -> Tensor:
        """The last weights, (runs, 2). Each batch is drawn anew, without replacement."""
        weights = torch.zeros_like(self.inputs[:, 0])
        for _ in range(STEPS):
            priorities = torch.rand(self.targets.shape, generator=self.generator)
            batch = priorities.topk(BATCH_SIZE).indices  # (runs, batch)
            weights -= LR * self.gradients(weights).take_along_dim(batch[..., None], 1).mean(1)
        return weights

    def sde(self) -> tuple[Tensor, float]:
        """The last weights, (runs, 2), and the limit on their information."""
        n = self.targets.shape[1]
        weights = torch.zeros_like(self.inputs[:, 0])
        dispersions, covariances = [], []
        for _ in range(STEPS):
            gradients = self.gradients(weights)
            full = gradients.mean(1)
            centred = gradients - full[:, None]
            covariance = centred.mT @ centred / n * (n - BATCH_SIZE) / (BATCH_SIZE * (n - 1))
            population_gradient = weights - TRUE_WEIGHTS
            dispersions.append((full - population_gradient).square().sum(1))
            covariances.append(covariance)
            noise = torch.linalg.cholesky(covariance) @ self.normal(len(weights), 2, 1)
            weights -= LR * (full + noise[..., 0])
        by_step = torch.stack(dispersions, 1), torch.stack(covariances, 1)
        return weights, float(sde_information(*by_step, pool_runs=True))

    def gap(self, weights: Tensor) -> float:
        """The mean gap. That of the true weights, whose mean is 0, is taken off to lower noise."""
        return float((self._gaps(weights) - self._gaps(TRUE_WEIGHTS.expand_as(weights))).mean())

    def _gaps(self, weights: Tensor) -> Tensor:
        # A new example's residual is normal, so its square, cut off at 1, has a known mean.
        variance = NOISE_STD**2 + (weights - TRUE_WEIGHTS).square().sum(1)
        cut = variance.rsqrt()  # in standard deviations
        is_inside = torch.erf(cut / math.sqrt(2))
        density = (-cut.square() / 2).exp() / math.sqrt(2 * math.pi)
        risk = variance * (is_inside - 2 * cut * density) + 1 - is_inside
        return risk - self.residuals(weights).square().clamp(max=1).mean(1)


def values(n: int, num_runs: int = 10_000) -> dict[str, float]:
    """The gap of SGD is only there to compare: the bound is on that of the SDE."""
    runs = Runs(n, num_runs)
    weights, information = runs.sde()
    return {
        "Gap of the SDE, simulated": runs.gap(weights),
        "Bound for the SDE, estimated": float(iomi_bound(information, n)),
        "Gap of SGD, simulated": runs.gap(runs.sgd()),
    }
