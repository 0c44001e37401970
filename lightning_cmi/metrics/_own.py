"""The names of a step's terms, and the handling of the user's own metrics that add them up.

A term is a tensor of shape (num_pairs,) that the engine gives for one update. A metric asks for
terms by naming the arguments of its ``update`` after them. ``CMIBound`` checks the user's metrics
with ``check_own``, and ``RunMetrics`` saves and loads them with the other functions here.
"""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

#: The terms that need the member's own gradient. They are 0 in a step that is not separable.
SEPARABLE_TERMS = (
    "squared_gradient",
    "squared_incoherence",
    "squared_gradient_norm",
    "training_set_incoherence",
    "two_sample_incoherence",
)
#: All terms. ``docs/extending.md`` defines each.
TERMS = (
    "squared_shift",
    "noise_product",
    "hidden_llr_increment",
    "occurrences",
    "inseparable",
    *SEPARABLE_TERMS,
)


def named_terms(metric: Metric, offered: Collection[str] = ()) -> list[str]:
    """The names that a metric's ``update`` asks for, in the order of its arguments.

    These are the arguments that are terms or have no default. ``**kwargs`` asks for all the
    ``offered`` terms.
    """
    names: list[str] = []
    for parameter in inspect.signature(metric.update).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            names += [name for name in offered if name not in names]
        elif parameter.default is parameter.empty or parameter.name in TERMS:
            names.append(parameter.name)
    return names


def check_own(metrics: Any, offered: Collection[str]) -> dict[str, Metric]:
    """Check the ``metrics`` argument of a callback, and return it as a dict.

    It also turns the metrics' synchronisation off, since every process gets the same terms.
    """
    is_mapping = hasattr(metrics, "items")
    if not is_mapping or not all(isinstance(metric, Metric) for _, metric in metrics.items()):
        raise TypeError(
            "`metrics` must be a dict from each key to an instance of a torchmetrics `Metric`."
        )
    if len({id(metric) for _, metric in metrics.items()}) < len(metrics):
        raise ValueError(
            "`metrics` has one metric under two keys, so it would count each step twice. "
            "Use a clone."
        )
    for key, metric in metrics.items():
        if not isinstance(key, str) or not key or "." in key:
            raise ValueError(
                f"`metrics` has the key {key!r}. Use a name without dots, such as 'bound/mine'."
            )
        names = named_terms(metric, offered)
        if not names or not set(names) <= set(offered):
            raise ValueError(
                f"The `update` of `{key}` takes ({', '.join(names)}). Name its arguments after the "
                f"terms that it needs, out of: {', '.join(offered)}."
            )
        for part in _parts(metric).values():
            part.sync_on_compute = False
            part.dist_sync_on_step = False
            part._to_sync = False
    return dict(metrics.items())


def own_state(metric: Metric) -> dict[str, Any]:
    """Host copies of all of a metric's states, persistent or not, also of the metrics inside it."""
    saved: dict[str, Any] = {}
    for prefix, part in _parts(metric).items():
        for name, state in part.metric_state.items():
            if isinstance(state, Tensor):
                saved[f"{prefix}.{name}"] = state.detach().cpu().clone()
            else:
                saved[f"{prefix}.{name}"] = [item.cpu() for item in state]
    return saved


def load_own_state(metric: Metric, saved: Mapping[str, Any]) -> bool:
    """Load what ``own_state`` gave.

    Returns:
        Whether it was loaded. The states of another class are not, and then nothing changes.
    """
    if saved.keys() != own_state(metric).keys():
        return False
    for prefix, part in _parts(metric).items():
        for name, state in part.metric_state.items():
            value = saved[f"{prefix}.{name}"]
            if isinstance(state, Tensor):
                setattr(part, name, _as_tensor(value))
            else:
                setattr(part, name, [_as_tensor(item) for item in value])
        part._computed = None
        part._update_count = 1  # or torchmetrics would warn that `compute` comes too early
    return True


def _parts(metric: Metric) -> dict[str, Metric]:
    """The metric itself and every metric inside it, by their prefixes."""
    return {prefix: part for prefix, part in metric.named_modules() if isinstance(part, Metric)}


def _as_tensor(value: Any) -> Tensor:
    """A new tensor from a saved state, which is a list or a number if it has been through JSON."""
    if isinstance(value, Tensor):
        return value.clone()
    is_real = torch.tensor(value).is_floating_point()
    return torch.tensor(value, dtype=torch.float64 if is_real else None)
