"""Finds every use of the parameters in the autograd graph of a loss, and changes nothing.

The engine calls ``walk`` between the forward and the backward pass, and hands the ``Graph`` to a
``RowReader`` (``reader.py``), which reads per-example gradients at its sites.

- A *node* is an operation in the graph, such as ``loss.grad_fn``.
- An *edge* is an entry of ``node.next_functions``: the node that made one of the inputs, and which
  of its outputs that was. The node is None for an input that needs no gradient.
- A *leaf* is the node that accumulates a parameter's gradient. Its ``variable`` is the parameter.
- A *site* is a use of a parameter that a layer rule (``rules.py``) covers. Any other use is
  *unmatched*.
- A *chain* is the operations on the parameter alone between its leaf and a site.

For example, ``nn.Linear`` computes ``addmm(bias, inputs, weight.t())``. That node has two sites.
The chain of the weight's is the transposition, and the chain of the bias's is empty.
"""

from collections.abc import Callable, Collection, Container, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from lightning_cmi._per_example.blocks import Block, Outer
from lightning_cmi._per_example.checkpointing import has_hidden_holders, is_checkpointed
from lightning_cmi._per_example.rules import (
    BATCH_NORMS,
    RULES,
    Recipe,
    output_shape,
    right_operand_block,
    saved,
)

Edge = tuple[Any, int]


def _node_names(operations: str, overloads: int) -> set[str]:
    """The nodes of some operations. Torch numbers the overloads of each from 0."""
    return {f"{name}Backward{k}" for name in operations.split() for k in range(overloads)}


_CAST = "ToCopyBackward0"
_TRANSPOSE = "TBackward0"
#: Which of these a reshape makes depends on strides, and says nothing about the training step.
_RESHAPES = _node_names("View UnsafeView ReshapeAlias Clone", overloads=1)
#: Operations on one tensor. What they make of a parameter is as free of data as the parameter.
_UNARY = {"PowBackward0"} | _node_names(
    "ToCopy T Transpose Permute View UnsafeView ReshapeAlias Clone Squeeze Unsqueeze Slice Select "
    "Split SplitWithSizes Unbind Neg Abs Exp Log Sqrt Rsqrt Reciprocal Sin Cos Tanh Sigmoid "
    "Softplus Softmax Relu Clamp ClampMin ClampMax",
    overloads=3,
)
#: Operations on several tensors, which belong to a chain if all the others are constants.
_ARITHMETIC = _node_names("Add Sub Rsub Mul Div Where", overloads=2)
_LOOKUPS = _node_names("Embedding Index IndexSelect", overloads=1)
#: Operations that combine a table of positions with each example's own tensor, or with its mask.
_COMBINATIONS = ("AddBackward0", "WhereBackward0")
_REPETITIONS = ("RepeatBackward0", "ExpandBackward0")
#: Operations that are linear in pieces.
_KINKS = _node_names(
    "Abs Clamp ClampMin ClampMax Relu LeakyRelu Threshold Hardtanh Maximum Minimum Fmax Fmin Where",
    overloads=2,
)
#: For the types that Python numbers are saved in, a scalar of a narrower type of the same kind.
_NARROW_SCALARS = {
    torch.float64: torch.zeros((), dtype=torch.float16, device="cpu"),
    torch.int64: torch.zeros((), dtype=torch.int8, device="cpu"),
}


@dataclass(eq=False)
class Site:
    """A use of a parameter that a layer rule covers.

    Attributes:
        node: The operation in which the parameter meets the examples.
        param: The parameter.
        chain: The edges from ``node`` to the parameter's leaf, through views and functions of the
            parameter alone. Casts are left out, since the reader casts to the parameter's type.
        recipe: How to get per-example gradients of the tensor that enters ``node``. Its *pieces*
            are the output gradient and the saved tensors, each (rows, positions, ...).
    """

    node: Any
    param: Tensor
    chain: list[Edge]
    recipe: Recipe

    def builder(self) -> Callable[[list[Tensor]], Block] | None:
        """The function from the pieces to the parameter's block, which needs the graph no more.

        None if the chain changes the gradient in a way that only ``through_chain`` can follow.
        """
        build = self.recipe.build
        if not self.chain:
            return lambda pieces: build(*pieces)
        first_node, _ = self.chain[0]
        is_transposed = len(self.chain) == 1 and first_node.name() == _TRANSPOSE
        if is_transposed and build is right_operand_block:
            # `inputs @ weight.T`, as in `nn.Linear`. Transposing exchanges the two factors.
            return lambda pieces: Outer(*pieces)
        return None

    @torch.no_grad()
    def through_chain(self, pieces: list[Tensor]) -> Tensor:
        """Send each example's gradient back through the chain: (rows, the parameter's elements).

        This calls the chain's nodes, so the graph must not have been freed.
        """
        shape = output_shape(*self.chain[0])
        gradients = list(self.recipe.build(*pieces).dense().reshape(-1, *shape))
        for node, output in self.chain:
            gradients = [_backward(node, output, gradient) for gradient in gradients]
        return torch.stack([gradient.to_dense().reshape(-1) for gradient in gradients])


