"""Saving, loading and copying an optimizer."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn, optim

from lightning_cmi.schedules import StepDecay
from tests.helpers.optimizers import assert_same, both, langevin, noisy, observed, train, weight


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@both
@pytest.mark.parametrize(
    "level", [np.float64(0.1), StepDecay(0.1, 0.5), lambda step: 0.1 / (1 + step)]
)
def test_a_saved_state_continues_bit_for_bit(make, level):
    w = weight()
    optimizer = make([w], level, lr=np.float64(0.1))
    train(optimizer, 3)
    resumed = make([nn.Parameter(w.detach().clone())], level, lr=0.7, seed=9)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    expected = train(make([weight()], level), 6)
    assert_same([train(resumed, 3), train(optimizer, 3)], [expected, expected])


@both
def test_loading_keeps_the_live_schedule_and_not_a_copy(make):
    class Owner:
        std = 0.1

        def level(self, step):
            return self.std

    owner = Owner()
    optimizer = make([weight()], owner.level)
    optimizer.load_state_dict(optimizer.state_dict())
    updates, owner.std = observed(optimizer), 0.2
    optimizer.step()
    assert updates[0].noise_stds == [0.2]


@both
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))]
)
def test_a_copy_continues_alone(make, clone):
    optimizer = make([weight()], StepDecay(0.1, 0.5))
    train(optimizer, 2)
    updates = observed(optimizer)
    assert_same(train(clone(optimizer), 2), train(optimizer, 2))
    assert len(updates) == 2


@both
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(make):
    optimizer, other = make([weight()]), {langevin: noisy, noisy: langevin}[make]
    for state, message in [
        (optim.SGD([weight()], 0.5).state_dict(), "another optimizer"),
        (other([weight()], lr=0.5).state_dict(), "another optimizer"),
        (make([weight()], StepDecay(1, 0.5), lr=0.5).state_dict(), "same schedule"),
        ({**optimizer.state_dict(), "noise": {"version": 2}}, "version 2. Upgrade"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
    assert_same(train(optimizer, 2), train(make([weight()]), 2))
