"""`lightning-cmi table`, on real runs."""

import csv
import shutil

import numpy as np
import pytest
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from scipy import stats

from lightning_cmi import CMIBound, pool_runs
from lightning_cmi._cli import main
from lightning_cmi._report.columns import read_column
from lightning_cmi._report.figure import draw
from lightning_cmi._report.folders import read_experiments
from tests.helpers.setups import Module, Setup, fit

KEYS = {key: key for key in ("gap", "error/train", "error/test")}
GAPS = [0.125, 0.25, 0.75]


def train(folder, seed, logs=None, logger=TensorBoardLogger, decision="bayes", **options):
    """``logs`` is what the module logs in its last epoch. Before that it logs ones."""

    class Logging(Module):
        def validation_step(self, batch):
            is_last = self.current_epoch == self.trainer.max_epochs - 1
            self.log_dict({key: value if is_last else 1.0 for key, value in (logs or {}).items()})

    callback = CMIBound(decision=decision)
    fit(Setup(module=Logging), callback, seed, logger=logger(folder, ""), **options)
    return callback


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return folder, [
        train(folder, seed, {"gap": gap, "error/train": 0.5}) for seed, gap in enumerate(GAPS)
    ]


@pytest.fixture
def table(capsys, tmp_path):
    """Runs the command. Returns what it printed, and the CSV file's rows by label."""

    def command(*arguments):
        capsys.readouterr()
        main(["table", *map(str, arguments), "--csv", str(path := tmp_path / "out" / "table.csv")])
        with path.open(encoding="utf-8", newline="") as file:
            return capsys.readouterr().out, {row["label"]: row for row in csv.DictReader(file)}

    return command


def numbers(row):
    return [float(row[name]) for name in ("value", "low", "high")]


def test_a_column_pools_the_runs_below_a_folder(runs, table):
    printed, rows = table(runs[0])
    pooled = pool_runs(runs[1])
    for label in (
        "Li et al.",
        "Negrea et al.",
        "CMI, bayes",
        "CMI-OPT",
        "CMI as a bound, bayes",
        "Total variation",
    ):
        key = rows[label]["key"]
        assert numbers(rows[label]) == pytest.approx(
            [pooled[key.replace("/", end)] for end in ("/", "_low/", "_high/")]
        )
    interval = stats.ttest_1samp(GAPS, 0).confidence_interval()
    assert numbers(rows["Measured gap"]) == pytest.approx([np.mean(GAPS), *interval])
    assert f"37.50 ± {100 * stats.sem(GAPS):.2f}" in printed and "Note" not in printed
    assert (
        "37.50 ({:.2f} to {:.2f})".format(*100 * np.array(interval))
        in table(runs[0], "--intervals")[0]
    )


def test_rows_for_erf_and_bayes_come_from_any_decision(tmp_path, table):
    logged = {
        name: train(tmp_path / name, 0, decision=name).compute()
        for name in ("erf", "bayes", "sign")
    }
    rows = table(tmp_path / "sign")[1]
    for label, name in {
        "CMI, erf": "erf",
        "CMI, sign": "sign",
        "CMI as a bound, bayes": "bayes",
    }.items():
        assert float(rows[label]["value"]) == pytest.approx(
            float(logged[name][rows[label]["key"]]), rel=1e-12
        )


def test_patterns_and_several_columns(runs, table):
    printed = table(runs[0] / "version_[01]", runs[0] / "version_2", "--names", "two", "one")[0]
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.splitlines()]
    assert lines[0] == ["", "Key", "two", "one"] and ["Runs", "", "2", "1"] in lines
    assert ["Measured gap", "`gap`", "18.75 ± 6.25", "75.00"] in lines


