"""The study folder: settings as JSON, and one NumPy archive per finished run. Nothing in it is a pickle."""

import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_cmi._base.arguments import Plan
from lightning_cmi._base.entries import TEXT, Kind, list_of, require
from lightning_cmi._base.files import write_file
from lightning_cmi._base.stored import CMI_BOUND, STUDY, read_json
from lightning_cmi.study._design import Draws, RunKey


@dataclass
class Run:
    """What one run leaves behind. It was evaluated at each of ``epochs``; the last entry is the final model."""

    examples: np.ndarray  # (n, 2), indices into the dataset
    mask: np.ndarray  # (n,)
    epochs: np.ndarray  # (evaluations,)
    losses: np.ndarray  # (evaluations, n, 2)
    predictions: np.ndarray | None  # like losses
    live: list[str]  # CMIBound's state as JSON at each evaluation, if there is one
    warnings: list[str]  # the text of each AssumptionWarning


@dataclass(frozen=True)
class Manifest:
    """What ``study.json`` holds."""

    plan: Plan
    #: What all runs share.
    settings: dict[str, Any]
    #: A digest of the settings with which the folder began, which the user may edit later. Older folders have none.
    origin: str | None = None

    @classmethod
    def new(cls, plan: Plan, settings: dict[str, Any]) -> "Manifest":
        return cls(
            plan,
            settings,
            hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12],
        )


class Folder:
    """Reads and writes one study folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.manifest = self.path / "study.json"

    def read_manifest(self) -> Manifest:
        if not self.manifest.is_file():
            raise FileNotFoundError(f"{self.path} is not a study folder: it has no study.json.")
        stored = STUDY.read(
            read_json(self.manifest, "Restore it, or use another folder."), self.manifest
        )
        return Manifest(stored["plan"], stored["settings"], stored.get("origin"))

    def write_manifest(self, manifest: Manifest) -> None:
        write_file(self.manifest, json.dumps(STUDY.write(**asdict(manifest)), indent=2).encode())

    def has_runs(self) -> bool:
        return any((self.path / "runs").glob("*.npz"))

    def read_runs(
        self, manifest: Manifest, keys: Iterable[RunKey]
    ) -> Iterator[tuple[RunKey, Run | str]]:
        """Each of these runs that has a file. For a damaged one, a sentence on it stands in its place."""
        draws, supersamples = Draws(manifest.settings["seed"]), {}
        for key in keys:
            if not (path := self._run_file(key)).exists():
                continue
            if key[:2] not in supersamples:
                supersamples[key[:2]] = draws.examples(key, manifest.settings["dataset.length"])
            promised = {
                "examples": supersamples[key[:2]],
                "mask": draws.mask(key),
                **_marks(manifest, key),
            }
            has_labels = (
                manifest.settings.get("predict") is not None
                or manifest.settings.get("loss") is None
            )
            try:
                with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                    run: Run | str = _checked_run(dict(archive), promised, has_labels)
            except (zipfile.BadZipFile, zlib.error, EOFError, TypeError, ValueError) as error:
                run = f"{path} is damaged: {str(error).rstrip('.')}."
            yield key, run

    def write_run(self, manifest: Manifest, key: RunKey, run: Run) -> None:
        arrays: dict[str, Any] = {
            name: value for name, value in vars(run).items() if isinstance(value, np.ndarray)
        }
        arrays["json"] = np.frombuffer(
            json.dumps({"live": run.live, "warnings": run.warnings}).encode(), np.uint8
        )
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **arrays, **_marks(manifest, key))
        write_file(self._run_file(key), buffer.getvalue())
        self._failure_file(key).unlink(missing_ok=True)

    def write_failure(self, key: RunKey, traceback: str) -> None:
        write_file(self._failure_file(key), traceback.encode(errors="backslashreplace"))

    def _failure_file(self, key: RunKey) -> Path:
        return self.path / "failures" / f"{key}.txt"

    def _run_file(self, key: RunKey) -> Path:
        return self.path / "runs" / f"{key}.npz"


def _marks(manifest: Manifest, key: RunKey) -> dict[str, Any]:
    """What a file says of itself, since short masks agree by chance, and studies of one seed have the same."""
    return {"key": np.array(key)} | (
        {"origin": np.array(manifest.origin)} if manifest.origin else {}
    )


def _checked_run(
    arrays: dict[str, np.ndarray], promised: dict[str, np.ndarray], has_labels: bool
) -> Run:
    """A ValueError says what is wrong. Older files lack the marks."""

    def array(kinds: str, shape: tuple[int, ...]) -> Kind:
        return Kind(
            f"numbers of shape {shape}", lambda x: x.dtype.kind in kinds and x.shape == shape
        )

    n, evaluations = len(promised["mask"]), max(np.size(arrays.get("epochs", 0)), 1)
    kinds = {
        "examples": array("iu", (n, 2)),
        "mask": array("iu", (n,)),
        "epochs": array("iu", (evaluations,)),
    }
    if not all(np.array_equal(arrays.get(name, value), value) for name, value in promised.items()):
        raise ValueError("It holds another run than its name promises.")
    kinds |= {
        "losses": array("f", (evaluations, n, 2)),
        "json": Kind("bytes", lambda x: x.dtype == np.uint8),
    }
    require(
        arrays, kinds | ({"predictions": array("iu", (evaluations, n, 2))} if has_labels else {})
    )
    if not ((arrays["losses"] >= 0) & (arrays["losses"] <= 1)).all():
        raise ValueError("Some `losses` lie outside [0, 1].")
    if (np.diff(arrays["epochs"], prepend=0) < 0).any():
        raise ValueError("`epochs` do not rise from 0.")
    texts = json.loads(arrays["json"].tobytes())
    require(texts, {"live": list_of(TEXT), "warnings": list_of(TEXT)})
    if len(texts["live"]) not in (0, evaluations):
        raise ValueError("`live` does not have one state for each evaluation.")
    for state in texts["live"]:
        CMI_BOUND.read(json.loads(state))
    examples, mask, epochs, losses = (
        arrays[name] for name in ("examples", "mask", "epochs", "losses")
    )
    labels = arrays["predictions"] if has_labels else None
    return Run(examples, mask, epochs, losses, labels, texts["live"], texts["warnings"])
