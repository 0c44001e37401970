"""From the pairs' sums to the reported numbers."""

import math

import torch
from torch import Tensor


def exposure(llr: Tensor) -> Tensor:
    """How far the run gives each member away, from 0 to 1."""
    return torch.tanh(llr / 2).abs()


def information(llr: Tensor) -> Tensor:
    """What the run reveals of each choice between member and twin, in nats."""
    entropy = torch.special.entr(torch.sigmoid(llr)) + torch.special.entr(torch.sigmoid(-llr))
    return (math.log(2) - entropy).clamp_min(0)


def held_out_kl(grid: Tensor) -> Tensor:
    """CMI-OPT's split. Of ``kl`` per pair and decision, (pairs, decisions), choose the decision with the lowest
    pathwise value on the even pairs, and return its ``kl`` on the odd ones."""
    best = grid[0::2].sqrt().mean(0).argmin(keepdim=True)
    return grid[1::2].index_select(1, best).squeeze(1)


def trajectory_cmi_bound(kl: Tensor) -> Tensor:
    """``bound/cmi``: √(2 mean kl). Theorem 4.2 of Haghifam et al. (2020), with the mean moved inside the root.

    >>> trajectory_cmi_bound(torch.tensor([0.0, 0.25]))
    tensor(0.5000)
    """
    return (2 * kl.mean(-1)).sqrt()


def total_variation_bound(llr: Tensor) -> Tensor:
    """``bound/tv``: the mean exposure, mean ``|tanh(llr/2)|``. It is never above 1.

    >>> total_variation_bound(torch.tensor([0.0, 100.0]))
    tensor(0.5000)
    """
    return exposure(llr).mean(-1)


def negrea_bound(negrea: Tensor) -> Tensor:
    """``bound/negrea``: √(mean negrea / 2). Negrea et al. (2019).

    >>> negrea_bound(torch.tensor([0.5]))
    tensor(0.5000)
    """
    return (negrea.mean(-1) / 2).sqrt()


def li_bound(li: Tensor) -> Tensor:
    """``bound/li``: √(8 mean li). Li et al. (2020), Theorem 9.

    >>> li_bound(torch.tensor([0.5]))
    tensor(2.)
    """
    return (8 * li.mean(-1)).sqrt()
