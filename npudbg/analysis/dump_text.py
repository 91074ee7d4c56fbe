"""A crash dump for people: one outline, which the terminal, Markdown and the interface each render."""

import re
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from npudbg.analysis import wait_graph
from npudbg.analysis.caveats import caveats_of
from npudbg.analysis.dumps import Dump, role_of
from npudbg.analysis.memory.report import blame
from npudbg.analysis.state import RESOURCE_NOUNS
from npudbg.analysis.statistics import Statistics, describe, number
from npudbg.analysis.workers import workers_of
from npudbg.diagnosis.codes import meaning
from npudbg.diagnosis.failures import ON_THE_DEVICE
from npudbg.text import counted, duration, listed, plain, ranks_text, size
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Frame

WAITS_TITLE = "Who waits for whom"
LOG_TITLE = "The log's lines"
_MOST_WAITERS_SHOWN = 8
_MOST_LOGGED_FRAMES = 8
_MOST_LOG_LINES = 5
_LONGEST_LOG_LINE = 240
_CAVEATS_ON_FAULTS = ("interrupted", "unfinished", "abrupt-exit", "missing-trace", "process-interrupted")
"""The kinds of caveats under which a fault may have gone unrecorded."""


class Line(NamedTuple):
    """A line of the outline. In the interface, one that has a task or a frame leads there."""

    text: str
    task_id: int | None = None
    frame: Frame | None = None
    code: str | None = None


Section = tuple[str, list[Line]]


def headline(dump: Dump) -> str:
    return f"{dump['message']}."


def role_text(fault_id: int, caused_by: int | None) -> str:
    role = role_of(fault_id, caused_by)
    return f"{role} of fault {caused_by}" if caused_by else role


def _is_logged(dump: Dump) -> bool:
    """Return whether the dump comes from a card's log, and not from a simulated run or a snapshot."""
    return "cannot_tell" in dump


def _stream_name(number: int | None) -> str:
    return "no stream" if number is None else f"stream {number}"


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))


def _stack(dump: Dump, stack: list[dict[str, Any]], task_id: int | None = None) -> list[Line]:
    lines = []
    for fields in stack:
        frame = Frame.from_json(fields)
        code = dump["source_lines"].get(f"{frame.file}:{frame.line}")
        lines.append(Line(frame.title, task_id, frame, code))
    return lines


def _first_values(tensor: dict[str, Any]) -> Line:
    more = " …" if len(tensor["first_values"]) < prod(tensor["shape"]) else ""
    return Line(f"  {' '.join(map(number, tensor['first_values']))}{more}")


def stream_line(stream: dict[str, Any], with_device: bool) -> Line:
    device = f"device {stream['device']} " if with_device else ""
    if stream.get("rank") is not None:
        device = f"rank {stream['rank']}, {device}"
    text = f"{device}{_stream_name(stream['stream'])}: {stream['state']}"
    if stream["task_id"]:
        preposition = "" if stream["state"] == "running" else "at "
        text += f" {preposition}task {stream['task_id']} ({stream['task']})"
    if stream["waits_for"]:
        text += f", waits for {stream['waits_for']}"
    return Line(f"{text}; {stream['done']:,} done, {stream['unfinished']:,} unfinished", stream["task_id"])


def stream_lines(streams: list[dict[str, Any]]) -> list[Line]:
    with_device = any(stream["device"] for stream in streams)
    return [stream_line(stream, with_device) for stream in streams]


def event_lines(events: list[dict[str, Any]]) -> list[Line]:
    lines = []
    for event in events:
        text = f"{event['name']} ({event['flavour']}): {event['state']}"
        if event["record_task_id"]:
            text += f", by task {event['record_task_id']}"
        if event["waiting"]:
            text += f"; awaited by task {_listed(event['waiting'][:_MOST_WAITERS_SHOWN])}"
        lines.append(Line(text, event["record_task_id"]))
    return lines


def pool_lines(pools: list[dict[str, Any]]) -> list[Line]:
    lines = []
    for pool in pools:
        owner = "host" if pool["device"] is None else f"device {pool['device']}"
        held = f"{size(pool['allocated_bytes'])} in {counted(pool['allocations'], 'allocation')}"
        lines.append(Line(f"{owner} {pool['name']}: {held}, {size(pool['reserved_bytes'])} reserved"))
    return lines


