"""The sums that each pair keeps, one step at a time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_cmi.functional._special import erfc

_DECISIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "bayes": torch.sigmoid,
    "erf": lambda x: erfc(-x) / 2,
    "tanh": lambda x: torch.sigmoid(2 * x),
    "sign": lambda x: (1 + torch.sign(x)) / 2,
    "half": lambda x: torch.full_like(x, 0.5),
}

#: The scales a that CMI-OPT tries in θ(x/a), for each of its two families.
OPT_SCALES = tuple(2 ** (k / 2) for k in range(-12, 9))
OPT_FAMILIES = ("erf", "tanh")


def check_decision(decision: str) -> str:
    """Return the name of a decision function, or raise."""
    if decision not in _DECISIONS:
        raise ValueError(f"`decision` is {decision!r}. Choose one of: {', '.join(_DECISIONS)}.")
    return decision


def decision_function(x: Tensor, decision: str = "bayes") -> Tensor:
    """θ(x): the test's belief in the member, at log-likelihood ratio x. It satisfies θ(-x) = 1 - θ(x).

    ``bayes`` is the exact posterior 1/(1+e^-x). ``erf``, ``tanh`` and ``sign`` are (1 + f(x))/2, and ``half`` is ½.

    >>> decision_function(torch.tensor([-1.0, 0.0, 1.0]), "sign")
    tensor([0.0000, 0.5000, 1.0000])
    """
    return _DECISIONS[check_decision(decision)](x)


def llr_increment(squared_shift: Tensor, noise_product: Tensor) -> Tensor:
    """What one step adds to the log-likelihood ratio of member against twin: ½‖δ‖² - ⟨ε, δ⟩.

    This is the step's term in Y₂ - Y₁ of Haghifam et al. (2020), eq. 13, with the ‖ε‖² of the two sums cancelled
    by hand. Left in, it would swamp the answer in float32.

    >>> llr_increment(torch.tensor(4.0), torch.tensor(0.5))
    tensor(1.5000)
    """
    return squared_shift / 2 - noise_product


def kl_increment(squared_shift: Tensor, llr: Tensor, decision: str = "bayes") -> Tensor:
    """What one step adds to ``kl``: ½‖δ‖² θ(-llr)², with ``llr`` as it stood before the step.

    >>> kl_increment(torch.tensor(4.0), torch.tensor(0.0))
    tensor(0.5000)
    """
    return squared_shift / 2 * decision_function(-llr, decision).square()


def kl_grid_increment(squared_shift: Tensor, llr: Tensor, scales: Tensor) -> Tensor:
    """``kl_increment`` for each θ(x/a) that CMI-OPT tries, as (pairs, families × scales)."""
    scaled = llr[:, None] / scales
    errors = torch.cat(
        [erfc(scaled).div_(2), scaled.mul_(-2).sigmoid_()], 1
    )  # θ(-x/a), as in OPT_FAMILIES
    return errors.square_().mul_(squared_shift[:, None] / 2)


def hidden_log_ratio(evidence: Tensor, rate: float) -> Tensor:
    """ln(1 - q + q e^a): a step's log-likelihood ratio of "trained on" against "not", if its Poisson batch is hidden.

    The candidate's evidence a is the log-likelihood ratio of "in this batch" against "not in it".
    """
    absent = evidence.new_full((), math.log1p(-rate) if rate < 1 else -math.inf)
    return torch.logaddexp(absent, evidence + math.log(rate))
