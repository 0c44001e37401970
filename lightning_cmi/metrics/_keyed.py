"""The base of the package's metrics: sums in float64, and the keys that are logged from them.

A ``KeyedMetric`` adds up the terms of each update, and declares a ``Key`` for each number that can
be read from its sums. The dashboard, the closing tables and ``pool_runs`` all work from those
keys, so nothing else lists them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_cmi._base.tensors import transfer, wide_dtype
from lightning_cmi.functional._intervals import mean_interval, shared_noise_factor, standard_error

#: A metric's states at one moment, as attributes: ``sums.llr``, ``sums.kl`` and so on.
Sums = SimpleNamespace
_mean = partial(torch.mean, dim=-1)


@dataclass(frozen=True)
class Key:
    """The definition of one logged number, which is ``combine(values(sums))``.

    Attributes:
        name: The key in the logs. A pooled ``bound/`` key is logged with its interval.
        label: Its name in tables. ``{}`` stands for the decision function.
        values: Maps the metric's sums to one value per pair, shape (pairs,).
        combine: Maps such values, (..., pairs), to the number, (...). For a pooled key it must
            depend on their mean alone.
        floor: The lowest that a pair's value can be.
        ceiling: The highest that a pair's value can be.
        pooled: Whether ``pool_runs`` gives this key.
        source: Who the bound is due to, for the closing table.
        row: Its place in the table of ``lightning-cmi table``, if it has one.
        needs_runs: Whether it varies between runs mainly through the start and the trajectory,
            which one run cannot see. One run's interval is then logged, but no table or chart
            shows it.
    """

    name: str
    label: str
    values: Callable[[Sums], Tensor]
    combine: Callable[[Tensor], Tensor] = _mean
    floor: float = 0.0
    ceiling: float = math.inf
    pooled: bool = True
    source: str = ""
    row: int | None = None
    needs_runs: bool = False

    @property
    def has_interval(self) -> bool:
        """Whether the ends of a 95% interval are logged beside the number."""
        return self.pooled and self.name.startswith("bound/")

    @property
    def is_root(self) -> bool:
        """Whether the number is the root of a mean, and not the mean itself."""
        return self.combine is not _mean

    def of_means(self, means: Tensor) -> Tensor:
        """The number that each of some means of the values would give, in the same shape."""
        return self.combine(means[..., None])

    def interval(self, sums: Sums, widening: float) -> Tensor:
        """The ends of one run's 95% interval for the number, (2,)."""
        return self.of_means(self.run_ends(sums, widening))

    def independent_ends(self, values: Tensor) -> Tensor:
        """The ends of the 95% interval, (2,), for the mean of independent ``values``, (count,)."""
        return mean_interval(values, self.ceiling)

    def run_error(self, sums: Sums) -> Tensor:
        """The standard error of the mean of one run's values, a scalar."""
        return standard_error(self.values(sums))

    def run_ends(self, sums: Sums, widening: float) -> Tensor:
        """The ends of the 95% interval for the mean of one run's values, (2,).

        The pairs of a run share their noise, so the interval is ``widening`` times as wide as that
        of independent values.
        """
        return mean_interval(self.values(sums), self.ceiling, widening)


def widening(own: Sums, of_run: Sequence[Sums]) -> float:
    """How many times wider a metric's interval must be, because the pairs share their noise.

    Args:
        own: The sums of that metric.
        of_run: The sums of all metrics of the same run. The first has the ``llr`` of the run's
            test. The last that has ``sharing`` is for a test that knows the batches.
    """
    if hasattr(own, "sharing"):
        return shared_noise_factor(own.sharing, of_run[0].llr)
    # The sums of Li and Negrea hold no noise, but the noise moves the weights at which they are
    # taken. So they use the factor of the test that knows the batches.
    with_sharing = [sums for sums in of_run if hasattr(sums, "sharing")]
    if not with_sharing:
        return 1.0
    return shared_noise_factor(with_sharing[-1].sharing)


def interval_keys(key: str) -> tuple[str, str]:
    """The keys of an interval's ends: ``bound_low/cmi`` and ``bound_high/cmi`` of ``bound/cmi``."""
    return key.replace("/", "_low/"), key.replace("/", "_high/")


