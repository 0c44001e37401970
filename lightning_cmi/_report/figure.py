"""The curves of each experiment: the three panels of the paper's Figure 1, and the bound on the test error."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_cmi._report.columns import Column
from lightning_cmi.metrics._diagnostics import GradientSizes
from lightning_cmi.metrics._leave_one_out import ERRORS, RISK
from lightning_cmi.metrics._pairs import CMI, Li, Negrea, TotalVariation

_BOUNDS = {
    key.name: colour + ("-" if key.has_interval else "--")
    for metric, colour in ((Li, "C3"), (Negrea, "C1"), (CMI, "C0"), (TotalVariation, "C2"))
    for key in metric.keys
    if key.row is not None
} | {"gap": "k.-"}
_INCOHERENCES = {
    key.name: style for key, style in zip(GradientSizes.keys[1:], ("C1-", "C0-"), strict=True)
}
_ERRORS = {key.name: style for key, style in zip(ERRORS, ("C0-", "C1-", "k--"), strict=True)}


def draw(columns: list[Column]) -> Figure:
    """A row for each experiment: the three panels if it has CMIBound, and one if it has LeaveOneOutBound."""
    rows = [
        [panel for key, panels in _PANELS.items() if key in x.rows for panel in panels]
        for x in columns
    ]
    width = max(map(len, rows))
    figure = Figure(figsize=(1.6 + 3.8 * width, 3.3 * len(columns)), layout="constrained")
    grid = figure.add_gridspec(len(columns), width)
    for row, (column, panels) in enumerate(zip(columns, rows, strict=True)):
        if not any(column.curves.get(key) for key in _PANELS):
            raise ValueError(
                f"The runs of {column.name} have no curves in common. Log with TensorBoardLogger or CSVLogger as the "
                "first logger, and with the same `log_every_n_steps`."
            )
        for place, panel in enumerate(panels):
            panel(axes := figure.add_subplot(grid[row, place]), column)
            if place == 0:
                title = f"{column.name} (θ: {column.decision})" if column.decision else column.name
                axes.set_title(title, parse_math=False, loc="left", weight="bold")
    return figure


def _bounds(axes: Any, column: Column) -> None:
    _plot(axes, column, _BOUNDS)
    axes.set_yscale("symlog", linthresh=0.01, linscale=0.5)  # a measured gap can be negative
    axes.set_ylim(bottom=min(0, 1.2 * axes.dataLim.ymin))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_ylabel("expected gap")
    axes.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _incoherences(axes: Any, column: Column) -> None:
    if _plot(axes, column, _INCOHERENCES):
        axes.legend(fontsize="small")
    else:
        axes.text(0.5, 0.5, "not defined: the step is not separable", ha="center")
    axes.set(ylabel="mean squared norm", ylim=(0, None))


def _decision_error(axes: Any, column: Column) -> None:
    _plot(axes, column, {CMI.keys[-1].name: "C0-"})
    axes.set(ylabel="mean squared error of the test", ylim=(0, None))


def _errors(axes: Any, column: Column) -> None:
    _plot(axes, column, _ERRORS)
    axes.set(ylabel="error", ylim=(min(0, 1.2 * axes.dataLim.ymin), None))
    axes.legend(fontsize="small")


#: The panels that an experiment gets if it has a key.
_PANELS = {
    TotalVariation.keys[0].name: (_bounds, _incoherences, _decision_error),
    RISK.name: (_errors,),
}


def _plot(axes: Any, column: Column, styles: dict[str, str]) -> bool:
    keys = [key for key in styles if column.curves.get(key)]
    for key in keys:
        curve, label = column.curves[key], key.removeprefix("diagnostics/").replace("_", " ")
        lone = {"marker": "."} if len(curve) == 1 and "." not in styles[key] else {}
        axes.plot(
            [step + 1 for step in curve], list(curve.values()), styles[key], label=label, **lone
        )
    axes.set_xlabel("update")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(alpha=0.25)
    return bool(keys)
