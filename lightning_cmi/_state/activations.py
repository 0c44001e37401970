"""Summarizes what a model computes on some examples, to notice that the model has changed.

Its last output alone would not do: a head that starts at zero hides all that comes before it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

#: By what share a norm may differ between two runs of one model. Some kernels add in any order.
_RTOL = 1e-5
_HALF_PRECISION_RTOL = 1e-3


class Activations:
    """The norm of each layer's output in a forward pass, in the order in which the layers ran."""

    def __init__(self) -> None:
        self._norms: list[float] = []
        self._rtol = _RTOL

    def add(self, output: Tensor) -> None:
        """Note one more output. This waits for the device."""
        self._norms.append(float(output.float().norm()))
        if output.dtype.itemsize < 4:
            self._rtol = _HALF_PRECISION_RTOL

    def differ_from(self, other: "Activations") -> bool:
        """Whether the two come from different models. NaN equals anything."""
        if len(self._norms) != len(other._norms):
            return True
        both = zip(self._norms, other._norms, strict=True)
        return any(abs(one - again) > self._rtol * one for one, again in both)


class LayerOutputs:
    """The norms of each layer's outputs, to compare two passes that may run other layers."""

    def __init__(self) -> None:
        #: By layer and shape of the output, with one entry for each call.
        self._calls: dict[tuple[nn.Module, torch.Size], list[Activations]] = {}

    def watching(self, module: nn.Module) -> AbstractContextManager[None]:
        """Inside, the outputs of the module's layers are noted."""
        return _watching_layers(module, self._add)

    def differ_from(self, other: "LayerOutputs") -> bool:
        """Whether some layer has outputs of one shape in both passes, but no equal ones."""
        for key in self._calls.keys() & other._calls.keys():
            pairs = product(self._calls[key], other._calls[key])
            if all(one.differ_from(again) for one, again in pairs):
                return True
        return False

    def _add(self, layer: nn.Module, output: Tensor) -> None:
        if output.ndim < 2:  # a loss, which need not be the same
            return
        call = Activations()
        call.add(output)
        self._calls.setdefault((layer, output.shape), []).append(call)


def watching_outputs(
    module: nn.Module, on_output: Callable[[Tensor], None]
) -> AbstractContextManager[None]:
    """Inside, ``on_output`` gets each layer's output that is an ordinary floating-point tensor."""
    return _watching_layers(module, lambda layer, output: on_output(output))


@contextmanager
def _watching_layers(
    module: nn.Module, on_output: Callable[[nn.Module, Tensor], None]
) -> Iterator[None]:
    """As ``watching_outputs``, but ``on_output`` also gets the layer."""

    def hook(layer: nn.Module, inputs: Any, output: Any) -> None:
        is_dense = isinstance(output, Tensor) and output.layout == torch.strided
        if is_dense and output.is_floating_point() and not output.is_nested:
            on_output(layer, output)

    with ExitStack() as hooks:
        for layer in module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # those take no hooks
                hooks.enter_context(layer.register_forward_hook(hook))
        yield
