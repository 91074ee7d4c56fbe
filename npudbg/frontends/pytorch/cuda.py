"""`transfer_to_npu`: what a script asks of CUDA goes to the npu."""

from typing import Any

import torch

from npudbg.frontends.pytorch.patches import numbered
from npudbg.frontends.pytorch.session import DEVICE_TYPES, current


def stand_in_for_cuda() -> None:
    DEVICE_TYPES.add("cuda")
    for name in torch.npu.__all__:
        if (
            hasattr(torch.cuda, name)
            and not name.startswith("_is")
            and name not in ("manual_seed_all", "memory", "amp")
        ):
            setattr(torch.cuda, name, getattr(torch.npu, name))
    torch.Tensor.cuda = lambda self, device=None, **options: self.to(f"npu:{current().index(device)}", **options)
    torch.Tensor.is_cuda = torch.Tensor.is_npu
    restore = torch.serialization.default_restore_location
    torch.serialization.default_restore_location = lambda storage, place: restore(storage, str(numbered(place)))
    start = torch.autocast.__init__

    def begin(self: Any, device_type: str, *arguments: Any, **keywords: Any) -> None:
        start(self, "npu" if device_type == "cuda" else device_type, *arguments, **keywords)

    torch.autocast.__init__ = begin
    scaler = torch.amp.GradScaler.__init__
    torch.amp.GradScaler.__init__ = lambda self, device="npu", *arguments, **keywords: scaler(
        self, "npu" if device == "cuda" else device, *arguments, **keywords
    )
