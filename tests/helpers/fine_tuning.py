"""The usual fine-tuning recipes of ``transformers`` and ``peft``, on tiny random models.

Each has dict batches from ``DataCollatorWithPadding``, the model's own ``.loss``, a warm-up and
clipping by norm. Both libraries must be installed.
"""

import warnings
from dataclasses import replace
from functools import cache

import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers

from lightning_cmi import LangevinDynamics
from tests.helpers.setups import HELD_OUT_SIZE, Module, Setup

VOCABULARY = 11  # of which 0 is the padding
_IGNORED = -100


# Data


def texts(count):
    """Tokenized texts with one label each. No twin is longer than a text that is trained on."""
    low, high = (2, 5) if count == HELD_OUT_SIZE else (4, 9)
    lengths = torch.randint(low, high, (count,)).tolist()
    return [
        {
            "input_ids": torch.randint(1, VOCABULARY, (length,)).tolist(),
            "attention_mask": [1] * length,
            "labels": int(torch.randint(3, ())),
        }
        for length in lengths
    ]


@cache
def collator():
    """A ``DataCollatorWithPadding`` whose tokenizer needs no download."""
    words = tokenizers.models.WordLevel({"[PAD]": 0, "[UNK]": 1}, unk_token="[UNK]")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="[PAD]"
    )
    return transformers.DataCollatorWithPadding(tokenizer)


def collate_like(examples, real):
    """For the oracle: pad as far as the real batch, so that the dropout masks stay in place."""
    batch = collator()([*examples, *real])
    return {key: rows[: len(examples)] for key, rows in batch.items()}


# Models


def bert(width=8, layers=1, dropout=0.1):
    """A BERT that sorts texts into three classes."""
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        intermediate_size=2 * width,
        num_labels=3,
        initializer_range=width**-0.5,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    return transformers.BertForSequenceClassification(config)


def gpt2(width=8, layers=1, dropout=0.0):
    """A GPT-2 language model."""
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=64,
        n_embd=width,
        n_layer=layers,
        n_head=2,
        initializer_range=width**-0.5,
        bos_token_id=1,
        eos_token_id=1,
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
        use_cache=False,
    )
    return transformers.GPT2LMHeadModel(config)


def t5(width=8, layers=2, dropout=0.0, attention=None):
    """A T5. The first layers of its encoder and decoder make a position bias for all others."""
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=width,
        d_kv=width // 2,
        d_ff=2 * width,
        num_layers=layers,
        num_heads=2,
        relative_attention_num_buckets=8,
        dropout_rate=dropout,
        decoder_start_token_id=0,
        use_cache=False,
        attn_implementation=attention,
    )
    return transformers.T5ForConditionalGeneration(config)


def with_lora(model, dropout=0.0):
    """Freeze a BERT or GPT-2, and add LoRA. The adapters are float32 also on a bfloat16 model."""
    is_gpt2 = model.config.model_type == "gpt2"
    config = peft.LoraConfig(
        task_type="CAUSAL_LM" if is_gpt2 else "SEQ_CLS",
        r=2,
        lora_dropout=dropout,
        fan_in_fan_out=is_gpt2,
    )
    return peft.get_peft_model(model, config)


def with_prompt(model):
    """Freeze a BERT or GPT-2, and put three trained tokens before each text."""
    task = "CAUSAL_LM" if model.config.model_type == "gpt2" else "SEQ_CLS"
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type=task, num_virtual_tokens=3))


def with_float32_head(model):
    """Cast all that is trained to float32. ``peft`` leaves a head in the base's type."""
    for param in model.parameters():
        if param.requires_grad:
            param.data = param.data.float()
    return model


# Losses


class OwnLoss(Module):
    """Trains on a classifier's own ``.loss``. The oracle takes the mean of `class_losses`."""

    def training_step(self, batch, batch_idx):
        """The loss that the model makes of the batch's ``labels``."""
        return self.net(**batch).loss


def class_losses(net, batch):
    """Each text's loss, of shape (batch,)."""
    return F.cross_entropy(net(**batch).logits, batch["labels"], reduction="none")


def token_loss(net, batch):
    """A language model's own ``.loss``: the mean over the batch's tokens, without the padding."""
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    return net(input_ids=tokens, attention_mask=mask, labels=tokens.where(mask > 0, _IGNORED)).loss


def warmed_up(net):
    """Langevin dynamics on the trained parameters, whose learning rate starts at 0."""
    trained = [param for param in net.parameters() if param.requires_grad]
    optimizer = LangevinDynamics(trained, lr=0.1, beta=300.0)
    warm_up = transformers.get_constant_schedule_with_warmup(optimizer, num_warmup_steps=2)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warm_up, "interval": "step"}}


# Set-ups


def classifier(net, precision="64-true", **changes):
    """The fine-tuning of a text classifier, in four updates."""
    setup = Setup(
        net,
        texts,
        class_losses,
        optimizer=warmed_up,
        collate=collator(),
        collate_like=collate_like,
        loader=lambda data: {"batch_size": 4, "shuffle": True},
        trainer={"gradient_clip_val": 1.0, "precision": precision},
        module=OwnLoss,
        size=7,
        baselines=False,
    )
    return replace(setup, **changes)


def language_model(net, precision="64-true", **changes):
    """The same for a language model."""
    return classifier(net, precision, loss=token_loss, module=None, **changes)


def checkpointed(setup, *, use_reentrant=False):
    """The same set-up, with activation checkpointing in each of the model's layers."""

    def net():
        model = setup.net()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # later versions have another name too
            model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        return model

    return replace(setup, net=net)
