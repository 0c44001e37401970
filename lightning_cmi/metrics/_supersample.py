"""The supersample bounds, as a metric that is given one trained run at a time.

It is for the user's own experiments, and no callback uses it. It keeps counts, and the formulas are
those of ``functional.supersample_bounds``.
"""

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

#: The most counts that the tables may hold. In int32 they take 512 MiB.
MAX_CELLS = 2**27


class SupersampleBounds(Metric):
    r"""Estimates bounds on the gap of any training method, from one finished run at a time.

    It gives the bounds of :func:`~lightning_cmi.functional.supersample_bounds`, which defines each
    one, without keeping the runs. A *supersample* is a table of :math:`n` pairs of examples. A run
    trains on one example of each pair, which a fair coin (the pair's *mask* :math:`U`) chooses, and
    then measures the loss of both. Each bound grows with how much the losses reveal of the masks.
    With :math:`\Delta L` the difference between a pair's two losses, ``ld_cmi`` for example is the
    mean over supersamples of

    .. math:: \frac{1}{n} \sum_{i=1}^{n} \sqrt{2 \, I(\Delta L_i; U_i)}

    The state is a table of counts for each pair, so it does not grow with the number of runs.
    Metrics that saw different runs combine with :meth:`merge_state`, or across processes like any
    other metric.

    Args:
        k1: The number of supersamples.
        n: The number of pairs in each, which is the size of a training set.
        levels: The values that the loss can take: at most 21, in [0, 1].
        num_classes: Give it, and predictions to ``update``, to get ``f_cmi``. Each pair then keeps
            ``2 * num_classes**2`` more counts.
        lam: :math:`\lambda` in (0, 1], to get the ``variance`` and ``sharpness`` bounds of the 0-1
            loss.
        **kwargs: Settings of :class:`torchmetrics.Metric`.

    Raises:
        ValueError: If the tables would hold more than 2²⁷ counts, if a run does not fit the
            settings, or if ``compute`` finds a supersample with fewer than 5 runs.

    Example:
        >>> import torch
        >>> from lightning_cmi.metrics import SupersampleBounds
        >>> metric = SupersampleBounds(k1=1, n=1)
        >>> for mask in [0, 1, 0, 1, 0, 1]:
        ...     metric.update(0, torch.tensor([mask]), torch.tensor([[mask, 1 - mask]]))
        >>> round(metric.compute()["ld_cmi"].item(), 4)
        1.1774
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False

    #: Runs, by the mask and the pair's two losses: (k1, n, 2, levels, levels).
    loss_counts: Tensor
    #: Runs, by the mask and the pair's two predicted labels: (k1, n, 2, classes, classes).
    label_counts: Tensor
    #: Runs, by the pair's column, that example's label and its loss: (k1, n, 2, classes, levels).
    label_levels: Tensor
    #: The sum over runs of the squared number of training errors, (k1,). It is kept as a whole
    #: number, so that runs add up to the same in any order.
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
        self.k1 = count_setting("k1", k1)
        self.n = count_setting("n", n)
        self.num_classes = 0 if num_classes is None else count_setting("num_classes", num_classes)
        # Each is given twice, because values that never recur are taken for a continuous loss.
        distinct_levels = checks.loss_levels(torch.as_tensor(levels, dtype=torch.float64).repeat(2))
        checks.check_lam(lam, distinct_levels)
        self.levels = distinct_levels.tolist()
        self.lam = lam
        self._add_tables()

    def update(
        self, supersample: int, mask: Tensor, losses: Tensor, predictions: Tensor | None = None
    ) -> None:
        """Add one finished training run.

        Args:
            supersample: The number of the run's supersample, from 0 to k1 - 1.
            mask: For each pair, the column that was trained on, 0 or 1, of shape (n,).
            losses: The loss of both examples of each pair, of shape (n, 2).
            predictions: Their predicted labels, of shape (n, 2), if the metric has ``num_classes``.
        """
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
        level_indices = self._level_indices(losses)
        if (predictions is None) != (self.num_classes == 0):
            raise ValueError("Give both `num_classes` and `predictions`, or neither.")
        if predictions is not None:
            self._count_labels(supersample, mask, predictions, level_indices)
        self.loss_counts[supersample] += count_both(
            mask[:, None], level_indices[:, None], len(self.levels)
        )
        training_errors = training_loss(mask, self._levels()[level_indices]).sum().long()
        self.squared_run_loss[supersample] += training_errors.square()

    def compute(self) -> dict[str, Tensor]:
        """Return each bound that applies, as a scalar. Every supersample needs at least 5 runs."""
        # Every pair counts each run once, so the first pair's counts add up to the number of runs.
        runs = self.loss_counts[:, 0].sum((1, 2, 3))  # (k1,)
        checks.check_runs(int(runs.min()))
        losses_per_label = (self.label_levels > 0).sum(-1)  # (k1, n, 2, classes)
        if (losses_per_label > 1).any():
            raise checks.not_determined()
        levels = self._levels()
        label_counts = self.label_counts.flatten(-2) if self.num_classes else None
        sums = {
            **loss_sums(self.loss_counts, levels),
            **information_sums(self.loss_counts, levels, label_counts),
        }
        means = {name: total / self.n for name, total in sums.items()}  # each (k1,)
        means["squared_run_loss"] = self.squared_run_loss.double() / runs / self.n**2
        bounds = bounds_by_supersample(means, levels, self.lam)
        return {name: values.mean() for name, values in bounds.items()}

    def forward(self, *args: Any, **kwargs: Any) -> None:
        """Do the same as ``update``, since one run has no bounds of its own to return."""
        self.update(*args, **kwargs)

    def merge_state(self, incoming_state: "dict[str, Any] | Metric") -> None:
        """Add the runs of another metric with the same settings."""
        if isinstance(incoming_state, SupersampleBounds):
            for name in ("k1", "n", "levels", "num_classes"):
                ours = getattr(self, name)
                theirs = getattr(incoming_state, name)
                if ours != theirs:
                    raise ValueError(
                        f"Cannot merge metrics that differ in `{name}`: {ours} and {theirs}."
                    )
        super().merge_state(incoming_state)
        self._computed = None  # torchmetrics would return the value from before the merge

    def _add_tables(self) -> None:
        """Make the states, unless they would be too large."""
        num_levels = len(self.levels)
        cells = 2 * self.k1 * self.n * (num_levels**2 + self.num_classes**2)
        if cells > MAX_CELLS:
            raise ValueError(
                f"The tables would hold {cells:,} counts. Leave `num_classes` out, which costs "
                "only `f_cmi`, or keep the runs and call functional.supersample_bounds."
            )
        last_dimensions = {
            "loss_counts": (num_levels, num_levels),
            "label_counts": (self.num_classes, self.num_classes),
            "label_levels": (self.num_classes, num_levels),
        }
        for name, sizes in last_dimensions.items():
            table = torch.zeros(self.k1, self.n, 2, *sizes, dtype=torch.int32)
            self.add_state(name, table, dist_reduce_fx="sum")
        self.add_state(
            "squared_run_loss", torch.zeros(self.k1, dtype=torch.int64), dist_reduce_fx="sum"
        )

    def _level_indices(self, losses: Tensor) -> Tensor:
        """The place of each loss in ``levels``. Both have shape (n, 2)."""
        differences = losses.to(self.device).double()[..., None] - self._levels()  # (n, 2, levels)
        distances, indices = differences.abs().min(-1)
        is_level = distances <= TOLERANCE
        if not is_level.all():
            unknown = losses[~is_level.cpu()][0].item()
            raise ValueError(
                f"Losses must be among the `levels` {self.levels}, but one is {unknown:g}."
            )
        return indices

    def _count_labels(
        self, supersample: int, mask: Tensor, predictions: Tensor, level_indices: Tensor
    ) -> None:
        """Add one run to ``label_counts`` and ``label_levels``."""
        labels = checks.as_labels(predictions).to(self.device)  # (n, 2)
        if labels.min() < 0 or labels.max() >= self.num_classes:
            raise ValueError(
                f"`predictions` must be from 0 to {self.num_classes - 1}, given `num_classes`."
            )
        self.label_counts[supersample] += count_both(
            mask[:, None], labels[:, None], self.num_classes
        )
        pairs = torch.arange(self.n, device=self.device)[:, None]  # (n, 1)
        columns = torch.arange(2, device=self.device)
        self.label_levels[supersample, pairs, columns, labels, level_indices] += 1

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> Any:
        """Follow a model to its device, except to MPS, since the bounds need float64."""
        target = fn(torch.zeros((), dtype=torch.float32, device=self.device))
        return self if target.is_mps else super()._apply(fn, exclude_state)

    def _levels(self) -> Tensor:
        """The values that the loss can take, (levels,), on the metric's device."""
        return torch.tensor(self.levels, dtype=torch.float64, device=self.device)
