"""95% intervals: for skewed values over pairs that share their noise, and Student's over runs."""

import math

import torch
from torch import Tensor

_Z = 1.959964
#: The value that stands for the unseen tail, as a multiple of the largest one seen.
_TAIL = 2.0


def mean_interval(values: Tensor, ceiling: float = math.inf, widening: float = 1.0) -> Tensor:
    """Return (low, high) within [0, ceiling], for the expectation of independent values in that range.

    A sample from a heavy tail usually lacks the largest values, and then understates both mean and spread. So each
    end first adds one value that the sample may have missed: 0 for the low end, and twice the largest value (at most
    ``ceiling``) for the high end. The end is then the 2.5% or 97.5% point of the mean under uniformly random
    (Dirichlet) weights. For values that are 0 or 1 that is the Clopper-Pearson interval. The point is computed from
    the exact first three moments of the weighted mean, with Wilson and Hilferty's formula for a gamma quantile.

    For values that are not independent, each end moves further from the mean by the factor ``widening``.

    One value says nothing about the spread, and gives the whole range. Zeros alone give no scale, so without a
    ceiling they give (0, 0).

    >>> import torch
    >>> mean_interval(torch.tensor([0.0] * 90 + [1.0] * 10), ceiling=1.0).round(decimals=3)
    tensor([0.0490, 0.1760])
    """
    exact = values.detach().cpu().double()
    mean, largest = float(exact.mean()), float(exact.max())
    if not math.isfinite(mean):
        return values.new_full((2,), math.nan)
    unseen = min(_TAIL * largest, ceiling) if largest > 0 or math.isinf(ceiling) else ceiling
    if len(exact) == 1 or unseen == 0:
        return values.new_tensor([0.0, ceiling if len(exact) == 1 else 0.0])
    deviations = (exact - mean) / unseen  # in this unit, cubes neither overflow nor vanish
    moments = len(exact), float(deviations.square().sum()), float(deviations.pow(3).sum())
    reach = unseen * widening
    low = mean + reach * min(_quantile(-_Z, -mean / unseen, *moments), 0)
    high = mean + reach * max(_quantile(_Z, 1 - mean / unseen, *moments), 0)
    return values.new_tensor([max(low, 0), min(high, ceiling)])


def normal_interval(mean: Tensor, error: Tensor) -> Tensor:
    """The mean ± 1.96 standard errors. Where one value gave no error, it is the whole line."""
    return mean + error.nan_to_num(math.inf) * mean.new_tensor([-_Z, _Z])


def sharing_increment(before: Tensor, after: Tensor) -> Tensor:
    """(Σh)² and Σh² over the pairs, for a step that took their ``llr`` from ``before`` to ``after``.

    With t = tanh(llr/2), h = sign(t)(t' - t) is the part of the step's change in a pair's exposure |t| that is chance.
    It has mean 0, so these add up, over the steps, to the variance of the pairs' total, and to what that would be if
    each pair had noise of its own.
    """
    # Near ±1, t' - t loses its digits in float32. The equal tanh((after - before)/2)(1 - tt') keeps them.
    half_gap = (
        after.sigmoid() * (-before).sigmoid() + (-after).sigmoid() * before.sigmoid()
    )  # (1 - tt')/2
    chance = ((after - before) / 2).tanh() * 2 * half_gap * before.sign()
    return torch.stack([chance.sum().square(), chance.dot(chance)])


def shared_noise_factor(sharing: Tensor, llr: Tensor | None = None) -> float:
    """How many times wider an interval over pairs must be, because they share their noise.

    ``sharing`` has the sums of ``sharing_increment``, in one row for each process that follows pairs of its own. What a
    pair shares with the other processes' pairs is taken to be as much again for each. Where nothing has been measured,
    as in states of format version 1, the factor is √(1 + z²) with z the ``miscalibration`` of ``llr``, or else 1.

    >>> shared_noise_factor(torch.tensor([[9.0, 1.0]]))
    3.0
    """
    together, apart = sharing.sum(0).tolist()
    if apart > 0:
        return math.sqrt(1 + len(sharing) * max(together / apart - 1, 0))
    return 1.0 if llr is None else math.hypot(1, miscalibration(llr))


def miscalibration(llr: Tensor) -> float:
    """By how many standard errors the test is too sure of itself in this run, were the pairs independent.

    With t = tanh(llr/2) and given its size, the test is right with probability (1 + |t|)/2. So t² - t has mean 0 and
    variance t²(1 - t²), and its standardised sum is near standard normal for independent pairs. Pairs with similar
    shifts meet the same noise, and then this sum strays further. It is one draw, and so a rough sign of that.

    >>> import torch
    >>> round(miscalibration(torch.tensor([1.0] * 50 + [-1.0] * 50)), 2)
    5.21
    """
    t = (llr.detach().cpu().double() / 2).tanh()
    variance = float((t**2 * (1 - t**2)).sum())
    return float((t**2 - t).sum()) / math.sqrt(variance) if variance > 0 else 0.0


def _quantile(z: float, added: float, count: int, squares: float, cubes: float) -> float:
    """A quantile of the randomly weighted mean of ``added`` and ``count`` values that sum to 0."""
    total = count + 1
    centre = added / total
    cubes += (added - centre) ** 3 - 3 * centre * squares - count * centre**3
    squares += (added - centre) ** 2 + count * centre**2
    std = math.sqrt(squares / (total * (total + 1)))
    if std == 0:
        return centre
    skewness = 2 * cubes / (total * (total + 1) * (total + 2)) / std**3
    step = z / 6 - skewness / 36
    bend = skewness * step
    return centre + std * 2 * step * (
        3 + 3 * bend + bend**2
    )  # std · 2 ((1 + bend)³ - 1) / skewness


def standard_error(values: Tensor) -> Tensor:
    """That of the mean of independent values. NaN for a single one."""
    return ((values - values.mean()).square().mean() / (len(values) - 1)).sqrt()


def student_reach(values: Tensor) -> Tensor:
    """How far Student's 95% interval for the mean of independent values reaches to each side. NaN for a single one."""
    if len(values) == 1:
        return values.new_tensor(math.nan)
    try:
        from scipy.special import stdtrit
    except ImportError as error:
        raise ImportError("Pooling several runs needs SciPy: pip install scipy") from error
    return float(stdtrit(len(values) - 1, 0.975)) * standard_error(values)
