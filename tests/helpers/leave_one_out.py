"""The literal oracle of the leave-one-out bound, and the check of `LeaveOneOutBound` against it.

The oracle shares no code with the package. It compares a recorded run with the same run without
one member. For that member,

    L = e^-llr    is the density of the trajectory without the member, over that with it,
    ℓ             is its loss at the last weights,
    H             is one step's control variate, which has mean 0 and only lowers the spread,

and ``risk/bound`` is the members' mean of 1 - min(L, CAP)(1 - ℓ) + Σ H.
"""

import copy
import math
from collections.abc import Mapping
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import default_collate

from lightning_cmi import LeaveOneOutBound
from tests.helpers.checks import assert_engine, fit_watched
from tests.helpers.fold_checks import label_loss
from tests.helpers.oracle import Oracle, cast_floats
from tests.helpers.recording import footprint, record

#: The cap on L. Without it, the heavy tail of L would make most runs read low.
CAP = 10
#: Some member's |llr| must exceed this, or an error could hide within the absolute tolerance.
_VISIBLE_LLR = 0.01


class Increment(NamedTuple):
    """What one step adds to a member's llr, and the step's ‖δ‖², or None if batches are hidden."""

    llr: float
    squared_shift: float | None


def normal_cdf(distance, variance):
    """Φ((distance - variance/2) / √variance), or its limit at a variance of 0."""
    if not variance:
        return float(distance > 0)
    return NormalDist().cdf((distance - variance / 2) / math.sqrt(variance))


def capped_mean(ratio, variance):
    """V(L, R) = E min(L e^X, CAP), for a normal X with mean -R/2 and variance R."""
    distance = math.log(CAP / ratio)
    return ratio * normal_cdf(distance, variance) + CAP * normal_cdf(-distance, variance)


def ratio_and_controls(path):
    """One member's final L, and its H of each step, from its `Increment` of each step."""
    ratio = 1.0  # L
    variance = 0.0  # R
    controls = []
    for increment, squared_shift in path:
        new_ratio = ratio * math.exp(-increment)
        if squared_shift is None:
            slope = normal_cdf(math.log(CAP / ratio), variance)
            controls.append(slope * (new_ratio - ratio))
            variance += increment**2
        else:
            variance += squared_shift
            expected = capped_mean(ratio, variance + squared_shift)
            controls.append(capped_mean(new_ratio, variance) - expected)
        ratio = new_ratio
    return ratio, controls


def literal_keys(paths, losses):
    """Every key of the callback, from each member's list of `Increment`s and its loss."""
    ratios, controls = zip(*map(ratio_and_controls, paths), strict=True)
    ratios = np.array(ratios)  # (members,)
    controls = np.array(controls)  # (members, steps)
    losses = np.array(losses)  # (members,)
    bounds = 1 - np.minimum(ratios, CAP) * (1 - losses) + controls.sum(1)
    sampling_variance = bounds.var(ddof=1) / len(bounds)
    # The members share each step's noise. The quarter of its variance that remains is empirical.
    shared_variance = sum(controls.mean(0) ** 2) / 4
    half_width = NormalDist().inv_cdf(0.975) * math.sqrt(sampling_variance + shared_variance)
    return {
        "risk/bound": bounds.mean(),
        "risk_low/bound": bounds.mean() - half_width,
        "risk_high/bound": bounds.mean() + half_width,
        "risk/train": losses.mean(),
        "risk/tv": np.maximum(1 - ratios, 0).mean(),
    }


class LeftOutOracle(Oracle):
    """Computes every gradient again on whole batches, without the member's rows."""

    def path(self, member, rate):
        """Yield the member's `Increment` of each step.

        ``rate`` is the Poisson sampler's if batches are hidden, and None if they are known.
        """
        for step in self.steps:
            absent = self.gradient(step, lambda batch, rank: batch.without(member))
            if rate is None or rate == 1:  # at a rate of 1 there is nothing to hide
                real = self.gradient(step)
                llr = self.energy(step, absent) - self.energy(step, real)
                yield Increment(llr, self.squared_shift(step, real, absent))
            else:
                drawn_energy = self.energy_with(step, member, [self.train[member]])
                drawn_over_absent = math.exp(self.energy(step, absent) - drawn_energy)
                yield Increment(math.log(1 - rate + rate * drawn_over_absent), None)

    def loss(self, example):
        """ℓ: the example's `bounded_loss` at the last weights, in eval mode, alone in its batch."""
        last_weights = {name: update.new_value for name, update in self.steps[-1].updates.items()}
        self.net.load_state_dict(last_weights, strict=False)
        self.net.eval()
        with torch.no_grad():
            loss = float(bounded_loss(self.module, self._collated([example])))
        self.net.train()
        return loss

    def _backward(self, batch, examples, weight, rows=None):
        """As in `Oracle`, but the rows that remain keep their dropout masks."""
        if not examples:
            return  # a micro-batch that is left empty adds no gradient
        if self.setup.loss is None and self._is_random:
            # The pass keeps the member's row, so that no mask moves, and the loss leaves it out.
            kept_rows = batch.rows_of(examples)
            divisor = len(kept_rows) if self.setup.reduce is torch.mean else 1
            super()._backward(batch, batch.examples, weight / divisor, kept_rows)
        else:
            super()._backward(batch, examples, weight, rows)

    @cached_property
    def _is_random(self):
        """Whether the training step draws random numbers."""
        before = torch.get_rng_state()
        batch = self._collated([self.train[0], self.train[1]])
        with self._precision_context():
            self.setup.losses(copy.deepcopy(self.net), batch)
        return not torch.equal(before, torch.get_rng_state())

    def _collated(self, examples):
        collate = self.setup.collate or default_collate
        return cast_floats(collate(examples), next(self.net.parameters()).dtype)


