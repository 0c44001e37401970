"""The base classes of the metrics that keep a few sums for each pair.

A pair is a training example (the member) and a held-out example (its twin). The bounds that are
built on these classes are in ``_pairs.py`` and ``_leave_one_out.py``.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_cmi._base.arguments import count_setting
from lightning_cmi._base.tensors import transfer, wide_dtype
from lightning_cmi.functional._intervals import sharing_increment
from lightning_cmi.metrics._keyed import KeyedMetric, Sums, has_diverged, widening

#: A plotted curve with more points than this gets no markers, since they would hide the line.
_MAX_MARKERS = 30


class PairMetric(KeyedMetric):
    """A metric whose ``update`` takes one step, as one number per pair.

    That number is 0 for a pair whose member was not in the batch.

    Across processes the pairs are joined, so each process follows ``num_pairs`` pairs of its own.
    If all follow the same pairs, pass ``sync_on_compute=False``. Do not hand these metrics to
    Lightning's ``log``, which would reset them every epoch: log ``compute()``.
    """

    #: The names of the states of shape (num_pairs,).
    _per_pair: ClassVar[tuple[str, ...]] = ()

    def __init__(self, num_pairs: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_pairs = count_setting("num_pairs", num_pairs)
        for name in self._per_pair:
            self._add_sum(name, self.num_pairs)

    def interval(self) -> Tensor:
        """Return the two ends of the estimate's 95% interval for this run, of shape (2,).

        The interval allows for the random choice of the followed examples, and where it can for the
        noise that they share. It leaves out the starting weights and the course of training. In a
        callback, these are the logged ends.
        """
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            of_run = self._of_run or [self]
            sums = self._sums(on_host=True, as_nan=has_diverged(of_run))
            factor = widening(sums, [other._sums(on_host=True) for other in of_run])
            ends = self.keys[0].interval(sums, factor)
        return transfer(ends, self.device, wide_dtype(self.device))

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot the current value with its interval, or a curve through earlier values.

        It needs matplotlib, which the ``plot`` extra installs.

        Args:
            val: Results of ``compute`` that you have collected. By default, the current value is
                plotted.
            ax: The matplotlib axes to draw on. By default, those of a new figure.

        Returns:
            The figure and the axes.
        """
        import matplotlib.pyplot as plt

        if ax is None:
            _, ax = plt.subplots()
        estimates = self.compute() if val is None else val
        if isinstance(estimates, Tensor):
            values = estimates.reshape(-1).tolist()
        else:
            values = [float(estimate) for estimate in estimates]
        marker = "o" if len(values) <= _MAX_MARKERS else None
        (line,) = ax.plot(values, marker=marker, label=self.keys[0].name)
        if val is None:
            low, high = self.interval().tolist()
            ax.vlines(0, low, high, color=line.get_color())
        ax.xaxis.set_major_locator(
            plt.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
        )
        ax.xaxis.set_visible(len(values) > 1)
        ax.update_datalim([(0, 0)])  # so that the vertical axis reaches 0
        ax.autoscale_view()
        ax.set(xlabel="Step", ylabel="Estimate")
        ax.grid(visible=True, alpha=0.3)
        ax.legend()
        return ax.figure, ax

    def _checked_term(self, name: str, values: Tensor) -> Tensor:
        """An argument of ``update``, as a detached tensor of shape (num_pairs,) in float64."""
        if values.shape != (self.num_pairs,):
            raise ValueError(
                f"`{name}` has shape {tuple(values.shape)}. Pass one number per pair, shape "
                f"({self.num_pairs},), with 0 for members that were not in the batch."
            )
        if values.dtype == torch.float64 and not values.requires_grad:
            return values
        return values.detach().to(wide_dtype(values.device))


class LlrMetric(PairMetric):
    """A metric that keeps each pair's log-likelihood ratio of member against twin.

    Attributes:
        llr: That ratio for the updates so far, (num_pairs,).
        sharing: Two sums that measure how far the pairs share their noise, (1, 2). The interval is
            widened by them. Processes are joined along the first dimension.
    """

    _per_pair: ClassVar[tuple[str, ...]] = ("llr",)
    _optional_states = ("sharing",)
    llr: Tensor
    sharing: Tensor

    def __init__(self, num_pairs: int, **kwargs: Any) -> None:
        super().__init__(num_pairs, **kwargs)
        self._add_sum("sharing", 1, 2)
        # It holds one metric at most. Outside a list, that metric would become a submodule.
        self._leaders: list[LlrMetric] = []

    def _take_sharing_from(self, leader: "LlrMetric") -> None:
        """Save work by reusing the ``sharing`` of a metric that has the same ``llr``.

        The ``leader`` must always be updated before this metric.
        """
        self._leaders = [leader]

    def _add_to_llr(self, increment: Tensor) -> None:
        """Add one step's ``increment``, (num_pairs,)."""
        llr = self.llr + increment
        if self._leaders:
            self.sharing = self._leaders[0].sharing
        else:
            self.sharing = self.sharing + sharing_increment(self.llr, llr)
        self.llr = llr


class SeparableMetric(PairMetric):
    """A metric that needs each member's own gradient.

    Only a separable step has one: a step whose gradient is a sum over its examples. In a callback,
    this metric is NaN once any step of the run was not separable.
    """

    def _sums(self, *, on_host: bool = False, as_nan: bool = False) -> Sums:
        counts = [
            vars(other)["inseparable"] for other in self._of_run if "inseparable" in other._counts
        ]
        as_nan = as_nan or any(count.any() for count in counts)
        return super()._sums(on_host=on_host, as_nan=as_nan)
