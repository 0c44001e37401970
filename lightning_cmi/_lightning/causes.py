"""Finds out, by experiment, which callback, hook or layer has made a check fail.

The engine knows only that a step does not repeat, or that its gradient was edited. The pipeline
wraps it in ``naming_the_cause``, which looks for a more exact message. The fit ends after that.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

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

_ONLY_REAL = (
    "changes the gradient, but not a twin's. Make the change in the module's "
    "`on_before_optimizer_step`."
)
_MODULE_HOOKS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")


class _Result(NamedTuple):
    """A hash of what some code has made, and that code's name as a message begins with it."""

    maker: str
    digest: bytes


@contextmanager
def naming_the_cause(trainer: Any, runner: LightningRunner, step: Step) -> Iterator[None]:
    """If a check on ``step`` fails inside, raise a more exact message where one can be found."""
    try:
        yield
    except UnsupportedSetupError as error:
        searches = {NOT_REPEATABLE: _causes_of_other_result, GRADIENT_EDITED: _causes_of_edit}
        if str(error) not in searches:
            raise
        with runner.isolated(copy_weights=False):
            cause = next(searches[str(error)](trainer, runner, step), str(error))
        raise UnsupportedSetupError(cause) from None


def _causes_of_other_result(trainer: Any, runner: LightningRunner, step: Step) -> Iterator[str]:
    """Why the step does not repeat, in the order in which a batch meets the possible causes."""
    if moved := runner.problem():
        yield moved
    for micro in step.micro_batches:
        if micro.examples:
            yield from _causes_in_batch(trainer, runner, micro)
    if overrides(runner.module, "backward"):
        yield (
            f"`{type(runner.module).__name__}.backward` gives another gradient than that of the "
            "loss. Remove it, and let `training_step` return the loss that you differentiate."
        )


def _causes_in_batch(trainer: Any, runner: LightningRunner, micro: MicroBatch) -> Iterator[str]:
    once, again = (digest(runner.collate(micro, micro.examples)) for _ in range(2))
    if once != again:
        collate_fn = micro.context.collator.collate_fn
        name = getattr(collate_fn, "__qualname__", type(collate_fn).__name__)
        yield (
            f"The `collate_fn`, `{name}`, makes another batch of the same examples with the same "
            "random state. Let it depend on its examples and on torch's global generator alone."
        )
    for callback in _callbacks_with(trainer, "on_train_batch_start"):
        batch = runner.make_batch(micro, micro.examples)
        before = digest(batch)
        _call(callback, "on_train_batch_start", trainer, batch, micro.context.batch_index)
        if digest(batch) != before:
            yield (
                f"The callback `{type(callback).__name__}` edits the batch, and would not edit a "
                "twin's. Move that edit to the module's `on_train_batch_start`."
            )
    for first, second in zip(_results(runner, micro), _results(runner, micro), strict=False):
        if first.digest != second.digest:
            yield (
                f"{first.maker} gives another result for the same examples and random state, so it "
                "reads state that lives outside the LightningModule. Keep that state in attributes "
                "of the module."
            )


def _results(runner: LightningRunner, micro: MicroBatch) -> list[_Result]:
    """What the hooks and layers make in one pass, in the order in which they make it."""
    batch = runner.make_batch(micro, micro.examples)
    results = [_Result("A batch-transfer hook, or `on_train_batch_start`,", digest(batch))]
    running = ["`training_step`"]  # the code that is running, from the outermost
    names = {layer: f"The layer `{name}`" for name, layer in runner.module.named_modules() if name}

    def enters(layer: nn.Module, inputs: Any) -> None:
        results.append(_Result(running[-1], digest(inputs)))  # its caller has made them
        running.append(names[layer])

    def leaves(layer: nn.Module, inputs: Any, output: Any) -> None:
        results.append(_Result(running.pop(), digest(output)))

    with ExitStack() as hooks:
        for layer in names:
            if not isinstance(layer, ScriptModule):  # which takes no hooks
                hooks.enter_context(layer.register_forward_pre_hook(enters))
                hooks.enter_context(layer.register_forward_hook(leaves))
        loss = runner.loss(micro, batch)
    return [*results, _Result(running[0], digest(loss))]


def _causes_of_edit(trainer: Any, runner: LightningRunner, step: Step) -> Iterator[str]:
    """Why the module's hooks do not give the gradient that the optimizer got."""
    module, params = runner.module, step.update.params
    arguments_of = {"on_after_backward": [], "on_before_optimizer_step": trainer.optimizers[:1]}
    for hook, arguments in arguments_of.items():
        for callback in _callbacks_with(trainer, hook):
            for param, grad in zip(params, step.raw, strict=True):
                param.grad = grad.clone()
            _call(callback, hook, trainer, *arguments)
            if _differ([param.grad for param in params], step.raw):
                yield f"The callback `{type(callback).__name__}` {_ONLY_REAL}"
    owner = type(module).__name__
    if _differ(runner.edit_gradient(params, step.raw), runner.edit_gradient(params, step.raw)):
        names = [f"`{owner}.{hook}`" for hook in _MODULE_HOOKS if overrides(module, hook)]
        yield (
            f"{' or '.join(names)} changes the same gradient differently each time, by random "
            "numbers or by state that it keeps. Let the change depend on the gradient alone. The "
            "optimizer adds the noise."
        )
    if overrides(module, "optimizer_step"):
        yield f"`{owner}.optimizer_step` {_ONLY_REAL}"


def _differ(grads: Sequence[Tensor | None], others: Sequence[Tensor]) -> bool:
    return digest(list(grads)) != digest(list(others))


def _callbacks_with(trainer: Any, hook: str) -> list[Any]:
    """Those in which the user wrote this hook. A subclass of ours is left out: it must run once."""

    def is_by_user(callback: Any) -> bool:
        package = type(callback).__module__.partition(".")[0]
        return hook in vars(callback) or package not in LIGHTNING_PACKAGES

    with_hook = (x for x in trainer.callbacks if overrides(x, hook) and not is_ours(x))
    return [callback for callback in with_hook if is_by_user(callback)]


def _call(callback: Any, hook: str, trainer: Any, *arguments: Any) -> None:
    """Run a callback's hook, without its logging."""
    with patched(callback, log=ignore, log_dict=ignore):
        getattr(callback, hook)(trainer, trainer.lightning_module, *arguments)
