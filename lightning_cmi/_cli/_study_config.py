"""Reads a study's YAML file, in the style of LightningCLI, into the arguments of `Study`.

`lightning-cmi study` calls `read_config`. The module and the datasets are not built here: each
becomes a function that a worker calls.
"""

import functools
import pkgutil
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import ArgumentError, ArgumentParser
from torch.utils.data import Dataset

from lightning_cmi.study._build import namespace


def read_config(path: str, overrides: list[str]) -> dict[str, Any]:
    """Return the arguments of `Study`, and also `folder`, `max_workers` and `dask_scheduler`.

    Args:
        path: The YAML file.
        overrides: Command-line arguments that replace the file's settings, such as "--k2=50".
    """
    try:
        config = _parser().parse_args([f"--config={_as_ascii(path)}", *overrides]).as_dict()
        del config["config"]
        module_class = pkgutil.resolve_name(config["module"]["class_path"])
        config["trainer"] = _trainer_arguments(namespace(module_class).Trainer, config["trainer"])
    except (ArgumentError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {error}") from error
    config["module"] = functools.partial(_instantiate, torch.nn.Module, config["module"])
    for name in ("dataset", "eval_dataset"):
        if config.get(name) is not None:
            config[name] = functools.partial(_instantiate, Dataset, config[name])
    _import_function(config, "predict")
    _import_function(config, "loss")
    _import_function(config["loader"], "collate_fn")
    return config


def _parser() -> ArgumentParser:
    """A parser with one argument for each setting that the file may have."""
    parser = ArgumentParser(prog="lightning-cmi study FILE", exit_on_error=False)
    parser.add_argument("--folder", type=str, required=True)
    parser.add_subclass_arguments(torch.nn.Module, "module", required=True)
    parser.add_subclass_arguments(Dataset, "dataset", required=True)
    parser.add_subclass_arguments(Dataset, "eval_dataset")
    for name in ("trainer", "loader"):
        parser.add_argument(f"--{name}", type=dict[str, Any], required=True)
    for name in ("n", "k1", "k2"):  # `Study` checks these counts itself, and also accepts 1e3.
        parser.add_argument(f"--{name}", type=Any, required=True)
    for name in ("predict", "loss", "dask_scheduler"):
        parser.add_argument(f"--{name}", type=str | None)
    for name in ("every_n_epochs", "max_workers"):
        parser.add_argument(f"--{name}", type=int | None)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--config", action="config")
    return parser


def _as_ascii(path: str) -> str:
    """The file's YAML without its comments, and with every letter outside ASCII escaped.

    jsonargparse first tries the text as a file name, which fails on a letter that the locale lacks.
    """
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text ({error}). Save it with the encoding UTF-8."
        ) from error
    document = yaml.compose(text, yaml.SafeLoader)
    if document is None:
        raise ValueError(
            f"{path} is empty. It must give folder, module, dataset, trainer, loader, n, k1 and k2."
        )
    return yaml.serialize(document, Dumper=yaml.SafeDumper, allow_unicode=False)


def _trainer_arguments(trainer_class: type, given: dict[str, Any]) -> dict[str, Any]:
    """Check the Trainer's arguments, and build the objects among them, such as callbacks.

    Only the given arguments are returned, so that the others keep the study's defaults.
    """
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(trainer_class, "trainer", instantiate=False)
    built = parser.instantiate(parser.parse_object({"trainer": given})).trainer
    return {name: built[name] for name in given}


def _instantiate(base: type, spec: dict[str, Any]) -> Any:
    """Build a new object, nested ones too, from its `class_path` and `init_args`.

    A worker calls this, under the run's seed.
    """
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(base, "value")
    return parser.instantiate(parser.parse_object({"value": spec})).value


def _import_function(settings: dict[str, Any], name: str) -> None:
    """Replace the import path in `settings[name]`, if there is one, by the function it names."""
    path = settings.get(name)
    if path is None:
        return
    try:
        settings[name] = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ValueError(
            f"`{name}` must be a function's import path, but {path!r} is none: {error}"
        ) from error
