"""Several processes, with gloo on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lightning_cmi import CMIBound, LangevinDynamics
from tests.helpers.ddp_cases import CASES
from tests.helpers.own_metrics import Divergence
from tests.helpers.setups import QUIET, cross_entropies, mlp, vectors

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": LOOPBACK}
    logs, processes = [tmp_path / f"{rank}.log" for rank in range(2)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                processes.append(
                    subprocess.Popen(
                        [sys.executable, "-m", "tests.helpers.ddp_cases", tmp_path],
                        env={**shared, "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"},
                        cwd=Path(__file__).parents[2],
                        stdout=output,
                        stderr=output,
                    )
                )
        codes = [process.wait(400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [0, 0], "\n".join(log.read_text()[-2500:] for log in logs)
    assert logs[0].read_text().count("passed: ") == len(CASES) + 6


class Picklable(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.train_set, self.held_out = mlp().double(), vectors(12), vectors(8)

    def training_step(self, batch):
        return cross_entropies(self.net, batch).mean()

    def configure_optimizers(self):
        return LangevinDynamics(self.parameters(), 0.1, beta=300, seed=0)


@pytest.mark.filterwarnings("ignore:.*ddp_spawn")
def test_ddp_spawn_brings_the_sums_home(monkeypatch):
    """In full batch, two processes train as one does, so the sums must agree with one process's."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    results = []
    for options in ({}, {"strategy": "ddp_spawn", "devices": 2}):
        module, callback = Picklable(), CMIBound(num_pairs=8, seed=0, metrics={"mine": Divergence(8)})
        trainer = pl.Trainer(**QUIET, **options, callbacks=[callback], max_epochs=3, precision="64-true")
        trainer.fit(module, DataLoader(module.train_set, 12), DataLoader(module.held_out))
        assert trainer.callback_metrics["bound/tv"] == pytest.approx(callback.compute()["bound/tv"])
        results.append(callback.compute())
    torch.testing.assert_close(*results)
    # The sums and the weights have both come home, so a second fit continues.
    trainer = pl.Trainer(**QUIET, callbacks=[callback], max_epochs=1, precision="64-true")
    trainer.fit(module, DataLoader(module.train_set, 12), DataLoader(module.held_out))
    assert callback.state_dict()["run"]["updates"] == 4