@dataclass(eq=False)
class CheckpointedSite:
    """A use of a parameter whose rule has to wait until the backward pass recomputes its tensors.

    The first three attributes are as for ``Site``. The parameter is the node's input number
    ``input_index``.
    """

    node: Any
    param: Tensor
    chain: list[Edge]
    input_index: int

    @property
    def nodes(self) -> list[Any]:
        """The nodes whose saved tensors the site may need."""
        return [self.node, *(node for node, _ in self.chain)]

    def as_site(self) -> Site | None:
        """Inside ``peeking(self.nodes)``: the site, or None if the rule does not cover this use."""
        shape = output_shape(*self.chain[0]) if self.chain else self.param.shape
        recipe = RULES[self.node.name()](self.node, self.input_index, shape)
        return None if recipe is None else Site(self.node, self.param, self.chain, recipe)


class UnmatchedUse(NamedTuple):
    """A parameter that is input number ``input_index`` of a node, where no rule covers it."""

    node: Any
    input_index: int
    param: Tensor


@dataclass
class Graph:
    """The nodes of one loss's autograd graph, and the uses of parameters among them.

    Attributes:
        root: The node of the loss, or None if the loss needs no gradient.
        sites: Every site.
        last_sites: The sites that the loss reaches without passing another. They are the network's
            last layers, through which all gradient enters it.
        unmatched: The uses without a rule. Penalties on the weights are among them.
        leaves: The leaf of every parameter, also of those that were not looked for.
        near: The nodes from the loss up to and including those of the last sites.
        nodes: The nodes by their name, without the leaves and the chains.
    """

    root: Any = None
    sites: list[Site | CheckpointedSite] = field(default_factory=list)
    last_sites: list[Site | CheckpointedSite] = field(default_factory=list)
    unmatched: list[UnmatchedUse] = field(default_factory=list)
    leaves: dict[Tensor, Any] = field(default_factory=dict)
    near: list[Any] = field(default_factory=list)
    nodes: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def outline(self) -> Hashable:
        """A summary that changes when the training step begins to compute something else.

        It holds the kinds of node, the parameters without a rule, and how many parts of the loss
        are switched off. A part is off if it is multiplied by the number 0, as before a warm-up.
        """
        factors = (saved(node, "other") for node in self.named("MulBackward0"))
        switched_off = sum(factor is not None and as_number(factor) == 0 for factor in factors)
        kinds = frozenset(self.nodes.keys() - _RESHAPES)
        without_rule = frozenset(id(use.param) for use in self.unmatched)
        return kinds, without_rule, switched_off

    @property
    def sizes(self) -> Hashable:
        """The number of nodes of each kind. In a loop over time, it follows the sequence length."""
        return frozenset(
            (name, len(nodes)) for name, nodes in self.nodes.items() if name not in _RESHAPES
        )

    @property
    def dtypes(self) -> set[torch.dtype]:
        """The types that the nodes compute in."""
        nodes = self.named(*self.nodes)
        return {metadata.dtype for node in nodes for metadata in node._input_metadata}

    @property
    def is_compiled(self) -> bool:
        """Whether compiled code hides some layers."""
        return "CompiledFunctionBackward" in self.nodes

    @property
    def obstacle(self) -> str | None:
        """Why the examples have no gradients of their own, or None if the graph shows no reason."""
        for node in self.named(*BATCH_NORMS, "NativeBatchNormLegitBackward1"):
            is_training = getattr(node, "_saved_training", False)
            # InstanceNorm makes the same node, on a batch of one whose channels are the examples.
            if is_training and output_shape(node)[0] > 1:
                return (
                    "BatchNorm in training mode couples the examples of a batch "
                    "(GroupNorm and LayerNorm do not)"
                )
        return None

    @property
    def has_threshold(self) -> bool:
        """Whether the loss passes a kink after it has become a scalar, as a clamped mean does.

        The step is then separable near this batch, but a changed batch may fall on the other side.
        """
        scalars = [self.root] if self.named(*_KINKS) else []
        seen = set()
        while scalars:
            node = scalars.pop()
            if node.name() in _KINKS:
                return True
            for source, output in node.next_functions:
                is_new = source is not None and source not in seen
                if is_new and output_shape(source, output).numel() == 1:
                    seen.add(source)
                    scalars.append(source)
        return False

    def named(self, *names: str) -> list[Any]:
        """The nodes that have one of these names."""
        return [node for name in names for node in self.nodes.get(name, ())]


def as_number(operand: Tensor) -> float | None:
    """The Python number that a node has saved as a tensor, or None if it was a real tensor."""
    if operand.ndim or operand.dtype not in _NARROW_SCALARS or not operand.is_cpu:
        return None
    # Torch marks a wrapped number. The mark shows only in that it never widens a result's type.
    narrow = _NARROW_SCALARS[operand.dtype]
    is_wrapped_number = torch.result_type(operand, narrow) == narrow.dtype
    return cast(float, operand.tolist()) if is_wrapped_number else None


