"""Draws a callback's ``History`` with matplotlib, for the callback's ``plot()``.

``charts.py`` says which numbers share a panel, and what they are called. Matplotlib is an extra, so
it is imported only once something is to be drawn.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_cmi._base.history import Curve, History
from lightning_cmi._lightning import charts
from lightning_cmi._lightning.charts import Line, Panel
from lightning_cmi._lightning.table import FEW_UPDATES
from lightning_cmi.metrics._keyed import interval_keys

#: The width and the height of one panel, in inches.
_PANEL_SIZE = (6.0, 4.2)
#: Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
#: A curve with at most so many points shows each as a dot. A line through one point is invisible.
_FEW_POINTS = 12
#: A baseline or the vacuous level may stretch the vertical axis to so many times the other curves'
#: height. Beyond that they would flatten the curves that matter.
_STRETCH = 2.0


class _Band(NamedTuple):
    """The ends of a curve's 95% interval, at some of its points. All three have shape (points,)."""

    updates: np.ndarray
    low: np.ndarray
    high: np.ndarray


def draw(
    history: History, panels: Sequence[tuple[Panel, list[Line]]], ax: Any = None
) -> tuple[Any, Any]:
    """Draw the panels, and return the figure and the axes. See the callbacks' ``plot``."""
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            "`plot()` needs matplotlib. Install lightning-cmi with its extra `plot`, or run "
            "`pip install matplotlib`."
        ) from error

    if ax is None:
        width, height = _PANEL_SIZE
        _, ax = plt.subplots(
            ncols=len(panels), figsize=(width * len(panels), height), layout="constrained"
        )
    all_axes = list(np.ravel(ax))
    are_axes = all(isinstance(axes, plt.Axes) for axes in all_axes)
    if not are_axes or not 1 <= len(all_axes) <= len(panels):
        raise ValueError(
            "`ax` must be one matplotlib Axes, or a list with at most one Axes for each panel. "
            f"This run has {len(panels)} panel(s)."
        )
    last_update = max((curve.updates[-1] for curve in history.curves.values()), default=0)
    for axes, (panel, lines) in zip(all_axes, panels, strict=False):
        _draw_panel(axes, panel, lines, history)
        axes.set_xlim(0, 1.03 * max(last_update, 1))
    return all_axes[0].figure, ax


def _draw_panel(axes: Any, panel: Panel, lines: Sequence[Line], history: History) -> None:
    """Draw one panel's curves, its two kinds of marking line, and its legend."""
    from matplotlib.ticker import MaxNLocator

    axes.set(title=panel.title, xlabel="Updates", ylabel=panel.quantity)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.25)
    drawn = [line for line in lines if line.key in history.curves]
    if not drawn:
        axes.text(0.5, 0.5, "No value yet", ha="center", transform=axes.transAxes)
        return

    vacuous_level, vacuous_words = _vacuous_line(panel, history)
    bottom, top = _vertical_range(drawn, history, vacuous_level)
    for line in drawn:
        if np.isfinite(history.curves[line.key].values).any():
            _draw_line(axes, line, history, rank=lines.index(line), top=top)
    if vacuous_level <= top:
        axes.axhline(vacuous_level, color="0.35", linestyle=":", label=vacuous_words)
    diverged_at = _first_nan(history.curves[drawn[0].key])
    if diverged_at is not None:
        axes.axvline(diverged_at, color="0.35", linestyle="-.", label="Training diverged")
    axes.set_ylim(bottom, top)

    has_several_entries = len(axes.get_legend_handles_labels()[1]) > 1
    if has_several_entries or len(panel.names) > 1:
        # Below the axes, it can hide no curve.
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.15)}
        legend = axes.legend(**place, ncols=2, frameon=False, fontsize="small")
        for text in legend.get_texts():
            text.set_parse_math(False)  # the key of a user's metric may hold a dollar sign


def _draw_line(axes: Any, line: Line, history: History, *, rank: int, top: float) -> None:
    """Draw one curve with any band. If it ends above ``top``, its label says where.

    ``rank`` is the line's place in its panel. It sets the colour, and the first line lies on top.
    """
    colour = _COLOURS[rank % len(_COLOURS)]
    curve = history.curves[line.key]
    num_finite = np.isfinite(curve.values).sum()
    band = _band(line, history)
    label = line.words
    if band:
        label += ", with 95% interval"
    if top < curve.values[-1] < math.inf:
        label += f" (ends at {curve.values[-1]:.3g})"
    axes.plot(
        curve.updates,
        curve.values,
        color=colour,
        label=label,
        linestyle="--" if line.is_baseline else "-",
        marker="o" if num_finite <= _FEW_POINTS else "",
        markersize=4,
        zorder=3 if rank == 0 else 2,
    )
    if not band:
        return
    if len(band.updates) == 1:  # a band would have no width
        axes.vlines(band.updates, band.low, band.high, color=colour, alpha=0.3, linewidth=6)
    else:
        axes.fill_between(band.updates, band.low, band.high, color=colour, alpha=0.18, linewidth=0)


def _band(line: Line, history: History) -> _Band | None:
    """A line's interval wherever the closing table would state it, or None if that is nowhere."""
    low, high = (history.curves.get(key) for key in interval_keys(line.key))
    if not line.has_band or low is None or high is None or low.updates != high.updates:
        return None
    whole = _Band(np.array(low.updates), np.array(low.values), np.array(high.values))
    is_shown = (whole.updates >= FEW_UPDATES) & np.isfinite(whole.low) & np.isfinite(whole.high)
    if not is_shown.any():
        return None
    return _Band(*(column[is_shown] for column in whole))


def _vacuous_line(panel: Panel, history: History) -> tuple[float, str]:
    """The level from which a panel's bounds say nothing, and the label of that line."""
    if panel in (charts.INFORMATION, charts.DISPERSION):  # these hold no bounds
        return math.inf, ""
    if panel is not charts.GAP and history.trivial_error is not None:
        return history.trivial_error, "Vacuous above: a constant does as well"
    return 1.0, "Vacuous above this line"


def _vertical_range(
    lines: Sequence[Line], history: History, vacuous_level: float
) -> tuple[float, float]:
    """The ends of the vertical axis. It holds 0, and all of every curve but the baselines."""
    needed = [0.0]
    wanted = [vacuous_level]
    for line in lines:
        values = list(filter(math.isfinite, history.curves[line.key].values))
        if line.is_baseline:
            wanted.append(max(values, default=0.0))
        else:
            needed += values
        if band := _band(line, history):
            needed += [band.low.min(), band.high.max()]
    bottom = min(needed)
    top = max(needed)
    if bottom == top:  # all values are 0 or NaN
        return 0.0, 1.05
    top = max([top, *(value for value in wanted if value <= _STRETCH * top)])
    margin = 0.05 * (top - bottom)
    return (bottom - margin if bottom < 0 else 0.0), top + margin


def _first_nan(curve: Curve) -> int | None:
    """The number of updates at which a curve is first NaN, which means that training diverged."""
    points = zip(curve.updates, curve.values, strict=True)
    return next((updates for updates, value in points if math.isnan(value)), None)
