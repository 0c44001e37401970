"""The loss that ``RiskCertificate`` and ``LeaveOneOutBound`` take if the user gives none.

With one label per example it is the 0-1 loss of the highest score. With one label per token it is
each example's share of wrong tokens. ``scoring.py`` gets the scores, and ``trained_targets.py``
shows which label belongs to which of them.

Unless a batch is a plain pair (inputs, labels), it is a guess how the model is to be called. So the
first batch also goes through ``training_step``, whose layers must compute the same.
"""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._lightning.constant_prediction import Tally
from lightning_cmi._lightning.evaluation import PASS_LOSS, mistakes, no_class_scores
from lightning_cmi._lightning.scoring import Scorer, labels_of
from lightning_cmi._lightning.trained_targets import IGNORED, trained_targets
from lightning_cmi._state.activations import LayerOutputs
from lightning_cmi.functional._supersample_checks import as_labels

#: What a loss is: the 0-1 loss, a share of wrong tokens, or the user's own.
LossKind = Literal["error", "token error", "loss"]

#: How often a step is run to see whether it augments. A random flip may repeat itself.
_STEP_TRIALS = 8
#: What a training step raises if it needs training mode, or gradients.
_STEP_ERRORS = (TypeError, ValueError, LookupError, AttributeError, RuntimeError)

_OTHER_INPUTS = (
    "The model computes something else in `training_step` than in the call that the default loss "
    "makes, so that loss would be of another predictor. The step may rename, leave out or "
    "preprocess some inputs, such as the attention mask. Make the batch a dict, and define a "
    f"`forward(batch)` that treats it as the step does. Or else: {PASS_LOSS}."
)
_STEP_FAILS = (
    "The default loss is checked against `training_step`, in eval mode and without gradients. "
    f"There the step raised {{!r}}. {PASS_LOSS}."
)
_NO_SUCH_CLASS = (
    "A batch has the label {}, but the model scores the classes 0 to {}. Number the classes from 0 "
    f"in the dataset. Or else: {PASS_LOSS}."
)
_UNKNOWN_ALIGNMENT = (
    "The default loss cannot tell which label belongs to which position of the scores: the loss of "
    "`training_step` holds them neither against the same position's label nor against the next "
    f"one's, leaving out just the labels of {IGNORED}. {PASS_LOSS}."
)
_OTHER_ITEM = (
    "The default loss takes the second item of a batch for its labels, but `training_step` trains "
    f"on item number {{}}. Put the labels second. Or else: {PASS_LOSS}."
)


