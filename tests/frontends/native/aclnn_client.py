"""Calls aclnn through ctypes, on PyTorch's CPU tensors. It knows nothing of how npudbg declares the operators."""

import ctypes
from contextlib import ExitStack
from ctypes import byref, c_char_p, c_double, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import torch

DTYPES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.int8: 2,
    torch.int32: 3,
    torch.uint8: 4,
    torch.int16: 6,
    torch.uint32: 8,
    torch.int64: 9,
    torch.float64: 11,
    torch.bool: 12,
    torch.bfloat16: 27,
}
INT4 = 29
ND = 2
TO_DEVICE, TO_HOST = 1, 2


class S(NamedTuple):
    """An aclScalar."""

    value: object


class Out(NamedTuple):
    """A tensor, or a list of them, that the operator must set to `truth`. `start` is what it holds before."""

    truth: object
    start: object = None


class Int4(NamedTuple):
    """A matrix of int4, of which each byte holds two neighbours of a column."""

    values: torch.Tensor


class Refused(Exception):
    pass


class Client:
    def __init__(self, root):
        self.library = ctypes.CDLL(f"{root}/lib64/libopapi.so")
        self.library.aclGetRecentErrMsg.restype = c_char_p
        self.stream = c_void_p()
        self.call("aclrtSetDevice", 0)
        self.call("aclrtCreateStream", byref(self.stream))

    def close(self):
        self.call("aclrtDestroyStream", self.stream)
        self.call("aclrtResetDevice", 0)

    def call(self, name, *arguments):
        if code := getattr(self.library, name)(*arguments):
            raise Refused(code, self.library.aclGetRecentErrMsg().decode())

    def _create(self, noun, *arguments, is_owned=False):
        create = getattr(self.library, f"aclCreate{noun}")
        create.restype = c_void_p
        handle = c_void_p(create(*arguments))
        if not is_owned:
            self.cleanup.callback(self.call, f"aclDestroy{noun}", handle)
        return handle

    def _allocate(self, size_bytes):
        address = c_void_p()
        self.call("aclrtMalloc", byref(address), c_size_t(size_bytes), 0)
        self.cleanup.callback(self.call, "aclrtFree", address)
        return address

    def _copy(self, target, source, size_bytes, kind):
        self.call("aclrtMemcpy", target, c_size_t(size_bytes), source, c_size_t(size_bytes), kind)

    def _describe(self, storage, shape, dtype, strides, offset, is_owned=False):
        address = self._allocate(storage.nbytes)
        self._copy(address, c_void_p(storage.data_ptr()), storage.nbytes, TO_DEVICE)
        sizes, steps, whole = ((c_int64 * len(one))(*one) for one in (shape, strides, storage.shape))
        described = sizes, c_size_t(len(shape)), dtype, steps, c_int64(offset), ND, whole, c_size_t(storage.dim())
        return self._create("Tensor", *described, address, is_owned=is_owned), address

    def _tensor(self, values, truth=None, is_owned=False):
        """Upload a tensor. As a view, its axes are reversed in memory, with gaps and an offset."""
        storage = torch.ones(3 + 2 * values.numel()).to(values.dtype)
        if self.as_views:
            view = storage[3::2].view(values.shape[::-1]).permute(tuple(reversed(range(values.dim()))))
        else:
            view = storage[: values.numel()].view(values.shape)
        view.copy_(values)
        layout = view.shape, DTYPES[values.dtype], view.stride(), view.storage_offset()
        handle, address = self._describe(storage, *layout, is_owned)
        if truth is not None:
            view.copy_(truth)
            self.expected.append((address, storage))
        return handle

    def _list(self, handles):
        return self._create("TensorList", (c_void_p * len(handles))(*handles), c_size_t(len(handles)))

    def _argument(self, value):
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, Out) and isinstance(value.truth, list):
            return self._list([self._tensor(torch.zeros_like(one), one, is_owned=True) for one in value.truth])
        if isinstance(value, Out):
            return self._tensor(torch.full_like(value.truth, 7) if value.start is None else value.start, value.truth)
        if isinstance(value, S):
            stored = torch.as_tensor(value.value)
            return self._create("Scalar", c_void_p(stored.data_ptr()), DTYPES[stored.dtype])
        if isinstance(value, Int4):
            nibbles = value.values.T.contiguous().view(torch.uint8) & 15
            packed = nibbles[:, ::2] | nibbles[:, 1::2] << 4
            return self._describe(packed, value.values.shape, INT4, (1, len(value.values)), 0)[0]
        if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
            return self._list([self._tensor(one, is_owned=True) for one in value])
        if isinstance(value, list):
            return self._create("IntArray", (c_int64 * len(value))(*value), c_size_t(len(value)))
        if isinstance(value, torch.dtype):
            return DTYPES[value]
        return {int: c_int64, float: c_double, str: str.encode}.get(type(value), lambda same: same)(value)

    def run(self, name, arguments, as_views):
        """Run an operator, and compare all of each output's storage with what it must be."""
        self.as_views = as_views
        self.expected = []
        size_bytes, executor = c_size_t(), c_void_p()
        with ExitStack() as self.cleanup:
            given = [self._argument(one) for one in arguments]
            self.call(f"aclnn{name}GetWorkspaceSize", *given, byref(size_bytes), byref(executor))
            workspace = self._allocate(size_bytes.value) if size_bytes.value else None
            self.call(f"aclnn{name}", workspace, size_bytes, executor, self.stream)
            self.call("aclrtSynchronizeStream", self.stream)
            for address, truth in self.expected:
                found = torch.empty_like(truth)
                self._copy(c_void_p(found.data_ptr()), address, found.nbytes, TO_HOST)
                tolerance = {torch.float16: 2e-3, torch.bfloat16: 2e-2}.get(truth.dtype, 2e-5)
                torch.testing.assert_close(found, truth, atol=tolerance, rtol=tolerance)
