"""What test_ddp.py runs on each of two processes. The cases share one process group."""

import os
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.utils.data import RandomSampler, SubsetRandomSampler

from lightning_cmi import CMIBound, GradientDispersion, LangevinDynamics, UnsupportedSetupError
from tests.helpers import leave_one_out
from tests.helpers.checks import check, compare
from tests.helpers.losses import LOSSES, Busy, l2, tagged_tokens
from tests.helpers.own_metrics import Divergence
from tests.helpers.recording import record
from tests.helpers.setups import Setup, cross_entropies, fit, mlp
from tests.helpers.trainers import HIDDEN, noisy_adam

TWO = {"strategy": "ddp", "devices": 2}
RESUMED = Setup(lambda: mlp().double(), callback={"num_pairs": 4, "seed": 1})
PADDED = Setup(
    size=7, loader=lambda data: {"batch_size": 4}, callback={"num_pairs": 7}
)  # one example is on both ranks
OWN_SAMPLER = {"use_distributed_sampler": False}
CASES = {
    "minibatches": Setup(loader=lambda data: {"batch_size": 2, "shuffle": True}),
    "dropout, logging and metrics": Setup(lambda: mlp(nn.Dropout()), module=Busy),
    "accumulation and a penalty": Setup(
        size=26, penalty=l2, trainer={"accumulate_grad_batches": 2}
    ),
    "a padded last batch": PADDED,
    "padded and clipped": replace(PADDED, trainer={"gradient_clip_val": 0.5}, baselines=False),
    "padded BatchNorm": replace(
        PADDED,
        net=lambda: mlp(nn.BatchNorm1d(6)),
        engine="replay",
        baselines=False,
        warns="buffers",
    ),
    "with replacement": Setup(
        reduce=torch.sum,
        trainer=OWN_SAMPLER,
        loader=lambda data: {
            "batch_size": 6,
            "sampler": RandomSampler(data, True, generator=rank_generator()),
        },
    ),
    "subset": Setup(
        loader=lambda data: {"batch_size": 2, "sampler": SubsetRandomSampler(range(3, 11))}
    ),
    "noisy Adam": Setup(optimizer=noisy_adam),
    "mean over tokens": replace(
        PADDED,
        data=tagged_tokens,
        loss=LOSSES["mean over tokens"].loss,
        penalty=l2,
        baselines=False,
    ),
    "hidden": replace(HIDDEN, size=60, penalty=l2, trainer=OWN_SAMPLER),
}


def rank_generator():
    return torch.Generator().manual_seed(int(os.environ["LOCAL_RANK"]))


def on_all_ranks(tensor):
    parts = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(parts, tensor)
    return parts


def gathering(net, batch):
    losses = cross_entropies(net, batch)
    return losses / torch.cat(on_all_ranks(losses.detach())).mean()


def run_all(folder, rank):
    """Returns the names of the cases that passed on this rank."""
    os.environ["LOCAL_RANK"] = str(
        rank
    )  # which tells Lightning that the processes are there already
    warnings.simplefilter("ignore")
    passed = []
    for name, setup in CASES.items():
        if rank != 0:
            setup = replace(setup, warns=None)  # only the first process warns
        callback = check(setup, **TWO)
        assert torch.equal(*on_all_ranks(callback.pairs()["llr"])), name
        passed.append(name)

    for name in (
        "dropout, logging and metrics",
        "padded and clipped",
        "with replacement",
        "hidden",
    ):
        setup, pairs = CASES[name], CMIBound(num_pairs=2, seed=1, hide_batches=name == "hidden")
        members = leave_one_out.watcher(setup, num_members=7)
        compare(setup, pairs, leave_one_out.check(setup, [members, pairs], **TWO))
        assert torch.equal(*on_all_ranks(torch.stack(list(members.compute().values())))), name
    passed.append("leaving one out")

    weight = torch.zeros(5, requires_grad=True)
    torch.manual_seed(rank)
    LangevinDynamics([weight], 0.1, beta=1).step()
    assert torch.equal(*on_all_ranks(weight.detach())) and weight.any()
    passed.append("same noise")

    whole = Setup(loader=lambda data: {"batch_size": 12})
    one, two = GradientDispersion(seed=0), GradientDispersion(seed=0)
    fit(whole, one), fit(whole, two, **TWO)
    torch.testing.assert_close(one.compute(), two.compute())
    passed.append("dispersion")

    one, two = (CMIBound(num_pairs=4, seed=0, metrics={"mine": Divergence(4)}) for _ in range(2))
    fit(whole, one), fit(whole, two, **TWO)
    torch.testing.assert_close(one.compute(), two.compute())
    assert (
        two.metrics["mine"].compute() == two.compute()["mine"] > 0
    )  # not summed over the processes
    passed.append("a user's metric")

    with pytest.raises(UnsupportedSetupError, match="exchanges tensors between processes"):
        fit(Setup(losses=gathering), CMIBound(), **TWO)
    with pytest.raises(UnsupportedSetupError, match="different data"):
        fit(Setup(), CMIBound(), seed=rank, **TWO)
    with pytest.raises(UnsupportedSetupError, match="ddp_comm_hook"):
        fit(Setup(), CMIBound(), devices=2, strategy=DDPStrategy(ddp_comm_hook=fp16_compress_hook))
    passed.append("refusals")

    # Two epochs on two processes, then a third on one.
    recording, _ = record(RESUMED, **TWO)
    fit(RESUMED, CMIBound(**RESUMED.callback), **TWO).save_checkpoint(folder / "two.ckpt")
    resumed = CMIBound(**RESUMED.callback)
    dist.destroy_process_group()
    if rank == 0:
        record(RESUMED, recording, ckpt_path=folder / "two.ckpt", max_epochs=3)
        fit(RESUMED, resumed, ckpt_path=folder / "two.ckpt", max_epochs=3)
        assert compare(RESUMED, resumed, recording) > 0 and len(recording.steps) == 7
        passed.append("another number of ranks")
    return passed
