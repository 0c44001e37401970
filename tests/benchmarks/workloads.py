"""The trainings that are timed."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchmetrics
from torch.utils.data import DataLoader

from lightning_cmi import (
    CMIBound,
    LangevinDynamics,
    LeaveOneOutBound,
    PoissonSampler,
    RiskCertificate,
)
from tests.benchmarks import models
from tests.benchmarks.by_hand import ByHand, with_indices
from tests.benchmarks.models import cnn, images, mlp
from tests.benchmarks.private import WithOpacus


class Classifier(pl.LightningModule):
    """Trains a network on the cross-entropy, with class weights if they are given."""

    def __init__(self, net, class_weights=None):
        super().__init__()
        self.net = net
        self.register_buffer("class_weights", class_weights)

    def forward(self, x):
        """The logits."""
        return self.net(x)

    def training_step(self, batch):
        """The batch's mean cross-entropy."""
        return F.cross_entropy(self(batch[0]), batch[1], self.class_weights)

    def configure_optimizers(self):
        """Langevin dynamics with little noise."""
        return LangevinDynamics(self.parameters(), 0.02, noise_std=1e-4)


class WithMetric(Classifier):
    """Also updates and logs a torchmetric, which each side pass must put back."""

    def __init__(self, net):
        super().__init__(net)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def training_step(self, batch):
        """Log the accuracy, and return the batch's mean cross-entropy."""
        logits = self(batch[0])
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy)
        return F.cross_entropy(logits, batch[1])


class TextClassifier(Classifier):
    """Trains a Hugging Face classifier on padded tokens."""

    def forward(self, ids):
        """The logits, with the padding masked."""
        return self.net(ids, attention_mask=ids > 0).logits


class LanguageModel(Classifier):
    """Trains a Hugging Face language model on padded tokens."""

    def training_step(self, batch):
        """The model's own loss: a mean over the tokens that are not padding."""
        ids = batch[0]
        return self.net(ids, attention_mask=ids > 0, labels=ids.where(ids > 0, -100)).loss


def left_out(held_out):
    """A `Workload.watcher` for the leave-one-out bound, which needs no held-out examples."""
    return LeaveOneOutBound(num_members=256)


def certificate(held_out):
    """A `Workload.watcher` for the certificate, with its default number of folds."""
    return RiskCertificate()


def all_three(held_out):
    """A `Workload.watcher` for all three callbacks in one Trainer."""
    return [CMIBound(held_out), left_out(held_out), certificate(held_out)]


@dataclass
class Workload:
    """One training to time.

    After ``warm_up`` steps, ``steps`` are timed, in turns of ``turn`` steps. The warm-up holds the
    engine's calibration and its first audits. The step-time workloads then include later audits at
    no less than their long-run rate, one in 256 measured steps.
    """

    net: Callable
    batch_size: int
    steps: int
    turn: int
    data: Callable = images
    size: int = 20_000
    warm_up: int = 30
    repeats: int = 1
    module: Callable = Classifier
    collate: Callable | None = None
    poisson: bool = False
    keeps_freed_memory: bool = True  # which steadies the times, but overstates large peaks
    trainer: dict = field(default_factory=dict)
    watcher: Callable = CMIBound  # from the held-out examples to a callback, or a list of them

    def build(self):
        """The module, the training loader and the held-out set, the same in every process."""
        torch.manual_seed(0)
        train, held_out = self.data(self.size), self.data(2560)
        if self.poisson:
            loader = DataLoader(
                train, batch_sampler=PoissonSampler(self.size, self.batch_size / self.size)
            )
        elif self.size == self.batch_size <= 2560:
            # One long epoch, since every epoch ends with a report.
            loader = DataLoader(train, batch_sampler=[list(range(self.size))] * 1000)
        else:
            loader = DataLoader(
                train, self.batch_size, shuffle=self.batch_size < self.size, collate_fn=self.collate
            )
        return self.module(self.net()), loader, held_out

    def callbacks(self, held_out):
        """The list of callbacks that watch."""
        made = self.watcher(held_out)
        return made if isinstance(made, list) else [made]

    def fit(self, module, loader, callbacks, max_steps=10**6):
        """Train, with Lightning's default logger but no other extras."""
        with tempfile.TemporaryDirectory() as folder:
            trainer = pl.Trainer(
                callbacks=callbacks,
                max_steps=max_steps,
                devices=1,
                default_root_dir=folder,
                enable_progress_bar=False,
                enable_checkpointing=False,
                enable_model_summary=False,
                **self.trainer,
            )
            trainer.fit(module, loader)


