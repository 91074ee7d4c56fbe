import ctypes
import json

import numpy as np
import pytest
from support import D2D, D2H, H2D, ok, sql

pytestmark = pytest.mark.filterwarnings("ignore:acl.util")


def test_arguments_are_parsed_as_pyacl_does(card):
    acl = card.acl
    for call in (lambda: acl.rt.malloc(1), lambda: acl.rt.malloc("1", 0), lambda: acl.rt.malloc(1.0, 0)):
        with pytest.raises(TypeError, match=r"acl\.rt\.malloc args parse failed"):
            call()
    for call in (lambda: acl.init(None), lambda: acl.create_tensor_desc(0, (1,), 2), lambda: acl.rt.free(ptr=1)):
        with pytest.raises(TypeError):
            call()
    assert acl.rt.get_device_count("ignored") == (1, 0)
    assert acl.rt.malloc(-1, 0) == (0, 207001)
    assert acl.rt.get_stream_attribute(0, 9) == ({}, 100000)
    assert acl.rt.get_mem_info(99) == (0, 0, 100000)
    assert "bytes_to_ptr" in dir(acl.util) and not any(name.isupper() for name in dir(acl))


def test_an_unsupported_call_fails_by_name(card):
    with pytest.raises(Exception, match=r"acl\.media\.dvpp_vpc_pyr_down_async is not supported"):
        card.acl.media.dvpp_vpc_pyr_down_async()
    assert not hasattr(card.acl.fv, "search")


def test_init_counts_references_and_reads_its_configuration(boot, tmp_path):
    acl = boot(set_device=False).acl
    assert (acl.rt.get_run_mode(), acl.get_soc_name()) == ((1, 0), "Ascend910B3")
    (tmp_path / "bad.json").write_text("{")
    (tmp_path / "other.json").write_text("{}")
    (tmp_path / "acl.json").write_text(json.dumps({"defaultDevice": {"default_device": "0"}}))
    assert [acl.init(name) for name in ("none.json", "bad.json", "acl.json", "")] == [100003, 100006, 0, 100002]
    assert acl.rt.get_device() == (0, 0)
    assert (acl.finalize_reference(), acl.finalize(), acl.finalize()) == ((1, 0), 0, 100037)
    assert (acl.init("other.json"), acl.init()) == (100000, 0)


def test_the_last_error_is_kept_until_it_is_read(card):
    assert card.acl.get_recent_err_msg() is None
    assert card.rt.set_device(5) == 107001
    assert [card.rt.peek_at_last_error(0), card.rt.get_last_error(0), card.rt.get_last_error(0)] == [107001, 107001, 0]
    assert "no device 5" in card.acl.get_recent_err_msg() and card.acl.get_recent_err_msg() is None


def test_descriptions_and_number_formats(card):
    acl = card.acl
    desc = acl.create_tensor_desc(1, [2, 3], 0)
    facts = [
        getattr(acl, f"get_tensor_desc_{fact}")(desc)
        for fact in ("size", "element_count", "num_dims", "type", "format")
    ]
    assert facts == [12, 6, 2, 1, 0]
    assert (acl.get_tensor_desc_dim_v2(desc, 1), acl.get_tensor_desc_dim_v2(desc, -1)) == ((3, 0), (0, 100000))
    assert (acl.set_tensor_desc_name(desc, "名"), acl.get_tensor_desc_name(desc)) == (None, "名")
    assert (acl.float_to_float16(1.0), acl.float16_to_float(0xC000), acl.data_type_size(27)) == (0x3C00, -2.0, 2)
    attr = acl.op.create_attr()
    assert acl.op.set_attr_data_type(attr, "dst_type", 1) == (attr, 0)


