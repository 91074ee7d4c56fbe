"""Runs steps on a 64 MiB device. Each step takes a new output buffer."""

import sys

import acl
import numpy as np

from npudbg.demos.pyacl_kit import Tensor, check, launch, upload

check(acl.init())
check(acl.rt.set_device(0))
inputs = upload(np.ones((768, 512), np.float32))
try:
    for step in range(40):  # noqa: B007 - the handler prints it
        scratch = Tensor(inputs.shape, np.float32)
        outputs = Tensor(inputs.shape, np.float32)
        launch("Relu", [launch("Add", [inputs, inputs], scratch, 0)], outputs, 0)
        check(acl.rt.synchronize_stream(0))
        scratch.free()
        if "--fixed" in sys.argv:  # The bug is to leave this out.
            outputs.free()
    print("all 40 steps ran")
except RuntimeError as error:
    print(f"step {step}: {error}")
inputs.free()
check(acl.rt.reset_device(0))
check(acl.finalize())
