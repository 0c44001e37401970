"""Lightning ships as two packages with the same classes. Either may be the one in use."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

_PACKAGES = ["pytorch_lightning", *(["lightning.pytorch"] if importlib.util.find_spec("lightning") else [])]


def classes(path: str) -> tuple[Any, ...]:
    """The class at ``path``, such as ``callbacks.EarlyStopping``, from each installed package."""
    module, _, name = f".{path}".rpartition(".")
    return tuple(getattr(importlib.import_module(package + module), name) for package in _PACKAGES)


def overrides(instance: Any, hook: str) -> bool:
    """Whether a module, data module or callback has a hook of its own."""
    owner = getattr(getattr(instance, hook, None), "__module__", None) or ""
    return hasattr(instance, hook) and not owner.endswith(("core.hooks", "core.module", "callbacks.callback"))


def is_ours(callback: Any) -> bool:
    """Whether a callback is one of this package's."""
    return any(base.__module__.startswith("lightning_cmi._callbacks") for base in type(callback).__mro__)


if TYPE_CHECKING:
    from pytorch_lightning import Callback
else:
    Callback = type("Callback", classes("Callback"), {"__module__": __name__})
