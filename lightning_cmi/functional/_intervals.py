"""The 95% intervals that go with the logged estimates.

- Within one run, an estimate is a mean over pairs, whose values are skewed and share the run's
  noise. The metrics call ``mean_interval``, and widen it by ``shared_noise_factor``.
- Over several runs, reports and studies use Student's interval, through ``student_reach``.

``llr`` is each pair's log-likelihood ratio of "the member was trained on" against "the twin was".
"""

import math

import torch
from torch import Tensor

#: The 97.5% point of the standard normal distribution.
_Z = 1.959964
#: The value that represents the unseen tail, as a multiple of the largest value seen.
_TAIL = 2.0


def mean_interval(values: Tensor, ceiling: float = math.inf, widening: float = 1.0) -> Tensor:
    """Return a 95% interval for the expectation of independent values in [0, ceiling].

    A sample from a heavy tail usually lacks the largest values, and then understates both mean and
    spread. So each end first adds one value that the sample may have missed: 0 for the low end, and
    twice the largest value (at most ``ceiling``) for the high end. The end is then the 2.5% or
    97.5% point of the mean under uniformly random (Dirichlet) weights. For values that are 0 or 1,
    that is the Clopper-Pearson interval.

    One value says nothing about the spread, and gives the whole range. Zeros alone give no scale,
    so without a ceiling they give (0, 0).

    Args:
        values: (count,).
        ceiling: The largest value that is possible.
        widening: For values that are not independent. Each end moves further from the mean by this
            factor.

    Returns:
        (2,): the low end and the high end, within [0, ceiling].

    Example:
        >>> mean_interval(torch.tensor([0.0] * 90 + [1.0] * 10), ceiling=1.0).round(decimals=3)
        tensor([0.0490, 0.1760])
    """
    sample = values.detach().cpu().double()
    mean = float(sample.mean())
    largest = float(sample.max())
    if not math.isfinite(mean):
        return values.new_full((2,), math.nan)
    if len(sample) == 1:
        return values.new_tensor([0.0, ceiling])
    # Where only zeros were seen, nothing but a finite ceiling gives the unseen value a scale.
    uses_ceiling = largest <= 0 and math.isfinite(ceiling)
    unseen = ceiling if uses_ceiling else min(_TAIL * largest, ceiling)
    if unseen == 0:
        return values.new_tensor([0.0, 0.0])

    # Measured from the mean and in units of the unseen value, cubes neither overflow nor vanish.
    deviations = (sample - mean) / unseen
    below = _weighted_mean_quantile(-_Z, deviations, added=-mean / unseen)
    above = _weighted_mean_quantile(_Z, deviations, added=1 - mean / unseen)
    scale = unseen * widening
    low = mean + scale * min(below, 0)
    high = mean + scale * max(above, 0)
    return values.new_tensor([max(low, 0), min(high, ceiling)])


def _weighted_mean_quantile(z: float, deviations: Tensor, added: float) -> float:
    """Return a quantile of a mean under uniformly random (Dirichlet) weights.

    It is computed from the exact first three moments of the weighted mean, with Wilson and
    Hilferty's formula for a gamma quantile.

    Args:
        z: The same quantile of the standard normal distribution.
        deviations: (count,). The values, which must sum to 0.
        added: One more value to take the mean over.
    """
    count = len(deviations)
    total = count + 1
    centre = added / total
    # The sums of squares and of cubes, moved to the new centre and with the added value.
    squares = float(deviations.square().sum())
    cubes = float(deviations.pow(3).sum())
    cubes += (added - centre) ** 3 - 3 * centre * squares - count * centre**3
    squares += (added - centre) ** 2 + count * centre**2
    std = math.sqrt(squares / (total * (total + 1)))
    if std == 0:
        return centre
    skewness = 2 * cubes / (total * (total + 1) * (total + 2)) / std**3
    # The formula is centre + std · 2 ((1 + u)³ - 1) / skewness. It is multiplied out here, so that
    # it holds at a skewness of 0 too.
    u_per_skewness = z / 6 - skewness / 36
    u = skewness * u_per_skewness
    return centre + std * 2 * u_per_skewness * (3 + 3 * u + u**2)


