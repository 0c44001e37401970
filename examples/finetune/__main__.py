"""The example's command: read the texts, compute their features, train, certify and report."""

import argparse
import json
import logging
import math
import warnings
from collections import Counter
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import TQDMProgressBar
from safetensors.torch import save_model
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer, DataCollatorWithPadding, PreTrainedModel

from examples import finetune
from examples.finetune import texts
from examples.finetune.head import GRID, NUM_LAYERS, Batch, Head, Settings, pool
from examples.finetune.lora import HeadWithAdapters
from lightning_cmi import RiskCertificate

MAX_TOKENS = 128  # the rest of a longer text is cut off
NUM_FOLDS = 2
MIN_SIZE = 100  # with fewer training examples, the constants alone allow an error of over 30%


def parse(arguments: list[str] | None) -> argparse.Namespace:
    """The command's options. Those that tune the recipe accept only what the grid pays for."""
    parser = argparse.ArgumentParser(
        prog="python -m examples.finetune",
        description=finetune.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--folder", type=Path, help="the subjectivity data; by default downloaded")
    source.add_argument("--csv", type=Path, help="your own texts and labels, in UTF-8")
    add("--text-column", default="text", help="its name in the CSV file; by default text")
    add("--label-column", default="label", help="its name in the CSV file; by default label")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name, or a folder")
    add("--lora", action="store_true", help="train adapters too, after the head")
    add("--size", type=int, help="train on only this many examples")
    add("--lr", type=float, choices=GRID["lr"], default=50, help="the head's learning rate")
    add("--noise", type=float, choices=GRID["noise"], default=0.2, help="in units of 1 / sqrt(n)")
    options = parser.parse_args(arguments)
    if options.size is not None and options.size < MIN_SIZE:
        parser.error(f"--size must be at least {MIN_SIZE}")
    return options


def read(options: argparse.Namespace) -> tuple[list[texts.Example], list[texts.Example], list[str]]:
    """The training set, the test set, and the names of the classes."""
    if options.csv:
        examples = texts.read_csv(options.csv, options.text_column, options.label_column)
    else:
        examples = texts.read_subjectivity(options.folder)
    counts = dict(sorted(Counter(example.label for example in examples).items()))
    print(f"Texts in each class: {counts}")
    train, test = texts.split(examples)
    needed = options.size or MIN_SIZE
    if len(train) < needed:
        raise ValueError(
            f"{needed:,} training texts are needed, but there are {len(train):,} once a tenth is "
            f"kept for the test. Add texts{', or lower --size' if needed > MIN_SIZE else ''}."
        )
    if rare := [label for label, count in counts.items() if count == 1]:
        raise ValueError(f"Only one text has the label {rare[0]!r}. Correct it, or delete its row.")
    if not test:
        raise ValueError("Every test text is also a training text. Take out the copies.")
    return train[: options.size], test, list(counts)


@torch.no_grad()
def prepare(
    examples: list[texts.Example],
    classes: list[str],
    encoder: PreTrainedModel,
    collator: DataCollatorWithPadding,
    *,
    keep_states: bool,
) -> list[Batch]:
    """Each example's ``input_ids``, ``labels`` and ``features``, which depend on no other one.

    ``keep_states`` adds its ``states``: the input of the encoder's last layer, (tokens, width).
    """
    strings = [example.text for example in examples]
    tokens = collator.tokenizer(strings, truncation=True, max_length=MAX_TOKENS)["input_ids"]
    prepared = [
        {"input_ids": ids, "labels": classes.index(example.label)}
        for ids, example in zip(tokens, examples, strict=True)
    ]
    # Texts of like length need little padding. The order of the result stays as it was.
    by_length = sorted(prepared, key=lambda each: len(each["input_ids"]))
    for start in tqdm(range(0, len(by_length), 32), "Features", leave=False, disable=None):
        chunk = by_length[start : start + 32]
        batch = collator([{"input_ids": each["input_ids"]} for each in chunk])
        layers = encoder(**batch, output_hidden_states=True).hidden_states
        parts = [pool(states, batch["attention_mask"]) for states in layers[-NUM_LAYERS:]]
        for each, features, states in zip(chunk, torch.cat(parts, 1), layers[-2], strict=True):
            each["features"] = features
            if keep_states:
                each["states"] = states[: len(each["input_ids"])]
    return prepared


def certify(module: Head, train_set: list[Batch]) -> dict[str, Tensor]:
    """Train the module in full batches, and return the values of its certificate."""
    choices = math.prod(len(values) for values in module.grid.values())
    certificate = RiskCertificate(num_folds=NUM_FOLDS, choices=choices)
    loader = module.loader(train_set)
    trainer = pl.Trainer(
        callbacks=[certificate, TQDMProgressBar()],  # Rich's bar would run into the closing table
        max_epochs=module.num_steps,
        accumulate_grad_batches=len(loader),
        log_every_n_steps=1,
        devices=1,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(module, loader)
    return certificate.compute()


@torch.no_grad()
def report(module: Head, values: dict[str, Tensor], test_set: list[Batch]) -> None:
    """Print the certificate, beside the errors on the training set and the test set."""
    mistakes = sum(
        int((module(batch).argmax(1) != batch["labels"]).sum()) for batch in module.loader(test_set)
    )
    # A bound is rounded up, so that it still holds.
    certified = math.ceil(1e4 * values["certificate/risk"]) / 1e4
    # So is the training error that it rests on, as in the callback's table.
    size = module.settings.size
    training_mistakes = round(size * float(values["certificate/train"]))
    training_error = math.ceil(10_000 * training_mistakes / size) / 1e4
    rows = {
        "Certified error": f"{certified:.2%} (with 95% confidence)",
        "Training error": f"{training_error:.2%} ({size:,} texts)",
        "Measured test error": f"{mistakes / len(test_set):.2%} ({len(test_set):,} texts)",
    }
    for label, text in rows.items():
        print(f"{label:22}{text}")


def main(arguments: list[str] | None = None) -> None:
    """Train, certify and save one model, and then test it."""
    options = parse(arguments)
    warnings.filterwarnings("ignore", ".*(many workers|LeafSpec|in eval mode at the start)")
    try:
        train, test, classes = read(options)
        # `from_pretrained` leaves the encoder in eval mode, so the features have no dropout.
        encoder = AutoModel.from_pretrained(options.model)
        collator = DataCollatorWithPadding(AutoTokenizer.from_pretrained(options.model))
    except (OSError, ValueError) as error:
        raise SystemExit(f"Error: {error}") from error
    train_set = prepare(train, classes, encoder, collator, keep_states=options.lora)
    test_set = prepare(test, classes, encoder, collator, keep_states=options.lora)

    pl.seed_everything(0)
    settings = Settings(len(train_set), options.lr, options.noise)
    if options.lora:
        module = HeadWithAdapters(encoder, collator, len(classes), settings)
    else:
        module = Head(len(train_set[0]["features"]), len(classes), settings)
    values = certify(module, train_set)
    path = Path(module.trainer.log_dir) / "model.safetensors"
    save_model(module, str(path), metadata={"classes": json.dumps(classes)})
    print(f"Saved the certified weights in {path}")
    report(module, values, test_set)


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    main()
