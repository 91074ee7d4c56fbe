"""Tells which process wrote a line, from the prefixes that launchers add and from the ids in the messages."""

import re
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from npudbg.formats.logs.lines import Line

_PREFIX = re.compile(
    r"""\s?(?:
      \[rank(?P<rank>\d{1,6})\]:?                                                   # PyTorch
    | \[(?P<slot>[A-Za-z_]{0,20}\d{1,6})\]:                                         # torchrun --tee
    | \[\d{1,6},(?P<mpi_rank>\d{1,6})\]<std(?:out|err)>:                            # mpirun
    | \((?P<actor>[^()]{0,120}?)\bpid=(?P<pid>\d{1,9})(?:,\ ?ip=(?P<ip>[^\s)]{1,45}))?\)  # Ray and vLLM
    | \[(?P<pod>pod/[^\]\s]{1,300})\]                                               # kubectl --prefix
    | (?P<service>[\w.-]{1,63})\ {1,30}\|(?=\ )                                     # docker compose
    | (?P<host>\d{1,3}(?:\.\d{1,3}){3}|(?:worker|node|master|host)[\w.-]{0,40}):(?=\ )  # pdsh
    | \ {0,4}(?P<task>\d{1,5}):(?=\ )                                               # srun --label
    | \d{4}-\d\d-\d\dT[\d:.]{8,20}(?:Z|[+-]\d\d:?\d\d)(?:\ std(?:out|err)\ [FP])?   # a container's time
    | \{"log":"                                                                     # docker's JSON
    | (?P<level>ERROR|CRITICAL|WARNING|INFO)\ (?P<time>\d\d-\d\d\ \d\d:\d\d:\d\d)\ \[?[\w./]{1,80}:\d{1,6}\]  # vLLM
    )""",
    re.VERBOSE,
)
_ACTORS_RANK = re.compile(r"\b(?:rank[= ]|Worker_TP|Worker_DP\d+(?:_TP\d+)?_EP)(\d{1,6})")
_PLOG_PID = re.compile(r"\] ?[A-Z_0-9]{2,20}\((\d{1,9}),|^\[(\d{1,9})\] \[\d{4}-")
_MESSAGE_PID = re.compile(r"\bPID(?:: ?|\[)(\d{1,9})")
_TRAILER = re.compile(r"\(PID: ?\d{1,9}, ?Device: ?(-?\d{1,6}), ?RankID: ?(-?\d{1,6})\)")
_OPENS_A_MESSAGE = re.compile(r"(?:Error|Exception|Warning): |NPU function error|Inner Error|^\[[EW]\d{3,4} ")
_RANK_IN_PATH = re.compile(r"(?:rank|worker|workerlog)[-_.]?(\d{1,6})(?!\d)", re.IGNORECASE)
_LOGS_OWN_FOLDERS = re.compile(r"plog|debug|run|security|logs?|ascend|device-\d+")
_LINES_TO_THE_TRAILER = 5
_MOST_PROCESSES = 100_000


class Prefixes(NamedTuple):
    """What launchers have put before a line, and the `body` that is left."""

    body: str
    host: str | None
    tag: str | None
    """Sets a process apart from the others of its host."""
    pid: int | None
    rank: int | None
    actors_rank: int | None
    """The rank in a vLLM worker's name, which counts within its engine, or over all engines that share experts."""
    level: str | None
    time: str | None


def _number(text: str | None) -> int | None:
    return None if text is None else int(text)


def prefixes_of(text: str) -> Prefixes:
    parts: dict[str, str] = {}
    at = 0
    while found := _PREFIX.match(text, at):
        parts |= {name: value for name, value in found.groupdict().items() if value is not None}
        at = found.end()
    actors_rank = _ACTORS_RANK.search(parts.get("actor", ""))
    return Prefixes(
        body=text[at:],
        host=parts.get("pod") or parts.get("ip") or parts.get("service") or parts.get("host"),
        tag=parts.get("slot") or parts.get("task"),
        pid=_number(parts.get("pid")),
        rank=_number(parts.get("rank") or parts.get("mpi_rank")),
        actors_rank=int(actors_rank[1]) if actors_rank else None,
        level=parts.get("level"),
        time=parts.get("time"),
    )


@dataclass(eq=False)
class Process:
    """A process of the job, with as much as the logs tell of it."""

    host: str | None = None
    pid: int | None = None
    rank: int | None = None
    device: int | None = None
    likely_rank: int | None = None
    """The rank that a file's or a worker's name suggests."""
    traceback: list[dict[str, Any]] = field(default_factory=list)
    """The frames of the Python traceback that it is printing, outermost first."""

    @property
    def is_anonymous(self) -> bool:
        return self.pid is None and self.rank is None


