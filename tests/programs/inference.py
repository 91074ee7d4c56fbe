"""Two threads serve requests on a copy stream and a compute stream each. Only `acl` and NumPy."""

import sys
import threading

import acl
import numpy as np

ROWS, WIDTH = 64, 96
rng = np.random.default_rng(3)
weights = rng.standard_normal((WIDTH, WIDTH), np.float32)
requests = rng.standard_normal((2, 3, ROWS, WIDTH), np.float32)
answers = np.zeros_like(requests)


def ok(result):
    *value, ret = result if isinstance(result, tuple) else (None, result)
    assert ret == 0, acl.get_recent_err_msg()
    return value[0]


def tensor(like):
    pointer = ok(acl.rt.malloc(like.nbytes, 0))
    return pointer, acl.create_tensor_desc(0, list(like.shape), 2), acl.create_data_buffer(pointer, like.nbytes)


def run(op, inputs, out, stream):
    ok(acl.op.execute_v2(op, [t[1] for t in inputs], [t[2] for t in inputs], [out[1]], [out[2]], 0, stream))


def serve(number):
    ok(acl.rt.set_context(context))
    copying, computing, uploaded = ok(acl.rt.create_stream()), ok(acl.rt.create_stream()), ok(acl.rt.create_event())
    size, x, y = requests[0, 0].nbytes, tensor(requests[0, 0]), tensor(requests[0, 0])
    inbox, outbox = ok(acl.rt.malloc_host(size)), ok(acl.rt.malloc_host(size))
    for at, request in enumerate(requests[number]):
        ok(acl.rt.memcpy(inbox, size, acl.util.bytes_to_ptr(request.tobytes()), size, 0))
        ok(acl.rt.memcpy_async(x[0], size, inbox, size, 1, copying))
        ok(acl.rt.record_event(uploaded, copying))
        ok(acl.rt.stream_wait_event(computing, uploaded))
        run("MatMul", [x, w], y, computing)
        run("Relu", [y], y, computing)
        ok(acl.rt.memcpy_async(outbox, size, y[0], size, 2, computing))
        if "--no-sync" not in sys.argv:
            ok(acl.rt.synchronize_stream(computing))
        answers[number, at] = np.frombuffer(acl.util.ptr_to_bytes(outbox, size), np.float32).reshape(ROWS, WIDTH)


ok(acl.init())
ok(acl.rt.set_device(0))
context, w = ok(acl.rt.create_context(0)), tensor(weights)
ok(acl.rt.memcpy(w[0], weights.nbytes, acl.util.bytes_to_ptr(weights.tobytes()), weights.nbytes, 1))
workers = [threading.Thread(target=serve, args=(number,)) for number in range(2)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
print("matches NumPy" if np.allclose(answers, np.maximum(requests @ weights, 0), atol=1e-4) else "stale")
ok(acl.rt.destroy_context(context))
ok(acl.rt.reset_device(0))
ok(acl.finalize())
