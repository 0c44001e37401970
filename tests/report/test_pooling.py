import json
import math

import numpy as np
import pytest
import torch
from pytorch_lightning.loggers import CSVLogger
from scipy import stats

from lightning_cmi import CMIBound, LangevinDynamics, UnsupportedSetupError, pool_runs
from lightning_cmi.functional._intervals import mean_interval, miscalibration
from tests.helpers.setups import Setup, fit

pytestmark = pytest.mark.filterwarnings("ignore:The settings of runs from an earlier release")


def state(kl, data=0, size=100, **facts):
    """A run in which every sum is ``kl``. Runs with equal ``data`` share their data and pairs."""
    kl = torch.as_tensor(kl, dtype=torch.float64)
    pairs = list(range(len(kl)))
    run = {
        "seed": 0,
        "member": pairs,
        "twin": pairs,
        "data": [f"{size}:{data}", f"50:{data}"],
        "updates": 5,
    }
    run |= {
        "decision": "bayes",
        "hide_batches": False,
        "baselines": True,
        "diverged": False,
        **facts,
    }
    sums = {
        **dict.fromkeys(("kl", "li", "negrea", "llr", "hidden_llr"), kl),
        "kl_grid": kl[:, None].repeat(1, 42),
    }
    sums |= {"occurrences": torch.ones(len(kl)), "latest": torch.zeros(3, len(kl))}
    return {"version": 1, "run": run, "sums": sums}


def interval(pooled, name="cmi"):
    return pooled[f"bound_low/{name}"], pooled[f"bound_high/{name}"]


def test_one_run_in_each_form_gives_what_it_logged(tmp_path, monkeypatch):
    callback = CMIBound()
    fit(Setup(), callback, logger=CSVLogger(tmp_path, "", "run"))
    monkeypatch.setenv("HOME", str(tmp_path))
    logged = {
        key: float(x)
        for key, x in callback.compute().items()
        if key.startswith(("bound", "pathwise"))
    }
    for form in (callback, callback.state_dict(), tmp_path / "run", "~/run/cmi_bound.json"):
        pooled = pool_runs([form])
        assert {key: pooled[key] for key in logged} == pytest.approx(logged, rel=1e-12)
        assert "bound/cmi_per_pair" not in pooled


def test_real_runs_share_pairs_only_with_the_same_data_and_seed():
    def run(data_seed, noise_seed, pair_seed):
        setup = Setup(
            optimizer=lambda net: LangevinDynamics(net.parameters(), 0.1, beta=300, seed=noise_seed)
        )
        fit(setup, callback := CMIBound(seed=pair_seed), seed=data_seed)
        return callback

    first = run(0, 0, 0)
    assert "bound/cmi_per_pair" in pool_runs([first, run(0, 1, 0)])
    assert "bound/cmi_per_pair" not in pool_runs([first, run(1, 1, 0)])
    with pytest.raises(ValueError, match="trained identically"):
        pool_runs([first, run(0, 0, 1)])  # other pairs, but one trajectory


def test_means_come_before_roots():
    kl = np.array([[0.0, 0.1, 0.8], [0.4, 0.1, 0.0]])
    pooled = pool_runs(map(state, kl))
    expected = {
        "bound/cmi": math.sqrt(2 * kl.mean()),
        "bound/li": math.sqrt(8 * kl.mean()),
        "bound/negrea": math.sqrt(kl.mean() / 2),
        "bound/tv": np.tanh(kl / 2).mean(),
        "bound/cmi_per_pair": np.sqrt(2 * kl.mean(0)).mean(),
        "pathwise/cmi": np.sqrt(2 * kl).mean(),
    }
    assert {key: pooled[key] for key in expected} == pytest.approx(expected)
    assert pooled["pathwise/cmi"] < pooled["bound/cmi_per_pair"] < pooled["bound/cmi"]


def test_runs_that_disagree_give_students_interval():
    means = np.array([1.0, 1.2, 1.5, 1.1])
    pooled = pool_runs([state([mean] * 500, data) for data, mean in enumerate(means)])
    assert interval(pooled) == pytest.approx(
        np.sqrt(2 * np.array(stats.ttest_1samp(means, 0).confidence_interval()))
    )


def test_runs_that_agree_by_chance_keep_the_spread_of_their_pairs():
    kl = np.random.default_rng(0).exponential(size=40)
    pooled = pool_runs([state(kl, 0), state(kl[::-1].copy(), 1)])
    assert interval(pooled) == pytest.approx(
        (2 * mean_interval(torch.tensor(np.tile(kl, 2)))).sqrt().tolist()
    )


