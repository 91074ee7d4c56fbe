"""Which bytes of their operands the fused operators touch. The debugger needs this even where PyTorch is missing.

An operator that touches only some rows of a cache has a rule here, so that two users of one cache need not race.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from npudbg.kernels import indexing
from npudbg.kernels.indexing import Pick
from npudbg.kernels.tensors import Array, Shape

Arguments = Mapping[str, Any]


class Rows(NamedTuple):
    """Which part of its tables an operator touches."""

    tables: tuple[str, ...]
    """The arguments of which it touches only a part. One pick serves them all."""
    indices: tuple[str, ...]
    """The arguments whose values decide that part. Without the first, it touches everything."""
    pick: Callable[[Arguments, Shape], Pick]
    """Takes the plain arguments and the indices as arrays, by name, and the first table's shape."""


def slots_name(arguments: Arguments) -> str:
    return "slot_indices" if "slot_indices" in arguments else "slot_mapping"


def has_tiled_cache(arguments: Arguments) -> bool:
    """Whether the cache is (blocks, N·D / 16, block size, 16), and not (blocks, block size, N, D)."""
    return arguments.get("cache_mode") == "PA_NZ"


def _rows_at(shape: Shape, row_axis: int, blocks: Array, rows: Array) -> Pick:
    """Pick these rows of these blocks. A negative block id names no block."""
    by_axis: list[Array | None] = [blocks[blocks >= 0], *[None] * (row_axis - 1), rows[blocks >= 0]]
    return indexing.by_axes(shape, by_axis)


def _rows_of_sequences(shape: Shape, row_axis: int, table: Array, lengths: Sequence[int]) -> Pick:
    block_size = shape[row_axis]
    reach = np.clip(np.asarray(lengths, np.int64)[: len(table)], 0, table.shape[1] * block_size)
    sequences = np.repeat(np.arange(len(reach)), reach)
    positions = np.arange(reach.sum()) - np.repeat(reach.cumsum() - reach, reach)
    return _rows_at(shape, row_axis, table[sequences, positions // block_size], positions % block_size)


def _read_by_infer_attention(arguments: Arguments, shape: Shape) -> Pick:
    table = arguments["block_table"]
    lengths = list(arguments.get("actual_seq_lengths_kv") or arguments["actual_seq_kvlen"])
    if len(lengths) == 1:
        lengths *= len(table)
    return _rows_of_sequences(shape, 1 if len(shape) == 3 else 2, table, lengths)


def _read_by_paged_attention(arguments: Arguments, shape: Shape) -> Pick:
    return _rows_of_sequences(shape, 1, arguments["block_table"], arguments["context_lens"])


def _stored(arguments: Arguments, shape: Shape) -> Pick:
    slots = arguments[slots_name(arguments)]
    row_axis = 2 if has_tiled_cache(arguments) else 1
    return _rows_at(shape, row_axis, slots // shape[row_axis], slots % shape[row_axis])


def _scattered(arguments: Arguments, shape: Shape) -> Pick:
    return indexing.by_tuples(shape, arguments["indices"])


_CACHES = "key_cache", "value_cache"
_INFER_ATTENTION = Rows(("key", "value", "key_rope"), ("block_table",), _read_by_infer_attention)
PICKS = {
    "npu::npu_fused_infer_attention_score": _INFER_ATTENTION,
    "npu::npu_fused_infer_attention_score_v2": _INFER_ATTENTION,
    "npu::_npu_paged_attention": Rows(_CACHES, ("block_table", "context_lens"), _read_by_paged_attention),
    "npu::_npu_reshape_and_cache": Rows(_CACHES, ("slot_indices",), _stored),
    "npu::npu_scatter_pa_kv_cache": Rows(_CACHES, ("slot_mapping",), _stored),
    "npu::npu_scatter_nd_update_": Rows(("self",), ("indices",), _scattered),
}

READS_WHAT_IT_CHANGES = ("npu::npu_apply_rotary_pos_emb",)
"""The other operators write their arguments without reading them."""
