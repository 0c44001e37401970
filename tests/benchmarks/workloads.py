"""The models and data that are timed. The data is random, in the shape of the real sets."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_cmi import LangevinDynamics, PoissonSampler


def mlp(width=500):
    layers = [nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)]
    return nn.Sequential(nn.Flatten(), *layers)


def cnn(dropout=0.0):
    drop = [nn.Dropout(dropout)] if dropout else []
    first = [nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(
        *first, *second, nn.Flatten(), *drop, nn.Linear(3136, 128), nn.ReLU(), *drop, nn.Linear(128, 10)
    )


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(5000, 128), nn.Parameter(0.02 * torch.randn(1, 32, 128))
        layer = nn.TransformerEncoderLayer(128, 4, 256, dropout=0.1, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.encoder(self.tokens(x) + self.places).mean(1))


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(*normed(before, after, 3, stride), nn.ReLU(), *normed(after, after, 3, 1))
        self.skip = nn.Identity() if stride == 1 else nn.Sequential(*normed(before, after, 1, stride))

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


def normed(before, after, size, stride):
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)


def resnet():
    blocks = [Residual(16, 16), Residual(16, 32), Residual(32, 64)]
    return nn.Sequential(
        *normed(3, 16, 3, 1), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    )


def images(count, shape=(1, 28, 28)):
    return TensorDataset(torch.rand(count, *shape), torch.randint(10, (count,)))


def texts(count):
    return TensorDataset(torch.randint(5000, (count, 32)), torch.randint(10, (count,)))


class Shifted(Dataset):
    def __init__(self, count):
        self.data = images(count)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        image, label = self.data[index]
        top, left = torch.randint(5, (2,)).tolist()
        return F.pad(image, (2, 2, 2, 2))[:, top : top + 28, left : left + 28], label


class Classifier(pl.LightningModule):
    def __init__(self, net, metric):
        super().__init__()
        self.net, self.accuracy = net, torchmetrics.Accuracy("multiclass", num_classes=10) if metric else None

    def training_step(self, batch):
        logits = self.net(batch[0])
        if self.accuracy is not None:
            self.accuracy(logits, batch[1])
            self.log("accuracy", self.accuracy)
        return F.cross_entropy(logits, batch[1])

    def configure_optimizers(self):
        return LangevinDynamics(self.parameters(), 0.02, noise_std=1e-4)


@dataclass
class Workload:
    """After ``warm_up`` steps, ``steps`` are timed, in turns of ``turn`` steps.

    The warm-up holds the engine's calibration and its early audits. The step-time workloads then include later audits
    at no less than their long-run rate, one in 256 measured steps.
    """

    net: Callable
    batch_size: int
    steps: int
    turn: int
    data: Callable = images
    size: int = 20_000
    warm_up: int = 90
    repeats: int = 1
    metric: bool = False
    poisson: bool = False
    trainer: dict = field(default_factory=dict)
    callback: dict = field(default_factory=dict)

    def build(self):
        torch.manual_seed(0)
        train, held_out = self.data(self.size), self.data(2560)
        if self.poisson:
            loader = DataLoader(train, batch_sampler=PoissonSampler(self.size, self.batch_size / self.size))
        elif self.size <= 2560:  # one long epoch, since every epoch ends with a report
            loader = DataLoader(train, batch_sampler=[list(range(self.size))] * 1000)
        else:
            loader = DataLoader(train, self.batch_size, shuffle=self.batch_size < self.size)
        return Classifier(self.net(), self.metric), loader, held_out


WORKLOADS = {
    "mlp-full": Workload(mlp, 20_000, 112, 1, warm_up=17),
    "mlp": Workload(mlp, 128, 320, 8, repeats=6),
    "cnn": Workload(cnn, 128, 300, 2),
    "cnn-extras": Workload(lambda: cnn(0.25), 128, 300, 2, Shifted, metric=True, trainer={"gradient_clip_val": 0.5}),
    "transformer": Workload(Transformer, 64, 400, 2, texts),
    "resnet": Workload(resnet, 64, 400, 2, lambda count: images(count, (3, 32, 32)), size=50_000),
    "mlp-hidden": Workload(mlp, 128, 200, 4, poisson=True, callback={"hide_batches": True}),
    # Every example is a member here, so the extra time is the engine's work on that many pairs.
    "pairs-mlp": Workload(mlp, 256, 240, 2, size=256, warm_up=17),
    "pairs-cnn": Workload(cnn, 256, 12, 1, size=256, warm_up=3),
    "pairs-mlp-2560": Workload(mlp, 2560, 12, 1, size=2560, warm_up=3, callback={"num_pairs": 2560}),
    "pairs-mlp-wide": Workload(lambda: mlp(2180), 256, 12, 1, size=256, warm_up=3),
}
