"""What each stored format must hold in its current version.

``Format.read``, in ``stored.py``, calls one of the ``check_...`` functions after its migrations.
Each raises a ValueError that names the first wrong entry.

A callback's state has four parts. ``run`` is a flattened ``Run`` (``run.py``), ``sums`` has the
built-in metrics' sums by name, ``metrics`` has the states of the user's own metrics, and
``history`` has the values that were reported so far (``history.py``).
"""

import re
from collections.abc import Mapping
from typing import Any

import torch

from lightning_cmi._base.arguments import MAX_CHOICES, MAX_FOLDS, check_plan
from lightning_cmi._base.entries import (
    FLAG,
    MAPPING,
    REAL,
    TEXT,
    Kind,
    list_of,
    optional,
    require,
    whole,
)

#: The number of decision functions in ``kl_grid``: ``OPT_FAMILIES`` times ``OPT_SCALES``.
_GRID_SIZE = 42
#: The number of diagnostic curves in ``latest``.
_NUM_CURVES = 3
#: What the sums hold for a loss that has not been measured.
_UNKNOWN_LOSS = -1
#: Rounding may take a sum out of its range by this fraction of its largest entry...
_RTOL = 1e-6
#: ...and by this much more, which matters where all its entries are near 0.
_ATOL = 1e-12

_SIZE_PATTERN = "[1-9][0-9]*"
_DECISION_NAMES = ("bayes", "erf", "tanh", "sign", "half")


def _is_fingerprint(value: Any) -> bool:
    return isinstance(value, str) and re.match(f"{_SIZE_PATTERN}:", value) is not None


def _is_distinct_indices(value: Any) -> bool:
    return list_of(whole(0)).holds(value) and 0 < len(set(value)) == len(value)


def _is_keyed_by_size(value: Any) -> bool:
    if not MAPPING.holds(value) or not value:
        return False
    return all(re.fullmatch(_SIZE_PATTERN, key) for key in value)


def _is_numbers(value: Any) -> bool:
    try:
        torch.as_tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


_FINGERPRINT = Kind("a size and a hash", _is_fingerprint)
_INDICES = Kind("a list of distinct indices", _is_distinct_indices)
_BY_SIZE = Kind("a mapping from each n", _is_keyed_by_size)
_NUMBERS = Kind("numbers", _is_numbers)
_DECISION = Kind("a decision function's name", lambda value: value in _DECISION_NAMES)
_CONFIDENCE = Kind("between 0 and 1", lambda value: type(value) is float and 0 < value < 1)
_CHOICES = Kind("a whole number from 1", whole(1, MAX_CHOICES).holds)
_FRACTION = Kind("a number from 0 to 1", lambda value: REAL.holds(value) and value <= 1)
_INTEGER = Kind("an integer", lambda value: type(value) is int)
#: The entries that a run may lack, since ``Run`` has defaults for them.
_OPTIONAL_IN_RUN = {
    "draws": whole(0),
    "problem": optional(TEXT),
    "weights": optional(_INTEGER),
    "marks": list_of(_INTEGER),
    "warnings": list_of(TEXT),
    "training": optional(MAPPING),
    "origin": optional(_INTEGER),
}


def check_cmi_bound(state: Mapping[str, Any]) -> None:
    """Check the state of a ``CMIBound``."""
    settings = {"decision": _DECISION, "hide_batches": FLAG}
    pairs = _check_run(state, settings, num_datasets=2, followed=("member", "twin"))
    for name in ("kl", "li", "negrea", "occurrences", "inseparable"):
        _check_sum(state, name, (pairs,), least=0)
    for name in ("sharing", "hidden_sharing"):
        if name in state["sums"]:  # earlier releases did not store these
            _check_sum(state, name, (1, 2), least=0)
    _check_sum(state, "kl_grid", (pairs, _GRID_SIZE), least=0)
    _check_sum(state, "latest", (_NUM_CURVES, pairs), least=0)
    _check_sum(state, "llr", (pairs,))
    if state["run"]["hide_batches"]:
        _check_sum(state, "hidden_llr", (pairs,))


def check_leave_one_out(state: Mapping[str, Any]) -> None:
    """Check the state of a ``LeaveOneOutBound``."""
    members = _check_run(state, {"hide_batches": FLAG}, num_datasets=1, followed=("member",))
    _check_sum(state, "variance", (members,), least=0)
    _check_sum(state, "squared_control", (1,), least=0)
    _check_sum(state, "llr", (members,))
    _check_sum(state, "control", (members,))
    _check_sum(state, "loss", (members,), least=0, most=1, unknown=_UNKNOWN_LOSS)
    _check_sum(state, "held_out", (1,), least=0, most=1, unknown=_UNKNOWN_LOSS)


def check_certificate(state: Mapping[str, Any]) -> None:
    """Check the state of a ``RiskCertificate``."""
    settings = {
        "num_folds": whole(2, MAX_FOLDS),
        "confidence": _CONFIDENCE,
        "choices": _CHOICES,
        "unused_indices": list_of(whole(0)),
    }
    _check_run(state, settings, num_datasets=1, followed=())
    num_folds = state["run"]["num_folds"]
    (fingerprint,) = state["run"]["data"]
    if int(fingerprint.split(":")[0]) < num_folds:
        raise ValueError("`run.data` has fewer examples than `run.num_folds`.")
    _check_sum(state, "llr", (num_folds,))
    _check_sum(state, "loss", ())
    loss = float(state["sums"]["loss"])
    # This is no sum, so rounding cannot have taken it out of its range.
    if (loss < 0 or loss > 1) and loss != _UNKNOWN_LOSS:
        raise ValueError(f"`sums.loss` is {loss}, but must lie from 0 to 1.")


