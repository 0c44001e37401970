"""Finds out, by experiment, which callback, hook or layer has made a check fail. The fit ends after this."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.libraries import LIGHTNING_PACKAGES
from lightning_cmi._data.contents import digest
from lightning_cmi._lightning.namespaces import is_ours, overrides
from lightning_cmi._lightning.patches import patched
from lightning_cmi._lightning.runner import LightningRunner, ignore
from lightning_cmi._measure.checks.ledger import GRADIENT_EDITED, NOT_REPEATABLE
from lightning_cmi._measure.step import MicroBatch, Step

_ONLY_REAL = "changes the gradient, but not a twin's. Make the change in the module's `on_before_optimizer_step`."
_OUTSIDE = "so it reads state that lives outside the LightningModule. Keep that state in attributes of the module."


@contextmanager
def naming_the_cause(trainer: Any, runner: LightningRunner, step: Step) -> Iterator[None]:
    """If a check on ``step`` fails inside, raise a more exact message where one can be found."""
    try:
        yield
    except UnsupportedSetupError as error:
        if (
            causes := {NOT_REPEATABLE: _of_other_result, GRADIENT_EDITED: _of_edit}.get(str(error))
        ) is None:
            raise
        with runner.isolated(copy_weights=False):
            cause = next(causes(trainer, runner, step), str(error))
        raise UnsupportedSetupError(cause) from None


def _of_other_result(trainer: Any, runner: LightningRunner, step: Step) -> Iterator[str]:
    module = trainer.lightning_module
    if moved := runner.problem():
        yield moved
    for micro in (micro for micro in step.micro_batches if micro.examples):
        collator, state = micro.context.collator, micro.context.at_collate
        if digest(collator(micro.examples, state)) != digest(collator(micro.examples, state)):
            name = getattr(collator.collate_fn, "__qualname__", type(collator.collate_fn).__name__)
            yield (
                f"The `collate_fn`, `{name}`, makes another batch of the same examples with the same random state. "
                "Let it depend on its examples and on torch's global generator alone."
            )
        for callback in _callbacks_with(trainer, "on_train_batch_start"):
            before = digest(batch := runner.make_batch(micro, micro.examples))
            _call(callback, "on_train_batch_start", trainer, batch, micro.context.batch_index)
            if digest(batch) != before:
                yield (
                    f"The callback `{type(callback).__name__}` edits the batch, and would not edit a twin's. "
                    "Move that edit to the module's `on_train_batch_start`."
                )
        for (name, one), (_, other) in zip(
            _outputs(runner, micro), _outputs(runner, micro), strict=False
        ):
            if one != other:
                yield f"{name} gives another result for the same examples and random state, {_OUTSIDE}"
    if overrides(module, "backward"):
        yield (
            f"`{type(module).__name__}.backward` gives another gradient than that of the loss. "
            "Remove it, and let `training_step` return the loss that you differentiate."
        )


def _outputs(runner: LightningRunner, micro: MicroBatch) -> list[tuple[str, bytes]]:
    """Hashes of what the hooks and layers give and get, in the order in which that happens."""
    batch = runner.make_batch(micro, micro.examples)
    found, running = (
        [("A batch-transfer hook, or `on_train_batch_start`,", digest(batch))],
        ["`training_step`"],
    )
    names = {layer: f"The layer `{name}`" for name, layer in runner.module.named_modules() if name}

    def enters(layer: nn.Module, inputs: Any) -> None:
        found.append((running[-1], digest(inputs)))
        running.append(names[layer])

    with ExitStack() as stack:
        for layer in (
            layer for layer in names if not isinstance(layer, ScriptModule)
        ):  # those take no hooks
            stack.enter_context(layer.register_forward_pre_hook(enters))
            stack.enter_context(
                layer.register_forward_hook(lambda *x: found.append((running.pop(), digest(x[2]))))
            )
        loss = runner.loss(micro, batch)
    return [*found, (running[0], digest(loss))]


def _of_edit(trainer: Any, runner: LightningRunner, step: Step) -> Iterator[str]:
    module, params = trainer.lightning_module, step.update.params
    for hook, arguments in (
        ("on_after_backward", ()),
        ("on_before_optimizer_step", trainer.optimizers[:1]),
    ):
        for callback in _callbacks_with(trainer, hook):
            for param, grad in zip(params, step.raw, strict=True):
                param.grad = grad.clone()
            _call(callback, hook, trainer, *arguments)
            if _differ([param.grad for param in params], step.raw):
                yield f"The callback `{type(callback).__name__}` {_ONLY_REAL}"
    hooks = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
    names = " or ".join(
        f"`{type(module).__name__}.{hook}`" for hook in hooks if overrides(module, hook)
    )
    if _differ(runner.edit_gradient(params, step.raw), runner.edit_gradient(params, step.raw)):
        yield (
            f"{names} changes the same gradient differently each time, by random numbers or by state that it keeps. "
            "Let the change depend on the gradient alone. The optimizer adds the noise."
        )
    if overrides(module, "optimizer_step"):
        yield f"`{type(module).__name__}.optimizer_step` {_ONLY_REAL}"


def _differ(xs: Sequence[Tensor | None], ys: Sequence[Tensor]) -> bool:
    return digest(list(xs)) != digest(list(ys))


def _callbacks_with(trainer: Any, hook: str) -> list[Any]:
    """Those in which the user wrote this hook. A subclass of ours is left out, since its hook must not run twice."""
    found = [
        callback
        for callback in trainer.callbacks
        if overrides(callback, hook) and not is_ours(callback)
    ]
    return [
        x
        for x in found
        if hook in vars(x) or type(x).__module__.partition(".")[0] not in LIGHTNING_PACKAGES
    ]


def _call(callback: Any, hook: str, trainer: Any, *arguments: Any) -> None:
    with patched(callback, log=ignore, log_dict=ignore):
        getattr(callback, hook)(trainer, trainer.lightning_module, *arguments)
