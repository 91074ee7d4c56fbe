"""Launches an operator: its results get memory at once, and its task computes their values when it ends."""

from collections.abc import Hashable
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from npudbg.frontends.pytorch import Unsupported, lineage, shapes, storage, streams
from npudbg.frontends.pytorch.session import Session, current
from npudbg.frontends.pytorch.signatures import Operator, Signature, call_from, operator_named, signature_from
from npudbg.kernels.effects import Operand
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.pytorch import calls, evaluation
from npudbg.kernels.pytorch.calls import Call, Numbers, TensorArgument
from npudbg.kernels.pytorch.foreign import kernel_of

_MOST_KNOWN = 20_000
_known: dict[Hashable, Signature] = {}
"""The signatures that can be used again, by their text, and with their numbers where shapes follow those."""


def _with_real_values(
    session: Session, device: int, call: Call, addresses: list[int], numbers: Numbers
) -> shapes.Trial:
    """Try a kernel on the bytes that the device holds now. Unless it has run ahead, it changes only copies of them."""
    device_memory = session.accounts[device].memory
    remaining = iter(addresses)

    def tensor_for(argument: TensorArgument) -> Tensor:
        operand = Operand(argument.spec, "device", next(remaining), None, argument.byte_strides)
        if not argument.elements:
            return evaluation.without_bytes(argument)
        array = operand.over(device_memory.view(operand.address or 0, operand.size_bytes))
        tensor = evaluation.tensor_over(array, argument)
        return tensor if argument.output is None or call.has_run_ahead else tensor.clone()

    return shapes.tried(call, numbers, tensor_for, evaluation.CPU)


def _needs_values(session: Session, operator: Operator, call: Call) -> bool:
    if operator.is_users and not shapes.has_meta_kernel(call) and None in operator.returns:
        if session.timing_only:
            raise Unsupported(f"{call.name} under --timing-only", "Give it a meta kernel, with `register_fake`.")
        return True
    return operator.waits(call) and not session.timing_only


def _learn_from_values(
    operator: Operator, call: Call, addresses: list[int], numbers: Numbers, device: int, stream_id: int
) -> tuple[Signature, Numbers]:
    """Wait for the stream, and return the signature that the call has with the values that it then reads."""
    session = current()
    streams.wait_for_stream(device, stream_id)
    call = replace(call, has_run_ahead=operator.is_users)
    with evaluation.isolated(call.default_dtype):
        try:
            trial = _with_real_values(session, device, call, addresses, numbers)
        except (IndexError, KernelFault) as error:  # A bad index, which the task will meet again and fail on.
            if operator.is_users:
                raise
            try:
                trial = shapes.without_values(session, operator, call, numbers)
            except shapes.RefusedValues:
                raise error from None
    ticket = (evaluation.keep_ahead(trial.result),) if call.has_run_ahead else ()
    return signature_from(operator, call, *trial), numbers + ticket


def _learn(
    session: Session, text: bytes, addresses: list[int], numbers: Numbers, device: int, stream_id: int
) -> tuple[Signature, Numbers]:
    """Return the signature of a call that is not known, and the task's numbers."""
    bare = calls.decode(text)
    operator = operator_named(bare.name, bare.overload)
    if not session.timing_only and bare.name.startswith("aten::") and not shapes.has_cpu_kernel(bare):
        raise Unsupported(bare.name, "It computes values with PyTorch's kernels for the CPU, and this has none.")
    with evaluation.isolated(bare.default_dtype):
        call = call_from(operator, bare)
    if operator.is_unmodelled:
        session.cluster.tell(f"{operator.name} has no cost model: its time counts only its memory traffic.")
    if _needs_values(session, operator, call):
        return _learn_from_values(operator, call, addresses, numbers, device, stream_id)
    try:
        with evaluation.isolated(call.default_dtype):
            signature = signature_from(operator, call, *_without_values(session, operator, call, numbers))
    except shapes.RefusedValues as refusal:
        if session.timing_only or session.capturing:
            raise refusal.args[0] from None
        signature = None
    if signature is None:
        return _learn_from_values(operator, call, addresses, numbers, device, stream_id)
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    _known[(text, numbers) if operator.shapes_follow_numbers else text] = signature
    return signature, numbers


def _without_values(session: Session, operator: Operator, call: Call, numbers: Numbers) -> shapes.Trial:
    if operator.is_users and not shapes.has_meta_kernel(call):  # It returns only what it is given.
        values = evaluation.values_of(call, evaluation.without_bytes, numbers)
        returned = [values[index or 0] for index in operator.returns]
        return shapes.Trial(values, returned[0] if len(returned) == 1 else returned)
    return shapes.without_values(session, operator, call, numbers)


def _outsiders(pointers: list[int], addresses: list[int | None]) -> list[tuple[int]]:
    """Return the indices of the tensors that have outlived their simulation, as those of a test's fixture may."""
    return [(index,) for index, pointer in enumerate(pointers) if pointer and addresses[index] is None]


def launch(
    text: bytes, pointers: list[int], given: list[int | float], device: int, stream_id: int, generator: Any
) -> tuple[Any, list[Any]]:
    """Queue an operator, and return the descriptions of its results with their blocks.

    Where some tensors must be prepared first, return None and those requests instead.
    """
    session = current()
    handle = session.handle_of(device, stream_id)
    device_memory = session.accounts[device].memory
    addresses: list[Any] = list(map(device_memory.address_of, pointers))
    if None in addresses and (outsiders := _outsiders(pointers, addresses)):
        return None, outsiders
    numbers = tuple(given)
    signature = _known.get(text) or _known.get((text, numbers))
    if signature is None:
        signature, numbers = _learn(session, text, addresses, numbers, device, stream_id)
    operator, call, call_text, results, new_sizes, resizes = signature
    if resizes:
        return None, resizes
    graph = session.capturing
    if graph:
        graph.before_launch(call, handle)
    origin = lineage.origin(session)
    kernel = kernel_of(call) if operator.is_users else None  # Only this process has a user's own operator.
    new = operator.launch(session, handle, call_text, addresses, numbers, origin, kernel)
    if graph:
        graph.after_launch(signature, handle, addresses + new, numbers, generator)
    if call.has_run_ahead or (operator.reads_values and operator.waits(call)):
        streams.wait_for_stream(device, stream_id)
    return results, [storage.block_at(session, device, *pair) for pair in zip(new, new_sizes, strict=True)]
