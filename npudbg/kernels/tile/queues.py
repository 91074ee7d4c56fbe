"""Queues of on-chip tensors between two pipes. They set and wait for the flags."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from npudbg.kernels.tile.language import checked
from npudbg.kernels.tile.program import CUBE, FIXPIPE, MTE1, MTE2, MTE3, PIPES, VECTOR
from npudbg.kernels.tile.tracer import Tensor, current, refuse

POSITIONS = {
    "vec_in": ("ub", MTE2, VECTOR),
    "vec_out": ("ub", VECTOR, MTE3),
    "vec_through": ("ub", MTE2, MTE3),
    "a1": ("l1", MTE2, MTE1),
    "b1": ("l1", MTE2, MTE1),
    "a2": ("l0a", MTE1, CUBE),
    "b2": ("l0b", MTE1, CUBE),
    "co1": ("l0c", CUBE, FIXPIPE),
}
_DEEPEST = 64


class Queue:
    """`depth` tensors that go round from a producing pipe to a consuming one. A depth of 2 is double buffering."""

    def __init__(
        self, position: str, shape: int | Sequence[int], dtype: Any, depth: int = 2, name: str | None = None
    ) -> None:
        if position not in POSITIONS:
            refuse(f"{position!r} is no position of a queue. Use one of {', '.join(POSITIONS)}")
        if not 1 <= depth <= _DEEPEST:
            refuse(f"a queue has a depth from 1 to {_DEEPEST}, not {depth}")
        space, self._producer, self._consumer = POSITIONS[position]
        self._name, described = current().name_here(name, position), checked(space, shape, dtype)
        tensors = [current().allocate(f"{self._name}.{slot}", space, *described) for slot in range(depth)]
        self._tensors = {tensor.view.buffer: tensor for tensor in tensors}
        self._free, self._pushed = deque(self._tensors), deque[int]()
        self._used: set[int] = set()

    def _own(self, tensor: Tensor) -> int:
        if not isinstance(tensor, Tensor) or tensor.view.buffer not in self._tensors:
            refuse(f"{tensor} is not from the queue {self._name}")
        if tensor.view.buffer in self._free or tensor.view.buffer in self._pushed:
            refuse(f"{tensor} is in the queue {self._name} already")
        return tensor.view.buffer

    def _flag(self, is_wait: bool, filled: bool, buffer: int) -> None:
        source, target = (self._producer, self._consumer) if filled else (self._consumer, self._producer)
        name = current().program.buffers[buffer].name
        current().flag(
            is_wait, source, target, ("queue", buffer), f"{PIPES[source]} to {'fill' if filled else 'free'} {name}"
        )

    def alloc(self) -> Tensor:
        """A tensor for the producer, which waits until the consumer has freed it."""
        if not self._free:
            refuse(f"every tensor of the queue {self._name} is in use. Free one first, or raise the depth")
        buffer = self._free.popleft()
        if buffer in self._used:
            self._flag(True, False, buffer)
        self._used.add(buffer)
        return self._tensors[buffer]

    def push(self, tensor: Tensor) -> None:
        """Hand it over once the producer is done."""
        self._pushed.append(self._own(tensor))
        self._flag(False, True, tensor.view.buffer)

    def pop(self) -> Tensor:
        """The oldest pushed tensor, whole, for which the consumer waits."""
        if not self._pushed:
            refuse(f"nothing has been pushed into the queue {self._name}")
        self._flag(True, True, self._pushed[0])
        return self._tensors[self._pushed.popleft()]

    def free(self, tensor: Tensor) -> None:
        """Give it back once the consumer is done."""
        self._free.append(self._own(tensor))
        self._flag(False, False, tensor.view.buffer)
