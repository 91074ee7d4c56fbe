"""Messages of failed jobs, in the wordings of several releases."""

import pickle


def trailer(rank, time="11:20:00", pid=None, shown_rank=None):
    ids = f"PID:{pid or 7100 + rank}, Device:{rank % 8}, RankID:{rank if shown_rank is None else shown_rank}"
    return f"[ERROR] 2026-02-03-{time} ({ids}) ERR00100 PTA call acl api failed\n"


def failed_sync(rank, code, time="11:20:00", **ids):
    first = f"RuntimeError: sync:a.cpp:5 NPU function error: AclrtSynchronizeDeviceWithTimeout, error code is {code}\n"
    return first + trailer(rank, time, **ids)


def notify_timeout(rank, peer, member=None, size=4, group="group_name_4", **ids):
    return failed_sync(rank, 507048, **ids) + (
        f"EI0002: [PID: {ids.get('pid') or 7100 + rank}] 2026-02-03-11:20:00.120.400 The wait execution of the Notify "
        f"register times out. Reason: The Notify register has not received the Notify record from remote rank: [{peer}]"
        f". base information: [streamID:[12], taskID[907], taskType[Notify Wait], tag[AllReduce_{group}].]. group "
        f"information: [group:[{group}], user define information[], rankSize[{size}], "
        f"rankId[{rank if member is None else member}]]\n"
        "        Possible Cause: 1. An exception occurs on some NPUs, such as out of memory or a UCE ERROR.\n"
    )


def watchdog(rank, seq=482, op="ALLREDUCE", count=4096, member=None):
    return (
        f"[rank{rank}]:[E203 11:20:00.100200300 a.cpp:600] [Rank {rank if member is None else member}] Watchdog caught "
        f"collective operation timeout: WorkHCCL(SeqNum={seq}, OpType={op}, NumelIn={count}, NumelOut={count}, "
        "Timeout(ms)=600000) ran for 600010 milliseconds before timing out.\n"
    )


def out_of_memory(rank, time="10:50:00"):
    return (
        f"torch.OutOfMemoryError: NPU out of memory. Tried to allocate 4.00 GiB (NPU {rank}; 61.00 GiB total capacity; "
        "58.00 GiB already allocated; 58.00 GiB current active; 1.00 GiB free; 59.00 GiB reserved in total)\n"
    ) + trailer(rank, time)


def plog(text, module="HCCL", pid=5150, time="02:00:01", level="ERROR"):
    return f"[{level}] {module}({pid},python3):2026-01-09-{time}.100.200 [a.cc:104] [{pid}]{text}\n"


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def recorder_dump(calls, groups):
    """Return a flight recorder's pickle. A call is a group, a name, a shape and whether it has finished."""
    entries = []
    for group, name, shape, is_finished in calls:
        entries.append(
            {
                "process_group": (group, ""),
                "collective_seq_id": 1 + sum(entry["process_group"][0] == group for entry in entries),
                "profiling_name": name,
                "input_sizes": [shape],
                "input_dtypes": ["Float"],
                "state": "completed" if is_finished else "scheduled",
                "frames": [{"filename": "/srv/train.py", "line": 40 + len(entries), "name": "step"}],
            }
        )
    config = {name: {"name": name, "ranks": str(ranks)} for name, ranks in groups.items()}
    return pickle.dumps({"version": "2.4", "pg_config": config, "entries": entries})
