"""What one training step adds to the sums that each pair keeps.

A pair is a member, which is trained on, and its twin, which is not. The metrics call these
functions at every step, and ``_bounds`` turns the totals into the reported numbers. The symbols:

- δ, the pair's shift: how far the step would have moved, in units of its noise, had the twin taken
  the member's place.
- ε, the step's standard normal noise.
- ``llr``, the log-likelihood ratio of the run so far, for the member against the twin.
- θ, the decision function, which turns ``llr`` into the membership test's belief in the member.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_cmi.functional._special import erfc

#: Each θ by its name. Those for erf and tanh equal (1 + f(x))/2, and keep their digits near θ = 0.
_DECISIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "bayes": torch.sigmoid,
    "erf": lambda x: erfc(-x) / 2,
    "tanh": lambda x: torch.sigmoid(2 * x),
    "sign": lambda x: (1 + torch.sign(x)) / 2,
    "half": lambda x: torch.full_like(x, 0.5),
}

#: CMI-OPT is the bound with the best of many decision functions θ(x/a). It tries each of these
#: families for θ with each of these scales a, from 1/64 to 16.
OPT_FAMILIES = ("erf", "tanh")
OPT_SCALES = tuple(2 ** (half_octaves / 2) for half_octaves in range(-12, 9))


def check_decision(decision: str) -> str:
    """Return the name of a decision function, or raise a ValueError if there is none so named."""
    if decision not in _DECISIONS:
        raise ValueError(f"`decision` is {decision!r}. Choose one of: {', '.join(_DECISIONS)}.")
    return decision


def decision_function(x: Tensor, decision: str = "bayes") -> Tensor:
    """Compute θ(x), the membership test's belief in the member. It satisfies θ(-x) = 1 - θ(x).

    Args:
        x: Log-likelihood ratios of member against twin, of any shape.
        decision: ``bayes`` is the exact posterior 1/(1 + e^-x). ``erf``, ``tanh`` and ``sign`` are
            (1 + f(x))/2 for that function f. ``half`` is always ½.

    Returns:
        Values in [0, 1], in the shape of ``x``.

    Raises:
        ValueError: If ``decision`` is none of those names.

    Example:
        >>> decision_function(torch.tensor([-1.0, 0.0, 1.0]), "sign")
        tensor([0.0000, 0.5000, 1.0000])
    """
    return _DECISIONS[check_decision(decision)](x)


def llr_increment(squared_shift: Tensor, noise_product: Tensor) -> Tensor:
    """Compute ½‖δ‖² - ⟨ε, δ⟩, a step's part of the log-likelihood ratio of member against twin.

    This is the step's term in Y₂ - Y₁ of Haghifam et al. (2020), eq. 13. Each of those two sums
    also holds ‖ε‖², which is cancelled by hand here, since it would swamp the answer in float32.

    Args:
        squared_shift: Shape (pairs,). ‖δ‖², where δ is how far the step would have moved with the
            twin, in units of the noise.
        noise_product: Shape (pairs,). ⟨ε, δ⟩, where ε is the step's standard normal noise.

    Returns:
        The increment, of shape (pairs,).

    Example:
        >>> llr_increment(torch.tensor(4.0), torch.tensor(0.5))
        tensor(1.5000)
    """
    return squared_shift / 2 - noise_product


def kl_increment(squared_shift: Tensor, llr: Tensor, decision: str = "bayes") -> Tensor:
    """Compute ½‖δ‖² θ(-llr)², what one step adds to each pair's ``kl``.

    Args:
        squared_shift: Shape (pairs,). ‖δ‖², as for :func:`llr_increment`.
        llr: Shape (pairs,). The log-likelihood ratio before the step.
        decision: The name of θ, as for :func:`decision_function`.

    Returns:
        The increment, of shape (pairs,).

    Example:
        >>> kl_increment(torch.tensor(4.0), torch.tensor(0.0))
        tensor(0.5000)
    """
    return squared_shift / 2 * decision_function(-llr, decision).square()


def kl_grid_increment(squared_shift: Tensor, llr: Tensor, scales: Tensor) -> Tensor:
    """Compute ``kl_increment`` for each decision function θ(x/a) that CMI-OPT tries.

    Args:
        squared_shift: (pairs,). ‖δ‖².
        llr: (pairs,). The log-likelihood ratio before the step.
        scales: (scales,). ``OPT_SCALES``, on the device of the others.

    Returns:
        (pairs, families × scales), with the families in the order of ``OPT_FAMILIES``.
    """
    # This runs at every step, so it works in place on the tensors that it has made.
    scaled_llr = llr[:, None] / scales  # (pairs, scales)
    erf_errors = erfc(scaled_llr).div_(2)  # θ(-llr/a), the belief in the twin
    tanh_errors = scaled_llr.mul_(-2).sigmoid_()
    errors = torch.cat([erf_errors, tanh_errors], 1)
    return errors.square_().mul_(squared_shift[:, None] / 2)


def hidden_log_ratio(evidence: Tensor, rate: float) -> Tensor:
    """Compute ln(1 - q + q e^a), a step's log-likelihood ratio if its Poisson batch is hidden.

    The ratio is that of "the candidate is in the training set" against "it is not".

    Args:
        evidence: a, of any shape. Each candidate's log-likelihood ratio of "it is in this batch"
            against "it is not".
        rate: q, the chance that a training example joins a batch.
    """
    log_chance_absent = math.log1p(-rate) if rate < 1 else -math.inf
    return torch.logaddexp(evidence.new_full((), log_chance_absent), evidence + math.log(rate))
