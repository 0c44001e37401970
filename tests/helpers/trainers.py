"""Trainer and optimizer settings, each with the engine that must measure it."""

from dataclasses import replace

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import GradientAccumulationScheduler
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, StepLR

from lightning_cmi import LangevinDynamics, NoisyOptimizer, PoissonSampler
from lightning_cmi.schedules import StepDecay, VarianceDecay
from tests.helpers.losses import l2
from tests.helpers.models import MODELS
from tests.helpers.setups import REPLAY, Module, Setup, mlp


def scheduled(optimizer, scheduler):
    return {
        "optimizer": optimizer,
        "lr_scheduler": {"scheduler": scheduler(optimizer), "interval": "step"},
    }


def staircases(net):
    optimizer = LangevinDynamics(
        net.parameters(), 0.2, noise_std=VarianceDecay(4e-3, 1e-4, 0.5, 2), weight_decay=0.1
    )
    return scheduled(optimizer, lambda optimizer: StepLR(optimizer, 2, 0.7))


def warm_up(**noise):
    return lambda net: scheduled(
        LangevinDynamics(net.parameters(), 0.2, **noise), lambda o: LambdaLR(o, lambda t: t / 5)
    )


def groups(net):
    first = {"params": net[0].parameters(), "lr": 0.03, "noise_std": 0.01, "weight_decay": 0.2}
    return LangevinDynamics(
        [first, {"params": net[-1].parameters()}], 0.1, beta=StepDecay(100, 1.5)
    )


class WatchedAdam(torch.optim.AdamW):
    """Lets the oracle see what Adam saw."""

    def step(self, closure=None):
        self.seen = {
            p: p.grad.cpu().double().clone()
            for p in self.param_groups[0]["params"]
            if p.requires_grad
        }
        return super().step(closure)


def noisy_adam(net):
    optimizer = NoisyOptimizer(
        net.parameters(), WatchedAdam, gradient_noise=StepDecay(0.3, 0.9), lr=0.05
    )
    return scheduled(optimizer, lambda optimizer: OneCycleLR(optimizer, 0.05, total_steps=20))


def clip_biases(net):
    nn.utils.clip_grad_norm_([net[0].bias, net[2].bias], 0.35)


class ClipsInHook(Module):
    def on_before_optimizer_step(self, optimizer):
        clip_biases(self.net)


class ClipsAfterBackward(Module):
    def on_after_backward(self):
        self.net[2].weight.grad.data.clamp_(-0.05, 0.05)


class ClipsByItself(Module):
    def configure_gradient_clipping(
        self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None
    ):
        clip_biases(self.net)


class LogsNorm(Module):
    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.net[0].weight.grad.norm())


class WarmsUpByHand(Module):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 + self.global_step)
        optimizer.step(closure=optimizer_closure)


class AsksForSteps(Module):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 6
        return super().configure_optimizers()


class Unfreezes(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        module.net[0].requires_grad_(trainer.current_epoch > 0)


def with_gradient_hook():
    net = mlp()
    net[0].weight.register_hook(lambda grad: grad.clamp(-0.03, 0.03))
    return net


def poisson(data):
    return {"batch_sampler": PoissonSampler(len(data), 0.55, seed=5)}


HIDDEN = Setup(size=30, loader=poisson, callback={"hide_batches": True}, trainer={"max_epochs": 3})
TRAINERS = {
    "accumulation with a short last window": Setup(size=13, trainer={"accumulate_grad_batches": 2}),
    "accumulation of a sum": Setup(
        size=13, reduce=torch.sum, trainer={"accumulate_grad_batches": 3}
    ),
    "accumulation by schedule": Setup(
        trainer={"callbacks": lambda: [GradientAccumulationScheduler({1: 2})]}
    ),
    "clipping by norm": Setup(trainer={"gradient_clip_val": 0.6}, baselines=False),
    "clipping with groups, dropout and a penalty": Setup(
        lambda: mlp(nn.Dropout(0.2)),
        optimizer=groups,
        penalty=l2,
        baselines=False,
        trainer={"gradient_clip_val": 0.8, "accumulate_grad_batches": 2},
    ),
    "clipping, replayed": Setup(
        trainer={"gradient_clip_val": 0.6}, callback={"engine": "replay"}, **REPLAY
    ),
    "clipping by value": Setup(
        trainer={"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}, **REPLAY
    ),
    "clipping in a hook": Setup(module=ClipsInHook, edit=clip_biases, **REPLAY),
    "clipping after backward": Setup(
        module=ClipsAfterBackward, edit=lambda net: net[2].weight.grad.clamp_(-0.05, 0.05), **REPLAY
    ),
    "own clipping": Setup(module=ClipsByItself, edit=clip_biases, **REPLAY),
    "gradient hook": Setup(with_gradient_hook, **REPLAY),
    "harmless hook": Setup(module=LogsNorm),
    "groups": Setup(optimizer=groups),
    "warm-up with beta": Setup(optimizer=warm_up(beta=300)),
    "warm-up with noise_std": Setup(optimizer=warm_up(noise_std=0.03)),
    "warm-up by hand": Setup(module=WarmsUpByHand),
    "loader made early": Setup(module=AsksForSteps),
    "unfreezing": Setup(trainer={"callbacks": lambda: [Unfreezes()]}),
    "limit_train_batches": Setup(trainer={"limit_train_batches": 2, "max_epochs": 3}),
    "max_steps": Setup(trainer={"max_steps": 4}),
    "fast_dev_run": Setup(trainer={"fast_dev_run": True}, callback={"num_pairs": 8}),
    "float32": Setup(trainer={"precision": "32-true"}, tolerance=1e-4),
    "bf16-mixed": Setup(trainer={"precision": "bf16-mixed"}, tolerance=2e-2),
    "bf16-mixed, replayed": Setup(
        trainer={"precision": "bf16-mixed"},
        callback={"engine": "replay"},
        engine="replay",
        tolerance=1e-4,
        loss=Setup().total_loss,
    ),
    "bf16-mixed, hidden": replace(HIDDEN, trainer={"precision": "bf16-mixed"}, tolerance=2e-2),
    "noisy Adam": Setup(optimizer=noisy_adam),
    "noisy Adam with clipping": Setup(
        optimizer=noisy_adam, trainer={"gradient_clip_val": 0.6}, baselines=False
    ),
    "hidden": HIDDEN,
    "hidden sum with groups": replace(HIDDEN, reduce=torch.sum, optimizer=groups),
    "hidden with a penalty": replace(HIDDEN, penalty=l2),
    "hidden with clipping": replace(
        HIDDEN, penalty=l2, trainer={"gradient_clip_val": 0.4}, baselines=False
    ),
    "hidden with noisy Adam": replace(HIDDEN, optimizer=noisy_adam),
    "hidden, per example": replace(HIDDEN, net=MODELS["custom"].net, engine="per_example"),
}

# Under '64-true' Lightning rounds a checkpoint to float32 on loading, unless the module is built in float64.
FULL_BATCH = Setup(
    lambda: mlp().double(), optimizer=staircases, loader=lambda data: {"batch_size": 12}
)
