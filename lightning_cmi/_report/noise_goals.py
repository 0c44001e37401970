"""What `find_noise` looks for, and which noise it tries next.

A goal is either `Target` (a key should have some value) or `Lowest` (a bound should be lowest).
After each training, the loop in `noise_search` hands its `Trial`s so far to `next_noise`. Nothing
here trains or keeps state. Noises span many powers of ten, so all steps are taken in log(noise).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Literal, NamedTuple

from torch import Tensor

from lightning_cmi.functional._noise import noise_factor
from lightning_cmi.metrics._pairs import TotalVariation

#: `bound/tv`, the key that a search follows by default.
TV_KEY = TotalVariation.keys[0].name

# The limits of every search, in log(noise).
#: No step leads further than this from a training that gave a value. Forecasts fail far away.
_LONGEST_STEP = math.log(1000)
#: The step to take when only its direction is known.
_DEFAULT_STEP = math.log(30)
#: A search ends this far from its first noise. Only a value that ignores the noise leads further.
_WIDEST_SEARCH = math.log(1e15)
#: Beyond this, a noise would overflow a float, or round to 0.
_LARGEST_LOG_NOISE = math.log(1e300)
#: A step that covers more than this share of the way to a failed training would likely fail too.
_NEAR_FAILURE = 0.8
#: Values within this share of each other have not responded to the noise.
_UNCHANGED_RTOL = 1e-3

# The search for a target.
#: A value has met the target if it is within both of these.
_TARGET_ATOL = 0.05
_TARGET_PARTS = 5  # That is, within one fifth of the target.
#: A forecast step falls by 1 for each 1 added to log(noise), if the gradients stay the same. The
#: measured slope is kept within this factor of 1, so that chance cannot flatten it.
_SLOPE_FACTOR = 3
#: Above this, a total variation is so near to 1 that it hardly says how much noise is missing.
_SATURATED_TV = 0.9
#: More noise has not helped if, over more than this distance in log(noise), ...
_UNHELPFUL_DISTANCE = 0.5
#: ... the forecast step fell this many times more slowly than it should.
_UNHELPFUL_SLOWDOWN = 20

# The search for the lowest bound.
#: At about this total variation a test begins to tell the members, and the bound stops being tight.
_TV_NEAR_LOWEST = 0.2
#: The longest step in log(noise) from the best trial, once values are compared.
_STRIDE = math.log(2.5)


@dataclass(frozen=True)
class Trial:
    """One training of a search. Only one whose `outcome` is "trained" has the last four fields.

    Attributes:
        noise: What `train` was given.
        outcome: Whether it gave a value, diverged, or was refused by the callback.
        value: The key's value at the end.
        interval: The ends of that value's 95% interval.
        llr: The test's log-likelihood ratios, of shape (pairs,), if the callback has them.
        beats_constant: Whether the model does better than a constant prediction, if that is known.
    """

    noise: float
    outcome: Literal["trained", "diverged", "refused"]
    value: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    llr: Tensor | None = field(default=None, compare=False)
    beats_constant: bool | None = None

    @property
    def log_noise(self) -> float:
        """The natural logarithm of the noise."""
        return math.log(self.noise)


class _Forecast(NamedTuple):
    """What one trial, at `log_noise`, predicts: the target lies at `log_noise + step`."""

    log_noise: float
    step: float


def trained_only(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that gave a value."""
    return [trial for trial in trials if trial.outcome == "trained"]


def is_total_variation(key: str) -> bool:
    """Whether a key is a total variation, which stays below 1 however small the noise is."""
    return key.endswith("/tv")


@dataclass(frozen=True)
class _Goal:
    """What both goals have: the `key` that they follow, and the noises that they may try."""

    key: str

    def candidate(self, noise: float, trials: Sequence[Trial]) -> float | None:
        """Return the noise to try in place of a wanted one, which is that one to three digits."""
        return float(f"{noise:.3g}")

    def describe(self, value: float) -> str:
        """Return a value of the key as text."""
        return f"{value:.3g}"


