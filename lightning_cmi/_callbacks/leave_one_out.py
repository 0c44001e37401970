"""The ``LeaveOneOutBound`` callback.

This file chooses the members. Before a value is read, it evaluates them and hands their losses to
the metric. ``shifts.py`` connects the metric to the training, and ``base.py`` logs the values.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_cmi._base.arguments import count_setting
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.run import Run
from lightning_cmi._base.stored import LEAVE_ONE_OUT
from lightning_cmi._callbacks.closing import ClosingCallback
from lightning_cmi._callbacks.fit import Fit, Start
from lightning_cmi._callbacks.shifts import ShiftFit
from lightning_cmi._callbacks.update_guard import call_after_updates
from lightning_cmi._data import members as checks
from lightning_cmi._data.examples import Source
from lightning_cmi._data.loaders import poisson_rate
from lightning_cmi._data.sample import Sample
from lightning_cmi._lightning import assumptions
from lightning_cmi._lightning.evaluation_budget import EvaluationBudget
from lightning_cmi._lightning.evaluator import Loss, check_loss, forward_problem, nan_problem
from lightning_cmi._lightning.member_losses import MemberLosses
from lightning_cmi._lightning.risk_table import risk_table
from lightning_cmi._lightning.run_size import MEMBERS
from lightning_cmi._lightning.step_predictions import STEP_ERRORS
from lightning_cmi._state.weights import current_norms
from lightning_cmi.metrics._collection import RunMetrics, member_metrics
from lightning_cmi.metrics._keyed import KeyedMetric
from lightning_cmi.metrics._leave_one_out import RISK, LeftOutMetric

_DEPENDS_ON_BATCH = checks.DEPENDS_ON_BATCH.format(key=RISK.name)
_ONE_BY_ONE = (
    "LeaveOneOutBound evaluates the members one by one, which is slow, because the `collate_fn` is "
    "random or reorders its examples."
)
_CANNOT_RUN = (
    "The model could not run after the last `on_train_end` hook: {error!r}. So the values of "
    "LeaveOneOutBound are for the weights as they were at its own `on_train_end`."
)


class _Moment(NamedTuple):
    """A point in the training. The user's hooks may change the weights between two updates."""

    updates: int
    weights_hash: int
    norms: list[float]  # the hash is only of each parameter's first values


@dataclass(frozen=True, kw_only=True)
class _LeaveOneOutStart(Start):
    """A start that has got as far as evaluating the members, with the ``losses`` that did so."""

    losses: MemberLosses


@dataclass(kw_only=True)
class _LeaveOneOutFit(ShiftFit):
    """The fit of a ``LeaveOneOutBound``.

    Attributes:
        losses: Evaluates the members.
        budget: Decides which reports can afford an evaluation.
        may_evaluate: False once the model must not be run any more.
        evaluated_at: When the metric was given the losses that it holds, or None.
        published_at: The same for the values that were published last.
    """

    losses: MemberLosses
    budget: EvaluationBudget
    may_evaluate: bool = True
    evaluated_at: _Moment | None = None
    published_at: _Moment | None = None


