"""The table that ``LeaveOneOutBound`` prints when a fit ends.

It has the bound on the test error with its interval, the errors beside it, and what to make of it.
"""

import math
from collections.abc import Mapping

from lightning_cmi._base.run import Run
from lightning_cmi._lightning import advice, table
from lightning_cmi._lightning.advice import Batching, Need, Topic
from lightning_cmi._lightning.default_loss import LossKind
from lightning_cmi._lightning.table import Table, Task
from lightning_cmi.functional._noise import noise_factor
from lightning_cmi.metrics._collection import RunMetrics
from lightning_cmi.metrics._keyed import interval_keys
from lightning_cmi.metrics._leave_one_out import ERRORS, RISK, RISK_TV

_TRAIN = ERRORS[1].name
#: An interval for an error says little if it is wider than this.
_WIDE = 0.2
#: The total variation to aim at. The bound lies above the test error by up to about that much.
_TV_TARGET = 0.2
#: Above this ``risk/tv``, too little noise is the main reason why a bound is vacuous.
_MOSTLY_GIVEN_AWAY = 0.5
_QUOTE = (
    f"The number to quote is `{RISK.name}`. It is an estimate of a bound on the test error, on "
    "average over data sets and runs with one example fewer. It is no certificate for this one "
    "model."
)
#: The keys' labels speak of an error, whatever the loss is. These lines say what that stands for.
_MEANING_OF_ERROR: dict[LossKind, list[str]] = {
    "error": [],
    "token error": ['"Error" here means an example\'s share of wrong tokens.'],
    "loss": ['"Error" here means the value of your `loss`.'],
}


def risk_table(metrics: RunMetrics, run: Run, batching: Batching, task: Task) -> Table:
    """The table of ``LeaveOneOutBound``, with what it asks of the next run."""
    values = table.values_of(metrics)
    bound = values[RISK.name]
    lines = [
        "Estimated bound on the expected test error, "
        f"after {run.updates} updates ({len(run.member)} members)",
        f"  {'':47}{'estimate':>9}   95% interval",
        *_rows(metrics, values, run, task),
    ]
    if math.isnan(bound):
        return Table([*lines, *table.on_warnings(run)], advice.DIVERGED)
    lines += [
        _QUOTE,
        *_MEANING_OF_ERROR[task.loss_kind],
        *task.on_vacuous(bound),
        *_on_low_estimate(bound, values[_TRAIN]),
        table.on_intervals(run),
        *_on_few_members(run),
        *table.on_warnings(run),
    ]
    need = (
        _for_members(run)
        or _for_lower_bound(metrics, values, run, batching, task)
        or _for_narrower_interval(metrics, values, run, batching)
    )
    return Table(lines, need, task.versus_constant)


def _rows(metrics: RunMetrics, values: Mapping[str, float], run: Run, task: Task) -> list[str]:
    """A row for each key that has a value. Only the bound's has an interval."""
    low, high = (values[end] for end in interval_keys(RISK.name))
    if math.isnan(low):
        interval = "diverged"
    elif run.updates < table.FEW_UPDATES:
        interval = table.NO_INTERVAL
    else:
        interval = f"{low:.3g} to {high:.3g}"
    rows = []
    for key in metrics.declared:
        row = f"  {key.name:14}{key.label:33}{values[key.name]:9.3g}"
        if key is RISK:
            row += f"   {interval:19} {task.mark(values[key.name])}"
        rows.append(row.rstrip())
    return rows


def _on_low_estimate(bound: float, train_loss: float) -> list[str]:
    """A line on an estimate that is lower than a test error could be expected to be."""
    if bound >= train_loss:
        return []
    limit = "0" if bound < 0 else "the training error"
    return [f"It lies below {limit} by chance: that is the noise of one run's estimate."]


def _on_few_members(run: Run) -> list[str]:
    if len(run.member) >= table.FEW_MEMBERS:
        return []
    return [f"Only {len(run.member)} members were followed: too few to trust these numbers."]


def _for_members(run: Run) -> Need | None:
    """The need for more members, if there are too few and could be more."""
    (training_size,) = run.sizes
    if len(run.member) >= min(table.FEW_MEMBERS, training_size):
        return None
    reason = f"`{RISK.name}` needs at least {table.FEW_MEMBERS} members."
    return Need(Topic.TEST_ERROR, reason, "raise `num_members`")


def _for_lower_bound(
    metrics: RunMetrics, values: Mapping[str, float], run: Run, batching: Batching, task: Task
) -> Need | None:
    """The need for more noise or for a better fit, if the bound says little or nothing."""
    bound, train_loss, variation = values[RISK.name], values[_TRAIN], values[RISK_TV.name]
    mark = task.mark(bound)
    lacks_noise = variation > (_MOSTLY_GIVEN_AWAY if mark else table.GIVEN_AWAY)
    is_mostly_loss = bool(mark) and train_loss >= bound - train_loss
    if task.is_unlearned(train_loss) or (is_mostly_loss and not lacks_noise):
        reason = f"`{RISK.name}` can say little while the training error is this high."
        remedy = advice.to_fit_better(lacks_noise=lacks_noise)
        return Need(Topic.TEST_ERROR, reason, remedy, lacks_noise=lacks_noise)
    if not lacks_noise:
        return None
    verdict = "is vacuous" if mark == "vacuous" else "says little"
    more_noise = advice.more_noise(run, noise_factor(metrics.llr, _TV_TARGET))
    return Need(
        Topic.TEST_ERROR,
        f"`{RISK.name}` {verdict}, because the noise is too weak to hide single examples.",
        f'{more_noise}, or use `find_noise(key="{RISK.name}")`',
        batching.hiding_lines(),
        lacks_noise=True,
    )


def _for_narrower_interval(
    metrics: RunMetrics, values: Mapping[str, float], run: Run, batching: Batching
) -> Need | None:
    """The need for whatever shrinks the larger part of the interval, if that is too wide."""
    if run.updates < table.FEW_UPDATES:  # then no interval is shown
        return None
    low, high = (values[end] for end in interval_keys(RISK.name))
    if high - low > _WIDE:
        reason = f"The interval of `{RISK.name}` is too wide to say much."
    elif low <= 0:
        reason = f"The interval of `{RISK.name}` reaches below 0."
    else:
        return None
    (sums,) = metrics.sums()
    variance_from_members, variance_from_noise = RISK.variances(sums)
    (training_size,) = run.sizes
    if variance_from_members > variance_from_noise and len(run.member) < training_size:
        return Need(Topic.TEST_ERROR, reason, "raise `num_members`, or pool several runs")
    remedy = "add more noise, or pool several runs"
    return Need(Topic.TEST_ERROR, reason, remedy, batching.hiding_lines())
