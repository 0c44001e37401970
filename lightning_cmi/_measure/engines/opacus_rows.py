"""Per-example gradients under Opacus: from ``grad_sample``, after the real pass or after a checked side pass.

Side passes run with Opacus's hooks on. So a stand-in gets the gradient that Opacus would have given it, also where that
is not the loss's own, as with a penalty or a use of a parameter that the hooks do not see.

Gradients are lists with one tensor per parameter, each (examples, elements).
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lightning_cmi._base.tensors import scaled, upload
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._data.contents import is_on_host, shapes
from lightning_cmi._data.row_order import row_order
from lightning_cmi._measure.checks.ledger import NOT_PER_EXAMPLE, Checks
from lightning_cmi._measure.engines.draws import BatchDraws
from lightning_cmi._measure.engines.opacus_divisors import read_divisors
from lightning_cmi._measure.step import MicroBatch, NeedsReplay, Runner, Step, side_loss

Rows = list[Tensor]
_CHECKED = 3  # real examples in each side pass


@contextmanager
def grad_samples_kept(params: Sequence[Tensor]) -> Iterator[None]:
    """Put back what Opacus keeps on the parameters. What it keeps on the layers is part of the module's state."""
    saved = [dict(vars(param)) for param in params]

    def restore() -> None:
        for param, attributes in zip(params, saved, strict=True):
            vars(param).clear()
            vars(param).update(attributes)

    with UndoStack() as undo:
        undo.callback(restore)
        _clear(params)
        yield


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
            return [
                (limit / (x + 1e-6)).clamp_max(1)
                for limit, x in zip(self.max_norm, norms, strict=False)
            ]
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
        #: Whether every loss so far was made of cross-entropies, whose divisors could be read.
        self.knows_divisors = True

    def read_loss(self, loss: Tensor, size: int, weight: float) -> None:
        """Stop if the loss of a pass is a mean in which its ``size`` examples count unequally."""
        counts_differ, is_complete = read_divisors(loss, size, weight)
        self.knows_divisors &= is_complete
        if counts_differ is not None and self._checks.fails(counts_differ, NOT_PER_EXAMPLE):
            self._checks.stop(NOT_PER_EXAMPLE)

    def counting(self, rows: Rows) -> list[bool] | None:
        """For each example, whether it has a gradient. None where that would wait for the device."""
        if not self._checks.are_immediate:
            return None
        has_gradient = torch.zeros(len(rows[0]), dtype=torch.bool, device=rows[0].device)
        for grads in sorted(rows, key=Tensor.numel):  # the smallest parameter usually settles it
            has_gradient |= (grads != 0).any(1)
            if has_gradient.cpu().numpy().all():
                break
        return has_gradient.cpu().numpy().tolist()

    def compare(self, real: Rows, side: Rows, sizes: tuple[int, int]) -> None:
        """The same examples' gradients, from batches of two ``sizes``."""
        if not self._checks.fails(self._differ(real, side), NOT_PER_EXAMPLE):
            return
        ratios = (sizes[0] / sizes[1], sizes[1] / sizes[0])
        if not all(
            self._checks.read(self._differ(real, [x * ratio for x in side])) for ratio in ratios
        ):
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
        in_every_layer = (errors >= tolerance.smooth * sizes).all(0) & (
            error > tolerance.smooth * size + floor
        )
        wrong = error > tolerance.kinked * size + floor
        return in_every_layer.any() | (wrong.any() & (wrong | (size <= floor)).all())


