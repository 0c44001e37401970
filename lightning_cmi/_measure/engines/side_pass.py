"""Small passes beside a real one, in which each example weighs what it would in the real one.

A side pass has another divisor than the real micro-batch, so its loss is rescaled. Each of its
examples also gets the dropout masks of a chosen row of the real pass, its *draw row*. ``BatchRows``
and calibration run their passes through here.
"""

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
from lightning_cmi._measure.comparisons.weighting import Counts, Weighting
from lightning_cmi._measure.engines.draws import BatchDraws
from lightning_cmi._measure.step import MicroBatch, NeedsReplay, Runner, side_loss
from lightning_cmi._per_example.graph import Graph, walk
from lightning_cmi._per_example.reader import RowGradients, RowReader

_MAX_PAIRS = 256  # in one side pass. More would gain no speed.


@dataclass(frozen=True)
class SidePass:
    """What was read from one side pass.

    Attributes:
        gradients: Those of all its rows, and its penalties, all multiplied by ``rescaling``.
        loss: How its loss was averaged.
        rescaling: Its own divisor over the real micro-batch's.
    """

    gradients: RowGradients
    loss: LossReading
    rescaling: Tensor | float


@dataclass(frozen=True)
class SidePasses:
    """Runs other examples in the place of one micro-batch.

    In every method, ``draw_rows`` has each example's draw row.

    Attributes:
        runner: Runs the training step.
        plan: How to read a pass.
        micro: The micro-batch, whose module state and random state the passes get.
        counts: Those of its real pass.
        draws: Its random draws.
        weighting: How examples make up the gradient.
    """

    runner: Runner
    plan: Plan
    micro: MicroBatch
    counts: Counts
    draws: BatchDraws
    weighting: Weighting

    @property
    def max_pairs(self) -> int:
        """How many pairs one pass may hold."""
        return _MAX_PAIRS

    def read(
        self, examples: Sequence[Any], draw_rows: Sequence[int], *, last_only: bool = False
    ) -> SidePass:
        """Run a pass, and read all its rows: in all layers, or with ``last_only`` in the last."""
        loss, graph, reading = self._loss(examples, draw_rows)
        rescaling, scale = reading.counts.divisor / self.counts.divisor, self.runner.scale
        reader = RowReader(graph, self.plan.layouts, len(examples), None, 1 / scale)
        rescaled = scaled(loss, rescaling * scale)
        gradients = reader.run(rescaled, self.plan.materialized, last_only=last_only)
        return SidePass(gradients, reading, rescaling)

    def gradient(
        self, examples: Sequence[Any], draw_rows: Sequence[int], params: Sequence[Tensor]
    ) -> list[Tensor]:
        """What some examples contribute together, with one tensor per parameter."""
        loss, _, reading = self._loss(examples, draw_rows)
        share = reading.counts.total / self.counts.divisor
        return gradient(loss * share, params, self.runner.scale)

    def one_by_one(
        self, examples: Sequence[Any], draw_rows: Sequence[int], counts: Tensor | float
    ) -> list[Tensor]:
        """For each materialized parameter, (examples, elements): gradients from batches of one.

        ``counts``, of shape (examples, 1) in a weighted mean, is what each example counts.
        """
        params = self.plan.materialized
        if not params:
            return []
        has_draws = self.draws.mode(draw_rows) is not None  # `vmap` could not be given them
        if not has_draws and (grads := self._vectorised(examples)) is not None:
            if not isinstance(counts, Tensor):
                return grads
            # An example that counts nothing has the mean 0/0.
            return [torch.where(counts == 0, 0, rows * counts).to(rows.dtype) for rows in grads]
        both = zip(examples, draw_rows, strict=True)
        by_example = [self.gradient([example], [row], params) for example, row in both]
        by_param = zip(*by_example, strict=True)
        return [torch.stack(grads).reshape(len(examples), -1) for grads in by_param]

    def _loss(
        self, examples: Sequence[Any], draw_rows: Sequence[int]
    ) -> tuple[Tensor, Graph, LossReading]:
        """The loss of some examples as the training step gives it, and what its graph shows."""
        loss = side_loss(self.runner, self.micro, examples, self.draws.mode(draw_rows))
        if loss is None:
            raise NeedsReplay("the training step returns None for some examples and not for others")
        graph = walk(loss, self.plan.layouts)
        reading = LossReading.of(self.plan.averaging, graph, len(examples))
        if graph.obstacle or reading is None:
            raise NeedsReplay(graph.obstacle or CHANGED_DIVISOR)
        self.weighting.guard(graph, reading.counts)
        return loss, graph, reading

    def _vectorised(self, examples: Sequence[Any]) -> list[Tensor] | None:
        """The gradients of all batches of one at once, over the real divisor.

        None for batches that cannot be stacked, and for code that ``vmap`` does not take.
        """
        batches = [self.runner.make_batch(self.micro, [example]) for example in examples]
        if (stacked := _stacked(batches)) is None:
            return None
        wrapper, scale = _Loss(self.runner, self.micro), self.runner.scale
        name_of: dict[Tensor, str] = {param: name for name, param in wrapper.named_parameters()}
        weights = {name_of[param]: param.detach() for param in self.plan.materialized}
        factor = scale / self.counts.divisor
        # Each attribute that holds one of them is named once. If torch tied the weights itself, it
        # would swap a layer that is listed twice two times, and not put its parameter back.
        holders = {
            holder: name_of[param]
            for prefix, layer in wrapper.named_modules()
            for holder, param in layer.named_parameters(
                prefix, recurse=False, remove_duplicate=False
            )
            if name_of[param] in weights
        }

        def loss_of(weights: dict[str, Tensor], batch: Any) -> Tensor:
            held = {holder: weights[name] for holder, name in holders.items()}
            return functional_call(wrapper, held, (batch,), tie_weights=False).sum() * factor

        with warnings.catch_warnings(), torch.no_grad():
            # Where `vmap` warns it would loop, and more slowly than the caller does.
            warnings.filterwarnings("error", ".*performance drop")
            try:
                grads = vmap(grad(loss_of), in_dims=(None, 0))(weights, stacked)
            except (RuntimeError, UserWarning):
                return None  # the loop runs the same code, so an error of the user's comes again
        return [grads[name].reshape(len(batches), -1) / scale for name in weights]


def _stacked(batches: list[Any]) -> Any:
    """Some batches along a new first dimension. None unless they are tensors of one form."""
    leaves, structure = pytree.tree_flatten(batches[0])
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        return None
    shapes = [leaf.shape for leaf in leaves]
    for other_leaves, other_structure in map(pytree.tree_flatten, batches[1:]):
        other_shapes = [getattr(leaf, "shape", None) for leaf in other_leaves]
        if other_structure != structure or other_shapes != shapes:
            return None
    return pytree.tree_map(lambda *parts: torch.stack(parts), *batches)


class _Loss(nn.Module):
    """The training step as a ``forward``, which is what ``functional_call`` calls."""

    def __init__(self, runner: Runner, micro: MicroBatch) -> None:
        super().__init__()
        self.module = runner.module
        self._runner = runner
        self._micro = micro

    def forward(self, batch: Any) -> Tensor:
        loss = self._runner.loss(self._micro, batch)
        if loss is None:
            raise NeedsReplay("the training step returns None for a batch of one")
        return loss
