"""Set-up problems, found before the first update and reported together."""

import inspect
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_cmi._base.run import Run
from lightning_cmi._data.loaders import poisson_rate
from lightning_cmi._data.poisson import PoissonSampler
from lightning_cmi._lightning import internals
from lightning_cmi._lightning.namespaces import classes, overrides
from lightning_cmi._lightning.unoptimized import optimized
from lightning_cmi._optim.base import NoiseOptimizer, Update
from lightning_cmi._optim.opacus import is_private

#: These derive from the supported strategies, but hide the gradients.
_FOREIGN = tuple(
    kind
    for name in ("DeepSpeed", "XLA", "SingleDeviceXLA")
    for kind in classes(f"strategies.{name}Strategy")
)
_STRATEGIES = (*classes("strategies.SingleDeviceStrategy"), *classes("strategies.DDPStrategy"))


def strategy_problem(trainer: Any) -> str | None:
    """Only one device and plain data parallelism keep whole gradients."""
    strategy = trainer.strategy
    if isinstance(strategy, _FOREIGN) or not isinstance(strategy, _STRATEGIES):
        return f"{type(strategy).__name__} shards or hides the gradients. Use one device, `ddp` or `ddp_spawn`."
    if internals.has_communication_hook(strategy):
        return "A DDP communication hook changes the gradients in transit. Remove `ddp_comm_hook`."
    return None


