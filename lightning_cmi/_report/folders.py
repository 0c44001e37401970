"""Finds the finished fits below a folder, and sorts them into experiments, one for each setting.

`pool_runs` and `lightning-cmi table` start here when they are given a folder. They then pool the
runs of each `Experiment`.
"""

import glob
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import yaml

from lightning_cmi._base.run import INCIDENTAL
from lightning_cmi._base.stored import CERTIFICATE
from lightning_cmi._report.runs import (
    NEVER_POOLED,
    STATE_FILES,
    Finished,
    is_continued,
    load_runs,
    unequal_lengths_note,
)
from lightning_cmi._report.settings import (
    MEAN_NOISE,
    UNKNOWN,
    UNKNOWN_NOTE,
    Settings,
    comparable,
    differing_names,
    distinguishing_names,
    is_noise,
    label,
    partition,
    settings_of,
    sort_key,
    without,
)

#: How the names of the files of TensorBoardLogger and CSVLogger begin.
_LOG_FILES = ("events.out.tfevents", "metrics.csv")


class Folders(NamedTuple):
    """The log folders below one place. A fit with several callbacks can be in both the first two.

    Attributes:
        to_pool: Those of finished fits with a callback whose runs can be pooled.
        certified: Those of finished fits with a certificate.
        stateless: Those that hold logs but no callback's state. Their fits had no callback, or
            have not finished.
    """

    to_pool: list[Path]
    certified: list[Path]
    stateless: list[Path]

    def only_certified_notes(self) -> list[str]:
        """A note on the fits that stand beside those to pool, but have only a certificate."""
        folders = [str(folder) for folder in self.certified if folder not in self.to_pool]
        if not folders or not self.to_pool:
            return []
        return [f"Not pooled, having only a certificate: {', '.join(folders)}"]


@dataclass(frozen=True)
class Experiment:
    """The fits that share one setting.

    Attributes:
        label: What tells it from the others below the same folder, such as "gradient_noise=0.01".
        settings: What its fits have in common.
        fits: For each fit's log folder, the run of each of its callbacks.
        notes: What was left out, and what is doubtful about pooling the rest.
    """

    label: str
    settings: Settings
    fits: dict[Path, list[Finished]]
    notes: list[str]


def read_experiments(
    place: str | os.PathLike[str], ignore: Collection[str] = ()
) -> list[Experiment]:
    """Return the experiments in or below a folder, sorted by their settings.

    Args:
        place: A folder, or a glob pattern for several.
        ignore: The names of settings in which the fits of one experiment may differ.
    """
    folders, certified, _ = find_folders(place)
    if not folders and not certified:
        raise no_results_error(place)
    if not folders:
        raise ValueError(f"The runs in {place} have only certificates. {NEVER_POOLED}")
    fits = [load_runs(folder) for folder in folders]
    # The callbacks of a fit saw the same training, so the first one's run describes the fit.
    first_runs = [fit[0] for fit in fits]
    settings = comparable(
        [without(settings_of(fit), ignore) for fit in fits],
        [one.run.updates for one in first_runs],
    )
    parts = partition(settings, differing_names(settings))
    names = _label_names([settings[part[0]] for part in parts])
    parts.sort(key=lambda part: sort_key(settings[part[0]], names))

    experiments = []
    for part in parts:
        shared = settings[part[0]]
        kept = {}
        notes = []
        for index in part:
            if any(is_continued(first_runs[index], first_runs[other]) for other in part):
                notes.append(f"Left out, as another run continues it: {folders[index]}")
            else:
                kept[folders[index]] = fits[index]
        if note := unequal_lengths_note([fit[0] for fit in kept.values()]):
            notes.append(note)
        if UNKNOWN in shared:
            notes.append(_unknown_settings_note(list(kept)))
        experiments.append(Experiment(label(shared, names), shared, kept, notes))
    return experiments


def find_folders(place: str | os.PathLike[str]) -> Folders:
    """Return the log folders in or below a folder, or those that match a glob pattern.

    Raises:
        FileNotFoundError: If there is no such folder, or nothing matches.
    """
    path = Path(place).expanduser()
    matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path))]
    if not matches:
        raise FileNotFoundError(
            f"{place} does not exist. Name a folder of logs, such as lightning_logs/version_0."
        )
    files = [file for match in matches for file in [match, *match.rglob("*")]]
    to_pool = {file.parent for file in files if file.name in STATE_FILES}
    certified = {file.parent for file in files if file.name == CERTIFICATE.file}
    finished = to_pool | certified
    with_logs = {file.parent for file in files if file.name.startswith(_LOG_FILES)}
    # Logs in a subfolder of a finished fit belong to that fit.
    stateless = [folder for folder in with_logs if finished.isdisjoint([folder, *folder.parents])]
    return Folders(sorted(to_pool), sorted(certified), sorted(stateless))


def no_results_error(place: str | os.PathLike[str]) -> FileNotFoundError:
    """Return the error for a place below which no callback has left its state."""
    return FileNotFoundError(
        f"Found no {' or '.join([*STATE_FILES, CERTIFICATE.file])} in or below {place}. "
        "CMIBound, LeaveOneOutBound and RiskCertificate write these into the logger's folder "
        "when a fit ends. Name the folder of such a fit, or one above it."
    )


def setting_labels(settings: list[Settings]) -> list[str]:
    """Return for each run's settings a label that tells it from the others, or names its noise."""
    names = _label_names(settings)
    return [label(one, names) for one in settings]


def _label_names(settings: list[Settings]) -> list[str]:
    """The settings that label the experiments. A single experiment is labelled by its noise."""
    if names := distinguishing_names(settings):
        return names
    return [
        name for name in settings[0] if name == UNKNOWN or (is_noise(name) and name != MEAN_NOISE)
    ]


def _unknown_settings_note(folders: list[Path]) -> str:
    """The note on fits that stored no settings, with any difference that their loggers recorded."""
    files = [folder / "hparams.yaml" for folder in folders]
    try:
        # BaseLoader reads every value as text, and builds no object.
        saved = [yaml.load(file.read_bytes(), yaml.BaseLoader) for file in files if file.is_file()]
    except yaml.YAMLError:
        return f"{UNKNOWN_NOTE} An hparams.yaml among them cannot be read."
    hparams = [content for content in saved if isinstance(content, dict)]
    names = [name for name in differing_names(hparams) if not INCIDENTAL.search(name)]
    if not names:
        return UNKNOWN_NOTE
    return f"{UNKNOWN_NOTE} Their hparams.yaml differ in {', '.join(names)}."
