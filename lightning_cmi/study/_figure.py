"""The figure of a study's bounds and gap."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import offset_copy

from lightning_cmi.study._estimates import Row

SELECTION = ("f_cmi", "ld_cmi", "binary_kl", "weighted", "bound/cmi", "bound/tv")


def draw(rows: list[Row], against: str | None, keys: Sequence[str] | None) -> Figure:
    """One panel against n, or one panel for each n against the epoch."""
    sizes = sorted({row["n"] for row in rows})
    has_curves = not all(row["final"] for row in rows)
    against = against or ("epoch" if len(sizes) == 1 and has_curves else "n")
    if against not in ("n", "epoch"):
        raise ValueError(f"`against` must be 'n' or 'epoch', not {against!r}.")
    if against == "epoch" and not has_curves:
        raise ValueError(
            "Only the final models were evaluated. For curves, run the study with `every_n_epochs`."
        )
    known = list(dict.fromkeys(row["key"] for row in rows))
    if unknown := [key for key in keys or () if key not in known]:
        raise ValueError(
            f"The report has no {', '.join(unknown)}. Choose among {', '.join(known)}."
        )
    bounds = [key for key in keys or SELECTION if key in known and key != "gap"]
    colours = {**{key: f"C{i}" for i, key in enumerate(bounds)}, "gap": "black"}

    if against == "n":
        panels = {"Final models": [row for row in rows if row["final"]]}
    else:
        panels = {
            f"n = {n}": [row for row in rows if row["n"] == n and row["epoch"] is not None]
            for n in sizes
        }
    figure = Figure(figsize=(2.5 + 4 * len(panels), 4), layout="constrained")
    for axes, (title, panel) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for i, (key, colour) in enumerate(colours.items()):
            # Each key stands a little aside, so that equal values and overlapping bars stay visible.
            aside = offset_copy(axes.transData, figure, x=3 * (i - len(bounds) / 2), units="points")
            for artist in _draw_key(
                axes, [row for row in panel if row["key"] == key], against, colour
            ):
                artist.set_transform(aside)
        if against == "n":
            axes.set_xscale("log")
            axes.set_xticks(sizes, [f"{n:,}" for n in sizes])
            axes.set_xticks([], minor=True)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(
            title=title,
            xlabel="training examples, n" if against == "n" else "epoch",
            ylabel="expected gap",
        )
        axes.set_ylim(bottom=min(0, axes.dataLim.ymin))
        axes.grid(alpha=0.25)
    legend = [
        Line2D([], [], color=colour, marker="o", markersize=4, label=key)
        for key, colour in colours.items()
    ]
    legend.append(
        Line2D([], [], color="grey", linestyle=":", marker="_", label="floor (masks permuted)")
    )
    figure.legend(
        handles=legend, loc="outside right center", frameon=False, title="Bars: 95% intervals"
    )
    return figure


def _draw_key(axes: Any, rows: list[Row], against: str, colour: str) -> list[Any]:
    drawn = axes.plot(
        [row[against] for row in rows],
        [row["value"] for row in rows],
        "o-",
        color=colour,
        markersize=4,
    )
    if spans := [(row[against], row["low"], row["high"]) for row in rows if row["low"] is not None]:
        drawn.append(axes.vlines(*zip(*spans, strict=True), color=colour, alpha=0.5, linewidth=2))
    if floors := [(row[against], row["floor"]) for row in rows if row["floor"] is not None]:
        drawn += axes.plot(*zip(*floors, strict=True), linestyle=":", marker="_", color=colour)
    return drawn
