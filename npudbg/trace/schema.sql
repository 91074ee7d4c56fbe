-- The private tables. They are narrow, and whatever repeats is stored once; views.sql widens them again.
-- A change here needs a step in migrations.py. A new column goes last, where ALTER TABLE puts it.
-- Times count from `origin_ns` in _meta, which is 0 unless the trace was imported.

CREATE TABLE _meta (key TEXT PRIMARY KEY, value);

-- See checksum.py. `changes` has the counts in the file's header for which the digest holds.
CREATE TABLE _checksum (id INTEGER PRIMARY KEY, changes INTEGER NOT NULL, digest BLOB NOT NULL);

-- Names of calls, with their class of cost, and messages.
CREATE TABLE _name (id INTEGER PRIMARY KEY, text TEXT NOT NULL, cost TEXT);

-- Bytes, stored once by content. `data` is zlib when it is shorter than `size_bytes`, else raw.
CREATE TABLE _blob (id INTEGER PRIMARY KEY, size_bytes INTEGER NOT NULL, data BLOB NOT NULL);

CREATE TABLE _source (file TEXT PRIMARY KEY, blob_id INTEGER NOT NULL);

-- `file` and `line` repeat the innermost frame.
CREATE TABLE _stack (id INTEGER PRIMARY KEY, file TEXT, line INTEGER);

CREATE TABLE _frame (
    stack_id INTEGER, depth INTEGER, file TEXT NOT NULL, line INTEGER NOT NULL, function TEXT NOT NULL,
    PRIMARY KEY (stack_id, depth)
) WITHOUT ROWID;
CREATE INDEX _frame_by_line ON _frame (line);

-- Every trace has the process 1.
CREATE TABLE _process (
    id INTEGER PRIMARY KEY, rank INTEGER, command TEXT, exit_code INTEGER, start_ns INTEGER, end_ns INTEGER, ending TEXT
);

CREATE TABLE _thread (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL, start_ns INTEGER NOT NULL, process_id INTEGER NOT NULL DEFAULT 1
);

-- One row per lifetime. A thread's synchronous copies run on a stream of their own, with no number.
CREATE TABLE _stream (
    id INTEGER PRIMARY KEY, device INTEGER, number INTEGER, context_id INTEGER, thread_id INTEGER,
    is_default INTEGER NOT NULL, priority INTEGER NOT NULL, stack_id INTEGER, created_ns INTEGER NOT NULL,
    destroyed_ns INTEGER, process_id INTEGER NOT NULL DEFAULT 1
);

-- Events and notifies.
CREATE TABLE _signal (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL, flavour TEXT NOT NULL, device INTEGER, context_id INTEGER,
    stack_id INTEGER, created_ns INTEGER NOT NULL, destroyed_ns INTEGER
);

-- What tasks do, apart from where. `attrs` is JSON.
CREATE TABLE _plan (
    id INTEGER PRIMARY KEY, kind TEXT NOT NULL, name TEXT NOT NULL, op_type TEXT, attrs TEXT NOT NULL,
    resource TEXT, units INTEGER NOT NULL, base_ns INTEGER NOT NULL, workspace_bytes INTEGER NOT NULL,
    saturates INTEGER NOT NULL
);

-- What a card's profile calls a simulated plan's kernel, where that is known.
CREATE TABLE _card_kernel (plan_id INTEGER PRIMARY KEY, name TEXT NOT NULL, op_type TEXT NOT NULL, core TEXT NOT NULL);

-- The columns after `metric` are those of chips.counters.Counter, and those of _plan_traffic of Traffic.
CREATE TABLE _plan_counter (
    plan_id INTEGER, metric TEXT, value NOT NULL, per_cold_ns NOT NULL, per_shared_ns NOT NULL, over_ns NOT NULL,
    PRIMARY KEY (plan_id, metric)
) WITHOUT ROWID;

CREATE TABLE _plan_traffic (
    plan_id INTEGER PRIMARY KEY, read_bytes INTEGER NOT NULL, written_bytes INTEGER NOT NULL,
    cold_bytes INTEGER NOT NULL, cold_ns INTEGER NOT NULL
);

-- The instructions of a tiled kernel: a kernels.tile.program.Program in MessagePack.
CREATE TABLE _program (plan_id INTEGER PRIMARY KEY, blob_id INTEGER NOT NULL);

CREATE TABLE _program_line (line INTEGER, file TEXT, plan_id INTEGER, PRIMARY KEY (line, file, plan_id)) WITHOUT ROWID;

-- Plans whose code is not in the trace. `call` is a kernels.pytorch.calls.Call in JSON, which PyTorch can run again.
-- Without one, the outputs are recorded as data.
CREATE TABLE _foreign (plan_id INTEGER PRIMARY KEY, call TEXT);

