"""The sums of GradientDispersion."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_cmi.functional import _dispersion as formulas
from lightning_cmi.metrics._keyed import Key, KeyedMetric, Sums

_scalar = partial(Key, pooled=False)


class Dispersion(KeyedMetric):
    """Σ η²V/σ² (without noise, Σ η²V), the same under the logarithm, and the latest V, for ``n`` training examples."""

    _counts = ("steps", "trace_step")
    total: Tensor
    logarithmic: Tensor
    latest: Tensor
    steps: Tensor

    def __init__(
        self, n: int, is_noisy: bool, domain_kl: float | None, subgaussian: float, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._n, self._is_noisy, self._domain_kl, self._subgaussian = (
            n,
            is_noisy,
            domain_kl,
            subgaussian,
        )
        for name in ("total", "logarithmic", "latest", "steps", "hessian_trace", "trace_step"):
            self._add_sum(name)

    def update(
        self, scaled_dispersion: Tensor, dispersion: Tensor, num_parameters: int, is_applied: Tensor
    ) -> None:
        """Add one step's η²V/σ² and V, all scalars. A step that was not applied changes nothing."""
        scaled_dispersion = torch.where(is_applied, scaled_dispersion, 0)
        self.logarithmic = self.logarithmic + formulas.dispersion_increment(
            scaled_dispersion, num_parameters
        )
        self.total = self.total + scaled_dispersion
        self.latest = torch.where(is_applied, dispersion, self.latest)
        self.steps = self.steps + is_applied

    def set_hessian_trace(self, trace: float) -> None:
        """The trace at the current weights. It is logged until the next update."""
        self.hessian_trace, self.trace_step = self.steps.new_tensor(trace), self.steps

    @property
    def keys(self) -> Sequence[Key]:  # type: ignore[override]
        return list(self._keys())

    def _keys(self) -> Iterator[Key]:
        n, kl = self._n, self._domain_kl
        yield _scalar("diagnostics/gradient_dispersion", "Gradient dispersion", lambda s: s.latest)
        if self._is_noisy:
            yield _scalar(
                "bound/dispersion",
                "Dispersion",
                lambda s: formulas.dispersion_bound(s.logarithmic, n),
            )
        if kl is not None:
            yield _scalar(
                "bound/domain_adaptation",
                "Adaptation",
                lambda s: formulas.domain_adaptation_bound(s.total, n, kl),
            )
        if 0 < self.trace_step == self.steps:
            yield _scalar("diagnostics/hessian_trace", "Hessian trace", lambda s: s.hessian_trace)
            yield _scalar("diagnostics/trajectory_flatness", "Flatness", self._flatness)

    def _flatness(self, sums: Sums) -> Tensor:
        return formulas.trajectory_flatness(
            sums.total, sums.hessian_trace, sums.steps, self._n, self._subgaussian
        )
