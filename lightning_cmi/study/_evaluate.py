"""Each example's loss and predicted label, taken without disturbing the training."""

from collections.abc import Iterable
from typing import Any

import torch
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor

from lightning_cmi._lightning.evaluation import (
    class_scores,
    evaluating,
    mistakes,
    per_example,
    transferred,
)
from lightning_cmi.functional._supersample_checks import as_labels, loss_levels
from lightning_cmi.study._design import Design

_PASS_PREDICT = "Pass `predict=`, a function of (module, batch) that returns labels: `module(batch[0]) > 0` for one logit."


def evaluate(
    design: Design, trainer: Any, module: Any, loader: Iterable[Any]
) -> tuple[Tensor, Tensor | None]:
    """Return one loss per example of ``loader``, and one predicted label unless the design has only a loss."""
    losses, predictions = [], []
    with evaluating(trainer, module), isolate_rng(include_cuda=module.device.type == "cuda"):
        for batch, size in loader:
            batch = transferred(trainer, module, batch)
            with trainer.precision_plugin.val_step_context():
                loss, prediction = _score(design, module, batch, size)
            losses.append(loss)
            if prediction is not None:
                predictions.append(prediction)
    loss_levels(all_losses := torch.cat(losses))
    return all_losses, torch.cat(predictions) if predictions else None


def _score(design: Design, module: Any, batch: Any, size: int) -> tuple[Tensor, Tensor | None]:
    prediction = None
    if design.predict is not None or design.loss is None:
        predict = design.predict or _highest_score
        prediction = as_labels(
            per_example(predict(module, batch), size, "`predict`"), "What `predict` returns"
        )
    if design.loss is not None:
        return per_example(design.loss(module, batch), size, "`loss`").double(), prediction
    assert prediction is not None
    return mistakes(prediction, batch, size), prediction


def _highest_score(module: Any, batch: Any) -> Tensor:
    scores = class_scores(module, batch, _PASS_PREDICT)
    if scores.isnan().any():
        raise ValueError(
            "The module's forward returned NaN, so it predicts no label. Training has probably diverged."
        )
    return scores.argmax(1)
