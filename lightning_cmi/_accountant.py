"""Carries one update from the engines to the ledger, across all processes."""

import torch
from torch import Tensor

from lightning_cmi._data.pairs import Pairs
from lightning_cmi._engines.auto import Auto, Measurement
from lightning_cmi._engines.step import Absent, Gradients, Numbers, Rehearsal, Slot, Step, filled, upload
from lightning_cmi._engines.verdicts import Verdicts
from lightning_cmi._ledger import COLUMNS, Ledger
from lightning_cmi._ranks import Ranks
from lightning_cmi._seeds import derive_seed


class Accountant:
    """Each process measures the members in its own batches. All then add the same numbers to their ledgers."""

    def __init__(self, ledger: Ledger, engines: Auto, rehearsal: Rehearsal, verdicts: Verdicts, ranks: Ranks) -> None:
        self._ledger, self._engines, self._rehearsal = ledger, engines, rehearsal
        self._verdicts, self._ranks = verdicts, ranks
        self._is_first = True
        #: Above 0 once any process has met a step that is not separable.
        self.inseparable = torch.zeros((), device=verdicts.failures.device)

    def account(self, step: Step, pairs: Pairs) -> None:
        """Measure the step and add it to the sums."""
        ranks, run = self._ranks, self._ledger.run
        counts = [0] * len(pairs.members)
        for pair, slots in step.slots_by_pair().items():
            counts[pair] = len(slots)
        owners: dict[int, int] = {}
        if ranks.world_size > 1:
            table = ranks.gather([*counts, step.num_examples])
            step.num_examples, held = int(table[:, -1].sum()), table[:, :-1] > 0
            owners = {pair: int(held[:, pair].int().argmax()) for pair in (held.sum(0) > 1).nonzero()[:, 0].tolist()}
            step.shared_pairs = [pair for pair in owners if counts[pair]]
        run.updates += 1
        if not (any(counts) or self._is_first or step.rate is not None or ranks.world_size > 1):
            return
        try:
            found = self._measure(step, pairs, counts)
            for pair, owner in owners.items():
                gradients = self._add_up(step, found.shared.get(pair))
                if owner == ranks.rank:
                    with self._rehearsal.isolated(thorough=False):
                        found.numbers.append(self._engines.settle(step, pair, gradients))
        except BaseException:
            run.updates -= 1  # the optimizer does not get to apply it
            raise
        finally:
            self._engines.forget()
        self._book(step, found.numbers, counts)

    def _measure(self, step: Step, pairs: Pairs, counts: list[int]) -> Measurement:
        is_first, self._is_first = self._is_first, False
        is_trial = is_first and not any(counts)
        if is_trial:
            # Go through the motions with a stand-in member, so that a refusal comes before the first update.
            micro = next((micro for micro in step.micro_batches if micro.size), None)
            if micro is None:
                return Measurement()
            micro.slots = [Slot(0, 0, None)]
            try:
                self._run_engines(step, pairs)
            finally:
                micro.slots, micro.tap = [], None
                self._engines.forget()
        if step.rate is not None:
            own = [p for p, member in enumerate(pairs.members) if member % step.world_size == self._ranks.rank]
            absent, seed = [pair for pair in own if not counts[pair]], self._seed("absent")
            members = pairs.train.draw([pairs.members[pair] for pair in absent], seed)
            twins = pairs.held_out.draw([pairs.twins[pair] for pair in absent], seed + 1)
            step.absent, step.seed = list(map(Absent, absent, members, twins)), seed
        return self._run_engines(step, pairs) if any(counts) or step.absent else Measurement()

    def _run_engines(self, step: Step, pairs: Pairs) -> Measurement:
        slots = [slot for micro in step.micro_batches for slot in micro.slots]
        twins = pairs.held_out.draw([pairs.twins[slot.pair] for slot in slots], self._seed("twins"))
        for slot, twin in zip(slots, twins, strict=True):
            slot.twin = twin
        with self._rehearsal.isolated(thorough=self._engines.is_starting):
            return self._engines.measure(step)

    def _seed(self, role: str) -> int:
        return derive_seed(role, self._ledger.run.seed, self._ledger.run.updates, self._ranks.rank)

    def _add_up(self, step: Step, own: Gradients | None) -> Gradients:
        params = step.update.params
        zeros = [None] * len(params)
        difference = [part.contiguous() for part in filled(params, own.difference if own else zeros)]
        member = [part.contiguous() for part in filled(params, own.member if own and own.member else zeros)]
        weight = upload(own.weight if own else 0.0, params[0].device)
        self._ranks.add_up([*difference, *member, weight])
        return Gradients(difference, member, weight)

    def _book(self, step: Step, found: list[Numbers], counts: list[int]) -> None:
        device, run = step.update.params[0].device, self._ledger.run
        everyone = self._ranks.world_size > 1 or step.rate is not None
        pairs = list(range(len(counts)) if everyone else step.slots_by_pair())
        table = upload([[0] * len(pairs)] * (len(COLUMNS) - 1) + [[counts[pair] for pair in pairs]], device)
        places = {pair: place for place, pair in enumerate(pairs)}
        for numbers in found:
            rows = upload([[COLUMNS.index(name)] for name in numbers.columns], device, torch.long)
            columns = upload([places[pair] for pair in numbers.pairs], device, torch.long)
            table[rows, columns] = torch.stack(list(numbers.columns.values()))
        is_inseparable = self._engines.obstacle is not None or step.max_norm is not None
        if self._ranks.world_size > 1:
            table = self._share(table, is_inseparable)
        elif is_inseparable:
            run.baselines = False
        self._ledger.add(upload(pairs, device, torch.long), table)

    def _share(self, table: Tensor, is_inseparable: bool) -> Tensor:
        """One exchange carries the numbers, the waiting verdicts, and whether the baselines are still defined."""
        failures = self._verdicts.failures
        joined = torch.cat([table.flatten(), failures.to(table), table.new_full((1,), is_inseparable)])
        self._ranks.add_up([joined])
        failures.copy_(joined[table.numel() : -1].clamp_max(1))
        self.inseparable += joined[-1]
        return joined[: table.numel()].view_as(table)
