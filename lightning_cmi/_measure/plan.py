"""How a separable training step is read example by example, and what is then read from a real pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from lightning_cmi._measure.weighting import Counts, Weighting
from lightning_cmi._per_example.graph import Graph
from lightning_cmi._per_example.reader import RowGradients, RowReader
from lightning_cmi._per_example.rules import saved

CHANGED_DIVISOR = "the way in which the loss is averaged changes from batch to batch (one way for all is fast)"


@dataclass(frozen=True)
class Draw:
    """One random tensor of the training step."""

    #: The dimension that runs over the examples, if any.
    dim: int | None
    #: Its place among the graph's ``saved_factors``, if the graph keeps it.
    saved: int | None


@dataclass(frozen=True, eq=False)
class Plan:
    """What calibration found out about a separable training step."""

    weighting: Weighting = field(default_factory=Weighting)
    draws: Sequence[Draw] = ()
    #: The length of ``saved_factors`` in the graphs that ``draws`` holds for.
    num_factors: int = 0
    #: Parameters that layer rules can read, each with its layout.
    layouts: dict[Tensor, int] = field(default_factory=dict)
    #: Parameters whose per-example gradients are written out instead.
    written_out: Sequence[Tensor] = ()
    #: Parameters that had no gradient to try their layout on. A step that uses one gets the full check.
    untried: frozenset[Tensor] = frozenset()
    #: If fused kernels hide their dropout masks: the plan for the same step without those kernels, for the checks.
    unfused: "Plan | None" = None

    def covers(self, params: Sequence[Tensor]) -> bool:
        """Whether the plan was made for exactly these trainable parameters."""
        return set(params) == {*self.layouts, *self.written_out}


@dataclass(frozen=True)
class Reading:
    """What was read from one pass over a real micro-batch, following ``plan``."""

    plan: Plan
    rows: list[int]
    gradients: RowGradients
    counts: Counts
    #: The random tensors that the graph kept, by their place in ``plan.draws``.
    draws: dict[int, Tensor]
    graph_size: int
    obstacle: str | None


def saved_factors(graph: Graph) -> list[Tensor | None]:
    """For each product in a graph, in the order of the forward pass, its saved factor. Dropout masks are among them."""
    nodes = sorted(graph.named("MulBackward0", "NativeDropoutBackward0"), key=lambda node: node._sequence_nr())
    return [saved(node, "other" if node.name() == "MulBackward0" else "result1") for node in nodes]


def rows_to_read(size: int, member_rows: Sequence[int]) -> list[int]:
    """The members' rows, then two others for the checks."""
    taken = set(member_rows)
    return [*member_rows, *[row for row in range(min(size, len(taken) + 2)) if row not in taken][:2]]


class PendingReading:
    """Takes from a real pass's graph what the backward pass will free, and has the ``reader`` for the rest."""

    def __init__(self, plan: Plan, graph: Graph, size: int, member_rows: Sequence[int], factor: Tensor | float) -> None:
        self._plan, self._rows = plan, rows_to_read(size, member_rows)
        self.reader = RowReader(graph, plan.layouts, size, self._rows, factor)
        factors = saved_factors(graph) if plan.draws else []
        places = (
            {k: x.saved for k, x in enumerate(plan.draws) if x.saved is not None}
            if len(factors) == plan.num_factors
            else {}
        )
        draws = {k: tensor for k, place in places.items() if (tensor := factors[place]) is not None}
        counts = plan.weighting.counts(graph, size)
        obstacle = graph.obstacle or (None if counts else CHANGED_DIVISOR)
        self._from_graph = (counts or Counts(0.0, 1.0), draws, graph.size, obstacle)

    def finish(self) -> Reading:
        """Call this after the backward pass."""
        return Reading(self._plan, self._rows, self.reader.finish(), *self._from_graph)
