"""Many runs of a tiny classifier at once, in plain PyTorch.

Lightning's start-up would take far longer than such a training. The runs give the terms that the
callbacks would, for the real metrics to add up. The first axis of every tensor is the runs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits


def digits(runs):
    """The quickstart's data: 1,300 training images and 497 others, split at random."""
    data, order = load_digits(), torch.rand(runs, 1797).argsort(1)
    inputs, labels = (
        torch.tensor(data.data / 16, dtype=torch.float32)[order],
        torch.tensor(data.target)[order],
    )
    return (inputs[:, :1300], labels[:, :1300]), (inputs[:, 1300:], labels[:, 1300:])


def normal_inputs(label, size=16, others=16):
    """Fresh data in 40 dimensions, each of variance 1/40."""

    def draw(runs):
        return [
            (x, label(x))
            for x in (torch.randn(runs, count, 40) / math.sqrt(40) for count in (size, others))
        ]

    return draw


def random_labels(inputs):
    """Fair coin tosses, of shape (runs, examples)."""
    return torch.randint(2, inputs.shape[:-1])


def sign_labels(inputs):
    """Whether the first input is positive, of shape (runs, examples)."""
    return (inputs[..., 0] > 0).long()


@dataclass(frozen=True)
class Training:
    """Langevin dynamics on the mean cross-entropy, in full batch or in hidden Poisson batches.

    With ``widths`` (40, 1) it is logistic regression without bias from 0. Otherwise it is a ReLU
    network with biases and PyTorch's initialisation.
    """

    data: Callable
    widths: tuple[int, ...]
    beta: float
    lr: float = 0.5
    rate: float = 1.0

    @property
    def gain(self):
        """η/σ, which turns a change in the gradient into a shift."""
        return math.sqrt(self.lr * self.beta / 2)


class Runs:
    """The data and the weights of ``count`` runs of a `Training`.

    The first examples of each training set are its members, and the first of the others their
    twins.
    """

    def __init__(self, training, count):
        self.training, self.is_logistic = training, training.widths[-1] == 1
        self.train, self.others = training.data(count)
        shapes = zip(training.widths, training.widths[1:], strict=False)
        self.weights = [
            torch.zeros(count, a, b)
            if self.is_logistic
            else (2 * torch.rand(count, a + 1, b) - 1) / math.sqrt(a)
            for a, b in shapes
        ]

    def errors(self, inputs, labels):
        """The 0-1 losses at the current weights, of shape (runs, examples)."""
        scores = self._forward(inputs)[1]
        return ((scores[..., 0] > 0 if self.is_logistic else scores.argmax(-1)) != labels).double()

    def draw(self):
        """Who is in the batch, and the noise."""
        drawn = (torch.rand(self.train[1].shape) < self.training.rate).float()
        return drawn, [torch.randn_like(weight) for weight in self.weights]

    def step(self, members=0, pairs=0, without=None):
        """Update the weights, and return the terms for so many members, and for so many pairs.

        The training example ``without`` is left out of every batch.
        """
        drawn, noise = self.draw()
        if without is not None:
            drawn[:, without] = 0
        size, factors = drawn.sum(1, keepdim=True), self._factors(*self.train)
        shares = (drawn / size.clamp_min(1))[..., None]
        gradient, found = [a.mT @ (d * shares) for a, d in factors], []
        for count, sides in ((members, 1), (pairs, 2)):
            if not count:
                found.append({})
                continue
            candidates = [[(a[:, :count], d[:, :count]) for a, d in factors]]
            candidates += [self._factors(*(x[:, :count] for x in self.others))] * (sides - 1)
            gram = _gram(candidates, [gradient, noise])
            found.append(
                self._terms(gram, drawn[:, :count, None].double(), size[..., None].double())
            )
        for weight, g, epsilon in zip(self.weights, gradient, noise, strict=True):
            weight -= self.training.lr * (g - epsilon / self.training.gain)
        return found

    def _terms(self, gram, present, size):
        """The terms of one step, from the inner products in ``gram``.

        A vector here is a list of coefficients: of the member's gradient, perhaps the twin's, the
        batch's, and the noise.
        """

        def inner(x, y):
            return ((gram * x[..., None]).sum(-2) * y).sum(-1)

        (member, *twin, whole, noise), gain, rate = (
            torch.eye(gram.shape[-1]).double(),
            self.training.gain,
            self.training.rate,
        )
        others = size - present
        absent = (others > 0) * (size * whole - present * member) / others.clamp_min(1)
        moves = [-gain * (candidate - absent) / (others + 1) for candidate in (member, *twin)]
        shift = present * (sum(moves[1:]) - moves[0])
        terms = {"squared_shift": inner(shift, shift), "noise_product": inner(shift, noise)}
        if twin:
            own, incoherence = present * gain * member / (others + 1), present * moves[0]
            terms |= {
                "squared_gradient": inner(own, own),
                "squared_incoherence": inner(incoherence, incoherence),
            }
        if rate < 1:
            evidence = [inner(move, noise + present * moves[0] - move / 2) for move in moves]
            ratios = [
                (a + math.log(rate)).logaddexp(torch.tensor(math.log1p(-rate))) for a in evidence
            ]
            terms["hidden_llr_increment"] = ratios[0] - sum(ratios[1:])
        return terms

    def _forward(self, inputs):
        layer_inputs = []
        for weight in self.weights:
            layer_inputs.append(inputs if self.is_logistic else F.pad(inputs, (0, 1), value=1))
            inputs = (scores := layer_inputs[-1] @ weight).relu()
        return layer_inputs, scores

    def _factors(self, inputs, labels):
        """For each layer, its inputs and its outputs' gradients.

        An example's gradient is their outer product.
        """
        layer_inputs, scores = self._forward(inputs)
        if self.is_logistic:
            return [(inputs, scores.sigmoid() - labels[..., None])]
        outputs = [scores.softmax(-1) - F.one_hot(labels, scores.shape[-1])]
        for weight, a in zip(self.weights[:0:-1], layer_inputs[:0:-1], strict=True):
            outputs.insert(0, (outputs[0] @ weight[:, :-1].mT) * (a[..., :-1] > 0))
        return list(zip(layer_inputs, outputs, strict=True))


def _gram(candidates, vectors):
    """The inner products of some examples' gradients, given as factors, and some vectors."""

    def product(x, y):
        if isinstance(y, tuple):
            return (x[0] * y[0]).sum(-1) * (x[1] * y[1]).sum(-1)
        return ((x[0] @ y) * x[1]).sum(-1) if isinstance(x, tuple) else (x * y).sum((1, 2))[:, None]

    items = [*candidates, *vectors]
    gram = torch.zeros(*candidates[0][0][0].shape[:2], len(items), len(items), dtype=torch.float64)
    for i, j in torch.triu_indices(len(items), len(items)).T.tolist():
        gram[..., i, j] = gram[..., j, i] = sum(map(product, items[i], items[j]))
    return gram
