"""Copies of iterators, for side passes.

An iterator cannot be rewound, so a side pass never gets a real one. ``Snapshot`` puts a copy in its
place, or, where there can be no copy, an iterator that raises when it is advanced.
"""

import functools
import io
import operator
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

from torch.utils.data.dataloader import _BaseDataLoaderIter

#: The types of the methods of built-in objects, such as ``iterator.__next__``.
BOUND_BUILTINS = (types.MethodWrapperType, types.BuiltinMethodType)
#: The modules whose iterators are known to describe themselves fully in ``__reduce__``.
_COPYABLE_MODULES = ("builtins", "itertools", "_collections")
#: Of those, the iterators whose copies would share their position with the original.
_SHARES_POSITION = ("_tee", "groupby", "_grouper", "callable_iterator")
#: A longer list inside an iterator is taken to hold data, and is not searched for iterators.
_LONG_LIST = 256

_Result = TypeVar("_Result")
#: Raises the error for an iterator that is advanced, but could not be copied.
_Refuse = Callable[[], NoReturn]


def cached_per_type(function: Callable[[Any], _Result]) -> Callable[[Any], _Result]:
    """Decorate a function of a class, so that it runs once for each class."""
    return functools.lru_cache(maxsize=1024)(function)


@cached_per_type
def is_iterator(kind: Any) -> bool:
    """Whether a class's instances keep a position that no attribute shows.

    An iterator that is written in Python does not count, since its attributes can be restored. Nor
    does a file, which is state outside the module.
    """
    if issubclass(kind, _BaseDataLoaderIter):
        return True
    is_native = isinstance(getattr(kind, "__next__", None), types.WrapperDescriptorType)
    return is_native and not issubclass(kind, io.IOBase)


class Reduced(NamedTuple):
    """An iterator as ``__reduce__`` describes it: ``make(*arguments)``, then given ``state``."""

    make: Callable[..., Any]
    arguments: tuple[Any, ...]
    state: Any = None


def reduced(iterator: Any) -> Reduced | None:
    """The parts that make an independent copy of an iterator, or None if there are none."""
    kind = type(iterator)
    if kind.__module__ not in _COPYABLE_MODULES or kind.__name__ in _SHARES_POSITION:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of copying itertools' iterators
        try:
            parts = iterator.__reduce__()
        except TypeError:  # a generator, or one of itertools from Python 3.14
            return None
        except RuntimeError:  # the iterator of a dictionary that has changed its size
            return None
    return Reduced(*parts[:3])


class IteratorCopier:
    """Copies the iterators in some values. Values that share an iterator share its copy."""

    def __init__(self) -> None:
        # By the id of each original: its copy, and itself, so that nothing else can get that id.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def copy(self, value: Any, refuse: _Refuse) -> Any:
        """``value``, with a copy in place of each iterator that it is, or immutably holds.

        Tuples, bound methods and partial functions hold immutably, and so are built anew. A value
        without an iterator is returned itself. An iterator that cannot be copied is replaced by one
        that calls ``refuse`` when it is advanced.
        """
        if is_iterator(type(value)):
            if id(value) not in self._copies:
                self._copies[id(value)] = (self._copy_iterator(value, refuse), value)
            copy, _ = self._copies[id(value)]
            return copy
        if isinstance(value, tuple):
            items = [self.copy(item, refuse) for item in value]
            is_unchanged = all(map(operator.is_, items, value))
            return value if is_unchanged else tuple.__new__(type(value), items)
        if isinstance(value, BOUND_BUILTINS) and is_iterator(type(value.__self__)):
            return getattr(self.copy(value.__self__, refuse), value.__name__)
        if isinstance(value, functools.partial):
            function = self.copy(value.func, refuse)
            args = self.copy(value.args, refuse)
            if function is not value.func or args is not value.args:
                return functools.partial(function, *args, **value.keywords)
        return value

    def _copy_iterator(self, iterator: Any, refuse: _Refuse) -> Any:
        """Make an iterator anew from its parts, with copies of the iterators that it draws from."""
        parts = reduced(iterator)
        if parts is None:
            return _RefusingIterator(iterator, refuse)
        copy = parts.make(*(self._copy_part(argument, refuse) for argument in parts.arguments))
        if parts.state is None:
            return copy
        if type(iterator).__name__ == "cycle":  # it appends to the list in its state
            items_so_far, has_finished_first_pass = parts.state
            copy.__setstate__((list(items_so_far), has_finished_first_pass))
        else:
            copy.__setstate__(self._copy_part(parts.state, refuse))
        return copy

    def _copy_part(self, part: Any, refuse: _Refuse) -> Any:
        """As ``copy``, for an iterator's argument or state, which may be a list of iterators."""
        is_short_list = type(part) is list and len(part) <= _LONG_LIST
        if is_short_list and any(is_iterator(type(item)) for item in part):
            return [self.copy(item, refuse) for item in part]
        return self.copy(part, refuse)


class _RefusingIterator:
    """Takes the place of an iterator that cannot be copied, and raises if it is advanced."""

    def __init__(self, iterator: Any, refuse: _Refuse) -> None:
        self._iterator = iterator
        self._refuse = refuse

    def __iter__(self) -> "_RefusingIterator":
        return self

    def __next__(self, *_: Any) -> NoReturn:
        self._refuse()

    send = throw = close = __next__  # the other ways to advance a generator

    def __len__(self) -> int:
        return len(self._iterator)

    def __bool__(self) -> bool:
        return bool(self._iterator)
