"""LeaveOneOutBound's pass in eval mode: what it measures, when, and what it refuses or warns of."""

import copy
import math
import pickle
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from lightning_cmi import (
    AssumptionWarning,
    CMIBound,
    LangevinDynamics,
    LeaveOneOutBound,
    UnsupportedSetupError,
)
from tests.helpers.data import masked_pooling, noisy_collate, sequences, sort_and_pad
from tests.helpers.leave_one_out import bounded_loss
from tests.helpers.recording import footprint
from tests.helpers.setups import Module, Setup, fit, mlp, vectors


class Classifier(Module):
    def forward(self, inputs):
        return self.net(inputs)


PLAIN = Setup(lambda: mlp(nn.Dropout()), module=Classifier, trainer={"precision": "32-true"})
_, TRAIN, HELD_OUT = PLAIN.build()


def errors(module, data):
    inputs, labels = data.tensors
    return (copy.deepcopy(module.net).eval()(inputs).argmax(1) != labels).double()


def after_each_step(function):
    return [
        pl.callbacks.LambdaCallback(
            on_train_batch_end=lambda trainer, module, *_: function(trainer, module)
        )
    ]


def test_the_default_is_the_0_1_loss_in_eval_mode():
    trainer = fit(PLAIN, callback := LeaveOneOutBound())
    members, values = callback.members(), callback.compute()
    assert torch.equal(members["loss"], errors(trainer.lightning_module, TRAIN)[members["member"]])
    assert values["risk/held_out"] == errors(trainer.lightning_module, HELD_OUT).mean()
    assert values == callback.metrics.compute() == dict(trainer.callback_metrics)


@pytest.mark.parametrize(
    "validation", [None, DataLoader(Subset(TRAIN, [0, 1])), DataLoader(torch.ones(3, 4))]
)
def test_no_held_out_error_without_other_examples_of_the_same_form(validation):
    PLAIN.make_trainer([callback := LeaveOneOutBound()]).fit(
        PLAIN.build()[0], DataLoader(TRAIN, 5), validation
    )
    assert sorted(callback.compute()) == [
        "risk/bound",
        "risk/train",
        "risk/tv",
        "risk_high/bound",
        "risk_low/bound",
    ]


def test_reading_is_about_the_current_weights_and_changes_nothing():
    """With two members, most steps move the weights without giving the metric any terms."""
    read, unread = (LeaveOneOutBound(num_members=2, loss=bounded_loss) for _ in range(2))
    metrics, options, seen = read.metrics, {"log_every_n_steps": 3, "max_epochs": 3}, set()

    def look(trainer, module):
        expected = bounded_loss(
            SimpleNamespace(net=copy.deepcopy(module.net).eval()), TRAIN[members]
        )
        assert metrics.compute()["risk/train"].item() == pytest.approx(expected.mean().item())
        assert read.members()["loss"].tolist() == pytest.approx(expected.tolist())
        assert metrics["risk/bound"].compute() == read.compute()["risk/bound"]
        seen.add(expected.sum().item())

    expected = footprint(fit(PLAIN, unread, **options))
    members = unread.members()["member"]
    found = footprint(fit(PLAIN, read, callbacks=after_each_step(look), **options))
    torch.testing.assert_close(
        (found, read.compute()), (expected, unread.compute()), rtol=0, atol=0
    )
    assert len(seen) == 9


def test_a_metric_that_the_user_keeps_stays_current():
    """With two members, some updates hold neither. They outdate the losses like any other."""
    kept, llrs = [], []

    def look(trainer, module):
        if not kept:
            kept.append(callback.metrics["risk/bound"])
        assert kept[0].compute() == callback.compute()["risk/bound"]
        llrs.append(tuple(kept[0].llr.tolist()))

    callback = LeaveOneOutBound(num_members=2, loss=bounded_loss)
    PLAIN.make_trainer([*after_each_step(look), callback], max_epochs=3).fit(
        PLAIN.build()[0], DataLoader(TRAIN, 4)
    )
    assert 1 < len(set(llrs)) < len(llrs)
    assert kept[0].compute() == callback.compute()["risk/bound"]
    assert kept[0]._notify_of_reading is None


def test_a_metric_that_the_user_has_not_taken_knows_of_no_callback():
    seen = []
    callback = LeaveOneOutBound()
    looking = after_each_step(lambda *_: seen.append(callback._metric._notify_of_reading))
    PLAIN.make_trainer([*looking, callback]).fit(PLAIN.build()[0], DataLoader(TRAIN, 4))
    assert set(seen) == {None}


