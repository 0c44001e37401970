"""Run a function in two gloo processes on loopback. They are forked, which saves importing torch again."""

import datetime
import os
import sys

import torch
import torch.distributed as dist


def in_two_processes(function, folder):
    """What ``function(rank)`` returns on each rank: tensors and plain values."""
    torch.multiprocessing.start_processes(_run, (function, folder), nprocs=2, start_method="fork")
    return [torch.load(folder / f"rank-{rank}.pt", weights_only=True) for rank in range(2)]


def _run(rank, function, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(minutes=2))
    torch.save(function(rank), folder / f"rank-{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
