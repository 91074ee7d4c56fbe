"""The attention for serving, whose keys and values may lie in a paged cache."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npudbg.kernels.pytorch.fused import paging, sequences
from npudbg.kernels.pytorch.fused.definition import (
    HALVES,
    Call,
    Fused,
    Result,
    require,
    require_choice,
    require_one_type,
    require_range,
    require_rank,
    require_shape,
    require_type,
    wide,
)
from npudbg.kernels.pytorch.fused.sequences import COMPRESSED_MASK, UNLIMITED, Sizes, for_each_head

_LARGEST_BLOCK = 512
_PREFILL_BLOCK_STEP = 128
_ROPE_WIDTH = 64
_LAYOUTS = (
    *("BSH", "BSND", "BNSD", "TND", "NTD"),
    *("BSH_BNSD", "BSND_BNSD", "BNSD_BSND", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
)
_RENAMED_IN_V2 = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
}
_RARE = {
    "": {
        "Tensor? {}=None": "dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 quant_offset2 antiquant_scale "
        "antiquant_offset key_antiquant_scale key_antiquant_offset value_antiquant_scale value_antiquant_offset "
        "query_padding_size kv_padding_size key_shared_prefix value_shared_prefix key_rope_antiquant_scale",
        "int[]? {}=None": "actual_shared_prefix_len",
        "int {}=0": "antiquant_mode key_antiquant_mode value_antiquant_mode",
    },
    "_v2": {
        "Tensor? {}=None": "dequant_scale_query dequant_scale_key dequant_offset_key dequant_scale_value "
        "dequant_offset_value dequant_scale_key_rope quant_scale_out quant_offset_out",
        "int {}=0": "query_quant_mode key_quant_mode value_quant_mode",
    },
}
"""The arguments for quantised caches, padding and shared prefixes, by version and by their form in the schema."""


class _Problem(NamedTuple):
    layout: str
    output_layout: str
    query: Sizes
    key: Sizes
    value: Sizes
    rows: list[int]
    """The number of queries in each sequence."""
    columns: list[int]
    """The number of keys in each sequence."""

    @property
    def is_packed(self) -> bool:
        return "T" in self.layout

    @property
    def is_decoding(self) -> bool:
        """True if each sequence has one query, which makes the kernel ignore the sparse mode."""
        return self.query.length == 1 and not self.is_packed


def _lengths(name: str, given: list[int] | None, batch: int, longest: int) -> list[int]:
    """Check a list with the length of each sequence, or with one for all."""
    lengths = list(given or [longest])
    require(len(lengths) == 1 or len(lengths) >= batch, f"{name} has {len(lengths)} lengths for {batch} sequences")
    lengths = lengths * batch if len(lengths) == 1 else lengths[:batch]
    for length in lengths:
        require(0 <= length <= longest, f"{name} holds {length}, but a sequence has room for 0 to {longest} tokens")
    return lengths


def _cache_layout(cache: Tensor) -> str:
    """Return a paged cache's layout, with its blocks as the batch."""
    return "BSH" if cache.dim() == 3 else "BNSD"


def _paged_lengths(call: Call, key: Sizes, rows: list[int]) -> list[int]:
    require_type(call, "block_table", (torch.int32,))
    require_rank(call, "block_table", 2)
    require_range(call, "block_size", 1, _LARGEST_BLOCK)
    require(key.length == call.block_size, f"block_size is {call.block_size}, but key's blocks have {key.length} rows")
    if max(rows, default=0) > 1:
        wrong = f"block_size is {call.block_size}, but must be a multiple of {_PREFILL_BLOCK_STEP} for several queries"
        require(call.block_size % _PREFILL_BLOCK_STEP == 0, wrong)
    require(len(call.block_table) >= len(rows), f"block_table has {len(call.block_table)} of {len(rows)} sequences")
    require(call.actual_seq_lengths_kv, "a paged cache needs the length of each sequence's keys")
    room = call.block_table.shape[1] * call.block_size
    return _lengths("the list of key lengths", call.actual_seq_lengths_kv, len(rows), room)


def _check_masks(call: Call, problem: _Problem) -> None:
    require_type(call, "atten_mask", (torch.bool, torch.uint8, torch.int8))
    require_choice(call, "sparse_mode", *range(5))
    require_rank(call, "atten_mask", 2, 3, 4)
    require_rank(call, "pse_shift", 4)
    require_shape(call, "learnable_sink", (problem.query.heads,))
    full = {"atten_mask": call.atten_mask, "pse_shift": call.pse_shift}
    if call.sparse_mode > 1 and not problem.is_decoding:
        require_shape(call, "atten_mask", *((1,) * extra + COMPRESSED_MASK for extra in range(3)))
        del full["atten_mask"]
    needed = [max(problem.rows, default=0), max(problem.columns, default=0)]
    for name, tensor in full.items():
        if tensor is not None:
            *leading, rows, columns = tensor.shape
            allowed = (1, len(problem.rows)), (1, problem.query.heads)
            fits = all(size in sizes for size, sizes in zip(leading, allowed, strict=False))
            wrong = f"{name} has the shape {list(tensor.shape)}, which does not cover each sequence's {needed} scores"
            require(fits and rows >= needed[0] and columns >= needed[1], wrong)


