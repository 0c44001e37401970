"""Run one experiment of Haghifam et al. (2020). The same command resumes it.

The YAML files beside this one hold the paper's settings, among them the optimizer's:

    python -m examples.paper.train --config examples/paper/mnist-mlp.yaml
"""

import json
import sys
import warnings
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader

from examples.datasets import load
from lightning_cmi import CMIBound

Architecture = Literal["mnist-mlp", "mnist-cnn", "fashion-cnn", "cifar10-cnn"]


def network(architecture: Architecture) -> nn.Sequential:
    """The networks of the paper's Tables 2 to 5, with He's initialisation and zero biases."""
    layers: list[nn.Module]
    if architecture == "mnist-mlp":
        layers = [
            nn.Flatten(),
            nn.Linear(784, 500),
            nn.ReLU(),
            nn.Linear(500, 500),
            nn.ReLU(),
            nn.Linear(500, 10),
        ]
    elif architecture == "cifar10-cnn":
        layers = [nn.Conv2d(3, 32, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()]
        layers += [nn.Conv2d(64, 32, 3), nn.MaxPool2d(2), nn.ReLU()]
        layers += [nn.Flatten(), nn.Linear(32 * 5 * 5, 128), nn.ReLU(), nn.Linear(128, 10)]
    else:
        width = 128 if architecture == "mnist-cnn" else 200
        # Pooling and ReLU commute, and pooling first is cheaper.
        layers = [nn.Conv2d(1, 32, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()]
        layers += [nn.Conv2d(32, 64, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()]
        layers += [nn.Flatten(), nn.Linear(64 * 7 * 7, width), nn.ReLU(), nn.Linear(width, 10)]
    is_normal = architecture in ("mnist-mlp", "fashion-cnn")  # as in the authors' code
    initialise = nn.init.kaiming_normal_ if is_normal else nn.init.kaiming_uniform_
    for layer in layers:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            initialise(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


class Classifier(pl.LightningModule):
    """Trains on the cross-entropy, and logs the 0-1 errors and their gap.

    Args:
        architecture: Which of the paper's networks.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.network = network(architecture)

    def forward(self, images: Tensor) -> Tensor:
        """Logits (batch, 10), from images of bytes (batch, channels, height, width)."""
        return self.network(images.to(self.dtype) / 255)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        """The mean cross-entropy of a batch of images and labels."""
        images, labels = batch
        return F.cross_entropy(self(images), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        """Log the test error."""
        images, labels = batch
        self.log("error/test", self.mistakes(images, labels) / len(labels), batch_size=len(labels))

    def on_validation_epoch_end(self) -> None:
        """Log the training error at the same weights, and the gap that the bounds are about."""
        loader = self.trainer.datamodule.train_dataloader()
        error = sum(self.mistakes(*batch) for batch in loader) / len(loader.dataset)
        self.log("error/train", error)
        self.log("gap", self.trainer.callback_metrics["error/test"] - error, prog_bar=True)

    def mistakes(self, images: Tensor, labels: Tensor) -> Tensor:
        """The number of images that the network gets wrong."""
        return (self(images.to(self.device)).argmax(1) != labels.to(self.device)).sum()


class Images(pl.LightningDataModule):
    """Training and held-out examples.

    Both are drawn at random from the training split, so that they come from one distribution.

    Args:
        name: ``mnist``, ``fashion-mnist`` or ``cifar10``.
        num_examples: The size of the training set. Every step uses all of it.
        num_held_out: How many examples give the test error and the twins.
        num_micro_batches: Into how many equal parts a step is cut, to save memory.
        folder: Where the files are. By default they are downloaded.
        seed: Chooses the examples. By default it is ``seed_everything``.
    """

    def __init__(
        self,
        name: str,
        num_examples: int,
        num_held_out: int = 10_000,
        num_micro_batches: int = 1,
        folder: str | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        are_positive = min(num_examples, num_held_out, num_micro_batches) >= 1
        if not are_positive or num_examples % num_micro_batches != 0:
            raise ValueError(
                f"{num_examples} training and {num_held_out} held-out examples do not make "
                f"{num_micro_batches} equal micro-batches. Make `data.num_examples` a positive "
                "multiple of `trainer.accumulate_grad_batches`."
            )
        images, labels = load(name, folder)
        if num_examples + num_held_out > len(labels):
            raise ValueError(
                f"{name} has {len(labels)} examples. "
                "Lower `data.num_examples` or `data.num_held_out`."
            )
        # Not torch's generator: with this seed it would repeat the draws of the starting weights.
        generator = np.random.default_rng(torch.initial_seed() if seed is None else seed)
        chosen = torch.from_numpy(generator.permutation(len(labels))[: num_examples + num_held_out])
        # A list of ready examples loads several times faster than a TensorDataset.
        examples = list(zip(images[chosen], labels[chosen].tolist(), strict=True))
        self.train = examples[:num_examples]
        self.held_out = examples[num_examples:]
        self.batch_size = num_examples // num_micro_batches

    def train_dataloader(self) -> DataLoader:
        """The micro-batches of one step, which make up the whole training set."""
        return DataLoader(self.train, self.batch_size)

    def val_dataloader(self) -> DataLoader:
        """The held-out examples. The callback takes its twins from these."""
        return DataLoader(self.held_out, self.batch_size)


class Experiment(LightningCLI):
    """A LightningCLI that continues a run if it finds one.

    Each seed's run is kept in the folder seed_N of ``trainer.default_root_dir``.
    """

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add the callback's options as ``cmi``, and cut the data into the Trainer's parts."""
        parser.add_lightning_class_args(CMIBound, "cmi")
        parser.link_arguments("trainer.accumulate_grad_batches", "data.num_micro_batches")

    def instantiate_trainer(self, **kwargs: Any) -> pl.Trainer:
        """A Trainer that logs and saves in this seed's folder."""
        options = self.config.trainer
        root = options.default_root_dir or "."
        logger = TensorBoardLogger(root, name="", version=f"seed_{self.config.seed_everything}")
        self.folder = Path(logger.log_dir)
        checkpoint = ModelCheckpoint(
            self.folder,
            filename="last",
            enable_version_counter=False,
            every_n_epochs=options.check_val_every_n_epoch,
            save_on_train_epoch_end=True,
        )
        self.trainer_defaults = {"callbacks": [checkpoint]}
        return super().instantiate_trainer(**kwargs, logger=logger)

    def fit_or_resume(self) -> None:
        """Train, from the folder's checkpoint if it has one that was made with these settings."""
        saved = self.folder / "config.json"
        checkpoint = self.folder / "last.ckpt"
        config = json.loads(self.parser.dump(self.config, format="json", skip_none=False))
        is_resumed = checkpoint.exists()
        if is_resumed and _algorithm(json.loads(saved.read_bytes())) != _algorithm(config):
            raise ValueError(
                f"{self.folder} holds a run with other settings, listed in its {saved.name}. "
                "Repeat those to resume it, or choose another `--seed_everything` or "
                "`--trainer.default_root_dir`."
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        saved.write_text(json.dumps(config, indent=2), encoding="utf-8")
        self.trainer.fit(self.model, self.datamodule, ckpt_path=checkpoint if is_resumed else None)
        # The last step may lie between two regular saves.
        self.trainer.save_checkpoint(checkpoint, weights_only=False)


def _algorithm(config: dict[str, Any]) -> dict[str, Any]:
    """The parts of a config that a resumed run must not change. The data's folder may move."""
    parts = {key: config[key] for key in ("model", "optimizer", "lr_scheduler", "cmi")}
    parts["data"] = {**config["data"], "folder": None}
    return parts


def main(arguments: list[str] | None = None) -> None:
    """Run or resume the experiment that these arguments, or the command line's, describe."""
    # Lightning's advice on workers and logging intervals does not apply to a few batches in memory.
    warnings.filterwarnings(
        "ignore", ".*(many workers|logging interval|LeafSpec|exists and is not empty)"
    )
    try:
        experiment = Experiment(
            Classifier, Images, save_config_callback=None, run=False, args=arguments
        )
        experiment.fit_or_resume()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
