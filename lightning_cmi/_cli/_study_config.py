"""A study's YAML file, in the style of LightningCLI, as arguments for `Study`."""

import functools
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import ArgumentError, ArgumentParser

from lightning_cmi.study._build import namespace


def read_config(path: str, overrides: list[str]) -> dict[str, Any]:
    """Return the arguments of `Study`, and ``folder``, ``max_workers`` and ``dask_scheduler``."""
    parser = ArgumentParser(prog="lightning-cmi study FILE", exit_on_error=False)
    parser.add_argument("--folder", type=str, required=True)
    parser.add_subclass_arguments(torch.nn.Module, "module", required=True)
    parser.add_subclass_arguments(torch.utils.data.Dataset, "dataset", required=True)
    parser.add_subclass_arguments(torch.utils.data.Dataset, "eval_dataset")
    for name in ("trainer", "loader"):
        parser.add_argument(f"--{name}", type=dict[str, Any], required=True)
    for name in ("n", "k1", "k2"):  # Study checks the counts, and accepts 1e3
        parser.add_argument(f"--{name}", type=Any, required=True)
    for name in ("predict", "loss", "dask_scheduler"):
        parser.add_argument(f"--{name}", type=str | None)
    for name in ("every_n_epochs", "max_workers"):
        parser.add_argument(f"--{name}", type=int | None)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--config", action="config")
    try:
        config = parser.parse_args([f"--config={_as_ascii(path)}", *overrides]).as_dict()
        del config["config"]
        module_class = pkgutil.resolve_name(config["module"]["class_path"])
        config["trainer"] = _trainer_arguments(namespace(module_class).Trainer, config["trainer"])
    except (ArgumentError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {error}") from error
    config["module"] = functools.partial(_instantiate, torch.nn.Module, config["module"])
    for name in ("dataset", "eval_dataset"):
        if config.get(name) is not None:
            config[name] = functools.partial(_instantiate, torch.utils.data.Dataset, config[name])
    for holder, name in ((config, "predict"), (config, "loss"), (config["loader"], "collate_fn")):
        if holder.get(name) is not None:
            holder[name] = _function(name, holder[name])
    return config


def _as_ascii(path: str) -> str:
    """The file's YAML, without comments and with all other letters escaped.

    jsonargparse first tries the text as a file name, which fails on a letter that the locale lacks.
    """
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text ({error}). Save it with the encoding UTF-8."
        ) from error
    if (document := yaml.compose(text, yaml.SafeLoader)) is None:
        raise ValueError(
            f"{path} is empty. It must give folder, module, dataset, trainer, loader, n, k1 and k2."
        )
    return yaml.serialize(document, Dumper=yaml.SafeDumper, allow_unicode=False)


def _trainer_arguments(trainer_class: type, given: dict[str, Any]) -> dict[str, Any]:
    """Check the arguments and build the objects among them. Those not given keep the study's defaults."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(trainer_class, "trainer", instantiate=False)
    built = parser.instantiate(parser.parse_object({"trainer": given})).trainer
    return {name: built[name] for name in given}


def _instantiate(base: type, spec: dict[str, Any]) -> Any:
    """Build the object anew, nested ones too. This happens in the worker, under the run's seed."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(base, "value")
    return parser.instantiate(parser.parse_object({"value": spec})).value


def _function(name: str, path: str) -> Callable[..., Any]:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ValueError(
            f"`{name}` must be a function's import path, but {path!r} is none: {error}"
        ) from error