def normal_interval(mean: Tensor, error: Tensor) -> Tensor:
    """Return the mean ± 1.96 standard errors, as (2,).

    The ``error`` of a single value is NaN, which gives the whole line.
    """
    return mean + error.nan_to_num(math.inf) * mean.new_tensor([-_Z, _Z])


def sharing_increment(before: Tensor, after: Tensor) -> Tensor:
    """Measure how far the pairs moved together in one step, because they share its noise.

    With t = tanh(llr/2) before the step and t' after it, h = sign(t)(t' - t) is the part of the
    change in a pair's exposure |t| that is chance. It has mean 0. So over the steps, (Σh)² adds up
    to the variance of the pairs' total, and Σh² to what that would be if each pair had its own
    noise.

    Args:
        before: (pairs,). Each pair's ``llr`` before the step.
        after: (pairs,). The same after it.

    Returns:
        (2,): (Σh)² and Σh², with the sums taken over the pairs.
    """
    # Near ±1, t' - t loses its digits in float32. It equals tanh((after - before)/2)(1 - tt'),
    # which keeps them. The next line computes (1 - tt')/2 without a subtraction.
    half_complement = after.sigmoid() * (-before).sigmoid() + (-after).sigmoid() * before.sigmoid()
    chance = ((after - before) / 2).tanh() * 2 * half_complement * before.sign()  # h, (pairs,)
    return torch.stack([chance.sum().square(), chance.dot(chance)])


def shared_noise_factor(sharing: Tensor, llr: Tensor | None = None) -> float:
    """Return how many times wider an interval over pairs must be, because they share their noise.

    Args:
        sharing: (processes, 2). The sums of ``sharing_increment``, for each process that follows
            pairs of its own. A pair is taken to share as much with the pairs of each other process
            as with those of its own.
        llr: (pairs,). Used where no sharing has been measured, as in states of format version 1.
            The factor is then √(1 + z²), with z its ``miscalibration``, or 1 without it.

    Example:
        >>> shared_noise_factor(torch.tensor([[9.0, 1.0]]))
        3.0
    """
    variance, variance_if_independent = sharing.sum(0).tolist()
    if variance_if_independent > 0:
        excess = max(variance / variance_if_independent - 1, 0)
        return math.sqrt(1 + len(sharing) * excess)
    return 1.0 if llr is None else math.hypot(1, miscalibration(llr))


def miscalibration(llr: Tensor) -> float:
    """Return by how many standard errors the membership test is too sure of itself in this run.

    With t = tanh(llr/2), the test is right with probability (1 + |t|)/2, given |t|. So t² - t has
    mean 0 and variance t²(1 - t²), and its standardised sum over independent pairs is near standard
    normal. Pairs with similar shifts meet the same noise, and then the sum strays further. It is a
    single draw, and so only a rough sign of that.

    Args:
        llr: (pairs,).

    Example:
        >>> round(miscalibration(torch.tensor([1.0] * 50 + [-1.0] * 50)), 2)
        5.21
    """
    t = (llr.detach().cpu().double() / 2).tanh()
    variance = float((t**2 * (1 - t**2)).sum())
    return float((t**2 - t).sum()) / math.sqrt(variance) if variance > 0 else 0.0


def standard_error(values: Tensor) -> Tensor:
    """Return the standard error of the mean of independent values, (count,). NaN for just one."""
    return ((values - values.mean()).square().mean() / (len(values) - 1)).sqrt()


def student_reach(values: Tensor) -> Tensor:
    """Return the half-width of Student's 95% interval for the mean of independent values, (count,).

    It is NaN for a single value.
    """
    if len(values) == 1:
        return values.new_tensor(math.nan)
    try:
        from scipy.special import stdtrit
    except ImportError as error:
        raise ImportError("Pooling several runs needs SciPy: pip install scipy") from error
    quantile = float(stdtrit(len(values) - 1, 0.975))
    return quantile * standard_error(values)
