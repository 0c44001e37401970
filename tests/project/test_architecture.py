"""Imports point one way, and the callback needs only the required packages."""

import ast
import sys
from pathlib import Path

import lightning_cmi

ROOT = Path(lightning_cmi.__file__).parent
#: A part of the package may import itself, and the parts on earlier lines.
LAYERS = [
    ("_errors", "_precision", "_seeds", "_settings"),
    ("functional", "schedules", "_state", "_stored", "_ranks"),
    ("metrics", "_optim", "_data", "_ledger", "_dispersion_ledger"),
    ("_engines", "_pooling"),
    ("_accountant", "_table"),
    ("_lightning",),
    ("_callback", "_dispersion_callback"),
    ("study",),
    ("_cli", "__init__"),
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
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


def test_only_one_module_touches_private_parts_of_the_trainer():
    for file in set(FILES) - {str(Path("_lightning/internals.py"))}:
        for node in ast.walk(ast.parse((ROOT / file).read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__"):
                owner = ast.unparse(node.value)
                assert not any(word in owner for word in ("trainer", "strategy", "plugin")), f"{file}: {owner}"


def test_importing_the_callback_needs_no_extra():
    required = {"torch", "pytorch_lightning", "torchmetrics"}
    required |= {"numpy", "fsspec", "lightning_utilities", "typing_extensions"}  # which those require
    for file in FILES:
        if Path(file).parts[0] not in ("study", "_cli", "_table"):
            packages = {package for package, *_ in imports(file, lambda tree: tree.body)}
            assert packages <= {"lightning_cmi", *required, *sys.stdlib_module_names}, file