def test_losses_from_the_middle_of_an_update_are_outdated_once_the_weights_move():
    callback, fetched = LeaveOneOutBound(), []

    def observe_after_the_callback(trainer, module):
        if trainer.current_epoch == 0:
            trainer.optimizers[0].register_observer(lambda _: fetched.append(callback.metrics))

    def look(trainer, module):
        train_risk = fetched[-1].compute()["risk/train"].item()
        assert train_risk == pytest.approx(errors(module, TRAIN).mean().item())
        members = callback.members()
        assert torch.equal(members["loss"], errors(module, TRAIN)[members["member"]])

    observing = pl.callbacks.LambdaCallback(on_train_epoch_start=observe_after_the_callback)
    trainer = PLAIN.make_trainer([observing, *after_each_step(look), callback])
    trainer.fit(PLAIN.build()[0], DataLoader(TRAIN, 4))
    assert len(fetched) == trainer.global_step > 0


class Meddling(Classifier):
    """Draws, counts, logs and edits its batch, in eval mode too. One layer trains in eval mode."""

    def __init__(self, setup):
        super().__init__(setup)
        self.net[0].eval()
        self.calls = []

    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch[0].sub_(1)
        return batch

    def forward(self, inputs):
        self.calls.append(torch.rand(()) + random.random())
        self.log("called", 1.0)
        return self.net(inputs)

    def traces(self):
        return [len(self.calls), *(layer.training for layer in self.modules())]


def test_the_pass_leaves_no_trace():
    setup = replace(PLAIN, module=Meddling)
    expected, trainer = footprint(fit(setup, None)), fit(setup, callback := LeaveOneOutBound())
    found = footprint(trainer)
    found["logs"] = {
        key: value for key, value in found["logs"].items() if not key.startswith("risk")
    }
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    shifted = TensorDataset(TRAIN.tensors[0] - 1, TRAIN.tensors[1])
    members = callback.members()
    assert torch.equal(
        members["loss"], errors(trainer.lightning_module, shifted)[members["member"]]
    )


class Jittered(Dataset):
    def __init__(self, count, draw=lambda: torch.randn(4)):
        self.data, self.draw, self.fetches = vectors(count), draw, 0

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.fetches += 1
        return self.data[index][0] + self.draw(), self.data[index][1]


def test_eval_dataset_gives_the_loss_and_is_fetched_before_training_only():
    clean, counts = Jittered(0, lambda: 0), set()
    clean.data, watch = TRAIN, after_each_step(lambda *_: counts.add(clean.fetches))
    trainer = fit(
        replace(PLAIN, data=Jittered),
        callback := LeaveOneOutBound(eval_dataset=clean),
        callbacks=watch,
    )
    members = callback.members()
    assert torch.equal(members["loss"], errors(trainer.lightning_module, TRAIN)[members["member"]])
    assert len(counts) == 1


def test_a_collate_fn_that_sorts_does_not_mix_up_the_members(said):
    def loss(module, batch):
        return masked_pooling(module.net, batch).tanh()

    setup = Setup(data=sequences, collate=sort_and_pad, loss=lambda *x: masked_pooling(*x).mean())
    module = fit(
        setup, callback := LeaveOneOutBound(loss=loss), precision="32-true"
    ).lightning_module
    train, members = setup.build()[1], callback.members()
    expected = [loss(module, sort_and_pad([train[index]])).item() for index in members["member"]]
    assert members["loss"].tolist() == pytest.approx(expected) and any(
        "one by one" in text for text in said
    )


def from_zero():
    net = mlp(nn.BatchNorm1d(6, track_running_stats=False))
    nn.init.zeros_(net[-1].weight)
    return net


class AlwaysAugments(Classifier):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + torch.randn_like(batch[0]), batch[1]


