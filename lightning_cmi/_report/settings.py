"""Telling runs apart by their settings, and naming each setting."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lightning_cmi._base.run import NOISE_LEVELS
from lightning_cmi._report.runs import Finished

Settings = Mapping[str, Any]
UNKNOWN = "settings unknown"
OF_EARLIER_RELEASE = (
    "The settings of runs from an earlier release are unknown. Check that all are of one setting."
)
_MEANS = ("mean_noise", "mean_lr")
#: These follow from others, and name a setting only where nothing else does.
_DERIVED = ("parameters", "layers", "sampler", *_MEANS)


def settings_of(fit: Sequence[Finished]) -> dict[str, Any]:
    """Those of one fit, from the run of each of its callbacks."""
    first = fit[0].run
    found = {**(first.training or {UNKNOWN: True}), "examples": first.sizes[0], **first.settings}
    found |= {
        name: float(f"{found[name]:.5g}") for name in _MEANS if isinstance(found.get(name), float)
    }
    found |= {
        f"{one.kind.kind}.{name}": value
        for one in fit[1:]
        for name, value in one.run.settings.items()
    }
    return found | {"callbacks": "+".join(one.kind.kind or "CMIBound" for one in fit)}


def check_one_setting(runs: Sequence[Finished]) -> list[str]:
    """Refuse runs of one callback that differ in their noise. Returns a note on any other difference, or doubt."""
    known = [one for one in runs if one.run.training]
    lengths = ("max_epochs", "max_steps")  # they have a note of their own
    own = [
        {name: x for name, x in settings_of([one]).items() if name not in lengths} for one in known
    ]
    settings = comparable(own, [one.run.updates for one in known])
    names, notes = differing(settings), [OF_EARLIER_RELEASE] * (len(known) < len(runs) > 1)
    if noise := next(filter(is_noise, names), None):
        found = ", ".join(
            label(settings[part[0]], [noise]) for part in partition(settings, [noise])
        )
        raise ValueError(
            f"The runs differ in their noise: {found}. Pool each level on its own, or give `pool_runs` their parent "
            "folder in place of a list."
        )
    if names:
        listed = ", ".join(f"`{name}`" for name in telling_names(settings))
        notes.append(f"The runs differ in {listed}. Pool only runs of one algorithm.")
    return notes


def is_noise(name: str) -> bool:
    """Whether a setting is a noise level."""
    return name.partition("[")[0] in (*NOISE_LEVELS, "mean_noise")


def comparable(settings: Sequence[Settings], updates: Sequence[int]) -> list[Settings]:
    """Without the means over updates, among runs where stopping at different steps explains all their difference."""
    found = list(settings)
    for part in partition(settings, [name for name in differing(settings) if name not in _MEANS]):
        lengths = {updates[k] for k in part}
        means = partition(
            [{**settings[k], "updates": updates[k]} for k in part], [*_MEANS, "updates"]
        )
        for k in part if 1 < len(lengths) == len(means) else ():
            found[k] = {name: value for name, value in settings[k].items() if name not in _MEANS}
    return found


def differing(settings: Sequence[Settings]) -> list[str]:
    """The names under which not all are equal."""
    return [
        name
        for name in {name: None for one in settings for name in one}
        if len(partition(settings, [name])) > 1
    ]


def partition(settings: Sequence[Settings], names: Collection[str]) -> list[list[int]]:
    """The places of those that are equal under these names. As JSON, NaN equals NaN, and lists can be compared."""
    parts: dict[str, list[int]] = {}
    for k, one in enumerate(settings):
        parts.setdefault(json.dumps([one.get(name) for name in names], default=str), []).append(k)
    return list(parts.values())


def telling_names(settings: Sequence[Settings]) -> list[str]:
    """Few names that tell these settings apart: those that were set directly, then others as far as needed."""

    def rank(name: str) -> int:
        if name in _DERIVED:
            return 4
        if name.startswith(("hparams.", "datamodule.")):
            return 2
        if all(name in one for one in known):
            return 0 if is_noise(name) else 1
        return 1 if is_noise(name) else 3

    known, chosen = [one for one in settings if UNKNOWN not in one], list[str]()
    for among in (known, [one for one in settings if UNKNOWN in one]):
        for name in sorted(differing(among), key=rank):
            is_needed = len(partition(among, [*chosen, name])) > len(partition(among, chosen))
            if name not in chosen and (rank(name) < 2 or is_needed):
                chosen.append(name)
    return chosen + [UNKNOWN] * (0 < len(known) < len(settings))


def label(settings: Settings, names: Sequence[str]) -> str:
    """Such as "gradient_noise=0.01, lr=0.003"."""
    values = {name: settings[name] for name in names if settings.get(name) is not None}
    parts = [
        x if x == UNKNOWN else f"{x.removeprefix('hparams.')}={_short(value)}"
        for x, value in values.items()
    ]
    return ", ".join(parts) or ", ".join(f"{name.removeprefix('hparams.')}=None" for name in names)


def order(settings: Settings, names: Sequence[str]) -> list[tuple[bool, float, str]]:
    """A key that sorts numbers as numbers, and by the noise last."""
    values = [settings.get(name) for name in sorted(names, key=is_noise)]
    return [(False, x, "") if isinstance(x, int | float) else (True, 0, str(x)) for x in values]


def _short(value: Any) -> str:
    return (
        repr(value) if isinstance(value, str) and value.replace(".", "").isdigit() else str(value)
    )
