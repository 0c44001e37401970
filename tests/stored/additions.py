"""The user's side of the stored files that came with `LeaveOneOutBound`, own metrics and Opacus."""

import pytorch_lightning as pl
import torch
from opacus import PrivacyEngine
from torchmetrics import Metric

from tests.stored.model import Model


def missed_probability(module, batch):
    """A loss in [0, 1] that, unlike the 0-1 loss, shows any change in the weights."""
    return 1 - module(batch[0]).softmax(1).gather(1, batch[1][:, None])[:, 0]


class TotalShift(Metric):
    """A metric of the user's own: the sum over steps of ‖δ‖², for each of four pairs."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.zeros(4, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, squared_shift):
        """Add one step's `squared_shift`, of shape (4,)."""
        self.total += squared_shift

    def compute(self):
        """Return the mean over pairs."""
        return self.total.mean()


class PrivateModel(Model):
    """The same model, trained with Opacus."""

    def configure_optimizers(self):
        """Return Opacus's optimizer, which needs the training loader."""
        self.trainer.fit_loop.setup_data()
        wrapped, optimizer, _ = PrivacyEngine(accountant="rdp").make_private(
            module=self,
            optimizer=torch.optim.SGD(self.parameters(), 0.2),
            data_loader=self.trainer.train_dataloader,
            noise_multiplier=1.25,
            max_grad_norm=1.5,
            poisson_sampling=False,
        )
        self.private = {"model": wrapped}
        return optimizer


class MovesABias(pl.Callback):
    """Gets a run refused in its sixth step."""

    def on_after_backward(self, trainer, module):
        """Write to a weight in place between the backward pass and the update."""
        if trainer.global_step == 5:
            with torch.no_grad():
                module.net[0].bias.add_(0)
