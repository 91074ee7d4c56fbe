"""Fills one pinned buffer for each batch through a NumPy view, while the last upload is still queued."""

import ctypes
import sys

import acl
import numpy as np

from npudbg.demos.pyacl_kit import HOST_TO_DEVICE, Tensor, check, clean_up, download, launch, upload

BATCHES, LENGTH = 3, 256

check(acl.init())
check(acl.rt.set_device(0))
stream = check(acl.rt.create_stream())
total, tokens = upload(np.zeros(LENGTH, np.int32)), Tensor((LENGTH,), np.int32)
pinned = check(acl.rt.malloc_host(tokens.size))
staging = np.ctypeslib.as_array((ctypes.c_int32 * LENGTH).from_address(pinned))

for batch in range(1, BATCHES + 1):
    if "--fixed" in sys.argv:  # The bug is to leave this out.
        check(acl.rt.synchronize_stream(stream))
    staging[:] = batch
    check(acl.rt.memcpy_async(tokens.ptr, tokens.size, pinned, tokens.size, HOST_TO_DEVICE, stream))
    launch("Add", [total, tokens], total, stream)

check(acl.rt.synchronize_stream(stream))
print(f"1 + 2 + 3 = {download(total)[0]}")
check(acl.rt.free_host(pinned))
clean_up(stream)
check(acl.rt.reset_device(0))
check(acl.finalize())