def _core_line(core: dict[str, Any]) -> Line:
    noun = RESOURCE_NOUNS[core["kind"]]
    if core["id"] is None:
        return Line(f"on the {noun}s, simulated as a whole and not instruction by instruction")
    text = f"{noun} {core['id']}, block {core['block']} of {core['blocks']}, {core['pipe']} pipe"
    return Line(text if core["cycles"] is None else f"{text}, after {core['cycles']:,} cycles")


def _fault(dump: Dump) -> Iterator[Line]:
    yield Line(f"{dump['code']} {dump['meaning']}, at {duration(dump['time_ns'])}")
    place = f"device {dump['device']}, {_stream_name(dump['stream'])}, hardware task {dump['task']}"
    if dump.get("rank") is not None:
        place = f"rank {dump['rank']}, {place}"
    yield Line(f"task {dump['task_id']}: {dump['kernel']} on {place}", dump["task_id"])
    within = []
    if dump["node"]:
        within.append(f"node {dump['node']}")
    if dump["model"]:
        within.append(f"execution {dump['execution']} of {dump['model']}")
    if within:
        yield Line(", in ".join(within), dump["task_id"])
    if dump["core_code"]:
        yield Line(f"outside a model it would be {dump['core_code']} {meaning(dump['core_code'])}")
    if dump["core"]:
        yield _core_line(dump["core"])
    if dump["error_bits"] is not None:
        yield Line(f"error bits {dump['error_bits']:#x}: {dump['error_bits_meaning']}")
    if dump["fatal"]:
        yield Line("It is fatal: every stream of the device stopped.")
    if dump["dropped_tasks"]:
        yield Line(f"As a consequence, {counted(dump['dropped_tasks'], 'task')} never ran to the end.")


def _operands(dump: Dump) -> Iterator[Line]:
    for operand in dump["operands"]:
        where = operand["space"] if operand["address"] is None else f"at {operand['address']:#x}"
        if operand["allocated_at"]:
            where += f", allocated at {operand['allocated_at']}"
        yield Line(f"{operand['name']} {operand['dtype']}{operand['shape']} {where}", dump["task_id"])
        if operand["first_values"] is not None:
            yield _first_values(operand)
        if operand["statistics"]:
            yield Line(f"  {describe(Statistics(**operand['statistics']))}")
        if operand["note"]:
            yield Line(f"  {operand['note']}")


def _verdict_sections(failure: dict[str, Any]) -> list[Section]:
    heading, texts = blame(failure)
    frames = [Frame.from_json(line["stack"][-1]) if line["stack"] else None for line in failure["lines"]]
    return [
        ("The arithmetic", [Line(f"{failure['arithmetic']}.")]),
        (heading, [Line(text, frame=frame) for text, frame in zip(texts, frames, strict=True)]),
        ("What to do", [Line(failure["advice"])]),
    ]


def _memory_sections(dump: Dump) -> list[Section]:
    title = f"Requested by {dump['report_call']} at" if dump["report_call"] else "Requested at"
    return [*_verdict_sections(dump["out_of_memory"]), (title, _stack(dump, dump["launch_stack"]))]


def _instruction_sections(dump: Dump) -> list[Section]:
    instruction = dump["instruction"]
    frame = Frame(instruction["file"], instruction["line"], instruction["function"])
    place = [
        Line(f"{instruction['instruction']}: {instruction['text']}", dump["task_id"]),
        Line(frame.title, dump["task_id"], frame, instruction["code"]),
    ]
    buffers = []
    for buffer in instruction["buffers"]:
        where = f"at {buffer['address']:#x} in {buffer['space']}"
        buffers.append(Line(f"{buffer['name']} {buffer['dtype']}{buffer['shape']} {where}"))
        if buffer["first_values"]:
            buffers.append(_first_values(buffer))
    return [("The instruction (`into` goes there)", place), ("On-chip buffers", buffers)]


def _fault_sections(dump: Dump) -> list[Section]:
    sections = _instruction_sections(dump) if dump["instruction"] else []
    if dump["written_by"] is not None:
        hops = [Line(hop["text"], hop["task_id"], code=hop["code"]) for hop in dump["written_by"]]
        sections.append(("The bad value was written by", hops or [Line("no task: that memory was never written")]))
    sections.append(("Launched at", _stack(dump, dump["launch_stack"], dump["task_id"])))
    if dump["report_stack"] is None:
        sections.append(("Reported", [Line("never: no later call returned this code to the program")]))
    else:
        sections.append((f"Reported by {dump['report_call']} at", _stack(dump, dump["report_stack"])))
    if nearest := dump["nearest_allocation"]:
        title = f"Nearest buffer ({size(nearest['size_bytes'])} at {nearest['address']:#x}) allocated at"
        sections.append((title, _stack(dump, nearest["alloc_stack"])))
        sections.append(("And freed at", _stack(dump, nearest["free_stack"] or [])))
    return [*sections, (f"Fault ({dump['source']})", list(_fault(dump))), ("Operands", list(_operands(dump)))]


