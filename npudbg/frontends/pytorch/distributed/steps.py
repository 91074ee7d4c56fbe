"""What one call queues on its group's stream: the collective, and the casts, copies and divisions around it."""

from collections.abc import Sequence
from types import TracebackType
from typing import NamedTuple, Self

import torch
from torch import Tensor

from npudbg.frontends.pytorch import streams
from npudbg.frontends.pytorch.distributed.group import Group, Work, refusal
from npudbg.kernels.tensors import EVERY_TYPE
from npudbg.runtime.state.communicators import CollectiveCall

_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")
"""In the order of PyTorch's numbers for them."""
_NATIVE = {"SUM": "sum", "AVG": "sum", "PREMUL_SUM": "sum", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_REDUCIBLE = (torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)
_THROUGH_INT32 = (torch.bool, torch.uint8)


class Reduction(NamedTuple):
    number: int = 0
    factor: float = 1
    factor_tensor: Tensor | None = None

    @property
    def name(self) -> str:
        return _REDUCTIONS[self.number]


def check_tensors(tensors: Sequence[Tensor], needs_order: bool = True) -> None:
    for tensor in tensors:
        if not tensor.is_npu or tensor.layout != torch.strided:
            raise refusal("Tensors must be NPU and dense", "ERR02002")
        if needs_order and not tensor.is_contiguous():
            raise refusal("Tensors must be contiguous", "ERR02002")


def check_reduction(reduction: Reduction, tensor: Tensor) -> None:
    if reduction.name not in _NATIVE:
        raise refusal(f"Cannot use ReduceOp.{reduction.name} with HCCL", "ERR02007")
    takes_float64 = tensor.dtype == torch.float64 and "950" in torch.npu.get_device_name(tensor.device)
    if tensor.dtype not in (*_REDUCIBLE, *_THROUGH_INT32) and not takes_float64:
        raise refusal(f"HCCL cannot reduce {tensor.dtype}: unsupported data type. Cast it to float32.", "ERR02007")


def described(op_type: str, model: Tensor, elements: int, root: int | None, counts: Sequence[int]) -> CollectiveCall:
    """Return the call for this many elements of the model's type. A type that HCCL lacks travels as its bytes."""
    dtype = str(model.dtype).removeprefix("torch.")
    if dtype in EVERY_TYPE:
        return CollectiveCall(op_type, elements, dtype, None, root, tuple(counts))
    size = model.itemsize
    return CollectiveCall(op_type, elements * size, "uint8", None, root, tuple(count * size for count in counts))


class Steps:
    """A scope in which the work's stream is current. It follows the caller's stream, and ends in the work's event."""

    def __init__(self, work: Work, meets: bool = True) -> None:
        self.work = work
        self._group: Group = work.group
        self._meets = meets
        self._caller = streams.current_stream(work.stream.device)
        self._scope = streams.StreamContext(work.stream)
        self._no_grad = torch.no_grad()
        self._is_ordered = False

    def __enter__(self) -> Self:
        self._scope.__enter__()
        self._no_grad.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._no_grad.__exit__(kind, error, traceback)
        self._scope.__exit__()
        if error is None:
            self.work.end.record(self.work.stream)

    def start(self, call: CollectiveCall | None) -> None:
        """Do what comes before the first task."""
        if not self._is_ordered:
            assert self.work.record is not None
            if self._meets:
                self._group.meet(self.work.record, str(call))
            self._group.order(self.work.stream, self._caller)
            self._is_ordered = True

    def move(self, call: CollectiveCall, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Queue a collective. A list's tensors that are not contiguous go through copies."""
        self.start(call)
        assert self.work.record is not None
        staged = [
            one if one.is_contiguous() else torch.empty(one.shape, dtype=one.dtype, device=one.device)
            for one in targets
        ]
        ordered = [one.contiguous() for one in sources]
        item_bytes = getattr(torch, call.dtype).itemsize
        given, wanted = (self._group.pieces(side, item_bytes) for side in (ordered, staged))
        self._group.submit(self.work.record, call, given, wanted, streams.current_stream(self._group.device))
        for target, filled in zip(targets, staged, strict=True):
            if filled is not target:
                target.data.copy_(filled)

    def reduce(
        self, call: CollectiveCall, reduction: Reduction, sources: Sequence[Tensor], target: Tensor | None
    ) -> None:
        """Queue a reduction. HCCL has no average, no factor and no bool or uint8, so operators around it make those."""
        call = call._replace(reduction=_NATIVE[reduction.name])
        self.start(call)
        result = target
        if sources[0].dtype in _THROUGH_INT32:
            call = call._replace(dtype="int32")
            sources = [source.int() for source in sources]
            result = None if target is None else torch.empty_like(target, dtype=torch.int32)
        if reduction.name == "PREMUL_SUM":
            factor = reduction.factor if reduction.factor_tensor is None else reduction.factor_tensor
            sources = [(source * factor).to(source.dtype) for source in sources]
        self.move(call, sources, [] if result is None else [result])
        if result is None or target is None:
            return
        if reduction.name == "AVG":
            result.data.div_(self._group.size, rounding_mode=None if result.is_floating_point() else "trunc")
        if result is not target:
            target.data.copy_(result)
