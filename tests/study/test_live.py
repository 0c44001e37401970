import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_cmi import CMIBound, LangevinDynamics, UnsupportedSetupError, pool_runs
from lightning_cmi.study._build import build_datasets
from lightning_cmi.study._design import RunKey
from tests.helpers import toys


class Noisy(toys.Net):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(10, 2)

    def configure_optimizers(self):
        return LangevinDynamics(self.parameters(), lr=0.5, beta=100)


def trainer(*callbacks):
    return {"max_epochs": 2, "accelerator": "cpu", "callbacks": list(callbacks)}


def test_live_bounds_are_those_of_the_same_runs_made_one_by_one(tmp_path, monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # so that they are put back afterwards
    study = toys.study(module=Noisy, trainer=trainer(CMIBound()), k1=1)
    report = study.run(tmp_path / "live", max_workers=0)
    design, callbacks = study._design, []
    dataset, _ = build_datasets(design)
    for key in (RunKey(12, 0, repeat) for repeat in range(5)):
        examples = design.examples(key, len(dataset))
        chosen, others = (
            Subset(dataset, examples[range(12), m].tolist())
            for m in (design.mask(key), 1 - design.mask(key))
        )
        pl.seed_everything(design.training_seed(key), workers=True)
        callbacks.append(CMIBound(others))
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        pl.Trainer(**trainer(callbacks[-1]), **quiet).fit(
            Noisy(), DataLoader(chosen, batch_size=6, shuffle=True)
        )
    expected = pool_runs(callbacks)
    early, late = (row for row in report.rows if row["key"] == "bound/cmi")
    ends = [expected[f"{group}/cmi"] for group in ("bound", "bound_low", "bound_high")]
    assert [late["value"], late["low"], late["high"]] == pytest.approx(ends)
    assert 0 < early["value"] < late["value"]
    assert report.final()["bound/tv"] == pytest.approx(expected["bound/tv"])

    unwatched = toys.study(module=Noisy, trainer=trainer(), k1=1).run(
        tmp_path / "plain", max_workers=0
    )
    assert unwatched.rows == [row for row in report.rows if not row["key"].startswith("bound/")]
    with pytest.raises(ValueError, match=r"CMIBound\.decision"):
        toys.study(module=Noisy, trainer=trainer(CMIBound(decision="erf"))).run(
            tmp_path / "live", max_workers=0
        )


class NoisyWithStatistics(Noisy):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def training_step(self, batch):
        self.total += batch[0].sum()
        return super().training_step(batch)


def test_broken_assumptions_reach_the_report(tmp_path):
    report = toys.study(module=NoisyWithStatistics, trainer=trainer(CMIBound()), k1=1).run(
        tmp_path, max_workers=0
    )
    (note,) = report.notes
    assert "total" in note


def test_an_optimizer_without_noise_is_refused_before_training(tmp_path, log):
    with pytest.raises(UnsupportedSetupError, match="Adam"):
        toys.study(trainer=trainer(CMIBound())).run(tmp_path / "study", max_workers=0)
    assert not toys.trained(log)
