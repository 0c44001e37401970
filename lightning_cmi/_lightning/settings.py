"""What tells one training from another, as plain values: those of runs that differ only in their seeds are equal."""

import argparse
import enum
import numbers
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from lightning_cmi._base.run import INCIDENTAL, Run
from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._optim.base import Update

_SPEED_ONLY = (
    "params",
    "param_names",
    "initial_lr",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
)
_OF_OPACUS = ("noise_multiplier", "max_grad_norm")
_OF_TRAINER = (
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "precision",
    "world_size",
)
_PRINTABLE = ("lightning_cmi.schedules", "omegaconf.listconfig")
_LONGEST = 200


class TrainingSettings:
    """The ``training`` and ``origin`` of a run, during one fit. A run keeps the settings that it began with.

    Schedules are code, so they are told apart by the mean of the values that they really gave.
    """

    def __init__(self, trainer: Any, run: Run) -> None:
        self._optimizer, self._updates, self._origin = (
            trainer.optimizers[0],
            run.updates,
            run.origin,
        )
        self._values = run.training if run.updates else _at_start(trainer)
        if self._values is not None:
            self._values = self._values | {
                name: _plain(getattr(trainer, name)) for name in ("max_epochs", "max_steps")
            }
        self._varies_by_seed = any(
            config.reduce_on_plateau for config in trainer.lr_scheduler_configs
        )

    def observe(self, update: Update) -> None:
        """Count one update. Only a run's first waits for the device."""
        self._updates += 1
        if self._updates == 1:
            self._origin = derive_seed([noise.flatten()[:4].tolist() for noise in update.noise[:4]])
        if self._values is not None and not self._varies_by_seed:
            rates = [
                group["lr"]
                for group in self._optimizer.param_groups
                if isinstance(group.get("lr"), int | float)
            ]
            for name, values in (("mean_noise", update.noise_stds), ("mean_lr", rates)):
                mean = self._values.get(name, 0.0)
                self._values[name] = (
                    mean + (float(sum(values)) / max(len(values), 1) - mean) / self._updates
                )

    def fields(self) -> dict[str, Any]:
        """As they stand now."""
        return {"training": self._values and dict(self._values), "origin": self._origin}


def _at_start(trainer: Any) -> dict[str, Any]:
    return {
        **_of_optimizer(trainer.optimizers[0]),
        **_of_data(trainer.train_dataloader),
        **{name: _plain(getattr(trainer, name)) for name in _OF_TRAINER},
        "limit_train_batches": str(trainer.limit_train_batches),  # 1 is one batch, and 1.0 is all
        **_of_model(trainer),
    }


def _of_optimizer(optimizer: Any) -> dict[str, Any]:
    inner = getattr(optimizer, "_inner", getattr(optimizer, "original_optimizer", optimizer))
    found = {
        name: _plain(getattr(optimizer, name)) for name in _OF_OPACUS if hasattr(optimizer, name)
    }
    found["optimizer"] = type(inner).__name__
    for k, group in enumerate(optimizer.param_groups):
        own = {**group, "lr": group.get("initial_lr", group.get("lr"))}
        found |= {
            name + (f"[{k}]" if k else ""): _plain(x)
            for name, x in own.items()
            if name not in _SPEED_ONLY
        }
    return found


def _of_data(loader: Any) -> dict[str, Any]:
    dataset, batches = loader.dataset, loader.batch_sampler
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return {
        "dataset": type(dataset).__name__,
        "sampler": type(getattr(batches, "sampler", batches)).__name__,
        "batch_size": _plain(getattr(batches, "batch_size", None)),
        "rate": _plain(getattr(batches, "rate", getattr(batches, "sample_rate", None))),
    }


def _of_model(trainer: Any) -> dict[str, Any]:
    module = trainer.lightning_module
    layers = [
        (
            type(layer).__name__,
            layer.extra_repr() if type(layer).__module__.startswith("torch.nn.") else "",
        )
        for layer in module.modules()
    ]
    shapes = [(list(p.shape), p.requires_grad) for p in module.parameters()]
    return {
        "model": type(module).__name__,
        "parameters": sum(p.numel() for p in module.parameters() if p.requires_grad),
        "layers": f"{derive_seed(re.sub('0x[0-9a-f]+', '', repr(layers)), shapes) % 16**6:06x}",
        **dict(_hyperparameters("hparams", module.hparams)),
        **dict(_hyperparameters("datamodule", getattr(trainer.datamodule, "hparams", {}))),
    }


def _hyperparameters(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    value = vars(value) if isinstance(value, argparse.Namespace) else value
    if not isinstance(value, Mapping):
        yield name, _plain(value)
        return
    # OmegaConf's `items` would evaluate its interpolations, which may fail or draw numbers.
    items = getattr(type(value), "items_ex", None)
    for key, inner in items(value, resolve=False) if items else value.items():
        if not INCIDENTAL.search(str(key)):
            yield from _hyperparameters(f"{name}.{key}", inner)


def _plain(value: Any) -> Any:
    """Of exactly the types that JSON and ``weights_only`` take. Anything else stands as its class's name."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real) or (
        isinstance(value, Tensor) and value.ndim == 0 and not value.is_complex()
    ):
        return (
            int(number) if (number := float(value)).is_integer() and abs(number) < 1e15 else number
        )
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value[:_LONGEST]]
    if isinstance(value, str | enum.Enum | PurePath) or type(value).__module__.startswith(
        _PRINTABLE
    ):
        return f"{value!s:.{_LONGEST}}"
    return value.__name__ if isinstance(value, type) else type(value).__name__
