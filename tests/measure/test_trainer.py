"""Trainer and optimizer settings: exact against the literal oracle, with training untouched."""

from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision

from lightning_cmi import CMIBound
from lightning_cmi._data.examples import Source
from tests.helpers.checks import check
from tests.helpers.setups import Setup, fit, vectors
from tests.helpers.trainers import HIDDEN, TRAINERS, staircases

pytestmark = pytest.mark.exactness


@pytest.mark.parametrize("name", TRAINERS)
def test_trainer_is_exact_and_untouched(name):
    check(TRAINERS[name])


@pytest.mark.parametrize("batch_size", [5, 12])
@pytest.mark.parametrize("engine", ["layerwise", "per_example", "replay"])
def test_each_engine_with_schedules_and_weight_decay(engine, batch_size):
    loader = {"batch_size": batch_size, "shuffle": True}
    setup = Setup(optimizer=staircases, loader=lambda data: loader, callback={"engine": engine}, engine=engine)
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


class Switched(torch.utils.data.Dataset):
    """Changes every example once ``offset`` is set."""

    offset = 0.0

    def __init__(self, count):
        self.data = vectors(count)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index][0] + Switched.offset, self.data[index][1]


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_hidden_candidates_are_kept_until_their_fetch_changes(offset, monkeypatch):
    class Switch(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            Switched.offset = offset * (trainer.global_step >= 3)
            is_kept.append(bool(callback._pipeline._comparisons[0]._kept[0].by_pair))

    found = []
    for keeps in (True, False):
        monkeypatch.setattr(Switched, "offset", 0.0)
        if not keeps:
            monkeypatch.setattr(Source, "draw_if_fixed", lambda *_: None)
        is_kept, callback = [], CMIBound(hide_batches=True, seed=0)
        fit(replace(HIDDEN, data=Switched), callback, callbacks=[Switch()], limit_val_batches=0)
        found.append(callback.pairs())
        assert is_kept == [keeps] * 3 + [keeps and not offset] * 3
    torch.testing.assert_close(*found)
