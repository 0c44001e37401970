"""Runs one generated training with the callbacks, and compares every report with the literal oracle."""

import math
import warnings
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytorch_lightning as pl
import torch

from lightning_cmi import AssumptionWarning, CMIBound, LeaveOneOutBound, UnsupportedSetupError
from tests.helpers import device
from tests.helpers.accelerator import deferred_checks
from tests.helpers.generated.training import HIDDEN_RATE, make_setup
from tests.helpers.oracle import Oracle
from tests.helpers.recording import footprint, record

_FOLLOWED = 6


@dataclass(frozen=True)
class Outcome:
    """``result`` is "exact", "stopped" or "wrong". A run that stopped has reported nothing wrong before."""

    result: str
    engine: str | None
    detail: str = ""


class TimedOracle(Oracle):
    """Runs each batch with the habits of its step."""

    def __init__(self, setup, steps, clock):
        super().__init__(setup, steps)
        self._clock = clock

    def _backward(self, parcel, examples, weight, row=None):
        clock, clock.step = self._clock, parcel.step
        if len(examples) < len(parcel.examples):
            clock.real_size = len(parcel.examples)
            clock.kept = [
                k for k, x in enumerate(parcel.examples) if any(x is kept for kept in examples)
            ]
        if examples:
            super()._backward(parcel, examples, weight)
        clock.kept = None

    def increment(self, step, member, stand_ins, *, is_hidden):
        """What one step adds to the llr of a member against its twin, or against nobody."""

        def energy_with(added, *, at_the_end=False):
            def change(parcel, rank):
                rows = zip(parcel.indices, parcel.examples, strict=True)
                batch = [
                    x
                    for index, own in rows
                    for x in ([own] if index != member else added * (not at_the_end))
                ]
                return batch + added * at_the_end

            return self.energy(step, self.gradient(step, change))

        if is_hidden:
            nobody = math.log(1 - HIDDEN_RATE) - energy_with([])
            mixtures = [
                np.logaddexp(nobody, math.log(HIDDEN_RATE) - energy_with([x], at_the_end=True))
                for x in (self.train[member], *stand_ins)
            ]
            return mixtures[0] - (mixtures[1] if stand_ins else nobody - math.log(1 - HIDDEN_RATE))
        if not any(member in parcel.indices for parcel in step[1][0]):
            return 0.0
        return energy_with(list(stand_ins)) - self.energy(step, self.gradient(step))


class Reports(pl.Callback):
    """Keeps each callback's llr whenever it has logged, by the number of updates."""

    def __init__(self, watchers):
        self.watchers, self.engine, self.obstacle = watchers, None, None
        self.llr = [{} for _ in watchers]
        self._logged = [None] * len(watchers)

    def on_train_batch_end(self, trainer, *_):
        choice = self.watchers[0]._pipeline.engine.choice
        self.engine, self.obstacle = choice.name, choice.obstacle
        self.on_train_end(trainer)

    def on_train_end(self, trainer, *_):
        for k, watcher in enumerate(self.watchers):
            logged = trainer.callback_metrics.get(
                "bound/tv" if isinstance(watcher, CMIBound) else "risk/tv"
            )
            if logged is not self._logged[k]:
                self._logged[k], self.llr[k][trainer.global_step] = (
                    logged,
                    watcher.metrics.llr.cpu().double().clone(),
                )


def _watcher(recipe, kind, twins):
    options = {"seed": recipe.seed, "hide_batches": recipe.hide_batches}
    count = _FOLLOWED // 2 if recipe.hide_batches else _FOLLOWED
    if kind == "twins":
        return CMIBound(twins, num_pairs=count, **options)
    return LeaveOneOutBound(num_members=count, loss=_no_loss, **options)


def _no_loss(module, batch):
    return torch.zeros(len(next(iter(batch.values())) if isinstance(batch, dict) else batch[0]))


def outcome_of(recipe):
    """Train with the callbacks. It asserts that they leave the training as it is."""
    setup, clock = make_setup(recipe)
    setup = device.moved(setup)
    recording, untouched = record(setup)
    module, train, twins = setup.build()
    reports = Reports([_watcher(recipe, kind, twins) for kind in recipe.watchers])
    trainer, refusal = setup.make_trainer([*reports.watchers, reports]), None
    with warnings.catch_warnings(), deferred_checks() if recipe.is_deferred else nullcontext():
        warnings.simplefilter("ignore", AssumptionWarning)
        try:
            trainer.fit(module, setup.make_loader(train))
        except UnsupportedSetupError as error:
            refusal = str(error)
    if refusal is None:
        torch.testing.assert_close(
            footprint(trainer)["state"], untouched["state"], rtol=0, atol=0, equal_nan=True
        )
        assert all(len(recording.steps) in reported for reported in reports.llr)
    oracle = TimedOracle(setup, recording.steps, clock)
    for watcher, reported in zip(reports.watchers, reports.llr, strict=True):
        if (
            reported
            and (error := _error(oracle, watcher, reported, recipe.hide_batches)) > setup.tolerance
        ):
            return Outcome(
                "wrong", reports.engine, f"{type(watcher).__name__} is off by {error:.2g}"
            )
    return Outcome(
        "exact" if refusal is None else "stopped", reports.engine, refusal or reports.obstacle or ""
    )


def _error(oracle, watcher, reported, is_hidden):
    """The largest error of any llr in any report, as a share of the largest llr, or of 1."""
    run = watcher._run
    stand_ins = [[oracle.held_out[twin]] for twin in run.twin] or [[]] * len(run.member)
    pairs = list(zip(run.member, stand_ins, strict=True))
    steps = oracle.steps[: max(reported)]
    expected = np.cumsum(
        [[oracle.increment(step, *pair, is_hidden=is_hidden) for pair in pairs] for step in steps],
        0,
    )
    errors = [
        np.abs(llr.numpy() - expected[updates - 1]).max() for updates, llr in reported.items()
    ]
    return float(np.nan_to_num(np.max(errors) / max(np.abs(expected).max(), 1), nan=np.inf))