def bounded_loss(module, batch):
    """A loss in [0, 1], of shape (batch,). Unlike the 0-1 loss, it shows any change of weights."""
    if isinstance(batch, Mapping):  # for a model of `transformers`, which may make tokens
        return label_loss(module, batch)
    inputs, labels, *_ = batch
    mean_outputs = module.net(inputs).flatten(1).mean(1)
    first_labels = labels.view(len(labels), -1)[:, 0]
    return (mean_outputs + first_labels).sigmoid()


def watcher(setup, **options):
    """A `LeaveOneOutBound` with those of the set-up's options that both callbacks have."""
    shared = {
        name: value for name, value in setup.callback.items() if name in ("engine", "hide_batches")
    }
    return LeaveOneOutBound(
        **{"num_members": 4, "seed": 1, "loss": bounded_loss, **shared, **options}
    )


def llr_error(path, drift):
    """How far a member's llr may be off, if each step's ‖δ‖² is off by the share ``drift``.

    With R = Σ ‖δ‖², llr = R/2 - Σ ⟨ε, δ⟩. The first part is then off by drift R/2. Taking each δ to
    be off by drift/2 of its length, the second is off by a normal number of standard deviation
    √R drift/2. Three of these are allowed.
    """
    total = sum(increment.squared_shift for increment in path)
    return drift / 2 * (total + 3 * math.sqrt(total))


def compare(setup, callback, recording, drift=None):
    """Assert that each member's ``llr`` and loss, and every key, are the oracle's.

    With ``drift``, each ``llr`` is held to its `llr_error`, and not to the set-up's tolerance.
    """
    oracle = LeftOutOracle(setup, recording.steps)
    members = callback.members()
    indices = members["member"].tolist()
    rate = None
    if setup.callback.get("hide_batches"):
        rate = setup.loader(oracle.train)["batch_sampler"].rate
    paths = [list(oracle.path(member, rate)) for member in indices]
    losses = [oracle.loss(oracle.train[member]) for member in indices]
    llr = [sum(increment.llr for increment in path) for path in paths]

    errors = [setup.tolerance if drift is None else llr_error(path, drift) for path in paths]
    expected = [pytest.approx(value, abs=error) for value, error in zip(llr, errors, strict=True)]
    assert members["llr"].tolist() == expected
    assert max(map(abs, llr)) > _VISIBLE_LLR
    assert members["loss"].tolist() == pytest.approx(losses, abs=setup.tolerance)
    found = {
        key: float(value) for key, value in callback.compute().items() if key != "risk/held_out"
    }
    assert found == pytest.approx(literal_keys(paths, losses), abs=setup.tolerance)


def check(setup, callbacks=None, fits=1, **trainer_options):
    """Assert that the callback only watches, ends on the set-up's engine, and is exact.

    ``callbacks`` must hold one `LeaveOneOutBound`. By default that is the set-up's `watcher`.

    Returns:
        The `Recording`, with which other callbacks can be compared.
    """
    recording, unwatched = record(setup, fits=fits, **trainer_options)
    callbacks = callbacks or [watcher(setup)]
    (bound,) = [callback for callback in callbacks if isinstance(callback, LeaveOneOutBound)]
    choices = []
    spy = pl.callbacks.LambdaCallback(
        on_train_epoch_end=lambda *_: choices.append(bound._pipeline.engine.choice)
    )
    trainer = fit_watched(setup, [*callbacks, spy], fits, **trainer_options)

    watched = footprint(trainer)
    watched["logs"] = {
        key: value for key, value in watched["logs"].items() if not key.startswith("risk")
    }
    torch.testing.assert_close(watched, unwatched, rtol=0, atol=0)
    assert_engine(setup, choices[-1])
    compare(setup, bound, recording)
    return recording
