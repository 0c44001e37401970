"""Random models, losses, loaders and Trainers give exact results or refusals, and nothing else."""

import os
import random
import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import RandomSampler

from lightning_cmi import AssumptionWarning, UnsupportedSetupError
from tests.helpers.checks import check
from tests.helpers.losses import Busy, contrastive, l2, rare_class, weighted_mean
from tests.helpers.models import Net
from tests.helpers.setups import Module, Setup, cross_entropies, langevin, vectors
from tests.helpers.trainers import noisy_adam, staircases, warm_up

pytestmark = pytest.mark.exactness

#: With these, a plain sum or mean must be measured layer-wise.
FAST_LAYERS = [
    partial(nn.Linear, 4, 4),
    partial(nn.Linear, 4, 4, bias=False),
    lambda: nn.Linear(4, 4).requires_grad_(False),
    lambda: nn.Sequential(*[nn.Linear(4, 4), nn.Tanh()] * 2),
    lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 2, 3, padding=1), nn.Flatten()),
    lambda: nn.Sequential(
        nn.Unflatten(1, (2, 2)), nn.TransformerEncoderLayer(2, 1, 3, batch_first=True), nn.Flatten()
    ),
    lambda: Net(
        lambda net, x: net.layer(torch.stack([x, x.flip(1)])).sum(0), layer=nn.Linear(4, 4)
    ),
    lambda: Net(lambda net, x: x * net.gain + net.gain, gain=torch.randn(())),
    partial(nn.LayerNorm, 4),
    partial(nn.GroupNorm, 1, 4),
    partial(nn.Dropout, 0.3),
    partial(nn.AlphaDropout, 0.3),
    nn.ReLU,
    nn.Tanh,
]
LAYERS = [
    *FAST_LAYERS,
    # Attention across the batch: the usual slip of leaving out batch_first.
    lambda: nn.Sequential(
        nn.Unflatten(1, (1, 4)), nn.TransformerEncoderLayer(4, 1, 3), nn.Flatten()
    ),
    lambda: Net(lambda net, x: net.layer(x.flip(0)).flip(0), layer=nn.Linear(4, 4)),
    lambda: Net(lambda net, x: x * net.gate.sigmoid(), gate=torch.randn(4)),
    lambda: Net(lambda net, x: x / x.detach().abs().max().clamp_min(1.5)),
    lambda: Net(
        lambda net, x: x + net.layer(x) if torch.rand(()) < 0.6 else x, layer=nn.Linear(4, 4)
    ),
    nn.PReLU,
    nn.RReLU,
]
BATCH_LOSSES = [
    weighted_mean,
    contrastive,
    lambda net, batch: cross_entropies(net, batch).max(),
    lambda net, batch: cross_entropies(net, batch).topk(min(2, len(batch[1]))).values.mean(),
    lambda net, batch: (
        F.cross_entropy(net(batch[0]), batch[1], ignore_index=2, reduction="sum") / 3
    ),
    lambda net, batch: cross_entropies(net, batch).sum() / (len(batch[1]) + 1),
]


def random_setup(seed):
    dice = random.Random(seed)
    layers = dice.choices(LAYERS, k=dice.randint(0, 3))
    loader = {"batch_size": dice.choice([1, 2, 3, 5, 9]), "drop_last": dice.random() < 0.3}
    sampler = dice.choice(
        [lambda data: None, RandomSampler, partial(RandomSampler, replacement=True)]
    )
    setup = Setup(
        net=lambda: nn.Sequential(*(layer() for layer in layers), nn.Linear(4, 3)),
        data=dice.choice([vectors, rare_class]),
        reduce=dice.choice([torch.mean, torch.sum]),
        loss=dice.choice(BATCH_LOSSES) if dice.random() < 0.35 else None,
        penalty=l2 if dice.random() < 0.2 else None,
        optimizer=dice.choice([langevin, staircases, warm_up(beta=100), noisy_adam]),
        loader=lambda data: {**loader, "sampler": sampler(data)},
        trainer={
            "accumulate_grad_batches": dice.choice([1, 1, 2, 3]),
            "gradient_clip_val": dice.choice([0, 0, 0.7]),
        },
        callback={
            "engine": dice.choice(["auto"] * 5 + ["layerwise", "per_example", "replay"]),
            "num_pairs": 3,
        },
        module=dice.choice([Module, Busy]),
        size=dice.randint(9, 10),
        engine=None,
        baselines=None,
    )
    choice, is_fast = (
        setup.callback["engine"],
        setup.loss is None and set(layers) <= set(FAST_LAYERS),
    )
    is_fast &= (
        choice != "per_example" or setup.penalty is None
    )  # it would count a penalty once for each example
    return replace(setup, engine={"auto": "layerwise"}.get(choice, choice)) if is_fast else setup


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_SEEDS", 40))))
def test_exact_or_refused(seed):
    setup = random_setup(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AssumptionWarning)
        try:
            check(setup)
        except UnsupportedSetupError as refusal:
            # Only an engine that was insisted on may refuse any of these.
            assert (
                setup.engine is None
                and f"`engine={setup.callback['engine']!r}` would not be exact" in str(refusal)
            )
