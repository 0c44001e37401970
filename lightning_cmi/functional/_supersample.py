"""Bounds for any training algorithm, from many runs on supersamples.

A supersample is n pairs of examples. Each run trains on one example of each pair, which a fair
coin, the pair's mask, chooses. There are k1 supersamples, with k2 runs on each. Users and studies
call this module, which works in three stages:

1. ``_supersample_checks`` checks the input.
2. ``_supersample_counts`` counts how often each mask met each loss, and sums terms over the pairs.
3. ``_supersample_formulas`` turns the means over pairs into bounds.
"""

from collections import defaultdict

import torch
from torch import Tensor

from lightning_cmi.functional import _supersample_checks as checks
from lightning_cmi.functional._supersample_counts import (
    count,
    count_both,
    information_sums,
    loss_sums,
    ranks,
    training_loss,
)
from lightning_cmi.functional._supersample_formulas import bounds_by_supersample

#: Pairs are taken in chunks of about so many table cells, so that the work fits the cache and its
#: time is linear in n.
CHUNK_CELLS = 2**18


def supersample_bounds(
    masks: Tensor, losses: Tensor, predictions: Tensor | None = None, *, lam: float | None = None
) -> dict[str, Tensor]:
    r"""Estimate bounds on the gap of any training method, from many runs that you made yourself.

    :class:`~lightning_cmi.study.Study` makes such runs for you. A *supersample* is a table of
    :math:`n` pairs of examples. A run trains on one example of each pair, which a fair coin (the
    pair's *mask*) chooses, and then measures the loss of both. There are ``k1`` supersamples, with
    ``k2`` runs on each. Every bound grows with how much the losses, or the predictions, reveal of
    the masks. For example,

    .. math:: \frac{1}{n} \sum_{i=1}^{n} \sqrt{2 \, I(\Delta L_i; U_i)}

    is ``ld_cmi``, where :math:`I` is the mutual information, :math:`U` a pair's mask, and
    :math:`\Delta L = L_1 - L_0` the difference between its two losses.

    Below, "avg" is the mean over pairs, and :math:`L_n` the mean training loss. :math:`I_e` is avg
    :math:`I(L_0, L_1; U)`, and :math:`I_s` is the mean of avg :math:`I(L_0; U)` and avg
    :math:`I(L_1; U)`. Each bound is computed per supersample and then averaged, unless it pools all
    runs.

    ``f_cmi``, ``e_cmi``, ``ld_cmi``
        The formula above, with the information between :math:`U` and, in this order, the pair's two
        predicted labels, its two losses, or :math:`\Delta L`. ``f_cmi`` needs ``predictions``.
    ``ld_cmi_second_moment``
        avg :math:`\sqrt{2 \, \mathbb{E}[\Delta L^2] \, I(\Delta L; U)}`, which is never above
        ``ld_cmi``.
    ``ld_cmi_pooled``
        ``ld_cmi``, with the information estimated from all runs together.
    ``single_loss``
        avg :math:`2 \sqrt{2 \, I(L_0; U)}`, averaged with the same for :math:`L_1`.
    ``binary_kl``
        The largest :math:`r \le 1` with :math:`\mathrm{kl}(L_n \,\|\, (L_n + r)/2) \le I_e`, less
        :math:`L_n`. Here kl is the divergence between two coin flips.
    ``weighted``
        The minimum of :math:`C_1 L_n + I_s / C_2` over :math:`0 < C_2 < (\ln\,2) / 2`, with
        :math:`C_1 = {-\ln(2 - e^{2 C_2})} / (2 C_2) - 1`.
    ``weighted_closed_form``
        This is :math:`4 I_s + 4 \sqrt{L_n I_s}`.
    ``interpolating``
        avg :math:`I(\Delta L; U) / \ln\,2`, from all runs together. Only for the 0-1 loss with
        :math:`L_n = 0`.
    ``variance``, ``sharpness``
        The minimum of :math:`C_1 (L_n - (1 - \lambda^2) m) + I_s / C_2` under
        :math:`e^{2 C_2} + e^{-2 C_2 (1 + C_1 \lambda^2)} \le 2`. For ``variance``, :math:`m` is the
        mean over runs of the squared training error. For ``sharpness`` it is the mean over examples
        of the squared mean loss when trained on, where an example counts as often as it was trained
        on. Only with ``lam``, and only for the 0-1 loss.

    The masks must be independent fair coins. The information, in nats, is estimated by counting,
    which is biased upward. To see what the estimate reads where there is nothing to find, call this
    function again with the masks permuted over the runs.

    ``f_cmi`` is from Harutyunyan et al. (2021). All bounds follow the part "Black-Box Algorithms"
    of Wang's 2023 tutorial.

    Args:
        masks: For each run and pair, the column that was trained on, 0 or 1. The shape is (k1, k2,
            n), with k2 at least 5.
        losses: The loss of both examples of each pair, of shape (k1, k2, n, 2). The losses lie in
            [0, 1], and take at most 21 different values.
        predictions: The predicted class labels, shaped like ``losses``. An example's predicted
            label must determine its loss. Needed only for ``f_cmi``.
        lam: :math:`\lambda` in (0, 1], to get ``variance`` and ``sharpness``.

    Returns:
        A float64 scalar for each key that applies. Each is an estimate of a bound on the expected
        generalization gap.

    Raises:
        ValueError: If an argument does not meet these conditions.

    Example:
        A learner that is right on what it was trained on and wrong elsewhere reveals every mask:

        >>> import torch
        >>> from lightning_cmi.functional import supersample_bounds
        >>> masks = torch.tensor([0, 1, 0, 1, 0, 1]).reshape(1, 6, 1)
        >>> bounds = supersample_bounds(masks, torch.stack([masks, 1 - masks], dim=-1))
        >>> round(bounds["ld_cmi"].item(), 4), round(bounds["interpolating"].item(), 4)
        (1.1774, 1.0)
    """
    means, levels = pair_means(masks, losses, predictions, lam=lam)
    by_supersample = bounds_by_supersample(means, levels, lam)
    return {name: values.mean() for name, values in by_supersample.items()}


