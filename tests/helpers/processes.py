"""Runs a function in other processes. They are forked, which saves importing torch again."""

import datetime
import multiprocessing
import os
import sys
from contextlib import contextmanager

import torch
import torch.distributed as dist

#: The network interface on which the ranks talk to each other.
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@contextmanager
def running(function, *arguments):
    """A process that calls the function. It is killed at the end of the block, if it still runs."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def in_two_processes(function, folder):
    """Call ``function(rank)`` on two gloo ranks on loopback, and return the two results.

    The results pass through files in ``folder``, and may hold only tensors and plain values.
    """
    torch.multiprocessing.start_processes(_run, (function, folder), nprocs=2, start_method="fork")
    return [torch.load(folder / f"rank-{rank}.pt", weights_only=True) for rank in range(2)]


def _run(rank, function, folder):
    """One rank's part: join the process group, call the function, and save its result."""
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(minutes=2)
    )
    torch.save(function(rank), folder / f"rank-{rank}.pt")
    if dist.is_initialized():  # the function may have left the group, to go on alone
        dist.barrier()
        dist.destroy_process_group()
