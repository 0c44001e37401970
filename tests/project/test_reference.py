"""The site builds without a warning or a network, and its reference matches the package."""

import importlib
import inspect
from pathlib import Path

import pytest
from sphinx.cmd.build import build_main

DOCS = Path(__file__).parents[2] / "docs"
PUBLIC_MODULES = [
    "lightning_cmi",
    *(f"lightning_cmi.{name}" for name in ("functional", "metrics", "schedules", "study")),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Each page's HTML, by its name. Building it in this process saves importing torch again."""
    folder = tmp_path_factory.mktemp("site")
    assert build_main(["-W", "--keep-going", "-q", str(DOCS), str(folder)]) == 0
    return {page.stem: page.read_text(encoding="utf-8") for page in folder.glob("*.html")}


def exports():
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            if not inspect.ismodule(getattr(module, name)):
                yield f"{module.__name__}.{name}"


def test_every_export_has_an_entry_and_is_on_the_map(site):
    everything = "".join(site.values())
    assert [name for name in exports() if f'id="{name}"' not in everything] == []
    assert [name for name in exports() if f'#{name}"' not in site["api"]] == []
