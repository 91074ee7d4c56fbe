"""A core whose pipes work in turn: a flag is set wherever the work passes from one to another."""

from typing import Any

from npudbg.kernels.tile.models.rows import shaped
from npudbg.kernels.tile.program import CUBE, FIXPIPE, LOOSE_TARGET, MTE1, MTE2, MTE3, PIPES, VECTOR
from npudbg.kernels.tile.tracer import Flag, Tensor, current, source_of


class Core:
    """Its tiles are made at their first use. One column has room for `side` elements, and any other tile for `room`."""

    def __init__(self, side: int, room: int) -> None:
        self._side = side
        self._room = room
        self._tiles: dict[tuple[str, str, bool], Tensor] = {}
        self._pipe: int | None = None

    def emit(self, op: str, pipe: int, target: Tensor, *sources: Any) -> Tensor:
        if self._pipe not in (None, pipe):
            flag = Flag(self._pipe or 0, pipe, f"{PIPES[self._pipe or 0]} to finish")
            current().set_flag(flag)
            current().wait_flag(flag)
        self._pipe = pipe
        current().emit(op, pipe, target.view, tuple(map(source_of, sources)), mode=LOOSE_TARGET)
        return target

    def tile(self, name: str, *shape: int, dtype: str = "float32", space: str = "ub") -> Tensor:
        columns = shape[1]
        key = name, dtype, columns == 1
        if key not in self._tiles:
            own_name = current().name_here(name, space)
            self._tiles[key] = current().allocate(
                own_name, space, dtype, (self._side if columns == 1 and space == "ub" else self._room,)
            )
        return shaped(self._tiles[key], *shape)

    def compute(self, op: str, target: Tensor, *sources: Any) -> Tensor:
        return self.emit(op, VECTOR, target, *sources)

    def load(self, name: str, source: Tensor) -> Tensor:
        return self.emit("copy", MTE2, self.tile(name, *source.shape, dtype=source.dtype), source)

    def store(self, target: Tensor, source: Tensor) -> None:
        result = self.compute("cast", self.tile("result", *source.shape, dtype=target.dtype), source)
        self.emit("copy", MTE3, target, result.broadcast_to(target.shape))

    def product(self, name: str, left: Tensor, right: Tensor) -> Tensor:
        """Multiply two matrices, from global memory or the unified buffer, into a tile there."""
        staged = [
            self.emit(
                "copy",
                MTE2 if one.space == "gm" else MTE3,
                self.tile(side, *one.shape, dtype=one.dtype, space="l1"),
                one,
            )
            for side, one in (("a1", left), ("b1", right))
        ]
        a, b = (
            self.emit("copy", MTE1, self.tile(side, *one.shape, dtype=one.dtype, space=space), one)
            for side, space, one in zip(("a2", "b2"), ("l0a", "l0b"), staged, strict=True)
        )
        sums = self.emit("matmul", CUBE, self.tile("sums", len(a), b.shape[1], space="l0c"), a, b)
        return self.emit("fixpipe", FIXPIPE, self.tile(name, len(a), b.shape[1]), sums)
