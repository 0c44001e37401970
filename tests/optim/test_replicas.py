"""All processes of a data-parallel run must draw the same noise."""

from unittest import mock

import torch

from lightning_cmi import LangevinDynamics, NoisyOptimizer, UnsupportedSetupError
from tests.helpers.processes import in_two_processes


def unlike_gpu(rank):
    """On the second process, a large draw has the same values, but the last two change places."""
    real = torch.randn

    def randn(shape, **options):
        draw = real(shape, **options)
        if rank == 1 and draw.numel() > 100:
            draw[-2:] = draw[-2:].flip(0)
        return draw

    return mock.patch("torch.randn", randn)


def outcome(optimizer):
    weight = optimizer.param_groups[0]["params"][0]
    before = weight.detach().clone()
    try:
        optimizer.step()
    except UnsupportedSetupError as error:
        return (
            "refused"
            if "same model of device" in str(error) and torch.equal(weight, before)
            else str(error)
        )
    return "stepped"


def outcomes(rank):
    def weights(*sizes):
        return [torch.zeros(size, requires_grad=True) for size in sizes]

    found = {}
    alike = LangevinDynamics(weights(3, 200), 0.1, beta=1, seed=rank)
    found["alike"] = outcome(alike)
    with unlike_gpu(rank):
        found["first step"] = outcome(LangevinDynamics(weights(3, 200), 0.1, beta=1))
        found["Adam"] = outcome(
            NoisyOptimizer(weights(3, 200), torch.optim.Adam, gradient_noise=0.1)
        )
        found["later steps are not compared"] = outcome(alike)
        alike.load_state_dict(alike.state_dict())
        found["resumed"] = outcome(alike)
        growing = LangevinDynamics(weights(3), 0.1, beta=1)
        found["small"] = outcome(growing)
        growing.add_param_group({"params": weights(200)})
        found["unfrozen"] = outcome(growing)
        found["shards"] = outcome(LangevinDynamics(weights(200 + rank), 0.1, beta=1))
    return found


def test_other_noise_is_refused_on_every_process(tmp_path):
    expected = dict.fromkeys(
        ["alike", "later steps are not compared", "small", "shards"], "stepped"
    )
    expected |= dict.fromkeys(["first step", "Adam", "resumed", "unfrozen"], "refused")
    assert in_two_processes(outcomes, tmp_path) == [expected, expected]
