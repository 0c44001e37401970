"""Only our own exceptions send a step to replay. Any other error surfaces as what it is."""

import pytest
import torch
from torch import nn

from lightning_cmi import CMIBound
from lightning_cmi._measure.engines import draws
from lightning_cmi._per_example import blocks, graph, reader
from tests.helpers.setups import Setup, cross_entropies, fit, mlp


@pytest.mark.parametrize("kind", [RuntimeError, TypeError, KeyError])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (blocks.Outer, "project"),
        (reader.RowReader, "_cut"),
        (graph.Site, "builder"),
        (draws.BatchDraws, "take"),
    ],
)
def test_a_fault_of_ours_surfaces(owner, name, kind, monkeypatch):
    def broken(*arguments):
        raise kind("planted")

    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(kind, match="planted"):
        fit(Setup(lambda: mlp(nn.Dropout())), CMIBound())


@pytest.mark.parametrize("kind", [OSError, torch.OutOfMemoryError])
def test_an_error_that_is_not_about_the_batch_surfaces(kind):
    def losses(net, batch):
        if len(batch[0]) == 3:
            raise kind("planted")
        return cross_entropies(net, batch)

    with pytest.raises(kind, match="planted"):
        fit(Setup(losses=losses), CMIBound())
