"""What reaches TensorBoard, other callbacks and the terminal."""

import csv
import math
from dataclasses import replace

import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_cmi import AssumptionWarning, CMIBound, LangevinDynamics, pool_runs
from tests.helpers.charts import charts
from tests.helpers.checks import check
from tests.helpers.oracle import Oracle
from tests.helpers.recording import record
from tests.helpers.setups import Module, Setup, fit, mlp

FULL_BATCH = Setup(loader=lambda data: {"batch_size": 12})
BOUNDS = ("cmi", "tv", "negrea", "li")
KEYS = {
    *(f"{group}/{name}" for group in ("bound", "bound_low", "bound_high") for name in BOUNDS),
    *(f"pathwise/{name}" for name in ("cmi", "cmi_opt", "negrea")),
    "diagnostics/information",
    "diagnostics/two_sample_incoherence",
    "diagnostics/training_set_incoherence",
    "diagnostics/squared_gradient_norm",
    "diagnostics/squared_decision_error",
    "diagnostics/members_trained",
}


def board(setup, callback, folder, **options):
    trainer = fit(
        setup, callback, logger=TensorBoardLogger(folder, default_hp_metric=False), **options
    )
    return EventAccumulator(
        trainer.logger.log_dir, {"histograms": 0, "scalars": 0}
    ).Reload(), trainer


@pytest.mark.parametrize(
    ("setup", "options", "steps"),
    [
        (FULL_BATCH, {"max_epochs": 10}, list(range(10))),
        (Setup(size=100), {"max_steps": 10}, list(range(10))),
        (Setup(size=100), {"max_steps": 27, "log_every_n_steps": 8}, [7, 15, 19, 23, 26]),
    ],
)
def test_curves_are_read_back_from_the_event_file(setup, options, steps, tmp_path):
    callback = CMIBound()
    events, trainer = board(setup, callback, tmp_path, **options)
    values = callback.compute()
    assert set(values) == set(events.Tags()["scalars"]) == set(trainer.callback_metrics) == KEYS
    for key, value in values.items():
        assert [event.step for event in events.Scalars(key)] == steps
        assert events.Scalars(key)[-1].value == pytest.approx(float(value), rel=1e-6)
    assert all(
        values[f"bound_low/{x}"] <= values[f"bound/{x}"] <= values[f"bound_high/{x}"]
        for x in BOUNDS
    )
    exposure = events.Histograms("exposure")[-1].histogram_value
    assert (exposure.num, exposure.sum / 8) == (8, pytest.approx(float(values["bound/tv"])))
    ((tv, cmi, *without_band),) = charts(trainer.logger.log_dir).values()
    assert tv == ("bound/tv", "bound_low/tv", "bound_high/tv")
    assert cmi == ("bound/cmi", "bound_low/cmi", "bound_high/cmi")
    assert without_band == [("bound/negrea",), ("bound/li",), ("gap",)]
    assert pool_runs([trainer.logger.log_dir])["bound/cmi"] == float(values["bound/cmi"])


def test_every_key_has_the_value_of_its_formula():
    setup = replace(FULL_BATCH, callback={"decision": "erf"})
    callback = check(setup)
    sums, values = callback.state_dict()["sums"], callback.compute()
    llr, kl, posterior = sums["llr"], sums["kl"], torch.sigmoid(sums["llr"])
    steps = record(setup)[0].steps
    oracle, gradients = Oracle(setup, steps), []
    oracle.net.load_state_dict(steps[-1].state_before)
    for inputs, label in [*oracle.train, *oracle.held_out]:
        loss = nn.functional.cross_entropy(oracle.net(inputs.double()), label)
        gradients.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(loss, oracle.net.parameters())])
        )
    gradients = torch.stack(gradients)
    member, twin = gradients[callback.pairs()["member"]], gradients[12 + callback.pairs()["twin"]]
    entropy = -posterior * posterior.log() - (1 - posterior) * (1 - posterior).log()
    expected = {
        "bound/cmi": (2 * kl.mean()).sqrt(),
        "bound/tv": (2 * posterior - 1).abs().mean(),
        "bound/negrea": (sums["negrea"].mean() / 2).sqrt(),
        "bound/li": (8 * sums["li"].mean()).sqrt(),
        "pathwise/cmi": (2 * kl).sqrt().mean(),
        "pathwise/negrea": (sums["negrea"] / 2).sqrt().mean(),
        "diagnostics/information": math.log(2) - entropy.mean(),
        "diagnostics/two_sample_incoherence": (member - twin).square().sum(1).mean(),
        "diagnostics/training_set_incoherence": (member - (gradients[:12].sum(0) - member) / 11)
        .square()
        .sum(1)
        .mean(),
        "diagnostics/squared_gradient_norm": member.square().sum(1).mean(),
        "diagnostics/squared_decision_error": ((1 + torch.erf(-llr)) / 2).square().mean(),
        "diagnostics/members_trained": llr.new_tensor(4),
    }
    torch.testing.assert_close({key: values[key] for key in expected}, expected)


