"""Records the settings of a training as plain values, which the callbacks store with a run.

``pool_runs`` and ``lightning-cmi table`` group runs by them. So two runs that differ only in their
seeds must get equal settings, and any other two should not.
"""

import argparse
import enum
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Subset

from lightning_cmi._base.run import INCIDENTAL, Run
from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._optim.base import Update

#: The entries of a parameter group that are no settings, or that change only the speed.
_IGNORED_IN_GROUPS = (
    "params",
    "param_names",
    "initial_lr",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
)
_OPACUS_SETTINGS = ("noise_multiplier", "max_grad_norm")
_TRAINER_SETTINGS = (
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "precision",
    "world_size",
)
#: Objects from these modules print their contents and no address, so their text can be compared.
_PRINTABLE_MODULES = ("lightning_cmi.schedules", "omegaconf.listconfig")
#: A list or a text is cut off after this many items, to keep checkpoints small.
_MAX_LENGTH = 200
#: Whole numbers below this are exact as floats, and so are stored as ints.
_MAX_EXACT_INTEGER = 1e15
#: A run's origin hashes this many values of the noise, of this many parameters. A few suffice.
_ORIGIN_VALUES = 4


class TrainingSettings:
    """Keeps the fields ``training`` and ``origin`` of a ``Run`` up to date during one fit.

    A run keeps the settings that it began with, apart from its length. Schedules are code, so they
    are told apart by the mean of the values that they really gave.
    """

    def __init__(self, trainer: Any, run: Run) -> None:
        self._optimizer = trainer.optimizers[0]
        self._updates = run.updates
        self._origin = run.origin
        #: None if a release that stored no settings began the run.
        self._settings = run.training if run.updates else _settings_at_start(trainer)
        if self._settings is not None:
            length = {name: _plain(getattr(trainer, name)) for name in ("max_epochs", "max_steps")}
            self._settings = self._settings | length
        # Such a schedule follows the loss, so its mean would differ between runs of one setting.
        self._schedule_varies_by_seed = any(
            config.reduce_on_plateau for config in trainer.lr_scheduler_configs
        )

    def observe(self, update: Update) -> None:
        """Count one update. Only a run's first update waits for the device."""
        self._updates += 1
        if self._updates == 1:
            self._origin = derive_seed(
                [
                    noise.flatten()[:_ORIGIN_VALUES].tolist()
                    for noise in update.noise[:_ORIGIN_VALUES]
                ]
            )
        if self._settings is None or self._schedule_varies_by_seed:
            return
        learning_rates = [
            group["lr"]
            for group in self._optimizer.param_groups
            if isinstance(group.get("lr"), int | float)  # a tensor would make us wait
        ]
        self._add_to_mean("mean_noise", update.noise_stds)
        self._add_to_mean("mean_lr", learning_rates)

    def fields(self) -> dict[str, Any]:
        """Copies of the two fields, as they stand now."""
        training = None if self._settings is None else dict(self._settings)
        return {"training": training, "origin": self._origin}

    def _add_to_mean(self, name: str, values: Sequence[float]) -> None:
        """Add the mean of one update's ``values`` to the setting with their running mean."""
        assert self._settings is not None
        of_update = float(sum(values)) / max(len(values), 1)
        mean = self._settings.get(name, 0.0)
        self._settings[name] = mean + (of_update - mean) / self._updates


def _settings_at_start(trainer: Any) -> dict[str, Any]:
    return {
        **_optimizer_settings(trainer.optimizers[0]),
        **_data_settings(trainer.train_dataloader),
        **{name: _plain(getattr(trainer, name)) for name in _TRAINER_SETTINGS},
        "limit_train_batches": str(trainer.limit_train_batches),  # 1 is one batch, and 1.0 is all
        **_model_settings(trainer),
    }


