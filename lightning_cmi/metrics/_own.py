"""The terms of a step, and the metrics that users bring to add them up."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

#: These need the member's own gradient. They are 0 in a step that is not separable.
SEPARABLE_TERMS = (
    "squared_gradient",
    "squared_incoherence",
    "squared_gradient_norm",
    "training_set_incoherence",
    "two_sample_incoherence",
)
#: What one step gives for each pair.
TERMS = (
    "squared_shift",
    "noise_product",
    "hidden_llr_increment",
    "occurrences",
    "inseparable",
    *SEPARABLE_TERMS,
)


def named_terms(metric: Metric, offered: Collection[str] = ()) -> list[str]:
    """What a metric's ``update`` asks for: arguments that are terms or have no default, and ``offered`` for ``**``."""
    parameters = inspect.signature(metric.update).parameters.values()
    plain = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    names = [p.name for p in plain if p.default is p.empty or p.name in TERMS]
    return list(
        dict.fromkeys(
            [*names, *(offered if any(p.kind is p.VAR_KEYWORD for p in parameters) else ())]
        )
    )


def check_own(metrics: Any, offered: Collection[str]) -> dict[str, Metric]:
    """The ``metrics`` argument of a callback, checked. Every process gets the same terms, so none is synchronised."""
    if not hasattr(metrics, "items") or not all(
        isinstance(metric, Metric) for _, metric in metrics.items()
    ):
        raise TypeError(
            "`metrics` must be a dict from each key to an instance of a torchmetrics `Metric`."
        )
    if len({id(metric) for _, metric in metrics.items()}) < len(metrics):
        raise ValueError(
            "`metrics` has one metric under two keys, so it would count each step twice. Use a clone."
        )
    for key, metric in metrics.items():
        if not isinstance(key, str) or not key or "." in key:
            raise ValueError(
                f"`metrics` has the key {key!r}. Use a name without dots, such as 'bound/mine'."
            )
        names = named_terms(metric, offered)
        if not names or not set(names) <= set(offered):
            raise ValueError(
                f"The `update` of `{key}` takes ({', '.join(names)}). Name its arguments after the terms that it "
                f"needs, out of: {', '.join(offered)}."
            )
        for part in _parts(metric).values():
            part.sync_on_compute = part.dist_sync_on_step = part._to_sync = False
    return dict(metrics.items())


def own_state(metric: Metric) -> dict[str, Any]:
    """Host copies of all states, persistent or not, also of the metrics inside it."""
    return {
        f"{prefix}.{name}": state.detach().cpu().clone()
        if isinstance(state, Tensor)
        else [x.cpu() for x in state]
        for prefix, part in _parts(metric).items()
        for name, state in part.metric_state.items()
    }


def load_own_state(metric: Metric, saved: Mapping[str, Any]) -> bool:
    """The reverse of ``own_state``. False, with nothing changed, if the states are those of another class."""
    if saved.keys() != own_state(metric).keys():
        return False
    for prefix, part in _parts(metric).items():
        for name, state in part.metric_state.items():
            value = saved[f"{prefix}.{name}"]
            setattr(
                part,
                name,
                _tensor(value) if isinstance(state, Tensor) else [_tensor(x) for x in value],
            )
        part._computed, part._update_count = None, 1
    return True


def _parts(metric: Metric) -> dict[str, Metric]:
    return {prefix: part for prefix, part in metric.named_modules() if isinstance(part, Metric)}


def _tensor(value: Any) -> Tensor:
    """JSON has turned tensors into lists."""
    if isinstance(value, Tensor):
        return value.clone()
    return torch.tensor(
        value, dtype=torch.float64 if torch.tensor(value).is_floating_point() else None
    )
