"""Combines several runs into one estimate of each key, with its 95% interval.

`pool_runs` is the public entry. Tables (`columns`) and studies use `estimates` and `pool`.

Each key has one value per pair, and its number is a function of their mean, such as a root. So the
values are averaged over pairs and runs first, and that function is applied last. A *group* is the
runs that share their data and pairs. Only different groups are independent of each other.
"""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from lightning_cmi._report.folders import find_folders, read_experiments
from lightning_cmi._report.runs import (
    Finished,
    Readings,
    by_kind,
    group_runs,
    load_runs,
    unequal_lengths_note,
)
from lightning_cmi._report.settings import check_one_setting
from lightning_cmi.functional._intervals import standard_error, student_reach
from lightning_cmi.metrics._collection import Reading
from lightning_cmi.metrics._keyed import Key, Sums, interval_keys
from lightning_cmi.metrics._pairs import CMI

#: `pathwise/cmi`, the mean over pairs of √(2 kl).
_, PATHWISE, _ = CMI.keys
#: The same with each pair's `kl` averaged over a group's runs, which is Theorem 4.2 itself.
PER_PAIR = replace(PATHWISE, name="bound/cmi_per_pair", label="Theorem 4.2, {}", row=7)


class Estimate(NamedTuple):
    """A value, its standard error, and the ends of its 95% interval."""

    value: float
    error: float
    low: float
    high: float


@overload
def pool_runs(runs: str | os.PathLike[str]) -> dict[str, dict[str, float]]: ...
@overload
def pool_runs(runs: Iterable[Any]) -> dict[str, float]: ...
def pool_runs(runs: Any) -> dict[str, Any]:
    r"""Combine several runs of one training method into one estimate of each bound.

    Each run of :class:`~lightning_cmi.CMIBound` or :class:`~lightning_cmi.LeaveOneOutBound` gives
    an estimate, whose interval cannot show how much the result varies with the starting weights
    and the course of the training. Pool three runs or more for a number in a paper.

    Most bounds are the root of a mean, so a plain mean of the runs' values would read low. This
    function averages the sums behind them over all runs and pairs first, and takes the root last:

    .. math::
        \text{bound/cmi} = \sqrt{2 \cdot \mathrm{mean}(\mathrm{kl})}

    The 95% interval is Student's, on the runs' means, so it is wide if the runs are few. It is
    never narrower than the interval of all their pairs together. Runs that share their data and
    pairs are not independent, and count together as one. Certificates are never pooled, since each
    holds for one run's weights. :doc:`/pooling` is the guide. The function needs SciPy, which the
    ``cli`` extra installs.

    Args:
        runs: A list with one entry for each run: its ``CMIBound`` or ``LeaveOneOutBound``, that
            callback's ``state_dict()``, its log folder, or the callback's JSON file in that folder.
            Each kind of callback is pooled on its own. In place of a list, ``runs`` can be one
            folder or glob pattern. The runs below it are then sorted by their settings, and those
            without a finished ``CMIBound`` or ``LeaveOneOutBound`` are left out with a warning.

    Returns:
        For a list, one dict with the ``bound/*``, ``pathwise/*`` and ``risk/*`` keys that all runs
        have, and ``diagnostics/information``. The 95% interval of a key such as ``bound/cmi`` goes
        from ``bound_low/cmi`` to ``bound_high/cmi``. If a run diverged, every value is NaN.

        If every run shares its data and pairs with another, the dict also has
        ``bound/cmi_per_pair``. That is Theorem 4.2 of Haghifam et al. (2020) itself: each pair's
        ``kl`` is averaged over those runs inside that pair's root. It reads low if they are few.

        For a folder or a pattern, a dict that holds one such dict for each setting, under a label
        such as ``"gradient_noise=0.01"``.

    Raises:
        ValueError: If the listed runs differ in their noise, the size of their training set or the
            callback's settings, if a run is given twice, or if a run has only a certificate. Any
            other difference between listed runs gets a warning.
        TypeError: If ``runs`` is a single callback or state, and not a list.
        FileNotFoundError: If no finished run is in or below the folder.
        UnsupportedSetupError: If a callback refused its run.

    Example:
        With one log folder for each seed below ``lightning_logs``::

            pooled = pool_runs([f"lightning_logs/version_{seed}" for seed in range(3)])
            print(pooled["bound/tv"], pooled["bound_low/tv"], pooled["bound_high/tv"])
    """
    if isinstance(runs, Mapping) or not isinstance(runs, Iterable | os.PathLike):
        raise TypeError(
            f"`runs` is one {type(runs).__name__}. Pass a list, with one entry for each run, or a "
            "folder."
        )
    result: dict[str, Any] = {}
    notes = []
    if isinstance(runs, str | os.PathLike):
        for experiment in read_experiments(runs):
            finished = [one for fit in experiment.fits.values() for one in fit]
            result[experiment.label] = pool(finished)
            notes += [f"{experiment.label}: {note}" for note in experiment.notes]
        folders = find_folders(runs)
        notes += folders.only_certified_notes()
        if folders.stateless:
            listed = ", ".join(map(str, folders.stateless))
            notes.append(f"Left out, as fits that had no callback or have not finished: {listed}")
    else:
        finished = [one for run in runs for one in load_runs(run)]
        result = pool(finished)
        for of_kind in by_kind(finished):
            notes += check_one_setting(of_kind)
        if note := unequal_lengths_note(finished):
            notes.append(note)
    for note in dict.fromkeys(notes):
        warnings.warn(note, stacklevel=2)
    return result


