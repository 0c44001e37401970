"""The layer-wise engine, for separable steps: from per-example gradients to the terms of a request.

``BatchRows`` gives the gradients of each micro-batch, as blocks that need not be materialized.
Here they are turned into a few inner products with each other, the step's gradient and the noise,
from which ``terms.py`` makes the terms.
"""

from collections.abc import Iterator
from functools import reduce

from torch import Tensor

from lightning_cmi._data.kept import KeptBatch
from lightning_cmi._measure.checks.verdict import either
from lightning_cmi._measure.comparisons.comparison import Request, Swap
from lightning_cmi._measure.comparisons.folds import FoldRequest
from lightning_cmi._measure.engines.absent import EqualAbsent
from lightning_cmi._measure.engines.batch_rows import BatchRows
from lightning_cmi._measure.engines.folds import measure_folds
from lightning_cmi._measure.step import MicroBatch, Step
from lightning_cmi._measure.terms import Gradients, Measurement, Pairs, Terms, Whole, hidden_terms
from lightning_cmi._per_example.products import Basis


class Layerwise:
    """Measures the pairs of one step.

    Args:
        step: The update as it was recorded.
        batches: Its micro-batches that have something to measure. There is at least one.
    """

    def __init__(self, step: Step, batches: dict[MicroBatch, BatchRows]) -> None:
        self._step = step
        self._batches = batches
        self._any_batch = next(iter(batches.values()))
        with_loss = sum(micro.loss is not None for micro in step.micro_batches)
        self._num_passes = with_loss * step.world_size
        self._data_gradient = self._any_batch.without_penalties(step.raw, times=self._num_passes)

    def measure(self, request: Request) -> Measurement:
        """Measure one comparison."""
        if isinstance(request, FoldRequest):
            return measure_folds(self._step, self._batches, request)
        return self._measure_pairs(request)

    def _measure_pairs(self, request: Request) -> Measurement:
        """Measure a comparison that follows members.

        1. With hidden batches, the pairs whose member is absent get their terms.
        2. So do the pairs whose member occurs once, many of them in one side pass.
        3. The other pairs get whole gradients, one pair at a time. Their terms are made later.
        """
        by_pair = request.by_pair()
        whole = self._whole(request)
        one_at_a_time = {
            pair for pair, swaps in by_pair.items() if self._needs_gradients(pair, swaps, request)
        }
        terms: list[tuple[list[int], Terms]] = []
        for micro, batch in self._batches.items():
            if request.absent:
                terms += self._absent(batch, request)  # those of present pairs then replace theirs
            swaps = [x for x in request.swaps if x.micro is micro and x.pair not in one_at_a_time]
            terms += self._present(batch, swaps, request, whole)
        pair_gradients = {pair: self._gradients(by_pair[pair]) for pair in sorted(one_at_a_time)}
        lacks_baselines = reduce(
            either, (batch.lacks_baselines for batch in self._batches.values())
        )
        return Measurement(terms, pair_gradients, whole, lacks_baselines)

    def _whole(self, request: Request) -> Whole | None:
        """What the baselines need of the step. A clipped step has no baselines."""
        if self._step.clipping:
            return None
        skipped = sum(micro.size for micro in self._step.micro_batches if micro.loss is None)
        passes = self._any_batch.passes
        total_weight = passes.weighting.total_weight(
            self._num_passes, request.num_examples - skipped, passes.runner.weight
        )
        return Whole(self._data_gradient, total_weight)

    def _needs_gradients(self, pair: int, swaps: list[Swap], request: Request) -> bool:
        """Whether a pair's shift does not follow from the inner products of one occurrence."""
        has_cross_terms = len(swaps) > 1 or pair in request.shared
        batch = self._batches.get(swaps[0].micro)
        return has_cross_terms or (batch is not None and batch.is_emptied_by(swaps))

    def _present(
        self, batch: BatchRows, swaps: list[Swap], request: Request, whole: Whole | None
    ) -> Iterator[tuple[list[int], Terms]]:
        """The terms of pairs whose member occurs once, in this batch."""
        if not swaps:
            return
        basis = self._basis(batch, request)
        for chunk in batch.chunks(swaps, fewest=2):  # a pass of one twin would need a second row
            blocks, counts = batch.of_present(chunk)
            grams = basis.grams(blocks, len(counts), len(chunk))
            pairs = Pairs(grams, batch.counts, counts, self._step.clipping)
            terms = pairs.shift()
            if request.rate is not None:
                terms |= pairs.hidden(request.rate)
            if whole is not None and chunk[0].replacements:
                terms |= pairs.baselines(batch.weight, whole.total_weight)
            yield [swap.pair for swap in chunk], terms

    def _absent(self, batch: BatchRows, request: Request) -> Iterator[tuple[list[int], Terms]]:
        """The terms of pairs whose member was not drawn, for a test that is not told so."""
        assert request.rate is not None
        step = self._step
        if step.clipping or not batch.counts.is_binary:
            shortcut, basis = None, self._basis(batch, request)
        else:
            shortcut, basis = EqualAbsent(step.update, batch.data_gradient(), batch.counts), None
        # Candidates that are kept collated come as all pairs, the present ones too.
        by_pair = (request.kept and request.kept.by_pair) or request.absent
        for pairs in batch.chunks(list(by_pair)):
            sides = zip(*(by_pair[pair] for pair in pairs), strict=True)
            candidates = [example for side in sides for example in side]
            if request.kept:
                candidates = KeptBatch(candidates, request.kept.collated, tuple(pairs))
            blocks, counts = batch.of_absent(candidates, len(pairs), request.seed + 1 + pairs[0])
            if shortcut is not None:
                evidence = shortcut.evidence(blocks, len(candidates), counts[0])
            else:
                assert basis is not None
                grams = basis.grams(blocks, 1, len(candidates))
                evidence = Pairs(grams, batch.counts, counts, step.clipping).absent_evidence()
            yield pairs, hidden_terms(evidence.view(-1, len(pairs)), request.rate)

    def _gradients(self, swaps: list[Swap]) -> Gradients:
        """One pair's effect on the raw gradient, over all micro-batches that hold its member."""
        params = self._step.update.params
        parts = []
        for micro, batch in self._batches.items():
            if here := [swap for swap in swaps if swap.micro is micro]:
                parts.append(batch.pair_gradients(here))
        return sum(parts[1:], parts[0]) if parts else Gradients.zero(params)

    def _basis(self, batch: BatchRows, request: Request) -> Basis:
        """The whole vectors that a batch's examples are multiplied with, in ``Pairs``' order."""
        step, each = self._step, batch.counts.each
        changes_divisor = isinstance(each, Tensor) or (request.changes_size and each != 0)
        vectors = [step.raw if step.clipping else self._data_gradient]
        if changes_divisor and (step.clipping or not step.is_one_pass):
            vectors.append(batch.data_gradient())
        vectors.append(step.update.noise)
        needs_all_products = changes_divisor or bool(step.clipping)
        return Basis(step.update.params, step.update.gains, vectors, complete=needs_all_products)
