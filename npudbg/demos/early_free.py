"""Frees a scratch buffer right after the launches that use it. The next buffer gets its address."""

import sys

import acl
import numpy as np

from npudbg.demos.pyacl_kit import Tensor, check, clean_up, download, launch, upload

SIZE = 256

check(acl.init())
check(acl.rt.set_device(0))
stream = check(acl.rt.create_stream())
inputs, outputs = upload(np.ones((SIZE, SIZE), np.float32)), Tensor((SIZE, SIZE), np.float32)

scratch = Tensor((SIZE, SIZE), np.float32)
launch("MatMul", [inputs, inputs], scratch, stream)
if "--fixed" in sys.argv:  # The bug is to leave this out.
    check(acl.rt.synchronize_stream(stream))
scratch.free()
bias = upload(np.full((SIZE, SIZE), 2, np.float32))
launch("Add", [inputs, bias], outputs, stream)

check(acl.rt.synchronize_stream(stream))
print(f"1 + 2 = {download(outputs)[0, 0]:.0f}")
clean_up(stream)
check(acl.rt.reset_device(0))
check(acl.finalize())
