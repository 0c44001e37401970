import math
from statistics import NormalDist
from types import SimpleNamespace

import pytest
import torch

from lightning_cmi import CMIBound, LangevinDynamics, UnsupportedSetupError, find_noise
from lightning_cmi._report.noise_goals import Lowest, Target, Trial, next_noise
from lightning_cmi.functional._noise import noise_factor
from tests.helpers.setups import Setup, fit, learnable

DRAWS = torch.randn(2, 4000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def llr_of(size):
    return size**2 / 2 + size * DRAWS[0]


def variation(llr):
    return float(torch.tanh(llr / 2).abs().mean())


def logging(curve, key="bound/tv"):
    """A `train` whose Trainer has only the logged value."""
    return lambda noise: SimpleNamespace(callback_metrics={key: torch.tensor(curve(noise))})


def constant_shifts(noise):
    return 2 * NormalDist().cdf(0.5 / noise) - 1


def training(noise, optimizer=LangevinDynamics):
    setup = Setup(
        data=learnable,
        size=64,
        optimizer=lambda net: optimizer(net.parameters(), lr=1.0, noise_std=noise),
    )
    setup.loader = lambda data: {"batch_size": 64}
    torch.manual_seed(1)
    return fit(
        setup, CMIBound(learnable(64)), max_epochs=3, precision="32-true", limit_val_batches=0
    )


@pytest.mark.parametrize("size", [0.01, 0.5, 1.35, 3, 10, 1000])
@pytest.mark.parametrize(("target", "off"), [(0.1, 1.5), (0.5, 1.5), (0.8, 2)])
def test_the_forecast_against_constant_shifts(size, target, off):
    exact = size / (2 * NormalDist().inv_cdf((1 + target) / 2))
    assert 1 / off < noise_factor(llr_of(size), target) / exact < off


@pytest.mark.parametrize("start", [0.01, 100])
@pytest.mark.parametrize(
    "size",
    [
        lambda noise: 1 / noise,
        lambda noise: (2 * DRAWS[1]).exp() / noise,
        lambda noise: DRAWS[1].exp() / noise**0.5,
        lambda noise: DRAWS[1].exp() / noise**2,
        lambda noise: 1 / noise + noise / 60,  # much noise blows the gradients up
    ],
)
def test_six_trials_reach_the_target(size, start):
    goal, trials, noise = Target("bound/tv", 0.5), [], start
    while len(trials) < 6 and not goal.is_met(trials):
        llr = llr_of(size(noise))
        trials.append(Trial(noise, "trained", variation(llr), llr=llr))
        noise = next_noise(goal, trials)
    assert variation(llr_of(size(goal.suggestion(trials)))) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("start", [0.01, 1, 100])
def test_the_lowest_bound_between_two_plateaus(start):
    goal, trials, noise = Lowest("risk/bound"), [], start
    for _ in range(6):
        trials.append(
            Trial(
                noise, "trained", min(0.1 + math.log(noise) ** 2 / 5, 0.9), llr=llr_of(0.3 / noise)
            )
        )
        noise = next_noise(goal, trials)
    assert 0.7 < goal.suggestion(trials) < 1.4 and goal.shortfall(trials) is None


def test_real_trainings_from_a_refused_start(said):
    search = find_noise(training, 1e-9)
    assert search.results["outcome"][0] == "refused" and math.isnan(search.results["bound/tv"][0])
    assert float(training(search.suggestion()).callback_metrics["bound/tv"]) == pytest.approx(
        0.5, abs=0.05
    )
    assert (
        sum(line.startswith("find_noise, training") for line in said)
        == len(search.results["noise"])
        <= 6
    )
    assert sum("fresh seeds" in line for line in said) == 1
    curve, refused, target, suggestion = search.plot(suggest=True).axes[0].lines
    assert (
        list(curve.get_xdata()) == sorted(search.results["noise"][1:])
        and refused.get_xdata()[0] == 1e-9
    )
    assert (target.get_ydata()[0], suggestion.get_xdata()[0]) == (0.5, search.suggestion())


def test_divergence_is_survived():
    search = find_noise(
        logging(lambda noise: constant_shifts(noise) if noise < 1.5 else math.nan), 75
    )
    assert search.results["outcome"][:3] == ["diverged", "diverged", "trained"]
    assert constant_shifts(search.suggestion()) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("curve", "message"),
    [
        (
            lambda noise: constant_shifts(noise) if noise < 0.2 else math.nan,
            "out of reach.*more data",
        ),
        (lambda noise: 0.3 * constant_shifts(noise), "out of reach.*already lower"),
        (lambda noise: math.nan, "No training gave a value"),
    ],
)
def test_a_target_out_of_reach(curve, message):
    with pytest.warns(UserWarning, match=message):
        search = find_noise(logging(curve), 0.1)
    assert search.suggestion() is None and len(search.results["noise"]) == 6


def test_a_target_between_two_trials_is_interpolated():
    with pytest.warns(UserWarning, match="interpolated, and untried"):
        assert (
            0.5 < find_noise(logging(lambda noise: 0.7 if noise < 1 else 0.3), 0.8).suggestion() < 2
        )


def test_another_key():
    assert find_noise(
        logging(lambda noise: noise**-0.7, "bound/li"), 1e3, key="bound/li"
    ).suggestion() ** -0.7 == (pytest.approx(0.5, abs=0.05))


def test_a_refusal_that_the_noise_does_not_cause_is_raised():
    with pytest.raises(UnsupportedSetupError, match="adds no noise"):
        find_noise(
            lambda noise: training(
                noise, lambda params, lr, noise_std: torch.optim.SGD(params, lr)
            ),
            0.1,
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": 0}, "`start` is 0"),
        ({"target": 1}, "below 1"),
        ({"max_runs": 0}, "`max_runs` is 0"),
        ({"key": "risk/bound"}, "no `risk/bound`.*LeaveOneOutBound"),
        ({"train": lambda noise: None}, "must return its Trainer"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        find_noise(**{"train": logging(constant_shifts), "start": 1} | change)


@pytest.mark.parametrize(
    ("key", "value", "start", "max_runs"),
    [
        ("bound/tv", 0.9, 1, 1000),
        ("bound/tv", 0.1, 1, 1000),
        ("bound/cmi", 0, 1e-290, 20),
        ("risk/bound", 1, 1, 6),
    ],
)
def test_a_value_that_ignores_the_noise_ends_the_search_with_its_trials(
    key, value, start, max_runs
):
    with pytest.warns(UserWarning, match="the same at every noise.*passes its argument"):
        search = find_noise(logging(lambda noise: value, key), start, key=key, max_runs=max_runs)
    assert 2 < len(search.results["noise"]) < 50 and set(search.results["outcome"]) == {"trained"}
