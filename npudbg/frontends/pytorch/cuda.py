"""`transfer_to_npu`: what a script asks of CUDA goes to the npu."""

from typing import Any

import torch

from npudbg.frontends.pytorch.patches import numbered
from npudbg.frontends.pytorch.session import DEVICE_TYPES, current

_LEFT_ALONE = ("_is_in_bad_fork", "manual_seed_all", "memory", "amp")


def stand_in_for_cuda() -> None:
    DEVICE_TYPES.add("cuda")
    for name in torch.npu.__all__:
        if hasattr(torch.cuda, name) and name not in _LEFT_ALONE:
            setattr(torch.cuda, name, getattr(torch.npu, name))
    torch.Tensor.cuda = lambda self, device=None, **options: self.to(f"npu:{current().index(device)}", **options)
    torch.Tensor.is_cuda = torch.Tensor.is_npu
    restore = torch.serialization.default_restore_location
    torch.serialization.default_restore_location = lambda storage, place: restore(storage, str(numbered(place)))
    make_autocast = torch.autocast.__init__

    def make_autocast_on_npu(self: Any, device_type: str, *arguments: Any, **keywords: Any) -> None:
        make_autocast(self, "npu" if device_type == "cuda" else device_type, *arguments, **keywords)

    torch.autocast.__init__ = make_autocast_on_npu
    make_scaler = torch.amp.GradScaler.__init__

    def make_scaler_on_npu(self: Any, device: str = "npu", *arguments: Any, **keywords: Any) -> None:
        make_scaler(self, "npu" if device == "cuda" else device, *arguments, **keywords)

    torch.amp.GradScaler.__init__ = make_scaler_on_npu
