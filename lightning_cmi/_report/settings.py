"""Compares the settings of runs, and makes a short label for each setting.

A run's settings are a flat dict of what its callback recorded: the optimizer's arguments, the
batch size, the hyperparameters, and so on. `folders` uses them to sort runs into experiments, and
`pool_runs` to check that a list of runs is of one experiment.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from typing import Any

from lightning_cmi._base.run import NOISE_LEVELS, Run
from lightning_cmi._report.runs import Finished

Settings = Mapping[str, Any]
#: The setting that a run has in place of those of its training, if its release stored none.
UNKNOWN = "settings unknown"
UNKNOWN_NOTE = (
    "The settings of runs from an earlier release are unknown. Check that all are of one setting."
)
MEAN_NOISE = "mean_noise"
#: Means over a run's updates. They tell schedules from each other.
_MEANS = (MEAN_NOISE, "mean_lr")
#: The means are compared to this many significant digits, so that rounding makes no difference.
_MEAN_DIGITS = 5
#: Settings that follow from others.
_DERIVED = ("parameters", "layers", "sampler", *_MEANS)
#: Settings that only limit a run's length. Runs of unequal length get a note of their own.
_LENGTHS = ("max_epochs", "max_steps")


class _Rank(IntEnum):
    """How well a setting suits a label. The best comes first."""

    #: A noise level that all runs have.
    SHARED_NOISE = 0
    #: Another setting of the training that all runs have, or a noise level that only some have.
    DIRECT = 1
    #: An argument of the module or the DataModule, which often repeats one of the above.
    HYPERPARAMETER = 2
    #: A setting that only some runs have, such as an argument of one of two optimizers.
    OF_SOME_RUNS = 3
    #: A setting that follows from others.
    DERIVED = 4


def training_settings(run: Run) -> dict[str, Any]:
    """Return the settings of a run's training and of its callback."""
    settings = dict(run.training or {UNKNOWN: True})
    settings["examples"] = run.sizes[0]
    settings |= run.settings
    for name in _MEANS:
        if isinstance(settings.get(name), float):
            settings[name] = float(f"{settings[name]:.{_MEAN_DIGITS}g}")
    return settings


def settings_of(fit: Sequence[Finished]) -> dict[str, Any]:
    """Return the settings of one fit, given the run of each of its callbacks."""
    first, *others = fit
    settings = training_settings(first.run)
    for one in others:
        for name, value in one.run.settings.items():
            settings[f"{one.kind.kind}.{name}"] = value
    settings["callbacks"] = "+".join(one.kind.kind or "CMIBound" for one in fit)
    return settings


def without(settings: Settings, ignore: Collection[str]) -> Settings:
    """Return the settings that are not ignored. "lr" also ignores "hparams.lr", "datamodule.lr"."""
    kept = {}
    for name, value in settings.items():
        _, _, short_name = name.partition(".")
        if name not in ignore and short_name not in ignore:
            kept[name] = value
    return kept


def check_one_setting(runs: Sequence[Finished]) -> list[str]:
    """Check that runs of one kind of callback are of one setting.

    Returns:
        A note if some settings are unknown, and a note if they differ other than in the noise.

    Raises:
        ValueError: If the runs differ in their noise.
    """
    known = [one for one in runs if one.run.training]
    without_lengths = [
        {name: value for name, value in settings_of([one]).items() if name not in _LENGTHS}
        for one in known
    ]
    settings = comparable(without_lengths, [one.run.updates for one in known])
    names = differing_names(settings)
    if noise_name := next(filter(is_noise, names), None):
        parts = partition(settings, [noise_name])
        levels = ", ".join(label(settings[part[0]], [noise_name]) for part in parts)
        raise ValueError(
            f"The runs differ in their noise: {levels}. Pool each level on its own, or give "
            "`pool_runs` their parent folder in place of a list."
        )
    notes = []
    if len(runs) > 1 and len(known) < len(runs):
        notes.append(UNKNOWN_NOTE)
    if names:
        listed = ", ".join(f"`{name}`" for name in distinguishing_names(settings))
        notes.append(f"The runs differ in {listed}. Pool only runs of one algorithm.")
    return notes


def is_noise(name: str) -> bool:
    """Whether a setting is a noise level. A parameter group's own has a name like "beta[1]"."""
    base_name, _, _ = name.partition("[")
    return base_name in (*NOISE_LEVELS, MEAN_NOISE)


