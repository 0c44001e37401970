"""The site builds without a warning or a network, and its reference matches the package.

The build is nitpicky, so it also fails on a reference to a name that has no entry.
"""

import ast
import builtins
import doctest
import importlib
import inspect
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
from sphinx.builders.html import StandaloneHTMLBuilder
from sphinx.cmd.build import build_main

DOCS = Path(__file__).parents[2] / "docs"
PUBLIC_MODULES = [
    "lightning_cmi",
    *(f"lightning_cmi.{name}" for name in ("functional", "metrics", "schedules", "study")),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The built site, with its `warnings.txt`. Building in this process saves importing torch."""
    folder = tmp_path_factory.mktemp("site")
    # The search index would take a seventh of the time, and nothing here reads it.
    without_search_index = mock.patch.object(StandaloneHTMLBuilder, "search", new=False)
    with without_search_index, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="myst_parser|sphinx")  # of their own deprecations
        assert build_main(["-q", "-w", str(folder / "warnings.txt"), str(DOCS), str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def site(folder):
    """The HTML of each page's own text, by the page's name."""
    pages = {}
    for source in DOCS.glob("*.md"):
        html = (folder / f"{source.stem}.html").read_text(encoding="utf-8")
        pages[source.stem] = html[html.index("<article") : html.index("</article>")]
    return pages


@pytest.fixture(scope="module")
def reference(site):
    """The HTML of all pages of the reference."""
    return "".join(html for name, html in site.items() if name.startswith("api"))


def exports():
    """Yield the full name and the object of everything that a public module exports."""
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            if not inspect.ismodule(getattr(module, name)):
                yield f"{module.__name__}.{name}", getattr(module, name)


def entries(html):
    """The full names of the classes, functions and methods that some HTML describes."""
    return set(re.findall(r'<dt class="sig sig-object py" id="([\w.]+)"', html))


def without_tags(html):
    return re.sub(r"<[^>]+>", "", html)


def test_the_build_gives_no_warning(folder):
    assert (folder / "warnings.txt").read_text(encoding="utf-8").splitlines() == []


def test_every_export_has_an_entry_and_is_on_the_map(site, reference):
    names = {name for name, _ in exports()}
    assert names <= entries(reference)
    assert set(re.findall(r'<td><p><a [^>]*href="[\w.-]+#([\w.]+)"', site["api"])) == names


def test_every_argument_is_described(reference):
    for name, export in exports():
        if inspect.isclass(export) and issubclass(export, Exception):
            continue
        entry = reference.split(f'id="{name}"')[1].split('py" id=')[0]
        described = re.findall(r"<strong>\**(\w+)</strong>", entry)
        assert set(inspect.signature(export).parameters) <= set(described), name


def test_every_example_imports_what_it_uses():
    """A doctest also sees the names of its module, which a reader who pastes it does not have."""
    missing = {}
    for name, export in exports():
        examples = doctest.DocTestParser().get_examples(export.__doc__)
        used, bound = set(), set(dir(builtins))
        for node in ast.walk(ast.parse("".join(example.source for example in examples))):
            match node:
                case ast.Name(ctx=ast.Load()):
                    used.add(node.id)
                case ast.Name(id=new) | ast.arg(arg=new) | ast.alias(asname=str(new)):
                    bound.add(new)
                case ast.alias() | ast.ClassDef() | ast.FunctionDef() | ast.ExceptHandler():
                    bound.add(node.name)
        if used - bound:
            missing[name] = used - bound
    assert missing == {}


def test_inherited_methods_are_shown_and_hooks_are_not(reference):
    def members(owner):
        prefix = f"lightning_cmi.{owner}."
        return {name.removeprefix(prefix) for name in entries(reference) if name.startswith(prefix)}

    assert members("metrics.CMI") == {"update", "compute", "interval", "plot"}
    assert members("CMIBound") >= {"compute", "metrics", "pairs", "state_dict"}
    assert "register_observer" in members("LangevinDynamics")
    assert [name for name in entries(reference) if re.search(r"\.(on_\w+|setup)$", name)] == []


def test_no_private_path_shows(reference):
    assert re.findall(r"lightning_cmi[\w.]*\._\w+", reference) == []
    assert (
        re.findall(
            r"Bases: (?!Callback|Optimizer|Sampler|Metric|\w+(?:Error|Warning)).*",
            without_tags(reference),
        )
        == []
    )


def test_formulas_are_mathml_with_no_tex_left(site):
    assert "<msqrt>" in site["api-closed-forms"]
    for name, html in site.items():
        prose = re.sub(r"<(pre|code)\b.*?</\1>", "", html, flags=re.DOTALL)
        # The converter passes on a command that it does not know, and MyST an unmatched dollar.
        assert re.findall(r"\\[a-zA-Z]+|\$|:math:", without_tags(prose)) == [], name


@pytest.mark.parametrize(
    ("page", "url"),
    [
        ("api-functions", "docs.pytorch.org/docs/stable/tensors.html#torch.Tensor"),
        ("api-optimizers", "docs.pytorch.org/docs/stable/optim.html#torch.optim.Optimizer"),
        ("api-callbacks", "docs.pytorch.org/docs/stable/data.html#torch.utils.data.Dataset"),
        (
            "api-callbacks",
            "lightning.ai/docs/pytorch/stable/api/lightning.pytorch.callbacks.Callback.html",
        ),
        ("api-metrics", "lightning.ai/docs/torchmetrics/stable/references/metric.html"),
    ],
)
def test_other_libraries_are_linked(site, page, url):
    assert f'href="https://{url}' in site[page]
