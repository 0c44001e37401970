"""Which of a run's numbers are drawn, in which groups, and under which names.

``panels`` sorts a callback's keys into groups that share a unit. The callback's ``plot()`` draws
each group on one pair of axes. TensorBoard gets a chart for each number instead, from
``tensorboard_layout``: it gives all curves of one run the same colour, and folds its legend away,
so only a chart's title can say what a curve is.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from lightning_cmi.metrics._collection import RunMetrics
from lightning_cmi.metrics._keyed import Key, interval_keys
from lightning_cmi.metrics._leave_one_out import ERRORS, RISK


class Line(NamedTuple):
    """One number that is drawn.

    Attributes:
        key: The key that it is logged under.
        words: Its name for a reader.
        has_band: Whether its 95% interval is drawn around it.
        is_baseline: Whether it is an earlier bound, which is shown only for comparison.
    """

    key: str
    words: str
    has_band: bool = False
    is_baseline: bool = False


class Panel(NamedTuple):
    """A group of numbers with one unit.

    Attributes:
        title: What the numbers are.
        quantity: The label of the vertical axis.
        names: The words for each key that belongs here, with the most important key first.
    """

    title: str
    quantity: str
    names: dict[str, str]


CERTIFICATE = Panel(
    "Certificate for the error of this model",
    "Error",
    {"certificate/risk": "Certified error", "certificate/train": "Training error"},
)
TEST_ERROR = Panel(
    "Estimated bound on the expected test error",
    "Error",
    {
        "risk/bound": "Leave-one-out bound",
        "risk/train": "Training error of the followed examples",
        "risk/held_out": "Held-out error",
    },
)
#: Any other key that starts with ``bound/`` joins this panel too.
GAP = Panel(
    "Estimated bounds on the expected generalization gap",
    "Bound on test error − training error",
    {
        "bound/tv": "Total variation bound",
        "bound/cmi": "CMI bound",
        "bound/negrea": "Baseline of Negrea et al.",
        "bound/li": "Baseline of Li et al.",
        "bound/dispersion": "Dispersion bound",
        "bound/domain_adaptation": "Domain adaptation bound",
    },
)
INFORMATION = Panel(
    "Information that the certificate pays for",
    "Nats per training example",
    {"certificate/information": "Information per example"},
)
DISPERSION = Panel(
    "Gradient dispersion (a diagnostic)",
    "Squared distance of gradients",
    {"diagnostics/gradient_dispersion": "Gradient dispersion"},
)
#: All panels, with the most important first.
_PANELS = (CERTIFICATE, TEST_ERROR, GAP, INFORMATION, DISPERSION)
#: The key under which users may log the gap that they measure.
_MEASURED_GAP = "gap"


def panels(declared: Sequence[Key], names: Iterable[str]) -> list[tuple[Panel, list[Line]]]:
    """The panels that some keys fill, each with its lines.

    Args:
        declared: The keys of the built-in metrics.
        names: More names of values, among which are those of the user's own metrics.
    """
    keys = {key.name: key for key in declared}
    if RISK.name in keys:  # the held-out error is declared only while it has a value
        keys |= {key.name: key for key in ERRORS}
    lines = {
        panel.title: [
            _line(keys[name], words) for name, words in panel.names.items() if name in keys
        ]
        for panel in _PANELS
    }
    for name in sorted({*keys, *names} - GAP.names.keys()):
        if _is_gap_bound(name):
            key = keys.get(name)
            own_line = Line(name, f"Your bound “{name.removeprefix('bound/')}”")
            lines[GAP.title].append(_line(key, key.label) if key else own_line)
    return [(panel, lines[panel.title]) for panel in _PANELS if lines[panel.title]]


def tensorboard_layout(collections: Sequence[RunMetrics]) -> dict[str, dict[str, Any]]:
    """The argument of ``add_custom_scalars``: a category for each panel, a chart for each line."""
    declared = [key for metrics in collections for key in metrics.declared]
    layout = {}
    for panel, lines in panels(declared, names=()):
        if panel is GAP:
            lines.append(Line(_MEASURED_GAP, "Measured gap, if you log it"))
        layout[panel.title] = tensorboard_category(lines)

    names = {name for metrics in collections for name in metrics.names}
    own_bounds = sorted(filter(_is_gap_bound, names - {key.name for key in declared}))
    if own_bounds:
        # A user's metric may compute a dict. Only a "Multiline" chart takes a pattern for its keys.
        layout["Your own bounds"] = {
            name: ["Multiline", [f"{re.escape(name)}(/|$)"]] for name in own_bounds
        }
    return layout


def tensorboard_category(lines: Sequence[Line]) -> dict[str, Any]:
    """One category of TensorBoard's layout, which shows a chart for each line, in their order."""
    # TensorBoard shows the "Margin" charts of a category from the last to the first.
    return dict(_chart(line) for line in reversed(lines))


def _is_gap_bound(name: str) -> bool:
    return name.startswith("bound/")


def _line(key: Key, words: str) -> Line:
    has_band = key.has_interval and not key.needs_runs
    return Line(key.name, words, has_band=has_band, is_baseline=key.needs_runs)


def _chart(line: Line) -> tuple[str, list[Any]]:
    """The title and the content of one line's chart in TensorBoard."""
    if line.has_band:
        title = f"{line.words}, with 95% interval ({line.key})"
        return title, ["Margin", [line.key, *interval_keys(line.key)]]
    # This is a band of no width. TensorBoard smooths a "Multiline" chart by default, which makes a
    # rising bound read too low, but it never smooths a "Margin" chart.
    return f"{line.words} ({line.key})", ["Margin", [line.key] * 3]
