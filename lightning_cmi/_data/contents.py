"""Reads the numbers and text in an example or a batch, whatever containers hold them.

A leaf is a tensor, an array, a string, a number, or a list or tuple of numbers. ``raw_leaves``
finds the leaves, and the other functions convert, measure or hash them. The checks on the data use
these to compare examples.

Checkpoints store fingerprints that are made with ``digest``. So which leaves are found, in which
order, and as which bytes must never change.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_cmi._state.places import slot_names

#: How many containers deep the search goes. The limit ends it where objects refer to each other.
_MAX_DEPTH = 6
_LEAF_TYPES = (Tensor, str, bytes, int, float, np.generic)


def raw_leaves(example: Any, *, slots: bool, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """Yield the leaves of an example as they are, without copying or converting any.

    Args:
        example: An example or a batch, in any nesting of containers and objects.
        slots: Whether to look into ``__slots__`` too. A dataclass's fields are always looked into.
        depth: How many more containers may be entered.
    """
    if isinstance(example, type):
        return
    # Arrays and PIL images have an array interface.
    if isinstance(example, _LEAF_TYPES) or hasattr(example, "__array_interface__"):
        yield example
        return
    if depth == 0:
        return
    if _is_sequence_of_numbers(example):
        yield example
    else:
        for child in _children(example):
            yield from raw_leaves(child, slots=slots, depth=depth - 1)
    if slots and not dataclasses.is_dataclass(example):
        for name in slot_names(type(example)):
            yield from raw_leaves(getattr(example, name, None), slots=slots, depth=depth - 1)


def leaves(example: Any, *, slots: bool = False) -> Iterator[np.ndarray]:
    """Yield each leaf of an example as an array on the host. Text becomes an array of its bytes.

    With ``slots``, the leaves in ``__slots__`` are included.
    """
    for leaf in raw_leaves(example, slots=slots):
        if isinstance(leaf, str | bytes):
            yield _text_as_array(leaf)
            continue
        array = as_numpy(leaf)
        if array.dtype == object:
            # The bytes of such an array are addresses, which differ between equal examples.
            array = _text_as_array(repr(array.tolist()))
        yield array


def digest(example: Any) -> bytes:
    """Hash an example's contents. It leaves out ``__slots__``, as the stored fingerprints do."""
    return hashlib.sha256(b"|".join(leaf.tobytes() for leaf in leaves(example))).digest()


def arrays(batch: Any) -> list[np.ndarray]:
    """Return the tensors, arrays and lists of numbers in a batch, each as an array on the host."""
    return [
        as_numpy(leaf)
        for leaf in raw_leaves(batch, slots=True)
        if isinstance(leaf, Tensor | np.ndarray | list | tuple)
    ]


def shapes(example: Any) -> list[tuple[int, ...]]:
    """Return the shape of each leaf, or the length of a text. Nothing is read from a device."""
    return [
        (len(leaf),) if isinstance(leaf, str | bytes) else tuple(np.shape(leaf))
        for leaf in raw_leaves(example, slots=True)
    ]


def is_on_host(example: Any) -> bool:
    """Whether ``leaves`` can read the example without waiting for a device."""
    return all(leaf.is_cpu for leaf in raw_leaves(example, slots=True) if isinstance(leaf, Tensor))


def as_numpy(values: Any) -> np.ndarray:
    """Convert a tensor on any device, an array or a list of numbers to an array."""
    if not isinstance(values, Tensor):
        return np.asarray(values)
    tensor = values if values.is_cpu else values.cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type
        tensor = tensor.float()
    return tensor.numpy(force=True)


def _text_as_array(text: str | bytes) -> np.ndarray:
    encoded = text.encode(errors="replace") if isinstance(text, str) else text
    return np.frombuffer(encoded, np.uint8)


def _is_sequence_of_numbers(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and all(type(item) in (int, float) for item in value)


def _children(container: Any) -> Iterable[Any]:
    """Return the items of a container, or the attributes of an object that is not a module."""
    if isinstance(container, Mapping):
        return container.values()
    if isinstance(container, (list, tuple)):
        return container
    if dataclasses.is_dataclass(container):
        return [getattr(container, field.name) for field in dataclasses.fields(container)]
    if isinstance(container, nn.Module):
        return ()
    return getattr(container, "__dict__", {}).values()
