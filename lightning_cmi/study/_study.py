"""`Study`, which checks its arguments, hands each run to an executor, and stores the results.

It trains nothing itself: the executor's workers call the functions of `_worker`.
"""

import contextlib
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Executor, Future, as_completed
from dataclasses import replace
from typing import Any

import torch
from tqdm.auto import tqdm

from lightning_cmi._base.arguments import MAX_SIZES, check_plan, count_setting, seed_setting
from lightning_cmi.functional._supersample_checks import check_runs
from lightning_cmi.study._design import Design, RunKey
from lightning_cmi.study._executors import InProcess, LocalProcesses, default_workers
from lightning_cmi.study._report import Report, read_report
from lightning_cmi.study._settings import differences
from lightning_cmi.study._store import Folder, Manifest, Run
from lightning_cmi.study._tensorboard import write_curves
from lightning_cmi.study._worker import check_setup, train

#: An error lists this many failed runs or changed settings, and only counts the others.
_MOST_LISTED = 10
#: The DataLoader's arguments that would choose the examples or their order.
_RESERVED_LOADER_ARGUMENTS = ("dataset", "sampler", "batch_sampler", "generator")


class Study:
    r"""Estimates bounds on the expected gap of any training method, by training many times.

    A study needs no noise and works with any optimizer, at the price of ``k1 * k2`` trainings for
    each ``n``. It draws ``k1`` *supersamples* from the dataset, each a table of ``n`` pairs of
    examples. On each supersample it trains ``k2`` times, every time on one example of each pair,
    which a fair coin chooses. It then records the losses and the predictions of all ``2 * n``
    examples.

    Each bound grows with how much those records reveal of the coins. For example, with :math:`U_i`
    the coin of pair :math:`i`, and :math:`F_i` the two labels predicted for that pair, ``f_cmi`` is
    the mean over supersamples of

    .. math:: \frac{1}{n} \sum_{i=1}^{n} \sqrt{2 \, I(F_i; U_i)}

    The mutual information :math:`I` is estimated from a supersample's ``k2`` runs, so each result
    is an estimate of a bound. :func:`~lightning_cmi.functional.supersample_bounds` defines all the
    bounds, and :doc:`/studies` shows how to read them. Building a study trains nothing: call
    :meth:`run`.

    Args:
        module: Builds a new :class:`~lightning.pytorch.LightningModule` when called without
            arguments: a class or a ``functools.partial``.
        trainer: The keyword arguments of the :class:`~lightning.pytorch.Trainer`, or a function
            that builds a new Trainer for a single device. With keyword arguments, the defaults are
            one device, no logger and no checkpoints.
        dataset: A map-style :class:`~torch.utils.data.Dataset` of at least ``2 * n`` examples. If
            it is large, give a function that builds it, which each worker calls once.
        n: The size of the training set, or a list of up to 100 sizes.
        k1: The number of supersamples for each ``n``. The intervals come from the spread between
            them.
        k2: The number of runs on each supersample, at least 5. More runs lower the bounds' upward
            bias.
        loader: The keyword arguments of the training :class:`~torch.utils.data.DataLoader`, with
            ``batch_size`` and without a sampler. ``shuffle`` defaults to True.
        predict: ``predict(module, batch)`` returns the predicted labels, of shape (examples,). By
            default a batch is ``(inputs, labels)``, and the prediction is the class with the
            highest score in ``module(inputs)``.
        loss: ``loss(module, batch)`` returns the losses, of shape (examples,). They lie in [0, 1],
            and take at most 21 different values. By default it is the 0-1 loss. With ``loss`` and
            no ``predict``, there is no ``f_cmi``.
        eval_dataset: The same examples as ``dataset``, in the same order, without its random
            augmentation.
        every_n_epochs: Also evaluate after every so many epochs, and not only at the end.
        seed: Fixes the supersamples, the coins and every run's training.

    Raises:
        TypeError: If ``module``, ``trainer`` or ``loader`` is not of the kind described above.
        ValueError: If a count or the seed is out of range, or ``loader`` sets a sampler. Summed
            over all sizes, ``k1 * k2`` may reach 10⁵, and ``k1 * k2 * n`` 10⁹.

    Example:
        >>> import tempfile
        >>> import pytorch_lightning as pl
        >>> import torch
        >>> from torch.utils.data import TensorDataset
        >>> from lightning_cmi.study import Study
        >>> class Classifier(pl.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(4, 2)
        ...
        ...     def forward(self, inputs):
        ...         return self.layer(inputs)
        ...
        ...     def training_step(self, batch):
        ...         inputs, labels = batch
        ...         return torch.nn.functional.cross_entropy(self(inputs), labels)
        ...
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.1)
        >>> data = TensorDataset(torch.randn(40, 4), torch.randint(2, (40,)))
        >>> study = Study(
        ...     Classifier, {"max_epochs": 1}, data, n=8, k1=1, k2=5, loader={"batch_size": 4}
        ... )
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     report = study.run(folder, max_workers=0)
        >>> list(report.final())[:3]
        ['train_loss', 'held_out_loss', 'gap']
        >>> report.final()["f_cmi"] > 0
        True
    """

    def __init__(
        self,
        module: Callable[[], Any],
        trainer: Mapping[str, Any] | Callable[[], Any],
        dataset: Any,
        *,
        n: int | Iterable[int],
        k1: int,
        k2: int,
        loader: Mapping[str, Any],
        predict: Callable[[Any, Any], Any] | None = None,
        loss: Callable[[Any, Any], Any] | None = None,
        eval_dataset: Any = None,
        every_n_epochs: int | None = None,
        seed: int = 0,
    ) -> None:
        self._sizes = _checked_sizes(n)
        self._k1 = count_setting("k1", k1)
        self._k2 = count_setting("k2", k2)
        check_runs(self._k2)
        self._plan = {str(size): {"k1": self._k1, "k2": self._k2} for size in self._sizes}
        check_plan(self._plan)
        if isinstance(module, torch.nn.Module) or not callable(module):
            raise TypeError(
                "`module` must build a new module for each run. Pass the class, or "
                "functools.partial(Class, ...), not an instance."
            )
        if not (isinstance(trainer, Mapping) or callable(trainer)):
            raise TypeError(
                "`trainer` must be a dict of the Trainer's arguments, or a function that builds a "
                "Trainer."
            )
        if every_n_epochs is not None:
            every_n_epochs = count_setting("every_n_epochs", every_n_epochs)
        self._design = Design(
            seed=_checked_seed(seed),
            module=module,
            trainer=trainer,
            dataset=dataset,
            eval_dataset=eval_dataset,
            loader=_checked_loader(loader),
            predict=predict,
            loss=loss,
            every_n_epochs=every_n_epochs,
        )

    def run(
        self,
        folder: str | os.PathLike[str],
        *,
        executor: Executor | None = None,
        max_workers: int | None = None,
    ) -> Report:
        """Train the runs that ``folder`` lacks, and return its report.

        A study that was stopped goes on where it left off when you call this method again.

        1. One worker tries the set-up without training, and describes its settings.
        2. The settings are compared with those of the runs that the folder already holds.
        3. The missing runs are trained, and each is stored as it finishes.
        4. The report is read from the folder, and its curves are written for TensorBoard.

        Args:
            folder: Where the runs are stored. It may hold an earlier start of the same study, also
                with other ``n``, ``k1`` or ``k2``.
            executor: Any ``concurrent.futures`` executor, such as a cluster's. It is not shut down.
            max_workers: Without ``executor``, the number of local processes, at most 1,024. 0
                trains in this process. By default there is one per core, up to 8, or one if there
                is a GPU.

        Returns:
            The measured gap and the estimates of its bounds, with their intervals.

        Raises:
            ValueError: If the folder holds runs with other settings.
            RuntimeError: If runs failed. All others have then finished, and are stored.
        """
        store = Folder(folder)
        keys = [
            RunKey(n, supersample, repeat)
            for supersample in range(self._k1)
            for repeat in range(self._k2)
            for n in self._sizes
        ]
        with _open_executor(executor, max_workers) as workers:
            settings = workers.submit(check_setup, self._design, self._sizes).result()
            manifest = self._update_manifest(store, settings)
            failures = self._train_missing(workers, store, manifest, keys)
        if failures:
            raise RuntimeError(
                f"{len(failures)} of {len(keys)} runs failed; all others are stored. Start the "
                f"study again to retry only these. Their tracebacks are in {store.failures}."
                f"{_as_list(sorted(failures))}"
            )
        report = read_report(store.path)
        write_curves(report.rows, report.notes, store.path / "tensorboard")
        return report

    def _update_manifest(self, store: Folder, settings: dict[str, Any]) -> Manifest:
        """Add this study's plan to the folder's manifest, unless its runs have other settings."""
        if store.has_runs():
            stored = store.read_manifest()
            if changed := differences(stored.settings, settings):
                raise ValueError(
                    f"{store.path} holds runs made with other settings:{_as_list(changed)}\n"
                    "Use another folder, or restore the settings. If a change cannot alter any "
                    f"result, enter the new value in {store.manifest_file}."
                )
            manifest = replace(stored, plan=stored.plan | self._plan)
            check_plan(manifest.plan)
        else:
            manifest = Manifest.new(self._plan, settings)
        store.write_manifest(manifest)
        return manifest

    def _train_missing(
        self, executor: Executor, store: Folder, manifest: Manifest, keys: list[RunKey]
    ) -> list[str]:
        """Train and store those of these runs that are missing. Return a line on each failure."""
        missing = _missing_runs(store, manifest, keys)
        num_stored = len(keys) - len(missing)
        failures = []
        with (
            tqdm(total=len(keys), initial=num_stored, desc="Study", unit="run", smoothing=0) as bar,
            contextlib.closing(self._submit_runs(executor, missing)) as finished,
        ):
            for key, future in finished:
                try:
                    run = future.result()
                # Lightning raises SystemExit in a worker that is sent SIGTERM.
                except (Exception, SystemExit) as error:
                    store.write_failure(key, "".join(traceback.format_exception(error)))
                    failures.append(f"{key}: {type(error).__name__}: {error}")
                    bar.set_postfix(failed=len(failures))
                else:
                    store.write_run(manifest, key, run)
                bar.update()
        return failures

    def _submit_runs(
        self, executor: Executor, keys: list[RunKey]
    ) -> Generator[tuple[RunKey, Future[Run]], None, None]:
        """Submit these runs, and yield each one as it ends.

        Closing the generator, as on Ctrl-C, cancels the runs that have not started.
        """
        pending: dict[Future[Run], RunKey] = {}
        try:
            for key in keys:
                try:
                    future = executor.submit(train, self._design, key)
                except Exception as error:
                    # Only this run fails, since a broken executor may still hold finished ones.
                    future = Future()
                    future.set_exception(error)
                if future.done():  # `InProcess` has trained it already, so store it now.
                    yield key, future
                else:
                    pending[future] = key
            for future in as_completed(list(pending)):
                yield pending.pop(future), future
        finally:
            for future in pending:
                future.cancel()


