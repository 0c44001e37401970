"""The examples, at small sizes. test_finite.py runs exact_information.py."""

import math
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples.cli.__main__ import main

EXAMPLES = Path(__file__).parents[2] / "examples"
#: The optimizer's settings after three steps.
CONFIGS = {
    "sgd": {"lr": 0.5},
    "langevin": {"lr": 0.5, "beta": 1e4},
    "langevin-schedule": {"lr": 0.5, "initial_lr": 0.5, "beta": None},
    "noisy-adamw": {"lr": 0.01, "weight_decay": 0.1, "gradient_noise": 0.02},
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])


@pytest.mark.parametrize(
    ("name", "option"), [("quickstart", "--steps=4"), ("image_classifier", "--epochs=2")]
)
def test_a_script_logs_the_gap_beside_the_bounds(name, option, capsys, said):
    sys.argv.append(option)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert re.search(
        r"Measured: test error .*tensorboard.*--logdir .*lightning_logs",
        capsys.readouterr().out,
        re.S,
    )
    assert "layerwise engine" in said[0]
    events = EventAccumulator("lightning_logs/version_0").Reload()
    assert events.Scalars("gap")[-1].step == events.Scalars("bound/tv")[-1].step
    assert (
        0 < events.Scalars("bound/tv")[-1].value < events.Scalars("bound/li")[-1].value < math.inf
    )


def run(config, *options):
    quiet = [
        "--trainer.accelerator=cpu",
        "--trainer.enable_progress_bar=false",
        "--trainer.enable_model_summary=false",
    ]
    return main(["fit", f"--config={config}", *quiet, *options]).trainer


def assert_same_run(one, other):
    results = [
        (trainer.lightning_module.state_dict(), dict(trainer.callback_metrics))
        for trainer in (one, other)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("config", sorted(EXAMPLES.glob("cli/*.yaml")), ids=lambda path: path.stem)
def test_a_config_runs_and_resumes_from_what_the_cli_saved(config):
    whole = run(config, "--trainer.max_epochs=3")
    assert CONFIGS[config.stem].items() <= whole.optimizers[0].param_groups[0].items()
    assert ("bound/tv" in whole.callback_metrics) == (config.stem != "sgd")
    saved = Path(whole.log_dir, "config.yaml")
    checkpoint = run(saved, "--trainer.max_epochs=2").checkpoint_callback.best_model_path
    assert_same_run(run(saved, f"--ckpt_path={checkpoint}"), whole)


def test_a_config_as_windows_saves_it(tmp_path):
    clean, typed = EXAMPLES / "cli" / "langevin-schedule.yaml", tmp_path / "my config.yaml"
    text = (
        clean.read_text()
        .split("\n", 1)[1]
        .replace("4e-4", "4E-4")
        .replace("every: 50", "every: 5e1")
    )
    typed.write_text(text, encoding="utf-8-sig", newline="\r\n")
    trainers = [run(config, "--trainer.max_epochs=1") for config in (clean, typed)]
    assert_same_run(*trainers)
    assert trainers[1].optimizers[0].param_groups[0]["noise_std"](49) == pytest.approx(0.02)
