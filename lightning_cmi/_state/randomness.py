"""The random streams that training may draw from."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lightning_cmi._base.seeds import derive_seed

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CPU = torch.device("cpu")


def get_state(generator: Any) -> Any:
    """The state of one generator, free of tensors, so that it leaves a loader's worker cheaply."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    """Undo whatever was drawn since ``get_state``."""
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


class Streams:
    """The global streams of torch, NumPy and Python, one accelerator's, and some generators that the user owns."""

    def __init__(self, generators: Sequence[Any] = (), device: torch.device = _CPU) -> None:
        self._own = list(generators)
        self._device = device

    def _generators(self) -> list[Any]:
        return [torch.default_generator, np.random, random, *self._own]

    def save(self) -> list[Any]:
        """Where every stream stands."""
        states = [get_state(generator) for generator in self._generators()]
        if self._device.type != "cpu":
            states.append(torch.get_device_module(self._device).get_rng_state(self._device))
        return states

    def load(self, states: list[Any]) -> None:
        """Put every stream back where ``save`` found it."""
        for generator, state in zip(self._generators(), states, strict=False):
            if state is not None:
                set_state(generator, state)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(states[-1], self._device)

    def seed(self, seed: int) -> None:
        """Start the host's streams afresh, each from a seed of its own."""
        for number, generator in enumerate(self._generators()):
            own = derive_seed(seed, number)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                generator.seed(own % 2**32)

    @contextmanager
    def forked(self) -> Iterator[None]:
        """Whatever is drawn inside leaves no trace."""
        states = self.save()
        try:
            yield
        finally:
            self.load(states)
