"""PoissonSampler."""

import math
import pickle
import re

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader

from lightning_cmi import PoissonSampler, UnsupportedSetupError
from tests.helpers.processes import in_two_processes
from tests.helpers.setups import Module, Setup, fit


def epochs(sampler, count=1):
    return [list(batch) for _ in range(count) for batch in sampler]


def assert_independent_coins(batches, size, rate):
    joined = np.zeros((len(batches), size))
    for row, batch in zip(joined, batches, strict=True):
        assert len(set(batch)) == len(batch)
        row[batch] = 1
    scores = (joined - rate) / math.sqrt(rate * (1 - rate))
    # Examples are used equally often, and batch sizes vary as a binomial does. Shuffled epochs
    # would fail both.
    for axis in (0, 1):
        totals = scores.sum(axis)
        assert (
            1e-3
            < stats.chi2.cdf(np.square(totals).sum() / scores.shape[axis], len(totals))
            < 1 - 1e-3
        )
    together, in_turn = np.triu(scores.T @ scores, 1), scores[1:].T @ scores[:-1]
    assert max(abs(together).max(), abs(in_turn).max()) < 5.5 * math.sqrt(len(batches))


@pytest.mark.parametrize("rate", [0.2, 0.7])
def test_each_example_joins_each_batch_independently(rate):
    sampler = PoissonSampler(100, rate, seed=0)
    assert_independent_coins(epochs(sampler, 2000 // len(sampler)), 100, rate)


@pytest.mark.parametrize(
    ("rate", "length"), [(1, 1), (0.8, 1), (0.3, 3), (0.026, 38), ("1e-1", 10)]
)
def test_an_epoch_has_one_over_the_rate_batches(rate, length):
    sampler = PoissonSampler("1e3", rate)
    assert len(sampler) == len(epochs(sampler)) == length


def test_rate_one_is_the_full_batch():
    assert epochs(PoissonSampler(3, 1)) == [[0, 1, 2]]


def test_seeds():
    def run(global_seed, seed):
        torch.manual_seed(global_seed)
        sampler = PoissonSampler(100, 0.5, seed=seed)
        state, batches = torch.get_rng_state(), epochs(sampler)
        assert torch.equal(state, torch.get_rng_state())
        return str(batches)

    assert run(0, 5) == run(1, 5) and run(0, None) == run(0, None)
    assert len({run(0, 5), run(0, 6), run(0, None), run(1, None)}) == 4


def test_no_draw_is_used_twice():
    sampler, expected = (
        PoissonSampler(100, 0.25, seed=0),
        epochs(PoissonSampler(100, 0.25, seed=0), 5),
    )
    assert next(iter(sampler)) == expected[0]
    sampler.set_epoch(0)
    assert epochs(sampler) == expected[4:8]
    sampler.set_epoch(3)
    assert epochs(pickle.loads(pickle.dumps(sampler)), 2) == expected[12:]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]
)
def test_a_loader_delivers_the_draws_in_order(options):
    loader = DataLoader(range(100), batch_sampler=PoissonSampler(100, 0.5, seed=0), **options)
    assert [batch.tolist() for _ in range(2) for batch in loader] == epochs(
        PoissonSampler(100, 0.5, seed=0), 2
    )


def test_a_resumed_trainer_goes_on_to_new_batches_without_the_callback(tmp_path):
    sizes = []

    class Counts(Module):
        def on_train_batch_start(self, batch, batch_idx):
            sizes.append(len(batch[0]))

    setup = Setup(
        module=Counts,
        size=100,
        loader=lambda data: {"batch_sampler": PoissonSampler(100, 0.25, seed=0)},
    )
    fit(setup, None, max_epochs=1).save_checkpoint(tmp_path / "saved.ckpt")
    fit(setup, None, ckpt_path=tmp_path / "saved.ckpt", max_epochs=3)
    assert sizes == [len(batch) for batch in epochs(PoissonSampler(100, 0.25, seed=0), 3)]


@pytest.mark.parametrize("size", [1, 4, 30, 1000, 10**7])
def test_a_rate_that_can_give_empty_batches_is_refused_and_the_advised_one_is_not(size):
    with pytest.raises(UnsupportedSetupError, match="a batch is empty with probability") as caught:
        PoissonSampler(size, 0.5 / size)
    advised = float(re.search(r"at least (\S+)\.$", str(caught.value))[1])
    assert stats.binom.pmf(0, size, advised) <= 1e-9 < stats.binom.pmf(0, size, 0.97 * advised)
    assert next(iter(PoissonSampler(size, advised, seed=0)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("rate", value) for value in (0, -0.5, 64, math.nan, None)),
        *(("num_examples", value) for value in (0, 99.5, math.inf, range(100))),
        ("seed", 0.5),
    ],
)
def test_bad_input_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` is"):
        PoissonSampler(**{"num_examples": 100, "rate": 0.5, name: value})


def test_two_processes_share_out_one_poisson_batch(tmp_path):
    def draw(rank):
        with pytest.raises(UnsupportedSetupError, match="20 examples per process"):
            epochs(PoissonSampler(40, 0.5))
        return epochs(PoissonSampler(81, 0.5, seed=0), 500)

    even, odd = in_two_processes(draw, tmp_path)
    assert [{index % 2 for batch in batches for index in batch} for batches in (even, odd)] == [
        {0},
        {1},
    ]
    assert_independent_coins([one + other for one, other in zip(even, odd, strict=True)], 81, 0.5)
