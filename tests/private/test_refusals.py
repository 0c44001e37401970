"""What Opacus offers or lets pass, and the bounds do not cover."""

import pytest
import torch
import torch.nn.functional as F
from opacus.optimizers import DPOptimizer
from opacus.utils.batch_memory_manager import wrap_data_loader
from pytorch_lightning.plugins import MixedPrecision
from torch import nn

from lightning_cmi import CMIBound, GradientDispersion, LangevinDynamics, UnsupportedSetupError
from lightning_cmi._measure.checks import ledger
from tests.helpers.private import USUAL_WARNINGS, Module, Private, Recording, mlp

pytestmark = pytest.mark.filterwarnings(*USUAL_WARNINGS)
WEIGHTS = torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    """A run that is refused late leaves a checkpoint."""
    monkeypatch.chdir(tmp_path)


def changed(change):
    """A module that calls ``change(module, optimizer)``, and uses any optimizer that returns."""

    class Changed(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return change(self, optimizer) or optimizer

    return Private(module=Changed)


def split_batches(module, optimizer):
    loaders = module.trainer.fit_loop._combined_loader
    loaders.flattened = [
        wrap_data_loader(data_loader=loaders.flattened[0], max_batch_size=2, optimizer=optimizer)
    ]


class Subclass(DPOptimizer):
    pass


class EditsGradSamples(Module):
    def on_before_optimizer_step(self, optimizer):
        for param in self.parameters():
            param.grad_sample.clamp_(-0.01, 0.01)


class EditsSum(Module):
    def on_before_optimizer_step(self, optimizer):
        for param in self.parameters():
            param.summed_grad = torch.ones_like(param)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def shuffled(**options):
    return Private(poisson=False, **options)


def summed(net, x, y):
    return F.cross_entropy(net(x), y, reduction="sum")


def two_views(net, x, y):
    return F.cross_entropy(net(torch.cat([x, -x])), y.repeat(2))


ADAPTIVE = {
    "clipping": "adaptive",
    "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.2,
    "max_clipbound": 10,
    "min_clipbound": 0.1,
    "unclipped_num_std": 2.0,
}
NOT_OWN = "does not clip each example's own gradient"
REFUSED = {
    "adaptive clipping": (Private(options=ADAPTIVE), {}, "Adaptive clipping"),
    "ghost clipping": (Private(options={"grad_sample_mode": "ghost"}), {}, "Ghost clipping"),
    "secure mode": (changed(lambda _, x: setattr(x, "secure_mode", True)), {}, "secure mode"),
    "a subclass": (
        changed(lambda _, x: setattr(x, "__class__", Subclass)),
        {},
        "This Subclass may clip",
    ),
    "virtual batches": (changed(split_batches), {}, "BatchMemoryManager"),
    "a skipped step": (changed(lambda _, x: x.signal_skip_step()), {}, "signal_skip_step"),
    "made-up examples": (
        changed(lambda m, _: setattr(m.trainer.train_dataloader.collate_fn, "rand_on_empty", True)),
        {},
        "rand_on_empty",
    ),
    "the inner optimizer": (
        changed(lambda _, x: x.original_optimizer),
        {},
        "Opacus's hooks, but .* plain SGD",
    ),
    "our optimizer": (
        changed(lambda m, _: LangevinDynamics(m.parameters(), 0.1, beta=1)),
        {},
        "Opacus's hooks",
    ),
    "no noise": (Private(options={"noise_multiplier": 0}), {}, "no noise"),
    "noise below rounding": (shuffled(options={"noise_multiplier": 1e-16}), {}, "rounding erases"),
    "hiding shuffled batches": (shuffled(), {"hide_batches": True}, "poisson_sampling=True"),
    "hiding several draws": (
        Private(trainer={"accumulate_grad_batches": 2}),
        {"hide_batches": True},
        "one draw",
    ),
    "replay": (Private(), {"engine": "replay"}, "engine='auto'"),
    "mixed precision": (Private(trainer={"precision": "bf16-mixed"}), {}, "engine='per_example'"),
    "a GradScaler": (
        Private(trainer={"precision": None, "plugins": MixedPrecision("16-mixed", "cpu")}),
        {},
        "GradScaler",
    ),
    "a sum called a mean": (shuffled(loss=summed), {}, "size of its batch.*loss_reduction"),
    "a mean called a sum": (
        shuffled(options={"loss_reduction": "sum"}),
        {},
        "size of its batch.*loss_reduction",
    ),
    "a weighted mean": (
        shuffled(loss=lambda net, x, y: F.cross_entropy(net(x), y, WEIGHTS)),
        {},
        NOT_OWN,
    ),
    "a coupled layer": (shuffled(net=lambda: mlp(Centred())), {}, NOT_OWN),
    "edited gradients": (shuffled(module=EditsGradSamples), {}, NOT_OWN),
    "an edited sum": (shuffled(module=EditsSum), {}, "`summed_grad` is not the sum"),
    "one batch size only": (
        shuffled(loss=lambda net, x, y: net(x.view(4, 4)).mean()),
        {},
        "batches of any size",
    ),
    "two rows an example": (shuffled(loss=two_views), {}, "one row per example"),
}


@pytest.mark.filterwarnings("ignore:A batch was trained on, but")
@pytest.mark.parametrize("name", REFUSED)
def test_refused_before_the_first_update(name):
    case, arguments, message = REFUSED[name]
    recording = Recording() if "optimizer" not in name else None
    with pytest.raises(UnsupportedSetupError, match=message):
        case.fit(CMIBound(num_pairs=1, seed=0, **arguments), *filter(None, [recording]))
    assert recording is None or not recording.steps


@pytest.mark.parametrize("on_host", [True, False])
def test_a_coupling_that_sets_in_later_spoils_the_sums(on_host, monkeypatch):
    """On an accelerator the verdict waits there until the next report."""
    monkeypatch.setattr(ledger, "is_free_to_read", lambda device: on_host)
    case = shuffled(
        loss=lambda net, x, y: F.cross_entropy(net(x), y, WEIGHTS if net.global_step > 3 else None)
    )
    callback = CMIBound(num_pairs=12, seed=0)
    with pytest.raises(UnsupportedSetupError, match=NOT_OWN):
        case.fit(callback)
    with pytest.raises(UnsupportedSetupError, match=NOT_OWN):
        callback.compute()


def test_the_dispersion_is_refused():
    with pytest.raises(UnsupportedSetupError, match="DPOptimizer"):
        Private().fit(GradientDispersion())