def trainer_problems(trainer: Any) -> list[str | None]:
    """Problems with the Trainer and the module, whichever the optimizer is."""
    module, problems = trainer.lightning_module, [strategy_problem(trainer)]
    if not module.automatic_optimization:
        problems.append(
            "Manual optimization cannot be repeated on the side. Use automatic optimization."
        )
    if len(trainer.optimizers) > 1:
        problems.append(
            f"There are {len(trainer.optimizers)} optimizers. Use one, with parameter groups."
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        problems.append(
            "`training_step` fetches its own batches from `dataloader_iter`. Let it take `batch`."
        )
    listed = [p for optimizer in trainer.optimizers for p in optimized(optimizer)]
    known = set(listed)
    trainable = {
        name: p
        for name, p in module.named_parameters()
        if p.requires_grad and (p in known or not known)
    }
    if not trainable:
        problems.append(
            "The optimizer holds no trainable parameter. Unfreeze at least one, and give it to the optimizer."
        )
    problems.append(_dtype_problem(trainer, trainable))
    if len(devices := {p.device: name for name, p in trainable.items()}) > 1:
        where = " and ".join(f"`{name}` is on {device}" for device, name in devices.items())
        problems.append(
            f"The model is spread over several devices: {where}. Keep each replica on one device."
        )
    if trainer.world_size > 1 and (name := _first_layer(module, nn.SyncBatchNorm)):
        problems.append(
            f"The SyncBatchNorm `{name}` couples the processes' batches. Use plain BatchNorm, with "
            "`sync_batchnorm=False`."
        )
    if trainer.max_epochs != -1:
        problems.append(_averaging_problem(trainer))
    if trainer.world_size > 1 and overrides(module, "backward"):
        problems.append(
            f"`{type(module).__name__}.backward` cannot be checked across processes. Remove it."
        )
    if len(trainer.optimizers) == 1 and len(known) < len(listed):
        twice = named(module, [p for p, count in Counter(listed).items() if count > 1])
        problems.append(
            f"The optimizer lists {twice} twice, and would update it twice. List each parameter once."
        )
    return problems


def named(module: nn.Module, params: Iterable[Tensor]) -> str:
    """The first few of some parameters, by name."""
    chosen = set(params)
    return ", ".join([f"`{name}`" for name, p in module.named_parameters() if p in chosen][:4])


def _averaging_problem(trainer: Any) -> str | None:
    """For a model with BatchNorm, that callback adds an epoch without backward passes."""
    averages = any(
        isinstance(x, classes("callbacks.StochasticWeightAveraging")) for x in trainer.callbacks
    )
    if not (
        averages
        and (name := _first_layer(trainer.lightning_module, nn.modules.batchnorm._BatchNorm))
    ):
        return None
    return (
        f"StochasticWeightAveraging ends by fitting the statistics of the BatchNorm `{name}` to the training set, "
        "without noise. Call `lightning_cmi.replace_batch_norm(module)` before `fit`."
    )


def moved_weights(
    module: nn.Module, params: Sequence[Tensor], where: str = "`training_step` or a hook beside it"
) -> str:
    """The problem with parameters that have changed outside the optimizer."""
    for name, layer in module.named_modules():
        if getattr(layer, "max_norm", None) is not None and getattr(layer, "weight", None) in set(
            params
        ):
            return f"`max_norm` makes `{name}` rescale the rows that a batch uses, without noise. Leave `max_norm` out."
    return (
        f"{named(module, params)} changes inside {where}, as a moving average of the weights would. That gets no "
        "noise, and cannot be undone after a side pass. If it does not read the data, move it to `on_train_batch_end`."
    )


def _dtype_problem(trainer: Any, trainable: dict[str, Any]) -> str | None:
    name = next(
        (name for name, p in trainable.items() if p.dtype not in (torch.float32, torch.float64)),
        None,
    )
    if name is None:
        return None
    if trainable[name].is_complex():
        return (
            f"`{name}` is complex, and the noise is defined for real weights. Keep it as a real parameter with a last "
            "dimension of 2, and use `torch.view_as_complex` of that in `forward`."
        )
    cause = f"`{name}` is {trainable[name].dtype}, and in half precision rounding erases the noise."
    if trainer.precision.endswith("16-true"):
        return f"{cause} Use `precision='{trainer.precision.replace('true', 'mixed')}'`, which keeps float32 weights."
    return f"{cause} Call `module.float()` before `fit`."


def _first_layer(module: nn.Module, kind: type) -> str | None:
    return next((name for name, layer in module.named_modules() if isinstance(layer, kind)), None)


def optimizer_problem(trainer: Any) -> str | None:
    """A shift is measured in units of the optimizer's noise."""
    optimizer = trainer.optimizers[0] if trainer.optimizers else None
    if is_private(optimizer):
        return None
    if any(
        "autograd_grad_sample_hooks" in vars(layer) for layer in trainer.lightning_module.modules()
    ):
        return (
            f"The module has Opacus's hooks, but the optimizer is a plain {type(optimizer).__name__}. Return the "
            "optimizer that `make_private` gives from `configure_optimizers`, or call `to_standard_module()`."
        )
    if isinstance(optimizer, NoiseOptimizer):
        return None
    return (
        f"The optimizer is {type(optimizer).__name__}, which adds no noise. Use `lightning_cmi.LangevinDynamics`, "
        "or wrap its class in `lightning_cmi.NoisyOptimizer`. Set it up in `configure_optimizers` "
        "and no later, and so too one from Opacus's `make_private`."
    )


def replacement_problem(trainer: Any, followed: Any) -> str | None:
    """Only the updates of the optimizer that is ``followed`` since the start are measured."""
    if len(trainer.optimizers) == 1 and trainer.optimizers[0] is followed:
        return None
    return (
        "The optimizer has been replaced since the fit began, and the new one's updates would not "
        "be counted. Make it in `configure_optimizers`, and call any `make_private` there. To change "
        "optimizers part-way, end the fit, and fit again with a new Trainer and this same callback."
    )


def hiding_problem(trainer: Any) -> str | None:
    """Hidden batches need one Poisson draw per example and update."""
    sampler, private = (
        getattr(trainer.train_dataloader, "batch_sampler", None),
        any(map(is_private, trainer.optimizers)),
    )
    if private and not isinstance(sampler, PoissonSampler):
        if trainer.world_size > 1:
            return (
                "Across processes, Opacus's samplers drop empty batches or draw an example several times, so "
                "`hide_batches=True` does not hold. Use `lightning_cmi.PoissonSampler`, or turn it off."
            )
        if poisson_rate(trainer.train_dataloader) is None:
            return (
                "`hide_batches=True` holds only for Poisson sampling. Train on the loader that `make_private` returns "
                "with `poisson_sampling=True`, or on a `DPLightningDataModule`, or turn it off."
            )
    elif not isinstance(sampler, PoissonSampler):
        return (
            "`hide_batches=True` holds only for Poisson sampling. Give the DataLoader "
            "`batch_sampler=lightning_cmi.PoissonSampler(len(dataset), rate)`, or turn it off."
        )
    if trainer.accumulate_grad_batches > 1:
        return "`hide_batches=True` needs one draw per update. Set `accumulate_grad_batches=1`, and raise the rate."
    return None


def lazy_problem(module: nn.Module) -> str | None:
    """The starting weights must exist before training sees an example."""
    if lazy := named(module, filter(nn.parameter.is_lazy, module.parameters())):
        return f"A lazy layer has not made {lazy} yet. Call the model once on zeros of the input's shape, before `fit`."
    return None


def rounding_problem(module: nn.Module, update: Update) -> str | None:
    """Noise that is smaller than the weights' rounding step does not reach them."""
    for param, std, gain in zip(update.params, update.noise_stds, update.gains, strict=True):
        size = float(param.abs().mean()) if param.numel() else 0.0
        if (
            gain and std < torch.finfo(param.dtype).eps * size and size < 1e4
        ):  # larger weights are diverging
            return (
                f"Noise of standard deviation {std:.1e} is lost when it is added to {named(module, [param])}, which is "
                f"{param.dtype} of size {size:.1e}. Use more noise."
            )
    return None


def continuity_problem(
    trainer: Any, owner: str, run: Run | None, resumed: bool, weights: int
) -> str | None:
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
