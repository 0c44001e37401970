"""The groups and marks of the tables, and the layout of the figures, on hand-made values."""

import math
import string
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from lightning_cmi._report import certificate_text, columns, figure, text, tradeoff
from lightning_cmi._report.certificates import Entry, certified
from lightning_cmi._report.columns import Column, RowName
from lightning_cmi._report.curves import MeanCurve, mean_curve
from lightning_cmi._report.files import write_figure
from lightning_cmi._report.markup import escape_latex
from lightning_cmi._report.pooling import Estimate
from lightning_cmi.metrics._pairs import CMI
from tests.helpers.certificates import made_up_state
from tests.helpers.tex import compile_tables

ODD = f"_{string.punctuation} -- β=λΩ ≤ é $\\broken$"


def column(name, values, noise=None):
    """A column of three runs, with intervals of ± 0.01. Without noise it is plain."""
    made = Column(
        name=name,
        decision="",
        sizes={"Runs": "3"},
        settings={"gradient_noise": noise},
        folders=[Path()] * 3,
        fewest_updates=2,
        has_bounds=noise is not None,
        own_keys=[ODD],
    )
    for place, (key, value) in enumerate(values.items()):
        made.places[key] = place
        label = key.rpartition("/")[2] if key != ODD else key
        made.cells[RowName(key, label)] = Estimate(value, 0.005, value - 0.01, value + 0.01)
        made.curves[key] = MeanCurve([0, 1], [value] * 2, [value - 0.01] * 2, [value + 0.01] * 2)
    return made


MIXED = {
    "pathwise/negrea": 1.5,
    "bound/li": math.inf,
    "bound/cmi": 0.9999,
    "bound/tv": 0.99999,
    "bound/negrea": math.nan,
    "risk/train": 1.0,
    "risk/bound": 1.25,
    "risk/tv": 1.0,
    "gap": -0.25,
    ODD: 7.0,
}
SWEEP = [
    column("noise-free", {"error/test": 0.1, "gap": 0.05}),
    column(ODD, {"error/test": 0.2, "bound/tv": 0.8, "bound/cmi": 2.0, "risk/bound": 0.3}, 0.1),
    column("b", {"error/test": 0.3, "bound/tv": 0.1, "bound/cmi": 0.2, "risk/bound": 0.4}, 0.1 * 3),
]


def test_each_row_is_in_its_group_and_only_what_is_vacuous_is_marked():
    printed = text.markdown([column("a", MIXED, 0.1)], intervals=False)
    rows = [[cell.strip() for cell in line.split(" | ")] for line in printed.splitlines()[2:16]]
    assert [(row[1] or row[0][2:], "†" in row[2]) for row in rows[:13]] == [
        ("**Measured**", False),
        ("`risk/train`", False),
        ("`gap`", False),
        ("**Estimated bounds on the expected gap**", False),
        ("`bound/li`", True),
        ("`bound/cmi`", False),
        ("`bound/tv`", True),  # It is shown as 100.00.
        ("`bound/negrea`", False),
        ("**Estimated bound on the expected test error**", False),
        ("`risk/bound`", True),
        ("**Diagnostics (not bounds)**", False),
        ("`pathwise/negrea`", True),
        ("`risk/tv`", False),
    ]
    assert printed.count("†") == 5 and "\n† Vacuous: " in printed
    assert "†" not in text.markdown(SWEEP[2:], intervals=False)
    assert [line[3] for line in text.csv_lines(SWEEP[1:2])] == [0.2, 0.8, 2.0, 0.3]


def test_latex_explains_its_mark_in_print():
    table = text.latex([column("a", MIXED, 0.1), SWEEP[0]], intervals=False)
    shown = "\n".join(line for line in table.splitlines() if not line.startswith("%"))
    assert r"\quad Pathwise negrea & 150.00 $\pm$ 0.50\rlap{$^\dagger$} & -- \\" in shown
    assert r"\quad li & $\infty$ $\pm$ 0.50\rlap{$^\dagger$}" in shown
    in_order = ["Estimated bounds", r"\quad tv", "not bounds", "Pathwise", "bottomrule", "Vacuous"]
    assert sorted(in_order, key=shown.index) == in_order
    assert escape_latex("β=λΩ") == r"$\beta$=$\lambda$$\Omega$"


def test_latex_compiles_whatever_the_user_has_named(tmp_path):
    named = [column(f"{ODD}={level}", MIXED, level) for level in (1, 2)] + SWEEP
    named[0].notes.append(f"Two\nlines: {ODD}")
    entries = [Entry(ODD, ODD, certified(made_up_state(information=1e4)))]
    tables = [text.latex(named, intervals=intervals) for intervals in (True, False)]
    compile_tables(tmp_path, *tables, certificate_text.latex(entries))


def test_latex_is_narrow_enough_for_a_page():
    table = certificate_text.latex([Entry("runs/a", "", certified(made_up_state()))])
    assert r"Run & Setting & Certificate & Training risk \\" in table
    assert r"For each run: n = 60,000, confidence = 95\%, choices = 1." in table
    assert r"$-$25.00 {\scriptsize [$-$26.00, $-$24.00]}" in text.latex(
        [column("a", MIXED, 0.1)], intervals=True
    )


