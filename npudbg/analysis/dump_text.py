"""A crash dump for people: one outline, which the terminal, Markdown and the interface each render."""

import re
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from npudbg.analysis.dumps import Dump, role_of
from npudbg.analysis.memory.report import blame
from npudbg.analysis.state import RESOURCE_NOUNS
from npudbg.analysis.statistics import Statistics, describe, number
from npudbg.diagnosis.codes import meaning
from npudbg.text import counted, duration, plain, size
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Frame


class Line(NamedTuple):
    """A line that names a task or a source line leads there."""

    text: str
    task_id: int | None = None
    frame: Frame | None = None
    code: str | None = None


Section = tuple[str, list[Line]]


def headline(dump: Dump) -> str:
    return f"{dump['message']}."


def role_text(fault_id: int, caused_by: int | None) -> str:
    return f"{role_of(fault_id, caused_by)} of fault {caused_by}" if caused_by else role_of(fault_id, None)


def _stream(number: int | None) -> str:
    return "no stream" if number is None else f"stream {number}"


def _stack(dump: Dump, frames: list[dict[str, Any]], task_id: int | None = None) -> list[Line]:
    found = [Frame(**frame) for frame in frames]
    code = dump["source_lines"]
    return [Line(f"{f.site} in {f.function}", task_id, f, code.get(f"{f.file}:{f.line}")) for f in found]


def stream_line(entry: dict[str, Any], with_device: bool) -> Line:
    name = f"device {entry['device']} " * with_device + _stream(entry["stream"])
    text = f"{name}: {entry['state']}"
    if entry["task_id"]:
        text += f" {'at ' * (entry['state'] != 'running')}task {entry['task_id']} ({entry['task']})"
    if entry["waits_for"]:
        text += f", waits for {entry['waits_for']}"
    return Line(f"{text}; {entry['done']:,} done, {entry['unfinished']:,} unfinished", entry["task_id"])


def stream_lines(entries: list[dict[str, Any]]) -> list[Line]:
    return [stream_line(entry, any(other["device"] for other in entries[-1:])) for entry in entries]


def event_lines(entries: list[dict[str, Any]]) -> list[Line]:
    lines = []
    for entry in entries:
        text = f"{entry['name']} ({entry['flavour']}): {entry['state']}"
        text += f", by task {entry['record_task_id']}" if entry["record_task_id"] else ""
        text += f"; awaited by task {', '.join(map(str, entry['waiting'][:8]))}" if entry["waiting"] else ""
        lines.append(Line(text, entry["record_task_id"]))
    return lines


def pool_lines(entries: list[dict[str, Any]]) -> list[Line]:
    return [
        Line(
            f"{'host' if pool['device'] is None else 'device ' + str(pool['device'])} {pool['name']}: "
            f"{size(pool['allocated_bytes'])} in {counted(pool['allocations'], 'allocation')}, "
            f"{size(pool['reserved_bytes'])} reserved"
        )
        for pool in entries
    ]


def _fault(dump: Dump) -> Iterator[Line]:
    yield Line(f"{dump['code']} {dump['meaning']}, at {duration(dump['time_ns'])}")
    place = f"device {dump['device']}, {_stream(dump['stream'])}, hardware task {dump['task']}"
    yield Line(f"task {dump['task_id']}: {dump['kernel']} on {place}", dump["task_id"])
    if dump["node"] or dump["model"]:
        run = dump["model"] and f"execution {dump['execution']} of {dump['model']}"
        yield Line(", in ".join(filter(None, (dump["node"] and f"node {dump['node']}", run))), dump["task_id"])
    if dump["core_code"]:
        yield Line(f"outside a model it would be {dump['core_code']} {meaning(dump['core_code'])}")
    if core := dump["core"]:
        pipe = f", {core['pipe']} pipe" if core["pipe"] else ""
        blocks = f"block {core['block']} of {core['blocks']}"
        yield Line(f"{RESOURCE_NOUNS[core['kind']]} {core['id']}, {blocks}{pipe}, after {core['cycles']:,} cycles")
    if dump["error_bits"] is not None:
        yield Line(f"error bits {dump['error_bits']:#x}: {dump['error_bits_meaning']}")
    if dump["fatal"]:
        yield Line("It is fatal: every stream of the device stopped.")
    if dump["dropped_tasks"]:
        yield Line(f"As a consequence, {counted(dump['dropped_tasks'], 'task')} never ran to the end.")