def test_host_pointers_are_real(card):
    util, data = card.acl.util, bytes(8)
    device = card.upload(np.arange(8, dtype=np.uint8))
    ok(card.rt.memcpy(util.bytes_to_ptr(data), 8, device, 8, D2H))
    assert list(data) == list(range(8))
    pinned = ok(card.rt.malloc_host(8))
    with pytest.warns(Warning, match="deprecated"):
        view = util.ptr_to_numpy(pinned, (2, 4), 2)
    view[:] = 7
    assert pinned % 64 == 0 and ctypes.string_at(pinned, 8) == util.ptr_to_bytes(pinned, 8) == b"\7" * 8
    with pytest.raises(ValueError):
        util.bytes_to_ptr(bytearray(1))
    pointer, dense = util.numpy_contiguous_to_ptr(np.arange(6).reshape(2, 3).T)
    assert util.ptr_to_bytes(pointer, 48) == dense.tobytes() and dense.flags.c_contiguous


def test_a_pointer_to_dropped_bytes_stays_safe(card):
    pointer = card.acl.util.bytes_to_ptr(np.full(1 << 20, 3, np.uint8).tobytes())
    assert card.acl.util.ptr_to_bytes(pointer + (1 << 19), 2) == b"\3\3"


def test_bad_pointers_are_errors(card):
    rt, util, device = card.rt, card.acl.util, ok(card.rt.malloc(64, 0))
    small, freed = bytes(8), ok(rt.malloc_host(64))
    ok(rt.free_host(freed))
    for host in (0xDEAD0, 1 << 63, util.bytes_to_ptr(small), freed):
        assert rt.memcpy(host, 64, device, 64, D2H) == 107000
        assert rt.memcpy(device, 64, host, 64, H2D) == (0 if host == util.bytes_to_ptr(small) else 107000)
        assert rt.memset(host, 64, 0, 64) == 107000
    array, backed = np.zeros(8, np.uint8), np.frombuffer(memoryview(bytearray(8)), np.uint8)
    assert {rt.memcpy(host, 64, device, 64, D2H) for host in (array.ctypes.data, util.numpy_to_ptr(backed))} == {107000}
    assert rt.memcpy(device + (1 << 30), 8, device, 8, D2D) == 507013
    assert [rt.free(0), rt.free(device + 8), rt.free(device), rt.free(device)] == [100000, 107000, 0, 107000]
    assert rt.free_host(freed) == rt.free_host(device) == 107000
    for pointer in (0xDEAD0, device):
        with pytest.raises(ValueError, match="ptr_to_bytes"):
            util.ptr_to_bytes(pointer, 8)


@pytest.mark.parametrize(("run_mode", "code"), [("host", 507035), ("device", 0)])
def test_host_operands_are_sound_only_on_a_board(boot, run_mode, code):
    card, x = boot(run_mode=run_mode), np.arange(4, dtype=np.float32)
    out = card.upload(np.zeros_like(x))
    ok(card.execute("Add", [card.describe(card.acl.util.numpy_to_ptr(x), x)] * 2, [card.describe(out, x)]))
    assert card.rt.synchronize_stream(0) == code
    if run_mode == "device":
        assert card.rt.get_run_mode() == (0, 0) and card.acl.util.ptr_to_bytes(out, 16) == (2 * x).tobytes()


def test_profiler_marks_and_ranges_become_spans(card):
    prof = card.acl.prof
    config, stamp = prof.create_config([0], 1, 0, 0x3), prof.create_stamp()
    assert [prof.start(config), prof.init("out"), prof.init("out"), prof.start(config), prof.start(config)] == [
        100043,
        0,
        100042,
        0,
        100042,
    ]
    ok(prof.set_stamp_trace_message(stamp, "推理", 2))
    ok(prof.push(stamp))
    number = ok(prof.range_start(stamp))
    ok(prof.mark_ex("here", 0))
    assert [prof.pop(), prof.pop(), prof.range_stop(number), prof.range_stop(number)] == [0, 100000, 0, 100000]
    assert [prof.stop(config), prof.stop(config), prof.finalize()] == [0, 100043, 0]
    rows = sql(card.finish(), "SELECT kind, name, end_ns > start_ns FROM spans WHERE name NOT LIKE 'profiling%'")
    assert rows == [("range", "推理", 1), ("range", "推理", 1), ("mark", "here", 0)]
