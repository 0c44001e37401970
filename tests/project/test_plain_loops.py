"""The loops in plain PyTorch of ``docs/extending.md`` give the numbers that the callbacks give."""

import copy
import re
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lightning_cmi import CMIBound, LangevinDynamics, RiskCertificate
from tests.helpers.setups import QUIET

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def block_with(text):
    """The page's one Python block that holds this text."""
    (block,) = [block for block in BLOCKS if text in block]
    return block


def replaced(code, old, new):
    assert code.count(old) == 1
    return code.replace(old, new)


def model_and_data():
    """The names that the page's first block defines."""
    names = {"__name__": __name__}
    exec(block_with("class Classifier"), names)
    return names


def test_the_plain_loop_gives_the_callbacks_numbers():
    page = model_and_data()
    exec(block_with("batches = "), page)
    module = page["Classifier"]()
    module.linear = copy.deepcopy(page["model"])
    module.configure_optimizers = lambda: LangevinDynamics(
        module.parameters(), lr=0.5, beta=1e3, seed=0
    )
    bound = CMIBound(page["held_out"], num_pairs=64)
    loader = DataLoader(page["train"], batch_sampler=[batch.tolist() for batch in page["batches"]])
    pl.Trainer(**QUIET, callbacks=[bound], max_epochs=1).fit(module, loader)

    page.update(members=bound.pairs()["member"], twins=bound.pairs()["twin"])
    exec(block_with("for batch in batches"), page)
    by_hand, logged = page["metrics"].compute(), bound.compute()
    for name, key in {"TotalVariation": "tv", "CMI": "cmi", "Li": "li", "Negrea": "negrea"}.items():
        torch.testing.assert_close(by_hand[name], logged[f"bound/{key}"], rtol=1e-5, atol=0)


def test_the_plain_loop_gives_the_callbacks_certificate():
    page = model_and_data()
    module = page["Classifier"]()
    start = copy.deepcopy(module.linear)
    module.configure_optimizers = lambda: LangevinDynamics(
        module.parameters(), lr=0.5, noise_std=0.02, seed=0
    )
    callback = RiskCertificate(num_folds=2)
    loader = DataLoader(page["train"], len(page["train"]))
    pl.Trainer(**QUIET, callbacks=[callback], max_epochs=20).fit(module, loader)

    page.update(start=start, folds_of_callback=callback.folds()["fold"])
    loop = block_with("import Certificate")
    loop = replaced(loop, "torch.randperm(len(train)) % 2", "folds_of_callback")
    loop = replaced(loop, "torch.nn.Linear(10, 2)", "start")
    exec(loop, page)
    logged = callback.compute()["certificate/risk"]
    torch.testing.assert_close(page["certificate"].compute(), logged, rtol=1e-5, atol=0)
