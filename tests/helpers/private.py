"""Small Opacus runs, and their literal oracle, which shares no code with the package or with Opacus's hooks."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from opacus.data_loader import DPDataLoader
from opacus.lightning import DPLightningDataModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from tests.helpers.setups import QUIET

#: What Opacus and torch say in every run, and the warning that the logs are not private.
USUAL_WARNINGS = (
    "ignore:Secure RNG",
    "ignore:Full backward hook",
    "ignore:.*privacy guarantee does not cover",
)


def examples(count, seed):
    """Inputs, labels, and the index by which the oracle knows a batch."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, dtype=torch.float64, generator=generator)
    return TensorDataset(x, torch.randint(3, (count,), generator=generator), torch.arange(count))


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), *middle, nn.Linear(6, 3))


def convolutional():
    return nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)),
        nn.Conv2d(1, 4, 2, padding=1),
        nn.GroupNorm(2, 4),
        nn.Flatten(),
        nn.Linear(36, 3),
    )


@dataclass
class Private:
    net: Callable = mlp
    loss: Callable = lambda net, x, y: F.cross_entropy(net(x), y)
    inner: Callable = lambda params: torch.optim.SGD(params, lr=0.3)
    size: int = 12
    loader: Callable = lambda data: {"batch_size": 4, "shuffle": True}
    poisson: bool = True
    options: dict = field(default_factory=dict)  # of `make_private`
    trainer: dict = field(default_factory=dict)
    after_step: Callable | None = (
        None  # makes a function that is called after each batch, from the optimizer
    )
    module: type | None = None

    def fit(self, *callbacks, seed=0, ckpt_path=None, **overrides):
        torch.manual_seed(seed)
        options = {**QUIET, "max_epochs": 2, "precision": "64-true", **self.trainer, **overrides}
        module, data = (self.module or Module)(self), Data(self)
        module.to(torch.float64 if options["precision"] == "64-true" else torch.float32)
        trainer = pl.Trainer(**options, callbacks=list(callbacks))
        trainer.fit(
            module, DPLightningDataModule(data) if self.poisson else data, ckpt_path=ckpt_path
        )
        return module


class Data(pl.LightningDataModule):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def train_dataloader(self):
        data = examples(self.case.size, 1)
        return DataLoader(data, **self.case.loader(data))

    def val_dataloader(self):
        return DataLoader(examples(12, 2), 12)


class Module(pl.LightningModule):
    """Set up as in Opacus's Lightning example: the whole module is made private in ``configure_optimizers``."""

    after_step = None

    def __init__(self, case):
        super().__init__()
        self.case, self.net, self.engine = case, case.net(), PrivacyEngine(accountant="rdp")

    def forward(self, x):
        return self.net(x.to(self.dtype))

    def training_step(self, batch):
        return self.case.loss(self, *batch[:2])

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        self.trainer.fit_loop.setup_data()
        loader = self.trainer.train_dataloader
        options = {
            "noise_multiplier": 1.3,
            "max_grad_norm": 1.5,
            "module": self.trainer.model,
            **self.case.options,
        }
        make = self.engine.make_private
        if "target_epsilon" in options:
            make = self.engine.make_private_with_epsilon
            del options["noise_multiplier"]
        wrapped, optimizer, *_ = make(
            optimizer=self.case.inner(self.parameters()),
            data_loader=loader,
            poisson_sampling=isinstance(loader, DPDataLoader),
            **options,
        )
        self.private = {"model": wrapped}
        self.after_step = self.case.after_step and self.case.after_step(optimizer)
        return optimizer

    def on_train_batch_end(self, *_):
        if self.after_step:
            self.after_step()


def flat(tensors):
    return torch.cat([x.detach().flatten() for x in tensors]).double()


class Recording(pl.Callback):
    """The batches, the settings and the iterates of a run, over all its fits and processes."""

    def __init__(self):
        self.steps, self.batches = [], []

    def on_train_start(self, trainer, module):
        inner = trainer.optimizers[0].original_optimizer
        inner.register_step_pre_hook(lambda *_: self.before(trainer, module))
        inner.register_step_post_hook(lambda *_: self.after(trainer, module))

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append((batch[2].tolist(), torch.get_rng_state()))

    def before(self, trainer, module):
        optimizer, windows = trainer.optimizers[0], [self.batches]
        if trainer.world_size > 1:
            windows = [None] * trainer.world_size
            torch.distributed.all_gather_object(windows, self.batches)
        is_mean = optimizer.loss_reduction == "mean"
        max_norm = getattr(optimizer, "max_grad_norms", optimizer.max_grad_norm)
        self.steps.append(
            {
                "weights": copy.deepcopy(module.net.state_dict()),
                "before": flat(optimizer.params),
                "batches": [batch for window in windows for batch in window],
                "max_norm": torch.as_tensor(max_norm, dtype=torch.float64).tolist(),
                "std": float(optimizer.noise_multiplier * optimizer.max_grad_norm),
                "divisor": optimizer.expected_batch_size * len(self.batches) * len(windows)
                if is_mean
                else 1,
                "weight": 1 / trainer.accumulate_grad_batches,
                "gradients": [p.grad_sample for p in optimizer.params],
            }
        )
        self.batches = []

    def after(self, trainer, module):
        optimizer, step = trainer.optimizers[0], self.steps[-1]
        group = optimizer.param_groups[0]
        if type(optimizer.original_optimizer) is torch.optim.SGD:
            step["seen"] = (step["before"] - flat(optimizer.params)) / group["lr"] * step["divisor"]
        else:
            step["seen"] = flat(p.grad for p in optimizer.params) * step["divisor"]


