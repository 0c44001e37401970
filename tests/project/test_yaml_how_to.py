"""The script, the config and the command of ``docs/optimizers.md`` work together.

The script is fenced as ``py``, so that the test of a page's ``python`` blocks does not run it
without its command line.
"""

import re
import runpy
import shlex
import sys
from pathlib import Path

import torch

from lightning_cmi.schedules import StepDecay

PAGE = (Path(__file__).parents[2] / "docs" / "optimizers.md").read_text(encoding="utf-8")


def first_block(language):
    return re.search(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)[1]


def test_the_command_trains_with_the_configs_optimizer_and_certifies(tmp_path, monkeypatch):
    _, script, *arguments = shlex.split(first_block("bash"))
    monkeypatch.chdir(tmp_path)
    Path(script).write_text(first_block("py"), encoding="utf-8")
    Path(arguments[-1]).write_text(first_block("yaml"), encoding="utf-8")
    monkeypatch.setattr(sys, "argv", [script, *arguments])

    trainer = runpy.run_path(script, run_name="__main__")["cli"].trainer

    (optimizer,) = trainer.optimizers
    (group,) = optimizer.param_groups
    assert isinstance(optimizer._inner, torch.optim.AdamW)
    assert group["lr"] == 0.1
    assert group["gradient_noise"] == StepDecay(start=0.04, factor=0.5, every=5)
    assert 0 < trainer.callback_metrics["certificate/risk"] < 0.5
