"""Draws each experiment's curves over the updates, for `lightning-cmi table --figure`.

Each experiment with a callback gets a row of panels. Runs with `CMIBound` have the three panels of
Figure 1 of Haghifam et al. (2020): the bounds, the incoherences and the error of the test. Logged
errors and the leave-one-out bound share a fourth. The runs without a callback are a line in the
panels of every row, for comparison.
"""

import itertools
import textwrap
from collections.abc import Collection
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_cmi._report import panels
from lightning_cmi._report.columns import MEASURED, Column
from lightning_cmi._report.curves import MeanCurve
from lightning_cmi._report.words import heading_words, key_words, setting_words
from lightning_cmi.metrics._diagnostics import GradientSizes
from lightning_cmi.metrics._leave_one_out import ERRORS, RISK
from lightning_cmi.metrics._pairs import CMI, Li, Negrea, TotalVariation

_, _TRAINING_SET_INCOHERENCE, _TWO_SAMPLE_INCOHERENCE = GradientSizes.keys
_, _, _DECISION_ERROR = CMI.keys
_, _MEMBERS_ERROR, _HELD_OUT_ERROR = ERRORS
#: A curve of measured values with at most this many points gets a marker on each.
_MOST_MARKERS = 20
#: A run without a callback keeps its curve if it has at most so many times the others' updates.
_LONGER = 2
#: A row's heading is wrapped at this many letters, to fit the height of a panel.
_HEADING_WIDTH = 26


class _Panel(NamedTuple):
    """One kind of panel.

    Attributes:
        title: What it shows.
        styles: For each of its keys, the arguments of matplotlib's `plot`.
        plain_key: The key that the runs without a callback add to it, if any.
    """

    title: str
    styles: dict[str, dict[str, Any]]
    plain_key: str | None = None


def _style(label: str, colour: str, linestyle: str = "-") -> dict[str, Any]:
    return {"label": label, "color": colour, "linestyle": linestyle}


# A bound is solid, and the pathwise estimator of the same metric is dashed.
_BOUND_STYLES = {
    key.name: (
        _style(f"{key_words(key.name, key.label)} bound", colour)
        if key.has_interval
        else _style(f"{key_words(key.name, key.label)} (not a bound)", colour, "--")
    )
    for metric, colour in ((TotalVariation, "C2"), (CMI, "C0"), (Negrea, "C1"), (Li, "C3"))
    for key in metric.keys
    if key.row is not None
}
_GAP = _Panel(
    "Generalization gap", _BOUND_STYLES | {"gap": _style(MEASURED["gap"], "black")}, "gap"
)
_ERRORS = _Panel(
    "Error",
    {
        RISK.name: _style(RISK.label, "teal"),
        "error/test": _style(MEASURED["error/test"], "black", "--"),
        "error/train": _style(MEASURED["error/train"], "black", ":"),
        _HELD_OUT_ERROR.name: _style(_HELD_OUT_ERROR.label, "0.55", "--"),
        _MEMBERS_ERROR.name: _style(_MEMBERS_ERROR.label, "0.55", ":"),
    },
    "error/test",
)
_INCOHERENCES = _Panel(
    "Gradient incoherence",
    {
        _TWO_SAMPLE_INCOHERENCE.name: _style("Two-sample incoherence", "navy"),
        _TRAINING_SET_INCOHERENCE.name: _style("Training-set incoherence", "goldenrod"),
    },
)
_TEST = _Panel("Membership test, squared error", {_DECISION_ERROR.name: {"color": "C7"}})


def draw(columns: list[Column], keys: Collection[str] | None = None) -> Figure:
    """Return a figure with a row of panels for each experiment that has bounds.

    Args:
        columns: The experiments.
        keys: The keys to draw. By default all are drawn.
    """
    rows = [column for column in columns if column.has_bounds]
    plain = [column for column in columns if not column.has_bounds]
    kinds = _choose_panels(rows, plain, keys)
    size = (0.4 + panels.PANEL_WIDTH * len(kinds), 0.4 + panels.PANEL_HEIGHT * len(rows))
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(rows), len(kinds), sharex=True, sharey="col", squeeze=False)
    for kind, of_kind in zip(kinds, grid.T, strict=True):
        for axes, column in zip(of_kind, rows, strict=True):
            _fill(axes, kind, column, plain)
        of_kind[0].set_title(kind.title, fontsize="medium")
        of_kind[-1].set_xlabel("Updates")
        if kind.plain_key is None:
            of_kind[0].set_ylim(bottom=0)
        else:
            panels.scale_bounds(of_kind, logarithmic=kind.title == _GAP.title)
    if len(rows) > 1:
        for axes, column in zip(grid[:, 0], rows, strict=True):
            heading = textwrap.fill(heading_words(column.name), _HEADING_WIDTH)
            axes.set_ylabel(heading, parse_math=False, weight="bold")
    panels.add_legend(figure)
    return figure


