"""A restorable picture of the mutable state that can be reached from some objects."""

import enum
import functools
import logging
import operator
import random
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_cmi._state.randomness import GENERATOR_TYPES, get_state, set_state

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.device, torch.dtype, torch.Size, nn.Parameter})
_OPAQUE = (type, types.ModuleType, types.FunctionType, enum.Enum, logging.Logger, random.SystemRandom, nn.Parameter)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_buffers", "_modules"}
_CONTAINERS = (dict, list, set, deque, tuple)
_DEPTH = 6  # links followed from the nearest module
_LONG = 256  # of a longer container, only the containers directly in it are restored with it
_LARGE = 2**20  # larger tensors are copied again only when their version moves, and larger arrays never
_large_copies = WeakIdKeyDictionary()
_is_subclass: Callable[..., bool] = functools.lru_cache(maxsize=1024)(issubclass)  # slow for abstract classes


class Snapshot:
    """Attributes, containers, buffers, torchmetrics' states, arrays and generators, all restored in place.

    Parameters are left out, and so are instances of ``skip``. Without ``contents``, so are the values in tensors
    and arrays, which suits objects that hold a data set.
    """

    def __init__(self, roots: Iterable[Any], skip: tuple[type, ...] = (), contents: bool = True) -> None:
        self._contents = contents
        self._skip = _OPAQUE + skip
        self._seen: set[int] = set()
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor, int]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._visit(roots, _DEPTH)

    def extend(self, roots: Iterable[Any]) -> "Snapshot":
        """Add objects, without their contents."""
        self._contents = False
        self._visit(roots, _DEPTH)
        return self

    @property
    def generators(self) -> list[Any]:
        """The random generators that were found."""
        return [generator for generator, _ in self._generators]

    def restore(self) -> None:
        """Put everything back. It may be called any number of times."""
        for container, saved in self._containers:
            if _same_items(container, saved):
                continue
            if isinstance(container, dict):
                for key in container.keys() - saved.keys():
                    del container[key]
                for key, item in saved.items():
                    container[key] = item
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(saved)
        for tensor, saved, version in self._tensors:
            if tensor.shape != saved.shape:
                tensor.data = saved.clone()
            elif tensor.numel() <= _LARGE or tensor._version != version:
                tensor.data.copy_(saved)
        for array, saved in self._arrays:
            array[...] = saved
        for generator, state in self._generators:
            set_state(generator, state)

    def _visit(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            if type(value) in _ATOMS or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if isinstance(value, nn.Module):
                attributes = vars(value)
                self._containers.append((attributes, attributes.copy()))
                self._visit([item for name, item in attributes.items() if name not in _MODULE_INTERNALS], _DEPTH)
            elif not _is_subclass(type(value), self._skip):
                self._visit_other(value, depth)

    def _visit_other(self, value: Any, depth: int) -> None:
        if isinstance(value, _CONTAINERS):
            if not isinstance(value, tuple):
                self._containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
            items = value.values() if isinstance(value, dict) else value
            if depth and 0 < len(value) <= _LONG:
                self._visit(items, depth - 1)
            elif depth and self._contents and isinstance(next(iter(items), None), _CONTAINERS):
                self._visit(items, 0)
        elif isinstance(value, Tensor):
            if self._contents:
                self._keep_tensor(value)
        elif isinstance(value, np.ndarray):
            if self._contents and value.flags.writeable and value.size <= _LARGE and not isinstance(value, np.memmap):
                self._arrays.append((value, value.copy()))
        elif isinstance(value, GENERATOR_TYPES):
            self._generators.append((value, get_state(value)))
        elif isinstance(value, types.MethodType):
            self._visit([value.__self__], depth)
        elif isinstance(value, functools.partial):
            self._visit([value.func, value.args, value.keywords], depth)
        elif depth and isinstance(getattr(value, "__dict__", None), dict):
            self._visit([value.__dict__], depth)

    def _keep_tensor(self, tensor: Tensor) -> None:
        # Training cannot write in place to any of these.
        if tensor.requires_grad or tensor.layout != torch.strided or tensor.is_nested or tensor.is_inference():
            return
        if 0 in tensor.stride():
            return
        if tensor.numel() <= _LARGE:
            saved = tensor.clone()
        else:
            version, saved = _large_copies.get(tensor, (None, None))
            if version != tensor._version:
                saved = tensor.clone()
                _large_copies[tensor] = (tensor._version, saved)
        self._tensors.append((tensor, saved, tensor._version))


def _same_items(container: Any, saved: Any) -> bool:
    if not saved or len(container) != len(saved):
        return len(container) == len(saved)
    if not all(map(operator.is_, container, saved)):
        return False
    return not isinstance(container, dict) or all(map(operator.is_, container.values(), saved.values()))
