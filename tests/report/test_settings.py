"""Runs of several settings: what is stored, how they are grouped, and their table."""

import argparse
import csv
import enum
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import CSVLogger
from torch import nn

from lightning_cmi import CMIBound, NoisyOptimizer, pool_runs
from lightning_cmi._cli import main
from lightning_cmi._report.columns import read_column
from lightning_cmi._report.folders import read_experiments
from lightning_cmi._report.tradeoff import draw
from tests.helpers.setups import Module, Setup, fit, mlp

OLD_RUN = Path(__file__).parents[1] / "stored/8451400/run"
ODD = "a|b_`c` <i>&50%"
Kind = enum.Enum("Kind", {"ONE": "one"}, type=str)


def train(seed, noise=0.1, folder=None, lr=0.01, hparams=None, factor=None, setup=None, **options):
    class Logging(Module):
        def __init__(self, case):
            super().__init__(case)
            self.hparams.update({"seed": seed, "run_name": f"run {seed}", **(hparams or {})})

        def validation_step(self, batch):
            self.log_dict({"error/test": 0.25 + seed / 64, ODD: -1234.5})

        def configure_optimizers(self):
            optimizer = NoisyOptimizer(
                self.parameters(), torch.optim.Adam, gradient_noise=noise, lr=lr
            )
            return [optimizer], [
                torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
            ] if factor else []

    logger = CSVLogger(folder, "") if folder else False
    trainer = fit(
        Setup(module=Logging, **setup or {}), callback := CMIBound(), seed, logger=logger, **options
    )
    return callback, trainer


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two seeds at each of two levels, the higher first."""
    folder = tmp_path_factory.mktemp("sweep")
    return folder, [train(seed, noise, folder)[0] for seed, noise in enumerate((10, 10, 2, 2))]


def table(capsys, *arguments):
    capsys.readouterr()
    main(["table", *map(str, arguments)])
    return capsys.readouterr().out


@pytest.mark.filterwarnings("error::UserWarning:tests")
def test_a_parent_folder_is_grouped_by_setting_and_not_by_seed(sweep):
    folder, runs = sweep
    expected = {"gradient_noise=2": pool_runs(runs[2:]), "gradient_noise=10": pool_runs(runs[:2])}
    assert list(pool_runs(folder).items()) == list(expected.items())
    assert pool_runs(f"{folder}/version_[01]") == {"gradient_noise=10": pool_runs(runs[:2])}


def test_a_list_with_different_noise_is_refused(sweep):
    with pytest.raises(ValueError, match="gradient_noise=10, gradient_noise=2"):
        pool_runs(sweep[1])
    falling = [
        train(seed, lambda step, rate=rate: rate**step)[0] for seed, rate in enumerate((0.5, 0.9))
    ]
    means = [sum(rate**step for step in range(6)) / 6 for rate in (0.5, 0.9)]
    with pytest.raises(ValueError, match="mean_noise={:.5g}, mean_noise={:.5g}".format(*means)):
        pool_runs(falling)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"lr": 0.02}, "lr"),
        ({"factor": lambda epoch: 0.5**epoch}, "mean_lr"),
        ({"setup": {"loader": lambda data: {"batch_size": 4, "shuffle": True}}}, "batch_size"),
        ({"setup": {"net": lambda: mlp(nn.ReLU())}}, "layers"),
        ({"gradient_clip_val": 0.5}, "gradient_clip_val"),
        ({"precision": "32-true"}, "precision"),
        (
            {"hparams": {"loss": argparse.Namespace(smoothing=0.1, data_seed=3)}},
            "hparams.loss.smoothing",
        ),
    ],
)
def test_any_other_difference_in_a_list_is_named(sweep, change, name):
    other, _ = train(5, 10, **change)
    with pytest.warns(UserWarning, match=f"The runs differ in `{name}`. "):
        pool_runs([sweep[1][0], other])


def test_odd_hyperparameters_are_stored_as_plain_values(tmp_path):
    odd = {"a": np.float32(0.5), "b": Kind.ONE, "c": (np.int64(2), Path("x"))}
    callback, _ = train(0, hparams=odd | {"d": np.str_("text"), "e": nn.ReLU, "f": torch.ones(3)})
    torch.save(callback.state_dict(), tmp_path / "state.pt")
    stored = torch.load(tmp_path / "state.pt", weights_only=True)["run"]["training"]
    assert [stored[f"hparams.{name}"] for name in "abcdef"] == [
        0.5,
        "Kind.ONE",
        [2, "x"],
        "text",
        "ReLU",
        "Tensor",
    ]


def test_a_resumed_run_has_the_settings_of_an_uninterrupted_one_and_counts_once(tmp_path):
    options = {"noise": lambda step: 0.9**step, "factor": lambda epoch: 0.5**epoch, "max_epochs": 3}
    whole, _ = train(0, **options)
    short, trainer = train(0, **options | {"max_epochs": 1})
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed, _ = train(0, folder=tmp_path, ckpt_path=tmp_path / "last.ckpt", **options)
    assert resumed.state_dict()["run"]["training"] == whole.state_dict()["run"]["training"]
    with pytest.raises(ValueError, match="are one run, after different numbers of updates"):
        pool_runs([resumed, short])
    stop = LambdaCallback(
        on_train_epoch_end=lambda trainer, module: setattr(trainer, "should_stop", True)
    )
    train(0, folder=tmp_path, callbacks=[stop], **options)
    with pytest.warns(UserWarning, match="another run continues it: .*version_1"):
        assert list(pool_runs(tmp_path).values()) == [pool_runs([resumed])]


def test_runs_of_the_first_release_open_apart_with_a_note(sweep, tmp_path, capsys):
    shutil.copytree(OLD_RUN, tmp_path / "old")
    shutil.copytree(sweep[0] / "version_0", tmp_path / "new")
    with pytest.warns(UserWarning, match="settings of runs from an earlier release are unknown"):
        assert pool_runs(tmp_path)["settings unknown"] == pool_runs([OLD_RUN])
    assert "earlier release are unknown" in table(capsys, tmp_path / "old")


@pytest.mark.parametrize(
    ("other", "differs"), [("seed: 2\nlr: 0.1", False), ("seed: 1\nlr: 0.2", True)]
)
def test_their_hparams_file_is_compared_without_the_seed(tmp_path, other, differs):
    for name, text in (("a", "seed: 1\nlr: 0.1"), ("b", other)):
        (shutil.copytree(OLD_RUN, tmp_path / name) / "hparams.yaml").write_text(text)
    (experiment,) = read_experiments(tmp_path)
    assert experiment.notes[0].endswith(
        "hparams.yaml differ in lr." if differs else "of one setting."
    )


def test_the_table_has_a_column_for_each_setting_in_three_formats(sweep, tmp_path, capsys):
    files = "--csv", tmp_path / "t.csv", "--latex", tmp_path / "t.tex"
    printed = table(
        capsys, sweep[0], "--names", r"[\x]", "--metrics", ODD, "--only", "error/test", *files
    )
    lines = [[cell.strip() for cell in line.split(" | ")] for line in printed.splitlines()]
    assert lines[0][2] == r"\[\\x\]: gradient_noise=2"
    assert lines[3][1:3] == ["`error/test`", "28.91 ± 0.78"]
    assert lines[5][0] == r"| a\|b\_\`c\` \<i\>\&50%" and lines[5][2] == "-1234.50 ± 0.00"
    with open(tmp_path / "t.csv", encoding="utf-8") as file:
        rows = [
            (row["experiment"][6:], row["key"], float(row["value"])) for row in csv.DictReader(file)
        ]
    assert rows[1:3] == [
        ("gradient_noise=2", ODD, -1234.5),
        ("gradient_noise=10", "error/test", 0.25 + 1 / 128),
    ]
    latex = [
        line
        for line in (tmp_path / "t.tex").read_text(encoding="utf-8").splitlines()
        if line[0] != "%"
    ]
    assert latex[:11] == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r" & \multicolumn{2}{c}{{[}\textbackslash{}x{]}: gradient noise} \\",
        r"\cmidrule(lr){2-3}",
        r" & 2 & 10 \\",
        r"\midrule",
        r"\multicolumn{3}{l}{\emph{Measured}} \\",
        r"\quad Test error & 28.91 $\pm$ 0.78 & 25.78 $\pm$ 0.78 \\",
        r"\midrule",
        r"\multicolumn{3}{l}{\emph{Other values (not in percent)}} \\",
        r"\quad a\textbar{}b\_\textasciigrave{}c\textasciigrave{} \textless{}i\textgreater{}\&50\% "
        r"& $-$1234.50 $\pm$ 0.00 & $-$1234.50 $\pm$ 0.00 \\",
    ]


def test_a_run_in_two_columns_is_noted(sweep, capsys):
    assert "shares runs with a," in table(
        capsys, *[sweep[0] / "version_0"] * 2, "--names", "a", "b"
    )


def test_the_figure_joins_the_noise_levels(sweep, tmp_path, capsys):
    keys = {key: key for key in ("gap", "error/train", "error/test")}
    tv, cmi = draw(
        [read_column("", experiment, keys) for experiment in read_experiments(sweep[0])]
    ).axes
    for axes, key in ((tv, "bound/tv"), (cmi, "bound/cmi")):
        points = [
            [0.25 + 5 / 128, pool_runs(sweep[1][2:])[key]],
            [0.25 + 1 / 128, pool_runs(sweep[1][:2])[key]],
        ]
        assert axes.lines[0].get_xydata().tolist() == points and [
            x.get_text() for x in axes.texts
        ] == ["2", "10"]
    table(capsys, sweep[0], "--tradeoff", tmp_path / "figure.png", "--only", "bound/tv")
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="needs an error for every column"):
        table(capsys, sweep[0], "--tradeoff", tmp_path / "figure.png", "--test_error", "missing")
