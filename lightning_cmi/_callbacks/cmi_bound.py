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
    r"""Logs estimates of bounds on the expected gap between test and training error.

    The bounds are about your training method: they limit the gap on average over training sets and
    runs, for any loss in [0, 1]. The callback only watches, so training is the same without it. The
    optimizer must add noise: use :class:`LangevinDynamics`, :class:`NoisyOptimizer` or Opacus's.

    The callback follows :math:`m` training examples (*members*), and pairs each with a held-out
    example (its *twin*). A pair's *shift* :math:`\delta_t` is how much update :math:`t` would have
    differed had the twin stood in the member's place, in units of the noise. With
    :math:`\varepsilon_t` the update's standard normal noise, each pair has the log-likelihood ratio

    .. math:: \mathrm{llr}_T = \sum_{t=1}^{T} \left( \frac{1}{2} \|\delta_t\|^2
        - \langle \varepsilon_t, \delta_t \rangle \right)

    It says how strongly the run shows which of the two was trained on. The number to quote is

    .. math:: \text{bound/tv} = \frac{1}{m} \sum_{\text{pairs}} \left| \tanh(\mathrm{llr}_T / 2)
        \right|

    The bound of Haghifam et al. (2020) is usually higher. With :math:`\theta` the ``decision``
    function, it is

    .. math:: \text{bound/cmi} = \sqrt{\frac{1}{m} \sum_{\text{pairs}} \sum_{t=1}^{T}
        \|\delta_t\|^2 \, \theta({-\mathrm{llr}_{t-1}})^2}

    The callback logs these two, the earlier bounds ``bound/li`` and ``bound/negrea``, the ends of
    their 95% intervals, and some diagnostics. :doc:`/dashboard` lists the keys, and :doc:`/meaning`
    has the conditions and derivations. A table at the end of the fit says what to quote.

    One callback belongs to one model. Fitting again, or resuming from a checkpoint, continues its
    sums.

    Args:
        twins: A map-style dataset of held-out examples, with the training transforms. By default
            the twins come from the validation loader.
        num_pairs: How many pairs to follow. The number is cut down to the size of either dataset,
            and must then be at most 1,000,000. The default is 256. Unless you pass ``metrics``, a
            short run follows 128 or 64, if it is to train on fewer than 32 examples for each pair.
        decision: The function :math:`\theta`, which turns ``llr`` into a belief that the member was
            trained on. ``"bayes"`` is the logistic function, and gives the lowest ``bound/cmi`` on
            average. The others are ``"erf"`` (the paper's), ``"tanh"``, ``"sign"`` and ``"half"``.
        engine: How the shifts are computed. ``"auto"`` takes the fastest way that is exact for your
            training step. ``"layerwise"``, ``"per_example"`` or ``"replay"`` insists on one, and
            refuses a step for which it would not be exact. See :doc:`/engines`.
        seed: Chooses the pairs, and the twins' augmentation. None follows ``seed_everything``.
        hide_batches: Whether to compute ``llr`` without revealing which batches held the member.
            That lowers ``bound/tv`` and ``diagnostics/information`` for the same run. It needs a
            :class:`PoissonSampler`, and costs an extra pass over all pairs at every update. See
            :doc:`/noise`.
        metrics: Metrics of your own, by the key that each is logged under. At every update, a
            metric's ``update`` gets the terms that its arguments name, such as ``squared_shift``
            and ``noise_product``, each of shape (num_pairs,). See :doc:`/extending`.

    Raises:
        ValueError: If an argument is out of its range.
        UnsupportedSetupError: From ``fit``, if the values cannot be exact for the training.

    Example:
        >>> import pytorch_lightning as pl
        >>> import torch
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> from lightning_cmi import CMIBound, LangevinDynamics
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
        r"""Return the pairs that are followed, and what the run has revealed of each.

        Returns:
            A dict of four tensors, each of shape (num_pairs,).

            - ``member``: the member's index in the training set.
            - ``twin``: the twin's index in the held-out set.
            - ``llr``: the pair's log-likelihood ratio so far. With ``hide_batches``, it is the one
              that does not reveal the batches.
            - ``kl``: the pair's sum of :math:`\frac{1}{2} \|\delta\|^2 \theta({-\mathrm{llr}})^2`.
              ``bound/cmi`` is the root of twice its mean.

        Raises:
            RuntimeError: If the callback has not seen any training.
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
