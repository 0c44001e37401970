"""Datasets, collate functions and loaders, each with the engine that must measure it."""

import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    Dataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

from lightning_cmi import PoissonSampler
from tests.helpers.setups import REPLAY, Setup, cross_entropies, mlp, vectors


def dicts(count):
    return [{"x": x, "y": int(y), "name": f"example {x[0]}"} for x, y in vectors(count)]


def popping(examples):
    labels = torch.tensor([example.pop("y") for example in examples])
    return torch.stack([example["x"] for example in examples]), labels


class Fresh(list):
    def __getitem__(self, index):
        return dict(super().__getitem__(index))


@dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor


def sequences(count):
    return [(torch.randn(int(torch.randint(2, 7, ())), 4), y) for y in torch.randint(3, (count,))]


def pad(examples):
    inputs, labels = zip(*examples, strict=True)
    return pad_sequence(inputs, batch_first=True), torch.stack(labels)


def sort_and_pad(examples):
    examples.sort(key=lambda example: -len(example[0]))
    return pad(examples)


def masked_pooling(net, batch):
    mask = (batch[0] != 0).any(2, keepdim=True)
    return F.cross_entropy((net(batch[0]) * mask).sum(1) / mask.sum(1), batch[1], reduction="none")


def noisy_collate(examples):
    inputs, labels = default_collate(examples)[:2]
    return inputs + 0.3 * torch.randn_like(inputs), labels


class Augmented(Dataset):
    """Draws from every kind of stream. The draw goes into a third field, which the loss may ignore."""

    def __init__(self, count):
        self.data, self.generator = vectors(count), np.random.default_rng(0)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        assert get_worker_info() is None or isinstance(
            getattr(get_worker_info().dataset, "data", None), Dataset
        )
        draw = torch.rand(()).item() + np.random.rand() + random.random() + self.generator.random()
        return *self.data[index], draw


class Jittered(Dataset):
    """Adds ``noise()`` to the examples for which ``when(index, label)`` holds."""

    def __init__(self, count, when=lambda index, label: True, noise=lambda: torch.randn(4)):
        self.data, self.when, self.noise = vectors(count), when, noise

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return (x + self.noise() if self.when(index, y) else x), y


class Stacked(Dataset):
    """Returns whole batches."""

    def __init__(self, count):
        self.data = vectors(count)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]

    def __getitems__(self, indices):
        return self.data[indices]


def as_is(batch):
    return batch


class Unsized:
    def __iter__(self):
        return iter(torch.randperm(12).split(5))


def loader(**options):
    return lambda data: {
        "batch_size": 5,
        **{key: make(data) if callable(make) else make for key, make in options.items()},
    }


DATA = {
    "full batch": Setup(loader=loader(batch_size=12)),
    "dropped last batch": Setup(loader=loader(shuffle=True, drop_last=True)),
    "dicts": Setup(
        data=dicts, losses=lambda net, batch: cross_entropies(net, (batch["x"], batch["y"]))
    ),
    "collate that pops": Setup(data=lambda count: Fresh(dicts(count)), collate=popping),
    "dataclass": Setup(
        collate=lambda examples: Batch(*default_collate(examples)),
        losses=lambda net, batch: cross_entropies(net, (batch.x, batch.y)),
    ),
    "padding with a mask": Setup(data=sequences, collate=pad, losses=masked_pooling),
    "padding without a mask": Setup(
        data=sequences,
        collate=pad,
        loss=lambda net, batch: F.cross_entropy(net(batch[0]).mean(1), batch[1]),
        **REPLAY,
    ),
    "padding and dropout, replayed": Setup(
        lambda: mlp(nn.Dropout()),
        sequences,
        collate=pad,
        loss=lambda *x: masked_pooling(*x).mean(),
        callback={"engine": "replay"},
        engine="replay",
    ),
    "collate that sorts": Setup(
        data=sequences,
        collate=sort_and_pad,
        loss=lambda *x: masked_pooling(*x).mean(),
        engine=None,
        baselines=None,
    ),
    "random collate": Setup(collate=noisy_collate),
    "augmentation": Setup(data=Augmented),
    "with replacement": Setup(
        loader=loader(sampler=lambda data: RandomSampler(data, True, 30), batch_size=10)
    ),
    "with replacement, accumulated": Setup(
        loader=loader(sampler=lambda data: RandomSampler(data, True, 30)),
        trainer={"accumulate_grad_batches": 4},
    ),
    "weighted sampler": Setup(
        loader=loader(sampler=lambda data: WeightedRandomSampler(range(1, 13), 20)),
        warns="weighted sampler",
    ),
    "subset sampler": Setup(loader=loader(sampler=SubsetRandomSampler([1, 3, 4, 6, 7, 9, 10]))),
    "list of batches": Setup(
        loader=lambda data: {"batch_sampler": [[0, 5, 2], [1], [3, 4, 6, 7, 8, 9, 10, 11]]}
    ),
    "sampler without a length": Setup(loader=lambda data: {"batch_sampler": Unsized()}),
    "poisson sampler": Setup(
        size=30, loader=lambda data: {"batch_sampler": PoissonSampler(30, 0.6)}
    ),
    "loader with its own generator": Setup(
        loader=loader(shuffle=True, generator=lambda _: torch.Generator().manual_seed(3))
    ),
    "workers": Setup(
        data=Augmented, collate=noisy_collate, loader=loader(shuffle=True, num_workers=2)
    ),
    "persistent workers": Setup(
        loader=loader(shuffle=True, num_workers=2, persistent_workers=True, prefetch_factor=3)
    ),
}
