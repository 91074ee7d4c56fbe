"""Models and operator libraries."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.tensors import NUMPY_TYPES, Array, Shape, Spec
from npudbg.runtime.api.base import Closing, call
from npudbg.runtime.ops import copies, memory, streams
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.services import libraries, model_runs, models
from npudbg.runtime.services.models import Loaded, ModelBuffer
from npudbg.runtime.state.host_memory import Place, pageable
from npudbg.runtime.state.process import HostThread


def arrays_for(loaded: Loaded, given: Sequence[ArrayLike]) -> list[Array]:
    """Return the arrays in the inputs' own types, where that loses no more than precision."""
    ports = loaded.model.graph.inputs
    if len(given) != len(ports):
        names = ", ".join(port.name for port in ports)
        raise NpuError(Code.MODEL_INPUT_NOT_MATCH, f"{loaded.name} takes the inputs {names}, but got {len(given)}")
    try:
        return [
            np.asarray(value).astype(NUMPY_TYPES[port.dtype], order="C", casting="same_kind")
            for port, value in zip(ports, given, strict=True)
        ]
    except (TypeError, ValueError) as error:
        raise NpuError(Code.MODEL_INPUT_NOT_MATCH, f"an input of {loaded.name} has the wrong type: {error}") from None


def specs_for(loaded: Loaded, shapes: Sequence[Shape]) -> list[Spec]:
    graph = loaded.model.graph
    if graph.gear_kind and tuple(shapes) not in [gear.inputs for gear in graph.gears]:
        gears = [list(gear.sizes) for gear in graph.gears]
        raise NpuError(Code.MODEL_INPUT_NOT_MATCH, f"{list(shapes)} fits none of the gears of {loaded.name}: {gears}")
    return [models.fitting(loaded, port, shape) for port, shape in zip(graph.inputs, shapes, strict=True)]


@compound
def infer(me: HostThread, loaded: Loaded, arrays: Sequence[Array], stream: int | None) -> list[Array]:
    """Upload, run, wait and download. The buffers are released whatever happens."""
    specs = specs_for(loaded, [array.shape for array in arrays])
    held: list[Place] = []
    results: list[Array] = []

    def allocate(array: Array) -> ModelBuffer:
        held.append(Place("device", memory.allocate(me, max(array.nbytes, 1), 0, True)))
        return ModelBuffer(held[-1], array.nbytes)

    def allocate_output(_: int, spec: Spec) -> ModelBuffer:
        results.append(np.zeros(spec.shape, NUMPY_TYPES[spec.dtype]))
        return allocate(results[-1])

    try:
        inputs = [allocate(array) for array in arrays]
        for array, buffer in zip(arrays, inputs, strict=True):
            copies.copy(me, buffer.place, array.nbytes, pageable(array), array.nbytes, copies.ANY_KIND, stream)
        try:
            model_runs.execute(me, loaded.id, specs, inputs, allocate_output, stream)
        finally:
            if stream is not None:
                streams.synchronize(me, stream, -1)
        for array, place in zip(results, held[len(inputs) :], strict=True):
            copies.copy(me, pageable(array), array.nbytes, place, array.nbytes, copies.ANY_KIND, stream)
        return results
    finally:
        for place in held:
            with suppress(NpuError):
                memory.free(me, place)


class Model(Closing):
    """A model from `npudbg compile`, or an ONNX file, in the current context. Closing it waits for its runs."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._loaded: Loaded = call("Model", "create", models.load, os.fspath(path))
        self.name = self._loaded.name
        self.input_names = [port.name for port in self._loaded.model.graph.inputs]
        self.output_names = [port.name for port in self._loaded.model.graph.outputs]

    def run(self, *inputs: ArrayLike) -> list[Array]:
        """Wait for the outputs of these inputs, whose shapes choose the gear."""
        return list(call("Model.run", "launch", infer, self._loaded, arrays_for(self._loaded, inputs), None))

    def _release(self) -> None:
        call("Model.close", "create", models.unload, self._loaded.id)


class Library(Closing):
    """Operators from a Python module or a shared object, for the current context. Each load is one reference."""

    include_dir = str(Path(__file__).parents[2] / "include")
    """The folder of npudbg_kernel.h."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._reference: libraries.Reference = call("Library", "create", libraries.load, Path(path))

    @property
    def operators(self) -> list[str]:
        return list(self._reference.library.code.kernels)

    def replace(self, path: str | os.PathLike[str] | None = None) -> None:
        """Load its file again, or another in its place, for every context. Queued tasks keep the old code."""
        call("Library.replace", "create", libraries.replace, self._reference.library, path and Path(path))

    def _release(self) -> None:
        call("Library.close", "create", libraries.unload, self._reference)
