"""Checks the arguments of ``exact_information``, and converts them to float64 tables.

Z is the number of possible examples, W that of possible outputs, and n that of training examples.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi.functional._inputs import forward_strided

Table = Tensor | Sequence[Any]

#: The most entries that one table of the enumeration may have: 80 MB in float64.
MAX_SIZE = 10**7
#: How far probabilities may sum from 1. It admits float32 rounding, which is then divided out.
_SUM_TOLERANCE = 1e-5


def checked_tables(
    distribution: Table, learner: Table, loss: Table, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the three tables in float64 on the CPU, with probabilities that sum to 1.

    The shapes and the size are checked before any value is read, since a table that is too large
    may not even fit in memory as a copy.
    """
    if not (k >= 2 and k % 1 == 0):
        raise ValueError(
            f"k must be a whole number of at least 2; got {k}. As k grows, 'cmi' tends to 'iomi'."
        )
    distribution = _as_tensor(distribution)
    learner = _as_tensor(learner)
    loss = _as_tensor(loss)
    _check_shapes(distribution, learner, loss)
    _check_size(learner, k)

    loss = loss.cpu().double()
    if not ((loss >= 0) & (loss <= 1)).all():
        raise ValueError(
            f"loss must lie in [0, 1], but runs from {loss.min():g} to {loss.max():g}. Rescale it."
        )
    return _normalised("distribution", distribution), _normalised("learner", learner), loss


def _as_tensor(table: Table) -> Tensor:
    if isinstance(table, Tensor):
        return table.detach()
    return torch.as_tensor(forward_strided(table), dtype=torch.float64)


def _check_shapes(distribution: Tensor, learner: Tensor, loss: Tensor) -> None:
    """Demand the shapes (Z,), (Z, ..., Z, W) and (Z, W)."""
    if distribution.ndim != 1 or len(distribution) == 0:
        raise ValueError(
            "distribution must have shape (Z,), one entry per example; got "
            f"{tuple(distribution.shape)}."
        )
    num_examples = len(distribution)
    if set(learner.shape[:-1]) != {num_examples} or learner.shape[-1] == 0:
        raise ValueError(
            f"learner must have one axis of length {num_examples} per training example, then one "
            f"axis of outputs; got shape {tuple(learner.shape)}."
        )
    expected = (num_examples, learner.shape[-1])
    if loss.shape != expected:
        raise ValueError(
            f"loss must have shape (examples, outputs) = {expected}; got {tuple(loss.shape)}."
        )


def _check_size(learner: Tensor, k: int) -> None:
    """Refuse a learner, (Z, ..., Z, W), that has too many supersamples to enumerate."""
    num_examples = learner.shape[0]
    num_outputs = learner.shape[-1]
    n = learner.ndim - 1
    num_supersamples = math.comb(int(k) + num_examples - 1, num_examples - 1) ** n
    size = num_supersamples * max(num_outputs, num_examples, n)
    if size > MAX_SIZE:
        raise UnsupportedSetupError(
            f"Too large to enumerate: with Z = {num_examples} possible examples, W = {num_outputs} "
            f"outputs, n = {n} and k = {k}, the size C(k + Z - 1, k)^n * max(W, Z, n) is "
            f"10^{math.log10(size):.2f}, over the limit of 10^{math.log10(MAX_SIZE):g}. Lower n, k "
            "or Z, or estimate from training runs with supersample_bounds."
        )


def _normalised(name: str, table: Tensor) -> Tensor:
    """Check that the last axis of the argument ``name`` holds probabilities, and rescale them."""
    table = table.cpu().double().contiguous()
    sums = table.sum(-1, keepdim=True)
    is_nonnegative = (table >= 0).all()
    sums_to_one = ((sums - 1).abs() <= _SUM_TOLERANCE).all()
    if not (is_nonnegative and sums_to_one):
        raise ValueError(
            f"{name} must hold probabilities that sum to 1 over its last axis, but its least entry "
            f"is {table.min():g} and its sums run from {sums.min():g} to {sums.max():g}. Divide "
            "counts by their sum, or take the softmax of logits."
        )
    return table / sums
