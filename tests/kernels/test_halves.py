"""The quick conversion between float16 and float32 gives NumPy's bits."""

import numpy as np
import pytest

from npudbg.kernels.tensors import converted

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
NUMBERS = EVERY_HALF[~np.isnan(EVERY_HALF)]
_ORDERED = np.unique(NUMBERS[np.isfinite(NUMBERS)]).astype(np.float32)
TIES = (_ORDERED[1:] + _ORDERED[:-1]) / 2
ANY_FLOATS = np.random.default_rng(0).integers(0, 1 << 32, 100_003, np.uint32).view(np.float32)


@pytest.mark.parametrize(
    "array",
    [
        EVERY_HALF,
        NUMBERS,
        NUMBERS[1:],
        NUMBERS[::2],
        TIES,
        np.nextafter(TIES, 0),
        ANY_FLOATS,
        np.nan_to_num(ANY_FLOATS),
    ],
)
def test_every_value_is_converted_as_by_numpy(array):
    dtype = np.dtype(np.float32 if array.dtype == np.float16 else np.float16)
    with np.errstate(all="ignore"):
        assert converted(array, dtype).tobytes() == array.astype(dtype).tobytes()
