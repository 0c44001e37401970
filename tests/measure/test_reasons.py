"""Whenever `auto` replays, it names the cause, the cost and a remedy."""

import re

import pytest
import torch
from torch import nn

from lightning_cmi import CMIBound, UnsupportedSetupError
from lightning_cmi._measure import choice
from tests.helpers.accelerator import deferred_checks
from tests.helpers.checks import EngineName
from tests.helpers.losses import LOSSES
from tests.helpers.models import MODELS
from tests.helpers.setups import Setup, fit
from tests.helpers.trainers import HIDDEN, TRAINERS

REASONS = {
    r"BatchNorm `net\.1` in training mode.*GroupNorm": MODELS["batch norm untracked"],
    r"`mean` in `net\.1` at models\.py:\d+": MODELS["hand-made batch norm"],
    r"`randint` in `net\.1` at models\.py": MODELS["random integers"],
    r"`mm` at losses\.py:\d+": LOSSES["contrastive"],
    r"`sqrt` at losses\.py": LOSSES["root of the mean"],
    r"`randperm` at losses\.py": LOSSES["mixup"],
    r"fails on a side batch of 3 \(RuntimeError": LOSSES["fixed batch size"],
    r"`net\.0\.weight` has a gradient hook": TRAINERS["gradient hook"],
    r"clipped by value.*by norm is fast": TRAINERS["clipping by value"],
}


@pytest.mark.parametrize("reason", REASONS)
def test_the_reason_is_named(reason, said):
    fit(REASONS[reason], CMIBound(), max_steps=1)
    assert re.search(
        f"replay engine, because .*{reason}.*That costs .* about [.\\d]+ per batch", said[0]
    ), said[0]


def coarse():
    """Its examples differ so little that the whole gradient's rounding is as large as the shift."""
    return Setup(
        lambda: nn.Linear(4, 3), lambda count: [(1 + 0.01 * x, 0) for x in torch.randn(count, 4)]
    )


def test_mixed_precision_is_fast_only_while_it_agrees_with_replay(said):
    fit(Setup(), CMIBound(), precision="bf16-mixed")
    assert re.search("layerwise engine. Mixed precision.*under 2% against replay", said[0])
    said.clear()
    ours, literal = CMIBound(), CMIBound(engine="replay")
    fit(coarse(), ours, precision="bf16-mixed"), fit(coarse(), literal, precision="bf16-mixed")
    assert re.search(
        r"replay engine, because mixed precision changes the summed ‖δ‖² by [.\d]+%", said[0]
    )
    torch.testing.assert_close(ours.pairs(), literal.pairs())


def test_on_an_accelerator_rounding_is_reviewed_at_the_next_report(monkeypatch):
    class Tightens(EngineName):
        def on_train_epoch_end(self, *_):
            names.append(self.engines.name)
            monkeypatch.setattr(choice, "_MAX_DRIFT", 0.02 * (len(names) < 2))

    names = []
    with deferred_checks():
        fit(Setup(), CMIBound(), callbacks=[Tightens()], precision="bf16-mixed", max_epochs=3)
    assert names == ["layerwise", "layerwise", "replay"]
    with pytest.raises(
        UnsupportedSetupError, match=r"hide_batches.*mixed precision.*engine='layerwise'"
    ):
        fit(HIDDEN, CMIBound(hide_batches=True), precision="bf16-mixed")


def test_a_model_that_relies_on_padding_idx_is_told_that_the_noise_moves_that_row(said):
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(9, 3, padding_idx=0)
            nn.init.normal_(self.embedding.weight[0])  # as the noise leaves it

        def forward(self, tokens):
            return self.embedding(tokens).sum(1)

    def collate(examples):
        tokens, labels = zip(*examples, strict=True)
        return nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.tensor(labels)

    def texts(count):
        return [(torch.randint(1, 9, (2 + row % 5,)), row % 3) for row in range(count)]

    fit(Setup(Bag, texts, collate=collate), CMIBound(), max_steps=1)
    assert "replay engine" in said[0] and "`padding_idx`, mask the padding" in said[0]
