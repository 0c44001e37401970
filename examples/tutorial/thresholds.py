"""VC dimension and leave-one-out CMI: a threshold on a line, under the 0-1 loss.

An example is one of many evenly spaced points, and the right half of them are positive. The learner
puts its threshold at the leftmost positive example that it has seen. It makes no training error, so
its gap is its risk.
"""

import math

import numpy as np

from lightning_cmi.functional import cmi_bound, leave_one_out_cmi_bound, vc_information

TITLE = "Thresholds on a line"
QUANTITY = "Expected gap, which is the risk"
SIZES = [2**k for k in range(11)]


def values(n: int, num_points: int = 100_000) -> dict[str, float]:
    """Thresholds have the VC dimension 1."""
    # The j-th positive point is called negative if none of the first j has been trained on.
    j = np.arange(1, num_points // 2 + 1)
    risk = float(((1 - j / num_points) ** n).sum() / num_points)
    # Among n + 1 losses, an error names the example that was left out. No error says nothing.
    information = risk * math.log(n + 1)
    return {
        "Exact gap": risk,
        "VC dimension (Theorem 6)": float(cmi_bound(vc_information(1, n), n)),
        "Leave-one-out CMI": float(leave_one_out_cmi_bound(information, n, train_loss=0)),
    }
