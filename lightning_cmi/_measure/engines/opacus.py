"""Opacus as a source of per-example gradients for the layer-wise engine.

Opacus's hooks leave each example's gradient in ``grad_sample``, after a real pass and after a side
pass alike. So a twin gets the gradient that Opacus would have given it, even where that is not
the loss's true gradient, as with a weight penalty. ``ClippedExamples`` then clips each example as
Opacus does, by one norm or by one for each parameter.

There is no replay here: Opacus too needs every example to have a gradient of its own. So
``OpacusChoice`` turns each ``NeedsReplay`` into an error for the user.

The checks are those of any other run, apart from the replayed pair: real examples join each side
pass, and must get the gradient that they had in training. When an audit would be due, Opacus's sum
is compared with that of the clipped ``grad_sample``. To find the rows of a ``collate_fn`` that
reorders, each example of a measured batch is collated once more, and a twin gets its member's
dropout masks wherever it is sorted to.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.tensors import add, norm, scaled, subtract, upload
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._data.contents import is_on_host
from lightning_cmi._data.row_order import row_order
from lightning_cmi._measure.calibration.averaging import find_fixed_averaging
from lightning_cmi._measure.calibration.experiments import Calibration
from lightning_cmi._measure.calibration.plan import (
    NO_PLAN,
    LossReading,
    PendingReading,
    Plan,
    Reading,
)
from lightning_cmi._measure.checks.checked_rows import RowChoice
from lightning_cmi._measure.checks.ledger import SUM_EDITED
from lightning_cmi._measure.checks.schedule import is_audit_due
from lightning_cmi._measure.checks.tolerance import Rounding
from lightning_cmi._measure.comparisons.comparison import Request, outside_examples
from lightning_cmi._measure.comparisons.stand_in import FoldRows
from lightning_cmi._measure.comparisons.weighting import SUMMED, ClippedExamples
from lightning_cmi._measure.engines.draws import BatchDraws
from lightning_cmi._measure.engines.row_source import RealPass, RowSource
from lightning_cmi._measure.engines.side_pass import SidePass, SidePasses
from lightning_cmi._measure.step import COUPLED, MicroBatch, NeedsReplay, Runner, Step, side_loss
from lightning_cmi._optim.opacus import PrivateUpdate
from lightning_cmi._per_example.graph import walk
from lightning_cmi._per_example.groups import Table, add_to_table
from lightning_cmi._per_example.reader import BATCH_FIRST, RowGradients

#: A side pass may always hold this many pairs, however small the real batches are.
_MIN_PAIRS = 16
_WRONG_REDUCTION = (
    "An example's `grad_sample` changes with the size of its batch. Pass `loss_reduction='mean'` "
    "to `make_private` if the loss is a mean over the batch, and 'sum' if it is a sum."
)
#: A wrong ``loss_reduction`` doubles or halves the gradients when a batch is doubled.
_REDUCTION_RTOL = 0.3


@dataclass(frozen=True)
class OpacusPasses(SidePasses):
    """Side passes with Opacus's hooks on. Their gradients are not clipped yet."""

    @property
    def max_pairs(self) -> int:
        """The most pairs that fit in about the memory of the real pass."""
        return max(_MIN_PAIRS, self.micro.size // 2)

    def read(
        self, examples: Sequence[Any], draw_rows: Sequence[int], *, last_only: bool = False
    ) -> SidePass:
        """Run a pass, and take all its rows from ``grad_sample``, in the order of ``examples``."""
        params, size = list(self.plan.layouts), len(examples)
        places = _batch_rows(self.runner, self.micro, examples)
        # The masks are given in the order of the collated batch.
        draw_rows = [row for _, row in sorted(zip(places, draw_rows, strict=True))]
        _take_grad_samples(params)
        loss = side_loss(self.runner, self.micro, examples, self.draws.mode(draw_rows))
        if loss is None or not loss.requires_grad:
            raise NeedsReplay(_no_rows(size))
        graph = walk(loss, ())
        reading = cast(LossReading, LossReading.of(self.plan.averaging, graph, size))
        # Asking for every leaf runs the whole backward pass, and so every hook, but sets no `grad`.
        # The runner divides its loss by the number of processes and Opacus does not, so undo that.
        leaves: list[Any] = [GradientEdge(node, 0) for node in graph.leaves.values()]
        torch.autograd.grad(scaled(loss, self.runner.world_size), leaves, allow_unused=True)
        grads = _as_rows(_take_grad_samples(params), size)
        if places != sorted(places):
            index = upload(places, grads[0].device, torch.long)
            grads = [rows_of_param.index_select(0, index) for rows_of_param in grads]
        return SidePass(_row_gradients(self.plan, grads), reading, rescaling=1.0)


class OpacusRows(RowSource):
    """Takes per-example gradients from Opacus. See ``RowSource`` for what each method is for."""

    has_replay = False
    passes_type = OpacusPasses

    def __init__(self, runner: Runner, rounding: Rounding, ranks: Ranks) -> None:
        super().__init__(runner, rounding)
        self._ranks = ranks

    def prepare(self, step: Step) -> Step:
        """The step with the clipped examples' sum as its gradient. Opacus ignores ``grad``."""
        total = _update(step).clipped_sum
        problems = dict(step.problems)
        if is_audit_due(step.number) and len(_update(step).examples) == len(step.micro_batches):
            problems[SUM_EDITED] = self._sum_differs(step)
        if self._ranks.world_size > 1:
            total = [part.contiguous().clone() for part in total]
            self._ranks.add_up(total)
        return step.with_gradient(total, problems)

    @contextmanager
    def protected(self, params: Sequence[Tensor]) -> Iterator[None]:
        """Put back what Opacus keeps on the parameters. The runner does so for the layers."""
        saved = [dict(vars(param)) for param in params]

        def restore() -> None:
            for param, attributes in zip(params, saved, strict=True):
                vars(param).clear()
                vars(param).update(attributes)

        with UndoStack() as undo:
            undo.callback(restore)
            _take_grad_samples(params)
            yield

    def listen(
        self,
        plan: Plan,
        loss: Tensor,
        choice: RowChoice,
        micro: MicroBatch,
        factor: Tensor | float,
        *,
        totals: bool,
    ) -> PendingReading:
        """Opacus's own hooks read the real backward pass, so only the graph is read here."""
        return super().listen(NO_PLAN, loss, choice, micro, factor, totals=False)

    def plan(self, calibration: Calibration, step: Step, earlier: Plan) -> Plan:
        """Find the step's random draws, and check that the loss's divisor depends on no data."""
        params = step.update.params
        probes, _ = calibration.probes()
        if (averaging := find_fixed_averaging(probes)) is None:
            raise NeedsReplay(COUPLED)
        # The row checks assume that the last parameter is the one nearest to the loss.
        nearest = calibration.nearest_parameter
        ordered = sorted(params, key=lambda param: param is nearest)
        layouts = dict.fromkeys(ordered, BATCH_FIRST)
        plan = replace(calibration.draws_only, averaging=averaging, layouts=layouts)
        once, twice = (calibration.row_norms(plan, copies) for copies in (1, 2))
        if any(torch.allclose(twice, once * ratio, rtol=_REDUCTION_RTOL) for ratio in (0.5, 2)):
            if once.any():
                raise UnsupportedSetupError(_WRONG_REDUCTION)
            return replace(plan, saw_nothing=True)  # norms of 0 match any ratio
        return plan

    def real_pass(
        self,
        plan: Plan,
        step: Step,
        requests: Sequence[Request],
        micro: MicroBatch,
        earlier: Reading | None,
    ) -> RealPass:
        """Take the chosen rows from the real pass's ``grad_sample``."""
        update, runner = _update(step), self._runner
        if len(update.examples) != len(step.micro_batches) or micro.reading is None:
            raise NeedsReplay(
                "not every batch has exactly one backward pass. Let `training_step` return a loss"
            )
        grads = _as_rows(update.examples[step.micro_batches.index(micro)], micro.size)
        by_param = dict(zip(update.params, grads, strict=True))
        grads = [by_param[param] for param in plan.layouts]
        choice, batch_rows = micro.reading.choice, _batch_rows(runner, micro, micro.examples)
        gradients = _row_gradients(plan, grads)
        if micro.size:
            row_of = upload(batch_rows, grads[0].device, torch.long)  # (examples,)
            strengths = torch.linalg.vector_norm(grads[-1], dim=1)[row_of]
            # The row with the largest gradient is to be a padded one, so that it shows padding too.
            longest = upload(choice.longest_rows, row_of.device, torch.long)
            strongest = strengths.index_fill(0, longest, -1).argmax(0, keepdim=True)
            index = row_of[torch.cat([upload(choice.rows, row_of.device, torch.long), strongest])]
            chosen = _row_gradients(plan, [rows.index_select(0, index) for rows in grads])
            gradients = replace(chosen, strengths=strengths, strongest=strongest)
        else:  # an empty batch, for which a row of zeros gives later code the shapes
            gradients = _row_gradients(plan, [rows.new_zeros(1, rows.shape[1]) for rows in grads])
        weighting = ClippedExamples.of(update.params, update.max_norm)
        table = earlier.fold_differences if earlier else {}
        if micro.folds:
            _add_fold_differences(table, micro.folds, batch_rows, by_param, weighting)
        reading = replace(
            micro.reading, plan=plan, choice=choice, gradients=gradients, fold_differences=table
        )

        # An empty batch has drawn no dropout masks, so a twin or an absent member draws them.
        drawn = micro if micro.size else micro.holding(outside_examples(requests)[:1])
        seed = requests[0].seed
        draws = BatchDraws.of(runner, plan, drawn, {}, seed).only(batch_rows or [0], seed)
        # Opacus undoes the mean in `grad_sample`, so its rows are those of a sum.
        passes = OpacusPasses(runner, plan, micro, counts=SUMMED, draws=draws, weighting=weighting)
        return RealPass(reading, passes)

    def _sum_differs(self, step: Step) -> Tensor:
        """Whether clipping the examples here gives another sum than Opacus has."""
        update = _update(step)
        weighting = ClippedExamples.of(update.params, update.max_norm)
        ours = [torch.zeros_like(total).flatten() for total in update.clipped_sum]
        for grad_samples in update.examples:
            grads = _as_rows(grad_samples, len(grad_samples[0]))
            factors = weighting.factors(dict(zip(update.params, grads, strict=True)))
            ours = add(
                ours, [x.to(rows.dtype) @ rows for x, rows in zip(factors, grads, strict=True)]
            )
        theirs = [total.flatten() for total in update.clipped_sum]
        one_example = upload(update.max_norm, theirs[0].device).norm()
        allowed = self._rounding.tolerance.rtol * (norm(theirs) + one_example)
        return norm(subtract(theirs, ours)) > allowed


def _update(step: Step) -> PrivateUpdate:
    return cast(PrivateUpdate, step.update)


def _add_fold_differences(
    table: Table,
    folds: FoldRows,
    batch_rows: Sequence[int],
    grads: Mapping[Tensor, Tensor],
    weighting: ClippedExamples,
) -> None:
    """Add one micro-batch's part of each fold's difference to the table.

    Args:
        table: For each parameter, (folds, elements).
        folds: The examples of each fold.
        batch_rows: Each example's row in ``grads``.
        grads: For each parameter, the unclipped gradients, (rows, elements).
        weighting: Clips them.
    """
    device = next(iter(grads)).device
    combinations = folds.differences(SUMMED, device)
    row_of = upload(batch_rows, device, torch.long)
    # (folds, rows). The whole gradient is the sum of all rows, since Opacus drops penalties.
    of_rows = combinations.of_total[:, None].repeat(1, len(batch_rows))
    for group, examples in enumerate(combinations.groups):
        of_rows[:, row_of[examples]] += combinations.of_groups[:, group, None]
    for (param, rows), factors in zip(grads.items(), weighting.factors(grads), strict=True):
        add_to_table(table, param, of_rows * factors, rows)


def _take_grad_samples(params: Sequence[Tensor]) -> list[Any]:
    """What is in ``grad_sample``. The parameters are then ready for another pass."""
    found = [vars(param).get("grad_sample") for param in params]
    for param in params:
        vars(param).update(grad_sample=None, _forward_counter=0)
    return found


def _as_rows(grad_samples: Sequence[Any], size: int) -> list[Tensor]:
    """Per parameter, (size, elements): the ``grad_sample`` of a pass over ``size`` examples."""
    if not all(isinstance(grads, Tensor) and len(grads) == size for grads in grad_samples):
        raise NeedsReplay(_no_rows(size))
    return [grads.reshape(size, grads.shape[1:].numel()) for grads in grad_samples]


def _no_rows(size: int) -> str:
    return (
        f"a training step on {size} examples does not leave {size} gradients in `grad_sample`. Let "
        "it return a loss for every batch, with one row per example in every layer's input, and "
        "check `batch_first`"
    )


def _row_gradients(plan: Plan, grads: Sequence[Tensor]) -> RowGradients:
    """Some rows' gradients, which follow ``plan.layouts``, in the form that a layer rule gives."""
    params = list(plan.layouts)
    return RowGradients.of_dense(
        {param: rows.to(param.dtype) for param, rows in zip(params, grads, strict=True)},
        last=params[-1:],
    )


def _batch_rows(runner: Runner, micro: MicroBatch, examples: Sequence[Any]) -> list[int]:
    """Each example's row in their batch, since the ``collate_fn`` may sort them.

    Where that cannot be found it is the usual order, which the row checks then test.
    """
    usual = list(range(len(examples)))
    # A plainly made batch has the default `collate_fn`, which keeps the order.
    if len(examples) < 2 or micro.is_plainly_made or not is_on_host(examples[0]):
        return usual
    return row_order(partial(runner.collate, micro), examples) or usual
