"""The live bounds of runs that carry `CMIBound`."""

import json
from typing import Any

import numpy as np
from torch.utils.data import Subset

from lightning_cmi._base.stored import as_json
from lightning_cmi._callbacks.cmi_bound import CMIBound
from lightning_cmi._report.pooling import pool
from lightning_cmi._report.runs import load_runs
from lightning_cmi.metrics._keyed import interval_keys


def _find(trainer: Any) -> CMIBound | None:
    found = [callback for callback in trainer.callbacks if isinstance(callback, CMIBound)]
    if len(found) > 1:
        raise ValueError(
            f"The Trainer has {len(found)} CMIBound callbacks, but a study reports on one. Keep one."
        )
    return found[0] if found else None


def supply_twins(trainer: Any, dataset: Any, unchosen: np.ndarray) -> None:
    """Give a `CMIBound` without twins the run's unchosen examples, with the training transforms."""
    if (callback := _find(trainer)) is not None and callback._twins is None:
        callback._twins = Subset(dataset, unchosen.tolist())


def live_settings(trainer: Any) -> dict[str, Any]:
    """The arguments of the Trainer's `CMIBound`, if it has one."""
    if (x := _find(trainer)) is None:
        return {}
    return {
        "twins": x._twins,
        "num_pairs": x._num_pairs,
        "engine": x._engine,
        "seed": x._given_seed,
        **x._settings,
    }


def live_state(trainer: Any) -> str | None:
    """The state of the Trainer's `CMIBound` as JSON, if it has one."""
    if (callback := _find(trainer)) is None:
        return None
    return as_json(callback.state_dict())


def pooled_bounds(states: list[str]) -> list[tuple[Any, ...]]:
    """(key, value, low, high) of each live bound, pooled over these runs, which are of one setting."""
    pooled = (
        pool([one for state in states for one in load_runs(json.loads(state))]) if states else {}
    )
    keys = [key for key in pooled if key.startswith("bound/")]
    return [(key, pooled[key], *(pooled[end] for end in interval_keys(key))) for key in keys]
