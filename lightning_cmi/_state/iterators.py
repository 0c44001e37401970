"""Iterators cannot be put back, so a side pass never gets the real ones. It gets a copy, or one that refuses."""

import functools
import io
import types
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from torch.utils.data.dataloader import _BaseDataLoaderIter

#: Methods of built-in objects, such as ``iterator.__next__``.
BOUND_BUILTINS = (types.MethodWrapperType, types.BuiltinMethodType)
#: Copies of these would share their position with the original.
_SHARED = ("_tee", "groupby", "_grouper", "callable_iterator")
_SHORT = 256  # a longer list is taken to hold no iterators
_Result = TypeVar("_Result")


def per_type(function: Callable[[Any], _Result]) -> Callable[[Any], _Result]:
    """Work it out once for each class."""
    return functools.lru_cache(maxsize=1024)(function)


@per_type
def is_iterator(kind: Any) -> bool:
    """Whether its instances keep a position where no attribute shows it. Files are outside the module."""
    is_native = isinstance(getattr(kind, "__next__", None), types.WrapperDescriptorType)
    return issubclass(kind, _BaseDataLoaderIter) or (is_native and not issubclass(kind, io.IOBase))


def stand_in(value: Any, memo: dict[int, Any], refuse: Callable[[], NoReturn]) -> Any:
    """The value, with each iterator that it is, or immutably holds, replaced. ``memo`` keeps shared ones shared."""
    if is_iterator(type(value)):
        if id(value) not in memo:
            memo[id(value)] = (
                _copy(value, memo, refuse),
                value,
            )  # kept alive, so that its identity stays its own
        return memo[id(value)][0]
    if isinstance(value, tuple):
        items = [stand_in(item, memo, refuse) for item in value]
        return (
            tuple.__new__(type(value), items)
            if any(a is not b for a, b in zip(items, value, strict=True))
            else value
        )
    if isinstance(value, BOUND_BUILTINS) and is_iterator(type(value.__self__)):
        return getattr(stand_in(value.__self__, memo, refuse), value.__name__)
    if isinstance(value, functools.partial):
        func, args = stand_in(value.func, memo, refuse), stand_in(value.args, memo, refuse)
        return (
            value
            if func is value.func and args is value.args
            else functools.partial(func, *args, **value.keywords)
        )
    return value


def parts_of(iterator: Any) -> tuple[Any, ...] | None:
    """What makes it, from which arguments, and any further state. None if that does not give a separate copy."""
    kind = type(iterator)
    if kind.__module__ not in ("builtins", "itertools", "_collections") or kind.__name__ in _SHARED:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            return iterator.__reduce__()[:3]
        except (
            TypeError,
            RuntimeError,
        ):  # generators; itertools from Python 3.14; a dict that has changed its size
            return None


def _copy(iterator: Any, memo: dict[int, Any], refuse: Callable[[], NoReturn]) -> Any:
    if (parts := parts_of(iterator)) is None:
        return _Refusing(iterator, refuse)

    def separate(part: Any) -> Any:
        if (
            type(part) is list
            and len(part) <= _SHORT
            and any(is_iterator(type(item)) for item in part)
        ):
            return [stand_in(item, memo, refuse) for item in part]
        return stand_in(part, memo, refuse)

    make, arguments, *state = parts
    copy = make(*map(separate, arguments))
    if state and state[0] is not None:
        is_cycle = type(iterator).__name__ == "cycle"  # which appends to the list in its state
        copy.__setstate__((list(state[0][0]), state[0][1]) if is_cycle else separate(state[0]))
    return copy


class _Refusing:
    def __init__(self, iterator: Any, refuse: Callable[[], NoReturn]) -> None:
        self._iterator, self._refuse = iterator, refuse

    def __iter__(self) -> "_Refusing":
        return self

    def __next__(self, *_: Any) -> NoReturn:
        self._refuse()

    send = throw = close = __next__

    def __len__(self) -> int:
        return len(self._iterator)

    def __bool__(self) -> bool:
        return bool(self._iterator)