class Oracle:
    """Each step's density, for the whole batches with an example swapped, taken out or put in."""

    def __init__(self, case, recording):
        self.net, self.steps = case.net().double(), recording.steps
        self.train, self.held_out = examples(case.size, 1), examples(12, 2)

    def clipped(self, step, batch, state):
        """One row for each example."""
        self.net.load_state_dict(step["weights"])
        torch.set_rng_state(state)
        x, y, _ = default_collate(batch)
        params, rows = [p for p in self.net.parameters() if p.requires_grad], []
        for loss in F.cross_entropy(self.net(x), y, reduction="none") * step["weight"]:
            grads = torch.autograd.grad(loss, params, retain_graph=True)
            if isinstance(step["max_norm"], list):
                rows.append(flat(map(clip, grads, step["max_norm"])))
            else:
                rows.append(clip(flat(grads), step["max_norm"]))
        return torch.stack(rows)

    def total(self, step, member, stand_ins):
        total = torch.zeros_like(step["before"])
        for indices, state in step["batches"]:
            # A member that is left out keeps its row in the pass, so that the others keep their dropout masks.
            batch = [stand_ins[0] if i == member and stand_ins else self.train[i] for i in indices]
            counted = [row for row, i in enumerate(indices) if i != member or stand_ins]
            total += self.clipped(step, batch, state)[counted].sum(0) if batch else 0
        return total

    def log_density(self, step, total):
        return -float((step["seen"] - total).square().sum()) / (2 * step["std"] ** 2)

    def known(self, member, twin=None):
        """``llr`` and ``kl``. Without a twin the member is left out."""
        llr = kl = 0.0
        for step in self.steps:
            if any(member in indices for indices, _ in step["batches"]):
                real = self.total(step, None, [])
                other = self.total(step, member, [] if twin is None else [self.held_out[twin]])
                kl += (
                    float((real - other).square().sum())
                    / (2 * step["std"] ** 2)
                    / (1 + math.exp(llr)) ** 2
                )
                llr += self.log_density(step, real) - self.log_density(step, other)
        return llr, kl

    def hidden(self, rate, member, twin=None):
        """The log-ratio of the two mixtures."""
        llr = 0.0
        for step in self.steps:
            without = self.total(step, member, [])

            def mixture(example, step=step, without=without):
                added = self.clipped(step, [example], step["batches"][0][1])[0]
                out, inside = (
                    self.log_density(step, without),
                    self.log_density(step, without + added),
                )
                return np.logaddexp(out + math.log(1 - rate), inside + math.log(rate))

            llr += mixture(self.train[member])
            llr -= self.log_density(step, without) if twin is None else mixture(self.held_out[twin])
        return llr

    def baselines(self, member):
        """``li`` and ``negrea``."""
        li = negrea = 0.0
        for step in self.steps:
            indices = torch.tensor([i for indices, _ in step["batches"] for i in indices])
            if member in indices:
                batches = [
                    ([self.train[i] for i in batch], state)
                    for batch, state in step["batches"]
                    if batch
                ]
                rows = torch.cat([self.clipped(step, *batch) for batch in batches]) / step["std"]
                own, others = rows[indices == member], rows[indices != member]
                li += float(own.sum(0).square().sum()) / 2
                negrea += (
                    float((own - (others.mean(0) if len(others) else 0)).sum(0).square().sum()) / 2
                )
        return li, negrea


def clip(gradient, limit):
    return gradient * min(1.0, limit / (float(gradient.norm()) + 1e-6))


def compare(case, callback, recording, rate=None, tolerance=1e-8):
    """Hold a ``CMIBound`` to the oracle. With a ``rate`` its batches are hidden."""
    oracle, found, values = Oracle(case, recording), callback.pairs(), callback.compute()
    pairs = list(zip(found["member"].tolist(), found["twin"].tolist(), strict=True))
    llr, kl = torch.tensor([oracle.known(*pair) for pair in pairs], dtype=torch.float64).T
    if rate is not None:
        llr = torch.tensor([oracle.hidden(rate, *pair) for pair in pairs], dtype=torch.float64)
    li, negrea = torch.tensor(
        [oracle.baselines(member) for member, _ in pairs], dtype=torch.float64
    ).mean(0)
    assert llr.abs().max() > 0.01
    torch.testing.assert_close(
        [found["llr"], found["kl"], values["bound/li"], values["bound/negrea"]],
        [llr, kl, (8 * li).sqrt(), (negrea / 2).sqrt()],
        rtol=tolerance,
        atol=tolerance,
    )
