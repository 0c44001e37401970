"""Under Opacus: collators that reorder rows, dropout with hidden batches, and blind checks."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from lightning_cmi import AssumptionWarning, CMIBound, LeaveOneOutBound, UnsupportedSetupError
from lightning_cmi._data.row_order import row_order
from lightning_cmi._measure.checks import ledger
from lightning_cmi._measure.engines.opacus import OpacusPasses
from tests.helpers import private
from tests.helpers.fold_checks import compare_private, private_watcher
from tests.helpers.private import USUAL_WARNINGS, Oracle, Private, Recording, compare, mlp

pytestmark = pytest.mark.filterwarnings(*USUAL_WARNINGS)
NOT_OWN = "does not clip each example's own gradient"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    """A run that is refused late leaves a checkpoint."""
    monkeypatch.chdir(tmp_path)


def by_input(examples):
    return default_collate(sorted(examples, key=lambda example: float(example[0][0])))


def shuffling(examples):
    return default_collate(random.sample(examples, len(examples)))


def by_label_after_stacking(examples):
    batch = default_collate(examples)
    return [column[batch[1].argsort()] for column in batch]


def collating(collate, **options):
    return Private(
        loader=lambda data: {"batch_size": 4, "collate_fn": collate},
        **{"poisson": False, **options},
    )


def with_dropout():
    return mlp(nn.Dropout())


REORDERED = {
    "sorted": collating(by_input),
    "shuffled": collating(shuffling),
    "after stacking": collating(by_label_after_stacking),
    "dropout": collating(by_input, net=with_dropout),
    "accumulation": collating(by_input, net=with_dropout, trainer={"accumulate_grad_batches": 2}),
    "hidden": collating(by_input, poisson=True),
}


def errors(module, batch):
    return (module(batch[0]).argmax(1) != batch[1]).double()


def assert_exact(case, rate=None, *, certify=True):
    """All callbacks. The oracle takes the examples in the order of the real batch."""
    hidden = {"hide_batches": rate is not None, "seed": 0}
    pairs, left_out = (
        CMIBound(num_pairs=4, **hidden),
        LeaveOneOutBound(num_members=4, loss=errors, **hidden),
    )
    certificates = [private_watcher()] if certify else []
    case.fit(pairs, left_out, *certificates, recording := Recording())
    for certificate in certificates:
        compare_private(case, certificate, recording)
    compare(case, pairs, recording, rate)
    oracle, members = Oracle(case, recording), left_out.members()
    expected = [
        oracle.hidden(rate, x) if rate else oracle.known(x)[0] for x in members["member"].tolist()
    ]
    assert members["llr"].tolist() == pytest.approx(expected, abs=1e-8)
    return recording


@pytest.mark.filterwarnings("ignore:.*evaluated with random augmentation")
@pytest.mark.parametrize("name", REORDERED)
def test_a_collator_that_reorders(name):
    # A certificate refuses a collator that draws random numbers.
    rate = 1 / 3 if name == "hidden" else None
    recording = assert_exact(REORDERED[name], rate, certify=name != "shuffled")
    assert any(
        indices != sorted(indices) for step in recording.steps for indices, _ in step["batches"]
    )


class Pooled(nn.Module):
    """The mean over positions, with or without a mask for the padding."""

    def __init__(self, *, masks=True):
        super().__init__()
        self.masks, self.net = masks, mlp()

    def forward(self, x):
        mask = (x != 0).any(2, keepdim=True)
        return self.net(x.sum(1) / (mask.sum(1) if self.masks else x.shape[1]))


def padding(examples):
    inputs, labels, indices = zip(*examples, strict=True)
    return pad_sequence(inputs, batch_first=True), torch.stack(labels), torch.stack(indices)


def longest_first(examples):
    return padding(sorted(examples, key=lambda example: -len(example[0])))


@pytest.fixture
def lengths(monkeypatch):
    """Makes the examples sequences, each with the length that a function gives for its index."""
    vectors = private.examples

    def use(length):
        def sequences(count, seed):
            return [
                (x.expand(length(int(index)), 4).cumsum(0), y, index)
                for x, y, index in vectors(count, seed)
            ]

        monkeypatch.setattr(private, "examples", sequences)
        monkeypatch.setattr(private, "default_collate", padding)

    return use


class NoValidation(private.Module):
    def setup(self, stage):
        self.trainer.limit_val_batches = 0


@pytest.mark.parametrize("rate", [None, 1 / 3])
def test_a_collator_that_sorts_and_pads(rate, lengths):
    lengths(lambda index: 1 + index % 3)
    assert_exact(
        collating(longest_first, net=Pooled, poisson=bool(rate), module=NoValidation), rate
    )


def test_rows_are_found_time_first_and_when_one_example_begins_as_another():
    examples = [torch.tensor(tokens) for tokens in ([3, 4], [3, 4, 5], [3], [3, 4], [7, 7, 7])]

    def collate(some):
        return pad_sequence(sorted(some, key=len, reverse=True))

    assert row_order(collate, examples) == [2, 0, 4, 3, 1]


def test_a_collator_that_sorts_and_adds_noise_is_refused_and_one_that_keeps_the_order_is_not():
    def noisy(collate):
        def add_noise(examples):
            x, y, _ = collate(examples)
            return x + 0.1 * torch.randn_like(x), y

        return add_noise

    with pytest.raises(UnsupportedSetupError, match="reorders its examples and also changes them"):
        collating(noisy(by_input)).fit(CMIBound(seed=0))
    collating(noisy(default_collate)).fit(callback := CMIBound(seed=0))
    assert callback.compute()["bound/tv"] > 0


#: The last dropout mask of each input row. Side passes do not put back what they change here.
MASKS = {}


def key_of(row):
    return tuple(row.detach().round(decimals=9).tolist())


def keeping_masks():
    def keep(layer, inputs, output):
        MASKS.update(zip(map(key_of, inputs[0]), output != 0, strict=True))

    net = with_dropout()
    net[2].register_forward_hook(keep)
    return net


class DropoutOracle(Oracle):
    """A present member's mask is the real pass's.

    An absent one's is the fresh one that it was given.
    """

    def candidates(self, step, member, twin):
        """The sum without the member, and what each candidate would add to it, under one mask."""
        ((indices, state),) = step["batches"]
        batch = [self.train[index] for index in indices]
        without = self.total(step, member, [])
        if member in indices:
            row = indices.index(member)
            swapped = self.clipped(
                step, [*batch[:row], self.held_out[twin], *batch[row + 1 :]], state
            )
            return without, self.clipped(step, batch, state)[row], swapped[row]
        self.net.load_state_dict(step["weights"])
        mask, added = MASKS[key_of(self.net[:2](self.train[member][0]))], []
        for x, y, _ in (self.train[member], self.held_out[twin]):
            loss = F.cross_entropy(self.net[3](2 * mask * self.net[:2](x)), y)
            gradient = private.flat(torch.autograd.grad(loss, list(self.net.parameters())))
            added.append(private.clip(gradient, step["max_norm"]))
        return without, *added

    def hidden(self, rate, member, twin):
        llr = 0.0
        for step in self.steps:
            without, *added = self.candidates(step, member, twin)
            out = self.log_density(step, without) + math.log(1 - rate)
            one, other = (
                np.logaddexp(out, self.log_density(step, without + x) + math.log(rate))
                for x in added
            )
            llr += one - other
        return llr


@pytest.mark.parametrize("collate", [None, by_input])
def test_hidden_batches_with_dropout(collate):
    MASKS.clear()
    case = collating(collate, net=keeping_masks, poisson=True)
    case.fit(
        callback := CMIBound(num_pairs=4, seed=0, hide_batches=True),
        recording := Recording(),
        limit_val_batches=0,
    )
    oracle, found = DropoutOracle(replace(case, net=with_dropout), recording), callback.pairs()
    pairs = list(zip(found["member"].tolist(), found["twin"].tolist(), strict=True))
    is_present = {
        member in step["batches"][0][0] for step in recording.steps for member, _ in pairs
    }
    assert is_present == {True, False}
    assert found["llr"].tolist() == pytest.approx(
        [oracle.hidden(1 / 3, *pair) for pair in pairs], abs=1e-8
    )


def cross_entropies(net, x, y):
    return F.cross_entropy(net(x), y, reduction="none")


def by_hand(net, x, y):
    return cross_entropies(net, x, y).sum() / (y >= 0).sum().clamp_min(1)


def by_selection(net, x, y):
    return F.cross_entropy(net(x)[y >= 0], y[y >= 0]) if (y >= 0).any() else 0 * net(x).sum()


def over_the_batch(net, x, y):
    return cross_entropies(net, x, y).mean()


@pytest.fixture(params=["at once", "deferred"])
def verdicts(request, monkeypatch):
    """On an accelerator a check's verdict waits there until the next report."""
    if request.param == "deferred":
        monkeypatch.setattr(ledger, "is_free_to_read", lambda device: False)