def pool(finished: Sequence[Finished]) -> dict[str, float]:
    """Return the keys of `pool_runs`, for runs that are taken to be of one setting."""
    pooled = {}
    for of_kind in by_kind(finished):
        groups = [[one.readings for one in group] for group in group_runs(of_kind)]
        for key, estimate in estimates(groups).items():
            low_key, high_key = interval_keys(key.name)
            pooled[key.name] = estimate.value
            pooled[low_key] = estimate.low
            pooled[high_key] = estimate.high
    return pooled


def estimates(groups: Sequence[Sequence[Readings]]) -> dict[Key, Estimate]:
    """Estimate every key that all runs have. `groups` holds each run's readings, by group."""
    runs = [readings for group in groups for readings in group]
    if len(runs) == 1:
        return {reading.key: _of_one_run(reading) for reading in runs[0].values()}

    found = {}
    for name, reading in runs[0].items():
        if not all(name in readings for readings in runs):
            continue
        key = reading.key
        tables = [  # each (runs in the group, pairs)
            torch.stack([key.values(readings[name].sums) for readings in group]) for group in groups
        ]
        pair_values = [table.mean(dim=0) for table in tables]
        found[key] = _of_several_runs(key, pair_values, run_values=tables[0].mean(dim=1))
    if PATHWISE in found and all(len(group) > 1 for group in groups):
        kl_tables = [
            torch.stack([readings[PATHWISE.name].sums.kl for readings in group]) for group in groups
        ]
        found[PER_PAIR] = _per_pair(kl_tables)
    return found


def _of_one_run(reading: Reading) -> Estimate:
    """The value and the interval that the run itself logged."""
    key, sums = reading.key, reading.sums
    return _from_mean(
        key,
        mean=key.values(sums).mean(),
        error=key.run_error(sums),
        ends=key.run_ends(sums, reading.widening),
    )


def _of_several_runs(key: Key, pair_values: list[Tensor], run_values: Tensor) -> Estimate:
    """The estimate from several runs, whose spread shows the effect of the noise.

    Args:
        key: What is estimated.
        pair_values: For each group, each pair's value over the group's runs: (pairs,).
        run_values: Each run's value over the pairs: (runs,). It is used if there is only one group.
    """
    group_means = torch.stack([values.mean() for values in pair_values])  # (groups,)
    all_pairs = torch.cat(pair_values)  # (pairs of all groups,)
    error = standard_error(all_pairs)
    # How far the interval reaches below and above the mean: (2,).
    reach = (key.independent_ends(all_pairs) - all_pairs.mean()).abs()
    if len(group_means) > 1:
        # A few groups can agree by chance, so never claim more than the pairs alone would allow.
        error = error.maximum(standard_error(group_means))
        reach = reach.maximum(student_reach(group_means))
    else:
        # The choice of pairs does not show in the spread between these runs, so the two add up.
        error = error.hypot(standard_error(run_values))
        reach = reach.hypot(student_reach(run_values))
    mean = group_means.mean()
    ends = mean + reach * reach.new_tensor([-1, 1])
    return _from_mean(key, mean=mean, error=error, ends=ends.clamp(key.floor, key.ceiling))


def _per_pair(kl_tables: list[Tensor]) -> Estimate:
    """Estimate Theorem 4.2 from each group's `kl`, of shape (runs in the group, pairs).

    The root of a mean over few runs reads low. The jackknife estimates by how much, and the upper
    end of the interval is raised by that. It also gives the spread that comes from the noise.
    """
    pseudo_values = [_jackknife(kl) for kl in kl_tables]
    pair_values = [_roots(kl.mean(dim=0)) for kl in kl_tables]
    estimate = _of_several_runs(PER_PAIR, pair_values, run_values=pseudo_values[0])
    corrected = torch.stack([values.mean() for values in pseudo_values]).mean()
    shortfall = (corrected - estimate.value).clamp_min(0)
    return estimate._replace(high=estimate.high + float(shortfall))


def _jackknife(kl: Tensor) -> Tensor:
    """The jackknife's pseudo-values of Theorem 4.2, (runs,), from `kl` of shape (runs, pairs)."""
    runs = len(kl)
    with_all = _roots(kl.mean(dim=0)).mean()
    kl_of_others = (kl.sum(dim=0) - kl) / (runs - 1)  # (runs, pairs)
    without_each = _roots(kl_of_others).mean(dim=1)  # (runs,)
    return runs * with_all - (runs - 1) * without_each


def _roots(kl: Tensor) -> Tensor:
    """√(2 kl) of each entry. Rounding can leave a difference of sums just below 0."""
    return PER_PAIR.values(Sums(kl=kl.clamp_min(0)))


def _from_mean(key: Key, *, mean: Tensor, error: Tensor, ends: Tensor) -> Estimate:
    """Turn an estimate of the mean of a key's values into an estimate of the key's number.

    `mean` and its standard `error` are scalars. `ends`, of shape (2,), is the mean's 95% interval.
    """
    one_error_away = torch.stack([mean - error, mean + error]).clamp_min(key.floor)
    below, above = key.of_means(one_error_away)
    low, high = key.of_means(ends).tolist()
    return Estimate(float(key.of_means(mean)), float(above - below) / 2, low, high)
