"""MNIST, Fashion-MNIST and CIFAR-10 as tensors, for the other examples.

`load` finds the files in a folder, or has `_download` fetch them, and `_read` decodes them.
"""

from pathlib import Path

import torch

from examples.datasets._download import download
from examples.datasets._read import read_cifar10, read_idx_set

__all__ = ["load"]

NAMES = ("mnist", "fashion-mnist", "cifar10")


def load(
    name: str,
    folder: str | Path | None = None,
    train: bool = True,  # noqa: FBT001, FBT002 (released as a positional parameter)
) -> tuple[torch.Tensor, torch.Tensor]:
    """Read one split of a data set.

    Args:
        name: ``"mnist"``, ``"fashion-mnist"`` or ``"cifar10"``.
        folder: Where the files are; it is only read. IDX files may be gzipped or not, in the folder
            itself or in torchvision's subfolders. CIFAR-10 must be the binary version, unpacked or
            not. With ``None`` the files are downloaded once, checked against their published
            checksums and kept in the user's cache folder, or in ``$LIGHTNING_CMI_DATA`` if that is
            set.
        train: The training split, or else the test split.

    Returns:
        The images, as uint8 of shape (examples, channels, height, width), and the labels, as int64
            of shape (examples,).

    Raises:
        ValueError: If the name is unknown, or a file is damaged or belongs to another data set.
        OSError: If the files are not in the folder, or cannot be downloaded.
    """
    if name not in NAMES:
        raise ValueError(f"Unknown data set {name!r}. Choose one of {', '.join(NAMES)}.")
    root = download(name, train=train) if folder is None else Path(folder).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(
            f"{root} is not a folder. Name the folder that holds {name}, or none to download it."
        )
    if name == "cifar10":
        images, labels = read_cifar10(root, train=train)
    else:
        images, labels = read_idx_set(name, root, train=train)
    return torch.tensor(images), torch.tensor(labels, dtype=torch.int64)
