"""Lightning ships as two packages with the same classes. Either may be the one in use."""

import importlib
import inspect
from typing import TYPE_CHECKING, Any

from lightning_cmi._base.libraries import LIGHTNING_PACKAGES

_PACKAGES = [
    "pytorch_lightning",
    *(["lightning.pytorch"] if "lightning" in LIGHTNING_PACKAGES else []),
]
#: The globals of the files that hold Lightning's default hooks.
_DEFAULT_HOOK_FILES = [
    vars(importlib.import_module(f"{package}.{file}"))
    for package in _PACKAGES
    for file in ("core.hooks", "core.module", "callbacks.callback")
]


def classes(path: str) -> tuple[Any, ...]:
    """The class at ``path``, such as ``callbacks.EarlyStopping``, from each installed package."""
    module, _, name = f".{path}".rpartition(".")
    return tuple(getattr(importlib.import_module(package + module), name) for package in _PACKAGES)


def overrides(instance: Any, hook: str) -> bool:
    """Whether a module, data module or callback has a hook that is neither Lightning's default nor ours.

    Names cannot tell: the user's file may be called ``core/module.py``, and ``functools.wraps`` copies them. A
    function's globals are always those of the file in which it was written.
    """
    if (method := getattr(instance, hook, None)) is None:
        return False
    if not inspect.ismethod(method) or not inspect.isfunction(method.__func__):
        return True
    written_in = method.__func__.__globals__
    is_lightnings = any(written_in is file for file in _DEFAULT_HOOK_FILES)
    return not is_lightnings and written_in.get("__package__") != "lightning_cmi._callbacks"


def is_ours(callback: Any) -> bool:
    """Whether a callback is one of this package's, or of a subclass."""
    return isinstance(callback, Callback)


if TYPE_CHECKING:
    from pytorch_lightning import Callback
else:
    Callback = type("Callback", classes("Callback"), {"__module__": __name__})
