"""The ``RiskCertificate`` callback.

This file refuses whatever breaks a condition of the certificate, decides when to go over the
training set, and keeps the resulting loss only while the model stays the same.
``certificate_start.py`` checks the data, ``shifts.py`` connects the metric to the training, and
``base.py`` logs the values.
"""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_cmi._base.arguments import (
    choices_setting,
    confidence_setting,
    count_setting,
    num_folds_setting,
)
from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.run import Run
from lightning_cmi._base.search import search_size
from lightning_cmi._base.stored import CERTIFICATE, State
from lightning_cmi._callbacks.base import watching_callbacks
from lightning_cmi._callbacks.certificate_start import (
    CertificateStart,
    check_data,
    dependence_on_batch,
)
from lightning_cmi._callbacks.closing import ClosingCallback
from lightning_cmi._callbacks.fit import Fit, Start
from lightning_cmi._callbacks.shifts import ShiftFit
from lightning_cmi._callbacks.update_guard import call_after_updates
from lightning_cmi._data.examples import Source
from lightning_cmi._data.folds import Folds
from lightning_cmi._data.members import check_eval_dataset
from lightning_cmi._data.sample import Sample
from lightning_cmi._lightning import assumptions
from lightning_cmi._lightning.certificate_conditions import CertificateConditions
from lightning_cmi._lightning.certificate_table import certificate_table
from lightning_cmi._lightning.default_loss import LossKind
from lightning_cmi._lightning.evaluator import Loss, check_loss
from lightning_cmi._lightning.outside_changes import OutsideChanges
from lightning_cmi._lightning.training_loss import ModelVersion, TrainingLoss
from lightning_cmi._measure.comparisons.comparison import Comparison
from lightning_cmi._measure.comparisons.folds import FoldComparison
from lightning_cmi.metrics._certificate import RISK_KEY, Certificate
from lightning_cmi.metrics._collection import RunMetrics, certificate_metrics
from lightning_cmi.metrics._keyed import KeyedMetric

_BROKEN = "RiskCertificate cannot certify this training, which breaks a condition of the proof."
_DATA_CHANGED = (
    "The training examples have changed since the run began, as when labels are cleaned. Train and "
    "evaluate on one fixed set."
)
_SEVERAL = "A Trainer takes one RiskCertificate. For another confidence, use `risk_certificate`."
_OTHER_WEIGHTS = (
    "The module's weights have changed since its fit ended, as by `ckpt_path='best'`, so the "
    "certificate is not for them. Call `compute()` straight after `fit`. For a checkpoint's own "
    "certificate, train with `every_n_epochs=1`, and load its state into a new RiskCertificate."
)
_SCALER = (
    "RiskCertificate will stop this run if the GradScaler skips a step, which it does sooner or "
    "later. Prefer `precision='bf16-mixed'`."
)
_SOME_COPIES = (
    "{} training examples are exact copies of others. The certificate holds if they recur by "
    "chance, as they would in test data. If you have added them, take them out."
)


@dataclass(kw_only=True)
class _CertificateFit(ShiftFit):
    """The fit of a ``RiskCertificate``.

    Attributes:
        assumptions: Watches the conditions of the certificate.
        training_loss: Goes over the training set.
        outside_changes: Watches for changes to the model that are not the optimizer's.
        evaluated: The model whose loss this fit has given the metric, or None.
        has_trained: Whether a training step has run in this fit.
        broken_condition: The refusal, if a condition has broken since then.
    """

    assumptions: CertificateConditions
    training_loss: TrainingLoss
    outside_changes: OutsideChanges
    evaluated: ModelVersion | None = None
    has_trained: bool = False
    broken_condition: str | None = None


