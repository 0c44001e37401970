"""The base of the callbacks: what they all do in Lightning's hooks.

A run is one model's training, which may take several fits. The base keeps a run's metrics across
fits, checkpoints and processes. Within one fit:

1. ``on_train_start`` checks the set-up, and has the subclass attach itself to the optimizer.
2. Each update adds to the metrics. That does not pass through this file: see ``pipeline.py``.
3. At logging steps, ``_report`` hands the metrics' values to the dashboard.
4. ``_close`` detaches everything, however the fit ends.
"""

import copy
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_cmi._base.errors import UnsupportedSetupError, refuse
from lightning_cmi._base.history import History
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.run import Run
from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._base.stored import Format, State
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._callbacks.fit import Fit, Start
from lightning_cmi._callbacks.handover import Handover
from lightning_cmi._callbacks.plot import draw
from lightning_cmi._callbacks.update_guard import CUT_SHORT, UpdateGuard
from lightning_cmi._data.examples import Source
from lightning_cmi._lightning import assumptions, charts, internals, problems, sources
from lightning_cmi._lightning.dashboard import DIVERGED, Dashboard
from lightning_cmi._lightning.key_clashes import refuse_key_clashes
from lightning_cmi._lightning.namespaces import Callback
from lightning_cmi._lightning.rescue import save_training
from lightning_cmi._state.modes import TorchModes
from lightning_cmi._state.randomness import kernel_dropout_problem
from lightning_cmi.metrics._collection import RunMetrics
from lightning_cmi.metrics._keyed import KeyedMetric


