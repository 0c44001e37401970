"""Which engine serves a fit and why, and what is refused where the one that was asked for cannot.

The engine reports here what it has found out about the training step. This module turns that into
the engine's name, a sentence for the user, or a refusal.
"""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._measure.checks.culprit import find_culprit
from lightning_cmi._measure.checks.ledger import (
    NOT_PER_EXAMPLE,
    NOT_SEPARABLE,
    NOT_SEPARABLE_HIDDEN,
)
from lightning_cmi._measure.checks.tolerance import Rounding
from lightning_cmi._measure.step import COUPLED, BatchRejected, NeedsReplay, Runner, Step

ENGINES = ("auto", "layerwise", "per_example", "replay")
#: Under mixed precision, the share by which the two engines' summed ‖δ‖² may differ.
_MAX_DRIFT = 0.02
_MAX_NAMES = 4  # of parameters, in a message
_MIXED = (
    " Mixed precision rounds the gradient. The checks hold the effect on the summed ‖δ‖² to under "
    f"{_MAX_DRIFT:.0%} against replay, or move on to replay."
)
EDITED = (
    "the gradient is clipped by value, or edited in `on_after_backward`, "
    "`on_before_optimizer_step` or `configure_gradient_clipping` (`gradient_clip_val` by norm is "
    "fast)"
)
_CHAINED = "one micro-batch leaves state that the next one reads (without accumulation it is fast)"
_PADDING_ROW = (
    ". If the model relies on an Embedding's `padding_idx`, mask the padding instead, since the "
    "noise moves that row too"
)
_FAST = "a sum or mean, also a weighted one, of losses that each depend on one example is fast"
#: Is called with the engine's name, the reason for it, and a remark. The last two may be empty.
Announce = Callable[[str, str, str], None]


