"""Contexts whose work is not pinned to a die."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.tensors import EVERY_TYPE, NUMPY_TYPES, Array, Spec
from npudbg.runtime.api.base import Closing, Context, call, milliseconds
from npudbg.runtime.api.streams import request_for
from npudbg.runtime.ops import devices
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.services.placement import Affinity, Datum, Mode, Placer
from npudbg.runtime.state.process import HostThread


@compound
def _visiting(me: HostThread, method: Callable[..., Any], *arguments: object) -> Any:
    """The placer goes from context to context. The thread comes back to its own."""
    own = me.context
    try:
        return method(me, *arguments)
    finally:
        if own and own.alive and me.context is not own:
            devices.set_context(me, own.handle)


class Placed(Closing):
    """A tensor that never changes, and that lives wherever its context has needed it."""

    def __init__(self, placer: Placer, datum: Datum) -> None:
        self._placer, self._datum = placer, datum
        self.shape, self.dtype = datum.spec.shape, NUMPY_TYPES[datum.spec.dtype]

    @property
    def devices(self) -> list[int]:
        """Those that hold it, the first of which made it."""
        return [die.number for die in self._datum.copies]

    def _own(self, placer: Placer) -> Datum:
        if self._closed or placer is not self._placer:
            raise NpuError(Code.INVALID_HANDLE, "the tensor has been closed, or is of another context")
        return self._datum

    def numpy(self) -> Array:
        """Wait for it, and download it."""
        return np.asarray(call("Placed.numpy", "query", _visiting, self._placer.download, self._own(self._placer)))

    def _release(self) -> None:
        call("Placed.close", "create", _visiting, self._placer.free, self._datum)


class AffinityContext(Context):
    """A context that spreads its `launch`es over several dies. Its ordinary streams also favour dependent tasks."""

    def __init__(self, affinity: Affinity | Mode = "adaptive", device: int = 0) -> None:
        settings = affinity if isinstance(affinity, Affinity) else Affinity(affinity)
        super().__init__(device)
        self._placer: Placer = call("AffinityContext", "create", compound(Placer), settings)

    def put(self, values: ArrayLike, device: int | None = None) -> Placed:
        """With no device, it is uploaded to the one that first uses it."""
        array = np.array(values, order="C")
        if array.dtype.name not in EVERY_TYPE:
            raise NpuError(Code.UNSUPPORTED_DATA_TYPE, f"a device cannot hold {array.dtype.name}")
        datum = Datum(Spec(array.dtype.name, array.shape), array)
        if device is not None:
            call("AffinityContext.put", "create", _visiting, self._placer.upload, datum, self._placer.die(device))
        return Placed(self._placer, datum)

    def launch(
        self, op_type: str, *inputs: Placed | ArrayLike | None, device: int | None = None, **attrs: Any
    ) -> Placed:
        """As `Stream.launch`, on the die that the context picks, unless `device` pins it."""
        data = [one._own(self._placer) if isinstance(one, Placed) else None for one in inputs]
        request = request_for(op_type, [d.spec if d else one for d, one in zip(data, inputs, strict=True)], (), attrs)
        return Placed(
            self._placer,
            call("AffinityContext.launch", "launch", _visiting, self._placer.launch, request, data, device)[0],
        )

    def synchronize(self, timeout: float | None = None) -> None:
        call("AffinityContext.synchronize", "query", _visiting, self._placer.synchronize, milliseconds(timeout))
        super().synchronize(timeout)

    def _release(self) -> None:
        call("AffinityContext.close", "create", _visiting, self._placer.close)
        super()._release()
