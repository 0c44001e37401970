"""Finds every use of the parameters in the autograd graph of a loss. It reads, and changes nothing."""

from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from lightning_cmi._per_example.blocks import Block, Outer
from lightning_cmi._per_example.rules import BATCH_NORMS, RULES, Recipe, matrix, output_shape, saved

_CAST, _TRANSPOSE = "ToCopyBackward0", "TBackward0"
_VIEWS = "ToCopy T Transpose Permute View UnsafeView ReshapeAlias Clone Squeeze Unsqueeze Slice Select Split SplitWithSizes"
_FUNCTIONS = "Unbind Neg Abs Exp Log Sqrt Rsqrt Reciprocal Sin Cos Tanh Sigmoid Softplus Softmax Relu Clamp ClampMin ClampMax"
#: Operations on one tensor. What they make of a parameter is as free of data as the parameter.
_UNARY = {f"{name}Backward{k}" for name in f"{_VIEWS} {_FUNCTIONS}".split() for k in range(3)} | {
    "PowBackward0"
}
_ARITHMETIC = {
    f"{name}Backward{k}" for name in ("Add", "Sub", "Rsub", "Mul", "Div") for k in range(2)
}
#: For the types that Python numbers are saved in, a scalar of a narrower type of the same kind.
_NARROW = {
    torch.float64: torch.zeros((), dtype=torch.float16, device="cpu"),
    torch.int64: torch.zeros((), dtype=torch.int8, device="cpu"),
}
#: Which of these a reshape makes depends on strides, and says nothing about the training step.
_RESHAPES = {f"{name}Backward0" for name in ("View", "UnsafeView", "ReshapeAlias", "Clone")}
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

    #: The node of the loss. None if the loss needs no gradient.
    root: Any = None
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
    def outline(self) -> Hashable:
        """The kinds of node, the parameters without a rule, and how many terms are switched off.

        A term is switched off if it is multiplied by the number 0, as at the start of a warm-up.
        """
        factors = (saved(node, "other") for node in self.named("MulBackward0"))
        switched_off = sum(factor is not None and as_number(factor) == 0 for factor in factors)
        return (
            frozenset(self.nodes.keys() - _RESHAPES),
            frozenset(id(param) for _, _, param in self.unmatched),
            switched_off,
        )

    @property
    def sizes(self) -> Hashable:
        """The number of nodes of each kind. In a loop over time it follows the sequences' length."""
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
        """Why the examples are known not to have gradients of their own."""
        for node in self.named(*BATCH_NORMS, "NativeBatchNormLegitBackward1"):
            if (
                getattr(node, "_saved_training", False) and output_shape(node)[0] > 1
            ):  # InstanceNorm has 1
                return "BatchNorm in training mode couples the examples of a batch (GroupNorm and LayerNorm do not)"
        return None

    def named(self, *names: str) -> list[Any]:
        """The nodes of some kinds."""
        return [node for name in names for node in self.nodes.get(name, ())]


def as_number(operand: Tensor) -> float | None:
    """The Python number that a node has saved as a tensor. None if the operand was a real tensor."""
    if operand.ndim or operand.dtype not in _NARROW or not operand.is_cpu:
        return None
    # Torch marks such a tensor, and shows the mark only in that it never widens the type of a result.
    narrow = _NARROW[operand.dtype]
    return (
        cast(float, operand.tolist())
        if torch.result_type(operand, narrow) == narrow.dtype
        else None
    )


def walk(loss: Tensor, params: Container[Tensor]) -> Graph:
    """Walk from the loss to the parameters."""
    graph, seen = Graph(root=loss.grad_fn), set()
    near: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    behind: list[
        Any
    ] = []  # nodes that lie behind a site. They wait, since another way may lead round it.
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


def _sites(
    node: Any, name: str, inputs: Any, params: Container[Tensor], leaves: dict[Tensor, Any]
) -> dict[int, Site]:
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
    if (
        name in _ARITHMETIC
        and len(edges := [edge for edge in node.next_functions if edge[0] is not None]) == 1
    ):
        return edges[0] if output_shape(*edges[0]) == output_shape(node) else None
    return None


def _table_input(lookup: Any, node: Any, source: Any) -> tuple[Any, int] | None:
    """The same for an embedding that is looked up once and added to every example, as learned positions are."""
    if lookup.name() not in _LOOKUPS or node.name() != "AddBackward0":
        return None
    shape = output_shape(source)
    return (
        lookup.next_functions[0]
        if len(shape) < len(output_shape(node)) or shape[:1] == (1,)
        else None
    )


def _backward(node: Any, output: int, gradient: Tensor) -> Tensor:
    found = node(*(gradient if k == output else None for k in range(len(node._input_metadata))))
    return found if isinstance(found, Tensor) else next(x for x in found if x is not None)
