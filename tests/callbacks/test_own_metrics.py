"""The callback logs what its metrics compute, and a user's metric is one of them."""

import csv
import math
from dataclasses import replace

import pytest
import torch
from pytorch_lightning.loggers import CSVLogger
from torchmetrics import MeanMetric, Metric, MetricCollection

from lightning_cmi import CMIBound, UnsupportedSetupError
from lightning_cmi.metrics import CMI, Li
from tests.helpers.checks import check
from tests.helpers.own_metrics import Divergence
from tests.helpers.setups import Setup, fit, mlp

RESUMABLE = Setup(lambda: mlp().double(), loader=lambda data: {"batch_size": 5})


def with_own(**options):
    return CMIBound(num_pairs=4, seed=1, metrics={"bound/mine": Divergence(4)}, **options)


def test_the_collection_is_live_and_has_the_logged_keys():
    callback = CMIBound()
    metrics = callback.metrics
    trainer = fit(Setup(), callback)
    assert isinstance(metrics, MetricCollection) and metrics is callback.metrics
    assert metrics.compute() == callback.compute() == trainer.callback_metrics
    assert (
        isinstance(metrics["bound/cmi"], CMI)
        and metrics["bound/cmi"].compute() == callback.compute()["bound/cmi"]
    )
    metrics["bound/li"].update(torch.ones(8))
    assert callback.compute()["bound/li"] ** 2 == pytest.approx(
        trainer.callback_metrics["bound/li"] ** 2 + 4
    )


def test_reading_changes_nothing():
    callback = with_own()
    fit(Setup(), callback)
    before = callback.state_dict()
    callback.compute(), callback.pairs()["llr"].zero_(), callback.state_dict()["sums"]["kl"].zero_()
    after = callback.state_dict()
    assert after.pop("run") == before.pop("run")
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_users_metric_gets_every_update_and_is_logged(tmp_path, said):
    half = check(Setup(size=40, callback={"decision": "half"})).pairs()[
        "kl"
    ]  # a quarter of ½ Σ‖δ‖², by the oracle
    trainer = fit(Setup(size=40), callback := with_own(), logger=CSVLogger(tmp_path))
    expected = (2 * half.mean()).sqrt().item()
    assert callback.metrics["bound/mine"].steps == trainer.global_step == 16
    with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
        logged = float(list(csv.DictReader(file))[-1]["bound/mine"])
    assert [logged, trainer.callback_metrics["bound/mine"]] == pytest.approx(
        [expected] * 2
    ) and "bound/mine" in said[-1]


def test_a_users_metric_is_checkpointed(tmp_path):
    fit(RESUMABLE, whole := with_own(), max_epochs=3)
    fit(RESUMABLE, with_own(), max_epochs=1).save_checkpoint(tmp_path / "saved.ckpt")
    assert torch.load(tmp_path / "saved.ckpt", weights_only=True)["callbacks"]["CMIBound"][
        "metrics"
    ]
    fit(RESUMABLE, resumed := with_own(), max_epochs=3, ckpt_path=tmp_path / "saved.ckpt")
    assert resumed.compute() == whole.compute() and resumed.metrics["bound/mine"].steps == 9
    late = CMIBound(num_pairs=4, seed=1, metrics={"bound/other": Divergence(4)})
    with pytest.raises(UnsupportedSetupError, match="no state for the metric `bound/other`"):
        fit(RESUMABLE, late, max_epochs=3, ckpt_path=tmp_path / "saved.ckpt")


def test_a_metric_that_needs_own_gradients_is_left_out_with_the_baselines():
    for setup, defined in ((Setup(), True), (Setup(trainer={"gradient_clip_val": 0.5}), False)):
        fit(setup, callback := CMIBound(num_pairs=4, metrics={"mine": Li(4)}))
        values = callback.compute()
        assert ("mine" in values) == defined and values.get("mine") == values.get("bound/li")


def test_a_dict_of_results_and_divergence():
    class Extremes(Metric):
        def __init__(self):
            super().__init__()
            self.add_state("seen", [], dist_reduce_fx="cat")

        def update(self, **terms):
            self.seen.append(terms["noise_product"].nan_to_num_())  # its own copy

        def compute(self):
            return {"low": torch.cat(self.seen).min(), "high": torch.cat(self.seen).max()}

    fit(Setup(), callback := CMIBound(metrics={"noise": Extremes()}))
    assert callback.compute()["noise/low"] < 0 < callback.compute()["noise/high"]
    with pytest.warns(UserWarning, match="diverged"):
        fit(
            replace(Setup(), penalty=lambda net: net[0].bias.sum() * math.inf),
            callback := CMIBound(metrics={"noise": Extremes()}),
        )
    assert callback.compute()["noise/low"].isnan()


@pytest.mark.parametrize(
    ("message", "metrics"),
    [
        ("instance of a torchmetrics", {"mine": Divergence}),
        ("must be a dict", [Divergence(4)]),
        ("without dots", {"a.b": Divergence(4)}),
        (r"takes \(value\).*squared_shift", {"mine": MeanMetric()}),
        ("under two keys", dict.fromkeys("ab", Divergence(4))),
        ("one of ours", {"bound/tv": Divergence(4)}),
        ("Give both `num_pairs=8`", {"mine": Divergence(256)}),
    ],
)
def test_bad_metrics_are_named(message, metrics):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(Setup(), CMIBound(metrics=metrics))
