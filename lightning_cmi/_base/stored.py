"""Every stored format, with its version and its migrations. Whatever is read back passes through here."""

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
    """One kind of stored data. To change it, append a migration: the k-th turns version k into version k + 1.

    A callback's final state is written to ``file``, in the logger's folder. A ``kind`` is stored with the content, and
    tells it from that of the formats which have none. ``check`` raises a ValueError if the current version's content
    is wrong.
    """

    name: str
    migrations: tuple[Callable[[State], State], ...] = ()
    file: str = ""
    kind: str | None = None
    check: Callable[[State], None] | None = None

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def write(self, **content: Any) -> State:
        """The content, marked with the current version."""
        return {"version": self.version, **({"kind": self.kind} if self.kind else {}), **content}

    def read(self, stored: Any, file: object = None) -> State:
        """What any release stored, checked and in the current format. ``stored`` is left as it is."""
        try:
            return self._read(stored)
        except ValueError as error:
            if file is None:
                raise
            raise ValueError(f"{file} cannot be read. {error}") from error

    def _read(self, stored: Any) -> State:
        if (
            not isinstance(stored, Mapping)
            or not isinstance(version := stored.get("version"), int)
            or version < 1
        ):
            raise ValueError(
                f"This is not a {self.name}: it has no format version. Pass that of one that has trained."
            )
        if stored.get("kind") != self.kind:
            raise ValueError(f"This is not a {self.name}: another kind of callback saved it.")
        if version > self.version:
            raise ValueError(
                f"This {self.name} has format version {version}. Upgrade lightning-cmi to read it."
            )
        state = dict(stored)
        try:
            for migrate in self.migrations[version - 1 :]:
                state = migrate(state)
            if self.check:
                self.check(state)
        except (
            AttributeError,
            KeyError,
            TypeError,
            ValueError,
        ) as error:  # a migration meets the entries unchecked
            cause = (
                f"`{error.args[0]}` is missing"
                if isinstance(error, KeyError)
                else str(error).rstrip(".")
            )
            raise ValueError(
                f"This {self.name} is damaged: {cause}. Use an intact copy, or train again."
            ) from error
        return {**state, "version": self.version}


def _callback_state_2(run: State, sums: State, counts: tuple[str, ...]) -> State:
    """Version 2 has the user's metrics and the training's settings, and holds in the sums what 1 held in flags."""
    if run["diverged"]:
        sums = {
            name: x if name in counts else torch.as_tensor(x) * math.nan for name, x in sums.items()
        }
    return {"run": {**run, "training": None}, "sums": sums, "metrics": {}}


def _cmi_bound_2(state: State) -> State:
    sums = {
        **state["sums"],
        "inseparable": [not state["run"]["baselines"]] * len(state["run"]["member"]),
    }
    return _callback_state_2(state["run"], sums, counts=("occurrences", "inseparable"))


def _dispersion_2(state: State) -> State:
    run = {
        name: value
        for name, value in state["run"].items()
        if name not in ("num_examples", "num_probes")
    }
    trace, steps = run.pop("hessian_trace"), run["updates"]
    sums = dict(zip(("total", "logarithmic", "latest"), state["sums"], strict=True))
    sums |= {
        "steps": steps,
        "hessian_trace": trace or 0,
        "trace_step": 0 if trace is None else steps,
    }
    return _callback_state_2(run, sums, counts=("steps", "trace_step"))


CMI_BOUND = Format(
    "CMIBound state", (_cmi_bound_2,), "cmi_bound.json", check=states.check_cmi_bound
)
LEAVE_ONE_OUT = Format(
    "LeaveOneOutBound state",
    (),
    "leave_one_out_bound.json",
    "LeaveOneOutBound",
    states.check_leave_one_out,
)
DISPERSION = Format("GradientDispersion state", (_dispersion_2,), check=states.check_dispersion)
NOISE = Format("optimizer state", check=states.check_noise)
STUDY = Format("study folder", check=states.check_study)


def as_json(state: State) -> str:
    """A state, with its tensors as lists. Floats come back exactly."""
    return json.dumps(state, default=lambda tensor: tensor.tolist())


def write_json(state: State, path: str) -> None:
    """Write a state, atomically, to a local or remote path."""
    write_file(path, as_json(state).encode("utf-8"))


def read_json(path: Path, remedy: str = "Use the run's last checkpoint instead.") -> State:
    """Read what ``write_json`` wrote."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). {remedy}") from error
