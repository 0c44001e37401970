"""The literal oracle. It shares no code with the package's engines.

A run without the callback is recorded. Every gradient is then computed again on whole batches, with the twin swapped
in, and put into eqs. 13 and 14 of Haghifam et al. (2020) as they are printed.
"""

import copy
import math
from contextlib import nullcontext

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning.utilities import move_data_to_device
from torch.utils.data import default_collate

from tests.helpers import device

THETA = {
    "bayes": lambda x: 1 / (1 + math.exp(min(-x, 700))),
    "erf": lambda x: (1 + math.erf(x)) / 2,
    "tanh": lambda x: (1 + math.tanh(x)) / 2,
    "sign": lambda x: (1 + np.sign(x)) / 2,
    "half": lambda x: 0.5,
}


class Oracle:
    def __init__(self, setup, steps, decision="bayes"):
        self.setup, self.steps, self.theta = setup, steps, THETA[decision]
        module, self.train, self.held_out = setup.build()
        self.precision = setup.trainer.get("precision", "64-true")
        self.net = (
            module.net.double() if self.precision == "64-true" else module.net.to(device.name())
        )
        self.module = module

    def _backward(self, parcel, examples, weight, row=None):
        torch.set_rng_state(parcel.collate_state)
        if self.setup.collate_like:
            batch = self.setup.collate_like(examples, parcel.examples)
        else:
            batch = (self.setup.collate or default_collate)(copy.deepcopy(examples))
        batch = move_data_to_device(batch, device.name())
        if self.precision == "64-true":
            batch = apply_to_collection(
                batch, torch.Tensor, lambda x: x.double() if x.is_floating_point() else x
            )
        device.set_random_state(parcel.device_state)
        batch = self.module.on_after_batch_transfer(batch, 0)
        self.net.epoch = parcel.epoch
        self.module.on_train_batch_start(batch, 0)
        low = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(self.precision)
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64 if self.precision == "64-true" else default)
        try:
            with torch.autocast(device.name(), low, cache_enabled=False) if low else nullcontext():
                if row is None:
                    loss = self.setup.total_loss(self.net, batch)
                else:
                    with device.context():
                        loss = self.setup.losses(self.net, batch)[row].sum()
        finally:
            torch.set_default_dtype(default)
        scale = 1024 if self.precision == "16-mixed" else 1
        if loss is not None and loss.requires_grad:
            params = [p for p in self.net.parameters() if p.requires_grad]
            for p, grad in zip(
                params,
                torch.autograd.grad(loss * weight * scale, params, allow_unused=True),
                strict=True,
            ):
                p.grad += 0 if grad is None else grad.to_dense() / scale

    def _reset(self, before, settings):
        self.net.load_state_dict(before)
        for name, p in self.net.named_parameters():
            p.requires_grad_(name in settings)
            p.grad = torch.zeros_like(p) if name in settings else None

    def _collect(self, settings):
        return {
            name: p.grad.cpu().double().clone()
            for name, p in self.net.named_parameters()
            if name in settings
        }

    def gradient(self, step, change=lambda parcel, rank: parcel.examples):
        """The gradient that the optimizer would have applied, had each batch been ``change(batch)``."""
        before, windows, settings, factor = step
        self._reset(before, settings)
        for rank, window in enumerate(windows):
            self.net.load_state_dict(before)
            for parcel in window:
                self._backward(parcel, change(parcel, rank), 1 / (factor * len(windows)))
        if self.setup.edit:
            self.setup.edit(self.net)
        elif limit := self.setup.trainer.get("gradient_clip_val"):
            by_value = self.setup.trainer.get("gradient_clip_algorithm") == "value"
            (torch.nn.utils.clip_grad_value_ if by_value else torch.nn.utils.clip_grad_norm_)(
                self.net.parameters(), limit
            )
        return self._collect(settings)

    @staticmethod
    def gain_and_std(group):
        if "gradient_noise" in group:
            return 1 / group["gradient_noise"], group["gradient_noise"]
        std = group["noise_std"] or math.sqrt(2 * group["lr"] / group["beta"])
        return (group["lr"] / std if std else 0.0), std

    def energy(self, step, gradient):
        """One term of eq. 13: minus the log-density of what was observed, had the gradient been this one."""
        before, _, settings, _ = step
        total = 0.0
        for name, group in settings.items():
            std, old = self.gain_and_std(group)[1], before[name].cpu().double()
            if group["seen"] is not None:
                residual = group["seen"] - gradient[name]
            else:
                residual = (
                    group["after"]
                    - old
                    + group["lr"] * (gradient[name] + group["weight_decay"] * old)
                )
            total += float(residual.square().sum()) / (2 * std**2) if std else 0.0
        return total

    def scaled(self, step, vector):
        return sum(
            self.gain_and_std(step[2][name])[0] ** 2 * float(x.square().sum())
            for name, x in vector.items()
        )

    def sums(self, member, twin):
        """``llr`` and ``kl`` of one pair."""

        def swap(parcel, rank):
            return [
                self.held_out[twin] if i == member else x
                for i, x in zip(parcel.indices, parcel.examples, strict=True)
            ]

        y_member = y_twin = kl = 0.0
        for step in self.steps:
            if any(member in parcel.indices for window in step[1] for parcel in window):
                real, swapped = self.gradient(step), self.gradient(step, swap)
                squared = self.scaled(step, {name: real[name] - swapped[name] for name in real})
                kl += squared / 2 * (1 - self.theta(y_twin - y_member)) ** 2
                y_member, y_twin = (
                    y_member + self.energy(step, real),
                    y_twin + self.energy(step, swapped),
                )
        return y_twin - y_member, kl

    def _part(self, step, chosen):
        """The weighted sum of the chosen examples' own gradients, and their total weight."""
        before, windows, settings, factor = step
        self._reset(before, settings)
        total = 0.0
        for parcel in (parcel for window in windows for parcel in window):
            rows = [row for row, index in enumerate(parcel.indices) if chosen(index)]
            weight = (1 / len(parcel.indices) if self.setup.reduce is torch.mean else 1) / (
                factor * len(windows)
            )
            if rows:
                self._backward(parcel, parcel.examples, weight, rows)
                total += weight * len(rows)
        return self._collect(settings), total

    def baselines(self, member):
        """``li`` and ``negrea`` of one member."""
        li = negrea = 0.0
        for step in self.steps:
            own, weight = self._part(step, lambda index: index == member)
            if weight:
                others, rest = self._part(step, lambda index: index != member)
                li += self.scaled(step, own) / 2
                negrea += (
                    self.scaled(
                        step, {k: own[k] - (weight * others[k] / rest if rest else 0) for k in own}
                    )
                    / 2
                )
        return li, negrea

    def hidden_llr(self, member, twin, rate):
        """The two mixture densities of each step, on whole batches."""
        llr = 0.0
        for step in self.steps:

            def batch_with(*added, step=step):
                def change(parcel, rank):
                    kept = [
                        x
                        for i, x in zip(parcel.indices, parcel.examples, strict=True)
                        if i != member
                    ]
                    return kept + list(added) * (member % len(step[1]) == rank)

                return -self.energy(step, self.gradient(step, change))

            nobody = batch_with() + math.log(1 - rate)
            llr += np.logaddexp(nobody, batch_with(self.train[member]) + math.log(rate))
            llr -= np.logaddexp(nobody, batch_with(self.held_out[twin]) + math.log(rate))
        return llr
