"""Between logging steps, nothing is read from the training device."""

import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from lightning_cmi import CMIBound, NoisyOptimizer, PoissonSampler, UnsupportedSetupError
from tests.helpers import device
from tests.helpers.accelerator import deferred_checks
from tests.helpers.checks import check
from tests.helpers.losses import LOSSES
from tests.helpers.models import MODELS
from tests.helpers.reads import Reads
from tests.helpers.setups import Module, Setup, cross_entropies, fit, mlp
from tests.helpers.trainers import HIDDEN, TRAINERS

CASES = {
    **{
        name: MODELS[name]
        for name in ("mlp", "dropout", "conv", "transformer", "custom", "batch norm untracked")
    },
    **{name: TRAINERS[name] for name in ("clipping by norm", "clipping by value")},
    "noisy Adam": Setup(
        optimizer=lambda net: NoisyOptimizer(net.parameters(), torch.optim.Adam, gradient_noise=0.1)
    ),
    "penalty and accumulation": LOSSES["penalty and accumulation"],
    "mean over tokens": LOSSES["mean over tokens"],
    "with replacement": Setup(
        loader=lambda data: {"batch_size": 8, "sampler": [i % 5 for i in range(240)]}
    ),
    "hidden": replace(
        HIDDEN, loader=lambda data: {"batch_sampler": PoissonSampler(len(data), 0.03)}
    ),
}
#: Past the first steps, which calibrate, and with an audit among them. No epoch ends, and nothing
#: is logged.
FIRST, LAST = 6, 20
needs_cuda = pytest.mark.skipif(device.chosen != "cuda", reason="needs --device cuda")
aten = torch.ops.aten


def run(setup, callback, window, **options):
    class During(pl.Callback):
        stack = ExitStack()

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == FIRST:
                self.stack.enter_context(window())
            elif batch_idx == LAST:
                self.stack.close()
                trainer.should_stop = True

        def on_exception(self, *_):
            self.stack.close()

    size = 800 if setup.callback.get("hide_batches") else 120
    options = {"max_epochs": 100, "log_every_n_steps": 30, "limit_val_batches": 0, **options}
    return fit(replace(setup, size=size), callback, callbacks=[During()], **options)


def watcher(setup):
    """Every example is a member, so every step is measured."""
    torch.manual_seed(5)
    return CMIBound(setup.data(120), **{"num_pairs": 120, "seed": 1, **setup.callback})


@pytest.fixture
def as_on_an_accelerator():
    with deferred_checks():
        yield


class OwnKernels(Module):
    def training_step(self, batch, batch_idx):
        with torch.device(self.device):
            return cross_entropies(self.net, batch).mean()


@pytest.mark.parametrize("name", CASES)
def test_the_callback_adds_no_read_between_logging_steps(name, as_on_an_accelerator):
    setup, plain, watched = CASES[name], Reads(), Reads()
    run(setup, None, plain.counting)
    run(setup, callback := watcher(setup), watched.counting)
    assert +watched.counts == +plain.counts
    assert callback.compute()["bound/tv"] > 0


def test_the_count_sees_a_report(as_on_an_accelerator):
    reads = Reads()
    run(Setup(), watcher(Setup()), reads.counting, log_every_n_steps=10)
    assert reads.counts["cpu"] > 0


def test_a_failed_check_waits_on_the_device_and_stops_the_next_report(as_on_an_accelerator):
    coupled = []

    def loss(net, batch):
        weights = 1 + batch[1] + len(coupled) * len(batch[1])  # the same graph either way
        return (weights * cross_entropies(net, batch)).mean()

    @contextmanager
    def coupling():
        coupled.append(True)
        yield

    setup = Setup(loss=loss)
    with pytest.raises(UnsupportedSetupError, match=r"not to be a sum.*engine='replay'"):
        run(setup, callback := watcher(setup), coupling)
    for read in (callback.compute, callback.pairs):
        with pytest.raises(UnsupportedSetupError, match="not to be a sum"):
            read()


def test_dropout_that_sets_in_late_is_calibrated_again(as_on_an_accelerator):
    class Late(Module):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[1].p = 0.5 * (self.net.epoch > 1)

        def on_train_epoch_start(self):
            self.net.epoch = self.current_epoch

    check(Setup(lambda: mlp(nn.Dropout()), module=Late, trainer={"max_epochs": 4}))


@needs_cuda
@pytest.mark.exactness
@pytest.mark.parametrize("name", CASES)
def test_cuda_is_not_synchronised_by_the_callback(name):
    @contextmanager
    def debugging():
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    counts = []
    for callback in (None, watcher(CASES[name])):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run(
                CASES[name], callback, debugging, accelerator="cuda", devices=1, precision="32-true"
            )
        counts.append(sum("synchronizing" in str(warning.message) for warning in caught))
    assert counts[1] == counts[0]


@pytest.mark.exactness
@pytest.mark.parametrize(
    "name", ["dropout", "conv", "transformer", "lstm", "rms norm", "batch norm frozen"]
)
def test_the_devices_own_kernels_stop_no_run(name):
    """The oracle's tests switch fused attention off.

    Here nothing is, and the members' real gradients must agree.
    """
    setup = replace(device.moved(MODELS[name]), module=OwnKernels)
    found = [CMIBound(engine=engine, seed=1) for engine in ("auto", "replay")]
    for callback in found:
        fit(setup, callback, max_epochs=2)
    torch.testing.assert_close(
        *(x.state_dict()["sums"]["li"] for x in found), rtol=setup.tolerance, atol=0
    )
