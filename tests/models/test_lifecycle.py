import json
import threading
import time

import numpy as np
import pytest
from onnx_models import Net, cnn, transformer, truth
from support import npudbg, ok, sql

from npudbg.models import graph
from npudbg.models.compiler import model_from
from npudbg.models.settings import Settings
from npudbg.runtime import Model, NpuError, Server

RNG = np.random.default_rng(0)


def compiled(source, **settings):
    model, path = model_from(source.read_bytes(), source.name, None, Settings(**settings)), source.with_suffix(".om")
    path.write_bytes(b"".join(graph.encode(model.graph, model.block)))
    return str(path)


def dataset(card, *arrays):
    handle, pointers = card.acl.mdl.create_dataset(), list(map(card.upload, arrays))
    for pointer, array in zip(pointers, arrays, strict=True):
        ok(card.acl.mdl.add_dataset_buffer(handle, card.acl.create_data_buffer(pointer, array.nbytes)))
    return handle, pointers


def load(card, path):
    model, desc = ok(card.acl.mdl.load_from_file(str(path))), card.acl.mdl.create_desc()
    ok(card.acl.mdl.get_desc(desc, model))
    return model, desc


def errors(trace):
    return sql(trace, "SELECT kind, message FROM findings WHERE severity = 'error'")


def replays(trace):
    result = json.loads(npudbg("replay", "--json", trace).stdout)
    return result["identical"] and not result["outputs_not_compared"]


@pytest.mark.parametrize("kind", ["batch", "image", "dims"])
def test_gears_resize_at_run_time(card, tmp_path, kind):
    mdl, source = card.acl.mdl, cnn(tmp_path / "m.onnx", ("n", 3, "h", "w"))
    shape, option, gears = {
        "batch": ("-1,3,8,8", {"dynamic_batch_size": "1,4"}, [(1, 3, 8, 8), (4, 3, 8, 8)]),
        "image": ("2,3,-1,-1", {"dynamic_image_size": "8,6;12,12"}, [(2, 3, 8, 6), (2, 3, 12, 12)]),
        "dims": ("-1,3,-1,8", {"dynamic_dims": "1,4;3,10"}, [(1, 3, 4, 8), (3, 3, 10, 8)]),
    }[kind]
    model, desc = load(card, compiled(source, input_shape=f"x:{shape}", **option))
    index = ok(mdl.get_input_index_by_name(desc, "ascend_mbatch_shape_data"))
    assert mdl.get_input_size_by_index(desc, 0) == 4 * np.prod(gears[1])
    assert mdl.get_num_inputs(desc) == 2
    listed, choose = {
        "batch": (ok(mdl.get_dynamic_batch(desc))["batch"], lambda d, s: mdl.set_dynamic_batch_size(model, d, 1, s[0])),
        "image": (ok(mdl.get_dynamic_hw(desc, -1))["hw"], lambda d, s: mdl.set_dynamic_hw_size(model, d, 1, *s[2:])),
        "dims": (
            ok(mdl.get_input_dynamic_dims(desc, -1, ok(mdl.get_input_dynamic_gear_count(desc, -1)))),
            lambda d, s: mdl.set_input_dynamic_dims(model, d, 1, {"dimCount": 4, "dims": list(s)}),
        ),
    }[kind]
    assert len(listed) == 2
    for gear in gears:
        x = RNG.standard_normal(gear, np.float32)
        inputs, _ = dataset(card, x, np.zeros(mdl.get_input_size_by_index(desc, index), np.uint8))
        outputs, (target,) = dataset(card, np.zeros(mdl.get_output_size_by_index(desc, 0), np.uint8))
        assert choose(inputs, (7, 3, 7, 7)) in (145013, 145000)
        assert choose(inputs, gear) == 0
        assert ok(mdl.get_cur_output_dims(desc, 0))["dims"] == [gear[0], 10]
        ok(mdl.execute(model, inputs, outputs))
        np.testing.assert_allclose(card.download(target, (gear[0], 10), np.float32), truth(source, x=x)[0], atol=1e-5)
    assert errors(card.finish()) == []


