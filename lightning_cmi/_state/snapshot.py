"""Puts Python objects back into the state that they had before a side pass.

A side pass runs the user's code once more, on other examples, and that code may count steps, fill a
queue or update a metric. So the runner in ``_lightning`` takes a ``Snapshot`` of the module first,
and restores it afterwards. ``_data`` does the same for samplers, datasets and collate functions.
``search.py`` decides what is saved, and this file writes it back.
"""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

from torch import nn

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._state.iterators import IteratorCopier
from lightning_cmi._state.places import MISSING, Place
from lightning_cmi._state.randomness import set_state
from lightning_cmi._state.search import LARGE_TENSOR, LONG_CONTAINER, STATELESS_TYPES, StateSearch


class IteratorAdvanced(UnsupportedSetupError):
    """A side pass has asked for the next item of an iterator that cannot be copied."""


class ChangedEntry(NamedTuple):
    """An item of a dictionary, or an attribute in a ``__dict__``, that was set after a snapshot.

    ``old`` is ``MISSING`` if the key is new.
    """

    dictionary: dict[Any, Any]
    key: Any
    old: Any
    new: Any


class Snapshot:
    """The mutable state that can be reached from some objects, saved so that it can be restored.

    It covers attributes, closures, containers, buffers, torchmetrics' states, arrays and random
    generators, but no parameters. Everything is restored in place.

    Args:
        roots: The objects to start from.
        skip: Types whose instances are left out.
        contents: Whether to save the values in tensors and arrays. False suits objects that hold a
            data set.

    Example:
        >>> module = nn.Module()
        >>> module.losses = [0.5]
        >>> snapshot = Snapshot([module])
        >>> module.losses.append(0.25)
        >>> snapshot.restore()
        >>> module.losses
        [0.5]
    """

    def __init__(
        self, roots: Iterable[Any], skip: tuple[type, ...] = (), *, contents: bool = True
    ) -> None:
        self._search = StateSearch(skip)
        self._saved = self._search.saved
        # Each place that holds an iterator, with a copy of its value from the time of the snapshot.
        self._iterators: list[tuple[Place, Any]] = []
        self._add(roots, contents=contents)

    def extend(self, roots: Iterable[Any]) -> "Snapshot":
        """Add objects, without the values in their tensors and arrays. Returns this snapshot."""
        self._add(roots, contents=False)
        return self

    @property
    def generators(self) -> list[Any]:
        """The random generators that were found, in an order that is the same in every run."""
        return [generator for generator, _ in self._saved.generators]

    def changed_entries(self) -> Iterator[ChangedEntry]:
        """Each attribute or dictionary item that has been set since the snapshot."""
        dicts = list(self._saved.dicts)
        dicts += [(empty, {}) for empty in self._saved.empty if isinstance(empty, dict)]
        for dictionary, saved in dicts:
            for key, new in list(dictionary.items()):
                old = saved.get(key, MISSING)
                if new is not old:
                    yield ChangedEntry(dictionary, key, old, new)

    def restore(self) -> None:
        """Put everything back. This may be called any number of times."""
        self._restore_containers()
        for place, value in self._saved.places:
            if place.get() is not value:
                place.set(value)
        self._restore_contents()
        for generator, state in self._saved.generators:
            set_state(generator, state)

    def shield_iterators(self) -> None:
        """Until ``restore``, keep the real iterators from being advanced.

        Each is replaced by a copy that stands where it stood at the time of the snapshot. One that
        cannot be copied is replaced by an iterator that raises ``IteratorAdvanced``.
        """
        copier = IteratorCopier()
        for place, saved in self._iterators:
            place.set(copier.copy(saved, functools.partial(_refuse, place.name)))

    def _add(self, roots: Iterable[Any], *, contents: bool) -> None:
        """Save what can be reached from ``roots``, and copy the iterators in all that is saved."""
        self._search.add(roots, contents=contents)
        if not self._saved.has_iterator:
            return
        copier = IteratorCopier()
        self._iterators = []
        for place, value in [*self._saved.places, *self._saved_items()]:
            copy = copier.copy(value, functools.partial(_refuse, place.name))
            if copy is not value:
                self._iterators.append((place, copy))

    def _saved_items(self) -> Iterator[tuple[Place, Any]]:
        """Each saved attribute or item that may be an iterator, with its place."""
        containers = self._saved.dicts + self._saved.containers
        short = [(live, saved) for live, saved in containers if len(saved) <= LONG_CONTAINER]
        names = {}  # what the user's code calls each object, by its id
        for _, saved in short:
            if isinstance(saved, dict):
                names.update({id(value): key for key, value in saved.items()})
        for container, saved in short:
            if isinstance(container, set):  # its items have no key under which to replace them
                continue
            container_name = names.get(id(container))
            items = saved.items() if isinstance(saved, dict) else enumerate(saved)
            for key, value in items:
                if type(value) in STATELESS_TYPES or isinstance(value, dict | nn.Module):
                    continue
                name = f"{container_name}[{key!r}]" if container_name else str(key)
                yield Place(container, key, name, is_item=True), value

    def _restore_containers(self) -> None:
        """Give each container, and each object's ``__dict__``, the items that it had."""
        for container in self._saved.empty:
            if container:
                container.clear()
        for dictionary, saved in self._saved.dicts:
            dictionary.update(saved)
            if len(dictionary) > len(saved):
                for key in dictionary.keys() - saved.keys():
                    del dictionary[key]
        for container, saved in self._saved.containers:
            if not _same_items(container, saved):
                _refill(container, saved)

    def _restore_contents(self) -> None:
        """Give each tensor and array the values that it had."""
        for tensor, saved, version in self._saved.tensors:
            if tensor.shape != saved.shape:
                tensor.data = saved.clone()
            elif tensor.numel() <= LARGE_TENSOR or tensor._version != version:
                # A write through `.data` moves no version counter, so small tensors never rely on
                # it. For the same reason, a graph that has saved this tensor stays valid.
                tensor.data.copy_(saved)
        for array, saved_array in self._saved.arrays:
            array[...] = saved_array


def _refuse(name: str) -> NoReturn:
    """Stop a side pass that advances the iterator which the user's code calls ``name``."""
    raise IteratorAdvanced(
        f"The training step advances `{name}`, an iterator that cannot be copied, so the step "
        "cannot be repeated. Take its next item in the module's `on_train_start` and "
        "`on_train_batch_end`, and keep that in an attribute."
    )


def _same_items(container: Any, saved: Any) -> bool:
    """Whether a container holds the very objects that were saved, in the same order."""
    is_same = len(container) == len(saved) and all(map(operator.is_, container, saved))
    if is_same and isinstance(container, dict):  # that has compared only the keys
        is_same = all(map(operator.is_, container.values(), saved.values()))
    return is_same


def _refill(container: Any, saved: Any) -> None:
    """Replace the items of a list, deque, set or subclass of ``dict`` by the saved ones."""
    if isinstance(container, dict):
        for key in container.keys() - saved.keys():
            del container[key]
        for key, item in saved.items():
            container[key] = item
    elif isinstance(container, set):
        container.clear()
        container.update(saved)
    else:
        container.clear()
        container.extend(saved)
