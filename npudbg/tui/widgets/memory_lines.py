"""The text of the Memory tab: its headline, holders, pools and holes, and the life of one block."""

from typing import Any

import numpy as np

from npudbg.analysis.memory import failures, report
from npudbg.analysis.memory.history import hole_sizes
from npudbg.analysis.memory.holders import Holder
from npudbg.analysis.memory.moment import Blocks, MemoryMoment
from npudbg.text import sentence, size
from npudbg.trace.queries.task_conditions import all_of, submitted_between
from npudbg.trace.queries.values import touches_range
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID, Moment
from npudbg.tui.messages import Go
from npudbg.tui.widgets.lines import SERIES_INKS, Line, Span, bar, line, meter

_MOST_HOLDERS = 200
_SHARE_WORTH_NAMING = 0.05
_MOST_USES = 30
_NARROW_COLUMNS = ("reserved", "allocated", "largest free", "frag")
_WIDTH_FOR_ALL_COLUMNS = 100


def _line_of(trace: Trace, stack_id: int | None) -> Go | None:
    frames = trace.stack(stack_id)
    return Go(None, frames[trace.telling_depth(stack_id)]) if frames else None


def _at_site(trace: Trace, text: str, stack_id: int | None) -> Line:
    return line(f"{text} {trace.site(stack_id)}", "", _line_of(trace, stack_id))


def headline(trace: Trace, now: MemoryMoment, time_ns: int) -> list[Line]:
    """Say what this moment is, and what holds the most."""
    if failure := now.failure:
        request = f"✖ {size(failure['requested_bytes'])} could not be allocated at {failure['site']}: "
        return [
            Line([(request, "fail"), (failure["verdict"], "fail strong")]),
            line(f"{sentence(failure['arithmetic'])}."),
            line(failure["advice"], "ok"),
        ]
    is_peak = now.usage is not None and time_ns == now.usage.peak_ns
    spans: list[Span] = [("The peak: ", "accent strong")] if is_peak else []
    spans += [(size(now.allocated_bytes), "strong"), (" allocated", "")]
    if now.reserved_bytes:
        spans.append((f" of {size(now.reserved_bytes)} reserved", ""))
    if now.usage and not is_peak:
        spans.append((f". The peak is {size(now.usage.allocated.max())}: P goes there", "muted"))
    spans.append((".", ""))
    largest = next((holder for holder in now.holders if not holder.name.startswith("(")), None)
    if largest and (share := largest.size_bytes / max(now.allocated_bytes, 1)) >= _SHARE_WORTH_NAMING:
        spans += [(" ", ""), (largest.name, "strong"), (f" holds {size(largest.size_bytes)}, or {share:.0%}.", "")]
    return [Line(spans)]


def _growth(now: list[Holder], before: list[Holder]) -> list[Holder]:
    changes = {holder.name: holder._replace(size_bytes=-holder.size_bytes, blocks=-holder.blocks) for holder in before}
    for holder in now:
        gone = changes.get(holder.name) or Holder(holder.name, 0, 0, 0)
        changes[holder.name] = holder._replace(
            size_bytes=holder.size_bytes + gone.size_bytes, blocks=holder.blocks + gone.blocks
        )
    changed = [holder for holder in changes.values() if holder.size_bytes or holder.blocks]
    return sorted(changed, key=lambda holder: -abs(holder.size_bytes))


def holder_lines(trace: Trace, now: MemoryMoment, before: MemoryMoment | None) -> list[Line]:
    """List what holds memory now. With `before`, list how that has changed since."""
    inks = dict(zip(now.usage.layers if now.usage else (), SERIES_INKS, strict=False))
    lines = []
    for holder in (_growth(now.holders, before.holders) if before else now.holders)[:_MOST_HOLDERS]:
        ink = inks.get(holder.name, "host")
        if before:
            sign = "+" if holder.size_bytes >= 0 else "−"
            right = [(f" {holder.blocks:+,}× ", "muted"), (f"{sign + size(abs(holder.size_bytes)):>11}", "")]
        else:
            share = holder.size_bytes / max(now.allocated_bytes, 1)
            right = [
                (f" {holder.blocks:,}×" if holder.blocks else "", "muted"),
                (f"{size(holder.size_bytes):>11} ", ""),
            ]
            right += [*meter(share, ink, 8), (f"{share:>5.0%}", "")]
        name = (holder.name, "muted" if holder.name.startswith("(") else "")
        frames = trace.stack(holder.stack_id) if now.grouping == "line" else ()
        code = trace.code(frames[trace.telling_depth(holder.stack_id)]) if frames else None
        lines.append(Line([("█ ", ink), name, (f"  {code or ''}", "muted")], right, _line_of(trace, holder.stack_id)))
    if before:
        return lines or [line("No change. Move the cursor.", "muted")]
    why = (
        "These files do not say what holds it."
        if now.allocated_bytes or now.reserved_bytes
        else "Nothing is allocated."
    )
    return lines or [line(why, "muted")]


