import copy

import pytest
import torch

from lightning_cmi.functional._supersample import supersample_bounds
from lightning_cmi.metrics._supersample import SupersampleBounds
from tests.helpers import supersample_oracle as oracle


def feed(metric, runs, repeats):
    for i in range(len(runs[0])):
        for j in repeats:
            metric.update(i, *(array[i, j] for array in runs))
    return metric


@pytest.mark.parametrize(("levels", "lam"), [((0, 1), 0.3), ((0, 0.1, 0.2, 0.3), None)])
def test_merged_metrics_equal_the_function_and_do_not_grow(levels, lam):
    runs = oracle.runs(1, levels=levels)
    empty = SupersampleBounds(2, 5, levels=levels, num_classes=4, lam=lam)
    metric = feed(copy.deepcopy(empty), runs, range(5))
    metric.compute()
    metric.merge_state(feed(copy.deepcopy(empty), runs, range(5, 12)))
    torch.testing.assert_close(metric.compute(), supersample_bounds(*runs, lam=lam))
    assert [state.shape for state in metric.metric_state.values()] == [
        s.shape for s in empty.metric_state.values()
    ]


def test_states_add_up_across_processes():
    runs = oracle.runs(2)[:2]
    other = iter(feed(SupersampleBounds(2, 5), runs, range(3, 12)).metric_state.values())
    metric = SupersampleBounds(
        2,
        5,
        dist_sync_fn=lambda state, group: [state, next(other)],
        distributed_available_fn=lambda: True,
    )
    torch.testing.assert_close(feed(metric, runs, range(3)).compute(), supersample_bounds(*runs))


def test_bad_input_leaves_the_counts_alone():
    metric = SupersampleBounds(1, 1, num_classes=2)
    for arguments, message in [
        ((-1, [0], [[0, 1]], [[0, 1]]), "from 0 to 0"),
        ((0, [0, 1], [[0, 1]], [[0, 1]]), "`mask` must have shape"),
        ((0, [2], [[0, 1]], [[0, 1]]), "0 or 1"),
        ((0, [0], [[0, 0.5]], [[0, 1]]), "among the `levels`"),
        ((0, [0], [[0, 1]], [[0, 2]]), "`predictions` must be from 0 to 1"),
        ((0, [0], [[0, 1]]), "or neither"),
    ]:
        with pytest.raises(ValueError, match=message):
            metric.update(*arguments)
    assert not any(state.any() for state in metric.metric_state.values())


def test_refusals():
    metric = SupersampleBounds(1, 1, num_classes=2)
    for _ in range(4):
        metric(0, [0], [[0, 1]], [[0, 1]])
    with pytest.raises(ValueError, match="k2 = 4"):
        metric.compute()
    metric(0, [0], [[1, 1]], [[0, 1]])
    with pytest.raises(ValueError, match="two different losses"):
        metric.compute()
    with pytest.raises(ValueError, match="differ in `levels`"):
        metric.merge_state(SupersampleBounds(1, 1, num_classes=2, levels=(0, 0.5)))
    with pytest.raises(ValueError, match="Leave `num_classes` out"):
        SupersampleBounds(5, 20_000, num_classes=1000)
