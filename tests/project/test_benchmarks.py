"""The benchmark's limit does the callback's arithmetic, and its count of waits can see one."""

from dataclasses import replace
from functools import partial

import torch

from lightning_cmi import CMIBound
from tests.benchmarks import operations
from tests.benchmarks.by_hand import ByHand
from tests.benchmarks.models import mlp
from tests.benchmarks.workloads import WORKLOADS

SMALL = {"net": partial(mlp, 8), "batch_size": 8, "trainer": {"accelerator": "cpu"}}


def test_the_arithmetic_by_hand_gives_the_callbacks_sums():
    workload = replace(WORKLOADS["mlp-by-hand"], size=40, **SMALL)

    def fit(make):
        module, loader, held_out = workload.build()
        workload.fit(module, loader, [callback := make(held_out)], max_steps=10)
        return callback

    bound = fit(partial(CMIBound, num_pairs=6, seed=0))
    members, twins = (bound.pairs()[key].tolist() for key in ("member", "twin"))
    by_hand = fit(partial(ByHand, members=members, twins=twins))
    sums = bound.state_dict()["sums"]
    expected = torch.stack([sums[key] for key in ("llr", "kl", "li", "negrea")])
    assert expected.all()
    torch.testing.assert_close(by_hand.sums, expected, rtol=1e-4, atol=0)


def test_only_a_report_waits():
    workload = replace(WORKLOADS["mlp"], size=800, **SMALL)
    plain, watched = (operations.count(workload, watched=x) for x in (False, True))
    more_operations, more_waits, more_at_a_report = torch.tensor(watched) - torch.tensor(plain)
    assert more_waits == 0 < min(more_operations, more_at_a_report)
