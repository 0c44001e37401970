"""How a separable training step is read example by example, and what is read from a real pass."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from lightning_cmi._measure.calibration.averaging import Averaging
from lightning_cmi._measure.checks.checked_rows import RowChoice
from lightning_cmi._measure.checks.nested_backward import NestedBackwardWatch
from lightning_cmi._measure.checks.verdict import Flag, either
from lightning_cmi._measure.comparisons.loss_factors import Factor, loss_factors
from lightning_cmi._measure.comparisons.weighting import Counts, Weighting
from lightning_cmi._per_example.graph import Graph
from lightning_cmi._per_example.reader import RowGradients, RowReader
from lightning_cmi._per_example.rules import saved

CHANGED_DIVISOR = (
    "the way in which the loss is averaged changes from batch to batch (one way for all is fast)"
)


@dataclass(frozen=True)
class Draw:
    """One random tensor of the training step."""

    #: The dimension that runs over the examples, if any.
    dim: int | None
    #: Its place among the graph's ``saved_factors``, if the graph keeps it.
    saved: int | None


@dataclass(frozen=True, eq=False)
class Plan:
    """What calibration found out about a separable training step. The empty plan reads nothing."""

    averaging: Averaging = field(default_factory=Averaging)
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
    #: Whether none of calibration's examples had a gradient. Such a plan serves for one step only.
    saw_nothing: bool = False

    @property
    def weighting(self) -> Weighting:
        """How examples make up the gradient."""
        return self.averaging.weighting

    def covers(self, params: Sequence[Tensor]) -> bool:
        """Whether the plan was made for exactly these trainable parameters."""
        return set(params) == {*self.layouts, *self.written_out}

    def is_like(self, other: "Plan") -> bool:
        """Whether the two read every pass in the same way, so that each serves the other's graphs."""
        same_rules = self.layouts == other.layouts and set(self.written_out) == set(
            other.written_out
        )
        same_draws = [draw.dim for draw in self.draws] == [draw.dim for draw in other.draws]
        return same_rules and same_draws and self.averaging.is_like(other.averaging)


@dataclass(frozen=True)
class LossReading:
    """How the loss of one pass is averaged, as its graph shows it.

    Attributes:
        counts: What each example adds to the divisor.
        factors: The scalars that the loss is multiplied or divided by.
        is_no_longer_blank: Whether a mask that calibration saw blank now holds different values.
    """

    counts: Counts
    factors: list[Factor]
    is_no_longer_blank: Flag

    @classmethod
    def of(cls, averaging: Averaging, graph: Graph, size: int) -> "LossReading | None":
        """That of a pass over ``size`` examples. None if the graph does not fit the averaging."""
        if (counts := averaging.weighting.counts(graph, size)) is None:
            return None
        is_no_longer_blank: Flag = False
        for source in averaging.blank:
            if (values := source.values(graph)) is not None:
                is_no_longer_blank = either(is_no_longer_blank, values.amin() != values.amax())
        return cls(counts, loss_factors(graph), is_no_longer_blank)

    def breaks(self, averaging: Averaging, real: "LossReading") -> Flag:
        """Whether this pass is averaged otherwise than planned. ``real`` may be this very reading."""
        are_broken = averaging.rules.are_broken(self.factors, self.counts.total, real.factors)
        return either(are_broken, self.is_no_longer_blank)


@dataclass(frozen=True)
class Reading:
    """What was read from one pass over a real micro-batch, following ``plan``."""

    plan: Plan
    choice: RowChoice
    gradients: RowGradients
    #: None if the graph does not fit the plan.
    loss: LossReading | None
    #: The random tensors that the graph kept, by their place in ``plan.draws``.
    draws: dict[int, Tensor]
    #: The graph's ``outline`` and ``sizes``, by which a change of the training step is noticed.
    outline: Hashable
    sizes: Hashable
    #: Why the graph shows that the step is not separable.
    obstacle: str | None
    #: Parameters that got a gradient which no side pass can give them.
    unreachable: Sequence[Tensor]


def saved_factors(graph: Graph) -> list[Tensor | None]:
    """For each product in a graph, in the order of the forward pass, its saved factor. Dropout masks are among them."""
    nodes = sorted(
        graph.named("MulBackward0", "NativeDropoutBackward0"), key=lambda node: node._sequence_nr()
    )
    return [saved(node, "other" if node.name() == "MulBackward0" else "result1") for node in nodes]


class PendingReading:
    """Takes from a pass's graph what the backward pass will free, and has the ``reader`` for the rest.

    Args:
        plan: What to read.
        graph: That of the loss.
        size: The number of examples in the pass.
        choice: The rows to read.
        factor: What the gradients that flow in this pass are multiplied by.
        params: The parameters to watch for gradients that the graph does not show.
    """

    def __init__(
        self,
        plan: Plan,
        graph: Graph,
        size: int,
        choice: RowChoice,
        factor: Tensor | float,
        params: Iterable[Tensor] = (),
    ) -> None:
        self.reader = RowReader(graph, plan.layouts, size, choice.rows, factor, choice.longest_rows)
        self._watch = NestedBackwardWatch(graph, params)
        self._reading = Reading(
            plan=plan,
            choice=choice,
            gradients=RowGradients(),
            loss=LossReading.of(plan.averaging, graph, size),
            draws=_kept_draws(plan, graph),
            outline=graph.outline,
            sizes=graph.sizes,
            obstacle=graph.obstacle,
            unreachable=(),
        )

    def finish(self) -> Reading:
        """Call this after the backward pass."""
        return replace(
            self._reading, gradients=self.reader.finish(), unreachable=self._watch.finish()
        )


def _kept_draws(plan: Plan, graph: Graph) -> dict[int, Tensor]:
    """The random tensors that a graph keeps, by their place in ``plan.draws``."""
    factors = saved_factors(graph) if plan.draws else []
    if len(factors) != plan.num_factors:
        return {}
    kept = {
        place: factors[draw.saved]
        for place, draw in enumerate(plan.draws)
        if draw.saved is not None
    }
    return {place: tensor for place, tensor in kept.items() if tensor is not None}
