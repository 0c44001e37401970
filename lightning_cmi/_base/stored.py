"""Every stored format, with its version and its migrations.

The callbacks, the optimizers and the studies mark what they save with ``Format.write``. Whatever is
read back, from a checkpoint or a JSON file, passes through ``Format.read``. So the rest of the
package sees only the current version, already checked by ``states.py``.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_cmi._base import states
from lightning_cmi._base.files import write_file

State = dict[str, Any]


@dataclass(frozen=True)
class Format:
    """One kind of stored data. To change the format, append a migration.

    Attributes:
        name: What error messages call the data.
        migrations: The k-th of these turns version k into version k + 1.
        file: The file in the logger's folder that a callback writes its final state to.
        kind: A label that is stored with the content, and tells it from that of other formats. The
            oldest formats have none.
        check: Raises a ValueError if content of the current version is wrong.
    """

    name: str
    migrations: tuple[Callable[[State], State], ...] = ()
    file: str = ""
    kind: str | None = None
    check: Callable[[State], None] | None = None

    @property
    def version(self) -> int:
        """The current version. The first is 1."""
        return len(self.migrations) + 1

    def write(self, **content: Any) -> State:
        """The content, marked with the current version, and with the kind if there is one."""
        header: State = {"version": self.version}
        if self.kind:
            header["kind"] = self.kind
        return {**header, **content}

    def read(self, stored: Any, file: object = None) -> State:
        """What any release has stored, checked and in the current version.

        Args:
            stored: What was read. It is left as it is.
            file: Where it came from, for error messages.

        Raises:
            ValueError: If it is of another format, of a later version, or damaged.
        """
        try:
            return self._migrate_and_check(stored, self._stored_version(stored))
        except ValueError as error:
            if file is None:
                raise
            raise ValueError(f"{file} cannot be read. {error}") from error

    def _stored_version(self, stored: Any) -> int:
        """The version of some data, after checking that this format can read it."""
        version = stored.get("version") if isinstance(stored, Mapping) else None
        if not isinstance(version, int) or version < 1:
            raise ValueError(
                f"This is not a {self.name}: it has no format version. "
                "Pass that of one that has trained."
            )
        if stored.get("kind") != self.kind:
            raise ValueError(f"This is not a {self.name}: another kind of callback saved it.")
        if version > self.version:
            raise ValueError(
                f"This {self.name} has format version {version}. Upgrade lightning-cmi to read it."
            )
        return version

    def _migrate_and_check(self, stored: Mapping[str, Any], version: int) -> State:
        """Bring data from its ``version`` to the current one, and check its content."""
        state = dict(stored)
        try:
            for migrate in self.migrations[version - 1 :]:
                state = migrate(state)
            if self.check:
                self.check(state)
        # A migration meets the entries before they are checked, so damage can raise any of these.
        except KeyError as error:
            raise self._damage_error(f"`{error.args[0]}` is missing") from error
        except (AttributeError, TypeError, ValueError) as error:
            raise self._damage_error(str(error).rstrip(".")) from error
        return {**state, "version": self.version}

    def _damage_error(self, cause: str) -> ValueError:
        return ValueError(
            f"This {self.name} is damaged: {cause}. Use an intact copy, or train again."
        )


def _callback_to_version_2(run: State, sums: State, counts: tuple[str, ...]) -> State:
    """What the migrations of both callbacks to version 2 have in common.

    Version 2 adds the user's metrics and the training's settings. It marks a diverged run by NaN in
    every sum but the ``counts``, where version 1 had only a flag.
    """
    if run["diverged"]:
        sums = {
            name: values if name in counts else torch.as_tensor(values) * math.nan
            for name, values in sums.items()
        }
    return {"run": {**run, "training": None}, "sums": sums, "metrics": {}}


def _cmi_bound_to_version_2(state: State) -> State:
    """Turn the run's flag ``baselines`` into the sum ``inseparable``, with one entry per pair."""
    sums = {**state["sums"]}
    run = state["run"]
    is_inseparable = not run["baselines"]
    num_pairs = len(run["member"])
    sums["inseparable"] = [is_inseparable] * num_pairs
    return _callback_to_version_2(run, sums, counts=("occurrences", "inseparable"))


def _dispersion_to_version_2(state: State) -> State:
    """Name the three sums, move the Hessian's trace among them, and drop two settings."""
    dropped = ("num_examples", "num_probes")
    run = {name: value for name, value in state["run"].items() if name not in dropped}
    trace = run.pop("hessian_trace")
    steps = run["updates"]
    sums = dict(zip(("total", "logarithmic", "latest"), state["sums"], strict=True))
    sums["steps"] = steps
    sums["hessian_trace"] = trace or 0
    sums["trace_step"] = 0 if trace is None else steps
    return _callback_to_version_2(run, sums, counts=("steps", "trace_step"))


def _add_history(state: State) -> State:
    """Add the ``history`` that ``plot()`` draws. It is empty, since earlier versions kept none."""
    return {**state, "history": {"curves": {}, "trivial_error": None}}


CMI_BOUND = Format(
    "CMIBound state",
    migrations=(_cmi_bound_to_version_2, _add_history),
    file="cmi_bound.json",
    check=states.check_cmi_bound,
)
LEAVE_ONE_OUT = Format(
    "LeaveOneOutBound state",
    migrations=(_add_history,),
    file="leave_one_out_bound.json",
    kind="LeaveOneOutBound",
    check=states.check_leave_one_out,
)
CERTIFICATE = Format(
    "RiskCertificate state",
    migrations=(_add_history,),
    file="risk_certificate.json",
    kind="RiskCertificate",
    check=states.check_certificate,
)
DISPERSION = Format(
    "GradientDispersion state",
    migrations=(_dispersion_to_version_2, _add_history),
    check=states.check_dispersion,
)
NOISE = Format("optimizer state", check=states.check_noise)
STUDY = Format("study folder", check=states.check_study)


def as_json(state: State) -> str:
    """A state as JSON, with its tensors as lists. Floats are read back exactly."""
    return json.dumps(state, default=lambda tensor: tensor.tolist())


def write_json(state: State, path: str) -> None:
    """Write a state as JSON, atomically, to a local or remote path."""
    write_file(path, as_json(state).encode("utf-8"))


def read_json(path: Path, remedy: str = "Use the run's last checkpoint instead.") -> State:
    """Read what ``write_json`` wrote. For broken JSON, raise a ValueError with ``remedy``."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). {remedy}") from error
