"""Padding to the longest example, with dropout, is exact without replay."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from lightning_cmi import CMIBound
from tests.helpers.checks import EngineName, check
from tests.helpers.models import Net
from tests.helpers.setups import Setup, fit

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.exactness


def sentences(count):
    """No twin is longer than a real batch, so the oracle pads to that and has all the masks."""
    low, high = (2, 5) if count == 8 else (4, 9)
    return [
        (torch.randint(1, 11, (int(torch.randint(low, high, ())),)), y)
        for y in torch.randint(3, (count,))
    ]


def pad(examples, like=()):
    ids = pad_sequence([x for x, _ in [*examples, *like]], batch_first=True)[: len(examples)]
    return ids, torch.stack([y for _, y in examples])


def bert(attention="sdpa"):
    sizes = {
        "hidden_size": 4,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 6,
    }
    config = transformers.BertConfig(
        vocab_size=11, num_labels=3, initializer_range=0.5, attn_implementation=attention, **sizes
    )
    return Net(
        lambda net, x: net.bert(x, x > 0).logits,
        bert=transformers.BertForSequenceClassification(config),
    )


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=11,
        n_positions=9,
        n_embd=4,
        n_layer=2,
        n_head=2,
        initializer_range=0.5,
        bos_token_id=1,
        eos_token_id=1,
    )
    return transformers.GPT2LMHeadModel(config)


def next_tokens(net, batch):
    return net(
        batch[0], attention_mask=batch[0] > 0, labels=batch[0].where(batch[0] > 0, -100)
    ).loss


def frozen_below():
    """The masks below the first trainable layer are not in the graph."""
    net = bert()
    net.bert.bert.embeddings.requires_grad_(requires_grad=False)
    return net


PADDED = Setup(bert, sentences, collate=pad, collate_like=pad)
CASES = {
    "bert": PADDED,
    "bert, eager attention": replace(PADDED, net=lambda: bert("eager")),
    "bert with frozen embeddings": replace(PADDED, net=frozen_below),
    # transformers takes the loss in float32
    "gpt-2": replace(
        PADDED,
        net=gpt2,
        loss=next_tokens,
        baselines=False,
        trainer={"precision": "32-true"},
        tolerance=1e-3,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_others_keep_their_masks(name):
    check(CASES[name], max_epochs=1)


def test_a_twin_that_is_longer_than_the_batch_gets_fresh_masks():
    """With the loss Σ w·mask and a gain of 1, a shift is 2 (the twin's kept tokens - 1)."""

    def data(count):
        return [(torch.ones(41 if count == 8 else 1), torch.tensor(row)) for row in range(count)]

    def losses(net, batch):
        return F.dropout(net(batch[0][..., None])[..., 0] * batch[0], 0.5).sum(1)

    class Shifts(CMIBound):
        def on_train_batch_end(self, *_):
            sums.append(self.state_dict()["sums"]["kl"].item())

    sums, spy = [0.0], EngineName()
    setup = Setup(lambda: nn.Linear(1, 1, bias=False), data, losses, torch.sum, collate=pad, size=4)
    fit(setup, Shifts(num_pairs=1, decision="half"), callbacks=[spy], max_epochs=60)
    kept = (
        torch.tensor(sums).diff() * 8 / 15
    ).sqrt() / 2  # the gain's square is 15, and the first mask is shared
    assert spy.engines.name == "layerwise" and (kept - kept.round()).abs().max() < 1e-4
    assert abs(kept.mean() - 20) < 4 * (10 / 60) ** 0.5 and 5 < kept.var() < 18  # 40 fair coins
