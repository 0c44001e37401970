"""RiskCertificate's charts, and its runs in tables: listed one by one, and never pooled."""

import csv
import math
import shutil

import pytest
import torch
from pytorch_lightning.loggers import TensorBoardLogger

from lightning_cmi import CMIBound, LeaveOneOutBound, RiskCertificate, pool_runs
from lightning_cmi._base.rounding import percent_up
from lightning_cmi._base.stored import write_json
from lightning_cmi._cli import main
from tests.helpers.certificates import made_up_state
from tests.helpers.charts import charts
from tests.helpers.leave_one_out import bounded_loss
from tests.helpers.setups import Setup, fit

KEY = "certificate/risk"
FILE = "risk_certificate.json"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A folder with two runs of the callback alone, and two beside the other callbacks."""
    folder, callbacks = tmp_path_factory.mktemp("runs"), {}
    for seed, name in enumerate(("alone", "alone", "all", "all")):
        callback = RiskCertificate(num_folds=2, choices=4, loss=bounded_loss)
        others = [CMIBound(), LeaveOneOutBound(loss=bounded_loss)] if name == "all" else []
        logger = TensorBoardLogger(folder, name)
        trainer = fit(Setup(), callback, seed, callbacks=others, logger=logger)
        trainer.save_checkpoint(f"{logger.log_dir}/last.ckpt")
        callbacks[f"{name}/version_{logger.version}"] = callback
    return folder, callbacks


@pytest.fixture
def table(capsys):
    def command(*arguments):
        capsys.readouterr()
        main(["table", *map(str, arguments)])
        return capsys.readouterr().out

    return command


def store(folder, **states):
    for name, state in states.items():
        write_json(state, str(folder / name / FILE))
    return folder


def listed(text):
    """The cells of each line in the table of certificates, after the header."""
    lines = text[text.index("| Run ") :].split("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


@pytest.mark.parametrize("place", [0, 1])
def test_it_ends_its_fit_before_or_after_another_callback(place, said, tmp_path):
    callbacks = [CMIBound()]
    callbacks.insert(place, RiskCertificate(num_folds=2, loss=bounded_loss))
    trainer = fit(Setup(), None, callbacks=callbacks, logger=TensorBoardLogger(tmp_path))
    assert len(list(tmp_path.rglob(FILE))) == 1 and "on_train_end" not in vars(trainer.strategy)
    assert sum(line.startswith("Certificate for the trained model") for line in said) == 1


def test_the_charts(runs):
    alone, beside = (charts(runs[0] / name / "version_0") for name in ("alone", "all"))
    assert list(alone.values()) == [
        [(KEY,), ("certificate/train",)],
        [("certificate/information",)],
    ]
    headlines = [category[0][0] for category in beside.values()]
    assert headlines == [KEY, "risk/bound", "bound/tv", "certificate/information"]


def test_each_run_has_a_line_with_what_it_logged_beside_the_pooled_bounds(runs, table, tmp_path):
    folder, callbacks = runs
    files = [tmp_path / name for name in ("table.csv", "curves.png")]
    text = table(folder, "--names", "runs", "--csv", files[0], "--figure", files[1])
    values = {f"runs/{name}": one.compute()[KEY].item() for name, one in callbacks.items()}
    assert {line[0]: (line[2], *line[4:]) for line in listed(text)} == {
        name: (percent_up(value) + "†", "12", "95%", "4")  # 12 examples certify nothing.
        for name, value in values.items()
    }
    estimates = text[: text.index("| Run ")]
    assert "`risk/bound`" in estimates and "`bound/tv`" in estimates and KEY not in estimates
    assert "Not pooled, having only a certificate" in text and "Left out" not in text
    assert "Pick the lowest only if" in text and "`choices` is below" not in text

    with files[0].open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["key"].startswith("certificate")]
    assert {row["experiment"]: float(row["value"]) for row in rows} == values
    assert {(row["label"], row["low"]) for row in rows} == {
        ("Certificate (n=12, confidence=0.95, choices=4)", "")
    }
    assert files[1].exists()


def test_the_lines_keep_their_folders_order_and_are_rounded_up(table, tmp_path):
    store(
        tmp_path / "runs",
        a=made_up_state(information=0.0101, confidence=0.975, choices=1000, beta=30),
        b=made_up_state(n=1000, information=0.0, loss=0.0, choices=4, warnings=["Look <here>."]),
        c=made_up_state(loss=math.nan, choices=10**30),
        d=made_up_state(loss=None),
        e=made_up_state(information=1e4),
    )
    (tmp_path / "runs" / "f").mkdir()
    (tmp_path / "runs" / "f" / "metrics.csv").touch()
    text = table(tmp_path / "runs", "--latex", tmp_path / "table.tex")
    assert listed(text) == [
        ["runs/a", "beta=30", "6.33%", "3.00%", "60,000", "97.5%", "1,000"],
        ["runs/b", "beta=10000.0", "3.79%", "0.00%", "1,000", "95%", "4"],
        ["runs/c", "beta=10000.0", "diverged", "", "60,000", "95%", "1e30"],
        ["runs/d", "beta=10000.0", "not evaluated", "", "60,000", "95%", "1"],
        ["runs/e", "beta=10000.0", "100.00%†", "3.00%", "60,000", "95%", "1"],
    ]
    assert 0.0378 < 1 - math.exp(-5 * math.log(2 * math.sqrt(200) * 4 / 0.05) / 1000) < 0.0379
    assert "Note on runs/b; runs/d; runs/e: `choices` is below the 5 runs" in text
    assert r"Note on runs/b: Look \<here>." in text and "Left out, having neither" in text
    assert "† Vacuous" in text
    latex = (tmp_path / "table.tex").read_text(encoding="utf-8")
    assert r"1 & beta=30 & 6.33\% & 3.00\% & 60,000 & 97.5\% & 1,000 \\" in latex
    assert "% Run 1 is runs/a." in latex
    assert "% Do not average them." in latex and latex.count(r"\begin{tabular}") == 1


def test_a_run_is_listed_once_however_it_is_named(runs, table):
    alone = runs[0] / "alone"
    assert len(listed(table(alone, alone / "version_*", alone / "version_0" / FILE))) == 2


def test_only_chooses_between_the_two_tables(runs, table):
    folder = runs[0] / "all"
    assert table(folder, "--only", KEY).startswith("| Run ")
    assert "| Run " not in table(folder, "--only", "bound/tv")
    both = table(folder, "--only", "bound/tv", KEY)
    assert "`bound/tv`" in both and "`bound/cmi`" not in both and len(listed(both)) == 2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("all", ["--metrics", KEY], "cannot be pooled or averaged"),
        ("all", ["--test_error", KEY], "cannot be pooled or averaged"),
        ("alone", ["--figure", "never.png"], "have only certificates"),
        ("alone", ["--tradeoff", "never.png"], "have only certificates"),
        ("alone", ["--only", "bound/tv"], f"Choose among {KEY}"),
    ],
)
def test_the_command_never_averages_certificates(runs, table, name, options, message):
    with pytest.raises(SystemExit, match=message):
        table(runs[0] / name, *options)


def test_a_damaged_or_refused_state_is_named(table, tmp_path):
    damaged, refused = made_up_state(), made_up_state()
    damaged["run"]["confidence"] = 95
    refused["run"]["problem"] = "A check failed."
    store(tmp_path, damaged=damaged, refused=refused)
    with pytest.raises(SystemExit, match=f"{FILE} cannot be read.*`run.confidence` is 95"):
        table(tmp_path / "damaged")
    with pytest.raises(SystemExit, match=f"{FILE}: A check failed."):
        table(tmp_path / "refused")


def test_certificates_alone_cannot_be_pooled(runs):
    folder, callback = runs[0] / "alone" / "version_0", runs[1]["alone/version_0"]
    checkpoint = torch.load(folder / "last.ckpt", weights_only=True)
    state = checkpoint["callbacks"]["RiskCertificate"]
    for given in ([callback], [state], [folder], [folder / FILE], folder.parent):
        with pytest.raises(ValueError, match=r"cannot be pooled.*`lightning-cmi table` lists"):
            pool_runs(given)


def test_the_other_callbacks_pool_as_if_there_were_no_certificate(runs, tmp_path):
    folder = runs[0] / "all"
    shutil.copytree(folder, tmp_path / "all", ignore=shutil.ignore_patterns(FILE))
    (expected,) = pool_runs(tmp_path / "all").values()
    assert not any("certificate" in key for key in expected)
    assert pool_runs(sorted(folder.iterdir())) == expected
    with pytest.warns(UserWarning, match="Not pooled, having only a certificate.*alone"):
        assert list(pool_runs(runs[0]).values()) == [expected]

    checkpoints = [torch.load(file, weights_only=True) for file in sorted(folder.rglob("*.ckpt"))]
    pooled = pool_runs([checkpoint["callbacks"]["CMIBound"] for checkpoint in checkpoints])
    assert pooled["bound/tv"] == expected["bound/tv"]
