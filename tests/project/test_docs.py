"""The docs build without a warning, and their Python runs."""

import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import lightning_cmi
from lightning_cmi import study
from tests.helpers.setups import Setup, fit

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
CODE = {page.name: "\n".join(BLOCK.findall(page.read_text(encoding="utf-8"))) for page in ROOT.glob("docs/*.md")}


def run(code, monkeypatch, **names):
    """As a script, so that classes can be pickled for other processes."""
    module = types.ModuleType("__main__")
    vars(module).update(names)
    monkeypatch.setitem(sys.modules, "__main__", module)
    exec(compile(code, "<docs>", "exec"), vars(module))
    return module


@pytest.mark.parametrize("page", sorted(name for name, code in CODE.items() if code))
def test_the_python_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(CODE[page], monkeypatch)  # it fails on an exception, on a page's own assert, and on an AssumptionWarning


def test_the_readmes_lines_give_a_bound(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = BLOCK.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    start = run(CODE["getting-started.md"].split("bound = ")[0], monkeypatch)
    loaders = [start.DataLoader(data, 500) for data in (start.train, start.held_out)]
    names = {"pl": start.pl, "MyModule": start.Classifier, "train_loader": loaders[0], "val_loader": loaders[1]}
    assert 0 < run(code, monkeypatch, **names).trainer.callback_metrics["bound/tv"] < 1


def test_ci_calls_the_readmes_test_command():
    (command,) = re.findall(r"^.*bin/pytest.*$", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text(encoding="utf-8").splitlines()


def test_every_logged_key_is_documented():
    fit(Setup(), callback := lightning_cmi.CMIBound())
    page = (ROOT / "docs" / "dashboard.md").read_text(encoding="utf-8")
    assert [key for key in callback.compute() if f"`{key}`" not in page and not key.startswith("bound_")] == []


def test_the_docs_build_and_hold_every_export(tmp_path):
    subprocess.run([sys.executable, "-m", "sphinx", "-W", "-q", ROOT / "docs", tmp_path], check=True)
    page = (tmp_path / "api.html").read_text(encoding="utf-8")
    for module in (lightning_cmi, lightning_cmi.functional, lightning_cmi.metrics, study):
        names = [name for name in module.__all__ if not isinstance(getattr(module, name), types.ModuleType)]
        assert [name for name in names if f'id="{module.__name__}.{name}"' not in page] == []
