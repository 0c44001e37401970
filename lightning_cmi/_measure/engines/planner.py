"""Keeps a plan for the layer-wise engine: makes one, follows it, and notices when it is outgrown."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_cmi._base.tensors import scaled
from lightning_cmi._data.appearance import example_length
from lightning_cmi._data.contents import digest
from lightning_cmi._measure.calibration.experiments import TRIED, Calibration, calibration_pool
from lightning_cmi._measure.calibration.plan import PendingReading, Plan, Reading
from lightning_cmi._measure.checks.checked_rows import RowChoice
from lightning_cmi._measure.checks.ledger import Checks
from lightning_cmi._measure.checks.row_check import RowCheck
from lightning_cmi._measure.checks.verdict import PASSED, Verdict
from lightning_cmi._measure.comparisons.comparison import Request, swapped
from lightning_cmi._measure.comparisons.weighted_mean import WeightedMean
from lightning_cmi._measure.engines.draws import BatchDraws
from lightning_cmi._measure.engines.layerwise import Layerwise
from lightning_cmi._measure.engines.replay import losses_differ
from lightning_cmi._measure.step import MicroBatch, NeedsReplay, Runner, Step, side_loss
from lightning_cmi._measure.terms import Measurement
from lightning_cmi._per_example.graph import walk

#: Graphs that differ only in their number of nodes count as new up to this many. A loop over
#: sequences of many lengths makes any number of them.
_MAX_GRAPH_SIZES = 16
_ATTEMPTS = 4  # at finding three examples of which one has a gradient
_RECHECKED = 13  # examples of the latest batch, in a row check without a real pass
_NO_PLAN = Plan()
_COMPILED = (
    "compiled code does not draw or round as uncompiled code does (without compiling it is fast)"
)


@dataclass(frozen=True)
class Attempt:
    """One step as the layer-wise engine measured it. Its terms hold if the verdict has passed.

    Attributes:
        measurements: One for each request.
        verdict: That of all checks on its side passes.
        draws: The random draws that each micro-batch's side passes had.
    """

    measurements: list[Measurement]
    verdict: Verdict = PASSED
    draws: dict[MicroBatch, BatchDraws] = field(default_factory=dict)


class Planner:
    """Measures separable steps. Without ``use_rules``, every per-example gradient is written out."""

    def __init__(self, runner: Runner, checks: Checks, *, use_rules: bool) -> None:
        self._runner, self._checks, self._use_rules = runner, checks, use_rules
        self._row_check = RowCheck(checks)
        self.plan: Plan | None = None
        self._graph_sizes: dict[
            Hashable, set[Hashable]
        ] = {}  # by outline, of the graphs seen so far
        self._changes_size = False
        self._witnesses: list[Any] = []  # the examples whose gradients the plan was made from
        self._latest: MicroBatch | None = None
        self._keeps_order = False  # whether the collator has been seen not to sort

    def listen(
        self,
        loss: Tensor,
        micro: MicroBatch,
        factor: Tensor | float,
        *,
        is_whole: bool,
        reads_rows: bool,
    ) -> PendingReading:
        """Read from the real backward pass that follows. ``is_whole`` if the step has no other.

        Without ``reads_rows``, only the graph is read.
        """
        plan = self.plan if reads_rows and self.plan else _NO_PLAN
        graph = walk(loss, plan.layouts)
        if graph.is_compiled and plan.layouts:  # it hides its layers, so a second pass reads them
            plan, graph = _NO_PLAN, walk(loss, ())
        choice = RowChoice.of(
            micro.examples, micro.member_rows, is_plainly_made=micro.is_plainly_made
        )
        params = self._runner.module.parameters()
        pending = PendingReading(plan, graph, micro.size, choice, factor, params)
        changes_divisor = self._changes_size or isinstance(plan.weighting, WeightedMean)
        pending.reader.listen(totals=plan is not _NO_PLAN and changes_divisor and not is_whole)
        return pending

    def note_graphs(self, step: Step) -> bool:
        """Whether a real pass had a graph unlike the earlier ones, as it has once dropout sets in."""
        is_new = False
        for micro in step.micro_batches:
            if micro.reading is not None:
                is_new |= self._note_graph(micro, micro.reading)
        return is_new

    def needs_calibration(
        self, step: Step, live: Sequence[MicroBatch], *, may_try_layouts: bool
    ) -> bool:
        """Whether the plan is known not to serve this step."""
        plan = self.plan
        if plan is None or plan.saw_nothing or not plan.covers(step.update.params):
            return True
        return may_try_layouts and any(_uses_untried(micro.reading) for micro in live)

    def calibrate(
        self, step: Step, requests: Sequence[Request], live: Sequence[MicroBatch]
    ) -> None:
        """Make a new plan from the examples of a step. This waits for the device."""
        earlier, pool = self.plan, calibration_pool(requests, live)
        for start in range(0, min(len(pool), _ATTEMPTS * TRIED), TRIED):
            rotated = pool[start:] + pool[:start]
            calibration = Calibration(self._runner, live[0], rotated, step.update.params)
            plan = calibration.plan(step.update, self._checks, earlier, use_rules=self._use_rules)
            if not plan.saw_nothing:
                self._witnesses = rotated[:TRIED]
                break
        if earlier is None or not plan.is_like(earlier):
            self._graph_sizes.clear()
        self.plan = plan

    def follow(
        self, step: Step, requests: Sequence[Request], live: list[MicroBatch], *, full_check: bool
    ) -> Attempt:
        """Measure the step as planned. It raises ``NeedsReplay`` if the host can tell that this fails."""
        assert self.plan is not None
        self._changes_size = any(request.changes_size for request in requests)
        self._latest = replace(
            live[-1], examples=live[-1].examples[:_RECHECKED], loss=None, reading=None
        )
        self._check_order(requests, live)
        attempt = self._follow(self.plan, step, requests, live, full_check=full_check)
        if self.plan.unfused is None or not full_check:
            return attempt
        # The real pass's rows cannot be had again, so check those of an unfused repeat of it.
        with sdpa_kernel(SDPBackend.MATH):
            present = [replace(request, absent={}) for request in requests]
            unfused = self._follow(self.plan.unfused, step, present, live, full_check=True)
        return replace(
            attempt, verdict=replace(attempt.verdict, saw_nothing=False) | unfused.verdict
        )

    def recheck(self) -> Verdict:
        """A row check that needs no real pass, on examples that are known to have had a gradient."""
        assert self.plan is not None and self._latest is not None
        plan, pool = self.plan.unfused or self.plan, [*self._witnesses, *self._latest.examples]
        with sdpa_kernel(SDPBackend.MATH) if self.plan.unfused else nullcontext():
            calibration = Calibration(self._runner, self._latest, pool, list(plan.layouts))
            return calibration.recheck(
                replace(plan, written_out=()), self._row_check, self._runner.weight
            )

    def live_micro_batches(self, step: Step, requests: Sequence[Request]) -> list[MicroBatch]:
        """Those with something to measure. One that returned None must do so after any swap as well."""
        swaps = [swap for request in requests for swap in request.swaps]
        is_hidden = any(request.rate is not None for request in requests)
        needed = [
            micro
            for micro in step.micro_batches
            if is_hidden or any(swap.micro is micro for swap in swaps)
        ]
        for micro in [micro for micro in needed if micro.loss is None]:
            batches = (
                swapped(micro, x)[0]
                for r in requests
                for x in r.by_pair().values()
                if any(s.micro is micro for s in x)
            )
            if is_hidden or any(
                x and side_loss(self._runner, micro, x) is not None for x in batches
            ):
                raise NeedsReplay("the training step returns None for some batches")
        return [micro for micro in needed if micro.loss is not None]

    def _check_order(self, requests: Sequence[Request], live: list[MicroBatch]) -> None:
        """A collator that sorts by length shows that only once two examples differ in length."""
        if self._keeps_order or live[0].is_plainly_made:
            return
        examples = [x for micro in live for x in micro.examples]
        examples += [x for request in requests for swap in request.swaps for x in swap.stand_ins]
        examples += [
            x for request in requests for candidates in request.absent.values() for x in candidates
        ]
        lengths = [example_length(example) for example in examples]
        if min(lengths) == max(lengths):
            return
        short, long = (examples[lengths.index(length)] for length in (min(lengths), max(lengths)))
        one, other = (
            self._runner.collate(live[0], batch) for batch in ([short, long], [long, short])
        )
        if digest(one) == digest(other):
            raise NeedsReplay(
                "the `collate_fn` reorders its examples (keeping their order is fast)"
            )
        self._keeps_order = True

    def _follow(
        self,
        plan: Plan,
        step: Step,
        requests: Sequence[Request],
        live: list[MicroBatch],
        *,
        full_check: bool,
    ) -> Attempt:
        readings, verdict = {}, PASSED
        for micro in live:
            reading = micro.reading
            if reading is None or reading.plan is not plan:
                reading, repeats = self._second_reading(plan, step, requests, micro)
                verdict |= repeats
            readings[micro] = (
                self._with_known_strengths(reading) if self._checks.are_immediate else reading
            )
        full_check = full_check or any(map(_uses_untried, readings.values()))
        engine = Layerwise(
            self._runner,
            step,
            readings,
            self._row_check,
            full_check=full_check,
            seed=requests[0].seed,
        )
        measurements = [engine.measure(request) for request in requests]
        verdict = reduce(or_, (part.verdict for part in engine.parts.values()), verdict)
        return Attempt(
            measurements, verdict, {micro: part.draws for micro, part in engine.parts.items()}
        )

    def _with_known_strengths(self, reading: Reading) -> Reading:
        """Where the host may read the device, it checks rows that do have a gradient, and need not guess."""
        strengths, strongest = reading.gradients.strengths, reading.gradients.strongest
        if strengths is None or strongest is None:
            return reading
        row = int(self._checks.read(strongest[0]))
        return replace(
            reading, choice=reading.choice.knowing(self._checks.read_all(strengths), row)
        )

    def _second_reading(
        self, plan: Plan, step: Step, requests: Sequence[Request], micro: MicroBatch
    ) -> tuple[Reading, Verdict]:
        """That of a second pass over the whole micro-batch, and whether that pass repeats the real one."""
        runner = self._runner
        loss = runner.loss(micro, runner.make_batch(micro, micro.examples))
        if loss is None:
            raise NeedsReplay(_COMPILED)
        differs = losses_differ(loss, micro.loss, self._checks) if plan is self.plan else False
        if self._checks.are_immediate and self._checks.is_set(differs):
            raise NeedsReplay(_COMPILED)
        rows = sorted(
            {swap.row for request in requests for swap in request.swaps if swap.micro is micro}
        )
        choice = RowChoice.of(micro.examples, rows, is_plainly_made=micro.is_plainly_made)
        pending = PendingReading(
            plan, walk(loss, plan.layouts), micro.size, choice, 1 / runner.scale
        )
        pending.reader.run(
            scaled(loss, runner.scale), () if step.is_one_pass else step.update.params
        )
        reading = pending.finish()
        if plan is self.plan:  # the next real passes will show one of these
            self._note_graph(micro, reading)
            self._note_graph(micro, micro.reading or reading)
        return reading, Verdict(failed=differs)

    def _note_graph(self, micro: MicroBatch, reading: Reading) -> bool:
        sizes = self._graph_sizes.setdefault((reading.outline, micro.has_drawn), set())
        if reading.sizes in sizes or len(sizes) >= _MAX_GRAPH_SIZES:
            return False
        sizes.add(reading.sizes)
        return True


def _uses_untried(reading: Reading | None) -> bool:
    return reading is not None and not reading.plan.untried.isdisjoint(reading.gradients.uses)
