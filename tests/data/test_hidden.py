"""Hidden batches when the data is edited, and when a run is resumed."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Subset

from lightning_cmi import CMIBound, PoissonSampler, UnsupportedSetupError
from lightning_cmi._data.kept import KeptBatch
from tests.helpers.leave_one_out import LeftOutOracle, watcher
from tests.helpers.oracle import Oracle
from tests.helpers.recording import record
from tests.helpers.setups import fit, mlp, vectors
from tests.helpers.trainers import HIDDEN

RATE = 0.55
EDITED = list(range(0, 30, 4))


def in_place(data):
    data.tensors[1][EDITED] = (data.tensors[1][EDITED] + 1) % 3


def through_numpy(data):
    """It moves no version counter."""
    data.tensors[0].numpy()[EDITED] *= -1


def new_tensors(data):
    data.tensors = data.tensors[0], data.tensors[1].flip(0)


def new_indices(data):
    data.indices = data.indices[::-1]


def new_items(data):
    for index in EDITED:
        data[index] = data[index][0], (data[index][1] + 1) % 3


def items_in_place(data):
    for index in EDITED:
        data[index][0].data.neg_()


TENSOR_EDITS = {
    in_place: vectors,
    through_numpy: vectors,
    new_tensors: vectors,
    new_indices: lambda count: Subset(vectors(count), list(range(count))),
}


def editing(edit, hook="on_train_batch_end", step=3):
    def call(trainer, *_):
        data = trainer.train_dataloader.dataset
        if trainer.global_step == step:
            edit(getattr(data, "data", data))  # the recording wraps the dataset

    return pl.callbacks.LambdaCallback(**{hook: call})


def edited_by(edit):
    return {**HIDDEN.trainer, "callbacks": lambda: [editing(edit)]}


def assert_exact(setup, callback, recording, edit=None, step=3):
    """The oracle's steps after ``step`` get the edited data."""
    before, after = Oracle(setup, recording.steps[:step]), Oracle(setup, recording.steps[step:])
    if edit:
        edit(after.train)
    found = callback.pairs()
    pairs = list(zip(found["member"].tolist(), found["twin"].tolist(), strict=True))
    expected = [before.hidden_llr(*pair, RATE) + after.hidden_llr(*pair, RATE) for pair in pairs]
    assert set(found["member"].tolist()) & set(EDITED)
    assert found["llr"].tolist() == pytest.approx(expected, abs=1e-7)


def hiding():
    return CMIBound(hide_batches=True, num_pairs=5, seed=1)


@pytest.mark.parametrize("edit", TENSOR_EDITS)
def test_an_edit_of_tensors_counts_from_the_next_step(edit):
    setup = replace(HIDDEN, data=TENSOR_EDITS[edit])
    with mock.patch.object(
        KeptBatch, "stacked", autospec=True, side_effect=KeptBatch.stacked
    ) as stacked:
        fit(setup, callback := hiding(), callbacks=[editing(edit)])
    assert stacked.call_count >= 6
    assert_exact(setup, callback, record(replace(setup, trainer=edited_by(edit)))[0], edit)


@pytest.mark.parametrize("edit", [new_items, items_in_place])
def test_an_edit_of_a_list_counts_from_the_next_step(edit):
    setup = replace(HIDDEN, data=lambda count: list(vectors(count)))
    fit(setup, callback := watcher(setup, num_members=8), callbacks=[editing(edit)])
    steps, members = record(replace(setup, trainer=edited_by(edit)))[0].steps, callback.members()
    oracles = LeftOutOracle(setup, steps[:3]), LeftOutOracle(setup, steps[3:])
    edit(oracles[1].train)
    expected = [
        sum(x for oracle in oracles for x, _ in oracle.path(int(i), RATE))
        for i in members["member"]
    ]
    assert set(members["member"].tolist()) & set(EDITED)
    assert members["llr"].tolist() == pytest.approx(expected, abs=1e-7)


def with_workers(hook, step, **options):
    return replace(
        HIDDEN,
        loader=lambda data: {**HIDDEN.loader(data), "num_workers": 1, **options},
        trainer={"callbacks": lambda: [editing(in_place, hook, step)], "max_epochs": 2},
    )


def test_an_edit_that_workers_have_not_seen_is_refused_and_one_between_epochs_is_exact():
    for unseen in (
        with_workers("on_train_batch_end", 1),
        with_workers("on_train_epoch_end", 2, persistent_workers=True),
    ):
        with pytest.raises(
            UnsupportedSetupError, match=r"workers took their copies.*on_train_epoch_end"
        ):
            fit(unseen, hiding())
    advised = with_workers("on_train_epoch_end", 2)
    fit(advised, callback := hiding())
    assert_exact(advised, callback, record(advised)[0], in_place, step=2)


def sampled(seed=5, epoch=0, **options):
    def loader(data):
        sampler = PoissonSampler(len(data), RATE, seed=seed)
        sampler.set_epoch(epoch)
        return {"batch_sampler": sampler, **options}

    return replace(HIDDEN, net=lambda: mlp().double(), loader=loader)


def saved_after(steps, path, callback, setup):
    def save(trainer, *_):
        if trainer.global_step == steps:
            trainer.save_checkpoint(path)

    fit(
        setup,
        callback,
        callbacks=[pl.callbacks.LambdaCallback(on_train_batch_end=save)],
        max_steps=steps,
    )
    return path


@pytest.mark.filterwarnings(
    "ignore:You're resuming from a checkpoint", "ignore:Be aware that when using"
)
def test_a_draw_that_comes_again_is_refused_and_both_remedies_are_exact(tmp_path):
    path = saved_after(3, tmp_path / "saved.ckpt", hiding(), sampled())
    with pytest.raises(UnsupportedSetupError, match=r"draw 2 again.*another `seed`") as caught:
        fit(sampled(), refused := hiding(), ckpt_path=path)
    assert refused.state_dict()["run"]["updates"] == 3
    epoch = int(re.search(r"set_epoch\((\d+)\)", str(caught.value))[1])
    for advised in (sampled(seed=6), sampled(epoch=epoch)):
        trainer = fit(advised, callback := hiding(), ckpt_path=path)
        recording, _ = record(sampled(), max_steps=3)
        _, plain = record(advised, recording, ckpt_path=path)
        torch.testing.assert_close(
            trainer.lightning_module.state_dict(), plain["state"], rtol=0, atol=0
        )
        assert_exact(advised, callback, recording)


def test_a_second_fit_with_a_new_sampler_of_the_same_seed_is_refused():
    module, train, _ = HIDDEN.build()
    callback = watcher(HIDDEN)
    HIDDEN.make_trainer([callback], max_epochs=1).fit(module, HIDDEN.make_loader(train))
    with pytest.raises(UnsupportedSetupError, match="draw 0 again"):
        HIDDEN.make_trainer([callback], max_epochs=1).fit(module, HIDDEN.make_loader(train))


def test_a_reloaded_sampler_that_goes_back_is_refused():
    class Reloads(pl.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(train, **sampled(epoch=1).loader(train))

    module, train, _ = HIDDEN.build()
    trainer = HIDDEN.make_trainer([watcher(HIDDEN)], reload_dataloaders_every_n_epochs=1)
    with pytest.raises(UnsupportedSetupError, match="draw 2 again"):
        trainer.fit(module, Reloads())
    assert trainer.global_step == 2
