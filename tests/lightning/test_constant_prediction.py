"""A model that does no better than a constant prediction, in the table and in `find_noise`."""

import math
import random
from statistics import NormalDist
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cmi import CMIBound, LangevinDynamics, LeaveOneOutBound, RiskCertificate, find_noise
from lightning_cmi._lightning.constant_prediction import Tally
from lightning_cmi._lightning.step_predictions import _LossCalls
from lightning_cmi._report import noise_search
from tests.helpers.setups import QUIET

REMARK = "no better than a constant prediction"
INPUTS = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
LABELS = (INPUTS[:, 0] > 0).long()
TRAIN, TWINS = TensorDataset(INPUTS[:260], LABELS[:260]), TensorDataset(INPUTS[260:], LABELS[260:])


def verdicts(size, share, recalls):
    """How often each verdict comes, for two classes of which the second has this share."""
    generator, found = torch.Generator().manual_seed(0), []
    for _ in range(100):
        labels = (torch.rand(size, generator=generator) < share).long()
        is_right = torch.rand(size, generator=generator) < torch.tensor(recalls)[labels]
        tally = Tally()
        tally.add(labels.where(is_right, 1 - labels), labels)
        found.append(tally.result().is_better)
    return {verdict: found.count(verdict) for verdict in (True, False, None)}


@pytest.mark.parametrize(
    ("size", "share", "recalls", "verdict"),
    [
        (128, 0.5, (0.5, 0.5), False),  # a coin
        (128, 0.1, (1.0, 0.0), False),  # 90% accuracy, by always giving the majority
        (1024, 0.1, (0.5, 0.5), False),
        (128, 0.5, (0.75, 0.75), True),
        (20_000, 0.5, (0.53, 0.53), True),  # a small lead, but beyond chance
        (128, 0.1, (1.0, 1.0), True),
        (1024, 0.05, (0.85, 0.85), True),  # class weights: more mistakes than the constant
        (20, 0.5, (0.5, 0.5), None),
        (128, 0.005, (1.0, 0.0), None),
    ],
)
def test_the_verdict_allows_for_chance_and_for_rare_classes(size, share, recalls, verdict):
    assert verdicts(size, share, recalls)[verdict] >= 95


SCORES = torch.tensor([[2.0, -1.0], [0.3, 0.4], [-3.0, 1.0]])
CLASSES = torch.tensor([0, 0, 1])


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: nn.CrossEntropyLoss(label_smoothing=0.1)(SCORES, CLASSES), ([0, 1, 1], [0, 0, 1])),
        (lambda: F.nll_loss(SCORES, target=CLASSES, ignore_index=1), ([0, 1], [0, 0])),
        (lambda: F.cross_entropy(SCORES.T[None], CLASSES[None]), ([0, 1, 1], [0, 0, 1])),
        (lambda: nn.BCEWithLogitsLoss()(SCORES[:, 1], CLASSES.float()), ([0, 1, 1], [0, 0, 1])),
        (lambda: nn.BCELoss()(SCORES[:, 1].relu(), CLASSES.float()), ([0, 0, 1], [0, 0, 1])),
        (lambda: F.cross_entropy(SCORES, SCORES.softmax(1)), None),
        (lambda: F.binary_cross_entropy_with_logits(SCORES, SCORES.sigmoid()), None),
    ],
)
def test_predictions_are_read_from_each_loss(call, expected):
    with _LossCalls() as calls:
        loss = call()
    found = calls.predictions()
    assert loss == call() and (found and tuple(x.tolist() for x in found)) == expected


class Classifier(pl.LightningModule):
    """It starts wrong on every example, and a step at a learning rate of 20 puts that right."""

    def __init__(self, lr=20.0, noise=0.05, loss=F.cross_entropy):
        super().__init__()
        self.layer = nn.Linear(4, 2, bias=False)
        self.layer.weight.data = torch.tensor([[1.0, 0, 0, 0], [-1, 0, 0, 0]])
        self.options, self.loss = {"lr": lr, "noise_std": noise}, loss

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch):
        return self.loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return LangevinDynamics(self.parameters(), **self.options)


def fit(module, *callbacks, **options):
    pl.seed_everything(0, verbose=False)
    trainer = pl.Trainer(**QUIET | options, max_steps=2, callbacks=list(callbacks))
    trainer.fit(module, DataLoader(TRAIN, 130))
    return trainer


@pytest.mark.parametrize("make", [lambda: CMIBound(TWINS), LeaveOneOutBound, RiskCertificate])
def test_each_table_says_so_and_then_advises_no_more_noise(make, said):
    fit(Classifier(lr=0.01, noise=1e-6), make())
    assert REMARK in said[-1] and "labels is 100.0%." in said[-1] and "vacuous" in said[-1]
    assert said[-1].endswith("\nNext: train longer, or tune the learning rate.")
    assert "times the noise" not in said[-1]


def test_reading_the_step_leaves_no_trace_and_stops_once_the_model_has_shown_its_lead(said):
    sizes = []

    class Busy(Classifier):
        num_steps = 0

        def training_step(self, batch):
            self.num_steps += 1
            self.log("draws", torch.rand(()) + np.random.rand() + random.random())
            if not torch.is_grad_enabled():
                sizes.append(len(batch[0]))
            return super().training_step(batch)

    def traces(*callbacks):
        trainer = fit(module := Busy(), *callbacks)
        draws = [torch.rand(()).item(), np.random.rand(), random.random()]
        logged = trainer.callback_metrics["draws"].item()
        return draws, logged, module.num_steps, module.layer.weight.tolist(), module.training

    assert traces(CMIBound(TWINS)) == traces()
    assert sizes == [128] and REMARK not in said[-1]


