"""The three panels of Figure 1, in one row for each experiment."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_cmi._report.columns import Column
from lightning_cmi.metrics._diagnostics import GradientSizes
from lightning_cmi.metrics._pairs import CMI, Li, Negrea, TotalVariation

_BOUNDS = {
    key.name: colour + ("-" if key.has_interval else "--")
    for metric, colour in ((Li, "C3"), (Negrea, "C1"), (CMI, "C0"), (TotalVariation, "C2"))
    for key in metric.keys
    if key.row is not None
} | {"gap": "k.-"}
_INCOHERENCES = {key.name: style for key, style in zip(GradientSizes.keys[1:], ("C1-", "C0-"), strict=True)}


def draw(columns: list[Column]) -> Figure:
    """The bounds with the gap, the two incoherences, and the squared error of the test."""
    figure = Figure(figsize=(13, 3.3 * len(columns)), layout="constrained")
    for column, panels in zip(columns, figure.subplots(len(columns), 3, squeeze=False), strict=True):
        if not column.curves.get(TotalVariation.keys[0].name):
            raise ValueError(
                f"The runs of {column.name} have no curves in common. Log with TensorBoardLogger or CSVLogger as the "
                "first logger, and with the same `log_every_n_steps`."
            )
        bounds, incoherences, errors = panels
        _plot(bounds, column, _BOUNDS)
        bounds.set_title(f"{column.name} (θ: {column.decision})", parse_math=False, loc="left", weight="bold")
        bounds.set_yscale("symlog", linthresh=0.01, linscale=0.5)  # a measured gap can be negative
        bounds.set_ylim(bottom=min(0, 1.2 * bounds.dataLim.ymin))
        bounds.yaxis.set_major_formatter("{x:g}")
        bounds.axhline(1, color="grey", linewidth=0.8)
        bounds.set_ylabel("expected gap")
        bounds.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        if _plot(incoherences, column, _INCOHERENCES):
            incoherences.legend(fontsize="small")
        else:
            incoherences.text(0.5, 0.5, "not defined: the step is not separable", ha="center")
        incoherences.set(ylabel="mean squared norm", ylim=(0, None))
        _plot(errors, column, {CMI.keys[-1].name: "C0-"})
        errors.set(ylabel="mean squared error of the test", ylim=(0, None))
    return figure


def _plot(axes: Any, column: Column, styles: dict[str, str]) -> bool:
    keys = [key for key in styles if column.curves.get(key)]
    for key in keys:
        curve, label = column.curves[key], key.removeprefix("diagnostics/").replace("_", " ")
        lone = {"marker": "."} if len(curve) == 1 and "." not in styles[key] else {}
        axes.plot([step + 1 for step in curve], list(curve.values()), styles[key], label=label, **lone)
    axes.set_xlabel("update")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(alpha=0.25)
    return bool(keys)
