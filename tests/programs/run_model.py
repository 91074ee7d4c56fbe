"""A plain pyACL program: run_model.py MODEL INPUTS.npz OUTPUTS.npz [REPEATS]. It prints each inference's CPU time."""

import sys
import time

import acl
import numpy as np

TYPES = {0: np.float32, 1: np.float16, 3: np.int32, 9: np.int64}


def check(result):
    *values, ret = result if isinstance(result, tuple) else (None, result)
    assert ret == 0, acl.get_recent_err_msg()
    return values[0]


def dataset(sizes):
    handle, pointers = acl.mdl.create_dataset(), [check(acl.rt.malloc(size, 0)) for size in sizes]
    for pointer, size in zip(pointers, sizes, strict=True):
        check(acl.mdl.add_dataset_buffer(handle, acl.create_data_buffer(pointer, size)))
    return handle, pointers


check(acl.init())
check(acl.rt.set_device(0))
model, desc, given = check(acl.mdl.load_from_file(sys.argv[1])), acl.mdl.create_desc(), np.load(sys.argv[2])
check(acl.mdl.get_desc(desc, model))
feeds = [given[acl.mdl.get_input_name_by_index(desc, i)].tobytes() for i in range(acl.mdl.get_num_inputs(desc))]
sizes = [acl.mdl.get_output_size_by_index(desc, i) for i in range(acl.mdl.get_num_outputs(desc))]
(inputs, sources), (outputs, targets) = dataset(list(map(len, feeds))), dataset(sizes)

for _ in range(int(sys.argv[4]) if sys.argv[4:] else 1):
    start, results = time.process_time(), []
    for pointer, data in zip(sources, feeds, strict=True):
        check(acl.rt.memcpy(pointer, len(data), acl.util.bytes_to_ptr(data), len(data), 1))
    check(acl.mdl.execute(model, inputs, outputs))
    for index, (pointer, size) in enumerate(zip(targets, sizes, strict=True)):
        data, dims = bytes(size), check(acl.mdl.get_cur_output_dims(desc, index))["dims"]
        check(acl.rt.memcpy(acl.util.bytes_to_ptr(data), size, pointer, size, 2))
        results.append(np.frombuffer(data, TYPES[acl.mdl.get_output_data_type(desc, index)]).reshape(dims))
    print(time.process_time() - start)

np.savez(sys.argv[3], *results)
for pointer in sources + targets:
    check(acl.rt.free(pointer))
check(acl.mdl.unload(model))
check(acl.rt.reset_device(0))
check(acl.finalize())