def walk(loss: Tensor, params: Container[Tensor]) -> Graph:
    """Visit each node from the scalar ``loss`` to the leaves, and find the uses of ``params``."""
    graph = _walk(loss, params, unshared=())
    # In a batch of one, the example's own lookup may pass for one that all examples share. If it is
    # also reached outside a chain, as in a residual network, its gradient would be read twice.
    reached = set(graph.named(*_LOOKUPS))
    if reached and any(node in reached for site in graph.sites for node, _ in site.chain):
        return _walk(loss, params, unshared=reached)
    return graph


def _walk(loss: Tensor, params: Container[Tensor], unshared: Collection[Any]) -> Graph:
    """``walk``, in which no chain passes through the lookups that are ``unshared``."""
    graph = Graph(root=loss.grad_fn)
    seen = set()
    # The nodes still to visit: those reached without passing a site, and those behind a site. The
    # second kind waits until the first is used up, since another path may lead round the site.
    near: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    behind: list[Any] = []
    while near or behind:
        is_near = bool(near)
        node = near.pop() if is_near else behind.pop()
        if node in seen:
            continue
        seen.add(node)
        name = node.name()
        edges = node.next_functions
        graph.nodes.setdefault(name, []).append(node)
        sites = _find_sites(node, params, unshared, graph.leaves) if name in RULES else {}
        graph.sites.extend(sites.values())
        if is_near:
            graph.near.append(node)
            graph.last_sites.extend(sites.values())
        to_visit = near if is_near and not sites else behind
        for input_index, (source, _) in enumerate(edges):
            if source is None or input_index in sites:
                continue
            if not hasattr(source, "variable"):
                to_visit.append(source)
                continue
            graph.leaves[source.variable] = source
            if source.variable in params:
                graph.unmatched.append(UnmatchedUse(node, input_index, source.variable))
    return graph


def _find_sites(
    node: Any, params: Container[Tensor], unshared: Collection[Any], leaves: dict[Tensor, Any]
) -> dict[int, Site | CheckpointedSite]:
    """The sites of a node that has a rule, by the index of the input. Adds their ``leaves``."""
    sites = {}
    for input_index, (source, output) in enumerate(node.next_functions):
        end, chain = _follow_chain(node, source, output)
        param = getattr(end, "variable", None)
        if param is None or param not in params:
            continue
        if unshared and any(link in unshared for link, _ in chain):
            continue
        if any(has_hidden_holders(link) for link, _ in chain):
            continue  # `through_chain` would use up the tensors that the backward pass needs
        waiting = CheckpointedSite(node, param, chain, input_index)
        site = waiting if any(map(is_checkpointed, waiting.nodes)) else waiting.as_site()
        if site is not None:
            sites[input_index] = site
            leaves[param] = end
    return sites


def _follow_chain(node: Any, source: Any, output: int) -> tuple[Any, list[Edge]]:
    """Follow the input (``source``, ``output``) of a node back through functions of one tensor.

    Returns:
        The node where that ends, which is a leaf if the input is made from a parameter alone, and
        the edges on the way there.
    """
    current = source
    chain = []
    while current is not None:
        edge = _only_input(current) or _shared_lookup(current, node, source)
        if edge is None:
            break
        if current.name() != _CAST:
            chain.append((current, output))
        current, output = edge
    return current, chain


def _only_input(node: Any) -> Edge | None:
    """The edge to a node's input, if the node is a function of that input alone.

    An operand that needs no gradient is taken to be a constant. If the data has a part in it, the
    engine's checks show that.
    """
    name = node.name()
    if name in _UNARY:
        return node.next_functions[0]
    if name not in _ARITHMETIC:
        return None
    edges = [(source, output) for source, output in node.next_functions if source is not None]
    if len(edges) != 1:
        return None
    is_broadcast = output_shape(*edges[0]) != output_shape(node)  # as when it meets the examples
    return None if is_broadcast else edges[0]


def _shared_lookup(lookup: Any, node: Any, source: Any) -> Edge | None:
    """The edge to a table that is looked up once for all examples.

    Positions are then added to each example, T5's position bias is combined with each one's
    attention mask, and a trained prompt is repeated for each.

    Args:
        lookup: The node that may be such a lookup.
        node: The node of the site.
        source: The node whose output enters the site. It is ``lookup``, or a function of it.
    """
    if lookup.name() not in _LOOKUPS:
        return None
    if node.name() in _COMBINATIONS:
        shape = output_shape(source)
        is_shared = len(shape) < len(output_shape(node)) or shape[:1] == (1,)
    else:
        # Each example's own entry may be repeated too, along a sequence. So the lookup itself must
        # have been for a batch of one.
        is_shared = node.name() in _REPETITIONS and output_shape(lookup)[:1] == (1,)
    return lookup.next_functions[0] if is_shared else None


def _backward(node: Any, output: int, gradient: Tensor) -> Tensor:
    """The gradient of the one input of a chain's node, from that of its output ``output``."""
    num_outputs = len(node._input_metadata)
    found = node(*(gradient if number == output else None for number in range(num_outputs)))
    if isinstance(found, Tensor):
        return found
    return next(grad for grad in found if grad is not None)