class RiskCertificate(ClosingCallback):
    r"""Certifies the true error of the weights that a fit ends with, without held-out data.

    With a probability of at least ``confidence``, over the draw of the data and the run, the
    model's expected loss on a new example is at most ``certificate/risk``. That is no estimate, and
    needs no interval. The callback only watches, so training is the same without it. The optimizer
    must add noise: use :class:`LangevinDynamics`, :class:`NoisyOptimizer` or Opacus's. Large
    batches and few steps give the lowest certificates. :doc:`/certificate` is the guide.

    The :math:`n` training examples are dealt at random into :math:`K` *folds* of sizes :math:`n_k`,
    which are all trained on. A fold's *shift* :math:`\delta_{k,t}` is how much update :math:`t`
    would have differed without it, in units of the noise. With :math:`\varepsilon_t` the update's
    standard normal noise, each fold has the log-likelihood ratio

    .. math:: \mathrm{llr}_k = \sum_t \left( \frac{1}{2} \|\delta_{k,t}\|^2
        - \langle \varepsilon_t, \delta_{k,t} \rangle \right)

    Let :math:`\hat{R}` be the mean training loss in eval mode, :math:`M` the ``choices``,
    :math:`1 - \alpha` the ``confidence``, and :math:`\mathrm{kl}` the KL divergence between two
    coin flips. The certificate is the largest :math:`r` with

    .. math:: \mathrm{kl}(\hat{R} \,\|\, r) \le \frac{1}{n} \left( \sum_k \left( \mathrm{llr}_k
        + \ln(2 \sqrt{n_k}) \right) + K \, \ln\,\frac{M}{\alpha} \right)

    ``certificate/information`` is :math:`\sum_k \mathrm{llr}_k / n`, and is logged all along.
    ``certificate/train`` is :math:`\hat{R}`. It and the certificate take a pass over the training
    set. That runs when the fit ends, after any weight averaging, and also every ``every_n_epochs``
    and in ``compute()``.

    The examples must be independent draws from the test distribution, and must reach the model
    only through the optimizer's gradient. So the starting weights, the preprocessing, the batch
    order and the schedule must not depend on them. The callback cannot check all of that, and never
    what pretrained weights have been trained on.

    One callback belongs to one model. Fitting again, or resuming from a checkpoint, continues its
    sums.

    Args:
        num_folds: :math:`K`, from 2 to 64. More folds lower the information a little, and raise the
            other terms. Each takes the memory of one gradient.
        confidence: The probability with which the certificate holds, between 0 and 1.
        choices: The number of models, fixed beforehand, among which you may pick this one in any
            way: settings × seeds × checkpoints, up to :math:`10^{300}`. A search must count every
            setting that it could have reached. Only the logarithm enters, so be generous.
            :func:`find_noise` multiplies the number by the size of its own grid.
        loss: A function of ``(module, batch)`` that returns each example's loss in [0, 1], with
            shape (batch,). The default is the 0-1 loss of the highest score, or, with a label for
            each token, the share of wrong tokens. For the default, a batch must be
            ``(inputs, labels, ...)`` or a dict with ``labels``.
        eval_dataset: The training examples in the same order, with the evaluation transforms. An
            augmented training set needs it.
        every_n_epochs: Also certify the weights after every so many epochs. Each certificate holds
            by itself. To pick among them, count them in ``choices``.
        engine: How the shifts are computed, as for :class:`CMIBound`.
        seed: Deals the folds. None follows ``seed_everything``.

    Raises:
        ValueError: If an argument is out of its range.
        UnsupportedSetupError: From ``fit``, if the values cannot be exact for the training, or if
            it breaks a condition of the proof, as running statistics or copies in the data do.

    Example:
        >>> import pytorch_lightning as pl
        >>> import torch
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> from lightning_cmi import NoisyOptimizer, RiskCertificate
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
        ...         sgd = torch.optim.SGD
        ...         return NoisyOptimizer(self.parameters(), sgd, gradient_noise=0.02, lr=2.0)
        >>> inputs = torch.randn(1000, 4)
        >>> train = TensorDataset(inputs, (inputs[:, 0] > 0).long())
        >>> certificate = RiskCertificate(num_folds=2)
        >>> trainer = pl.Trainer(
        ...     callbacks=[certificate], max_epochs=10, accelerator="cpu", barebones=True
        ... )
        >>> trainer.fit(Classifier(), DataLoader(train, batch_size=1000))
        >>> sorted(certificate.compute())
        ['certificate/information', 'certificate/risk', 'certificate/train']
        >>> bool(certificate.compute()["certificate/risk"] < 0.25)
        True
    """

    _format = CERTIFICATE
    _ends_after_all_hooks = True
    _fit: _CertificateFit | None
    _running_fit: _CertificateFit

    def __init__(
        self,
        *,
        num_folds: int = 5,
        confidence: float = 0.95,
        choices: int | float = 1,
        loss: Loss | None = None,
        eval_dataset: Dataset | None = None,
        every_n_epochs: int | None = None,
        engine: str = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__(RunMetrics(), engine, seed, hide_batches=False)
        self._num_folds = num_folds_setting(num_folds)
        self._confidence = confidence_setting(confidence)
        # The user's own `choices` must cover early stopping. A search's grid comes on top of them.
        self._choices = choices_setting(choices)
        self._search_size = search_size()  # above 1 inside `find_noise`
        self._paid_choices = choices_setting(self._choices * self._search_size)
        self._loss = check_loss(loss)
        self._loss_kind: LossKind = "loss"  # a fit finds out what the default loss is
        self._eval_dataset = check_eval_dataset(eval_dataset)
        #: The module that was last trained or tested, to notice that its weights are replaced.
        self._module: weakref.ref[Any] | None = None
        self._every_n_epochs = every_n_epochs
        if every_n_epochs is not None:
            self._every_n_epochs = count_setting("every_n_epochs", every_n_epochs)

    def compute(self) -> dict[str, Tensor]:
        """Return the current value of every logged key, as float64 scalars on the CPU.

        During a fit, this goes over the training set. Outside a fit, the callback cannot run the
        model. So after Ctrl-C, or from a checkpoint that was saved between two passes over the
        training set, the result has only ``certificate/information``.

        Raises:
            RuntimeError: If the callback has not seen any training.
            UnsupportedSetupError: If a check has failed, or a condition is broken.
            ValueError: If the module has been given other weights since the certificate was made.
        """
        run = self._valid_run()
        fit = self._fit
        if fit is None:
            if self._has_other_weights(run):
                raise ValueError(_OTHER_WEIGHTS)
            return self._metrics.compute()
        self._go_over_training_set(fit)
        values = self._metrics.compute()
        if assumptions.averaging_callback(fit.trainer):
            self._drop_loss()  # a checkpoint would store it beside the averaged weights
        return values

    def folds(self) -> dict[str, Tensor]:
        """Return the folds, and what the run has revealed of each.

        Returns:
            A dict of two tensors.

            - ``fold``: each index's fold, of shape (len(dataset),). It is -1 for an index that the
              sampler never gives.
            - ``llr``: each fold's log-likelihood ratio so far, of shape (num_folds,).
        """
        fold = torch.from_numpy(Folds.of_run(self._valid_run()).of_index).long()
        (sums,) = self._metrics.sums()
        return {"fold": fold, "llr": sums.llr}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_module": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Also note the module of a test, which may load other weights into it."""
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            self._module = weakref.ref(pl_module)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        """Before the first update, check the conditions that show only once a step has run."""
        super().on_before_optimizer_step(trainer, pl_module, optimizer)
        fit = self._running_fit
        if not fit.has_trained:
            fit.has_trained = True
            self._act_on_conditions(fit, fit.assumptions.broken())

    # Starting.

    def _load(self, stored: State, file: object = None) -> None:
        """Load a state. Of its ``choices`` and ``confidence`` and our own, the higher apply."""
        state = self._format.read(stored, file)
        run = dict(state["run"])
        run["choices"] = max(self._paid_choices, run["choices"])
        run["confidence"] = max(self._confidence, run["confidence"])
        super()._load({**state, "run": run}, file)
        if run != state["run"]:  # then the certificates so far are too low, and must not be plotted
            self._history.curves.pop(RISK_KEY, None)

    def _start(self, trainer: Any, ranks: Ranks, train: Source | None, seed: int) -> Start:
        problems = self._setup_problems(trainer)
        if sum(isinstance(callback, RiskCertificate) for callback in trainer.callbacks) > 1:
            problems.append(_SEVERAL)
        settings = {
            "num_folds": self._num_folds,
            "confidence": self._confidence,
            "choices": self._paid_choices,
        }
        return check_data(
            trainer,
            train,
            problems,
            settings,
            seed,
            loss=self._loss,
            eval_dataset=self._eval_dataset,
        )

    def _run_problems(self, run: Run, earlier: Run | None, ranks: Ranks) -> list[str | None]:
        found = super()._run_problems(run, earlier, ranks)
        if earlier is not None and earlier.seed != run.seed:
            found.append(
                f"The earlier steps had the folds of `seed={earlier.seed}`. Continue with that "
                "seed or with None, or start from scratch with a new RiskCertificate."
            )
        return found

    def _built_in_metrics(self, run: Run) -> list[KeyedMetric]:
        return certificate_metrics(run)

    def _assumptions(
        self, trainer: Any, data: Sequence[Source], ranks: Ranks
    ) -> assumptions.Assumptions:
        callbacks = watching_callbacks(trainer)
        return CertificateConditions(
            trainer,
            data,
            ranks,
            our_keys=lambda: {key for callback in callbacks for key in callback._metrics.names},
            choices=self._choices,
            every_n_epochs=self._every_n_epochs,
        )

    def _comparison(self, start: Start, run: Run) -> Comparison:
        checked, _ = start.samples
        return FoldComparison(
            members=Sample(checked.source, []),
            replacements=(),
            hide_batches=False,
            seed=run.seed,
            earlier_updates=run.updates,
            folds=Folds.of_run(run),
        )

    def _attach(self, fit: Fit, start: Start) -> _CertificateFit:
        assert isinstance(start, CertificateStart)
        shift_fit = super()._attach(fit, start)
        if start.survey.num_copies:
            fit.dashboard.warn(_SOME_COPIES.format(start.survey.num_copies), UserWarning)
        if getattr(fit.trainer.precision_plugin, "scaler", None) is not None:
            fit.dashboard.say(_SCALER)
        module, training_loss = fit.trainer.lightning_module, start.training_loss
        self._module = weakref.ref(module)
        shift_fit.pipeline.engine.evaluate = training_loss.activations

        outside_changes = OutsideChanges(module, training_loss.activations)
        shift_fit.pipeline.observers.append(outside_changes.before_update)
        call_after_updates(fit.trainer, outside_changes.after_update, self._stack)
        call_after_updates(fit.trainer, self._drop_loss, self._stack)
        return _CertificateFit(
            **vars(shift_fit), training_loss=training_loss, outside_changes=outside_changes
        )

    # The conditions.

    def _act_on_conditions(self, fit: Fit, broken: Iterable[str]) -> None:
        """Refuse, where the other callbacks warn. Once a step has run, the refusal is for good."""
        if not (messages := list(broken)):
            return
        refusal = "\n- ".join([_BROKEN, *messages])
        if self._fit is not None and self._fit.has_trained:
            self._fit.broken_condition = refusal
        raise UnsupportedSetupError(refusal)

    def _progress(self) -> dict[str, Any]:
        fit = self._running_fit
        progress = super()._progress()
        progress["problem"] = progress["problem"] or fit.broken_condition
        # A checkpoint says which weights its certificate is for.
        progress["weights"] = fit.evaluated.weights_hash if fit.evaluated else None
        return progress

    # The training loss.

    @property
    def _metric(self) -> Certificate:
        metric = self._metrics[RISK_KEY]
        assert isinstance(metric, Certificate)
        return metric

    def _go_over_training_set(self, fit: _CertificateFit) -> None:
        """Give the metric the current model's loss, unless it has that already.

        1. Check the conditions, some of which the starting weights may have hidden.
        2. Evaluate all examples, and check that they are still the same.
        3. Warn of what cannot be judged.
        """
        self._act_on_conditions(fit, fit.assumptions.broken())
        if fit.pipeline.engine.carries_examples:
            self._act_on_conditions(fit, [assumptions.CARRIED])
        self._drop_outdated_loss()
        if fit.evaluated is not None:
            return
        if assumptions.has_diverged(fit.trainer.lightning_module):
            self._metric.set_loss(math.nan)
            return
        self._act_on_conditions(fit, dependence_on_batch(fit.training_loss))

        evaluation = fit.training_loss.evaluate()
        if [evaluation.fingerprint] != self._valid_run().data:
            self._act_on_conditions(fit, [_DATA_CHANGED])
        self._metric.set_loss(evaluation.mean_loss)
        self._loss_kind = fit.training_loss.loss_kind
        fit.evaluated = fit.training_loss.model_version()

        is_averaged = assumptions.averaging_callback(fit.trainer) is not None
        if warning := fit.outside_changes.warning(is_averaged=is_averaged):
            fit.dashboard.warn(warning, UserWarning)

    def _drop_loss(self, *hook_arguments: Any) -> None:
        """Take back from the metric any loss that this fit has given it."""
        if self._fit is not None and self._fit.evaluated is not None:
            self._metric._forget_loss()
            self._fit.evaluated = None

    def _drop_outdated_loss(self) -> bool:
        """Take it back if a hook has changed the model since, and say whether that was so."""
        fit = self._fit
        if fit is None or fit.evaluated is None:
            return False
        is_outdated = fit.evaluated.differs_from(fit.training_loss.model_version())
        if is_outdated:
            self._drop_loss()
        return is_outdated

    def _evaluate_model(self) -> None:
        self._drop_outdated_loss()  # a new one for every checkpoint would cost too much

    def _hand_out_metrics(self) -> None:
        self._drop_outdated_loss()

    def _stop_evaluating(self) -> None:
        self._drop_loss()

    def _has_other_weights(self, run: Run) -> bool:
        """Outside a fit: whether the module no longer holds the weights that were certified."""
        module = self._module() if self._module else None
        if module is None or run.weights is None or not self._metric._knows_loss():
            return False
        return assumptions.weights_hash(module) != run.weights

    # Reporting.

    def _is_evaluation_due(self, trainer: Any) -> bool:
        """Whether a report is to go over the training set."""
        interval = self._every_n_epochs
        if interval and trainer.is_last_batch and (trainer.current_epoch + 1) % interval == 0:
            return True
        # The last checkpoint is to hold the certificate, unless it will hold averaged weights.
        is_last_step = trainer.global_step == trainer.estimated_stepping_batches
        return is_last_step and not assumptions.averaging_callback(trainer)

    def _report(self) -> None:
        """Report. If a hook has changed the model since the last report, report that step again."""
        fit = self._fit
        if fit is not None and self._drop_outdated_loss():
            # The dashboard writes a key once a step, unless it has been withdrawn in between.
            super()._publish()
            fit.reported_updates = None
        super()._report()

    def _publish(self) -> None:
        fit = self._running_fit
        if self._is_evaluation_due(fit.trainer):
            self._go_over_training_set(fit)
        super()._publish()

    # Ending.

    def _finish(self) -> None:
        """Certify the model that the fit has ended with, and log, print and store the result."""
        fit = self._running_fit
        self._report()
        self._go_over_training_set(fit)
        super()._publish()
        for doubt in fit.assumptions.doubts():
            fit.dashboard.warn(doubt, UserWarning)
        task = fit.training_loss.task
        keys = [getattr(one, "monitor", None) for one in fit.trainer.checkpoint_callbacks]
        table = certificate_table(self._metrics, self._valid_run(), task, list(filter(None, keys)))
        self._print_table(table)
        self._write_state()
        fit.evaluated = None  # so that `_close` leaves this last loss with the metric

    def _close(self) -> None:
        """A fit that has not ended normally leaves no certificate."""
        self._drop_loss()
        super()._close()
