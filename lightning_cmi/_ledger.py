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
from lightning_cmi.functional._sums import (
    OPT_FAMILIES,
    OPT_SCALES,
    decision_function,
    kl_grid_increment,
    kl_increment,
    llr_increment,
)

FORMAT_VERSION = 1
_DIAGNOSTICS = ("squared_gradient_norm", "training_set_incoherence", "two_sample_incoherence")
_SUMS = ("llr", "kl", "li", "negrea", "hidden_llr", "occurrences")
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
        self.run = run
        #: A row per pair: ``_SUMS``, then CMI-OPT's grid. One table costs few operations per step.
        self._sums = torch.zeros(len(run.member), len(_SUMS) + len(OPT_FAMILIES) * len(OPT_SCALES), dtype=torch.float64)
        #: The diagnostics of each member's latest step.
        self._latest = torch.zeros(len(_DIAGNOSTICS), len(run.member), dtype=torch.float64)
        self._scales = torch.tensor(OPT_SCALES, dtype=torch.float64)

    def to(self, device: torch.device) -> "Ledger":
        """Move the sums."""
        tensors = (self._sums, self._latest, self._scales)
        self._sums, self._latest, self._scales = (t.cpu().to(wide_dtype(device)).to(device) for t in tensors)
        return self

    def add(self, pairs: Tensor, table: Tensor) -> None:
        """One step: a row for each of ``COLUMNS``, and a column for each of ``pairs``, which are distinct."""
        step, sums = dict(zip(COLUMNS, table, strict=True)), self._sums.index_select(0, pairs)
        squared_shift, llr = step["squared_shift"], sums[:, _SUMS.index("llr")]
        increments = {
            "llr": llr_increment(squared_shift, step["noise_product"]),
            "kl": kl_increment(squared_shift, llr, self.run.decision),
            "li": step["li"] / 2,
            "negrea": step["negrea"] / 2,
            "hidden_llr": step["hidden_llr"],
            "occurrences": step["present"],
        }
        grid = kl_grid_increment(squared_shift, llr, self._scales)
        self._sums[pairs] = sums + torch.cat([torch.stack([increments[name] for name in _SUMS], 1), grid], 1)
        self._latest[:, pairs] = torch.where(step["present"] > 0, table[: len(_DIAGNOSTICS)], self._latest[:, pairs])

    def _named(self) -> dict[str, Tensor]:
        """Copies on the host."""
        sums = self._sums.cpu()
        named = dict(zip(_SUMS, sums.T, strict=False), kl_grid=sums[:, len(_SUMS) :], latest=self._latest.cpu())
        return {name: values.clone(memory_format=torch.contiguous_format) for name, values in named.items()}

    def sums(self) -> dict[str, Tensor]:
        """The per-pair sums behind the logged keys, on the host. After divergence they are all NaN."""
        if self.run.problem:
            raise UnsupportedSetupError(self.run.problem)
        kept = self._named()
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
                    ends = estimator.interval(sums[estimator.source], sums["llr"])
                    values.update(zip(interval_keys(key), ends, strict=True))
        kept = self._named()
        trained = kept["occurrences"] > 0
        if self.run.baselines:
            means = kept["latest"].double()[:, trained].mean(1)
            values.update({f"diagnostics/{name}": mean for name, mean in zip(_DIAGNOSTICS, means, strict=True)})
        if self.run.hide_batches:
            values["diagnostics/tv_known_batches"] = ESTIMATORS["bound/tv"](sums["known_llr"])
        errors = decision_function(-sums["known_llr"], self.run.decision)
        values["diagnostics/squared_decision_error"] = errors.square().mean()
        values["diagnostics/members_trained"] = trained.sum().double()
        return values

    def state_dict(self) -> dict[str, Any]:
        """Tensors on the host, and plain values."""
        run = {name: list(value) if isinstance(value, list) else value for name, value in vars(self.run).items()}
        return {"version": FORMAT_VERSION, "run": run, "sums": self._named()}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Ledger":
        """The reverse of ``state_dict``. Tensors may have been turned into lists."""
        check_version(state, FORMAT_VERSION, "CMIBound")
        ledger = cls(Run(**copy.deepcopy(state["run"])))
        sums = {
            name: torch.as_tensor(values, dtype=torch.float64, device="cpu") for name, values in state["sums"].items()
        }
        ledger._sums = torch.cat([torch.stack([sums[name] for name in _SUMS], 1), sums["kl_grid"]], 1)
        ledger._latest = sums["latest"].clone()
        return ledger
