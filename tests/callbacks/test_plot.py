"""`plot()` draws the values that were reported, whatever has become of the run."""

import json
import math
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import pytorch_lightning as pl
import torch
from matplotlib.figure import Figure

from lightning_cmi import (
    CMIBound,
    GradientDispersion,
    LeaveOneOutBound,
    RiskCertificate,
    UnsupportedSetupError,
)
from lightning_cmi._base.history import History
from lightning_cmi._callbacks.plot import draw
from lightning_cmi._lightning.charts import panels, tensorboard_layout
from tests.helpers.leave_one_out import bounded_loss
from tests.helpers.own_metrics import Divergence
from tests.helpers.setups import Setup, fit

STORED = Path(__file__).parents[1] / "stored"
TV = "Total variation bound"
VACUOUS = "Vacuous above this line"


def new_callbacks():
    return [
        CMIBound(num_pairs=8, metrics={"bound/mine": Divergence(8)}),
        LeaveOneOutBound(loss=bounded_loss),
        RiskCertificate(num_folds=2, loss=bounded_loss, every_n_epochs=1),
        GradientDispersion(),
    ]


def curves(axes):
    """The points of each line, by its label."""
    return {line.get_label(): line.get_xydata().tolist() for line in axes.lines}


def on_new_axes(callback):
    return callback.plot(Figure().subplots())[1]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Callbacks after six updates, what they logged, their plots after two, and a checkpoint."""
    callbacks, logged, early = new_callbacks(), {}, []
    checkpoint = tmp_path_factory.mktemp("plot") / "last.ckpt"

    def watch(trainer, *_):
        logged[trainer.global_step] = {k: float(v) for k, v in trainer.callback_metrics.items()}
        if trainer.global_step == 2:
            early.extend(on_new_axes(callback) for callback in callbacks)

    watcher = pl.callbacks.LambdaCallback(on_train_batch_end=watch)
    fit(Setup(), None, callbacks=[*callbacks, watcher]).save_checkpoint(checkpoint)
    return callbacks, logged, early, checkpoint


def test_the_curves_are_the_logged_values(run):
    (bound, *_), logged, _, _ = run
    axes = on_new_axes(bound)
    lines = curves(axes)
    for label, key in [(TV, "bound/tv"), ("Your bound “mine”", "bound/mine")]:
        assert lines[label] == [[step, values[key]] for step, values in logged.items()]
    assert not axes.collections  # six updates are too few for an interval
    assert len({line.get_color() for line in axes.lines}) == len(axes.lines)


@pytest.mark.parametrize(
    ("index", "keys"),
    [
        (0, ["bound/tv"]),
        (1, ["risk/bound"]),
        (2, ["certificate/risk", "certificate/information"]),
        (3, ["bound/dispersion", "diagnostics/gradient_dispersion"]),
    ],
)
def test_each_panel_ends_at_the_final_value_and_is_labelled_in_words(run, index, keys):
    callback = run[0][index]
    figure, axes = callback.plot()
    plt.close(figure)
    assert figure.axes == ([axes] if len(keys) == 1 else list(axes))
    for panel, key in zip(figure.axes, keys, strict=True):
        assert panel.lines[0].get_xydata()[-1].tolist() == [6, callback.compute()[key].item()]
        texts = [panel.get_title(), panel.get_xlabel(), panel.get_ylabel(), *curves(panel)]
        assert all(text and not re.search("[/_]", text) for text in texts)


def test_during_a_fit_it_shows_what_has_been_reported(run):
    bound, _, certificate, _ = run[2]
    assert [step for step, _ in curves(bound)[TV]] == [1, 2]
    assert not certificate.lines and certificate.texts[0].get_text() == "No value yet"


def test_the_curves_continue_from_a_checkpoint(run):
    (bound, *_), _, _, checkpoint = run
    torch.load(checkpoint, weights_only=True)
    resumed = new_callbacks()
    fit(Setup(), None, callbacks=resumed, ckpt_path=checkpoint, max_epochs=3)
    points = curves(on_new_axes(resumed[0]))[TV]
    assert points[:6] == curves(on_new_axes(bound))[TV] and points[-1][0] == 9
    assert [step for step, _ in curves(on_new_axes(resumed[2]))["Certified error"]] == [3, 6, 9]


def test_certificates_for_fewer_choices_are_not_shown(run):
    stricter = RiskCertificate(choices=1000)
    stricter.load_state_dict(run[0][2].state_dict())
    risk = stricter.compute()["certificate/risk"].item()
    assert curves(on_new_axes(stricter))["Certified error"] == [[6, risk]]


def test_a_state_of_an_earlier_release_gives_one_visible_point():
    stored = json.loads((STORED / "8451400/CMIBound-1.json").read_text())
    (callback := CMIBound()).load_state_dict(stored["state"])
    axes = on_new_axes(callback)
    ((_, value),) = curves(axes)[TV]
    assert value == pytest.approx(stored["values"]["bound/tv"])
    assert axes.lines[0].get_marker() == "o"
    assert callback.state_dict()["history"]["curves"] == {}  # plotting changes nothing


def test_a_stored_history_opens():
    stored = torch.load(STORED / "history-1/both-bounds.ckpt", weights_only=True)
    (callback := CMIBound()).load_state_dict(stored["callbacks"]["CMIBound"])
    updates, values = stored["callbacks"]["CMIBound"]["history"]["curves"]["bound/tv"]
    points = torch.tensor(curves(on_new_axes(callback))[TV], dtype=torch.float64)
    assert len(points) > 1
    torch.testing.assert_close(points, torch.stack([updates, values], dim=1))


def drawn(callback, rows):
    """The first panel of a callback's plot, for made-up values after 1, 2, ... updates."""
    history = History()
    for updates, values in enumerate(rows, start=1):
        history.add(updates, values)
    return draw(history, panels(callback.metrics.declared, ()), Figure().subplots())[1]


