"""One separable step, from blocks to numbers."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_cmi._engines.blocks import Dense
from lightning_cmi._engines.separable import Separable
from lightning_cmi._engines.shifts import Basis, Forms, baseline_columns, hidden_column, shift_columns
from lightning_cmi._engines.side_pass import SidePasses
from lightning_cmi._engines.step import Gradients, Numbers, Step, filled, subtract


class SeparableStep:
    """Measures the pairs of one step. ``passes`` has an entry for each tapped micro-batch."""

    def __init__(self, separable: Separable, step: Step, passes: list[SidePasses]) -> None:
        self._separable, self._step, self._passes = separable, step, passes
        tap, params = passes[0].micro.tap, step.update.params
        assert tap is not None
        #: No layer rule applies, so no probe can be read from the real pass.
        self.is_unprobed = not tap.params
        # A pair that occurs more than once has cross terms, and its gradients are written out.
        self._repeated = {pair for pair, slots in step.slots_by_pair().items() if len(slots) > 1}
        self._repeated.update(step.shared_pairs)

        live = [micro for micro in step.micro_batches if micro.loss is not None]
        singles = set(separable.plan.singles)
        penalties = {param: grad for param, grad in tap.loose.items() if param not in singles}

        def without_penalties(grads: list[Tensor], count: int) -> list[Tensor]:
            return [g - count * penalties[p] if p in penalties else g for p, g in zip(params, grads, strict=True)]

        clipped = step.max_norm is not None
        centres = [step.raw if clipped else without_penalties(step.raw, len(live) * step.world_size)]
        if step.rate is not None and (clipped or step.world_size > 1):
            local = filled(params, [tap.totals.get(p) for p in params]) if step.world_size > 1 else step.raw
            centres.append(without_penalties(local, 1))
        self._basis = Basis(step.update, centres, clipped or step.rate is not None)

        skipped = sum(micro.size for micro in step.micro_batches if micro.loss is None)
        count = len(live) * step.world_size if separable.plan.is_mean else step.num_examples - skipped
        self._total_weight = count * passes[0].rehearsal.weight

    def numbers(self) -> list[Numbers]:
        """The pairs that occur once and, if batches are hidden, those that are absent."""
        step, separable, found = self._step, self._separable, []
        for passes in self._passes:
            micro = passes.micro
            slots = [slot for slot in micro.slots if slot.pair not in self._repeated]
            for chunk in separable.chunks(micro, len(slots)):
                pairs = [slot.pair for slot in slots[chunk]]
                forms = separable.forms(step, self._basis, micro, len(pairs), separable.present(passes, slots[chunk]))
                columns = shift_columns(forms, step.max_norm) | self._baselines(forms, _weight(passes))
                found.append(Numbers(pairs, columns | self._hidden(forms, passes, present=True)))
            for chunk in separable.chunks(micro, len(step.absent)):
                absent = step.absent[chunk]
                blocks = separable.absent(passes, absent, step.seed + 2**16 * chunk.start)
                forms = separable.forms(step, self._basis, micro, len(absent), blocks)
                found.append(Numbers([pair.pair for pair in absent], self._hidden(forms, passes, present=False)))
        return found

    def written_out(self) -> Iterator[tuple[int, Gradients]]:
        """The pairs that occur more than once, each summed over its occurrences on this process."""
        params = self._step.update.params
        for pair in sorted(self._repeated):
            sums = {param: param.new_zeros(2, param.numel()) for param in params}
            weight = 0.0
            for passes in self._passes:
                slots = [slot for slot in passes.micro.slots if slot.pair == pair]
                if slots:
                    blocks = list(self._separable.present(passes, slots))
                    self._separable.forms(self._step, self._basis, passes.micro, len(slots), iter(blocks))  # probes
                    for param, block in dict(blocks).items():
                        sums[param] += block.dense().unflatten(0, (2, -1))[:, : len(slots)].sum(1)
                    weight += len(slots) * _weight(passes)
            if weight:
                member, twin = ([sums[p][side].view(p.shape) for p in params] for side in (0, 1))
                yield pair, Gradients(subtract(member, twin), member, weight)

    def baselines_of(self, gradients: Gradients) -> dict[str, Tensor]:
        """The baselines' terms for a pair that is written out."""
        assert gradients.member is not None
        rows = zip(self._step.update.params, gradients.member, gradients.difference, strict=True)
        blocks = ((p, Dense(torch.stack([member, member - change]).reshape(2, -1))) for p, member, change in rows)
        forms = self._separable.forms(self._step, self._basis, self._passes[0].micro, 1, blocks)
        return self._baselines(forms, gradients.weight)

    def _baselines(self, forms: Forms, weight: float | Tensor) -> dict[str, Tensor]:
        return {} if self._step.max_norm is not None else baseline_columns(forms, weight, self._total_weight)

    def _hidden(self, forms: Forms, passes: SidePasses, present: bool) -> dict[str, Tensor]:
        if self._step.rate is None:
            return {}
        return hidden_column(forms, present, passes.size, passes.plan.is_mean, self._step.rate, self._step.max_norm)


def _weight(passes: SidePasses) -> float:
    return passes.plan.share(passes.size) * passes.rehearsal.weight
