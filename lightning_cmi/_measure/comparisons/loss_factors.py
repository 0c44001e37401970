"""The scalars that a loss is multiplied or divided by, read from its autograd graph.

A mean divides by the number of examples, and a weighted mean by the sum of their counts. The graph
keeps that divisor, so it need not be guessed from a sample of gradients. Calibration finds out how
each factor follows the batch, and every pass after that is held to those ``FactorRules``.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._measure.checks.verdict import Flag, either
from lightning_cmi._per_example.graph import Graph, as_number
from lightning_cmi._per_example.rules import output_shape, saved

#: Operations that are linear in their inputs. A factor below one of them scales the loss too.
_LINEAR = {
    f"{name}Backward{overload}"
    for name in (
        *("Add", "Sub", "Rsub", "Neg", "Sum", "Nansum", "Dot", "Where", "MaskedFill"),
        *("MaskedSelect", "Index", "ToCopy", "Clone", "View", "UnsafeView", "Squeeze"),
    )
    for overload in range(3)
}
_MEAN_REDUCTION = 1  # torch's code for `reduction="mean"`
#: How far a factor may be from its expected value. It allows for a divisor such as `count + 1e-6`.
_RTOL = 1e-5
#: A divisor that is clamped to 1 is as far from a total of 2 as from the true total of 0. So the
#: distance from 0 is multiplied by this, and 0 wins.
_TIE_BREAK = 0.99


@dataclass(frozen=True)
class Factor:
    """One scalar on the way from the examples' losses to the loss of the batch.

    Attributes:
        kind: The name of the autograd node that applies it.
        value: A float if the host knows it, and otherwise a tensor of shape ().
    """

    kind: str
    value: Tensor | float

    @property
    def is_on_host(self) -> bool:
        """Whether the value can be read without waiting for a device."""
        return not isinstance(self.value, Tensor)

    @property
    def is_divisor(self) -> bool:
        """Whether the loss is divided by it, rather than multiplied."""
        return not self.kind.startswith("Mul")


def loss_factors(graph: Graph) -> list[Factor]:
    """The factors between the loss and the first nonlinear operation on each way down from it."""
    factors: list[Factor] = []
    todo, seen = [graph.root], {None}
    while todo:
        if (node := todo.pop()) in seen:
            continue
        seen.add(node)
        value, is_linear = _read(node)
        if value is not None:
            factors.append(Factor(node.name(), value))
        if is_linear:
            todo += [source for source, _ in node.next_functions]
    return factors


def _read(node: Any) -> tuple[Tensor | float | None, bool]:
    """The scalar that a node applies, if any, and whether the node is linear in its input."""
    name = node.name()
    if name in _LINEAR:
        return None, True
    if name.startswith("MeanBackward"):
        return node._saved_self_sym_numel / max(output_shape(node).numel(), 1), True
    if name in ("MulBackward1", "DivBackward1"):
        return float(node._saved_other), True
    if name in ("MulBackward0", "DivBackward0"):
        is_product = name == "MulBackward0"
        constant = constant_operand(node)
        if constant is None or (not is_product and node.next_functions[1][0] is not None):
            return None, False
        if constant.ndim:  # a mask or weights, or each example's own divisor
            return None, is_product
        number = as_number(constant)
        return constant if number is None else number, True
    if getattr(node, "_saved_reduction", None) == _MEAN_REDUCTION and "Loss" in name:
        if name.startswith("NllLoss"):
            return saved(node, "total_weight"), False
        scores = saved(node, "self") if hasattr(node, "_raw_saved_self") else None
        return None if scores is None else float(scores.numel()), False
    return None, False


def constant_operand(node: Any, second: str = "other") -> Tensor | None:
    """Of an operation on two tensors, the one that needs no gradient, if exactly one does not."""
    first_is_constant, second_is_constant = (source is None for source, _ in node.next_functions)
    if first_is_constant == second_is_constant:
        return None
    return saved(node, "self" if first_is_constant else second)


def _differs(value: Any, expected: Any) -> Flag:
    """Of two floats or scalar tensors."""
    rtol = _RTOL
    if isinstance(value, Tensor) and value.is_floating_point():
        rtol = max(rtol, 2 * torch.finfo(value.dtype).eps)
    return abs(value - expected) > rtol * abs(expected)


@dataclass(frozen=True)
class Proportion:
    """How a factor follows what the examples of a batch count together: ``unit * total**power``."""

    unit: float
    power: int

    @classmethod
    def fit(cls, values: Sequence[Tensor | float], totals: Sequence[float]) -> "Proportion | None":
        """The one that gives a factor's ``values`` in batches with these ``totals``, if any."""
        counted = [(value, total) for value, total in zip(values, totals, strict=True) if total]
        for power in (1, -1) if counted else ():
            first_value, first_total = counted[0]
            guess = cls(float(first_value) / first_total**power, power)
            if not any(guess.is_broken(value, total) for value, total in counted):
                return guess
        return None

    def is_broken(self, value: Tensor | float, total: Tensor | float) -> Flag:
        """Whether a pass's factor is off. A batch in which nothing counts may have any divisor."""
        return _differs(value, self.unit * total**self.power) & (total != 0)

    def error(self, value: Tensor | float, total: Tensor) -> Tensor:
        """How far ``total`` is from the one that a pass's factor implies. Both are ()."""
        distance = (total - (value / self.unit) ** self.power).abs()
        return torch.where(total == 0, _TIE_BREAK * distance, distance)

    def is_like(self, other: "Proportion") -> bool:
        """Whether the two are the same but for rounding."""
        return self.power == other.power and not _differs(self.unit, other.unit)


