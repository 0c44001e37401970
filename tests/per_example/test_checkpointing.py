"""Activation checkpointing: layer-wise and exact, with no further recomputation or memory."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_cmi import CMIBound
from lightning_cmi._per_example.checkpointing import SHOWS_HOLDERS, recomputing_under
from lightning_cmi._per_example.graph import walk
from lightning_cmi._per_example.reader import BATCH_FIRST, RowReader
from tests.helpers import checks, fold_checks, leave_one_out
from tests.helpers.models import Net
from tests.helpers.recording import footprint, record
from tests.helpers.setups import Setup

pytestmark = pytest.mark.exactness
# In float64, torch 2.6 fails its own check of a nested region, also without a callback.
checkpoint = partial(
    torch.utils.checkpoint.checkpoint,
    use_reentrant=False,
    determinism_check="default" if SHOWS_HOLDERS else "none",
)


def plainly(function, inputs):
    return function(inputs)


def nested_dropout(run, net, x):
    """The outer region draws nothing before the inner one starts, and draws again after it."""

    def outer(x):
        return F.dropout(run(lambda x: F.dropout(net.two(x).tanh(), 0.3), x), 0.3)

    return net.head(run(outer, F.dropout(net.one(x), 0.3)))


def function_of_a_parameter(run, net, x):
    """The node of ``exp`` is called once for each row, and needs its recomputed result."""
    return net.head(run(lambda x: (net.two(x) * net.one.bias.exp()).tanh(), net.one(x)))


def without_a_rule(run, net, x):
    """The rule for ``addmm`` does not cover an ``alpha``, which shows only in the backward pass."""
    layer = partial(torch.addmm, net.two.bias, mat2=net.two.weight, alpha=0.5)
    return net.head(run(lambda x: layer(x).tanh(), net.one(x)))


def setup_of(forward, run, **options):
    def net():
        layers = {"one": nn.Linear(4, 6), "two": nn.Linear(6, 6), "head": nn.Linear(6, 3)}
        return Net(partial(forward, run), **layers)

    return Setup(net, can_evaluate=False, trainer={"max_epochs": 1}, **options)


@pytest.mark.parametrize(
    ("forward", "asked", "engine"),
    [
        (nested_dropout, "auto", "layerwise"),
        (nested_dropout, "replay", "replay"),
        (function_of_a_parameter, "auto", "layerwise" if SHOWS_HOLDERS else "per_example"),
        (without_a_rule, "auto", "per_example"),
    ],
)
def test_all_callbacks_give_what_the_oracles_get_without_it(forward, asked, engine):
    plain = setup_of(forward, plainly, callback={"engine": asked}, engine=engine)
    setup = replace(plain, net=setup_of(forward, checkpoint).net)
    recording, unwatched = record(setup)
    pairs = CMIBound(num_pairs=4, seed=1, engine=asked)
    members = leave_one_out.watcher(setup, loss=fold_checks.label_loss)
    folds = fold_checks.watcher(setup)
    spy = checks.EngineName()
    trainer = checks.fit_watched(setup, [pairs, members, folds, spy], fits=1)

    checks.assert_engine(setup, spy.engines)
    torch.testing.assert_close(footprint(trainer)["state"], unwatched["state"], rtol=0, atol=0)
    assert checks.compare(plain, pairs, recording) > 0
    fold_checks.compare(plain, folds, recording)
    oracle = leave_one_out.LeftOutOracle(plain, recording.steps)
    found = members.members()
    paths = (oracle.path(member, rate=None) for member in found["member"].tolist())
    expected = [sum(increment.llr for increment in path) for path in paths]
    assert found["llr"].tolist() == pytest.approx(expected, abs=setup.tolerance)


@pytest.mark.skipif(
    not SHOWS_HOLDERS, reason="Torch 2.6 does not show that a tensor is checkpointed."
)
def test_reading_rows_recomputes_each_region_once_and_keeps_none_of_it():
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
    activations = []  # the input of a layer, each time that one has run
    num_alive = []

    def region(layer, x):
        num_alive.append(sum(not storage.expired() for storage in activations))
        hidden = x.sin()
        activations.append(StorageWeakRef(hidden.untyped_storage()))
        return layer(hidden)

    x = torch.randn(8, 6, requires_grad=True)
    for layer in layers:
        x = checkpoint(region, layer, x)
    loss = x.square().sum()
    layouts = dict.fromkeys(layers.parameters(), BATCH_FIRST)
    reader = RowReader(walk(loss, layouts), layouts, size=8, rows=[2], factor=1.0)
    reader.listen(totals=False)
    assert len(activations) == len(layers)
    loss.backward()

    assert reader.finish().uses.keys() == layouts.keys()
    assert len(activations) == 2 * len(layers)
    assert max(num_alive) == 0


def test_torch_is_left_as_it_was_after_an_error():
    before = dict(vars(torch.utils.checkpoint))
    with pytest.raises(KeyError), recomputing_under(lambda: torch.enable_grad):
        raise KeyError
    assert vars(torch.utils.checkpoint) == before
