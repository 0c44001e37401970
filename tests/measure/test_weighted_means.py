"""Means whose divisor depends on the batch are exact without replay."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import RandomSampler, TensorDataset

from tests.helpers.checks import check
from tests.helpers.losses import l2, tagged_tokens, weighted_mean
from tests.helpers.setups import Setup, cross_entropies, mlp, vectors
from tests.helpers.trainers import HIDDEN, groups

pytestmark = pytest.mark.exactness


def over_tokens(reduce):
    """``reduce`` gets each token's loss, also of those that do not count, and the mask."""

    def loss(net, batch):
        return reduce(
            F.cross_entropy(net(batch[0]).mT, batch[1].clamp_min(0), reduction="none"),
            batch[1] >= 0,
        )

    return Setup(data=tagged_tokens, loss=loss, baselines=False)


def flat(loss):
    def whole(net, batch):
        return loss(net(batch[0]).flatten(0, 1), batch[1].flatten())

    return Setup(data=tagged_tokens, loss=whole, baselines=False)


def mostly_ignored(count):
    return TensorDataset(
        torch.randn(count, 4), torch.randint(3, (count,)).where(torch.rand(count) < 0.4, -100)
    )


def time_first(net, batch):
    return F.cross_entropy(net(batch[0]).transpose(0, 1).flatten(0, 1), batch[1].T.flatten())


def by_hand(net, batch):
    counted = batch[1] >= 0
    return (
        cross_entropies(net, (batch[0], batch[1].clamp_min(0))) * counted
    ).sum() / counted.sum().clamp_min(1)


TOKENS = flat(F.cross_entropy)
FORMS = {
    "flattened": TOKENS,
    "time first": replace(TOKENS, loss=time_first),
    "class weights and smoothing": flat(
        lambda x, y: F.cross_entropy(x, y, torch.tensor([1.0, 0, 3]), label_smoothing=0.1)
    ),
    "summed, then divided": flat(
        lambda x, y: F.cross_entropy(x, y, reduction="sum") / (y >= 0).sum()
    ),
    "selected logits": flat(lambda x, y: F.cross_entropy(x[y >= 0], y[y >= 0])),
    "times a mask": over_tokens(lambda x, mask: (x * mask).sum() / mask.sum()),
    "a float mask first": over_tokens(
        lambda x, mask: 2 * (mask.to(x) * x).sum(1).sum() / mask.sum().item()
    ),
    "filled": over_tokens(lambda x, mask: x.masked_fill(~mask, 0).sum() / mask.sum()),
    "where": over_tokens(lambda x, mask: torch.where(~mask, 0, x).sum() / mask.sum()),
    "indexed": over_tokens(lambda x, mask: x[mask].mean()),
    "mostly ignored": Setup(
        data=mostly_ignored, loss=lambda net, x: F.cross_entropy(net(x[0]), x[1]), baselines=False
    ),
    "mostly masked by hand": Setup(data=mostly_ignored, loss=by_hand, baselines=False),
}
SETTINGS = {
    "penalty": {"penalty": l2},
    "accumulation": {"size": 13, "penalty": l2, "trainer": {"accumulate_grad_batches": 2}},
    "clipping": {
        "penalty": l2,
        "optimizer": groups,
        "trainer": {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2},
    },
    "repeats": {
        "loader": lambda data: {
            "batch_size": 10,
            "sampler": RandomSampler(data, replacement=True, num_samples=30),
        }
    },
    "batches of two": {"penalty": l2, "loader": lambda data: {"batch_size": 2}},
    "dropout": {"net": lambda: mlp(nn.Dropout(0.3))},
    "per example": {"callback": {"engine": "per_example"}, "engine": "per_example"},
    "hidden": {"size": 30, "loader": HIDDEN.loader, "callback": HIDDEN.callback, "penalty": l2},
}


@pytest.mark.parametrize("name", FORMS)
def test_each_way_to_write_one(name):
    check(FORMS[name])


@pytest.mark.parametrize("form", ["flattened", "mostly masked by hand"])
@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting(form, name):
    check(replace(FORMS[form], **SETTINGS[name]))


def test_a_side_pass_in_which_nothing_counts():
    """Dividing by hand gives 0/0 there, though the real batch has examples that count."""

    def loss(net, batch):
        counted = (batch[0][:, 0] > 0).to(batch[0])
        return (cross_entropies(net, batch) * counted).sum() / counted.sum()

    check(
        Setup(
            loss=loss,
            size=40,
            loader=lambda data: {"batch_size": 20},
            callback={"num_pairs": 3},
            baselines=False,
        ),
        max_epochs=8,
    )


def test_the_baselines_stay_while_all_examples_count_alike():
    def pixels(count):
        return TensorDataset(torch.randn(count, 5, 4), torch.randint(3, (count, 5)))

    def losses(net, batch):
        return F.cross_entropy(net(batch[0]).mT, batch[1], reduction="none").mean(1)

    expected = check(Setup(data=pixels, losses=losses)).compute()
    torch.testing.assert_close(
        check(replace(TOKENS, data=pixels, baselines=True)).compute(), expected, rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_weight_that_first_shows_after_the_full_checks(seed):
    """Past the first steps only one example is checked, in the last layer."""

    def late(count):
        inputs, labels = vectors(count).tensors
        return TensorDataset(inputs, torch.where(torch.arange(count) == 37, 2, labels % 2))

    def ignored(net, batch):
        return F.cross_entropy(net(batch[0]), batch[1].where(batch[1] < 2, -100))

    def divided_otherwise(net, batch):
        return (cross_entropies(net, batch) / (1 + batch[1] // 2).sum()).sum()

    loss, engine = [
        (weighted_mean, "layerwise"),
        (ignored, "layerwise"),
        (divided_otherwise, "replay"),
    ][seed]
    setup = Setup(
        data=late,
        size=39,
        loss=loss,
        engine=engine,
        baselines=False,
        loader=lambda data: {"batch_size": 3},
    )
    twins = setup.data(39)[:]
    check(
        replace(
            setup,
            data=lambda n: late(n) if n > 8 else TensorDataset(twins[0], twins[1] % 2),
            callback={"num_pairs": 39},
        ),
        max_epochs=1,
    )


def test_two_divisors_go_to_replay():
    def loss(net, batch):
        return weighted_mean(net, batch) + net(batch[0]).square().mean()

    check(Setup(loss=loss, engine="replay", baselines=False))