def test_a_single_run_of_version_1_guesses_the_shared_noise_except_in_the_baselines():
    kl = torch.tensor(np.random.default_rng(0).exponential(size=400))
    pooled, widening = pool_runs([state(kl)]), math.hypot(1, miscalibration(kl))
    assert interval(pooled) == pytest.approx(
        (2 * mean_interval(kl, widening=widening)).sqrt().tolist()
    )
    assert interval(pooled, "li") == pytest.approx((8 * mean_interval(kl)).sqrt().tolist())


def test_repeats_on_the_same_data_are_not_counted_as_independent():
    rng, means = np.random.default_rng(0), [1.0, 1.2, 1.5]
    once = pool_runs([state([mean] * 500, data) for data, mean in enumerate(means)])
    repeated = pool_runs(
        [state(x + 1e-6 * rng.random(500), data) for data, x in enumerate(means) for _ in range(10)]
    )
    assert interval(repeated) == pytest.approx(interval(once), rel=1e-4)
    assert repeated["bound/cmi_per_pair"] == pytest.approx(
        np.sqrt(2 * np.array(means)).mean(), rel=1e-4
    )


@pytest.mark.parametrize("shared", [False, True])
def test_coverage_when_both_runs_and_pairs_vary(shared):
    """`kl` is a product of three lognormals of mean 1: the pair's, the run's, and one of both."""
    rng, covered = np.random.default_rng(0), []
    truth = {
        "cmi": math.sqrt(2),
        **({"cmi_per_pair": math.sqrt(2) * math.exp(-1 / 8)} if shared else {}),
    }
    for _ in range(80):
        parts = ((1.0, (1 if shared else 4, 128)), (0.2, (4, 1)), (1.0, (4, 128)))
        kl = math.prod(rng.lognormal(-(sigma**2) / 2, sigma, shape) for sigma, shape in parts)
        pooled = pool_runs([state(row, 0 if shared else data) for data, row in enumerate(kl)])
        covered.append(
            [
                interval(pooled, name)[0] <= x <= interval(pooled, name)[1]
                for name, x in truth.items()
            ]
        )
    assert np.mean(covered, 0).min() >= 0.9


def test_intervals_stay_in_range():
    pooled = pool_runs([state([0.01, 0.02], 0), state([30.0, 40.0], 1)])
    assert interval(pooled, "tv") == (0, 1)
    assert pooled["bound_low/cmi"] == 0 and pooled["bound/cmi"] > 1


def test_baselines_need_every_run():
    pooled = pool_runs([state([1, 2], 0), state([2, 3], 1, baselines=False)])
    assert (
        "bound/cmi" in pooled
        and not {"bound/li", "bound/negrea", "pathwise/negrea"} & pooled.keys()
    )


@pytest.mark.parametrize("data", [0, 1])
def test_a_diverged_run_is_not_dropped(data):
    assert all(
        map(math.isnan, pool_runs([state([1, 2]), state([2, 3], data, diverged=True)]).values())
    )


def test_a_run_whose_check_failed_is_refused():
    with pytest.raises(UnsupportedSetupError, match="not separable"):
        pool_runs([state([1, 2]), state([2, 3], problem="not separable")])


def test_unequal_lengths_warn():
    with pytest.warns(UserWarning, match="5 to 9 updates"):
        pool_runs([state([1, 2]), state([2, 3], updates=9)])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (state([2, 3], decision="erf"), "differ in `decision`"),
        (state([2, 3], hide_batches=True), "differ in `hide_batches`"),
        (state([2, 3], size=200), "size of the training set"),
        (state([1, 2]), "trained identically"),
        ({**state([2, 3]), "version": 99}, "format version 99"),
        (CMIBound(), "that has trained"),
        (3.5, "that has trained"),
        ("nowhere", "not the log folder"),
    ],
)
def test_refusals(other, message):
    with pytest.raises(ValueError, match=message):
        pool_runs([state([1, 2]), other])


def test_needs_a_list():
    with pytest.raises(ValueError, match="no runs"):
        pool_runs([])
    for one in (state([1, 2]), CMIBound()):
        with pytest.raises(TypeError, match="Pass a list"):
            pool_runs(one)


@pytest.mark.parametrize(
    "text", ['{"version": 1, "su', "[]", json.dumps({"version": 1, "sums": {}})]
)
def test_a_damaged_file_is_named(tmp_path, text):
    (tmp_path / "cmi_bound.json").write_text(text)
    with pytest.raises(ValueError, match=r"cmi_bound\.json (is damaged|cannot be read)"):
        pool_runs([tmp_path])
