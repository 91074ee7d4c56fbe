"""The operators that join a matrix product and a collective. Here the two are tasks on the caller's stream, in turn."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from npudbg.frontends.pytorch import Unsupported, streams
from npudbg.frontends.pytorch.distributed.calls import BY_NAME, Hccl
from npudbg.frontends.pytorch.distributed.group import refusal
from npudbg.frontends.pytorch.distributed.steps import described

_HALVES = (torch.float16, torch.bfloat16)
_INNER_SIZES = range(256, 65535)
_SIZES_ON_A_910B = (2, 4, 8)
_SCHEMAS = (
    "npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum', Tensor? bias=None, "
    "Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? x3=None, Tensor? dequant_scale=None, "
    "int antiquant_group_size=0, int comm_turn=0) -> Tensor",
    "npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *, str reduce_op='sum', "
    "Tensor? bias=None, int comm_turn=0, str? comm_mode=None) -> Tensor",
    "npu_all_gather_base_mm(Tensor self, Tensor x2, str hcom, int world_size, *, Tensor? bias=None, "
    "int gather_index=0, bool gather_output=True, int comm_turn=0, str? comm_mode=None) -> (Tensor, Tensor)",
)


def _require(condition: object, why: str, code: str = "ERR01001") -> None:
    if not condition:
        raise refusal(why, code)


def _group(hcom: str, x1: Tensor, x2: Tensor, reduce_op: str = "sum") -> Hccl:
    _require(hcom in BY_NAME, f"{hcom!r} names no group. Get the name from get_hccl_comm_name.")
    _require(reduce_op == "sum", f"reduce_op must be 'sum', not {reduce_op!r}.")
    _require(
        x1.dtype in _HALVES and x2.dtype == x1.dtype, "Both matrices must be float16, or both bfloat16.", "ERR01002"
    )
    _require(x2.dim() == 2 and x1.dim() >= 2, "The matrices must have two dimensions.")
    _require(x1.shape[-1] == x2.shape[0], f"The K axes differ: {list(x1.shape)} and {list(x2.shape)}.")
    return BY_NAME[hcom]


def _check_split(group: Hccl, x1: Tensor, world_size: int) -> None:
    _require(x1.dim() == 2, "The matrices must have two dimensions.")
    _require(world_size == group.size, f"world_size is {world_size}, but the group has {group.size} ranks.")
    if "910B" in torch.npu.get_device_name(x1.device):
        _require(world_size in _SIZES_ON_A_910B, f"world_size must be 2, 4 or 8, not {world_size}.", "ERR01003")
    _require(x1.shape[1] in _INNER_SIZES, f"The K axis must be from 256 to 65534, not {x1.shape[1]}.", "ERR01003")


def _communicate(group: Hccl, op_type: str, source: Tensor, target: Tensor) -> Tensor:
    group.join(source.device.index)
    record = group.watchdog.note(group.counters, op_type.upper(), [source], [target], is_batch=False)
    call = described(op_type, source, min(source.numel(), target.numel()), None, ())
    if op_type != "AllGather":
        call = call._replace(reduction="sum")
    group.meet(record, str(call))
    given, wanted = (group.pieces([tensor], tensor.itemsize) for tensor in (source, target))
    group.submit(record, call, given, wanted, streams.current_stream(source.device))
    return target


def _product(x1: Tensor, x2: Tensor, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(x1, x2.t(), bias)


def _mm_all_reduce(
    x1: Tensor, x2: Tensor, hcom: str, *, reduce_op: str = "sum", bias: Any = None, x3: Any = None, **rare: Any
) -> Tensor:
    if quantising := [name for name, value in rare.items() if isinstance(value, Tensor)]:
        raise Unsupported(f"{quantising[0]} in npu_mm_all_reduce_base")
    group = _group(hcom, x1, x2, reduce_op)
    product = _product(x1, x2, bias)
    if x3 is not None:
        product += x3
    return _communicate(group, "AllReduce", product, product)


def _mm_reduce_scatter(
    x1: Tensor, x2: Tensor, hcom: str, world_size: int, *, reduce_op: str = "sum", bias: Any = None, **_: Any
) -> Tensor:
    group = _group(hcom, x1, x2, reduce_op)
    _check_split(group, x1, world_size)
    _require(x1.shape[0] % world_size == 0, f"The M axis of {x1.shape[0]} must be a multiple of world_size.")
    own = x1.new_empty(x1.shape[0] // world_size, x2.shape[1])
    return _communicate(group, "ReduceScatter", _product(x1, x2, bias), own)


def _all_gather_mm(
    x1: Tensor, x2: Tensor, hcom: str, world_size: int, *, bias: Any = None, gather_output: bool = True, **rare: Any
) -> tuple[Tensor, Tensor]:
    _require(not rare.get("gather_index"), "gather_index must be 0.")
    group = _group(hcom, x1, x2)
    _check_split(group, x1, world_size)
    gathered = _communicate(group, "AllGather", x1.contiguous(), x1.new_empty(x1.shape[0] * world_size, x1.shape[1]))
    return _product(gathered, x2, bias), gathered if gather_output else x1.new_empty(0)


@cache
def _library() -> Any:
    library = torch.library.Library("npu", "FRAGMENT")
    for schema, kernel in zip(_SCHEMAS, (_mm_all_reduce, _mm_reduce_scatter, _all_gather_mm), strict=True):
        library.impl(library.define(schema), kernel, "PrivateUse1")
    return library


def members() -> dict[str, Any]:
    """Define the operators, and return them by name."""
    _library()
    names = [schema.partition("(")[0] for schema in _SCHEMAS]
    return {name: getattr(torch.ops.npu, name) for name in names}
