"""Runs an operator: the CPU computes it on the device's own bytes, and it is queued as one task."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from npudbg.frontends.pytorch import Unsupported, blame, indexed, lineage, placeholders, randomness, streams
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
from npudbg.kernels.indexing import Indexing
from npudbg.kernels.operator import Foreign, KernelFault
from npudbg.kernels.tensors import contiguous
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


class Operator:
    """What the front end knows about one operator.

    `function` computes it on CPU and meta tensors. An operator with no schema only reads its arguments.
    """

    def __init__(self, name: str, function: Callable[..., Any], schema: Any = None, tags: Sequence[Any] = ()) -> None:
        self.name = name
        self.function = function
        arguments = schema.arguments if schema else []
        self.names = [argument.name for argument in arguments] or [f"x{at}" for at in range(16)]
        changed = [argument for argument in arguments if argument.alias_info and argument.alias_info.is_write]
        self.outs = [argument.name for argument in changed if argument.kwarg_only]
        """The `out=` arguments."""
        self.written = {argument.name for argument in changed if not argument.kwarg_only}
        """The arguments that it changes in place."""
        # What it changes beside `self` is often scratch memory, which nothing has written yet.
        self.unread = self.written if _WRITE_ONLY.search(name) else self.written - {"self"}
        self.is_bulk = bool(re.search(r"::_(foreach|fused)_\w+_$", name))
        self.attributes = {argument.name for argument in arguments if _ATTRIBUTE.fullmatch(str(argument.real_type))}
        self.tensors = {argument.name for argument in arguments if str(argument.type) == "Tensor"}
        by_alias = {frozenset(argument.alias_info.before_set): argument.name for argument in changed}
        results = schema.returns if schema else ()
        self.returns = [
            by_alias.get(frozenset(one.alias_info.before_set)) if one.alias_info else None for one in results
        ]
        """The argument that each result is, if it is one."""
        self.waits = torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags
        """Whether its result's shape depends on values, so that the host waits for it."""
        self.index_form = indexed.form_of(name)
        self.is_unmodelled = bool(_UNMODELLED.search(name))
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.is_strict = not torch._C._should_allow_numbers_as_tensors(name.partition("::")[2])
        """Whether it refuses a number in place of a tensor, though the dispatcher passes numbers on."""
        self.call = entry(name, _queue, "launch")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.run(arguments, keywords)

    def run(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if self.index_form == "axes":
            arguments = indexed.with_indices_on_device(arguments)
        use = _Use(current(), self, arguments, keywords)
        use.compute()
        handle = streams.current_handle(use.session, use.device)
        if use.session.thread.streams_before_backward is not None:  # As autograd does for what passes between streams.
            for tensor in use.tensors:
                streams.record_stream(tensor, streams.current_stream(use.device))
        if self.is_bulk:  # Autograd leaves this to their kernels.
            torch.autograd.graph.increment_version(arguments[0])
        if self.is_unmodelled:
            use.session.cluster.tell(f"{self.name} has no cost model: its time counts only its memory traffic.")
        return self.call(use.session, use, handle)


class _Use:
    """One call of an operator. Its arguments are lowered to the CPU, and its results are lifted to the device."""

    def __init__(
        self, session: Session, operator: Operator, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> None:
        self.session = session
        self.operator = operator
        self.device = -1
        self.given = dict(zip(operator.names, arguments, strict=False), **keywords)
        self.tensors: list[Tensor] = []
        self.inputs: list[View] = []
        self.outputs: list[View] = []
        self.weights: list[int] = []
        self.attributes: list[tuple[str, Hashable]] = []
        self.on_host: list[Tensor] = []
        self.fault: KernelFault | None = None
        self.waits = operator.waits
        self.positional_count = len(arguments)
        self.result: Any = None
        self.lowered = {name: self._lower(name, value) for name, value in self.given.items()}
        if self.device < 0:
            self.device = session.thread.device
        if self.on_host and not _TAKES_HOST_TENSORS.search(operator.name):
            raise mixed_devices(npu(self.device), CPU)
        if self.waits and operator.name.endswith("index"):  # Only a mask makes its shape depend on values.
            self.waits = any(one is not None and one.itemsize == 1 for one in self.given["indices"])

    def _take_device(self, number: int) -> None:
        """Run on the device of an argument. An argument on a second device is an error."""
        if self.device >= 0:
            raise mixed_devices(npu(self.device), npu(number))
        self.device = number

    def _lower(self, name: str, value: Any) -> Any:
        """Note an argument as an operand or an attribute of the task, and return it as the CPU's kernel takes it."""
        operator = self.operator
        kind = type(value)
        if isinstance(value, Tensor):
            if value.is_cpu:
                if value.dim() or name in operator.written or name in operator.outs:
                    self.on_host.append(value)
                elif value.is_floating_point() and not math.isfinite(value):
                    self.attributes.append((name, str(float(value))))
                return value
            view = view_of(self.session, value)
            if view.device != self.device:
                self._take_device(view.device)
            self.tensors.append(value)
            if name in operator.outs:
                return factories.empty_like(view.host)
            if view.operand:
                if name in operator.written or (name.startswith("running_") and self._is_training()):
                    if value.requires_grad and value.is_leaf:
                        self.weights.append(len(self.outputs))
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
                self._take_device(number)
            return META if self.session.timing_only else CPU
        if name in operator.tensors and kind in (int, float, bool, complex) and operator.is_strict:
            other = next(one for one in self.given.values() if isinstance(one, Tensor))
            return factories.scalar_tensor(value, dtype=torch.result_type(other, value), device=CPU)
        return value

    def _is_training(self) -> bool:
        """Whether a batch normalisation updates its statistics, which its schema does not say."""
        return bool(self.given.get("training")) and "backward" not in self.operator.name

    def run(self, lowered: dict[str, Any]) -> Any:
        if len(lowered) == self.positional_count:
            return self.operator.function(*lowered.values())
        names = list(lowered)
        values = list(lowered.values())
        keywords = dict(zip(names[self.positional_count :], values[self.positional_count :], strict=True))
        return self.operator.function(*values[: self.positional_count], **keywords)

    def compute(self) -> None:
        operator = self.operator
        if self.session.timing_only:
            self.result = placeholders.result(self.session, operator.name, self.run, self.lowered, self.waits)
            return
        try:
            if operator.is_random and randomness.has_own_state(self.device):
                with randomness.of_device(self.device):
                    self.result = self.run(self.lowered)
            else:
                self.result = self.run(self.lowered)
        except (IndexError, RuntimeError) as error:
            self.session.views.clear()  # The failed kernel may have changed the shape of a view.
            self._recover(error)

    def _recover(self, error: Exception) -> None:
        """Raise the CPU's error, unless a card would compute the result or would fail only later."""
        operator = self.operator
        inputs = [view.host for view in self.inputs]
        lacks_the_type = re.search("not implemented for '(Half|BFloat16|Int|Long)'", str(error))
        if (
            lacks_the_type
            and not any(operator.returns)
            and (inputs[0].is_floating_point() or operator.name == "aten::histc")
        ):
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
        """Copy a new result of the CPU's kernel into a new tensor on the device."""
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
        """Copy a result into an `out=` argument, which is resized if it has another shape."""
        if isinstance(tensor, list):
            for pair in zip(tensor, value, strict=True):
                self.write_out(me, handle, *pair)
            return
        if tensor.shape != value.shape:
            strides, count = _layout(value.shape, value.stride())
            storage = tensor.untyped_storage()
            offset = tensor.storage_offset()
            if (size_bytes := (offset + count) * value.itemsize) > storage.nbytes():
                exchange(storage, allocate(self.session, me, self.device, handle, size_bytes))
            point(tensor, storage, offset, value.shape, strides)
        self._fill(tensor, value)


@lru_cache(4096)
def _layout(shape: Shape, strides: Shape) -> tuple[Shape, int]:
    """Return the strides for a result, which are the CPU's unless those leave gaps, and its number of elements."""
    count = math.prod(shape)
    if extent(shape, strides) != count:
        strides = contiguous(shape)
    return strides, count


def _retyped(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, values)


def _raise(fault: KernelFault, *_: object) -> Any:
    raise fault


@lru_cache(4096)
def _computed_kernel(indexing: Indexing | None, weights: tuple[int, ...]) -> Foreign:
    """Return the kernel of a task whose outputs the CPU has already written. Equal uses share one, and so a plan."""
    return Foreign(lambda problem, inputs, outputs: outputs, indexing=indexing, weights=weights)


def _kernel_of(use: _Use) -> Foreign:
    form = use.operator.index_form
    indexing = indexed.indexing_of(form, use.lowered, use.inputs, bool(use.operator.written)) if form else None
    if use.fault:
        return Foreign(partial(_raise, use.fault), indexing=indexing)
    return _computed_kernel(indexing, tuple(use.weights))


def _queue(session: Session, me: HostThread, use: _Use, handle: int) -> Any:
    """Put a computed operator's results on the device, and queue its task."""
    operator = use.operator
    result = use.result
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
    inputs = tuple([view.operand for view in use.inputs if view.operand])
    outputs = tuple([view.operand for view in use.outputs if view.operand])
    specs = tuple([one.spec for one in inputs]), tuple([one.spec for one in outputs])
    plan = launches.plan(
        session.cluster,
        launches.Request(operator.name, *specs, tuple(use.attributes), _kernel_of(use)),
        stream.saturates,
    )
    work = work_on(stream.context.share, plan, inputs, outputs, path, forward_stack_id)
    note_operation(me, launches.LAUNCH, (handle, work.id))
    runtime_streams.submit_with(me, stream, work, {})
    if use.waits:
        runtime_streams.synchronize(me, handle, -1)
    return result
