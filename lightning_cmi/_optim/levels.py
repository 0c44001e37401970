"""Checks on noise levels: the optimizers' settings ``beta``, ``noise_std`` and ``gradient_noise``.

A level is a positive number, or a schedule: a function of the step count. The optimizers call
``parse_level`` when a parameter group is added, and ``level_at`` at every step.
"""

import math
import pydoc
from collections.abc import Callable
from typing import Any

from lightning_cmi._base.arguments import real_setting
from lightning_cmi._base.errors import UnsupportedSetupError

Level = float | Callable[[int], float]


def parse_level(name: str, level: Any) -> Level:
    """Return the setting ``name`` as a float or a schedule, after checking its value at step 0.

    LightningCLI hands over a schedule as its ``class_path`` and ``init_args``. It is built here.
    """
    if hasattr(level, "get") and level.get("class_path"):
        schedule_class = pydoc.locate(level["class_path"])
        if not callable(schedule_class):
            raise ValueError(
                f"`{name}` names {level['class_path']!r}, which cannot be imported. "
                "Check its spelling."
            )
        level = schedule_class(**level.get("init_args", {}))
    first_value = level_at(name, level, step=0)
    return level if callable(level) else first_value


def level_at(name: str, level: Level, step: int) -> float:
    """The value of the setting ``name`` at a step, checked to be finite and positive."""
    value = level(step) if callable(level) else level
    zero_noise = math.inf if name == "beta" else 0  # β is an inverse temperature
    if value == zero_noise:
        raise UnsupportedSetupError(
            f"`{name}` is {value} at step {step}, which means zero noise, and without noise no "
            "bound is finite. Keep the noise above zero, or use an ordinary optimizer and no "
            "CMIBound."
        )
    label = f"{name}({step})" if callable(level) else name
    number = real_setting(label, value)
    if number == 0:
        raise ValueError(f"`{label}` is {value!r}. Set it to a positive number.")
    return number