@dataclass(frozen=True)
class Target(_Goal):
    """The goal of a noise at which `key`, which falls as the noise grows, is close to `target`.

    Each method takes the trials that gave a value. All but `is_met` need at least one.
    """

    target: float

    def is_met(self, trained: Sequence[Trial]) -> bool:
        """Whether some trial came close enough to the target."""
        tolerance = min(_TARGET_ATOL, self.target / _TARGET_PARTS)
        return any(abs(trial.value - self.target) <= tolerance for trial in trained)

    def next_log_noise(self, trained: Sequence[Trial]) -> float:
        """Return the log(noise) to try next, which is where the forecast step should be 0.

        It is found by the secant method, and kept between the trials that enclose the target.
        """
        all_forecasts = sorted(_Forecast(trial.log_noise, self._step(trial)) for trial in trained)
        forecasts = _while_noise_helps(all_forecasts)
        if not forecasts:
            return all_forecasts[0].log_noise - _DEFAULT_STEP
        guess = _secant_guess(forecasts)

        # The highest noise that was too little, and the lowest that was too much.
        below = max((forecast for forecast in forecasts if forecast.step > 0), default=None)
        above = min((forecast for forecast in forecasts if forecast.step <= 0), default=None)
        shortest_step = min(abs(forecast.step) for forecast in forecasts)
        if below and above:
            if not below.log_noise < guess < above.log_noise:
                width = above.log_noise - below.log_noise
                guess = below.log_noise + width * below.step / (below.step - above.step)
        elif below:
            guess = max(guess, below.log_noise + shortest_step)
        elif above:
            guess = min(guess, above.log_noise - shortest_step)
        return guess

    def suggestion(self, trained: Sequence[Trial]) -> float | None:
        """Return a noise that met the target, or else one between trials on both sides of it."""
        if self.is_met(trained):
            return self.best(trained).noise
        above_target = [trial.value > self.target for trial in trained]
        if any(above_target) and not all(above_target):
            return math.exp(self.next_log_noise(trained))
        return None

    def shortfall(self, trained: Sequence[Trial]) -> str | None:
        """Return why the search has not succeeded and what to do, or None if it has."""
        if self.is_met(trained):
            return None
        closest = self.best(trained)
        seen = f"The closest `{self.key}` was {closest.value:.3g}, at noise {closest.noise:.3g}."
        if self.suggestion(trained) is not None:
            return (
                f"No training came close to {self.target:g}. {seen} The suggestion is "
                "interpolated, and untried."
            )
        by_noise = sorted(trained, key=lambda trial: trial.noise)
        rose_with_noise = by_noise[-1].value > by_noise[0].value + _TARGET_ATOL
        if rose_with_noise:
            remedy = (
                "It rose with the number given to `train`, which must grow with the noise: use "
                "`beta=1 / noise**2`."
            )
        elif closest.value < self.target:
            remedy = "That is already lower, so use that noise, or search on from it."
        else:
            remedy = (
                "Search on from that noise, or take more data, fewer steps, or larger or hidden "
                "batches."
            )
        return f"The target {self.target:g} is out of reach of these trainings. {seen} {remedy}"

    def best(self, trained: Sequence[Trial]) -> Trial:
        """Return the trial that came closest to the target."""
        return min(trained, key=lambda trial: abs(trial.value - self.target))

    def _step(self, trial: Trial) -> float:
        """The step in log(noise) that would reach the target, judged by this trial alone."""
        if not is_total_variation(self.key):  # Other bounds are about proportional to 1 / noise.
            return log_factor(trial.value / self.target)
        # `bound/tv` is computed from `llr` itself. For another total variation, `llr` is only
        # better than the value once that is saturated.
        is_saturated = trial.value > max(self.target, _SATURATED_TV)
        if trial.llr is not None and (self.key == TV_KEY or is_saturated):
            return log_factor(noise_factor(trial.llr, self.target))
        return log_factor(_half_distance(trial.value) / _half_distance(self.target))


@dataclass(frozen=True)
class Lowest(_Goal):
    """The goal of the noise at which `key`, a bound on the error, is lowest.

    Far from that noise the bound is flat on both sides, so its values give no direction. The
    search therefore first follows `llr` to where a test can just begin to tell the members, which
    is where the bound stops being tight. From there on it compares values.

    Each method takes the trials that gave a value. All but `is_met` need at least one.
    """

    def is_met(self, trained: Sequence[Trial]) -> bool:
        """Return False: a lower value may always exist, so the search uses all its trainings."""
        return False

    def next_log_noise(self, trained: Sequence[Trial]) -> float:
        """Return the log(noise) to try next."""
        steps = {
            trial: step for trial in trained if (step := self._forecast_step(trial)) is not None
        }
        if steps:
            nearest = min(steps, key=lambda trial: abs(steps[trial]))
            guess = nearest.log_noise + steps[nearest]
            is_far = abs(steps[nearest]) > _STRIDE
            is_untried = all(abs(guess - trial.log_noise) > _STRIDE / 2 for trial in trained)
            if is_far and is_untried:
                return guess

        # Go from the best trial halfway to its neighbour, on the side with more room.
        best = self.best(trained)
        offsets = [trial.log_noise - best.log_noise for trial in trained]
        room_below = min((-offset for offset in offsets if offset < 0), default=math.inf)
        room_above = min((offset for offset in offsets if offset > 0), default=math.inf)
        step_down = min(room_below / 2, _STRIDE)
        step_up = min(room_above / 2, _STRIDE)
        llr_points_up = steps.get(best, 0) > 0
        if step_up > step_down or (step_up == step_down and llr_points_up):
            return best.log_noise + step_up
        return best.log_noise - step_down

    def suggestion(self, trained: Sequence[Trial]) -> float | None:
        """Return the noise that gave the lowest value."""
        return self.best(trained).noise

    def shortfall(self, trained: Sequence[Trial]) -> str | None:
        """Return what to do if the lowest value lies at an end of the noises tried, else None."""
        best = self.best(trained)
        noises = [trial.noise for trial in trained]
        if min(noises) < best.noise < max(noises):
            return None
        return (
            f"`{self.key}` was lowest at noise {best.noise:.3g}, the end of the range that "
            "trained. Search on from it."
        )

    def best(self, trained: Sequence[Trial]) -> Trial:
        """Return the trial with the lowest value."""
        return min(trained, key=lambda trial: trial.value)

    def _forecast_step(self, trial: Trial) -> float | None:
        """The step in log(noise) to where a trial's `llr`, if it has any, puts the lowest bound."""
        if trial.llr is None:
            return None
        return log_factor(noise_factor(trial.llr, _TV_NEAR_LOWEST))


