import itertools
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binom

from lightning_cmi import UnsupportedSetupError
from lightning_cmi.functional._closed_forms import cmi_bound, cmi_k_bound, fano_error, iomi_bound
from lightning_cmi.functional._finite import exact_information
from tests.helpers.finite import information, literal_gap, random_problem, worst_loss

ROUNDING = 1e-13
ROOT_OF_ROUNDING = 1e-7  # The bounds take the root of an information that may be 0 up to rounding.
COIN, COPY, ZERO_ONE = [0.5, 0.5], torch.eye(2), 1 - torch.eye(2)


def literal(distribution, learner, k):
    """Apply the definitions to every ordered supersample, choice U and subset J, by no theorem."""
    n = learner.ndim - 1
    samples = list(np.ndindex(learner.shape[:-1]))
    result = {
        "iomi": information(np.array([distribution[list(s)].prod() * learner[s] for s in samples]))
    }
    result |= dict.fromkeys(
        ["cmi", "subset_information", "subset_bound", "individual_bound", "best_guess"], 0
    )
    with_supersample = []
    for flat in itertools.product(range(len(distribution)), repeat=k * n):
        weight = distribution[list(flat)].prod()
        joint = (
            learner[np.ix_(*np.reshape(flat, (n, k)))] / k**n
        )  # Of (U₁, ..., Uₙ, W), given the supersample.
        with_supersample.append(weight * joint.reshape(k**n, -1).sum(0))
        result["cmi"] += weight * information(joint)
        result["best_guess"] += weight * joint.reshape(k**n, -1).max(0).sum()
        if k == 2:
            hidden_sets = [itertools.combinations(range(n), n - m) for m in range(1, n + 1)]
            by_size = [
                np.array([information(joint.sum(hidden)) for hidden in sets])
                for sets in hidden_sets
            ]
            means = np.array([values.mean() for values in by_size])
            result["subset_information"] += weight * means
            result["subset_bound"] += weight * np.sqrt(2 * means / np.arange(1, n + 1))
            result["individual_bound"] += weight * np.sqrt(2 * by_size[0]).mean()
    return result | {"supersample_information": information(np.array(with_supersample))}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("examples", "n", "outputs"), [(5, 1, 3), (3, 2, 4), (2, 3, 3), (2, 4, 2)])
def test_every_key_matches_the_definitions(seed, examples, n, outputs):
    distribution, learner, loss = random_problem(seed, examples, n, outputs)
    result, expected = (
        exact_information(distribution, learner, loss),
        literal(distribution, learner, 2),
    )
    expected["gap"] = literal_gap(distribution, learner, loss)
    for key in ("gap", "iomi", "cmi", "subset_information", "subset_bound", "individual_bound"):
        value = result[key]
        tolerance = ROOT_OF_ROUNDING if key.endswith("bound") else ROUNDING
        np.testing.assert_allclose(value, expected[key], rtol=0, atol=tolerance, err_msg=key)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("examples", "n", "k"), [(2, 3, 2), (2, 3, 3), (3, 2, 3), (2, 2, 4), (3, 1, 5)]
)
def test_theorem_2_1_and_fano_for_any_k(seed, examples, n, k):
    distribution, learner, loss = random_problem(seed, examples, n, 4)
    result, expected = (
        exact_information(distribution, learner, loss, k=k),
        literal(distribution, learner, k),
    )
    # The library relies on this identity, so check it on terms computed from their definitions.
    assert expected["iomi"] == pytest.approx(
        expected["supersample_information"] + expected["cmi"], abs=ROUNDING
    )
    assert result["cmi"].item() == pytest.approx(expected["cmi"], abs=ROUNDING)
    assert result["cmi"] <= min(result["iomi"], n * math.log(k))
    assert fano_error(result["cmi"], n, k) <= 1 - expected["best_guess"]


@pytest.mark.parametrize("seed", range(12))
def test_theorem_2_2_cmi_rises_to_iomi(seed):
    n, outputs, ks = 2, 3, [2, 3, 4, 8, 32, 200]
    problem = random_problem(seed, 2, n, outputs)
    results = [exact_information(*problem, k=k) for k in ks]
    shortfall = torch.stack([result["iomi"] - result["cmi"] for result in results])
    assert (shortfall >= 0).all() and (shortfall.diff() <= ROUNDING).all()
    # KL is at most chi-squared, whose mean Hoeffding's decomposition puts below (W - 1)/k.
    assert (shortfall <= (outputs - 1) / torch.tensor(ks)).all()


@pytest.mark.parametrize("seed", range(60))
def test_section_3_on_random_learners(seed):
    examples, n = [(2, 1), (2, 2), (2, 5), (3, 3), (4, 2)][seed % 5]
    distribution, learner, _ = random_problem(seed, examples, n, outputs=2 + seed % 3)
    loss = worst_loss(distribution, learner)
    result = exact_information(distribution, learner, loss)
    sizes = torch.arange(1, n + 1)
    eq_3 = cmi_bound(result["subset_information"], sizes)

    # Theorem 3.2 (eq. 4), ending at the CMI itself.
    assert ((result["subset_information"] / sizes).diff() >= -ROUNDING).all()
    assert result["subset_information"][-1].item() == pytest.approx(
        result["cmi"].item(), abs=ROUNDING
    )
    # Theorems 3.4 and 3.1, then eqs. 3 and 5, each at least the one before.
    chain = [
        result["gap"],
        result["individual_bound"],
        result["subset_bound"],
        eq_3,
        cmi_bound(result["cmi"], n),
    ]
    for lower, upper in itertools.pairwise(chain):
        assert (lower <= upper + ROOT_OF_ROUNDING).all()
    # Theorems 1.1, 1.3 and B.1.
    bounds = [iomi_bound(result["iomi"], n), cmi_k_bound(result["iomi"], n, math.inf)]
    for k in (3, 5):
        cmi = exact_information(distribution, learner, loss, k=k)["cmi"]
        bounds += [cmi_bound(cmi, n), cmi_k_bound(cmi, n, k)]
    assert result["gap"] <= min(bounds) + ROUNDING


