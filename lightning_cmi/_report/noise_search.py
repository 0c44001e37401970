"""`find_noise`, which chooses the noise by training a few times, and its result.

This file runs the trainings and reads their values. `noise_goals` chooses each next noise. A
search for the lowest certificate has rules of its own, which are in `certificate_search`.
"""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lightning_cmi._base.arguments import count_setting, real_setting
from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.search import searching
from lightning_cmi._callbacks.base import WatchingCallback
from lightning_cmi._callbacks.closing import beats_constant
from lightning_cmi._report import certificate_search
from lightning_cmi._report.noise_goals import (
    TV_KEY,
    Lowest,
    Target,
    Trial,
    is_total_variation,
    next_noise,
    trained_only,
    unlearned_note,
    unresponsive_note,
)
from lightning_cmi.metrics._certificate import RISK_KEY as CERTIFICATE_KEY
from lightning_cmi.metrics._keyed import interval_keys
from lightning_cmi.metrics._leave_one_out import RISK

_LOG = logging.getLogger("pytorch_lightning.lightning_cmi")
_, _RISK_HIGH = interval_keys(RISK.name)
#: The bounds on the error. Both too little and too much noise raise them, so they have no target.
_KEYS_TO_MINIMIZE = (RISK.name, _RISK_HIGH)
_CAVEAT = (
    "A noise that was chosen on the examples of the reported runs depends on them slightly, which "
    "the bounds do not count. To avoid that, search on other examples of the same number, and "
    "report runs with fresh seeds."
)
_UNPAID = (
    "find_noise: the certificates of these trainings do not pay for a search by `{}`, so do not "
    f'quote them. Search with `key="{CERTIFICATE_KEY}"` for one that does.'
)


class NoiseSearch:
    """The result of :func:`~lightning_cmi.find_noise`: its trainings, and the noise to use."""

    def __init__(
        self,
        goal: Target | Lowest,
        trials: Sequence[Trial],
        certified: certificate_search.CertifiedModel | None = None,
    ) -> None:
        self._goal = goal
        self._trials = trials
        self._certified = certified

    @property
    def certified(self) -> certificate_search.CertifiedModel | None:
        """The model with the lowest certificate, after a search for ``certificate/risk``.

        It has ``risk``, ``weights``, ``noise`` and ``choices``, and prints as one sentence for a
        paper. It is None after a search for another key, or if no training gave a value.
        """
        return self._certified

    @property
    def results(self) -> dict[str, list[Any]]:
        """A dict of four lists, with an entry for each training in the order in which they ran.

        - ``noise``: what ``train`` was given.
        - The key of the search, such as ``bound/tv``: its value, or NaN if the training gave none.
        - ``outcome``: ``"trained"``, ``"diverged"``, or ``"refused"`` by the callback.
        - ``beats_constant``: whether the model does better than always predicting the most frequent
          label, or None if that is not known.
        """
        return {
            "noise": [trial.noise for trial in self._trials],
            self._goal.key: [trial.value for trial in self._trials],
            "outcome": [trial.outcome for trial in self._trials],
            "beats_constant": [trial.beats_constant for trial in self._trials],
        }

    def suggestion(self) -> float | None:
        """Return the noise that met the target, or that gave the lowest value.

        If two trainings lie on either side of the target and neither is close, the noise is
        interpolated. It is None if the target was out of reach, or if no training gave a value. The
        search has warned in these cases, and also if the model at this noise has learned nothing.
        """
        trained = trained_only(self._trials)
        return self._goal.suggestion(trained) if trained else None

    # The booleans can be passed by position, as to the `plot` of Lightning's learning-rate finder.
    def plot(self, suggest: bool = False, show: bool = False, ax: Any = None) -> Any:  # noqa: FBT001, FBT002
        """Plot the key against the noise, with any 95% intervals. This needs matplotlib.

        A red cross marks each model that does no better than a constant prediction.

        Args:
            suggest: Whether to mark the suggested noise.
            show: Whether to call ``plt.show()``.
            ax: The axes to draw on. By default those of a new figure.

        Returns:
            The figure.
        """
        import matplotlib.pyplot as plt

        if ax is None:
            _, ax = plt.subplots(layout="constrained")
        trained = sorted(trained_only(self._trials), key=lambda trial: trial.noise)
        noises = [trial.noise for trial in trained]
        intervals = [trial.interval for trial in trained]
        lows = [low for low, _ in intervals]
        highs = [high for _, high in intervals]
        ax.plot(noises, [trial.value for trial in trained], "o-", color="C0", label=self._goal.key)
        ax.vlines(noises, lows, highs, color="C0", alpha=0.5)
        if unlearned := [trial for trial in trained if trial.beats_constant is False]:
            points = [(trial.noise, trial.value) for trial in unlearned]
            label = "no better than a constant prediction"
            ax.plot(*zip(*points, strict=True), "x", color="C3", markersize=12, label=label)
        for outcome, marker in (("refused", "s"), ("diverged", "X")):
            failed = [trial.noise for trial in self._trials if trial.outcome == outcome]
            if failed:
                ax.plot(failed, [0] * len(failed), marker, color="grey", label=outcome)
        if isinstance(self._goal, Target):
            ax.axhline(self._goal.target, color="grey", linestyle=":", label="target")
        if suggest and (noise := self.suggestion()) is not None:
            ax.axvline(noise, color="C3", linestyle="--", label=f"suggestion: {noise:.3g}")
        is_certificate = self._goal.key == CERTIFICATE_KEY
        ylabel = "certificate" if is_certificate else "estimate, with its 95% interval"
        ax.set(xscale="log", xlabel="noise", ylabel=ylabel)
        ax.grid(alpha=0.25)
        ax.legend()
        if show:
            plt.show()
        return ax.figure


