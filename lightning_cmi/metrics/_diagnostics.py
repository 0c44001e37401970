"""What a run counts and shows besides its bounds."""

from typing import Any

import torch
from torch import Tensor

from lightning_cmi.metrics._keyed import Key
from lightning_cmi.metrics._pairs import PairMetric, SeparableMetric


class Occurrences(PairMetric):
    """How often each member was trained on, and how many steps were not separable."""

    keys = (
        Key(
            "diagnostics/members_trained",
            "Members",
            lambda s: s.occurrences.sign(),
            torch.sum,
            pooled=False,
        ),
    )
    _per_pair = _counts = ("occurrences", "inseparable")
    occurrences: Tensor
    inseparable: Tensor

    def update(self, occurrences: Tensor, inseparable: Tensor) -> None:
        self.occurrences, self.inseparable = (
            self.occurrences + occurrences,
            self.inseparable + inseparable,
        )


def _latest(row: int, name: str) -> Key:
    return Key(
        f"diagnostics/{name}",
        name.replace("_", " "),
        lambda s: s.latest[row, s.occurrences > 0],
        pooled=False,
    )


class GradientSizes(SeparableMetric):
    """The curves of Figure 1 of Haghifam et al. (2020), each from every member's latest step."""

    keys = (
        _latest(0, "squared_gradient_norm"),
        _latest(1, "training_set_incoherence"),
        _latest(2, "two_sample_incoherence"),
    )
    _per_pair = _counts = ("occurrences",)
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
        step = torch.stack(
            [squared_gradient_norm, training_set_incoherence, two_sample_incoherence]
        )
        self.latest, self.occurrences = (
            torch.where(occurrences > 0, step, self.latest),
            self.occurrences + occurrences,
        )
