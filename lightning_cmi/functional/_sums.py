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
    r"""Turn a log-likelihood ratio into a test's belief that the member was trained on.

    The test must tell a training example (the member) from a held-out one (its twin). Its belief
    :math:`\theta(x)` lies in [0, 1], and satisfies :math:`\theta({-x}) = 1 - \theta(x)`.
    ``bound/cmi`` is valid with every such function. The default is the exact posterior, which makes
    the expected ``kl`` lowest:

    .. math:: \theta(x) = \frac{1}{1 + e^{-x}}

    Args:
        x: Log-likelihood ratios of member against twin, of any shape.
        decision: ``"bayes"`` is the posterior above. ``"erf"``, ``"tanh"`` and ``"sign"`` are
            :math:`(1 + f(x)) / 2` for the function :math:`f` of that name; Haghifam et al. (2020)
            use ``"erf"``. ``"half"`` is always ½, a test that never learns.

    Returns:
        The beliefs, in the shape of ``x``.

    Raises:
        ValueError: If ``decision`` is none of those names.

    Example:
        >>> import torch
        >>> from lightning_cmi.functional import decision_function
        >>> decision_function(torch.tensor([-1.0, 0.0, 1.0]), "sign")
        tensor([0.0000, 0.5000, 1.0000])
    """
    return _DECISIONS[check_decision(decision)](x)


def llr_increment(squared_shift: Tensor, noise_product: Tensor) -> Tensor:
    r"""Compute what one training step adds to the log-likelihood ratio ``llr``.

    The main bounds and the certificate rest on a test. An observer sees all the weights of the run,
    and must tell whether a training example (the *member*) was trained on, or a held-out example
    (its *twin*) in its place. ``llr`` is the observer's evidence for the member. One step adds

    .. math:: \frac{1}{2} \|\delta\|^2 - \langle \varepsilon, \delta \rangle

    Here :math:`\varepsilon` is the step's standard normal noise. The *shift*
    :math:`\delta = (\eta / \sigma) (G - \tilde{G})` says how differently the step would have moved
    with the twin, in units of the noise: :math:`\eta` is the learning rate, :math:`\sigma` the
    noise's standard deviation, :math:`G` the step's gradient, and :math:`\tilde{G}` the gradient
    with the twin. For the bound on the test error and for the certificate, :math:`\tilde{G}` is the
    gradient with the member, or a whole part of the training set, left out.

    The increment is the step's term in :math:`Y_2 - Y_1` of Haghifam et al. (2020), eq. 13. Each of
    those two sums also holds :math:`\|\varepsilon\|^2`, which is cancelled by hand here, since it
    would swamp the answer in float32.

    Args:
        squared_shift: :math:`\|\delta\|^2` for each pair of a member and its twin, of
            shape (pairs,). It is 0 if the member was not in the batch.
        noise_product: :math:`\langle \varepsilon, \delta \rangle` for each pair, of shape (pairs,).

    Returns:
        The increment in nats, of shape (pairs,). Add it up over all steps of the run, from 0.

    Example:
        Two pairs, of which only the first had its member in the batch:

        >>> import torch
        >>> from lightning_cmi.functional import llr_increment
        >>> llr_increment(torch.tensor([4.0, 0.0]), noise_product=torch.tensor([0.5, 0.0]))
        tensor([1.5000, 0.0000])
    """
    return squared_shift / 2 - noise_product


def kl_increment(squared_shift: Tensor, llr: Tensor, decision: str = "bayes") -> Tensor:
    r"""Compute what one training step adds to the divergence ``kl``, the sum behind ``bound/cmi``.

    A step counts for less once a test can already tell that the member, and not its held-out twin,
    is being trained on:

    .. math:: \frac{1}{2} \|\delta\|^2 \, \theta({-\mathrm{llr}})^2

    The shift :math:`\delta` and the log-likelihood ratio :math:`\mathrm{llr}` are those of
    :func:`llr_increment`. :math:`\theta({-\mathrm{llr}})` is the belief that the test still has in
    the twin, by the :func:`decision_function`.

    Args:
        squared_shift: :math:`\|\delta\|^2` for each pair, of shape (pairs,).
        llr: Each pair's log-likelihood ratio as it stood **before** the step, of shape (pairs,).
        decision: The name of :math:`\theta`, as for :func:`decision_function`.

    Returns:
        The increment in nats, of shape (pairs,). Add it up over all steps, and pass the sum to
        :func:`trajectory_cmi_bound`.

    Raises:
        ValueError: If ``decision`` is not a known name.

    Example:
        The same step, for a test that knows nothing yet and for one that is nearly sure:

        >>> import torch
        >>> from lightning_cmi.functional import kl_increment
        >>> kl_increment(torch.tensor([4.0, 4.0]), llr=torch.tensor([0.0, 3.0]))
        tensor([0.5000, 0.0045])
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
