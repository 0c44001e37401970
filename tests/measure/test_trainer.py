"""Trainer and optimizer settings: exact against the literal oracle, with training untouched."""

import pytest
import torch
from pytorch_lightning.plugins import MixedPrecision

from tests.helpers.checks import check
from tests.helpers.setups import Setup
from tests.helpers.trainers import TRAINERS, staircases

pytestmark = pytest.mark.exactness


@pytest.mark.parametrize("name", TRAINERS)
def test_trainer_is_exact_and_untouched(name):
    check(TRAINERS[name])


@pytest.mark.parametrize("batch_size", [5, 12])
@pytest.mark.parametrize("engine", ["layerwise", "per_example", "replay"])
def test_each_engine_with_schedules_and_weight_decay(engine, batch_size):
    loader = {"batch_size": batch_size, "shuffle": True}
    setup = Setup(
        optimizer=staircases, loader=lambda data: loader, callback={"engine": engine}, engine=engine
    )
    check(setup, max_epochs=4)


@pytest.mark.parametrize("decision", ["erf", "tanh", "sign", "half"])
def test_each_decision_function(decision):
    check(Setup(callback={"decision": decision}))


def test_a_second_fit_continues_the_sums():
    assert check(Setup(), fits=2).state_dict()["run"]["updates"] == 12


@pytest.mark.parametrize(("engine", "tolerance"), [("replay", 1e-3), ("auto", 1e-2)])
def test_a_grad_scaler_that_skips_steps(engine, tolerance):
    def plugins():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**21))]

    setup = Setup(
        trainer={"precision": "16-mixed", "max_epochs": 4},
        callback={"engine": engine},
        tolerance=tolerance,
        engine={"auto": "layerwise"}.get(engine, engine),
        warns="not applied",
    )
    assert 4 < check(setup, precision=None, plugins=plugins).state_dict()["run"]["updates"] < 12
