"""Problems whose answers are known in closed form, through the real Trainer."""

import math

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from scipy import integrate, stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cmi import CMIBound, LangevinDynamics, PoissonSampler
from tests.helpers.oracle import Oracle
from tests.helpers.recording import record
from tests.helpers.setups import QUIET, Setup, fit, vectors


class LinearLoss(pl.LightningModule):
    def __init__(self, width, lr, beta):
        super().__init__()
        self.layer, self.lr, self.beta = nn.Linear(width, 1, bias=False), lr, beta
        nn.init.zeros_(self.layer.weight)

    def training_step(self, batch):
        return -self.layer(batch[0]).mean()

    def configure_optimizers(self):
        return LangevinDynamics(self.parameters(), self.lr, beta=self.beta)


def train(members, twins, steps, lr, beta, **options):
    callback = CMIBound(TensorDataset(twins), num_pairs=len(members), **options)
    module = LinearLoss(members.shape[1], lr, beta)
    trainer = pl.Trainer(**QUIET, callbacks=[callback], max_epochs=steps, precision="64-true")
    trainer.fit(module, DataLoader(TensorDataset(members), len(members)))
    return callback, module


def orthogonal(count, steps, size, **options):
    """Every example is an axis of its own, so pairs are independent, and each has Σ‖δ‖² = size²."""
    torch.manual_seed(0)
    axes = torch.eye(2 * count)
    return train(axes[:count], axes[count:], steps, 1.0, size**2 * count**2 / steps, **options)[0]


def test_linear_loss_llr_is_normal_and_tv_is_known():
    callback, s = orthogonal(600, 4, 1.5, decision="half"), 1.5
    llr, tv = callback.pairs()["llr"], callback.compute()["bound/tv"]
    assert stats.kstest(llr, stats.norm(s**2 / 2, s).cdf).pvalue > 0.01
    assert tv == pytest.approx(
        2 * stats.norm.cdf(s / 2) - 1, abs=3 * float((llr / 2).tanh().abs().std()) / 600**0.5
    )
    assert callback.pairs()["kl"].numpy() == pytest.approx(s**2 / 8, rel=1e-12)


def test_linear_loss_kl_tends_to_the_channel_capacity():
    s = 2.0
    kl = orthogonal(400, 60, s).pairs()["kl"]
    loss = integrate.quad(lambda x: stats.norm.pdf(x, s**2 / 2, s) * np.logaddexp(0, -x), -30, 30)[
        0
    ]
    assert kl.mean() == pytest.approx(math.log(2) - loss, abs=3 * float(kl.std()) / 400**0.5)


@pytest.mark.parametrize("decision", ["bayes", "erf", "tanh", "sign", "half"])
def test_after_one_step_kl_is_an_eighth_of_the_squared_shift(decision):
    assert orthogonal(3, 1, 2.0, decision=decision).pairs()["kl"].numpy() == pytest.approx(0.5)


def test_constants():
    """One step from w = 0, with examples z = ±1 and the loss -wz.

    In units of √(βη)/n the gap is 0.282, and Negrea's bound is 0.354.
    """
    n, lr, beta = 400, 0.1, 0.5
    signs = torch.tensor([1.0, -1.0]).repeat(n // 2)[:, None]
    values, unit = (
        train(signs, signs.clone(), 1, lr, beta, seed=0)[0].compute(),
        math.sqrt(beta * lr) / n,
    )
    # The true gap: the training error of sign(w) is (1 - mean(z) sign(w))/2, and the
    # population's is ½.
    means = 2 * np.arange(n + 1) / n - 1
    agreement = 2 * stats.norm.cdf(lr * means / math.sqrt(2 * lr / beta)) - 1
    gap = (stats.binom.pmf(np.arange(n + 1), n, 0.5) * means * agreement).sum() / 2
    assert gap / unit == pytest.approx(0.282, abs=1e-3)
    assert values["bound/negrea"] / unit == pytest.approx(0.354, abs=2e-3)
    assert values["bound/li"] / unit == pytest.approx(math.sqrt(2))
    assert values["bound/cmi"] / unit == pytest.approx(
        0.5, abs=0.04
    )  # half of the twins differ from their member


def test_float32_matches_float64_sums_on_a_large_model():
    def net():
        return nn.Sequential(
            nn.Linear(700, 500), nn.ReLU(), nn.Linear(500, 500), nn.ReLU(), nn.Linear(500, 3)
        )

    setup = Setup(
        net,
        lambda count: vectors(count, (700,)),
        optimizer=lambda net: LangevinDynamics(net.parameters(), 0.02, noise_std=2e-3),
        size=200,
        loader=lambda data: {"batch_size": 200},
        trainer={"precision": "32-true", "max_epochs": 6},
    )
    callback = CMIBound(num_pairs=3)
    assert sum(p.numel() for p in fit(setup, callback).lightning_module.parameters()) > 600_000
    steps = record(setup)[0].steps
    setup.trainer["precision"] = "64-true"
    pairs, oracle = callback.pairs(), Oracle(setup, steps)
    llr, kl = torch.tensor(
        [oracle.sums(int(m), int(t)) for m, t in zip(pairs["member"], pairs["twin"], strict=True)]
    ).T
    torch.testing.assert_close(
        (pairs["llr"], pairs["kl"]), (llr.double(), kl.double()), rtol=1e-3, atol=0
    )


def test_hidden_batches_under_dropout_give_a_calibrated_test():
    """Absent candidates take fresh masks, so no oracle fixes the value.

    But a true log-likelihood ratio has E tanh(llr/2) = E tanh²(llr/2).
    """
    setup = Setup(
        lambda: nn.Sequential(nn.Dropout(0.5), nn.Linear(400, 1, bias=False)),
        lambda count: TensorDataset(torch.randn(count, 400) / 20),
        lambda net, batch: net(batch[0]),
        torch.sum,
        optimizer=lambda net: LangevinDynamics(net.parameters(), 1.0, noise_std=1.4),
        loader=lambda data: {"batch_sampler": PoissonSampler(len(data), 0.2)},
        size=2000,
    )
    torch.manual_seed(1)
    callback = CMIBound(setup.data(2000), num_pairs=2000, hide_batches=True, seed=0)
    fit(setup, callback, max_epochs=3)
    belief, values = torch.tanh(callback.pairs()["llr"] / 2), callback.compute()
    excess = belief - belief.square()
    assert abs(excess.mean()) < 3 * excess.std() / len(excess) ** 0.5 < 0.15 * belief.mean()
    assert values["bound/tv"] < 0.8 * values["diagnostics/tv_known_batches"]
