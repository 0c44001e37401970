"""Finds every use of the parameters in the autograd graph of a loss. It reads, and changes nothing."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._per_example.blocks import Block, Outer
from lightning_cmi._per_example.rules import RULES, Recipe, matrix, output_shape

_CAST, _TRANSPOSE, _EMBEDDING = "ToCopyBackward0", "TBackward0", "EmbeddingBackward0"
_VIEWS = frozenset(
    f"{name}Backward0"
    for name in ("ToCopy", "T", "Transpose", "Permute", "View", "UnsafeView", "Unsqueeze", "Slice", "Select")
)
_BATCH_NORMS = ("NativeBatchNormBackward0", "CudnnBatchNormBackward0", "MiopenBatchNormBackward0")


@dataclass(eq=False)
class Site:
    """A use of a parameter that a rule covers. ``chain`` holds the views between the node and the parameter."""

    node: Any
    param: Tensor
    chain: list[Any]
    recipe: Recipe

    def builder(self) -> Callable[[list[Tensor]], Block] | None:
        """What turns the recipe's pieces into a block without the graph, or None if that needs ``through_chain``."""
        build = self.recipe.build
        if not self.chain:
            return lambda pieces: build(*pieces)
        if build is matrix and len(self.chain) == 1 and self.chain[0].name() == _TRANSPOSE:
            return lambda pieces: Outer(*pieces)
        return None

    def through_chain(self, pieces: list[Tensor]) -> Tensor:
        """Each example's gradient, sent back through the views. The graph must not have been freed."""
        rows = list(self.recipe.build(*pieces).dense().reshape(-1, *output_shape(self.chain[0])))
        for node in self.chain:
            rows = [node(row) for row in rows]
        return torch.stack([row.to_dense().reshape(-1) for row in rows])


@dataclass
class Graph:
    """What a walk found."""

    sites: list[Site] = field(default_factory=list)
    #: The sites that the loss reaches without passing another. All gradient enters the network through them.
    last_sites: list[Site] = field(default_factory=list)
    #: Uses without a rule, as (node, position among its inputs, parameter). Penalties are among them.
    unmatched: list[tuple[Any, int, Tensor]] = field(default_factory=list)
    #: Each parameter's final node.
    leaves: dict[Tensor, Any] = field(default_factory=dict)
    #: All other nodes by name.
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
        if any(node._saved_training and output_shape(node)[0] > 1 for node in self.named(*_BATCH_NORMS)):
            return "BatchNorm in training mode couples the examples of a batch (GroupNorm and LayerNorm do not)"
        if any(map(_is_class_weighted_mean, self.named("NllLossBackward0", "NllLoss2DBackward0"))):
            return (
                "a class-weighted mean divides by a sum that depends on the batch "
                "(`reduction='none'`, then `.mean()`, does not)"
            )
        return None

    def named(self, *names: str) -> list[Any]:
        """The nodes of some kinds."""
        return [node for name in names for node in self.nodes.get(name, ())]


def walk(loss: Tensor, params: Container[Tensor]) -> Graph:
    """Walk from the loss to the parameters."""
    graph, seen = Graph(), {loss.grad_fn}
    near: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    behind: list[Any] = []  # nodes that lie behind a site
    while near or behind:
        is_near = bool(near)
        node = (near or behind).pop()
        name, inputs = node.name(), node.next_functions
        graph.nodes.setdefault(name, []).append(node)
        sites = _sites(node, name, inputs, params, graph.leaves) if name in RULES else {}
        graph.sites.extend(sites.values())
        graph.last_sites.extend(sites.values() if is_near else ())
        for position, (source, _) in enumerate(inputs):
            if source is None or position in sites:
                continue
            if hasattr(source, "variable"):
                if source.variable in params:
                    graph.unmatched.append((node, position, source.variable))
                    graph.leaves[source.variable] = source
            elif source not in seen:
                seen.add(source)
                (near if is_near and not sites else behind).append(source)
    return graph


def _sites(node: Any, name: str, inputs: Any, params: Container[Tensor], leaves: dict[Tensor, Any]) -> dict[int, Site]:
    sites = {}
    for position, (source, _) in enumerate(inputs):
        leaf, chain = source, []
        while leaf is not None and (
            leaf.name() in _VIEWS or (name == "AddBackward0" and _is_table(leaf, node, source))
        ):
            if leaf.name() != _CAST:
                chain.append(leaf)
            leaf = leaf.next_functions[0][0]
        param = getattr(leaf, "variable", None)
        if param is None or param not in params:
            continue
        recipe = RULES[name](node, position, output_shape(chain[0]) if chain else param.shape)
        if recipe is not None:
            sites[position] = Site(node, param, chain, recipe)
            leaves[param] = leaf
    return sites


def _is_table(candidate: Any, node: Any, source: Any) -> bool:
    """An embedding that is looked up once and added to every example, as learned positions are."""
    if candidate.name() != _EMBEDDING:
        return False
    shape, total = output_shape(source), output_shape(node)
    return shape != total or total[:1] == torch.Size([1])


def _is_class_weighted_mean(node: Any) -> bool:
    is_readable = not getattr(node._raw_saved_weight, "unpack_hook", None)
    return node._saved_reduction == 1 and is_readable and node._saved_weight is not None
