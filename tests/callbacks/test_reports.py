"""Only a report reviews the engine, and a callback keeps nothing of a fit that has ended."""

import gc
import weakref

import pytest
import pytorch_lightning as pl

from lightning_cmi import CMIBound, GradientDispersion, LeaveOneOutBound, UnsupportedSetupError
from lightning_cmi._lightning.dashboard import Dashboard
from lightning_cmi._measure.engine import Engine
from lightning_cmi.metrics._collection import RunMetrics
from tests.helpers.leave_one_out import bounded_loss
from tests.helpers.setups import Setup, fit


def leave_one_out():
    return LeaveOneOutBound(loss=bounded_loss)


def record_calls(monkeypatch, *methods):
    """A list that gets the name of each of these (class, name) pairs whenever it is called."""
    calls = []
    for owner, name in methods:

        def recorded(*args, name=name, real=getattr(owner, name)):  # noqa: B008
            calls.append(name)
            return real(*args)

        monkeypatch.setattr(owner, name, recorded)
    return calls


@pytest.mark.parametrize("make", [CMIBound, leave_one_out])
def test_reading_does_not_review_the_engine(make, monkeypatch):
    calls = record_calls(monkeypatch, (Engine, "review"))
    callback = make()
    reviews_while_reading = []

    def read(*_):
        before = len(calls)
        callback.compute()
        callback.state_dict()
        callback.metrics.compute()
        reviews_while_reading.append(len(calls) - before)

    fit(Setup(), callback, callbacks=[pl.callbacks.LambdaCallback(on_train_batch_end=read)])
    assert calls and set(reviews_while_reading) == {0}


def test_a_report_reviews_the_engine_before_it_computes_and_publishes(monkeypatch):
    stages = [(Engine, "review"), (RunMetrics, "compute"), (Dashboard, "publish")]
    calls = record_calls(monkeypatch, *stages)
    fit(Setup(), CMIBound(), max_steps=2, log_every_n_steps=1)
    assert calls[:6] == ["review", "compute", "publish"] * 2


@pytest.mark.parametrize("make", [CMIBound, leave_one_out])
def test_nothing_is_published_if_the_review_refuses(make, monkeypatch):
    def refuse(engine):
        raise UnsupportedSetupError("Found by the review.")

    monkeypatch.setattr(Engine, "review", refuse)
    calls = record_calls(monkeypatch, (RunMetrics, "compute"), (Dashboard, "publish"))
    with pytest.raises(UnsupportedSetupError, match="Found by the review"):
        fit(Setup(), make())
    assert calls == []


@pytest.mark.parametrize("make", [CMIBound, leave_one_out, GradientDispersion])
def test_a_callback_keeps_none_of_the_objects_of_its_fit(make):
    callback = make()
    references = []

    def note(*_):
        references[:] = [weakref.ref(callback._fit), weakref.ref(callback._pipeline)]

    fit(Setup(), callback, callbacks=[pl.callbacks.LambdaCallback(on_train_batch_end=note)])
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert callback.compute() and not hasattr(callback, "_pipeline")