def test_warnings_and_the_engine_stand_beside_the_curves(tmp_path, said):
    with pytest.warns(AssumptionWarning, match="buffers") as warned:
        events, _ = board(Setup(lambda: mlp(nn.BatchNorm1d(6))), CMIBound(), tmp_path)
    assert sum(warning.category is AssumptionWarning for warning in warned) == 1
    texts = {
        tag: events.Tensors(tag)[0].tensor_proto.string_val[0].decode()
        for tag in events.Tags()["tensors"][1:]
    }
    (warning,) = [text for tag, text in texts.items() if "warnings" in tag]
    assert "running_mean" in warning and all(
        line.startswith("    ") for line in warning.splitlines()
    )
    assert "bound/li" not in events.Tags()["scalars"]
    engine, baselines, table = said
    assert (
        "replay engine, because BatchNorm" in engine
        and "about 2.7 per batch" in engine
        and "GroupNorm" in engine
    )
    assert "leaves out `bound/li`" in baselines and "1 warning(s)" in table


def test_the_closing_table(said):
    callback = CMIBound()
    fit(
        Setup(optimizer=lambda net: LangevinDynamics(net.parameters(), 0.1, beta=3)),
        callback,
        max_epochs=10,
    )
    rows = {line.split()[0]: line for line in said[-1].splitlines() if line}
    for name in BOUNDS:
        value, high = (
            float(callback.compute()[f"{group}/{name}"]) for group in ("bound", "bound_high")
        )
        interval = "none" if name in ("li", "negrea") else f"to {high:.3g}"
        assert f"{value:.3g}" in rows[f"bound/{name}"] and interval in rows[f"bound/{name}"]
        assert ("vacuous" in rows[f"bound/{name}"]) == (value > 1)
    assert (
        said[-1].count("vacuous") in (1, 2, 3)
        and "8 followed examples were trained on: too few" in said[-1]
    )
    fit(Setup(size=40), CMIBound(Setup(size=40).build(1)[1]))
    assert "too few" not in said[-1] and said[-1].count(" none") == len(BOUNDS)
    assert "no interval before 30 updates" in said[-1]


def test_other_callbacks_read_fresh_values(tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, monitor="bound/cmi", mode="max", every_n_train_steps=7)
    callback = CMIBound(Setup(size=50).build(1)[1])
    fit(
        Setup(size=600),
        callback,
        callbacks=[checkpoint],
        enable_checkpointing=True,
        max_steps=14,
        log_every_n_steps=5,
    )
    assert checkpoint.best_model_score == callback.compute()["bound/cmi"]
    with pytest.warns(AssumptionWarning, match="EarlyStopping"):
        stopper = EarlyStopping("bound/cmi", divergence_threshold=0.3, patience=100)
        trainer = fit(FULL_BATCH, CMIBound(), callbacks=[stopper], max_epochs=50)
    assert trainer.current_epoch < 50 and trainer.callback_metrics["bound/cmi"] > 0.3


def test_the_users_own_logs_and_prints_are_the_same(tmp_path, capsys):
    class Chatty(Module):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.log("loss", loss)
            self.logger.log_metrics({"direct": loss.item()}, self.global_step)
            print(loss.item())
            return loss

    results = []
    for callback in (None, CMIBound()):
        trainer = fit(
            Setup(module=Chatty), callback, logger=CSVLogger(tmp_path), log_every_n_steps=2
        )
        with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
            rows = [
                {key: value for key, value in row.items() if value} for row in csv.DictReader(file)
            ]
        results.append(([row for row in rows if "bound/tv" not in row], capsys.readouterr().out))
    assert results[0] == results[1] and len(results[0][0]) == 9


def test_logging_does_not_reset_the_callbacks_sums_at_the_end_of_an_epoch():
    class LogsTheBound(Module):
        def on_train_epoch_end(self):
            self.log("copy", callback.compute()["bound/li"])
            seen.append(self.trainer.callback_metrics["bound/li"].item())

    seen, callback, plain = (
        [],
        CMIBound(num_pairs=4, seed=1),
        check(Setup(trainer={"max_epochs": 4})),
    )
    fit(Setup(module=LogsTheBound), callback, max_epochs=4)
    assert seen == sorted(set(seen)) and len(seen) == 4 and seen[-1] == plain.compute()["bound/li"]
