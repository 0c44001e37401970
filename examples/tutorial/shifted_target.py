"""Domain adaptation: learn from one coin, and predict the tosses of another, under the 0-1 loss.

The learner predicts the side that its n tosses of the source coin have shown more often. More
tosses take its information about each one to 0, but the two coins stay as far apart.
"""

import math

import numpy as np
from scipy.special import rel_entr
from scipy.stats import binom

from lightning_cmi.functional import domain_adaptation_bound

TITLE = "A shifted target"
QUANTITY = "Target risk less source training loss"
SIZES = [1, 3, 5, 9, 17, 33, 65, 129, 257, 513, 1025]  # odd, so that there is no tie
SOURCE = np.array([0.35, 0.65])  # the chances of tails and of heads
TARGET = np.array([0.5, 0.5])
LOSS = 1 - np.eye(2)  # as LOSS[toss, prediction]


def values(n: int) -> dict[str, float]:
    """The learner treats all tosses alike, so one of them stands for all."""
    # Given one toss, the chance that the others bring the heads to a majority.
    predicts_heads = binom.sf(n // 2 - np.arange(2), n - 1, SOURCE[1])
    joint = SOURCE[:, None] * np.stack([1 - predicts_heads, predicts_heads], 1)  # (toss, output)
    output_law = joint.sum(0)
    information = max(rel_entr(joint, np.outer(SOURCE, output_law)).sum(), 0)
    domain_kl = rel_entr(SOURCE, TARGET).sum()
    return {
        "Exact gap": float(TARGET @ LOSS @ output_law - (joint * LOSS).sum()),
        "Theorem 9, as a sum of two roots": math.sqrt(information / 2) + math.sqrt(domain_kl / 2),
        "Theorem 9, under one root": float(domain_adaptation_bound(information, domain_kl)),
    }
