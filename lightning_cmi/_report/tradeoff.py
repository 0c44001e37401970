"""Draws each bound against the error, over the noise levels, for `lightning-cmi table --tradeoff`.

Each column of the table is one point. The columns that differ only in their noise form a *series*,
which has one colour and is joined by a line. Runs without a callback have no bound, so each of
their columns is a vertical line at its error.
"""

import itertools
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from lightning_cmi._report import panels
from lightning_cmi._report.columns import Column
from lightning_cmi._report.pooling import Estimate
from lightning_cmi._report.settings import UNKNOWN, distinguishing_names, is_noise, label, partition
from lightning_cmi._report.words import VACUOUS, heading_words, setting_words
from lightning_cmi.metrics._leave_one_out import ERRORS, RISK
from lightning_cmi.metrics._pairs import CMI, TotalVariation

_, _MEMBERS_ERROR, _HELD_OUT_ERROR = ERRORS
#: The keys that get a panel, each with its title.
_BOUNDS = {
    TotalVariation.keys[0].name: "Total variation bound",
    CMI.keys[0].name: "CMI bound",
    RISK.name: RISK.label,
}
#: The keys that the x axis can show, each with its label.
_TEST_ERRORS = {"error/test": "Test error", _HELD_OUT_ERROR.name: _HELD_OUT_ERROR.label}
_TRAINING_ERRORS = {"error/train": "Training error", _MEMBERS_ERROR.name: _MEMBERS_ERROR.label}
#: If a bound on the gap passes this, a linear axis would flatten all that is not vacuous.
_MOST_ON_LINEAR_AXIS = 3 * VACUOUS


@dataclass(frozen=True)
class _Series:
    """Columns that differ only in their noise.

    Attributes:
        columns: The columns, by rising noise level.
        texts: What is written beside each column's point.
        style: The arguments of matplotlib's `plot`.
    """

    columns: list[Column]
    texts: list[str]
    style: dict[str, str]


def draw(columns: list[Column], keys: list[str] | None = None) -> Figure:
    """Return a figure with a panel for each bound that the runs have, or for those among `keys`."""
    error_key, error_label = _choose_error(columns)
    bound_keys = _choose_bounds(columns, keys)
    with_bounds = [column for column in columns if column.has_bounds]
    plain = [column for column in columns if not column.has_bounds]
    all_series = _all_series(with_bounds)
    x_is_error = error_key not in with_bounds[0].own_keys

    size = (0.4 + panels.PANEL_WIDTH * len(bound_keys), 0.6 + panels.PANEL_HEIGHT)
    figure = Figure(figsize=size, layout="constrained")
    (row,) = figure.subplots(1, len(bound_keys), sharex=True, squeeze=False)
    by_key = dict(zip(bound_keys, row, strict=True))
    for bound_key, axes in by_key.items():
        for series in all_series:
            _plot_series(axes, series, error_key, bound_key)
        _plot_plain(axes, plain, error_key)
        _format_axes(axes, _BOUNDS[bound_key], error_label, x_is_error=x_is_error)
    risk_axes = by_key.pop(RISK.name, None)
    if by_key:
        _scale_gap_panels(by_key, with_bounds)
    if risk_axes:
        _scale_risk_panel(risk_axes, error_label if x_is_error else None)
    panels.add_legend(figure)
    return figure


def caption(columns: list[Column]) -> str:
    """Return what a caption of the figure needs to say."""
    error_key, error_label = _choose_error(columns)
    noise_names, _ = _varied_settings([column for column in columns if column.has_bounds])
    sentences = ["Each point is the mean over one setting's runs, and the bounds are estimates."]
    if noise_names:
        names = setting_words(" or ".join(noise_names))
        sentences.append(f"Each point is marked with its {names}.")
    sentences.append("Bars and bands are 95% intervals.")
    for column in columns:
        if not column.has_bounds and not _estimate(column, error_key):
            sentences.append(f"Not drawn, having no {error_label.lower()}: {column.name}.")
    return " ".join(sentences)


def _choose_error(columns: list[Column]) -> tuple[str, str]:
    """The key and the label of the x axis.

    It is the first that all columns with bounds have of: a test error, a key of the user's, a
    training error.
    """
    columns = [column for column in columns if column.has_bounds]
    own_keys = {key: key for key in columns[0].own_keys}
    for key, axis_label in (_TEST_ERRORS | own_keys | _TRAINING_ERRORS).items():
        if all(_estimate(column, key) for column in columns):
            return key, axis_label
    raise ValueError(
        "The figure needs an error for every column. Log `error/test`, or name your own key with "
        "`--test_error`."
    )


def _choose_bounds(columns: list[Column], keys: list[str] | None) -> list[str]:
    """The keys that get a panel."""
    wanted = [key for key in _BOUNDS if not keys or key in keys]
    present = [key for key in wanted if any(_estimate(column, key) for column in columns)]
    if not present:
        raise ValueError(
            f"The figure draws {', '.join(_BOUNDS)}. Name one that the runs have in `--only`."
        )
    return present


def _estimate(column: Column, key: str) -> Estimate | None:
    """A key's estimate under the runs' own decision function, whose row comes first."""
    return next((cell for row, cell in column.cells.items() if row.key == key), None)


def _varied_settings(columns: list[Column]) -> tuple[list[str], list[str]]:
    """The names of the settings that tell the columns apart: the noise levels, and the others."""
    names = distinguishing_names([column.settings for column in columns])
    return list(filter(is_noise, names)), [name for name in names if not is_noise(name)]


