"""Under --timing-only: the shapes of results without their values, and what stands in for a value that is read."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from npudbg.frontends.pytorch.session import Session
from npudbg.frontends.pytorch.storage import CPU, META, factories

_MOST_KNOWN = 50_000
_BRANCHES_TO_WARN, _BRANCHES_TO_STOP = 100, 2000
_known: dict[Hashable, tuple[Any, object]] = {}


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


def without_data(lowered: dict[str, Any]) -> Any:
    def emptied(tensor: torch.Tensor) -> torch.Tensor:
        return factories.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)

    return {
        name: META if value is CPU else tree_map_only(torch.Tensor, emptied, value) for name, value in lowered.items()
    }


def _zeros(tensor: torch.Tensor) -> torch.Tensor:
    return factories.zeros(tensor.shape, dtype=tensor.dtype, device=CPU) if tensor.is_meta else tensor


def _key(value: Any) -> Hashable:
    """Return what a result's shape can depend on. All tensors of one layout share a meta tensor, so its id will do."""
    if isinstance(value, torch.Tensor):
        return id(value) if value.is_meta else (value.dtype, value.shape)
    if isinstance(value, list):
        return tuple(map(_key, value))
    return type(value).__name__, None if isinstance(value, float) else value


def result(session: Session, name: str, run: Callable[[Any], Any], lowered: dict[str, Any], reads: bool) -> Any:
    """Return an operator's result as meta tensors. Where its shape `reads` values, it is computed on zeros."""
    key = name, tuple(lowered), _key(list(lowered.values()))
    if key in _known:
        return _known[key][0]
    try:
        found = run(lowered)
    except (NotImplementedError, RuntimeError) as error:
        if not (reads or isinstance(error, NotImplementedError) or "meta" in str(error).lower()):
            raise
        if reads:
            warn(session)
        lowered.update(
            {
                name: CPU if value is META else tree_map_only(torch.Tensor, _zeros, value)
                for name, value in lowered.items()
            }
        )
        return run(lowered)
    if any(isinstance(value, torch.Tensor) for value in lowered.values()) and "upsample" not in name:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[key] = found, lowered  # The tensors stay, so that no others take their ids.
    return found
