"""What a step applies and reports, under schedules, groups and unusual weights."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from lightning_cmi import LangevinDynamics, UnsupportedSetupError
from lightning_cmi.schedules import StepDecay, VarianceDecay
from tests.helpers.optimizers import (
    assert_close,
    assert_same,
    both,
    langevin,
    noisy,
    observed,
    train,
    unit_noise,
    weight,
)


@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.StepLR, step_size=2, gamma=0.5),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 4),
        partial(lr_scheduler.CosineAnnealingLR, T_max=4),
        partial(lr_scheduler.OneCycleLR, max_lr=0.2, total_steps=9, cycle_momentum=False),
    ],
)
@pytest.mark.parametrize("name", ["beta", "noise_std"])
def test_what_is_reported_is_what_is_applied_under_a_scheduler(schedule, name):
    optimizer, twin = (
        LangevinDynamics([weight()], 0.1, **{name: 0.5}, seed=0),
        optim.SGD([weight()], 0.1),
    )
    scheduler, twin_scheduler, updates = schedule(optimizer), schedule(twin), observed(optimizer)
    for step, noise in enumerate(unit_noise(6)):
        lr, before = twin.param_groups[0]["lr"], train(optimizer, 0)
        std = math.sqrt(2 * lr / 0.5) if name == "beta" else 0.5
        assert_close(train(optimizer, 1, scheduler), before - lr * before**2 + std * noise)
        train(twin, 1, twin_scheduler)
        update = updates[step]
        assert_close(update.noise[0].flatten(), noise)
        assert_close(
            [update.step, *update.noise_stds, *update.gains], [step, std, lr / std if lr else 0.0]
        )


@pytest.mark.parametrize(
    ("lr", "gamma", "every", "start", "end", "rate"),
    [
        (0.06, 0.95, 50, 3e-6, 1e-8, 0.5),
        (0.05, 0.90, 40, 1e-5, 1e-8, 0.5),
        (0.07, 0.95, 50, 7e-6, 5e-8, 0.3),
        (0.15, 0.98, 50, 3e-5, 1e-9, 0.3),
    ],
)
def test_the_staircases_of_tables_2_to_5(lr, gamma, every, start, end, rate):
    optimizer = langevin(
        [nn.Parameter(torch.zeros(1))], VarianceDecay(start, end, rate, every), lr=lr
    )
    updates = observed(optimizer)
    train(optimizer, 3 * every, lr_scheduler.StepLR(optimizer, every, gamma))
    stairs = np.repeat([0, 1, 2], every)
    stds, gains = np.array([[*update.noise_stds, *update.gains] for update in updates]).T
    np.testing.assert_allclose(stds**2, end + (start - end) * np.exp(-rate * stairs), rtol=1e-12)
    np.testing.assert_allclose(gains * stds, lr * gamma**stairs, rtol=1e-12)


@pytest.mark.parametrize(
    ("inner", "options"),
    [
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (optim.AdamW, {"amsgrad": True}),
        (optim.Adam, {"fused": True}),
        (optim.Adam, {"foreach": True}),
        (optim.Adagrad, {"initial_accumulator_value": 0.5}),
        *(
            (inner, {})
            for inner in (optim.RMSprop, optim.NAdam, optim.Adafactor, optim.ASGD, optim.Rprop)
        ),
    ],
)
def test_the_inner_optimizer_sees_the_noisy_gradient_and_the_scheduled_lr(inner, options):
    w, reference = weight(), weight()
    optimizer, plain = (
        noisy([w], StepDecay(0.4, 0.5, 2), inner, **options),
        inner([reference], lr=0.1, **options),
    )
    assert_same(optimizer.state_dict()["state"], plain.state_dict()["state"])
    scheduler, plain_scheduler = (
        lr_scheduler.ExponentialLR(each, 0.7) for each in (optimizer, plain)
    )
    updates = observed(optimizer)
    for noise, std in zip(unit_noise(5), [0.4, 0.4, 0.2, 0.2, 0.1], strict=True):
        clean = reference.detach() ** 2
        reference.grad = clean - std * noise.view(2, -1)
        plain.step(), plain_scheduler.step(), train(optimizer, 1, scheduler)
        assert_close([w, w.grad, updates[-1].noise[0].flatten()], [reference, clean, noise])
        assert (updates[-1].noise_stds, updates[-1].gains) == ([std], [1 / std])


@both
def test_the_closure_runs_once_and_before_the_observer(make):
    w, events = weight(), []

    def closure():
        events.append("closure")
        w.pow(3).sum().div(3).backward()
        return "loss"

    optimizer = make([w])
    handle = optimizer.register_observer(
        lambda update: events.append([w.detach().clone(), w.grad.clone()])
    )
    with torch.no_grad():
        assert optimizer.step(closure) == "loss"
    assert_same(w.detach().flatten(), train(make([weight()]), 1))
    handle.remove(), optimizer.step()
    assert len(events) == 2 and events[0] == "closure"
    assert_close(events[1], [weight(), weight() ** 2])


@both
def test_frozen_weights_get_no_noise_and_those_without_a_gradient_do(make):
    frozen, unused, zero = weight(), weight(), weight()
    zero.grad = torch.zeros_like(zero)
    frozen.grad = torch.ones_like(frozen)
    frozen.requires_grad = False  # after its last backward pass
    optimizer = make([frozen, unused], weight_decay=0.1)
    updates = observed(optimizer)
    optimizer.step()
    make([zero], weight_decay=0.1).step()
    assert_same([frozen, unused], [weight(), zero])
    assert (unused != weight()).all()
    assert unused.grad is None
    assert [id(p) for p in updates[0].params] == [id(unused)]
    frozen.requires_grad = True
    optimizer.step()
    assert (frozen != weight()).all() and not torch.equal(*updates[1].noise)


@both
def test_tied_weights_get_both_gradients_and_one_draw(make):
    first, second, single = nn.Linear(3, 2, bias=False), nn.Linear(3, 2, bias=False), weight()
    first.weight = second.weight = weight()
    inputs, single.grad = torch.ones(3).double(), torch.full_like(single, 3)
    (first(inputs) + 2 * second(inputs)).sum().backward()
    make(nn.ModuleList([first, second]).parameters()).step(), make([single]).step()
    assert_same(first.weight, single)
    with (
        pytest.warns(UserWarning, match="duplicate"),
        pytest.raises(UnsupportedSetupError, match="listed twice"),
    ):
        make([first.weight, second.weight])


@both
def test_sparse_gradients_and_memory_layout_change_nothing(make):
    dense, other = weight(), nn.Parameter(weight().detach().T.contiguous().T)
    dense.grad = dense.detach().clamp_min(0)
    other.grad = dense.grad.to_sparse()
    make([dense]).step(), make([other]).step()
    assert_close(other, dense)


def test_groups_have_their_own_settings():
    a, b, c = weight(), weight(), weight()
    optimizer = LangevinDynamics(
        [{"params": a}, {"params": b, "lr": 0.3, "noise_std": 0.2}], 0.1, beta=5
    )
    optimizer.add_param_group({"params": c, "beta": lambda step: 20, "weight_decay": 2})
    updates, w = observed(optimizer), weight().detach()
    train(optimizer, 1)
    x, y, z = updates[0].noise
    assert_close(
        [a, b, c],
        [w - 0.1 * w**2 + 0.2 * x, w - 0.3 * w**2 + 0.2 * y, 0.8 * w - 0.1 * w**2 + 0.1 * z],
    )
    assert_close(updates[0].gains, [0.5, 1.5, 1.0])


def test_groups_reach_the_inner_optimizer():
    a, b, c = weight(), weight(), weight()
    optimizer = noisy([{"params": a}, {"params": b, "gradient_noise": 0.5}], optimizer=optim.SGD)
    optimizer.add_param_group({"params": c, "lr": 0.3})
    updates, w = observed(optimizer), weight().detach()
    train(optimizer, 1)
    x, y, z = updates[0].noise
    assert_close(
        [a, b, c],
        [w - 0.1 * (w**2 - 0.1 * x), w - 0.1 * (w**2 - 0.5 * y), w - 0.3 * (w**2 - 0.1 * z)],
    )
