"""Fixed features. Each is a function of one image alone, so none carries information about other examples.

The constants were chosen on 4,000 images that are never a member or a twin: see ``read_digits``.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def pixels(images: Tensor) -> Tensor:
    """The 784 pixels, in [0, 1]."""
    return images.flatten(1) / 255


def pooled(images: Tensor) -> Tensor:
    """196 means of 2×2 pixels, less the image's own mean, scaled to length 1."""
    small = F.avg_pool2d(images / 255, 2).flatten(1)
    return F.normalize(small - small.mean(1, keepdim=True))


def edges(images: Tensor) -> Tensor:
    """The strength of edges in 8 directions around 5×5 places of the straightened digit, scaled to length 1."""
    sobel = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    slopes = F.conv2d(_straighten(images / 255), torch.stack([sobel, sobel.T])[:, None], padding=1)
    angles = torch.arange(8) * math.pi / 4
    along = F.conv2d(slopes, torch.stack([angles.cos(), angles.sin()], 1)[..., None, None])
    # A slope counts towards the directions within 45° of its own.
    strength = (along - slopes.square().sum(1, keepdim=True).sqrt() * math.cos(math.pi / 4)).relu()
    histogram = (_windows(reach=10) @ strength @ _windows(reach=6).T) ** 0.3
    # What all digits share lengthens their gradients and tells no class from another, so some of it is removed.
    histogram = histogram - histogram.mean(1, keepdim=True)
    histogram = histogram - 0.3 * histogram.mean((2, 3), keepdim=True)
    # The two sides of a stroke have opposite directions, so each supports the other.
    return F.normalize((histogram + 0.6 * histogram.roll(4, 1)).flatten(1))


def _windows(reach: float) -> Tensor:
    """Five bell curves along one axis, with centres up to ``reach`` pixels from the middle."""
    centres = torch.linspace(13.5 - reach, 13.5 + reach, 5)
    return torch.exp(-(((torch.arange(28) - centres[:, None]) / 1.8) ** 2) / 2)


def _straighten(images: Tensor) -> Tensor:
    """Centre each digit, remove its slant and even out its size, all by the moments of its own ink."""
    place, ink = torch.linspace(-1, 1, 28), F.normalize(images[:, 0], p=1, dim=(1, 2))
    x, y = ink.sum(1) @ place, ink.sum(2) @ place
    y_variance = (ink.sum(2) @ place**2 - y**2).clamp_min(1e-6)
    slant = (ink @ place @ place - x * y) / y_variance
    x_variance = (ink.sum(1) @ place**2 - x**2 - slant**2 * y_variance).clamp_min(1e-6)
    height = y_variance.sqrt() / 0.42
    width = (
        x_variance.sqrt() / 0.25 * height
    ).sqrt()  # halfway between its own proportions and the usual ones
    maps = torch.stack([width, slant * height, x, torch.zeros_like(x), height, y], 1).view(-1, 2, 3)
    return F.grid_sample(
        images, F.affine_grid(maps, list(images.shape), align_corners=True), align_corners=True
    )


FEATURES: dict[str, Callable[[Tensor], Tensor]] = {
    "pixels": pixels,
    "pooled": pooled,
    "edges": edges,
}
