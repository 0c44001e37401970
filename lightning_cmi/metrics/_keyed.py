"""The base of our metrics: sums in float64, and the keys that are logged from them."""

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

#: A metric's states, by attribute.
Sums = SimpleNamespace
_mean = partial(torch.mean, dim=-1)


@dataclass(frozen=True)
class Key:
    """One logged number, ``combine(values(sums))``.

    Attributes:
        name: The key in the logs. A ``bound/`` key over pairs is logged with its interval.
        label: Its name in tables. ``{}`` stands for the decision function.
        values: From the metric's sums to one value per pair, from ``floor`` to ``ceiling``.
        combine: From those values, along their last dimension, to the number. If ``pooled``, it reads their mean alone.
        pooled: Whether ``pool_runs`` gives it.
        source: Who the bound is due to, for the closing table.
        row: Its place in the table of ``lightning-cmi table``, if it has one.
        needs_runs: Whether it varies between runs mainly through what one run cannot see: the start and the
            trajectory. One run's interval is then logged, but no table or chart shows it.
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
        return self.pooled and self.name.startswith("bound/")

    @property
    def is_root(self) -> bool:
        """Whether the number is the root of a mean, and not the mean itself."""
        return self.combine is not _mean

    def of_means(self, means: Tensor) -> Tensor:
        """The number, for each of some means of the values."""
        return self.combine(means[..., None])

    def interval(self, sums: Sums, widening: float) -> Tensor:
        """The two ends of one run's 95% interval."""
        return self.of_means(self.run_ends(sums, widening))

    def independent_ends(self, values: Tensor) -> Tensor:
        """The 95% interval for the mean of some values, were they independent."""
        return mean_interval(values, self.ceiling)

    def run_error(self, sums: Sums) -> Tensor:
        """The standard error of the mean of one run's values."""
        return standard_error(self.values(sums))

    def run_ends(self, sums: Sums, widening: float) -> Tensor:
        """The 95% interval for that mean. ``widening`` allows for the noise that the pairs share."""
        return mean_interval(self.values(sums), self.ceiling, widening)


def widening(own: Sums, of_run: Sequence[Sums]) -> float:
    """How many times wider a metric's interval must be, because the pairs share their noise.

    ``of_run`` has the sums of all metrics of the same run, that of the run's test first.
    """
    if hasattr(own, "sharing"):
        return shared_noise_factor(own.sharing, of_run[0].llr)
    # The baselines' sums hold no noise, but it moves their weights. They borrow the factor for known batches.
    lenders = [sums for sums in of_run if hasattr(sums, "sharing")]
    return shared_noise_factor(lenders[-1].sharing) if lenders else 1.0


def interval_keys(key: str) -> tuple[str, str]:
    """``bound/cmi`` has the interval ``bound_low/cmi`` to ``bound_high/cmi``."""
    return key.replace("/", "_low/"), key.replace("/", "_high/")


class KeyedMetric(Metric):
    """``compute`` gives the first of ``keys``. A callback logs them all."""

    is_differentiable = False
    higher_is_better = False
    full_state_update = True
    keys: Sequence[Key]
    #: What a state is called in a callback's checkpoint, where that is not its own name. None leaves it out.
    _stored_as: Mapping[str, str | None] = {}
    #: The states that count, and so still hold once training has diverged.
    _counts: ClassVar[tuple[str, ...]] = ()
    #: The states that the first release did not store. They start from 0 where they are missing.
    _newer: ClassVar[tuple[str, ...]] = ()
    #: In a callback, all our metrics of its run, this one included.
    _of_run: Sequence["KeyedMetric"] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        """A plain attribute, such as a state, needs none of the checks that would take half the time of an update."""
        if name in vars(self):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def compute(self) -> Tensor:
        """The estimate over the steps so far. It is NaN once any sum is not finite."""
        return self.keys[0].combine(self.keys[0].values(self._sums()))

    def _add_sum(self, name: str, *shape: int, start: float = 0.0) -> None:
        self.add_state(
            name,
            torch.full(shape, start, dtype=torch.float64),
            dist_reduce_fx=_join,
            persistent=True,
        )

    def _sums(self, on_host: bool = False, diverged: bool = False) -> Sums:
        """One pair that has diverged spoils all, also where a formula would clamp it or leave it out."""
        states = {name: getattr(self, name) for name in self._defaults}
        sums = {name: state.cpu().double() for name, state in states.items()} if on_host else states
        is_sound = torch.stack([state.isfinite().all() for state in sums.values()]).all() & (
            not diverged
        )
        return Sums(
            **{
                k: x if k in self._counts else torch.where(is_sound, x, math.nan)
                for k, x in sums.items()
            }
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> Any:
        """Follow a model to its device, but not to its dtype."""
        device = fn(torch.zeros((), dtype=torch.float32, device=self.device)).device
        return super()._apply(
            lambda tensor: transfer(tensor, device, wide_dtype(device)), exclude_state
        )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Torchmetrics would take any shape from any device, and keep the value that it computed last."""
        if any(prefix + name in state_dict for name in self._defaults):
            for name in self._newer:
                state_dict.setdefault(prefix + name, self._defaults[name])
        for name in self._defaults:
            if (saved := state_dict.get(prefix + name)) is not None:
                own = getattr(self, name)
                if saved.shape != own.shape:
                    raise ValueError(
                        f"The saved `{name}` has shape {tuple(saved.shape)}, not {tuple(own.shape)}. "
                        "Load it into a metric of the same class and `num_pairs`."
                    )
                state_dict[prefix + name] = transfer(saved, own.device, own.dtype)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._computed, self._update_count = None, max(self._update_count, 1)


def has_diverged(metrics: Sequence[KeyedMetric]) -> bool:
    """Whether any of their sums is not finite. It waits for the device."""
    totals = [getattr(metric, name).sum() for metric in metrics for name in metric._defaults]
    return not bool(torch.stack(totals).isfinite().all())


def _join(per_process: Tensor) -> Tensor:
    return per_process.flatten(0, 1)