class LeaveOneOutBound(ClosingCallback):
    r"""Logs an estimate of a bound on the expected test error, without held-out data.

    The bound is about your training method, with one example fewer: it limits the test error on
    average over training sets and runs. For the error of one model, use :class:`RiskCertificate`.
    The callback only watches, so training is the same without it. The optimizer must add noise: use
    :class:`LangevinDynamics`, :class:`NoisyOptimizer` or Opacus's. :doc:`/test-error` is the guide.

    The callback follows :math:`m` training examples (*members*). A member's *shift*
    :math:`\delta_t` is how much update :math:`t` would have differed without it, in units of the
    noise. With :math:`\varepsilon_t` the update's standard normal noise, each member has the
    log-likelihood ratio

    .. math:: \mathrm{llr} = \sum_t \left( \frac{1}{2} \|\delta_t\|^2
        - \langle \varepsilon_t, \delta_t \rangle \right)

    The factor :math:`e^{-\mathrm{llr}}` says how likely the run's updates would have been without
    the member. Weighted by it, the member's loss :math:`\ell` at the current weights stands for its
    loss in a run that never saw it:

    .. math:: \text{risk/bound} = \frac{1}{m} \sum_{\text{members}} \left( 1
        - \min(e^{-\mathrm{llr}}, 10) \, (1 - \ell) + \sum_t H_t \right)

    Each :math:`H_t` has the mean 0, and only makes the estimate less noisy. The callback also logs
    the ends of the 95% interval (``risk_low/bound`` and ``risk_high/bound``), the members' mean
    loss (``risk/train``), how far the run gives them away (``risk/tv``), and, if there is one
    validation loader, the loss on some of its examples (``risk/held_out``).

    Each logged value takes an evaluation of the members. So values are logged only as often as
    keeps the evaluated examples to an eighth of the trained ones, and always at the first logging
    step and at the last update. During a fit, ``compute()``, ``members()``, ``state_dict()`` and
    ``metrics`` evaluate the members if the weights have moved, and so are always current. The final
    value is for the weights after all ``on_train_end`` hooks.

    One callback belongs to one model. Fitting again, or resuming from a checkpoint, continues its
    sums.

    Args:
        num_members: How many training examples to follow, up to 10,000,000. The number is cut down
            to the size of the training set, and must then be at most 1,000,000. The default is
            1,024. A short run halves that, down to 64, until it is to train on 16 examples for each
            member.
        loss: A function of ``(module, batch)`` that returns each example's loss in [0, 1], with
            shape (batch,). The default is the 0-1 loss of the highest score, or, with a label for
            each token, the share of wrong tokens. For the default, a batch must be
            ``(inputs, labels, ...)`` or a dict with ``labels``.
        eval_dataset: The training examples in the same order, with the evaluation transforms. Pass
            it if the training set is augmented.
        engine: How the shifts are computed, as for :class:`CMIBound`.
        seed: Chooses the members. None follows ``seed_everything``.
        hide_batches: Whether to compute ``llr`` without revealing which batches held the member.
            That tightens the bound for the same run. It needs a :class:`PoissonSampler`, and costs
            an extra pass over all members at every update.

    Raises:
        ValueError: If an argument is out of its range.
        UnsupportedSetupError: From ``fit``, if the values cannot be exact for the training.

    Example:
        >>> import pytorch_lightning as pl
        >>> import torch
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> from lightning_cmi import LangevinDynamics, LeaveOneOutBound
        >>> class Classifier(pl.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(4, 2)
        ...     def forward(self, inputs):
        ...         return self.layer(inputs)
        ...     def training_step(self, batch):
        ...         inputs, labels = batch
        ...         return torch.nn.functional.cross_entropy(self(inputs), labels)
        ...     def configure_optimizers(self):
        ...         return LangevinDynamics(self.parameters(), lr=0.1, beta=100)
        >>> train = TensorDataset(torch.randn(16, 4), torch.arange(16) % 2)
        >>> bound = LeaveOneOutBound(num_members=8)
        >>> trainer = pl.Trainer(callbacks=[bound], max_epochs=1, accelerator="cpu", barebones=True)
        >>> trainer.fit(Classifier(), DataLoader(train, batch_size=8))
        >>> sorted(bound.compute())
        ['risk/bound', 'risk/train', 'risk/tv', 'risk_high/bound', 'risk_low/bound']
        >>> bound.members()["loss"].shape
        torch.Size([8])
    """

    _format = LEAVE_ONE_OUT
    _ends_after_all_hooks = True
    _fit: _LeaveOneOutFit | None
    _running_fit: _LeaveOneOutFit
    #: Whether the user has fetched ``metrics``, and so may read them without the callback.
    _user_has_metrics = False

    def __init__(
        self,
        *,
        num_members: int | None = None,
        loss: Loss | None = None,
        eval_dataset: Dataset | None = None,
        engine: str = "auto",
        seed: int | None = None,
        hide_batches: bool = False,
    ) -> None:
        super().__init__(RunMetrics(), engine, seed, hide_batches=hide_batches)
        self._num_members = num_members
        if num_members is not None:
            self._num_members = count_setting("num_members", num_members)
        self._loss = check_loss(loss)
        self._eval_dataset = checks.check_eval_dataset(eval_dataset)

    def members(self) -> dict[str, Tensor]:
        """Return the members that are followed, and what the run has revealed of each.

        Returns:
            A dict of three tensors, each of shape (num_members,).

            - ``member``: the member's index in the training set.
            - ``llr``: its log-likelihood ratio so far.
            - ``loss``: its loss at the current weights, in eval mode.

        Raises:
            RuntimeError: If the callback has not seen any training.
        """
        run = self._valid_run()
        self._evaluate_model()
        (sums,) = self._metrics.sums()
        return {"member": torch.tensor(run.member), "llr": sums.llr, "loss": sums.loss}

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Log and store the values, which later hooks may read. The fit ends after those hooks."""
        self._running_fit.budget.waive()
        self._report()
        self._evaluate_model()
        self._write_state()
        super().on_train_end(trainer, pl_module)

    def _start(self, trainer: Any, ranks: Ranks, train: Source | None, seed: int) -> Start:
        problems = self._setup_problems(trainer)
        problems.append(forward_problem(trainer.lightning_module, self._loss))
        if train is None:
            return Start(problems)
        problems.append(checks.hidden_randomness_problem(train))
        problems.append(checks.length_problem(train, self._eval_dataset))
        if any(problems):
            return Start(problems)

        num_members = self._num_members or self._default_count(trainer, MEMBERS)
        members = Sample.choose(train, num_members, seed, "members")
        evaluated = checks.as_evaluated(members, self._eval_dataset)
        losses = MemberLosses(trainer, ranks, evaluated, self._loss, seed)
        problems.append(nan_problem(losses.try_out()))
        warnings = [
            checks.AUGMENTED.format(key=RISK.name) if losses.is_augmented() else None,
            checks.repeats_warning(members, RISK.name),
            checks.mismatch_warning(members, evaluated, RISK.name),
            _DEPENDS_ON_BATCH if losses.depends_on_batch() else None,
            assumptions.averaging_warning(trainer),
        ]
        is_full_batch = poisson_rate(trainer.train_dataloader) == 1  # then nothing can be hidden
        settings = {"hide_batches": self._hide_batches and not is_full_batch}
        run = Run(seed, settings, data=[members.fingerprint], member=members.indices)
        return _LeaveOneOutStart(problems, run, [members], warnings, losses=losses)

    def _built_in_metrics(self, run: Run) -> list[KeyedMetric]:
        return member_metrics(run)

    def _attach(self, fit: Fit, start: Start) -> _LeaveOneOutFit:
        assert isinstance(start, _LeaveOneOutStart)
        shift_fit = super()._attach(fit, start)
        losses = start.losses
        budget = EvaluationBudget(fit.trainer, self._metrics.names, losses.batch_size, losses.cost)
        if losses.batches.are_single:
            fit.dashboard.say(_ONE_BY_ONE)
        call_after_updates(fit.trainer, self._outdate_losses, self._stack)
        self._stack.callback(setattr, self._metric, "_notify_of_reading", None)
        if self._user_has_metrics:
            self._metric._notify_of_reading = self._evaluate_model
        return _LeaveOneOutFit(**vars(shift_fit), losses=losses, budget=budget)

    @property
    def _metric(self) -> LeftOutMetric:
        metric = self._metrics[RISK.name]
        assert isinstance(metric, LeftOutMetric)
        return metric

    def _outdate_losses(self, *hook_arguments: Any) -> None:
        """Take back the losses, since the weights have moved.

        The metric forgets them when it adds an update. But that comes before the weights move, and
        an observer of the user's may have had the members evaluated in between.
        """
        fit = self._running_fit
        if fit.evaluated_at is not None:
            self._metric._forget_loss()
            fit.evaluated_at = None

    def _evaluate_model(self) -> None:
        """Evaluate the members and hand their losses to the metric, unless it has them already."""
        fit = self._fit
        if fit is None or not fit.may_evaluate:
            return
        module = fit.trainer.lightning_module
        norms = current_norms(list(module.parameters()))
        now = _Moment(self._metrics.updates, assumptions.weights_hash(module), norms)
        if now == fit.evaluated_at:
            return
        metric = self._metric
        if assumptions.has_diverged(module):
            metric.set_loss(torch.full_like(metric.llr, math.nan))
        else:
            measured = fit.losses.measure()
            metric.set_loss(measured.members)
            metric._set_held_out(measured.held_out)
        fit.evaluated_at = now

    def _hand_out_metrics(self) -> None:
        self._user_has_metrics = True
        if self._fit is not None:
            self._metric._notify_of_reading = self._evaluate_model
            self._evaluate_model()

    def _stop_evaluating(self) -> None:
        if self._fit is not None:
            self._fit.may_evaluate = False

    def _publish(self) -> None:
        """Publish the values, if the budget allows the evaluation that they all need."""
        fit = self._running_fit
        if fit.budget.spend():
            self._evaluate_model()
            super()._publish()
            fit.published_at = fit.evaluated_at
        else:
            fit.reported_updates = None  # a later hook may yet need the values of this step

    def _finish(self) -> None:
        fit = self._running_fit
        task = fit.losses.task
        try:
            self._evaluate_model()
            task = fit.losses.task
            # This is checked again, since the starting weights may have hidden it.
            depends_on_batch = not self._metrics.diverged and fit.losses.depends_on_batch()
        except STEP_ERRORS as error:  # a hook has converted the model for export, for instance
            self._stop_evaluating()
            fit.dashboard.say(_CANNOT_RUN.format(error=error))
            depends_on_batch = False
        # A hook may have changed the weights since the last report. NaN weights always differ.
        if fit.evaluated_at != fit.published_at and not self._metrics.diverged:
            fit.dashboard.publish({})  # it writes a key once a step, unless that has been withdrawn
            super()._publish()
        if depends_on_batch:
            fit.dashboard.warn(_DEPENDS_ON_BATCH)
        self._print_table(risk_table(self._metrics, self._valid_run(), self._batching(), task))
        self._write_state()

    def _close(self) -> None:
        """Evaluate the members a last time, since the model is out of reach after the fit."""
        try:
            self._evaluate_model()
        finally:
            self._stop_evaluating()
            super()._close()
