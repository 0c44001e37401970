"""The example that bounds the test error, on made-up images."""

import re

import pytest
import torch

from examples import leave_one_out
from lightning_cmi import pool_runs


def test_it_pools_its_runs_and_keeps_them(tmp_path, monkeypatch, capsys):
    def load(name, folder, train):
        generator = torch.Generator().manual_seed(int(train))
        return torch.randint(256, (60, 1, 28, 28), generator=generator), torch.randint(
            10, (60,), generator=generator
        )

    monkeypatch.chdir(tmp_path)
    for name, value in {"load": load, "BATCH": 30, "MEMBERS": 8}.items():
        monkeypatch.setattr(leave_one_out, name, value)
    leave_one_out.main(arguments := ["--runs", "2", "--steps", "2", "--cmi"])
    printed, home = capsys.readouterr().out, tmp_path / "runs" / "leave-one-out-mnist-2-cmi"
    bound = float(re.search(r"bound on the test error +(\S+)%", printed)[1])
    assert bound == pytest.approx(100 * pool_runs(home.glob("seed_*"))["risk/bound"], abs=0.005)
    assert "plus bound/tv" in printed and (home / "bound.png").exists()
    monkeypatch.delattr(leave_one_out, "train")
    leave_one_out.main(arguments)
    assert capsys.readouterr().out == printed