def comparable(settings: Sequence[Settings], updates: Sequence[int]) -> list[Settings]:
    """Drop the means over updates where they differ only because the runs differ in length.

    Under one schedule, a run that stops earlier has another mean noise. That is no other setting.

    Args:
        settings: Each run's settings.
        updates: Each run's number of updates.
    """
    result = list(settings)
    other_names = [name for name in differing_names(settings) if name not in _MEANS]
    for part in partition(settings, other_names):
        lengths = {updates[index] for index in part}
        with_length = [{**settings[index], "updates": updates[index]} for index in part]
        lengths_and_means = partition(with_length, [*_MEANS, "updates"])
        length_decides_means = len(lengths_and_means) == len(lengths)
        if len(lengths) > 1 and length_decides_means:
            for index in part:
                result[index] = {
                    name: value for name, value in settings[index].items() if name not in _MEANS
                }
    return result


def differing_names(settings: Sequence[Settings]) -> list[str]:
    """Return the names of the settings in which not all runs are equal."""
    names = dict.fromkeys(name for one in settings for name in one)
    return [name for name in names if len(partition(settings, [name])) > 1]


def partition(settings: Sequence[Settings], names: Collection[str]) -> list[list[int]]:
    """Split runs into parts that are equal in the named settings, as lists of their indices."""
    parts = defaultdict(list)
    for index, one in enumerate(settings):
        # As JSON, NaN equals NaN, and a list can be the key of a dict.
        values = json.dumps([one.get(name) for name in names], default=str)
        parts[values].append(index)
    return list(parts.values())


def distinguishing_names(settings: Sequence[Settings]) -> list[str]:
    """Return a few names of settings that tell these runs from each other.

    Each differing setting that was set directly is among them. Any other is added only if it
    separates runs that the names before it do not.
    """
    known = [one for one in settings if UNKNOWN not in one]
    unknown = [one for one in settings if UNKNOWN in one]
    chosen: list[str] = []
    for among in (known, unknown):
        ranks = {name: _rank(name, known) for name in differing_names(among)}
        for name in sorted(ranks, key=ranks.__getitem__):
            is_direct = ranks[name] <= _Rank.DIRECT
            separates_more = len(partition(among, [*chosen, name])) > len(partition(among, chosen))
            if name not in chosen and (is_direct or separates_more):
                chosen.append(name)
    if known and unknown:
        chosen.append(UNKNOWN)
    return chosen


def _rank(name: str, known: Sequence[Settings]) -> _Rank:
    """How well this setting suits a label, among the runs whose settings are known."""
    if name in _DERIVED:
        return _Rank.DERIVED
    if name.startswith(("hparams.", "datamodule.")):
        return _Rank.HYPERPARAMETER
    is_shared = all(name in one for one in known)
    if is_noise(name):
        return _Rank.SHARED_NOISE if is_shared else _Rank.DIRECT
    return _Rank.DIRECT if is_shared else _Rank.OF_SOME_RUNS


def label(settings: Settings, names: Sequence[str]) -> str:
    """Return the named settings as text, such as "gradient_noise=0.01, lr=0.003".

    Those that are None are left out, unless all are.
    """
    set_names = [name for name in names if settings.get(name) is not None]
    if not set_names:
        return ", ".join(_assignment(name, None) for name in names)
    return ", ".join(
        UNKNOWN if name == UNKNOWN else _assignment(name, settings[name]) for name in set_names
    )


def _assignment(name: str, value: Any) -> str:
    """Such as "lr=0.003". Text that looks like a number is quoted, so that the two differ."""
    looks_like_number = isinstance(value, str) and value.replace(".", "").isdigit()
    text = repr(value) if looks_like_number else str(value)
    return f"{name.removeprefix('hparams.')}={text}"


def sort_key(settings: Settings, names: Sequence[str]) -> list[tuple[bool, float, str]]:
    """Return a key that sorts runs by the named settings, and by their noise last.

    Numbers are sorted as numbers, and come before all other values, which are sorted as text.
    """
    values = [settings.get(name) for name in sorted(names, key=is_noise)]
    return [
        (False, value, "") if isinstance(value, int | float) else (True, 0, str(value))
        for value in values
    ]
