"""From what each process has measured to the step's terms, which are the same on all of them."""

from collections import Counter

import torch
from torch import Tensor

from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.tensors import filled, subtract, upload, wide_dtype
from lightning_cmi._measure.checks.ledger import Checks
from lightning_cmi._measure.comparisons.comparison import Request
from lightning_cmi._measure.comparisons.weighting import SUMMED, Clipping
from lightning_cmi._measure.engines.replay import Replay
from lightning_cmi._measure.step import Step
from lightning_cmi._measure.terms import Gradients, Measurement, Pairs, Terms
from lightning_cmi._per_example.blocks import Dense
from lightning_cmi._per_example.products import Basis
from lightning_cmi.metrics._own import TERMS


def add_up_shared(
    step: Step, request: Request, found: Measurement, ranks: Ranks
) -> dict[int, Gradients]:
    """The written-out pairs whose terms this process gives, with the parts that others hold."""
    params, whole = (
        step.update.params,
        {p: x for p, x in found.written_out.items() if p not in request.shared},
    )
    for pair, owner in request.shared.items():
        own = found.written_out.get(pair, Gradients([]))
        sides = [
            [x.contiguous() for x in filled(params, side or [None] * len(params))]
            for side in (own.difference, own.member)
        ]
        weight = upload(0.0, params[0].device) + own.weight
        ranks.add_up([*sides[0], *sides[1], weight])
        if owner == ranks.rank:
            whole[pair] = Gradients(sides[0], sides[1], weight)
    return whole


def written_out_terms(
    step: Step, gradients: Gradients, found: Measurement, replay: Replay
) -> Terms:
    """The terms of one pair whose gradients are written out."""
    terms, update = replay.shift(gradients.difference), step.update
    if found.whole is not None and gradients.member is not None:
        sides = zip(
            update.params,
            gradients.member,
            subtract(gradients.member, gradients.difference),
            strict=True,
        )
        blocks = ((param, Dense(torch.stack(both).reshape(2, -1))) for param, *both in sides)
        grams = Basis(update.params, update.gains, [found.whole[0], update.noise], False).grams(
            blocks, 2, 1
        )
        terms |= Pairs(grams, SUMMED, (0.0, 0.0), Clipping()).baselines(
            gradients.weight, found.whole[1]
        )
    return terms


def all_terms(
    request: Request,
    parts: list[tuple[list[int], Terms]],
    inseparable: Tensor | bool,
    checks: Checks,
    ranks: Ranks,
) -> Terms:
    """Every term for every pair. One exchange carries them, and the outcomes of checks that wait on the device."""
    device, occurrences = checks.failures.device, Counter(swap.pair for swap in request.swaps)
    table = torch.zeros(len(TERMS), request.num_pairs, dtype=wide_dtype(device), device=device)
    if inseparable is not False:
        table[TERMS.index("inseparable")] = inseparable
    for pairs, terms in [
        *parts,
        (list(occurrences), {"occurrences": upload(list(occurrences.values()), device)}),
    ]:
        places = [
            [TERMS.index(name) * request.num_pairs + pair for pair in pairs] for name in terms
        ]
        table.view(-1)[upload(places, device, torch.long)] = torch.stack(list(terms.values()))
    if ranks.world_size > 1:
        joined: Tensor = torch.cat([table.flatten(), checks.failures.to(table)])
        ranks.add_up([joined])
        checks.failures.copy_(joined[table.numel() :].clamp_max(1))
        table = joined[: table.numel()].view_as(table)
    if ranks.world_size > 1 or not checks.are_immediate:
        table = table.masked_fill(
            checks.failures.any(), torch.nan
        )  # so that no metric holds a wrong number meanwhile
    return dict(zip(TERMS, table, strict=True))
