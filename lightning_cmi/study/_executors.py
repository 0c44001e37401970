"""The two executors that a study uses when it is given none, built from those of the standard library."""

import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

REMEDY = (
    "Define the module's class and each function at the top level of a file (functools.partial instead of lambda), "
    "or train in this process with `max_workers=0`."
)


def default_workers() -> int:
    """One worker where runs would share a GPU, else one per core, up to 8 since each holds its own torch and data."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return 1 if torch.accelerator.is_available() else min(cores, 8)


class InProcess(Executor):
    """Runs each job at once, in the calling thread."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class LocalProcesses(ThreadPoolExecutor):
    """Worker processes that fail one at a time.

    When one process of a `ProcessPoolExecutor` dies, all its jobs fail. So each thread here drives a pool of one
    process, and replaces it if it dies.
    """

    def __init__(self, max_workers: int) -> None:
        super().__init__(max_workers)
        self._pools: dict[int, ProcessPoolExecutor] = {}

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._in_own_process, (fn, args, kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        for pool in list(self._pools.values()):
            pool.shutdown(wait)

    def _in_own_process(self, job: tuple[Any, ...]) -> Any:
        # Left to multiprocessing, torch would move the user's tensors into shared memory, which containers keep small.
        try:
            message = pickle.dumps(job)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"The study cannot be sent to a worker process: {error}. {REMEDY}"
            ) from error
        thread = threading.get_ident()
        if thread not in self._pools:
            self._pools[thread] = ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn"), _exit_with_parent
            )
        try:
            return self._pools[thread].submit(_call, message).result()
        except BrokenProcessPool:
            del self._pools[thread]
            raise RuntimeError(
                "The worker process died. If memory ran out, lower `max_workers`. If it died on starting, put the "
                'script\'s call of `run` under `if __name__ == "__main__":`.'
            ) from None


def _call(message: bytes) -> Any:
    try:
        fn, args, kwargs = pickle.loads(message)  # written a moment ago by this process's parent
    except (AttributeError, ImportError) as error:
        raise TypeError(
            f"A worker process cannot import a part of the study: {error}. {REMEDY}"
        ) from error
    return fn(*args, **kwargs)


def _exit_with_parent() -> None:
    """A worker whose study was killed would otherwise wait for ever, holding its memory."""

    def watch() -> None:
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