def _state_sections(dump: Dump) -> list[Section]:
    tasks = []
    for task in dump["tasks_before"]:
        what = f"task {task['task_id']} {task['name']} on {_stream_name(task['stream'])}"
        tasks.append(Line(f"{what}, {task['status']}, {task['site']}", task["task_id"]))
    return [
        ("Tasks just before", tasks),
        ("Streams", stream_lines(dump["streams"])),
        ("Events", event_lines(dump["events"])),
        ("Pools", pool_lines(dump["pools"])),
    ]


def _known(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items() if value is not None)


def _logged_place(dump: Dump) -> Iterator[Line]:
    if place := _known({"device": dump["device"], "stream": dump["stream"], "hardware task": dump["task"]}):
        yield Line(f"{dump['kernel']} on {place}" if dump["kernel"] else place, dump["task_id"])
    if chip := _known({"physical chip": dump["chip_id"], "die": dump["die_id"]}):
        yield Line(chip)
    if dump["cores"]:
        yield Line(f"{dump['core_kind'] or 'core'} {_listed(dump['cores'])}")
    if dump["pc_start"] and dump["pc_current"]:
        yield Line(f"at pc {dump['pc_current']}, in a kernel that starts at {dump['pc_start']}")
    if dump["group"]:
        yield Line(f"group {dump['group']}" + (f", of {dump['group_size']:,} ranks" if dump["group_size"] else ""))
    if dump["operator"] and dump["operator"] != dump["collective"]:
        yield Line(f"{'surfaced at' if dump['kind'] in ON_THE_DEVICE else 'in'} {dump['operator']}")
    if dump["line"]:
        when = f", at {dump['logged_at']}" if dump["logged_at"] else ""
        yield Line(f"{dump['file']}, line {dump['line']}{when}")
    reporters = [ranks_text(dump["ranks"])] if dump["ranks"] else []
    for noun, numbers in (("device", dump["devices"]), ("process", dump["pids"])):
        if numbers:
            reporters.append(f"{noun} {listed([str(number) for number in numbers])}")
    if reporters:
        yield Line(f"reported by {'; '.join(reporters)}")
    if dump["dump_file"] and not dump["dump"]:
        yield Line(f"Its tensors were dumped. Give this file beside the log: {dump['dump_file']}")


def _suspects(dump: Dump) -> Iterator[Line]:
    if dump["suspect_ranks"]:
        yield Line(f"{ranks_text(dump['suspect_ranks'])}: {dump['suspicion']}")
    if dump["guilty_card"]:
        yield Line(
            f"HCCL's heartbeat names the card {dump['guilty_card']}" + (f": {dump['guilt']}" if dump["guilt"] else "")
        )
    elif dump["kind"] in ("collective-timeout", "link-timeout") and not (dump["suspect_ranks"] or dump["caused_by"]):
        yield Line(
            "These files do not tell. Give the logs of all ranks: the one that reports no timeout is the suspect."
        )


def _logged_sections(dump: Dump) -> list[Section]:
    logged_tensors = [
        Line(f"{name} {tensor['dtype']}{tensor['shape']} {tensor['format']} at {tensor['address']}")
        for name, tensor in dump["tensors"].items()
    ]
    vendors = {"Possible cause": dump["possible_cause"], "Solution": dump["solution"]}
    sections = (
        _verdict_sections(dump["out_of_memory"]) if dump["out_of_memory"] else [("What to do", [Line(dump["advice"])])]
    )
    return [
        *sections,
        ("Suspects", list(_suspects(dump))),
        (WAITS_TITLE, [Line(text) for text in wait_graph.as_tree(dump["waits"], dump["suspect_ranks"])]),
        ("Where", list(_logged_place(dump))),
        ("Called at", _stack(dump, (dump["launch_stack"] or [])[:_MOST_LOGGED_FRAMES])),
        ("Surfaced at", _stack(dump, (dump["report_stack"] or [])[:_MOST_LOGGED_FRAMES])),
        ("The codes", [Line(text) for text in dump["explanations"]]),
        ("The log suggests", [Line(f"{name}: {text}") for name, text in vendors.items() if text]),
        ("Operands", list(_operands(dump)) or logged_tensors),
        (LOG_TITLE, [Line(_log_line(one)) for one in dump["log_lines"][:_MOST_LOG_LINES]]),
        # A fault that only a dump file tells of has no line in a log.
        ("What a log cannot tell", [Line(text) for text in dump["cannot_tell"] if dump["line"]]),
    ]


