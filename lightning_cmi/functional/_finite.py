"""The exact gap and information of a learner with finitely many examples and outputs, by enumeration.

A supersample has n columns of k candidates, and the training set takes one candidate from each. The order within a
column does not change the law of the output, so a column is enumerated as a histogram over the Z possible examples:
C(k + Z - 1, k) cases in place of Z^k. Tables over supersamples are flat, with the first column varying slowest.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi.functional._closed_forms import cmi_bound

MAX_SIZE = 10**7

Table = Tensor | Sequence[Any]


def exact_information(
    distribution: Table, learner: Table, loss: Table, *, k: int = 2
) -> dict[str, Tensor]:
    """Compute a small finite learner's expected gap, its information, and the bounds that need the whole joint law.

    The n training examples are independent draws from ``distribution``. The learner may be random and may depend on
    their order. Nothing is sampled. Theorems are numbered as in Haghifam et al. 2020.

    Args:
        distribution: Shape (Z,): the probability of each possible example.
        learner: Shape (Z, ..., Z, W), with one axis per training example: ``learner[z1, ..., zn, w]`` is the
            probability of output w given that training set.
        loss: Shape (Z, W): ``loss[z, w]``, in [0, 1], is the loss of output w on example z.
        k: The number of candidates per training example, for ``cmi`` only. The other keys use pairs.

    Returns:
        Float64 tensors on the CPU, with information in nats.

        - ``gap``: the expected population risk minus training risk.
        - ``iomi``: I(W; S), the mutual information between the output and the training set.
        - ``cmi``: I(W; U | supersample), where U says which of each k candidates was trained on (Definition 1.2).
        - ``subset_information``: shape (n,); entry m - 1 is I(W; U_J | supersample, J) for a random set J of m pairs.
        - ``subset_bound``: shape (n,); entry m - 1 is the random-subset bound for m pairs (Theorem 3.1).
        - ``individual_bound``: the individual-sample bound (Theorem 3.4).

    Raises:
        UnsupportedSetupError: Before any work, if C(k + Z - 1, k)ⁿ · max(W, Z, n) exceeds 10⁷.

    A learner that memorises one toss of a fair coin:

    >>> result = exact_information([0.5, 0.5], learner=torch.eye(2), loss=1 - torch.eye(2))
    >>> {key: round(result[key].item(), 4) for key in ("gap", "iomi", "cmi", "individual_bound")}
    {'gap': 0.5, 'iomi': 0.6931, 'cmi': 0.3466, 'individual_bound': 0.5887}
    """
    distribution, learner, loss = _checked(distribution, learner, loss, k)
    n = learner.ndim - 1
    samples = _product(distribution, n)
    joint = samples.view(*learner.shape[:-1], 1) * learner
    marginal = joint.flatten(end_dim=-2).sum(0)

    trained_on = (
        sum(joint.movedim(i, 0).reshape(len(loss), -1, len(marginal)).sum(1) for i in range(n)) / n
    )
    gap = ((distribution.outer(marginal) - trained_on) * loss).sum()
    iomi = samples @ _divergence(learner.flatten(end_dim=-2), marginal)

    # Theorem 2.1: the CMI is the part of I(W; S) that the supersample alone does not give away.
    pairs, probability, divergence = _supersamples(distribution, learner, marginal, 2)
    subsets = _subset_results(pairs, probability, divergence, n)
    if k > 2:
        _, probability, divergence = _supersamples(distribution, learner, marginal, int(k))
    cmi = (iomi - probability @ divergence).clamp(min=0)
    return {"gap": gap, "iomi": iomi, "cmi": cmi, **subsets}


def _supersamples(
    distribution: Tensor, learner: Tensor, marginal: Tensor, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The possible columns; and per supersample, its probability and the KL of the output's law from the marginal."""
    columns = _histograms(len(distribution), k)
    # The multinomial law, whose factor k! the softmax restores.
    probability = (columns.xlogy(distribution) - (columns + 1).lgamma()).sum(1).softmax(0)
    n = learner.ndim - 1
    law = learner
    for i in range(n):
        law = (columns / k) @ law.reshape(len(columns) ** i, len(distribution), -1)
    return columns, _product(probability, n), _divergence(law.reshape(-1, len(marginal)), marginal)


