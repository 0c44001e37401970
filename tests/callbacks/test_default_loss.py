"""The default loss on dict batches and language models, against a loop over single examples."""

import logging

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_cmi import LangevinDynamics, LeaveOneOutBound, RiskCertificate, UnsupportedSetupError

transformers = pytest.importorskip("transformers")

N, LENGTH, VOCABULARY = 12, 6, 5
BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def bert(task):
    config = transformers.BertConfig(vocab_size=VOCABULARY, num_labels=3, **BERT)
    return getattr(transformers, f"BertFor{task}")(config)


def gpt():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def prompted_gpt():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(gpt(), config)


def bart():
    """Without labels it would feed its decoder the inputs, and raise no error."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{part}_{key}": sizes[key] for part in ("encoder", "decoder") for key in sizes}
    config = transformers.BartConfig(vocab_size=VOCABULARY, d_model=8, init_std=0.5, **sizes)
    return transformers.BartForConditionalGeneration(config)


def texts(*, per_token):
    """Random texts. Some token labels do not count, and none of the first text's does."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(VOCABULARY, (N, LENGTH), generator=generator)
    labels = torch.randint(3, (N, LENGTH) if per_token else (N,), generator=generator)
    if per_token:
        labels[torch.rand(N, LENGTH, generator=generator) < 0.3] = -100
        labels[0] = -100
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


class NoForward(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        trained = [param for param in self.parameters() if param.requires_grad]
        return LangevinDynamics(trained, lr=0.01, beta=1e4)


class Keywords(NoForward):
    def forward(self, **batch):
        assert "labels" not in batch
        return self.model(**batch)


class WholeBatch(NoForward):
    def forward(self, batch):
        return self.model(batch.input_ids).logits


class NeedsLabels(NoForward):
    def forward(self, input_ids, labels):
        return self.model(input_ids, labels=labels)


class Leaks(NoForward):
    def forward(self, input_ids, labels):
        return self.model(input_ids).logits + F.one_hot(labels, 3)


class ShiftsByHand(NoForward):
    """Plain scores, label smoothing, and labels that are taken out of the batch."""

    shift = 1

    def forward(self, input_ids):
        return self.model(input_ids).logits

    def training_step(self, batch, batch_idx):
        labels = batch.pop("labels")[:, self.shift :]
        scores = self(**batch)[:, : -self.shift]
        return F.cross_entropy(scores.transpose(1, 2), labels, label_smoothing=0.2)


class ShiftsByTwo(ShiftsByHand):
    shift = 2


class IgnoresZeros(NoForward):
    def training_step(self, batch):
        scores = self.model(batch["input_ids"]).logits.transpose(1, 2)
        return F.cross_entropy(scores, batch["labels"].clamp_min(0), ignore_index=0)


class OwnHead(NoForward):
    def __init__(self, model):
        super().__init__(model)
        self.head = nn.Linear(3, 3)


class Tuples(NoForward):
    label_item = 1

    def forward(self, inputs):
        return self.model(inputs)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[self.label_item])


def fit(module, data, *callbacks, collate_fn=None):
    trainer = pl.Trainer(callbacks=list(callbacks), max_steps=1, accelerator="cpu", barebones=True)
    trainer.fit(module, DataLoader(data, batch_size=4, collate_fn=collate_fn))
    module.eval()


def encoded(examples):
    return transformers.BatchEncoding(default_collate(examples))


@pytest.mark.parametrize("kind", [NoForward, Keywords, WholeBatch, NeedsLabels])
def test_a_dict_batch_takes_the_0_1_loss(kind, caplog):
    torch.manual_seed(0)
    module, data = kind(bert("SequenceClassification")), texts(per_token=False)
    bound, certificate = LeaveOneOutBound(num_members=N), RiskCertificate(num_folds=2)
    with caplog.at_level(logging.INFO):
        fit(module, data, bound, certificate, collate_fn=encoded)
    wrong = [float(module.model(x["input_ids"][None]).logits.argmax() != x["labels"]) for x in data]
    members = bound.members()
    assert members["loss"].tolist() == [wrong[index] for index in members["member"]]
    assert float(certificate.compute()["certificate/train"]) == pytest.approx(sum(wrong) / N)
    assert "the true error of this model" in caplog.text
    assert "here means" not in caplog.text


