"""The tutorial example's five problems against enumeration or simulation, and their command."""

import numpy as np
import pytest
import torch
from scipy.special import rel_entr

from examples.tutorial import gaussian_mean, least_squares, one_hot, shifted_target, thresholds
from examples.tutorial.__main__ import main
from lightning_cmi.functional import (
    domain_adaptation_bound,
    exact_information,
    leave_one_out_cmi_bound,
    stability_cmi_bound,
)
from tests.helpers.finite import information


@pytest.mark.parametrize("problem", [gaussian_mean, one_hot, thresholds, shifted_target])
def test_every_bound_is_above_the_exact_gap(problem):
    for n in problem.SIZES[:8]:
        gap, *bounds = problem.values(n).values()
        assert 0 < gap < min(bounds)


def test_the_gaussian_mean_has_the_known_ratios():
    gap, *bounds = gaussian_mean.values(7).values()
    assert [bound / gap for bound in bounds] == pytest.approx([3.450976, 2.747500], abs=1e-6)


@pytest.mark.parametrize(("n", "d"), [(1, 2), (3, 2), (3, 4)])
def test_one_hot_matches_enumeration(n, d):
    counts = np.eye(d)[np.indices((d,) * n)].sum(0).reshape(-1, d)
    outputs, output_of = np.unique(counts, axis=0, return_inverse=True)
    learner = np.eye(len(outputs))[output_of].reshape(*(d,) * n, -1)
    exact = exact_information(np.full(d, 1 / d), learner, 1 - outputs.T / n)
    given_first = learner.reshape(d, -1, len(outputs)).mean(1)
    by_pair = [information(given_first[list(pair)] / 2) for pair in np.ndindex(d, d)]
    stability = stability_cmi_bound(exact["stability_information"], exact["squared_change"])
    expected = [exact["gap"].item(), np.sqrt(2 * np.mean(by_pair)), stability.item()]
    assert list(one_hot.values(n, d).values()) == pytest.approx(expected)


@pytest.mark.parametrize("n", [1, 3])
def test_thresholds_match_enumeration(n):
    points = np.indices((6,) * n)
    learner = np.eye(7)[np.where(points >= 3, points, 6).min(0)]
    loss = (np.arange(6)[:, None] >= np.arange(7)) != (np.arange(6)[:, None] >= 3)
    exact = exact_information(np.full(6, 1 / 6), learner, loss)
    gap, _, bound = thresholds.values(n, num_points=6).values()
    assert gap == pytest.approx(exact["gap"].item())
    expected = leave_one_out_cmi_bound(exact["leave_one_out_information"], n, exact["train_loss"])
    assert bound == pytest.approx(expected.item())


@pytest.mark.parametrize("n", [1, 5])
def test_the_shifted_target_matches_enumeration(n):
    source, target, loss = shifted_target.SOURCE, shifted_target.TARGET, shifted_target.LOSS
    learner = np.eye(2)[(np.indices((2,) * n).sum(0) > n / 2).astype(int)]
    exact = exact_information(source, learner, loss)
    expected = domain_adaptation_bound(
        exact["individual_information"], rel_entr(source, target).sum()
    )
    gap, _, bound = shifted_target.values(n).values()
    assert gap == pytest.approx(0.5 - exact["train_loss"].item())  # the target's coin is fair
    assert bound == pytest.approx(expected.item())


def test_least_squares_has_the_gap_of_a_held_out_set_and_its_sde_follows_sgd():
    runs, held_out = least_squares.Runs(8, 20_000), least_squares.Runs(9, 20_000)
    weights = runs.sgd()
    test, train = (x.residuals(weights).square().clamp(max=1).mean() for x in (held_out, runs))
    assert runs.gap(weights) == pytest.approx(float(test - train), abs=0.004)  # 3 standard errors
    of_sde, _ = runs.sde()
    torch.testing.assert_close(of_sde.mean(0), weights.mean(0), atol=0.005, rtol=0)
    torch.testing.assert_close(of_sde.std(0), weights.std(0), atol=0, rtol=0.03)


def test_the_command_saves_its_picture(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(least_squares, "SIZES", [8, 16])
    monkeypatch.setattr(one_hot, "SIZES", [1, 64])
    main(["--output", str(output := tmp_path / "new folder" / "picture.png")])
    assert output.read_bytes().startswith(b"\x89PNG")
    *_, sde_gap, bound, sgd_gap, _ = capsys.readouterr().out.splitlines()
    assert 0 < float(sde_gap.split()[0]) < float(bound.split()[0])
    assert float(sgd_gap.split()[0]) == pytest.approx(float(sde_gap.split()[0]), rel=0.1)