def test_small_bounds_fill_the_axis_and_keep_their_whole_interval():
    small = column("a", {"error/test": 0.07, "bound/tv": 0.05, "risk/bound": 0.06}, 0.1)
    small.cells[RowName("risk/bound", "bound")] = Estimate(0.06, 0.02, 0.0, 0.13)
    tv, risk = tradeoff.draw([small]).axes
    assert 0.06 < tv.get_ylim()[1] < 0.1 and risk.get_ylim()[1] > 0.13


def test_a_much_longer_noise_free_run_is_a_level_at_its_final_value():
    longer = replace(SWEEP[0], fewest_updates=1000)
    longer.curves = {"gap": MeanCurve([0, 999], [0.3, 0.2], [0.3, 0.2], [0.3, 0.2])}
    (axes,) = figure.draw([longer, SWEEP[2]], ["bound/tv", "gap"]).axes
    lines = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert lines["Measured gap, noise-free, at its end"] == [[0, 0.05], [2, 0.05]]
    assert axes.get_xlim()[1] < 3


def legend(drawn):
    return [entry.get_text() for entry in drawn.legends[0].get_texts()]


def test_the_tradeoff_has_words_one_gap_axis_and_the_noise_free_line():
    drawn = tradeoff.draw(SWEEP)
    tv, cmi, risk = drawn.axes
    titles = [axes.get_title() for axes in drawn.axes]
    assert titles == ["Total variation bound", "CMI bound", "Leave-one-out bound"]
    assert tv.get_ylim() == cmi.get_ylim() and tv.get_xlim() == risk.get_xlim()
    assert tv.get_xlim()[0] < 0.09 and tv.get_ylim()[1] > 2
    lines = {line.get_label(): line.get_xydata() for line in tv.lines}
    assert set(lines["Noise-free"][:, 0]) == {0.1} and set(lines["Vacuous from 100%"][:, 1]) == {1}
    assert [mark.get_text() for mark in tv.texts] == ["0.1", "0.3"]
    assert not drawn.texts and "marked with its gradient noise" in tradeoff.caption(SWEEP)
    without_error = [column("plain", {"gap": 0.1}), *SWEEP[1:]]
    assert "Not drawn, having no test error: plain" in tradeoff.caption(without_error)


def test_the_curves_share_their_axes_and_each_row_has_the_noise_free_line(tmp_path):
    drawn = figure.draw([*SWEEP, column(ODD, {"gap": 0.02})])
    gap_panels, error_panels = np.reshape(drawn.axes, (2, 2)).T
    assert gap_panels[0].get_ylim() == gap_panels[1].get_ylim()
    for panels, label, value in (
        (gap_panels, "Measured gap, noise-free", 0.05),
        (error_panels, "Test error, noise-free", 0.1),
    ):
        for axes in panels:
            (line,) = [line for line in axes.lines if line.get_label() == label]
            assert line.get_xydata().tolist() == [[1, value], [2, value]]
    assert f"Measured gap, {ODD}" in legend(drawn) and not drawn.texts
    write_figure(tmp_path / "curves.pdf", drawn, dpi=50)  # `ODD` is no valid formula.
    assert b"/Type3" not in (tmp_path / "curves.pdf").read_bytes()
    only = figure.draw(SWEEP, ["bound/tv"])
    assert legend(only) == ["Total variation bound", "Vacuous from 100%"]
    with pytest.raises(ValueError, match="Name one that the runs have"):
        figure.draw(SWEEP, ["risk/tv"])


def logs(value, reach):
    """One run's logs of `bound/cmi`, whose square has an interval of this reach."""
    squares = {"bound": value**2, "bound_low": value**2 - reach, "bound_high": value**2 + reach}
    return {f"{name}/cmi": {5: math.sqrt(square)} for name, square in squares.items()}


def band_under_the_root(groups):
    curve = mean_curve("bound/cmi", groups, CMI.keys[0])
    return pytest.approx([curve.low[0] ** 2, curve.high[0] ** 2])


def test_a_band_is_students_under_the_root_but_no_narrower_than_the_pairs_allow():
    values = np.array([0.50, 0.52, 0.55])
    low, high = stats.ttest_1samp(values**2, 0).confidence_interval()
    assert [low, high] == band_under_the_root([[logs(value, 0.001)] for value in values])
    reach = 0.06 / math.sqrt(3)
    assert [0.25 - reach, 0.25 + reach] == band_under_the_root([[logs(0.5, 0.06)]] * 3)
    # Runs that share their pairs do not narrow the part that comes from the choice of pairs.
    mean, reach = (low + high) / 2, math.hypot(0.06, (high - low) / 2)
    shared = [[logs(value, 0.06) for value in values]]
    assert [mean - reach, mean + reach] == band_under_the_root(shared)


def test_the_interval_of_a_measured_error_stops_at_zero():
    made = column("a", {})
    logs = [[columns._Log({key: {0: x} for key in ("gap", "error/test")}, 1)] for x in (0.09, 0.13)]
    for key in ("gap", "error/test"):
        columns._add_last_value(made, key, key, logs)
    gap, error = made.cells.values()
    assert gap.low < 0 == error.low and gap.high == error.high
