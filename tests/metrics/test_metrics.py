"""The metrics over pairs, against the formulas written out in plain Python."""

import io
import math
import pickle
from functools import partial
from statistics import fmean

import numpy as np
import pytest
import torch
from matplotlib import pyplot as plt
from torchmetrics import MetricCollection

from lightning_cmi.metrics import CMI, Li, Negrea, OptimizedCMI, TotalVariation
from tests.helpers.oracle import THETA
from tests.helpers.processes import in_two_processes
from tests.helpers.setups import Module, Setup, fit

METRICS = {
    "tv": TotalVariation,
    **{decision: partial(CMI, decision=decision) for decision in THETA},
    "opt": OptimizedCMI,
    "li": Li,
    "negrea": Negrea,
}
each = pytest.mark.parametrize("name", METRICS)
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


def draws(pairs=10, steps=8, scale=0.5):
    """Shifts (steps, pairs, 3), a third of them 0, and the pairs' shared noise (steps, 1, 3)."""
    rng = np.random.default_rng(0)
    shifts = scale * rng.normal(size=(steps, pairs, 3)) * (rng.random((steps, pairs, 1)) < 2 / 3)
    return shifts, rng.normal(size=(steps, 1, 3))


def arguments(metric, shifts, noise):
    for shift, epsilon in zip(torch.tensor(shifts), torch.tensor(noise), strict=True):
        numbers = shift.square().sum(1), (shift * epsilon).sum(1)
        yield numbers[: 1 if isinstance(metric, Li | Negrea) else 2]


def feed(metric, shifts, noise):
    for numbers in arguments(metric, shifts, noise):
        metric.update(*numbers)
    return metric


def oracle(name, shifts, noise):
    """Each pair's term, and the function of their mean that is reported."""

    def follow(pair, theta):
        llr = kl = 0.0
        for shift, (epsilon,) in zip(shifts[:, pair], noise, strict=True):
            kl += shift @ shift / 2 * (1 - theta(llr)) ** 2
            llr += (epsilon - shift) @ (epsilon - shift) / 2 - epsilon @ epsilon / 2
        return llr, kl

    pairs = range(shifts.shape[1])
    if name == "tv":
        return [
            abs(2 * THETA["bayes"](follow(pair, THETA["half"])[0]) - 1) for pair in pairs
        ], float
    if name == "opt":
        thetas = [
            lambda x, f=f, k=k: THETA[f](x / 2 ** (k / 2))
            for f in ("erf", "tanh")
            for k in range(-12, 9)
        ]
        best = min(
            thetas,
            key=lambda theta: fmean(math.sqrt(follow(pair, theta)[1]) for pair in pairs[::2]),
        )
        return [math.sqrt(2 * follow(pair, best)[1]) for pair in pairs[1::2]], float
    if name in THETA:
        return [follow(pair, THETA[name])[1] for pair in pairs], lambda mean: math.sqrt(2 * mean)
    return np.square(shifts).sum(
        (0, 2)
    ), lambda mean: {"li": 2, "negrea": 0.5}[name] * math.sqrt(mean)


@each
@pytest.mark.parametrize("scale", [1e-3, 0.5, 10.0])
def test_the_value_is_that_of_the_formula(name, scale):
    terms, outer = oracle(name, *draws(scale=scale))
    value = feed(METRICS[name](10), *draws(scale=scale)).compute()
    assert value.dtype == torch.float64 and value.shape == ()
    assert value.item() == pytest.approx(outer(fmean(terms)), rel=1e-9)


@pytest.mark.parametrize("name", ["tv", "erf", "opt", "li", "negrea"])
def test_the_interval_is_that_of_simulated_weights(name):
    """Each end is a quantile of the randomly weighted mean, with one unseen value added.

    The interval is then widened for the shared noise.
    """
    data = draws(pairs=80, steps=4)
    terms, outer = oracle(name, *data)
    weights = np.random.default_rng(0).dirichlet(np.ones(len(terms) + 1), 40_000)
    largest = min(2 * max(terms), 1 if name == "tv" else math.inf)
    ends = np.array(
        [np.quantile(weights @ [*terms, unseen], q) for unseen, q in [(0, 0.025), (largest, 0.975)]]
    )
    t = np.tanh((data[0] ** 2 / 2 - data[0] * data[1]).sum(2).cumsum(0) / 2)
    chance = np.sign(t[:-1]) * np.diff(t, axis=0)
    factor = (
        1
        if name in ("li", "negrea")
        else math.sqrt(np.square(chance.sum(1)).sum() / np.square(chance).sum())
    )
    assert factor > 1.1 or name in ("li", "negrea")
    low, high = map(outer, (fmean(terms) + factor * (ends - fmean(terms))).clip(0))
    assert feed(METRICS[name](80), *data).interval().tolist() == pytest.approx(
        [low, high], abs=0.03 * (high - low)
    )


