"""Draws each experiment's curves over the updates, for `lightning-cmi table --figure`.

Runs with `CMIBound` get the three panels of Figure 1 of Haghifam et al. (2020): the bounds, the
incoherences and the error of the test. Runs with `LeaveOneOutBound` get a panel of the errors.
"""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_cmi._report.columns import Column
from lightning_cmi.metrics._diagnostics import GradientSizes
from lightning_cmi.metrics._leave_one_out import ERRORS, RISK
from lightning_cmi.metrics._pairs import CMI, Li, Negrea, TotalVariation

_, _TRAINING_SET_INCOHERENCE, _TWO_SAMPLE_INCOHERENCE = GradientSizes.keys
_, _, _DECISION_ERROR = CMI.keys

# Each of these maps the keys of one panel to matplotlib's format strings.
# A bound is solid, and the pathwise estimator of the same metric is dashed.
_BOUND_STYLES = {
    key.name: colour + ("-" if key.has_interval else "--")
    for metric, colour in ((Li, "C3"), (Negrea, "C1"), (CMI, "C0"), (TotalVariation, "C2"))
    for key in metric.keys
    if key.row is not None
} | {"gap": "k.-"}
_INCOHERENCE_STYLES = {_TRAINING_SET_INCOHERENCE.name: "C1-", _TWO_SAMPLE_INCOHERENCE.name: "C0-"}
_ERROR_STYLES = {key.name: style for key, style in zip(ERRORS, ("C0-", "C1-", "k--"), strict=True)}


def draw(columns: list[Column]) -> Figure:
    """Return a figure with one row of panels for each experiment."""
    rows = [
        [panel for key, panels in _PANELS.items() if key in column.places for panel in panels]
        for column in columns
    ]
    width = max(map(len, rows))
    figure = Figure(figsize=(1.6 + 3.8 * width, 3.3 * len(columns)), layout="constrained")
    grid = figure.add_gridspec(len(columns), width)
    for row, (column, panels) in enumerate(zip(columns, rows, strict=True)):
        if not any(column.curves.get(key) for key in _PANELS):
            raise ValueError(
                f"The runs of {column.name} have no curves in common, so there is nothing to draw. "
                "Log with TensorBoardLogger or CSVLogger as the first logger, and with the same "
                "`log_every_n_steps`."
            )
        for place, draw_panel in enumerate(panels):
            axes = figure.add_subplot(grid[row, place])
            draw_panel(axes, column)
            if place == 0:
                title = f"{column.name} (θ: {column.decision})" if column.decision else column.name
                axes.set_title(title, parse_math=False, loc="left", weight="bold")
    return figure


def _draw_bounds(axes: Any, column: Column) -> None:
    """The bounds on the expected gap, with the measured gap."""
    _plot(axes, column, _BOUND_STYLES)
    # A log scale would hide a measured gap that is negative.
    axes.set_yscale("symlog", linthresh=0.01, linscale=0.5)
    axes.set_ylim(bottom=min(0, 1.2 * axes.dataLim.ymin))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.axhline(1, color="grey", linewidth=0.8)  # A bound above 1 is vacuous.
    axes.set_ylabel("expected gap")
    axes.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def _draw_incoherences(axes: Any, column: Column) -> None:
    """The squared gradient differences that Negrea's bound and the CMI bound add up."""
    _plot(axes, column, _INCOHERENCE_STYLES)
    if axes.lines:
        axes.legend(fontsize="small")
    else:
        axes.text(0.5, 0.5, "not defined: the step is not separable", ha="center")
    axes.set(ylabel="mean squared norm", ylim=(0, None))


def _draw_decision_error(axes: Any, column: Column) -> None:
    """How badly the test tells a member from its twin."""
    _plot(axes, column, {_DECISION_ERROR.name: "C0-"})
    axes.set(ylabel="mean squared error of the test", ylim=(0, None))


def _draw_errors(axes: Any, column: Column) -> None:
    """The leave-one-out bound, with the members' training error and the held-out error."""
    _plot(axes, column, _ERROR_STYLES)
    axes.set(ylabel="error", ylim=(min(0, 1.2 * axes.dataLim.ymin), None))
    axes.legend(fontsize="small")


#: The panels of each callback, under a key that shows that an experiment had that callback.
_PANELS = {
    TotalVariation.keys[0].name: (_draw_bounds, _draw_incoherences, _draw_decision_error),
    RISK.name: (_draw_errors,),
}


def _plot(axes: Any, column: Column, styles: dict[str, str]) -> None:
    """Plot each key of `styles` for which the column has a curve."""
    for key, style in styles.items():
        curve = column.curves.get(key)
        if not curve:
            continue
        options = {"label": key.removeprefix("diagnostics/").replace("_", " ")}
        if len(curve) == 1 and "." not in style:  # A line through one point is invisible.
            options["marker"] = "."
        updates = [step + 1 for step in curve]  # Steps count from 0.
        axes.plot(updates, list(curve.values()), style, **options)
    axes.set_xlabel("update")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(alpha=0.25)