-- A plan on particular operands, or on an event or notify.
CREATE TABLE _launch (id INTEGER PRIMARY KEY, plan_id INTEGER NOT NULL, signal_id INTEGER);

-- The node or module that a launch belongs to, and for a backward operator the stack of its forward one.
CREATE TABLE _node (launch_id INTEGER PRIMARY KEY, name TEXT, forward_stack_id INTEGER);

-- `space` is device, pinned, pageable or constant; in imports, dump or unknown.
-- A pinned address is a logical one, and pageable
-- memory has none. `pitch` is the distance between the rows of a 2-D copy; `blob_id` holds a constant.
-- `strides` is a JSON array of bytes, for a view that is not laid out in order.
CREATE TABLE _operand (
    launch_id INTEGER, is_output INTEGER, slot INTEGER, dtype TEXT NOT NULL, shape TEXT NOT NULL,
    format TEXT NOT NULL, space TEXT NOT NULL, address INTEGER, size_bytes INTEGER NOT NULL, pitch INTEGER,
    blob_id INTEGER, strides TEXT,
    PRIMARY KEY (launch_id, is_output, slot)
) WITHOUT ROWID;

-- `status`: 0 ok, 1 failed, 2 dropped, NULL pending. `busy_ns` totals the stream's working time so far.
-- `position` counts the tasks before it in its stream.
-- `cause_id` is the task that set the flag which this one waited for, or freed the resource it queued for.
-- `digest` hashes the outputs. `magnitude` holds the bits of a double: the sum of their absolute values.
-- It is infinity where NaN or Inf first appears, and NaN where they came from an input.
-- Only imports have `hardware_id`, and `span_id`, the operator that launched it. Their ids follow the tasks' ends.
CREATE TABLE _task (
    id INTEGER PRIMARY KEY, stream_id INTEGER NOT NULL, launch_id INTEGER NOT NULL, call_id INTEGER,
    stack_id INTEGER, position INTEGER, submit_ns INTEGER, ready_ns INTEGER, start_ns INTEGER,
    end_ns INTEGER, busy_ns INTEGER, status INTEGER, cause_id INTEGER, digest INTEGER, magnitude INTEGER,
    hardware_id INTEGER, span_id INTEGER
);
CREATE INDEX _task_by_end ON _task (end_ns);
CREATE INDEX _task_by_stream ON _task (stream_id, end_ns);

-- What a task took beyond its plan's time: for inputs that were not in L2, and for sharing the bandwidth.
CREATE TABLE _task_delay (task_id INTEGER PRIMARY KEY, cold_ns INTEGER NOT NULL, shared_ns INTEGER NOT NULL);

-- Counters that differ between the runs of one plan.
CREATE TABLE _task_counter (
    task_id INTEGER, name_id INTEGER, value NOT NULL, PRIMARY KEY (task_id, name_id)
) WITHOUT ROWID;

-- The bytes of an operand that running the task again cannot give, such as an input from the host, in pieces.
CREATE TABLE _task_data (
    task_id INTEGER, is_output INTEGER, slot INTEGER, piece INTEGER, blob_id INTEGER NOT NULL,
    PRIMARY KEY (task_id, is_output, slot, piece)
) WITHOUT ROWID;

-- The numbers that a PyTorch task was given, such as a learning rate or a seed, as an array in MessagePack.
CREATE TABLE _task_numbers (task_id INTEGER PRIMARY KEY, numbers BLOB NOT NULL);

-- A hash of the inputs of a foreign plan's task. It tells a replay whether the recorded outputs still hold.
CREATE TABLE _task_input (task_id INTEGER PRIMARY KEY, digest INTEGER NOT NULL);

-- A run of a model or a captured graph. Its tasks are those of the call.
CREATE TABLE _execution (
    call_id INTEGER PRIMARY KEY, model TEXT NOT NULL, number INTEGER NOT NULL, stream_id INTEGER NOT NULL,
    start_ns INTEGER, end_ns INTEGER, failed_task_id INTEGER
);
CREATE INDEX _execution_by_stream ON _execution (stream_id, end_ns);

CREATE TABLE _request (
    id INTEGER PRIMARY KEY, model TEXT NOT NULL, priority INTEGER NOT NULL, queued_ns INTEGER NOT NULL,
    batched_ns INTEGER, run_ns INTEGER, done_ns INTEGER, batch_size INTEGER, call_id INTEGER, error TEXT,
    stack_id INTEGER
);

