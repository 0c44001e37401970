"""Choosing the noise by training a few times."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from lightning_cmi._base.arguments import count_setting, real_setting
from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._callbacks.base import WatchingCallback
from lightning_cmi._report.noise_goals import Lowest, Target, Trial, next_noise, unresponsive
from lightning_cmi.metrics._keyed import interval_keys

_LOG = logging.getLogger("pytorch_lightning.lightning_cmi")
_CONDITION = (
    "A noise that was chosen on the examples of the reported runs depends on them slightly, which the bounds do not "
    "count. To avoid that, search on other examples of the same number, and report runs with fresh seeds."
)


class NoiseSearch:
    """What :func:`find_noise` found."""

    def __init__(self, goal: Target | Lowest, trials: Sequence[Trial]) -> None:
        self._goal, self._trials = goal, trials

    @property
    def results(self) -> dict[str, list[Any]]:
        """For each training in turn: its ``noise``, the key's value or NaN, and its ``outcome``."""
        names = {"noise": "noise", self._goal.key: "value", "outcome": "outcome"}
        return {
            column: [getattr(trial, name) for trial in self._trials]
            for column, name in names.items()
        }

    def suggestion(self) -> float | None:
        """The noise to use, or None if the target was out of reach."""
        return self._goal.suggestion(trained) if (trained := _trained(self._trials)) else None

    def plot(self, suggest: bool = False, show: bool = False, ax: Any = None) -> Any:
        """Plot the key against the noise, with 95% intervals, and return the figure. This needs matplotlib."""
        import matplotlib.pyplot as plt

        ax = plt.subplots(layout="constrained")[1] if ax is None else ax
        trained = sorted(_trained(self._trials), key=lambda trial: trial.noise)
        noises = [trial.noise for trial in trained]
        ax.plot(noises, [trial.value for trial in trained], "o-", color="C0", label=self._goal.key)
        ax.vlines(
            noises,
            *([trial.interval[end] for trial in trained] for end in (0, 1)),
            color="C0",
            alpha=0.5,
        )
        for outcome, marker in (("refused", "s"), ("diverged", "X")):
            if failed := [trial.noise for trial in self._trials if trial.outcome == outcome]:
                ax.plot(failed, [0] * len(failed), marker, color="grey", label=outcome)
        if isinstance(self._goal, Target):
            ax.axhline(self._goal.target, color="grey", linestyle=":", label="target")
        if suggest and (noise := self.suggestion()) is not None:
            ax.axvline(noise, color="C3", linestyle="--", label=f"suggestion: {noise:.3g}")
        ax.set(xscale="log", xlabel="noise", ylabel="estimate, with its 95% interval")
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
    key: str = "bound/tv",
    max_runs: int = 6,
) -> NoiseSearch:
    """Train a few times, to find the noise at which ``key`` is within 0.05, and a fifth, of ``target``.

    A training that diverges, or is refused for too little noise, counts as a run, and the search goes on. If the
    target is out of reach, it warns.

    Args:
        train: ``train(noise)`` trains a fresh model with a fresh callback, and returns its Trainer. A larger number
            must mean more noise, best in proportion to its standard deviation.
        start: The first noise to try. It may be off by a factor of 100 or more.
        target: The value to reach.
        key: A logged key that falls as the noise grows. For ``risk/bound`` the search looks for the lowest value.
        max_runs: The most trainings.

    Returns:
        An object with ``suggestion()``, ``results`` and ``plot()``, as Lightning's ``lr_find`` does.
    """
    noise, target, max_runs = (
        real_setting("start", start),
        real_setting("target", target),
        count_setting("max_runs", max_runs),
    )
    if not noise or not target or (key.endswith("/tv") and target >= 1):
        raise ValueError(
            f"`start` is {start!r} and `target` {target!r}. Set both above 0, and a total variation below 1."
        )
    goal = Lowest(key) if key in ("risk/bound", "risk_high/bound") else Target(key, target)
    trials: list[Trial] = []
    refusals: list[str] = []
    for number in range(1, max_runs + 1):
        try:
            trainer = train(noise)
        except UnsupportedSetupError as error:
            refusals.append(str(error))
            if len(refusals) == number and (refusals.count(refusals[-1]) > 1 or number == max_runs):
                raise  # the noise is not the cause
            trials.append(Trial(noise, "refused"))
            said = f"refused. {error}"
        else:
            trials.append(_read(trainer, noise, key))
            said = (
                f"{key} = {trials[-1].value:.3g}" if trials[-1].outcome == "trained" else "diverged"
            )
            del trainer  # with its model, before the next one is built
        _LOG.info(
            f"find_noise, training {number} of at most {max_runs}, at noise {noise:.3g}: {said}"
        )
        if goal.is_met(_trained(trials)):
            break
        if (following := next_noise(goal, trials)) is None:
            break
        noise = following
    search, trained = NoiseSearch(goal, trials), _trained(trials)
    shortfall = (
        goal.shortfall(trained) if trained else "No training gave a value. Lower the learning rate."
    )
    if remarks := " ".join(filter(None, [shortfall, unresponsive(key, trained)])):
        warnings.warn(f"find_noise: {remarks}", stacklevel=2)
    if (suggestion := search.suggestion()) is not None:
        _LOG.info(f"find_noise suggests the noise {suggestion:.3g}. {_CONDITION}")
    return search


def _read(trainer: Any, noise: float, key: str) -> Trial:
    """From the callback itself where it can, since testing a model clears ``callback_metrics``."""
    if not hasattr(trainer, "callback_metrics"):
        raise TypeError(
            f"`train` returned {type(trainer).__name__}. It must return its Trainer, after `fit`."
        )
    values, llr = dict(trainer.callback_metrics), None
    for callback in getattr(trainer, "callbacks", ()):
        if isinstance(callback, WatchingCallback) and key in (own := callback.compute()):
            values, llr = own, getattr(callback._metrics.sums()[0], "llr", None)
    if key not in values:
        raise ValueError(
            f"The Trainer that `train` returned has no `{key}`. Give it the callback that logs that: `CMIBound` for "
            "`bound/tv`, or `LeaveOneOutBound` for `risk/bound`."
        )
    if not math.isfinite(value := float(values[key])):
        return Trial(noise, "diverged")
    low, high = (float(values.get(end, math.nan)) for end in interval_keys(key))
    return Trial(noise, "trained", value, (low, high), llr)


def _trained(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.outcome == "trained"]
