"""Finding the fits below a folder, and putting those of one setting together."""

import glob
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import yaml

from lightning_cmi._base.run import INCIDENTAL
from lightning_cmi._report.runs import (
    STATE_FILES,
    Finished,
    is_continued,
    load_runs,
    unequal_lengths,
)
from lightning_cmi._report.settings import (
    OF_EARLIER_RELEASE,
    UNKNOWN,
    Settings,
    comparable,
    differing,
    is_noise,
    label,
    order,
    partition,
    settings_of,
    telling_names,
)


@dataclass(frozen=True)
class Experiment:
    """The fits of one setting. ``label`` has what tells it from the others below the same folder."""

    label: str
    settings: Settings
    #: Each log folder, with the run of each callback of its fit.
    fits: dict[Path, list[Finished]]
    notes: list[str]


def read_experiments(
    place: str | os.PathLike[str], ignore: Collection[str] = ()
) -> list[Experiment]:
    """Those in or below a folder, or all that a pattern matches. The settings named in ``ignore`` may differ."""
    folders, unfinished = _find_folders(place)
    fits = [load_runs(folder) for folder in folders]
    own = [
        {
            name: x
            for name, x in settings_of(fit).items()
            if name not in ignore and name.partition(".")[2] not in ignore
        }
        for fit in fits
    ]
    settings = comparable(own, [fit[0].run.updates for fit in fits])
    parts = partition(settings, differing(settings))
    names = telling_names([settings[part[0]] for part in parts])
    names = names or [
        name for name in settings[0] if name == UNKNOWN or (is_noise(name) and name != "mean_noise")
    ]
    found: list[Experiment] = []
    for part in sorted(parts, key=lambda part: order(settings[part[0]], names)):
        earlier = [
            k for k in part if any(is_continued(fits[k][0], fits[other][0]) for other in part)
        ]
        kept, shared = {folders[k]: fits[k] for k in part if k not in earlier}, settings[part[0]]
        notes = [f"Left out, as another run continues it: {folders[k]}" for k in earlier]
        notes += filter(None, [unequal_lengths([fit[0] for fit in kept.values()])])
        notes += [_unknown_note(list(kept))] if UNKNOWN in shared else []
        if unfinished and not found:
            notes.append(
                f"Left out, having no {fits[0][0].kind.file}: {', '.join(map(str, unfinished))}"
            )
        found.append(Experiment(label(shared, names), shared, kept, notes))
    return found


def _find_folders(place: str | os.PathLike[str]) -> tuple[list[Path], list[Path]]:
    """The log folders of finished fits, and the others."""
    path = Path(place).expanduser()
    matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path))]
    if not matches:
        raise FileNotFoundError(
            f"{place} does not exist. Name a folder of logs, such as lightning_logs/version_0."
        )
    files = [file for match in matches for file in [match, *match.rglob("*")]]
    finished = {file.parent for file in files if file.name in STATE_FILES}
    if not finished:
        raise FileNotFoundError(
            f"Found no {' or '.join(STATE_FILES)} in or below {place}. CMIBound and LeaveOneOutBound write these into "
            "the logger's folder when a fit ends."
        )
    logged = {
        file.parent
        for file in files
        if file.name.startswith(("events.out.tfevents", "metrics.csv"))
    }
    return sorted(finished), sorted(
        folder for folder in logged if finished.isdisjoint([folder, *folder.parents])
    )


def _unknown_note(folders: list[Path]) -> str:
    """The logger's own record may still show a difference."""
    files = [file for folder in folders if (file := folder / "hparams.yaml").is_file()]
    try:
        saved = [
            yaml.load(file.read_bytes(), yaml.BaseLoader) for file in files
        ]  # as text: it builds no object
    except yaml.YAMLError:
        return f"{OF_EARLIER_RELEASE} An hparams.yaml among them cannot be read."
    names = [
        name
        for name in differing([x for x in saved if isinstance(x, dict)])
        if not INCIDENTAL.search(name)
    ]
    return OF_EARLIER_RELEASE + f" Their hparams.yaml differ in {', '.join(names)}." * bool(names)
