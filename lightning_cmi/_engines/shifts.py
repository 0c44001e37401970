"""From inner products to the numbers that the ledger adds up.

Every vector of interest is a linear combination of a few: the member's and the twin's contribution to the
gradient, and one or two gradients of the whole step. So it is held as coefficients, and never written out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_cmi._engines.blocks import Block
from lightning_cmi._engines.replay import clip_factor
from lightning_cmi._engines.step import inner, upload
from lightning_cmi._optim.base import Update
from lightning_cmi.functional._sums import hidden_llr_increment


class Basis:
    """The member, the twin, the step's ``centres`` and the noise, in that order.

    Unless it is ``complete``, the centres' products with the twin and with the noise are left at 0: the baselines
    do not use them.
    """

    def __init__(self, update: Update, centres: Sequence[list[Tensor]], complete: bool) -> None:
        device, self._complete = update.params[0].device, complete
        self.vectors = [*centres, update.noise]
        self.size = 2 + len(self.vectors)
        self.weights = upload([[gain**power for gain in update.gains] for power in range(3)], device)
        self.units = torch.eye(self.size, dtype=self.weights.dtype, device=device)
        self._corner = self.weights.new_zeros(3, 1, self.size, self.size)
        for i, centre in enumerate(centres):
            for j in range(i, len(centres) + complete):
                value = self.weights @ inner(centre, self.vectors[j])
                self._corner[:, 0, 2 + i, 2 + j] = self._corner[:, 0, 2 + j, 2 + i] = value

    def products(self, block: Block, place: int) -> Tensor:
        """One parameter's part of each member's and twin's products with the basis: (pairs, 2, size)."""
        gram, vectors = block.gram(), [vector[place] for vector in self.vectors]
        projections = gram.new_zeros(len(vectors), 2 * len(gram))
        for number, vector in enumerate(vectors):
            rows = slice(None if self._complete or number == len(vectors) - 1 else len(gram))
            projections[number, rows] = block.project(vector, rows)
        return torch.cat([gram, projections.view(len(vectors), 2, -1).permute(2, 1, 0)], 2)

    def forms(self, products: Tensor) -> "Forms":
        """``products`` is (parameters, pairs, 2, size): the member's and the twin's products with the basis."""
        top = (self.weights @ products.flatten(1)).view(3, -1, 2, self.size)
        forms = self._corner.repeat(1, top.shape[1], 1, 1)
        forms[:, :, :2] = top
        forms[:, :, 2:, :2] = top[..., 2:].mT
        return Forms(self.units, *forms)


@dataclass
class Forms:
    """Each pair's Gram matrix of the basis, with parameters weighted by 1, by their gain, and by its square."""

    units: Tensor
    plain: Tensor
    gained: Tensor
    scaled: Tensor

    def noise_product(self, x: Tensor) -> Tensor:
        """⟨ε, gain · x⟩."""
        return (self.gained[:, -1] * x).sum(-1)

    def clipped(self, x: Tensor, max_norm: float | None) -> Tensor:
        """The combination after clipping by norm."""
        return x if max_norm is None else x * clip_factor(_square(self.plain, x).sqrt(), max_norm)[:, None]


def _product(form: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return (form * x[..., :, None] * y[..., None, :]).sum((-1, -2))


def _square(form: Tensor, x: Tensor) -> Tensor:
    return _product(form, x, x).clamp_min(0)


def shift_columns(forms: Forms, max_norm: float | None) -> dict[str, Tensor]:
    """‖δ‖² and ⟨ε, δ⟩. Under clipping the first centre is the raw gradient."""
    member, twin, whole = forms.units[:3]
    shift = member - twin
    if max_norm is not None:
        shift = forms.clipped(whole, max_norm) - forms.clipped(whole - shift, max_norm)
    return {"squared_shift": _square(forms.scaled, shift), "noise_product": forms.noise_product(shift)}


def baseline_columns(forms: Forms, weight: float | Tensor, total_weight: float) -> dict[str, Tensor]:
    """The baselines' terms and the diagnostics. The first centre is the gradient without penalties."""
    member, twin, whole = forms.units[:3]
    others = total_weight - weight
    ratio = (others > 1e-6 * weight) * weight / (others + 1e-30)  # the mean of no other examples is 0
    centred = member - (whole - member) * ratio
    vectors = torch.stack([member, centred, member - twin])[:, None]
    scaled, plain = _square(forms.scaled, vectors), _square(forms.plain, vectors) / weight**2
    return {
        "li": scaled[0],
        "negrea": scaled[1],
        "squared_gradient_norm": plain[0],
        "training_set_incoherence": plain[1],
        "two_sample_incoherence": plain[2],
    }


def hidden_column(
    forms: Forms, present: bool, size: int, is_mean: bool, rate: float, max_norm: float | None
) -> dict[str, Tensor]:
    """The llr increment of a test that is not told the batch.

    The last centre is the data gradient of this process's ``size`` examples. The candidates carry the weight of an
    example in that batch, which a mean changes when one is added or removed.
    """
    member, twin, whole, local = *forms.units[:3], forms.units[-2]
    if present:
        rest = (local - member) * (size / max(size - 1, 1) if is_mean else 1)
        without, candidates = whole - local + rest, [whole, whole - member + twin]
    else:
        without = whole
        candidates = [whole + ((size * u - local) / (size + 1) if is_mean else u) for u in (member, twin)]
    moves = [forms.clipped(without, max_norm) - forms.clipped(candidate, max_norm) for candidate in candidates]
    evidence = [forms.noise_product(move) - _square(forms.scaled, move) / 2 for move in moves]
    if present:
        evidence = [a + _product(forms.scaled, moves[0], move) for a, move in zip(evidence, moves, strict=True)]
    return {"hidden_llr": hidden_llr_increment(evidence[0], evidence[1], rate)}
