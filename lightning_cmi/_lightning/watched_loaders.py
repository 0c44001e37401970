"""Attaches a ``Tracker`` to each training loader, before the loader's first iterator is made.

A tracker tells which examples are in each batch. The first ``ShiftCallback`` of a Trainer starts
the watching in ``setup``, and the pipeline hands the current tracker to the recorder.
"""

from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_cmi._base.undo import UndoStack
from lightning_cmi._data.hidden import WorkerCopies
from lightning_cmi._data.loaders import loader_problem
from lightning_cmi._data.sample import Sample
from lightning_cmi._data.tracking import Tracker
from lightning_cmi._lightning import internals
from lightning_cmi._lightning.patches import patched

_STARTED_EARLY = (
    "The training loader was started before this callback's `setup`, as by reading "
    "`trainer.estimated_stepping_batches` in the `setup` of a data module or another callback. "
    "The batches that it has fetched ahead cannot be followed. "
    "Read that in `on_fit_start` or `configure_optimizers`."
)


class WatchedLoaders:
    """The trackers of one fit's training loaders.

    No hook lies between the making of a loader and its first iterator. So this wraps
    ``strategy.process_dataloader`` until the stack is closed.
    """

    def __init__(self, trainer: Any, stack: UndoStack) -> None:
        self._trainer = trainer
        self._trackers: list[Tracker] = []
        self._copies: list[WorkerCopies] = []
        strategy = trainer.strategy
        stack.enter_context(
            patched(
                strategy, process_dataloader=partial(self._process, strategy.process_dataloader)
            )
        )
        stack.callback(self._detach)
        self._early_loader = trainer.train_dataloader  # None, unless it was started before now
        if loader_problem(self._early_loader) is None:
            self._take_over(self._early_loader)

    @property
    def tracker(self) -> Tracker | None:
        """The tracker of the current training loader, if it has one.

        Once that is found, those of earlier loaders and of any validation loader are detached.
        """
        for tracker in self._trackers:
            if tracker.loader is self._trainer.train_dataloader:
                self._detach(keep=tracker)
                return tracker
        return None

    def start_problem(self) -> str | None:
        """Why a loader that could have been followed has no tracker."""
        loader = self._trainer.train_dataloader
        is_missed = loader is self._early_loader and self.tracker is None
        return _STARTED_EARLY if is_missed and loader_problem(loader) is None else None

    def guard_against_edits(self, members: Sample) -> None:
        """From now on, have ``edit_problem`` look at these members."""
        copies = WorkerCopies(members)
        self._copies.append(copies)
        copies.workers_start(self._trainer.train_dataloader)

    def edit_problem(self) -> str | None:
        """The problem with members that differ from the workers' copies of them."""
        found = (copies.problem(self._trainer.train_dataloader) for copies in self._copies)
        return next(filter(None, found), None)

    def _take_over(self, loader: DataLoader) -> None:
        """Watch a loader whose first iterator exists already, if that has not fetched anything."""
        tracker = self._attach_tracker(loader)
        iterators = internals.training_iterators(self._trainer)  # one, since there is one loader
        watched = tracker.take_over(iterators[0])
        if watched is None:
            self._detach()
        else:
            iterators[0] = watched

    def _attach_tracker(self, loader: DataLoader) -> Tracker:
        tracker = Tracker(loader, self._iterator_starts)
        self._trackers.append(tracker)  # first, so that an interrupt cannot leave it attached
        tracker.attach()
        return tracker

    def _iterator_starts(self, loader: DataLoader) -> None:
        """Note the members as they are when a new iterator's workers copy the dataset."""
        if loader is self._trainer.train_dataloader:
            for copies in self._copies:
                copies.workers_start(loader)

    def _process(self, real: Any, loader: Any) -> Any:
        """Run the strategy's ``real`` ``process_dataloader``, and track a new training loader."""
        loader = real(loader)
        is_training = not (self._trainer.validating or self._trainer.sanity_checking)
        is_new = not any(tracker.loader is loader for tracker in self._trackers)
        if is_training and is_new and loader_problem(loader) is None:
            self._attach_tracker(loader)
        return loader

    def _detach(self, keep: Tracker | None = None) -> None:
        """Detach and forget every tracker but ``keep``."""
        for tracker in self._trackers:
            if tracker is not keep:
                tracker.detach()
        self._trackers = [keep] if keep else []
