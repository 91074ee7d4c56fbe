"""Formulas as trees of vector operations. Each keeps the line that wrote it, for its instructions."""

from __future__ import annotations

from typing import Any

from npudbg.kernels.tile.tracer import ACTIVE, Tensor


def _joined(op: str, is_swapped: bool = False) -> Any:
    return lambda term, other: Term(op, other, term) if is_swapped else Term(op, term, other)


def _tested(mode: int) -> Any:
    return lambda term, other: Term("test", term, other, mode)


class Term:
    """An operation on terms and numbers, or with the operation `load` a tensor in global memory."""

    def __init__(self, op: str, *parts: Any) -> None:
        self.op = op
        self.parts = parts
        tracer = ACTIVE.get()
        self.site = tracer.site() if tracer and op != "load" else 0
        self.is_reduction = op.startswith("reduce_")
        self.is_per_row: bool = self.is_reduction or all(part.is_per_row for part in parts if isinstance(part, Term))
        """Whether it has one value for each row."""

    @classmethod
    def of(cls, tensor: Tensor, is_per_row: bool) -> Term:
        term = cls("load", tensor)
        term.is_per_row = is_per_row
        return term

    __add__, __radd__ = _joined("add"), _joined("add", True)
    __sub__, __rsub__ = _joined("sub"), _joined("sub", True)
    __mul__, __rmul__ = _joined("mul"), _joined("mul", True)
    __truediv__, __rtruediv__ = _joined("div"), _joined("div", True)
    __lt__, __gt__, equals, __le__, __ge__, differs = map(_tested, range(6))

    def __neg__(self) -> Any:
        return self * -1

    def sum(self) -> Term:
        return Term("reduce_sum", self)

    def max(self) -> Term:
        return Term("reduce_max", self)

    def min(self) -> Term:
        return Term("reduce_min", self)


def scaled(value: Any, factor: Any) -> Any:
    """Multiply, unless the factor is 1 or missing."""
    return value if factor is None or (not isinstance(factor, Term) and factor == 1) else value * factor


def shifted(value: Any, offset: Any) -> Any:
    return value if offset is None else value + offset


def in_order(results: list[Term]) -> list[Term]:
    """Return all the terms of some results, each after its parts."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in found:
            for part in term.parts:
                if isinstance(part, Term):
                    visit(part)
            found[term] = None

    for result in results:
        visit(result)
    return list(found)