class Choice:
    """The choice of engine for one fit.

    Args:
        runner: Its module gives the names of layers and parameters.
        asked: One of ``ENGINES``. A named engine is checked like ``auto``, but refuses where
            ``auto`` moves on.
        rounding: Says whether the step runs in mixed precision.
        announce: Is called whenever the engine changes.

    Attributes:
        name: The engine in use. None until a step has been measured.
        obstacle: Why the step is not separable, once that is known. It is then always replayed.
        replay_reason: Why a separable step is replayed all the same. The layer-wise engine then
            gives the baselines alone.
        hides_batches: Whether a comparison hides the batches, which replay cannot serve.
    """

    def __init__(self, runner: Runner, asked: str, rounding: Rounding, announce: Announce) -> None:
        self._runner = runner
        self._asked = asked
        self._rounding = rounding
        self._announce = announce
        self.name: str | None = None
        self.obstacle: str | None = None
        self.replay_reason = "it was asked for" if asked == "replay" else None
        self.hides_batches = False

    @property
    def late_problem(self) -> str:
        """The refusal for a step that was taken to be separable, and has turned out not to be."""
        return NOT_SEPARABLE_HIDDEN if self.hides_batches else NOT_SEPARABLE

    @property
    def watches_drift(self) -> bool:
        """Whether rounding can still make ``auto`` move on to replay."""
        return self._rounding.is_mixed and self._asked == "auto" and not self.replay_reason

    def check_step(self, step: Step, *, is_chained: bool) -> None:
        """Raise ``NeedsReplay`` for what is known to need replay without trying."""
        if step.is_edited:
            raise NeedsReplay(EDITED)
        if is_chained:
            raise NeedsReplay(_CHAINED)
        if hooked := [param for param in step.update.params if param._backward_hooks]:
            names = self.names(hooked)
            raise NeedsReplay(f"{names} has a gradient hook (without it the step is fast)")
        if self.replay_reason and step.clipping:  # there are no baselines to give
            raise NeedsReplay(self.replay_reason)

    def note_obstacle(self, reason: NeedsReplay, step: Step) -> None:
        """From now on, replay. Find the layer or the operation that the reason is about."""
        self.obstacle = str(reason)
        micro = next((micro for micro in step.micro_batches if micro.examples), None)
        if self.obstacle == COUPLED and micro is not None:
            culprit = find_culprit(self._runner, micro)
            culprit = culprit or "its padding, its place in the batch or the batch's size"
            self.obstacle = f"{COUPLED}, probably through {culprit} ({_FAST})"
            layers = self._runner.module.modules()
            if any(getattr(layer, "padding_idx", None) is not None for layer in layers):
                self.obstacle += _PADDING_ROW
        elif self.obstacle.startswith("BatchNorm") and (name := self._batch_norm_in_training()):
            self.obstacle = self.obstacle.replace("BatchNorm", f"BatchNorm `{name}`", 1)

    def note_drift(self, share: float) -> None:
        """Prefer replay if mixed precision has taken the two engines this far apart."""
        if share > _MAX_DRIFT:
            self.replay_reason = (
                f"mixed precision changes the summed ‖δ‖² by {share:.1%} against replay "
                "(`precision='32-true'` is fast, and so is `engine='layerwise'`, "
                "which accepts that)"
            )

    def use_layers(self, materialized: Sequence[Tensor]) -> None:
        """The layer-wise engine has served a step, and materialized these parameters' rows."""
        names = self.names(materialized)
        if names and self._asked == "layerwise":
            raise NeedsReplay(f"no layer rule covers {names}")
        if self.replay_reason:
            return
        because = ""
        if names and self._asked == "auto":
            because = f"no layer rule covers {names} (standard layers have one)"
        self._use("per_example" if names else "layerwise", because)

    def use_replay(self) -> None:
        """Replay is about to serve a step. Refuse if it will not do."""
        because = self.obstacle or self.replay_reason or ""
        if self.hides_batches:
            raise UnsupportedSetupError(
                f"`hide_batches=True` needs a separable training step, but {because}. Change that, "
                "or turn it off."
            )
        if self._asked in ("layerwise", "per_example"):
            raise UnsupportedSetupError(
                f"`engine={self._asked!r}` would not be exact, because {because}. Use "
                "`engine='auto'`."
            )
        self._use("replay", because)

    def names(self, params: Sequence[Tensor]) -> str:
        """The first few of some parameters, by name."""
        if not params:
            return ""
        wanted = set(params)
        named = self._runner.module.named_parameters()
        return ", ".join([f"`{name}`" for name, param in named if param in wanted][:_MAX_NAMES])

    def _use(self, name: str, because: str) -> None:
        if name != self.name:
            self.name = name
            is_rounded = self.watches_drift and name != "replay"
            self._announce(name, because, _MIXED if is_rounded else "")

    def _batch_norm_in_training(self) -> str | None:
        """The name of the first BatchNorm that uses the statistics of its batch."""
        for name, layer in self._runner.module.named_modules():
            if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
                return name
        return None


class OpacusChoice(Choice):
    """Under Opacus there is one engine, and whatever would need replay is refused."""

    @property
    def late_problem(self) -> str:
        """The refusal for examples that have turned out not to have gradients of their own."""
        return NOT_PER_EXAMPLE

    def note_obstacle(self, reason: NeedsReplay, step: Step) -> None:
        """Refuse."""
        if str(reason) == COUPLED:
            raise UnsupportedSetupError(NOT_PER_EXAMPLE) from None
        remedy = ""
        if isinstance(reason, BatchRejected):
            remedy = (
                " Let it take batches of any size, and give any twins the form of training "
                "examples."
            )
        raise UnsupportedSetupError(
            f"This Opacus run cannot be measured: {reason}.{remedy}"
        ) from reason

    def use_layers(self, materialized: Sequence[Tensor]) -> None:
        """A step has been served."""
        self._use("per_example", "Opacus clips each example's gradient")