def pair_means(
    masks: Tensor,
    losses: Tensor,
    predictions: Tensor | None,
    *,
    lam: float | None = None,
    permute: bool = False,
) -> tuple[dict[str, Tensor], Tensor]:
    """Check the input of ``supersample_bounds``, and compute the means that its bounds are made of.

    With ``permute``, the information is that of each pair's masks shuffled over the runs, which
    shows the bias of the estimate. The means of the losses stay the true ones.

    Returns:
        The means over pairs, as ``bounds_by_supersample`` takes them, and the sorted values that
        the loss takes, (levels,).
    """
    masks, losses, predictions = checks.as_tensors(masks, losses, predictions)
    if masks.ndim != 3 or masks.numel() == 0:
        raise ValueError(
            "`masks` must have shape (k1, k2, n), none of them 0, but has shape "
            f"{tuple(masks.shape)}."
        )
    checks.check_shapes(masks, losses, predictions)
    k1, k2, n = masks.shape
    checks.check_runs(k2)
    levels = checks.loss_levels(losses)
    checks.check_lam(lam, levels)

    shuffler = torch.Generator().manual_seed(0) if permute else None
    cells_per_pair = k1 * max(k2, len(levels) ** 2)
    chunk_size = max(1, CHUNK_CELLS // cells_per_pair)
    sums: dict[str, Tensor] = defaultdict(lambda: levels.new_zeros(()))
    for start in range(0, n, chunk_size):
        pairs = slice(start, start + chunk_size)
        chunk_sums = _sums_over_pairs(
            masks[:, :, pairs],
            losses[:, :, pairs],
            None if predictions is None else predictions[:, :, pairs],
            levels,
            shuffler,
        )
        for name, value in chunk_sums.items():
            sums[name] = sums[name] + value

    means = {name: total / n for name, total in sums.items()}
    run_loss = means.pop("run_loss")  # (k1, k2), each run's training loss
    means["squared_run_loss"] = run_loss.square().mean(-1)
    return means, levels


def _sums_over_pairs(
    masks: Tensor,
    losses: Tensor,
    predictions: Tensor | None,
    levels: Tensor,
    shuffler: torch.Generator | None,
) -> dict[str, Tensor]:
    """Sum the terms of some pairs, which come in the shapes that ``supersample_bounds`` takes.

    With a ``shuffler``, the masks are shuffled over the runs before the information is estimated.
    """
    masks = checks.as_mask(masks).transpose(1, 2).contiguous()  # (k1, pairs, k2)
    losses = losses.transpose(1, 2).double().contiguous()  # (k1, pairs, k2, 2)
    level_indices = torch.searchsorted(levels, losses)  # (k1, pairs, k2, 2)
    loss_counts = count_both(masks, level_indices, len(levels))  # (k1, pairs, 2, levels, levels)
    sums = {"run_loss": training_loss(masks, losses).sum(1), **loss_sums(loss_counts, levels)}
    if shuffler is not None:
        order = torch.rand(masks.shape, generator=shuffler).argsort()
        masks = masks.gather(-1, order.to(masks.device))
        loss_counts = count_both(masks, level_indices, len(levels))
    label_counts = None if predictions is None else _count_labels(masks, level_indices, predictions)
    return sums | information_sums(loss_counts, levels, label_counts)


def _count_labels(masks: Tensor, level_indices: Tensor, predictions: Tensor) -> Tensor:
    """Count how often each mask met each combination of a pair's two predicted labels.

    Args:
        masks: (k1, pairs, k2).
        level_indices: (k1, pairs, k2, 2). Each loss, as its place among the levels.
        predictions: (k1, k2, pairs, 2).

    Returns:
        (k1, pairs, 2, symbols). The labels are renumbered, so that there are at most k2 symbols
        however many classes there are.

    Raises:
        ValueError: If an example has two different losses for one predicted label.
    """
    # Both become (k1, pairs, 2, k2).
    labels = ranks(checks.as_labels(predictions).permute(0, 2, 3, 1).contiguous())
    level_indices = level_indices.transpose(2, 3)
    # Note one loss for each label of an example. Every run with that label must have had it.
    level_of_label = torch.empty_like(labels).scatter_(-1, labels, level_indices)
    if (level_of_label.gather(-1, labels) != level_indices).any():
        raise checks.not_determined()
    first_labels, second_labels = labels.unbind(2)
    symbols = ranks(first_labels * labels.shape[-1] + second_labels)  # (k1, pairs, k2)
    return count(masks, symbols, int(symbols.max()) + 1)
