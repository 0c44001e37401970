"""What a release stored opens, and continues, to the values that the release gave.

These tests use only public names.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from packaging.version import Version
from scipy.special import stdtrit
from torch.utils.data import DataLoader

from lightning_cmi import CMIBound, GradientDispersion, pool_runs
from lightning_cmi.study import read_report
from tests.helpers.private import USUAL_WARNINGS
from tests.helpers.setups import QUIET, Setup
from tests.helpers.supersample_oracle import bounds_of_one_supersample
from tests.stored.kinds import KINDS

STORED = Path(__file__).parents[1] / "stored"
VALUES = {
    f"{path.parent.name}/{file}": values
    for path in sorted(STORED.glob("*/values.json"))
    for file, values in json.loads(path.read_text()).items()
}
HAS_COARSE_QUANTILES = abs(stdtrit(1, 0.975) / np.tan(0.475 * np.pi) - 1) > 1e-12


def assert_holds(found, expected, *, other_intervals):
    """Later releases may give more keys.

    Training measures the noise that its pairs share, where the first release guessed it. So its
    intervals then differ from that release's, and need only hold their estimates.
    """
    assert expected and expected.keys() - found.keys() == set()
    for key, value in expected.items():
        if other_intervals and key == "interval":
            assert (
                found[key][0] <= found["value"] <= found[key][1] and found[key][0] < found[key][1]
            )
        elif other_intervals and (end := re.search("_(low|high)(?=/)", key)):
            reach = found[key] - found[key.replace(end[0], "")]
            assert reach > 0 if end[1] == "high" else reach < 0, key
        else:
            np.testing.assert_allclose(
                np.array(found[key], float), np.array(value, float), 1e-9, 1e-13, err_msg=key
            )


@pytest.mark.filterwarnings(
    "ignore:.*will be overridden by", "ignore:Be aware that when using", *USUAL_WARNINGS
)
@pytest.mark.parametrize("action", ["open", "resume"])
@pytest.mark.parametrize("name", VALUES)
def test_a_stored_file_gives_the_values_of_its_release(name, action, tmp_path):
    source = STORED / name
    if source.suffix == ".yaml" and Version(pl.__version__) < Version(
        source.read_text().split("==")[1].split()[0]
    ):
        pytest.skip("The config lists Trainer arguments of a later Lightning.")
    if (source.name, action) == ("opacus.ckpt", "resume") and pl.__version__.startswith("2.5.0"):
        pytest.skip("That Lightning starts the loader twice, which changes Opacus's noise.")
    if (source.name, action) == ("study", "resume") and HAS_COARSE_QUANTILES:
        pytest.skip("This SciPy's Student quantiles, and so the intervals, have only ten digits.")
    path = (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / source.name)
    has_trained = action == "resume" or source.suffix == ".yaml"  # to open a config is to run it
    found = getattr(KINDS[source.name], action)(path)
    assert_holds(
        found, VALUES[name][action], other_intervals=has_trained and name.startswith("8451400/")
    )


def test_every_kind_is_stored():
    assert {Path(name).name for name in VALUES} == KINDS.keys()


def state_as_json(make):
    return json.loads((STORED / "8451400" / f"{make.__name__}-1.json").read_text())


@pytest.mark.parametrize("make", [CMIBound, GradientDispersion])
def test_a_state_as_json_opens(make):
    stored, callback = state_as_json(make), make()
    callback.load_state_dict(stored["state"])
    values = {
        key: float(value) for key, value in callback.compute().items() if key in stored["values"]
    }
    assert values == pytest.approx(stored["values"], rel=1e-12)


@pytest.mark.parametrize(("offset", "is_same"), [(0, True), (1, False)])
def test_a_new_run_is_known_to_share_a_stored_runs_pairs_and_data(offset, is_same):
    """If pairs were drawn or hashed otherwise, old checkpoints would seem to hold other data."""
    data = [(torch.arange(4.0) / 4 - index / 8 + offset, index % 3) for index in range(20)]
    callback = CMIBound(num_pairs=3, seed=0)
    trainer = pl.Trainer(**QUIET, max_epochs=2, callbacks=[callback])
    trainer.fit(Setup().build(seed=1)[0], DataLoader(data[:12], 5), DataLoader(data[12:]))
    assert callback.pairs()["member"].tolist() == [6, 4, 1] and callback.pairs()[
        "twin"
    ].tolist() == [0, 1, 2]
    assert (
        "bound/cmi_per_pair" in pool_runs([state_as_json(CMIBound)["state"], callback])
    ) == is_same


@pytest.mark.parametrize("release", ["8451400", "20a46b0"])
def test_a_stored_study_gives_the_bound_that_its_release_lacked(release):
    folder = STORED / release / "study"
    runs = [np.load(path) for path in sorted(folder.glob("runs/*supersample0-*.npz"))]
    masks = np.stack([run["mask"] for run in runs]).astype(int)
    losses, predictions = (
        np.stack([run[x][-1] for run in runs]) for x in ("losses", "predictions")
    )
    expected = bounds_of_one_supersample(masks, losses.astype(float), predictions, lam=None)
    found = read_report(folder).final()["ld_cmi_second_moment"]
    assert 0 < found == pytest.approx(expected["ld_cmi_second_moment"])