def pool_table(pools: list[dict[str, Any]], width: int) -> tuple[Line, list[Line]]:
    """Return the header and the rows. A column in which no pool has a value is left out."""
    columns = {
        title: key
        for title, key in report.POOL_COLUMNS.items()
        if (width >= _WIDTH_FOR_ALL_COLUMNS or title in _NARROW_COLUMNS) and any(one[key] is not None for one in pools)
    }

    def cells(texts: list[str], ink: str) -> list[Span]:
        widths = [5 if title == "frag" else max(len(title), 9) for title in columns]
        return [(f"  {text:>{width}}", ink) for text, width in zip(texts, widths, strict=True)]

    rows = []
    for pool in pools:
        texts = [report.pool_cell(pool, key) for key in columns.values()]
        rows.append(Line([(report.pool_name(pool), "")], cells(texts, "" if pool["reserved_bytes"] else "muted")))
    return Line([("pool", "muted")], cells(list(columns), "muted")), rows


def free_size_lines(blocks: Blocks, width: int) -> list[Line]:
    """List the free bytes by the size of the hole that they are in, in steps of four."""
    holes = hole_sizes(blocks.layouts)
    classes = (np.log2(np.maximum(holes, 1)) // 2).astype(int)
    counts = np.bincount(classes)
    totals = np.bincount(classes, holes)
    lines = []
    for index in np.flatnonzero(counts)[::-1]:
        left = [(f"≥{size(4 ** int(index)):>8} ", "muted"), (bar(totals[index] / totals.max(), width - 30), "vector")]
        lines.append(Line(left, [(f" {counts[index]:,}× {size(totals[index]):>9}", "")]))
    return lines or [line("No pool has a hole.", "muted")]


def life_lines(trace: Trace, allocation_id: int) -> list[Line]:
    """Tell who allocated a block, who used it, and who freed it."""
    found = trace.allocation(allocation_id)
    sizes = f"{size(found.size_bytes)} requested, {size(found.actual_bytes)} taken"
    owners = [f"{found.name or 'unnamed'} {found.purpose}"]
    if found.context_id is not None:
        owners.append(f"context {found.context_id}")
    if found.stream is not None:
        owners.append(f"stream {found.stream}")
    lines = [line(f"{sizes} at {found.address:#x} in {found.pool}", "strong"), line(", ".join(owners), "muted")]
    lines.append(_at_site(trace, f"Allocated at {trace.when(found.alloc_ns)}, by", found.alloc_stack_id))
    if found.free_ns is None:
        lines.append(line("Never freed.", "warn"))
    else:
        lines.append(_at_site(trace, f"Freed at {trace.when(found.free_ns)}, by", found.free_stack_id))
    overlaps = touches_range(found.address, found.address + found.size_bytes)
    uses_it = all_of(overlaps, submitted_between(found.alloc_ns, found.free_ns or LAST_ID))
    uses = list(trace.tasks_from(Moment(found.alloc_ns, 0), True, *uses_it, limit=_MOST_USES + 1))
    for task in uses[:_MOST_USES]:
        text = f"  used by task {task.id} {trace.plan_of(task).title}, {trace.site(task.stack_id)}"
        lines.append(line(text, "", Go(task.id)))
    if len(uses) > _MOST_USES:
        lines.append(line("  and by later tasks", "muted"))
    elif not uses and trace.extent[0]:
        lines.append(line("  used by no task", "muted"))
    return lines


def hole_lines(trace: Trace, blocks: Blocks, address: int) -> list[Line]:
    """Tell which blocks keep the hole at an address from growing."""
    history = blocks.history
    for layout in blocks.layouts:
        starts, stops = layout.holes
        index = int(np.searchsorted(stops, address, "right"))
        if index == len(starts) or starts[index] > address:
            continue
        title = line(f"{size(stops[index] - starts[index])} free at {starts[index]:#x} in {layout.pool.name}", "strong")
        pins = []
        for block in failures.pins(history, layout, starts[index : index + 1], stops[index : index + 1]):
            side = "below" if history.address[block] < starts[index] else "above"
            text = f"Pinned {side} by {size(history.size[block])} from"
            pins.append(_at_site(trace, text, int(history.events["stack"][block])))
        return [title, *(pins or [line("No block pins it: all of it can go back to the device.")])]
    return [line("No pool has reserved these addresses.")]
