"""The metric of the certificate for the trained model. ``RiskCertificate`` logs it.

It keeps one ``llr`` for each fold of the training set, which each update adds to. The certificate
also needs the mean training loss at the current weights. The callback, or the user's own loop,
hands the metric that loss with ``set_loss``.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._base.arguments import choices_setting, confidence_setting
from lightning_cmi._base.tensors import transfer, wide_dtype
from lightning_cmi.functional._certificate import checked_fold_sizes, checked_loss, risk_certificate
from lightning_cmi.functional._sums import llr_increment
from lightning_cmi.metrics._keyed import Key, KeyedMetric, Sums

RISK_KEY = "certificate/risk"
TRAIN_KEY = "certificate/train"
INFORMATION_KEY = "certificate/information"

#: Stands for a loss that has not been measured at the current weights. NaN would mean divergence.
_UNKNOWN = -1.0
_NO_LOSS = (
    "The training loss at the current weights is not known, since every update outdates it. In a "
    "loop of your own, call `set_loss` after the last `update`. With the callback, call its own "
    "`compute()`, or resume a fit that has failed."
)


class Certificate(KeyedMetric):
    r"""Computes the certificate ``certificate/risk``, a limit on the true risk of one model.

    With probability at least ``confidence``, the mean loss of the trained weights on new examples,
    such as their test error, is at most the result. The :math:`n` training examples are dealt at
    random into :math:`K` *folds*, of :math:`n_k` examples each. For each fold, the metric adds up
    how much the run reveals of it:

    .. math::

        \mathrm{llr}_k = \sum_{\text{steps}}
        \left( \frac{1}{2} \|\delta_k\|^2 - \langle \varepsilon, \delta_k \rangle \right)

    Here :math:`\varepsilon` is a step's standard normal noise. The *shift* :math:`\delta_k` says
    how differently the step would have moved without fold :math:`k`, in units of the noise.
    :func:`~lightning_cmi.functional.risk_certificate` has the formula that turns these sums and the
    training loss into the certificate.

    Call :meth:`update` at **every** step of the run. After the last one call :meth:`set_loss`, and
    then :meth:`compute`. Under DDP, give every process the terms of the whole step and the loss of
    the whole training set. Nothing is then left to synchronise, and ``compute`` does not.

    Args:
        fold_sizes: How many examples each fold has. There are at least 2 folds.
        confidence: The least probability, over the data and the run, with which the certificate
            holds.
        choices: The number of models, fixed beforehand, among which you may then choose in any way:
            settings × seeds × checkpoints. At most 10³⁰⁰.

    Attributes:
        llr: The sum above for each fold, of shape (folds,).
        loss: The mean training loss at the current weights, a scalar. Each update makes it unknown.

    Raises:
        ValueError: If an argument is out of its range, or ``update`` gets another shape.
        RuntimeError: If ``compute`` is called with no ``set_loss`` since the last ``update``.

    Example:
        >>> import torch
        >>> from lightning_cmi.metrics import Certificate
        >>> metric = Certificate([500, 500])
        >>> metric.update(
        ...     squared_shift=torch.tensor([9.0, 4.0]), noise_product=torch.tensor([0.5, -1.0])
        ... )
        >>> metric.set_loss(0.05)
        >>> metric.compute()
        tensor(0.1067, dtype=torch.float64)
    """

    llr: Tensor
    loss: Tensor

    def __init__(
        self, fold_sizes: Sequence[int] | Tensor, *, confidence: float = 0.95, choices: int = 1
    ) -> None:
        # A cached value would outlive `set_loss`.
        super().__init__(compute_with_cache=False, sync_on_compute=False)
        self.fold_sizes = checked_fold_sizes(fold_sizes)
        self.confidence = confidence_setting(confidence)
        self.choices = choices_setting(choices)
        starts = {
            "llr": torch.zeros(len(self.fold_sizes), dtype=torch.float64),
            "loss": torch.tensor(_UNKNOWN, dtype=torch.float64),
        }
        for name, start in starts.items():
            self.add_state(name, start, dist_reduce_fx=_common_value, persistent=True)

    @property
    def possible_keys(self) -> Sequence[Key]:
        """The certificate, the training loss and the information. None of them is ever pooled."""
        n = sum(self.fold_sizes)
        return (
            Key(RISK_KEY, "Certificate", self._risk, pooled=False),
            Key(TRAIN_KEY, "Training loss", lambda sums: sums.loss, pooled=False),
            Key(INFORMATION_KEY, "Information", lambda sums: sums.llr.sum() / n, pooled=False),
        )

    @property
    def keys(self) -> Sequence[Key]:  # type: ignore[override]
        """The keys that have a value at present. It waits for the device."""
        risk, train, information = self.possible_keys
        if self._knows_loss():
            return (risk, train, information)
        return (information,)

    def update(self, squared_shift: Tensor, noise_product: Tensor) -> None:
        r"""Add one training step.

        Args:
            squared_shift: :math:`\|\delta_k\|^2` for each fold, of shape (folds,).
            noise_product: :math:`\langle \varepsilon, \delta_k \rangle`, in the same shape.
        """
        squared_shift = self._checked_term("squared_shift", squared_shift)
        noise_product = self._checked_term("noise_product", noise_product)
        self.llr = self.llr + llr_increment(squared_shift, noise_product)
        self._forget_loss()

    def set_loss(self, loss: Tensor | float) -> None:
        """Give the training loss at the current weights. It holds until the next ``update``.

        Args:
            loss: The mean over all n training examples, as a scalar, or each example's loss, of
                shape (n,). It is taken in eval mode, and lies in [0, 1]. NaN marks a run that has
                diverged.

        Raises:
            ValueError: If it has another shape, or a value outside [0, 1].
        """
        loss = checked_loss("loss", loss).detach()
        n = sum(self.fold_sizes)
        if loss.shape not in ((), (n,)):
            raise ValueError(
                f"`loss` has shape {tuple(loss.shape)}. Pass the mean over all {n} training "
                f"examples as a scalar, or each one's loss, shape ({n},)."
            )
        self.loss = transfer(loss.mean(), self.llr.device, self.llr.dtype)

    def compute(self) -> Tensor:
        """Return the certificate for the current weights, a scalar.

        It is NaN if a sum is not finite.

        Raises:
            RuntimeError: If ``set_loss`` has not been called since the last ``update``.
        """
        if not self._knows_loss():
            raise RuntimeError(_NO_LOSS)
        return super().compute()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Raise, since the value of a step needs the loss after it."""
        raise TypeError(
            "Certificate cannot be called. Use `update`, then `set_loss` and `compute`."
        )

    def reset(self) -> None:
        """Refuse to reset, since a certificate that misses steps is too low without any sign.

        Raises:
            TypeError: Always. Use a new metric for a new model.
        """
        raise TypeError(
            "A Certificate covers the whole run, and cannot be reset. Use a new one for a new "
            "model. Lightning resets a metric that is passed to `self.log`: log `compute()`."
        )

    def _risk(self, sums: Sums) -> Tensor:
        return risk_certificate(
            sums.loss, sums.llr, self.fold_sizes, confidence=self.confidence, choices=self.choices
        )

    def _knows_loss(self) -> bool:
        return bool(self.loss != _UNKNOWN)

    def _note_update_without_terms(self) -> None:
        self._forget_loss()

    def _forget_loss(self) -> None:
        self.loss = torch.full_like(self.loss, _UNKNOWN)

    def _checked_term(self, name: str, values: Tensor) -> Tensor:
        """An argument of ``update``, as a detached tensor of shape (folds,) in float64."""
        if values.shape != self.llr.shape:
            raise ValueError(
                f"`{name}` has shape {tuple(values.shape)}. Pass one number per fold, shape "
                f"{tuple(self.llr.shape)}, with 0 for a fold that leaves the step as it is."
            )
        return values.detach().to(wide_dtype(values.device))


def _common_value(per_process: Tensor) -> Tensor:
    """From shape (processes, ...) to the state that they all hold, (...), or NaN if they differ.

    Torchmetrics calls this if it is told to synchronise or merge. No sum or mean of different runs'
    states is a certificate.
    """
    first = per_process[0]
    return torch.where((per_process == first).all(), first, math.nan)
