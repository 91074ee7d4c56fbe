-- The public SQL interface. The comments feed the schema browser and docs/sql.md:
-- one above each view, and one behind each column.
-- The markers behind times are replaced in an import, to put its file's own clock back.
-- SQLite before 3.32 has no iif(), so write CASE.

-- Facts about the run.
CREATE VIEW meta AS SELECT
    key,   -- `format_version`, `source`, `status`, `chip`, `program`, `exit_code` and others
    value  -- its value, as text
FROM _meta;

-- The processes of the job. An import has one for each rank.
CREATE VIEW processes AS SELECT
    id,        -- 1 is the one that npudbg started; then in the order in which they joined, and by rank
    rank,      -- its global rank; NULL outside a distributed job, or if unknown
    command,   -- its command line, quoted as for a shell; NULL if unknown, as in an import
    exit_code, -- as a shell gives it, so 128 plus the signal if one ended it; NULL while it runs, or if unknown
    start_ns,  -- when it first used a device, in ns; NULL for the process that npudbg started, and in an import
    end_ns,    -- when it ended, in ns; NULL if that was with the run, or is unknown
    ending     -- how it ended, in words such as `was killed by signal 9 (SIGKILL)`; NULL if unknown
FROM _process;

-- What each process that joined the run printed through Python, from its first use of a device on.
CREATE VIEW output AS SELECT
    o.id AS id,               -- the order of the pieces
    o.process_id AS process,  -- the `processes.id` that printed it
    r.rank AS rank,           -- that process's global rank; NULL outside a distributed job
    o.time_ns AS time_ns,     -- when it was printed, in ns
    o.stream AS stream,       -- stdout or stderr
    o.text AS text            -- all that it printed there between two calls, line breaks included
FROM _output o LEFT JOIN _process r ON r.id = o.process_id;

-- Work on the device, one row per task.
CREATE VIEW tasks AS SELECT
    t.id AS id,                       -- submission order, from 1; in an import, the order of ends
    s.device AS device,               -- device number
    s.number AS stream,               -- stream id; NULL for a synchronous copy or memset, or if unknown
    p.kind AS kind,                   -- kernel, copy, memset, record, wait, callback, collective or control
    coalesce(n.name, p.name) AS name, -- its node or module; else the kernel that was picked, or what the task does
    p.op_type AS op_type,             -- the operator; NULL unless a kernel or collective whose type is known
    CASE WHEN coalesce(t.call_id, t.span_id) THEN t.submit_ns /*+origin*/ END
        AS submit_ns,                 -- when the host queued it, in ns; NULL if an import does not say
    t.start_ns /*+origin*/ AS start_ns,  -- when it started, in ns; NULL if it never did
    t.end_ns /*+origin*/ AS end_ns,  -- when it ended and took effect, in ns; NULL while pending
    t.end_ns - t.start_ns AS dur_ns,  -- end minus start, in ns; a wait lasts as long as it blocks
    CASE t.status WHEN 0 THEN 'ok' WHEN 1 THEN 'failed' WHEN 2 THEN 'dropped' ELSE 'pending' END
        AS status,                    -- ok, failed, dropped (by an abort or a stop) or pending
    k.file AS file,                   -- file of the call that submitted it
    k.line AS line,                   -- line of that call
    p.resource AS resource,           -- cube, vector, aicpu, to_device, to_host, on_device, an engine of DVPP, or NULL
    p.units AS units,                 -- cores or copy engines that it occupies
    t.start_ns - t.ready_ns AS contention_ns,  -- time at the head of its stream waiting for those, in ns
    t.cause_id AS waited_for_task_id, -- the record that released it, or the task that freed its resource; else NULL
    CASE WHEN t.ready_ns IS NULL AND t.status IN (0, 1) THEN t.hardware_id ELSE t.position & 65535 END
        AS hardware_id,               -- its 16-bit id within the stream, as logs print it
    t.call_id AS call_id,             -- the `api_calls.id` that submitted it
    t.span_id AS span_id,             -- in an import, the `spans.id` of the operator that launched it
    t.stack_id AS stack_id,           -- that call's stack, in `frames`
    n.name AS node,                   -- the model's node, or the path of its PyTorch module; else NULL
    x.model AS model,                 -- the model or captured graph that it ran in; else NULL
    x.number AS execution,            -- which run of that model, from 1
    n.forward_stack_id AS forward_stack_id,  -- for a backward operator, the stack of its forward one; else NULL
    s.process_id AS process,          -- the `processes.id` that submitted it
    r.rank AS rank,                   -- that process's global rank; NULL outside a distributed job, or if unknown
    coalesce(c.name, p.name) AS card_name,        -- the kernel's name in a card's profile, if known; else its own
    coalesce(c.op_type, p.op_type) AS card_type   -- the kernel's type in a card's profile, if known; else `op_type`