def test_few_pairs_give_a_wide_interval_within_the_range():
    assert feed(TotalVariation(1), *draws(1)).interval().tolist() == [0, 1]
    assert feed(CMI(1), *draws(1)).interval().tolist() == [0, math.inf]
    assert feed(TotalVariation(10), *draws(scale=100.0)).interval()[1] == 1


@each
def test_reset_and_forward(name):
    (shifts, noise), metric = draws(), feed(METRICS[name](10), *draws(scale=3.0))
    metric.compute(), metric.reset()
    alone = [metric(*numbers) for numbers in arguments(metric, shifts, noise)]
    assert_same(metric.compute(), feed(METRICS[name](10), shifts, noise).compute())
    assert_same(alone[-1], feed(METRICS[name](10), shifts[-1:], noise[-1:]).compute())


@each
@pytest.mark.filterwarnings("error:The ``compute`` method")
def test_a_pickled_or_saved_metric_continues(name):
    (shifts, noise), file = draws(), io.BytesIO()
    started, loaded = feed(METRICS[name](10), shifts[:3], noise[:3]), METRICS[name](10)
    used = feed(METRICS[name](10), shifts, noise)
    expected = used.compute()
    torch.save(started.state_dict(), file)
    for metric in (loaded, used):
        metric.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert_same(metric.compute(), started.compute())
    for metric in (loaded, used, pickle.loads(pickle.dumps(started)), started.clone(), started):
        assert_same(feed(metric, shifts[3:], noise[3:]).compute(), expected)


def test_a_state_without_the_shared_noise_replaces_what_a_metric_has_measured():
    saved = feed(TotalVariation(10), *draws()).state_dict()
    del saved["sharing"]
    fresh, used = TotalVariation(10), feed(TotalVariation(10), *draws(scale=2.0))
    fresh.load_state_dict(saved), used.load_state_dict(saved)
    assert_same(used.interval(), fresh.interval())