def copies(count):
    return TensorDataset(*(x.repeat_interleave(2, 0) for x in vectors(count // 2).tensors))


def constant_loss(module, batch):
    return module(batch[0])[:, 0] > math.inf


WARNINGS = {
    "augmented": (replace(PLAIN, data=Jittered), {}, "augmented examples"),
    "random collate": (replace(PLAIN, collate=noisy_collate), {}, "augmented examples"),
    "random hook": (replace(PLAIN, module=AlwaysAugments), {}, "augmented examples"),
    "batch statistics": (replace(PLAIN, net=from_zero), {}, "rest of its batch"),
    "batch statistics that flip no label": (
        replace(PLAIN, net=from_zero),
        {"loss": constant_loss},
        "rest of its",
    ),
    "copies": (replace(PLAIN, data=copies), {}, "several times"),
    "another order": (PLAIN, {"eval_dataset": Subset(TRAIN, range(11, -1, -1))}, "another label"),
}


@pytest.mark.parametrize("name", WARNINGS)
def test_a_broken_condition_gets_a_warning_that_stays_with_the_run(name):
    setup, options, message = WARNINGS[name]
    with pytest.warns(AssumptionWarning, match=message):
        fit(
            replace(setup, loader=lambda data: {"batch_size": 6}),
            callback := LeaveOneOutBound(**options),
        )
    assert len(callback.state_dict()["run"]["warnings"]) == 1


REFUSALS = {
    "too large": (
        PLAIN,
        {"loss": lambda m, b: 2 + F.cross_entropy(m(b[0]), b[1], reduction="none")},
        r"in \[0, 1\]",
    ),
    "negative": (PLAIN, {"loss": lambda m, b: -torch.ones(len(b[0]))}, r"in \[0, 1\], but gave -1"),
    "not a number": (PLAIN, {"loss": lambda m, b: torch.full((len(b[0]),), math.nan)}, "NaN"),
    "reduced": (PLAIN, {"loss": lambda m, b: bounded_loss(m, b).mean()}, "one value per example"),
    "no forward": (Setup(), {}, "no `forward`"),
    "one logit": (
        replace(PLAIN, net=lambda: nn.Linear(4, 1)),
        {},
        "not one score per class.*`loss=`",
    ),
    "another length": (PLAIN, {"eval_dataset": HELD_OUT}, "has 8 examples"),
    "unseen generator": (
        replace(PLAIN, data=lambda n: Jittered(n, random.SystemRandom().random)),
        {},
        "random source",
    ),
    "no noise": (
        replace(PLAIN, optimizer=lambda net: torch.optim.SGD(net.parameters())),
        {},
        "adds no noise",
    ),
    "no Poisson sampler": (PLAIN, {"hide_batches": True}, "Poisson"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_comes_before_the_first_update(name):
    setup, options, message = REFUSALS[name]
    with pytest.raises(ValueError, match=message):
        fit(
            setup,
            LeaveOneOutBound(**options),
            callbacks=after_each_step(lambda *_: pytest.fail("it trained")),
        )


@pytest.mark.parametrize(
    "options", [{"num_members": 0}, {"loss": "mse"}, {"eval_dataset": DataLoader(TRAIN)}]
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((ValueError, TypeError), match=f"`{next(iter(options))}`"):
        LeaveOneOutBound(**options)


def test_a_loss_that_leaves_its_range_later_stops_the_run():
    callback = LeaveOneOutBound(
        loss=lambda module, batch: torch.full((len(batch[0]),), module.global_step / 2)
    )
    with pytest.raises(UnsupportedSetupError, match="gave 3"):
        fit(PLAIN, callback)
    with pytest.raises(RuntimeError, match="not known"):
        callback.compute()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ArithmeticError])
def test_a_fit_that_ends_early_never_pairs_new_sums_with_an_old_loss(error):
    def stop(trainer, module):
        if trainer.global_step == 2:
            raise error

    stopped, expected = (LeaveOneOutBound(loss=bounded_loss) for _ in range(2))
    fit(PLAIN, expected, max_steps=2)
    with pytest.raises((SystemExit, error)):
        fit(PLAIN, stopped, callbacks=after_each_step(stop), log_every_n_steps=3)
    assert torch.equal(stopped.state_dict()["sums"]["llr"], expected.members()["llr"])
    if error is KeyboardInterrupt:
        assert stopped.compute() == expected.compute()
    else:
        with pytest.raises(RuntimeError, match="not known"):
            stopped.compute()


def test_divergence_gives_nan():
    setup = replace(
        PLAIN, net=lambda: nn.Linear(4, 3), losses=lambda net, batch: net(batch[0]).square().sum(1)
    )
    setup = replace(setup, optimizer=lambda net: LangevinDynamics(net.parameters(), 1e12, beta=1))
    with pytest.warns(UserWarning, match="diverged"):
        fit(setup, callback := LeaveOneOutBound())
    assert all(value.isnan() for value in callback.compute().values())


def test_it_can_be_pickled_during_and_after_a_fit():
    callback, saved = LeaveOneOutBound(), []
    fit(PLAIN, callback, callbacks=after_each_step(lambda *_: saved.append(pickle.dumps(callback))))
    assert (
        pickle.loads(saved[-1]).compute() == copy.deepcopy(callback).compute() == callback.compute()
    )


def test_a_state_goes_only_into_its_own_kind_and_settings(tmp_path):
    fit(PLAIN, callback := LeaveOneOutBound(num_members=5)).save_checkpoint(
        path := tmp_path / "saved.ckpt"
    )
    (state,) = torch.load(path, weights_only=True)["callbacks"].values()
    (loaded := LeaveOneOutBound()).load_state_dict(state)
    assert loaded.compute() == callback.compute()
    with pytest.raises(ValueError, match="another kind of callback"):
        CMIBound().load_state_dict(state)
    with pytest.raises(UnsupportedSetupError, match="other members"):
        fit(PLAIN, LeaveOneOutBound(num_members=6), ckpt_path=path, max_epochs=3)