FROM _task t
LEFT JOIN _node n ON n.launch_id = t.launch_id
LEFT JOIN _execution x ON x.call_id = t.call_id
LEFT JOIN _stream s ON s.id = t.stream_id
LEFT JOIN _process r ON r.id = s.process_id
LEFT JOIN _launch l ON l.id = t.launch_id
LEFT JOIN _plan p ON p.id = l.plan_id
LEFT JOIN _card_kernel c ON c.plan_id = l.plan_id
LEFT JOIN _stack k ON k.id = t.stack_id;

-- Runs of models and of captured graphs.
CREATE VIEW executions AS SELECT
    x.model AS model,      -- the model's file, or `graph 1`
    x.number AS execution, -- which run of it, from 1
    x.call_id AS call_id,  -- the `api_calls.id` that started it, which is also its tasks' `call_id`
    s.device AS device,    -- device number
    s.number AS stream,    -- the stream that it was started on
    x.start_ns AS start_ns,  -- when its first task started, in ns; NULL until it has ended
    x.end_ns AS end_ns,    -- when its last task ended, in ns
    x.failed_task_id AS failed_task_id  -- `tasks.id` of the task that failed; NULL if none did
FROM _execution x LEFT JOIN _stream s ON s.id = x.stream_id;

-- Requests to a `Server`.
CREATE VIEW requests AS SELECT
    r.id AS id,                  -- order of arrival, from 1
    r.model AS model,            -- the model's file
    r.priority AS priority,      -- 0 (highest) to 7
    CASE WHEN r.done_ns IS NULL THEN 'pending' WHEN r.error IS NULL THEN 'ok' ELSE 'failed' END
        AS status,               -- ok, failed or pending
    r.queued_ns AS queued_ns,    -- when it arrived, in ns
    r.batched_ns AS batched_ns,  -- when its batch closed, in ns
    r.run_ns AS run_ns,          -- when its last execution was submitted, in ns
    r.done_ns AS done_ns,        -- when it was answered, in ns
    r.done_ns - r.queued_ns AS latency_ns,  -- from arrival to answer, in ns
    r.batch_size AS batch_size,  -- samples in the batch that it was merged into
    r.call_id AS call_id,        -- `executions.call_id` of its last execution
    r.error AS error,            -- why it failed; NULL if it did not
    x.failed_task_id AS task_id, -- `tasks.id` of the operator that failed on it; else NULL
    k.file AS file,              -- file of the call that submitted it
    k.line AS line               -- line of that call
FROM _request r LEFT JOIN _execution x ON x.call_id = r.call_id LEFT JOIN _stack k ON k.id = r.stack_id;

-- What each task reads and writes.
CREATE VIEW operands AS SELECT
    t.id AS task_id,             -- `tasks.id`
    CASE WHEN o.is_output THEN 'out' ELSE 'in' END || o.slot AS name,  -- in0, in1, out0 and so on
    o.dtype AS dtype,            -- NumPy's name for the element type; uint8 for a copy
    o.shape AS shape,            -- a JSON array
    o.format AS format,          -- ND, NCHW, NHWC and so on
    o.space AS space,            -- device, pinned, pageable or constant; in an import, dump or unknown
    o.address AS address,        -- where it starts; logical for pinned memory, NULL for pageable and constant
    o.size_bytes AS size_bytes   -- from its first byte to its last
