"""What keeps a short run cheap: fewer members by default, and no needless experiments."""

from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import RichProgressBar, TQDMProgressBar
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Metric

from lightning_cmi import (
    CMIBound,
    LangevinDynamics,
    LeaveOneOutBound,
    NoisyOptimizer,
    PoissonSampler,
    RiskCertificate,
    pool_runs,
)
from lightning_cmi._lightning import progress
from lightning_cmi._lightning.run_size import MEMBERS, PAIRS, default_count
from lightning_cmi._measure.checks.schedule import Schedule
from lightning_cmi._measure.engines.planner import Planner
from lightning_cmi._measure.engines.sum_scaling import SumScaling
from tests.helpers.setups import Setup

pytestmark = pytest.mark.filterwarnings("ignore:.*number of training batches")


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 2)

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return LangevinDynamics(self.parameters(), lr=0.1, beta=100)


def examples(count, seed):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())


TRAIN, TWINS = examples(1100, seed=0), examples(300, seed=1)


def train(callbacks, module=None, ckpt_path=None, max_steps=2, **options):
    trainer = Setup().make_trainer(callbacks, max_epochs=-1, max_steps=max_steps, **options)
    trainer.fit(module or Classifier(), DataLoader(TRAIN, 550), ckpt_path=ckpt_path)
    return trainer


def members(callback):
    return callback.state_dict()["run"]["member"]


