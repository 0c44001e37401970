"""The two jobs that an executor is given: a rehearsal that checks the set-up, and one training run."""

import contextlib
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.seed import isolate_rng

from lightning_cmi._base.errors import AssumptionWarning
from lightning_cmi._lightning.namespaces import Callback
from lightning_cmi.study._build import (
    build_datasets,
    build_module,
    build_trainer,
    evaluation_loader,
    training_loader,
)
from lightning_cmi.study._design import Design, RunKey
from lightning_cmi.study._evaluate import evaluate
from lightning_cmi.study._live import live_state, supply_twins
from lightning_cmi.study._settings import describe
from lightning_cmi.study._store import Run

REHEARSAL_EXAMPLES = 256

# Random streams are global, so runs in the threads of one process must take turns.
_TURN = threading.Lock()


def train(design: Design, key: RunKey) -> Run:
    """Train on the examples that the run's mask chooses, and evaluate the whole supersample."""
    with _isolated() as caught:
        dataset, eval_dataset = build_datasets(design)
        examples = design.examples(key, len(dataset))
        # The order of evaluation must not depend on the mask, or batch statistics would give it away.
        loader = evaluation_loader(design, eval_dataset, examples.ravel())
        epochs, losses, predictions, live = [], [], [], []

        def record(trainer: Any, module: Any, epoch: int) -> None:
            loss, prediction = evaluate(design, trainer, module, loader)
            epochs.append(epoch)
            losses.append(loss.numpy().reshape(key.n, 2))
            if prediction is not None:
                predictions.append(prediction.numpy().reshape(key.n, 2))
            if (state := live_state(trainer)) is not None:
                live.append(state)

        _fit(design, key, _Recorder(record, design.every_n_epochs))
    if not epochs:
        raise ValueError(
            "The Trainer ended without training. Check `max_epochs`, `max_steps` and `drop_last`."
        )
    return Run(
        examples=examples,
        mask=design.mask(key),
        epochs=np.array(epochs),
        losses=np.stack(losses),
        predictions=np.stack(predictions) if predictions else None,
        live=live,
        warnings=sorted(
            {str(warning.message) for warning in caught if warning.category is AssumptionWarning}
        ),
    )


def rehearse(design: Design, sizes: list[int]) -> dict[str, Any]:
    """Set up a run, evaluate the untrained module and stop before the first step. Return the study's settings."""
    with _isolated():
        dataset, eval_dataset = build_datasets(design)
        if len(dataset) < 2 * max(sizes):
            raise ValueError(
                f"n = {max(sizes)} needs 2n = {2 * max(sizes)} examples, but the dataset has {len(dataset)}. "
                f"Lower n to at most {len(dataset) // 2}."
            )
        _check_fresh_objects(design)
        loader = evaluation_loader(
            design, eval_dataset, np.arange(min(len(dataset), REHEARSAL_EXAMPLES))
        )
        rehearsal = _Rehearsal(lambda trainer, module: evaluate(design, trainer, module, loader))
        with contextlib.suppress(_Rehearsed):
            _fit(design, RunKey(min(sizes), 0, 0), rehearsal)
        if rehearsal.optimizers is None:
            raise ValueError(
                f"The Trainer would not train at n = {min(sizes)}. Check `max_epochs`, `max_steps` and `drop_last`."
            )
        return describe(design, rehearsal.optimizers)


def _check_fresh_objects(design: Design) -> None:
    modules = build_module(design), build_module(design)
    trainers = [build_trainer(design, module) for module in modules]
    weights = [
        {id(parameter) for parameter in module.parameters() if parameter.requires_grad}
        for module in modules
    ]
    if weights[0] & weights[1]:
        raise ValueError(
            "`module` gave the same trainable parameters twice, so each run would go on from the one before. "
            "Build the whole network inside it, or use copy.deepcopy."
        )
    if trainers[0] is trainers[1] or set(map(id, trainers[0].callbacks)) & set(
        map(id, trainers[1].callbacks)
    ):
        raise ValueError(
            "`trainer` gave the same Trainer or callback twice. Build them anew inside it on each call."
        )


def _fit(design: Design, key: RunKey, callback: Callback) -> None:
    dataset, _ = build_datasets(design)
    examples, mask, pairs = design.examples(key, len(dataset)), design.mask(key), np.arange(key.n)
    pl.seed_everything(design.training_seed(key), workers=True, verbose=False)
    module = build_module(design)
    trainer = build_trainer(design, module)
    trainer.callbacks.append(callback)
    # The unchosen examples are no validation set: early stopping on them would spoil the measured gap.
    supply_twins(trainer, dataset, examples[pairs, 1 - mask])
    trainer.fit(module, training_loader(design, dataset, examples[pairs, mask]))


class _Recorder(Callback):
    """Calls ``record`` after every few epochs, and last of all for the final model."""

    def __init__(self, record: Callable[[Any, Any, int], None], every_n_epochs: int | None) -> None:
        self.record = record
        self.every_n_epochs = every_n_epochs

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if self.every_n_epochs and (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            self.record(trainer, module, trainer.current_epoch + 1)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.record(trainer, module, trainer.current_epoch)


class _Rehearsed(Exception):
    """Ends a rehearsal."""


class _Rehearsal(Callback):
    """Calls ``check`` once all is ready for the first step, notes the optimizers and ends the fit."""

    def __init__(self, check: Callable[[Any, Any], object]) -> None:
        self.check = check
        self.optimizers: dict[str, Any] | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.check(trainer, module)
        self.optimizers = {
            f"optimizer[{i}]": {"class": type(optimizer).__name__, **optimizer.defaults}
            for i, optimizer in enumerate(trainer.optimizers)
        }
        raise _Rehearsed


@contextlib.contextmanager
def _isolated() -> Iterator[list[warnings.WarningMessage]]:
    """Run on one thread, since sums depend on their number, and quietly; then put the process back as it was."""
    with _TURN, contextlib.ExitStack() as undo:
        undo.enter_context(isolate_rng(include_cuda=torch.cuda.is_initialized()))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
            if name in os.environ:
                undo.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                undo.callback(os.environ.pop, name, None)
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.INFO)
        caught = undo.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", AssumptionWarning)
        yield caught
