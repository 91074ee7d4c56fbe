"""torch_npu's fused optimizers, as PyTorch's own that update all parameters with a few operators."""

from typing import Any

import torch

__all__ = ["NpuFusedAdadelta", "NpuFusedAdam", "NpuFusedAdamW", "NpuFusedRMSprop", "NpuFusedSGD"]


class _Fused:
    param_groups: list[dict[str, Any]]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, foreach=True, **keywords)  # type: ignore[call-arg]

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, foreach=True)


class NpuFusedSGD(_Fused, torch.optim.SGD):  # type: ignore[misc]
    pass


class NpuFusedAdam(_Fused, torch.optim.Adam):  # type: ignore[misc]
    pass


class NpuFusedAdamW(_Fused, torch.optim.AdamW):  # type: ignore[misc]
    pass


class NpuFusedAdadelta(_Fused, torch.optim.Adadelta):  # type: ignore[misc]
    pass


class NpuFusedRMSprop(_Fused, torch.optim.RMSprop):  # type: ignore[misc]
    pass
