"""A bound as a user would write it: with torchmetrics' defaults, which synchronise states and do not save them."""

import torch
from torchmetrics import Metric


class Divergence(Metric):
    def __init__(self, num_pairs):
        super().__init__()
        self.add_state("kl", torch.zeros(num_pairs, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("steps", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, squared_shift):
        self.kl += squared_shift / 2
        self.steps += 1

    def compute(self):
        return (self.kl.mean() / 2).sqrt()
