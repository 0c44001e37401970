"""What the package assumes of Opacus, its private parts included."""

from contextlib import contextmanager

import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer

from lightning_cmi._base.ranks import Ranks
from lightning_cmi._measure.engines.opacus import OpacusRows
from lightning_cmi._optim.opacus import PrivateOptimizer
from tests.helpers.private import USUAL_WARNINGS, mlp

pytestmark = pytest.mark.filterwarnings(*USUAL_WARNINGS)


@contextmanager
def observed(noise_multiplier):
    net, updates = GradSampleModule(mlp()), []
    settings = {
        "noise_multiplier": noise_multiplier,
        "max_grad_norm": 2.0,
        "expected_batch_size": 1000,
    }
    optimizer = DPOptimizer(
        torch.optim.SGD(net.parameters(), 0.1), **settings, generator=torch.manual_seed(3)
    )
    handle = PrivateOptimizer(optimizer, Ranks(1)).register_observer(updates.append)
    yield net, optimizer, updates
    handle.remove()
    assert "add_noise" not in vars(optimizer)


@pytest.mark.parametrize(("noise_multiplier", "tolerance"), [(1.0, 1e-4), (0.01, 1e-2)])
def test_the_noise_is_recovered_in_float32_beside_a_large_sum(noise_multiplier, tolerance):
    """A thousand equal examples give the largest sum that there can be."""
    with observed(noise_multiplier) as (net, optimizer, updates):
        (10 * net(torch.ones(1000, 4))[:, 0]).mean().backward()
        torch.manual_seed(3)
        optimizer.step()
    (update,) = updates
    torch.manual_seed(3)
    torch.testing.assert_close(
        update.noise, [-torch.randn_like(p) for p in update.params], rtol=0, atol=tolerance
    )
    assert torch.cat([x.flatten() for x in update.clipped_sum]).norm() == pytest.approx(
        2000, rel=1e-4
    )
    assert update.noise_stds == [2 * noise_multiplier] * 4


def test_a_skipped_step_draws_no_noise_and_is_remembered():
    with observed(1.0) as (net, optimizer, updates):
        optimizer.signal_skip_step()
        net(torch.ones(2, 4)).mean().backward()
        optimizer.step()
    assert not updates and optimizer._is_last_step_skipped


def test_the_hooks_keep_on_a_parameter_only_what_a_side_pass_clears():
    net = GradSampleModule(mlp())
    assert "autograd_grad_sample_hooks" in vars(net._module)
    net(torch.ones(2, 4)).mean().backward()
    param = next(net.parameters())
    real = param.grad_sample
    with OpacusRows(None, None, None).protected(list(net.parameters())):
        assert param.grad_sample is None
        net(torch.ones(3, 4))
        assert vars(param) == {"grad_sample": None, "_forward_counter": 1}
    assert param.grad_sample is real and param._forward_counter == 0
