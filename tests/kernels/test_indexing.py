"""The bytes that a pick covers, against marking the elements that NumPy's own indexing reaches."""

import numpy as np
import pytest

from npudbg.kernels import indexing


def random_table(rng):
    """Return a permuted and strided view of an array whose values are their own offsets in bytes."""
    shape = rng.integers(2, 7, rng.integers(1, 5))
    whole = (np.arange(shape.prod(), dtype=np.int32) * 4).reshape(shape)
    return whole[tuple(slice(None, None, rng.integers(1, 3)) for _ in shape)].transpose(rng.permutation(len(shape)))


def rows(rng, table):
    axis = int(rng.integers(-table.ndim, table.ndim))
    indices = rng.integers(-table.shape[axis], table.shape[axis], rng.integers(0, 3, rng.integers(0, 3)))
    return indexing.rows(table.shape, axis, indices), np.take(table, indices, axis)


def elements(rng, table):
    axis = int(rng.integers(table.ndim))
    indices = rng.integers(0, table.shape[axis], [*table.shape[:axis], 1, *table.shape[axis + 1 :]])
    return indexing.elements(table.shape, axis, indices), np.take_along_axis(table, indices, axis)


def flat_elements(rng, table):
    indices = rng.integers(-table.size, table.size, (2, 2))
    return indexing.flat_elements(table.shape, indices), table.ravel()[indices]


def axes_and_masks(rng, table):
    mask = rng.random(table.shape[1:3]) < 0.4
    if table.ndim > 1 and rng.random() < 0.5:
        return indexing.by_axes(table.shape, [None, mask]), table[:, mask]
    indices = [rng.integers(0, size, (2, 1)[: rng.integers(3)]) if rng.random() < 0.6 else None for size in table.shape]
    return indexing.by_axes(table.shape, indices), table[tuple(slice(None) if i is None else i for i in indices)]


def tuples(rng, table):
    indices = np.stack([rng.integers(0, size, 3) for size in table.shape[:2]], -1)
    return indexing.by_tuples(table.shape, indices), table[tuple(indices.T)]


def slices(rng, table):
    pick = tuple(slice(rng.integers(size), None, rng.choice([-2, -1, 1, 2])) for size in table.shape)
    return pick, table[pick]


@pytest.mark.parametrize("most_ranges", [indexing.MOST_RANGES, 6])
@pytest.mark.parametrize("form", [rows, elements, flat_elements, axes_and_masks, tuples, slices])
def test_the_ranges_cover_exactly_the_picked_elements(form, most_ranges, monkeypatch):
    monkeypatch.setattr(indexing, "MOST_RANGES", most_ranges)
    compared = 0
    for seed in range(300):
        rng = np.random.default_rng(seed)
        table = random_table(rng)
        pick, offsets = form(rng, table)
        try:
            ranges = indexing.byte_ranges(0, table.shape, table.strides, 4, pick)
        except indexing.TooManyIndices:
            continue
        covered = {offset for start, stop in ranges.tolist() for offset in range(start, stop, 4)}
        assert covered == set(np.ravel(offsets).tolist()), seed
        compared += 1
    assert compared == 300 if most_ranges > 6 else compared > 100


def test_indices_out_of_range_touch_nothing():
    (picked,) = indexing.rows((4,), 0, np.array([1, 4, -5, -1]))
    assert picked.tolist() == [1, 3]
