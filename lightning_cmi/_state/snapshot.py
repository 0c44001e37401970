"""A restorable picture of the mutable state that can be reached from some objects."""

import enum
import functools
import logging
import operator
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._state import places
from lightning_cmi._state.iterators import BOUND_BUILTINS, is_iterator, parts_of, per_type, stand_in
from lightning_cmi._state.places import MISSING, Place
from lightning_cmi._state.randomness import GENERATOR_TYPES, get_state, set_state

_ATOMS = frozenset(
    {type(None), bool, int, float, str, bytes, torch.device, torch.dtype, torch.Size, nn.Parameter}
)
_OPAQUE = (type, types.ModuleType, enum.Enum, logging.Logger, random.SystemRandom, nn.Parameter)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_buffers", "_modules"}
_CONTAINERS = (dict, list, set, deque, tuple)
_GLOBAL_GENERATORS = {id(torch.default_generator), id(random._inst), id(np.random.mtrand._rand)}
_DEPTH = 6  # links followed from the nearest module
_LONG = 256  # of a longer container, only the containers directly in it are restored with it
_LARGE = (
    2**20
)  # larger tensors are copied again only when their version moves, and larger arrays never
_large_copies = WeakIdKeyDictionary()


class IteratorAdvanced(UnsupportedSetupError):
    """A side pass has asked for the next item of an iterator that cannot be copied."""


