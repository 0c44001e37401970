"""A study's evaluations leave the training as it would have been without them."""

import numpy as np
import pytest
import torch
from torch import nn

from lightning_cmi.study._design import RunKey
from lightning_cmi.study._worker import train
from tests.helpers import toys


class Freezing(nn.Linear):
    def train(self, mode=True):
        return super().train(mode).requires_grad_(mode)


class Merging(nn.Linear):
    """Adds an adapter to its weight in eval mode, as LoRA layers do."""

    is_merged = False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += -0.3 if mode else 0.3
            self.is_merged = not mode
        return super().train(mode)


@pytest.mark.parametrize("layer", [Freezing, Merging])
def test_evaluating_every_epoch_does_not_change_the_final_model(layer):
    weights = []

    class Net(toys.Net):
        def __init__(self):
            super().__init__()
            self.net[0] = layer(10, 8)

        def on_train_end(self):
            weights.append(torch.cat([param.detach().flatten() for param in self.parameters()]))

    runs = [
        train(toys.study(module=Net, every_n_epochs=every)._design, RunKey(12, 0, 0))
        for every in (1, None)
    ]
    assert torch.equal(*weights) and np.array_equal(runs[0].losses[-1], runs[1].losses[-1])
