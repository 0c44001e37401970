"""Set-up problems, found before the first update and reported together."""

import inspect
from typing import Any

import torch
from torch import nn

from lightning_cmi._base.run import Run
from lightning_cmi._data.poisson import PoissonSampler
from lightning_cmi._lightning import internals
from lightning_cmi._lightning.namespaces import classes, overrides
from lightning_cmi._lightning.unoptimized import optimized
from lightning_cmi._optim.base import NoiseOptimizer, Update

_STRATEGIES = (*classes("strategies.SingleDeviceStrategy"), *classes("strategies.DDPStrategy"))


def strategy_problem(trainer: Any) -> str | None:
    """Only one device and plain data parallelism keep whole gradients."""
    strategy = trainer.strategy
    is_foreign = any(name in base.__name__ for base in type(strategy).__mro__ for name in ("DeepSpeed", "XLA"))
    if is_foreign or not isinstance(strategy, _STRATEGIES):
        return f"{type(strategy).__name__} shards or hides the gradients. Use one device, `ddp` or `ddp_spawn`."
    if internals.has_communication_hook(strategy):
        return "A DDP communication hook changes the gradients in transit. Remove `ddp_comm_hook`."
    return None


def trainer_problems(trainer: Any) -> list[str | None]:
    """Problems with the Trainer and the module, whichever the optimizer is."""
    module, problems = trainer.lightning_module, [strategy_problem(trainer)]
    if not module.automatic_optimization:
        problems.append("Manual optimization cannot be repeated on the side. Use automatic optimization.")
    if len(trainer.optimizers) > 1:
        problems.append(f"There are {len(trainer.optimizers)} optimizers. Use one, with parameter groups.")
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        problems.append("`training_step` fetches its own batches from `dataloader_iter`. Let it take `batch`.")
    listed = [p for optimizer in trainer.optimizers for p in optimized(optimizer)]
    known = set(listed)
    trainable = {name: p for name, p in module.named_parameters() if p.requires_grad and (p in known or not known)}
    if not trainable:
        problems.append("The module has no trainable parameter. Unfreeze at least one.")
    if odd := {p.dtype for p in trainable.values()} - {torch.float32, torch.float64}:
        problems.append(
            f"Some weights are {odd.pop()}. In half precision rounding erases the noise, and complex weights are not "
            "covered. Use `precision='bf16-mixed'` or '16-mixed', which keep float32 weights, or '32-true'."
        )
    if len({p.device for p in trainable.values()}) > 1:
        problems.append("The model is spread over several devices. Keep each replica on one device.")
    if trainer.world_size > 1 and any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules()):
        problems.append("SyncBatchNorm couples the processes' batches. Set `sync_batchnorm=False`.")
    if trainer.world_size > 1 and overrides(module, "backward"):
        problems.append("An overridden `backward` cannot be checked across processes. Remove it.")
    if len(set(listed)) < len(listed):
        problems.append("A parameter is listed twice in the optimizer, so it would be updated twice. List it once.")
    return problems


def optimizer_problem(trainer: Any) -> str | None:
    """A shift is measured in units of the optimizer's noise."""
    optimizer = trainer.optimizers[0] if trainer.optimizers else None
    if isinstance(optimizer, NoiseOptimizer):
        return None
    return (
        f"The optimizer is {type(optimizer).__name__}, which adds no noise. Use `lightning_cmi.LangevinDynamics`, "
        "or wrap its class in `lightning_cmi.NoisyOptimizer`."
    )


def hiding_problem(trainer: Any) -> str | None:
    """Hidden batches need one Poisson draw per example and update."""
    if not isinstance(getattr(trainer.train_dataloader, "batch_sampler", None), PoissonSampler):
        return (
            "`hide_batches=True` holds only for Poisson sampling. Give the DataLoader "
            "`batch_sampler=lightning_cmi.PoissonSampler(len(dataset), rate)`, or turn it off."
        )
    if trainer.accumulate_grad_batches > 1:
        return "`hide_batches=True` needs one draw per update. Set `accumulate_grad_batches=1`, and raise the rate."
    return None


def lazy_problem(module: nn.Module) -> str | None:
    """The starting weights must exist before training sees an example."""
    if any(map(nn.parameter.is_lazy, module.parameters())):
        return "Some lazy layers have no weights yet. Call the model once on zeros of the input's shape, before `fit`."
    return None


def rounding_problem(update: Update) -> str | None:
    """Noise that is smaller than the weights' rounding step does not reach them."""
    for param, std, gain in zip(update.params, update.noise_stds, update.gains, strict=True):
        size = float(param.abs().mean()) if param.numel() else 0.0
        if gain and std < torch.finfo(param.dtype).eps * size and size < 1e4:  # larger weights are diverging
            return (
                f"Noise of standard deviation {std:.1e} is lost when it is added to {param.dtype} weights of size "
                f"{size:.1e}. Use more noise, or `precision='64-true'`."
            )
    return None


def continuity_problem(trainer: Any, owner: str, run: Run | None, resumed: bool, weights: int) -> str | None:
    """The sums must cover every step that led to the current weights, and no other."""
    if trainer.global_step and not (resumed if trainer.ckpt_path is not None else run is not None):
        return (
            f"The run has made {trainer.global_step} steps, but the checkpoint holds no {owner} state, so those steps "
            f"cannot be counted. Resume from a checkpoint that was saved with {owner}, or start from scratch."
        )
    if run is not None and not resumed and run.weights != weights:
        return (
            f"This {owner} holds the sums of an earlier fit, and the weights are not those that it ended with. "
            f"Use a new {owner} for a new model, or `ckpt_path` to go back to a checkpoint."
        )
    return None
