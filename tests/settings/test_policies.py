"""Each option of the caching allocators, from its text to its effect."""

import pytest

from npudbg._core.allocator import Budget
from npudbg.errors import NpudbgError
from npudbg.settings.policies import parse_policy

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def allocator(text, capacity=8 * GIB):
    return parse_policy(text).build(Budget(capacity, 1 << 40, 1 << 39))


@pytest.mark.parametrize(
    ("text", "request_bytes", "reserved_bytes"),
    [
        ("caching", 3 * MIB, 20 * MIB),
        ("caching,large_segment_size_mb=64", 3 * MIB, 64 * MIB),
        ("caching,large_segment_size_mb=64", 11 * MIB, 12 * MIB),
        ("caching,page_size=1g", 3 * MIB, GIB),
        ("caching,page_size=1g", 100, 2 * MIB),
        ("expandable,segment_size_mb=40", 3 * MIB, 40 * MIB),
        ("expandable,segment_size_mb=40,large_segment_size_mb=12", 3 * MIB, 12 * MIB),
        ("expandable,page_size:1g", 3 * MIB, GIB),
    ],
)
def test_the_size_of_a_new_segment(text, request_bytes, reserved_bytes):
    made = allocator(text)
    made.allocate(request_bytes)
    assert made.reserved_bytes == reserved_bytes


@pytest.mark.parametrize(
    ("divisions", "request_bytes", "block_bytes"),
    [
        ("4", 1200, 1536),  # It is not above 512 × 4, so it rounds as usual.
        ("4", 9000, 10 * KIB),
        ("4", 10 * KIB - 32, 10 * KIB),
        ("4", 10 * KIB, 12 * KIB),
        ("1", 9000, 16 * KIB),
        ("0", 9000, 9216),
        ("[64:8,256:2,>:4]", 9000, 9 * KIB),
        ("[64:8,256:2,>:4]", 84 * MIB, 88 * MIB),
        ("[64:8,256:2,>:4]", 130 * MIB, 130 * MIB + 512),
        ("[64:8,256:2,>:4]", 300 * MIB, 384 * MIB),
        ("[64:8,256:2,>:4]", 600 * MIB, 640 * MIB),
    ],
)
def test_rounding_to_steps_between_powers_of_two(divisions, request_bytes, block_bytes):
    assert allocator(f"caching,roundup_power2_divisions:{divisions}").allocate(request_bytes)[1] == block_bytes


@pytest.mark.parametrize(("option", "is_reused"), [("", False), (",max_non_split_rounding_mb=64", True)])
def test_the_slack_of_a_request_that_is_not_split(option, is_reused):
    made = allocator(f"caching,max_split_size_mb=32{option}")
    address = made.allocate(99 * MIB)[0]
    made.release(address)
    assert (made.allocate(50 * MIB)[0] == address) == is_reused


@pytest.mark.parametrize("name", ["caching", "expandable"])
@pytest.mark.parametrize("throws", [False, True])
def test_over_the_limit_the_cache_is_emptied_unless_it_must_throw(name, throws):
    made = allocator(f"{name},memory_fraction=0.5,throw_on_npumalloc_oom={throws}", 200 * MIB)
    made.release(made.allocate(59 * MIB, 1)[0])
    assert (made.allocate(59 * MIB, 2) is None) == throws


@pytest.mark.parametrize(("kib", "offset"), [(16, 2 * MIB + 16 * KIB), (4, 2 * MIB + 4 * KIB), (0, 2 * MIB + 512)])
def test_the_alignment_of_large_expandable_blocks(kib, offset):
    made = allocator(f"expandable,base_addr_aligned_kb={kib}")
    first, second = (made.allocate(2 * MIB)[0] for _ in range(2))
    assert second - first == offset


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("caching,roundup_power2_divisions=3", "a power of two"),
        ("caching,roundup_power2_divisions=[100:2]", "a power of two"),
        ("caching,roundup_power2_divisions=[]", "a power of two"),
        ("caching,page_size=2m", "must be 1g"),
        ("caching,throw_on_npumalloc_oom=1", "True or False"),
        ("caching,large_segment_size_mb=10", "from 11"),
        ("caching,large_segment_size_mb=64,max_split_size_mb=32", "not be above"),
        ("expandable,base_addr_aligned_kb=17", "from 0 to 16"),
        ("tiered,page_size=1g", "has no option"),
    ],
)
def test_a_bad_option_is_refused(text, complaint):
    with pytest.raises(NpudbgError, match=complaint):
        parse_policy(text)
