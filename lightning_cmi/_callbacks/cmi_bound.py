"""The ``CMIBound`` callback.

This file chooses the pairs and the metrics. ``shifts.py`` connects them to the training, and
``base.py`` logs the values.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchmetrics import Metric

from lightning_cmi._base.arguments import cap_setting
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.run import Run
from lightning_cmi._base.stored import CMI_BOUND
from lightning_cmi._callbacks.closing import ClosingCallback
from lightning_cmi._callbacks.fit import Start
from lightning_cmi._data.examples import Source
from lightning_cmi._data.sample import Sample
from lightning_cmi._data.twins import choose_twins
from lightning_cmi._lightning import sources
from lightning_cmi._lightning.gap_table import gap_table
from lightning_cmi._lightning.run_size import PAIRS
from lightning_cmi.functional._bounds import exposure
from lightning_cmi.functional._sums import check_decision
from lightning_cmi.metrics._collection import RunMetrics, pair_metrics
from lightning_cmi.metrics._keyed import KeyedMetric
from lightning_cmi.metrics._own import TERMS, check_own


class CMIBound(ClosingCallback):
    """Logs estimates of bounds on the expected generalization gap, while the model trains.

    It follows ``num_pairs`` training examples (members), each with a held-out example (its twin).
    A pair's shift δ is how far an update would have moved had the twin stood in the member's place,
    in units of the noise. With ε the update's standard normal noise, and θ the decision function::

        llr = Σ over steps of (½‖δ‖² - ⟨ε, δ⟩)
        kl = Σ over steps of ½‖δ‖² θ(-llr before the step)²
        bound/tv = mean over pairs of |tanh(llr / 2)|
        bound/cmi = √(2 · mean over pairs of kl)

    It logs these two, the baselines ``bound/li`` and ``bound/negrea``, their intervals and some
    diagnostics, all as scalars. Training itself is untouched. The optimizer must be
    :class:`LangevinDynamics`, :class:`NoisyOptimizer` or Opacus's.

    One callback belongs to one model. Fitting again, or resuming from a checkpoint, continues its
    sums.

    Args:
        twins: A map-style dataset of held-out examples, with the training transforms. By default
            they come from the validation loader.
        num_pairs: How many pairs to follow, at most as many as either dataset has examples.
            By default 256. Without ``metrics``, that falls to 128 or 64 if the run is to see fewer
            than 32 examples for each.
        decision: The decision function θ of ``bound/cmi``: ``bayes``, ``erf``, ``tanh``, ``sign``
            or ``half``.
        engine: ``auto`` takes the fastest engine that is exact. ``layerwise``, ``per_example`` or
            ``replay`` insists on one, and refuses where it would not be exact.
        seed: Chooses the pairs and the twins' augmentation. None follows ``seed_everything``.
        hide_batches: With a :class:`PoissonSampler`, do not tell the test which batches held the
            member. That lowers ``bound/tv`` and ``diagnostics/information``, and costs a side pass
            over all pairs at every step.
        metrics: Metrics of your own, by the key that each is logged under. At every update,
            ``update`` gets the terms that its arguments name, such as ``squared_shift`` and
            ``noise_product``, each of shape (num_pairs,).

    Raises:
        UnsupportedSetupError: From ``fit``, if the values cannot be exact for the training.

    Example:
        >>> import pytorch_lightning as pl
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> from lightning_cmi import LangevinDynamics
        >>> class Classifier(pl.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(4, 2)
        ...     def training_step(self, batch):
        ...         inputs, labels = batch
        ...         return torch.nn.functional.cross_entropy(self.layer(inputs), labels)
        ...     def configure_optimizers(self):
        ...         return LangevinDynamics(self.parameters(), lr=0.1, beta=100)
        >>> train = TensorDataset(torch.randn(16, 4), torch.arange(16) % 2)
        >>> held_out = TensorDataset(torch.randn(16, 4), torch.arange(16) % 2)
        >>> bound = CMIBound(held_out, num_pairs=8)
        >>> trainer = pl.Trainer(callbacks=[bound], max_epochs=1, accelerator="cpu", barebones=True)
        >>> trainer.fit(Classifier(), DataLoader(train, batch_size=8))
        >>> 0 < bound.compute()["bound/tv"].item() < 1
        True
        >>> bound.pairs()["llr"].shape
        torch.Size([8])
    """

    _format = CMI_BOUND

    def __init__(
        self,
        twins: Dataset | None = None,
        *,
        num_pairs: int | None = None,
        decision: str = "bayes",
        engine: str = "auto",
        seed: int | None = None,
        hide_batches: bool = False,
        metrics: dict[str, Metric] | None = None,
    ) -> None:
        offered_terms = list(TERMS)
        if not hide_batches:
            offered_terms.remove("hidden_llr_increment")
        own_metrics = check_own(metrics or {}, offered_terms)
        super().__init__(
            RunMetrics(own_metrics, offered_terms), engine, seed, hide_batches=hide_batches
        )
        self._twins = sources.check_twins(twins)
        if num_pairs is None and own_metrics:  # the user has had to size them beforehand
            num_pairs = PAIRS.most
        self._num_pairs = None if num_pairs is None else cap_setting("num_pairs", num_pairs)
        self._settings = {"decision": check_decision(decision), "hide_batches": hide_batches}

    def pairs(self) -> dict[str, Tensor]:
        """The pairs that are followed, with their sums.

        Returns:
            ``member`` and ``twin`` (indices into their datasets), ``llr`` and ``kl``, each of shape
            (num_pairs,). With ``hide_batches``, ``llr`` is that of the test which is not told the
            batches.
        """
        run = self._valid_run()
        test_sums, cmi_sums, *_ = self._metrics.sums()
        return {
            "member": torch.tensor(run.member),
            "twin": torch.tensor(run.twin),
            "llr": test_sums.llr,
            "kl": cmi_sums.kl,
        }

    def _start(self, trainer: Any, ranks: Ranks, train: Source | None, seed: int) -> Start:
        held_out, held_out_problem = sources.held_out_source(trainer, self._twins, ranks)
        problems = [*self._setup_problems(trainer), held_out_problem]
        if train is None or held_out is None:
            return Start(problems)
        asked = self._num_pairs or self._default_count(trainer, PAIRS)
        num_pairs = min(asked, len(train.indices), len(held_out.indices))
        members = Sample.choose(train, num_pairs, seed, "members")
        twins = choose_twins(members, held_out, num_pairs, seed)
        problems += twins.problems
        problems.append(self._metrics.own_problem(asked=asked, count=num_pairs))
        run = Run(
            seed,
            self._settings,
            data=[members.fingerprint, twins.fingerprint],
            member=members.indices,
            twin=twins.indices,
        )
        return Start(problems, run, (members, twins), twins.warnings, twins.note)

    def _built_in_metrics(self, run: Run) -> list[KeyedMetric]:
        return pair_metrics(run)

    def _publish(self) -> None:
        """Publish the values, and a histogram of how far the run gives each member away."""
        values = self._metrics.compute()
        self._running_fit.dashboard.publish(values, exposure(self._metrics.llr.cpu().double()))

    def _finish(self) -> None:
        self._report()
        self._print_table(gap_table(self._metrics, self._valid_run(), self._batching()))
        self._write_state()
