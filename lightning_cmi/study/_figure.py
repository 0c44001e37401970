"""Draws a study's gap and bounds from the rows of its report, for `Report.write_figure`."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import offset_copy

from lightning_cmi.study._estimates import Row
from lightning_cmi.study._live import MAIN_LIVE_BOUNDS

#: The bounds to draw unless the user names others. All of them would crowd the figure.
_DEFAULT_BOUNDS = ("f_cmi", "ld_cmi", "binary_kl", "weighted", *MAIN_LIVE_BOUNDS)
#: Each key is drawn this many points to the right of the one before, so that equal values and
#: overlapping bars stay visible.
_KEY_SPACING = 3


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
    colours = {key: f"C{number}" for number, key in enumerate(bounds)} | {"gap": "black"}
    if against == "n":
        panels = {"Final models": [row for row in rows if row["final"]]}
    else:
        with_epoch = [row for row in rows if row["epoch"] is not None]
        panels = {f"n = {n}": [row for row in with_epoch if row["n"] == n] for n in sizes}

    figure = Figure(figsize=(2.5 + 4 * len(panels), 4), layout="constrained")
    (all_axes,) = figure.subplots(1, len(panels), squeeze=False)
    for axes, (title, panel_rows) in zip(all_axes, panels.items(), strict=True):
        for number, (key, colour) in enumerate(colours.items()):
            offset = _KEY_SPACING * (number - len(bounds) / 2)
            moved = offset_copy(axes.transData, figure, x=offset, units="points")
            key_rows = [row for row in panel_rows if row["key"] == key]
            for artist in _draw_key(axes, key_rows, against, colour):
                artist.set_transform(moved)
        _format_axes(axes, title, against, sizes)
    _add_legend(figure, colours)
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


def _draw_key(axes: Any, rows: list[Row], against: str, colour: str) -> list[Any]:
    """Draw one key's values, intervals and floors, and return the artists."""

    def entries(name: str, among: list[Row]) -> list[Any]:
        return [row[name] for row in among]

    artists = axes.plot(
        entries(against, rows), entries("value", rows), "o-", color=colour, markersize=4
    )
    with_interval = [row for row in rows if row["low"] is not None]
    if with_interval:
        places, lows, highs = (entries(name, with_interval) for name in (against, "low", "high"))
        artists.append(axes.vlines(places, lows, highs, color=colour, alpha=0.5, linewidth=2))
    with_floor = [row for row in rows if row["floor"] is not None]
    if with_floor:
        places, floors = (entries(name, with_floor) for name in (against, "floor"))
        artists += axes.plot(places, floors, linestyle=":", marker="_", color=colour)
    return artists


def _format_axes(axes: Any, title: str, against: str, sizes: list[int]) -> None:
    if against == "n":
        axes.set_xscale("log")
        axes.set_xticks(sizes, [f"{n:,}" for n in sizes])
        axes.set_xticks([], minor=True)
        axes.set_xlabel("training examples, n")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_xlabel("epoch")
    axes.set(title=title, ylabel="expected gap")
    axes.set_ylim(bottom=min(0, axes.dataLim.ymin))
    axes.grid(alpha=0.25)


def _add_legend(figure: Figure, colours: dict[str, str]) -> None:
    handles = [
        Line2D([], [], color=colour, marker="o", markersize=4, label=key)
        for key, colour in colours.items()
    ]
    handles.append(
        Line2D([], [], color="grey", linestyle=":", marker="_", label="floor (masks permuted)")
    )
    figure.legend(
        handles=handles, loc="outside right center", frameon=False, title="Bars: 95% intervals"
    )
