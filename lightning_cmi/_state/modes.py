"""Torch's global modes: the default dtype, whether gradients are recorded, and autocast."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class TorchModes:
    """The modes at one moment. The context managers that set them can be interrupted half-way."""

    default_dtype: torch.dtype
    is_grad_enabled: bool
    device_type: str
    is_autocast_enabled: bool

    @classmethod
    def current(cls, device: torch.device) -> "TorchModes":
        """Autocast is read for this kind of device."""
        is_autocast_enabled = torch.is_autocast_enabled(device.type)
        return cls(
            torch.get_default_dtype(), torch.is_grad_enabled(), device.type, is_autocast_enabled
        )

    def restore(self) -> None:
        """Set each mode to what it was."""
        torch.set_default_dtype(self.default_dtype)
        torch.set_grad_enabled(self.is_grad_enabled)
        torch.set_autocast_enabled(self.device_type, self.is_autocast_enabled)
