"""The examples of examples/minibatch, run as commands at a tiny size on made-up digits."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from examples.minibatch import exposure, sweep, train
from examples.minibatch.command import run_command
from examples.minibatch.data import deal, read_digits
from examples.minibatch.experiment import Classifier, Settings, fit, measure
from examples.minibatch.features import FEATURES
from lightning_cmi import CMIBound
from tests.helpers.idx import write_idx

CONFIGS = Path(train.__file__).parent / "configs"
TINY = [
    "--settings.num_examples=100",
    "--settings.batch_size=25",
    "--settings.steps=4",
    "--num_runs=2",
]
SMALL = {
    "features": "pooled",
    "hidden_units": 0,
    "num_examples": 100,
    "batch_size": 25,
    "steps": 4,
    "lr": 0.5,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """700 noisy images, in which the place of a bar gives the label."""
    folder, generator = tmp_path_factory.mktemp("mnist"), np.random.default_rng(0)
    for split, size in (("train", 600), ("t10k", 100)):
        images, labels = (
            generator.integers(40, size=(size, 28, 28)),
            generator.integers(10, size=size),
        )
        for row in (4, 5):
            images[np.arange(size), row + 2 * labels, 6:22] = 255
        write_idx(folder / f"{split}-images-idx3-ubyte", images)
        write_idx(folder / f"{split}-labels-idx1-ubyte", labels)
    return str(folder)


@pytest.fixture
def run(folder, capsys):
    """Runs a command, and returns what it printed."""

    def run(function, config, *options):
        run_command(
            function, [f"--config={CONFIGS / config}", f"--folder={folder}", *TINY, *options]
        )
        return capsys.readouterr().out

    return run


def table(printed):
    """The rows that hold only numbers."""
    rows = [line.replace("%", "e-2").split() for line in printed.splitlines()]
    return np.array([row for row in rows if all(cell[0].isdigit() for cell in row)], float)


@pytest.mark.parametrize(
    "config", sorted(p.name for p in CONFIGS.iterdir() if not p.match("sweep-*"))
)
def test_train(run, config):
    printed = run(train.train, config, "--num_pairs=32")
    rows = table(printed)
    assert rows[:, 0].tolist() == [0, 1] and rows[0, 3] != rows[1, 3]
    assert ((rows[:, 1:5] >= 0) & (rows[:, 1:5] <= 1)).all() and (rows[:, 3:5] > 0).all()
    np.testing.assert_allclose(rows[:, 5], rows[:, 3] / rows[:, 4], atol=2e-3)
    mean = next(line for line in printed.splitlines() if line.startswith("mean")).split()
    assert float(mean[3]) == pytest.approx(rows[:, 3].mean(), abs=1e-5)
    gap = float(printed.split("Measured gap: ")[1].split("%")[0]) / 100
    assert gap == pytest.approx((rows[:, 2] - rows[:, 1]).mean(), abs=2e-4)


@pytest.mark.parametrize("config", sorted(p.name for p in CONFIGS.glob("sweep-*")))
def test_sweep(run, config, tmp_path):
    figure = tmp_path / "new" / "sweep.png"
    low, high = table(
        run(sweep.sweep, config, "--num_pairs=32", "--factors=[30,1]", f"--figure={figure}")
    )
    assert high[0] == pytest.approx(30 * low[0], rel=1e-2)
    assert high[3] < low[3] and high[4] < low[4]
    assert imread(figure).std() > 0


def test_exposure(run, tmp_path):
    figure = tmp_path / "exposure.png"
    printed = run(
        exposure.exposure, "exposure.yaml", "--settings.num_examples=50", f"--figure={figure}"
    )
    assert "Most exposed" in printed and "Least exposed" in printed
    assert imread(figure).std() > 0


def test_exposures_belong_to_their_examples(folder, tmp_path):
    settings = Settings(**SMALL | {"num_examples": 50, "optimizer": "adam", "gradient_noise": 0.1})
    found = exposure.exposure(settings, num_runs=2, folder=folder, figure=tmp_path / "exposure.png")
    members, twins = deal(read_digits(folder, "pooled"), 50, seed=0)
    callback = CMIBound(twins.examples())
    fit(settings, members, callback, seed=1)
    pairs = callback.pairs()
    for member, llr in zip(pairs["member"].tolist(), pairs["llr"].tolist(), strict=True):
        assert found[1, member] == pytest.approx(abs(2 / (1 + math.exp(-llr)) - 1))


@pytest.mark.parametrize("optimizer", ["langevin", "adam"])
def test_it_learns_and_repeats(folder, optimizer):
    digits, settings = (
        read_digits(folder, "pooled"),
        Settings(**SMALL, optimizer=optimizer, gradient_noise=1e-3),
    )
    first, second = (measure(settings, digits, num_pairs=16, seed=3)[1] for _ in range(2))
    assert first == second
    assert first["error/test"] < 0.3


def test_langevin_gets_the_noise_of_the_config():
    settings = Settings(**SMALL, optimizer="langevin", gradient_noise=0.2, noise_decay=1 / 16)
    model = Classifier(settings, num_features=10_000)
    optimizer = model.configure_optimizers()
    for expected in (0.1, 0.05, 0.025):
        before = model.network.weight.detach().clone()
        optimizer.step()
        assert (model.network.weight.detach() - before).std().item() == pytest.approx(
            expected, rel=0.02
        )


@pytest.mark.parametrize("name", FEATURES)
def test_features_depend_on_one_image_alone(folder, name):
    images = read_digits(folder, "pixels").images[:8]
    images[0] = 0
    alone = torch.cat([FEATURES[name](image[None]) for image in images])
    torch.testing.assert_close(FEATURES[name](images), alone, atol=1e-3, rtol=0)


def test_deals_are_disjoint_and_fresh(folder):
    digits = read_digits(folder, "pixels")
    parts = [
        {image.numpy().tobytes() for image in part.images}
        for s in (0, 1)
        for part in deal(digits, 600, s)
    ]
    assert [len(part) for part in parts] == [600, 60, 600, 60]
    assert not parts[0] & parts[1] and parts[1] != parts[3]
    assert (
        parts[0] | parts[1] == parts[2] | parts[3]
    )  # the 40 images that are set aside never return


def test_a_config_as_people_save_it(run, tmp_path):
    text = (CONFIGS / "adam-5.yaml").read_text(encoding="utf-8")
    assert "gradient_noise: 0.05\n" in text
    saved = tmp_path / "saved.yaml"
    saved.write_bytes(text.replace("0.05\n", "5e-2\n").replace("\n", "\r\n").encode("utf-8-sig"))
    assert run(train.train, saved, "--num_pairs=8") == run(
        train.train, "adam-5.yaml", "--num_pairs=8"
    )


@pytest.mark.parametrize(
    ("function", "option", "message"),
    [
        (train.train, "--settings.num_examples=601", "only 600 images"),
        (train.train, "--settings.batch_size=101", "at most `num_examples`"),
        (train.train, "--settings.batch_size=2", "a batch is empty"),
        (train.train, "--folder=nowhere", "is not a folder"),
        (sweep.sweep, "--factors=[]", "`factors` is empty"),
        (sweep.sweep, "--figure=sweep.txt", "ends in .png"),
        (exposure.exposure, "--num_runs=1", "Raise `num_runs`"),
        (exposure.exposure, "--settings.num_examples=61", "each example has a twin"),
    ],
)
def test_bad_input(run, function, option, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        run(function, "adam-5.yaml", option)
    assert not list(tmp_path.iterdir())
