"""Whole runs with Opacus: the other way to set one up, warnings, resuming, and two processes."""

import os
import warnings
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from opacus import PrivacyEngine
from torch.utils.data import DataLoader

from examples import private as example
from examples.minibatch.command import run_command
from lightning_cmi import AssumptionWarning, CMIBound, PoissonSampler, UnsupportedSetupError
from lightning_cmi._callbacks.pipeline import Pipeline
from lightning_cmi._measure.checks import ledger
from tests.helpers.fold_checks import compare_private, private_watcher
from tests.helpers.private import USUAL_WARNINGS, Module, Private, Recording, compare, examples, mlp
from tests.helpers.processes import in_two_processes
from tests.helpers.reads import Reads
from tests.helpers.setups import QUIET
from tests.project.test_architecture import FILES, imports
from tests.project.test_minibatch_examples import folder  # noqa: F401

pytestmark = pytest.mark.filterwarnings(*USUAL_WARNINGS)


class MadePrivateOutside(Module):
    def __init__(self, case):
        super().__init__(case)
        self.wrapped, self.optimizer, self.loader = PrivacyEngine().make_private(
            module=self.net.double(),
            optimizer=case.inner(self.net.parameters()),
            data_loader=DataLoader(examples(case.size, 1), 4),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            noise_generator=torch.Generator().manual_seed(1),
        )

    def forward(self, x):
        return self.wrapped(x)

    def configure_optimizers(self):
        return self.optimizer


def test_a_model_made_private_before_the_fit():
    torch.manual_seed(0)
    module, recording = MadePrivateOutside(Private()), Recording()
    callback = CMIBound(examples(12, 2), num_pairs=3, hide_batches=True)
    pl.Trainer(**QUIET, max_epochs=2, callbacks=[callback, recording], limit_val_batches=0).fit(
        module, module.loader
    )
    compare(Private(), callback, recording, 1 / 3)


def saved(path, case, *callbacks):
    case.fit(*callbacks, max_epochs=1).trainer.save_checkpoint(path / "saved.ckpt")
    return path / "saved.ckpt"


def test_resuming_continues_the_sums_and_warns_of_privacy_only_once(tmp_path):
    recording, (first, second) = (
        Recording(),
        (CMIBound(num_pairs=3, hide_batches=True) for _ in range(2)),
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Private().fit(
            second, recording, seed=1, ckpt_path=saved(tmp_path, Private(), first, recording)
        )
    messages = [
        str(x.message) for x in caught if x.filename.endswith(("shifts.py", "dashboard.py"))
    ]
    assert len(messages) == 1 and "privacy guarantee does not cover" in messages[0]
    assert len(recording.steps) == 6
    compare(Private(), second, recording, 1 / 3)


@pytest.mark.parametrize("shift", [0, 5])
def test_resuming_with_the_same_seed_repeats_the_noise_and_says_so(tmp_path, shift):
    class Shifted(Module):
        def setup(self, stage):
            torch.rand(shift)

    path = saved(tmp_path, Private(), CMIBound())
    with pytest.warns(AssumptionWarning, match="same random numbers"):
        Private(module=Shifted).fit(CMIBound(), ckpt_path=path)


def test_a_generator_that_goes_on_is_no_repeat(tmp_path):
    path, state = saved(tmp_path, Private(), CMIBound()), torch.get_rng_state()

    class Continued(Module):
        def setup(self, stage):
            torch.set_rng_state(state)

    Private(module=Continued).fit(callback := CMIBound(), ckpt_path=path)
    assert not any("same random" in text for text in callback.state_dict()["run"]["warnings"])


TWO = Private(
    size=7,
    poisson=False,
    loader=lambda data: {"batch_size": 4},
    trainer={"strategy": "ddp", "devices": 2},
)


class EachAlone(Module):
    def configure_optimizers(self):
        self.case.options["module"] = self
        return super().configure_optimizers()


def on_each_process(rank):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    per_layer = replace(
        TWO, options={"clipping": "per_layer", "max_grad_norm": [0.3, 2.0, 1.0, 0.5]}
    )
    poisson = replace(
        TWO, size=48, loader=lambda data: {"batch_sampler": PoissonSampler(48, 0.6, seed=0)}
    )
    found = []
    for case, rate in (
        (TWO, None),
        (per_layer, None),
        (poisson, 0.6),
    ):  # of 7 examples, one is on both processes
        callback, recording = (
            CMIBound(num_pairs=2 if rate else 7, seed=0, hide_batches=bool(rate)),
            Recording(),
        )
        case.fit(callback, recording, use_distributed_sampler=not rate, max_epochs=1 if rate else 2)
        compare(case, callback, recording, rate)
        found.append(callback.pairs()["llr"])

        certificate, recording = private_watcher(), Recording()
        case.fit(certificate, recording, use_distributed_sampler=not rate, max_epochs=1)
        compare_private(case, certificate, recording)
        found.append(certificate.folds()["llr"])
    with pytest.raises(UnsupportedSetupError, match=r"module=self\.trainer\.model"):
        replace(TWO, module=EachAlone, options={}).fit(CMIBound())
    with pytest.raises(UnsupportedSetupError, match="drop empty batches"):
        replace(TWO, poisson=True).fit(CMIBound(hide_batches=True), use_distributed_sampler=False)
    assert dist.is_initialized()
    return found


def test_two_processes(tmp_path):
    torch.testing.assert_close(*in_two_processes(on_each_process, tmp_path), rtol=0, atol=0)


def test_the_package_never_imports_opacus():
    assert not [file for file in FILES for package, *_ in imports(file) if package == "opacus"]


@pytest.mark.parametrize("hide_batches", [False, True])
def test_nothing_is_read_from_the_device_between_reports(hide_batches, monkeypatch):
    monkeypatch.setattr(ledger, "is_free_to_read", lambda device: False)
    real, reads = Pipeline.on_update, Reads()

    def on_update(self, update):
        with reads if update.step >= 3 else nullcontext():
            real(self, update)

    monkeypatch.setattr(Pipeline, "on_update", on_update)
    module = Private(lambda: mlp(torch.nn.Dropout())).fit(
        CMIBound(num_pairs=12, hide_batches=hide_batches)
    )
    assert module.trainer.global_step == 6 and not reads.counts


def test_the_example(folder, tmp_path, capsys):  # noqa: F811
    options = [
        "--epsilons=[0.25]",
        "--num_runs=2",
        "--epochs=1",
        "--num_members=8",
        f"--folder={folder}",
    ]
    with mock.patch.object(example, "STEPS_PER_EPOCH", 3):
        run_command(example.sweep, [*options, f"--figure={tmp_path / 'figure.png'}"])
    epsilon, worst, average, *_ = capsys.readouterr().out.splitlines()[1].split()
    assert (epsilon, worst) == ("0.25", "12.4%") and 0 < float(average[:-1]) < 12.4
    assert (tmp_path / "figure.png").stat().st_size
