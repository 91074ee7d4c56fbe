"""Which operators `torch.autocast("npu")` runs in which type. The lists are those that PyTorch documents for GPUs."""

import re
import threading
from collections.abc import Callable
from typing import Any

import torch

from npudbg.kernels.pytorch import private

_NARROW = re.compile(
    r"_?conv.*|prelu|addmm|addmv|addr|matmul|einsum|mm|mv|linalg_vecdot|linear|addbmm|baddbmm|bmm|chain_matmul|"
    r"linalg_multi_dot|.*_cell|.*scaled_dot_product.*"
)
_WIDEST = re.compile(r"addcdiv|addcmul|atan2|bilinear|cross|v?dot|grid_sampler|index_put|tensordot|scatter_add")
_weights = threading.local()
"""The casts of weights that this thread's outermost autocast scope has made."""
_KEYS = private.DispatchKeySet(private.DispatchKey.AutocastPrivateUse1)


def _is_eligible(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return bool(value.is_floating_point() and value.dtype != torch.float64 and value.device.type == "npu")


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and not private.is_view(value)
    if not (is_weight and torch.is_autocast_cache_enabled()):
        return value.to(dtype)
    casts = vars(_weights)
    key = f"{id(value)} {dtype} {torch.is_grad_enabled()}"
    if key not in casts:
        casts[key] = value, value.to(dtype)  # The weight stays too, so that no other tensor takes its id.
    return casts[key][1]


def follow_scopes() -> None:
    """Forget the casts of weights when the outermost autocast scope ends."""
    clear = torch.clear_autocast_cache

    def clear_autocast_cache() -> None:
        vars(_weights).clear()
        clear()

    torch.clear_autocast_cache = clear_autocast_cache


def _run_in(dtype: torch.dtype, op: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    with private.without_dispatch_keys(_KEYS):
        return op(*_cast(list(arguments), dtype), **keywords)


def _narrow(op: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return _run_in(torch.get_autocast_dtype("npu"), op, arguments, keywords)


def _wide(op: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return _run_in(torch.float32, op, arguments, keywords)


def _widest(op: Any, /, *arguments: Any, **keywords: Any) -> Any:
    found = {value.dtype for value in arguments if _is_eligible(value)}
    return _run_in(found.pop() if len(found) == 1 else torch.float32, op, arguments, keywords)


def policy(name: str) -> Callable[..., Any] | None:
    """Return the function that runs an operator under autocast. PyTorch must have a rule for it on GPUs."""
    if name.startswith("cudnn"):
        return None
    if _NARROW.fullmatch(name):
        return _narrow
    return _widest if _WIDEST.fullmatch(name) else _wide
