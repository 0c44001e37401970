"""The two optimizers and the schedules, without Lightning."""

import copy
import io
import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from lightning_cmi import LangevinDynamics, NoisyOptimizer, UnsupportedSetupError
from lightning_cmi.schedules import StepDecay, VarianceDecay

assert_close = partial(torch.testing.assert_close, rtol=1e-12, atol=1e-12)
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


def langevin(params, level=0.1, **options):
    return LangevinDynamics(params, **{"lr": 0.1, "noise_std": level, "seed": 0, **options})


def noisy(params, level=0.1, optimizer=optim.AdamW, **options):
    return NoisyOptimizer(params, optimizer, **{"lr": 0.1, "gradient_noise": level, "seed": 0, **options})


both = pytest.mark.parametrize("make", [langevin, noisy])


def weight(size=6):
    return nn.Parameter(torch.linspace(-1, 1, size, dtype=torch.float64).view(2, -1))


def observed(optimizer):
    updates = []
    optimizer.register_observer(updates.append)
    return updates


def train(optimizer, steps, scheduler=None):
    """Steps on the loss sum(w³)/3, whose gradient is w². Returns the last weights."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for _ in range(steps):
        optimizer.zero_grad()
        sum(p.pow(3).sum() / 3 for p in params).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return torch.cat([p.detach().flatten() for p in params])


def unit_noise(steps, size=6):
    """The draws of seed 0, read from the weights alone: with lr 0 and σ = 1 a step moves them by ε."""
    w = weight(size)
    optimizer = langevin([w], 1.0, lr=0.0)
    return torch.stack([train(optimizer, min(step, 1)) for step in range(steps + 1)]).diff(dim=0)


def test_the_draws_are_independent_standard_normals():
    noise = unit_noise(3, size=40_000)
    assert noise.mean(1).abs().max() < 0.02 and (noise.pow(4).mean(1) - 3).abs().max() < 0.2
    torch.testing.assert_close(noise.cov(), torch.eye(3).double(), rtol=0, atol=0.03)


def test_the_stream_of_a_seed_is_stable():
    """Saved runs continue it, so it must not change between versions."""
    w = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    assert_close(
        train(langevin([w], 1.0, lr=0.0), 2).tolist(), [-0.252868847309673, 1.4104227146731976, 1.7957095535347154]
    )


@pytest.mark.parametrize("lr", [0.02, 0.5])
@pytest.mark.parametrize("beta", [0.25, 1.0, 30.0, 1e4, 1e8])
def test_the_noise_is_scaled_by_the_root_of_the_variance(lr, beta):
    std, expected = math.sqrt(2 * lr / beta), weight().detach().flatten()
    for noise in unit_noise(3):
        expected = expected - lr * (expected**2 + 0.3 * expected) + std * noise
    for level in ({"beta": beta}, {"noise_std": std}):
        assert_close(train(LangevinDynamics([weight()], lr, weight_decay=0.3, seed=0, **level), 3), expected)


@pytest.mark.parametrize("beta", [0.5, 50.0])
def test_a_quadratic_loss_reaches_its_stationary_variance(beta):
    w = torch.zeros(20_000, requires_grad=True)
    optimizer = LangevinDynamics([w], 0.2, beta=beta, seed=0)
    for _ in range(40):
        w.grad = w.detach().clone()
        optimizer.step()
    assert w.var().item() == pytest.approx(1 / (beta * (1 - 0.2 / 2)), rel=0.04)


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
    optimizer, twin = LangevinDynamics([weight()], 0.1, **{name: 0.5}, seed=0), optim.SGD([weight()], 0.1)
    scheduler, twin_scheduler, updates = schedule(optimizer), schedule(twin), observed(optimizer)
    for step, noise in enumerate(unit_noise(6)):
        lr, before = twin.param_groups[0]["lr"], train(optimizer, 0)
        std = math.sqrt(2 * lr / 0.5) if name == "beta" else 0.5
        assert_close(train(optimizer, 1, scheduler), before - lr * before**2 + std * noise)
        train(twin, 1, twin_scheduler)
        update = updates[step]
        assert_close(update.noise[0].flatten(), noise)
        assert_close([update.step, *update.noise_stds, *update.gains], [step, std, lr / std if lr else 0.0])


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
    optimizer = langevin([nn.Parameter(torch.zeros(1))], VarianceDecay(start, end, rate, every), lr=lr)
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
        *((inner, {}) for inner in (optim.RMSprop, optim.NAdam, optim.Adafactor, optim.ASGD, optim.Rprop)),
    ],
)
def test_the_inner_optimizer_sees_the_noisy_gradient_and_the_scheduled_lr(inner, options):
    w, reference = weight(), weight()
    optimizer, plain = noisy([w], StepDecay(0.4, 0.5, 2), inner, **options), inner([reference], lr=0.1, **options)
    assert_same(optimizer.state_dict()["state"], plain.state_dict()["state"])
    scheduler, plain_scheduler = (lr_scheduler.ExponentialLR(each, 0.7) for each in (optimizer, plain))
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
    handle = optimizer.register_observer(lambda update: events.append([w.detach().clone(), w.grad.clone()]))
    with torch.no_grad():
        assert optimizer.step(closure) == "loss"
    assert_same(w.detach().flatten(), train(make([weight()]), 1))
    handle.remove(), optimizer.step()
    assert len(events) == 2 and events[0] == "closure"
    assert_close(events[1], [weight(), weight() ** 2])


@both
def test_frozen_weights_get_no_noise_and_those_without_a_gradient_do(make):
    frozen, unused, zero = weight(), weight(), weight()
    frozen.grad, zero.grad = torch.ones_like(frozen), torch.zeros_like(zero)  # frozen after its last backward pass
    optimizer = make([frozen.requires_grad_(False), unused], weight_decay=0.1)
    updates = observed(optimizer)
    optimizer.step(), make([zero], weight_decay=0.1).step()
    assert_same([frozen, unused], [weight(), zero])
    assert (unused != weight()).all() and unused.grad is None and [id(p) for p in updates[0].params] == [id(unused)]
    frozen.requires_grad_(True), optimizer.step()
    assert (frozen != weight()).all() and not torch.equal(*updates[1].noise)


@both
def test_tied_weights_get_both_gradients_and_one_draw(make):
    first, second, single = nn.Linear(3, 2, bias=False), nn.Linear(3, 2, bias=False), weight()
    first.weight = second.weight = weight()
    inputs, single.grad = torch.ones(3).double(), torch.full_like(single, 3)
    (first(inputs) + 2 * second(inputs)).sum().backward()
    make(nn.ModuleList([first, second]).parameters()).step(), make([single]).step()
    assert_same(first.weight, single)
    with pytest.warns(UserWarning, match="duplicate"), pytest.raises(UnsupportedSetupError, match="listed twice"):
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
    optimizer = LangevinDynamics([{"params": a}, {"params": b, "lr": 0.3, "noise_std": 0.2}], 0.1, beta=5)
    optimizer.add_param_group({"params": c, "beta": lambda step: 20, "weight_decay": 2})
    updates, w = observed(optimizer), weight().detach()
    train(optimizer, 1)
    x, y, z = updates[0].noise
    assert_close([a, b, c], [w - 0.1 * w**2 + 0.2 * x, w - 0.3 * w**2 + 0.2 * y, 0.8 * w - 0.1 * w**2 + 0.1 * z])
    assert_close(updates[0].gains, [0.5, 1.5, 1.0])


def test_groups_reach_the_inner_optimizer():
    a, b, c = weight(), weight(), weight()
    optimizer = noisy([{"params": a}, {"params": b, "gradient_noise": 0.5}], optimizer=optim.SGD)
    optimizer.add_param_group({"params": c, "lr": 0.3})
    updates, w = observed(optimizer), weight().detach()
    train(optimizer, 1)
    x, y, z = updates[0].noise
    assert_close([a, b, c], [w - 0.1 * (w**2 - 0.1 * x), w - 0.1 * (w**2 - 0.5 * y), w - 0.3 * (w**2 - 0.1 * z)])


@both
def test_seeds(make):
    def run(global_seed, seed):
        torch.manual_seed(global_seed)
        optimizer = make([weight()], seed=seed)
        state, result = torch.get_rng_state(), train(optimizer, 2)
        assert torch.equal(state, torch.get_rng_state())
        return tuple(result.tolist())

    assert run(0, 5) == run(1, np.int64(5)) and run(0, None) == run(0, None)
    assert len({run(0, 5), run(0, 6), run(0, None), run(1, None)}) == 4


@both
def test_a_second_optimizer_replays_neither_the_first_nor_the_global_stream(make):
    w, draws = weight(), [torch.randn(6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))]
    for _ in range(2):
        optimizer = make([w], seed=0)
        optimizer.register_observer(lambda update: draws.append(update.noise[0].flatten()))
        train(optimizer, 3)
    assert len(torch.cat(draws).unique()) == 7 * 6


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@both
@pytest.mark.parametrize("level", [np.float64(0.1), StepDecay(0.1, 0.5), lambda step: 0.1 / (1 + step)])
def test_a_saved_state_continues_bit_for_bit(make, level):
    w = weight()
    optimizer = make([w], level, lr=np.float64(0.1))
    train(optimizer, 3)
    resumed = make([nn.Parameter(w.detach().clone())], level, lr=0.7, seed=9)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    expected = train(make([weight()], level), 6)
    assert_same([train(resumed, 3), train(optimizer, 3)], [expected, expected])


@both
def test_loading_keeps_the_live_schedule_and_not_a_copy(make):
    class Owner:
        std = 0.1

        def level(self, step):
            return self.std

    owner = Owner()
    optimizer = make([weight()], owner.level)
    optimizer.load_state_dict(optimizer.state_dict())
    updates, owner.std = observed(optimizer), 0.2
    optimizer.step()
    assert updates[0].noise_stds == [0.2]


@both
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_continues_alone(make, clone):
    optimizer = make([weight()], StepDecay(0.1, 0.5))
    train(optimizer, 2)
    updates = observed(optimizer)
    assert_same(train(clone(optimizer), 2), train(optimizer, 2))
    assert len(updates) == 2


@both
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(make):
    optimizer, other = make([weight()]), {langevin: noisy, noisy: langevin}[make]
    for state, message in [
        (optim.SGD([weight()], 0.5).state_dict(), "another optimizer"),
        (other([weight()], lr=0.5).state_dict(), "another optimizer"),
        (make([weight()], StepDecay(1, 0.5), lr=0.5).state_dict(), "same schedule"),
        ({**optimizer.state_dict(), "noise": {"version": 2}}, "version 2. Upgrade"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
    assert_same(train(optimizer, 2), train(make([weight()]), 2))


def test_numbers_as_text_and_schedules_as_mappings():
    """As `yaml.safe_load` hands them over."""
    mapping = {"class_path": "lightning_cmi.schedules.StepDecay", "init_args": {"start": "1e4", "factor": 2}}
    for text, numbers in [
        (LangevinDynamics([weight()], "1e-1", beta="1e4", weight_decay="1e-2", seed=0), {"beta": 1e4}),
        (LangevinDynamics([weight()], 0.1, beta=mapping, weight_decay=0.01, seed=0), {"beta": StepDecay(1e4, 2)}),
    ]:
        assert_same(train(text, 3), train(LangevinDynamics([weight()], 0.1, weight_decay=0.01, seed=0, **numbers), 3))
    text = noisy([{"params": weight(), "weight_decay": "1e-1"}], "1e-2", lr="1e-3", eps="1e-4")
    assert_same(train(text, 3), train(noisy([weight()], 1e-2, lr=1e-3, eps=1e-4, weight_decay=0.1), 3))


@pytest.mark.parametrize("value", [-1.0, math.nan, "1,5", True, math.inf])
@pytest.mark.parametrize(
    ("make", "name"),
    [
        *((langevin, name) for name in ("lr", "noise_std", "weight_decay")),
        (partial(langevin, level=None, beta=1.0), "beta"),
        *((partial(noisy, optimizer=optim.SGD), name) for name in ("lr", "gradient_noise", "weight_decay", "momentum")),
    ],
)
def test_a_bad_number_is_named(make, name, value):
    for build in (lambda: make([weight()], **{name: value}), lambda: make([{"params": weight(), name: value}])):
        with pytest.raises(ValueError, match=f"`{name}` is {value!r}"):
            build()


@pytest.mark.parametrize(
    ("error", "message", "build"),
    [
        (ValueError, "Neither.*exactly one", partial(langevin, level=None)),
        (ValueError, "Both.*exactly one", partial(langevin, beta=1)),
        (ValueError, "Both.*exactly one", lambda params: langevin([{"params": params, "beta": 1, "noise_std": 1}])),
        (UnsupportedSetupError, "zero noise.*above zero", partial(langevin, level=0)),
        (UnsupportedSetupError, "zero noise", partial(langevin, level=None, beta=math.inf)),
        (UnsupportedSetupError, "zero noise", partial(noisy, level=0.0)),
        (ValueError, "`beta` is 0.*positive", partial(langevin, level=None, beta=0)),
        (ValueError, "`gradient_noise` is None", partial(noisy, level=None)),
        (ValueError, "`seed` is 0.5", partial(langevin, seed=0.5)),
        (ValueError, "StepDekay.*spelling", partial(langevin, level={"class_path": "lightning_cmi.StepDekay"})),
        (ValueError, "`every` is 0", lambda params: StepDecay(1, 1, every=0)),
        (ValueError, "`end` is -1", lambda params: VarianceDecay(1, -1, 1)),
        (UnsupportedSetupError, "LBFGS evaluates the loss itself.*AdamW", partial(noisy, optimizer=optim.LBFGS)),
        (UnsupportedSetupError, "SparseAdam.*Use Adam", partial(noisy, optimizer=optim.SparseAdam)),
        (TypeError, "class itself", lambda params: noisy(params, optimizer=optim.SGD(params, 0.1))),
    ],
)
def test_bad_input_is_refused_at_once(error, message, build):
    with pytest.raises(error, match=message):
        build([weight()])


@both
@pytest.mark.parametrize(("value", "message"), [(0, "at step 2, which means zero noise"), (math.nan, r"\(2\)` is nan")])
def test_a_schedule_that_goes_bad_stops_before_the_update(make, value, message):
    optimizer = make([weight()], lambda step: 0.1 if step < 2 else value)
    with pytest.raises(ValueError, match=message):
        train(optimizer, 3)
    assert_same(train(optimizer, 0), train(make([weight()]), 2))
