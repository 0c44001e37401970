"""Runs without a callback in `lightning-cmi table`: what gets a column, and under which heading."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from scipy import stats

from lightning_cmi import CMIBound, LeaveOneOutBound, RiskCertificate
from lightning_cmi._cli import main
from lightning_cmi._report.plain import read_plain_fits
from tests.helpers.leave_one_out import bounded_loss
from tests.helpers.setups import Module, Setup, fit

WITH_BOUNDS = Path(__file__).parents[1] / "stored/20a46b0/run"


def made_up(folder, error=0.25, step=99, hparams="lr: 0.1", key="error/test", config=None):
    """A log folder as CSVLogger leaves it."""
    folder.mkdir(parents=True)
    (folder / "metrics.csv").write_text(f"step,{key}\n{step},{error}\n")
    (folder / "hparams.yaml").write_text(hparams)
    if config:
        (folder / "config.yaml").write_text(config)
    return folder


def read(*folders, **options):
    experiments, left_out = read_plain_fits(folders, ["error/test"], noise_free=True, **options)
    return {one.label: len(one.fits) for one in experiments}, left_out


def train(folder, seed=0, callback=None, lr=None, logger=CSVLogger, callbacks=(), **options):
    """With `lr` it trains with plain SGD under a schedule, and otherwise with noise."""

    class Logging(Module):
        def validation_step(self, batch):
            self.log("error/test", 0.25 + seed / 64)

        def configure_optimizers(self):
            if lr is None:
                return super().configure_optimizers()
            optimizer = torch.optim.SGD(self.parameters(), lr=lr)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    logger = logger(folder, "")
    fit(Setup(module=Logging), callback, seed, callbacks=callbacks, logger=logger, **options)
    return Path(logger.log_dir)


def with_checkpoint(folder, **options):
    return train(folder, callbacks=[ModelCheckpoint()], enable_checkpointing=True, **options)


def test_seeds_are_pooled_and_called_noise_free_only_on_the_users_word(tmp_path, capsys):
    errors = [0.125, 0.25, 0.5]
    for seed, error in enumerate(errors):
        made_up(tmp_path / f"runs/plain{seed}", error, hparams=f"seed: {seed}\nlr: 0.1")
    shutil.copytree(WITH_BOUNDS, tmp_path / "runs/noisy")
    file = tmp_path / "table.csv"

    def first_row(*arguments):
        main(["table", *map(str, arguments), f"--csv={file}"])
        return next(csv.DictReader(file.read_text(encoding="utf-8").splitlines()))

    row = first_row(tmp_path / "runs")
    interval = stats.ttest_1samp(errors, 0).confidence_interval()
    assert (row["experiment"], row["key"]) == ("noise unknown", "error/test")
    numbers = [float(row[name]) for name in ("value", "low", "high")]
    assert interval.low < 0  # which no error is
    assert numbers == pytest.approx([sum(errors) / 3, 0, interval.high])
    printed = capsys.readouterr().out
    assert "add `--noise_free`" in printed and "about 100" in printed and "Left out" not in printed
    assert first_row(tmp_path / "runs", "--noise_free")["experiment"] == "noise-free"
    places = tmp_path / "runs/plain0", tmp_path / "runs/noisy"
    assert first_row(*places)["experiment"] == "plain0: noise unknown"
    assert first_row(*places, "--names", "SGD", "Langevin")["experiment"] == "SGD"
    assert first_row(*places, "--only", "bound/tv")["experiment"] == "noisy"
    with pytest.raises(SystemExit, match=r"Found no cmi_bound\.json"):
        first_row(places[0])


def test_a_run_shorter_than_those_with_bounds_is_noted(tmp_path, capsys):
    main(["table", str(made_up(tmp_path / "short", step=1)), str(WITH_BOUNDS), "--noise_free"])
    assert "Note on short: noise-free: Its logs end after 2 updates" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("other", "labels"),
    [
        ({"hparams": "lr: 0.2"}, ["lr=0.1", "lr=0.2"]),
        ({"step": 49}, ["last_step=49", "last_step=99"]),
        ({"config": "data: {size: 8}\nseed_everything: 3"}, ["data.size=8", "data.size=None"]),
    ],
)
def test_different_settings_and_lengths_are_not_merged(tmp_path, other, labels):
    folders = made_up(tmp_path / "a"), made_up(tmp_path / "b", error=0.5, **other)
    assert read(*folders)[0] == {f"noise-free, {label}": 1 for label in labels}
    assert read(*folders, ignore=[labels[0].partition("=")[0]])[0] == {"noise-free": 2}


def test_unreadable_settings_are_not_merged_and_a_copy_is_noted(tmp_path):
    assert len(read(*(made_up(tmp_path / name, hparams="{") for name in "ab"))[0]) == 2
    copies = [made_up(tmp_path / name) for name in "cd"]
    (experiment,), _ = read_plain_fits(copies, ["error/test"])
    assert "logged the same values" in experiment.notes[-1]


def test_two_loggers_of_one_run_are_noted(tmp_path):
    class Logging(Module):
        def validation_step(self, batch):
            self.log("error/test", torch.tensor(0.1, dtype=torch.float64))

    loggers = [CSVLogger(tmp_path, "csv"), TensorBoardLogger(tmp_path, "events")]
    fit(Setup(module=Logging), None, logger=loggers)
    (experiment,), _ = read_plain_fits([Path(one.log_dir) for one in loggers], ["error/test"])
    assert "two loggers of one run" in experiment.notes[-1]


def test_a_checkpoint_tells_optimizers_apart_and_shows_noise(tmp_path):
    folders = [
        with_checkpoint(tmp_path, seed=seed, lr=lr, logger=TensorBoardLogger)
        for seed, lr in enumerate((0.1, 0.1, 0.2, None))
    ]
    expected = {"noise-free, lr=0.1": 2, "noise-free, lr=0.2": 1, "noisy, no bound": 1}
    assert read(*folders) == (expected, [])
    first = read_plain_fits(folders, ["error/test"]).experiments[0].fits[0]
    assert (first.updates, first.has_exact_updates) == (6, True)
    next(folders[0].rglob("*.ckpt")).write_bytes(b"half a file")
    assert read(folders[0]) == ({"noise-free": 1}, [])


@pytest.mark.parametrize(
    "files",
    [
        {"hparams": "noise: 0.1"},
        {"hparams": "privacy: {noise_multiplier: 1e-1}"},
        {"config": "optimizer: {class_path: lightning_cmi.LangevinDynamics}"},
    ],
)
def test_the_users_word_does_not_override_a_sign_of_noise(tmp_path, files):
    folders = made_up(tmp_path / "a", hparams="noise: 0.0"), made_up(tmp_path / "b", **files)
    assert read(*folders, ignore=["noise"])[0] == {"noise-free": 1, "noisy, no bound": 1}


@pytest.mark.parametrize(
    "make",
    [
        CMIBound,
        lambda: LeaveOneOutBound(loss=bounded_loss),
        lambda: RiskCertificate(num_folds=2, loss=bounded_loss),
    ],
)
def test_a_running_fit_with_a_callback_is_left_out_from_its_first_error_on(tmp_path, make):
    """The copy is what a killed job leaves: no checkpoint, no state, and one logged error."""

    def copy(trainer, module):
        trainer.logger.save()
        shutil.copytree(trainer.logger.log_dir, tmp_path / "killed")

    train(
        tmp_path, callback=make(), callbacks=[LambdaCallback(on_train_epoch_end=copy)], max_epochs=1
    )
    assert "error/test" in (tmp_path / "killed/metrics.csv").read_text()
    labels, (note,) = read(tmp_path / "killed")
    assert not labels and "a callback that has not finished" in note


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"step": 0}, "an evaluation but no training"),
        ({"key": "val_loss"}, "nor any of `error/test`"),
        ({"error": "0,5"}, "cannot be read"),
        ({"config": "callbacks: [{class_path: CMIBound}]"}, "names CMIBound"),
    ],
)
def test_what_is_no_plain_training_is_left_out_with_the_reason(tmp_path, files, reason):
    labels, (note,) = read(made_up(tmp_path / "a", **files))
    assert not labels and reason in note and note.endswith(str(tmp_path / "a"))


def test_a_plain_run_changes_neither_the_group_nor_the_csv_name_of_a_bound(tmp_path, capsys):
    made_up(tmp_path / "runs/plain")
    shutil.copytree(WITH_BOUNDS, tmp_path / "runs/noisy")
    file = tmp_path / "table.csv"
    main(["table", str(tmp_path / "runs"), "--metrics", "bound/tv", f"--csv={file}"])
    printed = capsys.readouterr().out
    assert "`bound/tv`" in printed and "not in percent" not in printed
    rows = csv.DictReader(file.read_text(encoding="utf-8").splitlines())
    assert [row["experiment"] for row in rows if row["key"] == "bound/tv"] == ["runs"]
