"""The experiments of examples/paper, on small made-up files."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from examples.paper import train
from lightning_cmi import LangevinDynamics
from lightning_cmi._report.logs import read_curves
from tests.helpers.idx import write_idx

CONFIGS = Path(train.__file__).parent
# From the paper's Tables 2 to 5: examples, steps, parameters, η (start, factor),
# σ² (start, end, rate), and the length of a stair.
PAPER = {
    "mnist-mlp": (20_000, 900, 648_010, (0.06, 0.95), (3e-6, 1e-8, 0.5), 50),
    "mnist-cnn": (20_000, 700, 454_922, (0.05, 0.9), (1e-5, 1e-8, 0.5), 40),
    "fashion-cnn": (20_000, 1300, 681_506, (0.07, 0.95), (7e-6, 5e-8, 0.3), 50),
    "cifar10-cnn": (15_000, 2300, 141_674, (0.15, 0.98), (3e-5, 1e-9, 0.3), 50),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    write_idx(folder / "train-images-idx3-ubyte.gz", rng.integers(256, size=(20, 28, 28)))
    write_idx(folder / "train-labels-idx1-ubyte.gz", rng.integers(3, size=20))
    for number in range(1, 6):
        records = np.column_stack([rng.integers(3, size=4), rng.integers(256, size=(4, 3072))])
        records.astype("u1").tofile(folder / f"data_batch_{number}.bin")
    return folder


def run(data, root, name="mnist-mlp", config=None, **changes):
    """Train at a tiny size, and return the run's folder."""
    options = {
        "config": config or CONFIGS / f"{name}.yaml",
        "data.folder": data,
        "data.num_examples": 8,
        "data.num_held_out": 7,
        "trainer.accelerator": "cpu",
        "trainer.accumulate_grad_batches": 2,
        "trainer.max_epochs": 2,
        "trainer.check_val_every_n_epoch": 2,
        "trainer.default_root_dir": root,
        "trainer.enable_progress_bar": False,
        **{key.replace("__", "."): value for key, value in changes.items()},
    }
    train.main([f"--{key}={value}" for key, value in options.items()])
    return root / f"seed_{options.get('seed_everything', 0)}"


def state(folder):
    return json.loads((folder / "cmi_bound.json").read_bytes())


@pytest.fixture(autouse=True)
def _no_command_line(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train"])


@pytest.mark.parametrize("name", PAPER)
def test_each_experiment_runs(data, tmp_path, name):
    found = state(run(data, tmp_path, name))
    assert (
        found["run"]["updates"] == 2 and found["run"]["baselines"] and not found["run"]["warnings"]
    )
    assert all(0 < kl < math.inf for kl in found["sums"]["kl"])


@pytest.mark.parametrize("name", PAPER)
def test_configs_hold_the_papers_settings(name, monkeypatch, tmp_path):
    examples, steps, parameters, (lr, factor), (start, end, rate), every = PAPER[name]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        train, "load", lambda *_: (torch.zeros(30_000, 1), torch.zeros(30_000, dtype=torch.long))
    )
    cli = train.Experiment(
        train.Classifier, train.Images, run=False, args=[f"--config={CONFIGS / name}.yaml"]
    )
    assert (len(cli.datamodule.train), cli.trainer.max_epochs) == (examples, steps)
    assert len(cli.datamodule.train_dataloader()) == cli.trainer.accumulate_grad_batches
    assert sum(p.numel() for p in cli.model.parameters()) == parameters
    (optimizer,), (scheduler,) = cli.model.configure_optimizers()
    assert isinstance(optimizer, LangevinDynamics)
    group = optimizer.param_groups[0]
    assert (group["lr"], scheduler.gamma, scheduler.step_size) == (lr, factor, every)
    variances = [group["noise_std"](step) ** 2 for step in (0, every - 1, every, 100 * every)]
    assert variances == pytest.approx(
        [start, start, end + (start - end) * math.exp(-rate), end], rel=1e-6, abs=0
    )


