"""One kernel, launched with queues of one tensor and then of two. With two, loading overlaps computing."""

import acl
import numpy as np

from npudbg import tile
from npudbg.demos.pyacl_kit import Tensor, check, clean_up, download, launch, upload

TILE = 8192


def soften(x: tile.Tensor, out: tile.Tensor, depth: int) -> None:
    inputs = tile.Queue("vec_in", TILE, x.dtype, depth)
    results = tile.Queue("vec_out", TILE, x.dtype, depth)
    for part in tile.tiles(x.size, TILE):
        loaded = inputs.alloc()
        tile.copy(loaded, x[part])
        inputs.push(loaded)

        loaded, result = inputs.pop(), results.alloc()
        tile.exp(result, loaded)
        tile.add(result, result, 1)
        tile.log(result, result)
        inputs.free(loaded)
        results.push(result)

        result = results.pop()
        tile.copy(out[part], result)
        results.free(result)


@tile.kernel("SingleBuffered", blocks=4)
def single_buffered(x: tile.Tensor, out: tile.Tensor) -> None:
    soften(x, out, depth=1)


@tile.kernel("DoubleBuffered", blocks=4)
def double_buffered(x: tile.Tensor, out: tile.Tensor) -> None:
    soften(x, out, depth=2)


check(acl.init())
check(acl.rt.set_device(0))
stream = check(acl.rt.create_stream())
x = upload(np.random.default_rng(0).standard_normal(32 * TILE).astype(np.float32))
slow, fast = (launch(name, [x], Tensor(x.shape, np.float32), stream) for name in ("SingleBuffered", "DoubleBuffered"))
check(acl.rt.synchronize_stream(stream))
print("both give the same values" if np.array_equal(download(slow), download(fast)) else "they differ")
clean_up(stream)
check(acl.rt.reset_device(0))
check(acl.finalize())
