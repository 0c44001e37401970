"""The way of one update, from the optimizer to the metrics.

    recorder ──▶ Step ──▶ engine ──▶ terms ──▶ metrics

``Pipeline.on_update`` is that way, and the place to start reading. The callbacks of one Trainer
share one pipeline, each with its own comparison and metrics. At a logging step, a callback hands
what its metrics compute to the dashboard.
"""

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
from lightning_cmi._data.examples import Source
from lightning_cmi._data.folds import Folds
from lightning_cmi._data.origins import as_array
from lightning_cmi._data.sample import Sample
from lightning_cmi._data.twins import Twins
from lightning_cmi._lightning import problems, sources
from lightning_cmi._lightning.causes import naming_the_cause
from lightning_cmi._lightning.recorder import Recorder, untracked
from lightning_cmi._lightning.runner import LightningRunner
from lightning_cmi._lightning.watched_loaders import WatchedLoaders
from lightning_cmi._measure.checks.tolerance import Rounding
from lightning_cmi._measure.comparisons.comparison import Comparison
from lightning_cmi._measure.comparisons.folds import FoldComparison
from lightning_cmi._measure.engine import Engine
from lightning_cmi._measure.step import Step
from lightning_cmi._optim.base import Update
from lightning_cmi._optim.langevin import LangevinDynamics
from lightning_cmi._optim.opacus import PrivateOptimizer, is_private
from lightning_cmi.metrics._collection import RunMetrics

_AUTOCAST_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
#: What each engine costs for the members, and for the folds of a certificate.
_MEMBER_COSTS = {
    "layerwise": "",
    "per_example": " That costs two passes over one example for each followed member in a batch.",
    "replay": (
        " That costs one more pass over the batch for each followed member in it, about {:.2g} per "
        "batch; following fewer is cheaper."
    ),
}
_FOLD_COSTS = {
    "layerwise": "",
    "per_example": " The folds cost up to one more pass over each batch.",
    "replay": " The folds cost {} more passes over each batch; fewer folds are cheaper.",
}
#: Comparing the noise with the weights' rounding waits for the device, so it is done again only
#: when the noise has shrunk by this factor.
_NOISE_RECHECK = 4


