"""Describes a study as plain values, so that runs with other settings never share its folder.

A worker calls `describe` before the first run, and the result is stored in `study.json`. When a
study is started again, `Study.run` refuses the folder if there are `differences`. Stored studies
depend on every name and value here: a change makes them impossible to resume.
"""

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

#: The Trainer's attributes that change what a run learns.
_TRAINER_SETTINGS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
)
#: The DataLoader's arguments that are only there for speed.
_SPEED_ONLY = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
#: Attributes of modules and callbacks that do not change what a run learns.
_INCIDENTAL = (
    "dirpath",
    "training",
    "prepare_data_per_node",
    "allow_zero_length_dataloader_with_multiple_devices",
)
#: The packages whose code is not described, so that a study can be resumed after an upgrade.
_LIBRARIES = ("builtins", "abc", "torch", "lightning_cmi", *LIGHTNING_PACKAGES)
#: A dataset is recognised by this many evenly spaced examples, since reading all can take long.
_SAMPLED_EXAMPLES = 256
#: A digest is cut to this many hexadecimal digits, to be readable in an error message.
_DIGEST_LENGTH = 12


def describe(design: Design, optimizers: dict[str, Any]) -> dict[str, Any]:
    """Return a study's settings as JSON values, under names such as "trainer.max_epochs".

    It describes freshly built objects, so it does not matter how the user's functions build them.

    Args:
        design: The study.
        optimizers: Each optimizer's class and arguments, which only a started fit can show.
    """
    datasets = build_datasets(design)
    pl.seed_everything(design.seed, verbose=False)
    module = build_module(design)
    trainer = build_trainer(design, module)
    loader = {name: value for name, value in design.loader.items() if name not in _SPEED_ONLY}
    settings = {
        "seed": design.seed,
        "every_n_epochs": design.every_n_epochs,
        "predict": design.predict,
        "loss": design.loss,
        "loader": {"shuffle": True, **loader},
        "dataset": _describe_dataset(datasets.training, design.seed),
        "eval_dataset": _describe_dataset(datasets.evaluation, design.seed),
        "module": {
            **_attributes(module),
            "hparams": dict(module.hparams),
            "code": _method_digests(type(module)),
        },
        "module.layers": {
            name: _describe_layer(layer) for name, layer in module.named_modules() if name
        },
        "module.frozen": [
            name for name, parameter in module.named_parameters() if not parameter.requires_grad
        ],
        "trainer": {name: getattr(trainer, name) for name in _TRAINER_SETTINGS},
        # As text, because 1 means one batch and 1.0 means all.
        "trainer.limit_train_batches": str(trainer.limit_train_batches),
        "trainer.callbacks": {
            str(index): _attributes(callback) for index, callback in enumerate(trainer.callbacks)
        },
        "CMIBound": live_settings(trainer),
        **optimizers,
    }
    return _flatten(settings)


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return a line for each setting that differs between two results of `describe`."""
    lines = []
    for name in {**stored, **current}:
        before = json.dumps(stored[name]) if name in stored else "absent"
        now = json.dumps(current[name]) if name in current else "absent"
        if before != now:
            lines.append(f"{name}: {before} in the folder, {now} now")
    return lines


def _flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one dict of JSON values, with their names joined by dots."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat.update(_flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = _as_json_value(value)
    return flat


def _as_json_value(value: Any) -> Any:
    """A JSON value that is the same in every process: it holds no address and no order of a set."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        return _as_json_value(value.item())
    if isinstance(value, float) and value.is_integer():  # 1 and 1.0 are one setting.
        return int(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_as_json_value(item) for item in value]
    if isinstance(value, Mapping):
        return _flatten(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"array of shape {tuple(value.shape)}"
    if isinstance(value, functools.partial):
        keywords = dict(sorted(value.keywords.items()))
        return _as_json_value([value.func, value.args, keywords])
    if inspect.isfunction(value):
        return f"{value.__name__} {_code_digest(value)}".strip()
    return value.__name__ if isinstance(value, type) else type(value).__name__


def _attributes(instance: Any) -> dict[str, Any]:
    """An object's class, and its public attributes that are numbers, text or tuples."""
    attributes: dict[str, Any] = {"class": type(instance).__name__}
    for name, value in vars(instance).items():
        is_setting = not name.startswith("_") and name not in _INCIDENTAL
        if is_setting and isinstance(value, bool | int | float | str | tuple):
            attributes[name] = value
    return attributes


def _describe_layer(layer: torch.nn.Module) -> str:
    """A layer's class and arguments, and the digests of the methods that the user wrote."""
    heading = f"{type(layer).__name__}({layer.extra_repr()})"
    return " ".join([heading, *_method_digests(type(layer)).values()])


def _is_from_library(class_or_function: Any) -> bool:
    package, _, _ = str(class_or_function.__module__).partition(".")
    return package in _LIBRARIES


def _method_digests(cls: type) -> dict[str, str]:
    """A digest of each method that the user wrote in a class or its bases, by name."""
    own_classes = [base for base in reversed(cls.__mro__) if not _is_from_library(base)]
    return {
        name: _code_digest(member)
        for base in own_classes
        for name, member in vars(base).items()
        if inspect.isfunction(member)
    }


def _code_digest(function: Any) -> str:
    """A digest of a function's code, which ignores comments and layout.

    It is empty for a library's function, and where Python has no source.
    """
    if _is_from_library(function):
        return ""
    if function.__name__ == "<lambda>":
        # A lambda's source is its whole line, which may also hold k1 and k2. Those may change.
        code = function.__code__
        source = repr([code.co_code, code.co_names, _as_json_value(code.co_consts)])
    else:
        try:
            source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
        except (OSError, SyntaxError):
            return ""
    return hashlib.sha256(source.encode()).hexdigest()[:_DIGEST_LENGTH]


def _describe_dataset(dataset: Any, seed: int) -> dict[str, Any]:
    """A dataset's length, and a digest of some of its examples."""
    pl.seed_everything(seed, verbose=False)  # Random augmentation must draw the same each time.
    indices = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLED_EXAMPLES, dtype=int))
    digest = hashlib.sha256()
    for index in indices.tolist():
        _add_to_digest(digest, dataset[index])
    return {"length": len(dataset), "contents": digest.hexdigest()[:_DIGEST_LENGTH]}


def _add_to_digest(digest: Any, item: Any) -> None:
    """Add the contents of an example, or of a part of one, to a hash."""
    if isinstance(item, Mapping):
        _add_to_digest(digest, list(item.values()))
    elif isinstance(item, list | tuple):
        for part in item:
            _add_to_digest(digest, part)
    elif isinstance(item, torch.Tensor):
        digest.update(item.detach().cpu().to_dense().double().numpy().tobytes())
    elif isinstance(item, np.ndarray):
        digest.update(repr(item.tolist()).encode())
    else:
        digest.update(repr(_as_json_value(item)).encode())