def _operands(dump: Dump) -> Iterator[Line]:
    for operand in dump["operands"]:
        where = f"at {operand['address']:#x}" if operand["address"] is not None else operand["space"]
        where += f", allocated at {operand['allocated_at']}" if operand["allocated_at"] else ""
        yield Line(f"{operand['name']} {operand['dtype']}{operand['shape']} {where}", dump["task_id"])
        if operand["first_values"] is not None:
            more = " …" * (len(operand["first_values"]) < prod(operand["shape"]))
            yield Line(f"  {' '.join(map(number, operand['first_values']))}{more}")
        if operand["statistics"]:
            yield Line(f"  {describe(Statistics(**operand['statistics']))}")
        if operand["note"]:
            yield Line(f"  {operand['note']}")


def _memory_sections(dump: Dump) -> list[Section]:
    found = dump["out_of_memory"]
    heading, texts = blame(found)
    frames = [Frame(**at["stack"][-1]) if at["stack"] else None for at in found["lines"]]
    return [
        ("The arithmetic", [Line(f"{found['arithmetic']}.")]),
        (heading, [Line(text, None, frame) for text, frame in zip(texts, frames, strict=True)]),
        ("What to do", [Line(found["advice"])]),
        (f"Requested by {dump['report_call']} at", _stack(dump, dump["launch_stack"])),
    ]


def _instruction_sections(dump: Dump) -> list[Section]:
    found, buffers = dump["instruction"], []
    frame = Frame(found["file"], found["line"], found["function"])
    for one in found["buffers"]:
        buffers.append(Line(f"{one['name']} {one['dtype']}{one['shape']} at {one['address']:#x} in {one['space']}"))
        if one["first_values"]:
            buffers.append(Line(f"  {' '.join(map(number, one['first_values']))}" + " …" * (prod(one["shape"]) > 16)))
    lines = [Line(f"{found['instruction']}: {found['text']}", dump["task_id"])]
    lines.append(Line(f"{frame.site} in {frame.function}", dump["task_id"], frame, found["code"]))
    return [("The instruction (`into` goes there)", lines), ("On-chip buffers", buffers)][: 1 + bool(buffers)]


def _fault_sections(dump: Dump) -> list[Section]:
    sections: list[Section] = _instruction_sections(dump) if dump.get("instruction") else []
    if dump["written_by"] is not None:
        hops = [Line(hop["text"], hop["task_id"], None, hop["code"]) for hop in dump["written_by"]]
        sections.append(("The bad value was written by", hops or [Line("no task: that memory was never written")]))
    sections.append(("Launched at", _stack(dump, dump["launch_stack"], dump["task_id"])))
    if dump["report_stack"] is None:
        sections.append(("Reported", [Line("never: no later call returned this code to the program")]))
    else:
        sections.append((f"Reported by {dump['report_call']} at", _stack(dump, dump["report_stack"])))
    if nearest := dump["nearest_allocation"]:
        title = f"Nearest buffer ({size(nearest['size_bytes'])} at {nearest['address']:#x}) allocated at"
        sections += [
            (title, _stack(dump, nearest["alloc_stack"])),
            ("And freed at", _stack(dump, nearest["free_stack"] or [])),
        ]
    return [*sections, (f"Fault ({dump['source']})", list(_fault(dump))), ("Operands", list(_operands(dump)))]


