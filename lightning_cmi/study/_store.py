"""Reads and writes a study's folder. `Study.run` fills it, and `read_report` reads it.

    study.json          the plan, and the settings that all runs share
    runs/KEY.npz        one NumPy archive for each finished run
    failures/KEY.txt    the traceback of each run that failed

Nothing in it is a pickle, and each run is checked when it is read.
"""

import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_cmi._base.arguments import Plan
from lightning_cmi._base.entries import TEXT, Kind, list_of, require
from lightning_cmi._base.files import write_file
from lightning_cmi._base.stored import CMI_BOUND, STUDY, read_json
from lightning_cmi.study._design import Draws, RunKey

#: What NumPy and our checks raise for an archive that is cut short or holds something else.
_DAMAGE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, TypeError, ValueError)
# NumPy's codes in `dtype.kind`.
_INTEGERS = "iu"
_FLOATS = "f"


@dataclass
class Run:
    """What one finished run leaves behind. Its last evaluation is of the final model.

    Attributes:
        examples: (n, 2), the supersample, as indices into the dataset.
        mask: (n,), the column of each pair that the run trained on.
        epochs: (evaluations,), the epochs trained before each evaluation.
        losses: (evaluations, n, 2), each in [0, 1].
        predictions: (evaluations, n, 2), the predicted labels, if the study has them.
        live: `CMIBound`'s state as JSON at each evaluation. It is empty without that callback.
        warnings: The text of each `AssumptionWarning`.
    """

    examples: np.ndarray
    mask: np.ndarray
    epochs: np.ndarray
    losses: np.ndarray
    predictions: np.ndarray | None
    live: list[str]
    warnings: list[str]


class DamagedRun(NamedTuple):
    """A run whose file cannot be used. `message` names the file and says what is wrong."""

    message: str


@dataclass(frozen=True)
class Manifest:
    """What `study.json` holds.

    Attributes:
        plan: For each n, as text, its `k1` and `k2`.
        settings: What all runs share, from `_settings.describe`. The user may edit these.
        origin: A digest of the settings with which the folder began. Older folders have none.
    """

    plan: Plan
    settings: dict[str, Any]
    origin: str | None = None

    @classmethod
    def new(cls, plan: Plan, settings: dict[str, Any]) -> "Manifest":
        """Return the manifest of a folder that begins with these settings."""
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        return cls(plan, settings, origin=digest.hexdigest()[:12])

    @property
    def has_predictions(self) -> bool:
        """Whether runs store predicted labels. Only a `loss` without `predict` gives none."""
        return self.settings.get("predict") is not None or self.settings.get("loss") is None


