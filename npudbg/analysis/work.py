"""A recorded launch in the kernels' terms, so that it can run again."""

import weakref
from typing import Any, NamedTuple, NoReturn

import msgspec

from npudbg.errors import NpudbgError, NpuError
from npudbg.kernels import registry
from npudbg.kernels.effects import Operand, Recipe
from npudbg.kernels.operator import Foreign, KernelFault, Problem
from npudbg.kernels.pytorch import calls
from npudbg.kernels.pytorch.foreign import has_pytorch, imitate, kernel_of
from npudbg.kernels.tensors import STORED_TYPES, Spec
from npudbg.kernels.tile.interpreter import TiledKernel
from npudbg.trace import progress, rows
from npudbg.trace.queries import values as queries
from npudbg.trace.ranges import Range
from npudbg.trace.reader import Trace

_MOST_SLOTS = 1 << 16
_MOST_THREADS = 256
_MOST_CACHED = 20_000
_CACHES: "weakref.WeakKeyDictionary[Trace, dict[int, Work]]" = weakref.WeakKeyDictionary()
_KERNELS: "weakref.WeakKeyDictionary[Trace, dict[int, TiledKernel | None]]" = weakref.WeakKeyDictionary()
_FOREIGN: "weakref.WeakKeyDictionary[Trace, dict[int, Foreign]]" = weakref.WeakKeyDictionary()


class Work(NamedTuple):
    """What a launch computes, from which operands."""

    recipe: Recipe
    inputs: tuple[Operand | None, ...]
    outputs: tuple[Operand, ...]
    reads: list[Range]
    """The device addresses of the inputs, and of the outputs that are changed in place."""
    writes: list[Range]
    """The device addresses of the outputs."""


def frozen(value: Any) -> Any:
    """Return a value from JSON with its lists turned back into tuples."""
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def _is_possible(row: rows.Operand) -> bool:
    if row.dtype not in STORED_TYPES or any(size < 0 for size in row.shape):
        return False
    if row.strides and (len(row.strides) != len(row.shape) or min(row.strides) < 0):
        return False
    return row.pitch is None or len(row.shape) == 2


def operand_of(trace: Trace, row: rows.Operand) -> Operand:
    """Return a stored operand as one whose values can be read."""
    if row.space == "unknown":
        raise NpudbgError("A profile holds shapes, but no values. Open a dump, or record a run with `npudbg run`.")
    constant = None if row.blob_id is None else trace.blob(row.blob_id)
    operand = Operand(Spec(row.dtype, row.shape, row.format, constant), row.space, row.address, row.pitch, row.strides)
    if not _is_possible(row) or operand.size_bytes != row.size_bytes:
        raise trace.damaged(f"the operand {row.name} has an impossible type or shape")
    return operand


def _device_ranges(operands: tuple[Operand | None, ...]) -> list[Range]:
    return [part for operand in operands if operand and operand.space == "device" for part in operand.ranges()]


def work_of(trace: Trace, launch_id: int) -> Work:
    cache = _CACHES.setdefault(trace, {})
    if launch_id not in cache:
        if len(cache) >= _MOST_CACHED:
            cache.clear()
        cache[launch_id] = _load(trace, trace.launch(launch_id))
    return cache[launch_id]


def _tiled(trace: Trace, plan_id: int, operands: list[Spec | None]) -> TiledKernel | None:
    """Return the instructions of a plan, or None if it is no tiled kernel."""
    kernels = _KERNELS.setdefault(trace, {})
    if plan_id not in kernels:
        encoded = queries.tiled_program(trace, plan_id)
        try:
            kernels[plan_id] = None if encoded is None else TiledKernel.decode(encoded)
        except ValueError as error:
            raise trace.damaged(f"a kernel's instructions cannot be read: {error}") from None
    if kernel := kernels[plan_id]:
        buffers = kernel.program.buffers[: kernel.program.inputs + kernel.program.outputs]
        expected = [(buffer.dtype, buffer.shape) for buffer in buffers if all(buffer.shape)]
        if expected != [(spec.dtype, spec.shape) for spec in operands if spec and spec.elements]:
            raise trace.damaged("a kernel's instructions do not fit its operands")
    return kernel


def _code_is_missing(*_: object) -> NoReturn:
    raise KernelFault("its code is not in the trace")


def _foreign(trace: Trace, plan: rows.Plan) -> Foreign | None:
    """Return the kernel of a plan whose code is not in the trace. Only a pure operator of PyTorch can be run."""
    kernels = _FOREIGN.setdefault(trace, {})
    if plan.id not in kernels and queries.is_foreign(trace, plan.id):
        text = queries.call_of(trace, plan.id)
        try:
            call = None if text is None else calls.decode(text)
        except msgspec.DecodeError as error:
            raise trace.damaged(f"the call of {plan.name} cannot be read: {error}") from None
        if call and not call.is_pure:
            raise trace.damaged(f"it would run {call.name}, which is not among the operators that a trace may run")
        kernels[plan.id] = kernel_of(call) if call else Foreign(_code_is_missing, plan.resource == "aicpu")
    return kernels.get(plan.id)


def pytorch_for(trace: Trace) -> str:
    """Load PyTorch to compute as the run did, and return its arithmetic here. That is empty if it is not installed."""
    progress.report("loading PyTorch")
    threads = trace.meta.get("pytorch_threads", "")
    return imitate(min(int(threads), _MOST_THREADS) if threads.isdecimal() else None) if has_pytorch() else ""


def _load(trace: Trace, launch: rows.Launch) -> Work:
    plan = launch.plan
    given = {row.slot: operand_of(trace, row) for row in launch.operands if not row.is_output}
    inputs = tuple(given.get(slot) for slot in range(min(max(given, default=-1) + 1, _MOST_SLOTS)))
    outputs = tuple(operand_of(trace, row) for row in launch.operands if row.is_output)
    specs = tuple(operand.spec if operand else None for operand in inputs)
    declared = tuple(operand.spec for operand in outputs)
    attrs = {name: frozen(value) for name, value in plan.attrs.items()}
    problem = Problem(specs, attrs, declared)
    tiled = _tiled(trace, plan.id, [*specs, *declared]) if plan.kind == "kernel" else None
    foreign = _foreign(trace, plan)
    if plan.op_type is not None and not foreign and (tiled is None or tiled.program.is_built_in):
        try:
            problem = registry.problem_for(plan.op_type, specs, attrs, declared)
        except NpuError as error:
            raise trace.damaged(error.message.partition(" It has:")[0]) from None
    recipe = Recipe(plan.kind, plan.op_type, problem, bool(plan.saturates), tiled, foreign)
    updated = foreign.call.updated if foreign and foreign.call else ()
    read = inputs + tuple(output for slot, output in enumerate(outputs) if slot in updated)
    return Work(recipe, inputs, outputs, _device_ranges(read), _device_ranges(outputs))