def caption(columns: list[Column], keys: Collection[str] | None = None) -> str:
    """Return what a caption of the figure from `draw` needs to say."""
    rows = [column for column in columns if column.has_bounds]
    sentences = [
        "Curves are means over each setting's runs, at the updates that all of them reached.",
        "Bands are 95% intervals at each update.",
        "The bounds are estimates, and are on the expected gap or the expected test error.",
        "So a measured curve can cross one by chance.",
    ]
    if not keys or _GAP.styles.keys() & set(keys):
        sentences.append("The axis of the gap is logarithmic above 1%, and linear below.")
    decisions = dict.fromkeys(column.decision for column in rows if column.decision)
    if decisions and (not keys or any(key.name in keys for key in CMI.keys)):
        sentences.append(f"The CMI curves use the decision function {' or '.join(decisions)}.")
    for column in columns:
        if not column.has_bounds and not {"gap", "error/test"} & column.curves.keys():
            sentences.append(f"Not drawn, having no gap and no test error: {column.name}.")
    return " ".join(sentences)


def _choose_panels(
    rows: list[Column], plain: list[Column], keys: Collection[str] | None
) -> list[_Panel]:
    """The kinds of panel in which something can be drawn, each with only the wanted keys."""
    for column in rows:
        if not any(key in column.curves for key in (*_BOUND_STYLES, RISK.name)):
            raise ValueError(
                f"The runs of {column.name} have no curves in common, so there is nothing to draw. "
                "Log with TensorBoardLogger or CSVLogger as the first logger, and with the same "
                "`log_every_n_steps`."
            )
    chosen = []
    for kind in (_GAP, _ERRORS, _INCOHERENCES, _TEST):
        styles = {key: style for key, style in kind.styles.items() if not keys or key in keys}
        has_own_curve = any(key in column.curves for column in rows for key in styles)
        has_plain_curve = kind.plain_key in styles and any(
            kind.plain_key in column.curves for column in plain
        )
        if has_own_curve or has_plain_curve:
            chosen.append(kind._replace(styles=styles))
    if not chosen:
        raise ValueError(
            f"The figure draws {', '.join([*_GAP.styles, *_ERRORS.styles])}. Name one that the "
            "runs have in `--only`."
        )
    return chosen


def _fill(axes: Any, kind: _Panel, column: Column, plain: list[Column]) -> None:
    """Draw one experiment's curves into a panel, and those of the runs without a callback."""
    for key, style in kind.styles.items():
        if key in column.curves:
            _plot(axes, column.curves[key], style, is_measured=key in MEASURED)
    if not axes.lines:
        # As for the incoherences of a step that is not separable, or for another callback's keys.
        axes.text(0.5, 0.5, "not measured", ha="center", color="0.4", transform=axes.transAxes)
    if kind.plain_key is not None and kind.plain_key in kind.styles:
        _plot_plain(axes, plain, kind.plain_key, kind.styles[kind.plain_key], beside=column)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(alpha=0.25)


def _plot_plain(
    axes: Any, columns: list[Column], key: str, style: dict[str, Any], *, beside: Column
) -> None:
    """Draw a measured key of each column without bounds, in a colour of that column's own.

    A much longer training than the one `beside` it would squeeze that one's curves into a corner.
    It is drawn as a level line at its final value.
    """
    for column, colour in zip(columns, itertools.cycle(panels.PLAIN_COLOURS)):
        curve = column.curves.get(key)
        if curve is None:
            continue
        label = f"{MEASURED[key]}, {setting_words(column.name)}"
        own_style = style | {"label": label, "color": colour}
        if len(curve.steps) > 1 and column.fewest_updates <= _LONGER * beside.fewest_updates:
            _plot(axes, curve, own_style, is_measured=True)
        else:
            final = next(cell for row, cell in column.cells.items() if row.key == key)
            ends = ([final.low] * 2, [final.high] * 2)
            span = [0, beside.fewest_updates]
            own_style["label"] += ", at its end"
            panels.plot_with_band(axes, span, [final.value] * 2, ends, **own_style)


def _plot(axes: Any, curve: MeanCurve, style: dict[str, Any], *, is_measured: bool) -> None:
    if is_measured and len(curve.steps) <= _MOST_MARKERS:
        style = style | {"marker": "o", "markersize": 3}
    updates = [step + 1 for step in curve.steps]  # Steps count from 0.
    panels.plot_with_band(axes, updates, curve.values, (curve.low, curve.high), **style)
