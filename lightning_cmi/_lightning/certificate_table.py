"""The table that ``RiskCertificate`` prints when a fit ends.

It has the result in one sentence, the parts of the budget that the certificate follows from, and,
if the certificate is vacuous, what to change.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_cmi._base.rounding import exact_count, exact_percent, percent_up
from lightning_cmi._base.run import Run
from lightning_cmi._lightning import advice
from lightning_cmi._lightning.advice import Need, Topic
from lightning_cmi._lightning.default_loss import LossKind
from lightning_cmi._lightning.table import Table, Task, on_warnings, values_of
from lightning_cmi.functional._certificate import (
    Constants,
    budget_constants,
    even_fold_sizes,
    kl_from_below,
)
from lightning_cmi.metrics._certificate import INFORMATION_KEY, RISK_KEY, TRAIN_KEY
from lightning_cmi.metrics._collection import RunMetrics

_DIVERGED = "There is no certificate, since the weights or gradients were not finite."
_NOT_EVALUATED = "The training loss of the last weights is not known, so there is no certificate."
_QUOTE = (
    "Quote the first sentence. It is a certificate for these very weights, and needs no interval."
)
_ON_START = (
    "The starting weights and any preprocessing must not have been fitted to these examples."
)
_ON_BEST_CHECKPOINT = (
    "It is for the last weights, which the module now holds. The best checkpoint by `{}` may hold "
    'others: see "Which weights are certified" in the manual.'
)
_ADAPTED = (
    "A setting that you change after this run depends on the data. Take it from a grid that "
    f'`choices` counts in full, or let `find_noise(key="{RISK_KEY}")` search and pay for it.'
)


class _Result(NamedTuple):
    """A certificate with what it follows from. The last two add up to its budget."""

    risk: float
    train_loss: float
    information: float
    constants: Constants


def certificate_table(
    metrics: RunMetrics, run: Run, task: Task, monitored: Sequence[str] = ()
) -> Table:
    """The table of ``RiskCertificate``, with what it asks of the next run.

    The metrics hold the training loss of the last weights, and ``task`` is from that evaluation.
    ``monitored`` has the keys by which any ``ModelCheckpoint`` keeps its best weights.
    """
    num_folds = run.settings["num_folds"]
    heading = f"Certificate for the trained model, after {run.updates} updates ({num_folds} folds)"
    values = values_of(metrics)
    if math.isnan(values[INFORMATION_KEY]):
        return Table([heading, _DIVERGED], advice.DIVERGED)
    if RISK_KEY not in values:
        return Table([heading, _NOT_EVALUATED])

    (n,) = run.sizes
    confidence = run.settings["confidence"]
    choices = run.settings["choices"]
    constants = budget_constants(even_fold_sizes(n, num_folds), confidence, choices)
    result = _Result(values[RISK_KEY], values[TRAIN_KEY], values[INFORMATION_KEY], constants)
    claim = statement(
        result.risk, n=n, confidence=confidence, choices=choices, loss_kind=task.loss_kind
    )
    lines = [
        heading,
        *claim.replace(" (n = ", "\n(n = ").splitlines(),
        *_rows(result, task),
        *(task.on_vacuous(result.risk) or [_QUOTE]),
        *(_ON_BEST_CHECKPOINT.format(key) for key in monitored[:1]),
        _on_choices(choices),
        _ON_START,
        *on_warnings(run),
    ]
    return Table(lines, _need(result, run, task), task.versus_constant)


def statement(risk: float, *, n: int, confidence: float, choices: int, loss_kind: LossKind) -> str:
    """A certificate as one sentence that can go into a paper."""
    if loss_kind == "error":
        claim = f"the true error of this model is at most {percent_up(risk)}"
    elif loss_kind == "token error":
        claim = (
            "this model's expected share of wrong tokens in a new example is at most "
            f"{percent_up(risk)}"
        )
    else:
        claim = f"the expected loss of this model is at most {percent_up(risk)} of its maximum"
    if choices == 1:
        scope = "1 model fixed beforehand"
    else:
        scope = f"any choice among {exact_count(choices)} models fixed beforehand"
    return (
        f"With {exact_percent(confidence)} confidence, {claim} "
        f"(n = {n:,} training examples, valid for {scope})."
    )


def _rows(result: _Result, task: Task) -> list[str]:
    """The certificate and the training loss, then the budget and its parts."""
    constants = result.constants
    budget = result.information + sum(constants)

    def part(name: str, label: str, value: float) -> str:
        # Chance can make the information negative, and shares then mean nothing.
        share = f"{value / budget:7.0%}" if result.information >= 0 else ""
        return f"  {name:25}{label:32}{value:10.3g}{share}"

    mark = task.mark(result.risk)
    return [
        f"  {RISK_KEY:25}{'Certificate':32}{percent_up(result.risk):>10}    {mark}".rstrip(),
        f"  {TRAIN_KEY:25}{'Training ' + task.loss_kind:32}{percent_up(result.train_loss):>10}",
        f"  {'':25}{'Budget, in nats per example':32}{budget:10.3g}",
        part(INFORMATION_KEY, "  information", result.information),
        part("", "  constants: folds, confidence", constants.folds + constants.confidence),
        part("", "  constants: choices", constants.choices),
    ]


def _on_choices(choices: int) -> str:
    return (
        f"`choices={exact_count(choices).replace(',', '_')}` must cover every setting, seed and "
        "checkpoint that you might have picked instead."
    )


def _need(result: _Result, run: Run, task: Task) -> Need | None:
    """The remedy for the largest part of the certificate, if that is no better than a constant."""
    if not task.mark(result.risk):
        return None
    trivial_risk = task.trivial_risk
    is_mostly_loss = result.train_loss >= result.risk - result.train_loss
    risk_without_loss = -math.expm1(-result.information - sum(result.constants))
    is_budget_too_large = risk_without_loss >= trivial_risk  # a perfect fit would not help then
    is_mostly_information = result.information > sum(result.constants)
    lacks_noise = is_budget_too_large and is_mostly_information
    if task.is_unlearned(result.train_loss) or (is_mostly_loss and not is_budget_too_large):
        reason = f"Most of the certificate is the training {task.loss_kind}."
        remedy = advice.to_fit_better(lacks_noise=lacks_noise)
    elif is_mostly_information:
        reason = "Most of the certificate's budget is information, which noise lowers."
        more_noise = advice.more_noise(run, _noise_factor(result, trivial_risk))
        remedy = f"{more_noise}, larger batches, or fewer steps or parameters"
    else:
        reason = "Most of the certificate's budget is constants."
        remedy = _for_lower_constants(result, run)
    return Need(Topic.CERTIFICATE, reason, remedy, [_ADAPTED], lacks_noise=lacks_noise)


def _noise_factor(result: _Result, trivial_risk: float) -> float:
    """The factor on the noise that would bring the certificate halfway from trivial to the loss.

    It assumes that the gradients and the training loss stay the same, so that the information falls
    with the square of the noise.
    """
    target = (result.train_loss + trivial_risk) / 2
    budget = float(kl_from_below(*torch.tensor([result.train_loss, target], dtype=torch.float64)))
    constants = sum(result.constants)
    # Once the information is well below the constants, more noise gains little.
    wanted_information = max(budget - constants, constants / 2)
    return math.sqrt(result.information / wanted_information)


def _for_lower_constants(result: _Result, run: Run) -> str:
    """The remedies for large constants that can help this run."""
    remedies = ["train on more data"]
    if run.settings["num_folds"] > 2:
        remedies.insert(0, "use fewer folds (`num_folds=2`)")
    if result.constants.choices > sum(result.constants) / 2:
        remedies.append("plan a smaller search, which needs fewer `choices`")
    return ", or ".join(remedies)
