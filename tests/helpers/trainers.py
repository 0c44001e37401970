"""Optimizers, hooks and Trainer options, and in `TRAINERS` the set-ups that use them.

Each set-up names the engine that must measure it, which is the layer-wise one by default.
"""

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
    """The optimizer with ``scheduler(optimizer)``, which Lightning steps after each update."""
    return {
        "optimizer": optimizer,
        "lr_scheduler": {"scheduler": scheduler(optimizer), "interval": "step"},
    }


def staircases(net):
    """Langevin dynamics with weight decay, whose learning rate and noise fall every second step."""
    optimizer = LangevinDynamics(
        net.parameters(), 0.2, noise_std=VarianceDecay(4e-3, 1e-4, 0.5, 2), weight_decay=0.1
    )
    return scheduled(optimizer, lambda optimizer: StepLR(optimizer, 2, 0.7))


def warm_up(**noise):
    """A `Setup.optimizer`: Langevin dynamics with this noise, and a learning rate from 0 up."""

    def configure(net):
        optimizer = LangevinDynamics(net.parameters(), 0.2, **noise)
        return scheduled(optimizer, lambda optimizer: LambdaLR(optimizer, lambda step: step / 5))

    return configure


def groups(net):
    """Langevin dynamics with two parameter groups that differ in every option."""
    first = {"params": net[0].parameters(), "lr": 0.03, "noise_std": 0.01, "weight_decay": 0.2}
    return LangevinDynamics(
        [first, {"params": net[-1].parameters()}], 0.1, beta=StepDecay(100, 1.5)
    )


class WatchedAdam(torch.optim.AdamW):
    """AdamW that shows the oracle the noisy gradients that it was given."""

    def step(self, closure=None):
        """Keep each parameter's gradient in ``seen``, and take the step."""
        self.seen = {
            param: param.grad.cpu().double().clone()
            for param in self.param_groups[0]["params"]
            if param.requires_grad
        }
        return super().step(closure)


def noisy_adam(net):
    """AdamW on noisy gradients, with schedules for both the noise and the learning rate."""
    optimizer = NoisyOptimizer(
        net.parameters(), WatchedAdam, gradient_noise=StepDecay(0.3, 0.9), lr=0.05
    )
    return scheduled(optimizer, lambda optimizer: OneCycleLR(optimizer, 0.05, total_steps=20))


def clip_biases(net):
    """Clip the joint norm of an MLP's two bias gradients, and leave its weights' as they are."""
    nn.utils.clip_grad_norm_([net[0].bias, net[2].bias], 0.35)


class ClipsInHook(Module):
    """Clips where Lightning shows it the gradients."""

    def on_before_optimizer_step(self, optimizer):
        """Clip the biases' gradients."""
        clip_biases(self.net)


class ClipsAfterBackward(Module):
    """Clips through ``.data``, which leaves no mark on the gradient's version counter."""

    def on_after_backward(self):
        """Clamp the last weight's gradient."""
        self.net[2].weight.grad.data.clamp_(-0.05, 0.05)


class ClipsByItself(Module):
    """Replaces the Trainer's clipping."""

    def configure_gradient_clipping(
        self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None
    ):
        """Clip the biases' gradients."""
        clip_biases(self.net)


class LogsNorm(Module):
    """Has a hook that could change the gradients, but only reads them."""

    def on_before_optimizer_step(self, optimizer):
        """Log one gradient's norm."""
        self.log("norm", self.net[0].weight.grad.norm())


class WarmsUpByHand(Module):
    """Changes the learning rate without a scheduler."""

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        """Set the learning rate just before the update."""
        optimizer.param_groups[0]["lr"] = 0.02 * (1 + self.global_step)
        optimizer.step(closure=optimizer_closure)


class AsksForSteps(Module):
    """Makes Lightning build the training loader early, before the optimizer exists."""

    def configure_optimizers(self):
        """Ask for the number of updates, as a schedule would."""
        assert self.trainer.estimated_stepping_batches == 6
        return super().configure_optimizers()


class Unfreezes(pl.Callback):
    """Keeps the first layer frozen during the first epoch."""

    def on_train_epoch_start(self, trainer, module):
        """Freeze or unfreeze the layer."""
        module.net[0].requires_grad_(trainer.current_epoch > 0)


def with_gradient_hook():
    """An MLP that clamps its first weight's gradient inside the backward pass."""
    net = mlp()
    net[0].weight.register_hook(lambda grad: grad.clamp(-0.03, 0.03))
    return net


def poisson(data):
    """A `Setup.loader` for Poisson batches."""
    return {"batch_sampler": PoissonSampler(len(data), 0.55, seed=5)}


#: Poisson batches, of which the test is not told.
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

#: A set-up that can be resumed exactly. Under '64-true' Lightning rounds a checkpoint to float32 on
#: loading, unless the module is built in float64.
FULL_BATCH = Setup(
    lambda: mlp().double(), optimizer=staircases, loader=lambda data: {"batch_size": 12}
)