def find_noise(
    train: Callable[[float], Any],
    start: float,
    *,
    target: float = 0.5,
    key: str = TV_KEY,
    max_runs: int = 6,
) -> NoiseSearch:
    """Train a few times, to find the noise at which a bound meets a target, or is lowest.

    For a bound on the gap, such as ``bound/tv``, more noise always helps, so the search aims at
    ``target``. It stops at a value that is within 0.05 of the target, and also within a fifth of
    it. A bound on the error rises with too little noise and with too much. So for ``risk/bound``,
    ``risk_high/bound`` and ``certificate/risk``, the search uses all its trainings to look for the
    lowest value. :doc:`/noise` is the guide.

    A training that diverges, or that is refused for too little noise, counts as a run, and the
    search goes on. The search warns if the target is out of reach, and if the model that it has
    found does no better than always predicting the most frequent label.

    With ``key="certificate/risk"``, every noise comes from one fixed grid of 121, from 1e-8 to 1e4.
    A :class:`RiskCertificate` that is made inside ``train`` multiplies its ``choices`` by 121, so
    the lowest certificate holds although it was picked. It holds only for the weights of its own
    training, which the result has in ``certified.weights``.

    Args:
        train: A function that takes a noise, trains a new model with a new callback, and returns
            the Trainer. A larger number must mean more noise, best in proportion to its standard
            deviation: write ``beta=1 / noise**2``.
        start: The first noise to try. It may be off by a factor of 100 or more.
        target: The value to reach. A search for the lowest value ignores it.
        key: One of the three bounds on the error, or any logged key that falls as the noise grows.
        max_runs: The largest number of trainings.

    Returns:
        The trainings and what they suggest. Like the result of Lightning's ``lr_find``, it has
        ``suggestion()``, ``results`` and ``plot()``. It also has ``certified``.

    Raises:
        UnsupportedSetupError: If the callback refuses the training whatever the noise.
        TypeError: If ``train`` does not return a Trainer.
        ValueError: If an argument is out of its range, if the Trainer has no value for ``key``, or
            if a training's certificate would not hold for the model that the search reports.
    """
    first_noise = real_setting("start", start)
    target = real_setting("target", target)
    max_runs = count_setting("max_runs", max_runs)
    is_unreachable = is_total_variation(key) and target >= 1
    if first_noise == 0 or target == 0 or is_unreachable:
        raise ValueError(
            f"`start` is {start!r} and `target` {target!r}. Set both above 0, and a total "
            "variation below 1."
        )
    if key == CERTIFICATE_KEY:
        return _find_lowest_certificate(train, first_noise, max_runs)

    goal = Lowest(key) if key in _KEYS_TO_MINIMIZE else Target(key, target)
    trials = _run_trials(train, partial(_read_trial, key=key), goal, first_noise, max_runs)
    if problem := _problem(goal, trials):
        warnings.warn(problem, stacklevel=2)
    search = NoiseSearch(goal, trials)
    suggestion = search.suggestion()
    if suggestion is not None and not _is_best_unlearned(goal, trials):
        _LOG.info(f"find_noise suggests the noise {suggestion:.3g}. {_CAVEAT}")
    return search


