import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from lightning_cmi._cli import SUBCOMMANDS, main
from lightning_cmi.study import read_report
from tests.helpers import toys
from tests.helpers.idx import write_idx


def study(tmp_path, text, *overrides):
    (tmp_path / "study.yaml").write_bytes(text.encode())
    main(
        [
            "study",
            str(tmp_path / "study.yaml"),
            f"--folder={tmp_path / 'study'}",
            "--max_workers=0",
            *overrides,
        ]
    )


def test_a_file_as_windows_saves_it_gives_what_python_gives(undisturbed, tmp_path, capsys):
    study(tmp_path, "\ufeff" + toys.YAML.replace("n: 12", "n: 1.2e1").replace("\n", "\r\n"))
    assert read_report(tmp_path / "study") == undisturbed[1]
    printed = capsys.readouterr()
    assert printed.out == f"{undisturbed[1]}\n"
    assert "10/10 [" in printed.err


def test_the_file_alone_is_enough(undisturbed, finished, tmp_path, capsys):
    (tmp_path / "study.yaml").write_text(f"{toys.YAML}folder: {finished}\nmax_workers: 0\n")
    main(["study", str(tmp_path / "study.yaml")])
    assert capsys.readouterr().out == f"{undisturbed[1]}\n"


def test_functions_callbacks_and_overrides(tmp_path):
    scheduler = "{class_path: GradientAccumulationScheduler, init_args: {scheduling: {0: 2}}}"
    callback = f"  callbacks: [{scheduler}]\nloader:"
    text = toys.YAML.replace("loader:", callback) + "loss: tests.helpers.toys.wrong_label\n"
    study(tmp_path, text, "--k1=1", "--trainer.max_epochs=1", "--module.lr=0.5")
    settings = (tmp_path / "study/study.json").read_text()
    for part in (
        "GradientAccumulationScheduler",
        "wrong_label",
        '"trainer.max_epochs": 1',
        '"module.lr": 0.5',
    ):
        assert part in settings


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("k2: 5", "k2: 3", "k2 = 3"),
        ("k2: 5", "", "k2"),
        ("k2: 5", "k2: 1e9", "The limit is 100,000"),
        (toys.YAML, "\n", "is empty"),
        ("k2: 5", "k2: 5\nk3: 5", "k3"),
        ("n: 12", "n: 12, 24", "`n` is '12, 24'"),
        ("max_epochs", "max_epoch", "max_epoch"),
        ("toys.Net", "toys.Nett", "Nett"),
        ("lr:", "rate:", "rate"),
        ("k1: 2", "k1: 2\nloss: no.such", "import path"),
        ("k1: 2", "k1: [2", "line 8"),
    ],
)
def test_mistakes_in_the_file(tmp_path, old, new, message):
    with pytest.raises(SystemExit, match=f"(?s)^lightning-cmi: error: .*{message}"):
        study(tmp_path, toys.YAML.replace(old, new))


def test_report(undisturbed, tmp_path, capsys):
    outputs = [
        f"--csv={tmp_path / 'rows.csv'}",
        f"--figure={tmp_path / 'figure.png'}",
        "--against=n",
        "--lam=0.5",
    ]
    main(["report", str(undisturbed[0]), *outputs])
    assert "sharpness" in capsys.readouterr().out
    assert (
        (tmp_path / "rows.csv")
        .read_text()
        .startswith("n,epoch,final,k1,k2,key,value,low,high,floor")
    )
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("command", [[], *([name] for name in SUBCOMMANDS)])
def test_help_is_plain_ascii(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    assert capsys.readouterr().out.isascii()


def test_a_console_that_lacks_a_letter(finished, monkeypatch):
    (finished / "runs/n12-supersample1-run4.npz").write_bytes(b"")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    main(["report", str(finished.rename(finished.with_name("β")))])
    assert rb"\u03b2" in sys.stdout.buffer.getvalue()


def test_mnist_example(tmp_path):
    write_idx(
        tmp_path / "train-images-idx3-ubyte",
        np.random.default_rng(0).integers(256, size=(30, 28, 28)),
    )
    write_idx(tmp_path / "train-labels-idx1-ubyte", np.array([4, 9, 1] * 10))
    text = (Path(__file__).parents[2] / "examples/study/mnist.yaml").read_text()
    study(
        tmp_path,
        text,
        f"--dataset.folder={tmp_path}",
        "--n=10",
        "--k1=1",
        "--k2=5",
        "--trainer.max_epochs=1",
    )
    assert '"dataset.length": 20' in (tmp_path / "study/study.json").read_text()
    assert "f_cmi" in read_report(tmp_path / "study").final()


@pytest.fixture
def ascii_locale(monkeypatch):
    """There, Python cannot hand other letters to the operating system."""

    def in_ascii(real):
        def call(path, *args, **kwargs):
            str(path).encode("ascii")
            return real(path, *args, **kwargs)

        return call

    for name in ("access", "stat", "lstat"):
        monkeypatch.setattr(os, name, in_ascii(getattr(os, name)))


def test_an_accent_in_a_comment_under_an_ascii_locale(
    undisturbed, finished, tmp_path, ascii_locale
):
    text = "\ufeff# Étude\r\n" + toys.YAML.replace("k1: 2", "k1: 2  # répétitions")
    study(tmp_path, text, f"--folder={finished}")
    assert read_report(finished) == undisturbed[1]


def test_a_folder_that_the_locale_cannot_spell_gets_a_remedy(tmp_path, ascii_locale):
    (tmp_path / "study.yaml").write_bytes(
        f"{toys.YAML}folder: {tmp_path}/étude\nmax_workers: 0".encode()
    )
    with pytest.raises(SystemExit, match="PYTHONUTF8=1"):
        main(["study", str(tmp_path / "study.yaml")])


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_a_file_in_another_encoding_gets_a_remedy(tmp_path, encoding):
    (tmp_path / "study.yaml").write_bytes(f"# Étude\n{toys.YAML}".encode(encoding))
    with pytest.raises(SystemExit, match="Save it with the encoding UTF-8"):
        main(["study", str(tmp_path / "study.yaml")])
