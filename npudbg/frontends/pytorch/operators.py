"""Runs an operator: the CPU computes it on the device's own bytes, and it is queued as one task."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from npudbg.frontends.pytorch import Unsupported, blame, lineage, placeholders, randomness, streams
from npudbg.frontends.pytorch.session import Session, current, entry
from npudbg.frontends.pytorch.storage import (
    CPU,
    META,
    Shape,
    View,
    allocate,
    exchange,
    extent,
    factories,
    mixed_devices,
    npu,
    over,
    point,
    view_of,
)
from npudbg.kernels.operator import Foreign, KernelFault
from npudbg.runtime.device.execution import too_large
from npudbg.runtime.device.plans import work_on
from npudbg.runtime.ops import launches
from npudbg.runtime.ops import streams as runtime_streams
from npudbg.runtime.ops.recorded import note_operation
from npudbg.runtime.state.process import HostThread

# These do not read the tensor that they write, or not all of it.
_WRITE_ONLY = re.compile(
    r"::(_foreach_)?(copy|fill|fill_diagonal|zero|normal|uniform|bernoulli|random|exponential|geometric|cauchy|"
    r"log_normal|_?index_put(_impl)?|index_copy|index_fill|masked_fill|masked_scatter|scatter|put|tri[ul])_$"
)
_TAKES_HOST_TENSORS = re.compile(r"::(_?(unsafe_)?index|_?(unsafe_)?index_put.*|_ctc_loss.*|_foreach_.*|_fused_.*)$")
_UNMODELLED = re.compile(r"linalg_(?!vector_norm|cross)|_fft_|cholesky|dist_|triangular_solve|ctc_loss|geqrf|ormqr")
_ATTRIBUTE = re.compile(r"(Optional\[)?(List\[)?(int|bool|str)\]*")
_AS_COMPUTED = Foreign(lambda problem, inputs, outputs: outputs)


class Operator:
    """`function` works on CPU and meta tensors. With no schema, it only reads its arguments."""

    def __init__(self, name: str, function: Callable[..., Any], schema: Any = None, tags: Sequence[Any] = ()) -> None:
        self.name, self.function, arguments = name, function, schema.arguments if schema else []
        self.names = [argument.name for argument in arguments] or [f"x{at}" for at in range(16)]
        changed = [a for a in arguments if a.alias_info and a.alias_info.is_write]
        self.outs = [a.name for a in changed if a.kwarg_only]
        self.written = {a.name for a in changed if not a.kwarg_only}
        # What it changes beside `self` is often scratch memory, which nothing has written yet.
        self.unread = self.written - (set() if _WRITE_ONLY.search(name) else {"self"})
        self.is_bulk = bool(re.search(r"::_(foreach|fused)_\w+_$", name))
        self.attributes = {a.name for a in arguments if _ATTRIBUTE.fullmatch(str(a.real_type))}
        self.tensors = {a.name for a in arguments if str(a.type) == "Tensor"}
        by_alias = {frozenset(a.alias_info.before_set): a.name for a in changed}
        results = schema.returns if schema else ()
        self.returns = [
            by_alias.get(frozenset(one.alias_info.before_set)) if one.alias_info else None for one in results
        ]
        """The argument that each result is, if it is one."""
        self.waits = torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags
        self.is_unmodelled = bool(_UNMODELLED.search(name))
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.is_strict = not torch._C._should_allow_numbers_as_tensors(name.partition("::")[2])
        """Whether it refuses a number in place of a tensor, though the dispatcher hands such over."""
        self.call = entry(name, _queue, "launch")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.run(arguments, keywords)

    def run(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        use = _Use(current(), self, arguments, keywords)
        use.compute()
        handle = streams.current_handle(use.session, use.device)
        if use.session.thread.resumes is not None:  # As autograd does for what passes between streams.
            for tensor in use.tensors:
                streams.record_stream(tensor, streams.current_stream(use.device))
        if self.is_bulk:  # Autograd leaves this to their kernels.
            torch.autograd.graph.increment_version(arguments[0])
        if self.is_unmodelled:
            use.session.cluster.tell(f"{self.name} has no cost model: its time counts only its memory traffic.")
        return self.call(use.session, use, handle)


class _Use:
    """One call of an operator."""

    def __init__(
        self, session: Session, operator: Operator, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> None:
        self.session, self.operator, self.device = session, operator, -1
        self.given = dict(zip(operator.names, arguments, strict=False), **keywords)
        self.tensors: list[Tensor] = []
        self.inputs: list[View] = []
        self.outputs: list[View] = []
        self.attributes: list[tuple[str, Hashable]] = []
        self.on_host: list[Tensor] = []
        self.fault: KernelFault | None = None
        self.waits, self.count, self.result = operator.waits, len(arguments), None
        self.lowered = {name: self._lower(name, value) for name, value in self.given.items()}
        if self.device < 0:
            self.device = session.thread.device
        if self.on_host and not _TAKES_HOST_TENSORS.search(operator.name):
            raise mixed_devices(npu(self.device), CPU)
        if self.waits and operator.name.endswith("index"):
            self.waits = any(one is not None and one.itemsize == 1 for one in self.given["indices"])

    def _meet(self, number: int) -> None:
        if self.device >= 0:
            raise mixed_devices(npu(self.device), npu(number))
        self.device = number

    def _lower(self, name: str, value: Any) -> Any:
        """The argument as the CPU's kernel takes it."""
        operator, kind = self.operator, type(value)
        if isinstance(value, Tensor):
            if value.is_cpu:
                if value.dim() or name in operator.written or name in operator.outs:
                    self.on_host.append(value)
                elif value.is_floating_point() and not math.isfinite(value):
                    self.attributes.append((name, str(float(value))))
                return value
            view = view_of(self.session, value)
            if view.device != self.device:
                self._meet(view.device)
            self.tensors.append(value)
            if name in operator.outs:
                return factories.empty_like(view.host)
            if view.operand:
                if name in operator.written or (name.startswith("running_") and self._is_training()):
                    self.outputs.append(view)
                if name not in operator.unread and not (name == "self" and self.given.get("beta") == 0):
                    self.inputs.append(view)
            return view.host
        if name in operator.attributes:
            if value is not None:
                self.attributes.append((name, tuple(value) if kind is list else value))
        elif kind is list:
            return [self._lower(name, item) for item in value]
        elif kind is float and not math.isfinite(value):
            self.attributes.append((name, str(value)))
        elif kind is torch.device:
            if (number := self.session.index(value)) != self.device:
                self._meet(number)
            return META if self.session.timing_only else CPU
        if name in operator.tensors and kind in (int, float, bool, complex) and operator.is_strict:
            other = next(one for one in self.given.values() if isinstance(one, Tensor))
            return factories.scalar_tensor(value, dtype=torch.result_type(other, value), device=CPU)
        return value

    def _is_training(self) -> bool:
        """Batch normalisation changes its statistics without saying so."""
        return bool(self.given.get("training")) and "backward" not in self.operator.name

    def run(self, lowered: dict[str, Any]) -> Any:
        if len(lowered) == self.count:
            return self.operator.function(*lowered.values())
        values, names = list(lowered.values()), list(lowered)
        keywords = dict(zip(names[self.count :], values[self.count :], strict=True))
        return self.operator.function(*values[: self.count], **keywords)

    def compute(self) -> None:
        operator = self.operator
        if self.session.timing_only:
            self.result = placeholders.result(self.session, operator.name, self.run, self.lowered, self.waits)
            return
        try:
            if operator.is_random and randomness.is_apart(self.device):
                with randomness.of_device(self.device):
                    self.result = self.run(self.lowered)
            else:
                self.result = self.run(self.lowered)
        except (IndexError, RuntimeError) as error:
            self.session.views.clear()  # It may have changed the shape of one.
            self._recover(error)

    def _recover(self, error: Exception) -> None:
        """Raise the CPU's error, unless a card would compute the result or would fail only later."""
        operator, inputs = self.operator, [view.host for view in self.inputs]
        lacks = re.search("not implemented for '(Half|BFloat16|Int|Long)'", str(error))
        if lacks and not any(operator.returns) and (inputs[0].is_floating_point() or operator.name == "aten::histc"):
            narrow = inputs[0].dtype
            wide = torch.float32 if narrow.is_floating_point else torch.float64
            self.result = _retyped(self.run(_retyped(self.lowered, narrow, wide)), wide, narrow)
            return
        is_too_large = "can't allocate memory" in str(error)
        if not (is_too_large or blame.is_about_values(error, inputs)):
            raise error
        try:
            self.result = self.run(placeholders.without_data(self.lowered))
        except Exception:
            raise error from None  # The shapes alone show it, so a card would refuse the call.
        self.fault = too_large() if is_too_large else blame.fault_of(operator.name, self.lowered, inputs, error)

    def _fill(self, tensor: Tensor, value: Tensor) -> None:
        view = view_of(self.session, tensor)
        if view.operand:
            self.outputs.append(view)
            if not (value.is_meta or view.host.is_meta):
                view.host.copy_(value)

    def lift(self, me: HostThread, handle: int, value: Any) -> Any:
        """A new result, on the device."""
        if isinstance(value, Tensor):
            if value.layout is not torch.strided:
                raise Unsupported(f"{value.layout} tensors on the npu")
            strides, count = _layout(value.shape, value.stride())
            storage = allocate(self.session, me, self.device, handle, count * value.itemsize)
            tensor = over(storage, npu(self.device), value.dtype, value.shape, strides)
            self._fill(tensor, value)
            return tensor
        if isinstance(value, list | tuple):
            return type(value)(self.lift(me, handle, item) for item in value)
        return value

    def write_out(self, me: HostThread, handle: int, tensor: Any, value: Any) -> None:
        if isinstance(tensor, list):
            for pair in zip(tensor, value, strict=True):
                self.write_out(me, handle, *pair)
            return
        if tensor.shape != value.shape:
            strides, count = _layout(value.shape, value.stride())
            storage, offset = tensor.untyped_storage(), tensor.storage_offset()
            if (size_bytes := (offset + count) * value.itemsize) > storage.nbytes():
                exchange(storage, allocate(self.session, me, self.device, handle, size_bytes))
            point(tensor, storage, offset, value.shape, strides)
        self._fill(tensor, value)


