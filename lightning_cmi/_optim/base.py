"""What the noisy optimizers share: the noise stream, the observers, and checkpoints of plain values."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_cmi._base.arguments import seed_setting
from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.interrupts import interrupts_held
from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._base.stored import NOISE
from lightning_cmi._optim.replicas import NoiseComparison

_SCHEDULE = "schedule"


@dataclass(frozen=True)
class Update:
    """One update, as an observer sees it: after the closure and any clipping, before the weights move.

    Each list has one entry per trainable parameter. The gradient G is in each parameter's ``grad``.

    Attributes:
        step: The number of earlier updates.
        params: The parameters.
        noise: The standard normal draw ε.
        gains: What turns a change of the gradient into a shift: η/σ, or 1/s for noise on the gradient.
        noise_stds: The standard deviation of the noise as applied: σ, or s.
    """

    step: int
    params: list[Tensor]
    noise: list[Tensor]
    gains: list[float]
    noise_stds: list[float]


class NoiseOptimizer(Optimizer):
    """Draws the noise of each step, shows it to the observers, and leaves the update itself to a subclass."""

    #: The settings of a group that fix its noise.
    _levels: ClassVar[tuple[str, ...]]

    def __init__(self, params: Any, defaults: dict[str, Any], seed: int | None) -> None:
        seed = seed_setting(seed)
        self._seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        self._stream: int | None = None
        self._steps = 0
        self._comparison = NoiseComparison()
        self._observers: OrderedDict[int, Callable[[Update], None]] = OrderedDict()
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, in which no parameter may occur twice."""
        super().add_param_group(param_group)
        if len(set(param_group["params"])) < len(param_group["params"]):
            self.param_groups.pop()
            raise UnsupportedSetupError(
                "A parameter is listed twice in the optimizer, so it would be updated twice. List tied weights once, "
                "as `module.parameters()` does."
            )

    def register_observer(self, observer: Callable[[Update], None]) -> RemovableHandle:
        """Call ``observer(update)`` once per real update. It must change nothing. ``handle.remove()`` undoes this."""
        handle = RemovableHandle(self._observers)
        self._observers[handle.id] = observer
        return handle

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Run the closure once, if there is one, and make one noisy update.

        Ctrl-C waits from the end of the closure until the weights have moved, so that an update
        which the observers have seen is also made.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with interrupts_held(), torch.no_grad():
            update = self._draw()
            self._comparison.check(update.noise)
            for observer in list(self._observers.values()):
                observer(update)
            self._apply(update)
            self._steps += 1
        return loss

    def _gain_and_std(self, group: dict[str, Any]) -> tuple[float, float]:
        raise NotImplementedError

    def _apply(self, update: Update) -> None:
        raise NotImplementedError

    def _draw(self) -> Update:
        update = Update(self._steps, [], [], [], [])
        for group in self.param_groups:
            gain, std = self._gain_and_std(group)
            trainable = [p for p in group["params"] if p.requires_grad]
            update.params.extend(trainable)
            update.gains.extend([gain] * len(trainable))
            update.noise_stds.extend([std] * len(trainable))
        if self._stream is None:
            self._stream = self._choose_stream(update.params)
        generators: dict[torch.device, torch.Generator] = {}
        for p in update.params:
            if p.device not in generators:
                # Consecutive seeds, not hashed ones: the CPU generator keeps 32 bits, so hashes would collide.
                seed = derive_seed(self._stream, len(generators)) + self._steps
                generators[p.device] = torch.Generator(p.device).manual_seed(seed)
            update.noise.append(
                torch.randn(p.shape, generator=generators[p.device], dtype=p.dtype, device=p.device)
            )
        return update

    def _choose_stream(self, params: list[Tensor]) -> int:
        """Mix the weights into the seed, so that a new optimizer on trained weights does not replay the old noise."""
        stream = derive_seed("noise", self._seed, [p.flatten()[:64].tolist() for p in params])
        if params and dist.is_available() and dist.is_initialized():
            shared = torch.tensor(stream, device=params[0].device)
            dist.broadcast(shared, src=0)
            stream = int(shared)
        return stream

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only. Schedules are code: they are marked, and the live ones are kept on loading."""
        state = super().state_dict()
        for group in state["param_groups"]:
            group.update({key: _SCHEDULE for key, value in group.items() if callable(value)})
        state["noise"] = NOISE.write(stream=self._stream, steps=self._steps)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue the saved noise stream and step count."""
        name, noise = type(self).__name__, state_dict.get("noise")
        groups = state_dict["param_groups"]
        if noise is None or not all(key in group for group in groups for key in self._levels):
            raise ValueError(
                f"This state was saved by another optimizer than {name}. Start a new run instead."
            )
        noise, schedules = NOISE.read(noise), []
        for index, (saved, live) in enumerate(zip(groups, self.param_groups, strict=False)):
            for key in [
                key for key, value in saved.items() if isinstance(value, str) and value == _SCHEDULE
            ]:
                if not callable(live.get(key)):
                    raise ValueError(
                        f"The saved run had a schedule for `{key}`. Give {name} the same schedule."
                    )
                schedules.append((index, key, live[key]))
        super().load_state_dict(state_dict)
        # Only now, since loading copies the groups, and would copy a bound method together with its module.
        for index, key, schedule in schedules:
            self.param_groups[index][key] = schedule
        self._stream, self._steps = noise["stream"], noise["steps"]

    def __getstate__(self) -> dict[str, Any]:
        own = {"_seed": self._seed, "_stream": self._stream, "_steps": self._steps}
        return {**super().__getstate__(), **own, "_observers": OrderedDict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._comparison = (
            NoiseComparison()
        )  # `load_state_dict` calls this too, so a resumed run compares again