@pytest.mark.parametrize("k", [2, 7, 10_000])
def test_memorising_one_toss_has_a_known_cmi(k):
    copies = np.arange(
        k
    )  # How many other candidates equal the member; it is then one of 1 + copies.
    expected = binom.pmf(copies, k - 1, 0.5) @ np.log(k / (1 + copies))
    assert exact_information(COIN, COPY, ZERO_ONE, k=k)["cmi"].item() == pytest.approx(
        expected, abs=1e-12
    )


def test_a_faint_signal_keeps_its_digits_and_the_bounds_are_tight():
    # The output copies the toss with probability ½ + ε. To first order, Theorems 1.1 and 3.4 then
    # equal the gap ε.
    epsilon = 2.0**-30
    result = exact_information(COIN, 0.5 + epsilon * (2 * COPY.double() - 1), ZERO_ONE)
    for value in (result["gap"], iomi_bound(result["iomi"], 1), result["individual_bound"]):
        assert value.item() == pytest.approx(epsilon, rel=1e-6, abs=0)


def test_a_smaller_information_need_not_give_a_smaller_bound():
    # One memorised toss: IOMI = ln 2 and CMI is half of that, but Theorem 1.3 pays a factor of 4
    # under its root.
    result = exact_information(COIN, COPY, ZERO_ONE)
    assert (cmi_bound(result["cmi"], 1) / iomi_bound(result["iomi"], 1)).item() == pytest.approx(
        math.sqrt(2)
    )
    # Nor may the CMI go into Theorem 1.1: the result is below the gap.
    assert iomi_bound(result["cmi"], 1) < result["gap"]


def test_a_learner_that_ignores_the_data_gives_zero():
    learner = torch.tensor([0.1, 0.2, 0.7]).expand(3, 3, 3, 3)
    result = exact_information([0.2, 0.3, 0.5], learner, torch.eye(3), k=4)
    for key in result.keys() - {"risk", "train_loss", "squared_change"}:
        assert result[key].abs().max() < ROUNDING


@pytest.mark.parametrize("rare", [0, 1e-200])
def test_an_example_that_never_occurs_changes_nothing(rare):
    memoriser = torch.eye(9).view(3, 3, 9)
    loss = torch.rand(3, 9, generator=torch.Generator().manual_seed(0))
    expected = exact_information([0.3, 0.7], memoriser[:2, :2], loss[:2], k=3)
    torch.testing.assert_close(exact_information([0.3, 0.7, rare], memoriser, loss, k=3), expected)


def test_lists_arrays_and_tensors_agree_and_are_left_unchanged():
    problem = random_problem(0, 3, 2, 4)
    expected = exact_information(*problem)
    tensors = [torch.tensor(table, requires_grad=True) for table in problem]
    for form in (tensors, [table.tolist() for table in problem]):
        torch.testing.assert_close(exact_information(*form), expected, rtol=0, atol=0)
    assert all(
        np.array_equal(tensor.detach(), table)
        for tensor, table in zip(tensors, problem, strict=True)
    )
    torch.testing.assert_close(
        exact_information(*(table.float() for table in tensors)), expected, rtol=0, atol=1e-6
    )


@pytest.mark.parametrize(("n", "k"), [(13, 2), (40, 2), (2, 2236), (1, 10**30)])
def test_a_large_problem_is_refused_before_its_values_are_read(n, k):
    learner = torch.tensor(math.nan).expand(
        [2] * (n + 1)
    )  # With n = 40, a copy would take terabytes.
    with pytest.raises(UnsupportedSetupError, match=r"over the limit of 10\^7. Lower n, k or Z"):
        exact_information(COIN, learner, ZERO_ONE, k=k)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"distribution": [3, 1]}, "distribution must hold probabilities"),
        ({"distribution": [1.5, -0.5]}, "least entry is -0.5"),
        ({"distribution": [COIN]}, r"distribution must have shape \(Z,\)"),
        (
            {"learner": [[0.9, 0.8], [0.1, 0.2]]},
            "learner must hold probabilities .* from 0.3 to 1.7",
        ),
        ({"learner": [[math.nan, 1], [0, 1]]}, "learner must hold probabilities"),
        ({"learner": COIN}, "one axis of length 2 per training example"),
        ({"learner": torch.full((4, 2), 0.5)}, "one axis of length 2 per training example"),
        ({"loss": torch.zeros(3, 2)}, r"loss must have shape \(examples, outputs\) = \(2, 2\)"),
        ({"loss": 2 * ZERO_ONE}, "runs from 0 to 2. Rescale"),
        ({"loss": math.nan * ZERO_ONE}, "loss must lie in"),
        ({"k": 1}, "k must be a whole number"),
        ({"k": 2.5}, "k must be a whole number"),
        ({"k": math.inf}, "tends to 'iomi'"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        exact_information(**{"distribution": COIN, "learner": COPY, "loss": ZERO_ONE} | change)


def test_the_example_saves_its_picture_and_its_bounds_exceed_the_gap(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "exact_information.py"))
    output = tmp_path / "new folder" / "picture.png"
    example["main"](["--output", str(output)])
    assert output.read_bytes().startswith(b"\x89PNG")
    *bounds, gap = (float(line.split()[0]) for line in capsys.readouterr().out.splitlines()[1:-1])
    assert len(bounds) == 6 and 0 < gap < min(bounds)
