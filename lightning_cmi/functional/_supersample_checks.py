"""Checks the masks, losses and predictions from which the supersample bounds are estimated.

``supersample_bounds``, its metric and the studies share these checks. Each raises a ValueError for
input on which an estimate would be wrong. A mask says which of a pair's two examples a run was
trained on, and k2 is the number of runs on each supersample.
"""

import torch
from torch import Tensor

from lightning_cmi._base.tensors import off_mps

#: With fewer runs per supersample, the estimated information can put a bound below the gap.
MIN_RUNS = 5
#: The most values that a loss may take: steps of 0.05. Information is estimated by counting, which
#: needs values that recur.
MAX_LEVELS = 21
#: The losses of one pair in the fewest runs. From so many on, some of a discrete loss should recur.
_MIN_LOSSES_TO_RECUR = 2 * MIN_RUNS
#: Losses are searched for new levels in pieces of this size, which limits the memory that it takes.
_PIECE_SIZE = 2**16


def check_runs(k2: int) -> None:
    """Refuse too few runs per supersample."""
    if k2 < MIN_RUNS:
        raise ValueError(
            f"k2 = {k2} runs per supersample are too few: with fewer than {MIN_RUNS}, the "
            "estimated information can put a bound below the gap. Use 30 or more if you can."
        )


def check_lam(lam: float | None, levels: Tensor | None = None) -> None:
    """Refuse a λ, or a loss with these ``levels``, without a variance and a sharpness bound."""
    if lam is None:
        return
    if not 0 < lam <= 1:
        raise ValueError(f"`lam` must lie in (0, 1], but is {lam}.")
    if levels is not None and not is_binary(levels):
        raise ValueError(
            "The variance and sharpness bounds hold for the 0-1 loss only. Leave `lam` out."
        )


def is_binary(values: Tensor) -> bool:
    """Whether every value is 0 or 1."""
    return bool(((values == 0) | (values == 1)).all())


def check_shapes(masks: Tensor, losses: Tensor, predictions: Tensor | None) -> None:
    """Demand two losses, and two predictions if any, for each entry of ``masks``."""
    expected = (*masks.shape, 2)
    for name, values in (("losses", losses), ("predictions", predictions)):
        if values is not None and values.shape != expected:
            raise ValueError(
                f"`{name}` must have the shape of `masks` and then 2, that is {expected}, "
                f"but has shape {tuple(values.shape)}."
            )


def as_mask(masks: Tensor) -> Tensor:
    """Return ``masks`` as integers, checked to be 0 or 1."""
    if not is_binary(masks):
        invalid = masks[(masks != 0) & (masks != 1)]
        raise ValueError(
            "A mask must be 0 or 1, the column that was trained on, but one is "
            f"{invalid[0].item()}."
        )
    return masks.long()


def as_labels(values: Tensor, source: str = "`predictions`", remedy: str = "") -> Tensor:
    """Return class labels as integers, checked to be whole numbers.

    The error message calls the values ``source``, and ends with ``remedy``.
    """
    if values.is_floating_point() and not (values.frac() == 0).all():
        raise ValueError(
            f"{source} must be class labels (whole numbers), not scores or probabilities.{remedy}"
        )
    return values.long()


def loss_levels(losses: Tensor) -> Tensor:
    """Return the distinct values of a discrete loss in [0, 1], sorted, as (levels,) in float64."""
    levels = losses.new_empty(0)
    for piece in losses.reshape(-1).split(_PIECE_SIZE):
        is_known = (piece[:, None] == levels).any(1)  # far cheaper than sorting each piece
        if not is_known.all():
            levels = torch.cat([levels, piece]).unique()
        _check_levels(levels, losses.numel())
    return levels.double()


def _check_levels(levels: Tensor, num_losses: int) -> None:
    """Refuse levels that lie outside [0, 1], or that are those of a continuous loss."""
    is_in_range = (levels >= 0) & (levels <= 1)  # and so not NaN
    if not is_in_range.all():
        raise ValueError(
            f"Losses must lie in [0, 1], but one is {levels[~is_in_range][-1].item():g}. Use the "
            "0-1 loss, or rescale."
        )
    # A continuous loss hardly ever repeats a value. That shows even in an input that is too small
    # to reach the limit.
    never_recurs = len(levels) == num_losses and num_losses >= _MIN_LOSSES_TO_RECUR
    if len(levels) > MAX_LEVELS or never_recurs:
        raise ValueError(
            f"Losses must be discrete, with at most {MAX_LEVELS} values that recur, but take at "
            f"least {len(levels)}. Use the 0-1 loss, or round to a few levels: "
            "`(loss * 4).round() / 4`."
        )


def not_determined() -> ValueError:
    """Make the error for a loss that the predicted label does not determine."""
    return ValueError(
        "An example has two different losses for the same predicted label, so `f_cmi` would not "
        "bound the gap. Leave the predictions out, or use a loss that depends only on the "
        "predicted and the true label."
    )


def as_tensors(
    masks: object, losses: object, predictions: object
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Convert tensors, arrays or nested lists to tensors, on a device that has float64."""
    return (
        _as_tensor(masks),
        _as_tensor(losses),
        None if predictions is None else _as_tensor(predictions),
    )


def _as_tensor(values: object) -> Tensor:
    return torch.as_tensor(off_mps(values)).detach()
