"""One estimate from several runs."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._ledger import Ledger
from lightning_cmi._stored import STATE_FILE, read_state
from lightning_cmi.functional._bounds import ESTIMATORS, Estimator, interval_keys
from lightning_cmi.functional._intervals import mean_interval


def pool_runs(runs: Iterable[Any]) -> dict[str, float]:
    """Combine runs of one algorithm into one estimate of each bound. Needs SciPy.

    The sums are averaged over runs and pairs before any root is taken. The interval is Student's, on the runs' means,
    so it includes the spread between runs. With few runs it is wide.

    Args:
        runs: For each run, its ``CMIBound``, that callback's ``state_dict()``, its log folder, or the
            ``cmi_bound.json`` in that folder.

    Returns:
        The ``bound/*`` and ``pathwise/*`` keys that all runs have, and ``diagnostics/information``. The ends of the
        95% interval of ``group/name`` are ``group_low/name`` and ``group_high/name``. If two or more runs share their
        data and pairs, ``bound/cmi_per_pair`` is Theorem 4.2 of Haghifam et al. (2020) itself: each pair's ``kl`` is
        averaged over the runs inside that pair's root. That reads low when the runs are few.
    """
    ledgers = [load_ledger(run) for run in runs]
    _check_comparable(ledgers)
    sums = [ledger.sums() for ledger in ledgers]
    same_pairs = len({(*x.run.member, *x.run.twin, *x.run.data) for x in ledgers}) == 1
    pooled: dict[str, Tensor] = {}
    for key, estimator in ESTIMATORS.items():
        if all(estimator.source in run for run in sums):
            values = [estimator.inner(run[estimator.source]) for run in sums]
            pooled[key] = estimator.outer(torch.stack([run.mean() for run in values]).mean())
            pooled.update(zip(interval_keys(key), estimator.outer(_interval(values, estimator, same_pairs)), strict=True))
    if same_pairs and len(sums) > 1:
        key, kl = "bound/cmi_per_pair", torch.stack([run["kl"] for run in sums])
        estimator = ESTIMATORS["pathwise/cmi"]
        pooled[key] = estimator(kl.mean(0))
        # The jackknife gives the spread that comes from the noise; the interval over pairs gives the rest.
        left_out = estimator((kl.sum(0) - kl).clamp_min(0) / (len(kl) - 1))
        reach = _reach(left_out * (len(kl) - 1))
        ends = _widen(pooled[key], estimator.interval(kl.mean(0)), reach).clamp_min(0)
        pooled.update(zip(interval_keys(key), ends, strict=True))
    return {key: float(value) for key, value in pooled.items()}


def _interval(values: list[Tensor], estimator: Estimator, same_pairs: bool) -> Tensor:
    if len(values) == 1:
        return mean_interval(values[0], estimator.ceiling)
    means = torch.stack([run.mean() for run in values])
    centre, reach = means.mean(), _reach(means)
    if same_pairs:  # the choice of pairs does not show in the spread between runs
        ends = _widen(centre, mean_interval(torch.stack(values).mean(0), estimator.ceiling), reach)
    else:  # a few runs can agree by chance, so never claim more than the pairs alone would allow
        everything = torch.cat(values)
        over_pairs = mean_interval(everything, estimator.ceiling) - everything.mean()
        ends = centre + torch.stack([over_pairs[0].minimum(-reach), over_pairs[1].maximum(reach)])
    return ends.clamp(0, estimator.ceiling)


def _reach(means: Tensor) -> Tensor:
    from scipy.stats import t

    return float(t.ppf(0.975, len(means) - 1)) * means.std() / len(means) ** 0.5


def _widen(centre: Tensor, ends: Tensor, reach: Tensor) -> Tensor:
    return centre + torch.hypot(ends - centre, reach) * ends.new_tensor([-1.0, 1.0])


def load_ledger(run: Any) -> Ledger:
    """The ledger of a run, in any of the forms that ``pool_runs`` takes."""
    if isinstance(run, str | os.PathLike):
        path = Path(run) / STATE_FILE if Path(run).is_dir() else Path(run)
        if path.suffix != ".json" or not path.is_file():
            raise ValueError(
                f"{run} is not the log folder of a finished fit, or the {STATE_FILE} in it. For a checkpoint, pass "
                "`torch.load(path, weights_only=True)['callbacks']['CMIBound']`."
            )
        run = read_state(path)
    return Ledger.from_state_dict(run if isinstance(run, Mapping) else run.state_dict())


def _check_comparable(ledgers: list[Ledger]) -> None:
    if not ledgers:
        raise ValueError("There are no runs to pool. Pass at least one.")
    for name in ("decision", "hide_batches"):
        if len(found := {getattr(ledger.run, name) for ledger in ledgers}) > 1:
            raise ValueError(f"The runs differ in `{name}`: {sorted(found)}. Pool only runs of one set-up.")
    if len(sizes := {int(ledger.run.data[0].split(":")[0]) for ledger in ledgers}) > 1:
        raise ValueError(f"The runs differ in the size of the training set: {sorted(sizes)}. Pool only like runs.")
    traces = [tuple(llr.tolist()) for ledger in ledgers if (llr := ledger.sums()["llr"]).nan_to_num().any()]
    if len(set(traces)) < len(traces):
        raise ValueError("Two of the runs are identical, which would narrow the interval. Give each run its own seed.")
