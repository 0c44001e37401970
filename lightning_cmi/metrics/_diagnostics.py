"""The metrics that ``CMIBound`` keeps besides its bounds: counts, and the sizes of gradients."""

from typing import Any

import torch
from torch import Tensor

from lightning_cmi.metrics._keyed import Key
from lightning_cmi.metrics._pair_metric import PairMetric, SeparableMetric


class Occurrences(PairMetric):
    """Counts how often each member was trained on, and notes steps that were not separable.

    Attributes:
        occurrences: How often each member has been in a step, (num_pairs,).
        inseparable: Above 0 once a step's gradient was no sum over its examples, (num_pairs,).
    """

    keys = (
        Key(
            "diagnostics/members_trained",
            "Members",
            lambda sums: sums.occurrences.sign(),
            combine=torch.sum,
            pooled=False,
        ),
    )
    _per_pair = ("occurrences", "inseparable")
    _counts = _per_pair
    occurrences: Tensor
    inseparable: Tensor

    def update(self, occurrences: Tensor, inseparable: Tensor) -> None:
        """Add one step's counts, each of shape (num_pairs,)."""
        self.occurrences = self.occurrences + occurrences
        self.inseparable = self.inseparable + inseparable


def _latest_key(name: str, *, row: int) -> Key:
    """The key for the mean of one row of ``latest``, over the members that have been trained on."""
    return Key(
        f"diagnostics/{name}",
        name.replace("_", " "),
        lambda sums: sums.latest[row, sums.occurrences > 0],
        pooled=False,
    )


class GradientSizes(SeparableMetric):
    """Keeps the three curves of Figure 1 of Haghifam et al. (2020).

    Attributes:
        occurrences: How often each member has been in a step, (num_pairs,).
        latest: For each key, each pair's value at its member's latest step, (3, num_pairs).
    """

    keys = (
        _latest_key("squared_gradient_norm", row=0),
        _latest_key("training_set_incoherence", row=1),
        _latest_key("two_sample_incoherence", row=2),
    )
    _per_pair = ("occurrences",)
    _counts = _per_pair
    occurrences: Tensor
    latest: Tensor

    def __init__(self, num_pairs: int, **kwargs: Any) -> None:
        super().__init__(num_pairs, **kwargs)
        self._add_sum("latest", len(self.keys), self.num_pairs)

    def update(
        self,
        occurrences: Tensor,
        squared_gradient_norm: Tensor,
        training_set_incoherence: Tensor,
        two_sample_incoherence: Tensor,
    ) -> None:
        """Take one step's values for the members that were in it. All have shape (num_pairs,).

        Args:
            occurrences: How often the member is in the step.
            squared_gradient_norm: ‖g‖², with g the member's gradient.
            training_set_incoherence: ‖g - the mean gradient of the step's other examples‖².
            two_sample_incoherence: ‖g - the twin's gradient‖².
        """
        of_step = torch.stack(
            [squared_gradient_norm, training_set_incoherence, two_sample_incoherence]
        )
        self.latest = torch.where(occurrences > 0, of_step, self.latest)
        self.occurrences = self.occurrences + occurrences
