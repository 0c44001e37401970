"""Callback state as JSON, and its way home from a spawned process."""

import json
import tempfile
import uuid
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec

#: The final state of a fit is written to this file, in the logger's folder.
STATE_FILE = "cmi_bound.json"


def check_version(state: Any, version: int, owner: str) -> None:
    """Refuse anything but a state of this format version."""
    if not isinstance(state, Mapping) or "version" not in state or "sums" not in state:
        raise ValueError(f"This is not the state of a {owner} that has trained. Pass its `state_dict()` after `fit`.")
    if state["version"] != version:
        raise ValueError(f"This {owner} state has format version {state['version']}. Upgrade lightning-cmi to read it.")


def state_as_json(state: dict[str, Any]) -> str:
    """A state, with its tensors as lists. Floats come back exactly."""
    return json.dumps(state, default=lambda tensor: tensor.tolist())


def write_state(state: dict[str, Any], path: str) -> None:
    """Write a state as JSON."""
    with fsspec.open(path, "w") as file:
        file.write(state_as_json(state))


def read_state(path: Path) -> dict[str, Any]:
    """Read what ``write_state`` wrote."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Use the run's last checkpoint instead.") from error


class Handover:
    """Under ``ddp_spawn`` a copy of the callback trains, and Lightning brings back only the weights.

    So the copy leaves its state in a temporary file, whose name the original chose, and which goes with the original.
    """

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"lightning-cmi-{uuid.uuid4().hex}.json")
        self._collected: int | None = None
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    def leave(self, state: dict[str, Any]) -> None:
        """Called by the copy."""
        write_state(state, str(self._path))

    def collect(self) -> dict[str, Any] | None:
        """A state that was left since the last call, if any."""
        if not self._path.exists() or self._path.stat().st_mtime_ns == self._collected:
            return None
        self._collected = self._path.stat().st_mtime_ns
        return read_state(self._path)

    def __deepcopy__(self, memo: Any) -> "Handover":
        return Handover()
