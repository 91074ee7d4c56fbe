"""Reads the folders of `msprof op`: OpBasicInfo.csv names a kernel, and the tables beside it count its blocks."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from npudbg.formats import descriptions
from npudbg.formats.builder import Builder
from npudbg.formats.runs import Run
from npudbg.formats.summaries import counter_columns_of, finish_table
from npudbg.formats.tables import Table

_TASK_TYPES = {"vector": "AI_VECTOR_CORE", "cube": "AI_CORE", "mix": "MIX_AIC"}
Blocks = dict[tuple[int, str], dict[str, float]]
"""The counters of each block and core."""


def _read_blocks(builder: Builder, table: Table, blocks: Blocks) -> None:
    counters = counter_columns_of(table)
    count = 0
    for row in table:
        block = table.identifier(row, "block_id")
        if block is None:
            table.skip(row)
            continue
        count += 1
        values = zip(counters.values(), table.floats(row, list(counters)), strict=True)
        core = (table.text(row, "sub_block_id") or "").lower()
        blocks[block, core] |= {name: value for name, value in values if math.isfinite(value)}
    finish_table(builder, table, count)


def _write_counters(builder: Builder, task_id: int, blocks: Blocks) -> None:
    """Write each block's counters, and their means as those of the whole kernel."""
    by_metric = defaultdict(list)
    for (block, core), counters in blocks.items():
        for metric, value in counters.items():
            builder.add_block_counter(task_id, block, core, metric, value)
            by_metric[metric].append(value)
    for metric, values in by_metric.items():
        builder.write_task_counters([task_id, builder.name(metric), round(fmean(values), 6)])


def _write_kernels(builder: Builder, run: Run, table: Table) -> list[int]:
    task_ids = []
    for row in table:
        duration_ns = table.nanoseconds(row, "Task Duration")
        if duration_ns is None or duration_ns < 0:
            table.skip(row)
            continue
        about = {
            "Kind": "kernel",
            "Task Type": _TASK_TYPES.get((table.text(row, "Op Type") or "").lower()),
            "Block Num": table.integer(row, "Block Dim"),
            "Mix Block Num": table.integer(row, "Mix Block Dim"),
        }
        stream_id = builder.stream(run.process_id, builder.device(run, table.identifier(row, "Device Id")), None)
        work = descriptions.work_of(table.text(row, "Op Name"), about)
        task_ids.append(builder.write_untimed_task(work, stream_id, duration_ns))
    finish_table(builder, table, len(task_ids))
    return task_ids


def write_op_profiles(builder: Builder, run: Run) -> None:
    """Write each profiled launch as a task. The files have no start times, so the tasks follow one another."""
    blocks_by_folder: dict[Path, Blocks] = defaultdict(lambda: defaultdict(dict))
    for source in run.of_kind("op_blocks"):
        _read_blocks(builder, Table(source), blocks_by_folder[source.path.parent])
    for source in run.of_kind("op_basic_info"):
        task_ids = _write_kernels(builder, run, Table(source))
        if len(task_ids) == 1 and source.path.parent in blocks_by_folder:
            _write_counters(builder, task_ids[0], blocks_by_folder.pop(source.path.parent))
    for source in run.of_kind("op_blocks"):
        if not run.of_kind("op_basic_info"):
            raise source.refuse(
                "counts the blocks of a kernel that it does not name", "Give its folder, with OpBasicInfo.csv"
            )
        if source.path.parent in blocks_by_folder:
            builder.note(source, "skipped", "no OpBasicInfo.csv with one kernel lies beside it")
