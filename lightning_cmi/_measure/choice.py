"""Which engine serves a fit and why, and what is refused where the one that was asked for cannot."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._measure.checks.culprit import find_culprit
from lightning_cmi._measure.checks.ledger import COUPLED, Checks
from lightning_cmi._measure.engines.replay import Replay
from lightning_cmi._measure.step import NeedsReplay, Runner, Step

ENGINES = ("auto", "layerwise", "per_example", "replay")
_MAX_DRIFT = 0.02
_MIXED = (
    f" Mixed precision rounds the gradient. The checks hold the effect on the summed ‖δ‖² to under {_MAX_DRIFT:.0%} "
    "against replay, or move on to replay."
)
EDITED = (
    "the gradient is clipped by value, or edited in `on_after_backward`, `on_before_optimizer_step` or "
    "`configure_gradient_clipping` (`gradient_clip_val` by norm is fast)"
)
_FAST = "a sum or mean, also a weighted one, of losses that each depend on one example is fast"


class Choice:
    """``asked`` is one of ``ENGINES``. A named engine is checked like ``auto``, but refuses where ``auto`` moves on.

    ``announce`` is called with the engine in use, the reason for it and a remark, whenever the engine changes.
    """

    def __init__(
        self, runner: Runner, asked: str, checks: Checks, announce: Callable[[str, str, str], None]
    ) -> None:
        self._runner, self.asked, self._announce = runner, asked, announce
        self._checks = checks
        #: Why the step is not separable, once that is known.
        self.obstacle: str | None = None
        #: Why a separable step is replayed all the same. The layer-wise engine then gives the baselines alone.
        self.prefers_replay = "it was asked for" if asked == "replay" else None
        self.name: str | None = None

    @property
    def _watches_drift(self) -> bool:
        return self._checks.is_mixed and self.asked == "auto"

    def check_step(self, step: Step, replay: Replay) -> None:
        """Raise for what is known to need replay without trying."""
        if step.is_edited:
            raise NeedsReplay(EDITED)
        if replay.is_chained:
            raise NeedsReplay(
                "one micro-batch leaves state that the next one reads (without accumulation it is fast)"
            )
        if hooked := [param for param in step.update.params if param._backward_hooks]:
            raise NeedsReplay(
                f"{self.names(hooked)} has a gradient hook (without it the step is fast)"
            )
        if self.prefers_replay and step.clipping:
            raise NeedsReplay(self.prefers_replay)

    def note_obstacle(self, reason: str, step: Step) -> None:
        """From now on, replay. Find the layer or the operation that the reason is about."""
        micro = next((micro for micro in step.micro_batches if micro.examples), None)
        if reason == COUPLED and micro is not None:
            culprit = (
                find_culprit(self._runner, micro)
                or "its padding, its place in the batch or the batch's size"
            )
            reason = f"{COUPLED}, probably through {culprit} ({_FAST})"
        for name, layer in (
            self._runner.module.named_modules() if reason.startswith("BatchNorm") else ()
        ):
            if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
                reason = reason.replace("BatchNorm", f"BatchNorm `{name}`", 1)
                break
        self.obstacle = reason

    def note_drift(self, drift: Callable[[], Tensor]) -> None:
        """Wait for the device, and prefer replay if mixed precision rounds too coarsely."""
        if (
            self._watches_drift
            and not self.prefers_replay
            and (share := float(drift())) > _MAX_DRIFT
        ):
            self.prefers_replay = (
                f"mixed precision changes the summed ‖δ‖² by {share:.1%} against replay "
                "(`precision='32-true'` is fast, and so is `engine='layerwise'`, which accepts that)"
            )

    def use_layers(self, written_out: Sequence[Tensor]) -> None:
        """The layer-wise engine has served a step, with some parameters' per-example gradients written out."""
        names = self.names(written_out)
        if names and self.asked == "layerwise":
            raise NeedsReplay(f"no layer rule covers {names}")
        if not self.prefers_replay:
            because = (
                f"no layer rule covers {names} (standard layers have one)"
                if names and self.asked == "auto"
                else ""
            )
            self._use(
                "per_example" if names else "layerwise", because, _MIXED * self._watches_drift
            )

    def use_replay(self, hides_batches: bool) -> None:
        """Refuse if replay will not do."""
        because = self.obstacle or self.prefers_replay or ""
        if hides_batches:
            raise UnsupportedSetupError(
                f"`hide_batches=True` needs a separable training step, but {because}. Change that, or turn it off."
            )
        if self.asked in ("layerwise", "per_example"):
            raise UnsupportedSetupError(
                f"`engine={self.asked!r}` would not be exact, because {because}. Use `engine='auto'`."
            )
        self._use("replay", because, "")

    def _use(self, name: str, because: str, remark: str) -> None:
        if name != self.name:
            self.name = name
            self._announce(name, because, remark)

    def names(self, params: Sequence[Tensor]) -> str:
        """The first few of some parameters, by name."""
        wanted, named = set(params), self._runner.module.named_parameters() if params else ()
        return ", ".join([f"`{name}`" for name, param in named if param in wanted][:4])
