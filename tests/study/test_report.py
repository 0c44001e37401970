import csv

import numpy as np
import pytest
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_cmi._cli import main
from lightning_cmi.functional._supersample import supersample_bounds
from lightning_cmi.study import Report, read_report
from lightning_cmi.study._design import Draws, RunKey
from lightning_cmi.study._figure import draw
from lightning_cmi.study._latex import latex
from lightning_cmi.study._store import Folder, Manifest, Run
from lightning_cmi.study._words import NAMES
from tests.helpers import supersample_oracle as oracle
from tests.helpers import toys
from tests.helpers.charts import charts
from tests.helpers.tex import compile_tables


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
    measured, bounds = charts(finished / "tensorboard/n12").values()
    assert bounds[0] == ("supersample/f_cmi", "supersample_low/f_cmi", "supersample_high/f_cmi")
    assert measured[-1][0] == "supersample/gap"
    assert {tag for chart in measured + bounds for tag in chart} <= set(events.Tags()["scalars"])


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


def made_up_rows():
    """Two sizes at two epochs. `f_cmi` is vacuous at n = 10, which lacks `interpolating`."""
    values = {
        10: {"gap": -0.02, "f_cmi": 1.1},
        20: {"gap": 0.1, "f_cmi": 0.5, "interpolating": 0.3},
    }
    return [
        {"n": n, "epoch": epoch, "final": epoch == 2, "k1": 3, "k2": 5, "key": key, "value": value}
        | {"low": value - 0.1, "high": value + 0.1, "floor": None if key == "gap" else 0.25}
        for n, by_key in values.items()
        for epoch in (1, 2)
        for key, value in by_key.items()
    ]


def test_the_tables_keep_bounds_apart_and_mark_the_vacuous():
    lines = [" ".join(line.split()) for line in str(Report(made_up_rows(), [])).splitlines()]
    assert lines[2:6] == [
        "Measured:",
        "gap -0.0200 [-0.1200, 0.0800]",
        "Estimated bounds on the expected gap:",
        "f_cmi 1.1000 [1.0000, 1.2000] 0.2500 vacuous",
    ]
    table = latex(made_up_rows(), ["A note\nof two lines, 5%"])
    assert r"CMI & 110.0 (100.0 to 120.0)\rlap{$^\dagger$} & 25.0 & 50.0 (40.0 to 60.0) &" in table
    assert r"\quad Interpolating & -- & -- & 30.0 (20.0 to 40.0) & 25.0" in table
    assert table.index("Measured gap") < table.index("Estimated bounds") < table.index("Vacuous")


def test_the_command_writes_latex_that_compiles_and_names_every_key(store, tmp_path):
    folder = store(*oracle.runs(0, k1=2, k2=5, n=10))
    assert read_report(folder, lam=0.5).final().keys() <= NAMES.keys()
    main(["report", str(folder), "--lam=0.5", f"--latex={tmp_path / 'study.tex'}"])
    written = (tmp_path / "study.tex").read_text(encoding="utf-8")
    compile_tables(tmp_path, written, latex(made_up_rows(), ["A note\nof two lines, 5%"]))


def test_the_figure_has_words_bands_and_one_axis():
    figure = draw(made_up_rows(), "epoch", None)
    left, right = figure.axes
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [
        "Functional CMI",
        "Measured gap",
        "Floor of an estimate",
        "Vacuous from 100%",
    ]
    assert left.get_ylim() == right.get_ylim() and left.get_ylim()[0] < -0.02
    band = right.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((0.4, 0.6))
