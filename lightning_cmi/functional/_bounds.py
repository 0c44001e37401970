"""From the pairs' sums to the reported numbers."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_cmi.functional._intervals import mean_interval


def exposure(llr: Tensor) -> Tensor:
    """How far the run gives each member away, from 0 to 1."""
    return torch.tanh(llr / 2).abs()


def _same(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Estimator:
    """A number of the form ``outer(mean over pairs of inner(one of the sums))``, with inner in [0, ceiling]."""

    source: str
    inner: Callable[[Tensor], Tensor] = _same
    outer: Callable[[Tensor], Tensor] = _same
    ceiling: float = math.inf

    def __call__(self, sums: Tensor) -> Tensor:
        return self.outer(self.inner(sums).mean(-1))

    @property
    def holds_noise(self) -> bool:
        """Whether the noise that the pairs share enters these sums directly."""
        return self.source not in ("li", "negrea")

    def interval(self, sums: Tensor, llr: Tensor | None = None) -> Tensor:
        """The two ends of the 95% interval. With the run's ``llr`` it allows for the shared noise."""
        return self.outer(mean_interval(self.inner(sums), self.ceiling, llr if self.holds_noise else None))


def _information(llr: Tensor) -> Tensor:
    entropy = torch.special.entr(torch.sigmoid(llr)) + torch.special.entr(torch.sigmoid(-llr))
    return (math.log(2) - entropy).clamp_min(0)


ESTIMATORS = {
    "bound/cmi": Estimator("kl", outer=lambda mean: (2 * mean).sqrt()),
    "bound/tv": Estimator("llr", inner=exposure, ceiling=1.0),
    "bound/negrea": Estimator("negrea", outer=lambda mean: (mean / 2).sqrt()),
    "bound/li": Estimator("li", outer=lambda mean: (8 * mean).sqrt()),
    "pathwise/cmi": Estimator("kl", inner=lambda kl: (2 * kl).sqrt()),
    "pathwise/cmi_opt": Estimator("held_out_kl", inner=lambda kl: (2 * kl).sqrt()),
    "pathwise/negrea": Estimator("negrea", inner=lambda negrea: (negrea / 2).sqrt()),
    "diagnostics/information": Estimator("llr", inner=_information, ceiling=math.log(2)),
}


def interval_keys(key: str) -> tuple[str, str]:
    """``bound/cmi`` has the interval ``bound_low/cmi`` to ``bound_high/cmi``."""
    return key.replace("/", "_low/"), key.replace("/", "_high/")


def held_out_kl(grid: Tensor) -> Tensor:
    """CMI-OPT's split. Of ``kl`` per pair and decision, (pairs, decisions), choose the decision with the lowest
    pathwise value on the even pairs, and return its ``kl`` on the odd ones."""
    best = grid[0::2].sqrt().mean(0).argmin(keepdim=True)
    return grid[1::2].index_select(1, best).squeeze(1)


def trajectory_cmi_bound(kl: Tensor) -> Tensor:
    """``bound/cmi``: √(2 mean kl). Theorem 4.2 of Haghifam et al. (2020), with the mean moved inside the root.

    >>> trajectory_cmi_bound(torch.tensor([0.0, 0.25]))
    tensor(0.5000)
    """
    return ESTIMATORS["bound/cmi"](kl)


def total_variation_bound(llr: Tensor) -> Tensor:
    """``bound/tv``: the mean exposure, mean ``|tanh(llr/2)|``. It is never above 1.

    >>> total_variation_bound(torch.tensor([0.0, 100.0]))
    tensor(0.5000)
    """
    return ESTIMATORS["bound/tv"](llr)


def negrea_bound(negrea: Tensor) -> Tensor:
    """``bound/negrea``: √(mean negrea / 2). Negrea et al. (2019).

    >>> negrea_bound(torch.tensor([0.5]))
    tensor(0.5000)
    """
    return ESTIMATORS["bound/negrea"](negrea)


def li_bound(li: Tensor) -> Tensor:
    """``bound/li``: √(8 mean li). Li et al. (2020), Theorem 9.

    >>> li_bound(torch.tensor([0.5]))
    tensor(2.)
    """
    return ESTIMATORS["bound/li"](li)