def _optimizer_settings(optimizer: Any) -> dict[str, Any]:
    """The optimizer's class and options. Those of later groups are named as in ``lr[1]``."""
    settings = {
        name: _plain(getattr(optimizer, name))
        for name in _OPACUS_SETTINGS
        if hasattr(optimizer, name)
    }
    # A NoisyOptimizer and Opacus's each wrap the optimizer that gives the update rule.
    inner = getattr(optimizer, "_inner", getattr(optimizer, "original_optimizer", optimizer))
    settings["optimizer"] = type(inner).__name__
    for index, group in enumerate(optimizer.param_groups):
        suffix = f"[{index}]" if index else ""
        # A scheduler may have changed `lr` already.
        options = {**group, "lr": group.get("initial_lr", group.get("lr"))}
        for name, value in options.items():
            if name not in _IGNORED_IN_GROUPS:
                settings[name + suffix] = _plain(value)
    return settings


def _data_settings(loader: Any) -> dict[str, Any]:
    dataset = loader.dataset
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    batch_sampler = loader.batch_sampler
    # Our PoissonSampler has `rate`, and Opacus's has `sample_rate`.
    rate = getattr(batch_sampler, "rate", getattr(batch_sampler, "sample_rate", None))
    return {
        "dataset": type(dataset).__name__,
        "sampler": type(getattr(batch_sampler, "sampler", batch_sampler)).__name__,
        "batch_size": _plain(getattr(batch_sampler, "batch_size", None)),
        "rate": _plain(rate),
    }


def _model_settings(trainer: Any) -> dict[str, Any]:
    module = trainer.lightning_module
    return {
        "model": type(module).__name__,
        "parameters": sum(param.numel() for param in module.parameters() if param.requires_grad),
        "layers": _architecture_hash(module),
        **dict(_hyperparameters("hparams", module.hparams)),
        **dict(_hyperparameters("datamodule", getattr(trainer.datamodule, "hparams", {}))),
    }


def _architecture_hash(module: nn.Module) -> str:
    """Six hex digits for the layers' classes, the options of torch's layers, and the shapes."""
    layers = []
    for layer in module.modules():
        is_torchs = type(layer).__module__.startswith("torch.nn.")
        layers.append((type(layer).__name__, layer.extra_repr() if is_torchs else ""))
    without_addresses = re.sub("0x[0-9a-f]+", "", repr(layers))
    shapes = [(list(param.shape), param.requires_grad) for param in module.parameters()]
    return f"{derive_seed(without_addresses, shapes) % 16**6:06x}"


def _hyperparameters(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each entry of nested hyperparameters with its dotted name, except seeds and runs' names."""
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    if not isinstance(value, Mapping):
        yield name, _plain(value)
        return
    # OmegaConf's `items` would evaluate its interpolations, which may fail or draw numbers.
    omegaconf_items = getattr(type(value), "items_ex", None)
    items = omegaconf_items(value, resolve=False) if omegaconf_items else value.items()
    for key, inner in items:
        if not INCIDENTAL.search(str(key)):
            yield from _hyperparameters(f"{name}.{key}", inner)


def _plain(value: Any) -> Any:
    """A value in exactly the types that JSON and ``torch.load(weights_only=True)`` take.

    An object that has no such form is replaced by the name of its class.
    """
    if value is None or isinstance(value, bool):
        return value
    is_scalar_tensor = isinstance(value, Tensor) and value.ndim == 0 and not value.is_complex()
    if isinstance(value, numbers.Real) or is_scalar_tensor:
        number = float(value)
        is_whole = number.is_integer() and abs(number) < _MAX_EXACT_INTEGER
        return int(number) if is_whole else number
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value[:_MAX_LENGTH]]
    is_text = isinstance(value, str | enum.Enum | PurePath)
    if is_text or type(value).__module__.startswith(_PRINTABLE_MODULES):
        return f"{value!s:.{_MAX_LENGTH}}"
    return value.__name__ if isinstance(value, type) else type(value).__name__
