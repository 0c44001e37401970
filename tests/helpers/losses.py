"""Losses and training steps, each with the engine that must measure it."""

import torch
import torch.nn.functional as F
import torchmetrics
from torch.utils.data import TensorDataset

from tests.helpers.setups import REPLAY, Module, Setup, cross_entropies, mlp, vectors


def rare_class(count):
    inputs, labels = vectors(count).tensors
    return TensorDataset(inputs, torch.where(torch.rand(count) < 0.08, 2, labels % 2))


def weighted_mean(net, batch):
    weights = torch.where(batch[1] == 2, 3.0, 1.0)
    return (weights * cross_entropies(net, batch)).sum() / weights.sum()


def tagged_tokens(count):
    labels = torch.randint(3, (count, 5))
    labels[:, 2:][torch.rand(count, 3) < 0.4] = -100
    return TensorDataset(torch.randn(count, 5, 4), labels)


def contrastive(net, batch):
    features = F.normalize(net(batch[0]))
    return cross_entropies(net, batch).mean() + (features @ features.T).logsumexp(1).mean()


def hidden_variance(net, batch):
    hidden = net[0](batch[0])
    return F.cross_entropy(net[1:](hidden), batch[1]) + hidden.mean(0).square().sum()


def mixup(net, batch):
    share, order = torch.rand(()), torch.randperm(len(batch[0]))
    logits = net(share * batch[0] + (1 - share) * batch[0][order])
    return share * F.cross_entropy(logits, batch[1]) + (1 - share) * F.cross_entropy(
        logits, batch[1][order]
    )


def gradient_penalty(net, batch):
    inputs = batch[0].clone().requires_grad_()
    losses = F.cross_entropy(net(inputs), batch[1], reduction="none")
    return losses + torch.autograd.grad(losses.sum(), inputs, create_graph=True)[0].square().sum(1)


def l2(net):
    return 0.1 * sum(p.square().sum() for p in net.parameters())


class Meter:
    def __init__(self):
        self.total, self.history = 0.0, {"losses": []}


class Busy(Module):
    """Logs, counts, collects and prints."""

    def __init__(self, setup):
        super().__init__(setup)
        self.accuracy, self.mean = (
            torchmetrics.Accuracy("multiclass", num_classes=3),
            torchmetrics.CatMetric(),
        )
        self.outputs, self.calls, self.meter, self.total = [], 0, Meter(), torch.zeros(())
        self.generator = torch.Generator().manual_seed(0)

    def training_step(self, batch):
        loss = self.case.total_loss(self.net, batch)
        self.accuracy(self.net(batch[0]), batch[1])
        self.mean.update(loss.item())
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log_dict({"accuracy": self.accuracy}, on_epoch=True)
        self.outputs.append(loss.detach() + torch.rand((), generator=self.generator, device="cpu"))
        self.calls += 1
        self.total += loss.detach().float()
        self.meter.total += loss.item()
        self.meter.history["losses"].append(loss.item())
        return {"loss": loss, "size": len(batch[0])}

    def traces(self):
        return [self.outputs, self.calls, self.total, vars(self.meter), self.mean.value]


class Stashing(Module):
    """Edits the batch in one hook, and leaves something of it on the module in another."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + 0.3 * torch.randn_like(batch[0]), batch[1]]

    def on_train_batch_start(self, batch, batch_idx):
        self.net.weights = 1 + batch[1]


class Epochs(Module):
    def on_train_epoch_start(self):
        self.net.epoch = self.current_epoch


def with_memory():
    net = mlp()
    net.register_buffer("memory", torch.zeros(3))
    return net


def remembering(net, batch):
    logits = net(batch[0]) + net.memory
    net.memory.copy_(logits.detach().mean(0))
    return F.cross_entropy(logits, batch[1])


LOSSES = {
    "sum": Setup(reduce=torch.sum),
    "fixed class weights": Setup(
        losses=lambda net, batch: (1 + batch[1]) * cross_entropies(net, batch)
    ),
    "class-weighted mean": Setup(
        loss=lambda net, batch: F.cross_entropy(net(batch[0]), batch[1], torch.tensor([1.0, 2, 5])),
        baselines=False,
    ),
    "ignored class": Setup(
        data=rare_class,
        loss=lambda net, batch: F.cross_entropy(net(batch[0]), batch[1], ignore_index=2),
        size=30,
        baselines=False,
    ),
    "mean over tokens": Setup(
        data=tagged_tokens,
        loss=lambda net, batch: F.cross_entropy(net(batch[0]).mT, batch[1]),
        baselines=False,
    ),
    "sum over tokens": Setup(
        data=tagged_tokens,
        losses=lambda net, batch: F.cross_entropy(net(batch[0]).mT, batch[1], reduction="none").sum(
            1
        ),
    ),
    "penalty": Setup(penalty=l2),
    "penalty and sum": Setup(penalty=l2, reduce=torch.sum),
    "penalty and accumulation": Setup(penalty=l2, trainer={"accumulate_grad_batches": 2}),
    "penalty as a product": Setup(
        penalty=lambda net: (net[0].weight * net[0].weight).sum() + net[2].weight.norm()
    ),
    "gradient penalty": Setup(losses=gradient_penalty, engine=None, baselines=None),
    "contrastive": Setup(loss=contrastive, **REPLAY),
    "coupled in a hidden layer": Setup(loss=hidden_variance, **REPLAY),
    "root of the mean": Setup(
        loss=lambda net, batch: cross_entropies(net, batch).mean().sqrt(), **REPLAY
    ),
    "mixup": Setup(loss=mixup, **REPLAY),
    "fixed batch size": Setup(
        loss=lambda net, batch: cross_entropies(net, batch).view(5).mean(), size=10, **REPLAY
    ),
    "side effects": Setup(module=Busy),
    "side effects, per example": Setup(
        module=Busy, callback={"engine": "per_example"}, engine="per_example"
    ),
    "side effects, replayed": Setup(module=Busy, callback={"engine": "replay"}, engine="replay"),
    "hooks": Setup(
        module=Stashing, losses=lambda net, batch: net.weights * cross_entropies(net, batch)
    ),
    "None for short batches": Setup(
        loss=lambda net, batch: cross_entropies(net, batch).mean() if len(batch[0]) != 2 else None,
        callback={"num_pairs": 8},
    ),
    "None for some data": Setup(
        loss=lambda net, batch: None if batch[1][0] == 0 else cross_entropies(net, batch).mean(),
        callback={"num_pairs": 8},
        engine=None,
        baselines=None,
    ),
    "changes with time": Setup(
        module=Epochs,
        loss=lambda net, batch: (contrastive if net.epoch > 2 else Setup().total_loss)(net, batch),
        trainer={"max_epochs": 5},
        **REPLAY,
    ),
    "memory bank": Setup(
        with_memory, loss=remembering, warns="buffers", engine=None, baselines=None
    ),
    "memory bank and accumulation": Setup(
        with_memory,
        loss=remembering,
        warns="buffers",
        trainer={"accumulate_grad_batches": 3},
        **REPLAY,
    ),
}
