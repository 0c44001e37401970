"""One estimate from several runs."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_cmi._ledger import Ledger
from lightning_cmi._stored import STATE_FILE, read_state
from lightning_cmi.functional._bounds import ESTIMATORS, Estimator, interval_keys
from lightning_cmi.functional._intervals import mean_interval

PER_PAIR = "bound/cmi_per_pair"


class Estimate(NamedTuple):
    """A value, its standard error, and the ends of its 95% interval."""

    value: float
    error: float
    low: float
    high: float


def pool_runs(runs: Iterable[Any]) -> dict[str, float]:
    """Combine runs of one algorithm into one estimate of each bound. Needs SciPy.

    The sums are averaged over runs and pairs before any root is taken. The interval is Student's, on the runs' means,
    so it includes the spread between runs. With few runs it is wide. Runs that share their data and pairs are not
    independent, and count together as one group.

    Args:
        runs: For each run, its ``CMIBound``, that callback's ``state_dict()``, its log folder, or the
            ``cmi_bound.json`` in that folder.

    Returns:
        The ``bound/*`` and ``pathwise/*`` keys that all runs have, and ``diagnostics/information``. The ends of the
        95% interval of ``group/name`` are ``group_low/name`` and ``group_high/name``. If every run shares its data
        and pairs with another, ``bound/cmi_per_pair`` is Theorem 4.2 of Haghifam et al. (2020) itself: each pair's
        ``kl`` is averaged over those runs inside that pair's root. That reads low when the runs are few.
    """
    if isinstance(runs, str | os.PathLike | Mapping) or not isinstance(runs, Iterable):
        raise TypeError(f"`runs` is one {type(runs).__name__}. Pass a list, with one entry for each run.")
    ledgers = [load_ledger(run) for run in runs]
    groups = group_runs(ledgers)
    if note := unequal_lengths(ledgers):
        warnings.warn(note, stacklevel=2)
    pooled = {}
    for key, found in estimates([[ledger.sums() for ledger in group] for group in groups]).items():
        low, high = interval_keys(key)
        pooled.update({key: found.value, low: found.low, high: found.high})
    return pooled


def estimates(groups: Sequence[Sequence[Mapping[str, Tensor]]]) -> dict[str, Estimate]:
    """Every estimate that the runs' sums allow. The runs of one group share their pairs."""
    found, runs = {}, [sums for group in groups for sums in group]
    for key, estimator in ESTIMATORS.items():
        if all(estimator.source in sums for sums in runs):
            tables = [estimator.inner(torch.stack([sums[estimator.source] for sums in group])) for group in groups]
            # Several runs show the effect of the noise in their spread.
            llr = runs[0]["llr"] if len(runs) == 1 and estimator.holds_noise else None
            found[key] = _estimate(estimator, [table.mean(0) for table in tables], tables[0].mean(1), llr)
    if all(len(group) > 1 for group in groups):
        found[PER_PAIR] = _per_pair([torch.stack([sums["kl"] for sums in group]) for group in groups])
    return found


def _per_pair(tables: list[Tensor]) -> Estimate:
    """Theorem 4.2, from a table of ``kl`` (runs, pairs) for each group."""
    estimator = ESTIMATORS["pathwise/cmi"]
    # The jackknife's pseudo-values give the spread that comes from the noise, and how far few runs read low.
    pseudo = [
        len(kl) * estimator(kl.mean(0)) - (len(kl) - 1) * estimator((kl.sum(0) - kl).clamp_min(0) / (len(kl) - 1))
        for kl in tables
    ]
    found = _estimate(estimator, [estimator.inner(kl.mean(0)) for kl in tables], pseudo[0])
    shortfall = torch.stack([values.mean() for values in pseudo]).mean() - found.value
    return found._replace(high=found.high + float(shortfall.clamp_min(0)))


def _estimate(estimator: Estimator, groups: list[Tensor], repeats: Tensor, llr: Tensor | None = None) -> Estimate:
    """``groups`` has each group's value per pair. ``repeats`` has the first group's value per run."""
    means, pairs = torch.stack([group.mean() for group in groups]), torch.cat(groups)
    centre, error = means.mean(), standard_error(pairs)
    reach = (mean_interval(pairs, estimator.ceiling, llr) - pairs.mean()).abs()
    if len(groups) > 1:  # a few runs can agree by chance, so never claim more than the pairs alone would allow
        error, reach = error.maximum(standard_error(means)), reach.maximum(_student(means))
    elif len(repeats) > 1:  # the choice of pairs does not show in the spread between these runs
        error, reach = error.hypot(standard_error(repeats)), reach.hypot(_student(repeats))
    ends = (centre + reach * reach.new_tensor([-1, 1])).clamp(0, estimator.ceiling)
    below, above = estimator.outer(torch.stack([centre - error, centre + error]).clamp_min(0))
    return Estimate(float(estimator.outer(centre)), float(above - below) / 2, *estimator.outer(ends).tolist())


def standard_error(values: Tensor) -> Tensor:
    """That of the mean of independent values. NaN for a single one."""
    return ((values - values.mean()).square().mean() / (len(values) - 1)).sqrt()


def _student(values: Tensor) -> Tensor:
    return student_quantile(len(values)) * standard_error(values)


def student_quantile(count: int) -> float:
    """How many standard errors the 95% interval of ``count`` normal values reaches to each side."""
    try:
        from scipy.special import stdtrit
    except ImportError as error:
        raise ImportError("Pooling several runs needs SciPy: pip install scipy") from error
    return float(stdtrit(count - 1, 0.975))


def load_ledger(run: Any) -> Ledger:
    """The ledger of a run, in any of the forms that ``pool_runs`` takes."""
    if isinstance(run, str | os.PathLike):
        path = Path(run).expanduser()
        path = path / STATE_FILE if path.is_dir() else path
        if path.suffix != ".json" or not path.is_file():
            raise ValueError(
                f"{run} is not the log folder of a finished fit, or the {STATE_FILE} in it. For a checkpoint, pass "
                "`torch.load(path, weights_only=True)['callbacks']['CMIBound']`."
            )
        state = read_state(path)
        try:
            return Ledger.from_state_dict(state)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} cannot be read as a run: {error}") from error
    return Ledger.from_state_dict(run.state_dict() if hasattr(run, "state_dict") else run)


def group_runs(ledgers: Sequence[Ledger]) -> list[list[Ledger]]:
    """Refuse runs that must not be pooled, and put those together that share their data and pairs."""
    if not ledgers:
        raise ValueError("There are no runs to pool. Pass at least one.")
    for name in ("decision", "hide_batches"):
        if len(found := {getattr(ledger.run, name) for ledger in ledgers}) > 1:
            raise ValueError(f"The runs differ in `{name}`: {sorted(found)}. Pool only runs of one set-up.")
    if len(sizes := {int(ledger.run.data[0].split(":")[0]) for ledger in ledgers}) > 1:
        raise ValueError(f"The runs differ in the size of the training set: {sorted(sizes)}. Pool only like runs.")
    trained = [(x.run.weights, tuple(llr.tolist())) for x in ledgers if (llr := x.sums()["llr"]).nan_to_num().any()]
    for marks in ([weights for weights, _ in trained if weights is not None], [trace for _, trace in trained]):
        if len(set(marks)) < len(marks):
            raise ValueError(
                "Two of the runs trained identically, which would narrow the interval. Give each run its own seed."
            )
    groups: dict[tuple[Any, ...], list[Ledger]] = {}
    for ledger in ledgers:
        groups.setdefault((*ledger.run.member, *ledger.run.twin, *ledger.run.data), []).append(ledger)
    return list(groups.values())


def unequal_lengths(ledgers: Sequence[Ledger]) -> str | None:
    """A warning if the runs stopped at different steps, as unfinished or continued ones do."""
    if len(updates := {ledger.run.updates for ledger in ledgers}) == 1:
        return None
    return (
        f"The runs made {min(updates)} to {max(updates)} updates. Unless the algorithm itself chose when to stop, "
        "pool only runs of one length."
    )