class WatchingCallback(Callback):
    """A Lightning callback that keeps the metrics of one run, and logs their values.

    A subclass says which examples it follows (``_start``), which metrics it has
    (``_built_in_metrics``), and how each update reaches them (``_attach``).

    Args:
        metrics: The run's metrics. The built-in ones join when training starts.
        seed: The user's ``seed`` argument.
    """

    #: The format of ``state_dict``.
    _format: ClassVar[Format]

    def __init__(self, metrics: RunMetrics, seed: int | None) -> None:
        self._metrics = metrics
        self._given_seed = seed
        #: What the sums belong to. During a fit it lags behind: ``_current_run`` is up to date.
        self._run: Run | None = None
        #: The values that the run has reported, for ``plot``.
        self._history = History()
        #: None outside of training.
        self._fit: Fit | None = None
        #: Undoes whatever has been attached to the Trainer, the optimizer and the loaders.
        self._stack = UndoStack()
        self._handover = Handover()
        #: Whether this fit has loaded the callback's state.
        self._resumed = False
        self._after_lr_find = False
        #: Whether the Trainer is validating, testing or predicting, outside of a fit.
        self._evaluating = False
        #: The checkpoint whose state Lightning is about to load, for error messages.
        self._ckpt_path: object = None

    # What the user reads.

    @property
    def metrics(self) -> RunMetrics:
        """The :class:`~torchmetrics.MetricCollection` from which the logged values are computed.

        The collection is live: it follows the training, and can be read at any step. It holds each
        metric under the first key that the metric logs, as in ``callback.metrics["bound/tv"]``.
        The built-in metrics join it when training starts. They cover the whole run, so the
        collection can be neither reset nor replaced. A metric's ``interval()`` is the logged one,
        and a metric whose key is left out of the logs gives NaN.
        """
        self._load_handover()
        if "metrics" in vars(self):
            return vars(self)["metrics"]
        self._hand_out_metrics()
        return self._metrics

    @metrics.setter
    def metrics(self, value: Any) -> None:
        # A subclass written against the first release may use this name for its own attribute.
        if type(self).__module__.startswith("lightning_cmi."):
            raise AttributeError(
                "`metrics` cannot be replaced. Pass your own as `CMIBound(metrics=...)`."
            )
        vars(self)["metrics"] = value

    def compute(self) -> dict[str, Tensor]:
        """Compute the value of every logged key, for the run so far.

        Call it after ``trainer.fit``, or from any hook during the fit. It changes nothing in the
        training or in later values.

        Returns:
            A float64 scalar on the CPU for each key. The bounds are NaN if training has diverged.

        Raises:
            RuntimeError: If the callback has not seen any training.
            UnsupportedSetupError: If a check has failed, so that the values would not be exact.
        """
        self._valid_run()
        self._evaluate_model()
        return self._metrics.compute()

    def plot(self, ax: Any = None) -> tuple[Any, Any]:
        """Draw the run so far: each bound against the number of updates.

        A shaded band is a 95% interval. It starts at the 30th update, since one run's interval is
        not reliable before then. A dotted line marks the level from which a bound says nothing (is
        vacuous), if the curves come near that level. :class:`~lightning_cmi.RiskCertificate` has a
        second panel for its information, and :class:`~lightning_cmi.GradientDispersion` has one for
        the dispersion.

        The curves are the values that the callback has reported, so they need no logger, and they
        continue after a checkpoint is resumed. Of a long run, up to 257 evenly spread reports are
        kept. During a fit the curves end at the latest report, since plotting never runs the model.

        Args:
            ax: The :class:`~matplotlib.axes.Axes` to draw the first panel on, or a list with one
                Axes for each panel. By default all panels go side by side into a new figure.

        Returns:
            The :class:`~matplotlib.figure.Figure`, and its Axes. If a new figure has several
            panels, their Axes come as an array.

        Raises:
            ImportError: If matplotlib is missing. It comes with the extra ``plot``.
            RuntimeError: If the callback has not seen any training.
            UnsupportedSetupError: If a check has failed, so that the values would not be exact.
            ValueError: If ``ax`` holds anything but Axes, or more Axes than there are panels.
        """
        run = self._valid_run()
        history = copy.deepcopy(self._history)
        if self._fit is None:
            # The last report may be older than the sums, as after an interrupt, and an earlier
            # release stored no reports at all. After a failed fit, the members' losses are unknown,
            # and `LeaveOneOutBound` has no value to add.
            with suppress(RuntimeError):
                values = self._metrics.compute()
                history.add(run.updates, {key: float(value) for key, value in values.items()})
        return draw(history, charts.panels(self._metrics.declared, history.curves), ax)

    def state_dict(self) -> State:
        """Return all that the callback knows of its run. Lightning puts this into checkpoints.

        ``load_state_dict`` takes it back, in this release or a later one. It holds only tensors
        and plain values, so a checkpoint still loads with ``weights_only=True``.

        Returns:
            A dict with the format's ``version``, a description of the ``run``, the ``sums`` behind
            the logged values, the states of your own ``metrics``, and the ``history`` that
            :meth:`plot` draws. Before any training, the dict is empty.
        """
        self._evaluate_model()
        run = self._current_run()
        if run is None:
            return {}
        stored_run = run.as_stored(
            baselines=not self._metrics.undefined(), diverged=self._metrics.diverged
        )
        history = self._history.as_stored()
        return self._format.write(run=stored_run, **self._metrics.stored(), history=history)

    def __getstate__(self) -> dict[str, Any]:
        """What is pickled or copied: the run as it stands now, without the fit."""
        self._evaluate_model()
        run = self._current_run()
        return {
            **vars(self),
            "_run": run,
            "_fit": None,
            "_stack": UndoStack(),
            # Lightning sets these two on every callback, as methods of the user's module.
            "log": None,
            "log_dict": None,
        }

    # Lightning's hooks, in the order in which it calls them.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """End any earlier fit, and refuse a strategy that might not get as far as training."""
        self._evaluating = stage != "fit"
        if stage == "fit":
            self._close()
            refuse(self._name, [problems.strategy_problem(trainer)])
            self._resumed = False
            self._after_lr_find |= assumptions.uses_lr_find(trainer)
        self._stack.open()
        refuse_key_clashes(trainer, lambda: self._metrics.names, self._stack)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Note the checkpoint's path, if ``load_state_dict`` will get a state from it."""
        has_our_state = checkpoint.get("callbacks", {}).get(self.state_key)
        self._ckpt_path = trainer.ckpt_path if has_our_state else None

    def load_state_dict(self, state_dict: State) -> None:
        """Take over the run that :meth:`state_dict` has saved, in this release or an earlier one.

        Lightning calls this when it resumes from a checkpoint. Call it yourself to read a finished
        run with :meth:`compute` or :meth:`plot`, without a Trainer.

        Args:
            state_dict: The saved state. A checkpoint has it under ``"callbacks"``, by the name of
                the callback's class.

        Raises:
            ValueError: If the state is damaged, or is that of another kind of callback or of a
                later release.
        """
        file = self._ckpt_path
        self._ckpt_path = None
        if self._current_run() is not None and self._evaluating:
            # `trainer.test(ckpt_path="best")` must not take back the steps that led to that choice.
            return
        self._load(state_dict, file)
        self._resumed = True

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Begin to watch a fit.

        1. Check the set-up, and choose the examples to follow.
        2. Make new metrics, unless this fit continues a run.
        3. Attach to the training.
        4. Set up what all our callbacks share: the charts, and the guard around each update.
        5. Act on the conditions that look broken.
        """
        refuse(self._name, [problems.lazy_problem(pl_module), kernel_dropout_problem(pl_module)])
        earlier = self._current_run()
        ranks = Ranks(trainer.world_size)
        weights = assumptions.weights_hash(pl_module)
        start = self._checked_start(trainer, ranks, earlier, weights)
        assert start.run is not None

        if earlier is None:
            self._stack.callback(self._forget_unstarted_run)
            self._metrics.restart(self._built_in_metrics(start.run))
        self._run = earlier or start.run
        self._metrics.move(pl_module.device)

        data = [sample.source for sample in start.samples]
        fit = Fit(
            trainer=trainer,
            ranks=ranks,
            dashboard=Dashboard(
                trainer, self._name, self._metrics, self._history, self._run.warnings
            ),
            assumptions=self._assumptions(trainer, data, ranks),
            modes=TorchModes.current(pl_module.device),
        )
        self._fit = self._attach(fit, start)
        if start.note:
            fit.dashboard.say(start.note)

        callbacks = watching_callbacks(trainer)
        if self is callbacks[-1]:  # so all the others are attached already
            all_metrics = [callback._metrics for callback in callbacks]
            fit.dashboard.add_charts(all_metrics)
            guard = UpdateGuard(trainer, all_metrics, partial(_note_cut_short, callbacks))
            guard.attach(self._stack)

        warnings = [*filter(None, start.warnings), *fit.assumptions.broken()]
        if earlier is None and weights in assumptions.finished_weights:
            warnings.append(assumptions.PRETRAINED)
        if self._after_lr_find:
            warnings.append(assumptions.LR_FIND)
        self._act_on_conditions(fit, warnings)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Report after a logging step, and after the last batch of an epoch."""
        if self._fit is None:
            return
        is_logging_step = self._fit.dashboard.is_due() and not internals.is_accumulating(trainer)
        if is_logging_step or trainer.is_last_batch:
            self._report()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Report, since checkpoints and early stopping read the values after validation."""
        self._report()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Report, also for an epoch that has stopped before its last batch."""
        self._report()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Make the last report, and detach."""
        self._finish()
        self._close()
        if trainer.is_global_zero and internals.is_spawned(trainer):
            self._handover.leave(self.state_dict())

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Detach after an error or an interrupt, and save the training if a refusal stopped it.

        The first of our callbacks ends the fit for all, since the checkpoint reads every state.
        """
        self._stack.close()  # this also ends any side pass whose own clean-up was interrupted
        if isinstance(exception, KeyboardInterrupt) and self._fit is not None:
            # The interrupt may have come inside one of Lightning's own context managers.
            self._fit.modes.restore()
        callbacks = watching_callbacks(trainer)
        if isinstance(exception, Exception):
            for callback in callbacks:
                callback._stop_evaluating()  # after an error, the model may not run any more
        with ExitStack() as closing:
            for callback in callbacks:
                closing.callback(callback._close)
            if any(callback._fit for callback in callbacks):
                save_training(trainer, exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Detach whatever is still attached."""
        self._evaluating = False
        self._close()

    # What a subclass provides.

    def _start(self, trainer: Any, ranks: Ranks, train: Source | None, seed: int) -> Start:
        """Check the set-up, and choose the examples to follow.

        ``train`` is the training set, or None if its loader cannot be followed.
        """
        raise NotImplementedError

    def _built_in_metrics(self, run: Run) -> list[KeyedMetric]:
        """New metrics for this run."""
        raise NotImplementedError

    def _attach(self, fit: Fit, start: Start) -> Fit:
        """Have the metrics updated at each step, until ``_stack`` is closed.

        Returns:
            The fit, extended by the objects that do so.
        """
        raise NotImplementedError

    def _progress(self) -> dict[str, Any]:
        """The fields of ``Run`` that only the running fit knows. It may wait for the device."""
        raise NotImplementedError

    def _assumptions(
        self, trainer: Any, data: Sequence[Source], ranks: Ranks
    ) -> assumptions.Assumptions:
        """What watches the conditions of the bounds during a fit on these sets of examples."""
        return assumptions.Assumptions(trainer, data, self._metrics.names, ranks)

    def _act_on_conditions(self, fit: Fit, broken: Iterable[str]) -> None:
        """Warn of some conditions that look broken, each given by its message."""
        fit.dashboard.warn_of(broken)

    def _evaluate_model(self) -> None:
        """Give the metrics whatever they need of the model at its current weights.

        It is called before their values are read. It changes no sum, and nothing in the training.
        """

    def _hand_out_metrics(self) -> None:
        """Prepare for the user to read the metrics without the callback, now or at a later step."""

    def _stop_evaluating(self) -> None:
        """Have ``_evaluate_model`` do nothing for the rest of this fit."""

    def _review_engine(self) -> None:
        """Let the engine act on the checks that it has left on the device.

        This may refuse the run or change the engine, so only ``_report`` calls it.
        """

    def _publish(self) -> None:
        """Hand the current values to the dashboard."""
        self._running_fit.dashboard.publish(self._metrics.compute())

    def _finish(self) -> None:
        """Make the last report of a fit that has ended normally."""
        raise NotImplementedError

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _running_fit(self) -> Fit:
        """``_fit``, for code that runs only during training. A subclass declares its own type."""
        if self._fit is None:
            raise AttributeError(f"{self._name} is not in a fit.")
        return self._fit

    # Starting.

    def _checked_start(
        self, trainer: Any, ranks: Ranks, earlier: Run | None, weights: int
    ) -> Start:
        """The subclass's ``Start``, or one error that lists all problems of the set-up.

        ``earlier`` is the run that this fit continues, and ``weights`` the hash of its weights.
        """
        train, train_problem = sources.training_source(trainer, ranks)
        seed = ranks.shared_seed(self._given_seed, earlier.seed if earlier else None)
        start = self._start(trainer, ranks, train, seed)
        found = [
            problems.continuity_problem(
                trainer, self._name, earlier, weights, resumed=self._resumed
            ),
            *start.problems,
            *problems.trainer_problems(trainer),
            train_problem,
        ]
        if start.run is not None:
            found += self._run_problems(start.run, earlier, ranks)
        refuse(self._name, found)
        return start

    def _run_problems(self, run: Run, earlier: Run | None, ranks: Ranks) -> list[str | None]:
        """Why this fit's run disagrees with that of the other processes, or of earlier fits."""
        found = [earlier.problem if earlier else None]
        data_hashes = ranks.gather([derive_seed(run.data)])  # one for each process
        if len(data_hashes.unique()) > 1:
            found.append(
                "The processes hold different data. "
                "Give each the whole dataset, and split it with one seed."
            )
        if earlier and (names := earlier.differences(run)):
            found.append(
                f"The sums so far were made with other {' and other '.join(names)}. Continue with "
                f"the same settings, data and split, or start from scratch with a new {self._name}."
            )
        return found

    def _forget_unstarted_run(self) -> None:
        """Leave the callback as good as new if its first ``on_train_start`` did not finish."""
        if self._fit is None:
            self._run = None

    # Reporting.

    def _report(self) -> None:
        """Publish the current values, unless they are published already.

        1. Wait for the device, and stop if a check has failed.
        2. Act on the conditions that look broken.
        3. Review the engine.
        4. Compute the values, and publish them.
        """
        fit = self._fit
        if fit is None:
            return
        # Even without new values, since a reset may follow the last update.
        fit.dashboard.warn_of(self._metrics.own_warnings())
        if fit.reported_updates == self._metrics.updates:
            return
        fit.reported_updates = self._metrics.updates

        self._record_progress(fit)
        self._valid_run()

        has_diverged = self._metrics.diverged
        self._act_on_conditions(fit, fit.assumptions.broken())
        if has_diverged:
            fit.dashboard.warn(DIVERGED, UserWarning)

        self._review_engine()
        self._publish()

    def _record_progress(self, fit: Fit) -> None:
        """Bring ``_run`` up to date, which waits for the device.

        If a check has failed or training has diverged, the sums become NaN for good.
        """
        self._run = self._current_run()
        assert self._run is not None
        if self._run.problem or assumptions.has_diverged(fit.trainer.lightning_module):
            self._metrics.invalidate()

    # The run, and its state.

    def _current_run(self) -> Run | None:
        """The run as it stands now, or None before any training. It may wait for the device."""
        self._load_handover()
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

    def _valid_run(self) -> Run:
        """The current run. It raises if there is none, or if its sums cannot be trusted."""
        run = self._current_run()
        if run is None:
            raise RuntimeError(
                f"{self._name} has not seen any training yet. Call `trainer.fit` first."
            )
        if run.problem:
            raise UnsupportedSetupError(run.problem)
        return run

    def _load_handover(self) -> None:
        """Take over the state of a copy of this callback that has trained in a spawned process."""
        if self._fit is None and (state := self._handover.collect()) is not None:
            self._load(state)

    def _load(self, stored: State, file: object = None) -> None:
        """Replace the run and its metrics by a stored state. ``file`` is for error messages."""
        state = self._format.read(stored, file)
        run = Run.from_stored(state["run"])
        self._metrics.restart(self._built_in_metrics(run), state)
        self._history.load(state["history"])
        self._run = run

    def _close(self) -> None:
        """Detach, and end the fit if there is one. It is harmless to call it twice."""
        self._stack.close()
        fit = self._fit
        if fit is None:
            return
        self._record_progress(fit)
        assert self._run is not None
        # A later fit may continue the sums only from these weights.
        weights = assumptions.weights_hash(fit.trainer.lightning_module)
        self._run = replace(self._run, weights=weights)
        self._metrics.move(torch.device("cpu"))
        if self._run.updates:
            assumptions.finished_weights.add(weights)
        # This comes last, so that `on_exception` closes again if an interrupt has come before it.
        self._fit = None


def _note_cut_short(callbacks: Sequence[WatchingCallback]) -> None:
    for callback in callbacks:
        if callback._fit is not None:
            callback._fit.is_cut_short = True


def watching_callbacks(trainer: Any) -> list[WatchingCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, WatchingCallback)]
