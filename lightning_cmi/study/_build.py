"""Turns a design into the objects of one run: data, loaders, module and Trainer."""

import copy
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pytorch_lightning as pl
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi.study._design import Design

_built: dict[str, tuple[Any, Any]] = {}


def namespace(module_class: type) -> Any:
    """The Lightning namespace that a module class belongs to: `pytorch_lightning` or `lightning.pytorch`."""
    for name in ("pytorch_lightning", "lightning.pytorch"):
        if name in sys.modules and issubclass(module_class, sys.modules[name].LightningModule):
            return sys.modules[name]
    raise TypeError(f"`module` must build a LightningModule, but built a {module_class.__name__}.")


def build_module(design: Design) -> Any:
    """A fresh module. The copy keeps a backbone held by a `functools.partial` from being trained by every run."""
    return copy.deepcopy(design.module)()


def build_trainer(design: Design, module: Any) -> Any:
    """A fresh Trainer on one device, with no progress bar of its own."""
    lightning = namespace(type(module))
    recipe = copy.deepcopy(design.trainer)
    if isinstance(recipe, Mapping):
        trainer = lightning.Trainer(
            **{"devices": 1, "logger": False, "enable_checkpointing": False, **recipe}
        )
    elif not isinstance(trainer := recipe(), lightning.Trainer):
        raise TypeError(
            f"`trainer` must build a {lightning.__name__}.Trainer, but built {type(trainer)}."
        )
    if trainer.world_size > 1:
        raise UnsupportedSetupError(
            f"The Trainer uses {trainer.world_size} devices, but a study trains each run on one. Set `devices=1`, "
            "and give the other devices to the executor's workers."
        )
    displays = (lightning.callbacks.ProgressBar, lightning.callbacks.ModelSummary)
    trainer.callbacks = [
        callback for callback in trainer.callbacks if not isinstance(callback, displays)
    ]
    return trainer


def build_datasets(design: Design) -> tuple[Any, Any]:
    """The data for training and for evaluation, built once per process."""
    if design.token not in _built:
        dataset = _dataset("dataset", design.dataset, design.seed)
        plain = (
            dataset
            if design.eval_dataset is None
            else _dataset("eval_dataset", design.eval_dataset, design.seed)
        )
        if len(plain) != len(dataset):
            raise ValueError(
                f"`eval_dataset` has {len(plain)} examples and `dataset` has {len(dataset)}. They must hold the same "
                "examples in the same order, and differ only in augmentation."
            )
        _built.clear()
        _built[design.token] = dataset, plain
    return _built[design.token]


def _dataset(name: str, source: Any, seed: int) -> Any:
    if isinstance(source, type) or (callable(source) and not hasattr(source, "__getitem__")):
        pl.seed_everything(seed, verbose=False)  # made-up data must be the same in every worker
        source = source()
    if isinstance(source, IterableDataset) or not (
        hasattr(source, "__getitem__") and hasattr(source, "__len__")
    ):
        raise TypeError(
            f"`{name}` must be a map-style dataset (with __getitem__ and __len__) or a function that builds one, "
            f"not a {type(source).__name__}."
        )
    return source


def training_loader(design: Design, dataset: Any, indices: np.ndarray) -> DataLoader:
    """The user's batches of the given examples, shuffled unless the design says otherwise."""
    return DataLoader(Subset(dataset, indices.tolist()), **{"shuffle": True, **design.loader})


def evaluation_loader(design: Design, dataset: Any, indices: np.ndarray) -> DataLoader:
    """Pairs (batch, number of examples in it) of the given examples, in order."""
    collate = partial(_with_size, design.loader.get("collate_fn") or default_collate)
    return DataLoader(
        Subset(dataset, indices.tolist()),
        batch_size=design.loader["batch_size"],
        collate_fn=collate,
    )


def _with_size(collate: Callable[[list[Any]], Any], examples: list[Any]) -> tuple[Any, int]:
    return collate(examples), len(examples)