class KeyedMetric(Metric):
    """A torchmetrics ``Metric`` whose states are float64 sums, and which declares its ``keys``.

    ``compute`` gives the first of the keys, and a callback logs them all. A subclass makes its
    states with ``_add_sum``, and names the arguments of its ``update`` after the terms it needs.
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = True
    keys: Sequence[Key]
    #: The name of a state in a callback's checkpoint, where that differs. None leaves it out.
    _stored_as: Mapping[str, str | None] = {}
    #: The states that only count, and so remain true once training has diverged.
    _counts: ClassVar[tuple[str, ...]] = ()
    #: The states that the first release did not store. They start from 0 where they are missing.
    _optional_states: ClassVar[tuple[str, ...]] = ()
    #: In a callback, all the built-in metrics of its run, this one included.
    _of_run: Sequence["KeyedMetric"] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        """Replace an existing plain attribute, such as a state, directly.

        The checks of ``Metric`` and ``nn.Module`` would take half the time of an update.
        """
        if name in vars(self):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    @property
    def possible_keys(self) -> Sequence[Key]:
        """The ``keys``, with any that are logged at some steps only. The first names the metric."""
        return self.keys

    def compute(self) -> Tensor:
        """Return the estimate over the steps so far, a scalar. It is NaN if a sum is not finite."""
        key = self.keys[0]
        return key.combine(key.values(self._sums()))

    def _note_update_without_terms(self) -> None:
        """Take note of an update that held no member: it moves the weights, but adds to no sum."""

    def _add_sum(self, name: str, *shape: int, start: float = 0.0) -> None:
        """Add a state of this shape. Across processes, it is joined along its first dimension."""
        self.add_state(
            name,
            torch.full(shape, start, dtype=torch.float64),
            dist_reduce_fx=_join_processes,
            persistent=True,
        )

    def _sums(self, *, on_host: bool = False, as_nan: bool = False) -> Sums:
        """The states, for the keys to read.

        If any entry is not finite, all states but the counts come back as NaN. Otherwise a formula
        could clamp the pair that has diverged, or leave it out, and give an ordinary number.

        Args:
            on_host: Give float64 tensors on the CPU.
            as_nan: Give NaN even if this metric's own states are finite.
        """
        states = {name: getattr(self, name) for name in self._defaults}
        if on_host:
            states = {name: state.cpu().double() for name, state in states.items()}
        is_valid = torch.stack([state.isfinite().all() for state in states.values()]).all()
        if as_nan:
            is_valid = torch.zeros_like(is_valid)
        for name, state in states.items():
            if name not in self._counts:
                states[name] = torch.where(is_valid, state, math.nan)
        return Sums(**states)

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> Any:
        """Follow a model to its device, but not to its dtype."""
        device = fn(torch.zeros((), dtype=torch.float32, device=self.device)).device
        return super()._apply(
            lambda tensor: transfer(tensor, device, wide_dtype(device)), exclude_state
        )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Load the states, after checking their shapes and moving them to this metric's device.

        Torchmetrics would take any shape from any device, and keep the value that it computed last.
        """
        if any(prefix + name in state_dict for name in self._defaults):
            for name in self._optional_states:
                state_dict.setdefault(prefix + name, self._defaults[name])
        for name in self._defaults:
            saved = state_dict.get(prefix + name)
            if saved is None:
                continue
            own = getattr(self, name)
            if saved.shape != own.shape:
                raise ValueError(
                    f"The saved `{name}` has shape {tuple(saved.shape)}, not {tuple(own.shape)}. "
                    "Load it into a metric of the same class and `num_pairs`, or number of folds."
                )
            state_dict[prefix + name] = transfer(saved, own.device, own.dtype)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._computed = None
        # With a count of 0, torchmetrics would warn that `compute` comes before any `update`.
        self._update_count = max(self._update_count, 1)


def has_diverged(metrics: Sequence[KeyedMetric]) -> bool:
    """Whether any sum of these metrics is not finite. It waits for the device."""
    totals = [getattr(metric, name).sum() for metric in metrics for name in metric._defaults]
    return not bool(torch.stack(totals).isfinite().all())


def _join_processes(per_process: Tensor) -> Tensor:
    """From shape (processes, pairs, ...) to (processes × pairs, ...)."""
    return per_process.flatten(0, 1)
