"""Imports point one way, and the callback needs only the required packages."""

import ast
import graphlib
import os
import re
import sys
from pathlib import Path

import lightning_cmi

ROOT = Path(lightning_cmi.__file__).parent
#: A part of the package may import itself, and the parts before it.
ORDER = [
    *("_base", "functional", "schedules", "metrics", "_optim", "_state", "_data", "_per_example"),
    *("_measure", "_lightning", "_callbacks", "_report", "study", "_cli", "__init__"),
]
LEVEL = {part: level for level, part in enumerate(ORDER)}
FILES = sorted(str(path.relative_to(ROOT)) for path in ROOT.rglob("*.py"))


def imports(file, nodes=ast.walk):
    for node in nodes(ast.parse((ROOT / file).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "use absolute imports"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_one_way():
    for file in FILES:
        part = Path(file).parts[0].removesuffix(".py")
        for package, *rest in imports(file):
            if package == "lightning_cmi" and rest[0] != part:
                assert LEVEL[rest[0]] < LEVEL[part], f"{file} imports {rest[0]}"
            if package in ("pytorch_lightning", "lightning", "lightning_fabric"):
                assert LEVEL[part] >= LEVEL["_lightning"], f"{file} imports Lightning"


def test_no_two_modules_depend_on_each_other():
    modules = {file.removesuffix(".py").replace(os.sep, "."): file for file in FILES}
    needs = {
        module: {".".join(path[1:end]) for path in imports(file) for end in (-1, None)}
        & modules.keys()
        for module, file in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(
        FILES
    )  # a cycle raises


def test_per_example_gradients_need_nothing_but_the_base():
    for file in [file for file in FILES if file.startswith("_per_example")]:
        assert {path[1] for path in imports(file) if path[0] == "lightning_cmi"} <= {
            "_base",
            "_per_example",
        }, file


def test_no_error_is_swallowed_whatever_its_kind():
    """A study's executors hand any error on to the caller. All else names what it catches."""
    for file in [file for file in FILES if not file.startswith("study")]:
        text = (ROOT / file).read_text(encoding="utf-8")
        assert not re.search(r"(except|suppress)\W*(Base)?Exception|except:", text), file


def test_only_one_module_touches_private_parts_of_the_trainer():
    for file in set(FILES) - {str(Path("_lightning/internals.py"))}:
        for node in ast.walk(ast.parse((ROOT / file).read_text(encoding="utf-8"))):
            if (
                isinstance(node, ast.Attribute)
                and node.attr.startswith("_")
                and not node.attr.startswith("__")
            ):
                owner = ast.unparse(node.value)
                assert not any(word in owner for word in ("trainer", "strategy", "plugin")), (
                    f"{file}: {owner}"
                )


def test_importing_the_callback_needs_no_extra():
    required = {"torch", "pytorch_lightning", "torchmetrics"}
    required |= {
        "numpy",
        "fsspec",
        "lightning_fabric",
        "lightning_utilities",
        "typing_extensions",
        "yaml",
    }  # which those require
    for file in FILES:
        if Path(file).parts[0] not in ("study", "_cli") and Path(file).name not in (
            "figure.py",
            "panels.py",
            "tradeoff.py",
            "logs.py",
        ):
            packages = {package for package, *_ in imports(file, lambda tree: tree.body)}
            assert packages <= {"lightning_cmi", *required, *sys.stdlib_module_names}, file
