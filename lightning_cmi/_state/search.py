"""Finds and copies the mutable state that can be reached from some objects.

``Snapshot`` (``snapshot.py``) runs a ``StateSearch``, and later writes the ``SavedState`` back.

The search follows attributes, items, closures and the like. Containers are copied shallowly, and
then their items are searched in turn. So every object can be restored in place, and all references
to it stay valid. ``depth`` is the number of links that may still be followed from an object.
"""

import enum
import functools
import logging
import random
import types
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from lightning_cmi._state import places
from lightning_cmi._state.iterators import BOUND_BUILTINS, cached_per_type, is_iterator, reduced
from lightning_cmi._state.places import Place
from lightning_cmi._state.randomness import GENERATOR_TYPES, get_state

#: Values of exactly these types have no state to save. A side pass does not move the parameters.
STATELESS_TYPES = frozenset(
    {type(None), bool, int, float, str, bytes, torch.device, torch.dtype, torch.Size, nn.Parameter}
)
#: Instances of these types, and of their subclasses, are not looked into.
_OPAQUE = (type, types.ModuleType, enum.Enum, logging.Logger, random.SystemRandom, nn.Parameter)
#: The attributes that every ``nn.Module`` has, except those that lead to state.
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_buffers", "_modules"}
_CONTAINERS = (dict, list, set, deque, tuple)
_GLOBAL_GENERATOR_IDS = {
    id(torch.default_generator),
    id(random._inst),
    id(np.random.mtrand._rand),
}

# The search runs in every training step that has a side pass, so these three limits bound its cost.

#: How many links are followed from a root, or from the nearest ``nn.Module``.
_MAX_DEPTH = 6
#: A container with more items is taken to hold data. It is restored, and so are the containers
#: directly in it, but nothing that they hold.
LONG_CONTAINER = 256
#: A tensor with more elements is copied again only after its version counter has moved. An array
#: has no such counter, and one with more elements is not saved.
LARGE_TENSOR = 2**20

#: For each large tensor, its version when it was last copied, and that copy.
_large_copies = WeakIdKeyDictionary()


@dataclass
class SavedState:
    """What a search found. Each tuple has the live object first, and then what it held.

    Attributes:
        empty: The containers that were empty, and so need no copy.
        dicts: Plain dictionaries, those of objects' attributes among them, with a shallow copy.
        containers: All other mutable containers, with their items as a list, or as a plain
            dictionary for a subclass of ``dict``.
        places: Slots, cells of closures and the like, with their value.
        tensors: Tensors, with a copy and their version counter.
        arrays: NumPy arrays, with a copy.
        generators: Random generators, with their state.
        has_iterator: Whether any of this holds an iterator.
    """

    empty: list[Any] = field(default_factory=list)
    dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = field(default_factory=list)
    containers: list[tuple[Any, Any]] = field(default_factory=list)
    places: list[tuple[Place, Any]] = field(default_factory=list)
    tensors: list[tuple[Tensor, Tensor, int]] = field(default_factory=list)
    arrays: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    generators: list[tuple[Any, Any]] = field(default_factory=list)
    has_iterator: bool = False


