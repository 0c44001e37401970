"""A small pass beside the real one, and the plan that tells how to read it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_cmi._engines.draws import Draw, SharedDraws
from lightning_cmi._engines.step import Inexact, MicroBatch, Rehearsal, scaled
from lightning_cmi._engines.tap import Tap


@dataclass
class Plan:
    """What calibration found out about a separable training step."""

    #: Parameters that layer rules serve, each with its layout.
    layouts: dict[Tensor, int] = field(default_factory=dict)
    #: Parameters that the per-example engine serves.
    singles: list[Tensor] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    is_mean: bool = True
    #: Whether ``torch.func`` can batch the training step.
    vectorised: bool = True

    def covers(self, params: Sequence[Tensor]) -> bool:
        """Whether the plan was made for exactly these trainable parameters."""
        return set(params) == {*self.layouts, *self.singles}

    def share(self, size: int) -> float:
        """One example's weight in the loss of a batch of this size."""
        return 1 / size if self.is_mean else 1.0


@dataclass
class Rows:
    """Examples for a side pass, and the real rows whose draws they take. The first ``fresh`` get new draws."""

    examples: list[Any]
    rows: list[int]
    fresh: int = 0
    seed: int = 0

    def each(self) -> list["Rows"]:
        """One batch per example."""
        return [Rows([example], [row]) for example, row in zip(self.examples, self.rows, strict=True)]


class SidePasses:
    """The side passes that stand in for parts of one real micro-batch of ``size`` examples."""

    def __init__(self, rehearsal: Rehearsal, plan: Plan, micro: MicroBatch, size: int) -> None:
        self.rehearsal, self.plan, self.micro, self.size = rehearsal, plan, micro, size
        self._real_draws: dict[Any, Tensor] = {}

    def loss(self, rows: Rows) -> Tensor:
        """The loss of these examples, scaled so that each weighs what it would in the real micro-batch."""
        draws: AbstractContextManager[Any] = nullcontext()
        if self.plan.draws:
            draws = SharedDraws(self.plan.draws, self.size, rows.rows, self._real_draws, rows.fresh, rows.seed)
        with draws:
            loss = self.rehearsal.loss(self.micro, self.rehearsal.prepare(self.micro, rows.examples))
        if loss is None:
            raise Inexact("the training step returns None for some examples and not for others")
        return loss * self.rescaling(len(rows.examples))

    def rescaling(self, count: int) -> float:
        """An example's weight in the real micro-batch, over its weight in a batch of ``count``."""
        return self.plan.share(self.size) / self.plan.share(count)

    def tap(self, rows: Rows, totals: Sequence[Tensor] = ()) -> Tap:
        """Run the pass, and read all its rows."""
        return self.read(self.loss(rows), len(rows.examples), None, totals)

    def read(self, loss: Tensor, size: int, rows: Sequence[int] | None, totals: Sequence[Tensor] = ()) -> Tap:
        """Run the backward pass of a loss, and read some of its rows."""
        scale = self.rehearsal.scale
        tap = Tap(loss, self.plan.layouts, self.plan.layouts, size, rows, 1 / scale)
        if tap.failure:
            tap.close()
            raise Inexact(tap.failure)
        tap.pull(scaled(loss, scale), totals)
        return tap
