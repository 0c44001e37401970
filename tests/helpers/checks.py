"""Assert that the callback gives the oracle's sums and leaves training untouched, or that it refuses."""

import warnings

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lightning_cmi import AssumptionWarning, CMIBound, UnsupportedSetupError
from tests.helpers import device
from tests.helpers.oracle import Oracle
from tests.helpers.recording import footprint, record


def compare(setup, callback, recording, engine=None):
    """Assert that the callback's sums are the oracle's, pair by pair."""
    oracle = Oracle(setup, recording.steps, setup.callback.get("decision", "bayes"))
    pairs, sums = callback.pairs(), callback.state_dict()["sums"]
    indices = list(zip(pairs["member"].tolist(), pairs["twin"].tolist(), strict=True))

    def assert_close(found, expected):
        expected = torch.tensor(expected, dtype=torch.float64)
        floor = float(expected.abs().max()) * (1e-3 if setup.tolerance <= 1e-6 else 1)
        torch.testing.assert_close(
            found, expected, rtol=setup.tolerance, atol=setup.tolerance * floor + 1e-12
        )

    llr, kl = zip(*(oracle.sums(*pair) for pair in indices), strict=True)
    assert_close(sums["llr"], llr)
    assert_close(pairs["kl"], kl)
    if setup.callback.get("hide_batches"):
        rate = setup.loader(oracle.train)["batch_sampler"].rate
        assert_close(pairs["llr"], [oracle.hidden_llr(*pair, rate) for pair in indices])
    assert setup.baselines is None or ("bound/li" in callback.compute()) == setup.baselines
    # A penalty may count as part of the member's gradient. It does where that is written out, but not in the oracle.
    if (
        "bound/li" in callback.compute()
        and setup.loss is None
        and not (setup.penalty and engine == "per_example")
    ):
        li, negrea = zip(*(oracle.baselines(member) for member, _ in indices), strict=True)
        assert_close(sums["li"], li)
        assert_close(sums["negrea"], negrea)
    return max(kl)


class EngineName(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        self.engines = next(
            c for c in trainer.callbacks if isinstance(c, CMIBound)
        )._pipeline.engine.choice


def check(setup, fits=1, **trainer_options):
    """Assert that the callback is exact and only watches. Returns it."""
    setup = device.moved(setup)
    recording, expected = record(setup, fits=fits, **trainer_options)
    callback, spy = CMIBound(**{"num_pairs": 4, "seed": 1, **setup.callback}), EngineName()
    module, train, held_out = setup.build()
    loader = setup.make_loader(train)
    with (
        pytest.warns(AssumptionWarning, match=setup.warns)
        if setup.warns
        else warnings.catch_warnings()
    ):
        for _ in range(fits):
            trainer = setup.make_trainer([callback, spy], **trainer_options)
            trainer.fit(module, loader, DataLoader(held_out, 4, collate_fn=setup.collate))
    torch.testing.assert_close(footprint(trainer), expected, rtol=0, atol=0)
    # In float32, and on accelerators, torch has fused kernels for which there is no layer rule.
    is_fused = device.chosen and (setup.engine, spy.engines.name) == ("layerwise", "per_example")
    assert is_fused or setup.engine in (None, spy.engines.name), (
        spy.engines.name,
        spy.engines.obstacle,
    )
    assert compare(setup, callback, recording, spy.engines.name) > 0 or setup.engine is None
    return callback


def assert_refused(message, setup, train=None, val=None, callback=None):
    module, own_train, held_out = setup.build()
    before = {name: p.detach().clone() for name, p in module.named_parameters()}
    trainer = setup.make_trainer([callback or CMIBound(num_pairs=1, **setup.callback)])
    val = DataLoader(held_out, 4) if val is None else None if val is False else val
    with pytest.raises(UnsupportedSetupError, match=message) as caught:
        trainer.fit(module, setup.make_loader(own_train) if train is None else train, val)
    assert trainer.global_step == 0
    if message != "max_norm":
        assert all(torch.equal(p, before[name].to(p)) for name, p in module.named_parameters())
    return str(caught.value)
