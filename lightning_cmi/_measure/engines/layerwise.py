"""The engine for separable steps. Members are read from the real pass, and their stand-ins from a side pass."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from torch import Tensor

from lightning_cmi._data.kept import KeptBatch
from lightning_cmi._measure.calibration.plan import Reading
from lightning_cmi._measure.checks.row_check import RowCheck
from lightning_cmi._measure.checks.verdict import either
from lightning_cmi._measure.comparisons.comparison import Request
from lightning_cmi._measure.engines.absent import EqualAbsent
from lightning_cmi._measure.engines.batch_rows import BatchRows
from lightning_cmi._measure.step import MicroBatch, Runner, Step
from lightning_cmi._measure.terms import Measurement, Pairs, Terms, hidden_terms
from lightning_cmi._per_example.products import Basis


class Layerwise:
    """Measures the pairs of one step, from a reading of each micro-batch that matters.

    Args:
        full_check: Whether side passes get the full row check, rather than the quick one.
    """

    def __init__(
        self,
        runner: Runner,
        step: Step,
        readings: dict[MicroBatch, Reading],
        check: RowCheck,
        *,
        full_check: bool,
        seed: int,
    ) -> None:
        self._step = step
        self.parts = {
            micro: BatchRows(runner, step, micro, reading, check, full_check=full_check, seed=seed)
            for micro, reading in readings.items()
        }
        self._plan, self._weight = next(iter(readings.values())).plan, runner.weight
        self._live = sum(micro.loss is not None for micro in step.micro_batches) * step.world_size
        self._data_gradient = next(iter(self.parts.values())).without_penalties(
            step.raw, self._live
        )

    def measure(self, request: Request) -> Measurement:
        """The terms of the pairs that occur once, and of any absent ones. The others are written out."""
        step, by_pair = self._step, request.by_pair()
        skipped = sum(micro.size for micro in step.micro_batches if micro.loss is None)
        total_weight = (
            self._plan.weighting.total_weight(self._live, request.num_examples - skipped)
            * self._weight
        )
        result = Measurement(whole=None if step.clipping else (self._data_gradient, total_weight))
        # A pair that occurs more than once has cross terms, and one that leaves a batch empty takes the penalty along.
        apart = {
            p
            for p, x in by_pair.items()
            if len(x) > 1 or p in request.shared or not (x[0].stand_ins or x[0].micro.size > 1)
        }
        for micro, part in self.parts.items():
            swaps = [
                swap for swap in request.swaps if swap.micro is micro and swap.pair not in apart
            ]
            basis = self._basis(part, request) if swaps else None
            for chunk in part.chunks(swaps):
                assert basis is not None
                blocks, counts = part.present(chunk)
                pairs = Pairs(
                    basis.grams(blocks, len(counts), len(chunk)), part.counts, counts, step.clipping
                )
                terms = pairs.shift() | (pairs.hidden(request.rate) if request.rate else {})
                if result.whole and chunk[0].stand_ins:
                    terms |= pairs.baselines(part.weight, total_weight)
                result.terms.append(([swap.pair for swap in chunk], terms))
            if request.absent:
                result.terms[:0] = self._absent(
                    part, request, basis
                )  # the terms of present pairs replace these
        for pair in sorted(apart):
            grouped = (
                (part, [x for x in by_pair[pair] if x.micro is micro])
                for micro, part in self.parts.items()
            )
            if found := [part.written_out(swaps) for part, swaps in grouped if swaps]:
                result.written_out[pair] = sum(found[1:], found[0])
        return replace(
            result, is_uneven=reduce(either, (part.is_uneven for part in self.parts.values()))
        )

    def _absent(
        self, part: BatchRows, request: Request, basis: Basis | None
    ) -> Iterator[tuple[list[int], Terms]]:
        step, equal = self._step, None
        if not step.clipping and part.counts.is_binary:
            equal = EqualAbsent(step.update, part.data_gradient(), part.counts)
        by_pair = (
            request.kept and request.kept.by_pair
        ) or request.absent  # all pairs, where their batch can be kept
        for pairs in part.chunks(list(by_pair)):
            examples = [
                example
                for side in zip(*(by_pair[pair] for pair in pairs), strict=True)
                for example in side
            ]
            if request.kept:
                examples = KeptBatch(examples, request.kept.collated, tuple(pairs))
            (blocks, added), count = (
                part.absent(examples, len(pairs), request.seed + 1 + pairs[0]),
                len(examples),
            )
            if equal is not None:
                evidence = equal.evidence(blocks, count, added)
            else:
                basis = basis or self._basis(part, request)
                evidence = Pairs(
                    basis.grams(blocks, 1, count), part.counts, [added], step.clipping
                ).absent_evidence()
            assert request.rate is not None
            yield pairs, hidden_terms(evidence.view(-1, len(pairs)), request.rate)

    def _basis(self, part: BatchRows, request: Request) -> Basis:
        step, each = self._step, part.counts.each
        needs_own = isinstance(each, Tensor) or (
            request.changes_size and each != 0
        )  # a swap changes the divisor
        vectors = [step.raw if step.clipping else self._data_gradient]
        if needs_own and (step.clipping or not step.is_one_pass):
            vectors.append(part.data_gradient())
        complete = needs_own or bool(step.clipping)
        return Basis(step.update.params, step.update.gains, [*vectors, step.update.noise], complete)
