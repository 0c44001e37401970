"""The two executors that `Study.run` uses when it is given none.

`LocalProcesses` is the default, and `InProcess` is for `max_workers=0`. Both are built from the
executors of the standard library.
"""

import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

#: Each worker holds its own torch and its own data, so more of them can exhaust the memory.
_MOST_DEFAULT_WORKERS = 8
_MAKE_IMPORTABLE = (
    "Define the module's class and each function at the top level of a file (functools.partial "
    "instead of lambda), or train in this process with `max_workers=0`."
)


def default_workers() -> int:
    """Return the default number of workers: one if they would share a GPU, else one per core."""
    if torch.accelerator.is_available():
        return 1
    if hasattr(os, "sched_getaffinity"):  # It counts only the cores that this process may use.
        return min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_WORKERS)
    return min(os.cpu_count() or 1, _MOST_DEFAULT_WORKERS)


class InProcess(Executor):
    """An executor that runs each job at once, in the calling thread."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run the job, and return a finished future with its result or its exception."""
        future: Future[Any] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class LocalProcesses(ThreadPoolExecutor):
    """An executor of worker processes, in which a process that dies fails only its own job.

    When one process of a `ProcessPoolExecutor` dies, all the pool's jobs fail. So each thread here
    drives a pool of one process, and replaces that pool if the process dies.
    """

    def __init__(self, max_workers: int) -> None:
        super().__init__(max_workers)
        self._pool_by_thread: dict[int, ProcessPoolExecutor] = {}

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue the job for the next free worker."""
        return super().submit(self._run_in_worker, (fn, args, kwargs))

    # `Executor.shutdown` takes `wait` by position.
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:  # noqa: FBT001, FBT002
        """End the threads, and then their processes."""
        super().shutdown(wait=wait, cancel_futures=cancel_futures)
        for pool in list(self._pool_by_thread.values()):
            pool.shutdown(wait=wait)

    def _run_in_worker(self, job: tuple[Any, ...]) -> Any:
        """Run a (function, args, kwargs) in this thread's process, and wait for its result."""
        # If multiprocessing pickled the job, torch would move the user's tensors into shared
        # memory, which containers keep small.
        try:
            message = pickle.dumps(job)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"The study cannot be sent to a worker process: {error}. {_MAKE_IMPORTABLE}"
            ) from error
        thread = threading.get_ident()
        if thread not in self._pool_by_thread:
            self._pool_by_thread[thread] = ProcessPoolExecutor(
                max_workers=1,
                mp_context=multiprocessing.get_context("spawn"),
                initializer=_exit_with_parent,
            )
        try:
            return self._pool_by_thread[thread].submit(_run_pickled, message).result()
        except BrokenProcessPool:
            del self._pool_by_thread[thread]
            raise RuntimeError(
                "The worker process died. If memory ran out, lower `max_workers`. If it died on "
                'starting, put the script\'s call of `run` under `if __name__ == "__main__":`.'
            ) from None


def _run_pickled(message: bytes) -> Any:
    """In a worker, run the job that its parent process pickled a moment ago."""
    try:
        fn, args, kwargs = pickle.loads(message)
    except (AttributeError, ImportError) as error:
        raise TypeError(
            f"A worker process cannot import a part of the study: {error}. {_MAKE_IMPORTABLE}"
        ) from error
    return fn(*args, **kwargs)


def _exit_with_parent() -> None:
    """In a worker, start a thread that ends the process when its parent ends.

    A worker whose study was killed would otherwise wait for ever, holding its memory.
    """

    def wait_and_exit() -> None:
        parent = multiprocessing.parent_process()
        if parent is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()
