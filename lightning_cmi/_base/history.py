"""The values that a callback has reported so far, kept in bounded space for its ``plot()``.

The ``Dashboard`` adds each report to the callback's ``History``, and the callback stores the
history beside its sums. No logged value is ever computed from it.
"""

from array import array
from collections.abc import Mapping
from typing import Any

import torch

#: A run's updates are split into at most so many periods of equal length.
MAX_PERIODS = 256


class Curve:
    """One key's values over the updates, thinned evenly.

    It keeps its first point, and the last point of each period. A period is one update at first,
    and doubles in length whenever the run outgrows ``MAX_PERIODS`` of them. The points that are
    kept are exactly as they were reported: nothing is averaged.

    Attributes:
        updates: For each point, how many updates the run had made, in rising order.
        values: The key's value at each point.
    """

    def __init__(self) -> None:
        # Unlike a list, an array holds no Python object for each point.
        self.updates = array("q")
        self.values = array("d")

    def add(self, updates: int, value: float) -> None:
        """Add a point that comes after all the others."""
        period = _period_length(updates)
        if self.updates and period > _period_length(self.updates[-1]):
            earlier_points = list(zip(self.updates, self.values, strict=True))
            del self.updates[:], self.values[:]
            for point in earlier_points:
                self._put(*point, period=period)
        self._put(updates, value, period=period)

    def drop_from(self, updates: int) -> None:
        """Drop the points from so many updates on."""
        while self.updates and self.updates[-1] >= updates:
            del self.updates[-1], self.values[-1]

    def _put(self, updates: int, value: float, *, period: int) -> None:
        """Append a point, in the place of any earlier one of its period but the very first."""
        if len(self.updates) > 1:
            is_same_period = (self.updates[-1] - 1) // period == (updates - 1) // period
            if is_same_period:
                del self.updates[-1], self.values[-1]
        self.updates.append(updates)
        self.values.append(value)


class History:
    """The curve of each key that a run has reported.

    Each curve is thinned by itself, so that a key which is seldom reported keeps its few points.

    Attributes:
        curves: The curve of each key. None of them is empty.
        trivial_error: The error that a model reaches without reading its input, if that is known.
            A bound on the error is vacuous from there on.
    """

    def __init__(self) -> None:
        self.curves: dict[str, Curve] = {}
        self.trivial_error: float | None = None

    def add(self, updates: int, values: Mapping[str, float]) -> None:
        """Add the report after so many updates. It replaces an earlier report of the same step."""
        for key, curve in list(self.curves.items()):
            curve.drop_from(updates)
            if not curve.updates:
                del self.curves[key]
        for key, value in values.items():
            self.curves.setdefault(key, Curve()).add(updates, value)

    def as_stored(self) -> dict[str, Any]:
        """The entry ``history`` of a callback's state.

        Each of its ``curves`` is a float64 tensor, (2, points), with the updates in its first row.
        """
        curves = {
            key: torch.tensor([curve.updates, curve.values], dtype=torch.float64, device="cpu")
            for key, curve in self.curves.items()
        }
        return {"curves": curves, "trivial_error": self.trivial_error}

    def load(self, stored: Mapping[str, Any]) -> None:
        """Replace the content by what ``as_stored`` gave. Its tensors may have become lists."""
        self.trivial_error = stored["trivial_error"]
        self.curves = {}
        for key, rows in stored["curves"].items():
            curve = self.curves[key] = Curve()
            all_updates, values = torch.as_tensor(rows, dtype=torch.float64).tolist()
            for updates, value in zip(all_updates, values, strict=True):
                curve.add(int(updates), value)


def _period_length(updates: int) -> int:
    """The least power of two that splits so many updates into at most ``MAX_PERIODS`` periods."""
    return 1 << (max(updates - 1, 0) // MAX_PERIODS).bit_length()
