"""A quick, seeded version of the random-label study in tests/validation."""

from dataclasses import replace

import pytest
import torch

from lightning_cmi.metrics import _pairs
from tests.validation import random_labels, reference
from tests.validation.random_labels import Case, estimate, study, violations

# Few steps and many pairs give the most evidence per second.
# The shifts are such that bound/tv is near ½.
SMALL = Case(n=64, dimensions=160, steps=4, lr=2.0, beta=2000, data_sets=8)
ADAM = {"adam_noise": 0.03, "lr": 0.05}
CASES = {
    "full batch": SMALL,
    "minibatches": replace(SMALL, batch_size=32, beta=1000),
    "dropout": replace(SMALL, dropout=0.3),
    "clipping": replace(SMALL, clip=0.02, beta=20_000),
    "noisy Adam": replace(SMALL, batch_size=32, **ADAM),
    "hidden batches": replace(SMALL, batch_size=32, hidden=True),
    "hidden batches with Adam": replace(SMALL, batch_size=32, hidden=True, **ADAM),
}


@pytest.mark.parametrize("name", CASES)
def test_the_bounds_stand_above_the_true_gap_and_the_identities_hold(name):
    results = study(CASES[name])
    assert violations(results) == []
    assert (
        0.1 < estimate(results, "gap")[0] < estimate(results, "bound/tv")[0] < 0.8
    )  # neither side is trivial


@pytest.mark.parametrize(
    ("wrong", "caught"),
    [
        (lambda square, product: square / 2 + product, "Δ - Δ t"),  # the sign of the noise
        (
            lambda square, product: square / 32 - product / 4,
            "bound/tv",
        ),  # a shift four times too small
        (lambda square, product: square - product, "t - t²"),  # the ½ left out
    ],
)
def test_the_study_catches_a_wrong_likelihood_ratio(monkeypatch, wrong, caught):
    monkeypatch.setattr(_pairs, "llr_increment", wrong)
    assert caught in violations(study(replace(SMALL, n=256, dimensions=640, steps=1, beta=100_000)))


def test_the_product_agrees_with_the_plain_simulation_on_the_same_draws(monkeypatch):
    case, noises, seen = Case(beta=1000, steps=5, runs=4), [], []
    configure, fit = random_labels.Logistic.configure_optimizers, random_labels.fit

    def recording_optimizer(module):
        optimizer = configure(module)
        optimizer.register_observer(lambda update: noises.append(update.noise[0].double()))
        return optimizer

    def recording_fit(case, train, held_out, seed):
        result = fit(case, train, held_out, seed)
        pairs = result[0].pairs()
        seen[:] = zip(train[pairs["member"]], held_out[pairs["twin"]], strict=True)
        return result

    monkeypatch.setattr(random_labels.Logistic, "configure_optimizers", recording_optimizer)
    monkeypatch.setattr(random_labels, "fit", recording_fit)
    ours = random_labels.one_data_set(case, seed=0)
    x, y = (torch.stack(part)[:, None, None].double().numpy() for part in seen)
    noise = torch.stack(noises).reshape(1, case.runs, case.steps, 1, -1).movedim(2, 0)
    assert len(noise.unique()) == noise.numel()  # no run repeats another's noise
    for key, value in reference.follow(x, y, noise.numpy(), case.beta, case.lr).items():
        assert float(ours[key]) == pytest.approx(value.item(), rel=1e-5), key


def test_the_plain_simulation_gives_the_known_table():
    results = reference.simulate(300, data_sets=100, runs=12)
    known = {
        "gap": 0.390,
        "bound/tv": 0.733,
        "bound/cmi_per_pair": 0.883,
        "bound/cmi": 0.883,
        "pathwise/cmi": 0.803,
    }
    assert {key: estimate(results, key)[0] for key in results} == pytest.approx(known, abs=0.015)


def test_the_command_fails_on_a_violation(monkeypatch, capsys):
    monkeypatch.setattr(random_labels, "CASES", {"tiny": replace(SMALL, steps=1, data_sets=4)})
    random_labels.main([])
    assert "tiny | 4 × 1 | 0." in capsys.readouterr().out
    monkeypatch.setattr(
        random_labels.Logistic, "mistakes", lambda self, x, y: torch.full_like(y, -9.0)
    )
    with pytest.raises(SystemExit, match="tiny: bound/cmi"):
        random_labels.main([])
