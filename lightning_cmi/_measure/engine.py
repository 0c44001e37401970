"""From a step to its terms, by the fastest engine that is exact."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._base.ranks import Ranks
from lightning_cmi._measure.audit import Audit
from lightning_cmi._measure.checks import NOT_SEPARABLE, Checks
from lightning_cmi._measure.choice import Choice
from lightning_cmi._measure.collect import add_up_shared, all_terms, written_out_terms
from lightning_cmi._measure.comparison import Comparison, Request
from lightning_cmi._measure.plan import PendingReading
from lightning_cmi._measure.planner import Planner
from lightning_cmi._measure.replay import Replay
from lightning_cmi._measure.step import MicroBatch, NeedsReplay, RareCoupling, Runner, Step
from lightning_cmi._measure.step_checks import StepChecks
from lightning_cmi._measure.terms import Measurement, Terms

_FIRST_STEPS = 3  # that may wait for the device


class Engine:
    """The engines of a fit that computes in ``dtype``. For ``asked`` and ``announce`` see ``Choice``."""

    def __init__(
        self,
        runner: Runner,
        asked: str,
        dtype: torch.dtype,
        checks: Checks,
        ranks: Ranks,
        announce: Callable[[str, str, str], None],
    ) -> None:
        self._runner, self._checks, self._ranks, is_mixed = runner, checks, ranks, dtype.itemsize < 4
        self.choice, self.step_checks = Choice(runner, asked, is_mixed, announce), StepChecks(runner, checks)
        self._planner, self._audit = Planner(runner, checks, asked != "per_example"), Audit(checks, is_mixed)
        self._measured, self._keeps_masks = 0, True

    def listen(self, loss: Tensor, micro: MicroBatch, factor: Tensor | float, is_whole: bool) -> PendingReading | None:
        """What reads the members from the real backward pass that follows, if this engine can use that."""
        return None if self.choice.obstacle else self._planner.listen(loss, micro, factor, is_whole)

    def measure(self, step: Step, comparisons: Sequence[Comparison]) -> list[Terms]:
        """Each comparison's terms, the same on every process. They are empty if no pair had a part in the step."""
        requests = [comparison.request(step, self._ranks) for comparison in comparisons]
        is_trial = step.number == 1 and not any(request.swaps for request in requests)
        if is_trial and (micro := next((micro for micro in step.micro_batches if micro.size), None)):
            # Go through the motions, so that a refusal comes before the first update.
            self._measure(step, [c.trial(micro, request) for c, request in zip(comparisons, requests, strict=True)])
        if not (any(requests) or is_trial or self._ranks.world_size > 1):
            return [{} for _ in requests]
        found, replay = self._measure(step, requests) if any(requests) else ([Measurement() for _ in requests], None)
        return [self._collect(step, request, one, replay) for request, one in zip(requests, found, strict=True)]

    def review(self) -> None:
        """Act on what the audits have left on the device. This waits for it."""
        self.choice.note_drift(self._audit.drift)

    def _measure(self, step: Step, requests: Sequence[Request]) -> tuple[list[Measurement], Replay]:
        count = self._measured = self._measured + 1
        self._checks.may_wait = count <= _FIRST_STEPS
        audit = count <= _FIRST_STEPS or count in (16, 64) or count % 256 == 0
        # A second call of a CUDA graph would overwrite what the first has handed to the user.
        with self._runner.isolated(thorough=count <= _FIRST_STEPS), _uncompiled(_uses_cuda_graphs()):
            replay = self.step_checks.replay_for(step, audit)
            swap = next((swap for request in requests for swap in request.swaps), None)
            if swap is not None and count in (1, 16) and self._checks.are_immediate:
                self.step_checks.check_carrying(swap.micro, (*swap.stand_ins, swap.micro.examples[swap.row])[0])
            found = [] if self.choice.obstacle else self._by_layers(step, requests, replay, audit)
            if self.choice.obstacle or self.choice.prefers_replay:
                self.choice.use_replay(hides_batches=any(request.rate is not None for request in requests))
                replayed = [self._by_replay(step, request, replay) for request in requests]
                found = list(map(_with_baselines, replayed, found)) if found else replayed
        self._checks.may_wait = False
        return found, replay

    def _by_layers(self, step: Step, requests: Sequence[Request], replay: Replay, audit: bool) -> list[Measurement]:
        """Empty if the step needs replay."""
        count, choice = self._measured, self.choice
        with _uncompiled(_has_compiled()):  # other batch sizes would recompile the user's code
            try:
                choice.check_step(step, replay)
                found, draws = self._planner.measure(step, requests, count <= 8 or count % 16 == 0, audit)
                if not draws or not (plan := self._planner.plan):
                    return found
                # Without a layer rule, no row of the real pass can be checked.
                if (audit or not plan.layouts) and not plan.unfused:
                    for request, one in zip(requests, found, strict=True):
                        self._audit.check(step, request, one, replay, draws.get, strict=not plan.layouts)
                if self._checks.are_immediate:
                    self.review()
                    if choice.prefers_replay and any(bool(one.is_uneven) for one in found):  # there are no baselines
                        raise NeedsReplay(choice.prefers_replay)
                choice.use_layers(plan.written_out)
                return found
            except NeedsReplay as reason:
                if isinstance(reason, RareCoupling) and count > 1 and not choice.prefers_replay:
                    self._checks.stop(NOT_SEPARABLE)
                choice.note_obstacle(str(reason), step)
        return []

    def _by_replay(self, step: Step, request: Request, replay: Replay) -> Measurement:
        if self._keeps_masks and request.swaps and not request.swaps[0].stand_ins:
            try:
                return replay.measure(request, self._planner.draws_for_replay(step, request).get)
            except NeedsReplay:  # masks that move up a row are valid too, but make the bound looser
                self._keeps_masks = False
        return replay.measure(request, lambda micro: None)

    def _collect(self, step: Step, request: Request, found: Measurement, replay: Replay | None) -> Terms:
        parts = list(found.terms)
        for pair, gradients in add_up_shared(step, request, found, self._ranks).items():
            assert replay is not None
            with self._runner.isolated(thorough=False):
                parts.append(([pair], written_out_terms(step, gradients, found, replay)))
        inseparable = bool(self.choice.obstacle or step.clipping) or found.is_uneven
        return all_terms(request, parts, inseparable, self._checks, self._ranks)


def _uncompiled(is_wanted: bool) -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if is_wanted else nullcontext()


def _has_compiled() -> bool:
    """Whether ``torch.compile`` has compiled anything in this process, as far as that can be told."""
    return bool(getattr(sys.modules.get("torch._dynamo.utils"), "compilation_time_metrics", True))


def _uses_cuda_graphs() -> bool:
    trees = sys.modules.get("torch._inductor.cudagraph_trees") if torch.cuda.is_initialized() else None
    return trees is not None and trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False) is not None


def _with_baselines(replayed: Measurement, by_layers: Measurement) -> Measurement:
    """Replay's shifts, beside what only the layer-wise engine gives."""
    both = {
        p: replace(x, difference=replayed.written_out.get(p, x).difference) for p, x in by_layers.written_out.items()
    }
    return replace(by_layers, terms=[*by_layers.terms, *replayed.terms], written_out=replayed.written_out | both)