def _subset_results(
    pairs: Tensor, probability: Tensor, divergence: Tensor, n: int
) -> dict[str, Tensor]:
    """Theorems 3.1, 3.2 and 3.4, from the one table of divergences.

    Being told that a pair's member is z gives the output the same law as if the pair were (z, z). So the information
    about the choices in J, at one supersample, is the mean divergence with those pairs so replaced, less its own.
    """
    examples = torch.arange(pairs.shape[1]).repeat(len(pairs))
    candidates = examples.repeat_interleave(pairs.flatten().long()).view(-1, 2)
    first, second = pairs.argmax(0)[candidates].unbind(
        1
    )  # The rows of (z, z), for each of a pair's two candidates.

    def reveal(table: Tensor, i: int) -> Tensor:
        table = table.view(len(pairs) ** i, len(pairs), -1)
        return ((table[:, first] + table[:, second]) / 2).flatten()

    # totals[m] sums over all sets of m pairs, taking in one pair at a time: n² passes in place of 2ⁿ.
    totals = divergence.new_zeros(n + 1, len(divergence))
    totals[0] = divergence
    for i in range(n):
        for m in range(i + 1, 0, -1):
            totals[m] += reveal(totals[m - 1], i)

    sizes = range(1, n + 1)
    subset = torch.stack([totals[m] / math.comb(n, m) - divergence for m in sizes], 1).clamp(min=0)
    individual = torch.stack([reveal(divergence, i) - divergence for i in range(n)], 1).clamp(min=0)
    return {
        "subset_information": probability @ subset,
        "subset_bound": probability @ cmi_bound(subset, sizes),
        "individual_bound": probability @ cmi_bound(individual, 1).mean(1),
    }


def _histograms(bins: int, total: int) -> Tensor:
    """Every row of ``bins`` counts that add up to ``total``."""
    # Grow a tree with one level per bin, then read each leaf's counts on the way back to the root.
    levels, left = [], torch.tensor([total])
    for _ in range(bins - 1):
        choices = left + 1
        parent = torch.repeat_interleave(choices)
        count = torch.arange(len(parent)) - (choices.cumsum(0) - choices)[parent]
        levels.append((parent, count))
        left = left[parent] - count
    counts, node = [left], torch.arange(len(left))
    for parent, count in reversed(levels):
        counts.append(count[node])
        node = parent[node]
    return torch.stack(counts, 1).double()


def _product(probability: Tensor, n: int) -> Tensor:
    """The flat law of n independent draws."""
    joint = probability
    for _ in range(n - 1):
        joint = joint.outer(probability).flatten()
    return joint


def _divergence(p: Tensor, q: Tensor) -> Tensor:
    """KL(p ‖ q) per row, as Σ p ln(p/q) - p + q, which keeps its digits when p is close to q."""
    # The floor keeps rows of probability zero finite, and is far below rounding for the others.
    p, q = p.clamp(min=1e-300), q.clamp(min=1e-300)
    difference = p - q
    log_ratio = torch.where(difference.abs() < q / 2, (difference / q).log1p_(), (p / q).log_())
    return (p * log_ratio - difference).sum(-1).clamp(min=0)


def _checked(
    distribution: Table, learner: Table, loss: Table, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Check shapes and size before touching any value; return float64 tables whose probabilities sum to 1."""
    if not (k >= 2 and k % 1 == 0):
        raise ValueError(
            f"k must be a whole number of at least 2; got {k}. As k grows, 'cmi' tends to 'iomi'."
        )
    distribution, learner, loss = (
        table.detach() if isinstance(table, Tensor) else torch.as_tensor(table, dtype=torch.float64)
        for table in (distribution, learner, loss)
    )
    if distribution.ndim != 1 or not len(distribution):
        raise ValueError(
            f"distribution must have shape (Z,), one entry per example; got {tuple(distribution.shape)}."
        )
    examples, n = len(distribution), learner.ndim - 1
    if set(learner.shape[:-1]) != {examples} or not learner.shape[-1]:
        raise ValueError(
            f"learner must have one axis of length {examples} per training example, then one axis of outputs; "
            f"got shape {tuple(learner.shape)}."
        )
    outputs = learner.shape[-1]
    if loss.shape != (examples, outputs):
        raise ValueError(
            f"loss must have shape (examples, outputs) = {examples, outputs}; got {tuple(loss.shape)}."
        )
    size = math.comb(int(k) + examples - 1, examples - 1) ** n * max(outputs, examples, n)
    if size > MAX_SIZE:
        raise UnsupportedSetupError(
            f"Too large to enumerate: with Z = {examples} possible examples, W = {outputs} outputs, n = {n} and "
            f"k = {k}, the size C(k + Z - 1, k)^n * max(W, Z, n) is 10^{math.log10(size):.2f}, over the limit of "
            f"10^{math.log10(MAX_SIZE):g}. Lower n, k or Z, or estimate from training runs with supersample_bounds."
        )
    loss = loss.cpu().double()
    if not ((loss >= 0) & (loss <= 1)).all():
        raise ValueError(
            f"loss must lie in [0, 1], but runs from {loss.min():g} to {loss.max():g}. Rescale it."
        )
    return _normalised("distribution", distribution), _normalised("learner", learner), loss


def _normalised(name: str, table: Tensor) -> Tensor:
    table = table.cpu().double().contiguous()
    total = table.sum(-1, keepdim=True)
    # The slack admits float32 rounding, which the division then removes.
    if not ((table >= 0).all() and ((total - 1).abs() <= 1e-5).all()):
        raise ValueError(
            f"{name} must hold probabilities that sum to 1 over its last axis, but its least entry is {table.min():g} "
            f"and its sums run from {total.min():g} to {total.max():g}. Divide counts by their sum; softmax logits."
        )
    return table / total
