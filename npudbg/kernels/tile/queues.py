"""Queues of on-chip tensors between two pipes. A queue sets and waits for the flags that order the two."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from npudbg.kernels.tile.language import checked
from npudbg.kernels.tile.program import CUBE, FIXPIPE, FREE, MTE1, MTE2, MTE3, PIPES, POP, PUSH, TAKE, VECTOR
from npudbg.kernels.tile.tracer import Flag, Tensor, current, refuse

# Each position's memory, producing pipe and consuming pipe.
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
        space, producer, consumer = POSITIONS[position]
        self._name = current().name_here(name, position)
        type_name, sizes = checked(space, shape, dtype)
        self._tensors: dict[int, Tensor] = {}
        # By buffer: the flag by which the producer says that it is filled, and the consumer that it is free again.
        self._filled: dict[int, Flag] = {}
        self._freed: dict[int, Flag] = {}
        for slot in range(depth):
            own_name = f"{self._name}.{slot}"
            tensor = current().allocate(own_name, space, type_name, sizes, self._name)
            buffer = tensor.view.buffer
            self._tensors[buffer] = tensor
            self._filled[buffer] = Flag(producer, consumer, f"{PIPES[producer]} to fill {own_name}", (tensor.view,))
            self._freed[buffer] = Flag(consumer, producer, f"{PIPES[consumer]} to free {own_name}", (tensor.view,))
        self._free = deque(self._tensors)
        self._pushed: deque[int] = deque()
        self._used: set[int] = set()

    def _own(self, tensor: Tensor) -> int:
        """Return the buffer of a tensor that this queue has handed out."""
        if not isinstance(tensor, Tensor) or tensor.view.buffer not in self._tensors:
            refuse(f"{tensor} is not from the queue {self._name}")
        if tensor.view.buffer in self._free or tensor.view.buffer in self._pushed:
            refuse(f"{tensor} is in the queue {self._name} already")
        return tensor.view.buffer

    def alloc(self) -> Tensor:
        """Return a tensor for the producer to fill. The producer waits until the consumer has freed it."""
        if not self._free:
            refuse(f"every tensor of the queue {self._name} is in use. Free one first, or raise the depth")
        buffer = self._free.popleft()
        if buffer in self._used:
            current().wait_flag(self._freed[buffer], TAKE)
        self._used.add(buffer)
        return self._tensors[buffer]

    def push(self, tensor: Tensor) -> None:
        """Hand a tensor to the consumer, once the producer is done."""
        self._pushed.append(self._own(tensor))
        current().set_flag(self._filled[tensor.view.buffer], PUSH)

    def pop(self) -> Tensor:
        """Return the whole of the oldest pushed tensor. The consumer waits until it is filled."""
        if not self._pushed:
            refuse(f"nothing has been pushed into the queue {self._name}")
        current().wait_flag(self._filled[self._pushed[0]], POP)
        return self._tensors[self._pushed.popleft()]

    def free(self, tensor: Tensor) -> None:
        """Give a tensor back to the producer, once the consumer is done."""
        self._free.append(self._own(tensor))
        current().set_flag(self._freed[tensor.view.buffer], FREE)
