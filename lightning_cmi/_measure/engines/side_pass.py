"""Small passes beside a real one, in which each example weighs what it would in the real one."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.utils import _pytree as pytree

from lightning_cmi._base.tensors import gradient, scaled
from lightning_cmi._measure.calibration.plan import CHANGED_DIVISOR, LossReading, Plan
from lightning_cmi._measure.comparisons.weighting import Counts
from lightning_cmi._measure.engines.draws import BatchDraws
from lightning_cmi._measure.step import MicroBatch, NeedsReplay, Runner, side_loss
from lightning_cmi._per_example.graph import Graph, walk
from lightning_cmi._per_example.reader import RowGradients, RowReader


@dataclass(frozen=True)
class SidePass:
    """What was read from one. Its gradients, penalties too, are multiplied by ``rescaling``."""

    gradients: RowGradients
    loss: LossReading
    rescaling: Tensor | float


@dataclass(frozen=True)
class SidePasses:
    """Stands in for parts of one micro-batch, whose loss has ``counts``. ``rows`` name whose ``draws`` examples get."""

    runner: Runner
    plan: Plan
    micro: MicroBatch
    counts: Counts
    draws: BatchDraws

    def loss(
        self, examples: Sequence[Any], rows: Sequence[int]
    ) -> tuple[Tensor, Graph, LossReading]:
        """The loss of some examples, as the training step gives it."""
        loss = side_loss(self.runner, self.micro, examples, self.draws.mode(rows))
        if loss is None:
            raise NeedsReplay("the training step returns None for some examples and not for others")
        graph = walk(loss, self.plan.layouts)
        reading = LossReading.of(self.plan.averaging, graph, len(examples))
        if graph.obstacle or reading is None:
            raise NeedsReplay(graph.obstacle or CHANGED_DIVISOR)
        self.plan.weighting.guard(graph, reading.counts)
        return loss, graph, reading

    def read(
        self, examples: Sequence[Any], rows: Sequence[int], last_only: bool = False
    ) -> SidePass:
        """Run a pass, and read all its rows."""
        loss, graph, reading = self.loss(examples, rows)
        rescaling, scale = reading.counts.divisor / self.counts.divisor, self.runner.scale
        reader = RowReader(graph, self.plan.layouts, len(examples), None, 1 / scale)
        gradients = reader.run(scaled(loss, rescaling * scale), self.plan.written_out, last_only)
        return SidePass(gradients, reading, rescaling)

    def gradient(
        self, examples: Sequence[Any], rows: Sequence[int], params: Sequence[Tensor]
    ) -> list[Tensor]:
        """What some examples contribute together."""
        loss, _, reading = self.loss(examples, rows)
        return gradient(
            loss * (reading.counts.total / self.counts.divisor), params, self.runner.scale
        )

    def one_by_one(
        self, examples: Sequence[Any], rows: Sequence[int], counts: Tensor | float
    ) -> list[Tensor]:
        """The gradients that the plan writes out, each from a batch of one: per parameter, (examples, elements).

        ``counts``, of shape (examples, 1) in a weighted mean, is what each example counts.
        """
        if self.draws.mode(rows) is None and (found := self._vectorised(examples)) is not None:
            if not isinstance(counts, Tensor):
                return found
            return [torch.where(counts == 0, 0, x * counts).to(x.dtype) for x in found]  # not 0/0
        each = [
            self.gradient([x], [row], self.plan.written_out)
            for x, row in zip(examples, rows, strict=True)
        ]
        return [torch.stack(column).reshape(len(each), -1) for column in zip(*each, strict=True)]

    def _vectorised(self, examples: Sequence[Any]) -> list[Tensor] | None:
        """None for batches that cannot be stacked, and for code that ``vmap`` does not take."""
        batches = [self.runner.make_batch(self.micro, [example]) for example in examples]
        forms = {
            repr(pytree.tree_map(lambda x: x.shape if isinstance(x, Tensor) else None, b))
            for b in batches
        }
        if len(forms) > 1 or not all(
            isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(batches[0])
        ):
            return None
        stacked = pytree.tree_map(lambda *leaves: torch.stack(leaves), *batches)
        wrapper, scale = _Loss(self.runner, self.micro), self.runner.scale
        names: dict[Tensor, str] = {param: name for name, param in wrapper.named_parameters()}
        factor = scale / self.counts.divisor
        each = vmap(
            grad(lambda params, batch: functional_call(wrapper, params, (batch,)).sum() * factor),
            (None, 0),
        )
        with warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings(
                "error", ".*performance drop"
            )  # vmap would loop, and more slowly than we do
            try:
                grads = each({names[p]: p.detach() for p in self.plan.written_out}, stacked)
            except (
                RuntimeError,
                UserWarning,
            ):  # the loop runs the same code, so an error of its own comes again
                return None
        return [grads[names[p]].reshape(len(batches), -1) / scale for p in self.plan.written_out]


class _Loss(nn.Module):
    """The training step as a ``forward``, which is what ``functional_call`` calls."""

    def __init__(self, runner: Runner, micro: MicroBatch) -> None:
        super().__init__()
        self.module, self._runner, self._micro = runner.module, runner, micro

    def forward(self, batch: Any) -> Tensor:
        loss = self._runner.loss(self._micro, batch)
        if loss is None:
            raise NeedsReplay("the training step returns None for a batch of one")
        return loss
