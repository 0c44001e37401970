"""After Ctrl-C the sums and the weights agree, and everything is put back.

`python -m tests.validation.interrupts` tries many more places, at random.
"""

import inspect
import signal
import threading
from unittest import mock

import pytest
import pytorch_lightning as pl
from torchmetrics import Metric

from lightning_cmi import CMIBound, LangevinDynamics, UnsupportedSetupError
from lightning_cmi._base import interrupts
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._lightning import patches, runner
from lightning_cmi._state import snapshot
from lightning_cmi._state.randomness import Streams
from lightning_cmi.metrics._collection import RunMetrics
from tests.helpers import private
from tests.helpers.interrupts import FITS, AtLine, Fit, raise_interrupt, send_signal, undisturbed
from tests.helpers.setups import Module, Setup, fit

pytestmark = [
    pytest.mark.filterwarnings(*private.USUAL_WARNINGS),
    pytest.mark.usefixtures("pythons_handler"),
]


@pytest.fixture
def pythons_handler():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


class InSecondStep(pl.Callback):
    """Calls ``action`` before the last line of ``function``, at its first run in step two."""

    def __init__(self, function, action):
        lines, first = inspect.getsourcelines(function)
        self.trace = AtLine((inspect.getsourcefile(function), first + len(lines) - 1), action)

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            self.trace.start()


def interrupted(kind, function, action):
    undisturbed(kind)
    stop = InSecondStep(function, action)
    one = Fit(kind, stop)
    assert one.run(stop.trace.stopping)
    return one


@pytest.mark.parametrize("kind", FITS)
def test_a_signal_while_the_sums_change_waits_for_the_update(kind):
    one = interrupted(kind, RunMetrics.update, send_signal)
    assert one.check() == one.trainer.global_step == 2


@pytest.mark.parametrize("kind", FITS)
def test_an_exception_while_the_sums_change_keeps_them_from_being_read(kind):
    assert interrupted(kind, RunMetrics.update, raise_interrupt).check() is None


def test_an_exception_while_the_weights_move_keeps_the_sums_from_being_read():
    assert interrupted("langevin", LangevinDynamics._apply, raise_interrupt).check() is None


@pytest.mark.parametrize(
    "function",
    [
        runner.LightningRunner._silence,
        runner.LightningRunner.loss,
        runner.loss_of,
        patches._put_back,
        snapshot._same_items,
        Streams.load,
        UndoStack.__exit__,
    ],
)
def test_an_exception_in_or_around_a_side_pass_leaves_the_last_update(function):
    assert interrupted("langevin", function, raise_interrupt).check() == 1


class Stopping(Metric):
    def update(self, squared_shift):
        if self.update_count == 3:
            raise KeyboardInterrupt

    def compute(self):
        return 0.0


def test_sums_that_were_cut_short_are_not_continued_but_an_earlier_checkpoint_is(tmp_path):
    setup = Setup(lambda: Setup().net().double(), loader=lambda data: {"batch_size": 12})
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "last")
    with pytest.raises((SystemExit, KeyboardInterrupt)):
        stopped = CMIBound(num_pairs=4, metrics={"mine": Stopping()})
        fit(setup, stopped, callbacks=[saver], enable_checkpointing=True, max_epochs=4)
    assert stopped.metrics["bound/tv"].compute().isnan()
    with pytest.raises(UnsupportedSetupError, match=r"middle of an update.*earlier checkpoint"):
        fit(setup, stopped)
    fit(setup, resumed := CMIBound(num_pairs=4), ckpt_path=saver.best_model_path, max_epochs=4)
    fit(setup, whole := CMIBound(num_pairs=4), max_epochs=4)
    assert resumed.compute() == whole.compute()


def test_a_callback_that_is_interrupted_as_it_attaches_can_start_again():
    callback = CMIBound()
    with (
        mock.patch.object(callback, "_attach", side_effect=KeyboardInterrupt),
        pytest.raises((SystemExit, KeyboardInterrupt)),
    ):
        fit(Setup(), callback)
    fit(Setup(), callback)
    fit(Setup(), new := CMIBound())
    assert callback.compute() == new.compute()


def test_a_signal_stops_a_side_pass_at_once():
    went_on = []

    class Slow(Module):
        def training_step(self, batch, batch_idx):
            if "log" in vars(self):  # only in a side pass
                send_signal()
                went_on.append(True)
            return super().training_step(batch, batch_idx)

    with pytest.raises((SystemExit, KeyboardInterrupt)):
        fit(Setup(module=Slow), callback := CMIBound())
    assert went_on == [] and callback.state_dict()["run"]["updates"] == 0


def test_an_update_that_observers_have_seen_is_made_without_lightning_too():
    net = Setup().net()
    optimizer, before = LangevinDynamics(net.parameters(), 0.1, beta=1), net[0].weight.clone()
    optimizer.register_observer(lambda update: send_signal())
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert optimizer.state_dict()["noise"]["steps"] == 1 and (net[0].weight != before).all()


def test_the_users_handler_is_called_late_and_once_and_is_put_back():
    events = []
    signal.signal(signal.SIGINT, own := lambda *_: events.append("handled"))
    with interrupts.interrupts_held():
        with interrupts.interrupts_held():
            send_signal()
        events.append("done")
    assert events == ["done", "handled"] and signal.getsignal(signal.SIGINT) is own


def test_a_later_second_signal_is_let_through(monkeypatch):
    clock, events = iter([0, 0.01, 5]), []
    monkeypatch.setattr(interrupts, "monotonic", lambda: next(clock))
    with pytest.raises(KeyboardInterrupt), interrupts.interrupts_held():
        for press in range(3):
            send_signal()
            events.append(press)
    assert events == [0, 1]


def test_a_fit_in_another_thread_gives_the_same_values():
    fit(Setup(), in_main := CMIBound())
    thread = threading.Thread(target=fit, args=(Setup(), in_thread := CMIBound()))
    thread.start()
    thread.join()
    assert in_thread.compute() == in_main.compute()
