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
    """Compute ``bound/cmi``, which is √(2 mean kl).

    This is Theorem 4.2 of Haghifam et al. (2020), with the mean moved inside the root.

    Args:
        kl: Shape (..., pairs). Each pair's sum of :func:`kl_increment` over the steps.

    Returns:
        The bound on the expected gap, of shape (...).

    Example:
        >>> trajectory_cmi_bound(torch.tensor([0.0, 0.25]))
        tensor(0.5000)
    """
    return (2 * kl.mean(-1)).sqrt()


def total_variation_bound(llr: Tensor) -> Tensor:
    """Compute ``bound/tv``, the mean exposure, which is mean ``|tanh(llr/2)|``.

    Args:
        llr: Shape (..., pairs). Each pair's sum of :func:`llr_increment` over the steps.

    Returns:
        The bound on the expected gap, of shape (...). It is never above 1.

    Example:
        >>> total_variation_bound(torch.tensor([0.0, 100.0]))
        tensor(0.5000)
    """
    return exposure(llr).mean(-1)


def negrea_bound(negrea: Tensor) -> Tensor:
    """Compute ``bound/negrea``, which is √(mean negrea / 2) (Negrea et al. 2019).

    Args:
        negrea: Shape (..., pairs). Each member's sum over the steps of ½‖(η/σ) w (g - m)‖². The
            symbols are those of :func:`li_bound`, and m is the weighted mean gradient of the
            step's other examples.

    Returns:
        The bound on the expected gap, of shape (...).

    Example:
        >>> negrea_bound(torch.tensor([0.5]))
        tensor(0.5000)
    """
    return (negrea.mean(-1) / 2).sqrt()


def li_bound(li: Tensor) -> Tensor:
    """Compute ``bound/li``, which is √(8 mean li) (Li et al. 2020, Theorem 9).

    Args:
        li: Shape (..., pairs). Each member's sum over the steps of ½‖(η/σ) w g‖². Here g is its
            gradient, w its weight in the step, η the learning rate, and σ the standard deviation
            of the noise.

    Returns:
        The bound on the expected gap, of shape (...).

    Example:
        >>> li_bound(torch.tensor([0.5]))
        tensor(2.)
    """
    return (8 * li.mean(-1)).sqrt()
