"""One watched fit: connects the recorder, the accountant and the dashboard."""

import math
from contextlib import ExitStack
from typing import Any

import torch

from lightning_cmi._accountant import Accountant
from lightning_cmi._data.held_out import augmentation_problem
from lightning_cmi._data.pairs import Pairs
from lightning_cmi._data.tracking import Collator
from lightning_cmi._engines.auto import Auto
from lightning_cmi._engines.verdicts import Verdicts
from lightning_cmi._errors import UnsupportedSetupError
from lightning_cmi._ledger import Ledger
from lightning_cmi._lightning import assumptions, checks
from lightning_cmi._lightning.dashboard import Dashboard
from lightning_cmi._lightning.recorder import UNTRACKED, Recorder
from lightning_cmi._lightning.rehearsal import LightningRehearsal
from lightning_cmi._lightning.start import Settings, hiding_problem, start
from lightning_cmi._lightning.table import closing_table
from lightning_cmi._lightning.watched_loaders import WatchedLoaders
from lightning_cmi._optim.base import Update
from lightning_cmi._optim.langevin import LangevinDynamics
from lightning_cmi._ranks import Ranks
from lightning_cmi._stored import STATE_FILE, write_state
from lightning_cmi.functional._bounds import exposure

_MIXED = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_COSTS = {
    "layerwise": "",
    "per_example": " That costs two passes over one example for each followed member in a batch.",
    "replay": " That costs one more pass over the batch for each followed member in it, about {:.2g} per batch; a "
    "lower `num_pairs` is cheaper.",
}


class Fit:
    """Lives from ``on_train_start`` until the stack is closed."""

    def __init__(
        self,
        trainer: Any,
        settings: Settings,
        ledger: Ledger | None,
        problem: str | None,
        loaders: WatchedLoaders,
        stack: ExitStack,
    ) -> None:
        self._trainer, self._settings, self._loaders = trainer, settings, loaders
        module, self._ranks = trainer.lightning_module, Ranks(trainer.world_size)
        self.ledger, self._pairs, duplicates = start(trainer, settings, ledger, problem, self._ranks)
        self.dashboard = Dashboard(trainer, "CMIBound", self.ledger.run.warnings)
        sources = (self._pairs.train, self._pairs.held_out)
        self._assumptions = assumptions.Assumptions(trainer, *sources, settings.twins is None, self._ranks, duplicates)

        self._verdicts = Verdicts(module.device)
        self._rehearsal = LightningRehearsal(trainer, trainer.train_dataloader.collate_fn)
        narrowest = min((p.dtype for p in module.parameters() if p.requires_grad), key=lambda dtype: dtype.itemsize)
        dtype = _MIXED.get(trainer.precision, narrowest)
        self.engines = Auto(self._rehearsal, settings.engine, dtype, self._verdicts, self._announce)
        self.recorder = Recorder(trainer, self._rehearsal, self.engines, self._verdicts, settings.hide_batches)
        self._accountant = Accountant(self.ledger, self.engines, self._rehearsal, self._verdicts, self._ranks)
        self._tracker, self._epochs, self._reported = loaders.tracker, 0, -1
        self._checked_noise = math.inf
        self._follow()
        self.recorder.attach(stack)
        stack.callback(trainer.optimizers[0].register_observer(self._observe).remove)
        self.dashboard.warn_of(self._assumptions.broken(), diverged=False)

    def epoch_starts(self) -> None:
        """Loaders may have been reloaded, and augmentation may have been switched on."""
        self._epochs += 1
        pairs = self._pairs
        if self._loaders.tracker is not self._tracker:
            train, problem = checks.training_source(self._trainer, self._ranks)
            checks.refuse("CMIBound", [problem])
            assert train is not None
            self._pairs = Pairs(train, pairs.held_out, pairs.members, pairs.twins)
            if list(train.indices) != list(pairs.train.indices) or (
                train.dataset is not pairs.train.dataset and self._pairs.data[0] != self.ledger.run.data[0]
            ):
                raise UnsupportedSetupError(
                    "The reloaded training loader holds other examples, or other transforms, than the first one. "
                    "Split the data once, in `setup`, and build every loader on that same dataset."
                )
            self._follow()
        if self._epochs > 1 and not (pairs.train.is_plain and pairs.held_out.is_plain):
            checks.refuse("CMIBound", [augmentation_problem(self._pairs.train, self._pairs.held_out)])

    def settle(self) -> None:
        """Wait for the device, and note in the ledger what was found there."""
        run = self.ledger.run
        run.problem = run.problem or self._verdicts.problem() or self._rehearsal.problem()
        run.baselines &= not bool(self._accountant.inseparable)
        run.diverged |= assumptions.has_diverged(self._trainer.lightning_module)

    def report(self) -> None:
        """Publish the current values, unless they are published already."""
        run = self.ledger.run
        if self._reported == run.updates:
            return
        self._reported = run.updates
        self.settle()
        values = self.ledger.summary()
        if not run.baselines:
            self.dashboard.say(
                "CMIBound leaves out `bound/li`, `bound/negrea` and the gradient diagnostics: they need each example's "
                "own gradient, which a clipped or otherwise inseparable step does not have."
            )
        if self.engines.carries_examples:
            self.dashboard.warn(assumptions.CARRIED)
        self.dashboard.warn_of(self._assumptions.broken(), run.diverged)
        self.dashboard.publish(values, exposure(self.ledger.sums()["llr"]))

    def finish(self) -> None:
        """Publish the last values, print the table, and leave the state in the log folder."""
        self.report()
        values, logger = {key: float(value) for key, value in self.ledger.summary().items()}, self._trainer.logger
        self.dashboard.say(closing_table(values, self.ledger.run))
        if self._trainer.is_global_zero and (folder := logger and logger.log_dir):
            write_state(self.ledger.state_dict(), f"{folder}/{STATE_FILE}")

    def _follow(self) -> None:
        self._tracker = self._loaders.tracker
        if self._tracker is None:
            raise UnsupportedSetupError(UNTRACKED)
        self._rehearsal.collator = Collator(self._tracker.loader.collate_fn)
        self.recorder.follow(self._tracker, self._pairs)

    def _observe(self, update: Update) -> None:
        self._check_update(update)
        step = self.recorder.take(update)
        if self._settings.hide_batches:
            step.rate = self._poisson_rate()
        self._accountant.account(step, self._pairs)

    def _check_update(self, update: Update) -> None:
        """Parameters may be unfrozen during the run, and the noise may shrink."""
        problems = []
        if sum(p.requires_grad for p in self.recorder.params) != len(update.params):
            problems.append(checks.noise_problem(self._trainer.lightning_module, update.params))
        smallest = min((std for std in update.noise_stds if std), default=math.inf)
        if smallest < self._checked_noise / 4 and isinstance(self._trainer.optimizers[0], LangevinDynamics):
            self._checked_noise = smallest
            problems.append(checks.rounding_problem(update))
        checks.refuse("CMIBound", problems)

    def _poisson_rate(self) -> float:
        checks.refuse("CMIBound", [hiding_problem(self._trainer)])
        assert self.recorder.record is not None
        run, number = self.ledger.run, self.recorder.record.indices.number
        run.draws = max(run.draws, number + 1)
        return self._trainer.train_dataloader.batch_sampler.rate

    def _announce(self, engine: str, because: str) -> None:
        per_batch = len(self._pairs.members) / max(self._trainer.num_training_batches * self._trainer.world_size, 1)
        reason = f", because {because}" if because else ""
        self.dashboard.say(f"CMIBound uses the {engine} engine{reason}.{_COSTS[engine].format(per_batch)}")
