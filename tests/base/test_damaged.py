"""Stored states that parse, but are wrong."""

import json
import re
from pathlib import Path

import pytest
import torch

from lightning_cmi import CMIBound, GradientDispersion, LeaveOneOutBound, pool_runs
from lightning_cmi._base.stored import as_json
from tests.helpers.leave_one_out import bounded_loss
from tests.helpers.optimizers import langevin, weight
from tests.helpers.setups import Setup, fit

OLD = Path(__file__).parents[1] / "stored/8451400/run/cmi_bound.json"
MISSING = object()


@pytest.fixture(scope="module")
def trained():
    callbacks = [CMIBound(), LeaveOneOutBound(loss=bounded_loss), GradientDispersion()]
    trainer = fit(Setup(), None, callbacks=callbacks, max_epochs=1)
    return trainer, {type(callback): as_json(callback.state_dict()) for callback in callbacks}


def changed(text, entry, change):
    state, (part, name) = json.loads(text), entry.split(".")
    if change is MISSING:
        del state[part][name]
    else:
        state[part][name] = change(state[part][name])
    return state


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("entry", "change", "cause"),
    [
        ("sums.kl", lambda x: [-0.01, *x[1:]], "`sums.kl` holds -0.01"),
        ("sums.li", lambda x: x[:-1], "`sums.li` has shape"),
        ("sums.kl_grid", lambda x: [x[0][:-1], *x[1:]], "`sums.kl_grid` is"),
        ("sums.llr", lambda x: [None, *x[1:]], "`sums.llr` is"),
        ("sums.negrea", MISSING, "`sums.negrea` is missing"),
        ("run.member", MISSING, "member` is missing"),
        ("run.member", lambda x: [x[1], *x[1:]], "distinct indices"),
        ("run.twin", lambda x: x[:-1], "differ in length"),
        ("run.updates", lambda x: -x, "`run.updates` is -"),
        ("run.data", lambda x: ["", ""], "`run.data` is"),
        ("run.decision", lambda x: "Bayes", "`run.decision` is 'Bayes'"),
        ("run.hide_batches", lambda x: "false", "`run.hide_batches` is 'false'"),
        ("run.warnings", lambda x: "text", "`run.warnings` is 'text'"),
    ],
)
def test_the_file_and_the_entry_are_named(trained, tmp_path, version, entry, change, cause):
    state = changed(OLD.read_text() if version == 1 else trained[1][CMIBound], entry, change)
    (path := tmp_path / "cmi_bound.json").write_text(json.dumps(state))
    with pytest.raises(ValueError, match=f"{re.escape(str(path))} cannot be read.*{cause}"):
        pool_runs([tmp_path])


@pytest.mark.parametrize(
    ("make", "entry", "change", "cause"),
    [
        (LeaveOneOutBound, "sums.loss", lambda x: [2, *x[1:]], "holds 2"),
        (LeaveOneOutBound, "sums.variance", lambda x: [-y for y in x], "holds -"),
        (GradientDispersion, "sums.total", lambda x: -x, "holds -"),
        (GradientDispersion, "run.subgaussian", MISSING, "is missing"),
    ],
)
def test_the_other_callbacks(trained, make, entry, change, cause):
    with pytest.raises(ValueError, match=f"`{entry}` {cause}"):
        make().load_state_dict(changed(trained[1][make], entry, change))


@pytest.mark.parametrize(
    ("entry", "value", "cause"),
    [
        ("curves", [], "`history.curves` is"),
        ("curves", {"bound/tv": [[1], [None]]}, "`history.curves.bound/tv` is"),
        ("curves", {"bound/tv": [1, 0.5]}, r"has shape \(2,\), but must have \(2, points\)"),
        ("curves", {"bound/tv": [[], []]}, "has shape"),
        ("curves", {"bound/tv": [[2, 1], [0.5, 0.5]]}, "whole numbers that rise"),
        ("curves", {"bound/tv": [[1.5], [0.5]]}, "whole numbers that rise"),
        ("curves", {"bound/tv": [[99], [0.5]]}, "to the run's 3 updates"),
        ("trivial_error", 2, "`history.trivial_error` is 2"),
    ],
)
def test_the_history(trained, entry, value, cause):
    state = changed(trained[1][CMIBound], f"history.{entry}", lambda _: value)
    with pytest.raises(ValueError, match=f"is damaged: .*{cause}"):
        CMIBound().load_state_dict(state)


def test_a_checkpoint_is_named(trained, tmp_path):
    trained[0].save_checkpoint(path := tmp_path / "last.ckpt")
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["callbacks"] = {"CMIBound": checkpoint["callbacks"]["CMIBound"]}
    checkpoint["callbacks"]["CMIBound"]["sums"]["kl"].neg_()
    torch.save(checkpoint, path)
    with pytest.raises(ValueError, match=r"last\.ckpt cannot be read.*`sums.kl` holds -"):
        fit(Setup(), CMIBound(), ckpt_path=path)


def test_an_optimizers_state():
    state = (optimizer := langevin([weight()])).state_dict()
    state["noise"]["steps"] = -1
    with pytest.raises(ValueError, match="optimizer state is damaged: `steps` is -1"):
        optimizer.load_state_dict(state)
