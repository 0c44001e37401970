"""LeaveOneOutBound's chart and closing table, and its runs when pooled or put in a table."""

import numpy as np
import pytest
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from scipy import stats

from lightning_cmi import CMIBound, LeaveOneOutBound, pool_runs
from lightning_cmi._cli import main
from lightning_cmi._lightning.advice import Batching, conclusion
from lightning_cmi._lightning.constant_prediction import VersusConstant
from lightning_cmi._lightning.risk_table import risk_table
from lightning_cmi._lightning.table import Task
from tests.helpers.charts import charts
from tests.helpers.leave_one_out import bounded_loss
from tests.helpers.setups import Setup, fit

ENDS = ("risk/bound", "risk_low/bound", "risk_high/bound")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs with the callback alone, and one with both callbacks."""
    folder, callbacks = (
        tmp_path_factory.mktemp("runs"),
        [LeaveOneOutBound(loss=bounded_loss) for _ in range(3)],
    )
    for seed, name in enumerate(("alone", "alone", "both")):
        others = [CMIBound()] if name == "both" else []
        fit(
            Setup(), callbacks[seed], seed, callbacks=others, logger=TensorBoardLogger(folder, name)
        )
    return folder, callbacks


def with_sums(template, seed, count=100, **sums):
    """A state with made-up sums, in which each member's value is its loss plus its control."""
    state = template.state_dict()
    state["run"] |= {
        "member": list(range(seed, seed + count)),
        "weights": seed,
        "updates": 30,
        "data": ["1000:"],
    }
    state["sums"] |= {name: torch.zeros(count) for name in ("llr", "variance", "control", "loss")}
    state["sums"] |= {"squared_control": torch.zeros(1)} | sums
    return state


def test_the_charts(runs):
    alone, both = (charts(runs[0] / name / "version_0") for name in ("alone", "both"))
    assert alone == {
        "Estimated bound on the expected test error": [ENDS, ("risk/train",), ("risk/held_out",)]
    }
    assert list(both) == [*alone, "Estimated bounds on the expected generalization gap"]


def test_one_run_pools_to_what_it_logged(runs):
    folder, logged = runs[0] / "both" / "version_0", runs[1][2].compute()
    for given in (runs[1][2], runs[1][2].state_dict(), folder / "leave_one_out_bound.json", folder):
        pooled = pool_runs([given])
        assert {key: pooled[key] for key in logged} == pytest.approx(
            {key: x.item() for key, x in logged.items()}
        )
        assert ("bound/tv" in pooled) == (given is folder)


def test_several_runs_give_students_interval_also_below_0(runs):
    means = [-0.2, 0.05, 0.03]
    pooled = pool_runs(
        [with_sums(runs[1][0], k, control=torch.full((100,), x)) for k, x in enumerate(means)]
    )
    expected = [np.mean(means), *stats.ttest_1samp(means, 0).confidence_interval()]
    assert [pooled[key] for key in ENDS] == pytest.approx(expected)


def test_the_table_has_rows_for_each_callback(runs, capsys, tmp_path):
    main(
        [
            "table",
            str(runs[0] / "alone"),
            str(runs[0] / "both"),
            "--intervals",
            "--figure",
            str(tmp_path / "f.png"),
        ]
    )
    rows = {
        cells[1]: cells[3:5]
        for line in capsys.readouterr().out.splitlines()
        if len(cells := line.split("|")) > 4
    }
    rows = {label.strip(): [cell.strip() for cell in cells] for label, cells in rows.items()}
    pooled = pool_runs(runs[1][:2])
    assert rows["Leave-one-out bound"][0] == "{:.2f} ({:.2f} to {:.2f})".format(
        *(100 * pooled[key] for key in ENDS)
    )
    assert rows["Members per run"] == ["12", "12"] and rows["Pairs per run"] == ["", "8"]
    assert "(needs several runs)" in rows["Li et al."][1] and (tmp_path / "f.png").exists()


@pytest.mark.parametrize(
    ("sums", "shown", "advice"),
    [
        (
            {"loss": torch.full((100,), 0.25), "squared_control": torch.tensor([1e-4])},
            "0.25   0.24 to 0.26",
            None,
        ),
        ({"loss": torch.full((100,), 0.67)}, "vacuous", "use less noise"),
        ({"llr": torch.full((100,), 1.1)}, "vacuous", "times the noise"),
        ({"control": torch.full((100,), -0.01)}, "-0.01 to -0.01", "below 0 by chance"),
        (
            {"loss": torch.full((100,), 0.25), "control": torch.full((100,), -0.05)},
            "0.2 to 0.2",
            "below the training error by chance",
        ),
        (
            {"control": torch.tensor([-1.1, 1.0] * 50)},
            "-0.05   -0.257 to 0.157",
            "raise `num_members`",
        ),
        ({"squared_control": torch.tensor([0.04])}, "0   -0.196 to 0.196", "add more noise"),
        ({"squared_control": torch.tensor([1e-4])}, "0   -0.0098 to 0.0098", "reaches below 0"),
    ],
)
def test_the_closing_table_shows_the_estimate_as_it_is_and_says_what_would_narrow_it(
    runs, sums, shown, advice
):
    (callback := LeaveOneOutBound()).load_state_dict(with_sums(runs[1][0], 0, **sums))
    text = closing_text(callback)
    assert "one example fewer" in text and text.splitlines()[2].endswith(shown)
    assert advice in text if advice else "Next" not in text and "by chance" not in text


def test_the_closing_table_says_why_it_has_no_interval_after_few_updates(runs):
    text = closing_text(runs[1][0])
    assert "after 6 updates" in text and " none" in text.splitlines()[2]
    assert "no interval before 30 updates: until then the values depend" in text


def closing_text(callback):
    """Its table and its next step, on two classes of equal size."""
    versus = VersusConstant(100, 0.0, constant_error=0.5, is_better=None)
    batching = Batching(hiding="", is_sequential=False)
    lines, need, _ = risk_table(callback.metrics, callback._run, batching, Task("error", versus))
    return "\n".join([*lines, *conclusion([need] if need else [], versus)])
