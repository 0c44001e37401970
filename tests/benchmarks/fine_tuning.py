"""Times whole LoRA fits of a BERT of MiniLM's shape, with each callback at its defaults.

A whole fit includes the callback's start, its checks and its reports, which a short run cannot
spread over many steps. The time is the process's CPU time, which other work on the machine hardly
changes.
"""

import logging
import tempfile
import time
import warnings
from dataclasses import dataclass

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lightning_cmi import CMIBound, LeaveOneOutBound, NoisyOptimizer, RiskCertificate

_VOCABULARY = 30_522
_NUM_VALIDATED = 256
_BATCH_SIZE = 16


@dataclass(frozen=True)
class FineTuning:
    """So many epochs over so many texts, in batches of 16."""

    num_texts: int
    epochs: int


FINE_TUNINGS = {
    "lora-32": FineTuning(num_texts=512, epochs=1),
    "lora-500": FineTuning(num_texts=2000, epochs=4),
}
CALLBACKS = (CMIBound, LeaveOneOutBound, RiskCertificate)


class LoraClassifier(pl.LightningModule):
    """A BERT of the shape of all-MiniLM-L6-v2 with random weights, LoRA and a head."""

    def __init__(self):
        super().__init__()
        from peft import LoraConfig, get_peft_model
        from transformers import BertConfig, BertForSequenceClassification

        config = BertConfig(
            vocab_size=_VOCABULARY,
            hidden_size=384,
            num_hidden_layers=6,
            num_attention_heads=12,
            intermediate_size=1536,
        )
        lora = LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"])
        self.model = get_peft_model(BertForSequenceClassification(config), lora)

    def forward(self, **batch):
        """The model's output, with its logits and its loss."""
        return self.model(**batch)

    def training_step(self, batch):
        """The model's own loss."""
        return self(**batch).loss

    def validation_step(self, batch):
        """Log the loss."""
        self.log("val_loss", self(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        """Noisy AdamW, with a linear warm-up over a tenth of the updates and a linear decay."""
        from transformers import get_linear_schedule_with_warmup

        trained = [param for param in self.parameters() if param.requires_grad]
        optimizer = NoisyOptimizer(trained, torch.optim.AdamW, gradient_noise=0.01, lr=1e-3)
        updates = int(self.trainer.estimated_stepping_batches)
        schedule = get_linear_schedule_with_warmup(optimizer, updates // 10, updates)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def texts(count):
    """Random tokenized texts of 10 to 50 tokens, with labels out of 2."""
    return [
        {
            "input_ids": torch.randint(1, _VOCABULARY, (length,)).tolist(),
            "attention_mask": [1] * length,
            "labels": length % 2,
        }
        for length in torch.randint(10, 51, (count,)).tolist()
    ]


def padding_collator():
    """Hugging Face's collator. Its tokenizer only pads, so it needs no vocabulary."""
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"[PAD]": 0}, unk_token="[PAD]"))
    return DataCollatorWithPadding(
        PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    )


def time_fit(fine_tuning, callbacks):
    """The CPU seconds of one ``Trainer.fit``. Its data and weights are the same every time."""
    pl.seed_everything(0, verbose=False)
    train, collate = texts(fine_tuning.num_texts), padding_collator()
    train_loader = DataLoader(train, _BATCH_SIZE, shuffle=True, collate_fn=collate)
    val_loader = DataLoader(texts(_NUM_VALIDATED), _BATCH_SIZE, collate_fn=collate)
    module = LoraClassifier()
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            callbacks=callbacks,
            max_epochs=fine_tuning.epochs,
            gradient_clip_val=1.0,
            accelerator="cpu",
            default_root_dir=folder,
            enable_progress_bar=False,
            enable_checkpointing=False,
            enable_model_summary=False,
        )
        start = time.process_time()
        trainer.fit(module, train_loader, val_loader)
        return time.process_time() - start


def print_ratios(name):
    """Time one of ``FINE_TUNINGS`` without a callback and with each, and print a line for each."""
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    time_fit(FineTuning(num_texts=8, epochs=1), [CMIBound(num_pairs=2)])  # imports and the like
    plain = time_fit(FINE_TUNINGS[name], [])
    print(f"{name:20} plain fit {plain:.1f} s", flush=True)
    for callback in CALLBACKS:
        watched = time_fit(FINE_TUNINGS[name], [callback()])
        print(f"  {callback.__name__:18} ratio {watched / plain:.2f}   {watched:.1f} s", flush=True)
