"""The state of a run: a few numbers per pair, and what they belong to."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._errors import UnsupportedSetupError
from lightning_cmi._precision import wide_dtype
from lightning_cmi._stored import check_version
from lightning_cmi.functional._bounds import ESTIMATORS, held_out_kl, interval_keys
from lightning_cmi.functional._sums import decision_function
from lightning_cmi.metrics._pairs import CMI, Li, Negrea, OptimizedCMI

FORMAT_VERSION = 1
_DIAGNOSTICS = ("squared_gradient_norm", "training_set_incoherence", "two_sample_incoherence")
#: What one step gives per pair. ``present`` counts the member's occurrences.
COLUMNS = (*_DIAGNOSTICS, "squared_shift", "noise_product", "li", "negrea", "hidden_llr", "present")


@dataclass
class Run:
    """What the sums belong to, and how they stand. Plain values only."""

    seed: int
    member: list[int]
    twin: list[int]
    data: list[str]
    decision: str
    hide_batches: bool
    updates: int = 0
    #: False once a step was not separable.
    baselines: bool = True
    diverged: bool = False
    #: Why the sums cannot be trusted, if a check failed after they had been added to.
    problem: str | None = None
    #: A hash of the weights at the end of the last fit.
    weights: int | None = None
    #: How many draws of the PoissonSampler have been used.
    draws: int = 0
    warnings: list[str] = field(default_factory=list)


class Ledger:
    """Adds up the steps, on the training device."""

    def __init__(self, run: Run) -> None:
        self.run, count = run, len(run.member)
        self._cmi, self._optimized = CMI(count, run.decision), OptimizedCMI(count)
        self._li, self._negrea = Li(count), Negrea(count)
        self.hidden_llr = torch.zeros(count, dtype=torch.float64)
        self.occurrences = torch.zeros(count, dtype=torch.float64)
        #: The diagnostics of each member's latest step.
        self.latest = torch.zeros(len(_DIAGNOSTICS), count, dtype=torch.float64)

    def _homes(self) -> dict[str, tuple[Any, str]]:
        return {
            "llr": (self._cmi, "llr"),
            "kl": (self._cmi, "kl"),
            "kl_grid": (self._optimized, "kl"),
            "li": (self._li, "li"),
            "negrea": (self._negrea, "negrea"),
            **{name: (self, name) for name in ("hidden_llr", "occurrences", "latest")},
        }

    def _set(self, sums: dict[str, Any], device: torch.device) -> None:
        for name, (owner, attribute) in self._homes().items():
            setattr(owner, attribute, torch.as_tensor(sums[name], dtype=wide_dtype(device), device="cpu").to(device))
        self._optimized.llr = self._cmi.llr
        self._optimized.scales = self._optimized.scales.cpu().to(self._cmi.llr)

    def to(self, device: torch.device) -> "Ledger":
        """Move the sums."""
        self._set(self.state_dict()["sums"], device)
        return self

    def add(self, table: Tensor) -> None:
        """One step: a row for each of ``COLUMNS``, and a column for each pair."""
        step = dict(zip(COLUMNS, table, strict=True))
        for metric in (self._cmi, self._optimized):
            metric.update(step["squared_shift"], step["noise_product"])
        if self.run.baselines:
            self._li.update(step["li"])
            self._negrea.update(step["negrea"])
            self.latest = torch.where(step["present"] > 0, table[: len(_DIAGNOSTICS)], self.latest)
        if self.run.hide_batches:
            self.hidden_llr = self.hidden_llr + step["hidden_llr"]
        self.occurrences = self.occurrences + step["present"]

    def sums(self) -> dict[str, Tensor]:
        """The per-pair sums behind the logged keys, on the host. After divergence they are all NaN."""
        if self.run.problem:
            raise UnsupportedSetupError(self.run.problem)
        kept = self.state_dict()["sums"]
        sums = {"llr": kept["hidden_llr" if self.run.hide_batches else "llr"], "known_llr": kept["llr"]}
        sums.update({name: kept[name] for name in ("kl", "kl_grid", *(("li", "negrea") * self.run.baselines))})
        if len(sums["kl"]) > 1:
            sums["held_out_kl"] = held_out_kl(sums["kl_grid"])
        self.run.diverged |= not all(bool(values.isfinite().all()) for values in sums.values())
        return {name: values.double() * (math.nan if self.run.diverged else 1) for name, values in sums.items()}

    def summary(self) -> dict[str, Tensor]:
        """Every logged key."""
        sums, values = self.sums(), {}
        for key, estimator in ESTIMATORS.items():
            if estimator.source in sums:
                values[key] = estimator(sums[estimator.source])
                if key.startswith("bound/"):
                    values.update(zip(interval_keys(key), estimator.interval(sums[estimator.source]), strict=True))
        trained = self.occurrences.cpu() > 0
        if self.run.baselines:
            means = self.latest.cpu().double()[:, trained].mean(1)
            values.update({f"diagnostics/{name}": mean for name, mean in zip(_DIAGNOSTICS, means, strict=True)})
        if self.run.hide_batches:
            values["diagnostics/tv_known_batches"] = ESTIMATORS["bound/tv"](sums["known_llr"])
        errors = decision_function(-sums["known_llr"], self.run.decision)
        values["diagnostics/squared_decision_error"] = errors.square().mean()
        values["diagnostics/members_trained"] = trained.sum().double()
        return values

    def state_dict(self) -> dict[str, Any]:
        """Tensors on the host, and plain values."""
        sums = {name: getattr(*home).cpu().clone() for name, home in self._homes().items()}
        run = {name: list(value) if isinstance(value, list) else value for name, value in vars(self.run).items()}
        return {"version": FORMAT_VERSION, "run": run, "sums": sums}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Ledger":
        """The reverse of ``state_dict``. Tensors may have been turned into lists."""
        check_version(state, FORMAT_VERSION, "CMIBound")
        ledger = cls(Run(**copy.deepcopy(state["run"])))
        ledger._set(state["sums"], torch.device("cpu"))
        return ledger
