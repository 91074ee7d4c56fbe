"""Turns the errors of PyTorch's CPU kernels into the device faults that a card would have."""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import torch

from npudbg.kernels.operator import KernelFault, bad_index, too_large
from npudbg.kernels.pytorch.calls import Call, TensorArgument

_POOL_BACKWARD = re.compile(r"aten::\w*max_pool(\d)d\w*_backward")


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


def _slots(call: Call, values: Sequence[Any]) -> dict[int, int]:
    """Return the input slot of each tensor among the values, by the tensor's id."""
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    pairs = zip(call.items(), items, strict=True)
    return {id(item): one.input for one, item in pairs if isinstance(one, TensorArgument) and one.input is not None}


def _index_fault(call: Call, values: Sequence[Any], indices: Any, lowest: int, highest: int) -> KernelFault | None:
    is_bad = (indices < lowest) | (indices > highest)
    if "ignore_index" in call.names:
        is_bad &= indices != values[call.names.index("ignore_index")]
    slot = _slots(call, values).get(id(indices))
    if slot is None or not is_bad.any():
        return None
    return bad_index(slot, indices.numpy(), is_bad.numpy(), lowest, highest)


def fault_of(call: Call, values: Sequence[Any], error: Exception) -> KernelFault:
    """Return the device fault for the error that a kernel has raised on these arguments."""
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return too_large()
    if call.name.startswith("aten::"):
        for indices, lowest, highest in _indices(call.name, dict(zip(call.names, values, strict=True))):
            if fault := _index_fault(call, values, indices, lowest, highest):
                return fault
    return KernelFault(str(error).partition("\n")[0] or type(error).__name__)


def check_pool_indices(call: Call, values: Sequence[Any]) -> None:
    """Raise the fault for stale indices of a pooling's backward kernel. The CPU's would write wherever they lead."""
    if call.name.endswith("_backward") and (pooling := _POOL_BACKWARD.fullmatch(call.name)):
        given = dict(zip(call.names, values, strict=True))
        plane = prod(given["self"].shape[-int(pooling[1]) :])
        if fault := _index_fault(call, values, given["indices"], -1, plane - 1):
            raise fault


def with_slot(call: Call, fault: KernelFault) -> KernelFault:
    """Return a fused kernel's fault with the operand's slot, where the kernel knew only the argument's name."""
    details = dict(fault.details)
    argument = call.named.get(str(details.pop("argument", "")))
    if not isinstance(argument, TensorArgument) or argument.input is None:
        return fault
    operand = f"in{argument.input}"
    message = str(fault).replace(str(details.get("operand")), operand, 1)
    return KernelFault(message, **details | {"operand": operand})
