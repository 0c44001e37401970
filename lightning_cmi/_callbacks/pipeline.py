"""The way of one update, from the optimizer to the metrics. The callbacks of one Trainer share it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lightning_cmi._base.errors import UnsupportedSetupError, refuse
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._data.augmentation import AugmentationCheck
from lightning_cmi._data.origins import as_array
from lightning_cmi._data.sample import Sample
from lightning_cmi._data.twins import Twins
from lightning_cmi._lightning import problems, sources
from lightning_cmi._lightning.causes import naming_the_cause
from lightning_cmi._lightning.recorder import Recorder, untracked
from lightning_cmi._lightning.runner import LightningRunner
from lightning_cmi._lightning.watched_loaders import WatchedLoaders
from lightning_cmi._measure.checks.ledger import Checks
from lightning_cmi._measure.comparisons.comparison import Comparison
from lightning_cmi._measure.engine import Engine
from lightning_cmi._measure.engines.opacus import PrivateEngine
from lightning_cmi._measure.step import Step
from lightning_cmi._optim.base import Update
from lightning_cmi._optim.langevin import LangevinDynamics
from lightning_cmi._optim.opacus import PrivateOptimizer, is_private
from lightning_cmi.metrics._collection import RunMetrics

_MIXED = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_COSTS = {
    "layerwise": "",
    "per_example": " That costs two passes over one example for each followed member in a batch.",
    "replay": " That costs one more pass over the batch for each followed member in it, about {:.2g} per batch; "
    "following fewer is cheaper.",
}


class Pipeline:
    """Lives from ``on_train_start`` until the stack is closed. ``owner`` names the callback that made it."""

    def __init__(
        self,
        trainer: Any,
        ranks: Ranks,
        owner: str,
        choice: str,
        loaders: WatchedLoaders,
        say: Callable[[str], None],
        stack: UndoStack,
    ) -> None:
        self._trainer, self._ranks, self._owner, self._loaders, self._say = (
            trainer,
            ranks,
            owner,
            loaders,
            say,
        )
        self._comparisons: list[Comparison] = []
        self._metrics: list[RunMetrics] = []
        #: These hear of each update once it is counted.
        self.observers: list[Callable[[Update], None]] = []
        self.engine_name = ""
        self._augmentation: list[AugmentationCheck] = []
        self._tracker, self._epochs, self._checked_noise = loaders.tracker, 0, math.inf
        module = trainer.lightning_module
        narrowest = min(
            (p.dtype for p in module.parameters() if p.requires_grad),
            key=lambda dtype: dtype.itemsize,
        )
        dtype = _MIXED.get(trainer.precision, narrowest)
        self._runner = LightningRunner(trainer)
        self._checks = Checks(dtype, module, module.device)
        #: The Trainer's optimizer, whose updates are measured.
        self.optimizer = optimizer = trainer.optimizers[0]
        self.engine: Engine | PrivateEngine
        if is_private(optimizer):
            optimizer = PrivateOptimizer(optimizer, ranks)
            self.engine = PrivateEngine(self._runner, self._checks, ranks, self._announce)
        else:
            self.engine = Engine(self._runner, choice, self._checks, ranks, self._announce)
        self.recorder = Recorder(trainer, self._runner, self._checks, self.engine.listen)
        self.recorder.attach(stack)
        stack.callback(optimizer.register_observer(self.on_update).remove)

    def on_update(self, update: Update) -> None:
        """The optimizer calls this once the gradient is final, and before the weights move."""
        refuse(self._owner, self._update_problems(update))
        step = self.recorder.finish(update)
        refuse(self._owner, [check.watch(_members_in(step)) for check in self._augmentation])
        with naming_the_cause(self._trainer, self._runner, step):
            measured = self.engine.measure(step, self._comparisons)
        for terms, metrics in zip(measured, self._metrics, strict=True):
            metrics.update(**terms)
        for observer in self.observers:
            observer(update)

    def add(self, comparison: Comparison, metrics: RunMetrics) -> None:
        """From now on, give these metrics the terms of this comparison."""
        self._comparisons.append(comparison)
        self._metrics.append(metrics)
        self._augmentation += [x.augmentation for x in comparison.stand_ins if isinstance(x, Twins)]
        self._follow()

    def problem(self) -> str | None:
        """Wait for the device, and say if a check has failed there."""
        found = [
            self._checks.problem(),
            self._runner.problem(),
            *(x.late_problem for x in self._augmentation),
        ]
        return next(filter(None, found), None)

    def epoch_starts(self) -> None:
        """Loaders may have been reloaded, and augmentation may have been switched on."""
        self._epochs += 1
        if self._loaders.tracker is not self._tracker:
            self._comparisons = [
                replace(x, members=self._reloaded(x.members)) for x in self._comparisons
            ]
            self._follow()
        if self._epochs > 1:
            refuse(
                self._owner,
                [x.epoch_starts(self._comparisons[0].members.source) for x in self._augmentation],
            )

    def _reloaded(self, members: Sample) -> Sample:
        train, problem = sources.training_source(self._trainer, self._ranks)
        refuse(self._owner, [problem])
        assert train is not None
        now, before = Sample(train, members.indices), members.source
        if not np.array_equal(as_array(train.indices), as_array(before.indices)) or (
            train.dataset is not before.dataset and now.fingerprint != members.fingerprint
        ):
            raise UnsupportedSetupError(
                "The reloaded training loader holds other examples, or other transforms, than the first one. "
                "Split the data once, in `setup`, and build every loader on that same dataset."
            )
        return now

    def _follow(self) -> None:
        self._tracker, comparisons = self._loaders.tracker, self._comparisons
        if self._tracker is None:
            raise UnsupportedSetupError(untracked(self._trainer.train_dataloader))
        self._runner.collator = self._tracker.collator
        members = {index for comparison in comparisons for index in comparison.members.indices}
        self.recorder.follow(
            self._tracker,
            comparisons[0].members.source,
            members,
            any(x.hide_batches for x in comparisons),
        )

    def _update_problems(self, update: Update) -> list[str | None]:
        """Parameters may be unfrozen during the run, the noise may shrink, and accumulation may set in."""
        found = (
            [problems.hiding_problem(self._trainer)]
            if any(x.hide_batches for x in self._comparisons)
            else []
        )
        self._runner.unoptimized.before_update(
            sum(p.requires_grad for p in self.recorder.params) - len(update.params)
        )
        smallest = min((std for std in update.noise_stds if std), default=math.inf)
        if smallest < self._checked_noise / 4 and isinstance(
            self._trainer.optimizers[0], LangevinDynamics
        ):
            self._checked_noise = smallest
            found.append(problems.rounding_problem(self._runner.module, update))
        return found

    def _announce(self, engine: str, because: str, remark: str = "") -> None:
        batches = max(self._trainer.num_training_batches * self._trainer.world_size, 1)
        self.engine_name = engine
        cost = _COSTS[engine].format(
            sum(len(x.members.indices) for x in self._comparisons) / batches
        )
        self._say(
            f"{self._owner} uses the {engine} engine{f', because {because}' if because else ''}.{cost}{remark}"
        )


def _members_in(step: Step) -> Iterator[tuple[int, Any]]:
    return (
        (micro.indices[row], micro.examples[row])
        for micro in step.micro_batches
        for row in micro.member_rows
    )
