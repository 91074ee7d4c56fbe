"""The few helpers that every pyACL program grows. The demos share them."""

from collections.abc import Sequence
from typing import Any

import acl
import numpy as np
from numpy.typing import DTypeLike, NDArray

HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
FORMAT_ND, EVENT_SYNC = 2, 1
ACL_TYPES = {"float32": 0, "float16": 1, "int32": 3}
LIVE: dict[int, "Tensor"] = {}


def check(result: Any) -> Any:
    """The value of a call that returns `value, ret` or only `ret`."""
    *values, ret = result if isinstance(result, tuple) else (None, result)
    if ret != 0:
        raise RuntimeError(f"ACL error {ret}")
    return values[0]


class Tensor:
    def __init__(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.size = int(np.prod(shape)) * self.dtype.itemsize
        self.ptr = check(acl.rt.malloc(self.size, 0))
        self.desc = acl.create_tensor_desc(ACL_TYPES[self.dtype.name], list(shape), FORMAT_ND)
        self.buffer = acl.create_data_buffer(self.ptr, self.size)
        LIVE[self.ptr] = self

    def free(self) -> None:
        del LIVE[self.ptr]
        check(acl.rt.free(self.ptr))


def upload(array: NDArray[Any]) -> Tensor:
    tensor, data = Tensor(array.shape, array.dtype), array.tobytes()
    check(acl.rt.memcpy(tensor.ptr, tensor.size, acl.util.bytes_to_ptr(data), tensor.size, HOST_TO_DEVICE))
    return tensor


def download(tensor: Tensor) -> NDArray[Any]:
    data = bytes(tensor.size)
    check(acl.rt.memcpy(acl.util.bytes_to_ptr(data), tensor.size, tensor.ptr, tensor.size, DEVICE_TO_HOST))
    return np.frombuffer(data, tensor.dtype).reshape(tensor.shape)


def launch(op: str, inputs: list[Tensor], out: Tensor, stream: int, attr: int = 0) -> Tensor:
    descs, buffers = [x.desc for x in inputs], [x.buffer for x in inputs]
    check(acl.op.execute_v2(op, descs, buffers, [out.desc], [out.buffer], attr, stream))
    return out


def along_rows() -> int:
    """Attributes for a reduction over the last axis that keeps it."""
    attr: int = acl.op.create_attr()
    acl.op.set_attr_list_int(attr, "axes", [-1])
    acl.op.set_attr_bool(attr, "keep_dims", True)
    return attr


def clean_up(*streams: int) -> None:
    """Wait for these streams and destroy them, then free every tensor."""
    for stream in streams:
        check(acl.rt.destroy_stream(stream))
    for tensor in list(LIVE.values()):
        tensor.free()
