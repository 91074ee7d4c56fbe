"""The watchdog and the flight recorder: what a process remembers of its collectives, and says when one fails."""

import itertools
import json
import os
import pickle
import signal
import sys
import time
import traceback
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch

from npudbg.diagnosis.trailers import with_trailer
from npudbg.frontends.pytorch.distributed.settings import Settings
from npudbg.frontends.pytorch.session import Session, current, plain_entry
from npudbg.runtime.services import groups
from npudbg.runtime.services.groups import Failure, Progress
from npudbg.runtime.state.remote import stays_here
from npudbg.trace.recording import is_own_frame

_LEAST_KEPT = 4096
_MILLISECOND = timedelta(milliseconds=1)
_ENDS_THE_PROCESS = (1, 3)
_watch = plain_entry("hccl.watchdog", groups.watch, "local")
_progress = plain_entry("hccl.flight_recorder", groups.progress, "local")


@dataclass(eq=False)
class Counters:
    """A group as the watchdog knows it."""

    id: int
    name: str
    rank: int
    job_ranks: Sequence[int]
    limit: timedelta
    description: str = ""
    operations: int = 0
    collectives: int = 0
    transfers: int = 0

    @property
    def prefix(self) -> str:
        description = f" ({self.description})" if self.description not in ("", "undefined") else ""
        return f"[PG {self.name}{description} Rank {self.rank}]"


@dataclass
class Record:
    id: int
    group: Counters
    op_type: str
    elements: tuple[int, int]
    sequence: int
    facts: dict[str, Any] = field(default_factory=dict)
    """The collective's entry in the flight recorder, if the recorder is on."""


