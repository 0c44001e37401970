"""Schedules for the settings of the noisy optimizers, in a form that YAML can express.

An optimizer takes a schedule in place of a number, and calls it with the step count t, from 0. Any
function of t will do in Python. These classes can also be named in a LightningCLI config.
"""

import math
from dataclasses import dataclass

from lightning_cmi._base.arguments import count_setting, real_setting

__all__ = ["StepDecay", "VarianceDecay"]


@dataclass
class StepDecay:
    r"""A schedule that is multiplied by a constant factor at regular intervals.

    Pass it as an optimizer's ``beta``, ``noise_std`` or ``gradient_noise``. The optimizer calls it
    with the number :math:`t` of updates so far, and gets

    .. math:: \text{start} \cdot \text{factor}^{\lfloor t / \text{every} \rfloor}

    Args:
        start: The value at step 0.
        factor: Below 1, the value decays. Above 1 it grows, which for ``beta`` lowers the noise.
        every: The number of steps between two changes.

    Raises:
        ValueError: If ``start`` or ``factor`` is negative or not finite, or if ``every`` is not a
            whole number of at least 1.

    Example:
        >>> from lightning_cmi.schedules import StepDecay
        >>> schedule = StepDecay(start=8.0, factor=0.5, every=2)
        >>> [schedule(step) for step in range(5)]
        [8.0, 8.0, 4.0, 4.0, 2.0]
    """

    start: float
    factor: float
    every: int | float = 1  # YAML reads 1e3 as a float

    def __post_init__(self) -> None:
        """Check the settings, and convert any that YAML has read as text."""
        self.start = real_setting("start", self.start)
        self.factor = real_setting("factor", self.factor)
        self.every = count_setting("every", self.every)

    def __call__(self, step: int) -> float:
        """Return the value at this step."""
        return self.start * self.factor ** (step // self.every)


@dataclass
class VarianceDecay:
    r"""A schedule of standard deviations, whose variance moves exponentially to a final value.

    Pass it as an optimizer's ``noise_std`` or ``gradient_noise``. The optimizer calls it with the
    number :math:`t` of updates so far, and gets

    .. math::

        \sqrt{\text{end} + (\text{start} - \text{end}) \,
        e^{-\text{rate} \, \lfloor t / \text{every} \rfloor}}

    The settings are **variances**, as Tables 2 to 5 of Haghifam et al. (2020) give them, and the
    result is a standard deviation.

    Args:
        start: The variance at step 0.
        end: The variance that is approached.
        rate: Each change multiplies the distance from ``end`` by ``exp(-rate)``.
        every: The number of steps between two changes.

    Raises:
        ValueError: If ``start``, ``end`` or ``rate`` is negative or not finite, or if ``every`` is
            not a whole number of at least 1.

    Example:
        >>> from lightning_cmi.schedules import VarianceDecay
        >>> schedule = VarianceDecay(start=4.0, end=1.0, rate=0.5, every=50)
        >>> schedule(49), round(schedule(50), 3)
        (2.0, 1.679)
    """

    start: float
    end: float
    rate: float
    every: int | float = 1  # YAML reads 1e3 as a float

    def __post_init__(self) -> None:
        """Check the settings, and convert any that YAML has read as text."""
        self.start = real_setting("start", self.start)
        self.end = real_setting("end", self.end)
        self.rate = real_setting("rate", self.rate)
        self.every = count_setting("every", self.every)

    def __call__(self, step: int) -> float:
        """Return the standard deviation at this step."""
        decay = math.exp(-self.rate * (step // self.every))
        return math.sqrt(self.end + (self.start - self.end) * decay)
