"""Writes the profiles of a job's ranks as torch_npu does, with a slow rank or link planted in them."""

import json
from pathlib import Path

START_US = 1_770_000_000_000_000
KERNELS_HEADER = "Step Id,Device_id,Name,Type,Accelerator Core,Start Time(us),Duration(us)\n"


def groups_of(rank, count, width):
    """Return a rank's two groups: its `width` neighbours, and every `width`-th rank."""
    first = rank - rank % width
    return [list(range(first, first + width)), list(range(rank % width, count, width))]


def simulate(count, steps, width, compute_us, idle_us, transit_us):
    """Return each rank's kernels and collectives. In a step it computes, then all-reduces within each of its groups."""
    now = [0] * count
    kernels = [[] for _ in now]
    collectives = [[] for _ in now]
    for step in range(1, steps + 1):
        for rank in range(count):
            now[rank] += idle_us(rank, step)
            kernels[rank].append((step, now[rank], compute_us(rank, step)))
            now[rank] += kernels[rank][-1][2]
        for level in (0, 1):
            for group in {tuple(groups_of(rank, count, width)[level]) for rank in range(count)}:
                if len(group) > 1:
                    end = max(now[rank] for rank in group) + max(map(transit_us, group))
                    for rank in group:
                        collectives[rank].append((step, 7000 + 2000 * group[0] + level, now[rank], end - now[rank]))
                        now[rank] = end
    return kernels, collectives


def write_job(folder, count, steps=3, width=1, compute_us=None, idle_us=None, transit_us=None):
    """Write the folders. Each node's clock is off by some seconds, and all groups' names have the same digits."""
    transit_us = transit_us or (lambda rank: 1000)
    compute_us = compute_us or (lambda rank, step: 20_000 + (rank * 7 + step * 131) % 300)
    kernels, collectives = simulate(count, steps, width, compute_us, idle_us or (lambda rank, step: 100), transit_us)
    for rank in range(count):
        zero = START_US + rank // 8 * 3_000_000
        output = Path(folder, f"node{rank // 8}_{rank}_ascend_pt", "ASCEND_PROFILER_OUTPUT")
        output.mkdir(parents=True)
        (output.parent / f"profiler_info_{rank}.json").write_text(json.dumps({"config": {}, "rank_id": rank}))
        rows = [(step, "aclnnMm", "MatMulV2", "AI_CORE", start, time) for step, start, time in kernels[rank]]
        by_step = {}
        for step, group, start, time in collectives[rank]:
            name = f"hcom_allReduce__{group % 1000}_{step}_1"
            rows.append((step, name, "hcom_allReduce_", "COMMUNICATION", start, time))
            times = {
                "Start Timestamp(us)": zero + start,
                "Elapse Time(ms)": time / 1000,
                "Transit Time(ms)": transit_us(rank) / 1000,
            }
            facts = {
                "Communication Time Info": times,
                "Communication Bandwidth Info": {"HCCS": {"Transit Size(MB)": 20}},
            }
            by_step.setdefault(f"step{step}", {"collective": {}})["collective"][f"{name}@{group}"] = facts
        lines = [
            f"{step},{rank % 8},{name},{kind},{core},{zero + start}.000\t,{time}\n"
            for step, name, kind, core, start, time in rows
        ]
        (output / "kernel_details.csv").write_text(KERNELS_HEADER + "".join(lines))
        (output / "communication.json").write_text(json.dumps(by_step))
    return Path(folder)


def slower(ranks, usual_us, slow_us):
    return lambda rank, step=None: slow_us if rank in ranks else usual_us


def timeline_with_waits(member, waits_us, transfers_us=()):
    """Return a timeline of one kernel and one all-reduce, in which a member waits this long for each peer."""
    names = {8: "Ascend Hardware", 9: "HCCL"}
    events = [{"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}} for pid, name in names.items()]
    kernel = {"Task Type": "AI_CORE", "Task Id": 1}
    events.append({"ph": "X", "name": "mm", "pid": 8, "tid": 2, "ts": START_US, "dur": 5000, "args": kernel})
    start = {"ph": "X", "pid": 9, "ts": START_US + 5000}
    longest_us = max([*waits_us.values(), *dict(transfers_us).values()])
    events.append(start | {"name": "hcom_allReduce__400_0_1", "tid": 0, "dur": longest_us + 500})
    for name, times_us in (("Notify_Wait", waits_us), ("Memcpy", dict(transfers_us))):
        for peer, time_us in times_us.items():
            args = {"src rank": member, "dst rank": peer, "size(Byte)": 20_000_000, "link type": "HCCS"}
            events.append(start | {"name": name, "tid": 1 + peer, "dur": time_us, "args": args})
    return json.dumps(events)


def write_op_folder(folder):
    Path(folder).mkdir(parents=True)
    Path(folder, "OpBasicInfo.csv").write_text(
        "Op Name,Op Type,Task Duration(us),Block Dim,Mix Block Dim,Device Id,Pid,\nscale,mix,120.5,2,4,1,42,\n"
    )
    Path(folder, "PipeUtilization.csv").write_text(
        "block_id,sub_block_id,aic_time(us),aic_mac_ratio,aiv_time(us),aiv_scalar_ratio,\n"
        "0,cube0,10,0.1,NA,NA,\n0,vector0,NA,NA,120,0.9,\n1,cube0,10,0.1,NA,NA,\n1,vector0,NA,NA,40,0.7,\n"
    )
    Path(folder, "L2Cache.csv").write_text(
        "block_id,sub_block_id,aiv_total_hit_rate(%),\n0,vector0,55,\n1,vector0,NA,\n"
    )
    return folder