def _problem(call: Call) -> _Problem:
    require_choice(call, "input_layout", *_LAYOUTS)
    require_one_type(call, "query key value query_rope key_rope", HALVES)
    layout, _, output_layout = call.input_layout.partition("_")
    query = sequences.sizes_of("query", call.query, layout, call.num_heads)
    require(query.heads == call.num_heads, f"it was given {call.num_heads} as the heads, but query has {query.heads}")
    key_heads = call.num_key_value_heads or call.num_heads
    key_layout = layout if call.block_table is None else _cache_layout(call.key)
    key = sequences.sizes_of("key", call.key, key_layout, key_heads)
    value = sequences.sizes_of("value", call.value, key_layout, key_heads)
    require(key.heads == key_heads, f"key has {key.heads} heads in the layout {key_layout}, not {key_heads}")
    sequences.require_heads(query, key, value)
    require((call.query_rope is None) == (call.key_rope is None), "query_rope and key_rope must be given together")
    require_shape(call, "query_rope", sequences.shape_of(query._replace(width=_ROPE_WIDTH), layout))
    require_shape(call, "key_rope", sequences.shape_of(key._replace(width=_ROPE_WIDTH), key_layout))
    if "T" in layout:
        rows = sequences.require_ends("the list of query lengths", call.actual_seq_lengths, query.length)
    else:
        given = call.actual_seq_lengths if query.length > 1 else None
        rows = _lengths("the list of query lengths", given, query.batch, query.length)
    if call.block_table is not None:
        columns = _paged_lengths(call, key, rows)
    elif "T" in layout:
        columns = sequences.require_ends("the list of key lengths", call.actual_seq_lengths_kv, key.length)
        require(len(rows) == len(columns), "the lists of query and key lengths must be equally long")
    else:
        require(query.batch == key.batch, f"query has a batch of {query.batch}, but key has {key.batch}")
        columns = _lengths("the list of key lengths", call.actual_seq_lengths_kv, key.batch, key.length)
    problem = _Problem(layout, output_layout or layout, query, key, value, rows, columns)
    _check_masks(call, problem)
    return problem


def _describe(call: Call) -> tuple[Result, Result]:
    problem = _problem(call)
    shape = sequences.shape_of(problem.query._replace(width=problem.value.width), problem.output_layout)
    of_sums = sequences.shape_of(problem.query._replace(width=1), "TND" if problem.is_packed else "BNSD")
    return Result(shape, call.query.dtype), Result(of_sums if call.softmax_lse_flag else (1,), torch.float32)


def _by_key(call: Call, problem: _Problem, tensor: Tensor) -> list[Tensor]:
    """Return the rows (N, S, D) that each sequence has in a key, a value or their cache."""
    heads = problem.key.heads
    if call.block_table is None:
        whole = sequences.split(tensor, problem.layout, heads, call.actual_seq_lengths_kv)
        return [one[:, :length] for one, length in zip(whole, problem.columns, strict=True)]
    cache = tensor.unflatten(2, (heads, -1)) if tensor.dim() == 3 else tensor.transpose(1, 2)
    return [paging.gathered(cache, call.block_table[at], length) for at, length in enumerate(problem.columns)]


def _hidden(call: Call, problem: _Problem, at: int) -> Tensor | None:
    mask = call.atten_mask
    mode = call.sparse_mode
    if mask is None or (problem.is_decoding and mode > 1 and mask.shape[-2:] == COMPRESSED_MASK):
        return None
    if problem.is_decoding:
        mode = 1
        if mask.dim() == 2 and len(mask) == len(problem.rows):  # One row for each sequence.
            mask = mask[:, None]
    band = call.pre_tokens, call.next_tokens
    return sequences.hidden_keys(mask, mode, band, at, problem.rows[at], problem.columns[at])


