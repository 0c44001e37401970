"""Finds and decodes the files of the data sets for `load`, in the IDX or the CIFAR format."""

import gzip
import hashlib
import math
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np

#: Where in a user's folder the IDX files may lie, in the order of the search.
SUBFOLDERS = {
    "mnist": ("MNIST/raw", "mnist", "MNIST", "raw", "."),
    "fashion-mnist": ("FashionMNIST/raw", "fashion-mnist", "FashionMNIST", "raw", "."),
}

# MNIST and Fashion-MNIST share their file names and sizes, so only the contents tell them apart.
# These are MD5 sums of the unpacked files.
CONTENTS = {
    "6bbc9ace898e44ae57da46a324031adb": "mnist",
    "a25bea736e30d166cdddb491f175f624": "mnist",
    "2646ac647ad5339dbf082846283269ea": "mnist",
    "27ae3e4e09519cfbb04c329615203637": "mnist",
    "f4a8712d7a061bf5bd6d2ca38dc4d50a": "fashion-mnist",
    "9018921c3c673c538a1fc5bad174d6f9": "fashion-mnist",
    "8181f5470baa50b63fa0f6fddb340f0a": "fashion-mnist",
    "15d484375f8d13e6eb1aabb0c3f46965": "fashion-mnist",
}

#: The bytes of one CIFAR-10 example: its label, and then its pixels.
CIFAR_RECORD = 1 + 3 * 32 * 32
#: What a truncated or damaged archive raises.
UNPACKING_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError)


def read_idx_set(name: str, root: Path, *, train: bool) -> tuple[np.ndarray, np.ndarray]:
    """One split of MNIST or Fashion-MNIST: images (examples, 1, 28, 28), labels (examples,)."""
    split = "train" if train else "t10k"
    image_file = _find_idx(name, root, f"{split}-images", "idx3-ubyte")
    label_file = _find_idx(name, root, f"{split}-labels", "idx1-ubyte")
    images = _read_idx(name, image_file, dimensions=3)
    labels = _read_idx(name, label_file, dimensions=1)
    if images.shape[1:] != (28, 28):
        raise _damaged(image_file, f"holds images of size {images.shape[1:]}, not (28, 28)")
    if len(images) != len(labels):
        raise _damaged(
            label_file,
            f"holds {len(labels)} labels for the {len(images)} images of {image_file.name}",
        )
    _check_labels(labels, label_file)
    return images[:, None], labels


def _find_idx(name: str, root: Path, stem: str, kind: str) -> Path:
    """The path of an IDX file, in any of the usual subfolders and under any usual name."""
    for subfolder in SUBFOLDERS[name]:
        # Some unpacking tools restore the name with a dot that the original archives carry inside.
        for file in (f"{stem}-{kind}", f"{stem}-{kind}.gz", f"{stem}.{kind}"):
            if (path := root / subfolder / file).is_file():
                return path
    subfolders = ", ".join(subfolder for subfolder in SUBFOLDERS[name] if subfolder != ".")
    raise FileNotFoundError(
        f"Found no {stem}-{kind} or {stem}-{kind}.gz in {root} or its subfolders {subfolders}. "
        f"Name the folder that holds {name}, or none to download it."
    )


def _read_idx(name: str, path: Path, dimensions: int) -> np.ndarray:
    """The array in an IDX file, which must have this many axes and belong to the set ``name``."""
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except UNPACKING_ERRORS as error:
        raise _damaged(path, f"is truncated or not a gzip file ({error})") from error
    # The header is two zeros, the code for unsigned bytes, the number of axes and their lengths.
    start = 4 + 4 * dimensions
    if len(data) < start or data[:4] != bytes([0, 0, 8, dimensions]):
        raise _damaged(path, f"is not an IDX file of {'images' if dimensions == 3 else 'labels'}")
    shape = struct.unpack(f">{dimensions}I", data[4:start])
    if len(data) - start != math.prod(shape):
        raise _damaged(
            path,
            f"is truncated or damaged: it has {len(data) - start} of {math.prod(shape)} data bytes",
        )
    checksum = hashlib.md5(data, usedforsecurity=False).hexdigest()
    owner = CONTENTS.get(checksum, name)
    if owner != name:
        raise ValueError(
            f"{path} belongs to {owner}, not {name}. Name the folder that holds {name}."
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def read_cifar10(root: Path, *, train: bool) -> tuple[np.ndarray, np.ndarray]:
    """One split of CIFAR-10's binary version: images (examples, 3, 32, 32), labels (examples,)."""
    files = [f"data_batch_{i}.bin" for i in range(1, 6)] if train else ["test_batch.bin"]
    batches = _cifar_batches(root, files)
    full_length = max(len(data) for data in batches.values())
    tables = []
    for path, data in batches.items():
        has_whole_records = len(data) > 0 and len(data) % CIFAR_RECORD == 0
        if not has_whole_records or len(data) < full_length:
            raise _damaged(path, f"is truncated or not a CIFAR-10 batch: it has {len(data)} bytes")
        table = np.frombuffer(data, np.uint8).reshape(-1, CIFAR_RECORD)
        _check_labels(table[:, 0], path)
        tables.append(table)
    records = np.concatenate(tables)
    return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]


def _cifar_batches(root: Path, files: list[str]) -> dict[Path, bytes]:
    """The bytes of these files, from an unpacked folder or else from the archive."""
    for parent in (root, root / "cifar10"):
        for folder in (parent, parent / "cifar-10-batches-bin"):
            if (folder / files[0]).is_file():
                return {folder / file: (folder / file).read_bytes() for file in files}
        if (archive := parent / "cifar-10-binary.tar.gz").is_file():
            return _unpack(archive, files)
    raise FileNotFoundError(
        f"Found no {files[0]}, cifar-10-batches-bin or cifar-10-binary.tar.gz in {root}. "
        "The Python version (cifar-10-batches-py, which torchvision downloads) consists of pickles "
        "and is not read. Name a folder that holds the binary version, or none to download it."
    )


def _unpack(archive: Path, files: list[str]) -> dict[Path, bytes]:
    """The bytes of these files in the archive. Nothing is written to the disk."""
    found = {}
    try:
        with tarfile.open(archive, "r:gz") as tar:
            for member in tar:
                file = Path(member.name).name
                if file not in files:
                    continue
                stream = tar.extractfile(member)
                if stream is not None:  # None for a folder
                    found[file] = stream.read()
    except UNPACKING_ERRORS as error:
        raise _damaged(archive, f"is truncated or not a gzipped tar file ({error})") from error
    if missing := [file for file in files if file not in found]:
        raise _damaged(archive, f"lacks {', '.join(missing)}")
    return {archive / file: found[file] for file in files}


def _check_labels(labels: np.ndarray, path: Path) -> None:
    if (largest := labels.max(initial=0)) > 9:
        raise _damaged(path, f"holds the label {largest}, but the classes are 0 to 9")


def _damaged(path: Path, problem: str) -> ValueError:
    """The error for a file with this problem."""
    return ValueError(
        f"{path} {problem}. Replace the file, or name no folder to download a fresh copy."
    )
