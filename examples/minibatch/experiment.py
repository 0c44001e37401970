"""One run of the commands `train`, `sweep` and `exposure`: its settings, model and training."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from jsonargparse.typing import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.utils.data import DataLoader

from examples.minibatch.data import Digits, deal
from lightning_cmi import CMIBound, LangevinDynamics, NoisyOptimizer, PoissonSampler
from lightning_cmi.schedules import StepDecay


@dataclass(kw_only=True)
class Settings:
    """The training algorithm.

    Args:
        features: What the model sees of an image. See features.py.
        hidden_units: The width of the one hidden layer. With 0 the model is linear, has no bias and
            starts at zero.
        num_examples: The size of the training set.
        batch_size: The mean size of a Poisson batch.
        steps: How many updates to make.
        divisor: What divides the summed cross-entropy: the batch's `actual` size, or the `expected`
            one.
        optimizer: Langevin dynamics, or Adam on the noisy gradient.
        lr: The learning rate, which is constant.
        gradient_noise: The first step's noise s, in units of the gradient. Langevin dynamics gets σ
            = lr · s.
        noise_decay: The factor by which the noise falls over the run, geometrically. With 1 it is
            constant.
    """

    features: Literal["pixels", "pooled", "edges"]
    hidden_units: NonNegativeInt
    num_examples: PositiveInt
    batch_size: PositiveInt
    steps: PositiveInt
    divisor: Literal["actual", "expected"] = "actual"
    optimizer: Literal["langevin", "adam"]
    lr: PositiveFloat
    gradient_noise: PositiveFloat
    noise_decay: PositiveFloat = 1.0

    def __post_init__(self) -> None:
        """Refuse a batch that is larger than the training set."""
        if self.batch_size > self.num_examples:
            raise ValueError(
                f"`batch_size` is {self.batch_size}. Lower it to at most `num_examples`."
            )


class Classifier(pl.LightningModule):
    """A linear model or a small network, from features (batch, num_features) to 10 logits."""

    def __init__(self, settings: Settings, num_features: int) -> None:
        super().__init__()
        self.settings = settings
        width = settings.hidden_units
        self.network: nn.Module
        if width:
            self.network = nn.Sequential(
                nn.Linear(num_features, width), nn.ReLU(), nn.Linear(width, 10)
            )
        else:
            self.network = nn.Linear(num_features, 10, bias=False)
            nn.init.zeros_(self.network.weight)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        """The batch's summed cross-entropy, over the settings' divisor."""
        features, labels = batch
        divisor = len(labels) if self.settings.divisor == "actual" else self.settings.batch_size
        return F.cross_entropy(self.network(features), labels, reduction="sum") / divisor

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """The settings' optimizer, with noise that falls by one factor at each step."""
        settings = self.settings
        lr = settings.lr
        noise = settings.gradient_noise
        factor = settings.noise_decay ** (1 / settings.steps)  # for each step
        if settings.optimizer == "langevin":
            return LangevinDynamics(
                self.parameters(), lr=lr, noise_std=StepDecay(lr * noise, factor)
            )
        return NoisyOptimizer(
            self.parameters(), torch.optim.Adam, gradient_noise=StepDecay(noise, factor), lr=lr
        )

    @torch.no_grad()
    def error(self, digits: Digits) -> float:
        """The share of the digits that it gets wrong, or NaN if training diverged."""
        logits = self.network(digits.features)
        if not logits.isfinite().all():
            return math.nan
        return float((logits.argmax(1) != digits.labels).double().mean())


def fit(settings: Settings, train: Digits, callback: CMIBound, seed: int) -> Classifier:
    """Train a new model. The seed fixes the starting weights, the batches and the noise."""
    pl.seed_everything(seed, verbose=False)
    model = Classifier(settings, train.features.shape[1])
    examples = train.examples()
    sampler = PoissonSampler(len(examples), rate=settings.batch_size / len(examples))
    trainer = pl.Trainer(
        callbacks=[callback],
        max_steps=settings.steps,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(examples, batch_sampler=sampler))
    return model


def measure(
    settings: Settings, digits: Digits, num_pairs: int, seed: int
) -> tuple[dict[str, Any], dict[str, float]]:
    """Deal the digits, and train with hidden batches.

    Returns:
        The callback's state, for ``pool_runs``, and its values by their keys, together with
            ``error/train`` and ``error/test``.
    """
    train, test = deal(digits, settings.num_examples, seed)
    callback = CMIBound(test.examples(), num_pairs=num_pairs, hide_batches=True)
    model = fit(settings, train, callback, seed)
    values = {key: float(value) for key, value in callback.compute().items()}
    values["error/train"] = model.error(train)
    values["error/test"] = model.error(test)
    return callback.state_dict(), values
