"""The operators that write rows of a cache, and the one-token attention that reads them."""

import torch
from torch import Tensor

from npudbg.kernels.pytorch.fused import paging, sequences
from npudbg.kernels.pytorch.fused.definition import (
    FLOATS,
    HALVES,
    INDICES,
    Call,
    Fused,
    Result,
    check_indices,
    like,
    require,
    require_choice,
    require_one_type,
    require_rank,
    require_shape,
    require_type,
    wide,
)
from npudbg.kernels.pytorch.fused.sequences import for_each_head
from npudbg.kernels.pytorch.fused_access import has_tiled_cache, slots_name

_CACHED_TYPES = (*FLOATS, torch.int8)
_NZ_ROW_BYTES = 32


def _describe_paged(call: Call) -> None:
    require_one_type(call, "query key_cache value_cache out", HALVES)
    require_type(call, "block_table", (torch.int32,))
    require_rank(call, "query", 3)
    require_rank(call, "key_cache value_cache", 4)
    require_rank(call, "block_table", 2)
    batch, _, width = call.query.shape
    blocks, block_size = call.key_cache.shape[:2]
    value_width = call.value_cache.shape[3]
    is_grouped = call.num_kv_heads > 0 and call.num_heads % call.num_kv_heads == 0
    require(is_grouped, f"num_heads is {call.num_heads}, which is no multiple of num_kv_heads, {call.num_kv_heads}")
    require(block_size, "the cache's blocks have no rows")
    require_shape(call, "query", (batch, call.num_heads, width))
    require_shape(call, "key_cache", (blocks, block_size, call.num_kv_heads, width))
    require_shape(call, "value_cache", (blocks, block_size, call.num_kv_heads, value_width))
    require_shape(call, "out", (batch, call.num_heads, value_width))
    if isinstance(call.context_lens, Tensor):
        require_type(call, "context_lens", (torch.int32,))
        require_shape(call, "context_lens", (batch,))
    else:
        room = call.block_table.shape[1] * block_size
        fit = len(call.context_lens) == batch and all(0 <= length <= room for length in call.context_lens)
        require(fit, f"context_lens must hold {batch} lengths from 0 to {room}, but is {call.context_lens}")
    require(len(call.block_table) >= batch, f"block_table has {len(call.block_table)} of {batch} sequences")


def _paged_attention(call: Call) -> None:
    blocks, block_size = call.key_cache.shape[:2]
    lengths = call.context_lens
    if isinstance(lengths, Tensor):
        check_indices("context_lens", lengths, 0, call.block_table.shape[1] * block_size)
        lengths = lengths.tolist()
    paging.check_blocks(call.block_table, lengths, blocks, block_size)
    for at, length in enumerate(lengths):
        key, value = (
            for_each_head(paging.gathered(cache, call.block_table[at], length), call.num_heads)
            for cache in (call.key_cache, call.value_cache)
        )
        scores = wide(call.query[at, :, None]) @ key.mT * call.scale_value
        call.out[at] = (sequences.softmax(scores, None).weights @ value)[:, 0]


def _describe_store(call: Call) -> None:
    name = slots_name(vars(call))
    if name == "slot_mapping":
        require_choice(call, "cache_mode", "PA_NZ", "Norm", None)
    require_type(call, name, INDICES)
    require_rank(call, "key value", 3)
    require_rank(call, "key_cache value_cache", 4)
    require_shape(call, name, (len(call.key),))
    require(len(call.key) == len(call.value), f"key has {len(call.key)} tokens, but value has {len(call.value)}")
    is_tiled = has_tiled_cache(vars(call))
    blocks, block_size = len(call.key_cache), call.key_cache.shape[2 if is_tiled else 1]
    for kind, tokens in (("key", call.key), ("value", call.value)):
        require_one_type(call, f"{kind} {kind}_cache", _CACHED_TYPES)
        _, heads, width = tokens.shape
        step = _NZ_ROW_BYTES // tokens.itemsize
        if is_tiled:
            require(heads * width % step == 0, f"cache_mode PA_NZ needs a multiple of {step} elements for each token")
        shape = (blocks, heads * width // step, block_size, step) if is_tiled else (blocks, block_size, heads, width)
        require_shape(call, f"{kind}_cache", shape)


def _store(call: Call) -> None:
    name = slots_name(vars(call))
    slots = getattr(call, name).long()
    caches = [call.key_cache, call.value_cache]
    if has_tiled_cache(vars(call)):
        caches = [cache.transpose(1, 2) for cache in caches]
    blocks, block_size = caches[0].shape[:2]
    is_stored = slots >= 0
    check_indices(name, slots, 0, blocks * block_size - 1, is_stored)
    slots = slots[is_stored]
    for cache, tokens in zip(caches, (call.key, call.value), strict=True):
        cache[slots // block_size, slots % block_size] = tokens[is_stored].reshape(len(slots), *cache.shape[2:])


def _describe_scatter(call: Call) -> Tensor:
    require_type(call, "indices", INDICES)
    require_one_type(call, "self updates", (call.self.dtype,))
    require(call.indices.dim() >= 2, f"indices has the shape {list(call.indices.shape)}, but needs two dimensions")
    *count, depth = call.indices.shape
    require(0 < depth <= call.self.dim(), f"indices names {depth} axes, but self has {call.self.dim()}")
    require_shape(call, "updates", (*count, *call.self.shape[depth:]))
    return call.self


def _describe_scattered_copy(call: Call) -> Result:
    return like(_describe_scatter(call))


def _scatter(table: Tensor, call: Call) -> Tensor:
    axes = torch.arange(call.indices.shape[-1])
    for axis in range(len(axes)):
        check_indices("indices", call.indices, 0, table.shape[axis] - 1, axes == axis)
    table[call.indices.long().unbind(-1)] = call.updates
    return table


def _store_operator(name: str, slots: str, more: str = "") -> Fused:
    return Fused(
        f"{name}(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor {slots}{more}) -> ()",
        _describe_store,
        _store,
        unsimulated=_COMPRESSION if more else (),
    )


_COMPRESSION = "compress_lens", "compress_seq_offsets", "seq_lens"
_PAGED = (
    "Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, int num_heads, float scale_value, "
    "Tensor block_table, Tensor context_lens, Tensor(a!) out"
)
FRONTS = (
    f"_npu_paged_attention({_PAGED}, *, Tensor? workspace=None) -> ()",
    f"_npu_paged_attention_get_workspace({_PAGED.replace('(a!)', '')}) -> Tensor",
)
OPERATORS = (
    Fused(
        f"_npu_paged_attention.on_device({_PAGED}) -> ()",
        _describe_paged,
        _paged_attention,
    ),
    Fused(
        f"_npu_paged_attention.on_host({_PAGED.replace('Tensor context_lens', 'int[] context_lens')}) -> ()",
        _describe_paged,
        _paged_attention,
    ),
    _store_operator("_npu_reshape_and_cache", "slot_indices"),
    _store_operator(
        "npu_scatter_pa_kv_cache",
        "slot_mapping",
        f', *, {", ".join(f"Tensor? {name}=None" for name in _COMPRESSION)}, str? cache_mode="PA_NZ"',
    ),
    Fused(
        "npu_scatter_nd_update_(Tensor(a!) self, Tensor indices, Tensor updates) -> Tensor(a!)",
        _describe_scatter,
        lambda call: _scatter(call.self, call),
    ),
    Fused(
        "npu_scatter_nd_update(Tensor self, Tensor indices, Tensor updates) -> Tensor",
        _describe_scattered_copy,
        lambda call: _scatter(call.self.clone(), call),
    ),
)
