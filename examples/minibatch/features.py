"""Fixed features, which map images of bytes (batch, 1, 28, 28) to vectors (batch, features).

Each is a function of one image alone, so none carries information about other examples. The
constants were chosen on 4,000 images that are never a member or a twin: see ``data.read_digits``.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# The spread of a straightened digit's ink, where the image spans -1 to 1.
_USUAL_X_STD = 0.25
_USUAL_Y_STD = 0.42
_LEAST_VARIANCE = 1e-6  # keeps a blank image from dividing by zero


def pixels(images: Tensor) -> Tensor:
    """The 784 pixels, in [0, 1]."""
    return images.flatten(1) / 255


def pooled(images: Tensor) -> Tensor:
    """196 means of 2×2 pixels, less the image's own mean, scaled to length 1."""
    small = F.avg_pool2d(images / 255, 2).flatten(1)
    return F.normalize(small - small.mean(1, keepdim=True))


def edges(images: Tensor) -> Tensor:
    """200 strengths of edges, in 8 directions around 5×5 places, scaled to length 1."""
    sobel = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    kernels = torch.stack([sobel, sobel.T])[:, None]
    slopes = F.conv2d(_straighten(images / 255), kernels, padding=1)  # (batch, x and y, 28, 28)
    angles = torch.arange(8) * math.pi / 4
    directions = torch.stack([angles.cos(), angles.sin()], 1)  # (8, x and y)
    along = F.conv2d(slopes, directions[..., None, None])  # (batch, 8, 28, 28)
    # A slope counts towards the directions within 45° of its own.
    steepness = slopes.square().sum(1, keepdim=True).sqrt()
    strength = (along - steepness * math.cos(math.pi / 4)).relu()
    histogram = (_windows(reach=10) @ strength @ _windows(reach=6).T) ** 0.3  # (batch, 8, 5, 5)
    # What all digits share lengthens their gradients and tells no class from another, so some of it
    # is removed.
    histogram = histogram - histogram.mean(1, keepdim=True)
    histogram = histogram - 0.3 * histogram.mean((2, 3), keepdim=True)
    # The two sides of a stroke have opposite directions, so each supports the other.
    opposite = histogram.roll(4, 1)
    return F.normalize((histogram + 0.6 * opposite).flatten(1))


def _windows(reach: float) -> Tensor:
    """Five bell curves along an axis, (5, 28), centred up to ``reach`` pixels from the middle."""
    centres = torch.linspace(13.5 - reach, 13.5 + reach, 5)
    return torch.exp(-(((torch.arange(28) - centres[:, None]) / 1.8) ** 2) / 2)


def _straighten(images: Tensor) -> Tensor:
    """Centre each digit, remove its slant and even out its size, by the moments of its own ink."""
    place = torch.linspace(-1, 1, 28)  # each pixel's coordinate along an axis
    ink = F.normalize(images[:, 0], p=1, dim=(1, 2))  # (batch, y, x), a distribution over pixels
    column_ink = ink.sum(1)
    row_ink = ink.sum(2)

    # Each moment has the shape (batch,).
    x_mean = column_ink @ place
    y_mean = row_ink @ place
    y_variance = (row_ink @ place**2 - y_mean**2).clamp_min(_LEAST_VARIANCE)
    slant = (ink @ place @ place - x_mean * y_mean) / y_variance
    upright_x_variance = column_ink @ place**2 - x_mean**2 - slant**2 * y_variance
    height = y_variance.sqrt() / _USUAL_Y_STD
    own_width = upright_x_variance.clamp_min(_LEAST_VARIANCE).sqrt() / _USUAL_X_STD
    width = (own_width * height).sqrt()  # halfway between its own proportions and the usual ones

    entries = [width, slant * height, x_mean, torch.zeros_like(x_mean), height, y_mean]
    maps = torch.stack(entries, 1).view(-1, 2, 3)  # from a new pixel's place to its source
    grid = F.affine_grid(maps, list(images.shape), align_corners=True)
    return F.grid_sample(images, grid, align_corners=True)


FEATURES: dict[str, Callable[[Tensor], Tensor]] = {
    "pixels": pixels,
    "pooled": pooled,
    "edges": edges,
}
