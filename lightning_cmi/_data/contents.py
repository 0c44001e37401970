"""Reading the numbers and text in an example or a batch of any form."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_cmi._state.places import slot_names


def leaves(example: Any, slots: bool = False) -> Iterator[np.ndarray]:
    """The arrays, numbers and text in an example, with or without those in ``__slots__``."""
    for leaf in _raw_leaves(example, slots):
        if isinstance(leaf, Tensor):
            yield as_numpy(leaf)
        elif isinstance(leaf, str | bytes):
            yield np.frombuffer(
                leaf.encode(errors="replace") if isinstance(leaf, str) else leaf, np.uint8
            )
        else:
            array = np.asarray(leaf)
            yield from leaves(repr(array.tolist())) if array.dtype == object else [array]


def arrays(batch: Any) -> list[np.ndarray]:
    """The tensors, arrays and lists of numbers in a batch."""
    return [
        as_numpy(leaf) for leaf in _raw_leaves(batch, True) if isinstance(leaf, Tensor | np.ndarray)
    ]


def shapes(example: Any) -> list[tuple[int, ...]]:
    """The shapes of an example's arrays, and the lengths of its texts. It reads nothing from a device."""
    found = _raw_leaves(example, True)
    return [
        (len(leaf),) if isinstance(leaf, str | bytes) else tuple(np.shape(leaf)) for leaf in found
    ]


def as_numpy(values: Any) -> np.ndarray:
    """A tensor on any device, an array or a list of numbers, as an array."""
    if not isinstance(values, Tensor):
        return np.asarray(values)
    tensor = (values if values.is_cpu else values.cpu()).detach().to_dense()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def is_on_host(example: Any) -> bool:
    """Whether ``leaves`` can read it without waiting for a device."""
    return all(leaf.is_cpu for leaf in _raw_leaves(example, True) if isinstance(leaf, Tensor))


def _raw_leaves(example: Any, slots: bool, depth: int = 6) -> Iterator[Any]:
    if isinstance(example, type):
        return
    if isinstance(example, Tensor | str | bytes | int | float | np.generic) or hasattr(
        example, "__array_interface__"
    ):
        yield example
    elif depth:
        names = slot_names(type(example)) if slots and not dataclasses.is_dataclass(example) else ()
        for part in (*_parts(example), *(getattr(example, name, None) for name in names)):
            yield from _raw_leaves(part, slots, depth - 1)


def _parts(example: Any) -> Any:
    if isinstance(example, Mapping):
        return example.values()
    if isinstance(example, list | tuple):
        return (
            [np.asarray(example)]
            if all(type(item) in (int, float) for item in example)
            else example
        )
    if dataclasses.is_dataclass(example):
        return [getattr(example, field.name) for field in dataclasses.fields(example)]
    return () if isinstance(example, nn.Module) else getattr(example, "__dict__", {}).values()


def digest(example: Any) -> bytes:
    """A hash of an example's contents. It leaves out slots, as the stored fingerprints do."""
    return hashlib.sha256(b"|".join(leaf.tobytes() for leaf in leaves(example))).digest()
