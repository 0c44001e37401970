"""The search for copies: what it finds, and how much it fetches."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, random_split

from lightning_cmi import CMIBound
from lightning_cmi._data.examples import Source
from lightning_cmi._data.held_out import has_repeats, overlap, shared_examples
from tests.helpers.setups import Setup

FETCHED = []


class Made(Dataset):
    """Its example number ``index`` depends on ``key(index)`` alone."""

    def __init__(self, count, key=lambda index: index):
        self.count, self.key = count, key

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        FETCHED.append(index)
        return torch.tensor(
            [0.1, 0.2, self.key(index) % 1000 / 1000, self.key(index) // 1000 / 1000]
        ), index % 1


def whole(dataset):
    return Source(dataset, range(len(dataset)))


def test_the_fetches_before_the_first_step_do_not_grow_with_the_data():
    counts = []
    for size in (5_000, 5_000, 500_000):
        setup, (train, held_out) = (
            Setup(),
            random_split(Made(size), [0.9, 0.1], torch.Generator().manual_seed(0)),
        )
        FETCHED.clear()
        callback = CMIBound(held_out, num_pairs=32, seed=0)
        count = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: counts.append(FETCHED[:]))
        trainer = setup.make_trainer([callback, count], max_steps=1)
        trainer.fit(setup.build()[0], DataLoader(train, 8))
        assert len(FETCHED) - len(counts[-1]) <= 128  # for the comparison with a constant
    assert counts[0] == counts[1] and max(map(len, counts)) < 1000


@pytest.mark.parametrize(
    "key", [lambda i: i % 300_000, lambda i: i % 100_000, lambda i: i // 2, lambda i: i % 150]
)
def test_a_large_set_that_repeats(key):
    assert has_repeats(whole(Made(600_000, key)), 32)


def test_a_large_set_that_does_not():
    assert not has_repeats(whole(Made(600_000)), 32)


def test_twins_from_a_second_copy_with_another_split_are_found():
    first, second = (
        random_split(Made(100_000), [0.9, 0.1], torch.Generator().manual_seed(seed))
        for seed in (0, 1)
    )
    assert "exact copy" in overlap(whole(first[0]), whole(second[1]), range(32))[0]
    same = Subset(Made(100_000), first[1].indices)
    assert overlap(whole(first[0]), whole(same), range(32)) == (None, None)


@pytest.mark.parametrize("seed", range(5))
def test_shared_examples_against_fetching_them(seed):
    torch.manual_seed(seed)
    bases = [list(range(20)), list(range(100, 130))]

    def composed():
        parts = [Subset(base, torch.randint(-len(base), len(base), (15,))) for base in bases]
        dataset = Subset(ConcatDataset([*parts, bases[0]]), torch.randperm(50)[:30].tolist())
        return Source(dataset, sorted(torch.randperm(30)[:20].tolist()))

    one, other = composed(), composed()
    values = [{source.dataset[index] for index in source.indices} for source in (one, other)]
    assert shared_examples(one, other) == len(values[0] & values[1]) > 0
