"""The two jobs that `Study.run` gives to an executor: `check_setup` once, then `train` per run.

Both may run in another process or on another machine. So they get all that they need from the
`Design`, write no file, and return plain values.
"""

import contextlib
import logging
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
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

#: `check_setup` evaluates this many examples: enough to show a loss that is not discrete.
_CHECKED_EXAMPLES = 256
#: The environment variables that `seed_everything` sets.
_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")
_CHECK_LENGTH = "Check `max_epochs`, `max_steps` and `drop_last`."
#: Random streams are global, so jobs in the threads of one process must take turns.
_ONE_JOB_AT_A_TIME = threading.Lock()


def train(design: Design, key: RunKey) -> Run:
    """Train on the examples that the run's mask chooses, and evaluate the whole supersample."""
    with _isolated() as caught:
        datasets = build_datasets(design)
        examples = design.examples(key, len(datasets.training))  # (n, 2)
        # The order of evaluation must not depend on the mask, or batch statistics would reveal it.
        loader = evaluation_loader(design, datasets.evaluation, examples.ravel())
        evaluator = _Evaluator(design, loader)
        _fit(design, key, evaluator)
    if not evaluator.epochs:
        raise ValueError(f"The Trainer ended without training. {_CHECK_LENGTH}")
    assumptions = [warning for warning in caught if warning.category is AssumptionWarning]
    return Run(
        examples=examples,
        mask=design.mask(key),
        epochs=np.array(evaluator.epochs),
        losses=np.stack(evaluator.losses),
        predictions=np.stack(evaluator.predictions) if evaluator.predictions else None,
        live=evaluator.live_states,
        warnings=sorted({str(warning.message) for warning in assumptions}),
    )


def check_setup(design: Design, sizes: list[int]) -> dict[str, Any]:
    """Try a run up to its first step, so that a mistake shows before any training.

    Args:
        design: The study.
        sizes: Its values of n.

    Returns:
        The study's settings, from `describe`.
    """
    with _isolated():
        datasets = build_datasets(design)
        available = len(datasets.training)
        if available < 2 * max(sizes):
            raise ValueError(
                f"n = {max(sizes)} needs 2n = {2 * max(sizes)} examples, but the dataset has "
                f"{available}. Lower n to at most {available // 2}."
            )
        _check_fresh_objects(design)
        indices = np.arange(min(available, _CHECKED_EXAMPLES))
        dry_run = _DryRun(design, evaluation_loader(design, datasets.evaluation, indices))
        with contextlib.suppress(_DryRunEnded):
            _fit(design, RunKey(n=min(sizes), supersample=0, repeat=0), dry_run)
        if dry_run.optimizers is None:
            raise ValueError(f"The Trainer would not train at n = {min(sizes)}. {_CHECK_LENGTH}")
        return describe(design, dry_run.optimizers)


def _check_fresh_objects(design: Design) -> None:
    """Build the module and the Trainer twice, and refuse any state that two runs would share."""
    first_module = build_module(design)
    second_module = build_module(design)
    first_trainer = build_trainer(design, first_module)
    second_trainer = build_trainer(design, second_module)
    if _share_an_object(_trainable(first_module), _trainable(second_module)):
        raise ValueError(
            "`module` gave the same trainable parameters twice, so each run would go on from the "
            "one before. Build the whole network inside it, or use copy.deepcopy."
        )
    share_a_callback = _share_an_object(first_trainer.callbacks, second_trainer.callbacks)
    if first_trainer is second_trainer or share_a_callback:
        raise ValueError(
            "`trainer` gave the same Trainer or callback twice, so each run would inherit the "
            "state of the one before. Build them anew inside it on each call."
        )


def _trainable(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _share_an_object(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return not set(map(id, first)).isdisjoint(map(id, second))


def _fit(design: Design, key: RunKey, callback: Callback) -> None:
    """Build a run's module and Trainer under its seed, and fit with one more callback."""
    dataset = build_datasets(design).training
    examples = design.examples(key, len(dataset))  # (n, 2)
    mask = design.mask(key)  # (n,)
    pairs = np.arange(key.n)
    chosen = examples[pairs, mask]  # (n,)
    unchosen = examples[pairs, 1 - mask]  # (n,)

    pl.seed_everything(design.training_seed(key), workers=True, verbose=False)
    module = build_module(design)
    trainer = build_trainer(design, module)
    trainer.callbacks.append(callback)
    supply_twins(trainer, dataset, unchosen)
    # The unchosen examples are no validation set: early stopping on them would bias the gap.
    trainer.fit(module, training_loader(design, dataset, chosen))


class _Evaluator(Callback):
    """Evaluates the supersample every `every_n_epochs`, and last of all for the final model.

    Each list has one entry for each evaluation, as in `Run`. `loader` yields pair after pair.
    """

    def __init__(self, design: Design, loader: Iterable[Any]) -> None:
        self._design = design
        self._loader = loader
        self.epochs: list[int] = []
        self.losses: list[np.ndarray] = []  # each (n, 2)
        self.predictions: list[np.ndarray] = []  # each (n, 2)
        self.live_states: list[str] = []

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        epochs_trained = trainer.current_epoch + 1
        every_n_epochs = self._design.every_n_epochs
        if every_n_epochs and epochs_trained % every_n_epochs == 0:
            self._record(trainer, module, epochs_trained)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        # By now Lightning has counted the last epoch.
        self._record(trainer, module, trainer.current_epoch)

    def _record(self, trainer: Any, module: Any, epochs_trained: int) -> None:
        losses, predictions = evaluate(self._design, trainer, module, self._loader)  # each (2n,)
        self.epochs.append(epochs_trained)
        self.losses.append(losses.numpy().reshape(-1, 2))
        if predictions is not None:
            self.predictions.append(predictions.numpy().reshape(-1, 2))
        if (state := live_state(trainer)) is not None:
            self.live_states.append(state)


class _DryRunEnded(Exception):
    """Leaves `Trainer.fit` before its first step."""


class _DryRun(Callback):
    """Evaluates the untrained module, notes the optimizers, and ends the fit before a step."""

    def __init__(self, design: Design, loader: Iterable[Any]) -> None:
        self._design = design
        self._loader = loader
        #: Each optimizer's class and arguments. It stays None if training never starts.
        self.optimizers: dict[str, Any] | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        evaluate(self._design, trainer, module, self._loader)
        self.optimizers = {
            f"optimizer[{index}]": {"class": type(optimizer).__name__, **optimizer.defaults}
            for index, optimizer in enumerate(trainer.optimizers)
        }
        raise _DryRunEnded


@contextlib.contextmanager
def _isolated() -> Iterator[list[warnings.WarningMessage]]:
    """Run a job quietly and reproducibly, and then put the process back as it was.

    Yields:
        A list that collects the job's warnings, in place of showing them.
    """
    with _ONE_JOB_AT_A_TIME, contextlib.ExitStack() as undo:
        undo.enter_context(isolate_rng(include_cuda=torch.cuda.is_initialized()))
        for name in _SEED_VARIABLES:
            if name in os.environ:
                undo.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                undo.callback(os.environ.pop, name, None)

        # The rounding of a sum depends on the number of threads.
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)

        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.INFO)
        caught = undo.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", AssumptionWarning)
        yield caught
