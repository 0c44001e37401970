"""Models: exact against the literal oracle, on the expected engine, with training untouched."""

from dataclasses import replace

import pytest

from tests.helpers.checks import check
from tests.helpers.models import MODELS

pytestmark = pytest.mark.exactness


@pytest.mark.parametrize("name", MODELS)
def test_model_is_exact_and_untouched(name):
    check(MODELS[name])


@pytest.mark.parametrize("name", ["mlp", "transformer", "custom with dropout"])
def test_batches_of_one(name):
    check(replace(MODELS[name], size=4, loader=lambda data: {"batch_size": 1}), max_epochs=1)


@pytest.mark.parametrize("engine", ["per_example", "replay"])
@pytest.mark.parametrize("name", ["conv", "dropout", "tied"])
def test_other_engines_give_the_same_numbers(name, engine):
    check(replace(MODELS[name], callback={"engine": engine}, engine=engine))
