"""GradientDispersion, against sums over recorded iterates and against the exact Hessian."""

import math
from dataclasses import replace

import pytest
import torch
from pytorch_lightning.plugins import MixedPrecision
from torch.func import functional_call, hessian
from torch.utils.data import default_collate

from lightning_cmi import AssumptionWarning, CMIBound, GradientDispersion, UnsupportedSetupError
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
    inputs = inputs.to(next(oracle.net.parameters()))
    for step in steps:
        applied, (window,) = oracle.gradient(step), step.batches_by_rank
        count = (
            len(window)
            if setup.reduce is torch.mean
            else sum(len(batch.indices) for batch in window)
        )
        mean = torch.autograd.grad(
            cross_entropies(oracle.net, (inputs, labels)).mean(), oracle.net.parameters()
        )
        yield (
            step,
            {
                name: g - c * count / step.accumulate_grad_batches
                for (name, g), c in zip(applied.items(), mean, strict=True)
            },
        )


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
    assert values["bound/dispersion"] == pytest.approx(
        math.sqrt(d / 48 * sum(math.log(1 + x / d) for x in terms))
    )
    assert values["bound/domain_adaptation"] == pytest.approx(math.sqrt(sum(terms) / 48) + 0.2)


@pytest.mark.parametrize(
    "setup", [SGD, replace(SGD, reduce=torch.sum, loader=lambda data: {"batch_size": 12})]
)
def test_sgd_diagnostic_and_the_exact_trace(setup):
    recording, expected = record(setup)
    callback = GradientDispersion(num_probes=600, seed=0)
    trainer = fit(setup, callback)
    torch.testing.assert_close(footprint(trainer), expected, rtol=0, atol=0)
    net, (inputs, labels) = trainer.lightning_module.net, setup.build()[1].tensors

    def loss(params):
        return cross_entropies(
            lambda x: functional_call(net, params, x), (inputs.double(), labels)
        ).mean()

    blocks = hessian(loss)(net.state_dict())
    trace = sum(
        float(blocks[name][name].reshape(p.numel(), -1).trace())
        for name, p in net.named_parameters()
    )
    values = trainer.callback_metrics
    assert values["diagnostics/hessian_trace"] == pytest.approx(
        trace, rel=0.1
    )  # about 4 standard errors
    total = sum(
        0.3**2 * float(x.square().sum())
        for _, offset in offsets(setup, recording.steps)
        for x in offset.values()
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
        (
            "without momentum",
            Setup(optimizer=lambda net: torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)),
            {},
        ),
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
    torch.testing.assert_close(
        dispersion_of(replace(summed, penalty=lambda net: 100.0)), dispersion_of(summed)
    )


def test_batches_that_are_laid_out_time_first():
    def transposed(examples):
        inputs, labels = default_collate(examples)
        return inputs.T, labels[None]

    summed = Setup(reduce=torch.sum)
    turned = replace(
        summed, collate=transposed, losses=lambda net, b: cross_entropies(net, (b[0].T, b[1][0]))
    )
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
        assert list(dispersion_of(replace(SGD, module=ByEpoch))) == [
            "diagnostics/gradient_dispersion"
        ]


def with_scaler(setup, scale):
    def plugins():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]

    return replace(setup, trainer={"precision": None, "plugins": plugins, "max_epochs": 5})


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("reduce", "scale"), [(torch.mean, 2.0**21), (torch.sum, 2.0**24)])
def test_sgd_under_a_grad_scaler_counts_the_applied_steps(reduce, scale, fused):
    """The reference skips the same steps without a fused kernel, and records only the rest."""
    plain = with_scaler(replace(SGD, reduce=reduce), scale)
    steps = record(plain)[0].steps
    assert 2 < len(steps) < 15
    setup = replace(
        plain, optimizer=lambda net: torch.optim.SGD(net.parameters(), 0.3, fused=fused)
    )
    fit(setup, callback := GradientDispersion(num_probes=2, seed=0))
    expected = [
        sum(float(x.square().sum()) for x in offset.values()) for _, offset in offsets(plain, steps)
    ]
    sums = callback.state_dict()["sums"]
    assert sums["steps"] == len(steps)
    assert sums["total"] == pytest.approx(
        0.3**2 * sum(expected), rel=5e-3
    )  # float16 has three digits
    assert callback.compute()["diagnostics/gradient_dispersion"] == pytest.approx(
        expected[-1], rel=5e-3
    )
    assert callback.compute()["diagnostics/hessian_trace"].isfinite()


@pytest.mark.parametrize(
    "length", [{}, {"max_epochs": 1, "limit_train_batches": 1}], ids=["first steps", "last step"]
)
def test_a_bound_warns_of_skipped_steps(length):
    setup, callback = with_scaler(Setup(), 2.0**21), GradientDispersion(seed=0)
    with pytest.warns(AssumptionWarning, match="not applied"):
        fit(setup, callback, **length)
    assert callback.compute()["bound/dispersion"].isfinite()
