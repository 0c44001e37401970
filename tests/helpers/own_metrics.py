"""A bound as a user would write it, for the tests of ``CMIBound(metrics=...)``."""

import torch
from torchmetrics import Metric


class Divergence(Metric):
    """√(mean kl / 2), where each pair's kl is Σ ½ ‖δ‖².

    It keeps torchmetrics' defaults, which add up states over the processes and do not save them.
    The callback must override both.
    """

    def __init__(self, num_pairs):
        super().__init__()
        self.add_state("kl", torch.zeros(num_pairs, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("steps", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, squared_shift):
        """Add one step, from each pair's ‖δ‖², of shape (pairs,)."""
        self.kl += squared_shift / 2
        self.steps += 1

    def compute(self):
        """The bound so far, as a scalar."""
        return (self.kl.mean() / 2).sqrt()
