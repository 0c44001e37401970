"""The terms of ``exact_information`` that compare training sets which differ in one example.

Z is the number of possible examples, W that of possible outputs, and n that of training examples.
``distribution`` is (Z,), ``learner`` is (Z, ..., Z, W) and ``loss`` is (Z, W).
"""

import torch
from torch import Tensor

from lightning_cmi.functional._finite_checks import MAX_SIZE
from lightning_cmi.functional._finite_laws import (
    independent_draws,
    kl_divergence,
    mutual_information,
)


def leave_one_out_information(distribution: Tensor, joint: Tensor, loss: Tensor) -> Tensor:
    """Return the information between the losses on n + 1 examples, and which one is left out.

    The learner gets the other n in their order. ``joint``, (Z, ..., Z, W), is the law of a training
    set and its output.
    """
    num_examples, num_outputs = loss.shape
    n = joint.ndim - 1
    outcomes = _numbered_loss_vectors(loss, n + 1).flatten()  # (Zⁿ⁺¹ · W,)
    laws = []  # of the losses, given the place of the example that is left out
    for place in range(n + 1):
        around = joint.reshape(num_examples**place, 1, -1, num_outputs)
        probabilities = around * distribution[:, None, None]  # the left-out example's axis is 1
        laws.append(outcomes.bincount(probabilities.flatten()))
    return mutual_information(torch.stack(laws).div_(n + 1))


def _numbered_loss_vectors(loss: Tensor, length: int) -> Tensor:
    """Number the vectors of losses that an output can have on so many examples: (Z^length, W)."""
    levels, level_of = loss.unique(return_inverse=True)  # (levels,) and (Z, W)
    numbers = level_of
    for _ in range(length - 1):
        extended = numbers[:, None] * len(levels) + level_of  # with one more example
        # Numbering them anew from 0 keeps the next product from overflowing.
        _, numbers = extended.flatten(end_dim=1).unique(return_inverse=True)
    return numbers


def stability_terms(distribution: Tensor, learner: Tensor, loss: Tensor) -> dict[str, Tensor]:
    """Return the two inputs of ``stability_cmi_bound``, each (n,), unless W is too large.

    Two outputs are trained on the same set, but with a candidate each in one place. A fair coin
    picks one candidate. Given the two outputs, how much does that candidate tell about the coin?
    """
    num_examples, num_outputs = loss.shape
    if num_examples * num_outputs**2 > MAX_SIZE:
        return {}
    n = learner.ndim - 1
    others_law = independent_draws(distribution, n - 1)  # (Zⁿ⁻¹,)
    squared_differences = (loss[:, :, None] - loss[:, None, :]).square()  # (Z, W, W)
    information, squared_change = [], []
    for place in range(n):
        by_candidate = learner.movedim(place, 0).reshape(num_examples, -1, num_outputs)
        # z is the candidate, s the other examples, and w and v are the two outputs.
        other_output = torch.einsum("z,zsv->sv", distribution, by_candidate)
        # The law of the first candidate and both outputs. With the outputs exchanged, it is that
        # of the second candidate.
        first = torch.einsum("zsw,sv->zwv", by_candidate, others_law[:, None] * other_output)
        first = distribution[:, None, None] * first
        either = (first + first.mT) / 2
        information.append(kl_divergence(first, either).sum())
        squared_change.append((first * squared_differences).sum())
    return {
        "stability_information": torch.stack(information),
        "squared_change": torch.stack(squared_change),
    }