def _log_line(line: dict[str, Any]) -> str:
    text = line["text"] if len(line["text"]) <= _LONGEST_LOG_LINE else f"{line['text'][:_LONGEST_LOG_LINE]}…"
    return f"{line['line']}: {text}"


def no_fault(trace: Trace) -> str:
    """Return what to say of a trace that has no dump."""
    if "log" in trace.meta.get("imported", "").split():
        return "The log tells of no fault. Those are in the debug plog, not the run plog."
    if "flight_recorder" in trace.meta.get("imported", "").split():
        return "In these dumps of the flight recorder, every collective has finished."
    if trace.is_imported:
        return "These files hold no fault. Open the run's log."
    with workers_of(trace) as workers:
        doubts = [
            f"Process {number} has {counted(count, 'fault')}: open {other.path}."
            for number, other in workers.opened
            if (count := other.error_count())
        ]
    doubts += [caveat.message for caveat in caveats_of(trace) if caveat.kind in _CAVEATS_ON_FAULTS]
    if doubts:
        return " ".join([f"{trace.name_shown} records no device fault.", *doubts])
    return "No device fault happened in this run."


def outline(dump: Dump) -> list[Section]:
    """Return the dump's sections, without those that would be empty."""
    if _is_logged(dump):
        sections = _logged_sections(dump)
    elif dump["out_of_memory"]:
        sections = _memory_sections(dump) + _state_sections(dump)
    else:
        sections = _fault_sections(dump) + _state_sections(dump)
    return [(title, lines) for title, lines in sections if lines]


def _body(dump: Dump) -> list[str]:
    texts = []
    for title, lines in outline(dump):
        texts.append(f"{title}:")
        texts += [f"  {line.text}:  {line.code}" if line.code else f"  {line.text}" for line in lines]
    return [plain(text) for text in texts]


def _label(dump: Dump) -> str:
    owner = f" of process {dump['process']}" if "process" in dump else ""
    if "process" in dump and dump.get("rank") is not None:
        owner = f" of rank {dump['rank']}"
    label = f"Fault {dump['id']}{owner}, {role_text(dump['id'], dump['caused_by'])}"
    if known := [str(part) for part in (dump["code"], dump["chip"]) if part not in (None, "unknown")]:
        label += f": {' on '.join(known)}"
    return plain(f"{label} ({dump['source']})")


def as_text(dump: Dump) -> str:
    return "\n".join([plain(headline(dump)), _label(dump), "", *_body(dump)])


def _escaped_for_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>#|&~])", r"\\\1", text)


def as_markdown(dump: Dump) -> str:
    body = "\n".join(_body(dump))
    most_backticks = max(map(len, re.findall("`+", body)), default=0)
    fence = "`" * max(3, most_backticks + 1)
    title = _escaped_for_markdown(plain(headline(dump)))
    return f"### {title}\n\n{_escaped_for_markdown(_label(dump))}\n\n{fence}text\n{body}\n{fence}\n"


def all_as_text(dumps: list[Dump], markdown: bool) -> Iterator[str]:
    """Yield the text of each dump. A logged fault that devices share is told once, and so are a log's limits."""
    first_with: dict[tuple[object, ...], Dump] = {}
    for dump in dumps:
        if _is_logged(dump):
            first = first_with.setdefault((dump["kernel"], dump["message"]), dump)
            if first is not dump:
                place = next(_logged_place(dump), Line("")).text
                if dump["ranks"]:
                    place += f" ({ranks_text(dump['ranks'])})"
                yield plain(f"Fault {dump['id']} is the same as fault {first['id']}: {place}")
                continue
            if len(first_with) > 1:
                dump = dump | {"cannot_tell": []}
        yield as_markdown(dump) if markdown else as_text(dump)
