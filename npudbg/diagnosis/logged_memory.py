"""Verdicts on out-of-memory messages, from the few figures that they give."""

from typing import Any

from npudbg.diagnosis.kinds import MINDSPORE_POOL, WORKSPACE_POOL
from npudbg.diagnosis.verdicts import Figures, Verdict, cause_text, judge, precise_size
from npudbg.text import size

LIMITS = (
    "The message does not show the largest free block, the lines that hold the memory, or whether use grows. Its "
    "sizes are rounded.",
    "To learn those, open a snapshot from torch.npu.memory._dump_snapshot.",
)
_TRY_A_SNAPSHOT = "`npudbg memory SNAPSHOT --what-if all` shows whether an allocator setting would help."
_OUTSIDE = "The message counts as others' all that is outside PyTorch's allocator, this process's HCCL buffers too."


def _figures(sizes: dict[str, int]) -> Figures | None:
    """Return the figures of a message that gives all that a verdict needs."""
    if not sizes.keys() >= {"capacity", "free", "allocated", "reserved"}:
        return None
    return Figures(
        requested=sizes["requested"],
        total=sizes["capacity"],
        external=max(sizes["capacity"] - sizes["reserved"] - sizes["free"], 0),
        allocated=sizes["allocated"],
        in_pieces=max(sizes["reserved"] - sizes["allocated"], 0),
        allowed=sizes.get("allowed"),
    )


def _full_verdict(figures: Figures, sizes: dict[str, int]) -> Verdict:
    verdict, arithmetic, advice = judge(figures)
    if verdict == "external":
        advice += f" {_OUTSIDE}"
    elif verdict == "fragmentation":
        advice += f" {_TRY_A_SNAPSHOT}"
        awaiting_streams = sizes.get("active", 0) - figures.allocated
        if 2 * awaiting_streams > figures.in_pieces:
            arithmetic += f". Of the pieces, {size(awaiting_streams)} were freed but are still in use on other streams"
    return Verdict(verdict, arithmetic, advice)


def _workspace_verdict(sizes: dict[str, int]) -> Verdict:
    arithmetic = (
        f"An operator's workspace needs {precise_size(sizes['requested'])}, and {precise_size(sizes['free'])} of "
        f"{precise_size(sizes['capacity'])} is free. The message does not say what holds the rest"
    )
    advice = (
        "Give that operator smaller inputs, or hold less when it runs. torch_npu itself suggests TASK_QUEUE_ENABLE=1, "
        "under which workspaces come from PyTorch's own allocator."
    )
    return Verdict("capacity", arithmetic, advice)


def _verdict_or_why_not(sizes: dict[str, int], pool: str | None) -> tuple[str | None, str, str]:
    if figures := _figures(sizes):
        return _full_verdict(figures, sizes)
    if pool == WORKSPACE_POOL and sizes.keys() >= {"capacity", "free"}:
        return _workspace_verdict(sizes)
    if pool == MINDSPORE_POOL:
        return (
            None,
            f"The message gives only the {size(sizes['requested'])} requested, and not what holds the memory",
            "Hold less at once, with a smaller batch or type, or see with `npu-smi info` who else uses the device.",
        )
    advice = "Paste all of it for a verdict. `npu-smi info` shows who else uses the device; if none does, hold less."
    return None, "The message is cut off before all its figures", advice


def describe(details: dict[str, Any]) -> dict[str, Any]:
    """Return the verdict on a logged failure and its figures, with None for whatever the message does not give."""
    sizes = details["memory"]
    pool = details["facts"].get("memory_pool")
    figures = _figures(sizes)
    verdict, arithmetic, advice = _verdict_or_why_not(sizes, pool)
    return {
        "verdict": verdict,
        "cause": cause_text(verdict, figures.binding_cap if figures else None) if verdict else None,
        "arithmetic": arithmetic,
        "advice": advice,
        "pool": pool,
        "requested_bytes": sizes["requested"],
        "capacity_bytes": sizes.get("capacity"),
        "allowed_bytes": sizes.get("allowed"),
        "allocated_bytes": sizes.get("allocated"),
        "active_bytes": sizes.get("active"),
        "reserved_bytes": sizes.get("reserved"),
        "device_free_bytes": sizes.get("free"),
        "external_bytes": figures.external if figures else None,
        "cached_free_bytes": figures.in_pieces if figures else None,
    }


def headline(details: dict[str, Any]) -> str:
    failure = describe(details)
    text = f"Out of memory for {size(failure['requested_bytes'])}"
    if failure["pool"] == WORKSPACE_POOL:
        text += f" of {WORKSPACE_POOL}"
    if details["kernel"]:
        text += f" in {details['kernel']}"
    return f"{text}: the cause is {failure['cause']}" if failure["cause"] else text
