"""The exact gap and information of a small finite learner, by enumeration.

Users call ``exact_information`` directly, to compare bounds where every quantity is known. Z is the
number of possible examples, W that of possible outputs, and n that of training examples.

A supersample has n columns of k candidates, and the training set takes one candidate from each.
The order within a column does not change the law of the output. So a column is enumerated as a
histogram over the Z examples, which gives C = C(k + Z - 1, k) cases in place of Z^k. A table over
all supersamples is flat, of shape (Cⁿ,), with the first column varying slowest.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_cmi.functional._closed_forms import cmi_bound
from lightning_cmi.functional._finite_checks import Table, checked_tables
from lightning_cmi.functional._finite_laws import (
    independent_draws,
    kl_divergence,
    mutual_information,
)
from lightning_cmi.functional._finite_neighbours import leave_one_out_information, stability_terms


class _Supersamples(NamedTuple):
    """All supersamples with one number of candidates per column.

    Attributes:
        columns: (C, Z). Each possible column, as how often it holds each example.
        probability: (Cⁿ,). That of each supersample.
        divergence: (Cⁿ,). The KL of the output's law given the supersample, from its marginal law.
    """

    columns: Tensor
    probability: Tensor
    divergence: Tensor


def exact_information(
    distribution: Table, learner: Table, loss: Table, *, k: int = 2
) -> dict[str, Tensor]:
    r"""Compute the true gap of a small finite learner, and the inputs of the bounds on that gap.

    Use it to compare bounds on a toy problem where every quantity is known. It goes through all
    possible training sets and samples nothing, so the results are exact.

    There are Z possible examples and W possible outputs. The n training examples are independent
    draws from ``distribution``. The learner may be random, and may depend on their order. Theorems
    are numbered as in Haghifam et al. (2020). The result has these keys:

    ``risk``, ``train_loss``, ``gap``
        The expected loss on a new example, that on a training example, and their difference.
    ``iomi``
        The mutual information between the output and the training set. It is the input of
        :func:`iomi_bound`.
    ``cmi``
        The information between the output and the choice of which examples were trained on, given a
        supersample with ``k`` candidates for each training example (Definition 1.2). It is the
        input of :func:`cmi_bound`.
    ``subset_information``, ``subset_bound``
        Both have the shape (n,). Entry :math:`m - 1` is for a random subset of :math:`m` pairs of
        candidates: the information on the choices in that subset, given the supersample and the
        subset (Theorem 3.2), and the random-subset bound on the gap (Theorem 3.1).
    ``individual_bound``
        The individual-sample bound on the gap, from the CMI of each single pair (Theorem 3.4).
    ``individual_information``
        The information between the output and each training example, with no supersample, of
        shape (n,). It is the input of :func:`domain_adaptation_bound`.
    ``leave_one_out_information``
        The input of :func:`leave_one_out_cmi_bound`. Two losses count as one value only if they are
        exactly equal.
    ``stability_information``, ``squared_change``
        The inputs of :func:`stability_cmi_bound`, each of shape (n,). A random learner draws its
        two outputs independently. These two keys are left out if :math:`Z W^2` exceeds 10⁷.

    Args:
        distribution: The probability of each possible example, of shape (Z,).
        learner: A table of shape (Z, ..., Z, W), with one axis per training example.
            ``learner[z1, ..., zn, w]`` is the probability of output ``w`` given that training set.
        loss: A table of shape (Z, W). ``loss[z, w]``, in [0, 1], is the loss of output ``w`` on
            example ``z``.
        k: The number of candidates per training example, for ``cmi`` only. The other keys use
            pairs.

    Returns:
        A float64 tensor on the CPU for each key. Information is in nats.

    Raises:
        ValueError: If a table has the wrong shape, or values outside its range.
        ~lightning_cmi.UnsupportedSetupError: Before any work, if the problem is too large: if
            :math:`{\binom{k + Z - 1}{k}}^n \, \max(W, Z, n)` exceeds 10⁷.

    Example:
        A learner that memorises one toss of a fair coin:

        >>> import torch
        >>> from lightning_cmi.functional import exact_information
        >>> result = exact_information([0.5, 0.5], learner=torch.eye(2), loss=1 - torch.eye(2))
        >>> keys = ("gap", "iomi", "cmi", "individual_bound")
        >>> {key: round(result[key].item(), 4) for key in keys}
        {'gap': 0.5, 'iomi': 0.6931, 'cmi': 0.3466, 'individual_bound': 0.5887}
    """
    distribution, learner, loss = checked_tables(distribution, learner, loss, k)
    n = learner.ndim - 1
    training_set_law = independent_draws(distribution, n)  # (Zⁿ,)
    joint = training_set_law.view(*learner.shape[:-1], 1) * learner  # (Z, ..., Z, W)
    marginal = joint.flatten(end_dim=-2).sum(0)  # (W,), the law of the output

    # Each is (Z, W): the joint law of the output with a new example, and with a training example.
    with_new_example = distribution.outer(marginal)
    with_each_example = [_with_one_example(joint, place) for place in range(n)]
    with_training_example = sum(with_each_example[1:], with_each_example[0]) / n
    iomi = training_set_law @ kl_divergence(learner.flatten(end_dim=-2), marginal)

    pairs = _supersamples(distribution, learner, marginal, k=2)
    subset_results = _subset_results(pairs, n)
    supersamples = pairs if k == 2 else _supersamples(distribution, learner, marginal, k=int(k))
    # Theorem 2.1: the CMI is the part of I(W; S) that the supersample alone does not give away.
    cmi = (iomi - supersamples.probability @ supersamples.divergence).clamp(min=0)
    return {
        # Rounding may lift a mean loss above 1, which the bounds would refuse.
        "risk": (with_new_example * loss).sum().clamp(max=1),
        "train_loss": (with_training_example * loss).sum().clamp(max=1),
        "gap": ((with_new_example - with_training_example) * loss).sum(),
        "iomi": iomi,
        "cmi": cmi,
        **subset_results,
        "individual_information": torch.stack([mutual_information(x) for x in with_each_example]),
        "leave_one_out_information": leave_one_out_information(distribution, joint, loss),
        **stability_terms(distribution, learner, loss),
    }


def _with_one_example(joint: Tensor, place: int) -> Tensor:
    """Sum the ``joint`` law, (Z, ..., Z, W), over all training examples but one, to (Z, W)."""
    return joint.movedim(place, 0).reshape(len(joint), -1, joint.shape[-1]).sum(1)


def _supersamples(distribution: Tensor, learner: Tensor, marginal: Tensor, k: int) -> _Supersamples:
    """Enumerate the supersamples with ``k`` candidates per column."""
    n = learner.ndim - 1
    columns = _histograms(len(distribution), k)  # (C, Z)
    # A column is multinomial. The softmax restores the factor k!, which is left out here.
    log_weights = (columns.xlogy(distribution) - (columns + 1).lgamma()).sum(1)
    column_law = log_weights.softmax(0)  # (C,)
    # Each pass averages one training example over the candidates of its column, which turns one
    # axis of length Z into one of length C.
    output_law = learner
    for place in range(n):
        output_law = output_law.reshape(len(columns) ** place, len(distribution), -1)
        output_law = (columns / k) @ output_law
    output_law = output_law.reshape(-1, len(marginal))  # (Cⁿ, W)
    return _Supersamples(
        columns=columns,
        probability=independent_draws(column_law, n),
        divergence=kl_divergence(output_law, marginal),
    )


def _subset_results(pairs: _Supersamples, n: int) -> dict[str, Tensor]:
    """Compute Theorems 3.1, 3.2 and 3.4, from the one table of divergences for k = 2.

    Being told that a pair's member is z gives the output the same law as if the pair were (z, z).
    So the information about the choices in a set J of pairs, at one supersample, is the mean
    divergence with those pairs so replaced, less the supersample's own divergence.
    """
    columns, probability, divergence = pairs
    num_columns, num_examples = columns.shape
    examples = torch.arange(num_examples).repeat(num_columns)  # (C·Z,)
    candidates = examples.repeat_interleave(columns.flatten().long()).view(-1, 2)  # (C, 2)
    doubled = columns.argmax(0)  # (Z,): for each example z, the number of the column (z, z)
    first_doubled, second_doubled = doubled[candidates].unbind(1)  # each (C,)

    def reveal(table: Tensor, place: int) -> Tensor:
        """Average a table, (Cⁿ,), over the two possible members of the pair at this place."""
        table = table.view(num_columns**place, num_columns, -1)
        return ((table[:, first_doubled] + table[:, second_doubled]) / 2).flatten()

    # totals[size] sums the divergence over all sets of so many revealed pairs. Taking in one pair
    # at a time needs n² passes in place of 2ⁿ.
    totals = divergence.new_zeros(n + 1, len(divergence))  # (n + 1, Cⁿ)
    totals[0] = divergence
    for place in range(n):
        for size in range(place + 1, 0, -1):
            totals[size] += reveal(totals[size - 1], place)

    sizes = range(1, n + 1)
    by_size = [totals[size] / math.comb(n, size) - divergence for size in sizes]
    subset_information = torch.stack(by_size, 1).clamp(min=0)  # (Cⁿ, n)
    by_pair = [reveal(divergence, place) - divergence for place in range(n)]
    individual_information = torch.stack(by_pair, 1).clamp(min=0)  # (Cⁿ, n)
    return {
        "subset_information": probability @ subset_information,
        "subset_bound": probability @ cmi_bound(subset_information, sizes),
        "individual_bound": probability @ cmi_bound(individual_information, 1).mean(1),
    }


def _histograms(bins: int, total: int) -> Tensor:
    """List every way to fill the ``bins`` with counts that add up to ``total``, as (ways, bins)."""
    # Grow a tree with one level per bin. A node has a child for each count that is still possible.
    levels = []
    remaining = torch.tensor([total])  # (nodes of the level,)
    for _ in range(bins - 1):
        num_children = remaining + 1
        parent = torch.repeat_interleave(num_children)  # (nodes of the next level,)
        first_child = num_children.cumsum(0) - num_children
        count = torch.arange(len(parent)) - first_child[parent]
        levels.append((parent, count))
        remaining = remaining[parent] - count
    # One bin takes what remains. Read each leaf's other counts on the way back to the root.
    counts = [remaining]
    node = torch.arange(len(remaining))
    for parent, count in reversed(levels):
        counts.append(count[node])
        node = parent[node]
    return torch.stack(counts, 1).double()
