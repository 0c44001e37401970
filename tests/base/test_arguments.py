import pytest

from lightning_cmi import CMIBound, GradientDispersion
from lightning_cmi.metrics import OptimizedCMI
from tests.helpers import toys


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (CMIBound, "num_pairs"),
        (OptimizedCMI, "num_pairs"),
        (GradientDispersion, "num_twins"),
        (GradientDispersion, "num_probes"),
        (lambda **workers: toys.study().run("never made", **workers), "max_workers"),
    ],
)
def test_a_count_past_its_limit_is_refused_at_once(make, name):
    with pytest.raises(ValueError, match=f"`{name}` is '1e9', which is past its limit. Set it to at most 1"):
        make(**{name: "1e9"})
