"""What the noisy optimizers share: the noise stream, the observers, and their checkpoints.

``LangevinDynamics`` and ``NoisyOptimizer`` derive from ``NoiseOptimizer``. At each step it hands an
``Update`` to its observers, among which is ``Pipeline.on_update`` of the callbacks.
"""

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

#: What a checkpoint holds in place of a setting that is a function.
_SCHEDULE_MARK = "schedule"
#: How many elements of each parameter go into the seed: enough to tell trained weights from fresh
#: ones, and few enough to hash at once.
_ELEMENTS_IN_SEED = 64


@dataclass(frozen=True)
class Update:
    """One update, as an observer sees it: after the closure and clipping, before the weights move.

    Each list has one entry per trainable parameter. The gradient G is in each parameter's ``grad``.
    η is the step size, σ the standard deviation of noise on the weights, and s that of noise on the
    gradient.

    Attributes:
        step: The number of earlier updates.
        params: The parameters.
        noise: The standard normal draw ε, in each parameter's shape.
        gains: What turns a change of the gradient into a shift: η/σ, or 1/s.
        noise_stds: The standard deviation of the noise as it is applied: σ, or s.
    """

    step: int
    params: list[Tensor]
    noise: list[Tensor]
    gains: list[float]
    noise_stds: list[float]


