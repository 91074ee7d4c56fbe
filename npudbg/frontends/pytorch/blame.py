"""Tells the errors that a card raises at once from those that only its kernel would meet."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from npudbg.kernels.operator import KernelFault, bad_index

_ABOUT_VALUES = re.compile(r"between 0 and 1|probability|ZeroDivision|[Aa]ssert")
_ABOUT_INDICES = re.compile(r"out of (range|bounds)|[Ii]nvalid index|valid range|Expected idx")


def is_about_values(error: Exception, inputs: Sequence[torch.Tensor]) -> bool:
    """Whether the CPU's error comes from the inputs' values, and not from their shapes or types."""
    text = str(error)
    has_indices = any(not tensor.is_floating_point() for tensor in inputs)
    if re.match(r"Dimension|dim ", text):
        return False
    return bool(_ABOUT_VALUES.search(text) or (has_indices and _ABOUT_INDICES.search(text)))


def _indices(name: str, given: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Yield each tensor of indices, with its lowest and highest valid value."""
    data = given.get("self")
    listed = given.get("indices")
    if "embedding" in name and listed is not None:
        yield listed, 0, (given.get("num_weights") or len(given.get("weight", data))) - 1
    elif data is None:
        return
    elif "nll_loss" in name:
        yield given["target"], 0, data.shape[min(data.dim() - 1, 1)] - 1
    elif isinstance(listed, list):
        axis = 0
        for index in listed:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -data.shape[axis], data.shape[axis] - 1
            axis += index.dim() if is_mask else 1
    elif isinstance(given.get("index"), torch.Tensor):
        rows = data.size(given["dim"]) if "dim" in given and data.dim() else data.numel()
        yield given["index"], -rows if re.search("take|put|fill", name) else 0, rows - 1


def fault_of(name: str, given: Mapping[str, Any], inputs: Sequence[torch.Tensor], error: Exception) -> KernelFault:
    """Return the device fault for an error about values. `inputs` are the task's inputs, as CPU tensors."""
    for indices, lowest, highest in _indices(name, given):
        is_bad = (indices < lowest) | (indices > highest)
        if "ignore_index" in given:
            is_bad &= indices != given["ignore_index"]
        slot = next((at for at, one in enumerate(inputs) if one is indices), None)
        if slot is not None and is_bad.any():
            return bad_index(slot, indices.numpy(), is_bad.numpy(), lowest, highest)
    return KernelFault(str(error).partition("\n")[0])
