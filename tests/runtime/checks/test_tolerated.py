"""Mistakes that a card tolerates succeed, with a finding."""

import numpy as np
import pytest
from support import H2D, ok, sql

from npudbg.replay.replaying import replay
from npudbg.trace.reader import Trace


def findings(path):
    return sql(path, "SELECT kind, severity FROM findings WHERE kind != 'leak'")


@pytest.mark.parametrize("source", ["bytes", "array", "pinned"])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_upload_may_read_past_its_host_buffer(card, source, is_async):
    rt = card.rt
    small = np.full(3000, 7, np.uint8)
    data = small.tobytes()
    pointer = card.acl.util.bytes_to_ptr(data) if source == "bytes" else small.ctypes.data
    if source == "pinned":
        pointer = ok(rt.malloc_host(small.size))
        ok(rt.memcpy(pointer, small.size, small.ctypes.data, small.size, 0))
    size_bytes = 1 << 20
    target = card.upload(np.ones(size_bytes, np.uint8))
    arguments = target, size_bytes, pointer, size_bytes, H2D
    assert (rt.memcpy_async(*arguments, 0) if is_async else rt.memcpy(*arguments)) == 0
    ok(rt.synchronize_stream(0))
    expected = np.pad(small, (0, size_bytes - small.size))
    np.testing.assert_array_equal(card.download(target, size_bytes, np.uint8), expected)
    path = card.finish()
    assert findings(path) == [("out-of-bounds", "error")]
    with Trace(path) as trace:
        assert replay(trace)["identical"]


def test_rt_free_takes_dvpp_memory(card):
    pointer = ok(card.acl.media.dvpp_malloc(4096))
    assert card.rt.free(pointer) == 0
    assert ok(card.acl.media.dvpp_malloc(4096)) == pointer
    assert findings(card.finish()) == [("bad-free", "warning")]