class StateSearch:
    """A search that visits each object once, and collects its state in ``saved``.

    ``_visitor_by_type``, below, says which ``_visit_...`` method handles which kind of object.

    Args:
        skip: Types whose instances are left out. A module is searched even so, and of a skipped
            ``DataLoader`` the generator is saved.
    """

    def __init__(self, skip: tuple[type, ...]) -> None:
        self.saved = SavedState()
        self._visitor = _visitor_by_type(skip)
        self._saves_contents = False
        self._seen: set[int] = set()
        self._deferred: deque[tuple[Any, int]] = deque()  # each object with its depth

    def add(self, roots: Iterable[Any], *, contents: bool) -> None:
        """Search from these objects. ``contents`` says whether to copy tensors and arrays."""
        self._saves_contents = contents
        self._visit(roots, _MAX_DEPTH)
        # A generator's place in `saved.generators` decides which seed it gets. So what is reached
        # only through hooks, closures and the like is deferred until now, where it moves no other
        # generator. It adds no global generator either, since `Streams` has those already.
        self._seen |= _GLOBAL_GENERATOR_IDS
        while self._deferred:
            value, depth = self._deferred.popleft()
            self._visit([value], depth)

    def _visit(self, values: Iterable[Any], depth: int) -> None:
        """Hand each value that is new, and may have state, to the visitor for its type."""
        seen = self._seen
        visitor = self._visitor
        for value in values:
            if type(value) not in STATELESS_TYPES and id(value) not in seen:
                seen.add(id(value))
                visitor(type(value))(self, value, depth)

    def _visit_module(self, module: nn.Module, depth: int) -> None:
        """Save a module's attributes. Modules nest to any depth, so the count starts anew."""
        attributes = vars(module)
        self.saved.dicts.append((attributes, attributes.copy()))
        names = _without_module_internals(tuple(attributes))
        self._visit(map(attributes.__getitem__, names), _MAX_DEPTH)
        for kind in ("_forward_hooks", "_forward_pre_hooks"):
            if hooks := attributes[kind]:
                self._deferred.extend((hook, _MAX_DEPTH) for hook in hooks.values())
        if in_class := places.of_class(type(module)):
            self._save_places(in_class, _MAX_DEPTH)

    def _visit_container(self, container: Any, depth: int) -> None:
        """Save which items a mutable container has, and visit them."""
        if not container:
            self.saved.empty.append(container)
        elif type(container) is dict:
            self.saved.dicts.append((container, container.copy()))
            self._visit_items(container.values(), depth)
        elif isinstance(container, dict):
            self.saved.containers.append((container, dict(container)))
            self._visit_items(container.values(), depth)
        else:
            self.saved.containers.append((container, list(container)))
            self._visit_items(container, depth)

    def _visit_items(self, items: Any, depth: int) -> None:
        """Visit the items of a container. The first item of a long one stands for all of them."""
        if not depth:
            return
        if len(items) <= LONG_CONTAINER:
            self._visit(items, depth - 1)
        elif self._saves_contents and isinstance(next(iter(items)), _CONTAINERS):
            self._visit(items, depth=0)

    def _visit_tensor(self, tensor: Tensor, depth: int) -> None:
        if self._saves_contents and _is_writable(tensor):
            self.saved.tensors.append((tensor, _copy_of(tensor), tensor._version))

    def _visit_array(self, array: np.ndarray, depth: int) -> None:
        if not self._saves_contents or isinstance(array, np.memmap):
            return
        if array.flags.writeable and array.size <= LARGE_TENSOR:
            self.saved.arrays.append((array, array.copy()))

    def _visit_generator(self, generator: Any, depth: int) -> None:
        self.saved.generators.append((generator, get_state(generator)))

    def _visit_skipped_loader(self, loader: DataLoader[Any], depth: int) -> None:
        """Save only the generator, which the loader draws from when it is iterated."""
        self._deferred.append((loader.generator, 0))

    def _visit_iterator(self, iterator: Any, depth: int) -> None:
        """Visit the functions and iterators in an iterator, as ``map(function, items)`` has."""
        self.saved.has_iterator = True
        if not depth or (parts := reduced(iterator)) is None:
            return
        for argument in parts.arguments:
            if callable(argument) or is_iterator(type(argument)):
                self._deferred.append((argument, depth - 1))

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        if depth:
            self._save_places(places.of_function(function), depth - 1)

    def _visit_method(self, method: types.MethodType, depth: int) -> None:
        self._visit([method.__self__], depth)

    def _visit_builtin_method(self, method: Any, depth: int) -> None:
        self._deferred.append((method.__self__, depth))

    def _visit_partial(self, partial: Any, depth: int) -> None:
        self._visit([partial.func, partial.args, partial.keywords], depth)

    def _visit_object(self, value: Any, depth: int) -> None:
        """Save the attributes of any other object, from its ``__dict__`` and its slots."""
        if not depth:
            return
        if isinstance(getattr(value, "__dict__", None), dict):
            self._visit([value.__dict__], depth)
        if names := places.slot_names(type(value)):
            self._save_places([Place(value, name, name) for name in names], depth - 1)

    def _ignore(self, value: Any, depth: int) -> None:
        """Save nothing of an object."""

    def _save_places(self, found: Iterable[Place], depth: int) -> None:
        """Save what each place holds, and visit that later."""
        for place in found:
            value = place.get()
            self.saved.places.append((place, value))
            self._deferred.append((value, depth))


_Visitor = Callable[[StateSearch, Any, int], None]


@functools.lru_cache(maxsize=16)
def _visitor_by_type(skip: tuple[type, ...]) -> Callable[[type], _Visitor]:
    """The function from a type to the method that visits its instances."""
    skipped_loaders = (DataLoader,) if DataLoader in skip else ()
    # The first row that fits decides.
    table: list[tuple[Any, _Visitor]] = [
        (nn.Module, StateSearch._visit_module),
        (skipped_loaders, StateSearch._visit_skipped_loader),
        (_OPAQUE + skip, StateSearch._ignore),
        (tuple, StateSearch._visit_items),
        (_CONTAINERS, StateSearch._visit_container),
        (Tensor, StateSearch._visit_tensor),
        (np.ndarray, StateSearch._visit_array),
        (GENERATOR_TYPES, StateSearch._visit_generator),
        (types.MethodType, StateSearch._visit_method),
        (BOUND_BUILTINS, StateSearch._visit_builtin_method),
        (functools.partial, StateSearch._visit_partial),
        (types.FunctionType, StateSearch._visit_function),
    ]

    @cached_per_type
    def visitor(kind: type) -> _Visitor:
        for kinds, visit in table:
            if issubclass(kind, kinds):
                return visit
        return StateSearch._visit_iterator if is_iterator(kind) else StateSearch._visit_object

    return visitor


@functools.lru_cache(maxsize=1024)
def _without_module_internals(names: tuple[str, ...]) -> list[str]:
    """Those of a module's attributes that may lead to state. Most modules have the same ones."""
    return [name for name in names if name not in _MODULE_INTERNALS]


def _is_writable(tensor: Tensor) -> bool:
    """Whether a training step could write to a tensor in place."""
    if tensor.requires_grad or tensor.is_inference():
        return False
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    is_expanded = 0 in tensor.stride()
    return not is_expanded


def _copy_of(tensor: Tensor) -> Tensor:
    """A copy of a tensor. For a large one that has not been written to, the last copy is reused."""
    if tensor.numel() <= LARGE_TENSOR:
        return tensor.clone()
    version, copy = _large_copies.get(tensor, (None, None))
    if version != tensor._version:
        copy = tensor.clone()
        _large_copies[tensor] = (tensor._version, copy)
    return copy
