"""Set-up problems, found before the first update and reported together."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_cmi._data.examples import Source
from lightning_cmi._data.loaders import indices_in_use, is_map_style, loader_problem
from lightning_cmi._errors import UnsupportedSetupError
from lightning_cmi._lightning import internals
from lightning_cmi._lightning.namespaces import classes, overrides
from lightning_cmi._optim.base import Update
from lightning_cmi._ranks import Ranks
from lightning_cmi._state.randomness import Streams

_STRATEGIES = (*classes("strategies.SingleDeviceStrategy"), *classes("strategies.DDPStrategy"))
_PASS_TWINS = "Pass `twins=`, a map-style dataset of held-out examples with the training transforms."


def refuse(owner: str, problems: Iterable[str | None]) -> None:
    """Raise one error that lists every problem, if there is any."""
    if found := [problem for problem in problems if problem]:
        raise UnsupportedSetupError(f"{owner} cannot be exact for this set-up:\n" + "\n".join(f"- {p}" for p in found))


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
    trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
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
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return [*problems, noise_problem(module, [p for group in groups for p in group["params"]])]


def lazy_problem(module: nn.Module) -> str | None:
    """The starting weights must exist before training sees an example."""
    if any(map(nn.parameter.is_lazy, module.parameters())):
        return "Some lazy layers have no weights yet. Call the model once on zeros of the input's shape, before `fit`."
    return None


def noise_problem(module: nn.Module, optimized: Sequence[Tensor]) -> str | None:
    """Every trainable parameter must get noise, once."""
    known = set(optimized)
    if len(known) < len(optimized):
        return "A parameter is listed twice in the optimizer, so it would be updated twice. List it once."
    if missing := [name for name, p in module.named_parameters() if p.requires_grad and p not in known]:
        return (
            f"These trainable parameters are not in the optimizer and get no noise: {', '.join(missing[:5])}. "
            "Add them to it, or freeze them with `requires_grad_(False)`."
        )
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


def continuity_problem(trainer: Any, owner: str, ledger: Any, resumed: bool, weights: int) -> str | None:
    """The sums must cover every step that led to the current weights, and no other."""
    if trainer.global_step and not (resumed if trainer.ckpt_path is not None else ledger is not None):
        return (
            f"The run has made {trainer.global_step} steps, but the checkpoint holds no {owner} state, so those steps "
            f"cannot be counted. Resume from a checkpoint that was saved with {owner}, or start from scratch."
        )
    if ledger is not None and not resumed and ledger.run.weights != weights:
        return (
            f"This {owner} holds the sums of an earlier fit, and the weights are not those that it ended with. "
            f"Use a new {owner} for a new model, or `ckpt_path` to go back to a checkpoint."
        )
    return None


def sources(owner: str, trainer: Any, twins: Any, ranks: Ranks, problems: list[str | None]) -> tuple[Source, Source]:
    """The training and held-out examples. Adds the general problems to the list, and refuses if it cannot go on."""
    train, train_problem = training_source(trainer, ranks)
    held_out, held_out_problem = held_out_source(trainer, twins, ranks)
    problems += [*trainer_problems(trainer), train_problem, held_out_problem]
    if train is None or held_out is None:
        refuse(owner, problems)
    assert train is not None and held_out is not None
    return train, held_out


def training_source(trainer: Any, ranks: Ranks) -> tuple[Source | None, str | None]:
    """The training examples, or the reason why they cannot be followed."""
    loader = trainer.train_dataloader
    if isinstance(loader, list | tuple | dict) and all(isinstance(item, DataLoader) for item in _items(loader)):
        return None, "There are several training loaders, or one inside a container. Pass a single DataLoader."
    if problem := loader_problem(loader):
        return None, problem
    try:
        indices, size = indices_in_use(loader), len(loader.dataset)
    except (TypeError, ValueError) as error:
        return None, f"The sampler does not give integer indices ({error}). Index the dataset from 0 to its length."
    if indices and not 0 <= indices[0] <= indices[-1] < size:
        return None, (
            f"The sampler gives indices from {indices[0]} to {indices[-1]}, but the training set has {size} examples. "
            "Build the sampler for this dataset."
        )
    return Source(loader.dataset, ranks.union(indices, size)), None


def held_out_source(trainer: Any, twins: Any, ranks: Ranks) -> tuple[Source | None, str | None]:
    """The examples that twins are drawn from, or the reason why there are none."""
    if twins is not None:
        return Source(twins, range(len(twins))), None
    sources = validation_sources(trainer, ranks)
    if len(sources) == 1 and sources[0] is not None and len(sources[0].indices):
        return sources[0], None
    if len(sources) > 1:
        return None, f"There are {len(sources)} validation loaders, and any could hold the twins. {_PASS_TWINS}"
    return None, f"There is no held-out data to draw twins from. Add a map-style validation loader. Or: {_PASS_TWINS}"


def validation_sources(trainer: Any, ranks: Ranks) -> list[Source | None]:
    """The examples of each validation loader; None for one that cannot be indexed."""
    with Streams().forked():
        return [
            None if loader_problem(x) else Source(x.dataset, ranks.union(indices_in_use(x), len(x.dataset)))
            for x in internals.validation_loaders(trainer)
        ]


def check_twins(twins: Any) -> Any:
    """The ``twins`` argument, checked."""
    if isinstance(twins, DataLoader):
        raise TypeError("`twins` is a DataLoader. Pass its dataset: `twins=loader.dataset`.")
    if twins is not None and (isinstance(twins, str) or not is_map_style(twins) or not len(twins)):
        raise UnsupportedSetupError(f"`twins` is empty or cannot be indexed. {_PASS_TWINS}")
    return twins


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container
