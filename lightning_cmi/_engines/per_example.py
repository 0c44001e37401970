"""The per-example engine: gradients written out, for parameters that no layer rule covers."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.utils import _pytree as pytree

from lightning_cmi._engines.side_pass import Rows, SidePasses
from lightning_cmi._engines.step import Inexact, gradient


def per_example_gradients(passes: SidePasses, rows: Rows) -> list[Tensor]:
    """Each example's contribution to G, from a batch of one: per parameter, (examples, elements)."""
    plan = passes.plan
    if plan.vectorised:
        try:
            return _vectorised(passes, rows)
        except Exception:  # shapes that vary, or control flow that depends on the data
            plan.vectorised = False
    if rows.fresh and plan.draws:
        raise Inexact("parameters without a layer rule cannot be combined with dropout")
    grads = [gradient(passes.loss(one), plan.singles, passes.rehearsal.scale) for one in rows.each()]
    return [torch.stack(column).reshape(len(grads), -1) for column in zip(*grads, strict=True)]


class _Loss(nn.Module):
    """The training step as a ``forward``, which is what ``functional_call`` calls."""

    def __init__(self, passes: SidePasses) -> None:
        super().__init__()
        self.module, self._passes = passes.rehearsal.module, passes

    def forward(self, batch: Any) -> Tensor | None:
        return self._passes.rehearsal.loss(self._passes.micro, batch)


def _vectorised(passes: SidePasses, rows: Rows) -> list[Tensor]:
    batches = [passes.rehearsal.prepare(passes.micro, [example]) for example in rows.examples]
    stacked = pytree.tree_map(lambda *leaves: torch.stack(leaves), *batches)
    wrapper, scale = _Loss(passes), passes.rehearsal.scale
    names: dict[Tensor, str] = {param: name for name, param in wrapper.named_parameters()}

    def loss(params: dict[str, Tensor], batch: Any) -> Tensor:
        return functional_call(wrapper, params, (batch,)).sum() * (passes.rescaling(1) * scale)

    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", ".*performance drop")  # vmap would loop, and more slowly than we do
        grads = vmap(grad(loss), (None, 0))({names[p]: p.detach() for p in passes.plan.singles}, stacked)
    return [grads[names[p]].reshape(len(batches), -1) / scale for p in passes.plan.singles]
