"""Attaches a tracker to each training loader, between its making and its first iterator."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_cmi._data.loaders import loader_problem
from lightning_cmi._data.poisson import PoissonSampler
from lightning_cmi._data.tracking import Tracker
from lightning_cmi._lightning.patches import patched


class WatchedLoaders:
    """No hook lies in that gap, so this wraps ``strategy.process_dataloader`` until the stack is closed.

    ``used_draws`` gives how many draws of a PoissonSampler the run has used. A resumed sampler would start at its
    first draw again, and is moved past them.
    """

    def __init__(self, trainer: Any, stack: ExitStack, used_draws: Callable[[], int]) -> None:
        self._trainer, self._used_draws = trainer, used_draws
        self._trackers: list[Tracker] = []
        strategy = trainer.strategy
        stack.enter_context(patched(strategy, process_dataloader=partial(self._process, strategy.process_dataloader)))
        stack.callback(self._detach)

    @property
    def tracker(self) -> Tracker | None:
        """That of the current training loader. It lets go of earlier ones, and of any validation loader."""
        for tracker in self._trackers:
            if tracker.loader is self._trainer.train_dataloader:
                self._detach(keep=tracker)
                return tracker
        return None

    def _process(self, real: Any, loader: Any) -> Any:
        loader = real(loader)
        is_training = not (self._trainer.validating or self._trainer.sanity_checking)
        if is_training and loader_problem(loader) is None:
            if not any(tracker.loader is loader for tracker in self._trackers):
                self._trackers.append(Tracker(loader))
                self._trackers[-1].attach()
            if isinstance(sampler := loader.batch_sampler, PoissonSampler):
                sampler.set_epoch(-(-self._used_draws() // len(sampler)))
        return loader

    def _detach(self, keep: Tracker | None = None) -> None:
        for tracker in self._trackers:
            if tracker is not keep:
                tracker.detach()
        self._trackers = [keep] if keep else []
