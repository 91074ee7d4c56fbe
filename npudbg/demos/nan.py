"""A softmax made by hand in float16. One large score overflows, and NaN comes out with no error."""

import sys

import acl
import numpy as np

from npudbg.demos.pyacl_kit import Tensor, along_rows, check, clean_up, download, launch, upload

ROWS, WIDTH = 24, 32

check(acl.init())
check(acl.rt.set_device(0))
stream = check(acl.rt.create_stream())
rng = np.random.default_rng(2)
queries = upload((rng.standard_normal((ROWS, WIDTH)) * 0.9).astype(np.float16))
keys = upload((rng.standard_normal((WIDTH, WIDTH)) * 0.9).astype(np.float16))
scores, powers, probs = (Tensor((ROWS, WIDTH), np.float16) for _ in range(3))
per_row = Tensor((ROWS, 1), np.float16)

launch("MatMul", [queries, keys], scores, stream)
if "--fixed" in sys.argv:  # The bug is to leave this out: exp(11.1) is too large for float16.
    launch("ReduceMax", [scores], per_row, stream, along_rows())
    launch("Sub", [scores, per_row], scores, stream)
launch("Exp", [scores], powers, stream)
launch("ReduceSum", [powers], per_row, stream, along_rows())
launch("RealDiv", [powers, per_row], probs, stream)

check(acl.rt.synchronize_stream(stream))
print(f"the probabilities of {ROWS} rows add up to {download(probs).sum(dtype=np.float32):.1f}")
clean_up(stream)
check(acl.rt.reset_device(0))
check(acl.finalize())
