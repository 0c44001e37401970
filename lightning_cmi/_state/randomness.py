"""The random streams that training may draw from."""

import ctypes
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import get_worker_info

from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._base.undo import UndoStack

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CPU = torch.device("cpu")


class _GlobalNumPy:
    """NumPy copies its global state word by word, which is slow. Most steps leave it alone, as its bytes show."""

    _last: tuple[bytes | None, Any] = (None, None)

    def get(self) -> Any:
        if (raw := self._bytes()) is None or raw != self._last[0]:
            state: Any = np.random.get_state(legacy=False)
            self._last = (
                None if state["has_gauss"] else raw,
                state,
            )  # a spare normal draw lies outside those bytes
        return self._last[1]

    def set(self, state: Any) -> None:
        if state is not self._last[1] or self._last[0] is None or self._bytes() != self._last[0]:
            np.random.set_state(state)
            self._last = (None, None)

    @staticmethod
    def _bytes() -> bytes | None:
        bits = np.random.mtrand.get_bit_generator()
        return (
            ctypes.string_at(bits.ctypes.state_address, 625 * 4)
            if type(bits) is np.random.MT19937
            else None
        )


_NUMPY = _GlobalNumPy()


def get_state(generator: Any) -> Any:
    """The state of one generator, free of tensors, so that it leaves a loader's worker cheaply."""
    if generator is np.random:
        return _NUMPY.get()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    """Undo whatever was drawn since ``get_state``."""
    if generator is np.random:
        _NUMPY.set(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def kernel_dropout_problem(module: nn.Module) -> str | None:
    """cuDNN keeps the state of its recurrent layers' dropout to itself, and starts it anew whenever torch's is set."""
    for name, layer in module.named_modules():
        has_dropout = (
            isinstance(layer, nn.RNNBase)
            and layer.training
            and layer.dropout
            and layer.num_layers > 1
        )
        if has_dropout and torch.backends.cudnn.is_acceptable(next(layer.parameters())):
            return (
                f"cuDNN draws the dropout of `{name}` from a state that cannot be put back, so a side pass would "
                "change the training. Stack single layers with `nn.Dropout` between them, or set "
                "`torch.backends.cudnn.enabled = False`."
            )
    return None


def _device_in_use() -> torch.device:
    """A loader's worker cannot use the GPU of the process that it was forked from."""
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return (
        torch.device("mps")
        if torch.backends.mps.is_available() and get_worker_info() is None
        else _CPU
    )


class Streams:
    """The global streams of torch, NumPy and Python, one accelerator's, and some generators that the user owns.

    Without a ``device`` it is the current GPU if one is in use, since a dataset or a collate function may draw there.
    """

    def __init__(self, generators: Sequence[Any] = (), device: torch.device | None = None) -> None:
        self._own = list(generators)
        self._device = device or _device_in_use()

    def _generators(self) -> list[Any]:
        return [torch.default_generator, np.random, random, *self._own]

    def save(self) -> list[Any]:
        """Where every stream stands."""
        on_device = (
            None
            if self._device == _CPU
            else torch.get_device_module(self._device).get_rng_state(self._device)
        )
        return [on_device, *map(get_state, self._generators())]

    def load(self, states: list[Any]) -> None:
        """Put every stream back where ``save`` found it. None leaves one as it is."""
        if states[0] is not None:
            torch.get_device_module(self._device).set_rng_state(states[0], self._device)
        for generator, state in zip(self._generators(), states[1:], strict=False):
            if state is not None:
                set_state(generator, state)

    def seed(self, seed: int) -> None:
        """Start the streams afresh, each from a seed of its own."""
        for number, generator in enumerate(self._generators()):
            own = derive_seed(seed, number)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                generator.seed(own % 2**32)
        if self._device.type != "cpu":
            state = (
                torch.Generator(self._device).manual_seed(derive_seed(seed, "device")).get_state()
            )
            torch.get_device_module(self._device).set_rng_state(state, self._device)

    @contextmanager
    def forked(self) -> Iterator[None]:
        """Whatever is drawn inside leaves no trace."""
        with UndoStack() as undo:
            undo.callback(self.load, self.save())
            yield
