"""Estimates the losses, the gap and the bounds from the stored runs of one size n.

`read_report` calls `estimate` for each n, and the rows that it yields are those of the `Report`.
The formulas are in `functional`.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_cmi.functional._intervals import student_reach
from lightning_cmi.functional._supersample import pair_means
from lightning_cmi.functional._supersample_formulas import bounds_by_supersample
from lightning_cmi.study._live import pooled_bounds
from lightning_cmi.study._store import Run

#: One estimate, with an entry for each of `COLUMNS`. `Report` says what they mean.
Row = dict[str, Any]
COLUMNS = ("n", "epoch", "final", "k1", "k2", "key", "value", "low", "high", "floor")


class _Value(NamedTuple):
    """The last five entries of a row."""

    key: str
    value: float
    low: float | None = None
    high: float | None = None
    floor: float | None = None


def estimate(n: int, block: list[list[Run]], lam: float | None) -> Iterator[Row]:
    """Yield the rows of each epoch at which all runs were evaluated, then of the final models.

    Args:
        n: The size of the training set.
        block: For each of k1 supersamples, its k2 runs.
        lam: λ for the variance and sharpness bounds, or None to leave them out.
    """
    runs = [run for repeats in block for run in repeats]
    k1 = len(block)
    k2 = len(block[0])
    last_epochs = {int(run.epochs[-1]) for run in runs}
    final_epoch = last_epochs.pop() if len(last_epochs) == 1 else None
    shared_epochs = set.intersection(*(set(run.epochs[:-1].tolist()) for run in runs))

    def rows(epoch: int | None, evaluations: list[int], *, is_final: bool) -> Iterator[Row]:
        for value in _values(runs, evaluations, (k1, k2), lam):
            yield {"n": n, "epoch": epoch, "final": is_final, "k1": k1, "k2": k2} | value._asdict()

    for epoch in sorted(shared_epochs - {final_epoch}):
        evaluations = [run.epochs.tolist().index(epoch) for run in runs]
        yield from rows(epoch, evaluations, is_final=False)
    yield from rows(final_epoch, [-1] * len(runs), is_final=True)


def _values(
    runs: list[Run], evaluations: list[int], k1_k2: tuple[int, int], lam: float | None
) -> list[_Value]:
    """Every key's value, from k1 × k2 runs and the index of one evaluation of each."""

    def stack(per_run: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(per_run)).unflatten(0, k1_k2)

    chosen = list(zip(runs, evaluations, strict=True))
    masks = stack([run.mask for run in runs])
    losses = stack([run.losses[index] for run, index in chosen])
    labels = [run.predictions[index] for run, index in chosen if run.predictions is not None]
    values = _supersample_values(masks, losses, stack(labels) if labels else None, lam)
    live_states = [run.live[index] for run, index in chosen if run.live]
    return values + [_Value(*bound) for bound in pooled_bounds(live_states)]


def _supersample_values(
    masks: Tensor, losses: Tensor, predictions: Tensor | None, lam: float | None
) -> list[_Value]:
    """The two losses, the gap, and each supersample bound with its floor.

    A bound's floor is what it reads with the masks permuted, where there is nothing to find.

    Args:
        masks: (k1, k2, n), the column of each pair that each run trained on.
        losses: (k1, k2, n, 2).
        predictions: The predicted labels, (k1, k2, n, 2), if the runs have them.
        lam: λ for the variance and sharpness bounds, or None to leave them out.
    """
    means, levels = pair_means(masks, losses, predictions, lam=lam)
    floors = bounds_by_supersample(*pair_means(masks, losses, predictions, permute=True), lam)
    train = means["train_loss"]  # (k1,)
    held_out = means["held_out_loss"]  # (k1,)
    values = [
        _with_interval("train_loss", train, least=0, most=1),
        _with_interval("held_out_loss", held_out, least=0, most=1),
        _with_interval("gap", held_out - train, least=-1, most=1),
    ]
    for key, bounds in bounds_by_supersample(means, levels, lam).items():
        value = _with_interval(key, bounds, least=0, most=math.inf)
        values.append(value._replace(floor=floors[key].mean().item()))
    return values


def _with_interval(key: str, by_supersample: Tensor, *, least: float, most: float) -> _Value:
    """The mean of (k1,) values, with Student's 95% interval, cut to the key's range, if k1 > 1."""
    mean = by_supersample.mean().item()
    if len(by_supersample) == 1:
        return _Value(key, mean)
    reach = float(student_reach(by_supersample))
    return _Value(key, mean, low=max(least, mean - reach), high=min(most, mean + reach))
