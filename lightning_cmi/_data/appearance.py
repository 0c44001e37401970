"""What the host can tell of an example at a glance: how long it is, and whether it looks ignored.

Both only steer which rows a check looks at. A wrong guess makes the check see less, which it then
reports.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

_DEPTH = 4  # of containers within containers


def example_length(example: Any) -> int:
    """The number of values and characters in an example. Padding follows the longest one."""
    total = 0
    for part in _parts(example):
        if isinstance(part, Tensor):
            total += part.numel()
        elif isinstance(part, np.ndarray):
            total += part.size
        elif isinstance(part, str | bytes | list | tuple):
            total += len(part)
    return total


def has_text(example: Any) -> bool:
    """Whether it holds a string, which the training step may tokenize and pad by itself."""
    return any(isinstance(part, str) for part in _parts(example))


def signs_of_being_ignored(example: Any) -> int:
    """How many parts of an example look like ignored labels, an empty mask or a weight of 0."""
    signs = 0
    for part in _parts(example):
        if isinstance(part, Tensor):
            is_plain = part.is_cpu and not (part.is_sparse or part.is_complex())
            if not is_plain or (part.is_floating_point() and part.ndim > 1):
                continue
            part = part.detach().float().numpy() if part.is_floating_point() else part.numpy()
        values = np.asarray(part)
        if values.dtype.kind not in "bif" or not values.size:
            continue
        is_integer = values.dtype.kind == "i"
        is_one_label = is_integer and values.ndim == 0  # for which 0 is a class like any other
        if (is_integer and values.max() < 0) or not (is_one_label or values.any()):
            signs += 1
    return signs


def _parts(example: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """The tensors, arrays, strings, numbers and lists of numbers in an example."""
    is_numbers = isinstance(example, list) and all(type(item) in (int, float) for item in example)
    if is_numbers or isinstance(
        example, Tensor | np.ndarray | np.generic | str | bytes | int | float
    ):
        yield example
    elif depth:
        for item in _items(example):
            yield from _parts(item, depth - 1)


def _items(container: Any) -> Iterable[Any]:
    if isinstance(container, list | tuple):
        return container
    return (
        container if isinstance(container, Mapping) else getattr(container, "__dict__", {})
    ).values()
