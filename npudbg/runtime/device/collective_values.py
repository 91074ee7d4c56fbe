"""What each rank gets from a collective."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import cast

import numpy as np

from npudbg.kernels.tensors import NUMPY_TYPES, Array, widened
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.communicators import CollectiveInstance
from npudbg.runtime.state.operands import arrays_of
from npudbg.runtime.state.work import work_of

REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _split(whole: Array, lengths: Sequence[int]) -> list[Array]:
    return np.split(whole, list(accumulate(lengths))[:-1])


def results_of(cluster: Cluster, instance: CollectiveInstance) -> dict[int, list[Array]]:
    """Return the outputs of each rank's task."""
    call = instance.calls[instance.ranks[0]]
    nothing = np.empty(0, NUMPY_TYPES[call.dtype])
    works = [work_of(instance.tasks[rank]) for rank in instance.ranks]
    given = []
    for rank, work in zip(instance.ranks, works, strict=True):
        pieces = cast("list[Array]", arrays_of(cluster, instance.tasks[rank])[: len(work.inputs)])
        given.append(pieces[0] if len(pieces) == 1 else np.concatenate([nothing, *pieces]))
    buffers = _received(instance, given)
    return {
        rank: _split(buffer, [one.spec.shape[0] for one in work.outputs]) if work.outputs else []
        for rank, work, buffer in zip(instance.ranks, works, buffers, strict=True)
    }


def _received(instance: CollectiveInstance, given: Sequence[Array]) -> Sequence[Array]:
    """Return what each rank gets, in new arrays. Half-precision values are reduced in float32 and rounded once."""
    call = instance.calls[instance.ranks[0]]
    ranks = len(given)
    if call.op_type.startswith("AlltoAll"):
        lengths = ([instance.calls[rank].exchanges(peer, ranks)[0] for peer in range(ranks)] for rank in range(ranks))
        return [np.concatenate(parts) for parts in zip(*map(_split, given, lengths), strict=True)]
    if call.reduction:
        with np.errstate(all="ignore"):
            whole = reduce(REDUCTIONS[call.reduction], map(widened, given)).astype(given[0].dtype)
    else:
        whole = np.concatenate(given)
    return _split(whole, call.counts or [call.elements] * ranks) if "Scatter" in call.op_type else [whole] * ranks