FROM _task t JOIN _operand o ON o.launch_id = t.launch_id;

-- Calls that the program made.
CREATE VIEW api_calls AS SELECT
    c.id AS id,              -- the order in which calls took effect
    c.thread_id AS thread,   -- `threads.id`
    n.text AS name,          -- the function, such as `acl.rt.malloc`
    c.start_ns /*+origin*/ AS start_ns,  -- when it was made, in ns
    c.end_ns /*+origin*/ AS end_ns,  -- when it returned, in ns; NULL if it never did
    c.result AS result,      -- 0 or the error code; NULL if it raised, never returned or was imported
    k.file AS file,          -- file of the caller
    k.line AS line,          -- line of the caller
    w.text AS message,       -- why it failed; NULL if it did not
    c.repeats AS repeats,    -- calls in this row: above 1 only for idle timeouts in a row
    c.stack_id AS stack_id,  -- the caller's stack, in `frames`
    h.process_id AS process, -- the `processes.id` that made it
    r.rank AS rank           -- that process's global rank; NULL outside a distributed job, or if unknown
FROM _call c
LEFT JOIN _thread h ON h.id = c.thread_id
LEFT JOIN _process r ON r.id = h.process_id
LEFT JOIN _name n ON n.id = c.name_id
LEFT JOIN _stack k ON k.id = c.stack_id
LEFT JOIN _call_message m ON m.call_id = c.id
LEFT JOIN _name w ON w.id = m.name_id;

-- Counters of each kernel that ran to its end on a cube or vector core.
CREATE VIEW pmc_samples AS SELECT
    t.id AS task_id,    -- `tasks.id`
    c.metric AS metric, -- msprof's column name, such as `aic_mac_ratio`
    CASE WHEN d.task_id IS NULL THEN c.value ELSE round(
        (c.value + c.per_cold_ns * d.cold_ns + c.per_shared_ns * d.shared_ns)
        * CASE WHEN c.over_ns THEN 1.0 * c.over_ns / (c.over_ns + d.cold_ns + d.shared_ns) ELSE 1 END, 3) END
        AS value        -- in the name's unit; a ratio runs from 0 to 1
FROM _task t JOIN _launch l ON l.id = t.launch_id JOIN _plan_counter c ON c.plan_id = l.plan_id
LEFT JOIN _task_delay d ON d.task_id = t.id
WHERE t.status = 0
UNION ALL SELECT c.task_id, n.text, c.value FROM _task_counter c JOIN _name n ON n.id = c.name_id;

-- Changes to device and pinned memory.
CREATE VIEW memory_events AS SELECT
    e.id AS id,                        -- order of events, from 1
    e.time_ns /*+memory origin*/ AS time_ns,  -- when, in ns; NULL in a snapshot that has only their order
    e.device AS device,                -- device number; NULL for pinned host memory
    p.name AS pool,                    -- the pool that served it
    CASE e.action WHEN 0 THEN 'alloc' WHEN 1 THEN 'free' WHEN 2 THEN 'reserve' WHEN 3 THEN 'release'
        WHEN 4 THEN 'oom' ELSE 'defer' END
        AS action,                     -- alloc, free, oom, reserve and release (by the pool), or defer (freed, but another stream uses it)
    e.address AS address,              -- first byte; logical for pinned memory, NULL for oom or if unknown
    e.size_bytes AS size_bytes,        -- bytes requested; for reserve and release, bytes of the range
    e.allocation_id AS allocation_id,  -- `allocations.id`; NULL for reserve, release and oom
    k.file AS file,                    -- file of the call that caused it
    k.line AS line,                    -- line of that call
    e.allocated_bytes AS allocated_bytes,  -- bytes allocated on the device after it, padding included
    p.process_id AS process,           -- the `processes.id` whose pool it is; 1 in an import
    r.rank AS rank                     -- that process's global rank; NULL unless it joined a recorded job
FROM _memory_event e LEFT JOIN _pool p ON p.id = e.pool_id LEFT JOIN _stack k ON k.id = e.stack_id
LEFT JOIN _process r ON r.id = p.process_id AND r.start_ns NOT NULL;