def _checked_sizes(n: int | Iterable[int]) -> list[int]:
    """The argument `n` as a sorted list of distinct sizes."""
    given = n if isinstance(n, Iterable) and not isinstance(n, str) else [n]
    sizes = list(itertools.islice(given, MAX_SIZES + 1))  # An iterable may never end.
    if len(sizes) > MAX_SIZES:
        raise ValueError(f"`n` lists too many sizes. Give at most {MAX_SIZES}.")
    if not sizes:
        raise ValueError("`n` is empty. Give at least one size of the training set.")
    return sorted({count_setting("n", size) for size in sizes})


def _checked_seed(seed: int) -> int:
    """The argument `seed` as an int in the range that `seed_everything` takes."""
    whole_seed = seed_setting(seed)
    if whole_seed is None or not 0 <= whole_seed < 2**32:
        raise ValueError(f"`seed` is {seed!r}. Set it to a whole number from 0 to 2**32 - 1.")
    return whole_seed


def _checked_loader(loader: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the argument `loader`, with its `batch_size` as an int."""
    if not isinstance(loader, Mapping) or "batch_size" not in loader:
        raise TypeError(
            '`loader` must be a dict of the DataLoader\'s arguments, such as {"batch_size": 128}.'
        )
    for name in _RESERVED_LOADER_ARGUMENTS:
        if name in loader:
            raise ValueError(
                f"`loader` cannot set {name}: the study draws each run's examples and their order. "
                "Leave it out."
            )
    return {**loader, "batch_size": count_setting("batch_size", loader["batch_size"])}


def _open_executor(
    executor: Executor | None, max_workers: int | None
) -> contextlib.AbstractContextManager[Executor]:
    """A context with the executor to use. On exit it shuts down ours, but never the user's."""
    if executor is not None and max_workers is not None:
        raise ValueError(
            "`max_workers` sizes the default executor. Give it or `executor`, not both."
        )
    if executor is not None:
        return contextlib.nullcontext(executor)
    if max_workers is None:
        return LocalProcesses(default_workers())
    if max_workers == 0:
        return InProcess()
    return LocalProcesses(count_setting("max_workers", max_workers))


def _missing_runs(store: Folder, manifest: Manifest, keys: list[RunKey]) -> list[RunKey]:
    """Those of these runs that have no file, or a damaged one. Each damaged file is reported."""
    stored = set()
    for key, found in store.read_runs(manifest, keys):
        if isinstance(found, Run):
            stored.add(key)
        else:
            print(f"{found.message} It is trained again.", file=sys.stderr)
    return [key for key in keys if key not in stored]


def _as_list(lines: list[str]) -> str:
    """The first few lines, each indented on a line of its own, for the end of a sentence."""
    listed = lines[:_MOST_LISTED]
    if len(lines) > _MOST_LISTED:
        listed.append(f"and {len(lines) - _MOST_LISTED} more")
    return "".join(f"\n  {line}" for line in listed)
