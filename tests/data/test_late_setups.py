"""A loader that starts before the callback's ``setup``, and an optimizer that is made mid-fit."""

from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch

from lightning_cmi import CMIBound, UnsupportedSetupError
from tests.helpers.checks import compare
from tests.helpers.recording import footprint, record
from tests.helpers.setups import Setup, langevin


def run(setup, callback, others):
    """The other callbacks come first."""
    module, train, held_out = setup.build()
    trainer = setup.make_trainer([*others, callback])
    trainer.fit(module, setup.make_loader(train), setup.make_loader(held_out, shuffle=False))
    return trainer


def counting(hook):
    return pl.callbacks.LambdaCallback(
        **{hook: lambda trainer, *_, **__: trainer.estimated_stepping_batches}
    )


class ShufflesAtOnce:
    """Draws its order when the iterator is made, and not at the first batch."""

    def __len__(self):
        return 3

    def __iter__(self):
        return iter(torch.randperm(12).split(4))


@pytest.mark.parametrize(
    "options", [{"batch_size": 5, "shuffle": True}, {"batch_sampler": ShufflesAtOnce()}]
)
def test_a_loader_that_started_early_is_exact_and_untouched(options):
    setup = Setup(loader=lambda data: options)
    module, train, held_out = setup.build()
    trainer = setup.make_trainer([counting("setup"), callback := CMIBound(held_out, num_pairs=3)])
    trainer.fit(module, setup.make_loader(train))
    recording, expected = record(replace(setup, trainer={"callbacks": lambda: [counting("setup")]}))
    torch.testing.assert_close(footprint(trainer), expected, rtol=0, atol=0)
    assert compare(setup, callback, recording) > 0


def test_workers_that_started_early_are_refused_and_the_remedy_is_exact():
    setup = Setup(
        loader=lambda data: {"batch_size": 5, "num_workers": 1}, trainer={"max_epochs": 1}
    )
    with pytest.raises(UnsupportedSetupError, match=r"estimated_stepping_batches.*`on_fit_start`"):
        run(setup, CMIBound(), [counting("setup")])
    run(setup, callback := CMIBound(num_pairs=3), [counting("on_fit_start")])
    advised = replace(
        setup, trainer={**setup.trainer, "callbacks": lambda: [counting("on_fit_start")]}
    )
    assert compare(setup, callback, record(advised)[0]) > 0


def replacing(hook, step, make):
    def call(trainer, module, *_):
        if trainer.global_step == step:
            trainer.optimizers = [make(module.net)]

    return pl.callbacks.LambdaCallback(**{hook: call})


@pytest.mark.parametrize("make", [langevin, lambda net: torch.optim.SGD(net.parameters(), 0.1)])
@pytest.mark.parametrize(
    ("hook", "step"),
    [("on_train_start", 0), ("on_train_epoch_start", 3), ("on_train_batch_start", 4)],
)
def test_a_replaced_optimizer_is_refused_before_its_first_update(hook, step, make):
    module, train, held_out = Setup().build()
    trainer = Setup().make_trainer([callback := CMIBound(held_out), replacing(hook, step, make)])
    with pytest.raises(UnsupportedSetupError, match=r"optimizer has been replaced.*make_private"):
        trainer.fit(module, Setup().make_loader(train))
    assert trainer.global_step == callback.state_dict()["run"]["updates"] == step


def test_changing_the_optimizer_between_two_fits_is_exact():
    setup, callback = Setup(), CMIBound(num_pairs=3)
    module, train, held_out = setup.build()
    validation = torch.utils.data.DataLoader(held_out, 4)
    optimizers = []
    for _ in range(2):
        trainer = setup.make_trainer([callback], max_epochs=1)
        trainer.fit(module, setup.make_loader(train), validation)
        optimizers += trainer.optimizers
    assert optimizers[0] is not optimizers[1]
    assert compare(setup, callback, record(setup, fits=2, max_epochs=1)[0]) > 0
