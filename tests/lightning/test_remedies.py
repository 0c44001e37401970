"""Each refusal and warning names its cause, and the set-up works once its remedy is followed."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, StochasticWeightAveraging
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from lightning_cmi import (
    AssumptionWarning,
    CMIBound,
    LangevinDynamics,
    NoisyOptimizer,
    PoissonSampler,
    UnsupportedSetupError,
    replace_batch_norm,
)
from tests.helpers.checks import assert_refused
from tests.helpers.data import Jittered, Stacked, as_is, noisy_collate
from tests.helpers.losses import contrastive
from tests.helpers.models import Net
from tests.helpers.setups import Module, Setup, cross_entropies, langevin, mlp, tokens, vectors
from tests.helpers.trainers import HIDDEN

OUTSIDE = np.random.default_rng(0)


def outside():
    """Nothing in a module leads to this generator."""
    return OUTSIDE.random()


@dataclass
class Case(Setup):
    """``train`` and ``val`` make other loaders from the two datasets."""

    train: object = None
    val: object = None


def run(setup):
    module, train, held_out = setup.build()
    loader = setup.train(train) if getattr(setup, "train", None) else setup.make_loader(train)
    val = setup.val(train, held_out) if getattr(setup, "val", None) else DataLoader(held_out, 4)
    options = {key: value() if key == "twins" else value for key, value in setup.callback.items()}
    callback = CMIBound(**{"num_pairs": 8, "seed": 0, **options})
    setup.make_trainer([callback]).fit(module, loader, val)
    return callback


def module_with(**members):
    return Case(module=type("Mine", (Module,), members))


def with_callback(make, setup=None, **members):
    make = make or type("Mine", (pl.Callback,), members)
    return replace(setup or Case(), trainer={"callbacks": lambda: [make()]})


def halve(module):
    module.net[0].weight.grad.data.mul_(0.5)


def step_after(action):
    return lambda self, epoch, batch_idx, optimizer, closure: optimizer.step(
        lambda: (closure(), action(self))[0]
    )


def shrink(module, *_):
    with torch.no_grad():
        module.net[0].bias.mul_(0.9)


def reentrant(use_reentrant):
    return Case(
        lambda: Net(
            lambda net, x: checkpoint(net.two, net.one(x), use_reentrant=use_reentrant),
            one=nn.Linear(4, 4),
            two=mlp(),
        )
    )


def embedding(**options):
    return Case(
        lambda: nn.Sequential(nn.Embedding(11, 2, **options), nn.Flatten(), nn.Linear(10, 3)),
        tokens,
    )


def lazy(call):
    net = nn.LazyLinear(3)
    if call:
        net(torch.zeros(1, 4))
    return net


def noise(std, **options):
    return Case(
        optimizer=lambda net: LangevinDynamics(net.parameters(), 0.1, noise_std=std), **options
    )


def batch_norm():
    return mlp(nn.BatchNorm1d(6))


class Rotation(nn.Module):
    def __init__(self, is_complex):
        super().__init__()
        self.factor = nn.Parameter(
            torch.randn(6, dtype=torch.cfloat) if is_complex else torch.randn(6, 2)
        )

    def forward(self, x):
        return (
            x * (self.factor if self.factor.is_complex() else torch.view_as_complex(self.factor))
        ).real


class Shakes(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        return x * self.draw()


class Counts(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.total = step, nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.total += self.step
        return x


class Anneals(Module):
    def __init__(self, setup):
        super().__init__(setup)
        self.weights = (0.9**step for step in itertools.count())

    def training_step(self, batch, batch_idx):
        return next(self.weights) * super().training_step(batch, batch_idx)


class AnnealsBetweenSteps(Anneals):
    def on_train_start(self, *_):
        self.weight = next(self.weights)

    on_train_batch_end = on_train_start

    def training_step(self, batch, batch_idx):
        return self.weight * Module.training_step(self, batch, batch_idx)


class Averages(Module):
    def __init__(self, setup):
        super().__init__(setup)
        self.average = mlp().requires_grad_(requires_grad=False)

    def on_train_batch_end(self, *_):
        self.average[0].weight.data.lerp_(self.net[0].weight.data, 0.1)


class AveragesInStep(Averages):
    def training_step(self, batch, batch_idx):
        self.on_train_batch_end()
        return super().training_step(batch, batch_idx)


class Replays(Module):
    earlier = None

    def training_step(self, batch, batch_idx):
        batches, self.earlier = [batch, self.earlier or batch], batch
        return sum(self.case.total_loss(self.net, one) for one in batches)


class Validates(Module):
    def validation_step(self, batch):
        self.log("val_loss", self.case.total_loss(self.net, batch))


class Manual(Module):
    def __init__(self, setup):
        super().__init__(setup)
        self.automatic_optimization = False


class Stream(IterableDataset):
    def __iter__(self):
        return iter(vectors(8))


class Doubling(DataLoader):
    def __iter__(self):
        return ([2 * x, y] for x, y in super().__iter__())


class Centred(Stacked):
    def __getitems__(self, indices):
        x, y = super().__getitems__(indices)
        return x - x.mean(0), y


class Listed(Stacked):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Short(Listed):
    def __getitems__(self, indices):
        return super().__getitems__(indices[:4] if len(indices) == 5 else indices)


class MovesOn:
    """Offers half of the examples in the first two epochs, and then the other half."""

    def __init__(self):
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.first = 0 if epoch < 2 else 6

    def __len__(self):
        return 6

    def __iter__(self):
        return iter(range(self.first, self.first + 6))


def centre(examples):
    x, y = default_collate(examples)
    return x - x.mean(0), y


def shaking_collate(examples):
    x, y = default_collate(examples)
    return x + outside(), y


def jittered(draw):
    return Case(data=lambda count: Jittered(count, noise=draw))


def twins(make, **options):
    return Case(callback={"twins": make}, **options)


def with_copies(count):
    def val(train, _):
        parts = zip(train.tensors, vectors(24 - count).tensors, strict=True)
        return DataLoader(TensorDataset(*(torch.cat([a[:count], b]) for a, b in parts)))

    return Case(size=24, val=val, callback={"num_pairs": 24})


def groups(net):
    return LangevinDynamics(
        [{"params": net[0].parameters()}, {"params": net[2].parameters()}], 0.1, beta=300
    )


PLAIN, TWINS, FLOAT = Case(), twins(lambda: vectors(8)), {"precision": "32-true"}
IN_MODULE = module_with(on_before_optimizer_step=lambda self, optimizer: halve(self))
SHRINKS = module_with(on_train_batch_end=shrink)
AVERAGED = with_callback(
    lambda: StochasticWeightAveraging(0.1, swa_epoch_start=1), Case(batch_norm)
)
STOPS = with_callback(lambda: EarlyStopping("val_loss"), Case(module=Validates))
LONGER = {"max_epochs": 3}

#: The message, the set-up that gets it, and the set-up with the remedy followed.
REFUSED = [
    (
        "SGD, which adds no noise.*NoisyOptimizer",
        Case(optimizer=lambda net: torch.optim.SGD(net.parameters(), 0.1)),
        Case(
            optimizer=lambda net: NoisyOptimizer(
                net.parameters(), torch.optim.SGD, gradient_noise=0.3, lr=0.1
            )
        ),
    ),
    ("Manual optimization.*automatic", Case(module=Manual), PLAIN),
    (
        "2 optimizers.*parameter groups",
        Case(module=Manual, optimizer=lambda net: [langevin(net[0]), langevin(net[2])]),
        Case(optimizer=groups),
    ),
    (
        "`dataloader_iter`.*take `batch`",
        module_with(training_step=lambda self, dataloader_iter: None),
        PLAIN,
    ),
    (
        "no trainable parameter.*Unfreeze",
        Case(lambda: mlp().requires_grad_(requires_grad=False)),
        PLAIN,
    ),
    (
        "`net.0.weight` is torch.bfloat16.*'bf16-mixed'",
        Case(trainer={"precision": "bf16-true"}),
        Case(trainer={"precision": "bf16-mixed"}),
    ),
    (
        r"is torch.float16.*module.float\(\)",
        Case(lambda: mlp().half(), trainer=FLOAT),
        Case(lambda: mlp().half().float(), trainer=FLOAT),
    ),
    (
        "`net.1.factor` is complex.*view_as_complex",
        Case(lambda: mlp(Rotation(is_complex=True))),
        Case(lambda: mlp(Rotation(is_complex=False))),
    ),
    (
        "has not made `net.weight`.*Call the model once",
        Case(lambda: lazy(call=False)),
        Case(lambda: lazy(call=True)),
    ),
    (
        "is lost when it is added to `net.0.weight`.*more noise",
        noise(1e-10, trainer=FLOAT),
        noise(0.1, trainer=FLOAT),
    ),
    ("zero noise", noise(0.0), noise(0.1)),
    (
        "StochasticWeightAveraging.*`net.1`.*replace_batch_norm",
        AVERAGED,
        replace(AVERAGED, net=lambda: replace_batch_norm(batch_norm())),
    ),
    (
        "move, but are not in the optimizer.*`net.0.bias`. Add them",
        replace(SHRINKS, optimizer=lambda net: langevin(net[2])),
        SHRINKS,
    ),
    ("`max_norm` makes `net.0`.*Leave `max_norm` out", embedding(max_norm=0.5), embedding()),
    (
        "`average.0.weight` changes inside `training_step`.*on_train_batch_end",
        Case(module=AveragesInStep),
        Case(module=Averages),
    ),
    (
        "`net.0.bias` changes inside a hook between.*on_train_batch_end",
        module_with(on_after_backward=shrink),
        SHRINKS,
    ),
    ("use_reentrant=False", reentrant(use_reentrant=True), reentrant(use_reentrant=False)),
    (
        "runs the closure twice",
        module_with(
            optimizer_step=lambda self, _, __, optimizer, closure: (
                closure(),
                optimizer.step(closure),
            )
        ),
        module_with(optimizer_step=lambda self, _, __, optimizer, closure: optimizer.step(closure)),
    ),
    (
        "`Mine.backward` gives another gradient.*Remove it",
        module_with(backward=lambda self, loss: (2 * loss).backward()),
        Case(losses=lambda *x: 2 * cross_entropies(*x)),
    ),
    (
        r"not zeroed.*optimizer.zero_grad\(\)",
        module_with(optimizer_zero_grad=lambda *_: None),
        module_with(optimizer_zero_grad=lambda self, _, __, optimizer: optimizer.zero_grad()),
    ),
    (
        "callback `Mine` changes the gradient.*module's `on_before_optimizer_step`",
        with_callback(None, on_after_backward=lambda self, trainer, module: halve(module)),
        IN_MODULE,
    ),
    (
        "`Mine.optimizer_step` changes the gradient",
        module_with(optimizer_step=step_after(halve)),
        IN_MODULE,
    ),
    (
        "`Mine.on_after_backward` changes the same gradient differently",
        module_with(on_after_backward=lambda self: self.net[0].weight.grad.mul_(torch.rand(()))),
        module_with(on_after_backward=halve),
    ),
    (
        "callback `Mine` edits the batch.*module's `on_train_batch_start`",
        with_callback(
            None, on_train_batch_start=lambda self, trainer, module, batch, _: batch[0].mul_(2)
        ),
        module_with(on_train_batch_start=lambda self, batch, _: batch[0].mul_(2) is None),
    ),
    (
        "`training_step` gives another result.*attributes of the module",
        Case(losses=lambda net, batch: outside() * cross_entropies(net, batch)),
        module_with(
            generator=np.random.default_rng(0),
            training_step=lambda self, batch: (
                self.generator.random() * self.case.total_loss(self.net, batch)
            ),
        ),
    ),
    (
        "layer `net.1` gives another result",
        Case(lambda: mlp(Shakes(outside))),
        Case(lambda: mlp(Shakes(np.random.default_rng(0).random))),
    ),
    (
        "`shaking_collate`, makes another batch.*global",
        Case(collate=shaking_collate),
        Case(collate=noisy_collate),
    ),
    (
        "advances `weights`.*on_train_batch_end",
        Case(module=Anneals),
        Case(module=AnnealsBetweenSteps),
    ),
    (
        "batch_size=None",
        Case(loader=lambda data: {"batch_size": None, "sampler": [[0, 1, 2]]}),
        PLAIN,
    ),
    (
        "iterable dataset.*map-style",
        Case(train=lambda _: DataLoader(Stream(), 4)),
        Case(train=lambda _: DataLoader(list(Stream()), 4)),
    ),
    ("several training loaders", Case(train=lambda data: [DataLoader(data, 4)] * 2), PLAIN),
    ("several training loaders", Case(train=lambda data: {"a": DataLoader(data, 4)}), PLAIN),
    ("training data is a list", Case(train=lambda data: [data.tensors]), PLAIN),
    (
        "`Doubling` gives batches.*in its `collate_fn`",
        Case(train=lambda data: Doubling(data, 4)),
        Case(collate=lambda examples: default_collate([(2 * x, y) for x, y in examples])),
    ),
    (
        "`Centred.__getitems__`.*depend on the others.*list of examples",
        Case(data=Centred, collate=as_is),
        Case(data=Listed, collate=centre),
    ),
    (
        "from 0 to 14, but the training set has 12",
        Case(loader=lambda data: {"batch_sampler": PoissonSampler(15, 0.9)}),
        Case(loader=lambda data: {"batch_sampler": PoissonSampler(12, 0.9)}),
    ),
    (
        "sampler has moved on.*`Subset`",
        Case(loader=lambda data: {"batch_size": 3, "sampler": MovesOn()}, trainer=LONGER),
        Case(train=lambda data: DataLoader(Subset(data, range(6)), 3), trainer=LONGER),
    ),
    ("`Short.__getitems__` returns 4 examples for 5", Case(data=Short), Case(data=Listed)),
    (
        "does not give integer indices",
        Case(
            train=lambda data: DataLoader(dict(zip("abcd", data, strict=False)), 2, sampler="abcd")
        ),
        Case(train=lambda data: DataLoader(list(data)[:4], 2)),
    ),
    (
        "no validation loader.*twins=",
        Case(val=lambda *_: None),
        replace(TWINS, val=lambda *_: None),
    ),
    (
        "does not fetch single examples.*twins=",
        Case(val=lambda *_: DataLoader(Stream(), 4)),
        replace(TWINS, val=lambda *_: DataLoader(Stream(), 4)),
    ),
    (
        "2 validation loaders.*twins=",
        Case(val=lambda _, data: [DataLoader(data)] * 2),
        replace(TWINS, val=lambda _, data: [DataLoader(data)] * 2),
    ),
    (
        "12 of the held-out examples are training examples.*twins=",
        Case(val=lambda data, _: DataLoader(data)),
        replace(TWINS, val=lambda data, _: DataLoader(data)),
    ),
    (
        "5 of the 24 twins have an exact copy.*twins=",
        with_copies(5),
        replace(with_copies(5), callback=TWINS.callback),
    ),
    (
        "several times.*more epochs",
        Case(train=lambda data: DataLoader(ConcatDataset([data] * 2), 5)),
        Case(trainer=LONGER),
    ),
    (
        "fails with a twin in the batch.*twins=",
        Case(val=lambda *_: DataLoader(vectors(5, (7,)))),
        TWINS,
    ),
    (
        "but the twins are not: example.*training transforms",
        twins(lambda: vectors(8), data=Jittered),
        twins(lambda: Jittered(8), data=Jittered),
    ),
    ("but training examples are not.*training transforms", twins(lambda: Jittered(8)), TWINS),
    (
        "`Jittered` draws from a random source.*global",
        jittered(outside),
        jittered(lambda: torch.rand(())),
    ),
    (
        "`engine='per_example'`.*engine='auto'",
        Case(loss=contrastive, callback={"engine": "per_example"}),
        Case(loss=contrastive),
    ),
    ("only for Poisson sampling", Case(callback={"hide_batches": True}), HIDDEN),
    ("one draw per update", replace(HIDDEN, trainer={"accumulate_grad_batches": 2}), HIDDEN),
    (
        "needs a separable training step",
        replace(HIDDEN, loss=contrastive),
        replace(HIDDEN, loss=contrastive, callback={}),
    ),
]
#: These show only once training has gone on.
LATE = ("move, but", "not zeroed", "sampler has moved")
WARNED = [
    (
        "`net.1.running_mean`.*replace_batch_norm",
        Case(batch_norm),
        Case(lambda: replace_batch_norm(batch_norm())),
    ),
    ("`net.1.running_mean`.*in eval mode", Case(batch_norm), Case(lambda: batch_norm().eval())),
    ("`net.1.total`.*keep it fixed", Case(lambda: mlp(Counts(1))), Case(lambda: mlp(Counts(0)))),
    (
        "weighted sampler.*weight the loss",
        Case(
            loader=lambda data: {
                "batch_size": 5,
                "sampler": WeightedRandomSampler(range(1, 13), 20),
            }
        ),
        Case(losses=lambda net, batch: (1 + batch[1]) * cross_entropies(net, batch)),
    ),
    ("EarlyStopping watches `val_loss`.*twins=", STOPS, replace(STOPS, callback=TWINS.callback)),
    ("later steps train on.*from the DataLoader", Case(module=Replays), PLAIN),
    ("1 of the 24 twins.*Remove duplicates", with_copies(1), with_copies(0)),
    (
        "changes 100% of the members, but 1.% of the twins",
        Case(
            data=Jittered,
            size=32,
            callback={"num_pairs": 32, "twins": lambda: Jittered(32, lambda i, y: i < 4)},
        ),
        Case(data=Jittered, size=32, callback={"num_pairs": 32, "twins": lambda: Jittered(32)}),
    ),
]
_works = set()


def assert_works(setup):
    """No refusal, and no AssumptionWarning, which the suite turns into an error."""
    if id(setup) not in _works:
        assert 0 < run(setup).compute()["bound/tv"] <= 1
        _works.add(id(setup))


@pytest.mark.parametrize(
    ("message", "refused", "remedied"), REFUSED, ids=[row[0] for row in REFUSED]
)
def test_a_refusal_and_its_remedy(message, refused, remedied, monkeypatch):
    updates, step = [], LangevinDynamics._apply
    monkeypatch.setattr(LangevinDynamics, "_apply", lambda *x: updates.append(step(*x)))
    with pytest.raises(UnsupportedSetupError, match=message):
        run(refused)
    assert bool(updates) == message.startswith(LATE)
    assert_works(remedied)


@pytest.mark.parametrize(("message", "warned", "remedied"), WARNED, ids=[row[0] for row in WARNED])
def test_a_warning_and_its_remedy(message, warned, remedied):
    with pytest.warns(AssumptionWarning, match=message):
        run(warned)
    assert_works(remedied)


def test_all_problems_are_reported_at_once():
    setup = Case(module=Manual, optimizer=lambda net: torch.optim.Adam(net.parameters()))
    message = assert_refused("Adam", setup, train=DataLoader(Stream(), 4), val=False)
    assert message.count("\n- ") == 4