-- Device memory just after a task. A checkpoint has the 64 KiB pages that were written since the one before:
-- each as a blob, or as the upload or memset that covered it, or with neither as a hole.
CREATE TABLE _checkpoint (
    time_ns INTEGER, task_id INTEGER, number INTEGER NOT NULL, PRIMARY KEY (time_ns, task_id)
) WITHOUT ROWID;

CREATE TABLE _page (
    page INTEGER, checkpoint INTEGER, blob_id INTEGER, task_id INTEGER, PRIMARY KEY (page, checkpoint)
) WITHOUT ROWID;

-- What a call asked of the runtime. `arguments` is a JSON array.
CREATE TABLE _operation (id INTEGER PRIMARY KEY, name TEXT NOT NULL, arguments TEXT NOT NULL);

-- Ids follow the order in which calls took effect.
CREATE TABLE _call (
    id INTEGER PRIMARY KEY, thread_id INTEGER NOT NULL, name_id INTEGER NOT NULL, start_ns INTEGER NOT NULL,
    end_ns INTEGER, result INTEGER, stack_id INTEGER, operation_id INTEGER, repeats INTEGER NOT NULL
);
CREATE INDEX _call_by_thread ON _call (thread_id, start_ns);

CREATE TABLE _allocation (
    id INTEGER PRIMARY KEY, device INTEGER, pool TEXT NOT NULL, address INTEGER,
    size_bytes INTEGER NOT NULL, actual_bytes INTEGER NOT NULL, context_id INTEGER, purpose TEXT NOT NULL,
    alloc_ns INTEGER NOT NULL, alloc_stack_id INTEGER, free_ns INTEGER, free_stack_id INTEGER,
    alloc_call_id INTEGER, free_call_id INTEGER, stream INTEGER, name TEXT
);
CREATE INDEX _allocation_by_address ON _allocation (address, alloc_ns);

CREATE TABLE _pool (
    id INTEGER PRIMARY KEY, device INTEGER, name TEXT NOT NULL, process_id INTEGER NOT NULL DEFAULT 1
);

-- `action`: 0 alloc, 1 free, 2 reserve, 3 release, 4 oom, 5 defer. `allocated_bytes` is the device's total after
-- the event. `stream_key` tells apart the streams that a caching allocator keeps blocks for.
CREATE TABLE _memory_event (
    id INTEGER PRIMARY KEY, time_ns INTEGER NOT NULL, device INTEGER, pool_id INTEGER NOT NULL,
    action INTEGER NOT NULL, address INTEGER, size_bytes INTEGER NOT NULL, allocation_id INTEGER,
    stack_id INTEGER, allocated_bytes INTEGER NOT NULL, actual_bytes INTEGER NOT NULL, stream_key INTEGER NOT NULL
);
CREATE INDEX _memory_event_by_time ON _memory_event (device, time_ns);
CREATE INDEX _memory_event_oom ON _memory_event (time_ns) WHERE action = 4;

-- A device fault, a failed allocation, or with no time a fault that a log or a dump tells of. `details` is JSON.
-- `report_call_id` is the call that first returned the code to the program.
CREATE TABLE _error (
    id INTEGER PRIMARY KEY, time_ns INTEGER, code INTEGER, task_id INTEGER,
    message TEXT NOT NULL, details TEXT NOT NULL, report_call_id INTEGER, device INTEGER
);
CREATE INDEX _error_by_task ON _error (task_id);
CREATE INDEX _error_by_time ON _error (time_ns);

-- Why a call failed.
CREATE TABLE _call_message (call_id INTEGER PRIMARY KEY, name_id INTEGER NOT NULL);

-- `count` is 0 for a finding that a later one explained away.
CREATE TABLE _finding (
    id INTEGER PRIMARY KEY, kind TEXT NOT NULL, severity TEXT NOT NULL, summary TEXT NOT NULL, advice TEXT NOT NULL,
    time_ns INTEGER NOT NULL, stack_id INTEGER, count INTEGER NOT NULL
);

CREATE TABLE _finding_site (
    finding_id INTEGER, position INTEGER, role TEXT NOT NULL, stack_id INTEGER, text TEXT NOT NULL, task_id INTEGER,
    thread_id INTEGER, time_ns INTEGER,
    PRIMARY KEY (finding_id, position)
) WITHOUT ROWID;

-- The processes in which a finding has happened.
CREATE TABLE _finding_process (
    finding_id INTEGER, process_id INTEGER, PRIMARY KEY (finding_id, process_id)
) WITHOUT ROWID;

-- What the processes that joined a run printed.
CREATE TABLE _output (
    id INTEGER PRIMARY KEY, process_id INTEGER NOT NULL, time_ns INTEGER NOT NULL, stream TEXT NOT NULL,
    text TEXT NOT NULL
);
CREATE INDEX _output_by_process ON _output (process_id, time_ns);

