"""From a step to its terms, by the fastest engine that is exact."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._measure.audit import Audit
from lightning_cmi._measure.checks import NOT_SEPARABLE, Checks
from lightning_cmi._measure.collect import add_up_shared, all_terms, written_out_terms
from lightning_cmi._measure.comparison import Comparison, Request
from lightning_cmi._measure.plan import PendingReading
from lightning_cmi._measure.planner import Planner
from lightning_cmi._measure.replay import Replay
from lightning_cmi._measure.step import MicroBatch, NeedsReplay, RareCoupling, Runner, Step
from lightning_cmi._measure.step_checks import StepChecks
from lightning_cmi._measure.terms import Measurement, Terms

ENGINES = ("auto", "layerwise", "per_example", "replay")
_FIRST_STEPS = 3  # that may wait for the device


class Engine:
    """The engines of one fit.

    Args:
        runner: Runs the training step on the side.
        choice: One of ``ENGINES``. A named engine is checked like ``auto``, but refuses where ``auto`` moves on.
        dtype: The type that the forward pass computes in.
        announce: Called with the engine in use and the reason for it, whenever they change.
    """

    def __init__(
        self,
        runner: Runner,
        choice: str,
        dtype: torch.dtype,
        checks: Checks,
        ranks: Ranks,
        announce: Callable[[str, str], None],
    ) -> None:
        self._runner, self._choice, self._checks, self._ranks, self._announce = runner, choice, checks, ranks, announce
        self._planner = Planner(runner, checks, use_rules=choice != "per_example")
        self._audit, self.step_checks = Audit(checks), StepChecks(runner, checks)
        self._measured = 0
        self._replay_because = "it was asked for" if choice == "replay" else None
        if choice == "auto" and dtype.itemsize < 4:
            self._replay_because = (
                "mixed precision rounds the gradient, and only replay follows that exactly "
                "(`engine='layerwise'` is fast, and right up to that rounding)"
            )
        #: Why the step is not separable, once that is known.
        self.obstacle: str | None = None
        self.name: str | None = None

    def listen(self, loss: Tensor, micro: MicroBatch, factor: Tensor | float, is_whole: bool) -> PendingReading | None:
        """What reads the members from the real backward pass that follows, if this engine can use that."""
        return None if self.obstacle else self._planner.listen(loss, micro, factor, is_whole)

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

    def _measure(self, step: Step, requests: Sequence[Request]) -> tuple[list[Measurement], Replay]:
        count = self._measured = self._measured + 1
        self._checks.may_wait = count <= _FIRST_STEPS
        audit = count <= _FIRST_STEPS or count in (16, 64) or count % 256 == 0
        with self._runner.isolated(thorough=count <= _FIRST_STEPS):
            replay = self.step_checks.replay_for(step, audit)
            swap = next((swap for request in requests for swap in request.swaps), None)
            if swap is not None and count in (1, 16) and self._checks.are_immediate:
                self.step_checks.check_carrying(swap.micro, (*swap.stand_ins, swap.micro.examples[swap.row])[0])
            found = None if self.obstacle else self._by_layers(step, requests, replay, audit)
            if found is None or self._replay_because:
                self._use("replay", self.obstacle or self._replay_because or "")
                replayed = [replay.measure(request, lambda micro: None) for request in requests]
                found = list(map(_with_baselines, replayed, found)) if found else replayed
        self._checks.may_wait = False
        return found, replay

    def _by_layers(
        self, step: Step, requests: Sequence[Request], replay: Replay, audit: bool
    ) -> list[Measurement] | None:
        """None if the step needs replay."""
        try:
            self._check_known_obstacles(step, replay)
            with torch.compiler.set_stance("force_eager"):  # other batch sizes would recompile the user's code
                found, draws = self._planner.measure(step, requests, self._measured <= 8 or self._measured % 16 == 0)
                if draws and (plan := self._planner.plan):
                    # Without a layer rule, no row of the real pass can be checked.
                    for request, one in zip(requests, found, strict=True) if audit or not plan.layouts else ():
                        self._audit.check(step, request, one, replay, draws.get, strict=not plan.layouts)
                    self._use_layers(plan.written_out)
            return found
        except NeedsReplay as reason:
            if isinstance(reason, RareCoupling) and self._measured > 1 and not self._replay_because:
                self._checks.stop(NOT_SEPARABLE)
            self.obstacle = str(reason)
        if any(request.rate is not None for request in requests):
            raise UnsupportedSetupError(
                f"`hide_batches=True` needs a separable training step, but {self.obstacle}. "
                "Change that, or turn it off."
            )
        if self._choice in ("layerwise", "per_example"):
            raise UnsupportedSetupError(
                f"`engine={self._choice!r}` would not be exact, because {self.obstacle}. Use `engine='auto'`."
            )
        return None

    def _check_known_obstacles(self, step: Step, replay: Replay) -> None:
        if replay.is_edited:
            raise NeedsReplay(
                "the gradient is clipped by value or edited in a hook (`gradient_clip_val` by norm is fast)"
            )
        if replay.is_chained:
            raise NeedsReplay("one micro-batch leaves state that the next one reads")
        if any(param._backward_hooks for param in step.update.params):
            raise NeedsReplay("a parameter has a gradient hook")
        if self._replay_because and step.clipping:
            raise NeedsReplay(self._replay_because)

    def _collect(self, step: Step, request: Request, found: Measurement, replay: Replay | None) -> Terms:
        parts = list(found.terms)
        for pair, gradients in add_up_shared(step, request, found, self._ranks).items():
            assert replay is not None
            with self._runner.isolated(thorough=False):
                parts.append(([pair], written_out_terms(step, gradients, found, replay)))
        return all_terms(request, parts, bool(self.obstacle or step.clipping), self._checks, self._ranks)

    def _use_layers(self, written_out: Sequence[Tensor]) -> None:
        if not written_out:
            return self._use("layerwise", "") if not self._replay_because else None
        without = set(written_out)
        names = ", ".join([f"`{name}`" for name, p in self._runner.module.named_parameters() if p in without][:4])
        if self._choice == "layerwise":
            raise NeedsReplay(f"no layer rule covers {names}")
        if not self._replay_because:
            self._use(
                "per_example", f"no layer rule covers {names} (standard layers have one)" * (self._choice == "auto")
            )
        return None

    def _use(self, name: str, because: str) -> None:
        if name != self.name:
            self.name = name
            self._announce(name, because)


def _with_baselines(replayed: Measurement, by_layers: Measurement) -> Measurement:
    """Replay's shifts, beside what only the layer-wise engine gives."""
    both = {
        p: replace(x, difference=replayed.written_out.get(p, x).difference) for p, x in by_layers.written_out.items()
    }
    return Measurement([*by_layers.terms, *replayed.terms], replayed.written_out | both, by_layers.whole)
