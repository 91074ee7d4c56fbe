"""The guard on pinned memory finds the program's early loads and stores, and never makes a correct call fail."""

import ctypes
import functools
import os
import threading

import numpy as np
import pytest
from support import D2H, H2D, ok, sql

HALF = 1000
"""Two halves of this size share a page."""
TEXT = bytes(range(250)) * 4


def view_of(pointer, size_bytes):
    return np.frombuffer((ctypes.c_uint8 * size_bytes).from_address(pointer), np.uint8)


def kinds(card):
    return [kind for (kind,) in sql(card.finish(), "SELECT kind FROM findings WHERE kind != 'leak'")]


def start_copy(card, pinned, size_bytes, kind):
    """Queue a copy of the buffer's first bytes, behind work that keeps it waiting. Return the stream."""
    stream = card.stream()
    on_device = card.upload(np.ones(size_bytes, np.uint8))
    card.slow(stream)
    target, source = (on_device, pinned) if kind == H2D else (pinned, on_device)
    ok(card.rt.memcpy_async(target, size_bytes, source, size_bytes, kind, stream))
    return stream


def with_libc(descriptor, view):
    return ctypes.CDLL(None).read(descriptor, ctypes.c_void_p(view.ctypes.data), view.size)


def with_a_partial(descriptor, view):
    return functools.partial(os.preadv, descriptor, [view], 0)()


def with_a_file(descriptor, view):
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        return file.readinto(view)


@pytest.mark.parametrize("kind", [H2D, D2H])
@pytest.mark.parametrize("read", [with_libc, with_a_partial, with_a_file])
def test_a_read_into_the_other_half_of_a_page_works(card, tmp_path, read, kind):
    (tmp_path / "data").write_bytes(TEXT)
    pinned = ok(card.rt.malloc_host(2 * HALF))
    spare = view_of(pinned, 2 * HALF)[HALF:]
    with (tmp_path / "data").open("rb") as file:
        stream = start_copy(card, pinned, HALF, kind)
        assert read(file.fileno(), spare) == HALF
    ok(card.rt.synchronize_stream(stream))
    assert spare.tobytes() == TEXT
    assert kinds(card) == []


def test_a_thread_that_knows_the_copy_to_be_over_can_read_while_another_does_not_know(card):
    pinned = ok(card.rt.malloc_host(8192))
    context = ok(card.rt.get_context())
    stream = start_copy(card, pinned, 8192, H2D)
    reader, writer = os.pipe()
    counts = []

    def refill():
        ok(card.rt.set_context(context))
        ok(card.rt.synchronize_stream(stream))
        counts.append(with_libc(reader, view_of(pinned, HALF)))

    thread = threading.Thread(target=refill)
    thread.start()
    thread.join(0.001)  # It comes back once the other thread, blocked in its read, has lost its turn.
    card.stream()
    os.write(writer, TEXT)
    thread.join()
    assert counts == [HALF]
    assert kinds(card) == []


@pytest.mark.parametrize("size_bytes", [HALF, 4 * HALF, 16384])
@pytest.mark.parametrize("kind", [H2D, D2H])
def test_an_early_access_is_found_with_its_line_whatever_part_of_a_page_is_in_use(card, size_bytes, kind):
    pinned = ok(card.rt.malloc_host(4 * HALF if size_bytes == HALF else size_bytes))
    view = view_of(pinned, size_bytes)
    stream = start_copy(card, pinned, size_bytes, kind)
    if kind == H2D:
        view[:] = np.arange(size_bytes)
    else:
        view.max()
    ok(card.rt.synchronize_stream(stream))
    ((found, message),) = sql(card.finish(), "SELECT kind, message FROM findings WHERE kind != 'leak'")
    assert found == "host-race"
    assert "is not known" not in message