def test_the_sums_of_another_metric_are_not_loaded():
    for other, message in [
        (CMI(9), "shape.*`num_pairs`"),
        (OptimizedCMI(10), "same class"),
        (CMI(10, "erf"), "_erf"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            CMI(10).load_state_dict(other.state_dict())


def test_a_collection_keeps_the_metrics_apart():
    """After one step, all decision functions have the same sums."""
    collection = MetricCollection({name.upper(): make(10) for name, make in METRICS.items()})
    shifts, noise = draws()
    for squared, product in arguments(collection, shifts, noise):
        collection.update(
            squared_shift=squared,
            noise_product=product,
            squared_gradient=9 * squared,
            squared_incoherence=squared,
        )
    expected = {
        name.upper(): feed(make(10), shifts, noise).compute() for name, make in METRICS.items()
    }
    torch.testing.assert_close(collection.compute(), expected | {"LI": 3 * expected["LI"]})


@each
def test_the_sums_follow_a_model_to_its_device_but_not_to_its_dtype(name):
    (shifts, noise), model = draws(), torch.nn.Sequential(METRICS[name](10))
    feed(model[0], shifts[:3], noise[:3])
    model.to(torch.bfloat16).half()
    assert_same(
        feed(model[0], shifts[3:], noise[3:]).compute(),
        feed(METRICS[name](10), shifts, noise).compute(),
    )
    assert model.to("meta")[0].compute().device == model[0].device == torch.device("meta")


def test_small_float32_steps_are_not_lost_and_keep_no_graph():
    metric = Li(1)
    for value in (2.0**30, 1.0):
        metric(torch.tensor([value], requires_grad=True))
    assert metric.li.item() == 2**29 + 0.5 and not metric.compute().requires_grad


@each
@pytest.mark.parametrize("value", [math.nan, 1e200])
def test_one_diverged_pair_gives_nan(name, value):
    shifts, noise = draws()
    shifts[-1, 0, 0] = value
    metric = feed(METRICS[name](10), shifts, noise)
    assert metric.compute().isnan() and metric.interval().isnan().all()


@each
def test_a_wrong_shape_is_refused_and_adds_nothing(name):
    metric = feed(METRICS[name](10), *draws())
    before = metric.state_dict()
    with pytest.raises(ValueError, match=r"shape \(1,\). Pass one number per pair, shape \(10,\)"):
        feed(metric, *draws(1))
    if name not in ("li", "negrea"):
        with pytest.raises(ValueError, match="`noise_product` has shape"):
            metric.update(torch.ones(10), torch.ones(10, 1))
    assert_same(metric.state_dict(), before)


def test_bad_settings():
    with pytest.raises(ValueError, match="`num_pairs` is 0"):
        Li(0)
    with pytest.raises(ValueError, match="bayes, erf"):
        CMI(3, "logistic")
    with pytest.raises(ValueError, match="at least 2 pairs"):
        feed(OptimizedCMI(1), *draws(1)).compute()


@pytest.mark.parametrize(
    ("name", "key"), [("tv", "bound/tv"), ("opt", "pathwise/cmi_opt"), ("li", "bound/li")]
)
def test_plot(name, key):
    plt.switch_backend("agg")
    metric = feed(METRICS[name](10), *draws())
    figure, axes = metric.plot()
    assert (
        list(axes.lines[0].get_ydata()) == [metric.compute().item()]
        and axes.lines[0].get_label() == key
    )
    assert axes.collections[0].get_segments()[0][:, 1].tolist() == metric.interval().tolist()
    assert axes.get_ylim()[0] <= 0 and axes.get_ylim()[1] >= metric.interval()[1]
    values = torch.linspace(0.5, 1, 300)
    assert metric.plot(list(values), axes) == (figure, axes)
    assert list(axes.lines[1].get_ydata()) == values.tolist() and 3 <= len(axes.get_xticks()) <= 12
    plt.close(figure)


def test_two_processes_join_their_pairs(tmp_path):
    shifts, noise = draws()

    def results(metric):
        return [metric.compute(), metric.interval()]

    def follow(rank):
        own, found = shifts[:, 5 * rank : 5 * rank + 5], {}
        for name, make in METRICS.items():
            metric = feed(make(5), own[:3], noise[:3])
            results(metric)  # joining must leave each process its own sums
            found[name] = results(feed(metric, own[3:], noise[3:]))
            found[f"{name}, same pairs"] = results(
                feed(make(10, sync_on_compute=False), shifts, noise)
            )
        return found

    expected = {name: results(feed(make(10), shifts, noise)) for name, make in METRICS.items()}
    expected |= {f"{name}, same pairs": values for name, values in expected.items()}
    for name, make in METRICS.items():
        if hasattr(
            joined := feed(make(10), shifts, noise), "sharing"
        ):  # each process measures it on its own pairs
            joined.sharing = torch.cat(
                [feed(make(5), own, noise).sharing for own in np.split(shifts, 2, 1)]
            )
            expected[name] = results(joined)
    torch.testing.assert_close(
        in_two_processes(follow, tmp_path), [expected, expected], rtol=1e-12, atol=0
    )


def test_a_metric_in_a_module_runs_on_across_epochs_and_checkpoints(tmp_path):
    class OwnMetric(Module):
        def __init__(self, setup):
            super().__init__(setup)
            self.li = Li(1)

        def on_train_batch_end(self, *_):
            self.li.update(torch.ones(1))
            self.log("li", self.li.compute())

    fit(Setup(module=OwnMetric), None).save_checkpoint(tmp_path / "saved.ckpt")
    trainer = fit(Setup(module=OwnMetric), None, ckpt_path=tmp_path / "saved.ckpt", max_epochs=3)
    assert trainer.callback_metrics["li"] == 2 * 9**0.5
