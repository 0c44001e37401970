"""The start of a fit: choose the pairs, and open a ledger or continue one."""

from dataclasses import dataclass
from typing import Any

from lightning_cmi._data.held_out import augmentation_problem, overlap
from lightning_cmi._data.pairs import Pairs
from lightning_cmi._data.poisson import PoissonSampler
from lightning_cmi._ledger import Ledger, Run
from lightning_cmi._lightning import checks
from lightning_cmi._optim.base import NoiseOptimizer
from lightning_cmi._ranks import Ranks
from lightning_cmi._seeds import derive_seed


@dataclass(frozen=True)
class Settings:
    """The arguments of ``CMIBound``."""

    twins: Any
    num_pairs: int
    decision: str
    engine: str
    seed: int | None
    hide_batches: bool


def start(
    trainer: Any, settings: Settings, ledger: Ledger | None, problem: str | None, ranks: Ranks
) -> tuple[Ledger, Pairs, str | None]:
    """Refuse the set-up, or return the ledger, the pairs, and perhaps a warning about duplicates."""
    problems = [problem, _optimizer_problem(trainer), hiding_problem(trainer) if settings.hide_batches else None]
    if settings.hide_batches and settings.engine == "auto" and trainer.precision.endswith("mixed"):
        problems.append(
            "Mixed precision rounds the gradient. Only replay follows that exactly, and it cannot hide batches. "
            "Use `precision='32-true'`, or accept that rounding with `engine='layerwise'`."
        )
    train, held_out = checks.sources("CMIBound", trainer, settings.twins, ranks, problems)
    seed = ranks.shared_seed(settings.seed, ledger.run.seed if ledger else None)
    pairs = Pairs.draw(train, held_out, settings.num_pairs, seed)
    overlap_problem, duplicates = overlap(train, held_out, pairs.twins)
    problems += [overlap_problem, augmentation_problem(train, held_out)]
    run = Run(seed, pairs.members, pairs.twins, pairs.data, settings.decision, settings.hide_batches)
    if ranks.world_size > 1 and len(ranks.gather([derive_seed(run.data)]).unique()) > 1:
        problems.append("The processes hold different data. Give each the whole dataset, and split it with one seed.")
    checks.refuse("CMIBound", [*problems, _mismatch(ledger.run, run) if ledger else None])
    return ledger or Ledger(run), pairs, duplicates


def hiding_problem(trainer: Any) -> str | None:
    """Hidden batches need one Poisson draw per example and update."""
    if not isinstance(getattr(trainer.train_dataloader, "batch_sampler", None), PoissonSampler):
        return (
            "`hide_batches=True` holds only for Poisson sampling. Give the DataLoader "
            "`batch_sampler=lightning_cmi.PoissonSampler(len(dataset), rate)`, or turn it off."
        )
    if trainer.accumulate_grad_batches > 1:
        return "`hide_batches=True` needs one draw per update. Set `accumulate_grad_batches=1`, and raise the rate."
    return None


def _optimizer_problem(trainer: Any) -> str | None:
    optimizer = trainer.optimizers[0] if trainer.optimizers else None
    if isinstance(optimizer, NoiseOptimizer):
        return None
    return (
        f"The optimizer is {type(optimizer).__name__}, which adds no noise. Use `lightning_cmi.LangevinDynamics`, "
        "or wrap its class in `lightning_cmi.NoisyOptimizer`."
    )


def _mismatch(saved: Run, new: Run) -> str | None:
    differences = {
        "`decision`": saved.decision != new.decision,
        "`hide_batches`": saved.hide_batches != new.hide_batches,
        "pairs (`num_pairs` or `seed`)": (saved.member, saved.twin) != (new.member, new.twin),
        "training data": saved.data[0] != new.data[0] and (saved.member == new.member or _resized(saved, new, 0)),
        "held-out data": saved.data[1] != new.data[1] and (saved.twin == new.twin or _resized(saved, new, 1)),
    }
    if names := [name for name, differs in differences.items() if differs]:
        return (
            f"The sums so far were made with other {' and other '.join(names)}. "
            "Continue with the same settings, data and split, or start from scratch with a new CMIBound."
        )
    return saved.problem


def _resized(saved: Run, new: Run, source: int) -> bool:
    return saved.data[source].split(":")[0] != new.data[source].split(":")[0]
