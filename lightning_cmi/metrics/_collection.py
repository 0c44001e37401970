"""All the metrics of one run. They own every sum, and a callback logs what they compute."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from lightning_cmi._base.run import Run
from lightning_cmi._base.tensors import off_mps, transfer, wide_dtype
from lightning_cmi.metrics._diagnostics import GradientSizes, Occurrences
from lightning_cmi.metrics._keyed import (
    Key,
    KeyedMetric,
    Sums,
    has_diverged,
    interval_keys,
    widening,
)
from lightning_cmi.metrics._leave_one_out import HiddenLeaveOneOut, LeaveOneOut
from lightning_cmi.metrics._own import SEPARABLE_TERMS, load_own_state, named_terms, own_state
from lightning_cmi.metrics._pairs import (
    CMI,
    HiddenTotalVariation,
    KnownTotalVariation,
    Li,
    LlrMetric,
    Negrea,
    OptimizedCMI,
    TotalVariation,
)


def pair_metrics(run: Run) -> list[KeyedMetric]:
    """Those of ``CMIBound``. The first holds the ``llr`` of the run's test."""
    count, hidden = len(run.member), run.settings["hide_batches"]
    first = HiddenTotalVariation if hidden else TotalVariation
    rest: tuple[Any, ...] = (
        Negrea,
        Li,
        OptimizedCMI,
        GradientSizes,
        Occurrences,
        *[KnownTotalVariation] * hidden,
    )
    ours = [first(count), CMI(count, run.settings["decision"]), *(make(count) for make in rest)]
    leader, *others = [metric for metric in ours[hidden:] if isinstance(metric, LlrMetric)]
    for metric in others:
        metric._follow(leader)
    return ours


def member_metrics(run: Run) -> list[KeyedMetric]:
    """Those of ``LeaveOneOutBound``."""
    return [(HiddenLeaveOneOut if run.settings["hide_batches"] else LeaveOneOut)(len(run.member))]


class Reading(NamedTuple):
    """A key with its metric's sums on the host, and the factor by which the shared noise widens its interval."""

    key: Key
    sums: Sums
    widening: float