class Writers:
    """Follows the processes through the lines of any number of logs."""

    def __init__(self) -> None:
        self.processes: list[Process] = []
        self._by_pid: dict[int, list[Process]] = {}
        self._by_rank: dict[int, Process] = {}
        self._by_prefix: dict[tuple[object, ...], Process] = {}
        """The process that last wrote behind each prefix of this file."""
        self._last = Process()
        self._files_host: str | None = None
        self._files_rank: int | None = None

    def begin_file(self, path: Path) -> None:
        """Start on a file. Each node has a folder of its own, since process ids repeat between nodes."""
        folders = (folder for folder in path.absolute().parents if not _LOGS_OWN_FOLDERS.fullmatch(folder.name))
        self._files_host = str(next(folders, ""))
        ranks = _RANK_IN_PATH.findall("/".join(path.parts[-4:]))
        self._files_rank = int(ranks[-1]) if ranks else None
        self._by_prefix = {}
        self._last = self._new(self._files_host)

    def _new(self, host: str | None) -> Process:
        if len(self.processes) >= _MOST_PROCESSES:
            return self._last
        self.processes.append(Process(host, likely_rank=self._files_rank))
        return self.processes[-1]

    def _known(self, host: str | None, pid: int | None, rank: int | None) -> Process | None:
        if rank in self._by_rank:
            return self._by_rank[rank or 0]
        with_pid = [one for one in self._by_pid.get(pid or 0, ()) if one.host == host]
        if rank is not None:
            return next((one for one in with_pid if one.rank is None), None)
        return self._last if self._last in with_pid else next(reversed(with_pid), None)

    def identified(self, pid: int | None, rank: int | None, current: Process | None = None) -> Process:
        """Return the process with these ids. The current one takes them if it has no others."""
        host = current.host if current else self._files_host
        process = self._known(host, pid, rank)
        if process is None:
            is_free = current is not None and current.pid in (None, pid) and (rank is None or current.rank is None)
            process = current if current and is_free else self._new(host)
        if pid is not None and process.pid is None:
            process.pid = pid
            self._by_pid.setdefault(pid, []).append(process)
        if rank is not None and process.rank is None:
            process.rank = rank
            self._by_rank[rank] = process
        return process

    def of(self, line: Line, prefixes: Prefixes) -> Process:
        """Return the process that wrote a line. A line that names none goes on from the last with its prefix."""
        pid, rank, device = _ids_in(prefixes.body)
        if pid is None and _OPENS_A_MESSAGE.search(prefixes.body):
            pid, rank, device = _ids_ahead(line, prefixes)
        rank = rank if prefixes.rank is None else prefixes.rank
        key = prefixes.host, prefixes.tag, prefixes.pid, prefixes.rank
        has_prefix = any(part is not None for part in key)
        process = self._by_prefix.get(key) if has_prefix else self._last
        if process is None:
            process = self._by_rank.get(-1 if rank is None else rank) or self._new(prefixes.host or self._files_host)
            pid = prefixes.pid if pid is None else pid
        if pid is not None or rank is not None:
            process = self.identified(pid, rank, process)
        if device is not None:
            process.device = device
        if prefixes.actors_rank is not None:
            process.likely_rank = prefixes.actors_rank
        if len(self._by_prefix) < _MOST_PROCESSES:
            self._by_prefix[key] = process
        self._last = process
        return process

    def settle_ranks(self) -> None:
        """Give a rank to the processes that named none, from another file with their id, or else from their names."""
        for same_pid in self._by_pid.values():
            ranked = [process for process in same_pid if process.rank is not None]
            if len(ranked) == 1 and len(same_pid) == 2:
                for process in same_pid:
                    process.rank = ranked[0].rank
        if not self._by_rank:
            pids_by_rank: dict[int | None, set[int]] = {}
            for process in self.processes:
                if process.pid is not None:
                    pids_by_rank.setdefault(process.likely_rank, set()).add(process.pid)
            for process in self.processes:
                is_a_nodes_name = len(pids_by_rank.get(process.likely_rank, ())) > 1
                if process.rank is None and not is_a_nodes_name:
                    process.rank = process.likely_rank


def _ids_in(body: str) -> tuple[int | None, int | None, int | None]:
    """Return the process id, the rank and the device that a line gives for its own process."""
    found = _PLOG_PID.search(body, 0, 200) or ("PID" in body and _MESSAGE_PID.search(body))
    if not found:
        return None, None, None
    trailer = _TRAILER.search(body) if "RankID" in body else None
    device, rank = (int(text) for text in trailer.groups()) if trailer else (-1, -1)
    return int(found[found.lastindex or 0]), rank if rank >= 0 else None, device if device >= 0 else None


def _ids_ahead(line: Line, own: Prefixes) -> tuple[int | None, int | None, int | None]:
    """Return the ids in the lines just after a message's first, where torch_npu and CANN put them."""
    for text in islice(line.following(), _LINES_TO_THE_TRAILER):
        later = prefixes_of(text)
        if (later.host, later.tag, later.pid) != (own.host, own.tag, own.pid) or later.rank not in (None, own.rank):
            continue
        ids = _ids_in(later.body)
        is_of_another_rank = own.rank is not None and ids[1] not in (None, own.rank)
        if is_of_another_rank or _PLOG_PID.search(later.body, 0, 200):
            break
        if ids[0] is not None:
            return ids
        if _OPENS_A_MESSAGE.search(later.body) and "Inner Error" not in later.body:
            break
    return None, None, None
