"""The bounds and the certificate as torchmetrics ``Metric`` classes, for loops of your own.

A metric keeps the running sums of one bound. You compute a few numbers at each training step, and
hand them to its ``update``. The callbacks do that for you, and also check that the result is valid,
so with a Lightning Trainer use a callback instead.
"""

from lightning_cmi.metrics._certificate import Certificate
from lightning_cmi.metrics._leave_one_out import LeaveOneOut
from lightning_cmi.metrics._pairs import CMI, Li, Negrea, OptimizedCMI, TotalVariation
from lightning_cmi.metrics._supersample import SupersampleBounds

__all__ = [
    "CMI",
    "Certificate",
    "LeaveOneOut",
    "Li",
    "Negrea",
    "OptimizedCMI",
    "SupersampleBounds",
    "TotalVariation",
]
