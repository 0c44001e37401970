import itertools
import os
from functools import partial

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cmi.study import read_report
from tests.helpers import toys


class Memory(pl.LightningModule):
    """Predicts class 1 for exactly the examples, given by their numbers, that it was trained on."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.register_buffer("seen", torch.zeros(40, dtype=torch.long))

    def forward(self, numbers):
        return nn.functional.one_hot(self.seen[numbers], 2)

    def training_step(self, batch):
        self.seen[batch[0]] = 1
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


NUMBERS = TensorDataset(torch.arange(40), torch.ones(40))


def test_trains_on_exactly_the_examples_that_the_mask_chooses(tmp_path):
    found = toys.study(module=Memory, dataset=NUMBERS, n=20).run(tmp_path, max_workers=0).final()
    assert (found["train_loss"], found["gap"]) == (0, 1)
    assert 0.8 < found["interpolating"] <= 1
    runs = [dict(np.load(path)) for path in sorted(tmp_path.glob("runs/*"))]
    assert len({run["mask"].tobytes() for run in runs}) == 10
    assert len({run["examples"].tobytes() for run in runs}) == 2
    assert all(sorted(run["examples"].ravel()) == list(range(40)) for run in runs)


def test_evaluating_each_epoch_changes_no_result(undisturbed, tmp_path):
    report = toys.study(every_n_epochs=None).run(tmp_path, max_workers=0)
    assert report.rows == [row for row in undisturbed[1].rows if row["final"]]


def test_a_curve_shows_what_shorter_training_gives(undisturbed, tmp_path):
    report = toys.study(
        trainer=partial(pl.Trainer, max_epochs=1, logger=False, enable_checkpointing=False)
    )
    expected = {row["key"]: row["value"] for row in undisturbed[1].rows if row["epoch"] == 1}
    assert report.run(tmp_path, max_workers=0).final() == expected


def test_own_loss_gives_all_but_f_cmi(undisturbed, tmp_path):
    expected = undisturbed[1].final()
    del expected["f_cmi"]
    assert toys.study(loss=toys.wrong_label).run(tmp_path, max_workers=0).final() == expected


def test_eval_dataset_and_predict_are_used(tmp_path):
    study = toys.study(
        module=Memory,
        dataset=NUMBERS,
        eval_dataset=TensorDataset(torch.arange(40), torch.zeros(40)),
        predict=lambda module, batch: module.seen[batch[0], None] > 0,
        k1=1,
    )
    assert study.run(tmp_path, max_workers=0).final()["gap"] == -1


def test_other_namespace_and_double_precision(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    methods = {
        name: getattr(toys.Net, name)
        for name in ("forward", "training_step", "configure_optimizers")
    }

    def build():
        module = type("Other", (lightning.LightningModule,), methods)()
        module.net, module.lr = nn.Linear(10, 2), 0.3
        return module

    study = toys.study(
        module=build, trainer={"max_epochs": 3, "precision": "64-true", "accelerator": "cpu"}, k1=1
    )
    assert study.run(tmp_path, max_workers=0).final()["gap"] > 0


def test_the_calling_process_is_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    monkeypatch.chdir(tmp_path)
    state = torch.get_rng_state()
    toys.study(k1=1).run("study", max_workers=0)
    assert torch.equal(state, torch.get_rng_state())
    assert "PL_GLOBAL_SEED" not in os.environ
    assert os.listdir() == ["study"]


def test_raising_k1_k2_and_n_trains_only_what_is_missing(undisturbed, tmp_path, log):
    folder = tmp_path / "study"
    toys.study(k1=1).run(folder, max_workers=0)
    assert toys.study().run(folder, max_workers=0) == undisturbed[1]
    assert len(toys.trained(log)) == 10
    toys.study(k2=6).run(folder, max_workers=0)
    report = toys.study(n=6, k1=1).run(folder, max_workers=0)
    assert len(toys.trained(log)) == 10 + 2 + 5
    assert {(row["n"], row["k1"], row["k2"]) for row in report.rows} == {(6, 1, 5), (12, 2, 6)}


def test_a_failed_run_is_reported_and_loses_no_other(undisturbed, tmp_path, log, monkeypatch):
    monkeypatch.setenv("TOY_FATES", '{"3": "raise"}')
    folder = tmp_path / "study"
    with pytest.raises(
        RuntimeError,
        match=r"(?s)1 of 10 runs failed.*n12-supersample0-run2: ArithmeticError: no luck",
    ):
        toys.study().run(folder, max_workers=0)
    assert "on_train_end" in (folder / "failures/n12-supersample0-run2.txt").read_text()
    assert "1 of 2 x 5 runs are unfinished, failed or damaged. Reported on 1 x 5" in str(
        read_report(folder)
    )
    assert toys.study().run(folder, max_workers=0) == undisturbed[1]
    assert len(toys.trained(log)) == 11
    assert not list(folder.glob("failures/*"))


def test_damaged_runs_are_trained_again(undisturbed, finished, log, capsys):
    first, second, third, fourth, fifth = sorted(finished.glob("runs/*"))[:5]
    fourth.write_bytes(fifth.read_bytes())
    first.write_bytes(first.read_bytes()[:-30])
    second.write_bytes(b"")
    np.savez(third, examples=np.array([{}]))  # an object array, which only unpickling could read
    assert toys.study().run(finished, max_workers=0) == undisturbed[1]
    assert len(toys.trained(log)) == 4
    assert f"{fourth} is damaged: It holds another run" in capsys.readouterr().err


def edited_net():
    class Net(toys.Net):
        def training_step(self, batch):
            return nn.functional.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.1)

    return Net()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed: 0 in the folder, 1 now"),
        ({"module": partial(toys.Net, lr=0.2)}, r"optimizer\[0\].lr: 0.1 in the folder, 0.2 now"),
        ({"module": edited_net}, "module.code.training_step"),
        ({"trainer": {"max_epochs": 3}}, "trainer.max_epochs: 2 in the folder, 3 now"),
        ({"trainer": {"max_epochs": 2, "limit_train_batches": 1}}, "limit_train_batches"),
        ({"loader": {"batch_size": 4}}, "loader.batch_size: 6"),
        (
            {"dataset": TensorDataset(torch.ones(200, 10), torch.ones(200).long())},
            "dataset.contents",
        ),
        ({"loss": toys.wrong_label}, "loss: null in the folder"),
        ({"every_n_epochs": None}, "every_n_epochs: 1"),
    ],
)
def test_other_settings_are_refused_by_name(finished, change, message):
    manifest = (finished / "study.json").read_bytes()
    with pytest.raises(ValueError, match=message):
        toys.study(**change).run(finished, max_workers=0)
    assert (finished / "study.json").read_bytes() == manifest


def test_a_lambda_is_not_judged_by_the_rest_of_its_line(tmp_path):
    toys.study(k1=1, k2=5, loss=lambda module, batch: batch[1] * 0).run(tmp_path, max_workers=0)
    toys.study(k1=1, k2=6, loss=lambda module, batch: batch[1] * 0).run(tmp_path, max_workers=0)
    with pytest.raises(ValueError, match="loss: "):
        toys.study(k1=1, k2=6, loss=lambda module, batch: batch[1] * 1).run(tmp_path, max_workers=0)


SHARED = toys.Net()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": [12, 101]}, "needs 2n = 202 examples, but the dataset has 200"),
        ({"n": 0}, "`n` is 0"),
        ({"k2": 4}, "k2 = 4"),
        ({"k2": 10**9}, "k1 x k2, .* is 2,000,000,000. The limit is 100,000"),
        ({"k1": 1000, "k2": 100, "n": [4, 8]}, "is 200,000"),
        ({"k1": 100, "k2": 100, "n": 10**6}, "k1 x k2 x n, "),
        ({"k1": 10**400}, "`k1` is 1000"),
        ({"n": itertools.count(1)}, "at most 100"),
        ({"seed": -1}, "`seed` is -1"),
        ({"module": SHARED}, "not an instance"),
        ({"module": lambda: SHARED}, "same trainable parameters twice"),
        ({"module": partial(nn.Linear, 2, 2)}, "must build a LightningModule"),
        ({"trainer": {"max_epochs": 0}}, "would not train"),
        ({"trainer": {"devices": 2, "accelerator": "cpu"}}, "devices=1"),
        ({"dataset": DataLoader(NUMBERS)}, "map-style dataset"),
        ({"dataset": TensorDataset(torch.ones(50, 10))}, "not a pair"),
        (
            {"dataset": TensorDataset(torch.ones(50, 10), torch.ones(50, 2))},
            "For other targets, pass `loss=`",
        ),
        ({"eval_dataset": NUMBERS}, "has 40 examples"),
        ({"loader": {}}, "batch_size"),
        ({"loader": {"batch_size": 2, "sampler": [0]}}, "cannot set sampler"),
        ({"loss": lambda module, batch: batch[1] * 2}, r"\[0, 1\]"),
        ({"loss": lambda module, batch: module(batch[0]).softmax(1)[:, 0]}, "discrete"),
        (
            {"loss": lambda module, batch: batch[1].float().mean()},
            r"one value per example, shape \(6,\)",
        ),
        ({"predict": lambda module, batch: module(batch[0])[:, 0]}, "class labels"),
    ],
)
def test_bad_input_is_refused_before_training(change, message, tmp_path, log):
    with pytest.raises((ValueError, TypeError), match=message):
        toys.study(**change).run(tmp_path / "study", max_workers=0)
    assert not toys.trained(log)
    assert not (tmp_path / "study").exists()
