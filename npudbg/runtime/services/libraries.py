"""Operator libraries in a run: who holds them, and when their code may go."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from npudbg._core.engine import Task
from npudbg.kernels.library import LibraryCode, Rejected, read_library
from npudbg.kernels.registry import OPERATORS
from npudbg.runtime.ops import streams
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state.objects import Context
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import work_of


@dataclass(eq=False)
class Library:
    path: Path
    code: LibraryCode
    references: list["Reference"] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    """The operators of all its versions."""
    replaced: list[LibraryCode] = field(default_factory=list)


@dataclass(eq=False)
class Reference:
    library: Library
    context: Context


class _Libraries(dict[Path, Library]):
    """The libraries that are loaded, by their resolved paths. Processes share them, as they share the registry."""


def _read(path: Path, own: Library | None) -> LibraryCode:
    code = read_library(path)
    for name in code.kernels:
        if name in OPERATORS and not (own and name in own.code.kernels):
            code.close()
            raise Rejected(path, f"there is an operator {name} already. Rename the kernel, or use Library.replace")
    return code


def _publish(library: Library, present: bool) -> None:
    """Add the library's operators to the registry and to its contexts, or take them out."""
    for name in library.code.kernels:
        if present:
            OPERATORS[name] = library.code.operator(name)
            library.names.add(name)
        else:
            del OPERATORS[name]
        for reference in library.references:
            reference.context.kernels[name] += 1 if present else -1
            reference.context.kernels += Counter()  # Drops the counts of zero.


def _tasks(me: HostThread, library: Library, context: Context) -> list[Task]:
    """Return the last unfinished task of the library's kernels on each of the context's streams."""
    queued = (task for stream in context.streams.values() for task in stream.unfinished())
    last = {task.stream: task for task in queued if work_of(task).plan.recipe.op_type in library.names}
    return list(last.values())


def load(me: HostThread, path: Path) -> Reference:
    context = me.require_context()
    key = path.resolve()
    library = me.cluster.part(_Libraries).get(key)
    if library is None:
        library = me.cluster.part(_Libraries)[key] = Library(key, _read(path, None))
        _publish(library, True)
    reference = Reference(library, context)
    library.references.append(reference)
    context.kernels.update(list(library.code.kernels))
    context.on_close[reference] = lambda: _drop(me, reference)
    me.process.on_end.append(context.on_close[reference])
    return reference


def replace(me: HostThread, library: Library, path: Path | None) -> None:
    if not library.references:
        raise Rejected(path or library.path, "the library that it should replace has been closed")
    old = library.code
    new = _read(path or library.path, library)
    _publish(library, False)
    library.code = new
    _publish(library, True)
    library.replaced.append(old)  # A captured graph may still run it.


def _drop(me: HostThread, reference: Reference) -> None:
    library = reference.library
    if reference in library.references:
        library.references.remove(reference)
        reference.context.kernels -= Counter(list(library.code.kernels))
        del reference.context.on_close[reference]
        if not library.references:
            _publish(library, False)
            del me.cluster.part(_Libraries)[library.path]
            for code in (library.code, *library.replaced):
                code.close()


@compound
def unload(me: HostThread, reference: Reference) -> None:
    """Drop one reference. A context's last one first waits for that context's kernels."""
    library = reference.library
    context = reference.context
    while [one for one in library.references if one.context is context] == [reference] and (
        running := _tasks(me, library, context)
    ):
        streams.reach_task(me, running[0])
    _drop(me, reference)
