"""The spans, nodes and executions from which a run's steps and modules are worked out."""

from npudbg.trace.reader import Trace
from npudbg.trace.rows import Span, Task


def row_counts(trace: Trace) -> tuple[int, int, int]:
    """Return upper bounds for the numbers of spans, executions and nodes, without a scan."""
    spans = trace.value("SELECT coalesce(max(id), 0) FROM _span")
    executions = trace.value("SELECT coalesce(max(call_id), 0) FROM _execution")
    nodes = trace.value("SELECT coalesce(max(launch_id), 0) FROM _node")
    return spans, executions, nodes


def telling_spans(trace: Trace) -> list[Span]:
    """Return the spans that name a step, phase, module or operator. Each thread's come together, outer ones first."""
    sql = """SELECT id, kind, name, thread_id, depth, start_ns, end_ns, stack_id FROM _span
             WHERE kind IN ('step', 'range', 'user_annotation') OR name GLOB 'aten::*' OR name GLOB 'nn.Module: *'
                OR name GLOB 'autograd::engine::*' OR name GLOB 'Optimizer.*' OR name GLOB 'ProfilerStep#*'
             ORDER BY thread_id, start_ns, end_ns IS NOT NULL, end_ns DESC, id"""
    return trace.all(Span, sql)


def execution_starts(trace: Trace) -> list[int]:
    """Return the time of each call that ran a model or a captured graph."""
    return trace.all(int, "SELECT c.start_ns FROM _execution x JOIN _call c ON c.id = x.call_id ORDER BY 1")


def stated_steps(trace: Trace) -> list[str]:
    """Return the steps that an imported step_trace_time table lists, or that a folded job has summaries of."""
    return trace.all(str, f"SELECT DISTINCT step FROM {'_summary' if trace.is_folded else '_step'} WHERE step NOT NULL")


def has_nodes(trace: Trace) -> bool:
    return bool(trace.value("SELECT 1 FROM _node WHERE name NOT NULL LIMIT 1"))


def node_names(trace: Trace) -> list[str]:
    """Return the names of a model's nodes, and the paths of PyTorch's modules, in the order of their first use."""
    return trace.all(str, "SELECT name FROM _node WHERE name NOT NULL GROUP BY name ORDER BY min(launch_id)")


def ended_kernels(trace: Trace, have_failed: bool = False) -> list[Task]:
    """Return the kernels that ended well, or else those that failed, in the order of their submission."""
    sql = """SELECT t.* FROM _task t JOIN _launch l ON l.id = t.launch_id JOIN _plan p ON p.id = l.plan_id
             WHERE p.kind = 'kernel' AND t.status = ? ORDER BY t.id"""
    return trace.all(Task, sql, have_failed)


def forward_stacks(trace: Trace) -> set[int]:
    """Return the stacks of the operators that have a backward one."""
    return set(trace.all(int, "SELECT DISTINCT forward_stack_id FROM _node WHERE forward_stack_id NOT NULL"))


def launching_spans(trace: Trace) -> list[tuple[int, int, int]]:
    """Return the id, thread and start of each span that launched a task of an import."""
    sql = "SELECT id, thread_id, start_ns FROM _span WHERE id IN (SELECT span_id FROM _task)"
    return list(trace.rows(sql))
