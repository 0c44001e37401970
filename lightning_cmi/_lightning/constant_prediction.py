"""Compares a model with the constant prediction, which always gives the most frequent label.

With enough noise every bound on the gap is small, because the model learns nothing. The closing
table and ``find_noise`` say so when that has happened. The predictions come from the default loss
(``default_loss.py``) where a callback evaluates it, and otherwise from ``step_predictions.py``.
"""

import math
from collections import Counter
from typing import NamedTuple

from torch import Tensor

#: Nothing is concluded from fewer labels than this, ...
MIN_LABELS = 30
#: ... nor if fewer than so many of them differ from the most frequent one.
_MIN_OTHER_LABELS = 5
#: The model is better if its lead over the constant is so many standard errors.
_STANDARD_ERRORS = 2.0
#: It is also better if its mean recall over the classes has come this share of the way from that of
#: a constant to 1. With a rare class, a good model can lead by few examples, and one that was
#: trained with class weights can even make more mistakes than the constant.
_RECALL_SHARE = 1 / 3


class VersusConstant(NamedTuple):
    """How a model and the constant prediction do on the same labels of training examples.

    Attributes:
        num_labels: How many labels were compared. A text has one for each token.
        error: The share of them that the model gets wrong.
        constant_error: The share that the constant gets wrong.
        is_better: Whether the model does better. None if there are too few labels to tell.
    """

    num_labels: int
    error: float
    constant_error: float
    is_better: bool | None


class Tally:
    """Counts, for each class, its labels and how many of them the model has predicted."""

    def __init__(self) -> None:
        self._labels: Counter[int] = Counter()
        self._right: Counter[int] = Counter()

    def add(self, predicted: Tensor, labels: Tensor) -> None:
        """Count some predicted classes and their labels, both of one shape. It waits for them."""
        predicted, labels = predicted.cpu().flatten(), labels.cpu().flatten().long()
        self._labels.update(labels.tolist())
        self._right.update(labels[predicted == labels].tolist())

    def leads_by(self, standard_errors: float) -> bool:
        """Whether the model is right more often than the constant, by McNemar's paired test."""
        if not self._labels:
            return False
        ((most_frequent, num_frequent),) = self._labels.most_common(1)
        only_model_right = self._right.total() - self._right[most_frequent]
        only_constant_right = num_frequent - self._right[most_frequent]
        standard_error = math.sqrt(only_model_right + only_constant_right)
        return only_model_right - only_constant_right > standard_errors * standard_error

    def result(self) -> VersusConstant | None:
        """The comparison on all that was counted, or None if that is nothing."""
        total = self._labels.total()
        if not total:
            return None
        num_other_labels = total - max(self._labels.values())
        is_better = None
        if total >= MIN_LABELS and num_other_labels >= _MIN_OTHER_LABELS:
            is_better = self.leads_by(_STANDARD_ERRORS) or self._tells_classes_apart()
        num_wrong = total - self._right.total()
        return VersusConstant(total, num_wrong / total, num_other_labels / total, is_better)

    def _tells_classes_apart(self) -> bool:
        recalls = [self._right[label] / count for label, count in self._labels.items()]
        of_constant = 1 / len(recalls)
        return sum(recalls) / len(recalls) >= of_constant + _RECALL_SHARE * (1 - of_constant)