class NoiseOptimizer(Optimizer):
    """The base of the optimizers that add Gaussian noise and show it to observers.

    A subclass defines ``_levels``, ``_gain_and_std`` and ``_apply``.

    Args:
        params: Parameters, or parameter groups.
        defaults: The settings of a group that does not give its own.
        seed: Together with the starting weights, it fixes the noise. None draws one.
    """

    #: The names of a group's settings that fix its noise.
    _levels: ClassVar[tuple[str, ...]]

    def __init__(self, params: Any, defaults: dict[str, Any], seed: int | None) -> None:
        seed = seed_setting(seed)
        self._seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        self._stream: int | None = None  # the seed of all the noise, chosen at the first step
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
                "A parameter is listed twice in the optimizer, so it would be updated twice. "
                "List tied weights once, as `module.parameters()` does."
            )

    def register_observer(self, observer: Callable[[Update], None]) -> RemovableHandle:
        r"""Call ``observer(update)`` once per update, before the weights move.

        This is how a training loop of your own learns the noise that the metrics need.
        ``update.step`` is the number of earlier updates. The other attributes of ``update`` are
        lists, with one entry per trainable parameter:

        - ``params``: the parameters, each with its final gradient in ``grad``.
        - ``noise``: the standard normal draw :math:`\varepsilon`, in each parameter's shape.
        - ``gains``: the factor that turns a change of the gradient into units of the noise. It
          is :math:`\eta / \sigma` for :class:`LangevinDynamics`, and :math:`1 / s`
          for :class:`NoisyOptimizer`.
        - ``noise_stds``: the noise's standard deviation, :math:`\sigma` or :math:`s`.

        Args:
            observer: A function that must change nothing in the update.

        Returns:
            A handle whose ``remove()`` ends the calls.
        """
        handle = RemovableHandle(self._observers)
        self._observers[handle.id] = observer
        return handle

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Make one noisy update.

        1. Run the closure once, if there is one.
        2. Draw the noise, and check that every process has drawn the same.
        3. Show the update to the observers.
        4. Move the weights.

        Ctrl-C waits from the end of the closure until the weights have moved, so that an update
        which the observers have seen is also made.

        Args:
            closure: A function that computes the loss and its gradients, as Lightning passes one.

        Returns:
            What the closure returned, or None.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with interrupts_held(), torch.no_grad():
            update = self._next_update()
            self._comparison.check(update.noise)
            for observer in list(self._observers.values()):
                observer(update)
            self._apply(update)
            self._steps += 1
        return loss

    def _gain_and_std(self, group: dict[str, Any]) -> tuple[float, float]:
        """A group's entries of ``Update.gains`` and ``Update.noise_stds`` at the current step."""
        raise NotImplementedError

    def _apply(self, update: Update) -> None:
        """Move the weights, with the update's noise."""
        raise NotImplementedError

    def _next_update(self) -> Update:
        """The trainable parameters, with the noise and its size for the current step."""
        params: list[Tensor] = []
        gains: list[float] = []
        noise_stds: list[float] = []
        for group in self.param_groups:
            gain, std = self._gain_and_std(group)
            trainable = [param for param in group["params"] if param.requires_grad]
            params += trainable
            gains += [gain] * len(trainable)
            noise_stds += [std] * len(trainable)
        return Update(self._steps, params, self._draw_noise(params), gains, noise_stds)

    def _draw_noise(self, params: list[Tensor]) -> list[Tensor]:
        """The current step's standard normal draw for each parameter, in that parameter's shape."""
        if self._stream is None:
            self._stream = self._choose_stream(params)
        generators: dict[torch.device, torch.Generator] = {}
        noise = []
        for param in params:
            device = param.device
            if device not in generators:
                # The steps get consecutive seeds. The CPU generator keeps only 32 bits of a seed,
                # so hashed ones would collide in a long run.
                seed = derive_seed(self._stream, len(generators)) + self._steps
                generators[device] = torch.Generator(device).manual_seed(seed)
            generator = generators[device]
            draw = torch.randn(param.shape, generator=generator, dtype=param.dtype, device=device)
            noise.append(draw)
        return noise

    def _choose_stream(self, params: list[Tensor]) -> int:
        """The seed of all the noise, which every process takes from the first.

        The weights are mixed into it, so that a new optimizer on trained weights does not repeat
        the noise that they were trained with.
        """
        weights = [param.flatten()[:_ELEMENTS_IN_SEED].tolist() for param in params]
        stream = derive_seed("noise", self._seed, weights)
        if params and dist.is_available() and dist.is_initialized():
            shared = torch.tensor(stream, device=params[0].device)
            dist.broadcast(shared, src=0)
            stream = int(shared)
        return stream

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state, with the seed of its noise and the step count.

        The state holds only tensors and plain values. A schedule is code, so only a mark is saved
        for it: give the same schedule to the optimizer that loads the state.
        """
        state = super().state_dict()
        for group in state["param_groups"]:
            group.update({key: _SCHEDULE_MARK for key, value in group.items() if callable(value)})
        state["noise"] = NOISE.write(stream=self._stream, steps=self._steps)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue the saved noise stream and step count. This optimizer keeps its own schedules.

        Raises:
            ValueError: If another kind of optimizer saved the state, or if the saved run had a
                schedule where this optimizer has none.
        """
        groups = state_dict["param_groups"]
        has_levels = all(key in group for group in groups for key in self._levels)
        if state_dict.get("noise") is None or not has_levels:
            raise ValueError(
                f"This state was saved by another optimizer than {type(self).__name__}. "
                "Start a new run instead."
            )
        noise = NOISE.read(state_dict["noise"])
        schedules = [
            self._own_schedules(saved, own)
            for saved, own in zip(groups, self.param_groups, strict=False)
        ]
        super().load_state_dict(state_dict)
        # The schedules go back only now. Loading makes a deep copy of the groups, and would copy a
        # bound method together with its module.
        for group, own_schedules in zip(self.param_groups, schedules, strict=True):
            group.update(own_schedules)
        self._stream = noise["stream"]
        self._steps = noise["steps"]

    def _own_schedules(self, saved: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """The schedule of the group ``own`` for each setting that the ``saved`` group marks."""
        schedules = {}
        for key, value in saved.items():
            if not isinstance(value, str) or value != _SCHEDULE_MARK:
                continue
            if not callable(own.get(key)):
                raise ValueError(
                    f"The saved run had a schedule for `{key}`. "
                    f"Give {type(self).__name__} the same schedule."
                )
            schedules[key] = own[key]
        return schedules

    def __getstate__(self) -> dict[str, Any]:
        """A copy continues the noise stream, but has no observers."""
        own = {"_seed": self._seed, "_stream": self._stream, "_steps": self._steps}
        return {**super().__getstate__(), **own, "_observers": OrderedDict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # `load_state_dict` calls this method too, so a resumed run compares its noise again.
        self._comparison = NoiseComparison()