def shares_of_wrong_tokens(model, data, offset):
    """Label t is held against the scores at position t + offset."""
    shares = []
    for example in data:
        scores = model(**default_collate([example])).logits[0]
        wrong = [
            int(scores[position + offset].argmax()) != label
            for position, label in enumerate(example["labels"].tolist())
            if label != -100 and position + offset >= 0
        ]
        shares.append(sum(wrong) / len(wrong) if wrong else 0.0)
    return shares


LANGUAGE_MODELS = {
    "causal": (lambda: NoForward(gpt()), -1),
    "causal, shifted by hand": (lambda: ShiftsByHand(gpt()), -1),
    "causal, after a prompt": (lambda: NoForward(prompted_gpt()), 1),
    "masked": (lambda: Keywords(bert("MaskedLM")), 0),
    "token classifier": (lambda: NeedsLabels(bert("TokenClassification")), 0),
    "encoder-decoder": (lambda: NoForward(bart()), 0),
}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_language_model_takes_the_share_of_wrong_tokens(name, caplog):
    torch.manual_seed(0)
    make, offset = LANGUAGE_MODELS[name]
    module, data = make(), texts(per_token=True)
    bound, certificate = LeaveOneOutBound(num_members=N), RiskCertificate(num_folds=2)
    with caplog.at_level(logging.INFO):
        fit(module, data, bound, certificate)
    shares = shares_of_wrong_tokens(module.model, data, offset)
    assert shares != shares_of_wrong_tokens(module.model, data, offset - 1)
    members = bound.members()
    assert members["loss"].tolist() == [shares[index] for index in members["member"]]
    assert float(certificate.compute()["certificate/train"]) == pytest.approx(sum(shares) / N)
    assert "expected share of wrong tokens" in caplog.text
    assert "true error" not in caplog.text
    assert "here means an example's share of wrong tokens" in caplog.text


def test_the_shift_is_found_where_all_scores_are_equal():
    """With a head of zeros, either alignment reproduces the model's loss."""
    torch.manual_seed(0)
    module, data = NoForward(gpt()), texts(per_token=True)
    module.model.lm_head.weight = nn.Parameter(torch.zeros(VOCABULARY, 8))
    certificate = RiskCertificate(num_folds=2)
    fit(module, data, certificate)
    shares = shares_of_wrong_tokens(module.model, data, -1)
    assert float(certificate.compute()["certificate/train"]) == pytest.approx(sum(shares) / N)


def triples():
    torch.manual_seed(0)
    return TensorDataset(torch.randn(N, 4), torch.randint(3, (N,)), torch.arange(N) % 3)


class Augments(Tuples):
    def training_step(self, batch):
        return F.cross_entropy(self(batch[0] + torch.randn_like(batch[0])), batch[1])


@pytest.mark.parametrize("kind", [Tuples, Augments])
def test_items_after_the_labels_are_left_out(kind):
    data, module, certificate = triples(), kind(nn.Linear(4, 3)), RiskCertificate(num_folds=2)
    fit(module, data, certificate)
    inputs, labels, _ = data.tensors
    error = (module(inputs).argmax(1) != labels).double().mean()
    assert float(certificate.compute()["certificate/train"]) == pytest.approx(float(error))


def labels_last():
    module = Tuples(nn.Linear(4, 3))
    module.label_item = 2
    return module, triples()


def classifier(kind, data=None):
    return kind(bert("SequenceClassification")), data or texts(per_token=False)


class Renames(NoForward):
    """The model would take the key "mask" among its ``**kwargs``, and ignore it."""

    def training_step(self, batch):
        return self.model(batch["input_ids"], batch["mask"], labels=batch["labels"]).loss


class LeavesOut(NoForward):
    def training_step(self, batch):
        return self.model(batch["input_ids"], labels=batch["labels"]).loss


class Preprocesses(Tuples):
    def training_step(self, batch):
        return F.cross_entropy(self(batch[0] / 255), batch[1])


class NeedsGradients(Tuples):
    def training_step(self, batch):
        loss = super().training_step(batch)
        (slope,) = torch.autograd.grad(loss, self.model.weight, create_graph=True)
        return loss + slope.norm()


class NoTeacher(NoForward):
    def forward(self, input_ids):
        return self.model(input_ids)


class Stars(NoForward):
    def training_step(self, batch):
        return self.model(batch["input_ids"], labels=batch["labels"] - 1).loss


def texts_with(key, value):
    return [{**text, key: value(text)} for text in texts(per_token=False)]


def odd_tokens(text):
    return text["input_ids"] % 2


