import mmap

import numpy as np
import pytest

from npudbg._core.memory import PAGE_BYTES, SparseMemory, host_accessible


def test_a_page_stays_mapped_until_its_last_user_goes():
    memory = SparseMemory(1 << 40, 64 << 30)
    base = memory.base
    memory.map(base + 10, 2 * PAGE_BYTES)
    memory.map(base + 2 * PAGE_BYTES + 64, 64)
    assert memory.first_unmapped(base, 4 * PAGE_BYTES) == base + 3 * PAGE_BYTES
    assert memory.unmap(base + 10, 2 * PAGE_BYTES) and memory.first_unmapped(base, 1) == base
    assert memory.first_unmapped(base + 2 * PAGE_BYTES, 8) is None
    assert memory.first_unmapped(base - 1, 8) == base - 1
    with pytest.raises(IndexError):
        memory.map(base + (64 << 30) - 1, 2)


def test_fill_with_zeros_keeps_the_bytes_around_it():
    memory = SparseMemory(0, 4 * PAGE_BYTES)
    view = np.frombuffer(memory.view(0, memory.size), np.uint8)
    memory.fill(0, view.size, 7)
    memory.fill(5, 3 * PAGE_BYTES, 0)
    assert view[:5].tolist() == [7] * 5 and not view[5 : 5 + 3 * PAGE_BYTES].any() and view[5 + 3 * PAGE_BYTES] == 7


def test_host_addresses_are_probed_without_a_crash():
    read_only = mmap.mmap(-1, 1 << 22, prot=mmap.PROT_READ)
    address, array = np.frombuffer(read_only, np.uint8).ctypes.data, np.arange(1 << 20)
    assert host_accessible(address, 1 << 22, False) and not host_accessible(address, 1, True)
    assert host_accessible(array.ctypes.data, array.nbytes, True) and (array == np.arange(1 << 20)).all()
    assert not any(host_accessible(bad, 16, False) for bad in (0, 8, 1 << 63, (1 << 64) - 4))