@pytest.fixture
def unlabelled(monkeypatch):
    """Gives the training examples with these indices the label that is ignored."""
    labelled = private.examples

    def use(indices):
        def examples(count, seed):
            data = labelled(count, seed)
            data.tensors[1][indices if seed == 1 else []] = -100
            return data

        monkeypatch.setattr(private, "examples", examples)

    return use


#: One pass in order. Only its last batch has ignored labels: the rows that a check takes first,
#: or half of them, which is then also their share in a side pass.
LATE = Private(
    size=40, poisson=False, loader=lambda data: {"batch_size": 8}, trainer={"max_epochs": 1}
)
IGNORED = {
    "the first rows": [32, 33, 34],
    "every other row": [33, 35, 37, 39],
    "all but one": list(range(32, 39)),
}


@pytest.mark.parametrize("rows", IGNORED)
@pytest.mark.parametrize(
    "loss", [Private.loss, by_hand, by_selection], ids=["built in", "by hand", "selected"]
)
def test_a_divisor_that_changes_in_the_last_step_stops_the_run(loss, rows, unlabelled, verdicts):
    unlabelled(IGNORED[rows])
    with pytest.raises(UnsupportedSetupError, match=NOT_OWN):
        replace(LATE, loss=loss).fit(callback := LeaveOneOutBound(loss=errors))
    with pytest.raises(UnsupportedSetupError, match=NOT_OWN):
        callback.compute()