REFUSALS = {
    "a renamed mask": (lambda: classifier(Renames, texts_with("mask", odd_tokens)), "predictor"),
    "an unused key": (
        lambda: classifier(LeavesOut, texts_with("token_type_ids", odd_tokens)),
        "predictor",
    ),
    "preprocessing in the step": (lambda: (Preprocesses(nn.Linear(4, 3)), triples()), "predictor"),
    "no teacher forcing": (lambda: (NoTeacher(bart()), texts(per_token=True)), "predictor"),
    "a step that needs gradients": (lambda: (NeedsGradients(nn.Linear(4, 3)), triples()), "raised"),
    "classes from 1": (
        lambda: classifier(Stars, texts_with("labels", lambda text: text["labels"] + 1)),
        "label 3, but .* 0 to 2",
    ),
    "another shift": (lambda: (ShiftsByTwo(gpt()), texts(per_token=True)), "which label"),
    "other ignored labels": (lambda: (IgnoresZeros(gpt()), texts(per_token=True)), "which label"),
    "scores that use the labels": (lambda: classifier(Leaks), "change with them"),
    "a head outside the model": (lambda: classifier(OwnHead), "no `forward`"),
    "labels last": (labels_last, "item number 3"),
    "no labels": (
        lambda: classifier(Keywords, [{"input_ids": x["input_ids"]} for x in texts(per_token=0)]),
        r"keys \['input_ids'\]",
    ),
    "a forward for tensors": (
        lambda: (Tuples(nn.Linear(LENGTH, 3)), texts(per_token=False)),
        "could not call `forward`",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_is_unclear_is_refused_with_the_remedy(name):
    make, message = REFUSALS[name]
    with pytest.raises(ValueError, match=message) as refusal:
        fit(*make(), RiskCertificate(num_folds=2))
    assert "`loss=`" in str(refusal.value)
    assert "study" not in str(refusal.value)


def padded(examples):
    """Tokens are padded with 0. A label per token is the token itself."""
    tokens = nn.utils.rnn.pad_sequence([x["input_ids"] for x in examples], batch_first=True)
    if "labels" not in examples[0]:
        return {"input_ids": tokens, "labels": tokens.where(tokens > 0, -100)}
    return {"input_ids": tokens, "labels": torch.tensor([x["labels"] for x in examples])}


def truncated_texts(length):
    """All but two are as long as the limit, so that any few of them hold a longest one."""
    torch.manual_seed(0)
    lengths = [length] * (N - 2) + [length - 1, length - 2]
    return [{"input_ids": torch.randint(1, VOCABULARY, (length,))} for length in lengths]


def test_padding_without_a_mask_is_refused_although_few_texts_are_short():
    data = [{**text, "labels": 0} for text in truncated_texts(LENGTH)]
    module = NoForward(bert("SequenceClassification"))
    for param in module.parameters():
        nn.init.normal_(param)
    with pytest.raises(UnsupportedSetupError, match="rest of its batch"):
        fit(module, data, RiskCertificate(num_folds=2), collate_fn=padded)


class RoundsWithPadding(nn.Module):
    """Scores in bfloat16 with a near tie, which the padded length decides, as a kernel's may."""

    def __init__(self, *, per_token):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(()))
        self.per_token = per_token

    def forward(self, tokens):
        scores = torch.ones(*tokens.shape, VOCABULARY)
        scores[:, 0, tokens[0, 0]] += 2**-7 if tokens.shape[1] % 2 else -(2**-7)
        scores = (scores + 0 * self.bias).bfloat16()
        return scores if self.per_token else scores[:, 0]


class OnTokens(NoForward):
    def forward(self, input_ids):
        return self.model(input_ids)

    def training_step(self, batch):
        scores = self(batch["input_ids"]).float()
        return F.cross_entropy(scores.movedim(-1, 1), batch["labels"])


@pytest.mark.parametrize("per_token", [False, True])
def test_a_tie_that_half_precision_flips_is_not_taken_for_dependence_on_the_batch(per_token):
    data = truncated_texts(31)[:-1]
    if not per_token:
        data = [{**text, "labels": int(text["input_ids"][0])} for text in data]
    certificate = RiskCertificate(num_folds=2)
    fit(OnTokens(RoundsWithPadding(per_token=per_token)), data, certificate, collate_fn=padded)
    assert 0 < certificate.compute()["certificate/train"] <= 1
