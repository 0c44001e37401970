"""All that a study does with a `CMIBound` among its Trainer's callbacks.

That callback's bounds are called *live*, since they are measured during training. `_worker` gives
the callback its twins and stores its state, and `_estimates` pools those states over the runs.
"""

import json
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

from lightning_cmi._base.history import History
from lightning_cmi._base.stored import as_json
from lightning_cmi._callbacks.cmi_bound import CMIBound
from lightning_cmi._lightning.run_size import PAIRS
from lightning_cmi._report.pooling import pool
from lightning_cmi._report.runs import load_runs
from lightning_cmi.metrics._keyed import interval_keys
from lightning_cmi.metrics._pairs import CMI, TotalVariation

#: The live bounds that a study's figure and its TensorBoard chart show by default.
MAIN_LIVE_BOUNDS = (CMI.keys[0].name, TotalVariation.keys[0].name)


class LiveBound(NamedTuple):
    """A live bound, pooled over runs, with the ends of its 95% interval."""

    key: str
    value: float
    low: float
    high: float


def supply_twins(trainer: Any, dataset: Any, unchosen: np.ndarray) -> None:
    """Give a `CMIBound` that has no twins the examples that the run does not train on.

    Its default number of pairs is fixed too, since a study's stored settings name that number.

    Args:
        trainer: The run's Trainer, before its fit.
        dataset: The training data, so that twins get the training transforms.
        unchosen: (n,) indices into `dataset`.
    """
    callback = _find_callback(trainer)
    if callback is None:
        return
    callback._num_pairs = callback._num_pairs or PAIRS.most
    if callback._twins is None:
        callback._twins = Subset(dataset, unchosen.tolist())


def live_settings(trainer: Any) -> dict[str, Any]:
    """Return the arguments of the Trainer's `CMIBound`, if it has one."""
    callback = _find_callback(trainer)
    if callback is None:
        return {}
    return {
        "twins": callback._twins,
        "num_pairs": callback._num_pairs or PAIRS.most,
        "engine": callback._engine,
        "seed": callback._given_seed,
        **callback._settings,
    }


def live_state(trainer: Any) -> str | None:
    """Return the state of the Trainer's `CMIBound` as JSON, if it has one."""
    callback = _find_callback(trainer)
    if callback is None:
        return None
    state = callback.state_dict()
    if "history" in state:  # a study never plots it, and would store it again at every evaluation
        state["history"] = History().as_stored()
    return as_json(state)


def pooled_bounds(states: list[str]) -> list[LiveBound]:
    """Pool the results of `live_state` from runs of one setting, and return each bound."""
    if not states:
        return []
    pooled = pool([one for state in states for one in load_runs(json.loads(state))])
    bounds = []
    for key, value in pooled.items():
        if key.startswith("bound/"):
            low_key, high_key = interval_keys(key)
            bounds.append(LiveBound(key, value, pooled[low_key], pooled[high_key]))
    return bounds


def _find_callback(trainer: Any) -> CMIBound | None:
    found = [callback for callback in trainer.callbacks if isinstance(callback, CMIBound)]
    if len(found) > 1:
        raise ValueError(
            f"The Trainer has {len(found)} CMIBound callbacks, but a study reports on one. Remove "
            "the others."
        )
    return found[0] if found else None
