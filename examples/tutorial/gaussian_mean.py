"""Chaining: the mean W of n standard normal values, under the squared loss.

W is a real number that the training set fixes exactly, so I(W; S) is infinite. Chaining looks at W
through ever less noise. Its copy number k is the best guess of W from such a look, and leaves the
share rᵏ of W's variance unexplained.
"""

import torch

from lightning_cmi.functional import chaining_bound

TITLE = "Gaussian mean: I(W; S) is infinite"
QUANTITY = "Expected gap"
SIZES = [2**k for k in range(11)]
NUM_LEVELS = 60  # the later ones would add under 10⁻⁷ of the sum


def chained(n: int, ratio: float) -> float:
    """The bound, if each copy leaves this share of the variance that the one before it leaves."""
    unexplained = ratio ** torch.arange(NUM_LEVELS + 1, dtype=torch.float64) / n
    information = (unexplained[0] / unexplained[1:]).log() / 2  # that of a Gaussian channel
    squared_steps = -unexplained.diff()  # the mean squared distance from one copy to the next
    # A step s changes the loss of a new value z by -2sz and a constant, which has the variance 4s².
    return float(chaining_bound(information, 4 * squared_steps, n))


def values(n: int) -> dict[str, float]:
    """The risk is 1 + 1/n, and the training loss 1 - 1/n."""
    return {
        "Exact gap": 2 / n,
        "Chaining, r = 1/2": chained(n, ratio=1 / 2),
        "Chaining, r = 1/4": chained(n, ratio=1 / 4),
    }
