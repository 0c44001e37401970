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
    """The trainings that :func:`find_noise` made, and the noise that they suggest."""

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
        """After a search for ``certificate/risk``, the lowest with the weights that it holds for.

        It has ``risk``, ``weights``, ``noise`` and ``choices``, and prints as one sentence. It is
        None for another key, or if no training gave a value.
        """
        return self._certified

    @property
    def results(self) -> dict[str, list[Any]]:
        """Three lists with an entry for each training: ``noise``, the key, and ``outcome``.

        The outcome is "trained", "diverged" or "refused". The key's value is NaN unless it trained.
        """
        return {
            "noise": [trial.noise for trial in self._trials],
            self._goal.key: [trial.value for trial in self._trials],
            "outcome": [trial.outcome for trial in self._trials],
            "beats_constant": [trial.beats_constant for trial in self._trials],
        }

    def suggestion(self) -> float | None:
        """Return the noise to use, or None if the target was out of reach."""
        trained = trained_only(self._trials)
        if not trained or self._goal.best(trained).beats_constant is False:
            return None
        return self._goal.suggestion(trained)

    # The booleans can be passed by position, as to the `plot` of Lightning's learning-rate finder.
    def plot(self, suggest: bool = False, show: bool = False, ax: Any = None) -> Any:  # noqa: FBT001, FBT002
        """Plot the key against the noise, with any 95% intervals. This needs matplotlib.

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
    """Train a few times, to find the noise at which ``key`` is close to ``target``.

    Close means within 0.05 of the target, and also within a fifth of it. A training that diverges,
    or is refused for too little noise, counts as a run, and the search goes on. If the target is
    out of reach, there is a warning.

    With ``key="certificate/risk"``, every noise comes from one fixed grid of 121, from 1e-8 to 1e4.
    A ``RiskCertificate`` that is made inside ``train`` multiplies its ``choices`` by 121, so the
    lowest certificate holds although it was picked. It holds for the weights of its own training,
    which the result has in ``certified.weights``.

    Args:
        train: ``train(noise)`` trains a fresh model with a fresh callback, and returns its Trainer.
            A larger number must mean more noise, best in proportion to its standard deviation.
        start: The first noise to try. It may be off by a factor of 100 or more.
        target: The value to reach.
        key: A logged key that falls as the noise grows. For ``risk/bound`` and
            ``certificate/risk`` the search ignores ``target``, and looks for the lowest value.
        max_runs: The largest number of trainings.

    Returns:
        An object with ``suggestion()``, ``results`` and ``plot()``, like that of Lightning's
        ``lr_find``, and with ``certified``.

    Raises:
        UnsupportedSetupError: If the callback refuses the training whatever the noise.
        ValueError: If an argument is out of its range, or if a training's certificate would not
            hold for the model that the search reports.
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
    if (suggestion := search.suggestion()) is not None:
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
    search = NoiseSearch(goal, trials, reader.best)
    if reader.best is not None and search.suggestion() is not None:
        _LOG.info(certificate_search.conclusion(reader.best))
    return search


def _problem(goal: Target | Lowest, trials: Sequence[Trial]) -> str | None:
    """The warning for a search that has not reached its goal."""
    trained = trained_only(trials)
    if trained:
        verdict = unlearned_note(goal, trained) or goal.shortfall(trained)
        notes = [verdict, unresponsive_note(goal.key, trained)]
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
