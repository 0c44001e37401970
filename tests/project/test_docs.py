"""The Python of the docs runs, and the README's links hold. `test_reference.py` builds the site."""

import re
import sys
import types
from pathlib import Path

import pytest

import lightning_cmi
from tests.helpers.setups import Setup, fit

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {page.name: page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md")}
README = (ROOT / "README.md").read_text(encoding="utf-8")


def run(code, monkeypatch, **names):
    """As a script, so that classes can be pickled for other processes."""
    module = types.ModuleType("__main__")
    vars(module).update(names)
    monkeypatch.setitem(sys.modules, "__main__", module)
    exec(compile(code, "<docs>", "exec"), vars(module))
    return module


@pytest.mark.parametrize("page", sorted(name for name, text in PAGES.items() if BLOCK.search(text)))
def test_the_python_of_a_page_runs_alone(page, tmp_path, monkeypatch):
    """It fails on an exception, on a page's own assert, and on an AssumptionWarning."""
    monkeypatch.chdir(tmp_path)
    run("\n".join(BLOCK.findall(PAGES[page])), monkeypatch)


def test_the_readmes_lines_give_a_bound(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = BLOCK.findall(README)
    ordinary_project = BLOCK.findall(PAGES["getting-started.md"])[0]
    start = run(ordinary_project, monkeypatch)
    loaders = [start.DataLoader(data, len(data)) for data in (start.train, start.held_out)]
    names = {
        "pl": start.pl,
        "MyModule": start.Classifier,
        "train_loader": loaders[0],
        "val_loader": loaders[1],
    }
    with pytest.warns(UserWarning, match="no `validation_step`"):
        trainer = run(code, monkeypatch, **names).trainer
    assert 0 < trainer.callback_metrics["bound/tv"] < 1


def test_ci_calls_the_readmes_test_command():
    (command,) = re.findall(r"^.*bin/pytest.*$", README, re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text(encoding="utf-8").splitlines()


def test_every_logged_key_is_documented():
    fit(Setup(), callback := lightning_cmi.CMIBound())
    page = PAGES["dashboard.md"]
    assert [
        key for key in callback.compute() if f"`{key}`" not in page and not key.startswith("bound_")
    ] == []


def test_the_readme_lists_every_page_and_every_image_is_used():
    table = README.split("## Docs")[1]
    pages = {name for name in PAGES if not name.startswith("api-")}
    assert set(re.findall(r"\(docs/(.+?\.md)\)", table)) == pages
    used = set(re.findall(r"images/([\w.-]+)", README + "".join(PAGES.values())))
    assert used == {image.name for image in ROOT.glob("docs/images/*")}


def test_the_readmes_links_hold():
    """Sphinx checks the links and anchors between pages, but does not read the README."""
    for page, anchor in re.findall(r"\(docs/([\w-]+)\.md#(.+?)\)", README):
        headings = re.findall(r"^#+ (.+)", PAGES[f"{page}.md"], re.MULTILINE)
        assert anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
