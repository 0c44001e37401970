import hashlib
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch

from examples.datasets import _download, _read, load
from tests.helpers.idx import write_idx

IMAGES = np.random.default_rng(0).integers(256, size=(6, 28, 28), dtype=np.uint8)
LABELS = np.array([3, 1, 4, 1, 5, 9])
IMAGE_FILE, LABEL_FILE = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def write_mnist(folder, suffix=""):
    for split, size in (("train", 6), ("t10k", 2)):
        write_idx(folder / f"{split}-images-idx3-ubyte{suffix}", IMAGES[:size])
        write_idx(folder / f"{split}-labels-idx1-ubyte{suffix}", LABELS[:size])


def write_cifar(folder):
    """Two images a batch. The label is the batch's number, and the channels are 10, 20 and 30."""
    folder.mkdir(parents=True, exist_ok=True)
    for label, name in enumerate(["test_batch", *(f"data_batch_{i}" for i in range(1, 6))]):
        (folder / f"{name}.bin").write_bytes(
            bytes([label] + [10] * 1024 + [20] * 1024 + [30] * 1024) * 2
        )


def pack_cifar(scratch, folder):
    write_cifar(scratch)
    with tarfile.open(folder / "cifar-10-binary.tar.gz", "w:gz") as tar:
        tar.add(scratch, "cifar-10-batches-bin")


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("name", "place"),
    [("mnist", "."), ("mnist", "MNIST/raw"), ("fashion-mnist", "FashionMNIST/raw")],
)
def test_idx_layouts(tmp_path, name, place, suffix):
    write_mnist(tmp_path / place, suffix)
    images, labels = load(name, tmp_path)
    torch.testing.assert_close(images, torch.from_numpy(IMAGES[:, None]))
    torch.testing.assert_close(labels, torch.tensor([3, 1, 4, 1, 5, 9]))
    assert load(name, str(tmp_path), train=False)[1].tolist() == [3, 1]


@pytest.mark.parametrize("place", [".", "cifar-10-batches-bin", None])
def test_cifar_layouts(tmp_path, place):
    if place is None:
        pack_cifar(tmp_path / "scratch", tmp_path)
    else:
        write_cifar(tmp_path / place)
    images, labels = load("cifar10", tmp_path)
    expected = torch.tensor([10, 20, 30], dtype=torch.uint8)[:, None, None].expand(10, 3, 32, 32)
    torch.testing.assert_close(images, expected)
    assert labels.tolist() == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert load("cifar10", tmp_path, train=False)[1].tolist() == [0, 0]


def cut(path, size):
    path.write_bytes(path.read_bytes()[:-size])


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (IMAGE_FILE, partial(cut, size=100), "truncated"),
        (IMAGE_FILE, lambda path: path.write_bytes(b"<html>Forbidden</html>"), "not a"),
        (IMAGE_FILE, lambda path: path.write_bytes(b""), "not an IDX file"),
        (IMAGE_FILE, partial(write_idx, array=LABELS), "not an IDX file of images"),
        (IMAGE_FILE, partial(write_idx, array=IMAGES[:, :20]), r"not \(28, 28\)"),
        (LABEL_FILE, partial(write_idx, array=LABELS[:5]), "5 labels for the 6 images"),
        (LABEL_FILE, partial(write_idx, array=LABELS + 10), "label 19"),
    ],
)
def test_damaged_idx_files(tmp_path, suffix, file, damage, message):
    write_mnist(tmp_path, suffix)
    damage(tmp_path / (file + suffix))
    with pytest.raises(ValueError, match=f"{file}.*{message}"):
        load("mnist", tmp_path)


def test_one_set_is_not_taken_for_the_other(tmp_path, monkeypatch):
    write_mnist(tmp_path)
    monkeypatch.setitem(
        _read.CONTENTS, hashlib.md5((tmp_path / IMAGE_FILE).read_bytes()).hexdigest(), "mnist"
    )
    with pytest.raises(ValueError, match="belongs to mnist, not fashion-mnist"):
        load("fashion-mnist", tmp_path)


@pytest.mark.parametrize("size", [1, _read.CIFAR_RECORD])
def test_truncated_cifar(tmp_path, size):
    pack_cifar(tmp_path / "scratch", tmp_path)
    cut(tmp_path / "scratch/data_batch_3.bin", size)
    with pytest.raises(ValueError, match=r"data_batch_3\.bin is truncated"):
        load("cifar10", tmp_path / "scratch")
    cut(tmp_path / "cifar-10-binary.tar.gz", 200)
    with pytest.raises(ValueError, match=r"tar\.gz is truncated"):
        load("cifar10", tmp_path)


def test_missing_things(tmp_path):
    with pytest.raises(ValueError, match="Choose one of"):
        load("MNIST", tmp_path)
    with pytest.raises(FileNotFoundError, match="not a folder"):
        load("mnist", tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match=f"no {IMAGE_FILE}"):
        load("mnist", tmp_path)
    with pytest.raises(FileNotFoundError, match="pickles"):
        load("cifar10", tmp_path)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A folder with all three sets, which a loopback server offers in place of their real hosts."""
    folder = tmp_path / "published"
    write_mnist(folder, ".gz")
    pack_cifar(tmp_path / "scratch", folder)
    monkeypatch.setenv("LIGHTNING_CMI_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        for name, files in list(_download.CHECKSUMS.items()):
            sums = {
                file: "md5:" + hashlib.md5((folder / file).read_bytes()).hexdigest()
                for file in files
            }
            monkeypatch.setitem(_download.CHECKSUMS, name, sums)
            monkeypatch.setitem(_download.URLS, name, f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder
        server.shutdown()


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist", "cifar10"])
def test_downloads_once(published, name):
    expected = load(name, published)
    torch.testing.assert_close(load(name), expected)
    torch.testing.assert_close(load(name, train=False), load(name, published, train=False))
    for file in published.iterdir():
        file.unlink()
    torch.testing.assert_close(load(name), expected)


def test_a_damaged_cache_is_repaired(published, tmp_path):
    expected = load("mnist")
    cut(tmp_path / f"cache/mnist/{IMAGE_FILE}.gz", 10)
    torch.testing.assert_close(load("mnist"), expected)


@pytest.mark.parametrize(
    ("damage", "message"), [(partial(cut, size=10), "MD5"), (lambda path: path.unlink(), "404")]
)
def test_a_bad_download_is_refused_and_not_kept(published, tmp_path, damage, message):
    damage(published / f"{IMAGE_FILE}.gz")
    with pytest.raises(OSError, match=f"Could not download .*{IMAGE_FILE}.*{message}"):
        load("mnist")
    assert not list(tmp_path.glob("cache/mnist/*"))
