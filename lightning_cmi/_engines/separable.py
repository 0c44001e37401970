"""The engine for separable steps: layer rules where they apply, and per-example gradients for the rest.

Members are read from the real pass and twins from a side pass. Each side pass also carries up to three *probes*:
examples of the real batch. In a separable step a probe's gradient does not depend on its neighbours, so it
must come out the same in both passes. That is checked at every step.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_cmi._engines.blocks import Block, Dense, join
from lightning_cmi._engines.per_example import per_example_gradients
from lightning_cmi._engines.shifts import Basis, Forms
from lightning_cmi._engines.side_pass import Plan, Rows, SidePasses
from lightning_cmi._engines.step import (
    COUPLED,
    Absent,
    Elusive,
    Inexact,
    MicroBatch,
    Slot,
    Step,
    norm,
    subtract,
    upload,
)
from lightning_cmi._engines.tap import Tap
from lightning_cmi._engines.verdicts import NOT_SEPARABLE, Tolerance, Verdicts

_MAX_PAIRS = 256  # per side pass
_MAX_ELEMENTS = 2**24  # of activations or of written-out gradients, per side pass


def watched_rows(size: int, member_rows: Sequence[int]) -> list[int]:
    """The members' rows, then the probes' rows. The probes are the first member, and two rows that are none."""
    taken = set(member_rows)
    probes = [row for row in range(min(size, len(taken) + 2)) if row not in taken][:2]
    return [*member_rows, *member_rows[:1], *(probes or range(min(size, 2)))]


class Separable:
    """Measures the pairs of one micro-batch at a time."""

    def __init__(self, plan: Plan, verdicts: Verdicts, tolerance: Tolerance) -> None:
        self.plan, self._verdicts, self._tolerance = plan, verdicts, tolerance
        self._largest: Tensor | None = None
        #: By how much the per-example gradients miss the gradient of their batch, beyond the relative tolerance.
        self._excess: Tensor | float = 0.0

    def chunks(self, micro: MicroBatch, count: int) -> Iterator[slice]:
        """Split some pairs so that memory stays bounded."""
        assert micro.tap is not None
        per_pair = 2 * (micro.tap.elements_per_row + sum(p.numel() for p in self.plan.singles))
        size = max(1, min(_MAX_PAIRS, _MAX_ELEMENTS // max(per_pair, 1)))
        return (slice(start, start + size) for start in range(0, count, size))

    def present(self, passes: SidePasses, slots: Sequence[Slot]) -> Iterator[tuple[Tensor, Block]]:
        """Each parameter's block: members and real probes above, twins and side probes below."""
        micro, probes = passes.micro, _probes(passes.micro)
        rows = [*(slot.row for slot in slots), *probes]
        members = Rows([micro.examples[row] for row in rows], rows)
        twins = Rows([*(slot.twin for slot in slots), *members.examples[len(slots) :]], rows)
        assert micro.tap is not None and micro.tap.rows is not None
        places = {row: place for place, row in enumerate(micro.tap.rows)}
        pick = None if rows == micro.tap.rows else upload([places[row] for row in rows], micro.device, torch.long)
        return self._blocks(passes, micro.tap, pick, members, twins)

    def absent(self, passes: SidePasses, pairs: Sequence[Absent], seed: int) -> Iterator[tuple[Tensor, Block]]:
        """The same for pairs outside the batch. The two candidates share one fresh draw, as present ones do."""
        probes = _probes(passes.micro)
        rows, examples = [0] * len(pairs) + probes, [passes.micro.examples[row] for row in probes]
        members = Rows([*(pair.member for pair in pairs), *examples], rows, len(pairs), seed)
        twins = Rows([*(pair.twin for pair in pairs), *examples], rows, len(pairs), seed)
        return self._blocks(passes, passes.tap(members), None, members, twins)

    def forms(
        self, step: Step, basis: Basis, micro: MicroBatch, count: int, blocks: Iterator[tuple[Tensor, Block]]
    ) -> Forms:
        """The inner products of ``count`` pairs. Any further rows of the blocks are probes, which are checked."""
        places = {param: place for place, param in enumerate(step.update.params)}
        found: dict[int, Tensor] = {}
        last = None
        for param, block in blocks:
            place = places[param]
            found[place] = basis.products(block, place)
            if micro.tap is not None and param is micro.tap.last and last is None:
                last = found[place]
        if not found:
            return basis.forms(basis.weights.new_zeros(len(places), count, 2, basis.size))
        zero = torch.zeros_like(next(iter(found.values())))
        products = torch.stack([found.get(place, zero) for place in range(len(places))]).to(basis.weights.dtype)
        if products.shape[1] > count:
            self._check_probes(products, count, last, self.plan.share(micro.size))
        return basis.forms(products[:, :count])

    def _blocks(
        self, passes: SidePasses, upper: Tap, pick: Tensor | None, members: Rows, twins: Rows
    ) -> Iterator[tuple[Tensor, Block]]:
        singles = self.plan.singles
        lower = passes.tap(twins, singles)
        if upper.misfits or lower.misfits:
            raise Inexact("a layer's input does not keep the examples apart")
        self._check_penalties(passes, lower, len(twins.examples))
        for param in dict.fromkeys([*upper.params, *lower.params]):
            yield param, join(upper.blocks(param, pick), lower.blocks(param))
        if singles:
            above, below = (per_example_gradients(passes, rows) for rows in (members, twins))
            together = [lower.totals[param].reshape(-1) for param in singles]
            error = norm(subtract([rows.sum(0) for rows in below], together))
            self._excess = error / len(twins.examples) ** 0.5 - self._tolerance.tight * norm(below)
            for param, one, other in zip(singles, above, below, strict=True):
                yield param, Dense(torch.cat([one, other]))

    def _check_penalties(self, passes: SidePasses, side: Tap, count: int) -> None:
        """The gradient through uses without a rule must be the same whatever the examples are."""
        real = passes.micro.tap
        assert real is not None
        if real.loose.keys() != side.loose.keys():
            raise Inexact(COUPLED)
        if real.loose:
            ours = list(real.loose.values())
            theirs = [side.loose[param] / passes.rescaling(count) for param in real.loose]
            if self._verdicts.fails(norm(subtract(ours, theirs)) > self._tolerance.tight * norm(ours), NOT_SEPARABLE):
                raise Inexact(COUPLED)

    def _check_probes(self, products: Tensor, count: int, last: Tensor | None, share: float) -> None:
        """Compare the probes' norms, and their projections on the noise, in the last layer and in all."""
        total = products.sum(0)
        both = torch.stack([total if last is None else last.to(total.dtype), total])
        sizes = both.diagonal(dim1=2, dim2=3).clamp_min(0).sqrt()
        # Well-fitted examples have gradients that are mostly rounding error, on the scale of the ill-fitted ones.
        largest = sizes.amax() / share
        self._largest = largest if self._largest is None else torch.fmax(self._largest, largest)
        floor = self._largest * (100 * self._tolerance.unit * share)
        sizes, projections = sizes[:, count:], both[:, count:, :, -1]
        error = torch.maximum(sizes.diff().abs(), projections.diff().abs())[..., 0] - floor
        size = sizes.amax(2)
        failed = (error[0] > self._tolerance.tight * size[0]).any() | (self._excess > floor)
        # One probe may sit on a kink. A probe without a gradient has no vote.
        wrong, silent = error[1] > self._tolerance.loose * size[1], size[1] <= floor
        if self._verdicts.fails(failed | (wrong.any() & (wrong | silent).all()), NOT_SEPARABLE):
            # A divisor or a statistic of the batch moves every probe. A coupling of a few examples spares some.
            relative = (error[0] + floor) / (size[0] + floor)
            spared = (relative < relative.max() / 100) & (size[0] * relative.max() > 100 * floor)
            raise (Elusive if spared.any() else Inexact)(COUPLED)


def _probes(micro: MicroBatch) -> list[int]:
    return watched_rows(micro.size, [slot.row for slot in micro.slots])[len(micro.slots) :]
