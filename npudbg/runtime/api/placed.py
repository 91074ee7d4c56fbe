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
from npudbg.runtime.services.placement import Affinity, Mode, PlacedTensor, Placer
from npudbg.runtime.state.process import HostThread


@compound
def _visiting(me: HostThread, method: Callable[..., Any], *arguments: object) -> Any:
    """Call a method of the placer, which goes from context to context, and come back to the thread's own."""
    own = me.context
    try:
        return method(me, *arguments)
    finally:
        if own and own.alive and me.context is not own:
            devices.set_context(me, own.handle)


class Placed(Closing):
    """A tensor that never changes, and that lives wherever its context has needed it."""

    def __init__(self, placer: Placer, datum: PlacedTensor) -> None:
        self._placer = placer
        self._tensor = datum
        self.shape = datum.spec.shape
        self.dtype = NUMPY_TYPES[datum.spec.dtype]

    @property
    def devices(self) -> list[int]:
        """The devices that hold the tensor. The first one made it."""
        return [die.context.share.number for die in self._tensor.copies]

    def _own(self, placer: Placer) -> PlacedTensor:
        if self._closed or placer is not self._placer:
            raise NpuError(Code.INVALID_HANDLE, "the tensor has been closed, or is of another context")
        return self._tensor

    def numpy(self) -> Array:
        """Wait for the tensor, and download it."""
        return np.asarray(call("Placed.numpy", "query", _visiting, self._placer.download, self._own(self._placer)))

    def _release(self) -> None:
        call("Placed.close", "create", _visiting, self._placer.free, self._tensor)


class AffinityContext(Context):
    """A context that spreads its `launch`es over several dies. Its ordinary streams also favour dependent tasks."""

    def __init__(self, affinity: Affinity | Mode = "adaptive", device: int = 0) -> None:
        settings = affinity if isinstance(affinity, Affinity) else Affinity(affinity)
        super().__init__(device)
        self._placer: Placer = call("AffinityContext", "create", compound(Placer), settings)

    def put(self, values: ArrayLike, device: int | None = None) -> Placed:
        """Return the values as a tensor. With no device, they are uploaded to the one that first uses them."""
        array = np.array(values, order="C")
        if array.dtype.name not in EVERY_TYPE:
            raise NpuError(Code.UNSUPPORTED_DATA_TYPE, f"a device cannot hold {array.dtype.name}")
        tensor = PlacedTensor(Spec(array.dtype.name, array.shape), array)
        if device is not None:
            call("AffinityContext.put", "create", _visiting, self._placer.upload, tensor, self._placer.die(device))
        return Placed(self._placer, tensor)

    def launch(
        self, op_type: str, *inputs: Placed | ArrayLike | None, device: int | None = None, **attrs: Any
    ) -> Placed:
        """Queue an operator as `Stream.launch` does, on the die that the context picks, unless `device` pins it."""
        data = [one._own(self._placer) if isinstance(one, Placed) else None for one in inputs]
        specs = [tensor.spec if tensor else one for tensor, one in zip(data, inputs, strict=True)]
        request = request_for(op_type, specs, (), attrs)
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
