"""The arithmetic of `CMIBound`, written out for the paper's MLP alone. Its cost is the limit.

It knows the model, the loss and the batches' indices. It checks nothing, and protects no state.
"""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from lightning_cmi.functional import kl_increment, llr_increment
from tests.benchmarks.models import images


def with_indices(count):
    """`images`, each followed by its index."""
    return TensorDataset(*images(count).tensors, torch.arange(count))


class ByHand(pl.Callback):
    """Follows training example ``members[i]`` and held-out example ``twins[i]`` as pair i.

    Attributes:
        sums: (4, pairs): llr, kl, and the sums of Li et al. and of Negrea et al.
    """

    def __init__(self, held_out, members=range(256), twins=range(256)):
        self.pair_of = {member: pair for pair, member in enumerate(members)}
        self.twin_images, self.twin_labels, _ = held_out[list(twins)]
        self.sums = torch.zeros(4, len(self.pair_of), dtype=torch.float64)
        self.seen = []  # each linear layer's input and output in the real pass

    def on_train_start(self, trainer, module):
        """Watch the linear layers and the optimizer."""
        self.layers = [layer for layer in module.net if isinstance(layer, nn.Linear)]
        for layer in self.layers:
            layer.register_forward_hook(self._keep)
        trainer.optimizers[0].register_observer(self._measure)
        self.twin_images = self.twin_images.to(module.device)
        self.twin_labels = self.twin_labels.to(module.device)
        self.sums = self.sums.to(module.device)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        """Find the members."""
        indices = batch[2].tolist()
        self.size = len(indices)
        self.rows = [row for row, index in enumerate(indices) if index in self.pair_of]
        self.pairs = [self.pair_of[indices[row]] for row in self.rows]
        self.seen = []

    def _keep(self, layer, inputs, output):
        if self.rows:
            output.retain_grad()
            self.seen.append((inputs[0], output))

    def _twins(self):
        """Each layer's inputs and output gradients, for the twins of this batch's members."""
        inputs = [self.twin_images[self.pairs].flatten(1)]
        for layer in self.layers[:-1]:
            inputs.append(F.linear(inputs[-1], layer.weight, layer.bias).relu())
        logits = F.linear(inputs[-1], self.layers[-1].weight, self.layers[-1].bias)
        labels = F.one_hot(self.twin_labels[self.pairs], logits.shape[1])
        gradients = [(logits.softmax(1) - labels) / self.size]
        for layer, layer_inputs in zip(self.layers[:0:-1], inputs[:0:-1], strict=True):
            gradients.insert(0, gradients[0] @ layer.weight * (layer_inputs > 0))
        return zip(inputs, gradients, strict=True)

    @torch.no_grad()
    def _measure(self, update):
        if not self.rows:
            return
        # With g a member's or its twin's part of the step's gradient G, and ε the noise:
        among = 0  # (pairs, 2, 2): the products of the two g
        with_noise = 0  # (pairs, 2): ⟨g, ε⟩
        with_whole = 0  # (pairs,): ⟨g, G⟩ of the member
        whole = sum(param.grad.flatten().dot(param.grad.flatten()) for param in update.params)
        noises = zip(update.noise[::2], update.noise[1::2], strict=True)
        for layer, noise, (inputs, output), twin in zip(
            self.layers, noises, self.seen, self._twins(), strict=True
        ):
            a = torch.stack([inputs[self.rows], twin[0]], 1)
            d = torch.stack([output.grad[self.rows], twin[1]], 1)
            among += (d @ d.mT) * (a @ a.mT + 1)
            with_noise += (F.linear(a, *noise) * d).sum(2)
            with_whole += (F.linear(a[:, 0], layer.weight.grad, layer.bias.grad) * d[:, 0]).sum(1)

        gain, (own, mixed, _, other) = update.gains[0], among.double().flatten(1).T
        squared_shift = gain**2 * (own - 2 * mixed + other)
        noise_product = gain * (with_noise[:, 0] - with_noise[:, 1])
        size = self.size
        incoherence = (size**2 * own - 2 * size * with_whole + whole) / (size - 1) ** 2
        increments = [
            llr_increment(squared_shift, noise_product),
            kl_increment(squared_shift, self.sums[0, self.pairs]),
            gain**2 * own / 2,
            gain**2 * incoherence / 2,
        ]
        self.sums[:, self.pairs] += torch.stack(increments)
