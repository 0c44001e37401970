"""The settings that all runs of a folder must share, as plain values, and their differences."""

import ast
import enum
import functools
import hashlib
import inspect
import json
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch

from lightning_cmi._base.libraries import LIGHTNING_PACKAGES
from lightning_cmi.study._build import build_datasets, build_module, build_trainer
from lightning_cmi.study._design import Design
from lightning_cmi.study._live import live_settings

TRAINER_SETTINGS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
)
SPEED_ONLY = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
INCIDENTAL = (
    "dirpath",
    "training",
    "prepare_data_per_node",
    "allow_zero_length_dataloader_with_multiple_devices",
)
LIBRARIES = ("builtins", "abc", "torch", "lightning_cmi", *LIGHTNING_PACKAGES)
SAMPLED_EXAMPLES = 256


def describe(design: Design, optimizers: dict[str, Any]) -> dict[str, Any]:
    """Describe freshly built objects, so that it does not matter how the user spelled their recipes."""
    dataset, eval_dataset = build_datasets(design)
    pl.seed_everything(design.seed, verbose=False)
    module = build_module(design)
    trainer = build_trainer(design, module)
    settings = {
        "seed": design.seed,
        "every_n_epochs": design.every_n_epochs,
        "predict": design.predict,
        "loss": design.loss,
        "loader": {
            "shuffle": True,
            **{key: value for key, value in design.loader.items() if key not in SPEED_ONLY},
        },
        "dataset": _data(dataset, design.seed),
        "eval_dataset": _data(eval_dataset, design.seed),
        "module": {
            **_attributes(module),
            "hparams": dict(module.hparams),
            "code": _methods(type(module)),
        },
        "module.layers": {name: _layer(layer) for name, layer in module.named_modules() if name},
        "module.frozen": [
            name for name, parameter in module.named_parameters() if not parameter.requires_grad
        ],
        "trainer": {name: getattr(trainer, name) for name in TRAINER_SETTINGS},
        "trainer.limit_train_batches": str(
            trainer.limit_train_batches
        ),  # 1 is one batch, and 1.0 is all
        "trainer.callbacks": {
            str(i): _attributes(callback) for i, callback in enumerate(trainer.callbacks)
        },
        "CMIBound": live_settings(trainer),
        **optimizers,
    }
    return _flatten(settings)


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """One line for each setting that differs."""
    lines = []
    for name in {**stored, **current}:
        before, now = (
            json.dumps(side[name]) if name in side else "absent" for side in (stored, current)
        )
        if before != now:
            lines.append(f"{name}: {before} in the folder, {now} now")
    return lines


def _flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat.update(_flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = _plain(value)
    return flat


def _plain(value: Any) -> Any:
    """A JSON value that is the same in every process: no addresses, and no order of sets."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return _flatten(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"array of shape {tuple(value.shape)}"
    if isinstance(value, functools.partial):
        return [
            _plain(value.func),
            _plain(value.args),
            _plain(dict(sorted(value.keywords.items()))),
        ]
    if inspect.isfunction(value):
        return f"{value.__name__} {_code(value)}".strip()
    return value.__name__ if isinstance(value, type) else type(value).__name__


def _attributes(instance: Any) -> dict[str, Any]:
    simple = {
        name: value
        for name, value in vars(instance).items()
        if not name.startswith("_")
        and name not in INCIDENTAL
        and isinstance(value, bool | int | float | str | tuple)
    }
    return {"class": type(instance).__name__, **simple}


def _layer(layer: torch.nn.Module) -> str:
    return " ".join(
        [f"{type(layer).__name__}({layer.extra_repr()})", *_methods(type(layer)).values()]
    )


def _methods(cls: type) -> dict[str, str]:
    return {
        name: _code(member)
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if inspect.isfunction(member) and base.__module__.partition(".")[0] not in LIBRARIES
    }


def _code(function: Any) -> str:
    """A digest of the user's function that ignores comments and layout; empty where Python has no source for it."""
    if str(function.__module__).partition(".")[0] in LIBRARIES:
        return ""
    if (
        function.__name__ == "<lambda>"
    ):  # its source is the whole line, which may also hold k1 and k2
        code = function.__code__
        source = repr([code.co_code, code.co_names, _plain(code.co_consts)])
    else:
        try:
            source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
        except (OSError, SyntaxError):
            return ""
    return hashlib.sha256(source.encode()).hexdigest()[:12]


def _data(dataset: Any, seed: int) -> dict[str, Any]:
    pl.seed_everything(seed, verbose=False)  # so that augmentation draws the same
    digest = hashlib.sha256()
    for index in np.unique(np.linspace(0, len(dataset) - 1, SAMPLED_EXAMPLES, dtype=int)).tolist():
        _feed(digest, dataset[index])
    return {"length": len(dataset), "contents": digest.hexdigest()[:12]}


def _feed(digest: Any, item: Any) -> None:
    if isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            _feed(digest, part)
    elif isinstance(item, torch.Tensor):
        digest.update(item.detach().cpu().to_dense().double().numpy().tobytes())
    elif isinstance(item, np.ndarray):
        digest.update(repr(item.tolist()).encode())
    else:
        digest.update(repr(_plain(item)).encode())
