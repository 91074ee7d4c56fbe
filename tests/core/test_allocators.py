import pickle
from itertools import pairwise

import pytest
from corpus import CORPUS, needs_corpus
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from npudbg._core.allocator import BestFit, Budget, Pages, Tiered
from npudbg._core.caching import Caching, Chunked, Expandable
from npudbg.settings.policies import parse_policy
from npudbg.trace.ranges import Ranges

KIB, MIB, BASE = 1 << 10, 1 << 20, 1 << 40
CAPACITY = 96 * MIB
SIZES = st.one_of(st.integers(1, 5000), st.integers(1, MIB + 64), st.integers(1, 40 * MIB))


def budget(capacity=CAPACITY):
    return Budget(capacity, BASE, 1 << 39)


class AnyAllocator(RuleBasedStateMachine):
    def __init__(self, make):
        super().__init__()
        self.allocator, self.live = make(budget()), {}
        self.reserved = [Ranges() for _ in self.allocator.tiers]

    @rule(sizes=st.lists(SIZES, min_size=1, max_size=6), stream=st.integers(0, 2))
    def allocate(self, sizes, stream):
        for size in sizes:
            if found := self.allocator.allocate(size, stream):
                assert found[1] >= size
                assert found[0] % 64 == 0
                assert found[0] not in self.live
                self.live[found[0]] = found[1:]

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def release(self, data):
        for address in data.draw(st.sets(st.sampled_from(sorted(self.live)), min_size=1, max_size=4)):
            with pytest.raises(KeyError):
                self.allocator.release(address + 1)
            self.allocator.release(address)
            del self.live[address]
            with pytest.raises(KeyError):
                self.allocator.release(address)

    @rule()
    def trim(self):
        self.allocator.trim()

    @invariant()
    def blocks_lie_apart_in_what_is_reserved_and_bytes_add_up(self):
        allocator = self.allocator
        for is_reserved, tier, address, size in allocator.changes:
            extent = [(address, address + size)]
            assert not is_reserved or not any(ranges.overlaps(extent) for ranges in self.reserved)
            (self.reserved[tier].add if is_reserved else self.reserved[tier].remove)(extent)
        allocator.changes.clear()
        assert all(low + self.live[low][0] <= high for low, high in pairwise(sorted(self.live)))
        for address, (size, tier) in self.live.items():
            assert any(start <= address and address + size <= stop for start, stop in self.reserved[tier])
        total = sum(stop - start for ranges in self.reserved for start, stop in ranges)
        assert total == allocator.reserved_bytes == allocator.budget.reserved_bytes <= CAPACITY
        assert allocator.allocated_bytes == sum(size for size, _ in self.live.values())

    def teardown(self):
        for address in self.live:
            self.allocator.release(address)
        self.allocator.trim()
        assert (self.allocator.allocated_bytes, self.allocator.reserved_bytes) == (0, 0)
        assert self.allocator.allocate(78 * MIB) is not None


MAKERS = {
    "tiered": Tiered,
    "best-fit": BestFit,
    "caching": Caching,
    "limited": lambda b: Caching(b, max_split_size_mb=20, garbage_collection_threshold=0.5, memory_fraction=0.9),
    "rounded": lambda b: parse_policy("caching,roundup_power2_divisions=[2:4,>:16],large_segment_size_mb=12").build(b),
    "expandable": Expandable,
    "odd pages": lambda b: parse_policy("expandable,large_segment_size_mb=13,base_addr_aligned_kb=3").build(b),
    "stream pool": Chunked,
}


@pytest.mark.parametrize("name", MAKERS)
def test_invariants(name):
    run_state_machine_as_test(lambda: AnyAllocator(MAKERS[name]), settings=settings(max_examples=40))


def test_best_fit_takes_the_smallest_hole_and_then_the_lowest():
    allocator, pages = BestFit(budget()), Pages.NORMAL_ONLY | Pages.UNPADDED
    blocks = [allocator.allocate(size, 0, pages)[0] for size in (512, 64, 256, 64, 256, 64)]
    for address in blocks[::2]:
        allocator.release(address)
    assert [allocator.allocate(size, 0, pages)[0] for size in (200, 200, 200, 600)] == [
        *blocks[2::2],
        BASE,
        BASE + 1216,
    ]


def test_tiers_by_size():
    allocator = Tiered(budget())
    found = [allocator.allocate(size)[1:] for size in (1, 700, 5000, 300 * KIB, MIB + 1)]
    assert found == [(64, 2), (768, 2), (8 * KIB, 1), (512 * KIB, 1), (2 * MIB, 0)]


class PlainData(pickle.Unpickler):
    def find_class(self, module, name):
        raise pickle.UnpicklingError(name)


@needs_corpus
def test_caching_gives_every_address_and_segment_of_a_real_run():
    with next((CORPUS / "memory_snapshot/npu-plain").glob("*.pkl")).open("rb") as file:
        events = PlainData(file).load()["device_traces"][0]
    segments = [(event["addr"], event["size"]) for event in events if event["action"] == "segment_alloc"]
    allocator, addresses = Caching(budget(64 << 30)), []
    allocator.placements = list(segments)  # Where the driver put them is not the allocator's choice.
    for event in events:
        if event["action"] == "alloc":
            addresses.append(allocator.allocate(event["size"])[0])
        elif event["action"] == "free_completed":
            allocator.release(event["addr"])
    assert addresses == [event["addr"] for event in events if event["action"] == "alloc"]
    assert [change[2:] for change in allocator.changes] == segments
    assert (len(addresses), len(segments)) == (3216, 52)


def test_caching_keeps_blocks_per_stream_and_obeys_max_split_size():
    allocator = Caching(budget(1 << 30), max_split_size_mb=32)
    big = allocator.allocate(64 * MIB)[0]
    allocator.release(big)
    assert big not in [
        allocator.allocate(size, stream)[0] for size, stream in ((64 * MIB, 1), (5 * MIB, 0), (40 * MIB, 0))
    ]
    assert allocator.allocate(50 * MIB)[:2] == (big, 66 * MIB)


def test_garbage_collection_releases_the_longest_unused_segment_first():
    allocator = Caching(budget(100 * MIB), garbage_collection_threshold=0.5, memory_fraction=1)
    blocks = [allocator.allocate(19 * MIB)[0] for _ in range(3)]
    allocator.release(blocks[1])
    allocator.allocate(1)
    allocator.release(blocks[0])
    allocator.allocate(29 * MIB)
    assert [change[2] for change in allocator.changes if not change[0]] == [blocks[1]]


def test_expandable_segments_unmap_pages_between_live_blocks():
    for kind, fits in ((Caching, False), (Expandable, True)):
        allocator = kind(budget(280 * MIB))
        allocator.release(allocator.allocate(150 * MIB)[0])
        _, middle, _ = (allocator.allocate(size * MIB)[0] for size in (5, 130, 5))
        allocator.release(middle)
        assert (allocator.allocate(140 * MIB) is not None) == fits
