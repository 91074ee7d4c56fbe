"""The blocks of simulated memory that tensors' storages own."""

from typing import Any

from npudbg._core.calls import active_gate
from npudbg.frontends.pytorch.session import Session, current, plain_entry
from npudbg.runtime.ops import framework, memory
from npudbg.runtime.state.host_memory import Place

_allocate = plain_entry("aten::empty", framework.allocate, "local")
_allocate_pinned = plain_entry("aten::pin_memory", memory.allocate_pinned_cached, "local")
_record_stream = plain_entry("torch.Tensor.record_stream", memory.record_stream, "local")
_pinned_pointers: set[int] = set()


class Block:
    """A storage's memory. `keeps` holds its bytes, also after their simulation has ended."""

    __slots__ = ("keeps", "place", "pointer", "session")

    def __init__(self, session: Session, place: Place, pointer: int, keeps: object) -> None:
        self.session = session
        self.place = place
        self.pointer = pointer
        self.keeps = keeps


def block_at(session: Session, device: int, address: int, size_bytes: int) -> Block:
    device_memory = session.accounts[device].memory
    return Block(session, Place("device", address), device_memory.pointer_to(address, size_bytes), device_memory)


def allocate(size_bytes: int, device: int, stream_id: int) -> Block | None:
    session = current()
    handle = session.handle_of(device, stream_id)
    return block_at(session, device, _allocate(session, size_bytes, handle), size_bytes) if size_bytes else None


def allocate_pinned(size_bytes: int) -> Block:
    session = current()
    session.use(session.thread.device)
    place = _allocate_pinned(session, max(size_bytes, 1))
    _pinned_pointers.add(place.pointer)
    return Block(session, place, place.pointer, place.region)


def drop(block: Block, active: Any = active_gate, pinned: set[int] = _pinned_pointers) -> None:
    """Note that a storage has died. The defaults are there because at exit the module's names may be gone."""
    session = block.session
    pinned.discard(block.pointer)
    if active() is session.gate:
        session.dropped.append((block.place, session.gate.stacks.capture()))


def is_pinned(pointer: int) -> bool:
    return pointer in _pinned_pointers


def device_of_pointer(pointer: int) -> int:
    for number, account in current().accounts.items():
        if account.memory.address_of(pointer) is not None:
            return number
    raise RuntimeError(f"{pointer:#x} is not in the memory of an npu")


def record_stream(block: Block | None, device: int, stream_id: int) -> None:
    session = current()
    if block and block.session is session:
        _record_stream(session, block.place, session.handle_of(device, stream_id))
