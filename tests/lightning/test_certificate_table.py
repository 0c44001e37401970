"""The table that ``RiskCertificate`` prints when a fit ends."""

import math
import re

import pytest

from lightning_cmi._lightning.advice import conclusion
from lightning_cmi._lightning.certificate_table import certificate_table
from lightning_cmi._lightning.constant_prediction import VersusConstant
from lightning_cmi._lightning.table import Task
from tests.helpers.certificates import made_up


def table(*, loss_kind="error", constant_error=None, **result):
    """The table and the next step, without wrapping."""
    versus = constant_error and VersusConstant(1000, 0.0, constant_error, is_better=None)
    lines, need, _ = certificate_table(*made_up(**result), Task(loss_kind, versus))
    return "\n".join([*lines, *conclusion([need] if need else [], versus)])


def risk(**result):
    return made_up(**result)[0].compute()["certificate/risk"].item()


def test_one_sentence_has_the_result_rounded_up_and_what_it_rests_on():
    result = {"information": 0.0101, "confidence": 0.975, "choices": 1000}
    assert 0.0632 < risk(**result) < 0.06325  # so rounding to the nearest would go down
    assert " ".join(table(**result).splitlines()[1:3]) == (
        "With 97.5% confidence, the true error of this model is at most 6.33% (n = 60,000 training "
        "examples, valid for any choice among 1,000 models fixed beforehand)."
    )
    assert "valid for 1 model fixed beforehand" in table() and "vacuous" not in table()


@pytest.mark.parametrize("loss", [0.03, 0.6])
def test_a_loss_of_ones_own_is_not_called_an_error(loss):
    text = table(loss_kind="loss", loss=loss)
    assert "expected loss" in text and "error" not in text and "classes" not in text


def test_the_budget_is_split_into_information_and_constants():
    text = table(n=1000, num_folds=2, information=0.02, choices=100)
    parts = [0.02, 2 * math.log(2 * math.sqrt(500) / 0.05) / 1000, 2 * math.log(100) / 1000]
    shown = re.findall(r"(?:information|confidence|choices) +([\d.]+) +(\d+)%", text)
    assert shown == [(f"{part:.3g}", f"{100 * part / sum(parts):.0f}") for part in parts]
    assert re.search(rf"nats per example +{sum(parts):.3g}\n", text)
    assert re.search(r"information +-0.0001\n", table(information=-1e-4))


@pytest.mark.parametrize(
    ("result", "named", "not_named"),
    [
        ({"loss": 0.6}, "Most of the certificate is the training error", "times the noise"),
        ({"loss": 0.6, "information": 50}, "times the noise", "less noise"),
        ({"loss": 0.6, "information": 50, "constant_error": 0.5}, "train longer", "the noise"),
        ({"information": 3}, "times the noise (`beta=", "folds (`"),
        ({"n": 30}, "fewer folds (`num_folds=2`), or train on more data.", "the noise"),
        ({"n": 10, "num_folds": 2}, "Next: train on more data.", "fewer folds"),
        ({"n": 300, "choices": 10**30}, "fewer `choices`", "the noise"),
    ],
)
def test_a_vacuous_certificate_gets_the_remedy_for_what_dominates(result, named, not_named):
    text = table(**result)
    assert "vacuous" in text and named in text and not_named not in text
    assert "A setting that you change after this run depends on the data" in text


@pytest.mark.parametrize(("n", "information"), [(60_000, 0.8), (60_000, 500), (300, 2)])
def test_the_advised_noise_would_end_the_vacuity(n, information):
    (factor,) = re.findall(r"try (\S+) times", table(n=n, information=information))
    assert 0.2 < risk(n=n, information=information / float(factor) ** 2) < 0.3


def test_vacuous_means_no_better_than_a_constant_prediction():
    assert risk(information=0.01) < 0.1 < 0.5 < risk(information=1) < 0.9 < risk(information=3)
    assert "may be vacuous" in table(information=1)  # nothing is known of the labels
    assert "%    vacuous" in table(information=1, constant_error=0.5)
    assert "vacuous" not in table(information=1, constant_error=0.9)
    assert "label has 90.0% error" in table(information=3, constant_error=0.9)
    assert "%    vacuous" in table(information=0.01, constant_error=0.05)  # a rare class


def test_a_run_without_a_certificate_says_why_and_warnings_are_counted():
    for text in (table(loss=math.nan), table(information=math.inf, loss=None)):
        assert "diverged" in text and "confidence" not in text
    assert "is not known" in table(loss=None)
    assert "1 warning(s) apply" in table(warnings=["Something looks wrong."])