def test_open_shapes_and_a_buffer_that_is_too_small(card, tmp_path):
    mdl, source = card.acl.mdl, transformer(tmp_path / "t.onnx")
    model, desc = load(card, source)
    assert ok(mdl.get_input_dims(desc, 0)) == {"name": "ids", "dimCount": 2, "dims": [-1, -1]}
    assert mdl.get_input_index_by_name(desc, "ascend_mbatch_shape_data")[1] != 0
    ids = RNG.integers(0, 50, (2, 5))
    (inputs, _), (outputs, (target,)) = dataset(card, ids), dataset(card, np.zeros((2, 5, 16), np.float32))
    assert mdl.execute(model, inputs, outputs) == 100017
    ok(mdl.set_dataset_tensor_desc(inputs, card.acl.create_tensor_desc(9, [2, 5], 2), 0))
    ok(mdl.execute(model, inputs, outputs))
    assert card.acl.get_tensor_desc_size(mdl.get_dataset_tensor_desc(outputs, 0)) == 640
    np.testing.assert_allclose(card.download(target, (2, 5, 16), np.float32), truth(source, ids=ids)[0], atol=1e-5)
    assert mdl.execute(model, inputs, dataset(card, np.zeros(80, np.float32))[0]) == 100018
    [(kind, message)] = errors(card.finish())
    assert kind == "out-of-bounds"
    assert "float32[2, 5, 16], which needs 640 bytes, but its buffer holds 320 (al" in message


def test_a_fault_on_a_side_stream_gives_507011_once_and_names_its_node(card, tmp_path):
    net = Net(ids=("int64", (2,)))
    main = net.Cast("ids", to=1)
    net.save(tmp_path / "m.onnx", net.Add(main, net.Gather(net.random(4), "ids", name="lookup")))
    mdl, (model, _), stream, seen = card.acl.mdl, load(card, tmp_path / "m.onnx"), card.stream(), []

    def on_exception(info):
        ids = (getattr(card.rt, f"get_{what}_id_from_exception_info")(info) for what in ("device", "stream", "task"))
        seen.append(ok(mdl.create_and_get_op_desc(*ids, 256)))

    card.rt.set_exception_info_callback(on_exception)
    outputs, _ = dataset(card, np.zeros(2, np.float32))
    ok(mdl.execute_async(model, dataset(card, np.array([1, 9]))[0], outputs, stream))
    assert (card.rt.synchronize_stream(stream), card.rt.synchronize_device()) == (507011, 0)
    assert seen[0][::2] == ("lookup", 2, 1)
    assert card.acl.get_tensor_desc_type(card.acl.get_tensor_desc_by_index(seen[0][1], 1)) == 9
    ok(mdl.execute(model, dataset(card, np.array([1, 2]))[0], outputs))
    trace = card.finish()
    [dump] = json.loads(npudbg("dump", "--json", trace, status=None).stdout)["dumps"]
    assert (dump["code"], dump["node"], dump["core_code"]) == (507011, "lookup", 507035)
    assert dump["report_stack"]
    assert sql(trace, "SELECT status FROM tasks WHERE op_type = 'Add'") == [("dropped",), ("ok",)]
    assert replays(trace)


def test_memory_belongs_to_the_loader_or_to_the_caller(card, tmp_path):
    mdl, path = card.acl.mdl, compiled(cnn(tmp_path / "m.onnx"))
    work, weight = ok(mdl.query_size(path))
    rooms = [ok(card.rt.malloc(work, 0)), work, ok(card.rt.malloc(weight, 0)), weight]
    assert mdl.load_from_file_with_mem(path, *rooms[:3], weight - 1)[1] == 145000
    data = (tmp_path / "m.om").read_bytes()
    borrowed = ok(mdl.load_from_mem_with_mem(card.acl.util.bytes_to_ptr(data), len(data), *rooms))
    first, x = load(card, path)[0], RNG.standard_normal((1, 3, 16, 16), np.float32)
    (inputs, _), (outputs, (target,)) = dataset(card, x), dataset(card, np.zeros(10, np.float32))
    ok(mdl.execute(borrowed, inputs, outputs))
    np.testing.assert_allclose(
        card.download(target, (1, 10), np.float32), truth(tmp_path / "m.onnx", x=x)[0], atol=1e-5
    )
    context = ok(card.rt.create_context(0))
    second = load(card, path)[0]
    assert mdl.execute(first, inputs, outputs) == 107003
    ok(card.rt.destroy_context(context))
    assert (mdl.unload(second), mdl.unload(first), mdl.unload(first)) == (0, 0, 145003)
    weights = sql(card.finish(), "SELECT context, address, free_ns NOT NULL FROM allocations WHERE purpose = 'weight'")
    assert [row[::2] for row in weights] == [(1, 1), (2, 1)]
    assert weights[0][1] != weights[1][1]


