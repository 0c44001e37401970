"""Forecasts how the total variation of a run would respond to more or less noise.

The advice at the end of a fit and the search for a noise use the forecast. It is not a bound.

The model is that a pair's shifts are constant, with a total size s in units of the noise. Its
``llr`` is then normal with mean s²/2 and variance s², and its total variation is 2Φ(s/2) - 1.
Multiplying the noise by a factor divides s by it.
"""

import math

import torch
from torch import Tensor

#: Sizes that are read from single ``llr`` values come out low by about this factor, unless the run
#: gives all its pairs away.
_SIZE_BIAS = 0.7
#: Where that bias is assumed, it is taken to be large enough to give a factor of at least this.
_MIN_STEP_UP = 1.1
#: The factor's logarithm is sought within ± this range, which so many bisections narrow to 2e-10.
_LOG_RANGE = 100.0
_NUM_BISECTIONS = 40


def noise_factor(llr: Tensor, target: float) -> float:
    """Return the factor on the noise that would bring the total variation to ``target``.

    It assumes that the gradients would stay the same. Each pair's size s is read from
    E llr² = s² + s⁴/4, which still works where the total variation has saturated. Chance in ``llr``
    looks like a spread of the sizes, so a step up to a target far above 0.5 can be twice too long.

    Args:
        llr: (pairs,). Each pair's log-likelihood ratio at the end of a run.
        target: The wanted mean of ``|tanh(llr/2)|``.

    Returns:
        The factor. It is 0 if no noise is low enough, because too many members were never trained
        on.

    Example:
        Here s = 20, and a total variation of 0.5 needs s = 1.35.

        >>> llr = 200 + 20 * torch.randn(1000, generator=torch.Generator().manual_seed(0))
        >>> 14 < noise_factor(llr, 0.5) < 22
        True
    """
    magnitudes = llr.detach().cpu().double().abs()
    # This solves llr² = s² + s⁴/4 for s, in a form that keeps its digits for a small llr.
    sizes = magnitudes * (2 / (1 + magnitudes.hypot(magnitudes.new_ones(())))).sqrt()  # (pairs,)
    share_trained_on = float((sizes > 0).double().mean())
    if share_trained_on <= target:
        return 0.0

    for_target = _factor_for(target, sizes)
    # With exact sizes, the factor for the run's own total variation would be 1. So dividing by it
    # takes out the error of reading the sizes. It falls towards 0 as the total variation saturates,
    # and the typical error is used then.
    for_this_run = _factor_for(float(torch.tanh(magnitudes / 2).mean()), sizes)
    typical_bias = min(_SIZE_BIAS, for_target / _MIN_STEP_UP)
    return for_target / max(for_this_run, typical_bias)


def _factor_for(variation: float, sizes: Tensor) -> float:
    """Bisect to the factor on the noise at which the model gives this mean total ``variation``."""
    low = -_LOG_RANGE
    high = _LOG_RANGE
    for _ in range(_NUM_BISECTIONS):
        middle = (low + high) / 2
        # erf(s/√8) = 2Φ(s/2) - 1
        forecast = (sizes * math.exp(-middle) / math.sqrt(8)).erf().mean()
        if forecast > variation:
            low = middle
        else:
            high = middle
    return math.exp(low)
