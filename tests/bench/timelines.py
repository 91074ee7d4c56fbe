"""Writes a trace_view.json on one line, with string timestamps: `timelines.py FILE EVENTS mixed|tasks`."""

import sys

TASK = (
    '{{"name": "aclnnMatmul_MatMulCommon_MatMulV{kind}", "pid": 8, "tid": {stream}, "ts": "{ts}.464", "dur": 6.68, '
    '"args": {{"Model Id": 4294967295, "Task Type": "AI_CORE", "Physic Stream Id": {stream}, "Task Id": {task}, '
    '"Batch Id": 0, "Subtask Id": 4294967295, "connection_id": {n}}}, "ph": "X"}}'
)
AROUND = [
    '{{"ph": "X", "name": "aten::op{kind}", "pid": 5, "tid": 5, "ts": "{host}.140", "dur": 5.5, "cat": "cpu_op", '
    '"args": {{"Sequence number": {n}, "Fwd thread id": 0, "Call stack": "/a/model.py({kind}): forward"}}}}',
    '{{"name": "Node@launch", "pid": 6, "tid": 7, "ts": "{host}.260", "dur": 1.31, "args": {{"Thread Id": 7, '
    '"Mode": "launch", "level": "node", "id": "0", "item_id": "MatMul", "connection_id": {n}}}, "ph": "X"}}',
    '{{"ph": "s", "bp": "e", "name": "torch_to_npu", "id": {ts}464, "pid": 5, "tid": 5, "ts": "{host}.140", '
    '"cat": "async_npu"}}',
    '{{"ph": "f", "bp": "e", "name": "torch_to_npu", "id": {ts}464, "pid": 8, "tid": {stream}, "ts": "{ts}.464", '
    '"cat": "async_npu"}}',
]
NAME = '{{"name": "process_name", "pid": {}, "tid": 0, "args": {{"name": "{}"}}, "ph": "M"}}'

parts = [TASK, *AROUND] if sys.argv[3] == "mixed" else [TASK]
with open(sys.argv[1], "w") as file:
    file.write("[")
    for part in parts:  # One kind after another, as the profiler writes them.
        for n in range(int(sys.argv[2]) // len(parts)):
            ts = 1736408883000000 + 10 * n
            file.write(part.format(n=n, ts=ts, host=ts - 30, kind=n % 50, stream=n % 4, task=n % 65536) + ", ")
    file.write(", ".join(map(NAME.format, (5, 6, 8), ("Python", "CANN", "Ascend Hardware"))) + "]")
