"""Study folders whose files parse, but are wrong."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from lightning_cmi.study import read_report
from tests.helpers import toys

LAST = "runs/n12-supersample1-run4.npz"


def as_bytes(**texts):
    return np.frombuffer(json.dumps(texts).encode(), np.uint8)


def assert_left_out(folder, cause):
    report = read_report(folder)
    assert {(row["k1"], row["k2"]) for row in report.rows} == {(1, 5)}
    assert report.notes[-1].startswith(f"{folder / LAST} is damaged") and cause in report.notes[-1]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("mask", lambda x: 1 - x, "another run"),
        ("mask", lambda x: None, "`mask` is missing"),
        ("examples", lambda x: x[::-1], "another run"),
        ("key", lambda x: x - [0, 0, 1], "another run"),
        ("losses", lambda x: x[:, :-1], "`losses` is"),
        ("losses", lambda x: x - 1, "outside [0, 1]"),
        ("losses", lambda x: x * np.nan, "outside [0, 1]"),
        ("predictions", lambda x: x[1:], "`predictions` is"),
        ("predictions", lambda x: None, "`predictions` is missing"),
        ("epochs", lambda x: x[::-1], "do not rise"),
        ("epochs", lambda x: x[:0], "`epochs` is"),
        ("json", lambda x: as_bytes(live=[]), "`warnings` is missing"),
        ("json", lambda x: as_bytes(live=["{}"], warnings=[]), "one state for each"),
        ("json", lambda x: as_bytes(live=["{}"] * 3, warnings=[]), "not a CMIBound state"),
    ],
)
def test_a_wrong_array_makes_the_run_damaged(finished, name, change, cause):
    arrays = dict(np.load(finished / LAST))
    arrays[name] = change(arrays[name])
    np.savez(
        finished / LAST, **{name: array for name, array in arrays.items() if array is not None}
    )
    assert_left_out(finished, cause)


def test_a_run_of_another_study_with_the_same_masks(finished, tmp_path):
    toys.study(module=partial(toys.Net, lr=0.2), trainer={"max_steps": 1}).run(
        tmp_path / "other", max_workers=0
    )
    shutil.copy(tmp_path / "other" / LAST, finished / LAST)
    assert_left_out(finished, "another run")


def test_a_copied_file_of_the_first_release(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/8451400/study", tmp_path / "study")
    shutil.copy(folder / "runs/n8-supersample0-run1.npz", folder / "runs/n8-supersample0-run2.npz")
    with pytest.raises(
        ValueError, match=r"(?s)first 5 runs yet.*run2.npz is damaged: It holds another run"
    ):
        read_report(folder)


def test_an_edited_setting_keeps_the_runs(undisturbed, finished):
    manifest = finished / "study.json"
    manifest.write_text(
        manifest.read_text().replace('"module.class": "Net"', '"module.class": "Renamed"')
    )
    assert "Renamed" in manifest.read_text() and read_report(finished) == undisturbed[1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.pop("plan"), "`plan` is missing"),
        (lambda x: x.pop("settings"), "`settings` is missing"),
        (lambda x: x["settings"].pop("seed"), "`settings.seed` is missing"),
        (lambda x: x.update(plan=[12]), r"`plan` is \[12\]"),
        (lambda x: x.update(plan={}), "`plan` is {}"),
        (lambda x: x["plan"].update(twelve={}), "`plan` is"),
        (lambda x: x["plan"]["12"].update(k1=-2), "`plan.12.k1` is -2"),
        (lambda x: x["plan"]["12"].update(k2="5"), "`plan.12.k2` is '5'"),
        (lambda x: x["plan"]["12"].update(k2=10**9), "The limit is 100,000"),
        (lambda x: x.update(version=2), "format version 2"),
    ],
)
def test_a_wrong_manifest_is_named(finished, change, cause):
    manifest = json.loads((finished / "study.json").read_text())
    change(manifest)
    (finished / "study.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=f"study.json .*{cause}"):
        read_report(finished)


def test_no_manifest(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a study folder"):
        read_report(tmp_path)
    (tmp_path / "study.json").write_text("{")
    with pytest.raises(ValueError, match="damaged"):
        read_report(tmp_path)
