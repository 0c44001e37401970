"""The callbacks beside the user's code.

That is subclasses, reused metrics, layers with modes, and averaged weights.
"""

from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from lightning_cmi import AssumptionWarning, CMIBound, LeaveOneOutBound, UnsupportedSetupError
from tests.helpers.leave_one_out import bounded_loss
from tests.helpers.own_metrics import Divergence
from tests.helpers.recording import footprint
from tests.helpers.setups import Module, Setup, fit, mlp


class WithHistory(CMIBound):
    """As it could be written against the first release, which had no `metrics`."""

    def __init__(self):
        super().__init__(seed=0)
        self.metrics = []

    def on_train_epoch_end(self, trainer, module):
        super().on_train_epoch_end(trainer, module)
        self.metrics.append(self.compute()["bound/tv"].item())


class WithOwnState(CMIBound):
    def state_dict(self):
        return {"base": super().state_dict(), "note": "mine"}

    def load_state_dict(self, state):
        super().load_state_dict(state["base"])


def test_a_subclass_may_have_an_attribute_called_metrics():
    trainer = fit(Setup(), callback := WithHistory())
    assert (
        len(callback.metrics) == 2 and callback.metrics[-1] == trainer.callback_metrics["bound/tv"]
    )
    with pytest.raises(AttributeError, match="cannot be replaced"):
        CMIBound().metrics = {}


def test_a_subclass_may_wrap_the_state(tmp_path):
    fit(Setup(), WithOwnState(), max_epochs=1).save_checkpoint(tmp_path / "saved.ckpt")
    fit(Setup(), resumed := WithOwnState(), ckpt_path=tmp_path / "saved.ckpt")
    assert resumed.state_dict()["base"]["run"]["updates"] == 6


def test_a_metric_from_an_earlier_run_is_refused():
    metrics = {"bound/mine": Divergence(4)}
    first, second = (CMIBound(num_pairs=4, metrics=metrics) for _ in range(2))
    fit(Setup(), first)
    with pytest.raises(UnsupportedSetupError, match="`bound/mine` has been updated before"):
        fit(Setup(), second, seed=1)
    assert metrics["bound/mine"].steps == 6


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_metric_that_lightning_resets_gets_a_warning(epochs):
    mine = Divergence(4)

    class LogsIt(Module):
        def on_fit_start(self):
            self.mine = mine

        def on_train_epoch_end(self):
            self.log("mine", self.mine)

    with pytest.warns(UserWarning) as caught:  # torchmetrics has a warning of its own
        fit(
            Setup(module=LogsIt),
            CMIBound(num_pairs=4, metrics={"bound/mine": mine}),
            max_epochs=epochs,
        )
    assert sum("`bound/mine` has been reset" in str(warning.message) for warning in caught) == 1


def test_the_collection_cannot_be_reset():
    trainer = fit(Setup(), callback := CMIBound())
    with pytest.raises(TypeError, match="whole run"):
        callback.metrics.reset()
    assert callback.compute() == trainer.callback_metrics


class Merging(nn.Linear):
    """Adds its adapter to its frozen weight in eval mode, as loralib's layers do."""

    def __init__(self):
        super().__init__(6, 6)
        self.weight.requires_grad, self.adapter, self.merged = (
            False,
            nn.Parameter(torch.zeros(6, 6)),
            False,
        )

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += self.adapter.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.T)


class Freezing(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)

    def train(self, mode=True):
        return super().train(mode).requires_grad_(mode)


@pytest.mark.parametrize("layer", [Merging, Freezing])
def test_what_eval_mode_does_to_parameters_is_undone(layer):
    setup = Setup(lambda: mlp(layer()), trainer={"limit_val_batches": 0})
    found, expected = (
        footprint(fit(setup, x))["state"] for x in (LeaveOneOutBound(loss=bounded_loss), None)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("order", [1, -1])
def test_a_late_refusal_by_one_of_two_callbacks_saves_the_training(order, tmp_path):
    def loss(module, batch):
        return bounded_loss(module, batch) + 2 * (module.global_step > 1)

    trainer = Setup().make_trainer(
        [CMIBound(), LeaveOneOutBound(loss=loss)][::order], default_root_dir=tmp_path
    )
    module, train, held_out = Setup().build()
    with pytest.raises(UnsupportedSetupError, match=r"(?s)must lie in.*not lost"):
        trainer.fit(module, *map(Setup().make_loader, (train, held_out)))
    assert (tmp_path / "stopped-step=6.ckpt").exists() and "training_step" not in vars(
        trainer.strategy
    )


def test_a_nan_in_the_validation_set_leaves_the_bound_alone():
    fit(setup := Setup(), clean := LeaveOneOutBound(loss=bounded_loss))
    module, train, held_out = setup.build()
    held_out.tensors[0][0] = torch.nan
    trainer = setup.make_trainer([callback := LeaveOneOutBound(loss=bounded_loss)])
    trainer.fit(module, *map(setup.make_loader, (train, held_out)))
    assert callback.compute() == {
        key: x for key, x in clean.compute().items() if key != "risk/held_out"
    }


def test_averaged_weights_get_a_warning():
    setup = replace(
        Setup(), trainer={"callbacks": lambda: [pl.callbacks.StochasticWeightAveraging(0.1, 1)]}
    )
    with pytest.warns(AssumptionWarning, match="StochasticWeightAveraging.*average"):
        module, train, _ = setup.build()
        callback = LeaveOneOutBound(loss=bounded_loss)
        setup.make_trainer([callback]).fit(module, setup.make_loader(train))
    members = callback.members()
    inputs, labels = train[members["member"]]
    at_the_average = bounded_loss(module.eval(), (inputs.double(), labels))
    torch.testing.assert_close(members["loss"], at_the_average.detach().double())
