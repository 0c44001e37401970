"""Reads what a log folder without a callback's state still shows of its fit.

Such a folder is that of a fit without `CMIBound`, `LeaveOneOutBound` or `RiskCertificate`, or of a
fit with one of them that crashed or is still running. `plain` tells the two apart by these traces.

A folder can prove that a fit had a callback, or had noise. It can never prove the opposite:
Opacus and a user's own code add noise without leaving a trace. Nor does Lightning record that a
fit has ended.
"""

import pickle
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from lightning_cmi._base.run import INCIDENTAL
from lightning_cmi._report.logs import Curves, read_curves

#: The callbacks that write their state into the log folder when a fit ends.
_CALLBACKS = ("CMIBound", "LeaveOneOutBound", "RiskCertificate")
#: How their keys start. They log before each validation, and so no later than the user's errors.
_CALLBACK_KEYS = ("bound/", "risk/", "certificate/")
#: `GradientDispersion` logs these. It needs no noise, and writes no state.
_DISPERSION_KEYS = ("bound/dispersion", "bound/domain_adaptation")
_NOISY_OPTIMIZERS = ("LangevinDynamics", "NoisyOptimizer")
#: Hyperparameters that add noise to the training if they are above 0. `beta` has too many meanings.
_NOISE_NAMES = ("noise", "gradient_noise", "noise_std", "noise_multiplier", "target_epsilon")
#: The module's hyperparameters, and the whole configuration that LightningCLI saves.
_SETTINGS_FILES = ("hparams.yaml", "config.yaml")
#: A longer value is replaced by its hash, so that it fits into a heading.
_LONGEST_VALUE = 60
#: The setting that holds the step of a fit's last logged value.
LAST_STEP = "last_step"
#: TensorBoardLogger writes this key before training, with the hyperparameters.
PLACEHOLDER_KEY = "hp_metric"


@dataclass(frozen=True, eq=False)
class Traces:
    """What one log folder shows of its fit.

    Attributes:
        folder: The log folder.
        curves: Everything that the fit logged.
        settings: Its hyperparameters, its last logged step and, from its newest checkpoint, the
            optimizer's settings and a hash of the weights' shapes.
        checkpoint_updates: The number of updates before that checkpoint, or 0 without one.
        callback_sign: What shows that the fit had a callback, as a clause, if anything does.
        noise_sign: What shows that it trained with noise, likewise.
    """

    folder: Path
    curves: Curves
    settings: dict[str, Any]
    checkpoint_updates: int
    callback_sign: str | None
    noise_sign: str | None

    @property
    def last_step(self) -> int:
        """The step of the last logged value. Steps count from 0."""
        return self.settings[LAST_STEP]

    @property
    def has_exact_updates(self) -> bool:
        """Whether a checkpoint was saved after the last logged value, and so gives `updates`."""
        return self.checkpoint_updates > self.last_step

    @property
    def updates(self) -> int:
        """The number of updates that the folder shows."""
        # `Trainer.test` logs at the step after the last update.
        if self.checkpoint_updates >= max(self.last_step, 1):
            return self.checkpoint_updates
        return self.last_step + 1


def read_traces(folder: Path) -> Traces:
    """Read a folder's logs, its files of settings, and its newest checkpoint."""
    curves = read_curves(folder)
    steps = [max(curve) for key, curve in curves.items() if key != PLACEHOLDER_KEY]
    saved = dict(entry for name in _SETTINGS_FILES for entry in _read_settings(folder / name))
    checkpoint = _newest_checkpoint(folder)
    return Traces(
        folder=folder,
        curves=curves,
        settings={**saved, **_checkpoint_settings(checkpoint), LAST_STEP: max(steps, default=0)},
        checkpoint_updates=checkpoint.get("global_step", 0),
        callback_sign=_callback_sign(curves, saved, checkpoint),
        noise_sign=_noise_sign(saved, checkpoint),
    )


