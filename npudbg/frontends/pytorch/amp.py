"""`torch.npu.amp`, and the switches of autocast on `torch.npu`."""

from functools import partial
from typing import Any

import torch

from npudbg.kernels.pytorch import private

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]

custom_fwd = partial(torch.amp.custom_fwd, device_type="npu")
custom_bwd = partial(torch.amp.custom_bwd, device_type="npu")
SWITCHES = {
    "is_autocast_enabled": partial(torch.is_autocast_enabled, "npu"),
    "set_autocast_enabled": partial(torch.set_autocast_enabled, "npu"),
    "get_autocast_dtype": partial(torch.get_autocast_dtype, "npu"),
    "set_autocast_dtype": partial(torch.set_autocast_dtype, "npu"),
    "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16, torch.float32],
}


class autocast(torch.autocast):  # type: ignore[misc]
    def __init__(self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):  # type: ignore[misc]
    """PyTorch's scaler under torch_npu's rules.

    One flag serves all optimizers: once a gradient of any has overflowed, every `step` is skipped until `update`.
    Unless it is `dynamic`, the scale stays as it is.
    """

    def __init__(self, *arguments: Any, dynamic: bool = True, **keywords: Any) -> None:
        """Take `init_scale`, `growth_factor`, `backoff_factor`, `growth_interval`, `dynamic` and `enabled`."""
        super().__init__("npu", *arguments[:4], *arguments[5:], **keywords)
        self._dynamic = arguments[4] if len(arguments) > 4 else dynamic
        self._has_overflow = False
        self._unscaled: set[int] = set()

    def _flags(self, optimizer: Any) -> list[torch.Tensor]:
        return list(private.found_inf_by_device(self, optimizer).values())

    def unscale_(self, optimizer: Any) -> None:
        super().unscale_(optimizer)
        if self.is_enabled():
            self._unscaled.add(id(optimizer))
            self._has_overflow |= any(flag.item() for flag in self._flags(optimizer))

    def step(self, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.is_enabled() and "closure" not in keywords:
            private.require_scale(self, "step")
            if id(optimizer) not in self._unscaled:
                self.unscale_(optimizer)
            if self._has_overflow:
                print("Gradient overflow. Skipping step")
                for flag in self._flags(optimizer):
                    flag.fill_(1)
        return super().step(optimizer, *arguments, **keywords)

    def update(self, new_scale: Any = None) -> None:
        if not self.is_enabled():
            return
        before = self.get_scale()
        super().update(before if new_scale is None and not self._dynamic else new_scale)
        self._has_overflow = False
        self._unscaled.clear()
        if new_scale is None and (after := self.get_scale()) != before:
            print(f"Loss scaler {'reducing' if after < before else 'increasing'} loss scale to {after}")
