"""The mathematics of the bounds, as pure functions of tensors.

Nothing here keeps state or needs a Trainer. The classes in ``lightning_cmi.metrics`` keep the sums
of a run, and call these functions to update them and to turn them into bounds.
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
