"""Replacing BatchNorm, which mixes a batch's examples and keeps statistics that get no noise."""

from typing import TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_Module = TypeVar("_Module", bound=nn.Module)


def replace_batch_norm(module: _Module) -> _Module:
    """Put a GroupNorm in the place of every BatchNorm inside ``module``, and return ``module``.

    Each keeps its layer's weight and bias, and has up to 32 groups of at least 8 channels. The running statistics are
    dropped, so this is for a model that trains from scratch. Freeze a pretrained one's BatchNorm instead.

    >>> replace_batch_norm(nn.Sequential(nn.BatchNorm2d(64)))[0].num_groups
    8
    """
    found = [
        (name, x)
        for name, x in module.named_modules(remove_duplicate=False)
        if isinstance(x, _BatchNorm)
    ]
    for name, layer in found:
        if not name or type(layer) not in _PLAIN:  # a subclass may also apply an activation
            raise ValueError(
                f"`{name or 'module'}` is a {type(layer).__name__}, which cannot be replaced here. Build the model "
                "with `nn.GroupNorm` in its place."
            )
    for name, layer in found:
        channels = layer.num_features
        groups = max(
            count for count in range(1, min(max(channels // 8, 1), 32) + 1) if channels % count == 0
        )
        norm = nn.GroupNorm(groups, channels, layer.eps, layer.affine).train(layer.training)
        norm.weight, norm.bias = layer.weight, layer.bias
        module.set_submodule(name, norm)
    return module
