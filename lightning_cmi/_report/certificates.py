"""Loads the certificates that runs have stored, each on its own: they are never combined.

`lightning-cmi table` calls `read_listing`, and hands the result to `certificate_text`. A search for
the lowest certificate reads each of its trainings with `certified`.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.run import Run
from lightning_cmi._base.stored import CERTIFICATE, read_json
from lightning_cmi._report.folders import find_folders, setting_labels
from lightning_cmi._report.settings import Settings, comparable, training_settings
from lightning_cmi.metrics._certificate import INFORMATION_KEY, RISK_KEY, TRAIN_KEY
from lightning_cmi.metrics._collection import RunMetrics, certificate_metrics

#: Three settings that have columns of their own, and a list that may be very long.
_NOT_IN_LABELS = ("examples", "confidence", "choices", "unused_indices")


class Certified(NamedTuple):
    """One run's certificate.

    Attributes:
        run: The callback's record of the training.
        risk: The certificate. It is NaN if the run diverged, or its last loss is not known.
        train_loss: The mean loss over the training set, or NaN likewise.
        information: The sum of the folds' `llr`, per example. It is NaN if the run diverged.
    """

    run: Run
    risk: float
    train_loss: float
    information: float

    @property
    def n(self) -> int:
        """The number of training examples."""
        return self.run.sizes[0]

    @property
    def confidence(self) -> float:
        """The least probability with which the certificate holds."""
        return self.run.settings["confidence"]

    @property
    def choices(self) -> int:
        """The number of models that the certificate has paid for."""
        return self.run.settings["choices"]


class Entry(NamedTuple):
    """A line of the table: a run's `name`, the label of its `setting`, and its certificate."""

    name: str
    setting: str
    certified: Certified


def certified(stored: Any, file: Path | None = None) -> Certified:
    """Check a `RiskCertificate`'s stored state, and compute its values from its sums."""
    state = CERTIFICATE.read(stored, file)
    run = Run.from_stored(state["run"])
    if run.problem:
        raise UnsupportedSetupError(f"{file}: {run.problem}" if file else run.problem)
    metrics = RunMetrics()
    metrics.restart(certificate_metrics(run), state)
    values = metrics.compute()
    keys = (RISK_KEY, TRAIN_KEY, INFORMATION_KEY)
    return Certified(run, *(float(values.get(key, math.nan)) for key in keys))


def read_listing(places: Sequence[tuple[str, str]]) -> list[Entry]:
    """Return the certificates below some folders, in the folders' order.

    Args:
        places: A name, and a folder or glob pattern, for each place to look in.
    """
    names: dict[Path, str] = {}  # by log folder, so that a run in two places is listed once
    for place_name, place in places:
        for folder in find_folders(place).certified:
            names.setdefault(folder.resolve(), _run_name(folder, place_name, place))
    if not names:
        return []

    files = [folder / CERTIFICATE.file for folder in names]
    runs = [certified(read_json(file), file) for file in files]
    settings = comparable([_settings(one) for one in runs], [one.run.updates for one in runs])
    return list(map(Entry, names.values(), setting_labels(settings), runs))


def _settings(one: Certified) -> Settings:
    """The settings by which a run may be labelled."""
    settings = training_settings(one.run)
    return {name: value for name, value in settings.items() if name not in _NOT_IN_LABELS}


def _run_name(folder: Path, place_name: str, place: str) -> str:
    """Such as "wide/version_0". A run that a pattern has matched is named by its whole path."""
    root = Path(place).expanduser()
    if not root.is_dir():
        return folder.as_posix()
    return "/".join([place_name, *folder.relative_to(root).parts])
