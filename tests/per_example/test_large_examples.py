"""Examples as large as a language model's logits: no second copy of them, and few rows per pass."""

import weakref
from dataclasses import replace

import pytest
import torch

from lightning_cmi import CMIBound
from lightning_cmi._lightning.runner import LightningRunner
from lightning_cmi._measure.checks.checked_rows import RowChoice
from lightning_cmi._measure.engines import batch_rows
from lightning_cmi._measure.engines.side_pass import SidePasses
from lightning_cmi._per_example import reader
from tests.helpers import leave_one_out
from tests.helpers.checks import check, check_certificate
from tests.helpers.losses import LOSSES
from tests.helpers.models import MODELS
from tests.helpers.setups import Setup, fit
from tests.helpers.trainers import TRAINERS

pytestmark = pytest.mark.exactness
SETUPS = {
    **{name: MODELS[name] for name in ("tied", "conv", "hugging face", "indexed positions")},
    **{name: LOSSES[name] for name in ("mean over tokens", "penalty and accumulation")},
    **{name: TRAINERS[name] for name in ("bf16-mixed", "hidden")},
}


@pytest.fixture
def uncopied(monkeypatch):
    """Makes every example count as large, and lists the rows taken from uncopied gradients."""
    monkeypatch.setattr(reader, "_LARGE_GRADIENT", 1)
    monkeypatch.setattr(batch_rows, "_MAX_ELEMENTS", 1)
    taken, take = [], reader.UncopiedPiece.__getitem__

    def noted(piece, pick):
        taken.append(pick)
        return take(piece, pick)

    monkeypatch.setattr(reader.UncopiedPiece, "__getitem__", noted)
    return taken


@pytest.mark.parametrize("name", SETUPS)
def test_large_examples_are_exact(name, uncopied):
    setup = SETUPS[name]
    check(replace(setup, callback={**setup.callback, "num_pairs": 8}), may_certify=False)
    assert uncopied


@pytest.mark.parametrize("checker", [leave_one_out.check, check_certificate])
def test_they_are_exact_without_twins_too(checker, uncopied):
    checker(LOSSES["mean over tokens"])
    assert uncopied


def test_the_checks_get_one_pass_and_the_twins_come_two_by_two(uncopied, monkeypatch):
    sizes, read = [], SidePasses.read

    def noted(passes, examples, *arguments, **options):
        sizes.append(len(examples))
        return read(passes, examples, *arguments, **options)

    monkeypatch.setattr(SidePasses, "read", noted)
    setup = Setup(size=7, loader=lambda data: {"batch_size": 7}, callback={"num_pairs": 7})
    check(setup, may_certify=False)
    # The last twin is alone, so it is joined by the three rows of the full check.
    assert sizes[-5:] == [3, 2, 2, 2, 1 + 3]
    # After eight steps the check takes one row, which joins the first two twins.
    check(replace(setup, trainer={"max_epochs": 9}), may_certify=False)
    assert sizes[-4:] == [2 + 1, 2, 2, 1 + 1]


def test_twins_stay_with_checked_rows_if_there_is_any_padding():
    def needs_twins(real_lengths, twin_lengths):
        real, twins = ([torch.ones(n) for n in lengths] for lengths in (real_lengths, twin_lengths))
        return RowChoice.of(real, [0], may_be_padded=True).has_padding_with(twins)

    assert needs_twins([4, 4, 4], [4, 2])
    assert not needs_twins([4, 4, 4], [4, 4])
    assert needs_twins([4, 3, 4], [4, 4])


def test_calibration_holds_one_small_batch_at_a_time_under_accumulation(monkeypatch):
    alive, totals, sizes, run = weakref.WeakSet(), [], [], LightningRunner.loss

    class Marker:
        """Lives as long as the graph of its batch."""

    def noted(runner, micro, batch):
        loss = run(runner, micro, batch)
        alive.add(marker := Marker())
        marker.size = len(batch[0])
        loss.grad_fn.metadata["marker"] = marker
        sizes.append(marker.size)
        totals.append(sum(each.size for each in alive))
        return loss

    monkeypatch.setattr(LightningRunner, "loss", noted)
    setup = Setup(size=40, loader=lambda data: {"batch_size": 2})
    fit(setup, CMIBound(num_pairs=8), accumulate_grad_batches=20, max_epochs=1)
    # The pool has 22 examples. A mean shows already in two copies of three of them.
    assert max(sizes) == 6
    assert max(totals) <= 6 + 2