class DefaultLoss:
    """Gives each example's default loss, during one fit. Call it inside an evaluation's side pass.

    Args:
        module: The LightningModule.
        training_loss: Runs ``training_step`` on a batch, and returns its loss.

    Attributes:
        kind: What the loss has turned out to be.
        num_classes: How many scores each prediction chooses from. None before the first batch.
        tally: While this is set, it gets every prediction with its label.
    """

    def __init__(self, module: nn.Module, training_loss: Callable[[Any], Tensor | None]) -> None:
        self._module = module
        self._training_loss = training_loss
        self._scorer = Scorer(module)
        #: The scores at position t + offset predict label t. None until a batch has shown it.
        self._offset: int | None = None
        self.kind: LossKind = "error"
        self.num_classes: int | None = None
        self.tally: Tally | None = None

    def __call__(self, batch: Any, size: int) -> Tensor:
        """The losses of a batch, (size,), in float64 on the host. NaN scores give a NaN loss."""
        labels = labels_of(batch)
        if _is_plain_pair(batch):
            return self._losses(batch, self._scorer(batch), labels, size)
        is_first_batch = self.num_classes is None
        if is_first_batch:
            losses = self._checked_losses(batch, labels, size)
        else:
            losses = self._losses(batch, self._scorer(batch), labels, size)
        self._check_range(labels)
        return losses

    def _checked_losses(self, batch: Any, labels: Tensor, size: int) -> Tensor:
        """The losses of a batch, (size,), if the model is called as the training step calls it."""
        scored = LayerOutputs()
        with scored.watching(self._module):
            scores = self._scorer(copy.deepcopy(batch))  # `forward` may edit it
        losses = self._losses(batch, scores, labels, size)
        trained = self._outputs_of_step(batch)
        if not scored.differ_from(trained):
            return losses
        # A step that augments its batch at random is meant to compute something else.
        repeats = (self._outputs_of_step(batch) for _ in range(_STEP_TRIALS))
        if not any(map(trained.differ_from, repeats)):
            raise UnsupportedSetupError(_OTHER_INPUTS)
        return losses

    def _check_range(self, labels: Tensor) -> None:
        """Refuse labels that the step must renumber, such as 1 to 5 stars for five classes."""
        assert self.num_classes is not None
        counted = labels[labels.long() != IGNORED]
        outside = counted[(counted < 0) | (counted.long() >= self.num_classes)]
        if len(outside):
            message = _NO_SUCH_CLASS.format(int(outside[0]), self.num_classes - 1)
            raise UnsupportedSetupError(message)

    def _losses(self, batch: Any, scores: Any, labels: Tensor, size: int) -> Tensor:
        """The losses of a batch, (size,), from what the model has returned for it."""
        # A single score could be a logit or a probability, and the two have different thresholds.
        if not isinstance(scores, Tensor) or scores.ndim < 2 or scores.shape[-1] < 2:
            raise no_class_scores(scores)
        if scores.ndim == 2:
            losses = self._wrong_classes(batch, scores, labels, size)
        elif scores.ndim == 3 and labels.ndim == 2 and len(scores) == len(labels) == size:
            losses = self._wrong_tokens(batch, scores, labels)
        else:
            raise no_class_scores(scores)
        self.num_classes = scores.shape[-1]
        return losses

    def _wrong_classes(self, batch: Any, scores: Tensor, labels: Tensor, size: int) -> Tensor:
        """The 0-1 loss, (size,), of scores of shape (size, classes)."""
        predicted = scores.argmax(1).cpu()
        losses = mistakes(predicted, labels, size)
        if self.tally is not None:
            self.tally.add(predicted, labels)
        is_first_batch = self.num_classes is None
        if is_first_batch and not isinstance(batch, Mapping) and len(batch) > 2:
            self._check_labels_come_second(batch, scores)
        return losses.masked_fill(scores.isnan().any(1).cpu(), math.nan)

    def _check_labels_come_second(self, batch: Any, scores: Tensor) -> None:
        """Refuse a batch such as (inputs, group, labels)."""
        for targets in self._trained_targets(batch, scores):
            matching = [
                number
                for number, item in enumerate(batch, start=1)
                if isinstance(item, Tensor) and item.flatten().tolist() == targets.tolist()
            ]
            if matching and 2 not in matching:
                raise UnsupportedSetupError(_OTHER_ITEM.format(matching[0]))

    def _wrong_tokens(self, batch: Any, scores: Tensor, labels: Tensor) -> Tensor:
        """Each example's share of wrong tokens, (size,). It is 0 if none of its labels counts.

        The scores have shape (size, positions, classes), and the labels (size, tokens).
        """
        self.kind = "token error"
        labels = as_labels(labels.cpu(), "A batch's labels", f" {PASS_LOSS}.")
        if self._offset is None and (labels != IGNORED).any():
            self._offset = self._find_offset(batch, scores, labels)
        targets = _aligned(labels, self._offset or 0, positions=scores.shape[1])
        counts = targets != IGNORED
        highest, predicted = scores.max(2)  # the highest of scores with a NaN is NaN
        predicted = predicted.cpu()
        if self.tally is not None:
            self.tally.add(predicted[counts], targets[counts])
        num_wrong = (counts & (predicted != targets)).sum(1)
        shares = num_wrong.double() / counts.sum(1).clamp_min(1)
        return shares.masked_fill((counts & highest.isnan().cpu()).any(1), math.nan)

    def _find_offset(self, batch: Any, scores: Tensor, labels: Tensor) -> int:
        """The offset between labels and scores that the training step itself uses."""
        positions = scores.shape[1]
        num_prompt_tokens = positions - labels.shape[1]  # prompt tuning puts them in front
        for targets in self._trained_targets(batch, scores):
            for offset in (0, -1, num_prompt_tokens, num_prompt_tokens - 1):
                if torch.equal(targets, _aligned(labels, offset, positions)):
                    return offset
        raise UnsupportedSetupError(_UNKNOWN_ALIGNMENT)

    def _trained_targets(self, batch: Any, scores: Tensor) -> list[Tensor]:
        return trained_targets(self._module, lambda: self._run_step(batch), scores.shape)

    def _outputs_of_step(self, batch: Any) -> LayerOutputs:
        outputs = LayerOutputs()
        with outputs.watching(self._module):
            self._run_step(batch)
        return outputs

    def _run_step(self, batch: Any) -> Tensor | None:
        try:
            return self._training_loss(copy.deepcopy(batch))  # the step may edit it
        except _STEP_ERRORS as error:
            raise UnsupportedSetupError(_STEP_FAILS.format(error)) from error


def _is_plain_pair(batch: Any) -> bool:
    """Whether a batch is (inputs, labels), whose inputs are the one argument of ``forward``."""
    return not isinstance(batch, Mapping) and len(batch) == 2 and not isinstance(batch[0], Mapping)


def _aligned(labels: Tensor, offset: int, positions: int) -> Tensor:
    """Labels (size, tokens), moved right by ``offset``, and padded or cut to (size, positions)."""
    right = positions - labels.shape[1] - offset
    return nn.functional.pad(labels, (offset, right), value=IGNORED)
