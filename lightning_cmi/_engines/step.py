"""What an engine is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from lightning_cmi._optim.base import Update
from lightning_cmi._precision import wide_dtype

if TYPE_CHECKING:
    from lightning_cmi._engines.tap import Tap

COUPLED = (
    "an example's gradient depends on the rest of its batch or on its size, as it does with weighted means, means over "
    "tokens, padding that is not masked or meets dropout, and losses that compare examples (a plain sum or mean of "
    "per-example losses is fast)"
)


class Inexact(Exception):
    """The layer-wise and per-example engines cannot serve this step. The message completes "because ..."."""


class Elusive(Inexact):
    """The step is inexact in a way that the checks of earlier steps may have missed."""


@dataclass
class Slot:
    """One occurrence of a pair's member in a micro-batch, with a fresh draw of its twin."""

    pair: int
    row: int
    twin: Any


@dataclass
class Absent:
    """Fresh draws of both candidates of a pair that is not in the batch."""

    pair: int
    member: Any
    twin: Any


@dataclass(eq=False)
class MicroBatch:
    """One real call of the training step."""

    size: int
    device: torch.device
    examples: list[Any]  # before collation; empty where no side pass can need them
    context: Any  # whatever the rehearsal needs to run it again
    slots: list[Slot] = field(default_factory=list)
    loss: Tensor | None = None  # weighted as the rehearsal's; None if the step returned None
    tap: Tap | None = None

    def swapped(self, pair: int | None) -> list[Any]:
        """The examples, with one pair's twin wherever its member stood."""
        twins = {slot.row: slot.twin for slot in self.slots if slot.pair == pair}
        return [twins.get(row, example) for row, example in enumerate(self.examples)]


class Rehearsal(Protocol):
    """Runs the user's training step on the side."""

    module: nn.Module
    #: What losses are multiplied by before a backward pass, against underflow.
    scale: Tensor | float

    @property
    def weight(self) -> float:
        """What a micro-batch's loss is multiplied by on its way into G: 1/(accumulation factor × processes)."""

    def isolated(self, thorough: bool) -> AbstractContextManager[None]:
        """Whatever the side passes inside do to the module and the random streams is undone afterwards."""

    def prepare(self, micro: MicroBatch, examples: Sequence[Any], rewind: bool = True) -> Any:
        """Go back to the module's state before ``micro``, and make a batch as it was made."""

    def loss(self, micro: MicroBatch, batch: Any) -> Tensor | None:
        """The loss times ``weight``, with the random state that ``micro`` had."""

    def finish(self, params: list[Tensor], raw: list[Tensor]) -> list[Tensor]:
        """What clipping and the module's hooks make of a gradient."""


@dataclass
class Step:
    """One update, as this process saw it. Lists of tensors follow ``update.params``."""

    update: Update
    micro_batches: list[MicroBatch]
    raw: list[Tensor]  # the gradient as the backward passes left it, over all processes
    final: list[Tensor]  # G
    max_norm: float | None  # of plain clipping by norm
    hooked: bool  # user code runs between the backward pass and the update
    reshaped: bool  # that code is known to change the gradient, other than by ``max_norm``
    world_size: int
    num_examples: int  # over all processes
    shared_pairs: list[int] = field(default_factory=list)  # present here and on another process
    rate: float | None = None  # of Poisson sampling, if batches are hidden
    absent: list[Absent] = field(default_factory=list)
    seed: int = 0  # for the absent candidates' dropout

    def slots_by_pair(self) -> dict[int, list[tuple[MicroBatch, Slot]]]:
        """Every occurrence of every pair that is present here."""
        found: dict[int, list[tuple[MicroBatch, Slot]]] = {}
        for micro in self.micro_batches:
            for slot in micro.slots:
                found.setdefault(slot.pair, []).append((micro, slot))
        return found


@dataclass
class Numbers:
    """Named numbers, one of each for each of some pairs. The names are those of the ledger's columns."""

    pairs: list[int]
    columns: dict[str, Tensor]


@dataclass
class Gradients:
    """A pair's two contributions to the gradient, written out. Replay knows only their difference."""

    difference: list[Tensor]
    member: list[Tensor] | None = None
    weight: float | Tensor = 0.0


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Host values as a tensor on the device, without waiting for the device."""
    return torch.tensor(values, dtype=dtype or wide_dtype(device), device="cpu").to(device, non_blocking=True)


def inner(xs: Sequence[Tensor], ys: Sequence[Tensor]) -> Tensor:
    """One inner product per parameter."""
    products = [torch.dot(x.reshape(-1), y.reshape(-1)) for x, y in zip(xs, ys, strict=True)]
    return torch.stack(products).to(wide_dtype(xs[0].device))


def norm(xs: Sequence[Tensor]) -> Tensor:
    """The norm over all parameters."""
    return inner(xs, xs).sum().sqrt()


def subtract(xs: Sequence[Tensor], ys: Sequence[Tensor]) -> list[Tensor]:
    """The difference, parameter by parameter."""
    return [x - y for x, y in zip(xs, ys, strict=True)]


def scaled(tensor: Tensor, factor: Tensor | float) -> Tensor:
    """The product, without an operation where the factor is known to be 1."""
    return tensor if not isinstance(factor, Tensor) and factor == 1 else tensor * factor


def filled(params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor]:
    """Gradients as dense tensors, with zeros for None."""
    return [torch.zeros_like(p) if g is None else g.to_dense() for p, g in zip(params, grads, strict=True)]


def gradient(loss: Tensor | None, params: Sequence[Tensor], scale: Tensor | float) -> list[Tensor]:
    """The gradient of a side pass. It never touches ``grad``, and so stays out of DDP's sight."""
    if loss is None or not loss.requires_grad:
        return filled(params, [None] * len(params))
    grads = torch.autograd.grad(scaled(loss, scale), params, allow_unused=True)
    return [scaled(grad, 1 / scale) for grad in filled(params, grads)]
