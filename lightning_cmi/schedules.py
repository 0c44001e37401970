"""Noise schedules that can be written in YAML. Each is a function of the step count t, from 0."""

import math
from dataclasses import dataclass

from lightning_cmi._base.arguments import count_setting, real_setting

__all__ = ["StepDecay", "VarianceDecay"]


@dataclass
class StepDecay:
    """``start * factor ** (t // every)``. A factor above 1 makes it grow, which is how ``beta`` cools.

    >>> [StepDecay(start=8.0, factor=0.5, every=2)(t) for t in range(5)]
    [8.0, 8.0, 4.0, 4.0, 2.0]
    """

    start: float
    factor: float
    every: int | float = 1  # YAML reads 1e3 as a float

    def __post_init__(self) -> None:
        self.start, self.factor = (
            real_setting("start", self.start),
            real_setting("factor", self.factor),
        )
        self.every = count_setting("every", self.every)

    def __call__(self, step: int) -> float:
        return self.start * self.factor ** (step // self.every)


@dataclass
class VarianceDecay:
    """The standard deviation whose square is ``end + (start - end) * exp(-rate * (t // every))``.

    ``start`` and ``end`` are variances, as in Tables 2 to 5 of Haghifam et al. (2020); the result is their root,
    for ``noise_std`` or ``gradient_noise``.

    >>> VarianceDecay(start=4.0, end=1.0, rate=0.5, every=50)(49)
    2.0
    """

    start: float
    end: float
    rate: float
    every: int | float = 1  # YAML reads 1e3 as a float

    def __post_init__(self) -> None:
        self.start, self.end = real_setting("start", self.start), real_setting("end", self.end)
        self.rate, self.every = real_setting("rate", self.rate), count_setting("every", self.every)

    def __call__(self, step: int) -> float:
        return math.sqrt(
            self.end + (self.start - self.end) * math.exp(-self.rate * (step // self.every))
        )
