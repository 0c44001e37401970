"""What the figures of runs and of studies have in common: curves with bands, axes and legends.

A figure goes into a paper as it is. So it has words and no keys, and no caption of its own.
"""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lightning_cmi._report.words import VACUOUS

#: The width and the height of one panel, in inches.
PANEL_WIDTH = 3.1
PANEL_HEIGHT = 2.5
BAND_ALPHA = 0.16
#: The colours of the runs without a callback, which the bounds' own colours leave free.
PLAIN_COLOURS = ("C4", "C5", "C6", "C8", "C9")
#: The logarithmic axis is linear below this value, so that it can show a gap of 0 or less.
_LINEAR_BELOW = 0.01
#: A band may stretch a linear axis to so many times the highest value.
_STRETCH = 3
#: The width of a legend's entry, in inches: its sample line, and each letter.
_SAMPLE_WIDTH = 0.6
_LETTER_WIDTH = 0.065


def plot_with_band(
    axes: Any,
    places: Sequence[float],
    values: Sequence[float],
    ends: tuple[Sequence[float], Sequence[float]],
    **style: Any,
) -> None:
    """Plot values with a band between the low and the high `ends`, which may be NaN.

    A single value gets a marker and a bar, since a line and a band would be invisible.
    """
    if len(places) == 1:
        axes.plot(places, values, **{"marker": "o", "markersize": 4, **style})
        axes.vlines(places, *ends, color=style["color"], alpha=2 * BAND_ALPHA, linewidth=4)
    else:
        axes.plot(places, values, **style)
        axes.fill_between(places, *ends, color=style["color"], alpha=BAND_ALPHA, linewidth=0)


def scale_bounds(panels: Sequence[Any], *, logarithmic: bool) -> None:
    """Give panels one y axis in percent, with the line at which a bound is vacuous.

    Call it after plotting. The limits follow the lines, so that one wide band cannot flatten them.

    Args:
        panels: The axes, which share their y axis.
        logarithmic: Whether the axis is logarithmic above 1%. It then always reaches that line. A
            linear axis leaves the line out if all values lie far below it.
    """
    values = [
        float(value)
        for axes in panels
        for line in axes.lines
        if line.get_transform() is axes.transData  # not a line across the whole panel
        for value in line.get_ydata()
        if math.isfinite(value)
    ]
    least, most = min(values, default=0), max(values, default=0)
    if logarithmic:
        bottom = least / 2 if least > 2 * _LINEAR_BELOW else min(0, 1.5 * least)
        top = 1.8 * max(most, VACUOUS)
    else:
        bottom = min(0, 1.2 * least)
        with_bands = max(axes.dataLim.ymax for axes in panels)
        top = 1.12 * max(most, min(with_bands, _STRETCH * most), _LINEAR_BELOW)
        if most > VACUOUS / 2:
            top = max(top, 1.12 * VACUOUS)
    for axes in panels:
        if logarithmic:
            axes.set_yscale("symlog", linthresh=_LINEAR_BELOW, linscale=0.5, subs=range(2, 10))
        axes.set_ylim(bottom, top)
        axes.yaxis.set_major_formatter(as_percent)
        if top > VACUOUS:
            axes.axhspan(VACUOUS, top, color="0.93", linewidth=0, zorder=0)
            axes.axhline(VACUOUS, color="0.4", linewidth=0.9, label="Vacuous from 100%")


def as_percent(value: float, _tick_position: int) -> str:
    """Format a tick."""
    return f"{100 * value:,.6g}%".replace("-", "\N{MINUS SIGN}")


def add_legend(figure: Figure) -> None:
    """Add one legend below all panels, with each labelled line once, and make room for it."""
    lines: dict[str, Line2D] = {}
    for axes in figure.axes:
        for line in axes.lines:
            label = str(line.get_label())
            if not label.startswith("_child"):  # matplotlib's name for a line without a label
                lines.setdefault(label, line)
    if not lines:
        return
    width, height = figure.get_size_inches()
    entry_width = _SAMPLE_WIDTH + _LETTER_WIDTH * max(map(len, lines))
    num_columns = max(1, min(len(lines), int(width / entry_width)))
    num_rows = math.ceil(len(lines) / num_columns)
    figure.set_size_inches(max(width, entry_width), height + 0.1 + 0.2 * num_rows)
    legend = figure.legend(
        list(lines.values()),
        [" "] * len(lines),
        loc="outside lower center",
        ncols=num_columns,
        frameon=False,
        fontsize="small",
    )
    # Set like this, a user's heading may start with "_", and a "$" in it starts no formula.
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set(text=label, parse_math=False)
