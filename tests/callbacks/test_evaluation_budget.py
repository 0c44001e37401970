"""At which steps LeaveOneOutBound evaluates its members and logs."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

from lightning_cmi._lightning.dashboard import _logging_interval
from lightning_cmi._lightning.evaluation_budget import EvaluationBudget
from lightning_cmi._lightning.member_losses import MemberLosses
from lightning_cmi._report.logs import read_curves
from tests.helpers.leave_one_out import bounded_loss, watcher
from tests.helpers.setups import Setup, fit

#: 16 steps. An evaluation takes 12 members and 8 held-out examples, an eighth of what 40 steps see.
SETUP = Setup(size=16, loader=lambda data: {"batch_size": 4}, trainer={"max_epochs": 4})
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*watches `risk/bound`", "ignore:.*number of training batches"
)


@pytest.fixture(scope="module")
def exact():
    """``risk/bound`` after each number of updates."""
    callback, values = watcher(SETUP, num_members=12), {}

    def read(trainer, *_):
        values[trainer.global_step] = callback.compute()["risk/bound"].item()

    fit(SETUP, callback, callbacks=[LambdaCallback(on_train_batch_end=read)])
    assert len(set(values.values())) == 16
    return values


def logged(folder, callbacks=(), setup=SETUP, **options):
    logger = CSVLogger(folder, "", "")
    fit(setup, watcher(setup, num_members=12), callbacks=callbacks, logger=logger, **options)
    return {step + 1: value for step, value in read_curves(folder, 16)["risk/bound"].items()}


def test_values_are_logged_rarely_and_are_exact_for_their_step(exact, tmp_path, monkeypatch):
    evaluations, measure = [], MemberLosses.measure
    monkeypatch.setattr(
        MemberLosses, "measure", lambda self: evaluations.append(self) or measure(self)
    )
    assert logged(tmp_path) == {step: exact[step] for step in (1, 16)}
    assert len(evaluations) == 2


def test_a_longer_run_logs_once_in_each_period(tmp_path):
    setup = replace(SETUP, loader=lambda data: {"batch_size": 16}, trainer={"max_epochs": 35})
    logger = CSVLogger(tmp_path, "", "")
    fit(setup, watcher(setup, num_members=12), logger=logger)
    assert [step + 1 for step in read_curves(tmp_path, 35)["risk/bound"]] == [1, 10, 20, 35]


def test_the_periods_follow_the_examples_of_accumulated_batches():
    assert evaluated_steps(100, interval=1, accumulated=4) == [1, 20, 40, 60, 80, 100]


@pytest.mark.parametrize("updates", [32, 99, 100, 250, 333, 500])
def test_a_longer_logging_interval_never_adds_an_evaluation(updates):
    counts = [len(evaluated_steps(updates, interval)) for interval in range(1, 2 * updates)]
    assert counts == sorted(counts, reverse=True)
    assert counts[0] == max(2, updates // 80 + 1)


def evaluated_steps(updates, interval, accumulated=1):
    """The steps at which a budget allows 40 examples to be evaluated, in one epoch of 4 a batch."""
    trainer = SimpleNamespace(
        estimated_stepping_batches=updates,
        num_training_batches=updates * accumulated,
        accumulate_grad_batches=accumulated,
        log_every_n_steps=interval,
        should_stop=False,
        is_last_batch=False,
        validating=False,
        lr_scheduler_configs=[],
        callbacks=[],
    )
    budget = EvaluationBudget(trainer, ["risk/bound"], batch_size=4, cost=40)
    interval, steps = _logging_interval(trainer), []
    for step in sorted({*range(interval, updates, interval), updates}):
        trainer.global_step = step
        if budget.spend():
            steps.append(step)
    return steps


def test_the_last_step_is_logged_when_a_run_stops_after_its_report(exact, tmp_path):
    stop = LambdaCallback(
        on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True)
    )
    assert logged(tmp_path, [stop]) == {step: exact[step] for step in (1, 4)}


@pytest.mark.parametrize(
    "options", [{}, {"every_n_train_steps": 3}, {"save_on_train_epoch_end": True}]
)
def test_a_checkpoint_ranks_by_current_values(options, exact, tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, "{step}", monitor="risk/bound", save_top_k=-1, **options)
    values = logged(tmp_path, [checkpoint], enable_checkpointing=True)
    steps = range(3, 17, 3) if "every_n_train_steps" in options else range(4, 17, 4)
    assert [float(x) for x in checkpoint.best_k_models.values()] == [exact[step] for step in steps]
    assert len(values) < 12


def test_early_stopping_sees_each_epochs_value(exact, tmp_path):
    stopping = EarlyStopping("risk/bound", patience=9)
    assert logged(tmp_path, [stopping]) == {step: exact[step] for step in (1, 4, 8, 12, 16)}
    assert stopping.best_score == min(exact[step] for step in (4, 8, 12, 16))


def test_a_plateau_scheduler_sees_each_epochs_value(exact, tmp_path):
    def with_scheduler(net):
        optimizer = SETUP.optimizer(net)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "monitor": "risk/bound"},
        }

    found = logged(tmp_path, setup=replace(SETUP, optimizer=with_scheduler))
    assert found == {step: exact[step] for step in (1, 4, 8, 12, 16)}


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_hook_that_spares_a_layers_first_values_outdates_the_losses(is_frozen):
    def net():
        layers = SETUP.net()
        layers[0].weight.requires_grad_(not is_frozen)
        return layers

    def prune(trainer, module):
        module.net[0].weight.data[-1] = 0

    setup = replace(SETUP, net=net, trainer={"max_epochs": 1})
    callback = watcher(setup)
    trainer = fit(setup, callback, callbacks=[LambdaCallback(on_train_epoch_end=prune)])
    members = callback.members()
    inputs, labels = trainer.train_dataloader.dataset[members["member"]]
    expected = bounded_loss(trainer.lightning_module.double(), (inputs.double(), labels))
    torch.testing.assert_close(members["loss"], expected.detach())
