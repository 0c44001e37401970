"""Makes the package work with both ``pytorch_lightning`` and ``lightning.pytorch``.

Lightning ships as these two packages, each with its own copy of every class, and the user may have
either. So other files test against ``classes(...)``, and our callbacks derive from ``Callback``.
"""

import importlib
import inspect
import sys
from typing import TYPE_CHECKING, Any

from lightning_cmi._base.libraries import LIGHTNING_PACKAGES

_PACKAGES = ["pytorch_lightning"]
if "lightning" in LIGHTNING_PACKAGES:
    _PACKAGES.append("lightning.pytorch")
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
    """Whether a module, data module or callback has the user's own version of a hook.

    Lightning's defaults and the hooks of our callbacks do not count. They are recognised by their
    globals, which are always those of the file in which a function was written. Names cannot tell:
    the user's file may be called ``core/module.py``, and ``functools.wraps`` copies names.
    """
    method = getattr(instance, hook, None)
    if method is None:
        return False
    is_plain_method = inspect.ismethod(method) and inspect.isfunction(method.__func__)
    if not is_plain_method:  # all of Lightning's hooks and ours are plain methods
        return True
    written_in = method.__func__.__globals__
    is_lightnings = any(written_in is file for file in _DEFAULT_HOOK_FILES)
    return not is_lightnings and not _is_callback_file(written_in)


def _is_callback_file(file_globals: dict[str, Any]) -> bool:
    """Whether these are the globals of one of our callbacks' files. A doctest's are only a copy."""
    if file_globals.get("__package__") != "lightning_cmi._callbacks":
        return False
    module = sys.modules.get(file_globals["__name__"])
    return getattr(module, "__dict__", None) is file_globals


def is_ours(callback: Any) -> bool:
    """Whether a callback is one of this package's, or of a subclass."""
    return isinstance(callback, Callback)


if TYPE_CHECKING:
    from pytorch_lightning import Callback
else:
    # It derives from the `Callback` of each installed package, so either's Trainer accepts it.
    Callback = type("Callback", classes("Callback"), {"__module__": __name__})
