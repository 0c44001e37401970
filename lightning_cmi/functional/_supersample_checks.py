"""What the supersample bounds demand of their input."""

import torch
from torch import Tensor

from lightning_cmi._base.tensors import off_mps

MIN_RUNS = 5
MAX_LEVELS = 21


def check_runs(k2: int) -> None:
    """Refuse too few runs per supersample."""
    if k2 < MIN_RUNS:
        raise ValueError(
            f"k2 = {k2} runs per supersample are too few: with fewer than {MIN_RUNS}, the estimated information can "
            "put a bound below the gap. Use 30 or more if you can."
        )


def check_lam(lam: float | None, levels: Tensor | None = None) -> None:
    """Refuse a λ for which, or a loss for which, the variance and sharpness bounds are not defined."""
    if lam is not None and not 0 < lam <= 1:
        raise ValueError(f"`lam` must lie in (0, 1], but is {lam}.")
    if lam is not None and levels is not None and not is_binary(levels):
        raise ValueError(
            "The variance and sharpness bounds hold for the 0-1 loss only. Leave `lam` out."
        )


def is_binary(values: Tensor) -> bool:
    """Whether every value is 0 or 1."""
    return bool(((values == 0) | (values == 1)).all())


def check_shapes(masks: Tensor, losses: Tensor, predictions: Tensor | None) -> None:
    """Demand two losses, and two predictions if any, for each entry of ``masks``."""
    for name, values in (("losses", losses), ("predictions", predictions)):
        if values is not None and values.shape != (*masks.shape, 2):
            raise ValueError(
                f"`{name}` must have the shape of `masks` and then 2, that is {(*masks.shape, 2)}, "
                f"but has shape {tuple(values.shape)}."
            )


def as_mask(masks: Tensor) -> Tensor:
    """Return ``masks`` as integers."""
    if not is_binary(masks):
        value = masks[(masks != 0) & (masks != 1)][0].item()
        raise ValueError(
            f"A mask must be 0 or 1, the column that was trained on, but one is {value}."
        )
    return masks.long()


def as_labels(values: Tensor, source: str = "`predictions`", remedy: str = "") -> Tensor:
    """Return class labels as integers."""
    if values.is_floating_point() and not (values.frac() == 0).all():
        raise ValueError(
            f"{source} must be class labels (whole numbers), not scores or probabilities.{remedy}"
        )
    return values.long()


def loss_levels(losses: Tensor) -> Tensor:
    """Return the sorted distinct values of a discrete loss in [0, 1]."""
    levels = losses.new_empty(0)
    for row in losses.reshape(-1).split(2**16):
        if not (row[:, None] == levels).any(1).all():  # far cheaper than sorting each piece
            levels = torch.cat([levels, row]).unique()
        if (outside := levels[~((levels >= 0) & (levels <= 1))]).numel():
            raise ValueError(
                f"Losses must lie in [0, 1], but one is {outside[-1].item():g}. Use the 0-1 loss, or rescale."
            )
        # A continuous loss hardly ever repeats a value, which shows even in an input too small to reach the limit.
        if len(levels) > MAX_LEVELS or 2 * MIN_RUNS <= len(levels) == losses.numel():
            raise ValueError(
                f"Losses must be discrete, with at most {MAX_LEVELS} values that recur, but take at least "
                f"{len(levels)}. Use the 0-1 loss, or round to a few levels: `(loss * 4).round() / 4`."
            )
    return levels.double()


def not_determined() -> ValueError:
    """The error for a loss that the predicted label does not determine."""
    return ValueError(
        "An example has two different losses for the same predicted label, so `f_cmi` would not bound the gap. "
        "Leave the predictions out, or use a loss that depends only on the predicted and the true label."
    )


def as_tensors(
    masks: object, losses: object, predictions: object
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Accept tensors, arrays and nested lists alike."""
    return (
        torch.as_tensor(off_mps(masks)).detach(),
        torch.as_tensor(off_mps(losses)).detach(),
        None if predictions is None else torch.as_tensor(off_mps(predictions)).detach(),
    )
