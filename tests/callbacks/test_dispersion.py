"""GradientDispersion, against sums over recorded iterates and against the exact Hessian."""

import math
from dataclasses import replace

import pytest
import torch
from torch.func import functional_call, hessian
from torch.utils.data import default_collate

from lightning_cmi import CMIBound, GradientDispersion, UnsupportedSetupError
from tests.helpers.checks import compare
from tests.helpers.losses import LOSSES, Busy
from tests.helpers.oracle import Oracle
from tests.helpers.recording import footprint, record
from tests.helpers.setups import Module, Setup, cross_entropies, fit
from tests.helpers.trainers import groups, noisy_adam, staircases

SGD = Setup(optimizer=lambda net: torch.optim.SGD(net.parameters(), 0.3))


def offsets(setup, steps):
    """Per step, G less what it would be if every example had the held-out mean gradient."""
    oracle = Oracle(setup, steps)
    inputs, labels = oracle.held_out.tensors
    for step in steps:
        applied, (window,) = oracle.gradient(step), step[1]
        count = len(window) if setup.reduce is torch.mean else sum(len(parcel.indices) for parcel in window)
        mean = torch.autograd.grad(
            cross_entropies(oracle.net, (inputs.double(), labels)).mean(), oracle.net.parameters()
        )
        yield step, {name: g - c * count / step[3] for (name, g), c in zip(applied.items(), mean, strict=True)}


@pytest.mark.parametrize(
    "setup",
    [
        Setup(optimizer=staircases, module=Busy),
        Setup(optimizer=groups, trainer={"accumulate_grad_batches": 2, "gradient_clip_val": 0.6}),
        Setup(optimizer=noisy_adam, reduce=torch.sum),
    ],
)
def test_bounds_match_the_formulas_and_training_is_untouched(setup):
    recording, expected = record(setup)
    callback = GradientDispersion(domain_kl=0.08)
    torch.testing.assert_close(footprint(fit(setup, callback)), expected, rtol=0, atol=0)
    terms, d = [Oracle(setup, []).scaled(*item) for item in offsets(setup, recording.steps)], 51
    values = callback.compute()
    assert values["bound/dispersion"] == pytest.approx(math.sqrt(d / 48 * sum(math.log(1 + x / d) for x in terms)))
    assert values["bound/domain_adaptation"] == pytest.approx(math.sqrt(sum(terms) / 48) + 0.2)


@pytest.mark.parametrize("setup", [SGD, replace(SGD, reduce=torch.sum, loader=lambda data: {"batch_size": 12})])
def test_sgd_diagnostic_and_the_exact_trace(setup):
    recording, expected = record(setup)
    callback = GradientDispersion(num_probes=600, seed=0)
    trainer = fit(setup, callback)
    torch.testing.assert_close(footprint(trainer), expected, rtol=0, atol=0)
    net, (inputs, labels) = trainer.lightning_module.net, setup.build()[1].tensors

    def loss(params):
        return cross_entropies(lambda x: functional_call(net, params, x), (inputs.double(), labels)).mean()

    blocks = hessian(loss)(net.state_dict())
    trace = sum(float(blocks[name][name].reshape(p.numel(), -1).trace()) for name, p in net.named_parameters())
    values = trainer.callback_metrics
    assert values["diagnostics/hessian_trace"] == pytest.approx(trace, rel=0.1)  # about 4 standard errors
    total = sum(
        0.3**2 * float(x.square().sum()) for _, offset in offsets(setup, recording.steps) for x in offset.values()
    )
    cube = 0.25 * len(recording.steps) / 12 * total * float(values["diagnostics/hessian_trace"])
    assert values["diagnostics/trajectory_flatness"] == pytest.approx(1.5 * cube ** (1 / 3))
    assert not any(key.startswith("bound") for key in values)


@pytest.mark.parametrize("order", [1, -1])
def test_beside_cmi_bound(order):
    alone, both = GradientDispersion(), [CMIBound(num_pairs=3), GradientDispersion()]
    fit(Setup(), alone)
    fit(Setup(), None, callbacks=both[::order])
    assert both[1].compute() == alone.compute()
    assert compare(Setup(), both[0], record(Setup())[0]) > 0


@pytest.mark.parametrize(
    ("message", "setup", "options"),
    [
        ("without momentum", Setup(optimizer=lambda net: torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)), {}),
        ("Adam", Setup(optimizer=lambda net: torch.optim.Adam(net.parameters())), {}),
        ("needs noise", SGD, {"domain_kl": 0.1}),
    ],
)
def test_refusals(message, setup, options):
    with pytest.raises(UnsupportedSetupError, match=message):
        fit(setup, GradientDispersion(**options))


def dispersion_of(setup, seed=0):
    fit(setup, callback := GradientDispersion(seed=0), seed)
    return callback.compute()


def test_a_constant_in_a_summed_loss_changes_nothing():
    summed = replace(SGD, reduce=torch.sum)
    torch.testing.assert_close(dispersion_of(replace(summed, penalty=lambda net: 100.0)), dispersion_of(summed))


def test_batches_that_are_laid_out_time_first():
    def transposed(examples):
        inputs, labels = default_collate(examples)
        return inputs.T, labels[None]

    summed = Setup(reduce=torch.sum)
    turned = replace(summed, collate=transposed, losses=lambda net, b: cross_entropies(net, (b[0].T, b[1][0])))
    torch.testing.assert_close(dispersion_of(turned), dispersion_of(summed))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
def test_a_random_loss_is_weighed_rightly(seed, reduce):
    class Spy(GradientDispersion):
        def on_train_batch_end(self, *_):
            self.is_mean = self._pipeline._is_mean

    def losses(net, batch):
        return cross_entropies(net, batch) * (2 * torch.randn(batch[1].shape)).exp()

    fit(Setup(losses=losses, reduce=reduce), callback := Spy(), seed, max_steps=1)
    assert callback.is_mean == (reduce is torch.mean)


def test_a_step_that_fails_on_the_side():
    with pytest.raises(UnsupportedSetupError, match="batches of any size"):
        fit(LOSSES["fixed batch size"], GradientDispersion())

    class ByEpoch(Module):
        def training_step(self, batch, batch_idx):
            return [1.0, 0.5][self.current_epoch] * super().training_step(batch, batch_idx)

    with pytest.warns(UserWarning, match="leaves out the flatness.*IndexError"):
        assert list(dispersion_of(replace(SGD, module=ByEpoch))) == ["diagnostics/gradient_dispersion"]
