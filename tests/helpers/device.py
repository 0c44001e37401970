"""`pytest --device NAME` runs the tests that are marked ``exactness`` on that device, in float32."""

from contextlib import ExitStack
from dataclasses import replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

#: None runs the whole suite on the CPU, mostly in float64.
chosen = None


def name():
    return chosen or "cpu"


def moved(setup):
    """The set-up on the chosen device. CUDA rounds the products of its convolutions to ten bits."""
    if chosen is None:
        return setup
    precision = setup.trainer.get("precision", "64-true").replace("64", "32")
    trainer = {**setup.trainer, "precision": precision, "accelerator": chosen, "devices": 1}
    return replace(
        setup, trainer=trainer, tolerance=max(setup.tolerance, 2e-2 if chosen == "cuda" else 2e-3)
    )


def context():
    """Tensors are made on the device. Attention keeps its masks in sight, since the oracle needs the twin's."""
    stack = ExitStack()
    if name() != "cpu":
        stack.enter_context(torch.device(chosen))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    return stack


def random_state():
    return [
        torch.get_rng_state(),
        *([torch.get_device_module(chosen).get_rng_state()] if name() != "cpu" else []),
    ]


def set_random_state(state):
    torch.set_rng_state(state[0])
    if state[1:]:
        torch.get_device_module(chosen).set_rng_state(state[1])
