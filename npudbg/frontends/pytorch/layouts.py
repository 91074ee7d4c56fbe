"""The npu has no channels-last layout. Some calls refuse it, and others ignore it, as on a card.

The rules apply to the program's own calls, so they wrap PyTorch's Python functions. Within its operators PyTorch still
keeps the layout of a tensor that was permuted into that order.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npudbg.diagnosis.trailers import with_trailer

CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


def _refusal(name: str, memory_format: Any) -> RuntimeError:
    why = (
        f"{name} does not support memory_format={memory_format} on the npu. Leave the memory format out, or use "
        "torch.contiguous_format"
    )
    return RuntimeError(with_trailer(why, "ERR01007"))


def _is_on_npu(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether a factory's result is on the npu: by its `device`, else by its first tensor, else by the default."""
    if keywords.get("device") is not None:
        return bool(torch.device(keywords["device"]).type == "npu")
    if arguments and isinstance(arguments[0], Tensor):
        return bool(arguments[0].is_npu)
    return bool(torch.get_default_device().type == "npu")


def check_factory(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Apply the rule to the keywords of a call that makes a tensor: `empty` refuses, and the others ignore."""
    if keywords.get("memory_format") in CHANNELS_LAST and _is_on_npu(arguments, keywords):
        if name == "empty":
            raise _refusal("empty", keywords["memory_format"])
        keywords["memory_format"] = torch.contiguous_format


def ignoring(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if keywords:
        check_factory(original.__name__, arguments, keywords)
    return original(*arguments, **keywords)


def refusing(original: Callable[..., Any], tensor: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """Call `to`, `contiguous` or `resize_as_`. The first two pass if they have nothing to do."""
    memory_format = keywords.get("memory_format")
    if memory_format not in CHANNELS_LAST or not tensor.is_npu:
        return original(tensor, *arguments, **keywords)
    name = original.__name__
    if name != "resize_as_" and tensor.is_contiguous(memory_format=memory_format):
        result = original(tensor, *arguments, **keywords)
        if result is tensor:
            return result
    raise _refusal(name, memory_format)
