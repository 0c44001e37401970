import csv

import numpy as np
import pytest
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_cmi.functional._supersample import supersample_bounds
from lightning_cmi.study import read_report
from lightning_cmi.study._design import Draws, RunKey
from lightning_cmi.study._figure import draw
from lightning_cmi.study._store import Folder, Manifest, Run
from tests.helpers import supersample_oracle as oracle
from tests.helpers import toys


@pytest.fixture
def store(tmp_path, monkeypatch):
    def write(masks, losses, predictions, epochs=lambda repeat: [3]):
        """A study folder with the given runs, the same at each epoch."""
        k1, k2, n = masks.shape
        monkeypatch.setattr(Draws, "mask", lambda self, key: masks[key[1:]])
        folder, manifest = (
            Folder(tmp_path),
            Manifest({str(n): {"k1": k1, "k2": k2}}, {"seed": 0, "dataset.length": 2 * n}),
        )
        folder.write_manifest(manifest)
        for i, j in np.ndindex(k1, k2):
            arrays = [
                np.stack([array[i, j]] * len(epochs(j)))
                for array in (losses.astype(float), predictions)
            ]
            examples = Draws(0).examples(key := RunKey(n, i, j), 2 * n)
            folder.write_run(
                manifest, key, Run(examples, masks[i, j], np.array(epochs(j)), *arrays, [], [])
            )
        return folder.path

    return write


def test_values_and_intervals(store):
    masks, losses, _ = runs = oracle.runs(0, k1=4, k2=8, n=60)
    rows = {row["key"]: row for row in read_report(store(*runs), lam=0.5).rows}
    for key, value in supersample_bounds(*runs, lam=0.5).items():
        assert rows[key]["value"] == value

    def interval(key):
        return pytest.approx((rows[key]["low"], rows[key]["high"]))

    gaps = ((1 - 2 * masks) * (losses[..., 1] - losses[..., 0])).mean((1, 2))
    assert rows["gap"]["value"] == pytest.approx(gaps.mean())
    assert tuple(stats.ttest_1samp(gaps, 0).confidence_interval()) == interval("gap")
    each = [supersample_bounds(masks[[i]], losses[[i]])["weighted"].item() for i in range(4)]
    assert tuple(stats.ttest_1samp(each, 0).confidence_interval()) == interval("weighted")
    without = [
        supersample_bounds(np.delete(masks, i, 0), np.delete(losses, i, 0))["ld_cmi_pooled"]
        for i in range(4)
    ]
    jackknife = np.sqrt(3 * np.var(without))
    assert stats.t.interval(0.95, 3, rows["ld_cmi_pooled"]["value"], jackknife) == interval(
        "ld_cmi_pooled"
    )


def test_the_floor_forgets_the_masks(store):
    masks = np.random.default_rng(0).integers(2, size=(1, 30, 2000))
    losses = np.stack([masks, 1 - masks], -1)
    rows = {row["key"]: row for row in read_report(store(masks, losses, losses)).rows}
    unrelated = supersample_bounds(np.random.default_rng(1).integers(2, size=masks.shape), losses)
    assert rows["ld_cmi"]["value"] > 1.1
    assert rows["ld_cmi"]["floor"] == pytest.approx(unrelated["ld_cmi"].item(), abs=0.015)
    assert 0 < rows["interpolating"]["floor"] < 0.05
    assert rows["ld_cmi"]["low"] is None


def test_runs_that_end_at_different_epochs(store):
    report = read_report(
        store(*oracle.runs(0), epochs=lambda repeat: [2, 4, 4] if repeat else [2, 3])
    )
    assert {(row["epoch"], row["final"]) for row in report.rows} == {(2, False), (None, True)}
    assert "final models" in str(report)


def test_tensorboard_holds_each_curve_once(undisturbed, finished):
    toys.study().run(finished, max_workers=0)
    events = EventAccumulator(str(finished / "tensorboard/n12")).Reload()
    rows = [row for row in undisturbed[1].rows if row["key"] == "f_cmi"]
    for tag, column in (
        ("supersample", "value"),
        ("supersample_high", "high"),
        ("supersample_floor", "floor"),
    ):
        found = {event.step: event.value for event in events.Scalars(f"{tag}/f_cmi")}
        assert found == pytest.approx({row["epoch"]: row[column] for row in rows})
        assert len(events.Scalars(f"{tag}/f_cmi")) == 2


def test_csv_and_figure_hold_the_rows(undisturbed, tmp_path):
    report = undisturbed[1]
    report.write_csv(tmp_path / "new/rows.csv")
    written = list(csv.DictReader((tmp_path / "new/rows.csv").read_text().splitlines()))
    assert [(row["key"], float(row["value"])) for row in written] == [
        (row["key"], row["value"]) for row in report.rows
    ]
    curves = [
        line.get_xydata().tolist() for line in draw(report.rows, None, ["e_cmi"]).axes[0].lines
    ]
    for key in ("e_cmi", "gap"):
        assert [[row["epoch"], row["value"]] for row in report.rows if row["key"] == key] in curves
    with pytest.raises(ValueError, match="no e-cmi"):
        report.write_figure(tmp_path / "figure.png", bounds=["e-cmi"])