-- One row per lifetime of a buffer.
CREATE VIEW allocations AS SELECT
    a.id AS id,                      -- order of allocation, from 1
    a.device AS device,              -- device number; NULL for pinned host memory
    a.pool AS pool,                  -- the pool that served it
    a.address AS address,            -- first byte; logical for pinned memory
    a.size_bytes AS size_bytes,      -- bytes requested
    a.actual_bytes AS actual_bytes,  -- bytes taken, padding included
    a.context_id AS context,         -- the context that owns it; NULL for pinned memory
    a.purpose AS purpose,            -- buffer, weight or workspace
    a.name AS name,                  -- what the program called it; NULL if nothing
    a.stream AS stream,              -- the stream that it was allocated for; NULL if none
    a.alloc_stack_id AS stack_id,    -- the allocating stack, in `frames`
    a.free_stack_id AS free_stack_id, -- the freeing stack; NULL if never freed
    a.alloc_ns /*+memory origin*/ AS alloc_ns,  -- when it was allocated, in ns
    a.free_ns /*+memory origin*/ AS free_ns,  -- when it was freed, in ns; NULL if never
    k.file AS file,                  -- file of the allocating call
    k.line AS line                   -- line of that call
FROM _allocation a LEFT JOIN _stack k ON k.id = a.alloc_stack_id;

-- Device faults and failed allocations. Calls that were refused are the `api_calls` whose result is not 0.
CREATE VIEW errors AS SELECT
    e.id AS id,               -- order of faults, from 1
    e.code AS code,           -- the runtime's code, such as 507035; NULL if a log does not give it
    e.device AS device,       -- device number
    coalesce(g.stream, t.stream) AS stream,  -- stream id; NULL for a synchronous copy or memset
    e.task_id AS task_id,     -- `tasks.id` of the task that failed; NULL for an allocation, or from a log
    coalesce(g.kernel, t.name) AS kernel,  -- that task's name
    e.message AS message,     -- the cause, in one sentence
    e.time_ns /*+memory origin*/ AS time_ns,  -- when it failed, in ns; NULL from a log
    coalesce(t.file, c.file) AS file,  -- file of the call that submitted the task, or that allocated
    coalesce(t.line, c.line) AS line,  -- line of that call
    e.report_call_id AS report_call_id,  -- the `api_calls.id` that first returned the code; NULL if none did
    coalesce(t.process, c.process) AS process,  -- the `processes.id` whose task or allocation failed; NULL from a log
    coalesce(t.rank, c.rank) AS rank  -- that process's global rank; NULL outside a distributed job, or from a log
FROM _error e LEFT JOIN tasks t ON t.id = e.task_id LEFT JOIN api_calls c ON c.id = e.report_call_id
LEFT JOIN _logged g ON g.error_id = e.id;

-- Bugs that npudbg found. Repeats at the same sites share a row.
CREATE VIEW findings AS SELECT
    f.id AS id,              -- order of findings
    f.kind AS kind,          -- such as `stream-race`
    f.severity AS severity,  -- error or warning
    f.summary || CASE WHEN instr(f.summary, char(10)) THEN char(10) ELSE ' ' END || f.advice
        AS message,          -- what happened, and what to change
    k.file AS file,          -- file of the main site
    k.line AS line,          -- line of the main site
    f.count AS count,        -- how often it happened
    f.advice AS advice,      -- what to change
    f.time_ns AS time_ns     -- when it was first found, in ns
FROM _finding f LEFT JOIN _stack k ON k.id = f.stack_id WHERE f.count > 0;

-- The places that each finding involves.
CREATE VIEW finding_sites AS SELECT
    s.finding_id AS finding_id,  -- `findings.id`
    s.position AS position,      -- order within the finding, from 0
    s.role AS role,              -- such as write, read, allocated or freed
    s.text AS text,              -- what happened there
    s.task_id AS task_id,        -- `tasks.id`; NULL if the host acted
    s.thread_id AS thread,       -- `threads.id`; NULL unless a thread's own access or wait
    s.time_ns AS time_ns,        -- when the host acted, in ns; NULL for a task
    k.file AS file,              -- file of the call
    k.line AS line,              -- line of the call
    s.stack_id AS stack_id       -- its stack, in `frames`
