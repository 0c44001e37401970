"""Generated trainings are exact, or stop for a coupling.

`tests.validation.generated` runs thousands.
"""

import pytest

from tests.helpers.generated.outcome import outcome_of
from tests.helpers.generated.recipe import draw_recipe, with_folds

pytestmark = pytest.mark.exactness
#: Each of these has shown a fault.
ONCE_FAULTY = [110, 163, 416, 433, 491, 508, 523, 865, 1412, 1777, 2625, 3206]
ONCE_FAULTY_WITH_FOLDS = [36, 54, 434, 465, 2280]


@pytest.mark.parametrize("seed", [*range(36), *ONCE_FAULTY])
def test_no_value_is_wrong_and_no_separable_step_stops(seed):
    recipe = draw_recipe(seed)
    outcome = outcome_of(recipe)
    assert outcome.result == "exact" or (outcome.result == "stopped" and recipe.may_stop), outcome


@pytest.mark.parametrize("seed", [*range(3), *ONCE_FAULTY_WITH_FOLDS])
def test_no_folds_llr_is_wrong_and_no_separable_step_stops(seed):
    recipe = with_folds(draw_recipe(seed))
    assert "folds" in recipe.watchers
    outcome = outcome_of(recipe)
    assert outcome.result == "exact" or (outcome.result == "stopped" and recipe.may_stop), outcome


def test_a_mask_that_varies_only_between_parts_of_the_pool_is_not_taken_for_blank():
    assert outcome_of(draw_recipe(622)).result == "exact"
