"""What the kernels that work row by row share."""

from collections.abc import Callable
from math import ceil
from typing import Any

from npudbg.chips.chip import Chip
from npudbg.chips.cost import resource_for
from npudbg.kernels.tile.define import Tiling

_SPARE_BYTES = 1024
_FEWEST_ELEMENTS = 1024


def by_rows(
    chip: Chip, body: Callable[..., None], rows: int, width: int, row_bytes: int, fixed_bytes: int = 0, **keywords: Any
) -> Tiling | None:
    """Split rows into tiles that fit in ub and still keep the cores busy. Return None if not even one row fits."""
    _, cores = resource_for(chip, False)
    fitting = (chip.buffers.ub_bytes - fixed_bytes - _SPARE_BYTES) // row_bytes
    wanted = max(ceil(rows / (2 * cores)), _FEWEST_ELEMENTS // width, 1)
    height = min(fitting, rows, wanted)
    if height < 1:
        return None
    return Tiling(body, False, min(cores, ceil(rows / height)), {"height": height, "width": width, **keywords})
