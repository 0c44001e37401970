"""The device on which the set-ups and the oracle run.

`pytest --device NAME` runs the tests that are marked ``exactness`` on that device, in float32.
"""

from contextlib import ExitStack
from dataclasses import replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

#: The value of `--device`, which conftest.py sets.
#: None runs the whole suite on the CPU, mostly in float64.
chosen = None


#: The error that float32 is allowed. CUDA rounds the products of its convolutions to ten bits.
_FLOAT32_TOLERANCE = 2e-3
_CUDA_TOLERANCE = 2e-2


def name():
    """The chosen device's type, as torch and Lightning spell it."""
    return chosen or "cpu"


def moved(setup):
    """The set-up, changed to train on the chosen device in float32."""
    if chosen is None:
        return setup
    precision = setup.trainer.get("precision", "64-true").replace("64", "32")
    trainer = {**setup.trainer, "precision": precision, "accelerator": chosen, "devices": 1}
    tolerance = _CUDA_TOLERANCE if chosen == "cuda" else _FLOAT32_TOLERANCE
    return replace(setup, trainer=trainer, tolerance=max(setup.tolerance, tolerance))


def context():
    """A context for a loss, in which new tensors are made on the chosen device.

    Attention uses its plain kernel there. A fused one hides its dropout masks, and the oracle needs
    the twin to get the member's.
    """
    stack = ExitStack()
    if name() != "cpu":
        stack.enter_context(torch.device(chosen))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    return stack


def random_state():
    """A list of the CPU's random state and, if another device is chosen, that device's."""
    states = [torch.get_rng_state()]
    if name() != "cpu":
        states.append(torch.get_device_module(chosen).get_rng_state())
    return states


def set_random_state(states):
    """Put back what `random_state` gave."""
    cpu_state, *device_states = states
    torch.set_rng_state(cpu_state)
    for state in device_states:
        torch.get_device_module(chosen).set_rng_state(state)