def _find_lowest_certificate(
    train: Callable[[float], Any], start: float, max_runs: int
) -> NoiseSearch:
    """`find_noise` for `certificate/risk`."""
    certificate_search.check_start(start)
    goal = certificate_search.LowestCertificate(CERTIFICATE_KEY)
    first_noise = goal.candidate(start, trials=[])
    assert first_noise is not None
    reader = certificate_search.CertificateReader()
    with searching(len(certificate_search.GRID)):
        trials = _run_trials(train, reader.read, goal, first_noise, max_runs)
    if problem := _problem(goal, trials):
        warnings.warn(problem, stacklevel=3)
    if reader.best is not None and not _is_best_unlearned(goal, trials):
        _LOG.info(certificate_search.conclusion(reader.best))
    return NoiseSearch(goal, trials, reader.best)


def _is_best_unlearned(goal: Target | Lowest, trials: Sequence[Trial]) -> bool:
    """Whether the search has found a model that only guesses. It then ends with its warning."""
    return goal.best(trained_only(trials)).beats_constant is False


def _problem(goal: Target | Lowest, trials: Sequence[Trial]) -> str | None:
    """The warning for a search that has not reached its goal."""
    trained = trained_only(trials)
    if trained:
        notes = [
            goal.shortfall(trained),
            unlearned_note(goal, trained),
            unresponsive_note(goal.key, trained),
        ]
    else:
        notes = ["No training gave a value. Lower the learning rate."]
    return f"find_noise: {' '.join(filter(None, notes))}" if any(notes) else None


def _run_trials(
    train: Callable[[float], Any],
    read: Callable[[Any, float], Trial],
    goal: Target | Lowest,
    noise: float,
    max_runs: int,
) -> list[Trial]:
    """Train, from this noise on, until the goal is met or no training or noise is left.

    `read` makes a trial of the Trainer that `train` has returned, and of its noise.
    """
    trials: list[Trial] = []
    refusals: list[str] = []
    for number in range(1, max_runs + 1):
        try:
            trainer = train(noise)
        except UnsupportedSetupError as error:
            all_were_refused = len(refusals) == len(trials)
            is_same_refusal = str(error) in refusals
            if all_were_refused and (is_same_refusal or number == max_runs):
                raise  # The noise is not the cause.
            refusals.append(str(error))
            trial = Trial(noise, "refused")
            result = f"refused. {error}"
        else:
            _check_is_trainer(trainer)
            trial = read(trainer, noise)
            result = "diverged"
            if trial.outcome == "trained":
                result = f"{goal.key} = {goal.describe(trial.value)}"
            if trial.beats_constant is False:
                result += ", but the model does no better than a constant prediction"
            del trainer  # Free it and its model before the next ones are built.
        trials.append(trial)
        _LOG.info(
            f"find_noise, training {number} of at most {max_runs}, at noise {noise:.3g}: {result}"
        )
        if goal.is_met(trained_only(trials)):
            break
        following = next_noise(goal, trials)
        if following is None:
            break
        noise = following
    return trials


def _check_is_trainer(returned: Any) -> None:
    if not hasattr(returned, "callback_metrics"):
        raise TypeError(
            f"`train` returned {type(returned).__name__}. It must return its Trainer, after `fit`."
        )


def _read_trial(trainer: Any, noise: float, key: str) -> Trial:
    """Read a key's value from the Trainer that `train` returned.

    Our callbacks are asked directly, since testing a model clears `trainer.callback_metrics`.
    """
    if certificate_search.certificate_callbacks(trainer):
        warnings.warn(_UNPAID.format(key), stacklevel=4)
    values = dict(trainer.callback_metrics)
    llr = None
    for callback in getattr(trainer, "callbacks", ()):
        if isinstance(callback, WatchingCallback) and key in (computed := callback.compute()):
            values = computed
            first_sums = callback._metrics.sums()[0]  # The first metric holds the run's test.
            llr = getattr(first_sums, "llr", None)
    if key not in values:
        raise ValueError(
            f"The Trainer that `train` returned has no `{key}`. Give it the callback that logs "
            f"that: `CMIBound` for `{TV_KEY}`, or `LeaveOneOutBound` for `{RISK.name}`."
        )
    value = float(values[key])
    if not math.isfinite(value):
        return Trial(noise, "diverged")
    low, high = (float(values.get(end, math.nan)) for end in interval_keys(key))
    return Trial(noise, "trained", value, (low, high), llr, beats_constant(trainer))
