"""The figure of each bound against the error, over the noise levels."""

from typing import Any

from matplotlib.figure import Figure

from lightning_cmi._report.columns import Column
from lightning_cmi._report.pooling import Estimate
from lightning_cmi._report.settings import UNKNOWN, is_noise, label, partition, telling_names
from lightning_cmi.metrics._leave_one_out import ERRORS, RISK
from lightning_cmi.metrics._pairs import CMI, TotalVariation

_GAP = "bound on the expected gap"
_BOUNDS = {
    TotalVariation.keys[0].name: _GAP,
    CMI.keys[0].name: _GAP,
    RISK.name: "bound on the expected test error",
}
_HELD_OUT = {"error/test": "test error", ERRORS[2].name: "held-out error"}
_TRAINING = {"error/train": "training error", ERRORS[1].name: "members' training error"}


def draw(columns: list[Column], keys: list[str] | None = None) -> Figure:
    """A panel for each bound, or for those among ``keys``. A line joins the columns that differ only in their noise."""
    errors = _HELD_OUT | {key: key for key in columns[0].logged} | _TRAINING
    error = next((key for key in errors if all(_cell(column, key) for column in columns)), None)
    if error is None:
        raise ValueError(
            "The figure needs an error for every column. Log `error/test`, or name your own key with `--test_error`."
        )
    bounds = [
        key
        for key in _BOUNDS
        if key in (keys or _BOUNDS) and any(_cell(column, key) for column in columns)
    ]
    if not bounds:
        raise ValueError(
            f"The figure draws {', '.join(_BOUNDS)}. Name one that the runs have in `--only`."
        )
    settings = [column.settings for column in columns]
    names = telling_names(settings)
    noises, others = (
        [name for name in names if is_noise(name)],
        [name for name in names if not is_noise(name)],
    )
    figure = Figure(figsize=(0.4 + 3.7 * len(bounds), 3.9), layout="constrained")
    panels = figure.subplots(1, len(bounds), squeeze=False)[0]
    for number, part in enumerate(partition(settings, others)):
        series = [columns[k] for k in part]
        levels = [[_level(column.settings.get(name)) for name in noises] for column in series]
        is_sweep = (
            UNKNOWN not in series[0].settings
            and len(set(map(tuple, levels))) == len(series)
            and bool(noises)
        )
        series = [
            column
            for _, column in sorted(zip(levels, series, strict=True), key=lambda pair: pair[0])
        ]
        texts = [
            label(x.settings, noises).partition("=")[2] if is_sweep else x.name for x in series
        ]
        style = {
            "color": f"C{number}",
            "linestyle": "-" if is_sweep else "",
            "label": label(series[0].settings, others),
        }
        for axes, key in zip(panels, bounds, strict=True):
            _plot(
                axes,
                [
                    (_cell(x, error), _cell(x, key), text)
                    for x, text in zip(series, texts, strict=True)
                ],
                style,
                key == RISK.name,
            )
    for axes, key in zip(panels, bounds, strict=True):
        _finish(axes, key, errors[error], is_error=error not in columns[0].logged)
    named = f"Each point is marked with its {' or '.join(noises)}. " if noises else ""
    figure.supxlabel(f"{named}Bars: 95% intervals.", fontsize="small", parse_math=False)
    if others:
        lines = {
            line.get_color(): line
            for axes in panels
            for line in axes.lines
            if line.get_marker() == "o"
        }
        labels = [line.get_label() for line in lines.values()]
        legend = figure.legend(
            lines.values(), labels, loc="outside upper center", frameon=False, fontsize="small"
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _cell(column: Column, key: str) -> Estimate | None:
    """Under the run's own decision function, which comes first."""
    return next((cell for (name, _), cell in column.cells.items() if name == key), None)


def _level(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (0, str(value))


def _plot(axes: Any, points: list[Any], style: dict[str, str], rises: bool) -> None:
    """Each text stands above its point, on the side that the line leaves free."""
    offset, side = ((-4, 4), "right") if rises else ((4, 4), "left")
    points = [(x, y, text) for x, y, text in points if y]
    axes.plot(
        [x.value for x, _, _ in points],
        [y.value for _, y, _ in points],
        marker="o",
        markersize=4,
        **style,
    )
    for x, y, text in points:
        axes.plot(
            [x.value] * 2,
            [y.low, y.high],
            [x.low, x.high],
            [y.value] * 2,
            color=style["color"],
            alpha=0.35,
        )
        axes.annotate(
            text,
            (x.value, y.value),
            offset,
            textcoords="offset points",
            ha=side,
            fontsize="small",
            parse_math=False,
        )


def _finish(axes: Any, key: str, error: str, is_error: bool) -> None:
    axes.set(title=key, ylabel=_BOUNDS[key])
    axes.set_xlabel(error, parse_math=False)
    axes.margins(x=0.1)
    axes.set_xlim(axes.get_xlim())
    axes.set_ylim(min(0, axes.dataLim.ymin), 1.1 * axes.dataLim.ymax)
    if key == RISK.name and is_error:
        axes.axline((0, 0), (1, 1), color="grey", linestyle=":", linewidth=1, label=f"= {error}")
        axes.legend(handles=axes.lines[-1:], fontsize="small", frameon=False)
    for axis in [axes.yaxis, *[axes.xaxis] * is_error]:
        axis.set_major_formatter(lambda value, _: f"{100 * value:.4g}%")
    axes.locator_params(nbins=6)
    axes.grid(alpha=0.25)
