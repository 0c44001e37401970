"""From runs to tables of counts, and from those to the sums over pairs that the supersample bounds need."""

import math

import torch
from torch import Tensor

# Differences of loss levels closer than this are one value: in floating point, 0.3 - 0.2 is not 0.2 - 0.1.
TOLERANCE = 1e-6


def count(masks: Tensor, symbols: Tensor, size: int) -> Tensor:
    """How often each mask met each symbol in ``range(size)``: (..., runs) becomes (..., 2, size)."""
    cells = masks * size + symbols
    counts = cells.new_zeros((*cells.shape[:-1], 2 * size))
    return counts.scatter_add_(-1, cells, cells.new_ones(()).expand_as(cells)).unflatten(
        -1, (2, size)
    )


def count_both(masks: Tensor, symbols: Tensor, size: int) -> Tensor:
    """The same for a pair's two symbols: masks (..., runs) and symbols (..., runs, 2) give (..., 2, size, size)."""
    return count(masks, symbols[..., 0] * size + symbols[..., 1], size * size).unflatten(
        -1, (size, size)
    )


def ranks(values: Tensor) -> Tensor:
    """Number the distinct values along the last axis from 0, so that any alphabet fits a table as wide as the runs."""
    ordered, order = values.sort()
    return torch.empty_like(order).scatter_(
        -1, order, (ordered.diff(prepend=ordered[..., :1]) != 0).cumsum(-1)
    )


def information(counts: Tensor) -> Tensor:
    """The plug-in mutual information, in nats, of each table in the last two axes."""
    counts = counts.double()
    total = counts.sum((-2, -1), keepdim=True)
    # A ratio of whole numbers is exactly 1 under independence, so no rounding error reaches the square roots.
    ratio = (
        counts * total / (counts.sum(-1, keepdim=True) * counts.sum(-2, keepdim=True)).clamp(min=1)
    )
    return (torch.xlogy(counts, ratio).sum((-2, -1)) / total[..., 0, 0]).clamp(0, math.log(2))


def information_sums(
    losses: Tensor, levels: Tensor, predictions: Tensor | None
) -> dict[str, Tensor]:
    """Sum each pair's information terms, for each supersample.

    Args:
        losses: Counts by (supersample, pair, mask, level of loss 0, level of loss 1).
        levels: The loss at each level.
        predictions: Counts by (supersample, pair, mask, both predicted labels as one symbol).
    """
    gaps, order = (levels[None] - levels[:, None]).flatten().sort()
    group = torch.empty_like(order).scatter_(
        0, order, (gaps.diff(prepend=gaps[:1]) > TOLERANCE).cumsum(0)
    )
    by_difference = losses.new_zeros((*losses.shape[:3], int(group.max()) + 1))
    by_difference.index_add_(-1, group, losses.flatten(-2))
    # Row 0 pools all runs. Row i + 1 leaves supersample i out, for the jackknife.
    everything = by_difference.sum(0, keepdim=True)
    pooled = information(torch.cat([everything, everything - by_difference]))
    joint = information(losses.flatten(-2))
    single = torch.stack([information(losses.sum(-1)), information(losses.sum(-2))])
    terms = {
        "e_cmi": (2 * joint).sqrt(),
        "ld_cmi": (2 * information(by_difference)).sqrt(),
        "single_loss": 2 * (2 * single).sqrt().mean(0),
        "ld_cmi_pooled": (2 * pooled).sqrt(),
        "interpolating": pooled / math.log(2),
        "joint_information": joint,
        "single_information": single.mean(0),
    }
    if predictions is not None:
        terms["f_cmi"] = (2 * information(predictions)).sqrt()
    return {name: term.sum(-1) for name, term in terms.items()}


def loss_sums(losses: Tensor, levels: Tensor) -> dict[str, Tensor]:
    """Sum each pair's mean losses, for each supersample. The arguments are those of `information_sums`."""
    counts = losses.double()
    # Both are indexed by (supersample, pair, the column trained on, level).
    trained = torch.stack([counts[:, :, 0].sum(-1), counts[:, :, 1].sum(-2)], 2)
    held_out = torch.stack([counts[:, :, 0].sum(-2), counts[:, :, 1].sum(-1)], 2)
    times, total = trained.sum(-1), trained @ levels
    terms = {
        "train_loss": total,
        "held_out_loss": held_out @ levels,
        # Each example counts as often as it was trained on, as in train_loss, which this then cannot exceed.
        "squared_example_loss": total.square() / times.clamp(min=1),
    }
    return {name: (term.sum(-1) / times.sum(-1)).sum(-1) for name, term in terms.items()}


def training_loss(masks: Tensor, losses: Tensor) -> Tensor:
    """The loss of each pair's chosen example: masks (...) and losses (..., 2) give (...)."""
    return torch.where(masks.bool(), losses[..., 1], losses[..., 0]).double()