MLP_FULL = Workload(mlp, 20_000, 48, 1, warm_up=17)
MLP = Workload(mlp, 128, 320, 8, warm_up=90, repeats=4)
CNN = Workload(cnn, 128, 200, 2)
BERT = Workload(
    models.bert, 32, 300, 4, models.sentences, warm_up=60, module=TextClassifier, collate=models.pad
)
ORDINARY = {
    "bert": BERT,
    "gpt2": replace(BERT, net=models.gpt2, module=LanguageModel),
    "vit": Workload(models.VisionTransformer, 64, 200, 2, warm_up=36),
}
# Every example of the batch is a member.
GPT2_LONG = replace(
    ORDINARY["gpt2"],
    net=partial(models.gpt2, 50_000, 512),
    data=partial(models.sentences, shortest=512, longest=512),
    batch_size=4,
    size=256,
    steps=2,
    turn=1,
    warm_up=3,
)
WORKLOADS = {
    "mlp-full": MLP_FULL,
    "mlp": MLP,
    "mlp-by-hand": replace(MLP, data=with_indices, watcher=ByHand),
    "cnn": CNN,
    # From the fourth step on, which takes in the early checks.
    "mlp-full-early": replace(MLP_FULL, warm_up=3, steps=25),
    "cnn-early": replace(CNN, warm_up=3, steps=100),
    "cnn-extras": replace(
        CNN,
        net=partial(cnn, 0.25),
        data=models.Shifted,
        module=WithMetric,
        trainer={"gradient_clip_val": 0.5},
    ),
    "cnn-weighted": replace(
        CNN, module=partial(Classifier, class_weights=torch.linspace(0.5, 2, 10))
    ),
    "cnn-bf16": replace(CNN, steps=40, warm_up=22, trainer={"precision": "bf16-mixed"}),
    "transformer": Workload(models.Transformer, 64, 240, 2, models.texts, warm_up=36),
    **ORDINARY,
    **{
        f"{name}-2000": replace(one, size=2000, steps=120, warm_up=20)
        for name, one in ORDINARY.items()
    },
    "gpt2-long": GPT2_LONG,
    "gpt2-long-later": replace(GPT2_LONG, warm_up=8, steps=4),  # past the first full row checks
    "gpt2-long-memory": replace(GPT2_LONG, keeps_freed_memory=False),
    "resnet": Workload(
        models.resnet, 64, 300, 2, partial(images, shape=(3, 32, 32)), size=50_000, warm_up=70
    ),
    "mlp-hidden": Workload(
        mlp, 128, 200, 4, poisson=True, watcher=partial(CMIBound, hide_batches=True)
    ),
    "cnn-opacus": WithOpacus(Workload(cnn, 128, 60, 1, warm_up=22)),
    "mlp-left-out": replace(MLP, watcher=left_out),
    "cnn-left-out": replace(CNN, watcher=left_out),
    "mlp-full-certificate": replace(MLP_FULL, watcher=certificate),
    "cnn-certificate": replace(CNN, watcher=certificate),
    "cnn-all": replace(CNN, watcher=all_three),
    # Every example is a member here, so the extra time is the engine's work on that many pairs.
    "pairs-mlp": Workload(mlp, 256, 240, 2, size=256, warm_up=17),
    "pairs-cnn": Workload(cnn, 256, 12, 1, size=256, warm_up=3),
    "pairs-mlp-2560": Workload(
        mlp, 2560, 12, 1, size=2560, warm_up=3, watcher=partial(CMIBound, num_pairs=2560)
    ),
    "pairs-mlp-wide": Workload(partial(mlp, 2180), 256, 12, 1, size=256, warm_up=3),
}
