"""What the three callbacks add to a LoRA fit, for a small and a large frozen base.

    python -m tests.benchmarks.frozen_base

The bases differ only in their vocabulary, so the model's own work is the same on both. Each fit has
a process of its own, whose peak resident memory is read on Linux.
"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import peft
import pytorch_lightning as pl
import torch
import transformers
from torch.utils.data import DataLoader

from lightning_cmi import CMIBound, LangevinDynamics, LeaveOneOutBound, RiskCertificate

VOCABULARIES = (20_000, 2_000_000)
WIDTH = 128
UPDATES, BATCH_SIZE, LENGTH = 32, 8, 16


class Cost(NamedTuple):
    """One fit's base and peak memory, in MiB, and its CPU time in seconds."""

    base: float
    peak: float
    seconds: float


class Classifier(pl.LightningModule):
    """LoRA on a random BERT of two layers."""

    def __init__(self, vocabulary):
        super().__init__()
        config = transformers.BertConfig(
            vocab_size=vocabulary,
            hidden_size=WIDTH,
            intermediate_size=4 * WIDTH,
            num_hidden_layers=2,
            num_attention_heads=2,
        )
        base = transformers.BertForSequenceClassification(config)
        self.model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))

    def training_step(self, batch):
        """The model's own loss."""
        return self.model(**batch).loss

    def configure_optimizers(self):
        """The optimizer is given the frozen parameters too."""
        return LangevinDynamics(self.parameters(), lr=0.01, beta=1e4)


def cost(vocabulary, *, is_watched):
    """Fit once, with all three callbacks or with none."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tokens = torch.randint(min(VOCABULARIES), (2 * UPDATES * BATCH_SIZE, LENGTH))
    texts = [{"input_ids": text, "labels": text[0] % 2} for text in tokens]
    train, twins = texts[::2], texts[1::2]
    module = Classifier(vocabulary)
    callbacks = [CMIBound(twins), LeaveOneOutBound(), RiskCertificate()] if is_watched else []
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=1, accelerator="cpu", barebones=True)
    start = time.process_time()
    trainer.fit(module, DataLoader(train, BATCH_SIZE))
    seconds = time.process_time() - start
    base = sum(param.nbytes for param in module.parameters() if not param.requires_grad)
    return Cost(base / 2**20, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10, seconds)


def in_own_process(vocabulary, *, is_watched):
    """`cost`, without the memory of earlier fits."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(cost, vocabulary, is_watched=is_watched).result()


if __name__ == "__main__":
    for vocabulary in VOCABULARIES:
        plain = in_own_process(vocabulary, is_watched=False)
        watched = in_own_process(vocabulary, is_watched=True)
        print(
            f"base of {plain.base:.0f} MiB: {watched.peak - plain.peak:.0f} MiB more at the peak, "
            f"{watched.seconds - plain.seconds:.1f} s more than {plain.seconds:.1f} s"
        )
