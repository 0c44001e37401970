"""MNIST, Fashion-MNIST and CIFAR-10 as tensors, downloaded or read from a folder."""

from pathlib import Path

import torch

from examples.datasets._download import download
from examples.datasets._read import read_cifar10, read_idx_set

__all__ = ["load"]

NAMES = ("mnist", "fashion-mnist", "cifar10")


def load(
    name: str, folder: str | Path | None = None, train: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the images (uint8, N×C×H×W) and labels (int64, N) of one split.

    Args:
        name: ``"mnist"``, ``"fashion-mnist"`` or ``"cifar10"``.
        folder: Where the files are; it is only read. IDX files may be gzipped or not, in the folder itself or in
            torchvision's subfolders. CIFAR-10 must be the binary version, unpacked or not. With ``None`` the files are
            downloaded once, checked against their published checksums and kept in the user's cache folder, or in
            ``$LIGHTNING_CMI_DATA`` if that is set.
        train: The training split, or else the test split.
    """
    if name not in NAMES:
        raise ValueError(f"Unknown data set {name!r}. Choose one of {', '.join(NAMES)}.")
    root = download(name, train) if folder is None else Path(folder).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(
            f"{root} is not a folder. Name the folder that holds {name}, or none to download it."
        )
    images, labels = (
        read_cifar10(root, train) if name == "cifar10" else read_idx_set(name, root, train)
    )
    return torch.tensor(images), torch.tensor(labels, dtype=torch.int64)