def test_an_interrupted_run_resumes_to_the_same_sums(data, tmp_path, monkeypatch):
    stairs = {
        "lr_scheduler__step_size": 2,
        "optimizer__noise_std__every": 2,
        "trainer__max_epochs": 5,
    }
    whole = run(data, tmp_path / "whole", **stairs)
    steps, training_step = [], train.Classifier.training_step

    def fail_once(self, batch):
        steps.append(self.global_step)
        if self.global_step == 3 and steps.count(3) == 1:
            raise OSError("power cut")
        return training_step(self, batch)

    monkeypatch.setattr(train.Classifier, "training_step", fail_once)
    with pytest.raises(SystemExit, match="power cut"):
        run(data, tmp_path / "cut", **stairs)
    cut = run(data, tmp_path / "cut", **stairs)
    assert steps[steps.index(3) + 1] == 2  # from the checkpoint, and not from the start
    assert state(cut) == state(whole)
    assert read_curves(cut, 5) == read_curves(whole, 5)

    count = len(steps)
    assert (
        state(run(data, tmp_path / "cut", **stairs)) == state(whole) and len(steps) == count
    )  # already finished


def test_accumulation_does_not_change_the_result(data, tmp_path):
    one, four = (
        state(run(data, tmp_path / str(k), trainer__accumulate_grad_batches=k))["sums"]
        for k in (1, 4)
    )
    for name in ("llr", "li", "negrea"):
        assert four[name] == pytest.approx(one[name], rel=1e-3)


def test_the_logged_errors_are_those_of_the_final_weights(data, tmp_path):
    folder = run(data, tmp_path, trainer__check_val_every_n_epoch=1)
    model, images = train.Classifier("mnist-mlp"), train.Images("mnist", 8, 7, folder=data, seed=0)
    model.load_state_dict(torch.load(folder / "last.ckpt", weights_only=True)["state_dict"])
    wrong = [
        np.mean([int(model(x[None]).argmax()) != y for x, y in part])
        for part in (images.train, images.held_out)
    ]
    curves = read_curves(folder, 2)
    assert [curves[key][1] for key in ("error/train", "error/test", "gap")] == pytest.approx(
        [*wrong, *np.diff(wrong)]
    )


def test_each_seed_has_its_own_folder_and_a_data_seed_shares_the_examples(data, tmp_path):
    shared = {"data__seed": 7, "cmi__seed": 7}
    first, second = (state(run(data, tmp_path, seed_everything=seed, **shared)) for seed in (1, 2))
    assert (
        first["run"]["data"] == second["run"]["data"]
        and first["sums"]["llr"] != second["sums"]["llr"]
    )
    assert (
        state(run(data, tmp_path, seed_everything=3, cmi__seed=7))["run"]["data"]
        != first["run"]["data"]
    )


def test_other_settings_do_not_overwrite_a_run(data, tmp_path):
    before = state(folder := run(data, tmp_path, trainer__max_epochs=1))
    with pytest.raises(SystemExit, match="holds a run with other settings"):
        run(data, tmp_path, optimizer__lr=0.5)
    assert state(folder) == before
    assert state(run(data, tmp_path))["run"]["updates"] == 2  # more steps are welcome


def test_a_config_as_windows_saves_it(data, tmp_path):
    text = (
        (CONFIGS / "mnist-mlp.yaml").read_text().replace("3.0e-6", "3e-6").replace("0.06", "6e-2")
    )
    (config := tmp_path / "saved.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert state(run(data, tmp_path / "saved", config=config)) == state(
        run(data, tmp_path / "clean")
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data__num_examples": 9}, "multiple of `trainer.accumulate_grad_batches`"),
        ({"data__num_examples": 18}, "has 20 examples"),
        ({"data__folder": "nowhere"}, "not a folder"),
    ],
)
def test_bad_settings(data, tmp_path, change, message):
    with pytest.raises(SystemExit, match=message):
        run(data, tmp_path, **change)
