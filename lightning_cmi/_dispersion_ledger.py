"""The state of GradientDispersion: a handful of numbers."""

import copy
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._precision import wide_dtype
from lightning_cmi._stored import check_version
from lightning_cmi.functional import _dispersion as formulas

FORMAT_VERSION = 1


@dataclass
class DispersionRun:
    """The settings, and what the sums belong to. Plain values only."""

    num_twins: int
    domain_kl: float | None
    subgaussian: float
    num_probes: int
    seed: int = 0
    data: list[str] = field(default_factory=list)
    num_examples: int = 0
    is_noisy: bool = True
    updates: int = 0
    diverged: bool = False
    weights: int | None = None
    #: At the end of the last fit, if no update has followed.
    hessian_trace: float | None = None
    warnings: list[str] = field(default_factory=list)


class DispersionLedger:
    """Adds up the steps, on the training device."""

    def __init__(self, run: DispersionRun, sums: Any = (0.0, 0.0, 0.0)) -> None:
        self.run = run
        #: Σ η²V/σ² (without noise, Σ η²V), the same under the logarithm, and the latest V.
        self._sums = torch.as_tensor(sums, dtype=torch.float64, device="cpu")

    def to(self, device: torch.device) -> "DispersionLedger":
        """Move the sums."""
        self._sums = self._sums.cpu().to(wide_dtype(device)).to(device)
        return self

    def add(self, scaled: Tensor, plain: Tensor, num_parameters: int) -> None:
        """One step's η²V/σ² and V."""
        logarithmic = formulas.dispersion_increment(scaled, num_parameters)
        self._sums = torch.stack([self._sums[0] + scaled, self._sums[1] + logarithmic, plain])
        self.run.updates, self.run.hessian_trace = self.run.updates + 1, None

    def summary(self) -> dict[str, Tensor]:
        """Every logged key."""
        run, n = self.run, self.run.num_examples
        run.diverged |= not bool(self._sums.isfinite().all())
        total, logarithmic, latest = self._sums.cpu().double() * (math.nan if run.diverged else 1)
        values = {"diagnostics/gradient_dispersion": latest}
        if run.is_noisy:
            values["bound/dispersion"] = formulas.dispersion_bound(logarithmic, n)
        if run.domain_kl is not None:
            values["bound/domain_adaptation"] = formulas.domain_adaptation_bound(total, n, run.domain_kl)
        if run.hessian_trace is not None:
            trace = values["diagnostics/hessian_trace"] = total.new_tensor(run.hessian_trace)
            flatness = formulas.trajectory_flatness(total, trace, run.updates, n, run.subgaussian)
            values["diagnostics/trajectory_flatness"] = flatness
        return values

    def state_dict(self) -> dict[str, Any]:
        """A tensor on the host, and plain values."""
        return {"version": FORMAT_VERSION, "run": asdict(self.run), "sums": self._sums.cpu().clone()}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "DispersionLedger":
        """The reverse of ``state_dict``."""
        check_version(state, FORMAT_VERSION, "GradientDispersion")
        return cls(DispersionRun(**copy.deepcopy(state["run"])), state["sums"])
