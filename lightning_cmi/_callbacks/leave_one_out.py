"""The LeaveOneOutBound callback. It is wiring only."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_cmi._base.arguments import count_setting
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.run import Run
from lightning_cmi._base.stored import LEAVE_ONE_OUT, State
from lightning_cmi._callbacks.base import Fit, Start
from lightning_cmi._callbacks.shifts import ShiftCallback
from lightning_cmi._data import members as checks
from lightning_cmi._data.examples import Source
from lightning_cmi._data.loaders import poisson_rate
from lightning_cmi._data.sample import Sample
from lightning_cmi._lightning import assumptions
from lightning_cmi._lightning.evaluation_budget import EvaluationBudget
from lightning_cmi._lightning.member_losses import Loss, MemberLosses
from lightning_cmi._lightning.namespaces import overrides
from lightning_cmi._lightning.table import risk_table
from lightning_cmi.metrics._collection import RunMetrics, member_metrics
from lightning_cmi.metrics._keyed import KeyedMetric
from lightning_cmi.metrics._leave_one_out import RISK, LeftOutMetric

_NO_FORWARD = (
    "The module has no `forward`, which the default 0-1 loss calls on a batch's inputs. Define it, or pass `loss=`, a "
    "function of (module, batch) that returns each example's loss."
)
_NOT_A_NUMBER = "At the starting weights, a member's loss or scores are NaN. Check the data, `forward` and `loss`."
_DEPENDS_ON_BATCH = (
    "In eval mode, a prediction depends on the rest of its batch, as with batch statistics or padding without a mask. "
    "A member's loss then depends on other training examples, so `risk/bound` need not bound the test error. "
    "Use LayerNorm or GroupNorm, and mask the padding."
)
_ONE_BY_ONE = (
    "LeaveOneOutBound evaluates the members one by one, which is slow, because the `collate_fn` is random or reorders "
    "its examples."
)


class LeaveOneOutBound(ShiftCallback):
    """Logs an estimate of a bound on the expected test error, from the training set alone.

    It follows ``num_members`` training examples, and adds up how likely the run's updates would have been without each.
    Weighted by that, a member's loss stands for the loss of a run that never saw it. So ``risk/bound`` is about the
    training with one example fewer, averaged over data sets and runs, and is no certificate for one model. Training
    itself is untouched. The optimizer must be :class:`LangevinDynamics`, :class:`NoisyOptimizer` or Opacus's.

    Logging a value takes an evaluation of the members. So values are logged only as often as keeps the evaluated
    examples under half of the trained ones, and always at the last step. ``compute()`` is always current.

    One callback belongs to one model: fitting again, or resuming from a checkpoint, continues its sums.

    Args:
        num_members: How many training examples to follow, at most all.
        loss: A function of (module, batch) that gives one value in [0, 1] per example. By default it is the 0-1 loss
            of the highest score in ``module(batch[0])``, against ``batch[1]``.
        eval_dataset: The training set with the evaluation transforms, index for index.
        engine: As for :class:`CMIBound`.
        seed: Chooses the members. None follows ``seed_everything``.
        hide_batches: With a :class:`PoissonSampler`, do not tell the test which batches held the member. That tightens
            the bound, and costs a side pass over all members at every step.
    """

    _format = LEAVE_ONE_OUT

    def __init__(
        self,
        *,
        num_members: int = 1024,
        loss: Loss | None = None,
        eval_dataset: Dataset | None = None,
        engine: str = "auto",
        seed: int | None = None,
        hide_batches: bool = False,
    ) -> None:
        super().__init__(RunMetrics(), engine, seed, hide_batches)
        if loss is not None and not callable(loss):
            raise TypeError(
                f"`loss` is {loss!r}. Pass a function of (module, batch), or None for the 0-1 loss."
            )
        self._num_members, self._loss = count_setting("num_members", num_members), loss
        self._eval_dataset = checks.check_eval_dataset(eval_dataset)
        self._losses: MemberLosses | None = None
        self._budget: EvaluationBudget | None = None
        self._measured_at: tuple[int, int] | None = None

    def members(self) -> dict[str, Tensor]:
        """One entry per member: ``member`` (its index in the dataset), ``llr``, and its ``loss`` at present."""
        run, (sums,) = self._sound_run(), self._metrics.sums()
        return {"member": torch.tensor(run.member), "llr": sums.llr, "loss": sums.loss}

    def state_dict(self) -> State:
        """The sums, the members' present loss and what they belong to, as tensors and plain values."""
        self._refresh()
        return super().state_dict()

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self._budget:
            self._budget.add_batch()

    def __getstate__(self) -> dict[str, Any]:
        self._refresh()
        return {**super().__getstate__(), "_losses": None, "_budget": None}

    def _start(self, trainer: Any, ranks: Ranks, train: Source | None, seed: int) -> Start:
        problems = self._setup_problems(trainer)
        problems.append(
            _NO_FORWARD
            if not (self._loss or overrides(trainer.lightning_module, "forward"))
            else None
        )
        if train is None:
            return Start(problems)
        problems += [
            checks.hidden_randomness_problem(train),
            checks.length_problem(train, self._eval_dataset),
        ]
        if any(problems):
            return Start(problems)
        members = Sample.choose(train, self._num_members, seed, "members")
        evaluated = checks.as_evaluated(members, self._eval_dataset)
        self._losses, self._measured_at = (
            MemberLosses(trainer, ranks, evaluated, self._loss, seed),
            None,
        )
        problems.append(_NOT_A_NUMBER if self._losses.measure()[0].isnan().any() else None)
        warnings = [checks.AUGMENTED * self._losses.is_augmented(), checks.repeats_warning(members)]
        warnings += [
            checks.mismatch_warning(members, evaluated),
            _DEPENDS_ON_BATCH * self._losses.depends_on_batch(),
        ]
        warnings.append(assumptions.averaging_warning(trainer))
        is_full = poisson_rate(trainer.train_dataloader) == 1  # then there is nothing to hide
        run = Run(
            seed,
            {"hide_batches": self._hide_batches and not is_full},
            [members.fingerprint],
            members.indices,
        )
        return Start(problems, run, [members], warnings)

    def _our_metrics(self, run: Run) -> list[KeyedMetric]:
        return member_metrics(run)

    def _attach(self, fit: Fit, samples: Sequence[Sample]) -> None:
        super()._attach(fit, samples)
        self._metric._refresh = self._refresh
        losses = self._losses
        assert losses is not None
        self._budget = EvaluationBudget(
            fit.trainer, self._metrics.names, losses.batch_size, losses.cost
        )
        if losses.batches.are_single:
            fit.dashboard.say(_ONE_BY_ONE)

    @property
    def _metric(self) -> LeftOutMetric:
        metric = self._metrics[RISK.name]
        assert isinstance(metric, LeftOutMetric)
        return metric

    def _refresh(self) -> None:
        """Bring the losses up to date, unless they are."""
        if self._fit is None or self._losses is None:
            return
        module = self._fit.trainer.lightning_module
        if (now := (self._metrics.updates, assumptions.weights_hash(module))) != self._measured_at:
            if assumptions.has_diverged(module):
                self._metric.set_loss(torch.full_like(self._metric.llr, math.nan))
            else:
                members, held_out = self._losses.measure()
                self._metric.set_loss(members)
                self._metric._set_held_out(held_out)
            self._measured_at = now

    def _model_failed(self) -> None:
        if self._fit and (self._measured_at or [None])[0] != self._metrics.updates:
            self._metric._forget_loss()
        self._losses = None

    def _write(self, fit: Fit) -> None:
        """Every value needs the members' loss, so a report that the budget denies writes nothing."""
        if self._budget and self._budget.spend():
            super()._write(fit)
        else:
            fit.reported = -1  # a later hook may yet need the values of this step

    def _finish(self, fit: Fit) -> None:
        assert self._budget is not None
        self._budget.waive()
        self._report()
        if self._losses and not self._metrics.diverged and self._losses.depends_on_batch():
            fit.dashboard.warn(_DEPENDS_ON_BATCH)  # the starting weights may have hidden it
        fit.dashboard.say(risk_table(self._metrics, self._sound_run(), self._batching(fit)))
        self._leave_state(fit)

    def _close(self) -> None:
        try:
            self._refresh()  # the last chance to run the model
        finally:
            self._losses = self._budget = None
            super()._close()
