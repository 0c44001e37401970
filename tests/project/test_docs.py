"""The Python of the docs runs, and the README's links hold. `test_reference.py` builds the site."""

import copy
import re
import sys
import types
from pathlib import Path

import pytest
import torch

import lightning_cmi
from tests.helpers.setups import QUIET, Setup, fit

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {page.name: page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md")}
README = (ROOT / "README.md").read_text(encoding="utf-8")
FIRST_SCRIPT = BLOCK.findall(PAGES["getting-started.md"])[
    0
]  # the module and data that other pages continue from


def run(code, monkeypatch, **names):
    """As a script, so that classes can be pickled for other processes."""
    module = types.ModuleType("__main__")
    vars(module).update(names)
    monkeypatch.setitem(sys.modules, "__main__", module)
    exec(compile(code, "<docs>", "exec"), vars(module))
    return module


@pytest.mark.parametrize("page", sorted(name for name, text in PAGES.items() if BLOCK.search(text)))
def test_the_python_of_a_page_runs(page, tmp_path, monkeypatch):
    """It fails on an exception, on a page's own assert, and on an AssumptionWarning."""
    monkeypatch.chdir(tmp_path)
    start = [FIRST_SCRIPT] if "[the first script]" in PAGES[page] else []
    run("\n".join(start + BLOCK.findall(PAGES[page])), monkeypatch)


def test_the_plain_loop_gives_the_callbacks_numbers(monkeypatch):
    setup, loop = [
        block
        for block in BLOCK.findall(PAGES["extending.md"])
        if "batches" in block and "optimizer" in block
    ]
    script = run(FIRST_SCRIPT + setup, monkeypatch)
    module = script.Classifier()
    module.linear = copy.deepcopy(script.model)
    module.configure_optimizers = lambda: script.LangevinDynamics(
        module.parameters(), lr=0.5, beta=1e3, seed=0
    )
    bound = script.CMIBound(script.held_out, num_pairs=64)
    trainer = script.pl.Trainer(
        callbacks=[bound], max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False
    )
    trainer.fit(
        module,
        script.DataLoader(script.train, batch_sampler=[batch.tolist() for batch in script.batches]),
    )

    script.members, script.twins = bound.pairs()["member"], bound.pairs()["twin"]
    exec(loop, vars(script))
    ours, logged = script.metrics.compute(), bound.compute()
    for name, key in {"TotalVariation": "tv", "CMI": "cmi", "Li": "li", "Negrea": "negrea"}.items():
        torch.testing.assert_close(ours[name], logged[f"bound/{key}"], rtol=1e-5, atol=0)


def test_the_plain_loop_gives_the_callbacks_certificate(monkeypatch):
    (loop,) = [block for block in BLOCK.findall(PAGES["extending.md"]) if "Certificate" in block]
    script = run(FIRST_SCRIPT, monkeypatch)
    torch.manual_seed(0)
    module = script.Classifier()
    script.start = copy.deepcopy(module.linear)
    module.configure_optimizers = lambda: script.LangevinDynamics(
        module.parameters(), lr=0.5, noise_std=0.02, seed=0
    )
    script.callback = lightning_cmi.RiskCertificate(num_folds=2)
    trainer = script.pl.Trainer(**QUIET, callbacks=[script.callback], max_epochs=20)
    trainer.fit(module, script.DataLoader(script.train, len(script.train)))

    loop = loop.replace("torch.randperm(len(train)) % 2", "callback.folds()['fold']")
    exec(loop.replace("torch.nn.Linear(10, 2)", "start"), vars(script))
    logged = script.callback.compute()["certificate/risk"]
    torch.testing.assert_close(script.certificate.compute(), logged, rtol=1e-5, atol=0)


def test_the_readmes_lines_give_a_bound(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = BLOCK.findall(README)
    start = run(FIRST_SCRIPT, monkeypatch)
    loaders = [start.DataLoader(data, len(data)) for data in (start.train, start.held_out)]
    names = {
        "pl": start.pl,
        "MyModule": start.Classifier,
        "train_loader": loaders[0],
        "val_loader": loaders[1],
    }
    assert 0 < run(code, monkeypatch, **names).trainer.callback_metrics["bound/tv"] < 1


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
    pages = {name for name in PAGES if name != "index.md" and not name.startswith("api-")}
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
