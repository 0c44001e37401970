import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_cmi.functional import _supersample
from lightning_cmi.functional._supersample import supersample_bounds
from tests.helpers import supersample_oracle as oracle


def floats(*args, **kwargs):
    return {key: value.item() for key, value in supersample_bounds(*args, **kwargs).items()}


@pytest.mark.skipif(
    "SUPERSAMPLE_VECTORS" not in os.environ,
    reason="set SUPERSAMPLE_VECTORS to a JSON file of cases",
)
def test_values_of_the_authors_code():
    cases = json.loads(Path(os.environ["SUPERSAMPLE_VECTORS"]).read_bytes())
    assert cases
    for case in cases:
        found = floats(case["masks"], case["losses"], case["predictions"])
        assert {key: found[key] for key in case["expected"]} == pytest.approx(
            case["expected"], abs=1e-4
        )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("levels", "lam"), [((0, 1), 0.4), ((0, 0.1, 0.2, 0.3), None), ((0, 1 / 3, 0.5, 1), None)]
)
def test_matches_the_slow_oracle(seed, levels, lam):
    runs = oracle.runs(seed, levels=levels)
    assert floats(*runs, lam=lam) == pytest.approx(oracle.bounds(*runs, lam=lam), abs=1e-7)


def test_chunks_dtypes_and_names_of_labels_do_not_matter(monkeypatch):
    masks, losses, predictions = oracle.runs(0, n=7, levels=(0, 0.1, 0.2, 0.3))
    expected = floats(masks, losses, predictions)
    monkeypatch.setattr(_supersample, "CHUNK_CELLS", 100)
    found = floats(masks.astype(bool), losses.astype("float32"), predictions * -(10**12))
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_orderings_and_symmetry(seed):
    masks, losses, predictions = oracle.runs(seed, n=9)
    found = floats(masks, losses, predictions, lam=0.1)
    assert found["f_cmi"] + 1e-12 >= found["e_cmi"] >= found["ld_cmi"] - 1e-12
    assert 0 < found["ld_cmi_second_moment"] < found["ld_cmi"]
    assert min(found["variance"], found["sharpness"]) >= found["weighted"]
    assert floats(
        1 - masks, losses[..., ::-1].copy(), predictions[..., ::-1].copy(), lam=0.1
    ) == pytest.approx(found)
    found = floats(masks, losses, lam=1)
    assert found["variance"] == pytest.approx(found["weighted"]) == found["sharpness"]
    assert "f_cmi" not in found
    assert "interpolating" not in found


BALANCED = torch.tensor([0, 1] * 3).reshape(1, 6, 1).expand(2, 6, 3)
CHOSEN = torch.stack([1 - BALANCED, BALANCED], -1)


@pytest.mark.parametrize(
    ("masks", "losses"),
    [
        (BALANCED, torch.zeros(2, 6, 3, 2)),
        (BALANCED, torch.ones(2, 6, 3, 2)),
        (BALANCED, torch.tensor([0, 1]).expand(2, 6, 3, 2)),
        (torch.zeros(2, 6, 3), CHOSEN),  # the masks never change
    ],
)
def test_no_information_gives_exactly_zero(masks, losses):
    assert set(floats(masks, losses, losses, lam=0.5).values()) == {0}


def test_limits_at_zero_training_error():
    root = math.sqrt(2 * math.log(2))
    expected = {
        "e_cmi": root,
        "ld_cmi": root,
        "ld_cmi_second_moment": root,
        "ld_cmi_pooled": root,
        "single_loss": 2 * root,
        "binary_kl": 1,
    }
    expected |= {
        "weighted": 2,
        "variance": 2,
        "sharpness": 2,
        "weighted_closed_form": 4 * math.log(2),
    }
    assert floats(BALANCED, 1 - CHOSEN, lam=0.5) == pytest.approx(expected | {"interpolating": 1})
    assert "interpolating" not in floats(BALANCED, (1 - CHOSEN) / 2)


def test_limits_at_full_training_error():
    found = floats(BALANCED, CHOSEN, lam=0.5)
    assert found["binary_kl"] == 0
    assert found["weighted"] == pytest.approx(oracle.weighted(1, math.log(2)))
    assert all(map(math.isfinite, found.values()))


@pytest.mark.parametrize(("k2", "floor"), [(10, 0.46), (30, 0.24), (100, 0.12)])
def test_known_bias_on_losses_that_ignore_the_mask(k2, floor):
    rng = np.random.default_rng(0)
    found = floats(rng.integers(2, size=(1, k2, 2000)), rng.integers(2, size=(1, k2, 2000, 2)))
    assert found["ld_cmi"] == pytest.approx(floor, abs=0.015)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"masks": BALANCED[:, :4], "losses": CHOSEN[:, :4]}, "k2 = 4"),
        ({"masks": BALANCED[0]}, r"shape \(k1, k2, n\)"),
        ({"masks": BALANCED[..., :0], "losses": CHOSEN[:, :, :0]}, "none of them 0"),
        ({"masks": BALANCED * 2 - 1}, "0 or 1.* -1"),
        ({"masks": BALANCED / 2}, "0 or 1.* 0.5"),
        ({"losses": BALANCED}, r"`losses` must have.*\(2, 6, 3, 2\)"),
        ({"losses": CHOSEN * 2.5}, r"\[0, 1\], but one is 2.5"),
        ({"losses": CHOSEN * math.nan}, "one is nan"),
        ({"losses": torch.linspace(0, 1, 72).reshape(2, 6, 3, 2)}, "discrete"),
        (
            {"masks": BALANCED[:1, :, :1], "losses": torch.linspace(0, 1, 12).reshape(1, 6, 1, 2)},
            "discrete",
        ),
        ({"predictions": BALANCED}, "`predictions` must have"),
        ({"predictions": CHOSEN / 2}, "class labels"),
        ({"predictions": CHOSEN * 0}, "two different losses"),
        ({"lam": 0}, r"\(0, 1\]"),
        ({"lam": 0.5, "losses": CHOSEN / 2}, "0-1 loss only"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        supersample_bounds(**{"masks": BALANCED, "losses": CHOSEN} | change)
