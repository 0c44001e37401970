"""The mathematics of the bounds, as pure functions of tensors.

Nothing here keeps state or needs a Trainer. The functions are of two kinds:

- The formulas behind the logged numbers. ``llr_increment`` and the other ``..._increment``
  functions say what one training step adds to a sum. ``risk_certificate``,
  ``total_variation_bound`` and their like turn the sums into a result. The classes in
  ``lightning_cmi.metrics`` keep the sums of a run, and call these functions.
- The closed forms of the papers, such as ``cmi_bound``. They turn an amount of information that you
  already know into a bound, and need no training run.
"""

from lightning_cmi.functional._bounds import (
    li_bound,
    negrea_bound,
    total_variation_bound,
    trajectory_cmi_bound,
)
from lightning_cmi.functional._certificate import risk_certificate
from lightning_cmi.functional._closed_forms import (
    cmi_bound,
    cmi_k_bound,
    fano_error,
    iomi_bound,
    lipschitz_cmi_bound,
    lipschitz_li_bound,
    lipschitz_negrea_bound,
)
from lightning_cmi.functional._finite import exact_information
from lightning_cmi.functional._information_limits import sde_information, vc_information
from lightning_cmi.functional._leave_one_out import control_increment, leave_one_out_bound
from lightning_cmi.functional._refined_bounds import (
    chaining_bound,
    domain_adaptation_bound,
    leave_one_out_cmi_bound,
    stability_cmi_bound,
)
from lightning_cmi.functional._sums import decision_function, kl_increment, llr_increment
from lightning_cmi.functional._supersample import supersample_bounds

__all__ = [
    "chaining_bound",
    "cmi_bound",
    "cmi_k_bound",
    "control_increment",
    "decision_function",
    "domain_adaptation_bound",
    "exact_information",
    "fano_error",
    "iomi_bound",
    "kl_increment",
    "leave_one_out_bound",
    "leave_one_out_cmi_bound",
    "li_bound",
    "lipschitz_cmi_bound",
    "lipschitz_li_bound",
    "lipschitz_negrea_bound",
    "llr_increment",
    "negrea_bound",
    "risk_certificate",
    "sde_information",
    "stability_cmi_bound",
    "supersample_bounds",
    "total_variation_bound",
    "trajectory_cmi_bound",
    "vc_information",
]