CREATE TABLE _span (
    id INTEGER PRIMARY KEY, kind TEXT NOT NULL, name TEXT NOT NULL, thread_id INTEGER NOT NULL,
    depth INTEGER NOT NULL, start_ns INTEGER NOT NULL, end_ns INTEGER, stack_id INTEGER
);
CREATE INDEX _span_by_thread ON _span (thread_id, depth, start_ns);

CREATE TABLE _series (id INTEGER PRIMARY KEY, device INTEGER, name TEXT NOT NULL, series TEXT NOT NULL);

CREATE TABLE _sample (series_id INTEGER NOT NULL, time_ns INTEGER NOT NULL, value);
CREATE INDEX _sample_by_series ON _sample (series_id, time_ns);

-- Bytes between two devices. They hold the links of their route from the start to the end.
CREATE TABLE _transfer (
    id INTEGER PRIMARY KEY, task_id INTEGER NOT NULL, source INTEGER NOT NULL, target INTEGER NOT NULL,
    start_ns INTEGER NOT NULL, end_ns INTEGER NOT NULL, size_bytes INTEGER NOT NULL
);

-- A choice by affinity, and its candidates. `costs` is a JSON object with the terms of one's cost.
CREATE TABLE _decision (
    id INTEGER PRIMARY KEY, time_ns INTEGER NOT NULL, task_id INTEGER, subject TEXT NOT NULL, chosen TEXT NOT NULL,
    reason TEXT NOT NULL
);
CREATE TABLE _candidate (
    decision_id INTEGER, position INTEGER, name TEXT NOT NULL, costs TEXT NOT NULL, PRIMARY KEY (decision_id, position)
) WITHOUT ROWID;
CREATE INDEX _decision_by_task ON _decision (task_id);

-- Only imports fill the tables below, except for _collective, which runs fill too.

CREATE TABLE _logged (error_id INTEGER PRIMARY KEY, stream INTEGER, kernel TEXT);

CREATE TABLE _import_note (id INTEGER PRIMARY KEY, file TEXT, level TEXT NOT NULL, text TEXT NOT NULL, count INTEGER);

CREATE TABLE _collective (
    id INTEGER PRIMARY KEY, device INTEGER, name TEXT NOT NULL, op_type TEXT, start_ns INTEGER NOT NULL,
    dur_ns INTEGER NOT NULL, step TEXT, kind TEXT, "group" TEXT, transit_ns INTEGER, wait_ns INTEGER, idle_ns INTEGER,
    size_bytes INTEGER
);

CREATE TABLE _op_statistic (
    device INTEGER, op_type TEXT, core TEXT, runs INTEGER, total_ns INTEGER, min_ns INTEGER, max_ns INTEGER
);

CREATE TABLE _step (
    device INTEGER, step TEXT, compute_ns INTEGER, exposed_communication_ns INTEGER, overlapped_ns INTEGER,
    free_ns INTEGER, stage_ns INTEGER
);

-- The rank that each device of an import stands for. `files` is a JSON array of the kinds, paths and names of its files.
CREATE TABLE _rank (device INTEGER PRIMARY KEY, rank INTEGER, files TEXT);

-- `member` and `peer` count within the collective's group. `peer_rank` is global, where the files tell it.
CREATE TABLE _peer_wait (
    collective_id INTEGER, peer INTEGER, member INTEGER NOT NULL, peer_rank INTEGER, wait_ns INTEGER NOT NULL,
    PRIMARY KEY (collective_id, peer)
) WITHOUT ROWID;

CREATE TABLE _link_use (
    device INTEGER NOT NULL, "group" TEXT, member INTEGER NOT NULL, peer INTEGER NOT NULL, peer_rank INTEGER,
    link TEXT NOT NULL, size_bytes INTEGER NOT NULL, transit_ns INTEGER NOT NULL
);

-- What stands for a rank's tasks in a job that was folded: one row for its whole profile, with no step, and one for
-- each step. `details` is an analysis.profile.summaries.Details, as JSON packed with zlib.
CREATE TABLE _summary (
    device INTEGER NOT NULL, step INTEGER, compute_ns INTEGER, exposed_communication_ns INTEGER NOT NULL,
    copy_ns INTEGER NOT NULL, idle_ns INTEGER, details BLOB
);

CREATE TABLE _block_counter (
    task_id INTEGER, block INTEGER, core TEXT, name_id INTEGER, value NOT NULL,
    PRIMARY KEY (task_id, block, core, name_id)
) WITHOUT ROWID;