def _callback_sign(curves: Curves, saved: dict[str, Any], checkpoint: dict[str, Any]) -> str | None:
    for key in sorted(curves):
        if key.startswith(_CALLBACK_KEYS) and key not in _DISPERSION_KEYS:
            return f"it logged `{key}`"
    for state_key in checkpoint.get("callbacks", {}):
        if str(state_key).startswith(_CALLBACKS):
            return "it has a checkpoint with a callback's state"
    if name := _named_class(saved, _CALLBACKS):
        return f"it has a configuration that names {name}"
    return None


def _noise_sign(saved: dict[str, Any], checkpoint: dict[str, Any]) -> str | None:
    if any("noise" in state for state in checkpoint.get("optimizer_states", [])):
        return "the checkpoint is that of a noisy optimizer"
    if name := _named_class(saved, _NOISY_OPTIMIZERS):
        return f"the configuration names {name}"
    for path, value in saved.items():
        name = path.rpartition(".")[2]
        if name in _NOISE_NAMES and isinstance(value, int | float) and value > 0:
            return f"the hyperparameter `{name}` is {value}"
    return None


def _named_class(saved: dict[str, Any], classes: tuple[str, ...]) -> str | None:
    """The first of these classes that a setting names, with or without its module."""
    named = {str(value).rpartition(".")[2] for value in saved.values()}
    return next((name for name in classes if name in named), None)


def _read_settings(file: Path) -> list[tuple[str, Any]]:
    """The entries of a YAML file under dotted names, without seeds and the names of runs."""
    if not file.is_file():
        return []
    try:
        # BaseLoader reads every value as text, and builds no object.
        content = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError:
        # No other folder has this value, so the fit is not pooled with one that may differ.
        return [("unreadable", file.as_posix())]
    return list(_entries("hparams", content or {}))


def _entries(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, Mapping):
        yield path, _typed(str(value))
        return
    for name, item in value.items():
        if not INCIDENTAL.search(name):
            yield from _entries(f"{path}.{name}", item)


def _typed(text: str) -> Any:
    """The number that a text spells, or else the text."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text if len(text) <= _LONGEST_VALUE else _short_hash(text)


def _short_hash(text: str) -> str:
    return f"#{zlib.crc32(text.encode()):08x}"


def _newest_checkpoint(folder: Path) -> dict[str, Any]:
    """The newest checkpoint below a folder. It is empty if there is none, or none can be read."""
    files = sorted(folder.rglob("*.ckpt"), key=lambda file: file.lstat().st_mtime)
    if not files:
        return {}
    try:
        # This runs no code from the file, and `mmap` leaves the weights on the disk.
        checkpoint = torch.load(files[-1], map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, ValueError):
        return {}  # It holds the user's own objects, or is still being written.
    return checkpoint if isinstance(checkpoint, dict) else {}


def _checkpoint_settings(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The optimizers' settings at the start of the fit, and a hash of the weights' shapes."""
    if "state_dict" not in checkpoint:
        return {}
    shapes = [(name, getattr(one, "shape", None)) for name, one in checkpoint["state_dict"].items()]
    settings: dict[str, Any] = {"layers": _short_hash(repr(shapes))}
    groups = [
        group for state in checkpoint.get("optimizer_states", []) for group in state["param_groups"]
    ]
    for index, group in enumerate(groups):
        # What a schedule has changed depends on when the checkpoint was saved.
        left_out = {"params", "param_names", "initial_lr"}
        if checkpoint.get("lr_schedulers"):
            left_out.add("lr")
        if "base_momentum" in group:
            left_out |= {"momentum", "betas"}
        at_start = {name: value for name, value in group.items() if name not in left_out}
        if "initial_lr" in group:
            at_start["lr"] = group["initial_lr"]
        suffix = f"[{index}]" if index else ""
        settings |= {name + suffix: value for name, value in at_start.items()}
    return settings
