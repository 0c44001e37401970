"""Reads some examples' rows out of a forward and backward pass."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lightning_cmi._engines.blocks import Block, Dense
from lightning_cmi._engines.graph import Site, find_uses
from lightning_cmi._engines.step import Inexact, filled, scaled, upload

#: Where the examples lie among the leading dimensions of a layer's tensors: before or after the positions.
BATCH_FIRST, BATCH_LAST = 0, 1


class Tap:
    """Watches one pass. It is made between the forward pass and the backward pass, and never raises into either.

    Args:
        loss: The loss, with its graph.
        params: The parameters to read.
        layouts: Their layouts, where not ``BATCH_FIRST``.
        size: The number of examples in the pass.
        rows: The examples to keep, or None for all of them.
        factor: What turns the gradients that flow in this pass into contributions to G.
    """

    def __init__(
        self,
        loss: Tensor,
        params: Container[Tensor],
        layouts: Mapping[Tensor, int],
        size: int,
        rows: Sequence[int] | None,
        factor: Tensor | float,
    ) -> None:
        self._uses = find_uses(loss, params)
        self._layouts, self._size, self._factor = layouts, size, factor
        self._index = None if rows is None else upload(rows, loss.device, torch.long)
        self._reads: dict[Tensor, list[tuple[Callable[[list[Tensor]], Block], list[Tensor]]]] = {}
        self._handles: list[Any] = []
        self._cuts: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        self.rows = rows
        self.failure, self.compiled, self.graph_size = self._uses.obstacle, self._uses.compiled, self._uses.size
        #: The parameter nearest to the loss. Its rows are continuous in the input, whatever kinks come before.
        self.last = max(self._uses.sites, key=lambda site: site.node._sequence_nr()).param if self._uses.sites else None
        #: The gradient through uses that have no rule.
        self.loose: dict[Tensor, Tensor] = {}
        #: This pass's whole gradient, if asked for.
        self.totals: dict[Tensor, Tensor] = {}
        #: Parameters whose tensors do not divide into examples.
        self.misfits: set[Tensor] = set()
        for node, position, param in self._uses.loose:
            self._handles.append(node.register_hook(partial(self._on_loose, position, param)))

    def listen(self, totals: bool) -> None:
        """Read from a backward pass that someone else is about to run. Call ``close`` after it."""
        for site in self._uses.sites:
            self._handles.append(site.node.register_prehook(partial(self._on_site, site)))
        for param, leaf in self._uses.leaves.items() if totals else ():
            self._handles.append(leaf.register_prehook(partial(self._on_leaf, param)))

    def pull(self, loss: Tensor, totals: Sequence[Tensor] = ()) -> None:
        """Run a backward pass that computes no weight gradient but those of ``totals`` and of loose uses."""
        nodes = list(dict.fromkeys(site.node for site in self._uses.sites))
        params = list(dict.fromkeys([*totals, *(param for _, _, param in self._uses.loose)]))
        inputs: Any = [*(GradientEdge(node, 0) for node in nodes), *params]
        try:
            if inputs:
                keep = not all(site.builder() for site in self._uses.sites)
                grads = torch.autograd.grad(loss, inputs, allow_unused=True, retain_graph=keep)
                outputs = dict(zip(nodes, grads, strict=False))
                for site in self._uses.sites:
                    self._on_site(site, (outputs[site.node],))
                for param, grad in zip(params, filled(params, grads[len(nodes) :]), strict=True):
                    self._on_leaf(param, (grad,))
        finally:
            self.close()

    def close(self) -> None:
        """Let go of the graph."""
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self._cuts.clear()
        self._uses = type(self._uses)()

    @property
    def params(self) -> list[Tensor]:
        """The parameters that have rows."""
        return list(self._reads)

    @property
    def elements_per_row(self) -> int:
        """Roughly what one example takes: its activations, and the largest gradient that may be written out."""
        reads = [(param, pieces) for param, uses in self._reads.items() for _, pieces in uses]
        written = (p.numel() for p, pieces in reads if pieces[0].shape[1:-1].numel() > 1)
        return sum(max(piece.numel() // len(piece) for piece in pieces) for _, pieces in reads) + max(
            written, default=0
        )

    def blocks(self, param: Tensor, pick: Tensor | None = None) -> list[Block]:
        """One block per use of the parameter, for the kept rows or for ``pick`` of them."""
        reads = self._reads.get(param, ())
        return [build(pieces if pick is None else [piece[pick] for piece in pieces]) for build, pieces in reads]

    def _on_loose(self, position: int, param: Tensor, grads: Sequence[Tensor | None], _: Any) -> None:
        if (grad := grads[position]) is not None:
            self.loose[param] = self.loose.get(param, 0) + grad.to_dense() * self._factor

    def _on_leaf(self, param: Tensor, grads: Sequence[Tensor | None]) -> None:
        if grads[0] is not None:
            self.totals[param] = grads[0].to_dense() * self._factor

    def _on_site(self, site: Site, grads: Sequence[Tensor | None]) -> None:
        if grads[0] is None:
            return
        try:
            with torch.no_grad():
                pieces = [self._cut(grads[0], site.recipe.dims, site.param, True)]
                pieces += [self._cut(saved, dims, site.param, False) for saved, dims in site.recipe.saved]
                build = site.builder()
                read = (build, pieces) if build else (_as_dense, [site.through_chain(pieces)])
        except (Inexact, RuntimeError):
            self.misfits.add(site.param)
        else:
            self._reads.setdefault(site.param, []).append(read)

    def _cut(self, tensor: Tensor, dims: int, param: Tensor, is_gradient: bool) -> Tensor:
        """(rows, positions, the last ``dims`` dimensions). A weight and its bias share their output gradient's cut."""
        layout = self._layouts.get(param, BATCH_FIRST)
        key = (id(tensor), dims, layout, is_gradient)
        if key not in self._cuts:
            shape = tensor.shape
            lead, tail = shape[: len(shape) - dims], shape[len(shape) - dims :]
            if lead.numel() % self._size:
                raise Inexact
            if layout == BATCH_FIRST:
                cut = tensor.reshape(self._size, -1, *tail)
            else:
                cut = tensor.reshape(-1, self._size, *tail).transpose(0, 1)
            cut = cut.detach() if self._index is None else cut.index_select(0, self._index)
            if cut.dtype != param.dtype and cut.is_floating_point():
                cut = cut.to(param.dtype)
            self._cuts[key] = (tensor, scaled(cut, self._factor) if is_gradient else cut)
        return self._cuts[key][1]


def _as_dense(pieces: list[Tensor]) -> Block:
    return Dense(pieces[0])
