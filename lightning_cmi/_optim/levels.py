"""Noise levels: a positive number, or a function of the step count."""

import math
import pydoc
from collections.abc import Callable
from typing import Any

from lightning_cmi._base.arguments import real_setting
from lightning_cmi._base.errors import UnsupportedSetupError

Level = float | Callable[[int], float]


def parse_level(name: str, level: Any) -> Level:
    """Check a level, and build the schedule where LightningCLI hands over its ``class_path`` and ``init_args``."""
    if hasattr(level, "get") and level.get("class_path"):
        schedule = pydoc.locate(level["class_path"])
        if not callable(schedule):
            raise ValueError(
                f"`{name}` names {level['class_path']!r}, which cannot be imported. Check its spelling."
            )
        level = schedule(**level.get("init_args", {}))
    value = level_at(name, level, 0)
    return level if callable(level) else value


def level_at(name: str, level: Level, step: int) -> float:
    """The level's value at a step, checked."""
    value = level(step) if callable(level) else level
    if value == (math.inf if name == "beta" else 0):
        raise UnsupportedSetupError(
            f"`{name}` is {value} at step {step}, which means zero noise, and without noise no bound is finite. "
            "Keep the noise above zero, or use an ordinary optimizer and no CMIBound."
        )
    label = f"{name}({step})" if callable(level) else name
    number = real_setting(label, value)
    if number == 0:
        raise ValueError(f"`{label}` is {value!r}. Set it to a positive number.")
    return number
