"""Counts, on the CPU, the reads that would make the host wait for an accelerator."""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_cmi._data.appearance import signs_of_being_ignored
from lightning_cmi._per_example.graph import as_number

aten = torch.ops.aten


def is_on_host(frame):
    """These read only what is always on the host: examples, and Python numbers in a graph."""
    return frame.f_code in (signs_of_being_ignored.__code__, as_number.__code__)


class Reads(TorchDispatchMode):
    """Counts what would make the host wait for an accelerator.

    A generator's state, in bytes, would not.

    Attributes:
        counts: The reads, by their kind.
        num_operations: How many operations have run, besides views and empty tensors. On a GPU,
            nearly each of them would launch a kernel.
    """

    WAITS = (
        aten._local_scalar_dense,
        aten.nonzero,
        aten.masked_select,
        aten.equal,
        aten.allclose,
        aten._unique2,
    )

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.num_operations = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        """Count one operation, and run it."""
        masks = op.overloadpacket in (aten.index, aten.index_put_) and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if masks or op.overloadpacket in self.WAITS:
            self.counts[str(op)] += 1
        self.num_operations += not (op.is_view or "empty" in op.name())
        return op(*args, **(kwargs or {}))

    @contextmanager
    def counting(self):
        """Inside, reads and operations are counted."""

        def counted(name, real):
            def method(tensor, *args, **kwargs):
                self.counts[name] += not (
                    tensor.dtype == torch.uint8 or is_on_host(sys._getframe(1))
                )
                return real(tensor, *args, **kwargs)

            return method

        with ExitStack() as stack:
            for name in ("cpu", "numpy", "tolist"):
                stack.enter_context(
                    mock.patch.object(
                        torch.Tensor, name, counted(name, getattr(torch.Tensor, name))
                    )
                )
            stack.enter_context(self)
            yield