class RunMetrics(MetricCollection):
    """Our metrics, each under its first key, and the user's ``own``, which may ask for the ``offered`` terms."""

    def __init__(
        self, own: Mapping[str, Metric] | None = None, offered: Sequence[str] = ()
    ) -> None:
        super().__init__({}, compute_groups=False)
        self._own = {
            key: (metric, named_terms(metric, offered)) for key, metric in (own or {}).items()
        }
        self._ours: list[tuple[KeyedMetric, list[str]]] = []
        self._unsaved: list[str] = []
        self.updates = self._restarted_at = 0
        self._modules.update(own or {})

    def restart(self, ours: Sequence[KeyedMetric], state: Mapping[str, Any] | None = None) -> None:
        """Take these metrics as ours, with the sums of a stored ``state`` if there is one."""
        taken = {
            name
            for metric in ours
            for key in metric.keys
            for name in (key.name, *interval_keys(key.name))
        }
        if clash := taken & self._own.keys():
            raise ValueError(
                f"`metrics` has the key `{clash.pop()}`, which is one of ours. Choose another."
            )
        for metric in ours:
            metric.sync_on_compute = metric._to_sync = False
            metric._of_run = tuple(ours)
            if state is not None:
                sums = {
                    name: torch.as_tensor(state["sums"][stored], dtype=torch.float64)
                    for name, stored in _stored(metric)
                    if stored in state["sums"] or name not in metric._newer
                }
                metric.load_state_dict(sums, strict=False)
        self._ours = [(metric, named_terms(metric)) for metric in ours]
        self.updates = self._restarted_at = state["run"]["updates"] if state else 0
        saved = state["metrics"] if state else {}
        self._unsaved = [
            k
            for k, (x, _) in self._own.items()
            if state and not load_own_state(x, saved.get(k, {}))
        ]
        self._modules.clear()
        self._modules.update(
            {
                metric.keys[0].name if metric.keys else type(metric).__name__: metric
                for metric in ours
            }
        )
        self._modules.update({key: metric for key, (metric, _) in self._own.items()})

    def update(self, **terms: Any) -> None:  # type: ignore[override]
        """Add one update. Without terms, no member was in it, and only the user's metrics need to hear of it."""
        for metric, names in self._ours if terms else ():
            metric.update(*(terms[name] for name in names))
        for own, names in self._own.values():
            own.update(
                **{
                    name: terms[name].clone() if terms else torch.zeros_like(self.llr)
                    for name in names
                }
            )
        self.updates += 1

    def compute(self) -> dict[str, Tensor]:
        """The value of every logged key, as float64 scalars on the CPU."""
        if not self._ours:
            raise RuntimeError(
                "These metrics have not seen any training yet. Call `trainer.fit` first."
            )
        values = {}
        for key, sums, factor in self.readings():
            values[key.name] = key.combine(key.values(sums))
            if key.has_interval:
                values.update(zip(interval_keys(key.name), key.interval(sums, factor), strict=True))
        left_out = [*self._unsaved, *self.undefined()] if self._own else []
        for name, (metric, _) in self._own.items():
            if name not in left_out:
                values.update(
                    {
                        k: x * (math.nan if self.diverged else 1)
                        for k, x in _scalars(name, metric.compute())
                    }
                )
        return values

    def reset(self) -> None:
        """Emptied sums would read too low, with nothing to show it."""
        raise TypeError(
            "These metrics cover the whole run, and cannot be reset. Use a new callback for a new model."
        )

    def sums(self) -> list[Sums]:
        """Those of each of our metrics, on the host. Once one has diverged, all are NaN."""
        diverged = self.diverged
        return [metric._sums(on_host=True, diverged=diverged) for metric, _ in self._ours]

    def readings(self) -> Iterator[Reading]:
        """Each of our keys that is defined."""
        found, undefined = self.sums(), self.undefined()
        for (metric, _), sums in zip(self._ours, found, strict=True):
            factor = widening(sums, found)
            yield from (
                Reading(key, sums, factor) for key in metric.keys if key.name not in undefined
            )

    @property
    def declared(self) -> list[Key]:
        """Each of our keys."""
        return [key for metric, _ in self._ours for key in metric.keys]

    @property
    def names(self) -> set[str]:
        """Every key that may be logged."""
        return {
            *self._own,
            *(name for key in self.declared for name in (key.name, *interval_keys(key.name))),
        }

    @property
    def llr(self) -> Tensor:
        """The log-likelihood ratios of the run's test."""
        return self._ours[0][0].llr  # type: ignore[return-value]

    @property
    def diverged(self) -> bool:
        """Whether any of our sums is not finite. It waits for the device."""
        return has_diverged([metric for metric, _ in self._ours])

    def needing_separable(self) -> list[str]:
        """The keys that need each member's own gradient."""
        ours = [
            key.name
            for metric, names in self._ours
            if set(names) & set(SEPARABLE_TERMS)
            for key in metric.keys
        ]
        return ours + [
            key for key, (x, _) in self._own.items() if set(named_terms(x)) & set(SEPARABLE_TERMS)
        ]

    def undefined(self) -> list[str]:
        """Those keys, once a step was not separable. It waits for the device."""
        counts = [metric.inseparable for metric, _ in self._ours if isinstance(metric, Occurrences)]
        return self.needing_separable() if counts and bool(counts[0].any()) else []

    def own_problem(self, asked: int, count: int) -> str | None:
        """Why the user's metrics cannot follow ``count`` pairs, where ``asked`` were asked for, from here on."""
        if self._unsaved:
            return (
                f"The checkpoint holds no state for the metric `{self._unsaved[0]}`, so it would miss the earlier "
                "steps. Resume with the same `metrics`, or start from scratch."
            )
        for key, (metric, _) in self._own.items():
            if not self._ours and metric.update_called:
                return f"`{key}` has been updated before, and would add this run to that. Give each callback a new one."
            if count < asked and any(
                asked in getattr(state, "shape", ()) for state in own_state(metric).values()
            ):
                return f"`{key}` is made for {asked} pairs, but the data allows {count}. Give both `num_pairs={count}`."
        return None

    def own_warnings(self) -> Iterator[str]:
        """One for each of the user's metrics that has lost some updates."""
        for key, (metric, _) in self._own.items():
            if metric.update_count < self.updates - self._restarted_at:
                yield (
                    f"`{key}` has been reset, so it misses the earlier steps. Lightning resets a metric that is passed "
                    "to `self.log` every epoch: leave its logging to the callback."
                )

    def spoil(self) -> None:
        """Make every value NaN from here on."""
        for metric, _ in self._ours:
            metric.load_state_dict(vars(metric._sums(diverged=True)), strict=False)

    def move(self, device: torch.device) -> None:
        """Move the sums. The user's are copied, since spawned processes would otherwise add to the same memory."""

        def moved(state: Tensor) -> Tensor:
            return transfer(
                state, device, wide_dtype(device) if state.dtype == torch.float64 else state.dtype
            )

        for metric, _ in self._ours:
            metric.to(device)
        for own, _ in self._own.values():
            own._apply(moved)

    def stored(self) -> dict[str, Any]:
        """The ``sums`` and ``metrics`` of a callback's state: copies on the host."""
        sums = {
            stored: getattr(x, name).cpu().double().clone()
            for x, _ in self._ours
            for name, stored in _stored(x)
        }
        own = {
            key: own_state(metric)
            for key, (metric, _) in self._own.items()
            if key not in self._unsaved
        }
        return {"sums": sums, "metrics": own}


def _stored(metric: KeyedMetric) -> list[tuple[str, str]]:
    return [
        (name, stored) for name in metric._defaults if (stored := metric._stored_as.get(name, name))
    ]


def _scalars(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Mapping):
        for part, inner in value.items():
            yield from _scalars(f"{name}/{part}", inner)
    elif (
        tensor := torch.as_tensor(off_mps(value), dtype=torch.float64, device="cpu")
    ).numel() == 1:
        yield name, tensor.detach().reshape(())
    else:
        raise ValueError(
            f"`{name}` computes shape {tuple(tensor.shape)}. Return one number, or a dict of numbers."
        )
