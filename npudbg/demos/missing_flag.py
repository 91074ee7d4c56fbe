"""A kernel whose vector pipe does not wait for its load. It scales stale data, and no call fails."""

import sys

import acl
import numpy as np

from npudbg import tile
from npudbg.demos.pyacl_kit import Tensor, check, clean_up, download, launch, upload

TILE = 2048


@tile.kernel("Double", blocks=4)
def double(x: tile.Tensor, out: tile.Tensor) -> None:
    loaded = tile.alloc("ub", TILE, x.dtype)
    doubled = tile.alloc("ub", TILE, x.dtype)
    for part in tile.tiles(x.size, TILE):
        tile.copy(loaded, x[part])
        if "--fixed" in sys.argv:  # The bug is to leave these out: pipes run side by side.
            tile.set_flag("mte2", "vector")
            tile.wait_flag("mte2", "vector")
        tile.mul(doubled, loaded, 2)
        tile.set_flag("vector", "mte3")
        tile.wait_flag("vector", "mte3")
        tile.copy(out[part], doubled)
        tile.barrier()


check(acl.init())
check(acl.rt.set_device(0))
stream = check(acl.rt.create_stream())
values = np.arange(12 * TILE, dtype=np.float32)
result = launch("Double", [upload(values)], Tensor(values.shape, np.float32), stream)
check(acl.rt.synchronize_stream(stream))
print(f"{np.count_nonzero(download(result) != 2 * values):,} of {values.size:,} values are wrong")
clean_up(stream)
check(acl.rt.reset_device(0))
check(acl.finalize())