@pytest.mark.parametrize("last", [30, 33])
def test_a_band_starts_at_the_30th_update_and_a_baseline_has_none(run, last):
    shares = {"bound": 1, "bound_low": 0.5, "bound_high": 2}
    rows = [
        {
            f"{group}/{name}": share * step
            for group, share in shares.items()
            for name in ("tv", "li")
        }
        for step in range(1, last + 1)
    ]
    axes = drawn(run[0][0], rows)
    (band,) = axes.collections
    corners = {(step, share * step) for step in range(30, last + 1) for share in (0.5, 2)}
    assert set(map(tuple, band.get_paths()[0].vertices)) == corners
    assert f"{TV}, with 95% interval" in curves(axes) and axes.get_ylim()[1] > 2 * last


@pytest.mark.parametrize(("tv", "has_line"), [(0.1, False), (0.6, True)])
def test_neither_a_baseline_nor_the_vacuous_line_flattens_the_bounds(run, tv, has_line):
    axes = drawn(run[0][0], [{"bound/tv": tv, "bound/li": 40.0}])
    assert tv < axes.get_ylim()[1] <= 2.1 * tv
    assert "Baseline of Li et al. (ends at 40)" in curves(axes)
    assert (VACUOUS in curves(axes)) == has_line


def test_a_bound_on_the_error_is_vacuous_from_the_error_of_a_constant():
    module, train, _ = Setup().build(0)
    labels = [int(label) for _, label in train]
    constant_error = 1 - max(map(labels.count, labels)) / len(labels)
    module.forward = module.net.forward
    callbacks = [LeaveOneOutBound(), RiskCertificate(num_folds=2)]
    Setup().make_trainer(callbacks, max_epochs=1).fit(module, Setup().make_loader(train))
    for callback in callbacks:
        (loaded := type(callback)()).load_state_dict(callback.state_dict())
        ((_, level), _) = curves(on_new_axes(loaded))["Vacuous above: a constant does as well"]
        assert level == pytest.approx(constant_error)


@pytest.mark.parametrize(
    "values", [[0.2, 0.3, math.nan, math.nan], [math.nan], [math.inf, math.nan]]
)
def test_divergence_is_marked(run, values):
    keys = ("bound/tv", "bound_low/tv", "bound_high/tv")
    axes = drawn(run[0][0], [dict.fromkeys(keys, value) for value in values])
    first_nan = 1 + [math.isnan(value) for value in values].index(True)
    assert curves(axes)["Training diverged"][0][0] == first_nan < axes.get_xlim()[1]


def test_a_bound_of_the_users_gets_its_own_chart_in_tensorboard(run):
    layout = tensorboard_layout([run[0][0].metrics])
    ((_, (pattern,)),) = layout["Your own bounds"].values()
    names = ["bound/mine", "bound/mine/part", "bound/mine2", "bound/tv"]
    assert [name for name in names if re.match(pattern, name)] == names[:2]


def test_errors_name_the_remedy(run, monkeypatch):
    bound = run[0][0]
    with pytest.raises(RuntimeError, match=r"Call `trainer\.fit` first"):
        CMIBound().plot()
    for ax in (Figure(), Figure().subplots(2), []):
        with pytest.raises(ValueError, match="`ax` must be one matplotlib Axes"):
            bound.plot(ax)
    state = bound.state_dict()
    state["run"]["problem"] = "A check has failed."
    (refused := CMIBound()).load_state_dict(state)
    with pytest.raises(UnsupportedSetupError, match="A check has failed"):
        refused.plot()
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="extra `plot`"):
        bound.plot()
