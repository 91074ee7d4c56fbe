import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from npudbg._core.latest import Latest
from npudbg._core.special import absolute_sum
from npudbg.kernels.tensors import FLOATS, NUMPY_TYPES


@given(st.lists(st.binary(min_size=1, max_size=300), min_size=1, max_size=40), st.integers(1, 50))
def test_the_ring_gives_back_the_latest_items_whole(items, most):
    ring = Latest(1024, most)
    for number, item in enumerate(items):
        ring.add(number, item)
    kept = [ring.pop() for _ in range(len(ring))]
    assert kept == list(enumerate(items))[::-1][: len(kept)]
    assert min(2, most, len(items)) <= len(kept) <= most


@given(st.sampled_from(FLOATS), st.integers(0, 3000), st.sampled_from([1.0, 6e4, np.inf, np.nan]))
def test_the_sum_of_absolute_values_is_numpys(dtype, count, first):
    values = np.random.default_rng(count).normal(size=count).astype(NUMPY_TYPES[dtype])
    values[:1] = -first
    np.testing.assert_allclose(absolute_sum([values]), np.abs(values.astype(np.float64)).sum(), rtol=1e-6)
