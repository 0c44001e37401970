"""The long validations, at small sizes, and the plain loop that some of them train in."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cmi import CMIBound, LangevinDynamics, LeaveOneOutBound, PoissonSampler
from lightning_cmi.metrics import CMI, OptimizedCMI
from tests.helpers.setups import QUIET, Setup
from tests.validation import certificate, coverage, leave_one_out, paper_table
from tests.validation.simulation import Runs, Training, normal_inputs, sign_labels


@pytest.mark.parametrize("rate", [1, 0.5])
def test_the_plain_loop_gives_the_callbacks_sums_on_the_same_draws(rate):
    torch.manual_seed(0)
    runs = Runs(Training(normal_inputs(sign_labels, 40, 40), (40, 3, 2), beta=300, rate=rate), 1)
    net, noises = nn.Sequential(nn.Linear(40, 3), nn.ReLU(), nn.Linear(3, 2)), []
    for layer, (weight,) in zip(net[::2], runs.weights, strict=True):
        layer.load_state_dict({"weight": weight[:-1].T, "bias": weight[-1]})

    def optimizer(net):
        made = LangevinDynamics(net.parameters(), 0.5, beta=300)
        made.register_observer(lambda update: noises.append([x.clone() for x in update.noise]))
        return made

    train, others = (TensorDataset(x[0], y[0]) for x, y in (runs.train, runs.others))
    members = LeaveOneOutBound(loss=lambda module, batch: batch[1], hide_batches=True)
    pairs, sampler = CMIBound(others, hide_batches=True), PoissonSampler(40, rate, seed=0)
    trainer = pl.Trainer(**QUIET, callbacks=[members, pairs], max_epochs=2)
    trainer.fit(
        Setup(lambda: net, optimizer=optimizer).build()[0], DataLoader(train, batch_sampler=sampler)
    )

    order, sampler, totals = (
        pairs.pairs()["member"],
        PoissonSampler(40, rate, seed=0),
        torch.zeros(5, 40).double(),
    )
    runs.others = [x[:, pairs.pairs()["twin"][order.argsort()]] for x in runs.others]
    for batch, noise in zip([*sampler, *sampler], noises, strict=True):
        noise = [torch.cat([weight.T, bias[None]])[None] for weight, bias in (noise[:2], noise[2:])]
        runs.draw = lambda batch=batch, noise=noise: (
            F.one_hot(torch.tensor(batch), 40).sum(0)[None].float(),
            noise,
        )
        both = runs.step(40, 40)
        known = [terms["squared_shift"] / 2 - terms["noise_product"] for terms in both]
        tested = [
            terms.get("hidden_llr_increment", x) for terms, x in zip(both, known, strict=True)
        ]
        totals += torch.cat(
            [*tested, known[1], both[1]["squared_gradient"] / 2, both[1]["squared_incoherence"] / 2]
        )
    sums = pairs.state_dict()["sums"]
    expected = [
        members.members()["llr"],
        *(sums[name] for name in ("hidden_llr", "llr", "li", "negrea")),
    ]
    torch.testing.assert_close(totals[:, order], torch.stack(expected), rtol=1e-4, atol=1e-5)


def test_the_commands_print_their_tables(capsys, monkeypatch):
    monkeypatch.setattr(leave_one_out, "STEPS", 2)
    coverage.main(["--setups", "random labels", "--scale", "0.05"])
    leave_one_out.main(["--runs", "3"])
    certificate.main(["--runs", "3"])
    printed = capsys.readouterr().out
    assert "\n256 | 2 | 3000 | " in printed
    assert "\nrandom labels, 3 runs | 10 | " in printed and "\nsign_labels, 0.5, 30 | " in printed


def test_the_draws_for_table_1_start_from_the_metrics_values():
    generator = torch.Generator().manual_seed(0)
    squared_shifts = torch.rand(30, 100, generator=generator, dtype=torch.float64) / 4
    noise_products = squared_shifts.sqrt() * torch.randn(30, 100, generator=generator)
    cmi, optimized = CMI(100, "erf"), OptimizedCMI(100)
    for terms in zip(squared_shifts, noise_products, strict=True):
        cmi.update(*terms)
        optimized.update(*terms)
    values = paper_table.pathwise_values(squared_shifts, noise_products)
    kl = torch.cat([cmi.kl[:, None], optimized.kl], 1)
    np.testing.assert_allclose(values, 100 * (2 * kl).sqrt(), rtol=1e-9)

    means, errors = paper_table.as_in_the_paper(values, num_draws=2000)["CMI"]
    standard_error = values[:, 0].std() / 10
    assert means.mean() == pytest.approx(values[:, 0].mean(), abs=standard_error / 10)
    assert [means.std(), errors.mean()] == pytest.approx([standard_error] * 2, rel=0.05)


def test_truncating_keeps_the_weights_variance_and_order():
    torch.manual_seed(0)
    layer = nn.Linear(200, 500)
    before = nn.init.kaiming_normal_(layer.weight).detach().flatten().clone()
    paper_table.truncate([layer])
    after = layer.weight.detach().flatten()
    assert after.std().item() == pytest.approx(0.1, rel=0.01)
    assert after.abs().max().item() == pytest.approx(2 * 0.1 / 0.8796, rel=0.001)
    assert (after[before.argsort()].diff() > -1e-6).all()
