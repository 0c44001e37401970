"""The study runner."""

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
from lightning_cmi.study._worker import rehearse, train

SHOWN_LINES = 10


class Study:
    """Trains a module k1 × k2 times to estimate the supersample bounds on its expected gap.

    For each n, it draws k1 supersamples of n pairs from the dataset. On each it trains k2 times, every time on one
    example of each pair chosen by a fair coin, and records the losses of all 2n examples. Any optimizer will do.

    Args:
        module: Builds a new LightningModule when called without arguments: a class or a ``functools.partial``.
        trainer: The Trainer's keyword arguments, or a function that builds a new Trainer. With keyword arguments,
            the defaults are one device, no logger and no checkpoints.
        dataset: A map-style dataset of at least 2n examples, or a function that builds it in each worker.
        n: The size of the training set, or several sizes.
        k1: Supersamples for each n. The intervals come from the spread between them.
        k2: Runs on each supersample, at least 5. More runs lower the bounds' upward bias.
        loader: The training DataLoader's keyword arguments, with ``batch_size``. ``shuffle`` defaults to True.
        predict: ``predict(module, batch)`` returns each example's predicted label. By default a batch is
            ``(inputs, labels)``, and the prediction is the highest score of ``module(inputs)``.
        loss: ``loss(module, batch)`` returns each example's loss, discrete and in [0, 1]; by default the 0-1 loss.
            With ``loss`` and no ``predict``, there is no ``f_cmi``.
        eval_dataset: The same examples as ``dataset``, in the same order, without its random augmentation.
        every_n_epochs: Also evaluate after every so many epochs, not only at the end.
        seed: Fixes the supersamples, the masks and every run's training.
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
        sizes = n if isinstance(n, Iterable) and not isinstance(n, str) else [n]
        sizes = list(itertools.islice(sizes, MAX_SIZES + 1))
        if len(sizes) > MAX_SIZES:
            raise ValueError(f"`n` lists too many sizes. Give at most {MAX_SIZES}.")
        self._sizes = sorted({count_setting("n", size) for size in sizes})
        if not self._sizes:
            raise ValueError("`n` is empty. Give at least one size of the training set.")
        self._k1, self._k2 = count_setting("k1", k1), count_setting("k2", k2)
        check_runs(self._k2)
        self._plan = {str(size): {"k1": self._k1, "k2": self._k2} for size in self._sizes}
        check_plan(self._plan)
        if isinstance(module, torch.nn.Module) or not callable(module):
            raise TypeError(
                "`module` must build a new module for each run. Pass the class, or functools.partial(Class, ...), "
                "not an instance."
            )
        if not (isinstance(trainer, Mapping) or callable(trainer)):
            raise TypeError(
                "`trainer` must be a dict of the Trainer's arguments, or a function that builds a Trainer."
            )
        if (whole_seed := seed_setting(seed)) is None or not 0 <= whole_seed < 2**32:
            raise ValueError(f"`seed` is {seed!r}. Set it to a whole number from 0 to 2**32 - 1.")
        self._design = Design(
            module=module,
            trainer=trainer,
            dataset=dataset,
            eval_dataset=eval_dataset,
            loader=_loader_arguments(loader),
            predict=predict,
            loss=loss,
            every_n_epochs=None
            if every_n_epochs is None
            else count_setting("every_n_epochs", every_n_epochs),
            seed=whole_seed,
        )

    def run(
        self,
        folder: str | os.PathLike[str],
        *,
        executor: Executor | None = None,
        max_workers: int | None = None,
    ) -> Report:
        """Train the runs that ``folder`` lacks, write its curves for TensorBoard, and return its report.

        Args:
            folder: Where each run is stored as it finishes. It may hold an earlier start of the same study, also
                with other n, k1 or k2.
            executor: Any ``concurrent.futures`` executor. It is not shut down.
            max_workers: Without ``executor``, the number of local processes; 0 trains in this process. By default
                one per core up to 8, or one if there is a GPU.

        Raises:
            RuntimeError: If runs failed, after all others have finished and been stored.
        """
        store = Folder(folder)
        with _executor(executor, max_workers) as engine:
            manifest = self._open(
                store, engine.submit(rehearse, self._design, self._sizes).result()
            )
            keys = [
                RunKey(n, i, j)
                for i in range(self._k1)
                for j in range(self._k2)
                for n in self._sizes
            ]
            missing = _missing(store, manifest, keys)
            failures = []
            with (
                tqdm(
                    total=len(keys),
                    initial=len(keys) - len(missing),
                    desc="Study",
                    unit="run",
                    smoothing=0,
                ) as bar,
                contextlib.closing(self._finished(engine, missing)) as finished,
            ):
                for key, future in finished:
                    try:
                        run = future.result()
                    except (
                        Exception,
                        SystemExit,
                    ) as error:  # Lightning exits when a worker is sent SIGTERM
                        store.write_failure(key, "".join(traceback.format_exception(error)))
                        failures.append(f"{key}: {type(error).__name__}: {error}")
                        bar.set_postfix(failed=len(failures))
                    else:
                        store.write_run(manifest, key, run)
                    bar.update()
        if failures:
            raise RuntimeError(
                f"{len(failures)} of {len(keys)} runs failed; all others are stored. Start the study again to retry "
                f"only these. Their tracebacks are in {store.path / 'failures'}.{_listed(sorted(failures))}"
            )
        report = read_report(store.path)
        write_curves(report.rows, report.notes, store.path / "tensorboard")
        return report

    def _open(self, store: Folder, settings: dict[str, Any]) -> Manifest:
        manifest = Manifest.new(self._plan, settings)
        if store.has_runs():
            stored = store.read_manifest()
            if changed := differences(stored.settings, settings):
                raise ValueError(
                    f"{store.path} holds runs made with other settings:{_listed(changed)}\nUse another folder, or "
                    "restore the settings. If a change cannot alter any result, enter the new value in "
                    f"{store.manifest}."
                )
            manifest = replace(stored, plan=stored.plan | self._plan)
            check_plan(manifest.plan)
        store.write_manifest(manifest)
        return manifest

    def _finished(
        self, engine: Executor, keys: list[RunKey]
    ) -> Generator[tuple[RunKey, Future[Run]], None, None]:
        """Yield each run as it ends. Runs that have not started are withdrawn if the caller stops listening."""
        pending: dict[Future[Run], RunKey] = {}
        try:
            for key in keys:
                try:
                    future = engine.submit(train, self._design, key)
                except Exception as error:  # a broken executor may still hold finished runs
                    future = Future()
                    future.set_exception(error)
                if future.done():
                    yield key, future
                else:
                    pending[future] = key
            for future in as_completed(list(pending)):
                yield pending.pop(future), future
        finally:
            for future in pending:
                future.cancel()


def _missing(store: Folder, manifest: Manifest, keys: list[RunKey]) -> list[RunKey]:
    sound = set()
    for key, run in store.read_runs(manifest, keys):
        if isinstance(run, Run):
            sound.add(key)
        else:
            print(f"{run} It is trained again.", file=sys.stderr)
    return [key for key in keys if key not in sound]


def _loader_arguments(loader: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(loader, Mapping) or "batch_size" not in loader:
        raise TypeError(
            '`loader` must be a dict of the DataLoader\'s arguments, such as {"batch_size": 128}.'
        )
    if fixed := [
        name for name in ("dataset", "sampler", "batch_sampler", "generator") if name in loader
    ]:
        raise ValueError(
            f"`loader` cannot set {fixed[0]}: the study draws each run's examples and their order."
        )
    return {**loader, "batch_size": count_setting("batch_size", loader["batch_size"])}


def _executor(
    executor: Executor | None, max_workers: int | None
) -> contextlib.AbstractContextManager[Executor]:
    if executor is not None and max_workers is not None:
        raise ValueError(
            "`max_workers` sizes the default executor. Give it or `executor`, not both."
        )
    if executor is not None:
        return contextlib.nullcontext(executor)
    if max_workers == 0:
        return InProcess()
    return LocalProcesses(
        default_workers() if max_workers is None else count_setting("max_workers", max_workers)
    )


def _listed(lines: list[str]) -> str:
    rest = [f"and {len(lines) - SHOWN_LINES} more"] if len(lines) > SHOWN_LINES else []
    return "".join(f"\n  {line}" for line in lines[:SHOWN_LINES] + rest)
