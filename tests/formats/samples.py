"""Small files in the formats of real cards, written from their descriptions."""

import json
import pickle

import numpy as np

START_NS = 1736408883704643212
SUMMARY = (
    "Device_id,Task ID,Stream ID,Op Name,OP Type,Task Type,Task Start Time(us),Task Duration(us),Block Dim,"
    "Input Shapes,Input Data Types,Input Formats,aic_mac_ratio\n"
    '0,7,2,矩阵乘,MatMulV2,AI_CORE,1736408883704643.212\t,1053.741,20,"""32,64;64,8""",DT_BF16;DT_BF16,ND;ND,0.25\n'
    '0,8,2,=cmd|x,Add,AI_VECTOR_CORE,1736408883705801.156\t,6.5405,8,"""8;""",FLOAT;FLOAT,ND;ND,0.0\n'
    "0,N/A,N/A,hcom_allReduce__1,hcom_allReduce_,HCCL,1736408883706000.001\t,90.5,0,N/A,N/A,N/A,N/A\n"
)
LOG = """\
[ERROR] RUNTIME(41,python3):2025-05-08-09:56:18.522.534 [a.cc:1]41 Print:The error from device(chipId:3, dieId:0), \
serial number is 1, there is an aivec error exception, core id is 5, error code = 0x800000, dump info: pc start: 0x10,
[ERROR] RUNTIME(41,python3):2025-05-08-09:56:18.522.600 [a.cc:2]41 Print:Aicore kernel execute failed, device_id=1, \
stream_id=2, report_stream_id=9, task_id=6, flip_num=0, fault kernel_name=Gather/a-b, program id=0
[ERROR] ASCENDCL(41,python3):2025-05-08-09:56:18.522.700 [a.cc:3]41 Sync:failed, runtime result = 507035
"""


def events(count=3):
    found = []
    for number in range(count):
        start = START_NS + number * 10_000
        host = {"pid": 5, "tid": 9, "ts": f"{start // 1000 - 5}.212"}
        device = {"pid": 8, "tid": 2, "ts": f"{start // 1000}.212"}
        stack = {"Call stack": "/a/model.py(4): forward;\r\n/a/main.py(9): <module>"}
        found += [
            {"ph": "X", "name": "aten::mm", "cat": "cpu_op", "dur": 2.5, "args": stack} | host,
            {"ph": "s", "cat": "async_npu", "id": start, "name": "torch_to_npu"} | host,
            {"ph": "f", "cat": "async_npu", "id": start, "name": "torch_to_npu"} | device,
            {"ph": "X", "name": 'mm "矩阵" ]}', "dur": 1.0005, "args": {"Task Type": "AI_CORE", "Task Id": number}}
            | device,
            {"ph": "C", "name": "HBM", "args": {"Read(MB/s)": 4.5 * number}} | device,
        ]
    names = {5: "Python", 8: "Ascend Hardware"}
    return found + [
        {"ph": "M", "name": "process_name", "pid": p, "tid": 0, "args": {"name": n}} for p, n in names.items()
    ]


def timeline(count=3):
    return json.dumps(events(count), ensure_ascii=False).encode()


def snapshot():
    """Return a snapshot in which 16 MiB are asked for, while 2 MiB in the middle of the 20 reserved are held."""
    mib = 1 << 20
    base = 1 << 40
    frames = [{"filename": "train.py", "line": 3, "name": "step"}]

    def event(action, offset, size):
        return {"action": action, "addr": base + offset, "size": size, "stream": 77, "frames": frames}

    sizes = [(9 * mib, "inactive"), (2 * mib, "active_pending_free"), (9 * mib, "inactive")]
    blocks = [{"size": size, "requested_size": size - 32, "state": state, "frames": frames} for size, state in sizes]
    history = [
        event("alloc", 9 * mib, 2 * mib - 32),
        event("free_requested", 0, 9 * mib - 32),
        event("free_completed", 0, 9 * mib - 32),
        {"action": "oom", "device_free": mib, "size": 16 * mib, "stream": 77, "frames": frames},
        event("free_requested", 9 * mib, 2 * mib - 32),
    ]
    segment = {"device": 1, "address": base, "total_size": 20 * mib, "stream": 77, "segment_pool_id": (0, 0)}
    return pickle.dumps({"segments": [segment | {"blocks": blocks}], "device_traces": [[], history]})


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number, value):
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def dump():
    ids = np.array([[1, 200], [3, 4]], np.int64)
    out = np.array([0.5, np.inf], np.float16)
    shapes = [_field(3, _field(1, b"".join(map(_varint, array.shape)))) for array in (ids, out)]
    header = _field(1, b"2.0") + _field(2, START_NS // 1000) + _field(3, _field(1, 2) + shapes[1] + _field(6, 4))
    header += _field(4, _field(1, 8) + _field(2, 2) + shapes[0] + _field(5, 32))
    return len(header).to_bytes(8, "little") + header + ids.tobytes() + out.tobytes()


def tensor_dump(array, format_number, time_ns):
    """Return an ordinary dump of a kernel's one output."""
    shape = _field(3, _field(1, b"".join(map(_varint, array.shape))))
    output = _field(1, {"float32": 1, "float16": 2}[array.dtype.name]) + _field(2, format_number) + shape
    header = _field(1, b"2.0") + _field(2, time_ns // 1000) + _field(3, output + _field(6, array.nbytes))
    return len(header).to_bytes(8, "little") + header + array.tobytes()
