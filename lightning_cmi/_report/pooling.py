"""One estimate from several runs."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from lightning_cmi._report.folders import read_experiments
from lightning_cmi._report.runs import (
    Finished,
    Readings,
    by_kind,
    group_runs,
    load_runs,
    unequal_lengths,
)
from lightning_cmi._report.settings import check_one_setting
from lightning_cmi.functional._intervals import standard_error, student_reach
from lightning_cmi.metrics._collection import Reading
from lightning_cmi.metrics._keyed import Key, Sums, interval_keys
from lightning_cmi.metrics._pairs import CMI

#: The key whose values, with ``kl`` averaged over runs that share their pairs, give Theorem 4.2 itself.
PATHWISE = CMI.keys[1]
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
    """Combine runs of one algorithm into one estimate of each bound. Needs SciPy.

    The sums are averaged over runs and pairs before any root is taken. The interval is Student's, on the runs' means,
    so it includes the spread between runs. With few runs it is wide. Runs that share their data and pairs are not
    independent, and count together as one group.

    Args:
        runs: For each run, its ``CMIBound`` or ``LeaveOneOutBound``, that callback's ``state_dict()``, its log
            folder, or the callback's JSON file in that folder. Each kind of callback is pooled on its own. Runs with
            different noise are refused, and any other difference gets a warning. Or, in place of a list, one folder
            or pattern: the runs below it are then grouped by their settings.

    Returns:
        The ``bound/*``, ``pathwise/*`` and ``risk/*`` keys that all runs have, and ``diagnostics/information``. The
        ends of the 95% interval of ``group/name`` are ``group_low/name`` and ``group_high/name``. If every run shares
        its data and pairs with another, ``bound/cmi_per_pair`` is Theorem 4.2 of Haghifam et al. (2020) itself: each
        pair's ``kl`` is averaged over those runs inside that pair's root. That reads low when the runs are few.

        For a folder, one such dict for each setting, under a label such as ``"gradient_noise=0.01"``.
    """
    if isinstance(runs, Mapping) or not isinstance(runs, Iterable | os.PathLike):
        raise TypeError(
            f"`runs` is one {type(runs).__name__}. Pass a list, with one entry for each run, or a folder."
        )
    result: dict[str, Any]
    if isinstance(runs, str | os.PathLike):
        experiments = read_experiments(runs)
        result = {
            x.label: pool([one for fit in x.fits.values() for one in fit]) for x in experiments
        }
        notes: list[str | None] = [f"{x.label}: {note}" for x in experiments for note in x.notes]
    else:
        finished = [one for run in runs for one in load_runs(run)]
        result = pool(finished)
        notes = [note for of_kind in by_kind(finished) for note in check_one_setting(of_kind)]
        notes.append(unequal_lengths(finished))
    for note in dict.fromkeys(filter(None, notes)):
        warnings.warn(note, stacklevel=2)
    return result


def pool(finished: Sequence[Finished]) -> dict[str, float]:
    """The keys of ``pool_runs``, for runs that are taken to be of one setting."""
    pooled = {}
    for groups in map(group_runs, by_kind(finished)):
        for key, found in estimates([[one.readings for one in group] for group in groups]).items():
            low, high = interval_keys(key.name)
            pooled.update({key.name: found.value, low: found.low, high: found.high})
    return pooled


def estimates(groups: Sequence[Sequence[Readings]]) -> dict[Key, Estimate]:
    """Every estimate that all the runs allow. The runs of one group share their pairs."""
    found, runs = {}, [readings for group in groups for readings in group]
    for name, reading in runs[0].items():
        key = reading.key
        if len(runs) == 1:
            found[key] = _of_one_run(reading)
        elif all(name in readings for readings in runs):
            tables = [
                torch.stack([key.values(readings[name].sums) for readings in group])
                for group in groups
            ]
            found[key] = _estimate(key, [x.mean(0) for x in tables], tables[0].mean(1))
    if PATHWISE in found and all(len(group) > 1 for group in groups):
        found[PER_PAIR] = _per_pair(
            [torch.stack([x[PATHWISE.name].sums.kl for x in group]) for group in groups]
        )
    return found


def _per_pair(tables: list[Tensor]) -> Estimate:
    """Theorem 4.2, from a table of ``kl`` (runs, pairs) for each group."""

    def roots(kl: Tensor) -> Tensor:
        return PER_PAIR.values(Sums(kl=kl.clamp_min(0)))

    # The jackknife's pseudo-values give the spread that comes from the noise, and how far few runs read low.
    pseudo = [
        len(kl) * roots(kl.mean(0)).mean()
        - (len(kl) - 1) * roots((kl.sum(0) - kl) / (len(kl) - 1)).mean(1)
        for kl in tables
    ]
    found = _estimate(PER_PAIR, [roots(kl.mean(0)) for kl in tables], pseudo[0])
    shortfall = torch.stack([values.mean() for values in pseudo]).mean() - found.value
    return found._replace(high=found.high + float(shortfall.clamp_min(0)))


def _of_one_run(reading: Reading) -> Estimate:
    key, sums, widening = reading
    return _combined(
        key, key.values(sums).mean(), key.run_error(sums), key.run_ends(sums, widening)
    )


def _estimate(key: Key, groups: list[Tensor], repeats: Tensor) -> Estimate:
    """Several runs show the effect of the noise in their spread.

    ``groups`` has each group's value per pair. ``repeats`` has the first group's value per run.
    """
    means, pairs = torch.stack([group.mean() for group in groups]), torch.cat(groups)
    centre, error = means.mean(), standard_error(pairs)
    reach = (key.independent_ends(pairs) - pairs.mean()).abs()
    if (
        len(groups) > 1
    ):  # a few runs can agree by chance, so never claim more than the pairs alone would allow
        error, reach = error.maximum(standard_error(means)), reach.maximum(student_reach(means))
    else:  # the choice of pairs does not show in the spread between these runs
        error, reach = error.hypot(standard_error(repeats)), reach.hypot(student_reach(repeats))
    return _combined(
        key,
        centre,
        error,
        (centre + reach * reach.new_tensor([-1, 1])).clamp(key.floor, key.ceiling),
    )


def _combined(key: Key, centre: Tensor, error: Tensor, ends: Tensor) -> Estimate:
    """From the mean of a key's values to its number."""
    below, above = key.of_means(torch.stack([centre - error, centre + error]).clamp_min(key.floor))
    return Estimate(
        float(key.of_means(centre)), float(above - below) / 2, *key.of_means(ends).tolist()
    )
