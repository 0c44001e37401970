"""Notices gradients that reach a parameter outside the loss's graph.

Reentrant activation checkpointing runs a backward pass of its own inside the real one, and so do
some reversible layers. A side pass follows the graph alone, and would miss those gradients.
"""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from lightning_cmi._per_example.graph import Graph


class NestedBackwardWatch:
    """Counts how often each parameter gets a gradient in the backward pass that follows."""

    def __init__(self, graph: Graph, params: Iterable[Tensor]) -> None:
        self._in_graph = set(graph.leaves)
        self._arrivals: Counter[Tensor] = Counter()
        # Only a node that is written in Python can start a backward pass.
        is_possible = any(isinstance(nodes[0], BackwardCFunction) for nodes in graph.nodes.values())
        watched = [param for param in params if param.requires_grad] if is_possible else []
        # As long as these nodes are alive, a nested forward pass ends in them too.
        self._nodes = {param: get_gradient_edge(param).node for param in watched}
        self._handles = [
            node.register_prehook(partial(self._count, param))
            for param, node in self._nodes.items()
        ]

    def finish(self) -> list[Tensor]:
        """After the backward pass: the parameters that got a gradient outside the graph."""
        for handle in self._handles:
            handle.remove()
        return [
            param for param, count in self._arrivals.items() if count > (param in self._in_graph)
        ]

    def _count(self, param: Tensor, _: Any) -> None:
        self._arrivals[param] += 1
