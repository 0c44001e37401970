"""The study folder: settings as JSON, and one NumPy archive per finished run. Nothing in it is a pickle."""

import io
import json
import os
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from lightning_cmi._base.stored import STUDY, read_json
from lightning_cmi.study._design import RunKey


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


class Folder:
    """Reads and writes one study folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.manifest = self.path / "study.json"

    def read_manifest(self) -> dict[str, Any]:
        """Return the ``settings`` that all runs share, and the ``plan``: k1 and k2 for each n."""
        if not self.manifest.is_file():
            raise FileNotFoundError(f"{self.path} is not a study folder: it has no study.json.")
        manifest = read_json(self.manifest, "Restore it, or use another folder.")
        try:
            return STUDY.read(manifest)
        except ValueError as error:
            raise ValueError(f"{self.manifest} cannot be read. {error}") from error

    def write_manifest(self, settings: dict[str, Any], plan: dict[str, dict[str, int]]) -> None:
        manifest = STUDY.write(plan=plan, settings=settings)
        _write_atomically(self.manifest, json.dumps(manifest, indent=2).encode())

    def has_runs(self) -> bool:
        return any((self.path / "runs").glob("*.npz"))

    def read_run(self, key: RunKey) -> Run | None:
        """Return a stored run, or None if it is missing or damaged, so that it is trained again."""
        try:
            with self._run_file(key).open("rb") as file, np.load(file, allow_pickle=False) as data:
                arrays = {name: data[name] for name in ("examples", "mask", "epochs", "losses")}
                return Run(**arrays, predictions=data.get("predictions"), **json.loads(data["json"].tobytes()))
        except (FileNotFoundError, zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError):
            return None

    def write_run(self, key: RunKey, run: Run) -> None:
        arrays: dict[str, Any] = {name: value for name, value in vars(run).items() if isinstance(value, np.ndarray)}
        arrays["json"] = np.frombuffer(json.dumps({"live": run.live, "warnings": run.warnings}).encode(), np.uint8)
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **arrays)
        _write_atomically(self._run_file(key), buffer.getvalue())
        self._failure_file(key).unlink(missing_ok=True)

    def write_failure(self, key: RunKey, traceback: str) -> None:
        _write_atomically(self._failure_file(key), traceback.encode(errors="backslashreplace"))

    def _failure_file(self, key: RunKey) -> Path:
        return self.path / "failures" / f"{key}.txt"

    def _run_file(self, key: RunKey) -> Path:
        return self.path / "runs" / f"{key}.npz"


def _write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