@lru_cache(4096)
def _layout(shape: Shape, strides: Shape) -> tuple[Shape, int]:
    """The strides that a result keeps, and its elements."""
    count = math.prod(shape)
    if extent(shape, strides) != count:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return strides, count


def _retyped(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, values)


def _raise(fault: KernelFault, *_: object) -> Any:
    raise fault


def _queue(session: Session, me: HostThread, use: _Use, handle: int) -> Any:
    operator, result = use.operator, use.result
    for name in operator.outs:
        use.write_out(me, handle, use.given[name], use.lowered[name])
    if not any(operator.returns):
        result = use.lift(me, handle, result)
    elif len(operator.returns) == 1:
        result = use.given[operator.returns[0] or ""]
    else:
        pairs = zip(operator.returns, result or operator.returns, strict=True)
        result = tuple(use.given[name] if name else use.lift(me, handle, value) for name, value in pairs)
    path, forward_stack_id = lineage.origin(session, me.call.stack_id)
    if not (use.inputs or use.outputs):
        return result
    stream = runtime_streams.find(me, handle)
    inputs, outputs = (tuple([view.operand for view in side if view.operand]) for side in (use.inputs, use.outputs))
    foreign = Foreign(partial(_raise, use.fault)) if use.fault else _AS_COMPUTED
    specs = tuple([one.spec for one in inputs]), tuple([one.spec for one in outputs])
    plan = launches.plan(
        session.cluster, launches.Request(operator.name, *specs, tuple(use.attributes), foreign), stream.saturates
    )
    work = work_on(stream.context.share, plan, inputs, outputs, path, forward_stack_id)
    note_operation(me, launches.LAUNCH, (handle, work.id))
    runtime_streams.submit_with(me, stream, work, {})
    if use.waits:
        runtime_streams.synchronize(me, handle, -1)
    return result
