"""Per-example gradients under Opacus: from ``grad_sample``, after the real pass or after a checked side pass.

Side passes run with Opacus's hooks on. So a stand-in gets the gradient that Opacus would have given it, also where that
is not the loss's own, as with a penalty or a use of a parameter that the hooks do not see.

Gradients are lists with one tensor per parameter, each (examples, elements).
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lightning_cmi._base.tensors import scaled, upload
from lightning_cmi._measure.checks import NOT_PER_EXAMPLE, Checks
from lightning_cmi._measure.draws import BatchDraws
from lightning_cmi._measure.step import MicroBatch, NeedsReplay, Runner, Step, side_loss

Rows = list[Tensor]
_CHECKED = 3  # real examples in each side pass


@contextmanager
def grad_samples_kept(params: Sequence[Tensor]) -> Iterator[None]:
    """Put back what Opacus keeps on the parameters. What it keeps on the layers is part of the module's state."""
    saved = [dict(vars(param)) for param in params]
    try:
        _clear(params)
        yield
    finally:
        for param, attributes in zip(params, saved, strict=True):
            vars(param).clear()
            vars(param).update(attributes)


def _clear(params: Sequence[Tensor]) -> list[Any]:
    """Make ready for another pass, also after one without a backward pass. Returns what was in ``grad_sample``."""
    found = [vars(param).get("grad_sample") for param in params]
    for param in params:
        vars(param).update(grad_sample=None, _forward_counter=0)
    return found


@dataclass(frozen=True)
class ClippedExamples:
    """The weighting of DP-SGD: each example is clipped to ``max_norm``, as a whole or parameter by parameter."""

    max_norm: float | list[float]

    def factors(self, rows: Rows) -> list[Tensor]:
        """For each parameter, what each example is multiplied by."""
        norms = _norms(rows)
        if isinstance(self.max_norm, list):
            return [(limit / (x + 1e-6)).clamp_max(1) for limit, x in zip(self.max_norm, norms, strict=False)]
        return [(self.max_norm / (norms.norm(dim=0) + 1e-6)).clamp_max(1)] * len(rows)

    def clip_(self, rows: Rows) -> Rows:
        """Clip in place."""
        return [x.mul_(factor[:, None]) for x, factor in zip(rows, self.factors(rows), strict=True)]

    def total(self, rows: Rows) -> list[Tensor]:
        """The sum of the clipped examples."""
        return [factor.to(x.dtype) @ x for x, factor in zip(rows, self.factors(rows), strict=True)]


class NotPerExample(NeedsReplay):
    """An example's gradient depends on its batch. The message is for the user, as it stands."""


class ExampleCheck:
    """Opacus assumes that an example's gradient does not depend on the rest of its batch. This checks it."""

    def __init__(self, checks: Checks) -> None:
        self._checks, self._largest = checks, torch.zeros((), device=checks.failures.device)

    def compare(self, real: Rows, side: Rows, sizes: tuple[int, int]) -> None:
        """The same examples' gradients, from batches of two ``sizes``."""
        if not self._checks.fails(self._differ(real, side), NOT_PER_EXAMPLE):
            return
        ratios = (sizes[0] / sizes[1], sizes[1] / sizes[0])
        if not all(self._checks.read(self._differ(real, [x * ratio for x in side])) for ratio in ratios):
            raise NotPerExample(
                "An example's `grad_sample` changes with the size of its batch. Pass `loss_reduction='mean'` to "
                "`make_private` if the loss is a mean over the batch, and 'sum' if it is a sum."
            )
        raise NotPerExample(NOT_PER_EXAMPLE)

    def _differ(self, real: Rows, side: Rows) -> Tensor:
        tolerance = self._checks.tolerance
        errors, sizes = _norms([x - y for x, y in zip(real, side, strict=True)]), _norms(real)
        error, size = errors.norm(dim=0), sizes.norm(dim=0)
        # Well-fitted examples have gradients that are mostly rounding error, on the scale of the ill-fitted ones.
        self._largest = torch.fmax(self._largest, size.max())
        floor = 100 * tolerance.unit * self._largest
        # Rounding can flip a ReLU, but only in a rare example, and that leaves the layers behind it alone.
        in_every_layer = (errors >= tolerance.smooth * sizes).all(0) & (error > tolerance.smooth * size + floor)
        wrong = error > tolerance.kinked * size + floor
        return in_every_layer.any() | (wrong.any() & (wrong | (size <= floor)).all())


