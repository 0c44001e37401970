"""Reads a model's predictions out of its own ``training_step``, when a fit ends.

``CMIBound`` knows neither the labels of a batch nor how to call the model, and neither does a
callback with the user's own ``loss``. But a classifier's step hands both to one of torch's loss
functions. So the step runs on a few training examples, as a side pass, and that call is watched.

No bound depends on the result, and a step need not be able to run once training is over. So a
failure of the step is reported, and does not end the fit.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._data.examples import Source
from lightning_cmi._data.sample import Sample
from lightning_cmi._lightning.constant_prediction import MIN_LABELS, Tally, VersusConstant
from lightning_cmi._lightning.evaluator import nominal_batch_size
from lightning_cmi._lightning.run_size import MEMBERS, default_count
from lightning_cmi._lightning.runner import LightningRunner
from lightning_cmi._measure.step import MicroBatch

#: However short the run, so many examples may be read. Fewer would leave too much to chance.
_MIN_EXAMPLES = 128
#: Reading stops once the model leads by so many standard errors. That is more than the verdict
#: needs, since the lead is looked at after every batch.
_CLEAR_LEAD = 3.0
#: What the user's code raises if it needs gradients, another batch size, or something that a hook
#: has put away after the last epoch.
STEP_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    OSError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)
_CANNOT_RUN = (
    "The model was not compared with a constant prediction, because `training_step` could not run "
    "after the fit, without gradients: {error!r}. The bounds do not depend on that."
)

#: Predicted classes and their labels, both (labels,).
_Predictions = tuple[Tensor, Tensor]


def compare_with_constant(
    trainer: Any, train: Source, seed: int, say: Callable[[str], None]
) -> VersusConstant | None:
    """Compare the predictions in ``training_step`` with the constant one, and leave no trace.

    The module stays in its mode, so the examples get dropout and augmentation as in training. One
    process needs no other for this. A model that has learned something takes a batch or two.

    Returns:
        None unless the step makes exactly one call of a classification loss, with hard labels. Also
        None if the step cannot run now that training is over, which ``say`` tells the user.
    """
    if len(train.indices) < MIN_LABELS:
        return None
    seed = derive_seed("constant prediction", seed)
    runner = LightningRunner(trainer)
    tally = Tally()
    with (
        runner.isolated(copy_weights=False),
        torch.no_grad(),  # then Opacus's hooks keep nothing either
        torch.compiler.set_stance("force_eager"),
    ):
        runner.streams.seed(seed)
        for fetch in _batches(trainer, train, seed):
            try:
                # Reading can fail too, as when the loss was called inside `vmap`.
                predictions = _run_step(runner, fetch()).predictions()
            except STEP_ERRORS as error:
                say(_CANNOT_RUN.format(error=error))
                return None
            if predictions is None:
                return None
            tally.add(*predictions)
            if tally.leads_by(_CLEAR_LEAD):
                result = tally.result()
                return result and result._replace(is_better=True)
    return tally.result()


def _batches(trainer: Any, train: Source, seed: int) -> Iterator[Callable[[], list[Any]]]:
    """What fetches each batch of random training examples.

    Together they hold about as many as ``LeaveOneOutBound`` would follow in this run.
    """
    loader = trainer.train_dataloader
    wanted = max(default_count(trainer, MEMBERS), _MIN_EXAMPLES)
    size = min(nominal_batch_size(loader), wanted)
    # Batches are full where the data allows, since a step may count on their size.
    sample = Sample.choose(train, math.ceil(wanted / size) * size, seed, "predicted")
    places = range(len(sample.indices))
    for start in places[::size]:
        chosen = places[start : start + size]
        if len(chosen) == size or not getattr(loader.batch_sampler, "drop_last", False):
            yield partial(sample.draw, chosen, derive_seed(seed, start))


def _run_step(runner: LightningRunner, examples: list[Any]) -> "_LossCalls":
    """Run the user's code on one batch, and return its calls of a classification loss."""
    micro = MicroBatch((), examples, runner.context(0))
    batch = runner.make_batch(micro, examples)
    with _LossCalls() as calls:
        runner.loss(micro, batch)
    return calls


class _LossCalls(TorchFunctionMode):
    """Inside, each call of a classification loss is kept, with its arguments."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, Any, dict[str, Any]]] = []

    def predictions(self) -> _Predictions | None:
        """Those of the one call. With several losses, it is not known which is the task's."""
        if len(self._calls) != 1:
            return None
        ((func, args, kwargs),) = self._calls
        arguments = inspect.signature(func).bind(*args, **kwargs)
        arguments.apply_defaults()
        return _READERS[func](arguments.arguments)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _READERS:
            self._calls.append((func, args, kwargs))
        return func(*args, **kwargs)


def _highest_scores(call: dict[str, Any]) -> _Predictions | None:
    """From scores of shape (batch, classes, ...), and labels of shape (batch, ...)."""
    scores, labels = call["input"], call["target"]
    if labels.is_floating_point() or scores.ndim < 2:  # soft labels, or no batch
        return None
    counts = labels != call["ignore_index"]
    return scores.argmax(1)[counts], labels[counts]


def _above(threshold: float) -> Callable[[dict[str, Any]], _Predictions | None]:
    """The reader for scores and labels of one shape, with a 1 predicted above ``threshold``."""

    def read(call: dict[str, Any]) -> _Predictions | None:
        scores, labels = call["input"], call["target"]
        if not ((labels == 0) | (labels == 1)).all():
            return None
        return (scores > threshold).long().flatten(), labels.long().flatten()

    return read


#: For each loss function, what takes the predictions from the named arguments of a call.
_READERS: dict[Any, Callable[[dict[str, Any]], _Predictions | None]] = {
    functional.cross_entropy: _highest_scores,
    functional.nll_loss: _highest_scores,
    functional.binary_cross_entropy_with_logits: _above(0.0),
    functional.binary_cross_entropy: _above(0.5),
}
