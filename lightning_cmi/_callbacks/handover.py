"""Brings a callback's state back from a spawned process to the process that called ``fit``.

``WatchingCallback`` leaves its state here when a spawned fit ends, and looks for one whenever it is
read outside of a fit.
"""

import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

from lightning_cmi._base.stored import State, read_json, write_json


class Handover:
    """A temporary file that a callback shares with its pickled copies.

    Under ``ddp_spawn`` a copy of the callback trains, and Lightning brings back only the weights.
    So the copy leaves its state in this file. The original chooses the file's name, and the file is
    deleted when the original is.
    """

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"lightning-cmi-{uuid.uuid4().hex}.json")
        #: The modification time of the file when it was last read, in nanoseconds.
        self._collected: int | None = None
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    def leave(self, state: State) -> None:
        """Write the state of the copy that has trained."""
        write_json(state, str(self._path))

    def collect(self) -> State | None:
        """The state that was left since the last call, if there is one."""
        if not self._path.exists() or self._path.stat().st_mtime_ns == self._collected:
            return None
        self._collected = self._path.stat().st_mtime_ns
        return read_json(self._path)

    def __deepcopy__(self, memo: Any) -> "Handover":
        """A deep copy of a callback is another callback, so it gets a file of its own."""
        return Handover()
