"""What ``find_noise`` looks for, and which noise it tries next. Every search is over the noise's logarithm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

from torch import Tensor

from lightning_cmi.functional._noise import noise_factor

_LONGEST_STEP = math.log(1000)
_BLIND_STEP = math.log(30)
#: A search ends this far from its first noise. Only a value that ignores the noise leads further.
_WIDEST_SEARCH = math.log(1e15)
#: Beyond this place, a noise would overflow a float, or round to 0.
_FURTHEST_PLACE = math.log(1e300)
#: Values within this share of each other have not responded to the noise.
_FLAT = 1e-3


@dataclass(frozen=True)
class Trial:
    """One training. ``outcome`` is ``trained``, ``diverged`` or ``refused``, and only the first has a value."""

    noise: float
    outcome: str
    value: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    llr: Tensor | None = field(default=None, compare=False)

    @property
    def place(self) -> float:
        return math.log(self.noise)


@dataclass(frozen=True)
class Target:
    """A noise at which ``key``, which falls as the noise grows, is close to ``target``."""

    key: str
    target: float

    def is_met(self, trained: Sequence[Trial]) -> bool:
        return any(
            abs(trial.value - self.target) <= min(0.05, self.target / 5) for trial in trained
        )

    def next_place(self, trained: Sequence[Trial]) -> float:
        """The secant method on the forecast steps, kept between the closest trials on either side of the target."""
        found = sorted((trial.place, self._step(trial)) for trial in trained)
        if not (points := sorted(_falling(found), key=lambda point: abs(point[1]))):
            return found[0][0] - _BLIND_STEP
        (place, step), slope = points[0], 1.0
        if len(points) > 1 and points[1][0] != place:
            # A forecast falls by 1 for each 1 added to the place, if the gradients stay. Chance must not flatten that.
            slope = min(max((step - points[1][1]) / (points[1][0] - place), 1 / 3), 3)
        guess = place + step / slope
        below = max((point for point in points if point[1] > 0), default=None)
        above = min((point for point in points if point[1] <= 0), default=None)
        if below and above:
            if not below[0] < guess < above[0]:
                guess = below[0] + (above[0] - below[0]) * below[1] / (below[1] - above[1])
        elif below:
            guess = max(guess, below[0] + abs(step))
        elif above:
            guess = min(guess, above[0] - abs(step))
        return guess

    def suggestion(self, trained: Sequence[Trial]) -> float | None:
        if self.is_met(trained):
            return self._closest(trained).noise
        return (
            math.exp(self.next_place(trained))
            if len({x.value > self.target for x in trained}) == 2
            else None
        )

    def shortfall(self, trained: Sequence[Trial]) -> str | None:
        """Why the search has not succeeded, if it has not."""
        if self.is_met(trained):
            return None
        closest, by_noise = self._closest(trained), sorted(trained, key=lambda trial: trial.noise)
        came = f"The closest `{self.key}` was {closest.value:.3g}, at noise {closest.noise:.3g}."
        if self.suggestion(trained) is not None:
            return f"No training came close to {self.target:g}. {came} The suggestion is interpolated, and untried."
        if by_noise[-1].value > by_noise[0].value + 0.05:
            remedy = "It rose with the number given to `train`, which must grow with the noise: use `beta=1 / noise**2`."
        elif closest.value < self.target:
            remedy = "That is already lower, so use that noise, or search on from it."
        else:
            remedy = "Search on from that noise, or take more data, fewer steps, or larger or hidden batches."
        return f"The target {self.target:g} is out of reach of these trainings. {came} {remedy}"

    def _closest(self, trained: Sequence[Trial]) -> Trial:
        return min(trained, key=lambda trial: abs(trial.value - self.target))

    def _step(self, trial: Trial) -> float:
        """The logarithm of the factor that this trial alone suggests."""
        if not self.key.endswith("/tv"):
            return _logarithm(trial.value / self.target)
        if trial.llr is not None and (
            self.key == "bound/tv" or trial.value > max(self.target, 0.9)
        ):
            return _logarithm(noise_factor(trial.llr, self.target))
        size, wanted = (
            NormalDist().inv_cdf((1 + min(x, 1 - 1e-15)) / 2) for x in (trial.value, self.target)
        )
        return _logarithm(size / wanted)


@dataclass(frozen=True)
class Lowest:
    """The noise at which ``key``, a bound on the error, is lowest. It uses every training that it is allowed.

    Far from that noise the bound is flat on both sides. So ``llr`` first leads to where a test can just begin to tell
    the members, which is where the bound stops being tight. From there, values are compared.
    """

    key: str
    variation = 0.2
    stride = math.log(2.5)

    def is_met(self, trained: Sequence[Trial]) -> bool:
        return False

    def next_place(self, trained: Sequence[Trial]) -> float:
        steps = {
            x: _logarithm(noise_factor(x.llr, self.variation)) for x in trained if x.llr is not None
        }
        if steps and abs(steps[nearest := min(steps, key=lambda x: abs(steps[x]))]) > self.stride:
            guess = nearest.place + steps[nearest]
            if all(abs(guess - trial.place) > self.stride / 2 for trial in trained):
                return guess
        best = self._best(trained)
        down, up = (
            min(
                (gap for x in trained if (gap := side * (x.place - best.place)) > 0),
                default=math.inf,
            )
            for side in (-1, 1)
        )
        down, up = min(down / 2, self.stride), min(up / 2, self.stride)
        return best.place + (up if up > down or (up == down and steps.get(best, 0) > 0) else -down)

    def suggestion(self, trained: Sequence[Trial]) -> float | None:
        return self._best(trained).noise

    def shortfall(self, trained: Sequence[Trial]) -> str | None:
        """Why the search has not succeeded, if it has not."""
        best, noises = self._best(trained), [trial.noise for trial in trained]
        if min(noises) < best.noise < max(noises):
            return None
        return f"`{self.key}` was lowest at noise {best.noise:.3g}, the end of the range that trained. Search on from it."

    def _best(self, trained: Sequence[Trial]) -> Trial:
        return min(trained, key=lambda trial: trial.value)


def next_noise(goal: Target | Lowest, trials: Sequence[Trial]) -> float | None:
    """The goal's choice, which falls back to halfway if it comes near a training that failed.

    None if the search has run out of sensible noises.
    """
    if trained := [trial for trial in trials if trial.outcome == "trained"]:
        place = goal.next_place(trained)
        anchor = min((trial.place for trial in trained), key=lambda known: abs(known - place))
        place = min(max(place, anchor - _LONGEST_STEP), anchor + _LONGEST_STEP)
    else:  # too little noise is refused, and too much makes the weights diverge
        anchor = trials[-1].place
        place = anchor + (_BLIND_STEP if trials[-1].outcome == "refused" else -_BLIND_STEP)
    for failed in (
        trial.place for trial in trials if trial.outcome != "trained" and trial.place != anchor
    ):
        if (place - anchor) / (failed - anchor) > 0.8:
            place = (anchor + failed) / 2
    if abs(place - trials[0].place) > _WIDEST_SEARCH or abs(place) > _FURTHEST_PLACE:
        return None
    return float(f"{math.exp(place):.3g}")


def unresponsive(key: str, trained: Sequence[Trial]) -> str | None:
    """A remark if different noises have all given the same value."""
    noises, values = [trial.noise for trial in trained], [trial.value for trial in trained]
    if len(set(noises)) < 2 or not math.isclose(min(values), max(values), rel_tol=_FLAT):
        return None
    return (
        f"`{key}` was the same at every noise from {min(noises):.3g} to {max(noises):.3g}. Check that "
        "`train` passes its argument on to the optimizer."
    )


def _falling(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Drop the highest noises, from where on more noise has not helped. It blows the weights up, and the gradients."""
    for k, (place, step) in enumerate(points[:-1]):
        last, last_step = points[-1]
        if (
            all(x > 0 for _, x in points[k:])
            and last > place + 0.5
            and last_step > step - (last - place) / 20
        ):
            return points[:k]
    return points


def _logarithm(factor: float) -> float:
    return math.log(factor) if factor > 0 else -_LONGEST_STEP
