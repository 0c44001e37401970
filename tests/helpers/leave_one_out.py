"""The literal oracle of the leave-one-out bound, and the check against it. It shares no code with the package."""

import copy
import math
import warnings
from functools import cached_property
from statistics import NormalDist

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader, default_collate

from lightning_cmi import AssumptionWarning, LeaveOneOutBound
from tests.helpers.oracle import Oracle
from tests.helpers.recording import footprint, record

CAP = 10


def normal_cdf(distance, variance):
    return (
        NormalDist().cdf((distance - variance / 2) / math.sqrt(variance))
        if variance
        else float(distance > 0)
    )


def capped_mean(ratio, variance):
    distance = math.log(CAP / ratio)
    return ratio * normal_cdf(distance, variance) + CAP * normal_cdf(-distance, variance)


def literal_keys(paths, losses):
    """Every key, from each member's loss and its path: per step, the llr's increment and ‖δ‖², or None if hidden."""
    ratios, controls = [], []
    for path in paths:
        ratio, variance, control = 1.0, 0.0, []
        for increment, squared in path:
            new = ratio * math.exp(-increment)
            if squared is None:
                control.append(normal_cdf(math.log(CAP / ratio), variance) * (new - ratio))
                variance += increment**2
            else:
                variance += squared
                control.append(capped_mean(new, variance) - capped_mean(ratio, variance + squared))
            ratio = new
        ratios.append(ratio)
        controls.append(control)
    ratios, controls, losses = np.array(ratios), np.array(controls), np.array(losses)
    values = 1 - np.minimum(ratios, CAP) * (1 - losses) + controls.sum(1)
    reach = NormalDist().inv_cdf(0.975) * math.sqrt(
        values.var(ddof=1) / len(values) + sum(controls.mean(0) ** 2) / 4
    )
    return {
        "risk/bound": values.mean(),
        "risk_low/bound": values.mean() - reach,
        "risk_high/bound": values.mean() + reach,
        "risk/train": losses.mean(),
        "risk/tv": np.maximum(1 - ratios, 0).mean(),
    }


class LeftOutOracle(Oracle):
    """Every gradient is computed again on whole batches, without the member's rows."""

    def _backward(self, parcel, examples, weight, row=None):
        kept = [
            k for k, example in enumerate(parcel.examples) if any(example is x for x in examples)
        ]
        if not examples:
            return
        if self.setup.loss is None and self._is_random:
            # The other examples keep their masks, so the pass keeps the member's row, and the loss leaves it out.
            divisor = len(kept) if self.setup.reduce is torch.mean else 1
            return super()._backward(parcel, parcel.examples, weight / divisor, kept)
        super()._backward(parcel, examples, weight, row)

    @cached_property
    def _is_random(self):
        """Whether the training step draws random numbers."""
        before = torch.get_rng_state()
        self.setup.losses(copy.deepcopy(self.net), self._collated([self.train[0], self.train[1]]))
        return not torch.equal(before, torch.get_rng_state())

    def _collated(self, examples):
        dtype, batch = (
            next(self.net.parameters()).dtype,
            (self.setup.collate or default_collate)(examples),
        )
        return apply_to_collection(
            batch, torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x
        )

    def path(self, member, rate):
        def without(parcel, rank):
            return [
                x
                for index, x in zip(parcel.indices, parcel.examples, strict=True)
                if index != member
            ]

        for step in self.steps:
            absent = self.gradient(step, without)
            if rate is None or rate == 1:
                real = self.gradient(step)
                squared = self.scaled(step, {name: real[name] - absent[name] for name in real})
                yield self.energy(step, absent) - self.energy(step, real), squared
            else:
                home = member % len(step[1])
                drawn = self.gradient(
                    step,
                    lambda x, rank, k=home: without(x, rank) + [self.train[member]] * (rank == k),
                )
                yield (
                    math.log(
                        1
                        - rate
                        + rate * math.exp(self.energy(step, absent) - self.energy(step, drawn))
                    ),
                    None,
                )

    def loss(self, example):
        """At the last iterate, in eval mode, in a batch of its own."""
        self.net.load_state_dict(
            {name: group["after"] for name, group in self.steps[-1][2].items()}, strict=False
        )
        self.net.eval()
        with torch.no_grad():
            loss = float(bounded_loss(self.module, self._collated([example])))
        self.net.train()
        return loss


def bounded_loss(module, batch):
    """Unlike the 0-1 loss, it shows any change in the weights or the examples."""
    return (
        module.net(batch[0])
        .flatten(1)
        .mean(1)
        .add(batch[1].view(len(batch[1]), -1)[:, 0])
        .sigmoid()
    )


def watcher(setup, **options):
    shared = {
        name: value for name, value in setup.callback.items() if name in ("engine", "hide_batches")
    }
    return LeaveOneOutBound(
        **{"num_members": 4, "seed": 1, "loss": bounded_loss, **shared, **options}
    )


def compare(setup, callback, recording):
    """Assert that ``llr`` and every key are the oracle's."""
    oracle, members = LeftOutOracle(setup, recording.steps), callback.members()
    rate = (
        setup.loader(oracle.train)["batch_sampler"].rate
        if setup.callback.get("hide_batches")
        else None
    )
    paths = [list(oracle.path(member, rate)) for member in members["member"].tolist()]
    losses = [oracle.loss(oracle.train[member]) for member in members["member"].tolist()]
    llr, close = (
        [sum(increment for increment, _ in path) for path in paths],
        {"abs": setup.tolerance},
    )
    assert members["llr"].tolist() == pytest.approx(llr, **close), (members["llr"], llr)
    assert max(map(abs, llr)) > 0.01
    assert members["loss"].tolist() == pytest.approx(losses, **close)
    found = {
        key: float(value) for key, value in callback.compute().items() if key != "risk/held_out"
    }
    assert found == pytest.approx(literal_keys(paths, losses), **close)


def check(setup, callbacks=None, fits=1, **trainer_options):
    """Assert that the callback, alone or among ``callbacks``, is exact and only watches. Returns the recording."""
    recording, expected = record(setup, fits=fits, **trainer_options)
    callbacks, engines = callbacks or [watcher(setup)], []
    (callback,) = [x for x in callbacks if isinstance(x, LeaveOneOutBound)]
    spy = pl.callbacks.LambdaCallback(
        on_train_epoch_end=lambda *_: engines.append(callback._pipeline.engine.choice.name)
    )
    module, train, held_out = setup.build()
    loader = setup.make_loader(train)
    with (
        pytest.warns(AssumptionWarning, match=setup.warns)
        if setup.warns
        else warnings.catch_warnings()
    ):
        for _ in range(fits):
            trainer = setup.make_trainer([*callbacks, spy], **trainer_options)
            trainer.fit(module, loader, DataLoader(held_out, 4, collate_fn=setup.collate))
    found = footprint(trainer)
    found["logs"] = {
        key: value for key, value in found["logs"].items() if not key.startswith("risk")
    }
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert setup.engine in (None, engines[-1])
    compare(setup, callback, recording)
    return recording
