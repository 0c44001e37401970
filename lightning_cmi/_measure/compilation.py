"""Keeps side passes out of ``torch.compile``, where they would disturb the user's code."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def without_recompiling() -> AbstractContextManager[Any]:
    """For passes with other batch sizes than the real one, which would each be compiled anew."""
    # Changing the stance takes time, so it is left alone in a process that has compiled nothing.
    utilities = sys.modules.get("torch._dynamo.utils")
    has_compiled = bool(getattr(utilities, "compilation_time_metrics", True))
    return torch.compiler.set_stance("force_eager") if has_compiled else nullcontext()


def without_cuda_graphs() -> AbstractContextManager[Any]:
    """For any pass: calling a CUDA graph again would overwrite what it has handed to the user."""
    return torch.compiler.set_stance("force_eager") if _uses_cuda_graphs() else nullcontext()


def _uses_cuda_graphs() -> bool:
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not torch.cuda.is_initialized():
        return False
    return trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False) is not None
