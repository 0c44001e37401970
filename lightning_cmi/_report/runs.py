"""Finished runs: reading them, and telling which may be pooled."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.run import Run
from lightning_cmi._base.stored import CMI_BOUND, LEAVE_ONE_OUT, Format, read_json
from lightning_cmi.metrics._collection import Reading, RunMetrics, member_metrics, pair_metrics

#: A run's pooled keys, by name.
Readings = dict[str, Reading]
#: The kinds of state that can be pooled, each with its metrics.
_KINDS = {CMI_BOUND: pair_metrics, LEAVE_ONE_OUT: member_metrics}
STATE_FILES = [kind.file for kind in _KINDS]


@dataclass(frozen=True, eq=False)
class Finished:
    """One callback's run, with what its metrics hold."""

    kind: Format
    run: Run
    readings: Readings
    file: Path | None = None


def load_runs(given: Any) -> list[Finished]:
    """From any of the forms that ``pool_runs`` takes. A log folder has one for each callback of its fit."""
    if not isinstance(given, str | os.PathLike):
        return [_from_state(given.state_dict() if hasattr(given, "state_dict") else given)]
    path = Path(given).expanduser()
    paths = [path / file for file in STATE_FILES] if path.is_dir() else [path]
    if not (files := [path for path in paths if path.suffix == ".json" and path.is_file()]):
        raise ValueError(
            f"{given} is not the log folder of a finished fit, or the {' or '.join(STATE_FILES)} in it. For a "
            "checkpoint, pass `torch.load(path, weights_only=True)['callbacks']['CMIBound']`, or 'LeaveOneOutBound'."
        )
    return [_from_state(read_json(file), file) for file in files]


def by_kind(finished: Sequence[Finished]) -> list[list[Finished]]:
    """The runs of each callback, which are pooled apart."""
    if not finished:
        raise ValueError("There are no runs to pool. Pass at least one.")
    return [runs for kind in _KINDS if (runs := [one for one in finished if one.kind is kind])]


def _from_state(stored: Any, file: Path | None = None) -> Finished:
    named = stored.get("kind") if isinstance(stored, Mapping) else None
    kind = next((kind for kind in _KINDS if kind.kind == named), CMI_BOUND)
    state, metrics = kind.read(stored, file), RunMetrics()
    run = Run.from_stored(state["run"])
    if run.problem:
        raise UnsupportedSetupError(f"{file}: {run.problem}" if file else run.problem)
    metrics.restart(_KINDS[kind](run), state)
    return Finished(kind, run, {x.key.name: x for x in metrics.readings() if x.key.pooled}, file)


def is_continued(one: Finished, other: Finished) -> bool:
    """Whether ``other`` is the same run at a later update, as after resuming."""
    first, second = one.run, other.run
    is_same = first.origin is not None and (first.origin, first.data) == (
        second.origin,
        second.data,
    )
    return is_same and first.updates < second.updates


def group_runs(finished: Sequence[Finished]) -> list[list[Finished]]:
    """Refuse runs that must not be pooled, and group those that share their data and pairs. All are of one kind."""
    for name in finished[0].run.settings:
        if len(found := {repr(one.run.settings.get(name)) for one in finished}) > 1:
            raise ValueError(
                f"The runs differ in `{name}`: {', '.join(sorted(found))}. Pool only runs of one set-up."
            )
    if len(sizes := {one.run.sizes[0] for one in finished}) > 1:
        raise ValueError(
            f"The runs differ in the size of the training set: {sorted(sizes)}. Pool only like runs."
        )
    _refuse_repeats(finished)
    groups: dict[tuple[Any, ...], list[Finished]] = {}
    for one in finished:
        groups.setdefault((*one.run.member, *one.run.twin, *one.run.data), []).append(one)
    return list(groups.values())


def _refuse_repeats(finished: Sequence[Finished]) -> None:
    """One run that counts twice would narrow the interval."""
    alike: dict[tuple[Any, ...], list[Finished]] = {}
    for one in finished:
        if (llr := next(iter(one.readings.values())).sums.llr).nan_to_num().any():
            marks = {
                "weights": one.run.weights,
                "llr": tuple(llr.tolist()),
                "origin": one.run.origin,
            }
            for mark in marks.items():
                alike.setdefault(mark, []).extend([one] * (mark[1] is not None))
    for (name, _), runs in alike.items():
        for first, second in itertools.permutations(runs, 2):
            both = (
                f"{first.file} and {second.file}"
                if first.file and second.file
                else "Two of the runs"
            )
            if name != "origin":
                raise ValueError(
                    f"{both} trained identically. Give each run once, and train each with its own seed."
                )
            if is_continued(first, second):
                raise ValueError(
                    f"{both} are one run, after different numbers of updates. Give only the later one."
                )


def unequal_lengths(finished: Sequence[Finished]) -> str | None:
    """A warning if the runs stopped at different steps, as unfinished or continued ones do."""
    if len(updates := {one.run.updates for one in finished}) == 1:
        return None
    return (
        f"The runs made {min(updates)} to {max(updates)} updates. Unless the algorithm itself chose when to stop, "
        "pool only runs of one length."
    )