class Snapshot:
    """Attributes, closures, containers, buffers, torchmetrics' states, arrays and generators, all restored in place.

    Parameters are left out, and so are instances of ``skip``. Without ``contents``, so are the values in tensors
    and arrays, which suits objects that hold a data set.
    """

    def __init__(
        self, roots: Iterable[Any], skip: tuple[type, ...] = (), contents: bool = True
    ) -> None:
        self._contents, self._visitors = contents, _visitors(skip)
        self._seen: set[int] = set()
        self._later: list[tuple[Any, int]] = []
        self._empty: list[Any] = []
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._places: list[tuple[Place, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor, int]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._iterators: list[tuple[Place, Any]] | None = None
        self._add(roots)

    def extend(self, roots: Iterable[Any]) -> "Snapshot":
        """Add objects, without their contents."""
        self._contents = False
        self._add(roots)
        return self

    @property
    def generators(self) -> list[Any]:
        """The random generators that were found."""
        return [generator for generator, _ in self._generators]

    def changed_entries(self) -> Iterator[tuple[dict[Any, Any], Any, Any, Any]]:
        """Each attribute or dictionary item that has been set since: its dictionary, key, old value and new value."""
        empty: list[Any] = [
            (container, {}) for container in self._empty if isinstance(container, dict)
        ]
        for entries, saved in self._dicts + empty:
            changed = [
                key for key, value in entries.items() if value is not saved.get(key, MISSING)
            ]
            yield from ((entries, key, saved.get(key, MISSING), entries[key]) for key in changed)

    def restore(self) -> None:
        """Put everything back. It may be called any number of times."""
        for container in filter(None, self._empty):
            container.clear()
        for entries, items in self._dicts:
            entries.update(items)
            if len(entries) > len(items):
                for key in entries.keys() - items.keys():
                    del entries[key]
        for container, saved in self._containers:
            if not _same_items(container, saved):
                _refill(container, saved)
        for place, value in self._places:
            if place.get() is not value:
                place.set(value)
        for tensor, saved, version in self._tensors:
            if tensor.shape != saved.shape:
                tensor.data = saved.clone()
            elif tensor.numel() <= _LARGE or tensor._version != version:
                tensor.data.copy_(saved)
        for array, saved in self._arrays:
            array[...] = saved
        for generator, state in self._generators:
            set_state(generator, state)

    def shield_iterators(self) -> None:
        """Until ``restore``, replace each iterator by a copy from the time of the picture, or by one that refuses."""
        memo: dict[int, Any] = {}
        for place, copy in self._iterators or ():
            place.set(stand_in(copy, memo, functools.partial(_refuse, place.name)))

    def _add(self, roots: Iterable[Any]) -> None:
        self._visit(roots, _DEPTH)
        # A generator's number decides the seed that it gets. So these come last, and add no global one a second time.
        self._seen |= _GLOBAL_GENERATORS
        while self._later:
            value, depth = self._later.pop(0)
            self._visit([value], depth)
        if self._iterators is not None:
            memo: dict[int, Any] = {}
            found = [
                (p, x, stand_in(x, memo, functools.partial(_refuse, p.name)))
                for p, x in self._everything()
            ]
            self._iterators = [(place, copy) for place, value, copy in found if copy is not value]

    def _everything(self) -> Iterator[tuple[Place, Any]]:
        yield from self._places
        short = [
            (container, saved)
            for container, saved in self._dicts + self._containers
            if len(saved) <= _LONG
        ]
        names = {
            id(value): key
            for _, saved in short
            if isinstance(saved, dict)
            for key, value in saved.items()
        }
        for container, saved in (entry for entry in short if not isinstance(entry[0], set)):
            outer = names.get(id(container))
            for key, value in saved.items() if isinstance(saved, dict) else enumerate(saved):
                if type(value) not in _ATOMS and not isinstance(value, dict | nn.Module):
                    yield (
                        Place(container, key, f"{outer}[{key!r}]" if outer else str(key), True),
                        value,
                    )

    def _visit(self, values: Iterable[Any], depth: int) -> None:
        seen, visitors = self._seen, self._visitors
        for value in values:
            if type(value) not in _ATOMS and id(value) not in seen:
                seen.add(id(value))
                visitors(type(value))(self, value, depth)

    def _visit_module(self, module: nn.Module, depth: int) -> None:
        attributes = vars(module)
        self._dicts.append((attributes, attributes.copy()))
        self._visit(map(attributes.__getitem__, _own_names(tuple(attributes))), _DEPTH)
        if attributes["_forward_hooks"] or attributes["_forward_pre_hooks"]:
            hooks = [
                *attributes["_forward_hooks"].values(),
                *attributes["_forward_pre_hooks"].values(),
            ]
            self._later += [(hook, _DEPTH) for hook in hooks]
        if found := places.of_class(type(module)):
            self._keep_places(found, _DEPTH)

    def _visit_container(self, value: Any, depth: int) -> None:
        if not value:
            return self._empty.append(value)
        if type(value) is dict:
            self._dicts.append((value, value.copy()))
        else:
            self._containers.append(
                (value, dict(value) if isinstance(value, dict) else list(value))
            )
        return self._visit_items(value.values() if isinstance(value, dict) else value, depth)

    def _visit_items(self, items: Any, depth: int) -> None:
        if depth and len(items) <= _LONG:
            self._visit(items, depth - 1)
        elif depth and self._contents and isinstance(next(iter(items)), _CONTAINERS):
            self._visit(items, 0)

    def _visit_tensor(self, tensor: Tensor, depth: int) -> None:
        # Training cannot write in place to any of these.
        if (
            not self._contents
            or tensor.requires_grad
            or tensor.layout != torch.strided
            or tensor.is_nested
        ):
            return
        if tensor.is_inference() or 0 in tensor.stride():
            return
        if tensor.numel() <= _LARGE:
            saved = tensor.clone()
        else:
            version, saved = _large_copies.get(tensor, (None, None))
            if version != tensor._version:
                saved = tensor.clone()
                _large_copies[tensor] = (tensor._version, saved)
        self._tensors.append((tensor, saved, tensor._version))

    def _visit_array(self, array: np.ndarray, depth: int) -> None:
        if (
            self._contents
            and array.flags.writeable
            and array.size <= _LARGE
            and not isinstance(array, np.memmap)
        ):
            self._arrays.append((array, array.copy()))

    def _visit_iterator(self, iterator: Any, depth: int) -> None:
        self._iterators = self._iterators or []
        arguments = parts[1] if depth and (parts := parts_of(iterator)) else ()
        self._later += [(x, depth - 1) for x in arguments if callable(x) or is_iterator(type(x))]

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        if depth:
            self._keep_places(places.of_function(function), depth - 1)

    def _visit_object(self, value: Any, depth: int) -> None:
        if depth and isinstance(getattr(value, "__dict__", None), dict):
            self._visit([value.__dict__], depth)
        if depth and (names := places.slot_names(type(value))):
            self._keep_places([Place(value, name, name) for name in names], depth - 1)

    def _keep_places(self, found: Iterable[Place], depth: int) -> None:
        for place in found:
            self._places.append((place, value := place.get()))
            self._later.append((value, depth))


@functools.lru_cache(maxsize=16)
def _visitors(skip: tuple[type, ...]) -> Callable[[type], Callable[[Snapshot, Any, int], Any]]:
    """From a type to the function that visits its instances. The first row that fits decides."""
    table: list[tuple[Any, Callable[[Snapshot, Any, int], Any]]] = [
        (nn.Module, Snapshot._visit_module),
        (
            DataLoader if DataLoader in skip else (),
            lambda self, x, depth: self._later.append((x.generator, 0)),
        ),
        (_OPAQUE + skip, lambda self, x, depth: None),
        (tuple, Snapshot._visit_items),
        (_CONTAINERS, Snapshot._visit_container),
        (Tensor, Snapshot._visit_tensor),
        (np.ndarray, Snapshot._visit_array),
        (GENERATOR_TYPES, lambda self, x, depth: self._generators.append((x, get_state(x)))),
        (types.MethodType, lambda self, x, depth: self._visit([x.__self__], depth)),
        (BOUND_BUILTINS, lambda self, x, depth: self._later.append((x.__self__, depth))),
        (
            functools.partial,
            lambda self, x, depth: self._visit([x.func, x.args, x.keywords], depth),
        ),
        (types.FunctionType, Snapshot._visit_function),
    ]

    @per_type
    def visitor(kind: type) -> Callable[[Snapshot, Any, int], Any]:
        other = Snapshot._visit_iterator if is_iterator(kind) else Snapshot._visit_object
        return next((visit for kinds, visit in table if issubclass(kind, kinds)), other)

    return visitor


@functools.lru_cache(maxsize=1024)
def _own_names(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name not in _MODULE_INTERNALS]


def _refuse(name: str) -> NoReturn:
    raise IteratorAdvanced(
        f"The training step advances `{name}`, an iterator that cannot be copied, so the step cannot be repeated. "
        "Take its next item in the module's `on_train_start` and `on_train_batch_end`, and keep that in an attribute."
    )


def _same_items(container: Any, saved: Any) -> bool:
    if len(container) != len(saved) or not all(map(operator.is_, container, saved)):
        return False
    return not isinstance(container, dict) or all(
        map(operator.is_, container.values(), saved.values())
    )


def _refill(container: Any, saved: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - saved.keys():
            del container[key]
        for key, item in saved.items():
            container[key] = item
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)
