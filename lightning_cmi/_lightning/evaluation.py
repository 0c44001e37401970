"""Each example's loss in eval mode, as a validation loop would see it. By default it is the 0-1 loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_cmi._base.interrupts import interruptible
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._lightning import internals
from lightning_cmi._lightning.runner import NOT_STATE
from lightning_cmi._state.snapshot import Snapshot
from lightning_cmi.functional._supersample_checks import as_labels

_PASS_LOSS = "Pass `loss=`, a function of (module, batch) that returns each example's loss"


@contextmanager
def evaluating(trainer: Any, module: Any) -> Iterator[None]:
    """Eval mode without gradients. Afterwards every layer is in its earlier mode, in all respects."""
    with UndoStack() as undo:
        undo.callback(setattr, trainer.state, "stage", trainer.state.stage)
        undo.callback(_set_modes, [(layer, layer.training) for layer in module.modules()])
        _keep_layers_with_own_train(module, undo)
        module.eval()
        trainer.validating = True  # transfer hooks ask the Trainer whether to augment
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        torch.set_grad_enabled(False)
        yield


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for layer, is_training in modes:
        layer.training = is_training


def _keep_layers_with_own_train(module: nn.Module, undo: UndoStack) -> None:
    """Such a layer may do more for eval mode: freeze its weights, merge an adapter, or set a flag."""
    layers = [layer for layer in module.modules() if type(layer).train is not nn.Module.train]
    if not layers:
        return
    undo.callback(Snapshot(layers, NOT_STATE, contents=False).restore)
    together = nn.ModuleList(layers)
    for tensor in [*together.parameters(), *together.buffers()]:
        if not is_lazy(tensor):
            undo.callback(
                _put_back, tensor, tensor.detach().clone(), requires_grad=tensor.requires_grad
            )


def _put_back(tensor: Tensor, values: Tensor, *, requires_grad: bool) -> None:
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad)
    if (
        tensor.layout == torch.strided and 0 not in tensor.stride()
    ):  # others are not written to in place
        tensor.data.copy_(values)


def transferred(trainer: Any, module: Any, batch: Any) -> Any:
    """A collated batch, after the precision plugin and the transfer hooks. Ctrl-C can stop it."""
    plugin = trainer.precision_plugin
    with interruptible():
        batch = type(plugin).convert_input(plugin, batch)  # not the recorder's wrapper
        return trainer.strategy.batch_to_device(internals.before_transfer(module, batch))


def class_scores(module: Any, batch: Any, remedy: str = f"{_PASS_LOSS}.") -> Tensor:
    """What the module's forward makes of a batch of (inputs, labels): one score per example and class."""
    with interruptible():
        output = module(_inputs_and_labels(batch)[0])
    scores = getattr(output, "logits", output)
    # A single score could be a logit or a probability, and the two have different thresholds.
    if not isinstance(scores, Tensor) or scores.ndim != 2 or scores.shape[1] < 2:
        found = (
            f"shape {tuple(scores.shape)}"
            if isinstance(scores, Tensor)
            else f"a {type(scores).__name__}"
        )
        raise ValueError(
            f"The module's forward returned {found}, not one score per class, shaped (batch, classes). {remedy}"
        )
    return scores


def mistakes(prediction: Tensor, batch: Any, size: int) -> Tensor:
    """The 0-1 loss of some predicted labels, on the host."""
    source, remedy = "The second item of a batch", " For other targets, pass `loss=`."
    labels = as_labels(
        per_example(_inputs_and_labels(batch)[1], size, source, remedy), source, remedy
    )
    return (prediction.cpu() != labels).double()


def per_example(values: Any, size: int, source: str, remedy: str = "") -> Tensor:
    """``values`` with shape (size,), on the host."""
    values = torch.as_tensor(values)
    if values.shape not in ((size,), (size, 1)):
        raise ValueError(
            f"{source} must give one value per example, shape ({size},), but gave shape {tuple(values.shape)}.{remedy}"
        )
    return values.reshape(size).cpu()


def _inputs_and_labels(batch: Any) -> Any:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise ValueError(
            f"A batch is not a pair (inputs, labels). {_PASS_LOSS}. A study's `f_cmi` also needs `predict=`, which "
            "returns each example's predicted label."
        )
    return batch
