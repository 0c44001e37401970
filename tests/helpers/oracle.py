"""The literal oracle: the paper's formulas, computed slowly from a recorded run.

It shares no code with the package. `recording.record` gives it the steps of a run, and
`checks.compare` holds the callback to its results.

The paper is Haghifam et al. (2020), "Sharpened generalization bounds based on conditional mutual
information and an application to noisy, iterative algorithms". Its update (eq. 11) is

    W' = W - η G + σ ε,        σ² = 2η/β,   ε standard normal.

Let G_1 be the step's real gradient, and G_2 the gradient with the twin in the member's place. The
paper trains in full batch, where G_u = (n-1)/n ∇R(others) + 1/n ∇ℓ(Z_u). The oracle gets each G_u
by running the step's whole batches again, so it assumes nothing about the loss.

    in the paper                                                 here
    G_u                                                          `Oracle.gradient`
    eq. 13:  Y_u = Σ_t β/(4η) ‖W' - W + η G_u‖²                  `Oracle.energy` is one term
    the test statistic ΔY = Y_2 - Y_1                            ``llr`` of `Oracle.sums`
    eq. 14:  1/(n√2) · √(Σ_t βη ‖ζ‖² (1 - θ(ΔY))²) = √(2 kl)     ``kl`` of `Oracle.sums`

In eq. 14 the member is candidate 1, and ζ = n (G_1 - G_2). With the shift δ = (η/σ)(G_1 - G_2),
βη ‖ζ‖² / (2n²) is ‖δ‖², so kl = Σ_t ½ ‖δ‖² (1 - θ(ΔY))².

A gradient is a dict from each trainable parameter's name to a float64 tensor of its shape.
"""

import copy
import math
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning.utilities import move_data_to_device
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.data import default_collate

from tests.helpers import device

_LARGEST_EXPONENT = 700  # `math.exp` overflows a little above this
_FLOAT16_LOSS_SCALE = 1024  # keeps small gradients from underflowing, as a GradScaler does
_AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}

#: The decision functions θ: the test's belief in the member, given the log-likelihood ratio.
THETA = {
    "bayes": lambda llr: 1 / (1 + math.exp(min(-llr, _LARGEST_EXPONENT))),
    "erf": lambda llr: (1 + math.erf(llr)) / 2,
    "tanh": lambda llr: (1 + math.tanh(llr)) / 2,
    "sign": lambda llr: (1 + np.sign(llr)) / 2,
    "half": lambda llr: 0.5,
}


class PairSums(NamedTuple):
    """One pair's log-likelihood ratio of member against twin, and its discounted KL divergence."""

    llr: float
    kl: float


class Baselines(NamedTuple):
    """One member's sums for the bounds of Li et al. (2020) and Negrea et al. (2019)."""

    li: float
    negrea: float


