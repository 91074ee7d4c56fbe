"""The rows that a run writes, and the table that each kind goes into. schema.sql explains their columns.

Where the reader hands out a row unchanged, its type is the one in rows.py.
"""

from typing import NamedTuple

from npudbg.trace import rows


class Output(NamedTuple):
    id: int
    process_id: int
    time_ns: int
    stream: str
    text: str


class Plan(NamedTuple):
    id: int
    kind: str
    name: str
    op_type: str | None
    attrs_json: str
    resource: str | None
    units: int
    base_ns: int
    workspace_bytes: int
    saturates: bool


class CardKernel(NamedTuple):
    plan_id: int
    name: str
    op_type: str
    core: str


class PlanCounter(NamedTuple):
    plan_id: int
    metric: str
    value: float
    per_cold_ns: float
    per_shared_ns: float
    over_ns: float


class PlanTraffic(NamedTuple):
    plan_id: int
    read_bytes: int
    written_bytes: int
    cold_bytes: int
    cold_ns: int


class Program(NamedTuple):
    plan_id: int
    blob_id: int | None


class ProgramLine(NamedTuple):
    line: int
    file: str
    plan_id: int


class ForeignPlan(NamedTuple):
    plan_id: int
    call_json: str | None


class Launch(NamedTuple):
    id: int
    plan_id: int
    signal_id: int | None


class Node(NamedTuple):
    launch_id: int
    name: str | None
    forward_stack_id: int | None


class Operand(NamedTuple):
    launch_id: int
    is_output: bool
    slot: int
    dtype: str
    shape_json: str
    format: str
    space: str
    address: int | None
    size_bytes: int
    pitch: int | None
    blob_id: int | None
    strides_json: str | None


class TaskDelay(NamedTuple):
    task_id: int
    cold_ns: int
    shared_ns: int


class TaskData(NamedTuple):
    task_id: int
    is_output: bool
    slot: int
    piece: int
    blob_id: int


class TaskInput(NamedTuple):
    task_id: int
    digest: int


class Request(NamedTuple):
    id: int
    model: str
    priority: int
    queued_ns: int
    batched_ns: int | None
    run_ns: int | None
    done_ns: int | None
    batch_size: int | None
    call_id: int | None
    error: str | None
    stack_id: int


class Blob(NamedTuple):
    id: int
    size_bytes: int
    data: bytes | memoryview


class Checkpoint(NamedTuple):
    time_ns: int
    task_id: int
    number: int


class CheckpointPage(NamedTuple):
    page: int
    checkpoint: int
    blob_id: int | None
    task_id: int | None


class Pool(NamedTuple):
    id: int
    device: int | None
    name: str
    process_id: int


class MemoryEvent(NamedTuple):
    id: int
    time_ns: int
    device: int | None
    pool_id: int
    action: int
    address: int | None
    size_bytes: int
    allocation_id: int | None
    stack_id: int
    allocated_bytes: int
    actual_bytes: int
    stream_key: int


class CallMessage(NamedTuple):
    call_id: int
    name_id: int


class FindingProcess(NamedTuple):
    finding_id: int
    process_id: int


class FindingSite(NamedTuple):
    finding_id: int
    position: int
    role: str
    stack_id: int | None
    text: str
    task_id: int | None
    thread_id: int | None
    time_ns: int | None


class Series(NamedTuple):
    id: int
    device: int
    name: str
    series: str


class Sample(NamedTuple):
    series_id: int
    time_ns: int
    value: float


class Transfer(NamedTuple):
    id: int
    task_id: int
    source: int
    target: int
    start_ns: int
    end_ns: int
    size_bytes: int


class Decision(NamedTuple):
    id: int
    time_ns: int
    task_id: int | None
    subject: str
    chosen: str
    reason: str


class Candidate(NamedTuple):
    decision_id: int
    position: int
    name: str
    costs_json: str


class Collective(NamedTuple):
    id: int
    device: int
    name: str
    op_type: str
    start_ns: int
    dur_ns: int
    step: str | None
    kind: str
    group: str
    transit_ns: int
    wait_ns: int
    idle_ns: int
    size_bytes: int


MANY = "*"
"""Stands before the name of a table in a record that holds several rows."""
DELETION = "-"
"""Stands before the name of a table in a record that deletes a row."""
TABLES: dict[type, str] = {
    Blob: "_blob",
    CallMessage: "_call_message",
    Candidate: "_candidate",
    CardKernel: "_card_kernel",
    Checkpoint: "_checkpoint",
    CheckpointPage: "_page",
    Collective: "_collective",
    Decision: "_decision",
    FindingProcess: "_finding_process",
    Output: "_output",
    FindingSite: "_finding_site",
    ForeignPlan: "_foreign",
    Launch: "_launch",
    MemoryEvent: "_memory_event",
    Node: "_node",
    Operand: "_operand",
    Plan: "_plan",
    PlanCounter: "_plan_counter",
    PlanTraffic: "_plan_traffic",
    Pool: "_pool",
    rows.Process: "_process",
    Program: "_program",
    ProgramLine: "_program_line",
    Request: "_request",
    Sample: "_sample",
    Series: "_series",
    TaskData: "_task_data",
    TaskDelay: "_task_delay",
    TaskInput: "_task_input",
    Transfer: "_transfer",
    rows.Allocation: "_allocation",
    rows.Error: "_error",
    rows.Execution: "_execution",
    rows.Finding: "_finding",
    rows.Signal: "_signal",
    rows.Span: "_span",
    rows.Stream: "_stream",
    rows.Thread: "_thread",
}
