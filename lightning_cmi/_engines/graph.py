"""Finds every use of the parameters in the autograd graph of a loss. It reads, and changes nothing."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._engines.blocks import Block, Outer
from lightning_cmi._engines.rules import RULES, Recipe, matrix, output_shape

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
class Uses:
    """What a walk found."""

    sites: list[Site] = field(default_factory=list)
    #: Uses without a rule, as (node, position among its inputs, parameter). Penalties are among them.
    loose: list[tuple[Any, int, Tensor]] = field(default_factory=list)
    #: Each parameter's final node.
    leaves: dict[Tensor, Any] = field(default_factory=dict)
    #: Why the step is known not to be separable.
    obstacle: str | None = None
    #: Whether compiled code hides some layers.
    compiled: bool = False
    #: The number of nodes. It changes when the training step does.
    size: int = 0


def find_uses(loss: Tensor, params: Container[Tensor]) -> Uses:
    """Walk from the loss to the parameters."""
    uses, seen = Uses(), {loss.grad_fn}
    stack: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    while stack:
        node = stack.pop()
        name, inputs = node.name(), node.next_functions
        uses.obstacle = uses.obstacle or _obstacle(node, name)
        uses.compiled |= name == "CompiledFunctionBackward"
        sites = _sites(node, name, inputs, params, uses.leaves) if name in RULES else {}
        uses.sites.extend(sites.values())
        for position, (source, _) in enumerate(inputs):
            if source is None or position in sites:
                continue
            if hasattr(source, "variable"):
                if source.variable in params:
                    uses.loose.append((node, position, source.variable))
                    uses.leaves[source.variable] = source
            elif source not in seen:
                seen.add(source)
                stack.append(source)
    uses.size = len(seen)
    return uses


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


def _obstacle(node: Any, name: str) -> str | None:
    if name in _BATCH_NORMS and node._saved_training and not _is_instance_norm(node):
        return "BatchNorm in training mode couples the examples of a batch (GroupNorm and LayerNorm do not)"
    if name.startswith("NllLoss") and node._saved_reduction == 1 and _has_class_weights(node):
        return (
            "a class-weighted mean divides by a sum that depends on the batch "
            "(`reduction='none'`, then `.mean()`, does not)"
        )
    return None


def _is_instance_norm(node: Any) -> bool:
    return output_shape(node)[0] == 1


def _has_class_weights(node: Any) -> bool:
    return not getattr(node._raw_saved_weight, "unpack_hook", None) and node._saved_weight is not None