@dataclass(frozen=True)
class FactorRules:
    """What the factors of every pass must be, for a plan to hold.

    Attributes:
        form: Each factor's kind, and whether it is on the host. None if even that changes with
            the batch, as in a loop over the examples. Nothing is then checked here.
        proportions: By their place, the factors that follow the batch. Any other may change from
            step to step, as a schedule does, but must be the same in all passes of one step.
        implied: The places of factors that hold by construction, since the counts are read from
            the very node that divides by their sum.
    """

    form: tuple[tuple[str, bool], ...] | None = None
    proportions: dict[int, Proportion] = field(default_factory=dict)
    implied: frozenset[int] = frozenset()

    def are_broken(
        self, factors: Sequence[Factor], total: Tensor | float, real: Sequence[Factor]
    ) -> Flag:
        """Whether the factors of one pass break the rules.

        Args:
            factors: Those of the pass.
            total: What its examples count together.
            real: The factors of the real pass of the same micro-batch, which may be this one.
        """
        if self.form is None:
            return False
        if form_of(factors) != self.form:
            return True
        broken: Flag = False
        for place, (factor, real_factor) in enumerate(zip(factors, real, strict=True)):
            if place in self.proportions and place not in self.implied:
                broken = either(broken, self.proportions[place].is_broken(factor.value, total))
            elif place not in self.proportions and factor is not real_factor:
                broken = either(broken, _differs(factor.value, real_factor.value))
        return broken

    def are_like(self, other: "FactorRules") -> bool:
        """Whether the two are the same but for rounding."""
        if (self.form, self.proportions.keys()) != (other.form, other.proportions.keys()):
            return False
        return all(own.is_like(other.proportions[place]) for place, own in self.proportions.items())


def form_of(factors: Sequence[Factor]) -> tuple[tuple[str, bool], ...]:
    """Each factor's kind, and whether it is on the host."""
    return tuple((factor.kind, factor.is_on_host) for factor in factors)


def varying_places(passes: Sequence[Sequence[Factor]]) -> list[int]:
    """Which factors differ between some passes of one form. This waits for the device."""
    columns = enumerate(zip(*passes, strict=True))
    return [
        place
        for place, column in columns
        if any(_differs(x.value, column[0].value) for x in column)
    ]
