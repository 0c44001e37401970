"""All contact with the private parts of torch's activation checkpointing (``use_reentrant=False``).

Inside a checkpointed region, an autograd node saves an empty *holder* in the place of each tensor.
When the backward pass first needs one, torch *recomputes* the region, which fills all its holders.
A holder hands out its tensor once, and is then empty again.

Reading a tensor before the backward pass would cost one more recomputation, and the memory that
checkpointing is meant to save. So the layer rules wait for the node's turn in that pass, and read
inside ``peeking``, which leaves the tensor there for the node itself.

Torch 2.6 does not show the holders. There a rule reads its tensors before the backward pass, at the
cost of a recomputation, and ``has_hidden_holders`` tells which nodes cannot be called during it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch.utils.checkpoint

#: Whether this version of torch shows what a saved tensor has been packed into.
SHOWS_HOLDERS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


class _Recomputation(Exception):
    """Ends a recomputation before it has begun."""


class _KeptHandles(dict[Any, Any]):
    """A holder's ``handles`` that cannot be emptied. Torch empties one by setting it to None."""

    def __setitem__(self, backward_pass: Any, handle: Any) -> None:
        if handle is not None:
            super().__setitem__(backward_pass, handle)


def is_checkpointed(node: Any) -> bool:
    """Whether some of the tensors that an autograd node has saved must be recomputed."""
    return any(True for _ in _holders(node))


def has_hidden_holders(node: Any) -> bool:
    """Whether a node has holders that ``peeking`` cannot reach. Ask before the backward pass.

    It reads the node's tensors, and sees whether torch sets out to recompute them.
    """
    node_type: type = type(node)
    if SHOWS_HOLDERS or not _saved_names(node_type):
        return False

    def stop(*args: Any) -> None:
        raise _Recomputation

    module: Any = torch.utils.checkpoint
    recomputation_hook = module._recomputation_hook
    try:
        module._recomputation_hook = stop
        for name in _saved_names(node_type):
            getattr(node, name.removeprefix("_raw"))
    except _Recomputation:
        return True
    finally:
        module._recomputation_hook = recomputation_hook
    return False


def is_readable(raw_saved: Any) -> bool:
    """Whether a node's ``_raw_saved_*`` can be unpacked now, without a cost or a side effect."""
    if getattr(raw_saved, "unpack_hook", None) is None:
        return True
    return isinstance(getattr(raw_saved.data, "handles", None), _KeptHandles)


@contextmanager
def peeking(nodes: Iterable[Any]) -> Iterator[None]:
    """Inside, and during a backward pass, these nodes' tensors can be read any number of times."""
    holders = [holder for node in nodes for holder in _holders(node)]
    try:
        for holder in holders:
            holder.handles = _KeptHandles(holder.handles)
        yield
    finally:
        for holder in holders:
            holder.handles = dict(holder.handles)


@contextmanager
def recomputing_under(
    bookmark: Callable[[], Callable[[], AbstractContextManager[Any]]],
) -> Iterator[None]:
    """Have each region that starts inside be recomputed under a context of the caller's.

    Torch restores the random state and autocast for a recomputation, but no dispatch mode.

    Args:
        bookmark: Is called where a region starts. What it returns is called for each recomputation
            of that region, and gives the context.
    """
    module: Any = torch.utils.checkpoint
    make_frame = module._CheckpointFrame

    def frame_with_context(recompute: Callable[..., None], *args: Any, **kwargs: Any) -> Any:
        make_context = bookmark()

        def recompute_in_context(*inputs: Any) -> None:
            with make_context():
                recompute(*inputs)

        return make_frame(recompute_in_context, *args, **kwargs)

    try:
        module._CheckpointFrame = frame_with_context
        yield
    finally:
        module._CheckpointFrame = make_frame


def _holders(node: Any) -> Iterator[Any]:
    """A node's holders, if torch shows them."""
    node_type: type = type(node)
    for name in _saved_names(node_type):
        found = getattr(node, name)
        for raw_saved in found if isinstance(found, tuple) else (found,):
            is_packed = getattr(raw_saved, "unpack_hook", None) is not None
            if is_packed and hasattr(raw_saved.data, "handles"):
                yield raw_saved.data


@cache
def _saved_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]