@pytest.mark.parametrize("seed", [0, 3])
def test_unloading_drains_other_threads_and_leaks_nothing(boot, tmp_path, seed):
    card, source = boot(seed=seed), cnn(tmp_path / "m.onnx")
    mdl, (model, _), context, results = card.acl.mdl, load(card, source), ok(card.rt.get_context()), []

    def work(asynchronous):
        ok(card.rt.set_context(context))
        x, stream, runs = RNG.standard_normal((1, 3, 16, 16), np.float32), card.stream(), 0
        (inputs, given), (outputs, (target,)) = dataset(card, x), dataset(card, np.zeros(10, np.float32))
        run = (lambda *all_: mdl.execute_async(*all_, stream)) if asynchronous else mdl.execute
        while (ret := run(model, inputs, outputs)) == 0:
            runs += 1
            time.sleep(40e-6)
        ok(card.rt.destroy_stream(stream))
        error = np.abs(card.download(target, (1, 10), np.float32) - truth(source, x=x)[0]).max()
        results.append((ret, runs > 0, error < 1e-5, card.rt.free(target), card.rt.free(*given)))

    threads = [threading.Thread(target=work, args=(n % 2,)) for n in range(4)]
    for thread in threads:
        thread.start()
    time.sleep(0.0005)
    ok(mdl.unload(model))
    for thread in threads:
        thread.join()
    assert results == [(145003, True, True, 0, 0)] * 4
    trace = card.finish()
    assert sql(trace, "SELECT kind, message FROM findings") == []
    assert sql(trace, "SELECT count(*) FROM allocations WHERE free_ns IS NULL") == [(0,)]
    assert sql(trace, "SELECT count(*) FROM streams WHERE destroyed_ns IS NULL") == [(1,)]
    assert replays(trace)


@pytest.mark.parametrize(
    "settings", [{}, {"input_shape": "ids:-1,5", "dynamic_batch_size": "1,2"}, {"input_shape": "ids:3,5"}]
)
def test_a_server_batches_and_a_bad_sample_fails_alone(card, tmp_path, settings):
    source, samples = transformer(tmp_path / "t.onnx"), RNG.integers(0, 50, (11, 5))
    samples[[2, 7], 1] = 99
    with Model(compiled(source, **settings)) as model, Server(max_batch=5, window=0.001) as server:
        requests = [server.submit(model, sample) for sample in samples]
        misshapen = server.submit(model, samples)
        for sample, request in zip(samples, requests, strict=True):
            if 99 in sample:
                with pytest.raises(NpuError, match=r"= 99.*'embed'"):
                    request.result()
            else:
                np.testing.assert_allclose(request.result()[0], truth(source, ids=sample[None])[0][0], atol=1e-5)
        with pytest.raises(NpuError, match="no batch axis"):
            misshapen.result()
    trace = card.finish()
    assert sql(trace, "SELECT batch_size FROM requests") == [(5,)] * 10 + [(1,), (None,)]
    assert sql(trace, "SELECT r.id, node FROM requests r JOIN tasks t ON t.id = task_id") == [
        (3, "embed"),
        (8, "embed"),
    ]
    assert sql(trace, "SELECT batched_ns - queued_ns >= 1e6 FROM requests WHERE id IN (1, 11)") == [(0,), (1,)]
    assert sql(trace, "SELECT count(*) FROM allocations WHERE free_ns IS NULL") == [(0,)]
    latencies = sorted(row[0] for row in sql(trace, "SELECT latency_ns FROM requests WHERE status = 'ok'"))
    served = json.loads(npudbg("report", "--json", trace).stdout)["serving"]
    assert (served["requests"], served["failed"], served["p50_ns"], served["p99_ns"]) == (12, 3, *latencies[4::4])


def test_a_server_gives_each_priority_its_stream(card, tmp_path):
    net = Net(x=("float32", ("n", 64, 1024)))
    net.save(tmp_path / "m.onnx", net.MatMul(net.MatMul(net.MatMul("x", w := net.random(1024, 1024)), w), w))
    with Model(tmp_path / "m.onnx") as model, Server(max_batch=4) as server:
        for priority in [6] * 4 + [0] * 4:
            server.submit(model, np.ones((64, 1024), np.float32), priority=priority)
    join = "requests r JOIN executions USING (call_id) JOIN streams s USING (stream)"
    assert set(sql(card.finish(), f"SELECT r.priority, s.priority FROM {join}")) == {(6, 6), (0, 0)}