class Oracle:
    """Computes each sum of `CMIBound` from the recorded steps of a set-up.

    A ``member`` is an index into ``train``, and a ``twin`` is an index into ``held_out``.

    Args:
        setup: The `Setup` that was recorded. The oracle builds its own module and data from it.
        steps: The `RecordedStep` of each update.
        decision: The name of θ in `THETA`.
    """

    def __init__(self, setup, steps, decision="bayes"):
        self.setup = setup
        self.steps = steps
        self.theta = THETA[decision]
        self.module, self.train, self.held_out = setup.build()
        self.precision = setup.trainer.get("precision", "64-true")
        if self.precision == "64-true":
            self.net = self.module.net.double()
        else:
            self.net = self.module.net.to(device.name())

    # The formulas.

    def sums(self, member, twin):
        """``llr`` and ``kl`` of one pair, by eqs. 13 and 14."""

        def with_twin(batch, rank):
            return batch.replacing(member, [self.held_out[twin]])

        y_member = y_twin = kl = 0.0
        for step in self.steps:
            if not step.trains_on(member):
                continue  # the two gradients are equal, so the step adds nothing to either sum
            real = self.gradient(step)
            swapped = self.gradient(step, with_twin)
            # The step is discounted by what the test believed before it.
            belief_in_member = self.theta(y_twin - y_member)
            kl += self.squared_shift(step, real, swapped) / 2 * (1 - belief_in_member) ** 2
            y_member += self.energy(step, real)
            y_twin += self.energy(step, swapped)
        return PairSums(llr=y_twin - y_member, kl=kl)

    def energy(self, step, gradient):
        """One term of eq. 13: ‖W' - W + η G‖² / (2σ²), where 1/(2σ²) is the paper's β/(4η).

        Up to a constant, it is minus the log-density of the update, had its gradient been G. Where
        the noise s is added to the gradient, it is ‖noisy gradient - G‖² / (2s²).
        """
        total = 0.0
        for name, update in step.updates.items():
            std = noise_std(update.options)
            if not std:
                continue  # a warm-up starts at η = 0, where the weights do not move
            if update.noisy_gradient is not None:
                noise = update.noisy_gradient - gradient[name]
            else:
                old_value = step.state_before[name].cpu().double()
                decay = update.options["weight_decay"] * old_value
                drift = update.options["lr"] * (gradient[name] + decay)
                noise = update.new_value - old_value + drift
            total += float(noise.square().sum()) / (2 * std**2)
        return total

    def squared_shift(self, step, one, other):
        """‖δ‖², for the shift δ = (η/σ)(one - other) between two gradients."""
        return self.scaled(step, {name: one[name] - other[name] for name in one})

    def scaled(self, step, gradient):
        """‖(η/σ) gradient‖², with each parameter's own η and σ."""
        return sum(
            gain(step.updates[name].options) ** 2 * float(part.square().sum())
            for name, part in gradient.items()
        )

    def baselines(self, member):
        """``li`` and ``negrea`` of one member. The step must be a sum or a mean of ``losses``.

        With the member's gradient g, which has the weight w in G, each step adds

            li     += ½ ‖(η/σ) w g‖²
            negrea += ½ ‖(η/σ) w (g - weighted mean gradient of the step's other examples)‖²
        """
        li = negrea = 0.0
        for step in self.steps:
            own, own_weight = self._part_of_gradient(step, lambda index: index == member)
            if not own_weight:
                continue
            others, others_weight = self._part_of_gradient(step, lambda index: index != member)
            # Without other examples, their mean gradient counts as 0.
            share = own_weight / others_weight if others_weight else 0
            weighted_mean = {name: share * part for name, part in others.items()}
            li += self.scaled(step, own) / 2
            negrea += self.squared_shift(step, own, weighted_mean) / 2
        return Baselines(li=li, negrea=negrea)

    def hidden_llr(self, member, twin, rate):
        """``llr`` of one pair, for a test that is not told which batches held the member.

        Each example joins each batch with probability ``rate``. So under either candidate, an
        update's density is a mixture of those without the candidate and with it.
        """
        llr = 0.0
        for step in self.steps:
            absent = math.log(1 - rate) - self.energy_with(step, member, [])
            member_drawn = math.log(rate) - self.energy_with(step, member, [self.train[member]])
            twin_drawn = math.log(rate) - self.energy_with(step, member, [self.held_out[twin]])
            llr += np.logaddexp(absent, member_drawn) - np.logaddexp(absent, twin_drawn)
        return llr

    def energy_with(self, step, member, drawn):
        """The step's `energy`, with the member left out and the examples ``drawn`` added last."""
        # The Poisson sampler lets each process draw from its own share of the training set.
        members_rank = member % step.world_size

        def examples_of(batch, rank):
            if rank == members_rank:
                return batch.without(member) + drawn
            return batch.without(member)

        return self.energy(step, self.gradient(step, examples_of))

    # Running a step again, as the Trainer ran it.

    def gradient(self, step, examples_of=lambda batch, rank: batch.examples):
        """G: the gradient that the optimizer would have applied, after any clipping.

        Args:
            step: A `RecordedStep`.
            examples_of: Gives the examples to train on in the place of a `RecordedBatch` of the
                process ``rank``. By default they are the real ones.
        """
        self._start(step)
        for rank, batches in enumerate(step.batches_by_rank):
            self.net.load_state_dict(step.state_before)  # each process has buffers of its own
            for batch in batches:
                self._backward(batch, examples_of(batch, rank), 1 / step.loss_divisor)
        self._clip()
        return self._read_gradient(step)

    def _part_of_gradient(self, step, is_chosen):
        """Σ w g and Σ w, over the step's examples whose index ``is_chosen``."""
        self._start(step)
        total_weight = 0.0
        for batch in step.batches:
            rows = [row for row, index in enumerate(batch.indices) if is_chosen(index)]
            if not rows:
                continue
            weight = 1 / step.loss_divisor
            if self.setup.reduce is torch.mean:
                weight /= len(batch.indices)
            self._backward(batch, batch.examples, weight, rows)
            total_weight += weight * len(rows)
        return self._read_gradient(step), total_weight

    def _start(self, step):
        """Put the network in the state that it had before the step, with gradients of zero."""
        self.net.load_state_dict(step.state_before)
        for name, param in self.net.named_parameters():
            is_trained = name in step.updates
            param.requires_grad_(is_trained)
            param.grad = torch.zeros_like(param) if is_trained else None

    def _backward(self, batch, examples, weight, rows=None):
        """Add to ``.grad`` the gradient of ``weight`` times a loss on ``examples``.

        The loss is the training step's, or with ``rows`` the sum of those rows' own losses. The
        random draws are those of the recorded ``batch``.
        """
        collated = self._prepare(batch, examples)
        with self._precision_context():
            if rows is None:
                loss = self.setup.total_loss(self.net, collated)
            else:
                with device.context():
                    loss = self.setup.losses(self.net, collated)[rows].sum()
        if loss is None or not loss.requires_grad:
            return
        scale = _FLOAT16_LOSS_SCALE if self.precision == "16-mixed" else 1
        params = [param for param in self.net.parameters() if param.requires_grad]
        grads = torch.autograd.grad(loss * weight * scale, params, allow_unused=True)
        for param, grad in zip(params, grads, strict=True):
            if grad is not None:
                param.grad += grad.to_dense() / scale

    def _prepare(self, batch, examples):
        """Collate ``examples`` and run the module's hooks, from the batch's random states."""
        torch.set_rng_state(batch.collate_state)
        if self.setup.collate_like:
            collated = self.setup.collate_like(examples, batch.examples)
        else:
            collated = (self.setup.collate or default_collate)(copy.deepcopy(examples))
        collated = move_data_to_device(collated, device.name())
        if self.precision == "64-true":
            collated = cast_floats(collated, torch.float64)
        device.set_random_state(batch.forward_state)
        collated = self.module.on_after_batch_transfer(collated, 0)
        self.net.epoch = batch.epoch  # as `losses.Epochs` does in the real run
        self.module.on_train_batch_start(collated, 0)
        return collated

    @contextmanager
    def _precision_context(self):
        """The default dtype and the autocast under which Lightning runs a training step."""
        autocast = nullcontext()
        if self.precision in _AUTOCAST_DTYPES:
            dtype = _AUTOCAST_DTYPES[self.precision]
            autocast = torch.autocast(device.name(), dtype, cache_enabled=False)
        default_dtype = torch.get_default_dtype()
        if self.precision == "64-true":
            torch.set_default_dtype(torch.float64)
        try:
            with autocast:
                yield
        finally:
            torch.set_default_dtype(default_dtype)

    def _clip(self):
        """Do to ``.grad`` what the module's hooks or the Trainer do before an update."""
        limit = self.setup.trainer.get("gradient_clip_val")
        if self.setup.edit:
            self.setup.edit(self.net)
        elif limit and self.setup.trainer.get("gradient_clip_algorithm") == "value":
            clip_grad_value_(self.net.parameters(), limit)
        elif limit:
            clip_grad_norm_(self.net.parameters(), limit)

    def _read_gradient(self, step):
        return {
            name: param.grad.cpu().double().clone()
            for name, param in self.net.named_parameters()
            if name in step.updates
        }


def noise_std(options):
    """A parameter group's noise: σ on the weights, or s on the gradient for a `NoisyOptimizer`."""
    if "gradient_noise" in options:
        return options["gradient_noise"]
    return options["noise_std"] or math.sqrt(2 * options["lr"] / options["beta"])


def gain(options):
    """What turns a change in a group's gradient into a shift: η/σ, or 1/s. It is 0 at η = σ = 0."""
    std = noise_std(options)
    if "gradient_noise" in options:
        return 1 / std
    return options["lr"] / std if std else 0.0


def cast_floats(collated, dtype):
    """The batch, with its floating-point tensors in this dtype."""

    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return apply_to_collection(collated, torch.Tensor, cast)
