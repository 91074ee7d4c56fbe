from hypothesis import given
from hypothesis import strategies as st

from npudbg.trace.ranges import Ranges

interval = st.tuples(st.integers(0, 30), st.integers(0, 30))


@given(st.lists(st.tuples(st.booleans(), interval)), interval)
def test_ranges_behave_like_a_set_of_integers(changes, probe):
    ranges = Ranges()
    model = set()
    for adding, (start, stop) in changes:
        (ranges.add if adding else ranges.remove)([(start, stop)])
        (model.update if adding else model.difference_update)(range(start, stop))
    assert [at for start, stop in ranges for at in range(start, stop)] == sorted(model)
    assert ranges.overlaps([probe]) == bool(model & set(range(*probe)))
    assert bool(ranges) == bool(model)
