"""The supersample bounds as a metric that is given one run at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_cmi._base.arguments import count_setting
from lightning_cmi.functional import _supersample_checks as checks
from lightning_cmi.functional._supersample_counts import (
    TOLERANCE,
    count_both,
    information_sums,
    loss_sums,
    training_loss,
)
from lightning_cmi.functional._supersample_formulas import bounds_by_supersample

MAX_CELLS = 2**27


class SupersampleBounds(Metric):
    """The bounds of :func:`~lightning_cmi.functional.supersample_bounds`, from runs that arrive one at a time.

    The state is a table of counts for each pair, so it does not grow with k2. Metrics that saw different runs combine
    with ``merge_state``, or across processes like any other metric.

    Args:
        k1: The number of supersamples.
        n: The number of pairs in each.
        levels: The values that the loss can take.
        num_classes: Give it, and predictions to ``update``, to get ``f_cmi``. Each pair then keeps
            ``2 * num_classes**2`` more counts.
        lam: λ in (0, 1], to get the variance and sharpness bounds.

    Example:
        >>> metric = SupersampleBounds(k1=1, n=1)
        >>> for mask in [0, 1, 0, 1, 0, 1]:
        ...     metric.update(0, torch.tensor([mask]), torch.tensor([[mask, 1 - mask]]))
        >>> round(metric.compute()["ld_cmi"].item(), 4)
        1.1774
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False

    loss_counts: Tensor
    label_counts: Tensor
    label_levels: Tensor
    squared_run_loss: Tensor

    def __init__(
        self,
        k1: int,
        n: int,
        *,
        levels: Sequence[float] = (0, 1),
        num_classes: int | None = None,
        lam: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.k1, self.n = count_setting("k1", k1), count_setting("n", n)
        self.num_classes = 0 if num_classes is None else count_setting("num_classes", num_classes)
        # Twice over, because values that never recur would be taken for a continuous loss.
        values = checks.loss_levels(torch.as_tensor(levels, dtype=torch.float64).repeat(2))
        checks.check_lam(lam, values)
        self.levels, self.lam = values.tolist(), lam
        size, classes = len(values), self.num_classes
        if (cells := 2 * self.k1 * self.n * (size**2 + classes**2)) > MAX_CELLS:
            raise ValueError(
                f"The tables would hold {cells:,} counts. Leave `num_classes` out, which costs only `f_cmi`, "
                "or keep the runs and call functional.supersample_bounds."
            )
        for name, shape in (
            ("loss_counts", (self.k1, self.n, 2, size, size)),  # by mask and the two losses
            ("label_counts", (self.k1, self.n, 2, classes, classes)),  # by mask and the two labels
            (
                "label_levels",
                (self.k1, self.n, 2, classes, size),
            ),  # by column, its label and its loss
        ):
            self.add_state(name, torch.zeros(shape, dtype=torch.int32), dist_reduce_fx="sum")
        # Squared numbers of errors: whole numbers add up to the same in any order.
        self.add_state(
            "squared_run_loss", torch.zeros(self.k1, dtype=torch.int64), dist_reduce_fx="sum"
        )

    def update(
        self, supersample: int, mask: Tensor, losses: Tensor, predictions: Tensor | None = None
    ) -> None:
        """Add one run on the given supersample (0 to k1 - 1): its mask (n,), losses (n, 2) and predictions (n, 2)."""
        mask, losses, predictions = checks.as_tensors(mask, losses, predictions)
        if not 0 <= supersample < self.k1:
            raise ValueError(
                f"`supersample` must be from 0 to {self.k1 - 1}, but is {supersample}."
            )
        if mask.shape != (self.n,):
            raise ValueError(
                f"`mask` must have shape ({self.n},), but has shape {tuple(mask.shape)}."
            )
        checks.check_shapes(mask, losses, predictions)
        mask = checks.as_mask(mask).to(self.device)
        distance, level = (
            (losses.to(self.device).double()[..., None] - self._levels()).abs().min(-1)
        )
        if not (known := distance <= TOLERANCE).all():
            raise ValueError(
                f"Losses must be among the `levels` {self.levels}, but one is {losses[~known.cpu()][0].item():g}."
            )
        if (predictions is None) != (self.num_classes == 0):
            raise ValueError("Give both `num_classes` and `predictions`, or neither.")
        if predictions is not None:
            labels = checks.as_labels(predictions).to(self.device)
            if labels.min() < 0 or labels.max() >= self.num_classes:
                raise ValueError(
                    f"`predictions` must be from 0 to {self.num_classes - 1}, given `num_classes`."
                )
            self.label_counts[supersample] += count_both(
                mask[:, None], labels[:, None], self.num_classes
            )
            pairs, columns = (
                torch.arange(self.n, device=self.device)[:, None],
                torch.arange(2, device=self.device),
            )
            self.label_levels[supersample, pairs, columns, labels, level] += 1
        self.loss_counts[supersample] += count_both(mask[:, None], level[:, None], len(self.levels))
        self.squared_run_loss[supersample] += (
            training_loss(mask, self._levels()[level]).sum().long().square()
        )

    def compute(self) -> dict[str, Tensor]:
        """Return each bound that applies. Every supersample needs at least 5 runs."""
        runs = self.loss_counts[:, 0].sum((1, 2, 3))
        checks.check_runs(int(runs.min()))
        if ((self.label_levels > 0).sum(-1) > 1).any():
            raise checks.not_determined()
        levels = self._levels()
        labels = self.label_counts.flatten(-2) if self.num_classes else None
        sums = {
            **loss_sums(self.loss_counts, levels),
            **information_sums(self.loss_counts, levels, labels),
        }
        means = {name: value / self.n for name, value in sums.items()}
        means["squared_run_loss"] = self.squared_run_loss.double() / runs / self.n**2
        return {
            name: values.mean()
            for name, values in bounds_by_supersample(means, levels, self.lam).items()
        }

    def forward(self, *args: Any, **kwargs: Any) -> None:
        """The same as ``update``: one run has no bounds of its own to return."""
        self.update(*args, **kwargs)

    def merge_state(self, incoming_state: "dict[str, Any] | Metric") -> None:
        """Add the runs of another metric with the same settings."""
        if isinstance(incoming_state, SupersampleBounds):
            for name in ("k1", "n", "levels", "num_classes"):
                if (ours := getattr(self, name)) != (theirs := getattr(incoming_state, name)):
                    raise ValueError(
                        f"Cannot merge metrics that differ in `{name}`: {ours} and {theirs}."
                    )
        super().merge_state(incoming_state)
        self._computed = None  # torchmetrics would return the value from before the merge

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> Any:
        """Follow a model to its device, except to MPS, since the bounds need float64."""
        target = fn(torch.zeros((), dtype=torch.float32, device=self.device))
        return self if target.is_mps else super()._apply(fn, exclude_state)

    def _levels(self) -> Tensor:
        return torch.tensor(self.levels, dtype=torch.float64, device=self.device)
