"""A few numbers that summarise an example, to tell later whether it has changed beyond rounding.

``augmentation`` keeps a sketch of each followed example instead of a copy. A hash would not do,
because a loader's worker may round differently than the main process.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from lightning_cmi._data.contents import leaves

#: Tolerances, relative to the norm of a leaf. Floats may have been computed in float32. Other
#: values are exact, so only the float64 rounding of the projection itself is allowed for.
_FLOAT_RTOL = 1e-5
_EXACT_RTOL = 1e-12


class Sketch(NamedTuple):
    """The summary of one example.

    Attributes:
        projections: (leaves,). Each leaf's inner product with a fixed random direction.
        tolerances: (leaves,). How far rounding alone may move each projection.
    """

    projections: np.ndarray
    tolerances: np.ndarray

    @classmethod
    def of(cls, example: Any) -> "Sketch":
        """Summarise an example."""
        projections = []
        tolerances = []
        for leaf in leaves(example, slots=True):
            values = _as_floats(leaf)  # (values,)
            squared_norm = np.einsum("i,i", values, values)
            if not math.isfinite(squared_norm):
                values = np.nan_to_num(values, posinf=1.0, neginf=-1.0)
                squared_norm = np.einsum("i,i", values, values)
            direction = _direction(len(values).bit_length())[: len(values)]
            projections.append(np.einsum("i,i", values, direction))
            rtol = _FLOAT_RTOL if leaf.dtype.kind == "f" else _EXACT_RTOL
            tolerances.append(math.sqrt(squared_norm) * rtol)
        return cls(np.array(projections), np.array(tolerances))

    def differs_from(self, other: "Sketch") -> bool:
        """Whether the two examples differ by more than rounding."""
        if self.projections.shape != other.projections.shape:
            return True
        return bool((abs(self.projections - other.projections) > self.tolerances).any())


def _as_floats(leaf: np.ndarray) -> np.ndarray:
    """Flatten a leaf to float64. One that does not hold real numbers is read as its bytes."""
    if leaf.dtype.kind not in "biuf":
        leaf = np.frombuffer(leaf.tobytes(), np.uint8)
    return leaf.astype(float).ravel()


@functools.lru_cache(maxsize=8)
def _direction(bits: int) -> np.ndarray:
    """Return a fixed Gaussian vector, (2**bits,). Leaves of similar sizes share a cached one."""
    return np.random.RandomState(0).standard_normal(2**bits)