@pytest.mark.parametrize("rows", IGNORED)
def test_such_a_divisor_leaves_no_certificate(rows, unlabelled, verdicts):
    unlabelled(IGNORED[rows])
    with pytest.raises(UnsupportedSetupError, match=NOT_OWN):
        replace(LATE, loss=by_hand).fit(callback := private_watcher())
    with pytest.raises(UnsupportedSetupError, match=NOT_OWN):
        callback.compute()


def test_a_twin_is_checked_where_no_real_example_counts(unlabelled):
    unlabelled(list(range(12)))
    with pytest.raises(UnsupportedSetupError, match="size of its batch|" + NOT_OWN):
        Private(poisson=False, loss=by_hand).fit(CMIBound(num_pairs=2, seed=0))


def test_ignored_labels_in_a_mean_over_the_whole_batch_are_exact(unlabelled, verdicts):
    unlabelled(list(range(1, 12, 2)))
    assert_exact(Private(poisson=False, loss=over_the_batch))


def test_unmasked_padding_is_seen_though_the_first_rows_are_the_longest(lengths, verdicts):
    lengths(lambda index: 2 if index == 39 else 3)
    case = replace(
        LATE, loader=lambda data: {"batch_size": 8, "collate_fn": padding}, module=NoValidation
    )
    with (
        pytest.warns(AssumptionWarning, match="padding without a mask"),  # of the evaluation
        pytest.raises(UnsupportedSetupError, match=NOT_OWN),
    ):
        replace(case, net=lambda: Pooled(masks=False)).fit(LeaveOneOutBound(loss=errors))


def test_a_plain_cross_entropy_costs_one_side_pass_a_step(monkeypatch):
    """Calibration adds two."""
    passes, read = [], OpacusPasses.read
    monkeypatch.setattr(OpacusPasses, "read", lambda *x, **k: passes.append(x) or read(*x, **k))
    Private(poisson=False).fit(CMIBound(seed=0))
    assert len(passes) == 6 + 2