def _compute(call: Call) -> tuple[Tensor, Tensor]:
    problem = _problem(call)
    heads = problem.query.heads
    if call.block_table is not None:
        paging.check_blocks(call.block_table, problem.columns, problem.key.batch, call.block_size)

    def by_query(tensor: Tensor, layout: str) -> list[Tensor]:
        whole = sequences.split(tensor, layout, heads, call.actual_seq_lengths)
        return [one[:, :length] for one, length in zip(whole, problem.rows, strict=True)]

    out, sums = (torch.zeros(result.shape) for result in _describe(call))
    queries, keys = by_query(call.query, problem.layout), _by_key(call, problem, call.key)
    if call.query_rope is not None:
        ropes = by_query(call.query_rope, problem.layout), _by_key(call, problem, call.key_rope)
        queries = [torch.cat(pair, -1) for pair in zip(queries, ropes[0], strict=True)]
        keys = [torch.cat(pair, -1) for pair in zip(keys, ropes[1], strict=True)]
    outs, values = by_query(out, problem.output_layout), _by_key(call, problem, call.value)
    each_sum = by_query(sums, "TND" if problem.is_packed else "BNSD") if call.softmax_lse_flag else None
    for at, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
        scores = wide(query) @ for_each_head(key, heads).mT * call.scale
        if call.pse_shift is not None:
            scores += wide(sequences.of_sequence(call.pse_shift, at, *scores.shape[1:]))
        found = sequences.softmax(sequences.masked(scores, _hidden(call, problem, at)), call.learnable_sink)
        outs[at].copy_(found.weights @ for_each_head(value, heads))
        if each_sum:
            each_sum[at].copy_(found.peak + found.total.clamp(min=1).log())
    return out, sums


def _describe_into(call: Call) -> None:
    out, sums = _describe(call)
    require_one_type(call, "query attention_out", HALVES)
    require_shape(call, "attention_out", out.shape)
    if call.softmax_lse_flag:
        require_type(call, "softmax_lse", (sums.dtype,))
        require_shape(call, "softmax_lse", sums.shape)


def _compute_into(call: Call) -> None:
    out, sums = _compute(call)
    call.attention_out.copy_(out)
    call.softmax_lse.copy_(sums if call.softmax_lse_flag else sums[0])


def _as_first_version(function: Callable[[Call], Any], call: Call) -> Any:
    """Run a function on a call of either version, with the first version's names for its arguments."""
    renamed = {old: getattr(call, new) for old, new in _RENAMED_IN_V2.items() if hasattr(call, new)}
    return function(Call(**({"learnable_sink": None} | vars(call) | renamed)))


def _keywords(version: str) -> str:
    """Return the schema's keyword arguments."""
    common = [
        *("Tensor? pse_shift=None", "Tensor? atten_mask=None"),
        *("int[]? actual_seq_lengths=None", "int[]? actual_seq_lengths_kv=None", "Tensor? block_table=None"),
        *("Tensor? query_rope=None", "Tensor? key_rope=None", "int num_heads=1", "float scale=1."),
        *(f"int pre_tokens={UNLIMITED}", f"int next_tokens={UNLIMITED}", 'str input_layout="BSH"'),
        *("int num_key_value_heads=0", "int sparse_mode=0", "int inner_precise=0", "int block_size=0"),
        "bool softmax_lse_flag=False",
    ]
    rare = [form.format(name) for form, names in _RARE[version].items() for name in names.split()]
    text = ", ".join(common + rare)
    if not version:
        return text
    for old, new in _RENAMED_IN_V2.items():
        text = text.replace(f" {old}=", f" {new}=")
    return f"{text}, Tensor? learnable_sink=None"


def _operators(version: str) -> tuple[Fused, Fused]:
    name = f"npu_fused_infer_attention_score{version}"
    rare = tuple(" ".join(_RARE[version].values()).split())
    outputs = "Tensor(a!) attention_out, Tensor(b!) softmax_lse"
    default = Fused(
        f"{name}(Tensor query, Tensor key, Tensor value, *, {_keywords(version)}) -> (Tensor, Tensor)",
        partial(_as_first_version, _describe),
        partial(_as_first_version, _compute),
        unsimulated=rare,
    )
    into = Fused(
        f"{name}.into(Tensor query, Tensor key, Tensor value, {outputs}, *, {_keywords(version)}) -> ()",
        partial(_as_first_version, _describe_into),
        partial(_as_first_version, _compute_into),
        unsimulated=rare,
    )
    return default, into


def _fronts(version: str) -> tuple[str, str]:
    name = f"npu_fused_infer_attention_score{version}"
    arguments = f"Tensor query, Tensor key, Tensor value, *, {_keywords(version)}"
    return (
        f"{name}.out({arguments}, Tensor? workspace=None, Tensor(a!)[] out) -> (Tensor, Tensor)",
        f"_{name}_get_max_workspace({arguments}) -> Tensor",
    )


OPERATORS = (*_operators(""), *_operators("_v2"))
FRONTS = (*_fronts(""), *_fronts("_v2"))