class Folder:
    """Reads and writes one study's folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.manifest_file = self.path / "study.json"
        self.failures = self.path / "failures"

    def read_manifest(self) -> Manifest:
        """Read and check `study.json`."""
        file = self.manifest_file
        if not file.is_file():
            raise FileNotFoundError(
                f"{self.path} is not a study folder: it has no study.json. Name the folder that "
                "the study was run in."
            )
        stored = STUDY.read(read_json(file, "Restore it, or use another folder."), file)
        return Manifest(stored["plan"], stored["settings"], stored.get("origin"))

    def write_manifest(self, manifest: Manifest) -> None:
        """Write `study.json`."""
        stored = STUDY.write(**asdict(manifest))
        write_file(self.manifest_file, json.dumps(stored, indent=2).encode())

    def has_runs(self) -> bool:
        """Whether any run is stored."""
        return any((self.path / "runs").glob("*.npz"))

    def read_runs(
        self, manifest: Manifest, keys: Iterable[RunKey]
    ) -> Iterator[tuple[RunKey, Run | DamagedRun]]:
        """Yield each of these runs that has a file, with its key."""
        draws = Draws(manifest.settings["seed"])
        # Each supersample is drawn once, since that permutes the whole dataset.
        supersamples: dict[tuple[int, int], np.ndarray] = {}
        for key in keys:
            path = self._run_file(key)
            if not path.exists():
                continue
            supersample = (key.n, key.supersample)
            if supersample not in supersamples:
                supersamples[supersample] = draws.examples(key, manifest.settings["dataset.length"])
            expected = {
                "examples": supersamples[supersample],
                "mask": draws.mask(key),
                **_identity(manifest, key),
            }
            yield key, _read_run(path, expected, has_predictions=manifest.has_predictions)

    def write_run(self, manifest: Manifest, key: RunKey, run: Run) -> None:
        """Store a run, and delete the record of its earlier failure."""
        arrays: dict[str, Any] = {
            name: value for name, value in vars(run).items() if isinstance(value, np.ndarray)
        }
        texts = json.dumps({"live": run.live, "warnings": run.warnings})
        arrays["json"] = np.frombuffer(texts.encode(), np.uint8)
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **arrays, **_identity(manifest, key))
        write_file(self._run_file(key), buffer.getvalue())
        self._failure_file(key).unlink(missing_ok=True)

    def write_failure(self, key: RunKey, traceback: str) -> None:
        """Store the traceback of a run that failed."""
        write_file(self._failure_file(key), traceback.encode(errors="backslashreplace"))

    def _failure_file(self, key: RunKey) -> Path:
        return self.failures / f"{key}.txt"

    def _run_file(self, key: RunKey) -> Path:
        return self.path / "runs" / f"{key}.npz"


def _identity(manifest: Manifest, key: RunKey) -> dict[str, Any]:
    """The arrays by which a file says which run of which study it holds.

    The mask cannot say so: short masks agree by chance, and studies of one seed have the same.
    """
    arrays = {"key": np.array(key)}
    if manifest.origin:
        arrays["origin"] = np.array(manifest.origin)
    return arrays


def _read_run(
    path: Path, expected: dict[str, np.ndarray], *, has_predictions: bool
) -> Run | DamagedRun:
    """Read and check one run's file. `expected` has the arrays that follow from its name."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        _check_arrays(arrays, expected, has_predictions=has_predictions)
        texts = json.loads(arrays["json"].tobytes())
        _check_texts(texts, evaluations=len(arrays["epochs"]))
    except _DAMAGE_ERRORS as error:
        return DamagedRun(f"{path} is damaged: {str(error).rstrip('.')}.")
    return Run(
        examples=arrays["examples"],
        mask=arrays["mask"],
        epochs=arrays["epochs"],
        losses=arrays["losses"],
        predictions=arrays["predictions"] if has_predictions else None,
        live=texts["live"],
        warnings=texts["warnings"],
    )


def _check_arrays(
    arrays: dict[str, np.ndarray], expected: dict[str, np.ndarray], *, has_predictions: bool
) -> None:
    """Raise a ValueError unless these are the arrays of the expected run."""
    for name, value in expected.items():
        # Older files have no `key` and no `origin`. Any other missing array is reported below.
        if name in arrays and not np.array_equal(arrays[name], value):
            raise ValueError("It holds another run than its name promises.")

    n = len(expected["mask"])
    evaluations = max(np.size(arrays.get("epochs", 0)), 1)  # A run has at least one.
    kinds = {
        "examples": _array_of(_INTEGERS, (n, 2)),
        "mask": _array_of(_INTEGERS, (n,)),
        "epochs": _array_of(_INTEGERS, (evaluations,)),
        "losses": _array_of(_FLOATS, (evaluations, n, 2)),
        "json": Kind("bytes", lambda array: array.dtype == np.uint8),
    }
    if has_predictions:
        kinds["predictions"] = _array_of(_INTEGERS, (evaluations, n, 2))
    require(arrays, kinds)

    losses = arrays["losses"]
    if not ((losses >= 0) & (losses <= 1)).all():  # NaN fails this too.
        raise ValueError("Some `losses` lie outside [0, 1].")
    if (np.diff(arrays["epochs"], prepend=0) < 0).any():
        raise ValueError("`epochs` do not rise from 0.")


def _array_of(dtype_kinds: str, shape: tuple[int, ...]) -> Kind:
    """The requirement that an array has this shape, and one of these kinds of dtype."""
    return Kind(
        f"numbers of shape {shape}",
        lambda array: array.dtype.kind in dtype_kinds and array.shape == shape,
    )


def _check_texts(texts: Any, evaluations: int) -> None:
    """Raise a ValueError unless a run's JSON holds its warnings and its `CMIBound` states."""
    require(texts, {"live": list_of(TEXT), "warnings": list_of(TEXT)})
    if len(texts["live"]) not in (0, evaluations):
        raise ValueError("`live` does not have one state for each evaluation.")
    for state in texts["live"]:
        CMI_BOUND.read(json.loads(state))
