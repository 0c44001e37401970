"""Draws each bound against the error, over the noise levels, for `lightning-cmi table --tradeoff`.

Each column of the table is one point. The columns that differ only in their noise form a *series*,
which has one colour and is joined by a line.
"""

from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from lightning_cmi._report.columns import Column
from lightning_cmi._report.pooling import Estimate
from lightning_cmi._report.settings import UNKNOWN, distinguishing_names, is_noise, label, partition
from lightning_cmi.metrics._leave_one_out import ERRORS, RISK
from lightning_cmi.metrics._pairs import CMI, TotalVariation

_, _MEMBERS_ERROR, _HELD_OUT_ERROR = ERRORS
#: The keys that get a panel, each with the label of its y axis.
_BOUNDS = {
    TotalVariation.keys[0].name: "bound on the expected gap",
    CMI.keys[0].name: "bound on the expected gap",
    RISK.name: "bound on the expected test error",
}
#: The keys that the x axis can show, each with its label.
_TEST_ERRORS = {"error/test": "test error", _HELD_OUT_ERROR.name: "held-out error"}
_TRAINING_ERRORS = {"error/train": "training error", _MEMBERS_ERROR.name: "members' training error"}
_POINT_MARKER = "o"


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
    settings = [column.settings for column in columns]
    names = distinguishing_names(settings)
    noise_names = [name for name in names if is_noise(name)]
    other_names = [name for name in names if not is_noise(name)]
    all_series = [
        _series([columns[index] for index in part], noise_names, other_names, colour=f"C{number}")
        for number, part in enumerate(partition(settings, other_names))
    ]

    figure = Figure(figsize=(0.4 + 3.7 * len(bound_keys), 3.9), layout="constrained")
    (panels,) = figure.subplots(1, len(bound_keys), squeeze=False)
    is_own_key = error_key in columns[0].own_keys
    for axes, bound_key in zip(panels, bound_keys, strict=True):
        for series in all_series:
            _plot_series(axes, series, error_key, bound_key)
        _format_axes(axes, bound_key, error_label, x_is_error=not is_own_key)

    caption = "Bars: 95% intervals."
    if noise_names:
        caption = f"Each point is marked with its {' or '.join(noise_names)}. {caption}"
    figure.supxlabel(caption, fontsize="small", parse_math=False)
    if other_names:
        _add_legend(figure)
    return figure


def _choose_error(columns: list[Column]) -> tuple[str, str]:
    """The key and the label of the x axis.

    It is the first that all columns have of: a test error, a key of the user's, a training error.
    """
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
    style = {"color": colour, "label": label(columns[0].settings, other_names)}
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
    axes.plot(errors, bounds, marker=_POINT_MARKER, markersize=4, **series.style)

    # Each text stands above its point, on the side that the line leaves free. The bound on the
    # test error rises with the error, and the bounds on the gap fall.
    rises = bound_key == RISK.name
    for error, bound, text in points:
        bar_style = {"color": series.style["color"], "alpha": 0.35}
        axes.plot([error.value, error.value], [bound.low, bound.high], **bar_style)
        axes.plot([error.low, error.high], [bound.value, bound.value], **bar_style)
        axes.annotate(
            text,
            xy=(error.value, bound.value),
            xytext=(-4, 4) if rises else (4, 4),
            textcoords="offset points",
            ha="right" if rises else "left",
            fontsize="small",
            parse_math=False,
        )


def _format_axes(axes: Any, bound_key: str, error_label: str, *, x_is_error: bool) -> None:
    """Label and scale a panel. Unless `x_is_error`, its x axis has a key of unknown unit."""
    axes.set(title=bound_key, ylabel=_BOUNDS[bound_key])
    axes.set_xlabel(error_label, parse_math=False)
    axes.margins(x=0.1)
    axes.set_xlim(axes.get_xlim())  # Fix the limits, or the diagonal would widen them.
    axes.set_ylim(min(0, axes.dataLim.ymin), 1.1 * axes.dataLim.ymax)
    if bound_key == RISK.name and x_is_error:
        diagonal = axes.axline(
            (0, 0), (1, 1), color="grey", linestyle=":", linewidth=1, label=f"= {error_label}"
        )
        axes.legend(handles=[diagonal], fontsize="small", frameon=False)
    axes.yaxis.set_major_formatter(_as_percent)
    if x_is_error:
        axes.xaxis.set_major_formatter(_as_percent)
    axes.locator_params(nbins=6)
    axes.grid(alpha=0.25)


def _as_percent(value: float, _tick_position: int) -> str:
    return f"{100 * value:.4g}%"


def _add_legend(figure: Figure) -> None:
    """Add a legend above the panels, with one entry for each series."""
    lines = [line for axes in figure.axes for line in axes.lines]
    by_colour = {line.get_color(): line for line in lines if line.get_marker() == _POINT_MARKER}
    handles = list(by_colour.values())
    labels = [str(line.get_label()) for line in handles]
    legend = figure.legend(
        handles, labels, loc="outside upper center", frameon=False, fontsize="small"
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # A "$" in the user's settings starts no formula.
