"""Findings for device faults, and for faults that the program never heard of."""

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import Code, meaning
from npudbg.runtime.checks.accesses import name_of, stream_of
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.findings import Findings, at
from npudbg.runtime.state.work import Fault, FaultLog
from npudbg.text import sentence
from npudbg.trace.rows import Site


def _fault_site(task: Task) -> Site:
    return Site("fault", task.stack_id, f"{name_of(task)} fails with {int(task.code)}", task.id)


def _kind_of(fault: Fault) -> str:
    if "hangs" in fault.details:
        return "pipe-hazard"
    if "freed" in fault.details:
        return "use-after-free"
    if "valid" in fault.details or "overrun" in fault.details:
        return "out-of-bounds"
    return "bad-picture" if "advice" in fault.details else "device-fault"


def _tell_own_limit(findings: Findings, task: Task) -> None:
    if finding := findings.first("resource-exhausted", task.stack_id):
        summary = (
            f"npudbg has too little of this machine's memory to compute {name_of(task)} ({at(task.stack_id)}), so it "
            f"makes the task fail with {int(task.code)}. That is no fault of the program or of a card."
        )
        finding.tell(summary, "Pass --timing-only, or raise `ulimit -v` if it is set.", [_fault_site(task)])


def device_fault(findings: Findings, fault: Fault) -> None:
    """Report a fault. An injected one is the user's wish, and a remote one follows from another, so those only warn."""
    task = fault.task
    if "ended_process" in fault.details:
        return  # The finding about that process says who was waiting for it.
    if "hung" in fault.details and findings.has("collective-mismatch"):
        return  # The timeout only follows from that.
    if "on_host" in fault.details:
        _tell_own_limit(findings, task)
    elif finding := findings.first(_kind_of(fault), task.stack_id, task.code, str(fault.details.get("site"))):
        summary = f"{fault.message}. Launched at {at(task.stack_id)}, it gives {task.code} ({meaning(task.code)})."
        shows = "shows who wrote the bad index" if "valid" in fault.details else "has the details"
        advice = str(fault.details.get("advice", f"`npudbg dump` {shows}."))
        if "late_rank" in fault.details:
            advice = f"Find what holds up rank {fault.details['late_rank']}, or raise the group's timeout."
        is_error = "injected" not in fault.details and task.code != Code.SUSPECT_REMOTE_ERROR
        sites = [_fault_site(task)]
        if isinstance(line := fault.details.get("site"), tuple):
            in_kernel = sites[0]._replace(stack_id=findings.recording.stack([line]))
            sites = [in_kernel, sites[0]._replace(role="submitted", text=f"{name_of(task)} is launched")]
            summary = f"The kernel {summary}"
        finding.tell(sentence(summary), advice, sites, is_error)


def unseen_faults(cluster: Cluster) -> None:
    """Report, for each stream, the first fault whose code no call returned."""
    for process in cluster.processes:
        for faults in process.part(FaultLog).unreported.values():
            was_cut_short = process.row.exit_code not in (None, 0)
            if faults and not (faults[0].called_back or was_cut_short or "ended_process" in faults[0].details):
                with cluster.findings.about(process.id):
                    _tell_unseen(cluster.findings, faults[0].task)


def _tell_unseen(findings: Findings, task: Task) -> None:
    stream = stream_of(task)
    if stream and (finding := findings.first("unseen-error", task.stack_id)):
        summary = (
            f"{name_of(task)} ({at(task.stack_id)}) failed with {task.code} ({meaning(task.code)}), and the "
            "program never saw that code, because it never synchronised the stream afterwards."
        )
        advice = f"Synchronise {stream.full_name} before using its results or ending, and check the return code."
        finding.tell(sentence(summary), advice, [_fault_site(task)])
