"""The optimizers' arguments: what is understood, and what is refused."""

import math
from functools import partial

import pytest
from torch import optim

from lightning_cmi import LangevinDynamics, NoisyOptimizer, UnsupportedSetupError
from lightning_cmi.schedules import StepDecay, VarianceDecay
from tests.helpers.optimizers import assert_same, both, langevin, noisy, train, weight


def test_numbers_as_text_and_schedules_as_mappings():
    """As `yaml.safe_load` hands them over."""
    mapping = {
        "class_path": "lightning_cmi.schedules.StepDecay",
        "init_args": {"start": "1e4", "factor": 2},
    }
    for text, numbers in [
        (
            LangevinDynamics([weight()], "1e-1", beta="1e4", weight_decay="1e-2", seed=0),
            {"beta": 1e4},
        ),
        (
            LangevinDynamics([weight()], 0.1, beta=mapping, weight_decay=0.01, seed=0),
            {"beta": StepDecay(1e4, 2)},
        ),
    ]:
        assert_same(
            train(text, 3),
            train(LangevinDynamics([weight()], 0.1, weight_decay=0.01, seed=0, **numbers), 3),
        )
    text = noisy([{"params": weight(), "weight_decay": "1e-1"}], "1e-2", lr="1e-3", eps="1e-4")
    assert_same(
        train(text, 3), train(noisy([weight()], 1e-2, lr=1e-3, eps=1e-4, weight_decay=0.1), 3)
    )


@pytest.mark.parametrize(
    ("inner", "settings"),
    [
        ("torch.optim.AdamW", {"lr": 0.2, "eps": 0.1}),
        (partial(optim.AdamW, lr="2e-1", eps=0.1), {}),
        (partial(optim.AdamW, lr=5.0, eps=0.1), {"lr": 0.2}),
        (lambda params: optim.AdamW(params, 0.2, eps=0.1), {}),
    ],
)
def test_the_inner_optimizer_as_configs_give_it(inner, settings):
    make = partial(NoisyOptimizer, gradient_noise=0.1, seed=0)
    assert_same(
        train(make([weight()], inner, **settings), 3),
        train(make([weight()], optim.AdamW, lr=0.2, eps=0.1), 3),
    )


@pytest.mark.parametrize("value", [-1.0, math.nan, "1,5", True, math.inf])
@pytest.mark.parametrize(
    ("make", "name"),
    [
        *((langevin, name) for name in ("lr", "noise_std", "weight_decay")),
        (partial(langevin, level=None, beta=1.0), "beta"),
        *(
            (partial(noisy, optimizer=optim.SGD), name)
            for name in ("lr", "gradient_noise", "weight_decay", "momentum")
        ),
    ],
)
def test_a_bad_number_is_named(make, name, value):
    for build in (
        lambda: make([weight()], **{name: value}),
        lambda: make([{"params": weight(), name: value}]),
    ):
        with pytest.raises(ValueError, match=f"`{name}` is {value!r}"):
            build()


@pytest.mark.parametrize(
    ("error", "message", "build"),
    [
        (ValueError, "Neither.*exactly one", partial(langevin, level=None)),
        (ValueError, "Both.*exactly one", partial(langevin, beta=1)),
        (
            ValueError,
            "Both.*exactly one",
            lambda params: langevin([{"params": params, "beta": 1, "noise_std": 1}]),
        ),
        (UnsupportedSetupError, "zero noise.*above zero", partial(langevin, level=0)),
        (UnsupportedSetupError, "zero noise", partial(langevin, level=None, beta=math.inf)),
        (UnsupportedSetupError, "zero noise", partial(noisy, level=0.0)),
        (ValueError, "`beta` is 0.*positive", partial(langevin, level=None, beta=0)),
        (ValueError, "`gradient_noise` is None", partial(noisy, level=None)),
        (ValueError, "`seed` is 0.5", partial(langevin, seed=0.5)),
        (
            ValueError,
            "StepDekay.*spelling",
            partial(langevin, level={"class_path": "lightning_cmi.StepDekay"}),
        ),
        (ValueError, "`every` is 0", lambda params: StepDecay(1, 1, every=0)),
        (ValueError, "`end` is -1", lambda params: VarianceDecay(1, -1, 1)),
        (
            UnsupportedSetupError,
            "LBFGS evaluates the loss itself.*AdamW",
            partial(noisy, optimizer=optim.LBFGS),
        ),
        (UnsupportedSetupError, "SparseAdam.*Use Adam", partial(noisy, optimizer=optim.SparseAdam)),
        (TypeError, "class itself", lambda params: noisy(params, optimizer=optim.SGD(params, 0.1))),
        (TypeError, "class itself", partial(noisy, optimizer="torch.nn.Linear")),
        (TypeError, "class itself", partial(noisy, optimizer=lambda params, **settings: None)),
        (ValueError, "'AdamW', which names no class", partial(noisy, optimizer="AdamW")),
        (
            UnsupportedSetupError,
            "LBFGS evaluates",
            partial(noisy, optimizer=partial(optim.LBFGS, max_iter=2)),
        ),
    ],
)
def test_bad_input_is_refused_at_once(error, message, build):
    with pytest.raises(error, match=message):
        build([weight()])


@both
@pytest.mark.parametrize(
    ("value", "message"), [(0, "at step 2, which means zero noise"), (math.nan, r"\(2\)` is nan")]
)
def test_a_schedule_that_goes_bad_stops_before_the_update(make, value, message):
    optimizer = make([weight()], lambda step: 0.1 if step < 2 else value)
    with pytest.raises(ValueError, match=message):
        train(optimizer, 3)
    assert_same(train(optimizer, 0), train(make([weight()]), 2))
