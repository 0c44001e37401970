"""The way home for the state of a callback that trained in a spawned process."""

import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

from lightning_cmi._base.stored import State, read_json, write_json


class Handover:
    """Under ``ddp_spawn`` a copy of the callback trains, and Lightning brings back only the weights.

    So the copy leaves its state in a temporary file, whose name the original chose, and which goes with the original.
    """

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"lightning-cmi-{uuid.uuid4().hex}.json")
        self._collected: int | None = None
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    def leave(self, state: State) -> None:
        """Called by the copy."""
        write_json(state, str(self._path))

    def collect(self) -> State | None:
        """A state that was left since the last call, if any."""
        if not self._path.exists() or self._path.stat().st_mtime_ns == self._collected:
            return None
        self._collected = self._path.stat().st_mtime_ns
        return read_json(self._path)

    def __deepcopy__(self, memo: Any) -> "Handover":
        return Handover()
