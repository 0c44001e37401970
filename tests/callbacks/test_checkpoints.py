"""Resuming continues every sum and the noise, or is refused."""

import copy
import os
import pickle
import signal
from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_cmi import CMIBound, GradientDispersion, UnsupportedSetupError
from tests.helpers.checks import compare
from tests.helpers.processes import running
from tests.helpers.recording import record
from tests.helpers.setups import Module, Setup, fit, vectors
from tests.helpers.trainers import FULL_BATCH, HIDDEN, noisy_adam, staircases


def saved(setup, callback, path, **options):
    fit(setup, callback, **options).save_checkpoint(path / "saved.ckpt")
    return path / "saved.ckpt"


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("make", [CMIBound, GradientDispersion])
@pytest.mark.parametrize("setup", [FULL_BATCH, replace(FULL_BATCH, optimizer=noisy_adam)])
def test_full_batch_resume_is_bit_identical(setup, make, tmp_path):
    whole, resumed = make(), make()
    expected = fit(setup, whole, max_epochs=7).lightning_module.state_dict()
    path = saved(setup, make(), tmp_path, max_epochs=3)
    assert_same(
        fit(setup, resumed, ckpt_path=path, max_epochs=7).lightning_module.state_dict(), expected
    )
    assert_same(resumed.state_dict()["sums"], whole.state_dict()["sums"])
    assert_same(resumed.compute(), whole.compute())


@pytest.mark.parametrize("workers", [0, 1])
def test_hidden_batches_resume_without_reusing_a_draw(workers, tmp_path):
    setup = replace(
        HIDDEN,
        net=FULL_BATCH.net,
        loader=lambda data: {**HIDDEN.loader(data), "num_workers": workers},
    )
    whole, resumed = CMIBound(hide_batches=True), CMIBound(hide_batches=True)
    fit(setup, whole, max_epochs=3)
    path = saved(setup, CMIBound(hide_batches=True), tmp_path, max_epochs=2)

    loader = setup.loader

    def at_third_epoch(data):
        options = loader(data)
        options["batch_sampler"].set_epoch(2)
        return options

    # Lightning 2.5.0 starts the workers again after it has set the epoch, so it repeats no draw.
    if workers and not pl.__version__.startswith("2.5.0"):
        with pytest.raises(UnsupportedSetupError, match=r"draw 0 again.*set_epoch\(2\)"):
            fit(setup, CMIBound(hide_batches=True), ckpt_path=path, max_epochs=3)
        setup = replace(setup, loader=at_third_epoch)
    fit(setup, resumed, ckpt_path=path, max_epochs=3)
    assert_same(resumed.pairs(), whole.pairs())


def test_resume_in_the_middle_of_an_epoch(tmp_path):
    setup, resumed = Setup(size=22), CMIBound(num_pairs=6)
    checkpoint = ModelCheckpoint(tmp_path, "middle", every_n_train_steps=7)
    fit(
        setup, CMIBound(num_pairs=6), callbacks=[checkpoint], enable_checkpointing=True, max_steps=7
    )
    with pytest.warns(UserWarning, match="callbacks used to create the checkpoint"):
        expected = fit(
            setup, None, ckpt_path=tmp_path / "middle.ckpt", max_epochs=3
        ).lightning_module.state_dict()
        trainer = fit(setup, resumed, ckpt_path=tmp_path / "middle.ckpt", max_epochs=3)
        recording, _ = record(setup, max_steps=7)
        record(setup, recording, ckpt_path=tmp_path / "middle.ckpt", max_epochs=3)
    assert_same(trainer.lightning_module.state_dict(), expected)
    assert (
        compare(setup, resumed, recording) > 0 and len(recording.steps) == trainer.global_step > 7
    )


class Kill(pl.Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


def fit_until_killed(folder):
    checkpoint = ModelCheckpoint(
        folder, "killed", every_n_train_steps=2, enable_version_counter=False
    )
    fit(
        FULL_BATCH,
        CMIBound(),
        callbacks=[Kill(), checkpoint],
        enable_checkpointing=True,
        max_epochs=8,
    )


def test_a_killed_run_resumes_with_the_right_sums(tmp_path):
    with running(fit_until_killed, tmp_path) as child:
        child.join(300)
        assert child.exitcode == -signal.SIGKILL
    whole, resumed = CMIBound(), CMIBound()
    fit(FULL_BATCH, whole, max_epochs=8)
    with pytest.warns(UserWarning, match="callbacks used to create the checkpoint"):
        fit(FULL_BATCH, resumed, ckpt_path=tmp_path / "killed.ckpt", max_epochs=8)
    assert_same(resumed.state_dict()["sums"], whole.state_dict()["sums"])


def test_the_users_checkpoint_loads_as_weights_only(tmp_path):
    path = saved(
        replace(HIDDEN, optimizer=staircases),
        CMIBound(hide_batches=True),
        tmp_path,
        callbacks=[GradientDispersion()],
    )
    assert set(torch.load(path, weights_only=True)["callbacks"]) == {
        "CMIBound",
        "GradientDispersion",
    }
    assert Module.load_from_checkpoint(path, setup=HIDDEN).net[0].weight.shape == (6, 4)


def test_resume_without_our_state_is_refused(tmp_path):
    path, used = saved(Setup(), None, tmp_path), CMIBound()
    fit(Setup(), used)
    for callback in (CMIBound(), used):
        with pytest.raises(UnsupportedSetupError, match="holds no CMIBound state"):
            fit(Setup(), callback, ckpt_path=path, max_epochs=3)


@pytest.mark.parametrize(
    ("message", "options", "setup", "seed"),
    [
        ("other pairs", {"num_pairs": 3}, Setup(), 0),
        ("other pairs", {"seed": 9}, Setup(), 0),
        ("other `decision`", {"decision": "erf"}, Setup(), 0),
        ("other training data", {}, Setup(size=13), 0),
        ("other training data", {}, Setup(), 1),
        ("other held-out data", {"twins": vectors(8)}, Setup(), 0),
    ],
)
def test_resume_with_other_pairs_or_data_is_refused(message, options, setup, seed, tmp_path):
    path = saved(Setup(), CMIBound(), tmp_path)
    with pytest.raises(UnsupportedSetupError, match=message):
        fit(setup, CMIBound(**options), seed, ckpt_path=path, max_epochs=3)


def test_a_used_callback_refuses_a_new_model_and_keeps_its_sums():
    callback = CMIBound()
    fit(Setup(), callback)
    before = callback.pairs()
    with pytest.raises(UnsupportedSetupError, match="Use a new CMIBound"):
        fit(Setup(), callback)
    assert_same(callback.pairs(), before)


def test_fitting_the_same_trainer_again():
    setup, callback = Setup(), CMIBound()
    module, train, held_out = setup.build()
    trainer = setup.make_trainer([callback])
    for trainer.fit_loop.max_epochs in (1, 3):
        trainer.fit(module, setup.make_loader(train), DataLoader(held_out))
    assert callback.state_dict()["run"]["updates"] == trainer.global_step == 9


def test_the_callback_can_be_copied_and_pickled():
    callback = CMIBound()
    fit(Setup(), callback)
    for clone in (copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))):
        assert_same(clone.compute(), callback.compute())


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match=r"format version 99\. Upgrade"):
        CMIBound().load_state_dict({"version": 99, "sums": {}})