def _described(side: str, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    dtypes = [tensor.type().rpartition(".")[2].removesuffix("Tensor") for tensor in tensors]
    return {f"{side}_sizes": [list(tensor.shape) for tensor in tensors], f"{side}_dtypes": dtypes}


def _frames() -> list[dict[str, Any]]:
    walked = [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]
    frames = [{"name": code.co_name, "filename": code.co_filename, "line": line} for code, line in walked]
    return [frame for frame in frames if not is_own_frame(str(frame["filename"]))]


class Watchdog:
    """One serves all the groups of a process."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.settings = Settings()
        self.groups: list[Counters] = []
        self.failure: str | None = None
        """The text of the first timeout."""
        self._records: OrderedDict[int, Record] = OrderedDict()
        self._ids = itertools.count()
        _watch(session, stays_here(self._on_failure), self.settings.recorded_entries)

    def note(
        self,
        group: Counters,
        op_type: str,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        is_batch: bool,
    ) -> Record:
        """Count an operation that is about to be queued."""
        is_p2p = op_type in ("SEND", "RECV") or is_batch
        group.operations += 1
        if is_p2p:
            group.transfers += 1
        else:
            group.collectives += 1
        elements = sum(one.numel() for one in inputs), sum(one.numel() for one in outputs)
        record = Record(next(self._ids), group, op_type, elements, group.operations)
        if self.settings.recorded_entries:
            record.facts = _described("input", inputs) | _described("output", outputs)
            record.facts |= {
                "collective_seq_id": group.collectives,
                "p2p_seq_id": group.transfers,
                "is_p2p": is_p2p,
                "profiling_name": "hccl:coalesced" if is_batch else "",
                "time_created_ns": time.time_ns(),
                "frames": _frames(),
            }
        self._records[record.id] = record
        if len(self._records) > max(self.settings.recorded_entries, _LEAST_KEPT):
            self._records.popitem(last=False)
        return record

    def _on_failure(self, failure: Failure) -> None:
        record = self._records.get(failure.record_id)
        if self.failure or record is None:
            return
        group = record.group
        limit_ms = group.limit // _MILLISECOND
        work = f"SeqNum={record.sequence}, OpType={record.op_type}, NumelIn={record.elements[0]}, "
        work += f"NumelOut={record.elements[1]}, Timeout(ms)={limit_ms}"
        self.failure = (
            f"[Rank {group.rank}] Watchdog caught collective operation timeout: WorkHCCL({work}) ran for "
            f"{max(failure.waited_ns // 10**6, limit_ms)} milliseconds before timing out."
        )
        if self.settings.dumps_on_timeout and self.settings.recorded_entries:
            with open(f"{self.settings.dump_prefix}{group.job_ranks[group.rank]}", "wb") as file:
                pickle.dump(self.dump(), file)
        if self.settings.error_handling:
            self._report(group, failure)

    def _report(self, group: Counters, failure: Failure) -> None:
        ends_process = self.settings.error_handling in _ENDS_THE_PROCESS
        text = f"{group.prefix} {self.failure}"
        if ends_process:
            text += f"\n{group.prefix} To avoid data inconsistency, we are taking the entire process down."
        sys.stdout.flush()
        sys.stderr.write(f"{with_trailer(text, 'ERR02011')}\nnpudbg: {failure.cause} (error {failure.code}).\n")
        sys.stderr.flush()
        if ends_process:
            signal.signal(signal.SIGABRT, signal.SIG_DFL)
            os.abort()

    def _entry(self, record: Record, progress: Progress) -> dict[str, Any]:
        created_ns = record.facts["time_created_ns"]
        started_ns = progress.started_ns if self.settings.names_late_ranks else None
        state = "scheduled" if started_ns is None else "started"
        entry = record.facts | {
            "record_id": record.id,
            "pg_id": record.group.id,
            "process_group": (record.group.name, record.group.description),
            "op_id": record.sequence,
            "state": state if progress.ended_ns is None else "completed",
            "time_discovered_started_ns": None if started_ns is None else created_ns + started_ns,
            "time_discovered_completed_ns": None if progress.ended_ns is None else created_ns + progress.ended_ns,
            "retired": progress.ended_ns is not None,
            "timeout_ms": record.group.limit // _MILLISECOND,
        }
        if started_ns is not None and progress.ended_ns is not None:
            entry["duration_ms"] = (progress.ended_ns - started_ns) / 1e6
        return entry

    def dump(self) -> dict[str, Any]:
        progress = _progress(self.session)
        entries = [self._entry(self._records[at], one) for at, one in progress.items() if at in self._records]

        def last(group: Counters, *states: str) -> int:
            return max(
                (one["op_id"] for one in entries if one["pg_id"] == group.id and one["state"] in states), default=-1
            )

        config = {
            one.name: {"name": one.name, "desc": one.description, "ranks": str(list(one.job_ranks))}
            for one in self.groups
        }
        status = {
            str(group.id): {
                "last_enqueued_collective": group.operations or -1,
                "last_started_collective": last(group, "started", "completed")
                if self.settings.names_late_ranks
                else -1,
                "last_completed_collective": last(group, "completed"),
            }
            for group in self.groups
        }
        return {"version": "2.4", "source": "simulated", "pg_config": config, "pg_status": status, "entries": entries}


_latest: list[Watchdog] = []


def watchdog() -> Watchdog:
    if not _latest or _latest[0].session is not current():
        _latest[:] = [Watchdog(current())]
    return _latest[0]


def _chosen(collectives: bool, stacks: bool, only_active: bool) -> dict[str, Any]:
    dump = watchdog().dump()
    entries = [entry for entry in dump.pop("entries") if not (only_active and entry["retired"])]
    if collectives:
        dump["entries"] = [{key: value for key, value in one.items() if stacks or key != "frames"} for one in entries]
    return dump


def dump_trace(includeCollectives: bool = True, includeStackTraces: bool = True, onlyActive: bool = False) -> bytes:
    return pickle.dumps(_chosen(includeCollectives, includeStackTraces, onlyActive))


def dump_trace_json(includeCollectives: bool = True, onlyActive: bool = False) -> bytes:
    return json.dumps(_chosen(includeCollectives, False, onlyActive)).encode()
