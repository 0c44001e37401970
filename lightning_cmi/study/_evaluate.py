"""Each example's loss and predicted label, taken without disturbing the training."""

from collections.abc import Iterable
from typing import Any

import torch
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor

from lightning_cmi.functional._supersample_checks import as_labels, loss_levels
from lightning_cmi.study._design import Design


def evaluate(design: Design, trainer: Any, module: Any, loader: Iterable[Any]) -> tuple[Tensor, Tensor | None]:
    """Return one loss per example of ``loader``, and one predicted label unless the design has only a loss."""
    modes = [(layer, layer.training) for layer in module.modules()]
    stage = trainer.state.stage
    losses, predictions = [], []
    try:
        module.eval()
        trainer.validating = True  # transfer hooks ask the Trainer whether to augment
        with isolate_rng(include_cuda=module.device.type == "cuda"), torch.no_grad():
            for batch, size in loader:
                batch = module.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
                batch = trainer.strategy.batch_to_device(batch)
                with trainer.precision_plugin.val_step_context():
                    loss, prediction = _score(design, module, batch, size)
                losses.append(loss)
                if prediction is not None:
                    predictions.append(prediction)
    finally:
        trainer.state.stage = stage
        for layer, training in modes:
            layer.training = training
    loss_levels(all_losses := torch.cat(losses))
    return all_losses, torch.cat(predictions) if predictions else None


def _score(design: Design, module: Any, batch: Any, size: int) -> tuple[Tensor, Tensor | None]:
    prediction = None
    if design.predict is not None or design.loss is None:
        predict = design.predict or _highest_score
        prediction = as_labels(_per_example(predict(module, batch), size, "`predict`"), "What `predict` returns")
    if design.loss is not None:
        return _per_example(design.loss(module, batch), size, "`loss`").double(), prediction
    remedy = " For other targets, pass `loss=`."
    labels = _per_example(_inputs_and_labels(batch)[1], size, "The second item of a batch", remedy)
    assert prediction is not None
    return (prediction != as_labels(labels, "The second item of a batch", remedy)).double(), prediction


def _highest_score(module: Any, batch: Any) -> Tensor:
    output = module(_inputs_and_labels(batch)[0])
    scores = getattr(output, "logits", output)
    # A single score could be a logit or a probability, and the two have different thresholds.
    if not isinstance(scores, Tensor) or scores.ndim != 2 or scores.shape[1] < 2:
        found = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
        raise ValueError(
            f"The module's forward returned {found}, not one score per class, shaped (batch, classes). Pass "
            "`predict=`, a function of (module, batch) that returns labels: `module(batch[0]) > 0` for one logit."
        )
    if scores.isnan().any():
        raise ValueError("The module's forward returned NaN, so it predicts no label. Training has probably diverged.")
    return scores.argmax(1)


def _inputs_and_labels(batch: Any) -> Any:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise ValueError(
            "A batch is not a pair (inputs, labels). Pass `loss=`, a function of (module, batch) that returns each "
            "example's loss, and for `f_cmi` also `predict=`, which returns each example's predicted label."
        )
    return batch


def _per_example(values: Any, size: int, source: str, remedy: str = "") -> Tensor:
    values = torch.as_tensor(values)
    if values.shape not in ((size,), (size, 1)):
        raise ValueError(
            f"{source} must give one value per example, shape ({size},), but gave shape {tuple(values.shape)}.{remedy}"
        )
    return values.reshape(size).cpu()
