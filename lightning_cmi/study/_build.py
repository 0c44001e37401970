"""Builds the objects of one run from a study's design: its data, loaders, module and Trainer.

`_worker` calls these for each run, and `_settings` calls them to describe the study.
"""

import copy
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi.study._design import Design

#: What a study changes in the Trainer's defaults, since it trains many runs side by side.
_TRAINER_DEFAULTS = {"devices": 1, "logger": False, "enable_checkpointing": False}


class Datasets(NamedTuple):
    """The same examples twice: with the training's augmentation, and without."""

    training: Any
    evaluation: Any


#: The data that this process built last, under its design's token. It has at most one entry.
_latest_datasets: dict[str, Datasets] = {}


def namespace(module_class: type) -> Any:
    """Return the package of a module class: `pytorch_lightning` or `lightning.pytorch`."""
    for name in ("pytorch_lightning", "lightning.pytorch"):
        if name in sys.modules and issubclass(module_class, sys.modules[name].LightningModule):
            return sys.modules[name]
    raise TypeError(f"`module` must build a LightningModule, but built a {module_class.__name__}.")


def build_module(design: Design) -> Any:
    """Return a fresh module."""
    # Without the copy, every run would train on a backbone that a `functools.partial` holds.
    build = copy.deepcopy(design.module)
    return build()


def build_trainer(design: Design, module: Any) -> Any:
    """Return a fresh Trainer on one device, with no progress bar and no model summary."""
    lightning = namespace(type(module))
    recipe = copy.deepcopy(design.trainer)
    if isinstance(recipe, Mapping):
        trainer = lightning.Trainer(**{**_TRAINER_DEFAULTS, **recipe})
    else:
        trainer = recipe()
    if not isinstance(trainer, lightning.Trainer):
        raise TypeError(
            f"`trainer` must build a {lightning.__name__}.Trainer, but built {type(trainer)}."
        )
    if trainer.world_size > 1:
        raise UnsupportedSetupError(
            f"The Trainer uses {trainer.world_size} devices, but a study trains each run on one. "
            "Set `devices=1`, and give the other devices to the executor's workers."
        )
    displays = (lightning.callbacks.ProgressBar, lightning.callbacks.ModelSummary)
    trainer.callbacks = [
        callback for callback in trainer.callbacks if not isinstance(callback, displays)
    ]
    return trainer


def build_datasets(design: Design) -> Datasets:
    """Return the data for training and for evaluation. Each process builds them once."""
    if design.token in _latest_datasets:
        return _latest_datasets[design.token]
    training = _build_dataset("dataset", design.dataset, design.seed)
    evaluation = training
    if design.eval_dataset is not None:
        evaluation = _build_dataset("eval_dataset", design.eval_dataset, design.seed)
    if len(evaluation) != len(training):
        raise ValueError(
            f"`eval_dataset` has {len(evaluation)} examples and `dataset` has {len(training)}. "
            "They must hold the same examples in the same order, and differ only in augmentation."
        )
    _latest_datasets.clear()
    _latest_datasets[design.token] = Datasets(training, evaluation)
    return _latest_datasets[design.token]


def _build_dataset(name: str, source: Any, seed: int) -> Any:
    """The dataset that the argument `name` is, or builds when it is called."""
    is_class = isinstance(source, type)
    is_function = callable(source) and not hasattr(source, "__getitem__")
    dataset = source
    if is_class or is_function:
        pl.seed_everything(seed, verbose=False)  # Random data must be the same in every worker.
        dataset = source()
    is_indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not is_indexable:
        raise TypeError(
            f"`{name}` must be a map-style dataset (with __getitem__ and __len__) or a function "
            f"that builds one, not a {type(dataset).__name__}."
        )
    return dataset


def training_loader(design: Design, dataset: Any, indices: np.ndarray) -> DataLoader:
    """Return the user's loader of these examples, shuffled unless the design says otherwise."""
    return DataLoader(Subset(dataset, indices.tolist()), **{"shuffle": True, **design.loader})


def evaluation_loader(design: Design, dataset: Any, indices: np.ndarray) -> DataLoader:
    """Return a loader of these examples in order, which yields (batch, number of examples)."""
    collate = design.loader.get("collate_fn") or default_collate
    return DataLoader(
        Subset(dataset, indices.tolist()),
        batch_size=design.loader["batch_size"],
        collate_fn=partial(_collate_with_size, collate),
    )


def _collate_with_size(collate: Callable[[list[Any]], Any], examples: list[Any]) -> tuple[Any, int]:
    return collate(examples), len(examples)
