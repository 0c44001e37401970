"""Certificates and generalization bounds that a PyTorch Lightning run logs about itself.

Train with a noisy optimizer, ``LangevinDynamics`` or ``NoisyOptimizer``, and give the Trainer the
callback that answers your question:

- ``RiskCertificate``: how high can the true error of this trained model be?
- ``LeaveOneOutBound``: how high can the expected test error of this training method be?
- ``CMIBound``: how large can its expected generalization gap be, and which examples does it expose?

``find_noise`` searches for the noise level, and ``pool_runs`` combines several runs. If you cannot
add noise, ``lightning_cmi.study`` estimates bounds from many ordinary runs. For a training loop of
your own, the running sums are in ``metrics``, and the formulas in ``functional``.
"""

from lightning_cmi import functional, metrics, schedules
from lightning_cmi._base.batch_norm import replace_batch_norm
from lightning_cmi._base.errors import AssumptionWarning, UnsupportedSetupError
from lightning_cmi._callbacks.certificate import RiskCertificate
from lightning_cmi._callbacks.cmi_bound import CMIBound
from lightning_cmi._callbacks.dispersion import GradientDispersion
from lightning_cmi._callbacks.leave_one_out import LeaveOneOutBound
from lightning_cmi._data.poisson import PoissonSampler
from lightning_cmi._data.transforms import with_transforms
from lightning_cmi._optim.langevin import LangevinDynamics
from lightning_cmi._optim.noisy import NoisyOptimizer
from lightning_cmi._report.noise_search import find_noise
from lightning_cmi._report.pooling import pool_runs

__all__ = [
    "AssumptionWarning",
    "CMIBound",
    "GradientDispersion",
    "LangevinDynamics",
    "LeaveOneOutBound",
    "NoisyOptimizer",
    "PoissonSampler",
    "RiskCertificate",
    "UnsupportedSetupError",
    "find_noise",
    "functional",
    "metrics",
    "pool_runs",
    "replace_batch_norm",
    "schedules",
    "with_transforms",
]