FROM _finding_site s JOIN findings f ON f.id = s.finding_id LEFT JOIN _stack k ON k.id = s.stack_id;

-- Stretches and moments on host threads.
CREATE VIEW spans AS SELECT
    s.id AS id,              -- order of starts, from 1
    s.kind AS kind,          -- range, mark, step, log, request, context-switch, away (the thread lost its turn), or an import's category
    s.name AS name,          -- its message
    s.thread_id AS thread,   -- `threads.id`
    s.start_ns /*+origin*/ AS start_ns,  -- when it began, in ns
    s.end_ns /*+origin*/ AS end_ns,  -- when it ended, in ns; equal to the start for a moment, NULL if left open
    k.file AS file,          -- file of the call that began it
    k.line AS line           -- line of that call
FROM _span s LEFT JOIN _stack k ON k.id = s.stack_id;

-- One row per lifetime of a stream.
CREATE VIEW streams AS SELECT
    s.device AS device,              -- device number
    s.number AS stream,              -- stream id; ids come round again after all have been used
    s.context_id AS context,         -- the context that owns it
    s.is_default AS is_default,      -- 1 for a context's default stream, else 0
    s.priority AS priority,          -- 0 (highest) to 7
    CASE WHEN s.context_id THEN s.created_ns END AS created_ns,  -- when it was created, in ns; NULL in an import
    s.destroyed_ns AS destroyed_ns,  -- when it was destroyed, in ns; NULL if never
    k.file AS file,                  -- file of the creating call
    k.line AS line,                  -- line of that call
    s.process_id AS process          -- the `processes.id` that created it
FROM _stream s LEFT JOIN _stack k ON k.id = s.stack_id WHERE s.number IS NOT NULL;

-- Host threads.
CREATE VIEW threads AS SELECT
    id,       -- order of starts; the main thread is 0
    name,     -- Python's name for it
    start_ns /*+origin*/ AS start_ns,  -- when it started, or in an import when the capture did, in ns
    process_id AS process  -- the `processes.id` that it belongs to
FROM _thread;

-- The frames of recorded Python stacks.
CREATE VIEW frames AS SELECT
    stack_id,  -- as in `tasks` and `api_calls`
    depth,     -- 0 is the innermost frame
    file,      -- source file
    line,      -- line in it
    function   -- name of the function
FROM _frame;

-- What an import read, skipped and repaired.
CREATE VIEW import_notes AS SELECT
    file,   -- the input
    level,  -- read, repeated (it restates what was read), left out (npudbg has no use for it), skipped, repaired or warning
    text,   -- what is counted
    count   -- how many; NULL if the note counts nothing
FROM _import_note;

-- Values over time, such as bandwidths and memory totals: from `--sample-interval`, or from an imported profile.
CREATE VIEW counters AS SELECT
    m.time_ns /*+origin*/ AS time_ns,  -- when, in ns
    s.device AS device,    -- device number
    s.name AS name,        -- the counter, or a memory component such as `PTA`
    s.series AS series,    -- which of its values, such as `reserved_bytes`
    m.value AS value       -- in the unit that the series names
FROM _sample m JOIN _series s ON s.id = m.series_id;

-- Bytes that went from one device to another: in a copy, in a step of a collective, or as a kernel's remote operand.
CREATE VIEW transfers AS SELECT
    task_id,     -- `tasks.id`; for a collective, the sender's
    source,      -- the device that they left
    target,      -- the device that they reached
    start_ns,    -- when they got the links of their route, in ns
    end_ns,      -- when they left them, in ns
    size_bytes   -- how many
FROM _transfer;

-- Choices by affinity, one row per candidate.
CREATE VIEW decisions AS SELECT
    d.id AS id,            -- order of decisions, from 1
    d.time_ns AS time_ns,  -- when, in ns
    d.task_id AS task_id,  -- the `tasks.id` that it is about; NULL for a rank
    d.subject AS subject,  -- placement, order, feedback, or a rank
    c.name AS candidate,   -- such as `device 1`; for feedback, before and after
    c.name = d.chosen AS chosen,  -- 1 for the one that won, else 0
    c.costs AS costs,      -- a JSON object with the terms of its cost
    d.reason AS reason     -- why the winner won
