"""The CMIBound callback. It is wiring only."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchmetrics import Metric

from lightning_cmi._base.arguments import cap_setting
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.run import Run
from lightning_cmi._base.stored import CMI_BOUND
from lightning_cmi._callbacks.base import Fit, Start
from lightning_cmi._callbacks.shifts import ShiftCallback
from lightning_cmi._data.examples import Source
from lightning_cmi._data.sample import Sample
from lightning_cmi._data.twins import choose_twins
from lightning_cmi._lightning import sources
from lightning_cmi._lightning.table import closing_table
from lightning_cmi.functional._bounds import exposure
from lightning_cmi.functional._sums import check_decision
from lightning_cmi.metrics._collection import RunMetrics, pair_metrics
from lightning_cmi.metrics._keyed import KeyedMetric
from lightning_cmi.metrics._own import TERMS, check_own


class CMIBound(ShiftCallback):
    """Logs estimates of bounds on the expected generalization gap, while the model trains.

    It follows ``num_pairs`` training examples (members), each with a held-out example (its twin), and adds up how far
    each update would have moved had the twin stood in the member's place. Training itself is untouched. The optimizer
    must be :class:`LangevinDynamics`, :class:`NoisyOptimizer` or Opacus's.

    One callback belongs to one model: fitting again, or resuming from a checkpoint, continues its sums.

    Args:
        twins: A map-style dataset of held-out examples, with the training transforms. By default they come from the
            validation loader.
        num_pairs: How many pairs to follow, at most as many as either dataset has examples.
        decision: The decision function θ of ``bound/cmi``: ``bayes``, ``erf``, ``tanh``, ``sign`` or ``half``.
        engine: ``auto`` takes the fastest engine that is exact. ``layerwise``, ``per_example`` or ``replay`` insists
            on one, and refuses where it would not be exact.
        seed: Chooses the pairs and the twins' augmentation. None follows ``seed_everything``.
        hide_batches: With a :class:`PoissonSampler`, do not tell the test which batches held the member. That lowers
            ``bound/tv`` and ``diagnostics/information``, and costs a side pass over all pairs at every step.
        metrics: Metrics of your own, by the key that each is logged under. At every update, ``update`` gets the terms
            that its arguments name, such as ``squared_shift`` and ``noise_product``, each of shape (num_pairs,).
    """

    _format = CMI_BOUND

    def __init__(
        self,
        twins: Dataset | None = None,
        *,
        num_pairs: int = 256,
        decision: str = "bayes",
        engine: str = "auto",
        seed: int | None = None,
        hide_batches: bool = False,
        metrics: dict[str, Metric] | None = None,
    ) -> None:
        offered = [term for term in TERMS if hide_batches or term != "hidden_llr_increment"]
        super().__init__(
            RunMetrics(check_own(metrics or {}, offered), offered), engine, seed, hide_batches
        )
        self._twins, self._num_pairs = (
            sources.check_twins(twins),
            cap_setting("num_pairs", num_pairs),
        )
        self._settings = {"decision": check_decision(decision), "hide_batches": hide_batches}

    def pairs(self) -> dict[str, Tensor]:
        """One entry per pair: ``member`` and ``twin`` (indices into their datasets), ``llr`` and ``kl``.

        With ``hide_batches``, ``llr`` is that of the test which is not told the batches.
        """
        run, (first, cmi, *_) = self._sound_run(), self._metrics.sums()
        return {
            "member": torch.tensor(run.member),
            "twin": torch.tensor(run.twin),
            "llr": first.llr,
            "kl": cmi.kl,
        }

    def _start(self, trainer: Any, ranks: Ranks, train: Source | None, seed: int) -> Start:
        held_out, problem = sources.held_out_source(trainer, self._twins, ranks)
        problems = [*self._setup_problems(trainer), problem]
        if train is None or held_out is None:
            return Start(problems)
        count = min(self._num_pairs, len(train.indices), len(held_out.indices))
        members = Sample.choose(train, count, seed, "members")
        twins = choose_twins(members, held_out, count, seed)
        problems += [*twins.problems, self._metrics.own_problem(self._num_pairs, count)]
        run = Run(
            seed,
            self._settings,
            [members.fingerprint, twins.fingerprint],
            members.indices,
            twins.indices,
        )
        return Start(problems, run, (members, twins), twins.warnings, twins.note)

    def _our_metrics(self, run: Run) -> list[KeyedMetric]:
        return pair_metrics(run)

    def _exposure(self) -> Tensor:
        return exposure(self._metrics.llr.cpu().double())

    def _finish(self, fit: Fit) -> None:
        self._report()
        fit.dashboard.say(closing_table(self._metrics, self._sound_run(), self._batching(fit)))
        self._leave_state(fit)