def _logged_place(dump: Dump) -> Iterator[Line]:
    ids = {"device": dump["device"], "stream": dump["stream"], "hardware task": dump["task"]}
    if place := ", ".join(f"{name} {value}" for name, value in ids.items() if value is not None):
        yield Line(f"{dump['kernel']} on {place}" if dump["kernel"] else place, dump["task_id"])
    if dump["cores"]:
        yield Line(f"{dump['core_kind'] or 'core'} {', '.join(map(str, dump['cores']))}")
    if dump["pc_start"] and dump["pc_current"]:
        yield Line(f"at pc {dump['pc_current']}, in a kernel that starts at {dump['pc_start']}")
    who = [f"{noun} {', '.join(map(str, dump[noun + 's']))}" for noun in ("rank", "device") if dump[noun + "s"]]
    if dump["line"]:
        yield Line(f"{dump['file']}, line {dump['line']}" + f", at {dump['logged_at']}" * bool(dump["logged_at"]))
    if who:
        yield Line(f"reported by {'; '.join(who)}")
    if dump["dump_file"] and not dump["dump"]:
        yield Line(f"Its tensors were dumped. Give this file beside the log: {dump['dump_file']}")


def _logged_sections(dump: Dump) -> list[Section]:
    memory = dump["out_of_memory"]
    sections = (
        [("The arithmetic", [Line(f"{memory['arithmetic']}.")]), ("What to do", [Line(memory["advice"])])]
        if memory
        else []
    )
    tensors = [
        Line(f"{name} {t['dtype']}{t['shape']} {t['format']} at {t['address']}") for name, t in dump["tensors"].items()
    ]
    sections += [
        ("Where", list(_logged_place(dump))),
        ("The codes", [Line(text) for text in dump["explanations"]]),
        ("Operands", list(_operands(dump)) or tensors),
        ("What a log cannot tell", [Line(text) for text in dump["cannot_tell"]] * bool(dump["line"])),
    ]
    return [(title, lines) for title, lines in sections if lines]


def no_fault(trace: Trace) -> str:
    if "log" in trace.meta.get("imported", "").split():
        return "The log tells of no fault. Those are in the debug plog, not the run plog."
    return (
        "These files hold no fault. Open the run's log."
        if trace.is_imported
        else "No device fault happened in this run."
    )


def outline(dump: Dump) -> list[Section]:
    if "cannot_tell" in dump:
        return _logged_sections(dump)
    sections = _memory_sections(dump) if dump["out_of_memory"] else _fault_sections(dump)
    before = [
        Line(
            f"task {t['task_id']} {t['name']} on {_stream(t['stream'])}, {t['status']}, {t['site']}",
            t["task_id"],
        )
        for t in dump["tasks_before"]
    ]
    sections += [
        ("Tasks just before", before),
        ("Streams", stream_lines(dump["streams"])),
        ("Events", event_lines(dump["events"])),
        ("Pools", pool_lines(dump["pools"])),
    ]
    return [(title, lines) for title, lines in sections if lines]


def _body(dump: Dump) -> list[str]:
    found = []
    for title, lines in outline(dump):
        found += [
            f"{title}:",
            *(f"  {line.text}" + (f":  {line.code}" if line.code else "") for line in lines),
        ]
    return [plain(line) for line in found]


def _label(dump: Dump) -> str:
    role = role_text(dump["id"], dump["caused_by"])
    what = " on ".join(str(part) for part in (dump["code"], dump["chip"]) if part not in (None, "unknown"))
    return plain(f"Fault {dump['id']}, {role}{': ' * bool(what)}{what} ({dump['source']})")


def as_text(dump: Dump) -> str:
    return "\n".join([plain(headline(dump)), _label(dump), "", *_body(dump)])


def as_markdown(dump: Dump) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>#|&~])", r"\\\1", text)

    body = "\n".join(_body(dump))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", body)), default=0))
    return f"### {escaped(plain(headline(dump)))}\n\n{escaped(_label(dump))}\n\n{fence}text\n{body}\n{fence}\n"


def all_as_text(dumps: list[Dump], markdown: bool) -> Iterator[str]:
    """The same logged fault on several devices is told once, and so is what a log cannot tell."""
    told: dict[tuple[object, ...], Dump] = {}
    for dump in dumps:
        if "cannot_tell" in dump:
            first = told.setdefault((dump["kernel"], dump["message"]), dump)
            if first is not dump:
                yield plain(
                    f"Fault {dump['id']} is the same as fault {first['id']}: {next(_logged_place(dump), Line('')).text}"
                )
                continue
            dump = dump | {"cannot_tell": dump["cannot_tell"] * (len(told) == 1)}
        yield (as_markdown if markdown else as_text)(dump)