def _all_series(columns: list[Column]) -> list[_Series]:
    noise_names, other_names = _varied_settings(columns)
    parts = partition([column.settings for column in columns], other_names)
    return [
        _series([columns[index] for index in part], noise_names, other_names, colour=f"C{number}")
        for number, part in enumerate(parts)
    ]


def _series(
    columns: list[Column], noise_names: list[str], other_names: list[str], colour: str
) -> _Series:
    """Order and label columns that differ only in their noise.

    A line joins them only if each has a known noise level of its own. Each point is then marked
    with that level, and otherwise with its column's heading.
    """

    def level(column: Column) -> tuple[tuple[float, str], ...]:
        values = [column.settings.get(name) for name in noise_names]
        # A schedule is text, which cannot be compared with a number.
        return tuple(
            (value, "") if isinstance(value, int | float) else (0, str(value)) for value in values
        )

    has_known_noise = bool(noise_names) and UNKNOWN not in columns[0].settings
    has_distinct_levels = len(set(map(level, columns))) == len(columns)
    columns = sorted(columns, key=level)
    name = label(columns[0].settings, other_names) or "Training with noise"
    style = {"color": colour, "label": setting_words(name)}
    if has_known_noise and has_distinct_levels:
        # The caption names the setting, so "beta=100" is shortened to "100".
        texts = [label(column.settings, noise_names).split("=", 1)[-1] for column in columns]
        return _Series(columns, texts, style | {"linestyle": "-"})
    return _Series(columns, [column.name for column in columns], style | {"linestyle": ""})


def _plot_series(axes: Any, series: _Series, error_key: str, bound_key: str) -> None:
    """Plot one bound of a series, with a cross of 95% intervals and a text at each point."""
    points = []
    for column, text in zip(series.columns, series.texts, strict=True):
        error = _estimate(column, error_key)
        bound = _estimate(column, bound_key)
        if error and bound:
            points.append((error, bound, text))
    errors = [error.value for error, _, _ in points]
    bounds = [bound.value for _, bound, _ in points]
    axes.plot(errors, bounds, marker="o", markersize=4, **series.style)

    if len(points) > 1 and series.style["linestyle"]:
        lows = [bound.low for _, bound, _ in points]
        highs = [bound.high for _, bound, _ in points]
        colour = series.style["color"]
        axes.fill_between(errors, lows, highs, color=colour, alpha=panels.BAND_ALPHA, linewidth=0)

    # Each text stands in a corner that the line leaves free. The bound on the test error rises with
    # the error, and the bounds on the gap fall. Neighbours take opposite corners.
    rises = bound_key == RISK.name
    for number, (error, bound, text) in enumerate(points):
        is_above = number % 2 == 0
        is_left = is_above == rises
        bar_style = {"color": series.style["color"], "alpha": 0.35}
        axes.vlines(error.value, bound.low, bound.high, **bar_style)
        axes.hlines(bound.value, error.low, error.high, **bar_style)
        axes.annotate(
            setting_words(text),
            xy=(error.value, bound.value),
            xytext=(-4 if is_left else 4, 4 if is_above else -4),
            textcoords="offset points",
            ha="right" if is_left else "left",
            va="bottom" if is_above else "top",
            fontsize="small",
            parse_math=False,
        )


def _plot_plain(axes: Any, columns: list[Column], error_key: str) -> None:
    """Draw the error of each column without bounds as a vertical line, with its 95% interval."""
    for column, colour in zip(columns, itertools.cycle(panels.PLAIN_COLOURS)):
        error = _estimate(column, error_key)
        if error is None:
            continue
        axes.axvline(error.value, color=colour, linestyle="--", label=heading_words(column.name))
        if len(column.folders) > 1:
            axes.axvspan(error.low, error.high, color=colour, alpha=panels.BAND_ALPHA, linewidth=0)


def _format_axes(axes: Any, title: str, error_label: str, *, x_is_error: bool) -> None:
    """Label a panel. Unless `x_is_error`, its x axis has a key of unknown unit."""
    axes.set_title(title, fontsize="medium")
    axes.set_xlabel(error_label, parse_math=False)
    axes.margins(x=0.2)
    if x_is_error:
        axes.xaxis.set_major_formatter(panels.as_percent)
    axes.locator_params(axis="x", nbins=5)
    axes.grid(alpha=0.25)


def _scale_gap_panels(by_key: dict[str, Any], columns: list[Column]) -> None:
    """Give the panels of the bounds on the gap one y axis."""
    first, *others = by_key.values()
    first.set_ylabel("Bound on the expected gap")
    for axes in others:
        axes.sharey(first)
        axes.tick_params(labelleft=False)
    bounds = [_estimate(column, key) for column in columns for key in by_key]
    is_wide = any(bound.value > _MOST_ON_LINEAR_AXIS for bound in bounds if bound)
    panels.scale_bounds([first, *others], logarithmic=is_wide)


def _scale_risk_panel(axes: Any, error_label: str | None) -> None:
    """Scale the panel of the bound on the test error, and draw where it would equal the x axis."""
    axes.set_ylabel("Bound on the expected test error")
    panels.scale_bounds([axes], logarithmic=False)
    if error_label:
        axes.set_xlim(axes.get_xlim())  # Fix the limits, or the diagonal would widen them.
        label = f"Bound equal to the {error_label.lower()}"
        axes.axline((0, 0), (1, 1), color="0.4", linestyle=":", linewidth=1, label=label)
