"""The leave-one-out metrics and functions, against plain Python formulas and known answers."""

import math

import pytest
import torch
from scipy import integrate, stats

from lightning_cmi.functional import control_increment, leave_one_out_bound, llr_increment
from lightning_cmi.functional._intervals import standard_error
from lightning_cmi.functional._leave_one_out import hidden_control_increment
from lightning_cmi.functional._sums import hidden_log_ratio
from lightning_cmi.metrics import LeaveOneOut
from tests.helpers.leave_one_out import literal_keys
from tests.helpers.processes import in_two_processes
from tests.validation import leave_one_out as validation


def draws(scale, members=10, steps=6):
    """‖δ‖² and ⟨ε, δ⟩ as (steps, members), of which a third are 0, and the members' loss."""
    generator, like = torch.Generator().manual_seed(0), {"dtype": torch.float64}
    sizes = scale * (torch.rand(steps, members, generator=generator, **like) - 1 / 3).clamp_min(0)
    noise = torch.randn(steps, members, generator=generator, **like)
    return sizes**2, sizes * noise, torch.rand(members, generator=generator, **like)


def feed(squared, products, loss, **options):
    metric = LeaveOneOut(len(loss), **options)
    for terms in zip(squared, products, strict=True):
        metric.update(*terms)
    metric.set_loss(loss)
    return metric


@pytest.mark.parametrize("scale", [1e-3, 1.0, 4.0])
@pytest.mark.parametrize("capped", [False, True])
def test_the_value_and_the_interval_are_those_of_the_formulas(scale, capped):
    squared, products, loss = draws(scale)
    products += (
        3 * squared.sqrt() * capped
    )  # which drives L above its cap, but for the smallest shifts
    paths = torch.stack([squared / 2 - products, squared], 2).transpose(0, 1).tolist()
    expected, metric = literal_keys(paths, loss.tolist()), feed(squared, products, loss)
    found = [metric.compute().item(), *metric.interval().tolist()]
    assert found == pytest.approx(
        [expected[f"risk{end}/bound"] for end in ("", "_low", "_high")], rel=1e-7
    )
    assert leave_one_out_bound(metric.llr, loss, metric.control) == metric.compute()


@pytest.mark.parametrize(("llr", "variance"), [(0.0, 0.0), (-2.0, 0.5), (-4.0, 3.0), (5.0, 9.0)])
def test_the_control_variate_has_mean_0_in_the_run_that_has_the_member(llr, variance):
    before, size, rate = [torch.tensor(x, dtype=torch.float64) for x in (llr, variance)], 1.5, 0.3
    noise = torch.linspace(-12, 12, 2001, dtype=torch.float64)

    def mean(values):
        return integrate.simpson(values.numpy() * stats.norm.pdf(noise), x=noise)

    def hidden(evidence):
        return hidden_control_increment(hidden_log_ratio(evidence, rate), *before)

    known = control_increment(before[0] * 0 + size**2, size * noise, *before)
    mixed = rate * hidden(size * noise + size**2 / 2) + (1 - rate) * hidden(
        size * noise - size**2 / 2
    )
    assert [mean(known), mean(mixed)] == pytest.approx([0, 0], abs=1e-9) and mean(known**2) > 1e-6


@pytest.mark.parametrize("product", [-1e4, 1e4])
def test_a_ratio_that_would_overflow_does_not(product):
    terms = torch.full((3, 2), 100.0), torch.full((3, 2), product)
    metric = feed(*terms, torch.zeros(2))
    assert (
        torch.equal(metric.llr.float(), llr_increment(*terms).sum(0))
        and metric.interval().isfinite().all()
    )


def test_the_loss_must_be_that_of_the_current_weights():
    metric = feed(*draws(1.0))
    metric.update(torch.ones(10), torch.ones(10))
    for unready in (metric, LeaveOneOut(3)):
        with pytest.raises(RuntimeError, match="call `set_loss`"):
            unready.interval()
    with pytest.raises(ValueError, match=r"must lie in \[0, 1\]"):
        metric.set_loss(torch.full((10,), 1.5))
    with pytest.raises(TypeError, match="Use `update`"):
        metric(torch.ones(10), torch.ones(10))
    metric.set_loss(torch.zeros(10))
    with_zeros = metric.compute()
    metric.set_loss(torch.ones(10))
    assert metric.compute() > with_zeros


def test_a_saved_metric_loads_and_one_member_gives_no_interval():
    metric, loaded = feed(*draws(1.0)), LeaveOneOut(10)
    loaded.load_state_dict(metric.state_dict())
    assert torch.equal(loaded.interval(), metric.interval())
    assert feed(*draws(1.0, members=1)).interval().tolist() == [-math.inf, math.inf]


def test_two_processes_join_their_members_and_the_interval_is_no_narrower(tmp_path):
    def follow(rank):
        metric = feed(*(x[..., rank::2] for x in draws(1.0)))
        return metric.compute(), metric.interval()

    whole, ((value, (low, high)), _) = feed(*draws(1.0)), in_two_processes(follow, tmp_path)
    assert (
        value == pytest.approx(whole.compute())
        and low <= whole.interval()[0]
        and whole.interval()[1] <= high
    )


@pytest.mark.parametrize(
    "case", [list(validation.KNOWN)[k] for k in (2, 5)], ids=["known", "hidden"]
)
def test_known_answers(case):
    torch.manual_seed(0)
    for values, expected in zip(
        validation.known_answers(*case, count=1000), validation.KNOWN[case], strict=True
    ):
        assert abs(values.mean() - expected) < 3 * standard_error(values) < 0.04


def test_each_members_estimate_is_its_loss_when_it_is_really_left_out():
    torch.manual_seed(0)
    train, bound, left_out = validation.against_retraining(rate=1, beta=30, count=300)
    error = ((bound.var(0) + left_out.var(0)) / 300).sqrt()
    assert ((bound - left_out).mean(0).abs() < 3.5 * error).all()
    assert (left_out - train).mean() > 5 * (left_out - bound).mean().abs()
