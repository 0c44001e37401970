"""Takes the fastest engine that is exact, and keeps checking that it is."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_cmi._engines.audit import Audit
from lightning_cmi._engines.calibration import calibrate
from lightning_cmi._engines.measure import SeparableStep
from lightning_cmi._engines.replay import Replay
from lightning_cmi._engines.separable import Separable, watched_rows
from lightning_cmi._engines.side_pass import SidePasses
from lightning_cmi._engines.step import Elusive, Gradients, Inexact, MicroBatch, Numbers, Rehearsal, Step
from lightning_cmi._engines.tap import Tap
from lightning_cmi._engines.verdicts import NOT_SEPARABLE, Tolerance, Verdicts
from lightning_cmi._errors import UnsupportedSetupError

ENGINES = ("auto", "layerwise", "per_example", "replay")
_FIRST_STEPS = 3
_MAX_GRAPHS = 16  # that are calibrated on sight. With sequences of many lengths, there can be many more.


@dataclass
class Measurement:
    """One process's findings on one step."""

    numbers: list[Numbers] = field(default_factory=list)
    #: Pairs that other processes hold too. Their parts must be added before any norm is taken.
    shared: dict[int, Gradients] = field(default_factory=dict)


class Auto:
    """The engines of one fit.

    Args:
        rehearsal: Runs the training step on the side.
        choice: One of ``ENGINES``. A named engine is checked like ``auto``, but refuses where ``auto`` moves on.
        dtype: The type that the forward pass computes in.
        verdicts: Keeps the outcome of checks.
        announce: Called with the engine in use and the reason for it, whenever they change.
    """

    def __init__(
        self,
        rehearsal: Rehearsal,
        choice: str,
        dtype: torch.dtype,
        verdicts: Verdicts,
        announce: Callable[[str, str], None],
    ) -> None:
        self._rehearsal, self._choice, self._verdicts, self._announce = rehearsal, choice, verdicts, announce
        self._tolerance = Tolerance.of(dtype, verdicts.failures.device)
        self._replay = Replay(rehearsal, verdicts, self._tolerance)
        self._audit = Audit(self._replay, verdicts, self._tolerance)
        self._separable: Separable | None = None
        self._current: SeparableStep | None = None
        self._compiled = False
        self._steps = 0
        self._graph_sizes: set[int] = set()
        self._replay_because = "it was asked for" if choice == "replay" else None
        if choice == "auto" and dtype.itemsize < 4:
            self._replay_because = (
                "mixed precision rounds the gradient, and only replay follows that exactly "
                "(`engine='layerwise'` is fast, and right up to that rounding)"
            )
        #: Why the step is not separable, once that is known.
        self.obstacle: str | None = None
        self.name: str | None = None
        #: Whether the training step hands something of its examples on to later steps.
        self.carries_examples = False

    @property
    def is_starting(self) -> bool:
        """Whether the next measured step is one of the first few, which may wait for the device."""
        return self._steps < _FIRST_STEPS

    def watch(self, micro: MicroBatch, loss: Tensor, factor: Tensor | float, totals: bool) -> None:
        """Read the members' rows from the real backward pass that follows."""
        if self.obstacle is None and self._separable is not None and not self._compiled:
            layouts, rows = self._separable.plan.layouts, watched_rows(micro.size, [s.row for s in micro.slots])
            micro.tap = Tap(loss, layouts, layouts, micro.size, rows, factor)
            micro.tap.listen(totals)
            self._compiled = micro.tap.compiled

    def measure(self, step: Step) -> Measurement:
        """The numbers of every pair that this process holds in the step."""
        self._verdicts.patient = self.is_starting
        self._steps += 1
        audit = self._verdicts.patient or self._steps in (16, 64) or self._steps % 256 == 0
        self._replay.check_hooks(step, audit)
        if audit:
            self._replay.check_repeatable(step)
        if self._steps in (1, 16) and self._verdicts.immediate and not self.carries_examples:
            for micro in [micro for micro in step.micro_batches if micro.slots][:1]:
                self.carries_examples = self._replay.carries_examples(micro, micro.slots[0].twin)
        result = self._measure_separable(step, audit) if self.obstacle is None else None
        if result is None or self._replay_because:
            result = self._measure_by_replay(step, result or Measurement())
        return result

    def settle(self, step: Step, pair: int, gradients: Gradients) -> Numbers:
        """The numbers of a pair whose gradients are written out."""
        numbers = self._replay.shift(step, pair, gradients.difference)
        if self._current is not None and gradients.member is not None:
            numbers.columns.update(self._current.baselines_of(gradients))
        return numbers

    def forget(self) -> None:
        """Drop what was kept for the current step."""
        self._replay.forget()
        self._current = None
        self._verdicts.patient = False

    def _measure_by_replay(self, step: Step, result: Measurement) -> Measurement:
        self._use("replay", self.obstacle or self._replay_because or "")
        pairs = step.slots_by_pair()
        # Running the unchanged batch as well checks that it still repeats. It is done when it adds little.
        reuse = len(pairs) < 8 and self._steps % 8 != 0
        for pair in pairs:
            difference = self._replay.difference(step, pair, reuse)
            if pair in step.shared_pairs:
                result.shared.setdefault(pair, Gradients(difference)).difference = difference
            else:
                result.numbers.append(self._replay.shift(step, pair, difference))
        return result

    def _measure_separable(self, step: Step, audit: bool) -> Measurement | None:
        try:
            self._check_known_obstacles(step)
            with torch.compiler.set_stance("force_eager"):  # other batch sizes would recompile the user's code
                result = self._attempt(step)
            if self._current is not None and (audit or self._current.is_unprobed):
                local = [self._replay.shift(step, pair, part.difference) for pair, part in result.shared.items()]
                self._audit.check(step, result.numbers + local, strict=self._current.is_unprobed)
            return result
        except UnsupportedSetupError:
            raise
        except Inexact as reason:
            if isinstance(reason, Elusive) and self._steps > 1 and not self._replay_because:
                self._verdicts.condemn(NOT_SEPARABLE)
            self.obstacle = str(reason)
        except Exception as error:
            self.obstacle = f"the training step fails on a smaller batch ({type(error).__name__}: {error})"
        self._current = None
        if step.rate is not None:
            raise UnsupportedSetupError(
                f"`hide_batches=True` needs a separable training step, but {self.obstacle}. "
                "Change that, or turn it off."
            )
        if self._choice in ("layerwise", "per_example"):
            raise UnsupportedSetupError(
                f"`engine={self._choice!r}` would not be exact, because {self.obstacle}. Use `engine='auto'`."
            )
        return None

    def _check_known_obstacles(self, step: Step) -> None:
        if self._replay.reshaped:
            raise Inexact("the gradient is clipped by value or edited in a hook (`gradient_clip_val` by norm is fast)")
        if self._replay.chained:
            raise Inexact("one micro-batch leaves state that the next one reads")
        if any(param._backward_hooks for param in step.update.params):
            raise Inexact("a parameter has a gradient hook")
        if self._replay_because and step.max_norm is not None:
            raise Inexact(self._replay_because)

    def _attempt(self, step: Step) -> Measurement:
        """Follow the plan. If there is none, or the step has outgrown it, make a new one."""
        live = self._live_micro_batches(step)
        if not live:
            return Measurement()
        if self._separable is not None and self._separable.plan.covers(step.update.params) and not self._is_new(live):
            try:
                return self._follow(self._separable, step, live, stale=False)
            except Elusive:
                with suppress(Inexact):
                    return self._calibrate(step, live)
                raise
            except Inexact:
                pass
        return self._calibrate(step, live)

    def _calibrate(self, step: Step, live: list[MicroBatch]) -> Measurement:
        self._verdicts.patient = True
        micro = live[0]
        examples = [*(slot.twin for slot in micro.slots[:1]), *micro.examples[:3]] * 3
        rules = self._choice != "per_example"
        plan = calibrate(self._rehearsal, micro, examples[:3], step.update, self._tolerance, rules)
        self._separable = Separable(plan, self._verdicts, self._tolerance)
        return self._follow(self._separable, step, live, stale=True)

    def _is_new(self, live: list[MicroBatch]) -> bool:
        """Whether the step has a graph unlike the earlier ones, as it has once dropout or pruning sets in."""
        if len(self._graph_sizes) >= _MAX_GRAPHS:
            return False
        sizes = {micro.tap.graph_size for micro in live if micro.tap is not None and not micro.tap.compiled}
        is_new = bool(self._graph_sizes) and not sizes <= self._graph_sizes
        self._graph_sizes |= sizes
        return is_new

    def _follow(self, separable: Separable, step: Step, live: list[MicroBatch], stale: bool) -> Measurement:
        singles = set(separable.plan.singles)
        named = self._rehearsal.module.named_parameters() if singles else ()
        names = ", ".join([f"`{name}`" for name, p in named if p in singles][:4])
        if singles and self._choice == "layerwise":
            raise Inexact(f"no layer rule covers {names}")
        passes = [SidePasses(self._rehearsal, separable.plan, micro, micro.size) for micro in live]
        for side in passes:
            if stale or side.micro.tap is None or side.micro.tap.compiled:
                self._retap(side, step)
            if side.micro.tap is not None and side.micro.tap.failure:
                raise Inexact(side.micro.tap.failure)
        self._current = SeparableStep(separable, step, passes)
        result = Measurement(self._current.numbers())
        for pair, gradients in self._current.written_out():
            if pair in step.shared_pairs:
                result.shared[pair] = gradients
            else:
                result.numbers.append(self.settle(step, pair, gradients))
        if not self._replay_because:
            because = f"no layer rule covers {names} (standard layers have one)" if self._choice == "auto" else ""
            self._use(*(("per_example", because) if singles else ("layerwise", "")))
        return result

    def _retap(self, passes: SidePasses, step: Step) -> None:
        """Run a whole micro-batch again, to read what was not read from the real pass."""
        micro = passes.micro
        loss = self._rehearsal.loss(micro, self._rehearsal.prepare(micro, micro.examples))
        if loss is None or self._verdicts.fails(self._replay.loss_differs(loss, micro), NOT_SEPARABLE):
            raise Inexact("compiled code does not draw or round as uncompiled code does (without compiling it is fast)")
        totals = step.update.params if step.rate is not None and step.world_size > 1 else ()
        micro.tap = passes.read(loss, micro.size, watched_rows(micro.size, [s.row for s in micro.slots]), totals)

    def _live_micro_batches(self, step: Step) -> list[MicroBatch]:
        """Those with something to measure. One that returned None must do so with any twin as well."""
        needed = [micro for micro in step.micro_batches if micro.slots or step.rate is not None]
        for micro in needed:
            if micro.loss is None:
                batches = (self._rehearsal.prepare(micro, micro.swapped(slot.pair)) for slot in micro.slots)
                if step.rate is not None or any(self._rehearsal.loss(micro, batch) is not None for batch in batches):
                    raise Inexact("the training step returns None for some batches")
        return [micro for micro in needed if micro.loss is not None]

    def _use(self, name: str, because: str) -> None:
        if name != self.name:
            self.name = name
            self._announce(name, because)
