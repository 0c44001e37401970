"""From the runs of one n at one epoch to the rows of a report."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lightning_cmi.functional._intervals import student_reach
from lightning_cmi.functional._supersample import pair_means
from lightning_cmi.functional._supersample_formulas import bounds_by_supersample
from lightning_cmi.study._live import pooled_bounds
from lightning_cmi.study._store import Run

Row = dict[str, Any]
COLUMNS = ("n", "epoch", "final", "k1", "k2", "key", "value", "low", "high", "floor")


def estimate(n: int, block: list[list[Run]], lam: float | None) -> Iterator[Row]:
    """Yield the rows for k1 lists of k2 runs: at each epoch that all runs were evaluated, then for the final models."""
    runs = [run for repeats in block for run in repeats]
    last = {int(run.epochs[-1]) for run in runs}
    end = last.pop() if len(last) == 1 else None
    shared = set.intersection(*(set(run.epochs[:-1].tolist()) for run in runs)) - {end}
    moments = [
        (epoch, [run.epochs.tolist().index(epoch) for run in runs]) for epoch in sorted(shared)
    ]
    k1, k2 = len(block), len(block[0])

    def stack(arrays: list[Any]) -> torch.Tensor:
        return torch.from_numpy(np.stack(arrays)).unflatten(0, (k1, k2))

    masks = stack([run.mask for run in runs])
    for epoch, positions in [*moments, (end, [-1] * len(runs))]:
        at = list(zip(runs, positions, strict=True))
        losses = stack([run.losses[i] for run, i in at])
        labels = [run.predictions[i] for run, i in at if run.predictions is not None]
        values = _supersample_values(masks, losses, stack(labels) if labels else None, lam)
        values += [
            (*live, None) for live in pooled_bounds([run.live[i] for run, i in at if run.live])
        ]
        for value in values:
            yield dict(zip(COLUMNS, (n, epoch, positions[0] == -1, k1, k2, *value), strict=True))


def _supersample_values(
    masks: torch.Tensor, losses: torch.Tensor, predictions: torch.Tensor | None, lam: float | None
) -> list[tuple[Any, ...]]:
    means, levels = pair_means(masks, losses, predictions, lam=lam)
    floors = bounds_by_supersample(*pair_means(masks, losses, predictions, permute=True), lam)
    train, held_out = means["train_loss"], means["held_out_loss"]
    return [
        ("train_loss", *_interval(train, 0, 1), None),
        ("held_out_loss", *_interval(held_out, 0, 1), None),
        ("gap", *_interval(held_out - train, -1, 1), None),
        *(
            (key, *_interval(values, 0, math.inf), floors[key].mean().item())
            for key, values in bounds_by_supersample(means, levels, lam).items()
        ),
    ]


def _interval(
    values: torch.Tensor, least: float, most: float
) -> tuple[float, float | None, float | None]:
    """The mean over supersamples, and Student's 95% interval for it if there are at least two."""
    mean = values.mean().item()
    if len(values) == 1:
        return mean, None, None
    half = float(student_reach(values))
    return mean, max(least, mean - half), min(most, mean + half)
