"""Cheap guesses about an example: how long it is, and whether the loss is likely to ignore it.

The engine calls these at every measured step, to choose the rows of a batch that its checks look
at. They never wait for a device. A wrong guess changes no logged value: it makes a check see less,
which that check then reports.
"""

from typing import Any

import numpy as np
from torch import Tensor

from lightning_cmi._data.contents import raw_leaves


def example_length(example: Any) -> int:
    """Count the values and characters in an example. A batch is padded to its longest example."""
    total = 0
    for leaf in raw_leaves(example, slots=False):
        if isinstance(leaf, Tensor):
            total += leaf.numel()
        elif isinstance(leaf, np.ndarray):
            total += leaf.size
        elif isinstance(leaf, (str, bytes, list)):
            total += len(leaf)
    return total


def has_text(example: Any) -> bool:
    """Whether an example holds a string, which the training step may tokenize and pad by itself."""
    return any(isinstance(leaf, str) for leaf in raw_leaves(example, slots=False))


def signs_of_being_ignored(example: Any) -> int:
    """Count the parts of an example that look like ignored labels, an empty mask or a 0 weight."""
    signs = 0
    for leaf in raw_leaves(example, slots=False):
        if isinstance(leaf, Tensor):
            if not _may_be_labels_or_mask(leaf):
                continue
            # The tensor is read here and in no helper: tests/helpers/reads.py, which counts
            # reads from the device, knows that this function reads only tensors on the host.
            tensor = leaf.detach().float() if leaf.is_floating_point() else leaf
            signs += _looks_ignored(tensor.numpy())
        elif isinstance(leaf, tuple):  # its numbers are unrelated, such as a label and a weight
            signs += sum(_looks_ignored(np.asarray(number)) for number in leaf)
        elif isinstance(leaf, (np.ndarray, np.generic, list, int, float)):
            signs += _looks_ignored(np.asarray(leaf))
    return signs


def _may_be_labels_or_mask(tensor: Tensor) -> bool:
    """Whether NumPy can read the tensor in place, and it is not a large input such as an image."""
    is_readable = tensor.is_cpu and not tensor.is_sparse and not tensor.is_complex()
    is_input = tensor.is_floating_point() and tensor.ndim > 1
    return is_readable and not is_input


def _looks_ignored(values: np.ndarray) -> bool:
    """Whether the values are all negative labels, such as -100, or all zero."""
    if values.dtype.kind not in "bif" or values.size == 0:
        return False
    is_integer = values.dtype.kind == "i"
    if is_integer and values.max() < 0:
        return True
    is_one_label = is_integer and values.ndim == 0  # for which 0 is a class like any other
    return not is_one_label and not values.any()
