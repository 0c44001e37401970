"""The base of ``CMIBound``, ``LeaveOneOutBound`` and ``RiskCertificate``, which measure shifts.

The first two follow some training examples (the members). A member's shift is how far an update
would have moved if the member had been swapped for its twin, or left out. The third leaves out
whole folds. The ``Pipeline`` measures the shifts. This file makes the pipeline, and hands
Lightning's hooks on to it.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from lightning_cmi._base.arguments import seed_setting
from lightning_cmi._base.errors import refuse
from lightning_cmi._base.run import Run
from lightning_cmi._base.stored import write_json
from lightning_cmi._callbacks.base import WatchingCallback
from lightning_cmi._callbacks.fit import Fit, Start
from lightning_cmi._callbacks.pipeline import Pipeline
from lightning_cmi._data.hidden import UsedDraws
from lightning_cmi._data.loaders import poisson_rate
from lightning_cmi._data.poisson import Drawn
from lightning_cmi._lightning import advice, assumptions, opacus, problems
from lightning_cmi._lightning.dashboard import state_folder
from lightning_cmi._lightning.run_size import Default, default_count
from lightning_cmi._lightning.settings import TrainingSettings
from lightning_cmi._lightning.watched_loaders import WatchedLoaders
from lightning_cmi._measure.choice import ENGINES
from lightning_cmi._measure.comparisons.comparison import Comparison
from lightning_cmi._optim.opacus import is_private
from lightning_cmi.metrics._collection import RunMetrics


@dataclass(kw_only=True)
class ShiftFit(Fit):
    """The fit of a callback that measures shifts.

    Attributes:
        pipeline: Takes each update to the metrics. The callbacks of one Trainer share it.
        loaders: Tell which examples are in each batch. They are shared too.
        draws: The draws of a ``PoissonSampler`` that the run has trained on.
        training: The settings of the training, by which runs are told apart when they are pooled.
    """

    pipeline: Pipeline
    loaders: WatchedLoaders
    draws: UsedDraws
    training: TrainingSettings


class ShiftCallback(WatchingCallback):
    """A callback that follows members or folds, and adds up their shifts.

    A Trainer may have one of each kind. The first makes the pipeline and hands Lightning's hooks on
    to it. The others only add their own comparison and metrics to that pipeline.
    """

    _running_fit: ShiftFit

    def __init__(
        self, metrics: RunMetrics, engine: str, seed: int | None, *, hide_batches: bool
    ) -> None:
        super().__init__(metrics, seed_setting(seed))
        if engine not in ENGINES:
            raise ValueError(f"`engine` is {engine!r}. Choose one of: {', '.join(ENGINES)}.")
        if hide_batches and engine == "replay":
            raise ValueError(
                "`hide_batches=True` needs each example's own gradient. Use `engine='auto'`."
            )
        self._engine = engine
        self._hide_batches = hide_batches
        self._is_first = True
        #: The loaders must be watched from ``setup`` on, which comes before there is a ``_fit``.
        self._loaders: WatchedLoaders | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_loaders": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Start to watch the training loaders, before Lightning makes their iterators."""
        super().setup(trainer, pl_module, stage)
        first = _shift_callbacks(trainer)[0]
        self._is_first = self is first
        if stage != "fit":
            return
        self._stack.callback(setattr, self, "_loaders", None)
        self._loaders = WatchedLoaders(trainer, self._stack) if self._is_first else first._loaders

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """Tell the pipeline, since the loaders may have been reloaded."""
        if self._is_first:
            self._pipeline.epoch_starts()
        self._running_fit.draws.epoch_starts()

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        """Start to record a micro-batch, unless the optimizer or the members have been changed."""
        fit = self._running_fit
        if self._is_first:
            refuse(self._name, [problems.replacement_problem(trainer, fit.pipeline.optimizer)])
            fit.pipeline.recorder.batch_starts(batch_idx)
            refuse(self._name, [fit.loaders.edit_problem()])
        if self._hide_batches:
            self._count_draw(fit)

    def on_before_zero_grad(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        """Warn if the gradients that are about to be cleared were never applied."""
        if not self._is_first:
            return
        was_step_skipped = self._pipeline.recorder.gradients_zeroed()
        if was_step_skipped:
            for callback in _shift_callbacks(trainer):
                callback._act_on_conditions(callback._running_fit, [assumptions.SKIPPED_STEP])

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        """Tell the recorder that the real backward pass starts."""
        if self._is_first:
            self._pipeline.recorder.backward_starts()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        """Record the gradient before Lightning clips it."""
        pipeline = self._pipeline
        refuse(self._name, [problems.replacement_problem(trainer, pipeline.optimizer)])
        pipeline.recorder.keep_raw_gradient()  # in case the last micro-batch had no backward pass

    @property
    def _pipeline(self) -> Pipeline:
        """The pipeline of the running fit."""
        return self._running_fit.pipeline

    def _count_draw(self, fit: ShiftFit) -> None:
        """Count the current batch as a draw of the sampler, and refuse it if it is no new one."""
        loader = fit.trainer.train_dataloader
        tracker = fit.loaders.tracker
        assert tracker is not None
        batch = tracker.last_indices
        if not isinstance(batch, Drawn):  # Opacus's sampler does not number its draws
            return
        if poisson_rate(loader) != 1:  # at a rate of 1, all draws are the same
            refuse(self._name, [fit.draws.add(batch, len(loader))])

    def _default_count(self, trainer: Any, default: Default) -> int:
        """How many members to follow if the user has not said. A run keeps those that it has."""
        earlier = self._current_run()
        return default_count(trainer, default) if earlier is None else len(earlier.member)

    def _setup_problems(self, trainer: Any) -> list[str | None]:
        """The problems that all these callbacks can have, whichever examples they follow."""
        assert self._loaders is not None
        found = [problems.optimizer_problem(trainer)]
        if self._hide_batches:
            found.append(problems.hiding_problem(trainer))
        found.append(self._loaders.start_problem())
        if len({callback._engine for callback in _shift_callbacks(trainer)}) > 1:
            found.append(
                "The callbacks of one Trainer share their engine. Give them the same `engine`."
            )
        if trainer.optimizers and is_private(trainer.optimizers[0]):
            found += opacus.private_problems(trainer, self._engine)
        return found

    def _attach(self, fit: Fit, start: Start) -> ShiftFit:
        """Add this callback's comparison and metrics to the pipeline."""
        assert self._run is not None
        loaders = self._loaders
        assert loaders is not None
        if self._is_first:
            pipeline = Pipeline(
                fit.trainer,
                fit.ranks,
                self._name,
                self._engine,
                loaders,
                fit.dashboard.say,
                self._stack,
            )
        else:
            first = _shift_callbacks(fit.trainer)[0]
            pipeline = first._pipeline
        if is_private(fit.trainer.optimizers[0]):
            self._run = self._start_opacus_fit(fit, self._run)
        comparison = self._comparison(start, self._run)
        pipeline.add(comparison, self._metrics)
        if self._hide_batches:
            loaders.guard_against_edits(comparison.members)
        training = TrainingSettings(fit.trainer, self._run)
        pipeline.observers.append(training.observe)
        draws = UsedDraws(self._run)
        return ShiftFit(
            **vars(fit), pipeline=pipeline, loaders=loaders, draws=draws, training=training
        )

    def _comparison(self, start: Start, run: Run) -> Comparison:
        """What this callback compares the run with."""
        members, *replacements = start.samples
        return Comparison(
            members,
            tuple(replacements),
            hide_batches=self._hide_batches,
            seed=run.seed,
            earlier_updates=run.updates,
        )

    def _start_opacus_fit(self, fit: Fit, run: Run) -> Run:
        """Give the warnings of a fit with Opacus.

        Returns:
            The run, with the marks by which a later fit can tell that it repeats this one's noise.
        """
        # The negative entries of `Run.marks` are no marks of Opacus's: see `_progress`.
        earlier_marks = [mark for mark in run.marks if mark >= 0]
        new_marks, is_repeated = opacus.mark_streams(fit.trainer, earlier_marks)
        if self._is_first:
            fit.dashboard.warn(opacus.NOT_PRIVATE, UserWarning)
        if is_repeated:
            self._act_on_conditions(fit, [opacus.REPLAYED])
        return replace(run, marks=[*run.marks, *new_marks])

    def _progress(self) -> dict[str, Any]:
        assert self._run is not None
        fit = self._running_fit
        # The stored list `marks` holds two kinds of entry, which their sign tells apart. The marks
        # of Opacus's random streams are never negative, and `_start_opacus_fit` has added them.
        # The hashes of a PoissonSampler's seeds are negative. `UsedDraws` makes and reads those.
        negative_seed_hashes = fit.draws.seeds
        marks = list(dict.fromkeys([*self._run.marks, *negative_seed_hashes]))
        return {
            "problem": fit.pipeline.problem(),
            "draws": fit.draws.count,
            "marks": marks,
            **fit.training.fields(),
        }

    def _review_engine(self) -> None:
        """Review the engine, and tell the user what it has found out about the training step."""
        fit = self._running_fit
        engine = fit.pipeline.engine
        engine.review()
        if engine.carries_examples:
            self._act_on_conditions(fit, [assumptions.CARRIED])
        if undefined := self._metrics.undefined():
            keys = ", ".join(f"`{key}`" for key in sorted(undefined))
            fit.dashboard.say(
                f"{self._name} leaves out {keys}: they need each example's own gradient, which a "
                "clipped or otherwise inseparable step does not have."
            )

    def _batching(self) -> advice.Batching:
        """What the closing table's advice needs to know of this fit's batches."""
        fit = self._running_fit
        return advice.batching(
            fit.trainer, fit.pipeline.engine_name, hide_batches=self._hide_batches
        )

    def _write_state(self) -> None:
        """Write the state into the logger's folder, where ``pool_runs`` looks for it."""
        trainer = self._running_fit.trainer
        if trainer.is_global_zero and (folder := state_folder(trainer)):
            write_json(self.state_dict(), f"{folder}/{self._format.file}")


def _shift_callbacks(trainer: Any) -> list[ShiftCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, ShiftCallback)]