class Pipeline:
    """Measures the updates of one fit, from ``on_train_start`` until ``stack`` is closed.

    Args:
        trainer: The Trainer that fits.
        ranks: Its processes.
        owner: The name of the callback that makes the pipeline, for messages.
        choice: The callbacks' ``engine`` argument.
        loaders: Gives the tracker of the present training loader.
        say: Tells the user something.
        stack: Whatever the pipeline attaches to the Trainer is undone when this is closed.

    Attributes:
        optimizer: The Trainer's optimizer, whose updates are measured.
        engine: Turns steps into terms.
        engine_name: The name of the engine in use, once a step has been measured.
        recorder: Turns Lightning's hooks into steps. The callbacks hand those hooks on to it.
        observers: These are called with each update, once it has been counted.
    """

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
        self._trainer = trainer
        self._ranks = ranks
        self._owner = owner
        self._loaders = loaders
        self._say = say
        self._tracker = loaders.tracker
        self._comparisons: list[Comparison] = []
        self._metrics: list[RunMetrics] = []  # one for each comparison
        self._augmentation: list[AugmentationCheck] = []
        self._num_epochs = 0
        self._checked_noise = math.inf
        self.observers: list[Callable[[Update], None]] = []
        self.engine_name = ""

        self.optimizer = trainer.optimizers[0]
        uses_opacus = is_private(self.optimizer)
        self._runner = LightningRunner(trainer)
        rounding = Rounding(_compute_dtype(trainer), self._runner.module, self._runner.device)
        self.engine = Engine(
            self._runner, choice, rounding, ranks, self._announce, uses_opacus=uses_opacus
        )
        self.recorder = Recorder(trainer, self._runner, self.engine.listen)
        self.recorder.attach(stack)
        observed = PrivateOptimizer(self.optimizer, ranks) if uses_opacus else self.optimizer
        stack.callback(observed.register_observer(self.on_update).remove)

    def on_update(self, update: Update) -> None:
        """Count one update. The optimizer calls this with the final gradient, before weights move.

        1. The recorder gives the step: its micro-batches, and its gradient.
        2. The engine gives each comparison's terms, a few numbers per pair.
        3. Each comparison's metrics add them to their sums.

        Nothing is logged here. That follows at a report: see ``_report`` in ``base.py``.
        """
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
        twins = [sample for sample in comparison.replacements if isinstance(sample, Twins)]
        self._augmentation += [sample.augmentation for sample in twins]
        self._follow_loader()

    def problem(self) -> str | None:
        """Wait for the device, and say why the sums cannot be trusted, if a check has failed."""
        late_problems = [check.late_problem for check in self._augmentation]
        return next(
            filter(None, [self.engine.problem(), self._runner.problem(), *late_problems]), None
        )

    def epoch_starts(self) -> None:
        """Loaders may have been reloaded, and augmentation may have been switched on."""
        self._num_epochs += 1
        if self._loaders.tracker is not self._tracker:
            self._comparisons = [
                replace(comparison, members=self._in_reloaded_data(comparison.members))
                for comparison in self._comparisons
            ]
            self._follow_loader()
        if self._num_epochs > 1:
            train = self.training_set
            refuse(self._owner, [check.epoch_starts(train) for check in self._augmentation])

    @property
    def training_set(self) -> Source:
        """The examples of the present training loader."""
        return self._comparisons[0].members.source

    @property
    def _hides_batches(self) -> bool:
        return any(comparison.hide_batches for comparison in self._comparisons)

    @property
    def _folds(self) -> Folds | None:
        """Those of the certificate, if the Trainer has one."""
        return next((x.folds for x in self._comparisons if isinstance(x, FoldComparison)), None)

    def _in_reloaded_data(self, members: Sample) -> Sample:
        """The same members in the new loader's dataset, which must hold the same examples."""
        train, problem = sources.training_source(self._trainer, self._ranks)
        refuse(self._owner, [problem])
        assert train is not None
        reloaded, before = Sample(train, members.indices), members.source
        has_same_indices = np.array_equal(as_array(train.indices), as_array(before.indices))
        is_same_dataset = train.dataset is before.dataset
        if has_same_indices and (is_same_dataset or reloaded.fingerprint == members.fingerprint):
            return reloaded
        raise UnsupportedSetupError(
            "The reloaded training loader holds other examples, or other transforms, than the "
            "first one. Split the data once, in `setup`, and build every loader on that same "
            "dataset."
        )

    def _follow_loader(self) -> None:
        """Point the runner and the recorder at the present training loader, and at all members."""
        self._tracker = self._loaders.tracker
        if self._tracker is None:
            raise UnsupportedSetupError(untracked(self._trainer.train_dataloader))
        self._runner.collator = self._tracker.collator
        members = {index for one in self._comparisons for index in one.members.indices}
        self.recorder.follow(
            self._tracker,
            self.training_set,
            members,
            self._folds,
            hides_batches=self._hides_batches,
        )

    def _update_problems(self, update: Update) -> list[str | None]:
        """What can change in mid-run: accumulation sets in, layers unfreeze, noise shrinks."""
        found = [problems.hiding_problem(self._trainer)] if self._hides_batches else []
        num_trainable = sum(param.requires_grad for param in self.recorder.params)
        self._runner.unoptimized.before_update(num_trainable - len(update.params))
        smallest_noise = min((std for std in update.noise_stds if std), default=math.inf)
        is_on_weights = isinstance(self.optimizer, LangevinDynamics)
        if is_on_weights and smallest_noise < self._checked_noise / _NOISE_RECHECK:
            self._checked_noise = smallest_noise
            found.append(problems.rounding_problem(self._runner.module, update))
        return found

    def _announce(self, engine: str, because: str, remark: str) -> None:
        """Tell the user which engine is in use, why, and what that costs."""
        self.engine_name = engine
        num_batches = max(self._trainer.num_training_batches * self._trainer.world_size, 1)
        num_members = sum(len(comparison.members.indices) for comparison in self._comparisons)
        cost = _MEMBER_COSTS[engine].format(num_members / num_batches) if num_members else ""
        if self._folds:
            cost += _FOLD_COSTS[engine].format(self._folds.count)
        reason = f", because {because}" if because else ""
        self._say(f"{self._owner} uses the {engine} engine{reason}.{cost}{remark}")


def _compute_dtype(trainer: Any) -> torch.dtype:
    """The autocast type, or else the narrowest type among the trained parameters."""
    params = trainer.lightning_module.parameters()
    dtypes = [param.dtype for param in params if param.requires_grad]
    return _AUTOCAST_TYPES.get(trainer.precision, min(dtypes, key=lambda dtype: dtype.itemsize))


def _members_in(step: Step) -> Iterator[tuple[int, Any]]:
    """Each occurrence of a member: its index in the training set, and the example as fetched."""
    for micro in step.micro_batches:
        yield from ((micro.indices[row], micro.examples[row]) for row in micro.member_rows)