class PrivateRows:
    """One micro-batch with its ``real`` gradients, and the side passes beside it. All results are unclipped copies.

    Examples are numbered as in ``micro.examples``. The ``collate_fn`` may put them in other rows, which
    Opacus's gradients and the random draws then follow.
    """

    def __init__(
        self,
        runner: Runner,
        step: Step,
        micro: MicroBatch,
        real: Rows,
        draws: BatchDraws,
        check: ExampleCheck,
    ) -> None:
        self._runner, self._step, self._micro, self._real = runner, step, micro, real
        self._draws, self._check, self._is_checked = draws, check, False
        self._row_of = self._rows_of(micro.examples)

    def present(self, places: list[int], stand_ins: list[Any]) -> list[Rows]:
        """Those of some real examples, and then of any stand-ins, each with its example's random draws."""
        sides = [self._pick(places)]
        if stand_ins or not self._is_checked:
            checked = self._checked(places[0])
            draw_rows = [self._row_of[place] for place in (*places[: len(stand_ins)], *checked)]
            side = self._checked_pass(stand_ins, checked, draw_rows, self._draws)
            sides += [side] if stand_ins else []
        return sides

    def absent(self, candidates: Sequence[tuple[Any, ...]], seed: int) -> Rows:
        """Those of pairs outside the batch, side after side. A pair's candidates share one fresh draw."""
        examples, checked = (
            [x for side in zip(*candidates, strict=True) for x in side],
            self._checked(seed),
        )
        draw_rows = [
            *(len(checked) + k % len(candidates) for k in range(len(examples))),
            *range(len(checked)),
        ]
        draws = self._draws.only([self._row_of[place] for place in checked], seed)
        return self._checked_pass(examples, checked, draw_rows, draws)

    @cached_property
    def _counting(self) -> list[int] | None:
        """The real examples that have a gradient, if that is known. An ignored one can show nothing."""
        by_row = self._check.counting(self._real)
        return None if by_row is None else [k for k, row in enumerate(self._row_of) if by_row[row]]

    def _checked(self, first: int) -> list[int]:
        """The real examples that join a side pass."""
        places = self._counting or range(self._micro.size)
        return [places[(first + k) % len(places)] for k in range(_CHECKED)] if places else []

    def _pick(self, places: list[int]) -> Rows:
        rows = _select(self._real, [self._row_of[place] for place in places])
        return [x.to(param.dtype) for x, param in zip(rows, self._step.update.params, strict=True)]

    def _checked_pass(
        self, examples: list[Any], checked: list[int], draw_rows: list[int], draws: BatchDraws
    ) -> Rows:
        """Run some examples with the ``checked`` real ones after them, and give the former's gradients."""
        micro, count = self._micro, len(examples)
        if (
            len(draw_rows) == micro.size
        ):  # at the real size, a dependence on the size would not show
            draw_rows, checked = draw_rows[:-1], checked[:-1]
        found = self._side_pass(
            [*examples, *(micro.examples[place] for place in checked)], draw_rows, draws
        )
        if checked:
            self._check.compare(
                self._pick(checked), [x[count:] for x in found], (micro.size, len(draw_rows))
            )
        if not self._is_checked:
            self._check_in_other_company()
            self._is_checked = True
        found = [x[:count] for x in found]
        if examples and self._counting == []:
            self._check_without_real_examples(examples, found, draw_rows, draws)
        return found

    def _check_without_real_examples(
        self, examples: list[Any], found: Rows, draw_rows: list[int], draws: BatchDraws
    ) -> None:
        """No real example has a gradient, so one from the side pass must keep its own when run alone."""
        counting = self._check.counting(found) or []
        if any(counting):
            places = [counting.index(True)] * (
                3 if len(draw_rows) == 2 else 2
            )  # another batch size
            alone = self._side_pass(
                [examples[k] for k in places], [draw_rows[k] for k in places], draws
            )
            self._check.compare(_select(found, places), alone, (len(draw_rows), len(places)))

    def _check_in_other_company(self) -> None:
        """Check further, where the first side pass may have had the real padding or divisor by chance."""
        for places in filter(None, self._other_company()):
            draw_rows = [self._row_of[place] for place in places]
            found = self._side_pass(
                [self._micro.examples[place] for place in places], draw_rows, self._draws
            )
            self._check.compare(self._pick(places), found, (self._micro.size, len(places)))

    def _other_company(self) -> Iterator[list[int]]:
        """Batches of real examples with less padding than the real one, or another share that counts."""
        size, counting = self._micro.size, self._counting
        lengths = [sum(map(math.prod, shapes(example))) for example in self._micro.examples]
        has_padding = len(set(lengths)) > 1
        if counting is not None:
            if has_padding or len(counting) < size or not self._check.knows_divisors:
                # The shortest example that counts. Twice, since code that squeezes fails on one.
                yield sorted(counting, key=lengths.__getitem__)[:1] * 2
            return
        # Any example may be an ignored one, so all take part.
        if has_padding:
            longest = max(lengths)
            shorter = [place for place in range(size) if lengths[place] < longest]
            yield shorter * 2 if len(shorter) == 1 else shorter
        if size and not self._check.knows_divisors:
            yield [*range(size), 0]

    def _side_pass(self, examples: list[Any], draw_rows: list[int], draws: BatchDraws) -> Rows:
        """The gradients of some examples, each with the ``draws`` of its entry in ``draw_rows``."""
        params, rows = self._step.update.params, self._rows_of(examples)
        in_row_order = [draw_row for _, draw_row in sorted(zip(rows, draw_rows, strict=True))]
        _clear(params)
        loss = side_loss(self._runner, self._micro, examples, draws.mode(in_row_order))
        if loss is not None and loss.requires_grad:
            self._check.read_loss(loss, len(examples), self._runner.weight)
            # The runner's loss is divided by the number of processes, and the real one is not.
            torch.autograd.grad(
                scaled(loss, self._step.world_size), _leaves(loss), allow_unused=True
            )
        found = as_rows(_clear(params), len(examples))
        if rows != sorted(rows):
            found = _select(found, rows)
        return [x.to(param.dtype) for x, param in zip(found, params, strict=True)]

    def _rows_of(self, examples: Sequence[Any]) -> list[int]:
        """Each example's row in their batch. Where it cannot be found, the checks test the usual order."""
        usual = list(range(len(examples)))
        if len(examples) < 2 or self._micro.is_plainly_made or not is_on_host(examples[0]):
            return usual
        return row_order(partial(self._runner.collate, self._micro), examples) or usual


def _select(rows: Rows, chosen: list[int]) -> Rows:
    index = upload(chosen, rows[0].device, torch.long)
    return [x.index_select(0, index) for x in rows]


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
