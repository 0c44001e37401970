"""The public ``replace_batch_norm``, which users call on their model before they train it.

BatchNorm mixes the examples of a batch, and keeps statistics of the data that get no noise.
GroupNorm does neither.
"""

from typing import TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

#: The classes that are replaced. A subclass is not, since it may also apply an activation.
_REPLACEABLE = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
#: The usual number of groups for GroupNorm.
_MAX_GROUPS = 32
#: A narrow layer gets fewer groups, so that each has enough values for a mean and a variance.
_MIN_CHANNELS_PER_GROUP = 8

_Module = TypeVar("_Module", bound=nn.Module)


def replace_batch_norm(module: _Module) -> _Module:
    """Put a GroupNorm in the place of every BatchNorm inside a model.

    BatchNorm's running statistics carry the training data into the model without noise, which can
    break the bounds. :class:`~torch.nn.GroupNorm` keeps no statistics, and treats each example on
    its own. Call this function before you train.

    Each GroupNorm keeps its layer's weight and bias, and has up to 32 groups of at least 8
    channels. A narrower layer gets one group. The running statistics are dropped, so this is for a
    model that trains from scratch. Freeze the BatchNorm of a pretrained model instead.

    Args:
        module (torch.nn.Module): The model, which is changed in place.

    Returns:
        torch.nn.Module: ``module`` itself.

    Raises:
        ValueError: If ``module`` is itself a BatchNorm, or holds a subclass of one. No layer is
            replaced then.

    Example:
        >>> from torch import nn
        >>> from lightning_cmi import replace_batch_norm
        >>> model = replace_batch_norm(nn.Sequential(nn.BatchNorm2d(64)))
        >>> type(model[0]).__name__, model[0].num_groups
        ('GroupNorm', 8)
    """
    layers = {
        name: layer
        for name, layer in module.named_modules(remove_duplicate=False)
        if isinstance(layer, _BatchNorm)
    }
    for name, layer in layers.items():
        if layer is module or type(layer) not in _REPLACEABLE:
            raise ValueError(
                f"`{name or 'module'}` is a {type(layer).__name__}, which cannot be replaced here. "
                "Build the model with `nn.GroupNorm` in its place."
            )
    for name, layer in layers.items():
        module.set_submodule(name, _as_group_norm(layer))
    return module


def _as_group_norm(layer: _BatchNorm) -> nn.GroupNorm:
    """A GroupNorm with a layer's own parameters, and as many groups as the limits allow."""
    channels = layer.num_features
    most_groups = min(max(channels // _MIN_CHANNELS_PER_GROUP, 1), _MAX_GROUPS)
    groups = max(count for count in range(1, most_groups + 1) if channels % count == 0)
    norm = nn.GroupNorm(groups, channels, layer.eps, affine=layer.affine)
    norm.weight = layer.weight
    norm.bias = layer.bias
    return norm.train(mode=layer.training)