FROM _decision d JOIN _candidate c ON c.decision_id = d.id;

-- Collectives, one row per rank. Where an import's `tasks` has their pieces, it does not also have these.
CREATE VIEW collectives AS SELECT
    device,       -- device number
    name,         -- such as `hcom_allReduce__586_0_1`
    op_type,      -- such as `hcom_allReduce_`; NULL if unknown
    start_ns /*+origin*/ AS start_ns,  -- when it started, in ns
    dur_ns,       -- how long it took, waiting for peers included, in ns
    step,         -- the step; in an import, this and the rest are NULL without communication.json
    kind,         -- collective or p2p
    "group" AS group_id,  -- the communicator
    transit_ns,   -- time spent moving data, in ns
    wait_ns,      -- time spent waiting for peers, in ns
    idle_ns,      -- time spent on neither, in ns
    size_bytes    -- bytes moved over the links; over `transit_ns` it gives the bus bandwidth
FROM _collective;

-- The rows of an imported op_statistic table.
CREATE VIEW op_statistics AS SELECT
    device,    -- device number
    op_type,   -- the operator
    core,      -- such as AI_VECTOR_CORE
    runs,      -- how often it ran
    total_ns,  -- all runs together, in ns
    min_ns,    -- the shortest run, in ns
    max_ns     -- the longest run, in ns
FROM _op_statistic;

-- The rows of an imported step_trace_time table.
CREATE VIEW steps AS SELECT
    device,                    -- device number
    step,                      -- the step's number, as text
    compute_ns,                -- time in which a kernel ran, in ns
    exposed_communication_ns,  -- time with communication and no kernel, in ns
    overlapped_ns,             -- time with both, in ns
    free_ns,                   -- time with neither, in ns
    stage_ns                   -- the profiler's stage time, in ns
FROM _step;

-- How long each rank of an imported collective waited for each of its peers, where a timeline or a database tells.
CREATE VIEW peer_waits AS SELECT
    c.device AS device,        -- the device that waited
    c.name AS name,            -- `collectives.name`
    c.start_ns /*+origin*/ AS start_ns,  -- when that collective started, in ns
    w.member AS member,        -- the waiting rank's number within the group
    w.peer AS peer,            -- the peer's number within the group
    w.peer_rank AS peer_rank,  -- the peer's global rank; NULL without profiler_metadata.json
    w.wait_ns AS wait_ns       -- time in which it waited for that peer, in ns
FROM _peer_wait w JOIN _collective c ON c.id = w.collective_id;

-- The time of each rank, in a job whose tasks are loaded only when a rank is opened.
CREATE VIEW rank_summaries AS SELECT
    r.rank AS rank,      -- its global rank; NULL if unknown
    s.device AS device,  -- device number, as in `collectives`
    s.step AS step,      -- the step's number; NULL for the rank's whole profile
    s.compute_ns AS compute_ns,  -- time in which a kernel ran, in ns; NULL if the rank's files do not tell
    s.exposed_communication_ns AS exposed_communication_ns,  -- time with communication and no kernel, in ns
    s.copy_ns AS copy_ns,  -- time with nothing but copies, in ns
    s.idle_ns AS idle_ns   -- time with nothing at all, in ns; NULL if the rank's files do not tell
FROM _summary s LEFT JOIN _rank r ON r.device = s.device;

-- Counters of each block of a kernel, from `msprof op`.
CREATE VIEW block_samples AS SELECT
    c.task_id AS task_id,  -- `tasks.id`
    c.block AS block,      -- the block's number, from 0
    c.core AS core,        -- the core within the block, such as `cube0` or `vector1`
    n.text AS metric,      -- msprof's column name
    c.value AS value       -- in the name's unit; a ratio runs from 0 to 1
FROM _block_counter c JOIN _name n ON n.id = c.name_id;
