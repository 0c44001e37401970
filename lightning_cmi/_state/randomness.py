"""Saving, restoring and seeding the random streams that training may draw from.

A side pass must not use up the training's random numbers, and must sometimes draw the very ones
that the real step drew. ``_lightning``, ``_data`` and the engines do both through ``Streams``.
"""

import ctypes
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import get_worker_info

from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._base.undo import UndoStack

#: The kinds of random generator that a user's object may own.
GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CPU = torch.device("cpu")
#: The size of a Mersenne Twister's state: 624 words of four bytes, and the position among them.
_MT19937_BYTES = 625 * 4
#: ``np.random.seed`` takes only seeds below this.
_NUMPY_SEED_LIMIT = 2**32


class _CachedState(NamedTuple):
    """A state of NumPy's global generator, and the bytes that the generator had in that state."""

    raw: bytes
    state: Any


class _GlobalNumPy:
    """Gets and sets the state of NumPy's global generator, quickly if nothing has drawn from it.

    NumPy copies that state word by word, which is slow. Most training steps leave it alone, and a
    comparison of its bytes shows that.
    """

    def __init__(self) -> None:
        self._cached: _CachedState | None = None

    def get(self) -> Any:
        """As ``np.random.get_state``."""
        raw = self._raw_state()
        if self._cached is not None and raw == self._cached.raw:
            return self._cached.state
        state: Any = np.random.get_state(legacy=False)
        # A spare normal draw lies outside the bytes, and taking it would not change them.
        if raw is None or state["has_gauss"]:
            self._cached = None
        else:
            self._cached = _CachedState(raw, state)
        return state

    def set(self, state: Any) -> None:
        """As ``np.random.set_state``."""
        cached = self._cached
        if cached is not None and state is cached.state and self._raw_state() == cached.raw:
            return
        np.random.set_state(state)
        self._cached = None

    @staticmethod
    def _raw_state() -> bytes | None:
        """The generator's memory, or None if the user has installed another kind of generator."""
        bit_generator = np.random.mtrand.get_bit_generator()
        if type(bit_generator) is not np.random.MT19937:
            return None
        return ctypes.string_at(bit_generator.ctypes.state_address, _MT19937_BYTES)


_GLOBAL_NUMPY = _GlobalNumPy()


def get_state(generator: Any) -> Any:
    """The state of one of ``GENERATOR_TYPES``, or of the module ``np.random`` or ``random``.

    It holds no tensors, so that a loader's worker can send it to the main process cheaply.
    """
    if generator is np.random:
        return _GLOBAL_NUMPY.get()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):  # Python's
        return generator.getstate()
    return generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    """Put a generator back into a state from ``get_state``."""
    if generator is np.random:
        _GLOBAL_NUMPY.set(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):  # Python's
        generator.setstate(state)
    else:
        generator.set_state(state)


def kernel_dropout_problem(module: nn.Module) -> str | None:
    """The reason to refuse a module whose dropout is drawn inside cuDNN, or None if none is.

    For its recurrent layers, cuDNN keeps a random state of its own, and starts that anew whenever
    torch's state is set.
    """
    for name, layer in module.named_modules():
        if not isinstance(layer, nn.RNNBase):
            continue
        has_dropout = layer.training and layer.dropout and layer.num_layers > 1
        if has_dropout and torch.backends.cudnn.is_acceptable(next(layer.parameters())):
            return (
                f"cuDNN draws the dropout of `{name}` from a state that cannot be put back, so a "
                "side pass would change the training. Stack single layers with `nn.Dropout` "
                "between them, or set `torch.backends.cudnn.enabled = False`."
            )
    return None


def _device_in_use() -> torch.device:
    """The accelerator that this process may draw on, or else the CPU."""
    # A loader's worker cannot use the GPU of the process that it was forked from.
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    if torch.backends.mps.is_available() and get_worker_info() is None:
        return torch.device("mps")
    return _CPU


class Streams:
    """The global random streams of torch, NumPy and Python, and some further ones, taken together.

    Args:
        generators: Generators that the user owns.
        device: The accelerator whose global stream is included. By default it is the one in use, if
            any is, since a dataset or a collate function may draw there.
    """

    def __init__(self, generators: Sequence[Any] = (), device: torch.device | None = None) -> None:
        self._own = list(generators)
        self._device = device or _device_in_use()

    def _generators(self) -> list[Any]:
        """Every generator but the accelerator's."""
        return [torch.default_generator, np.random, random, *self._own]

    def save(self) -> list[Any]:
        """The state of each stream. The first is the accelerator's, or None if there is none."""
        device_state = None
        if self._device != _CPU:
            device_state = torch.get_device_module(self._device).get_rng_state(self._device)
        return [device_state, *map(get_state, self._generators())]

    def load(self, states: list[Any]) -> None:
        """Put each stream into a state from ``save``. A None leaves its stream as it is."""
        device_state, *other_states = states
        if device_state is not None:
            torch.get_device_module(self._device).set_rng_state(device_state, self._device)
        for generator, state in zip(self._generators(), other_states, strict=False):
            if state is not None:
                set_state(generator, state)

    def seed(self, seed: int) -> None:
        """Start the streams afresh, each from a seed of its own that is derived from ``seed``."""
        for number, generator in enumerate(self._generators()):
            own_seed = derive_seed(seed, number)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(own_seed)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
            else:
                generator.seed(own_seed % _NUMPY_SEED_LIMIT)
        if self._device.type != "cpu":
            seeded = torch.Generator(self._device).manual_seed(derive_seed(seed, "device"))
            torch.get_device_module(self._device).set_rng_state(seeded.get_state(), self._device)

    @contextmanager
    def forked(self) -> Iterator[None]:
        """Restore every stream when the context ends, so that drawing inside it leaves no trace."""
        with UndoStack() as undo:
            undo.callback(self.load, self.save())
            yield
