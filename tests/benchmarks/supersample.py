"""Time and memory of all supersample bounds: `python -m tests.benchmarks.supersample`.

The targets at k1 × k2 = 5 × 40 are under 5 seconds and 1 GB for n = 20,000, and at most twelve
times as much for ten times that n. Each size runs in a process of its own, whose peak memory
includes torch and the input.
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from lightning_cmi.functional._supersample import supersample_bounds

K1, K2 = 5, 40


def measure(n):
    """The seconds of the faster of two tries with n pairs, and the process's peak memory in GB."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    masks = torch.randint(2, (K1, K2, n))
    predictions = torch.randint(10, (K1, K2, n, 2))
    losses = (predictions != 0).float()
    seconds = []
    for _ in range(2):
        start = time.process_time()
        supersample_bounds(masks, losses, predictions, lam=0.5)
        seconds.append(time.process_time() - start)
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts in KiB
    return min(seconds), peak_kib * 1024 / 1e9


if __name__ == "__main__":
    results = []
    for n in (20_000, 200_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(measure, n).result())
        print(f"n = {n:7,}: {results[-1][0]:5.2f} s of one core, peak {results[-1][1]:.2f} GB")
    (seconds, memory), (more_seconds, more_memory) = results
    print(
        f"ten times n: {more_seconds / seconds:.1f} times the time, "
        f"{more_memory / memory:.1f} times the memory"
    )
