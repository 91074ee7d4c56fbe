"""Under --timing-only: what the program is told when it reads a value."""

from npudbg.frontends.pytorch.session import Session

_BRANCHES_TO_WARN = 100
_BRANCHES_TO_STOP = 2000


def warn(session: Session) -> None:
    session.cluster.tell(
        "under --timing-only no values are computed, so every value that the program reads from the npu is 0. "
        "A branch or a shape that depends on one may differ from a real run's."
    )


def count_branch(session: Session) -> None:
    """Count a read of a flag, and stop a loop that waits for one, which would never end."""
    stack_id = session.gate.stacks.capture()
    session.branches[stack_id] += 1
    if session.branches[stack_id] in (_BRANCHES_TO_WARN, _BRANCHES_TO_STOP):
        text = (
            f"{session.cluster.recording.site(stack_id)} has tested a value of the npu {session.branches[stack_id]:,} "
            "times, and under --timing-only it is always False. If a loop waits for it, give that a fixed length."
        )
        if session.branches[stack_id] == _BRANCHES_TO_STOP:
            raise RuntimeError(text)
        session.cluster.tell(text)
