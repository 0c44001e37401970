"""Reads the gradients of some examples out of a backward pass.

The engine makes a ``RowReader`` from the ``Graph`` of a loss (``graph.py``). The reader listens to
training's real backward pass, or runs that of a *side pass*, which is an extra pass on a few
examples. It returns ``RowGradients``, whose blocks (``blocks.py``) go on to ``products.py``.

- A *row* is one of the examples that are read.
- A *position* is one of the places where a layer applies its weight to one example: a token of a
  sequence, for instance. A plain linear layer has one.
- A *layer rule* (``rules.py``) is a formula for the per-example gradients of one operation.
- A *site* is a use of a parameter that a layer rule covers. Its *recipe* names the tensors that the
  per-example gradients are made from: the layer's output gradient, and some that autograd saved.
- A *piece* is such a tensor, cut to (rows, positions, *features). Only the pieces outlive the pass.
- A *layout* says whether the examples or the positions come first in a layer's tensors. The graph
  does not show that, so the engine finds it by experiment.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lightning_cmi._base.tensors import filled, scaled, upload
from lightning_cmi._per_example.blocks import ALL, Block, Dense
from lightning_cmi._per_example.checkpointing import peeking
from lightning_cmi._per_example.graph import CheckpointedSite, Graph, Site, UnmatchedUse

#: The layout (examples, positions, *features). The first two may be flattened into one dimension.
BATCH_FIRST = 0
#: The layout (positions, examples, *features), likewise.
BATCH_LAST = 1
#: From this many elements on, an output gradient is not copied if most of its rows are read.
_LARGE_GRADIENT = 2**24


@dataclass(frozen=True)
class UncopiedPiece:
    """Some rows of a large output gradient, such as that of a language model's logits.

    A copy of them would be made while the backward pass needs the most memory. So the whole
    gradient is kept, and indexing this gives a piece of the few rows that are needed at a time.

    Attributes:
        whole: (examples, positions, *features).
        rows: (rows,), the examples that are read.
        dtype: The type of the parameter.
        factor: What the gradient is to be multiplied by.
    """

    whole: Tensor
    rows: Tensor
    dtype: torch.dtype
    factor: Tensor | float

    @property
    def shape(self) -> torch.Size:
        """(rows, positions, *features)."""
        return torch.Size([len(self.rows), *self.whole.shape[1:]])

    def __getitem__(self, pick: Tensor | slice) -> Tensor:
        return scaled(self.whole.index_select(0, self.rows[pick]).to(self.dtype), self.factor)


Piece = Tensor | UncopiedPiece


class Use(NamedTuple):
    """What was read at one site: the pieces, and the function that builds a block from them."""

    build: Callable[[list[Tensor]], Block]
    pieces: Sequence[Piece]

    @property
    def has_many_positions(self) -> bool:
        """Whether the output gradient holds more than one vector for each row."""
        output_grad = self.pieces[0]
        return output_grad.shape[1:-1].numel() > 1


@dataclass(frozen=True)
class RowGradients:
    """What was read from one backward pass.

    Attributes:
        uses: For each parameter, what was read at each of its sites.
        last: For the checks, one parameter of each layer that has no trained layer between it and
            the loss. The nearest to the loss comes first.
        unmatched: The whole pass's gradient through the uses that have no rule, in the parameter's
            shape.
        totals: The whole pass's gradient, in the parameter's shape, where it was asked for.
        undivided: The parameters of layers whose tensors do not divide into examples, and those of
            checkpointed layers that have turned out to have no rule.
        strengths: (examples,), the norm of every example's output gradient in the layer that the
            backward pass reached first, without ``factor``. None if all rows were read.
        strongest: (1,), the example with the largest such norm, which was read as one more row
            after the chosen ones. None if all rows were read.
    """

    uses: dict[Tensor, list[Use]] = field(default_factory=dict)
    last: list[Tensor] = field(default_factory=list)
    unmatched: dict[Tensor, Tensor] = field(default_factory=dict)
    totals: dict[Tensor, Tensor] = field(default_factory=dict)
    undivided: set[Tensor] = field(default_factory=set)
    strengths: Tensor | None = None
    strongest: Tensor | None = None

    @classmethod
    def of_dense(cls, grads: Mapping[Tensor, Tensor], last: list[Tensor]) -> "RowGradients":
        """From gradients that are materialized already: for each parameter, (rows, elements)."""
        return cls({param: [Use(_as_dense, [rows])] for param, rows in grads.items()}, last)

    def blocks(self, param: Tensor, pick: Tensor | slice = ALL) -> list[Block]:
        """One block for each use of the parameter. ``pick`` indexes the rows that were read."""
        return [use.build(_picked(use.pieces, pick)) for use in self.uses.get(param, ())]

    @property
    def elements_per_row(self) -> int:
        """Roughly one example's memory: each use's largest piece, and its largest gradient."""
        in_pieces = 0
        materialized = 0
        for param, uses in self.uses.items():
            for use in uses:
                in_pieces += max(piece.shape[1:].numel() for piece in use.pieces)
                if use.has_many_positions:  # with one, it stays two vectors of an outer product
                    materialized = max(materialized, param.numel())
        return in_pieces + materialized


class RowReader:
    """Reads per-example gradients from one pass. It is made between forward and backward.

    For the real backward pass, call ``listen`` before it and ``finish`` after it. For a side pass,
    call ``run``.

    Args:
        graph: The graph of the loss.
        layouts: Each parameter's layout, ``BATCH_FIRST`` or ``BATCH_LAST``.
        size: The number of examples in the pass.
        rows: The examples to read, or None for all of them. After these, one more is read: the one
            with the largest gradient. Only the backward pass shows which that is, so an argmax on
            the device picks it, without a wait.
        factor: A scalar that every gradient is multiplied by, such as to undo a loss scale.
        passed_over: The examples that are not to be chosen as the one with the largest gradient,
            since they have no padding and so could not show what padding does.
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
        self._graph = graph
        self._layouts = layouts
        self._size = size
        self._factor = factor
        self._passed_over = passed_over
        self._rows: Tensor | None = None  # (rows,), on the device. None reads every example.
        if rows is not None and layouts:
            any_param = next(iter(layouts))
            self._rows = upload(rows, any_param.device, torch.long)
        # The node that is being read, and each of its whole tensors with the piece cut from it.
        self._node = None
        self._pieces: dict[tuple[Any, ...], tuple[Tensor, Piece]] = {}
        self._found = RowGradients(last=_last_layers(graph))
        self._handles = [
            use.node.register_hook(partial(self._on_unmatched, use)) for use in graph.unmatched
        ]

    def listen(self, *, totals: bool) -> None:
        """Put hooks on the graph, for a backward pass that someone else is about to run.

        Args:
            totals: Whether to keep every parameter's whole gradient too.
        """
        self._listen_at(self._graph.sites)
        if totals:
            for param, leaf in self._graph.leaves.items():
                self._handles.append(leaf.register_prehook(partial(self._on_leaf, param)))

    def run(
        self, loss: Tensor, totals: Sequence[Tensor] = (), *, last_only: bool = False
    ) -> RowGradients:
        """Run a backward pass up to the outputs of the sites, and read it.

        The gradients of weights are left out, except where a use is unmatched, and under activation
        checkpointing.

        Args:
            loss: The scalar to differentiate.
            totals: Further parameters whose whole gradient is wanted.
            last_only: Whether to read only the parameters in ``RowGradients.last``.
        """
        wanted = self._graph.sites
        if last_only:
            last = set(self._found.last)
            wanted = [site for site in wanted if site.param in last]
        params = list(dict.fromkeys([*totals, *(use.param for use in self._graph.unmatched)]))
        sites = [site for site in wanted if isinstance(site, Site)]  # read after the pass
        hooked_params = []
        if len(sites) < len(wanted):
            # Recomputed tensors are gone after the pass, so hooks read all sites during it. A
            # node's hooks run only if the gradient of one of its inputs is asked for.
            self._listen_at(wanted)
            hooked_params = list(dict.fromkeys(site.param for site in wanted))
            sites = []
        nodes = list(dict.fromkeys(site.node for site in sites))
        inputs: list[Any] = [*(GradientEdge(node, 0) for node in nodes), *params]
        if not (inputs or hooked_params):
            return self.finish()
        # A site without a builder gets its rows by further backward passes, in `through_chain`.
        needs_graph = not all(site.builder() for site in sites)
        grads = torch.autograd.grad(
            loss, [*inputs, *hooked_params], allow_unused=True, retain_graph=needs_graph
        )[: len(inputs)]
        output_grads = dict(zip(nodes, grads[: len(nodes)], strict=True))
        for site in sites:
            self._on_site(site, (output_grads[site.node],))
        for param, grad in zip(params, filled(params, grads[len(nodes) :]), strict=True):
            self._on_leaf(param, (grad,))
        return self.finish()

    def finish(self) -> RowGradients:
        """Take the hooks off the graph, and return what was read."""
        for handle in self._handles:
            handle.remove()
        return self._found

    def _listen_at(self, sites: Sequence[Site | CheckpointedSite]) -> None:
        """Have each site read just before the backward pass runs its node."""
        for site in sites:
            if isinstance(site, Site):
                hook = partial(self._on_site, site)
            else:
                hook = partial(self._on_checkpointed_site, site)
            self._handles.append(site.node.register_prehook(hook))

    def _on_unmatched(
        self, use: UnmatchedUse, input_grads: Sequence[Tensor | None], _output_grads: Any
    ) -> None:
        """Add up the gradient that reaches a parameter through a use without a rule."""
        grad = input_grads[use.input_index]
        if grad is not None:
            unmatched = self._found.unmatched
            unmatched[use.param] = unmatched.get(use.param, 0) + grad.to_dense() * self._factor

    def _on_leaf(self, param: Tensor, grads: Sequence[Tensor | None]) -> None:
        """Keep a parameter's whole gradient."""
        (grad,) = grads
        if grad is not None:
            self._found.totals[param] = grad.to_dense() * self._factor

    def _on_site(self, site: Site, output_grads: Sequence[Tensor | None]) -> None:
        """Read a site, when the gradient of its node's output arrives."""
        output_grad = output_grads[0]  # a node's further outputs are statistics, such as a mean
        if output_grad is None:
            return
        if site.node is not self._node:
            self._node = site.node
            self._pieces = {}  # this frees the whole tensors of the node before
        if site.recipe.transpose:
            output_grad = output_grad.transpose(*site.recipe.transpose)
        self._read_site(site, output_grad)

    def _on_checkpointed_site(
        self, waiting: CheckpointedSite, output_grads: Sequence[Tensor | None]
    ) -> None:
        """As ``_on_site``. If torch has not recomputed the node's tensors yet, it does so now."""
        if output_grads[0] is None:
            return
        with peeking(waiting.nodes):
            if (site := waiting.as_site()) is None:
                self._found.undivided.add(waiting.param)
            else:
                self._on_site(site, output_grads)

    def _read_site(self, site: Site, output_grad: Tensor) -> None:
        """Cut and keep the pieces of a site. The features of ``output_grad`` are at its end."""
        recipe = site.recipe
        is_first_site = not self._pieces and not self._found.uses
        if is_first_site:
            self._add_strongest_row(output_grad, site)
        cuts = [self._piece(output_grad, recipe.feature_dims, site.param, is_gradient=True)]
        for tensor, feature_dims in recipe.saved:
            cuts.append(self._piece(tensor, feature_dims, site.param, is_gradient=False))
        pieces = [piece for piece in cuts if piece is not None]
        if len(pieces) < len(cuts):
            self._found.undivided.add(site.param)
            return
        if build := site.builder():
            use = Use(build, pieces)
        else:
            use = Use(_as_dense, [site.through_chain(_picked(pieces, ALL))])
        self._found.uses.setdefault(site.param, []).append(use)

    def _add_strongest_row(self, output_grad: Tensor, site: Site) -> None:
        """Add the example with the largest output gradient to the rows, before any is cut."""
        if self._rows is None or self._found.strengths is not None:
            return
        positions = self._positions(output_grad, site.recipe.feature_dims)
        if positions is None:
            return
        if self._layouts[site.param] == BATCH_FIRST:
            by_example = output_grad.detach().reshape(self._size, -1)
            strengths = torch.linalg.vector_norm(by_example, dim=1)  # (examples,)
        else:
            by_position = output_grad.detach().reshape(positions, self._size, -1)
            strengths = torch.linalg.vector_norm(by_position, dim=(0, 2))
        eligible = strengths
        if self._passed_over:
            passed_over = upload(self._passed_over, strengths.device, torch.long)
            eligible = strengths.index_fill(0, passed_over, -1)  # below every norm
        strongest = eligible.argmax(0, keepdim=True)
        self._found = replace(self._found, strengths=strengths, strongest=strongest)
        self._rows = torch.cat([self._rows, strongest])

    def _piece(
        self, tensor: Tensor, feature_dims: int, param: Tensor, *, is_gradient: bool
    ) -> Piece | None:
        """``_cut``, once for each tensor of a node: a weight and a bias share an output gradient.

        A gradient is also multiplied by the reader's factor.
        """
        key = (id(tensor), feature_dims, self._layouts[param], is_gradient)
        if key not in self._pieces:
            piece: Piece | None = None
            if is_gradient:
                piece = self._uncopied(tensor, feature_dims, param)
            if piece is None:
                if (cut := self._cut(tensor, feature_dims, param, self._rows)) is None:
                    return None
                piece = scaled(cut, self._factor) if is_gradient else cut
            # The whole tensor is kept too, so that no other tensor can get its id.
            self._pieces[key] = (tensor, piece)
        _, piece = self._pieces[key]
        return piece

    def _uncopied(self, gradient: Tensor, feature_dims: int, param: Tensor) -> UncopiedPiece | None:
        """The piece of a large output gradient, if at least half of it would have to be copied."""
        if self._rows is None or gradient.numel() < _LARGE_GRADIENT:
            return None
        positions = self._positions(gradient, feature_dims)
        is_mostly_read = 2 * len(self._rows) >= self._size
        if positions is None or not is_mostly_read or self._layouts[param] == BATCH_LAST:
            return None
        features = gradient.shape[gradient.ndim - feature_dims :]
        whole = gradient.detach().reshape(self._size, positions, *features)
        return UncopiedPiece(whole, self._rows, param.dtype, self._factor)

    def _cut(
        self, tensor: Tensor, feature_dims: int, param: Tensor, rows: Tensor | None
    ) -> Tensor | None:
        """Some rows of a layer's tensor, in the parameter's type: (rows, positions, *features).

        The features are its last ``feature_dims`` dimensions. ``rows`` is None for all of them.
        Returns None if the dimensions before the features do not divide into examples.
        """
        positions = self._positions(tensor, feature_dims)
        if positions is None:
            return None
        features = tensor.shape[tensor.ndim - feature_dims :]
        cut = tensor.detach() if tensor.requires_grad else tensor
        if self._layouts[param] == BATCH_LAST:
            cut = cut.reshape(positions, self._size, *features).transpose(0, 1)
        elif tensor.ndim == feature_dims or tensor.shape[0] != self._size:
            # Reshaping may copy. So where the examples are the first dimension already, it waits
            # until the rows have been taken.
            cut = cut.reshape(self._size, positions, *features)
        if rows is not None:
            cut = _select_rows(cut, rows)
        cut = cut.reshape(-1, positions, *features)
        if cut.dtype != param.dtype and cut.is_floating_point():
            cut = cut.to(param.dtype)
        return cut

    def _positions(self, tensor: Tensor, feature_dims: int) -> int | None:
        """How many positions each example has, or None if the tensor does not divide into them."""
        leading = tensor.shape[: tensor.ndim - feature_dims].numel()  # examples × positions
        positions, remainder = divmod(leading, self._size)
        return None if remainder or not positions else positions


def _picked(pieces: Sequence[Piece], pick: Tensor | slice) -> list[Tensor]:
    """Some rows of each piece, without an operation where that is all of a tensor."""
    return [x if pick is ALL and isinstance(x, Tensor) else x[pick] for x in pieces]


def _select_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """``tensor[rows]``. Images in the channels-last format keep it, which saves two reorderings."""
    if tensor.ndim == 4 and tensor.stride(1) == 1:
        return tensor.movedim(1, -1).index_select(0, rows).movedim(-1, 1)
    return tensor.index_select(0, rows)


def _last_layers(graph: Graph) -> list[Tensor]:
    """The largest parameter of each of the last layers, from the layer that ran last."""
    ascending = sorted(graph.last_sites, key=lambda site: site.param.numel())
    largest = {site.node: site.param for site in ascending}  # a later entry replaces an earlier one
    latest_first = sorted(largest, key=lambda node: -node._sequence_nr())
    return [largest[node] for node in latest_first]


def _as_dense(pieces: list[Tensor]) -> Block:
    """The block of a site whose only piece is the materialized gradients, (rows, elements)."""
    (gradients,) = pieces
    return Dense(gradients)
