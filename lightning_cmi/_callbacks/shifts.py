"""The base of the callbacks that follow members, and measure their shifts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_cmi._base.arguments import seed_setting
from lightning_cmi._base.errors import refuse
from lightning_cmi._base.run import Run
from lightning_cmi._base.stored import write_json
from lightning_cmi._callbacks.base import Fit, WatchingCallback
from lightning_cmi._callbacks.pipeline import Pipeline
from lightning_cmi._data.hidden import UsedDraws
from lightning_cmi._data.loaders import poisson_rate
from lightning_cmi._data.poisson import Drawn
from lightning_cmi._data.sample import Sample
from lightning_cmi._lightning import advice, assumptions, opacus, problems
from lightning_cmi._lightning.dashboard import state_folder
from lightning_cmi._lightning.settings import TrainingSettings
from lightning_cmi._lightning.watched_loaders import WatchedLoaders
from lightning_cmi._measure.choice import ENGINES
from lightning_cmi._measure.comparisons.comparison import Comparison
from lightning_cmi._optim.opacus import is_private
from lightning_cmi.metrics._collection import RunMetrics


class ShiftCallback(WatchingCallback):
    """The first one of a Trainer makes the pipeline and hands Lightning's hooks on to it. The others join it."""

    def __init__(
        self, metrics: RunMetrics, engine: str, seed: int | None, hide_batches: bool
    ) -> None:
        super().__init__(metrics, seed_setting(seed))
        if engine not in ENGINES:
            raise ValueError(f"`engine` is {engine!r}. Choose one of: {', '.join(ENGINES)}.")
        if hide_batches and engine == "replay":
            raise ValueError(
                "`hide_batches=True` needs each example's own gradient. Use `engine='auto'`."
            )
        self._engine, self._hide_batches, self._is_first = engine, hide_batches, True

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        first = _all_of(trainer)[0]
        self._is_first = self is first
        if stage == "fit":
            self._loaders: WatchedLoaders = (
                WatchedLoaders(trainer, self._stack) if self._is_first else first._loaders
            )

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_first:
            self._pipeline.epoch_starts()
        self._draws.epoch_starts()

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._is_first:
            refuse(self._name, [problems.replacement_problem(trainer, self._pipeline.optimizer)])
            self._pipeline.recorder.batch_starts(batch_idx)
            refuse(self._name, [self._loaders.edit_problem()])
        if self._hide_batches:
            self._count_draw(trainer)

    def on_before_zero_grad(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._is_first and self._pipeline.recorder.gradients_zeroed():
            for fit in filter(None, (callback._fit for callback in _all_of(trainer))):
                fit.dashboard.warn(assumptions.SKIPPED_STEP)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._is_first:
            self._pipeline.recorder.backward_starts()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        refuse(self._name, [problems.replacement_problem(trainer, self._pipeline.optimizer)])
        self._pipeline.recorder.keep_raw_gradient()  # in case the last micro-batch had no backward pass

    def _count_draw(self, trainer: Any) -> None:
        """Refuse the current batch if it is no new draw."""
        loader, tracker = trainer.train_dataloader, self._loaders.tracker
        assert tracker is not None
        # Opacus's sampler does not number its draws, and at a rate of 1 all draws are the same.
        if isinstance(tracker.last_indices, Drawn) and poisson_rate(loader) != 1:
            refuse(self._name, [self._draws.add(tracker.last_indices, len(loader))])

    def _setup_problems(self, trainer: Any) -> list[str | None]:
        found = [
            problems.optimizer_problem(trainer),
            problems.hiding_problem(trainer) if self._hide_batches else None,
        ]
        found.append(self._loaders.start_problem())
        if len({callback._engine for callback in _all_of(trainer)}) > 1:
            found.append(
                "The callbacks of one Trainer share their engine. Give them the same `engine`."
            )
        if any(map(is_private, trainer.optimizers[:1])):
            found += opacus.private_problems(trainer, self._engine)
        return found

    def _attach(self, fit: Fit, samples: Sequence[Sample]) -> None:
        assert self._run is not None
        first = _all_of(fit.trainer)[0]
        self._pipeline: Pipeline = (
            Pipeline(
                fit.trainer,
                fit.ranks,
                self._name,
                self._engine,
                self._loaders,
                fit.dashboard.say,
                self._stack,
            )
            if self._is_first
            else first._pipeline
        )
        if is_private(fit.trainer.optimizers[0]):
            self._run = self._warn_of_opacus(fit, self._run)
        members, *stand_ins = samples
        self._pipeline.add(
            Comparison(
                members, tuple(stand_ins), self._hide_batches, self._run.seed, self._run.updates
            ),
            self._metrics,
        )
        self._draws = UsedDraws(self._run)
        if self._hide_batches:
            self._loaders.guard_against_edits(members)
        self._training = TrainingSettings(fit.trainer, self._run)
        self._pipeline.observers.append(self._training.observe)

    def _warn_of_opacus(self, fit: Fit, run: Run) -> Run:
        """Returns the run, with the marks by which a later fit can tell that it repeats this one's noise."""
        marks, is_repeated = opacus.mark_streams(fit.trainer, run.marks)
        if self._is_first:
            fit.dashboard.warn(opacus.NOT_PRIVATE, UserWarning)
        if is_repeated:
            fit.dashboard.warn(opacus.REPLAYED)
        return replace(run, marks=[*run.marks, *marks])

    def _progress(self) -> dict[str, Any]:
        assert self._run is not None
        marks = list(dict.fromkeys([*self._run.marks, *self._draws.seeds]))
        draws = {"draws": self._draws.count, "marks": marks}
        return {"problem": self._pipeline.problem(), **draws, **self._training.fields()}

    def _publish(self, fit: Fit) -> None:
        self._pipeline.engine.review()
        if self._pipeline.engine.step_checks.carries_examples:
            fit.dashboard.warn(assumptions.CARRIED)
        if undefined := ", ".join(f"`{key}`" for key in sorted(self._metrics.undefined())):
            fit.dashboard.say(
                f"{self._name} leaves out {undefined}: they need each example's own "
                "gradient, which a clipped or otherwise inseparable step does not have."
            )
        self._write(fit)

    def _write(self, fit: Fit) -> None:
        """Hand the current values to the loggers."""
        fit.dashboard.publish(self._metrics.compute(), self._exposure())

    def _exposure(self) -> Tensor | None:
        """For TensorBoard's histogram: how far the run gives each member away, from 0 to 1."""
        return None

    def _batching(self, fit: Fit) -> advice.Batching:
        return advice.batching(fit.trainer, self._hide_batches, self._pipeline.engine_name)

    def _leave_state(self, fit: Fit) -> None:
        """Write the state into the logger's folder."""
        if fit.trainer.is_global_zero and (folder := state_folder(fit.trainer)):
            write_json(self.state_dict(), f"{folder}/{self._format.file}")


def _all_of(trainer: Any) -> list[ShiftCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, ShiftCallback)]
