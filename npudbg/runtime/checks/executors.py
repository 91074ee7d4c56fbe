"""Findings about aclnn's executors, workspaces and host objects."""

from npudbg.runtime.checks.accesses import call_site
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.process import HostThread
from npudbg.text import counted
from npudbg.trace.rows import Site


def dead_object_used(me: HostThread, noun: str, stack_id: int, how: str, is_destroying: bool) -> None:
    finding = me.cluster.findings.first("bad-free" if is_destroying else "use-after-free", me.call.stack_id, stack_id)
    if finding is None:
        return
    here = at(me.call.stack_id)
    if "launch" in how:
        advice = "An executor runs once. Plan it again, or call aclSetAclOpExecutorRepeatable before the launch."
    elif "list" in how:
        advice = "A list owns its members. Destroy only the list, and only after their last use."
    elif is_destroying:
        advice = "Destroy it once. A list destroys its members too."
    else:
        advice = f"Destroy it only after {here}."
    verb = "destroys" if is_destroying else "uses"
    finding.tell(
        f"The call at {here} {verb} an {noun} that was {how} at {at(stack_id)}. A card may crash on that.",
        advice,
        [call_site(me, "call", f"the call {verb} it"), Site("freed", stack_id, f"it is {how}")],
    )


def workspace_too_small(me: HostThread, op_type: str, given_bytes: int, needed_bytes: int) -> None:
    if finding := me.cluster.findings.first("out-of-bounds", me.call.stack_id, "workspace"):
        here = at(me.call.stack_id)
        finding.tell(
            f"{op_type} ({here}) gets a workspace of {counted(given_bytes, 'byte')}, but its first phase asked for "
            f"{needed_bytes:,}. On a card its kernel would write past the end.",
            f"Allocate the size that {op_type}GetWorkspaceSize returns, and pass both at {here}.",
            [call_site(me, "call", "the operator is launched")],
        )


def workspace_overlaps(me: HostThread, op_type: str, parameter: str) -> None:
    """Warn only, since a card's kernel may ask for no workspace here, or be done with it in time."""
    if finding := me.cluster.findings.first("use-after-free", me.call.stack_id, "workspace"):
        here = at(me.call.stack_id)
        finding.tell(
            f"The workspace of {op_type} ({here}) overlaps its tensor {parameter}, which a kernel may overwrite.",
            f"Keep the memory of {parameter} out of the pool that the workspace comes from until after {here}.",
            [call_site(me, "call", "the operator is launched")],
            is_error=False,
        )
