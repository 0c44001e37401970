"""Stability: the mean W of n random one-hot vectors in d dimensions, under the loss 1 - ⟨W, z⟩.

With d = 2n², few examples share a coordinate, so W gives away nearly every one of them. The CMI
therefore stays near its maximum. But one example moves each loss by at most 1/n.
"""

import math

import numpy as np
from scipy.stats import binom

from lightning_cmi.functional import cmi_bound, stability_cmi_bound

TITLE = "One-hot vectors: the CMI stays flat"
QUANTITY = "Expected gap"
SIZES = [2**k for k in range(11)]


def pair_information(n: int, d: int) -> float:
    """I(W; U | one pair of candidates), where the coin U says which of the two was trained on.

    Knowing the other pairs too could only raise it. If the two candidates differ, the posterior
    odds of the one that was trained on are the ratio of W's two coordinates.
    """
    total = 0.0
    for others in range(n):  # how many other examples equal one of the two candidates
        alike = np.arange(others + 1)  # how many of those equal the one that was trained on
        surprise = np.log(2 * (alike + 1) / (others + 1))
        total += binom.pmf(others, n - 1, 2 / d) * binom.pmf(alike, others, 1 / 2) @ surprise
    return (1 - 1 / d) * total


def values(n: int, d: int | None = None) -> dict[str, float]:
    """By default d is 2n², as in the tutorial."""
    d = d or 2 * n**2
    are_different = 1 - 1 / d  # the chance that two candidates are
    # Two such candidates each lower their own loss by 1/n, and the two outputs tell them apart.
    stability = stability_cmi_bound(are_different * math.log(2), are_different / n**2)
    return {
        "Exact gap": are_different / n,
        "CMI of one pair": float(cmi_bound(pair_information(n, d), 1)),
        "Stability (Theorem 5)": float(stability),
    }
