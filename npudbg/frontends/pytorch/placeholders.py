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
    """A loop that waits for a flag on the device would never end."""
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
    """Meta tensors are shared by all of one layout, so their identity stands for it."""
    if isinstance(value, torch.Tensor):
        return id(value) if value.is_meta else (value.dtype, value.shape)
    if isinstance(value, list):
        return tuple(map(_key, value))
    return type(value).__name__, None if isinstance(value, float) else value


def result(session: Session, name: str, run: Callable[[Any], Any], lowered: dict[str, Any], reads: bool) -> Any:
    """`reads` says that the result's shape depends on values."""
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
            {name: CPU if v is META else tree_map_only(torch.Tensor, _zeros, v) for name, v in lowered.items()}
        )
        return run(lowered)
    if any(isinstance(value, torch.Tensor) for value in lowered.values()) and "upsample" not in name:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[key] = found, lowered  # The tensors stay, so that no others take their ids.
    return found
