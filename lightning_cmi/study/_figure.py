"""Draws a study's gap and bounds from the rows of its report, for `Report.write_figure`."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_cmi._report import panels
from lightning_cmi.study._estimates import Row
from lightning_cmi.study._live import MAIN_LIVE_BOUNDS
from lightning_cmi.study._words import NAMES

#: The bounds to draw unless the user names others. All of them would crowd the figure.
_DEFAULT_BOUNDS = ("f_cmi", "ld_cmi", "binary_kl", "weighted", *MAIN_LIVE_BOUNDS)
#: Bounds often coincide, so each has a hollow marker of its own through which the others show.
_MARKERS = "osD^vP<>Xph*"
CAPTION = (
    "Each bound is an estimate of a bound on the expected gap. Bands and bars are 95% intervals. "
    "A dotted line is the floor of the estimate in the same colour: what it reads with the masks "
    "permuted, where there is nothing to find."
)


def draw(rows: list[Row], against: str | None, keys: Sequence[str] | None) -> Figure:
    """Return a figure with one panel against n, or with a panel for each n against the epoch.

    Args:
        rows: The rows of a `Report`.
        against: "n" or "epoch". By default "n", unless only the epoch varies.
        keys: The bounds to draw beside the gap. By default a selection.
    """
    sizes = sorted({row["n"] for row in rows})
    against = _choose_x_axis(rows, against, sizes)
    bounds = _choose_bounds(rows, keys)
    styles: dict[str, dict[str, Any]] = {
        key: {"color": f"C{number}", "marker": _MARKERS[number % len(_MARKERS)], "mfc": "none"}
        for number, key in enumerate(bounds)
    }
    styles["gap"] = {"color": "black", "marker": "o"}
    if against == "n":
        by_title = {"Final models": [row for row in rows if row["final"]]}
    else:
        with_epoch = [row for row in rows if row["epoch"] is not None]
        by_title = {
            f"{n:,} training examples": [row for row in with_epoch if row["n"] == n] for n in sizes
        }

    width = max(1.6 * panels.PANEL_WIDTH, 0.6 + panels.PANEL_WIDTH * len(by_title))
    figure = Figure(figsize=(width, 0.8 + panels.PANEL_HEIGHT), layout="constrained")
    (all_axes,) = figure.subplots(1, len(by_title), sharex=True, sharey=True, squeeze=False)
    for axes, (title, panel_rows) in zip(all_axes, by_title.items(), strict=True):
        for key, style in styles.items():
            key_rows = [row for row in panel_rows if row["key"] == key]
            _draw_key(axes, key_rows, against, style | {"label": NAMES.get(key, key)})
        _format_axes(axes, title, against, sizes)
    if any(row["floor"] is not None for row in rows if row["key"] in styles):
        all_axes[0].plot(
            [], [], color="0.4", linestyle=":", marker="_", label="Floor of an estimate"
        )
    all_axes[0].set_ylabel("Generalization gap")
    panels.scale_bounds(all_axes, logarithmic=True)
    panels.add_legend(figure)
    return figure


def _choose_x_axis(rows: list[Row], against: str | None, sizes: list[int]) -> str:
    """The entry of a row that goes on the x axis: "n" or "epoch"."""
    has_curves = not all(row["final"] for row in rows)
    if not against:
        return "epoch" if len(sizes) == 1 and has_curves else "n"
    if against not in ("n", "epoch"):
        raise ValueError(f"`against` must be 'n' or 'epoch', not {against!r}.")
    if against == "epoch" and not has_curves:
        raise ValueError(
            "Only the final models were evaluated. For curves, run the study with `every_n_epochs`."
        )
    return against


def _choose_bounds(rows: list[Row], keys: Sequence[str] | None) -> list[str]:
    """The keys to draw, without the gap, which is always drawn."""
    known = dict.fromkeys(row["key"] for row in rows)
    unknown = [key for key in keys or () if key not in known]
    if unknown:
        raise ValueError(
            f"The report has no {', '.join(unknown)}. Choose among {', '.join(known)}."
        )
    return [key for key in keys or _DEFAULT_BOUNDS if key in known and key != "gap"]


def _draw_key(axes: Any, rows: list[Row], against: str, style: dict[str, Any]) -> None:
    """Draw one key's values with their band, and its floors."""

    def entries(name: str) -> list[float]:
        return [math.nan if row[name] is None else row[name] for row in rows]

    places = entries(against)
    ends = (entries("low"), entries("high"))
    panels.plot_with_band(axes, places, entries("value"), ends, markersize=4, **style)
    if any(row["floor"] is not None for row in rows):
        axes.plot(places, entries("floor"), linestyle=":", marker="_", color=style["color"])


def _format_axes(axes: Any, title: str, against: str, sizes: list[int]) -> None:
    if against == "n":
        axes.set_xscale("log")
        axes.set_xticks(sizes, [f"{n:,}" for n in sizes])
        axes.set_xticks([], minor=True)
        axes.set_xlabel("Training examples")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.set_xlabel("Epoch")
    axes.set_title(title, fontsize="medium")
    axes.grid(alpha=0.25)
