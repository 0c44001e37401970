"""Reads some examples' gradients out of a backward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lightning_cmi._base.tensors import filled, scaled, upload
from lightning_cmi._per_example.blocks import ALL, Block, Dense
from lightning_cmi._per_example.graph import Graph, Site

#: Where the examples lie among the leading dimensions of a layer's tensors: before or after the positions.
BATCH_FIRST, BATCH_LAST = 0, 1


@dataclass(frozen=True)
class RowGradients:
    """What was read from one pass."""

    #: For each use of a parameter: the rows' pieces, and what builds a block from them.
    uses: dict[Tensor, list[tuple[Callable[[list[Tensor]], Block], list[Tensor]]]] = field(
        default_factory=dict
    )
    #: One parameter of each of the last layers, from the one nearest to the loss.
    last: list[Tensor] = field(default_factory=list)
    #: The gradient through uses that have no rule.
    unmatched: dict[Tensor, Tensor] = field(default_factory=dict)
    #: The whole gradient of the pass, where it was asked for.
    totals: dict[Tensor, Tensor] = field(default_factory=dict)
    #: Parameters of layers whose tensors do not divide into examples.
    undivided: set[Tensor] = field(default_factory=set)
    #: (examples,): the norm of every example's output gradient in a last layer, if rows were chosen.
    strengths: Tensor | None = None
    #: (1,): the row that the device has added to the chosen ones.
    strongest: Tensor | None = None

    def blocks(self, param: Tensor, pick: Tensor | slice = ALL) -> list[Block]:
        """One block per use of the parameter, for ``pick`` of the rows that were read."""
        uses = self.uses.get(param, ())
        return [
            build(pieces if pick is ALL else [piece[pick] for piece in pieces])
            for build, pieces in uses
        ]

    @property
    def elements_per_row(self) -> int:
        """Roughly what one example takes: its activations, and the largest gradient that may be written out."""
        uses = [(param, pieces) for param, found in self.uses.items() for _, pieces in found]
        written = max(
            (param.numel() for param, pieces in uses if pieces[0].shape[1:-1].numel() > 1),
            default=0,
        )
        return written + sum(
            max(piece.numel() // len(piece) for piece in pieces) for _, pieces in uses
        )


class RowReader:
    """Reads one pass. It is made between the forward pass and the backward pass.

    Args:
        graph: That of the loss.
        layouts: Each parameter's layout.
        size: The number of examples in the pass.
        rows: The examples to read, or None for all of them.
        factor: What the gradients that flow in this pass are multiplied by.
        passed_over: After ``rows``, one more row is read: the one with the largest gradient, apart
            from these. The device chooses it, since only the backward pass shows which that is.
    """

    def __init__(
        self,
        graph: Graph,
        layouts: Mapping[Tensor, int],
        size: int,
        rows: Sequence[int] | None,
        factor: Tensor | float,
        passed_over: Sequence[int] = (),
    ) -> None:
        self._passed_over = passed_over
        self._graph, self._layouts, self._size, self._factor = graph, layouts, size, factor
        self._index = (
            None
            if rows is None or not layouts
            else upload(rows, next(iter(layouts)).device, torch.long)
        )
        self._cuts: dict[tuple[Any, ...], tuple[Tensor, Tensor | None]] = {}
        self._node = None
        by_node = {
            site.node: site.param
            for site in sorted(graph.last_sites, key=lambda site: site.param.numel())
        }
        self._found = RowGradients(
            last=[by_node[node] for node in sorted(by_node, key=lambda n: -n._sequence_nr())]
        )
        self._handles = [
            node.register_hook(partial(self._on_unmatched, k, p)) for node, k, p in graph.unmatched
        ]

    def listen(self, totals: bool) -> None:
        """Read from a backward pass that someone else is about to run. Call ``finish`` after it."""
        for site in self._graph.sites:
            self._handles.append(site.node.register_prehook(partial(self._on_site, site)))
        for param, leaf in self._graph.leaves.items() if totals else ():
            self._handles.append(leaf.register_prehook(partial(self._on_leaf, param)))

    def run(
        self, loss: Tensor, totals: Sequence[Tensor] = (), last_only: bool = False
    ) -> RowGradients:
        """Run a backward pass that computes no weight gradient but those of ``totals`` and of unmatched uses."""
        last = set(self._found.last)
        sites = [site for site in self._graph.sites if not last_only or site.param in last]
        nodes = list(dict.fromkeys(site.node for site in sites))
        params = list(dict.fromkeys([*totals, *(param for _, _, param in self._graph.unmatched)]))
        if inputs := [*(GradientEdge(node, 0) for node in nodes), *params]:
            keep = not all(site.builder() for site in sites)
            grads = torch.autograd.grad(loss, inputs, allow_unused=True, retain_graph=keep)  # type: ignore[arg-type]
            outputs = dict(zip(nodes, grads, strict=False))
            for site in sites:
                self._on_site(site, (outputs[site.node],))
            for param, grad in zip(params, filled(params, grads[len(nodes) :]), strict=True):
                self._on_leaf(param, (grad,))
        return self.finish()

    def finish(self) -> RowGradients:
        """Take the hooks off the graph."""
        for handle in self._handles:
            handle.remove()
        return self._found

    def _on_unmatched(
        self, position: int, param: Tensor, grads: Sequence[Tensor | None], _: Any
    ) -> None:
        if (grad := grads[position]) is not None:
            self._found.unmatched[param] = (
                self._found.unmatched.get(param, 0) + grad.to_dense() * self._factor
            )

    def _on_leaf(self, param: Tensor, grads: Sequence[Tensor | None]) -> None:
        if grads[0] is not None:
            self._found.totals[param] = grads[0].to_dense() * self._factor

    def _on_site(self, site: Site, grads: Sequence[Tensor | None]) -> None:
        if grads[0] is None:
            return
        if (
            site.node is not self._node
        ):  # let go of the whole tensors that the last layer's cuts came from
            self._node, self._cuts = site.node, {}
        output = grads[0].transpose(*site.recipe.swap) if site.recipe.swap else grads[0]
        if self._index is not None and not self._cuts and not self._found.uses:
            self._add_strongest_row(output, site)
        cuts = [self._cut(output, site.recipe.dims, site.param, True)]
        cuts += [self._cut(saved, dims, site.param, False) for saved, dims in site.recipe.saved]
        pieces, build = [cut for cut in cuts if cut is not None], site.builder()
        if len(pieces) < len(cuts):
            self._found.undivided.add(site.param)
        else:
            use = (build, pieces) if build else (_as_dense, [site.through_chain(pieces)])
            self._found.uses.setdefault(site.param, []).append(use)

    def _add_strongest_row(self, output_gradient: Tensor, site: Site) -> None:
        """Extend the rows to read, before any is read. The gradient is that of the first site to get one."""
        assert self._index is not None
        leading = output_gradient.shape[: output_gradient.ndim - site.recipe.dims].numel()
        if self._found.strengths is not None or not leading or leading % self._size:
            return
        if self._layouts[site.param] == BATCH_FIRST:
            strengths = torch.linalg.vector_norm(
                output_gradient.detach().reshape(self._size, -1), dim=1
            )
        else:
            by_position = output_gradient.detach().reshape(leading // self._size, self._size, -1)
            strengths = torch.linalg.vector_norm(by_position, dim=(0, 2))
        eligible = strengths
        if self._passed_over:
            eligible = strengths.index_fill(
                0, upload(self._passed_over, strengths.device, torch.long), -1
            )
        strongest = eligible.argmax(0, keepdim=True)
        self._found = replace(self._found, strengths=strengths, strongest=strongest)
        self._index = torch.cat([self._index, strongest])

    def _cut(self, tensor: Tensor, dims: int, param: Tensor, is_gradient: bool) -> Tensor | None:
        """(rows, positions, the last ``dims`` dimensions). A weight and its bias share their output gradient's cut."""
        layout = self._layouts[param]
        key = (id(tensor), dims, layout, is_gradient)
        if key not in self._cuts:
            lead, tail = tensor.shape[: tensor.ndim - dims], tensor.shape[tensor.ndim - dims :]
            positions, rest = divmod(lead.numel(), self._size)
            if rest or not positions:
                return None
            cut = tensor.detach() if tensor.requires_grad else tensor
            if layout == BATCH_LAST:
                cut = cut.reshape(positions, self._size, *tail).transpose(0, 1)
            elif lead[:1] != (
                self._size,
            ):  # otherwise the rows are taken first, since reshaping may copy
                cut = cut.reshape(self._size, positions, *tail)
            cut = (cut if self._index is None else cut.index_select(0, self._index)).reshape(
                -1, positions, *tail
            )
            if cut.dtype != param.dtype and cut.is_floating_point():
                cut = cut.to(param.dtype)
            # The tensor is kept so that its id stays taken.
            self._cuts[key] = (tensor, scaled(cut, self._factor) if is_gradient else cut)
        return self._cuts[key][1]


def _as_dense(pieces: list[Tensor]) -> Block:
    return Dense(pieces[0])