def next_noise(goal: Target | Lowest, trials: Sequence[Trial]) -> float | None:
    """Return the noise to try next, or None if no sensible noise is left.

    It is the goal's choice, but only half the way there if that would be near a failed training.
    """
    trained = trained_only(trials)
    if trained:
        wanted = goal.next_log_noise(trained)
        start = min(trained, key=lambda trial: abs(trial.log_noise - wanted)).log_noise
        log_noise = min(max(wanted, start - _LONGEST_STEP), start + _LONGEST_STEP)
    else:
        # Too little noise is refused, and too much makes the weights diverge.
        latest = trials[-1]
        start = latest.log_noise
        log_noise = start + (_DEFAULT_STEP if latest.outcome == "refused" else -_DEFAULT_STEP)

    for trial in trials:
        if trial.outcome == "trained" or trial.log_noise == start:
            continue
        share_of_way = (log_noise - start) / (trial.log_noise - start)
        if share_of_way > _NEAR_FAILURE:
            log_noise = (start + trial.log_noise) / 2

    is_too_far = abs(log_noise - trials[0].log_noise) > _WIDEST_SEARCH
    if is_too_far or abs(log_noise) > _LARGEST_LOG_NOISE:
        return None
    return goal.candidate(math.exp(log_noise), trials)


def unresponsive_note(key: str, trained: Sequence[Trial]) -> str | None:
    """Return a note if different noises have all given the same value."""
    noises = {trial.noise for trial in trained}
    values = [trial.value for trial in trained]
    if len(noises) < 2 or not math.isclose(min(values), max(values), rel_tol=_UNCHANGED_RTOL):
        return None
    return (
        f"`{key}` was the same at every noise from {min(noises):.3g} to {max(noises):.3g}. Check "
        "that `train` passes its argument on to the optimizer."
    )


def unlearned_note(goal: Target | Lowest, trained: Sequence[Trial]) -> str | None:
    """Return a note if the best trial's model does no better than a constant prediction."""
    best = goal.best(trained)
    if best.beats_constant is not False:
        return None
    note = (
        f"At noise {best.noise:.3g}, where `{goal.key}` was {goal.describe(best.value)}, the model "
        "does no better than a constant prediction, so do not use that result."
    )
    learned = [trial for trial in trained if trial.beats_constant]
    if not learned:
        return (
            f"{note} No other training did better. Check that the model learns with very little "
            "noise, and tune the learning rate."
        )
    other = goal.best(learned)
    return (
        f"{note} The best value of a model that has learned was {goal.describe(other.value)}, at "
        f"noise {other.noise:.3g}. For a lower one, take more data, larger batches or a lower "
        "learning rate."
    )


def _while_noise_helps(forecasts: list[_Forecast]) -> list[_Forecast]:
    """Drop the highest noises, from the one on after which more noise has not helped.

    Too much noise makes the weights and their gradients grow, so such trials ask for ever more.
    `forecasts` is sorted by noise.
    """
    highest = forecasts[-1]
    for index, forecast in enumerate(forecasts[:-1]):
        distance = highest.log_noise - forecast.log_noise
        all_ask_for_more = all(later.step > 0 for later in forecasts[index:])
        has_hardly_fallen = highest.step > forecast.step - distance / _UNHELPFUL_SLOWDOWN
        if all_ask_for_more and distance > _UNHELPFUL_DISTANCE and has_hardly_fallen:
            return forecasts[:index]
    return forecasts


def _secant_guess(forecasts: list[_Forecast]) -> float:
    """The log(noise) at which the line through the two shortest forecast steps reaches 0."""
    nearest, *others = sorted(forecasts, key=lambda forecast: abs(forecast.step))
    slope = 1.0
    if others and others[0].log_noise != nearest.log_noise:
        second = others[0]
        slope = (nearest.step - second.step) / (second.log_noise - nearest.log_noise)
        slope = min(max(slope, 1 / _SLOPE_FACTOR), _SLOPE_FACTOR)
    return nearest.log_noise + nearest.step / slope


def _half_distance(total_variation: float) -> float:
    """Half the distance between two unit normals with this total variation between them.

    It is proportional to 1 / noise if the gradients stay the same.
    """
    below_one = min(total_variation, 1 - 1e-15)  # At 1 the distance is infinite.
    return NormalDist().inv_cdf((1 + below_one) / 2)


def log_factor(factor: float) -> float:
    """The step in log(noise) that multiplies the noise by `factor`, which may be 0."""
    return math.log(factor) if factor > 0 else -_LONGEST_STEP
