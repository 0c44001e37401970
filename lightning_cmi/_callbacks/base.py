"""What all callbacks do alike: keep their metrics across fits, checkpoints and processes, and report on time."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_cmi._base.errors import UnsupportedSetupError, refuse
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.run import Run
from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._base.stored import Format, State
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._callbacks.handover import Handover
from lightning_cmi._callbacks.update_guard import CUT_SHORT, UpdateGuard
from lightning_cmi._data.examples import Source
from lightning_cmi._data.sample import Sample
from lightning_cmi._lightning import assumptions, internals, problems, sources
from lightning_cmi._lightning.dashboard import Dashboard
from lightning_cmi._lightning.key_clashes import refuse_key_clashes
from lightning_cmi._lightning.namespaces import Callback
from lightning_cmi._lightning.rescue import save_training
from lightning_cmi._state.modes import TorchModes
from lightning_cmi._state.randomness import kernel_dropout_problem
from lightning_cmi.metrics._collection import RunMetrics
from lightning_cmi.metrics._keyed import KeyedMetric

_OF_ONE_FIT = ("_fit", "_pipeline", "_loaders", "_runner", "_training")
_SET_BY_LIGHTNING = ("log", "log_dict")


@dataclass(frozen=True)
class Start:
    """What a callback makes of a set-up. Without a ``run`` it could not get that far, and there are ``problems``."""

    problems: Sequence[str | None]
    run: Run | None = None
    #: The examples that it follows: first of the training set, then of any held-out set.
    samples: Sequence[Sample] = ()
    warnings: Sequence[str | None] = ()
    note: str | None = None


@dataclass
class Fit:
    """What lives from ``on_train_start`` until the end of one fit."""

    trainer: Any
    ranks: Ranks
    dashboard: Dashboard
    assumptions: assumptions.Assumptions
    #: Torch's global modes when training began.
    modes: TorchModes
    reported: int = -1  # the number of updates at the last report
    #: Whether an update was cut short, so that the sums and the weights may disagree.
    is_cut_short: bool = False


class WatchingCallback(Callback):
    """A subclass says whom it follows, which metrics it has, and how terms get to them."""

    _format: ClassVar[Format]

    def __init__(self, metrics: RunMetrics, seed: int | None) -> None:
        self._metrics, self._given_seed = metrics, seed
        self._run: Run | None = None
        self._fit: Fit | None = None
        self._stack = UndoStack()  # undoes whatever a fit has attached
        self._handover = Handover()
        self._resumed = self._after_lr_find = self._evaluating = False
        self._ckpt_path: object = None  # of the state that Lightning is about to load

    @property
    def metrics(self) -> RunMetrics:
        """The live ``MetricCollection`` behind the logged values. Ours join it when training starts."""
        self._collect()
        return vars(self).get("metrics", self._metrics)

    @metrics.setter
    def metrics(self, value: Any) -> None:
        """A subclass that was written against the first release may use this name for an attribute of its own."""
        if type(self).__module__.startswith("lightning_cmi."):
            raise AttributeError(
                "`metrics` cannot be replaced. Pass your own as `CMIBound(metrics=...)`."
            )
        vars(self)["metrics"] = value

    def compute(self) -> dict[str, Tensor]:
        """The current value of every logged key, as float64 scalars on the CPU."""
        self._sound_run()
        return self._metrics.compute()

    def state_dict(self) -> State:
        """The sums and what they belong to, as tensors and plain values, with a format version."""
        if (run := self._current_run()) is None:
            return {}
        stored = run.as_stored(
            baselines=not self._metrics.undefined(), diverged=self._metrics.diverged
        )
        return self._format.write(run=stored, **self._metrics.stored())

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._ckpt_path = (
            trainer.ckpt_path if checkpoint.get("callbacks", {}).get(self.state_key) else None
        )

    def load_state_dict(self, state_dict: State) -> None:
        file, self._ckpt_path = self._ckpt_path, None
        if self._current_run() is not None and self._evaluating:
            return  # `trainer.test(ckpt_path="best")` must not take back the steps that led to choosing it
        self._load(state_dict, file)
        self._resumed = True

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._evaluating = stage != "fit"
        if stage == "fit":
            self._close()
            refuse(
                self._name, [problems.strategy_problem(trainer)]
            )  # such a strategy may not get as far as training
            self._resumed = False
            self._after_lr_find |= assumptions.uses_lr_find(trainer)
        self._stack.open()
        refuse_key_clashes(trainer, lambda: self._metrics.names, self._stack)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        refuse(self._name, [problems.lazy_problem(pl_module), kernel_dropout_problem(pl_module)])
        earlier, ranks, weights = (
            self._current_run(),
            Ranks(trainer.world_size),
            assumptions.weights_hash(pl_module),
        )
        train, train_problem = sources.training_source(trainer, ranks)
        start = self._start(
            trainer,
            ranks,
            train,
            ranks.shared_seed(self._given_seed, earlier.seed if earlier else None),
        )
        found = [
            problems.continuity_problem(trainer, self._name, earlier, self._resumed, weights),
            *start.problems,
        ]
        found += [*problems.trainer_problems(trainer), train_problem]
        refuse(
            self._name,
            [*found, *(self._run_problems(start.run, earlier, ranks) if start.run else ())],
        )
        assert start.run is not None
        if earlier is None:
            self._stack.callback(self._forget_unstarted_run)
            self._metrics.restart(self._our_metrics(start.run))
        self._run = earlier or start.run
        self._metrics.move(pl_module.device)
        dashboard = Dashboard(trainer, self._name, self._metrics, self._run.warnings)
        conditions = assumptions.Assumptions(
            trainer, [x.source for x in start.samples], self._metrics.names, ranks
        )
        fit = Fit(trainer, ranks, dashboard, conditions, TorchModes.current(pl_module.device))
        self._attach(fit, start.samples)
        self._fit = fit
        if start.note:
            dashboard.say(start.note)
        if self is (ours := _all_of(trainer))[-1]:
            all_metrics = [callback._metrics for callback in ours]
            dashboard.add_charts(all_metrics)
            UpdateGuard(trainer, all_metrics, partial(_note_cut_short, ours)).attach(self._stack)
        pretrained = (
            assumptions.PRETRAINED
            if earlier is None and weights in assumptions.finished_weights
            else None
        )
        warnings = [
            *start.warnings,
            *conditions.broken(),
            pretrained,
            assumptions.LR_FIND * self._after_lr_find,
        ]
        dashboard.warn_of(filter(None, warnings), diverged=False)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit and (
            trainer.is_last_batch
            or (self._fit.dashboard.is_due() and not internals.is_accumulating(trainer))
        ):
            self._report()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._report()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._report()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        assert self._fit is not None
        self._finish(self._fit)
        self._close()
        if trainer.is_global_zero and internals.is_spawned(trainer):
            self._handover.leave(self.state_dict())

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """The first of our callbacks ends the fit for all, since the checkpoint reads the state of each."""
        self._stack.close()  # also any side pass whose own clean-up was interrupted
        if isinstance(exception, KeyboardInterrupt) and self._fit is not None:
            self._fit.modes.restore()  # it may have come inside one of Lightning's own context managers
        if isinstance(exception, Exception):
            for callback in _all_of(trainer):
                callback._model_failed()
        with ExitStack() as closing:
            for callback in _all_of(trainer):
                closing.callback(callback._close)
            if any(callback._fit for callback in _all_of(trainer)):
                save_training(trainer, exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._evaluating = False
        self._close()

    def __getstate__(self) -> dict[str, Any]:
        run = self._current_run()
        return {
            **vars(self),
            **dict.fromkeys(_OF_ONE_FIT + _SET_BY_LIGHTNING),
            "_stack": UndoStack(),
            "_run": run,
        }

    def _start(self, trainer: Any, ranks: Ranks, train: Source | None, seed: int) -> Start:
        """Check the set-up, and choose whom to follow. ``train`` is None if its loader cannot be followed."""
        raise NotImplementedError

    def _our_metrics(self, run: Run) -> list[KeyedMetric]:
        raise NotImplementedError

    def _attach(self, fit: Fit, samples: Sequence[Sample]) -> None:
        """Have the metrics updated at each step, until ``_stack`` is closed."""
        raise NotImplementedError

    def _progress(self) -> dict[str, Any]:
        """The fields of ``Run`` that only the running fit knows. It may wait for the device."""
        raise NotImplementedError

    def _model_failed(self) -> None:
        """After an error, unlike after an interrupt, the model may not run any more."""

    def _publish(self, fit: Fit) -> None:
        fit.dashboard.publish(self._metrics.compute())

    def _finish(self, fit: Fit) -> None:
        self._report()

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _forget_unstarted_run(self) -> None:
        """A callback whose first ``on_train_start`` did not come to its end is as good as new."""
        if self._fit is None:
            self._run = None

    def _run_problems(self, run: Run, earlier: Run | None, ranks: Ranks) -> list[str | None]:
        found = [earlier.problem if earlier else None]
        if len(ranks.gather([derive_seed(run.data)]).unique()) > 1:
            found.append(
                "The processes hold different data. Give each the whole dataset, and split it with one seed."
            )
        if earlier and (names := earlier.differences(run)):
            found.append(
                f"The sums so far were made with other {' and other '.join(names)}. "
                f"Continue with the same settings, data and split, or start from scratch with a new {self._name}."
            )
        return found

    def _report(self) -> None:
        """Publish the current values, unless they are published already."""
        if (fit := self._fit) is None:
            return
        fit.dashboard.warn_of(
            self._metrics.own_warnings(), diverged=False
        )  # a reset may follow the last update
        if fit.reported != self._metrics.updates:
            fit.reported = self._metrics.updates
            self._settle(fit)
            self._sound_run()
            fit.dashboard.warn_of(fit.assumptions.broken(), self._metrics.diverged)
            self._publish(fit)

    def _settle(self, fit: Fit) -> None:
        """Wait for the device. If training has diverged or a check has failed, no sum may be read as a number again."""
        self._run = self._current_run()
        if (self._run and self._run.problem) or assumptions.has_diverged(
            fit.trainer.lightning_module
        ):
            self._metrics.spoil()

    def _current_run(self) -> Run | None:
        self._collect()
        if self._run is None or self._fit is None:
            return self._run
        progress = self._progress()
        if self._fit.is_cut_short and not progress["problem"]:
            progress["problem"] = CUT_SHORT
        return replace(
            self._run,
            updates=self._metrics.updates,
            warnings=list(self._fit.dashboard.warned),
            **progress,
        )

    def _sound_run(self) -> Run:
        if (run := self._current_run()) is None:
            raise RuntimeError(
                f"{self._name} has not seen any training yet. Call `trainer.fit` first."
            )
        if run.problem:
            raise UnsupportedSetupError(run.problem)
        return run

    def _collect(self) -> None:
        if self._fit is None and (state := self._handover.collect()) is not None:
            self._load(state)

    def _load(self, stored: State, file: object = None) -> None:
        state = self._format.read(stored, file)
        run = Run.from_stored(state["run"])
        self._metrics.restart(self._our_metrics(run), state)
        self._run = run

    def _close(self) -> None:
        """Detach, and note where the weights stand, so that a later fit can be held to continue from there."""
        self._stack.close()
        if (fit := self._fit) is not None:
            self._settle(fit)
            assert self._run is not None
            self._run = replace(
                self._run, weights=assumptions.weights_hash(fit.trainer.lightning_module)
            )
            self._metrics.move(torch.device("cpu"))
            if self._run.updates:
                assumptions.finished_weights.add(self._run.weights)
            # Last, so that `on_exception` closes again if an interrupt has come before this.
            vars(self).update(dict.fromkeys(_OF_ONE_FIT))


def _note_cut_short(callbacks: Sequence[WatchingCallback]) -> None:
    for callback in callbacks:
        if callback._fit is not None:
            callback._fit.is_cut_short = True


def _all_of(trainer: Any) -> list[WatchingCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, WatchingCallback)]
