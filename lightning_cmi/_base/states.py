"""What each stored format must hold, in its current version."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from lightning_cmi._base.arguments import check_plan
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

_SIZE = re.compile("[1-9][0-9]*")
_FINGERPRINT = Kind(
    "a size and a hash", lambda x: isinstance(x, str) and bool(re.match("[1-9][0-9]*:", x))
)
_DECISION = Kind(
    "a decision function's name", ("bayes", "erf", "tanh", "sign", "half").__contains__
)
_INTEGER = Kind("an integer", lambda value: type(value) is int)
_WITH_DEFAULTS = {
    "updates": whole(0),
    "draws": whole(0),
    "problem": optional(TEXT),
    "weights": optional(_INTEGER),
    "marks": list_of(_INTEGER),
    "warnings": list_of(TEXT),
    "training": optional(MAPPING),
    "origin": optional(_INTEGER),
}


def check_cmi_bound(state: Mapping[str, Any]) -> None:
    count = _check_run(
        state, sets=2, lists=("member", "twin"), decision=_DECISION, hide_batches=FLAG
    )
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
        ("kl", "li", "negrea", "occurrences", "inseparable"), (count,)
    )
    shapes |= {name: (1, 2) for name in ("sharing", "hidden_sharing") if name in state["sums"]}
    _check_sums(state, shapes | {"kl_grid": (count, 42), "latest": (3, count)}, least=0)
    _check_sums(
        state, dict.fromkeys(["llr", *["hidden_llr"] * state["run"]["hide_batches"]], (count,))
    )


def check_leave_one_out(state: Mapping[str, Any]) -> None:
    count = _check_run(state, sets=1, lists=("member",), hide_batches=FLAG)
    _check_sums(state, {"variance": (count,), "squared_control": (1,)}, least=0)
    _check_sums(state, {"llr": (count,), "control": (count,)})
    _check_sums(state, {"loss": (count,), "held_out": (1,)}, least=0, most=1, unknown=-1)


def check_dispersion(state: Mapping[str, Any]) -> None:
    _check_run(
        state,
        sets=2,
        lists=(),
        num_twins=whole(1),
        domain_kl=optional(REAL),
        subgaussian=REAL,
        is_noisy=FLAG,
    )
    _check_sums(
        state, dict.fromkeys(("total", "logarithmic", "latest", "steps", "trace_step"), ()), least=0
    )
    _check_sums(state, {"hessian_trace": ()})


def check_noise(state: Mapping[str, Any]) -> None:
    require(state, {"stream": optional(whole(0)), "steps": whole(0)})


def check_study(state: Mapping[str, Any]) -> None:
    sizes = Kind(
        "a mapping from each n",
        lambda x: MAPPING.holds(x) and bool(x) and all(map(_SIZE.fullmatch, x)),
    )
    require(
        {"origin": None, **state}, {"plan": sizes, "settings": MAPPING, "origin": optional(TEXT)}
    )
    for n, counts in state["plan"].items():
        require(counts, {"k1": whole(1), "k2": whole(1)}, f"plan.{n}.")
        require(
            state["settings"], {"seed": whole(0), "dataset.length": whole(2 * int(n))}, "settings."
        )
    check_plan(state["plan"])


def _check_run(
    state: Mapping[str, Any], sets: int, lists: tuple[str, ...], **settings: Kind
) -> int:
    """Returns how many examples the run follows."""
    require(state, {"run": MAPPING, "sums": MAPPING, "metrics": MAPPING})
    require(state["metrics"], dict.fromkeys(state["metrics"], MAPPING), "metrics.")
    run, fingerprints, indices = state["run"], list_of(_FINGERPRINT), list_of(whole(0))
    data = Kind(
        f"{sets} of: {_FINGERPRINT.name}", lambda x: fingerprints.holds(x) and len(x) == sets
    )
    distinct = Kind(
        "a list of distinct indices", lambda x: indices.holds(x) and 0 < len(set(x)) == len(x)
    )
    given = {
        name: kind for name, kind in _WITH_DEFAULTS.items() if name in run or name == "updates"
    }
    require(
        run,
        {"seed": _INTEGER, "data": data, **dict.fromkeys(lists, distinct), **settings, **given},
        "run.",
    )
    if len(counts := {len(run[name]) for name in lists}) > 1:
        raise ValueError("`run.member` and `run.twin` differ in length.")
    return max(counts, default=0)


def _check_sums(
    state: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    least: float = -torch.inf,
    most: float = torch.inf,
    unknown: float = torch.nan,
) -> None:
    """NaN passes, since it marks a run that diverged. So does an error of the size of rounding."""
    for name, shape in shapes.items():
        require(state["sums"], {name: Kind("numbers", _is_numbers)}, "sums.")
        values = torch.as_tensor(state["sums"][name], dtype=torch.float64)
        if values.shape != shape:
            raise ValueError(
                f"`sums.{name}` has shape {tuple(values.shape)}, but must have {shape}."
            )
        slack = 1e-12 + 1e-6 * values.nan_to_num(0, 0, 0).abs().max()
        if (
            outside := values[
                ((values < least - slack) | (values > most + slack)) & (values != unknown)
            ]
        ).numel():
            raise ValueError(
                f"`sums.{name}` holds {outside[0]:g}, but must lie from {least} to {most}."
            )


def _is_numbers(values: Any) -> bool:
    try:
        torch.as_tensor(values, dtype=torch.float64)
    except (TypeError, ValueError, OverflowError):
        return False
    return True
