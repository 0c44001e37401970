import pytest
import torch
from torch import nn

from lightning_cmi import replace_batch_norm


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (16, 2), (32, 4), (50, 5), (2048, 32)])
def test_each_example_is_normalised_alone_and_keeps_its_signal(channels, groups):
    old = nn.BatchNorm1d(channels, eps=0.01)
    nn.init.normal_(old.weight)
    net, inputs = replace_batch_norm(nn.Sequential(nn.Sequential(old))), torch.randn(4, channels)
    grouped = inputs.view(4, groups, -1)
    variance = grouped.var(2, correction=0, keepdim=True)
    normalised = (grouped - grouped.mean(2, keepdim=True)) / (variance + 0.01).sqrt()
    torch.testing.assert_close(net(inputs), normalised.flatten(1) * old.weight)
    assert not list(net.buffers())


def test_a_layer_of_another_class_changes_nothing():
    net = nn.Sequential(nn.BatchNorm2d(8), type("WithActivation", (nn.BatchNorm2d,), {})(8))
    with pytest.raises(ValueError, match="`1` is a WithActivation"):
        replace_batch_norm(net)
    assert type(net[0]) is nn.BatchNorm2d