@pytest.mark.parametrize(
    ("updates", "accumulated", "world_size", "loader", "expected"),
    [
        (32, 1, 1, {"batch_size": 16}, 64),
        (500, 1, 1, {"batch_size": 8}, 128),
        (512, 1, 1, {"batch_size": 8}, 256),
        (512, 2, 1, {"batch_size": 8}, 512),
        (512, 1, 2, {"batch_size": 8}, 512),
        (4, 8, 1, {"batch_size": 5000}, 256),
        (100, 1, 1, {"batch_sampler": PoissonSampler(1100, 0.1)}, 512),
        (10**6, 1, 1, {"batch_size": 8}, 1024),
        (-1, 1, 1, {"batch_size": 8}, 1024),
        (float("inf"), 1, 1, {"batch_size": 8}, 1024),
    ],
)
def test_the_default_follows_the_planned_examples(
    updates, accumulated, world_size, loader, expected
):
    loader = DataLoader(TRAIN, **loader)
    trainer = SimpleNamespace(
        estimated_stepping_batches=updates,
        accumulate_grad_batches=accumulated,
        num_training_batches=len(loader),
        world_size=world_size,
        train_dataloader=loader,
    )
    assert default_count(trainer, MEMBERS) == expected
    assert default_count(trainer, PAIRS) == min(max(expected // 2, 64), 256)


@pytest.mark.parametrize(
    ("make", "old_default"),
    [
        (lambda count=None: CMIBound(TWINS, num_pairs=count), 256),
        (lambda count=None: LeaveOneOutBound(num_members=count), 1024),
    ],
)
def test_a_run_keeps_its_members_under_the_default(make, old_default, tmp_path):
    short, module = make(), Classifier()
    train([short], module)
    followed = members(short)
    assert len(followed) == 64
    train([short], module, max_steps=8)  # a new run of this length would follow more
    assert members(short) == followed

    old, resumed = make(old_default), make()
    train([old]).save_checkpoint(tmp_path / "old.ckpt")
    train([resumed], ckpt_path=tmp_path / "old.ckpt", max_steps=3)
    assert members(resumed) == members(old)
    assert len(members(resumed)) == old_default
    assert resumed.metrics.updates == 3


def test_a_metric_that_is_sized_for_256_pairs_gets_them():
    class Shifts(Metric):
        def __init__(self):
            super().__init__()
            self.add_state("total", torch.zeros(256, dtype=torch.float64))

        def update(self, squared_shift):
            self.total += squared_shift

        def compute(self):
            return (self.total > 0).sum()

    bound = CMIBound(TWINS, metrics={"moved": Shifts()})
    train([bound])
    assert bound.compute()["moved"] == 256


def test_short_runs_pool_with_each_other_and_with_one_of_the_old_default():
    runs = [CMIBound(TWINS, num_pairs=count) for count in (None, None, 256)]
    for seed, run in enumerate(runs):
        pl.seed_everything(seed, verbose=False)
        train([run])
    values = [run.compute()["bound/tv"].item() for run in runs]
    assert pool_runs(runs[:2])["bound/tv"] == pytest.approx(sum(values[:2]) / 2)
    assert min(values) < pool_runs(runs)["bound/tv"] < max(values)


class BehindZeros(Classifier):
    """As with LoRA and a warm-up, the first layer has no gradient until the third step."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2))
        torch.nn.init.zeros_(self.net[1].weight)

    def configure_optimizers(self):
        optimizer = NoisyOptimizer(self.parameters(), torch.optim.SGD, gradient_noise=0.1, lr=0.1)
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step, 1))
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


def test_one_calibration_sees_the_layers_behind_zeros(monkeypatch):
    untried, calibrate = {}, Planner.calibrate

    def noted(planner, step, *arguments):
        calibrate(planner, step, *arguments)
        untried[step.number] = len(planner.plan.untried)

    monkeypatch.setattr(Planner, "calibrate", noted)
    train([CMIBound(TWINS)], BehindZeros(), max_steps=4)
    assert untried == {1: 0}


def test_calibration_leaves_the_zeros_as_they_were():
    def weights_with(*callbacks):
        pl.seed_everything(0)
        return train(list(callbacks), BehindZeros(), max_steps=3).lightning_module.state_dict()

    torch.testing.assert_close(weights_with(CMIBound(TWINS)), weights_with(), rtol=0, atol=0)


def due_in(updates):
    """What is due at each of these updates, if they are the ones with a member."""
    schedule = Schedule()
    return {update: schedule.advance(update, has_new_graph=False) for update in updates}


def test_later_checks_wait_until_training_has_paid_for_them():
    due = due_in(range(1, 600))
    assert [update for update in due if due[update].audit] == [1, 3, 40, 64, 256, 512]
    assert [update for update in due if due[update].carrying_check] == [1, 16]


def test_updates_without_a_member_pay_too():
    due = due_in(range(10, 700, 10))
    assert [update for update in due if due[update].audit] == [10, 30, 160, 640]
    assert [update for update in due if due[update].carrying_check] == [10, 160]


def test_a_changed_step_is_checked_whatever_it_costs():
    schedule = Schedule()
    *_, due = (schedule.advance(update, has_new_graph=update == 10) for update in range(1, 11))
    assert (due.wait, due.full_row_check, due.audit, due.carrying_check) == (True,) * 4


def test_the_training_set_is_evaluated_in_batches_of_like_length():
    lengths = torch.randint(1, 30, (150,), generator=torch.Generator().manual_seed(0)).tolist()
    data = [(torch.randn(length, 4).double(), length % 2) for length in lengths]
    padded_lengths = []

    def collate(examples):
        inputs, labels = zip(*examples, strict=True)
        return torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True), torch.tensor(labels)

    class Pooling(Classifier):
        def forward(self, inputs):
            return self.net(inputs.sum(1))

    def loss(module, batch):
        padded_lengths.append((len(batch[0]), batch[0].shape[1]))
        return module(batch[0]).softmax(1)[:, 0]

    certificate, module = RiskCertificate(loss=loss), Pooling()
    trainer = Setup().make_trainer([certificate], max_epochs=1, max_steps=2)
    trainer.fit(module, DataLoader(data, 9, collate_fn=collate))
    # Sixteen batches are sorted together, which leaves a pool of six examples.
    expected = [(9, length) for length in sorted(lengths[:144])[8::9]] + [(6, max(lengths[144:]))]
    start = padded_lengths.index(expected[0])
    assert padded_lengths[start : start + len(expected)] == expected
    one_by_one = torch.cat([loss(module, collate([example])) for example in data]).mean()
    assert certificate.compute()["certificate/train"].item() == pytest.approx(one_by_one.item())


def test_the_audit_of_a_mean_runs_no_experiment_on_sums(monkeypatch):
    monkeypatch.setattr(SumScaling, "_try", lambda *_: pytest.fail("an experiment has run"))
    certificate = RiskCertificate(engine="layerwise")
    train([certificate])
    assert certificate.folds()["llr"].count_nonzero() == 5


@pytest.mark.parametrize("bar", [None, TQDMProgressBar(refresh_rate=0), TQDMProgressBar()])
def test_long_passes_show_a_bar_if_the_trainer_does(bar, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY", 0)
    callbacks = [LeaveOneOutBound(), RiskCertificate(), *([bar] if bar else [])]
    train(callbacks, enable_progress_bar=bar is not None)
    shown = capsys.readouterr().out
    for label in ("Evaluating the members", "Reading the training set", "Evaluating the training"):
        assert (label in shown) == bool(bar and bar.is_enabled)


@pytest.mark.parametrize(("is_first", "delay"), [(False, 0), (True, 3600)])
def test_no_bar_for_another_process_or_a_quick_pass(is_first, delay, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY", delay)
    trainer = SimpleNamespace(progress_bar_callback=TQDMProgressBar(), is_global_zero=is_first)
    with progress.progress_bar(trainer, "Evaluating", total=2) as advance:
        advance(2)
    assert capsys.readouterr().out == ""


def test_under_rich_the_bar_is_a_row_of_the_trainers_display(monkeypatch):
    rich_progress = pytest.importorskip("rich.progress")
    monkeypatch.setattr(progress, "_DELAY", 0)
    drawn, refresh = [], rich_progress.Progress.refresh

    def noted(display):
        display.get_renderable()  # Lightning's columns must be able to draw it
        for task in display.tasks:
            drawn.append((task.description, task.completed, task.total, task.visible))
        refresh(display)

    monkeypatch.setattr(rich_progress.Progress, "refresh", noted)
    train([RiskCertificate(), RichProgressBar()], enable_progress_bar=True)
    assert ("Evaluating the training set", 1100, 1100, True) in drawn