def needs_gradients(scores, labels):
    assert scores.requires_grad
    return F.cross_entropy(scores, labels)


@pytest.mark.parametrize(
    "loss",
    [
        needs_gradients,
        F.multi_margin_loss,
        lambda scores, labels: F.cross_entropy(scores, labels) + F.nll_loss(scores, labels),
    ],
)
def test_a_step_that_cannot_be_read_gets_no_remark(loss, said):
    fit(Classifier(lr=0.01, loss=loss), CMIBound(TWINS))
    assert said[-1].startswith("Estimated bounds") and REMARK not in said[-1]
    assert ("could not run after the fit" in said[-2]) == (loss is needs_gradients)


@pytest.mark.parametrize("key", ["bound/tv", "certificate/risk"])
def test_find_noise_warns_of_such_a_model_in_place_of_recommending_it(key, said):
    def train(noise):
        callback = CMIBound(TWINS) if key == "bound/tv" else RiskCertificate()
        return fit(Classifier(lr=0.01, noise=noise), callback)

    with pytest.warns(UserWarning, match=f"{REMARK}, so do not use that result. No other"):
        search = find_noise(train, 0.001, key=key, max_runs=1)
    assert search.results["beats_constant"] == [False]
    assert search.results["outcome"] == ["trained"] and math.isfinite(search.results[key][0])
    assert said[-1].endswith(REMARK)


def test_find_noise_names_the_best_model_that_has_learned(monkeypatch):
    def train(noise):
        bound = torch.tensor(2 * NormalDist().cdf(0.5 / noise) - 1)
        return SimpleNamespace(callback_metrics={"bound/tv": bound}, has_learned=noise < 0.5)

    monkeypatch.setattr(noise_search, "beats_constant", lambda trainer: trainer.has_learned)
    with pytest.warns(UserWarning, match="a model that has learned was 0.988, at noise 0.2"):
        search = find_noise(train, 0.2)
    assert search.results["beats_constant"] == [True, False]
    (crosses,) = [line for line in search.plot().axes[0].lines if line.get_label() == REMARK]
    assert list(crosses.get_xdata()) == search.results["noise"][1:]
    assert find_noise(train, 0.2, target=0.8).suggestion() < 0.5


@pytest.mark.filterwarnings("ignore:Something other than the optimizer")
def test_the_bound_on_the_error_is_for_the_weights_after_the_modules_last_hook():
    class Reversing(Classifier):
        def on_train_end(self):
            self.layer.weight.data.neg_()

    trainer = fit(module := Reversing(), bound := LeaveOneOutBound(), RiskCertificate())
    members = bound.members()
    wrong = (module(INPUTS).argmax(1) != LABELS)[members["member"]].double()
    assert wrong.mean() > 0.8 and members["loss"].equal(wrong)
    assert trainer.callback_metrics["risk/train"] == wrong.mean()
    assert "on_train_end" not in vars(trainer.strategy)


def test_later_hooks_find_the_last_bound_on_the_error_after_an_early_stop(tmp_path):
    seen = {}

    class Stopping(Classifier):
        def on_train_epoch_end(self):
            self.trainer.should_stop = True

        def on_train_end(self):
            seen["bound"] = self.trainer.callback_metrics["risk/bound"]
            seen["files"] = list(tmp_path.rglob("leave_one_out_bound.json"))

    options = QUIET | {"logger": pl.loggers.CSVLogger(tmp_path), "log_every_n_steps": 1}
    trainer = pl.Trainer(**options, max_steps=1000, callbacks=[bound := LeaveOneOutBound()])
    trainer.fit(Stopping(), DataLoader(TRAIN, 130))
    assert seen["bound"] == bound.compute()["risk/bound"] and len(seen["files"]) == 1


def test_a_model_that_cannot_run_after_its_last_hook_keeps_its_bound(said):
    class Exporting(Classifier):
        def on_train_end(self):
            self.half()

    fit(Classifier(), expected := LeaveOneOutBound())
    fit(Exporting(), bound := LeaveOneOutBound())
    assert bound.compute() == expected.compute()
    assert "could not run after the last `on_train_end` hook" in said[-2]


def test_a_loss_inside_vmap_does_not_fail_the_fit(said):
    def loss(scores, labels):
        return torch.vmap(lambda x, y: F.cross_entropy(x[None], y[None]))(scores, labels).mean()

    fit(Classifier(loss=loss), CMIBound(TWINS, num_pairs=2))
    assert said[-1].startswith("Estimated bounds") and "not compared" in said[-2]


def test_members_that_miss_a_rare_class_do_not_make_the_bound_vacuous(said):
    labels = (torch.arange(260) == 0).long()
    bound = LeaveOneOutBound(num_members=32, seed=0)
    trainer = pl.Trainer(**QUIET, max_steps=1, callbacks=[bound])
    module = Classifier(lr=1e-3)
    trainer.fit(module, DataLoader(TensorDataset(INPUTS[:260].abs(), labels), 260))
    assert not labels[bound.members()["member"]].any()
    assert "vacuous" not in said[-1] and "Next:" not in said[-1]


def test_a_certificate_says_that_it_is_not_for_the_best_checkpoint(said, tmp_path):
    keeper = pl.callbacks.ModelCheckpoint(tmp_path, monitor="step", mode="max")
    fit(Classifier(), RiskCertificate(), keeper, enable_checkpointing=True)
    assert "The best checkpoint by `step`" in said[-1]
    fit(Classifier(), RiskCertificate())
    assert "best checkpoint" not in said[-1]