def test_csv_logs_with_the_users_own_keys_also_after_a_spreadsheet(tmp_path, table):
    train(tmp_path, 0, {"fit_err": 0.25, "val_err": 0.75}, CSVLogger)
    arguments = tmp_path / "version_0", "--train_error", "fit_err", "--test_error", "val_err"
    clean = table(*arguments)
    assert [clean[1][label]["value"] for label in ("Training error", "Measured gap")] == [
        "0.25",
        "0.5",
    ]
    text = (path := tmp_path / "version_0" / "metrics.csv").read_text()
    path.write_text(
        text.replace(",", ", ").replace("\n", ",remark\n") + ",,\n \n",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    assert table(*arguments) == clean
    path.write_text(text.replace(",", ";"))
    with pytest.raises(SystemExit, match=r"metrics\.csv is not as CSVLogger writes it"):
        table(*arguments)


def test_what_is_missing_stale_or_unequal_is_noted(tmp_path, table):
    train(tmp_path, 0, {"gap": 0.5}, max_epochs=3, check_val_every_n_epoch=2)
    train(tmp_path, 1, {"gap": 0.5})
    printed, rows = table(tmp_path, "--ignore", "max_epochs")
    for note in (
        "6 to 9 updates",
        "`error/train` is not in the logs of 2 of 2",
        "up to 3 updates before",
    ):
        assert note in printed
    assert "Training error" not in rows


def test_an_unfinished_run_is_noted_and_never_taken_for_noise_free(runs, tmp_path, table):
    shutil.copytree(runs[0], tmp_path / "runs")
    (tmp_path / "runs" / "version_1" / "cmi_bound.json").unlink()
    printed, rows = table(tmp_path / "runs", "--noise_free")
    note = printed.splitlines()[-1]
    assert note.startswith("Left out, as a fit with a callback that has not finished")
    assert note.endswith("version_1") and "noise-free" not in printed
    assert {row["experiment"] for row in rows.values()} == {"runs"}
    with pytest.warns(UserWarning, match="^Left out, as fits that had no callback or have not"):
        pool_runs(tmp_path / "runs")


def test_the_figure_averages_inside_the_root(runs, tmp_path, table):
    column = read_column("runs", *read_experiments(runs[0]), KEYS)
    bounds, _, incoherences, errors = draw([column]).axes
    ends = {line.get_label(): line.get_xydata()[-1] for line in bounds.lines}
    expected = {**pool_runs(runs[1]), "gap": np.mean(GAPS)}
    for label, key in {
        "CMI bound": "bound/cmi",
        "Li et al. bound": "bound/li",
        "Negrea et al. bound": "bound/negrea",
        "Total variation bound": "bound/tv",
        "Pathwise CMI (not a bound)": "pathwise/cmi",
        "Pathwise Negrea et al. (not a bound)": "pathwise/negrea",
        "Measured gap": "gap",
    }.items():
        assert ends[label] == pytest.approx([6, expected[key]], rel=1e-5)
    assert ends["Vacuous from 100%"][1] == 1 < bounds.get_ylim()[1]
    assert (len(incoherences.lines), len(errors.lines), len(bounds.collections)) == (2, 1, 7)
    path = tmp_path / "new" / "figure.png"
    printed, _ = table(runs[0], "--only", "bound/tv", "--figure", path)
    assert path.read_bytes().startswith(b"\x89PNG") and "Bands are 95% intervals" in printed


def test_the_band_of_one_run_is_its_logged_interval(runs):
    column = read_column("one", *read_experiments(runs[0] / "version_0"), KEYS)
    logged = runs[1][0].compute()
    curve = column.curves["bound/cmi"]
    ends = [logged["bound_low/cmi"].item(), logged["bound_high/cmi"].item()]
    assert [curve.low[-1], curve.high[-1]] == pytest.approx(ends, rel=1e-5)
    assert np.isnan(column.curves["bound/li"].low).all()  # One run cannot give this interval.


def test_a_clipped_run_has_no_baselines(tmp_path, table):
    train(tmp_path, 0, gradient_clip_val=0.01)
    assert not {"Li et al.", "Negrea et al."} & table(tmp_path)[1].keys()
    figure = draw([read_column("clipped", *read_experiments(tmp_path), KEYS)])
    assert [axes.get_title() for axes in figure.axes] == [
        "Generalization gap",
        "Membership test, squared error",
    ]


@pytest.mark.parametrize(
    ("name", "heading", "cell"),
    [
        ("=1+1", "=1+1", "'=1+1"),
        ("a|<b>*c*", r"a\|\<b\>\*c\*", "a|<b>*c*"),
        ("_version_0_", r"\_version_0\_", "_version_0_"),
    ],
)
def test_names_stay_text(runs, table, name, heading, cell):
    printed, rows = table(runs[0], "--names", name)
    assert f"| {heading} " in printed and rows["Total variation"]["experiment"] == cell


def test_bad_input(runs, tmp_path, table):
    def refused(message, *arguments):
        with pytest.raises(SystemExit, match=message):
            table(*arguments)

    refused("does not exist", tmp_path / "nowhere")
    refused(r"Found no cmi_bound\.json", tmp_path)
    refused("one name for each folder", runs[0], "--names", "a", "b")
    refused("not supported", runs[0], "--figure", tmp_path / "figure.docx")
    for copy in ("a", "b"):
        shutil.copytree(runs[0] / "version_0", tmp_path / copy)
    refused(r"a.cmi_bound.json and .*b.cmi_bound.json trained identically", tmp_path)
    for events in (tmp_path / "a").glob("events*"):
        events.unlink()
    refused("no curves", tmp_path / "a", "--figure", tmp_path / "figure.png")
