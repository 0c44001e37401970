"""The metric of the ``GradientDispersion`` callback, which feeds it one dispersion per update."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_cmi.functional import _dispersion as formulas
from lightning_cmi.metrics._keyed import Key, KeyedMetric, Sums

#: A key with one value for the whole run. It has no interval, and is not pooled.
_scalar_key = partial(Key, pooled=False)


class Dispersion(KeyedMetric):
    """Adds up the dispersion V = ‖G - c‖² of the applied gradient G about a held-out mean c.

    Below, η is the learning rate, σ the noise's standard deviation, and d the number of parameters.
    All states are scalars.

    Args:
        num_examples: The size of the training set.
        is_noisy: Whether the optimizer adds noise. Without noise there is no bound.
        domain_kl: KL(source ‖ target) for ``bound/domain_adaptation``, or None to leave that out.
        subgaussian: The training loss's subgaussian constant, for the flatness.

    Attributes:
        total: Σ η²V/σ², or Σ η²V without noise.
        logarithmic: Σ d ln(1 + η²V/(dσ²)).
        latest: V at the latest update.
        steps: The number of updates.
        hessian_trace: The trace of the training loss's Hessian, if it has been measured.
        trace_step: The number of updates at which it was measured, or 0.
    """

    _counts = ("steps", "trace_step")
    total: Tensor
    logarithmic: Tensor
    latest: Tensor
    steps: Tensor
    hessian_trace: Tensor
    trace_step: Tensor

    def __init__(
        self,
        num_examples: int,
        *,
        is_noisy: bool,
        domain_kl: float | None,
        subgaussian: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._num_examples = num_examples
        self._is_noisy = is_noisy
        self._domain_kl = domain_kl
        self._subgaussian = subgaussian
        for name in ("total", "logarithmic", "latest", "steps", "hessian_trace", "trace_step"):
            self._add_sum(name)

    def update(
        self, scaled_dispersion: Tensor, dispersion: Tensor, num_parameters: int, is_applied: Tensor
    ) -> None:
        """Add one step's η²V/σ² and V, both scalars, unless a GradScaler has skipped the step."""
        scaled_dispersion = torch.where(is_applied, scaled_dispersion, 0)
        increment = formulas.dispersion_increment(scaled_dispersion, num_parameters)
        self.logarithmic = self.logarithmic + increment
        self.total = self.total + scaled_dispersion
        self.latest = torch.where(is_applied, dispersion, self.latest)
        self.steps = self.steps + is_applied

    def set_hessian_trace(self, trace: float) -> None:
        """Give the Hessian's trace at the current weights. It is logged until the next update."""
        self.hessian_trace = self.steps.new_tensor(trace)
        self.trace_step = self.steps

    @property
    def keys(self) -> Sequence[Key]:  # type: ignore[override]
        """The keys that are defined at present."""
        return list(self._keys())

    def _keys(self) -> Iterator[Key]:
        num_examples = self._num_examples
        domain_kl = self._domain_kl
        yield _scalar_key(
            "diagnostics/gradient_dispersion", "Gradient dispersion", lambda sums: sums.latest
        )
        if self._is_noisy:
            yield _scalar_key(
                "bound/dispersion",
                "Dispersion",
                lambda sums: formulas.dispersion_bound(sums.logarithmic, num_examples),
            )
        if domain_kl is not None:
            yield _scalar_key(
                "bound/domain_adaptation",
                "Adaptation",
                lambda sums: formulas.domain_adaptation_bound(sums.total, num_examples, domain_kl),
            )
        is_trace_current = self.trace_step > 0 and self.trace_step == self.steps
        if is_trace_current:
            yield _scalar_key(
                "diagnostics/hessian_trace", "Hessian trace", lambda sums: sums.hessian_trace
            )
            yield _scalar_key("diagnostics/trajectory_flatness", "Flatness", self._flatness)

    def _flatness(self, sums: Sums) -> Tensor:
        return formulas.trajectory_flatness(
            sums.total, sums.hessian_trace, sums.steps, self._num_examples, self._subgaussian
        )
