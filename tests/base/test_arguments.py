import pytest

from lightning_cmi import CMIBound, GradientDispersion
from lightning_cmi.metrics import OptimizedCMI
from tests.helpers import toys
from tests.helpers.setups import Setup, fit


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (OptimizedCMI, "num_pairs"),
        (GradientDispersion, "num_probes"),
        (lambda **workers: toys.study().run("never made", **workers), "max_workers"),
    ],
)
def test_a_count_past_its_limit_is_refused_at_once(make, name):
    with pytest.raises(
        ValueError, match=f"`{name}` is '1e9', which is past its limit. Set it to at most 1"
    ):
        make(**{name: "1e9"})


def test_a_huge_number_of_pairs_or_twins_means_all_of_them():
    fit(
        Setup(),
        callback := CMIBound(num_pairs=10**9),
        callbacks=[GradientDispersion(num_twins=10**9)],
        max_steps=1,
    )
    assert len(callback.pairs()["llr"]) == 8
