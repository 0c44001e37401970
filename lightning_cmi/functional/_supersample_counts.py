"""Counts what happened in the runs on supersamples, and sums the bounds' terms over the pairs.

``supersample_bounds`` and its metric call these functions, and hand the means over pairs to
``_supersample_formulas``. There are k1 supersamples. In a run, a pair's mask says which of its two
examples was trained on. A level is one of the few values that the loss takes, and a symbol is any
outcome that has been numbered from 0, such as a level or a label.
"""

import math

import torch
from torch import Tensor

#: Differences of levels that are closer than this count as one value. In floating point,
#: 0.3 - 0.2 is not 0.2 - 0.1.
TOLERANCE = 1e-6


def count(masks: Tensor, symbols: Tensor, size: int) -> Tensor:
    """Count how often each mask met each symbol.

    Args:
        masks: (..., runs), each 0 or 1.
        symbols: (..., runs), each in ``range(size)``.
        size: The number of symbols.

    Returns:
        (..., 2, size).
    """
    cells = masks * size + symbols  # (..., runs), each run's place in the flattened table
    counts = cells.new_zeros((*cells.shape[:-1], 2 * size))
    counts.scatter_add_(-1, cells, cells.new_ones(()).expand_as(cells))
    return counts.unflatten(-1, (2, size))


def count_both(masks: Tensor, symbols: Tensor, size: int) -> Tensor:
    """Count how often each mask met each combination of a pair's two symbols.

    ``masks`` is (..., runs), ``symbols`` is (..., runs, 2), and the result is (..., 2, size, size).
    """
    first, second = symbols.unbind(-1)
    return count(masks, first * size + second, size * size).unflatten(-1, (size, size))


def ranks(values: Tensor, tolerance: float | None = None) -> Tensor:
    """Replace each value by its rank among the distinct values along the last axis, from 0.

    Any labels then fit a table that is no wider than that axis. A value that is within
    ``tolerance`` of the next lower one gets the same rank.
    """
    ordered, order = values.sort()
    steps = ordered.diff(prepend=ordered[..., :1])
    is_new = steps != 0 if tolerance is None else steps > tolerance
    return torch.empty_like(order).scatter_(-1, order, is_new.cumsum(-1))


def information(counts: Tensor) -> Tensor:
    """Return the plug-in mutual information of mask and symbol, in nats.

    ``counts`` is (..., 2, symbols), and the result is (...).
    """
    counts = counts.double()
    total = counts.sum((-2, -1), keepdim=True)
    product_of_margins = counts.sum(-1, keepdim=True) * counts.sum(-2, keepdim=True)
    # Under independence this ratio of whole numbers is exactly 1. So the information is exactly 0,
    # and no rounding error reaches the square roots in the bounds.
    ratio = counts * total / product_of_margins.clamp(min=1)
    nats = torch.xlogy(counts, ratio).sum((-2, -1)) / total[..., 0, 0]
    return nats.clamp(0, math.log(2))


def information_sums(
    losses: Tensor, levels: Tensor, predictions: Tensor | None
) -> dict[str, Tensor]:
    """Sum each pair's information terms, for each supersample.

    Args:
        losses: (k1, pairs, 2, levels, levels). Counts of runs by the mask, the level of the first
            example's loss, and that of the second's.
        levels: (levels,). The loss at each level.
        predictions: (k1, pairs, 2, symbols), or None. Counts of runs by the mask, and by both
            predicted labels as one symbol.

    Returns:
        Each sum as (k1,), except ``ld_cmi_pooled`` and ``interpolating``, which are (1 + k1,).
        Their entry 0 pools all runs. Entry i + 1 leaves supersample i out, for the jackknife.
    """
    by_difference = _count_by_difference(losses, levels)  # (k1, pairs, 2, differences)
    in_all_runs = by_difference.sum(0, keepdim=True)
    pooled = information(torch.cat([in_all_runs, in_all_runs - by_difference]))  # (1 + k1, pairs)
    joint = information(losses.flatten(-2))  # (k1, pairs), of both losses together
    of_first_loss = information(losses.sum(-1))
    of_second_loss = information(losses.sum(-2))
    single = torch.stack([of_first_loss, of_second_loss])  # (2, k1, pairs)
    of_difference = information(by_difference)  # (k1, pairs)
    terms = {
        "e_cmi": (2 * joint).sqrt(),
        "ld_cmi": (2 * of_difference).sqrt(),
        "ld_cmi_second_moment": (2 * _squared_difference(losses, levels) * of_difference).sqrt(),
        "single_loss": 2 * (2 * single).sqrt().mean(0),
        "ld_cmi_pooled": (2 * pooled).sqrt(),
        "interpolating": pooled / math.log(2),
        "joint_information": joint,
        "single_information": single.mean(0),
    }
    if predictions is not None:
        terms["f_cmi"] = (2 * information(predictions)).sqrt()
    return {name: term.sum(-1) for name, term in terms.items()}


def _squared_difference(losses: Tensor, levels: Tensor) -> Tensor:
    """The mean over the runs of each pair's squared difference of losses, (k1, pairs)."""
    counts = losses.sum(2).flatten(-2).double()  # (k1, pairs, levels²)
    squares = (levels[None] - levels[:, None]).flatten().square()
    return counts @ squares / counts.sum(-1)


def _count_by_difference(losses: Tensor, levels: Tensor) -> Tensor:
    """Merge the counts of all combinations of two levels that have the same difference."""
    differences = (levels[None] - levels[:, None]).flatten()  # (levels²,)
    symbols = ranks(differences, TOLERANCE)
    counts = losses.new_zeros((*losses.shape[:3], int(symbols.max()) + 1))
    return counts.index_add_(-1, symbols, losses.flatten(-2))


def loss_sums(losses: Tensor, levels: Tensor) -> dict[str, Tensor]:
    """Sum each pair's mean losses over the runs, for each supersample.

    The arguments are those of ``information_sums``. Each sum is (k1,).
    """
    # Each is (k1, pairs, levels, levels), and counts the runs that trained on that example.
    on_first, on_second = losses.double().unbind(2)
    # Both are (k1, pairs, 2, levels): by the example that was trained on, the counts of its own
    # loss, and those of the other example's.
    trained = torch.stack([on_first.sum(-1), on_second.sum(-2)], 2)
    held_out = torch.stack([on_first.sum(-2), on_second.sum(-1)], 2)
    times_trained = trained.sum(-1)  # (k1, pairs, 2)
    total_train_loss = trained @ levels  # (k1, pairs, 2)
    totals = {
        "train_loss": total_train_loss,
        "held_out_loss": held_out @ levels,
        # An example's squared mean loss counts as often as it was trained on, as its loss does in
        # `train_loss`. So this cannot exceed that.
        "squared_example_loss": total_train_loss.square() / times_trained.clamp(min=1),
    }
    num_runs = times_trained.sum(-1)  # (k1, pairs)
    return {name: (total.sum(-1) / num_runs).sum(-1) for name, total in totals.items()}


def training_loss(masks: Tensor, losses: Tensor) -> Tensor:
    """Pick the loss of the trained example: masks (...) and losses (..., 2) give (...)."""
    first, second = losses.unbind(-1)
    return torch.where(masks.bool(), second, first).double()
