"""Turns the sums that each pair has gathered over a run into the reported numbers.

A pair is a member, which is trained on, and its twin, which is not. ``_sums`` says what each step
adds to a pair's sums, and the metrics call these functions on the totals. ``llr`` is the
log-likelihood ratio of the run so far, for "the member was trained on" against "the twin was".
"""

import math

import torch
from torch import Tensor


def exposure(llr: Tensor) -> Tensor:
    """Return ``|tanh(llr/2)|``: how far the run gives each member away, from 0 to 1."""
    return torch.tanh(llr / 2).abs()


def information(llr: Tensor) -> Tensor:
    """Return what the run reveals of each choice between member and twin, in nats.

    That is ln 2, the entropy of the choice, less the entropy of its posterior.
    """
    entropy = torch.special.entr(torch.sigmoid(llr)) + torch.special.entr(torch.sigmoid(-llr))
    return (math.log(2) - entropy).clamp_min(0)


def held_out_kl(grid: Tensor) -> Tensor:
    """Choose a decision function on the even pairs, and return its ``kl`` on the odd pairs.

    This is the split of CMI-OPT. It chooses the decision function with the lowest mean of √kl.
    Reporting on other pairs than it was chosen on keeps that choice from biasing the bound.

    Args:
        grid: (pairs, decisions). Each pair's ``kl`` under each decision function.

    Returns:
        (pairs // 2,).
    """
    for_choosing = grid[0::2]
    for_reporting = grid[1::2]
    best = for_choosing.sqrt().mean(0).argmin(keepdim=True)  # (1,), and left on the device
    return for_reporting.index_select(1, best).squeeze(1)


def trajectory_cmi_bound(kl: Tensor) -> Tensor:
    r"""Estimate the conditional mutual information (CMI) bound on the gap, ``bound/cmi``.

    This is Theorem 4.2 of Haghifam et al. (2020), with the mean moved inside the root. For
    :math:`m` pairs of a training example and a held-out one, it is

    .. math:: \sqrt{\frac{2}{m} \sum_{i=1}^{m} \mathrm{kl}_i}

    Args:
        kl: Each pair's sum of :func:`kl_increment` over the steps, of shape (..., pairs).

    Returns:
        An estimate of a bound on the expected generalization gap, of shape (...). From 1 on it says
        nothing, since the loss lies in [0, 1].

    Example:
        >>> import torch
        >>> from lightning_cmi.functional import trajectory_cmi_bound
        >>> trajectory_cmi_bound(torch.tensor([0.0, 0.25]))
        tensor(0.5000)
    """
    return (2 * kl.mean(-1)).sqrt()


def total_variation_bound(llr: Tensor) -> Tensor:
    r"""Estimate the total-variation bound on the gap, ``bound/tv``.

    For :math:`m` pairs of a training example and a held-out one, it is

    .. math:: \frac{1}{m} \sum_{i=1}^{m} \left| \tanh\,\frac{\mathrm{llr}_i}{2} \right|

    Each term is the *exposure* of one training example. It is 0 if the run does not show which
    example of the pair was trained on, and 1 if the run gives that away.

    Args:
        llr: Each pair's sum of :func:`llr_increment` over the steps, of shape (..., pairs).

    Returns:
        An estimate of a bound on the expected generalization gap, of shape (...). It is never above
        1.

    Example:
        One example stays hidden, and the other is given away:

        >>> import torch
        >>> from lightning_cmi.functional import total_variation_bound
        >>> total_variation_bound(llr=torch.tensor([0.0, 100.0]))
        tensor(0.5000)
    """
    return exposure(llr).mean(-1)


def negrea_bound(negrea: Tensor) -> Tensor:
    r"""Estimate the incoherence bound of Negrea et al. (2019) on the gap, ``bound/negrea``.

    The bound grows with how far a training example's gradient lies from those of the others. For
    :math:`m` training examples, it is

    .. math::

        \sqrt{\frac{1}{2m} \sum_{i=1}^{m} \mathrm{negrea}_i}, \qquad
        \mathrm{negrea}_i = \sum_{\text{steps}} \frac{1}{2}
        \left\| \frac{\eta}{\sigma} w_i (g_i - \bar{g}) \right\|^2

    Here :math:`g_i` is the example's gradient, :math:`w_i` its weight in the step's loss (0 if it
    is not in the batch), and :math:`\bar{g}` the weighted mean gradient of the step's other
    examples. :math:`\eta` is the learning rate, and :math:`\sigma` the standard deviation of the
    noise.

    Args:
        negrea: Each example's sum over the steps, of shape (..., examples).

    Returns:
        An estimate of a bound on the expected generalization gap, of shape (...).

    Example:
        >>> import torch
        >>> from lightning_cmi.functional import negrea_bound
        >>> negrea_bound(torch.tensor([0.5]))
        tensor(0.5000)
    """
    return (negrea.mean(-1) / 2).sqrt()


def li_bound(li: Tensor) -> Tensor:
    r"""Estimate the gradient-norm bound of Li et al. (2020) on the gap, ``bound/li``.

    The bound, their Theorem 9, grows with the size of the training examples' gradients. For
    :math:`m` training examples, it is

    .. math::

        \sqrt{\frac{8}{m} \sum_{i=1}^{m} \mathrm{li}_i}, \qquad
        \mathrm{li}_i = \sum_{\text{steps}} \frac{1}{2}
        \left\| \frac{\eta}{\sigma} w_i g_i \right\|^2

    Here :math:`g_i` is the example's gradient, and :math:`w_i` its weight in the step's loss (0 if
    it is not in the batch). :math:`\eta` is the learning rate, and :math:`\sigma` the standard
    deviation of the noise.

    Args:
        li: Each example's sum over the steps, of shape (..., examples).

    Returns:
        An estimate of a bound on the expected generalization gap, of shape (...).

    Example:
        >>> import torch
        >>> from lightning_cmi.functional import li_bound
        >>> li_bound(torch.tensor([0.5]))
        tensor(2.)
    """
    return (8 * li.mean(-1)).sqrt()
