"""Finds every use of the parameters in the autograd graph of a loss. It reads, and changes nothing."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._per_example.blocks import Block, Outer
from lightning_cmi._per_example.rules import BATCH_NORMS, RULES, Recipe, matrix, output_shape

_CAST, _TRANSPOSE = "ToCopyBackward0", "TBackward0"
_VIEWS = (
    "ToCopy T Transpose Permute View UnsafeView ReshapeAlias Clone Squeeze Unsqueeze Slice Select Split SplitWithSizes"
)
_FUNCTIONS = (
    "Unbind Neg Abs Exp Log Sqrt Rsqrt Reciprocal Sin Cos Tanh Sigmoid Softplus Softmax Relu Clamp ClampMin ClampMax"
)
#: Operations on one tensor. What they make of a parameter is as free of data as the parameter.
_UNARY = {f"{name}Backward{k}" for name in f"{_VIEWS} {_FUNCTIONS}".split() for k in range(3)} | {"PowBackward0"}
_ARITHMETIC = {f"{name}Backward{k}" for name in ("Add", "Sub", "Rsub", "Mul", "Div") for k in range(2)}
_LOOKUPS = ("EmbeddingBackward0", "IndexBackward0", "IndexSelectBackward0")


@dataclass(eq=False)
class Site:
    """A use of a parameter that a rule covers.

    ``chain`` leads from the node to the parameter, through views and functions of the parameter alone. Each of its
    nodes stands with the number of its output that is used.
    """

    node: Any
    param: Tensor
    chain: list[tuple[Any, int]]
    recipe: Recipe

    def builder(self) -> Callable[[list[Tensor]], Block] | None:
        """What turns the recipe's pieces into a block without the graph, or None if that needs ``through_chain``."""
        build = self.recipe.build
        if not self.chain:
            return lambda pieces: build(*pieces)
        if build is matrix and len(self.chain) == 1 and self.chain[0][0].name() == _TRANSPOSE:
            return lambda pieces: Outer(*pieces)
        return None

    @torch.no_grad()
    def through_chain(self, pieces: list[Tensor]) -> Tensor:
        """Each example's gradient, sent back through the chain. The graph must not have been freed."""
        rows = list(self.recipe.build(*pieces).dense().reshape(-1, *output_shape(*self.chain[0])))
        for node, output in self.chain:
            rows = [_backward(node, output, row) for row in rows]
        return torch.stack([row.to_dense().reshape(-1) for row in rows])


@dataclass
class Graph:
    """What a walk found."""

    sites: list[Site] = field(default_factory=list)
    #: The sites that the loss reaches without passing another. All gradient enters the network through them.
    last_sites: list[Site] = field(default_factory=list)
    #: Uses without a rule, as (node, position among its inputs, parameter). Penalties are among them.
    unmatched: list[tuple[Any, int, Tensor]] = field(default_factory=list)
    #: The final node of every parameter, also of those that were not looked for.
    leaves: dict[Tensor, Any] = field(default_factory=dict)
    #: The nodes from the loss to the last sites, and all nodes but the leaves by name.
    near: list[Any] = field(default_factory=list)
    nodes: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The number of nodes. It changes when the training step does."""
        return sum(map(len, self.nodes.values()))

    @property
    def is_compiled(self) -> bool:
        """Whether compiled code hides some layers."""
        return "CompiledFunctionBackward" in self.nodes

    @property
    def obstacle(self) -> str | None:
        """Why the examples are known not to have gradients of their own."""
        for node in self.named(*BATCH_NORMS, "NativeBatchNormLegitBackward1"):
            if getattr(node, "_saved_training", False) and output_shape(node)[0] > 1:  # InstanceNorm has 1
                return "BatchNorm in training mode couples the examples of a batch (GroupNorm and LayerNorm do not)"
        return None

    def named(self, *names: str) -> list[Any]:
        """The nodes of some kinds."""
        return [node for name in names for node in self.nodes.get(name, ())]


def walk(loss: Tensor, params: Container[Tensor]) -> Graph:
    """Walk from the loss to the parameters."""
    graph, seen = Graph(), set()
    near: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    behind: list[Any] = []  # nodes that lie behind a site. They wait, since another way may lead round it.
    while near or behind:
        is_near = bool(near)
        if (node := (near or behind).pop()) in seen:
            continue
        seen.add(node)
        name, inputs = node.name(), node.next_functions
        graph.nodes.setdefault(name, []).append(node)
        sites = _sites(node, name, inputs, params, graph.leaves) if name in RULES else {}
        graph.sites.extend(sites.values())
        if is_near:
            graph.near.append(node)
            graph.last_sites.extend(sites.values())
        for position, (source, _) in enumerate(inputs):
            if source is None or position in sites:
                continue
            if hasattr(source, "variable"):
                graph.leaves[source.variable] = source
                if source.variable in params:
                    graph.unmatched.append((node, position, source.variable))
            else:
                (near if is_near and not sites else behind).append(source)
    return graph


def _sites(node: Any, name: str, inputs: Any, params: Container[Tensor], leaves: dict[Tensor, Any]) -> dict[int, Site]:
    sites = {}
    for position, (source, output) in enumerate(inputs):
        leaf, chain = source, []
        while leaf is not None and (edge := _only_input(leaf) or _table_input(leaf, node, source)):
            if leaf.name() != _CAST:
                chain.append((leaf, output))
            leaf, output = edge
        param = getattr(leaf, "variable", None)
        if param is None or param not in params:
            continue
        recipe = RULES[name](node, position, output_shape(*chain[0]) if chain else param.shape)
        if recipe is not None:
            sites[position] = Site(node, param, chain, recipe)
            leaves[param] = leaf
    return sites


def _only_input(node: Any) -> tuple[Any, int] | None:
    """The edge to a node's input, if it is a function of that alone. The checks show if the data has a part in it."""
    name = node.name()
    if name in _UNARY:
        return node.next_functions[0]
    if name in _ARITHMETIC and len(edges := [edge for edge in node.next_functions if edge[0] is not None]) == 1:
        return edges[0] if output_shape(*edges[0]) == output_shape(node) else None
    return None


def _table_input(lookup: Any, node: Any, source: Any) -> tuple[Any, int] | None:
    """The same for an embedding that is looked up once and added to every example, as learned positions are."""
    if lookup.name() not in _LOOKUPS or node.name() != "AddBackward0":
        return None
    shape = output_shape(source)
    return lookup.next_functions[0] if len(shape) < len(output_shape(node)) or shape[:1] == (1,) else None


def _backward(node: Any, output: int, gradient: Tensor) -> Tensor:
    found = node(*(gradient if k == output else None for k in range(len(node._input_metadata))))
    return found if isinstance(found, Tensor) else next(x for x in found if x is not None)
