"""The fine-tuning example, on a tiny random encoder and made-up texts."""

import hashlib
import random
import re
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
from safetensors.torch import load_model
from transformers import BertConfig, BertModel, BertTokenizer, DataCollatorWithPadding

from examples.finetune import __main__ as command
from examples.finetune import head, lora, texts
from examples.finetune.texts import Example

WORDS = {"objective": "abcdefgh", "subjective": "ijklmnop"}


def made_up(size):
    """Texts of several lengths, whose class shows in their words."""
    rng = random.Random(0)
    return [
        Example(" ".join(rng.choices(WORDS[label], k=rng.randint(6, 10))), label)
        for label in rng.choices(list(WORDS), k=size)
    ]


def write_subjectivity(folder, examples):
    folder.mkdir(exist_ok=True)
    for label, name in texts.FILES.items():
        lines = [f"{example.text} \n" for example in examples if example.label == label]
        (folder / name).write_text("".join(lines), encoding="utf-8")


def tiny():
    """An encoder, and its collator."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"".join(WORDS.values())]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    torch.manual_seed(0)
    encoder = BertModel(BertConfig(vocab_size=len(vocabulary), num_hidden_layers=3, **sizes))
    return encoder.eval(), DataCollatorWithPadding(tokenizer)


@pytest.fixture(autouse=True)
def _short_runs_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(head, "STEPS", 4)
    monkeypatch.setattr(head.Head, "num_steps", 4)
    monkeypatch.setattr(lora.HeadWithAdapters, "num_steps", 5)


@pytest.mark.parametrize("source", ["--folder=data", "--csv=data.csv"])
def test_it_learns_and_prints_a_certificate_that_pays_for_the_grid(source, tmp_path, capsys, said):
    encoder, collator = tiny()
    encoder.save_pretrained("model")
    collator.tokenizer.save_pretrained("model")
    write_subjectivity(tmp_path / "data", made_up(400))
    rows = [("text", "label"), *made_up(400)]
    (tmp_path / "data.csv").write_text("".join(f"{text},{label}\n" for text, label in rows))

    command.main([source, "--model=model", "--size=300", "--lr=6"])
    printed = capsys.readouterr().out
    certified, train, test = (
        float(re.search(rf"{label} error +(\S+)%", printed)[1])
        for label in ("Certified", "Training", "Measured test")
    )
    assert max(train, test) < certified < 40
    assert "(300 texts)" in printed
    assert "among 8,640 models" in said[-1]
    assert "layerwise engine" in said[0]

    train_texts, _, classes = command.read(command.parse([source, "--size=300"]))
    train_set = command.prepare(train_texts, classes, encoder, collator, keep_states=False)
    saved = head.Head(len(train_set[0]["features"]), 2, head.Settings(300, lr=6, noise=0.2))
    load_model(saved, re.search("certified weights in (.*)", printed)[1])
    (batch,) = saved.loader(train_set)
    error = (saved(batch).argmax(1) != batch["labels"]).double().mean()
    assert 100 * error == pytest.approx(train, abs=0.01)


def test_lora_trains_only_b_and_pays_for_both_grids(said):
    encoder, collator = tiny()
    train_set = command.prepare(made_up(64), list(WORDS), encoder, collator, keep_states=True)
    module = lora.HeadWithAdapters(encoder, collator, 2, head.Settings(64, lr=6, noise=0.2))
    before = {name: value.clone() for name, value in module.state_dict().items()}

    command.certify(module, train_set)
    changed = {name for name, value in module.state_dict().items() if not value.equal(before[name])}
    assert changed == {"centre", "linear.weight"} | {name for name in before if "lora_B" in name}
    assert "among 4,976,640 models" in said[-1]
    assert not any("replay" in message for message in said)

    # What is certified is the whole adapted encoder, on one text at a time.
    batch = next(iter(module.loader(train_set[:4])))
    for example, features in zip(train_set, module.features(batch), strict=False):
        output = encoder(torch.tensor([example["input_ids"]]), output_hidden_states=True)
        means = [states[0].mean(0) for states in output.hidden_states[-3:]]
        expected = torch.cat([mean / mean.norm() for mean in means]) / 3**0.5
        torch.testing.assert_close(features, expected)
        assert not torch.allclose(features, example["features"], atol=1e-4)


def test_the_first_step_takes_the_centre_to_the_mean_and_it_stays_there():
    features = torch.randn(400, 6, generator=torch.Generator().manual_seed(0)) / 4 + 0.3
    train_set = [{"features": row, "labels": int(row[0] > 0.3)} for row in features]
    torch.manual_seed(0)
    module = head.Head(6, 2, head.Settings(400, lr=6, noise=0.2))
    command.certify(module, train_set)
    noise = head.CENTRE_NOISE / 400**0.5
    torch.testing.assert_close(module.centre.detach(), features.mean(0), atol=4 * noise, rtol=0)


def test_the_settings_are_in_the_grid():
    options = command.parse([])
    chosen = {
        "layers": tuple(range(7 - head.NUM_LAYERS, 7)),
        "power": head.POWER,
        "lr": options.lr,
        "noise": options.noise,
        "folds": command.NUM_FOLDS,
        "adapted modules": lora.MODULES,
        "adapters' steps": lora.STEPS,
        "adapters' lr": lora.LR,
        "factor on the adapters' noise": lora.NOISE_FACTOR,
    }
    assert [name for name, value in chosen.items() if value not in lora.GRID[name]] == []
    with pytest.raises(SystemExit):
        command.parse(["--lr=40"])


def test_no_text_is_on_both_sides_and_the_rows_order_does_not_matter():
    examples = made_up(200)
    examples += [Example(text.upper(), label) for text, label in examples[:100]]
    train, test = texts.split(examples)
    assert len(train) == 270
    assert 0 < len(test) < 30
    assert not {text.lower() for text, _ in train} & {text.lower() for text, _ in test}
    assert texts.split(examples[::-1]) == (train, test)


@pytest.mark.parametrize("delimiter", ";\t")
def test_the_first_row_shows_the_delimiter(delimiter, tmp_path):
    (path := tmp_path / "data.csv").write_text("text|label\na, b, c|x\nd|y".replace("|", delimiter))
    assert texts.read_csv(path) == [("a, b, c", "x"), ("d", "y")]


def test_a_spreadsheets_csv(tmp_path):
    content = '\ufeffText,id,Label\r\n"So, ""good""\r\nreally",1,very good \r\n,,\r\ncafé,2,NA\r\n'
    (path := tmp_path / "data.csv").write_bytes(content.encode())
    assert texts.read_csv(path) == [('So, "good" really', "very good"), ("café", "NA")]
    assert [label for _, label in texts.read_csv(path, label_column="id")] == ["1", "2"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "one column named 'text'"),
        (b"text,class\na,x\n", r"one column named 'label', but its first row is \['text', 'class'"),
        (b"text,label,label\na,x,y\n", "one column named 'label'"),
        (b'text,label\n"a\nb",x\nc, \n', r"line 4 \(row 3 in a spreadsheet\), has an empty label"),
        (b"text,label\n,x\n", "line 2, has an empty text"),
        (b"text,label\na, b,x\n", "line 2, has 3 cells"),
        (b'label,text\nx,"a\ny,b\n', "line 2, is not valid CSV"),
        (b"text,label\na,x\ntext,label\n", "line 3, repeats"),
        (b"text,label\na,x\nb,x\n", "two or more"),
        (b"text,label\na,good\nb,Good\n", "'Good' and 'good'"),
        ("text,label\ncafé,x\n".encode("cp1252"), "not UTF-8"),
        ("text,label\na,x\n".encode("utf-16"), "not UTF-8"),
        ("text,label\na,x\n".encode("utf-16-le"), "not UTF-8"),
        (b"text,label\na,x\nb,y\n", "100 training texts are needed, but there are 2"),
        (b"text,label\n" + b"a,x\n" * 200 + b"b,x.\n", r"Only one text has the label 'x\.'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_csv_is_refused_before_the_model_is_loaded(content, message, tmp_path):
    (tmp_path / "data.csv").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        command.main(["--csv=data.csv", f"--model={tmp_path}"])


def test_a_missing_csv_is_named_with_its_folder(tmp_path):
    with pytest.raises(SystemExit, match=re.escape(f"Found no {tmp_path / 'data.csv'}")):
        command.main(["--csv=data.csv"])


@pytest.mark.parametrize(("mistakes", "shown"), [(12, "4.45%"), (27, "10.00%")])
def test_the_training_error_is_rounded_as_in_the_callbacks_table(mistakes, shown, capsys):
    module = head.Head(6, 2, head.Settings(270, lr=6, noise=0.2))
    values = {"certificate/risk": 0.3, "certificate/train": mistakes / 270}
    command.report(module, values, [{"features": torch.ones(6), "labels": 0}])
    assert f" {shown} (270 texts)" in capsys.readouterr().out


def test_a_folder_without_the_data_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"Found no plot\.tok"):
        texts.read_subjectivity(tmp_path)


def test_the_download_is_checked_and_kept(tmp_path, monkeypatch):
    examples = sorted(made_up(10), key=lambda example: example.label)
    write_subjectivity(tmp_path / "subjectivity", examples)
    with zipfile.ZipFile("served.zip", "w") as archive:
        for name in texts.FILES.values():
            archive.write(f"subjectivity/{name}")
    checksum = hashlib.md5((tmp_path / "served.zip").read_bytes()).hexdigest()
    monkeypatch.setenv("LIGHTNING_CMI_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(texts, "URL", f"http://127.0.0.1:{server.server_port}/served.zip")
        try:
            with pytest.raises(OSError, match=r"Could not download.*does not match"):
                texts.read_subjectivity(None)
            monkeypatch.setattr(texts, "CHECKSUM", f"md5:{checksum}")
            assert texts.read_subjectivity(None) == examples
        finally:
            server.shutdown()
    (tmp_path / "served.zip").unlink()
    assert texts.read_subjectivity(None) == examples
