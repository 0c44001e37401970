"""How the total variation of a run would respond to more or less noise. A forecast, and no bound."""

import math

import torch
from torch import Tensor

#: Sizes read from single ``llr`` values come out low, by about this factor, unless all the pairs are given away.
_READ_LOW = 0.7


def noise_factor(llr: Tensor, target: float) -> float:
    """The factor on the noise that would bring mean ``|tanh(llr/2)|`` to ``target``, if the gradients stayed the same.

    For constant shifts of total size s, llr is N(s²/2, s²), and the total variation is 2Φ(s/2) - 1. Each pair's s is
    read from E llr² = s² + s⁴/4, which still works where the total variation has saturated. Chance in llr looks
    like a spread of the sizes, so a step up to a target far above 0.5 can be twice too long. The factor is 0 if no
    noise is low enough, because too many members were never trained on.

    >>> llr = 200 + 20 * torch.randn(1000, generator=torch.Generator().manual_seed(0))  # s = 20, and 0.5 needs 1.35
    >>> 14 < noise_factor(llr, 0.5) < 22
    True
    """
    llr = llr.detach().cpu().double().abs()
    sizes = llr * (2 / (1 + llr.hypot(llr.new_ones(())))).sqrt()
    if float((sizes > 0).double().mean()) <= target:
        return 0.0

    def factor_for(variation: float) -> float:
        low, high = -100.0, 100.0
        for _ in range(40):
            middle = (low + high) / 2
            is_above = (sizes * math.exp(-middle) / math.sqrt(8)).erf().mean() > variation
            low, high = (middle, high) if is_above else (low, middle)
        return math.exp(low)

    # Dividing by the factor for the run's own value takes out the error of the reading.
    wanted, own = factor_for(target), factor_for(float(torch.tanh(llr / 2).mean()))
    return wanted / max(own, min(_READ_LOW, wanted / 1.1))