class PrivateRows:
    """One micro-batch with its ``real`` gradients, and the side passes beside it. All results are unclipped copies."""

    def __init__(
        self, runner: Runner, step: Step, micro: MicroBatch, real: Rows, draws: BatchDraws, check: ExampleCheck
    ) -> None:
        self._runner, self._step, self._micro, self._real = runner, step, micro, real
        self._draws, self._check, self._is_checked = draws, check, False

    def present(self, rows: list[int], stand_ins: list[Any]) -> list[Rows]:
        """Those of some real rows, and then of any stand-ins, each with the random draws of its row."""
        sides = [self._pick(rows)]
        if stand_ins or not self._is_checked:
            checked = self._checked(rows[0])
            side = self._side_pass(stand_ins, [*rows[: len(stand_ins)], *checked], checked, self._draws)
            sides += [side] if stand_ins else []
        return sides

    def absent(self, candidates: Sequence[tuple[Any, ...]], seed: int) -> Rows:
        """Those of pairs outside the batch, side after side. A pair's candidates share one fresh draw."""
        examples, checked = [x for side in zip(*candidates, strict=True) for x in side], self._checked(seed)
        rows = [*(len(checked) + k % len(candidates) for k in range(len(examples))), *range(len(checked))]
        return self._side_pass(examples, rows, checked, self._draws.only(checked, seed))

    def _checked(self, first: int) -> list[int]:
        size = self._micro.size
        return [(first + k) % size for k in range(_CHECKED)] if size else []

    def _pick(self, rows: list[int]) -> Rows:
        index = upload(rows, self._real[0].device, torch.long)
        return [x.index_select(0, index).to(p.dtype) for x, p in zip(self._real, self._step.update.params, strict=True)]

    def _side_pass(self, examples: list[Any], rows: list[int], checked: list[int], draws: BatchDraws) -> Rows:
        """Run some examples with the checked ones after them. ``rows`` name whose ``draws`` they all get."""
        micro, params, count = self._micro, self._step.update.params, len(examples)
        if len(rows) == micro.size:  # at the real size, a dependence on the size would not show
            rows, checked = rows[:-1], checked[:-1]
        _clear(params)
        loss = side_loss(self._runner, micro, [*examples, *(micro.examples[row] for row in checked)], draws.mode(rows))
        if loss is not None and loss.requires_grad:
            # The runner's loss is divided by the number of processes, and the real one is not.
            torch.autograd.grad(scaled(loss, self._step.world_size), _leaves(loss), allow_unused=True)
        found = [x.to(param.dtype) for x, param in zip(as_rows(_clear(params), len(rows)), params, strict=True)]
        if checked:
            self._check.compare(self._pick(checked), [x[count:] for x in found], (micro.size, len(rows)))
            self._is_checked = True
        return [x[:count] for x in found]


def as_rows(grad_samples: Sequence[Any], size: int) -> Rows:
    """What a pass over ``size`` examples left in ``grad_sample``."""
    if not all(isinstance(x, Tensor) and len(x) == size for x in grad_samples):
        raise NeedsReplay(
            f"a training step on {size} examples does not leave {size} gradients in `grad_sample`. Let it return a "
            "loss for every batch, with one row per example in every layer's input, and check `batch_first`"
        )
    return [x.reshape(size, x.shape[1:].numel()) for x in grad_samples]


def _norms(rows: Rows) -> Tensor:
    """(parameters, examples)."""
    return torch.stack([torch.linalg.vector_norm(x, dim=1) for x in rows])


def _leaves(loss: Tensor) -> list[Any]:
    """Asking for all of these runs the whole backward pass, and so every hook, without touching ``grad``."""
    todo: list[Any] = [loss.grad_fn]
    seen = set(todo)
    while todo:
        found = {source for source, _ in todo.pop().next_functions if source is not None} - seen
        seen |= found
        todo += found
    return [GradientEdge(node, 0) for node in seen if hasattr(node, "variable")]
