"""Torch's global modes: the default dtype, whether gradients are recorded, and autocast.

The context managers that set these modes can be interrupted half-way, and then leave them set. So
the callbacks and the runner of side passes save the modes themselves, and restore them afterwards.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class TorchModes:
    """Torch's global modes at one moment. Autocast is that of ``device_type``."""

    default_dtype: torch.dtype
    is_grad_enabled: bool
    device_type: str
    is_autocast_enabled: bool

    @classmethod
    def current(cls, device: torch.device) -> "TorchModes":
        """The modes now, with autocast as it is for this kind of device."""
        return cls(
            default_dtype=torch.get_default_dtype(),
            is_grad_enabled=torch.is_grad_enabled(),
            device_type=device.type,
            is_autocast_enabled=torch.is_autocast_enabled(device.type),
        )

    def restore(self) -> None:
        """Set each mode to what it was."""
        torch.set_default_dtype(self.default_dtype)
        torch.set_grad_enabled(self.is_grad_enabled)
        torch.set_autocast_enabled(self.device_type, self.is_autocast_enabled)