def check_dispersion(state: Mapping[str, Any]) -> None:
    """Check the state of a ``GradientDispersion``, whose sums are all scalars."""
    settings = {
        "num_twins": whole(1),
        "domain_kl": optional(REAL),
        "subgaussian": REAL,
        "is_noisy": FLAG,
    }
    _check_run(state, settings, num_datasets=2, followed=())
    for name in ("total", "logarithmic", "latest", "steps", "trace_step"):
        _check_sum(state, name, (), least=0)
    _check_sum(state, "hessian_trace", ())


def check_noise(state: Mapping[str, Any]) -> None:
    """Check the entry ``noise`` of a noisy optimizer's state."""
    require(state, {"stream": optional(whole(0)), "steps": whole(0)})


def check_study(state: Mapping[str, Any]) -> None:
    """Check the manifest of a study's folder."""
    require(state, {"plan": _BY_SIZE, "settings": MAPPING})
    if "origin" in state:
        require(state, {"origin": optional(TEXT)})
    for n, counts in state["plan"].items():
        require(counts, {"k1": whole(1), "k2": whole(1)}, f"plan.{n}.")
        supersample_size = 2 * int(n)
        settings = {"seed": whole(0), "dataset.length": whole(supersample_size)}
        require(state["settings"], settings, "settings.")
    check_plan(state["plan"])


def _check_run(
    state: Mapping[str, Any],
    settings: Mapping[str, Kind],
    *,
    num_datasets: int,
    followed: tuple[str, ...],
) -> int:
    """Check all of a callback's state but the single sums.

    Args:
        state: The callback's state.
        settings: The entries of ``run`` that only this kind of callback has.
        num_datasets: How many data sets it has fingerprints of.
        followed: The entries of ``run`` that list the indices of followed examples.

    Returns:
        The number of members, or 0 if the callback follows none.
    """
    require(state, {"run": MAPPING, "sums": MAPPING, "metrics": MAPPING})
    require(state["metrics"], dict.fromkeys(state["metrics"], MAPPING), "metrics.")
    run = state["run"]
    fingerprints = Kind(
        f"{num_datasets} of: {_FINGERPRINT.name}",
        lambda value: list_of(_FINGERPRINT).holds(value) and len(value) == num_datasets,
    )
    kinds = {
        "seed": _INTEGER,
        "data": fingerprints,
        **dict.fromkeys(followed, _INDICES),
        **settings,
        "updates": whole(0),
        **{name: kind for name, kind in _OPTIONAL_IN_RUN.items() if name in run},
    }
    require(run, kinds, "run.")
    _check_history(state)
    lengths = {len(run[name]) for name in followed}
    if len(lengths) > 1:
        raise ValueError("`run.member` and `run.twin` differ in length.")
    return max(lengths, default=0)


def _check_history(state: Mapping[str, Any]) -> None:
    """Check a callback's ``history``. Its values may be any numbers, as a user's metric's may."""
    require(state, {"history": MAPPING})
    history = state["history"]
    require(history, {"curves": MAPPING, "trivial_error": optional(_FRACTION)}, "history.")
    require(history["curves"], dict.fromkeys(history["curves"], _NUMBERS), "history.curves.")
    last_update = state["run"]["updates"]
    for key, stored in history["curves"].items():
        rows = torch.as_tensor(stored, dtype=torch.float64)
        if rows.ndim != 2 or len(rows) != 2 or not rows.numel():
            raise ValueError(
                f"`history.curves.{key}` has shape {tuple(rows.shape)}, but must have (2, points)."
            )
        updates = rows[0]
        are_whole = (updates == updates.round()).all()
        are_rising = (updates.diff() > 0).all()
        are_in_run = updates[0] >= 0 and updates[-1] <= last_update
        if not (are_whole and are_rising and are_in_run):
            raise ValueError(
                f"The first row of `history.curves.{key}` must hold whole numbers that rise, from "
                f"0 to the run's {last_update} updates."
            )


def _check_sum(
    state: Mapping[str, Any],
    name: str,
    shape: tuple[int, ...],
    *,
    least: float = -torch.inf,
    most: float = torch.inf,
    unknown: float = torch.nan,
) -> None:
    """Check that one sum has this shape, and lies from ``least`` to ``most`` up to rounding.

    NaN passes, since it marks a run that diverged. So does the value ``unknown``.
    """
    require(state["sums"], {name: _NUMBERS}, "sums.")
    values = torch.as_tensor(state["sums"][name], dtype=torch.float64)
    if values.shape != shape:
        raise ValueError(f"`sums.{name}` has shape {tuple(values.shape)}, but must have {shape}.")
    largest_finite = values.nan_to_num(nan=0, posinf=0, neginf=0).abs().max()
    slack = _ATOL + _RTOL * largest_finite
    is_outside = (values < least - slack) | (values > most + slack)
    wrong = values[is_outside & (values != unknown)]
    if wrong.numel():
        raise ValueError(f"`sums.{name}` holds {wrong[0]:g}, but must lie from {least} to {most}.")
