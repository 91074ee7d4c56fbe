"""`npu_fusion_attention`, the attention for training, and its gradient."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from npudbg.kernels.pytorch.fused import sequences
from npudbg.kernels.pytorch.fused.definition import (
    FLOATS,
    Backward,
    Call,
    Fused,
    Refusal,
    Result,
    like,
    require,
    require_broadcast,
    require_choice,
    require_one_type,
    require_range,
    require_shape,
    require_type,
    wide,
)
from npudbg.kernels.pytorch.fused.sequences import COMPRESSED_MASK, UNLIMITED, Sizes, for_each_head

_STATISTICS_WIDTH = 8
MOST_HEADS = 256
WIDEST_HEAD = 768
_COMPRESSED_PREFIX_MASK = (3072, 2048)

_BAND = f"int pre_tockens={UNLIMITED}, int next_tockens={UNLIMITED}, int inner_precise=0"
_MODES = (
    "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, "
    'bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None'
)
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_FORWARD = (
    f"(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, {_MASKS}, float scale=1., "
    f"float keep_prob=1., {_BAND}, {_MODES}, int seed=0, int offset=0)"
)
_SEEDED = _FORWARD.replace("int seed=0, int offset=0", "Scalar seed=0, Scalar offset=0")
"""Calls that differ only in a Scalar share one plan."""
_BACKWARD = (
    f"(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, {_MASKS}, "
    "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None, "
    f"float scale_value=1., float keep_prob=1., {_BAND}, Scalar seed=0, Scalar offset=0, int numels=0, {_MODES}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
FRONT = f"npu_fusion_attention{_FORWARD} -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
FRONTS = (FRONT,)


class _Problem(NamedTuple):
    layout: str
    query: Sizes
    key: Sizes
    value: Sizes
    lengths: list[tuple[int, int]]
    """The number of queries and of keys in each sequence."""


def _check_masks(call: Call, problem: _Problem) -> None:
    rows, columns = (max(lengths, default=0) for lengths in zip(*problem.lengths or [(0, 0)], strict=True))
    batch, heads = len(problem.lengths), problem.query.heads
    require_type(call, "atten_mask", (torch.bool, torch.uint8))
    require_choice(call, "sparse_mode", *range(9))
    if call.sparse_mode == 6:
        require_shape(call, "atten_mask", _COMPRESSED_PREFIX_MASK)
    elif call.sparse_mode in (2, 3, 4, 7, 8):
        require_shape(call, "atten_mask", COMPRESSED_MASK, (1, 1, *COMPRESSED_MASK))
    else:
        leading = (), (1, 1), (batch, 1), (batch, heads)
        require_shape(call, "atten_mask", *((*sizes, rows, columns) for sizes in leading))
    if call.sparse_mode in (5, 6) and call.atten_mask is not None:
        require(len(call.prefix or ()) == batch, f"prefix must hold a length for each of the {batch} sequences")
    require(call.sparse_mode < 7 or problem.layout == "TND", "the sparse modes 7 and 8 need the layout TND")
    require_broadcast(call, "pse", (batch, heads, rows, columns))
    require(call.pse is None or call.pse.dim() in (2, 4), "pse must have the shape (B, N, Sq, Skv), or 1 for a size")
    require_shape(call, "sink", (heads,))
    require_type(call, "dropout_mask", (torch.uint8,))
    if call.dropout_mask is not None and call.keep_prob < 1:
        bits = _score_count(problem)
        require(call.dropout_mask.numel() * 8 >= bits, f"dropout_mask must have a bit for each of {bits} scores")


def _problem(call: Call) -> _Problem:
    """Check the arguments that the forward and the backward operator share."""
    layout = call.input_layout = call.input_layout.upper()
    require_choice(call, "input_layout", "BSH", "SBH", "BSND", "BNSD", "TND")
    require_one_type(call, "query key value pse", FLOATS)
    require_range(call, "head_num", 1, MOST_HEADS)
    if not 0 < call.keep_prob <= 1:
        raise Refusal(f"keep_prob is {call.keep_prob}, but must be above 0 and at most 1", "ERR01003")
    query = sequences.sizes_of("query", call.query, layout, call.head_num)
    require(query.heads == call.head_num, f"head_num is {call.head_num}, but query has {query.heads} heads")
    require(0 < query.width <= WIDEST_HEAD, f"the heads are {query.width} wide, but must be from 1 to {WIDEST_HEAD}")
    key_heads = call.key.shape[-1] // query.width if call.key.dim() else 0
    key = sequences.sizes_of("key", call.key, layout, key_heads)
    value = sequences.sizes_of("value", call.value, layout, key_heads)
    sequences.require_heads(query, key, value)
    require(query.batch == key.batch, f"query has a batch of {query.batch}, but key has {key.batch}")
    lengths = [(query.length, key.length)] * query.batch
    if layout == "TND":
        rows = sequences.require_ends("actual_seq_qlen", call.actual_seq_qlen, query.length)
        columns = sequences.require_ends("actual_seq_kvlen", call.actual_seq_kvlen, key.length)
        require(len(rows) == len(columns), "actual_seq_qlen and actual_seq_kvlen must be equally long")
        lengths = list(zip(rows, columns, strict=True))
    problem = _Problem(layout, query, key, value, lengths)
    _check_masks(call, problem)
    return problem


def _score_count(problem: _Problem) -> int:
    return problem.query.heads * sum(rows * columns for rows, columns in problem.lengths)


def score_count(call: Call) -> int:
    """Check a call, and return the number of its scores, for each of which dropout draws a number."""
    return _score_count(_problem(call))


def _statistics_layout(problem: _Problem) -> str:
    return "TND" if problem.layout == "TND" else "BNSD"


def _describe(call: Call) -> tuple[Result, ...]:
    problem = _problem(call)
    shape = sequences.shape_of(problem.query._replace(width=problem.value.width), problem.layout)
    statistics = sequences.shape_of(problem.query._replace(width=_STATISTICS_WIDTH), _statistics_layout(problem))
    return Result(shape, call.query.dtype), Result(statistics, torch.float32), Result(statistics, torch.float32)


def _hidden(call: Call, problem: _Problem, at: int) -> Tensor | None:
    if call.atten_mask is None:
        return None
    rows, columns = problem.lengths[at]
    band = call.pre_tockens, call.next_tockens
    mode = call.sparse_mode
    if mode == 6:
        causal = sequences.hidden_keys(call.atten_mask[: COMPRESSED_MASK[0]], 3, band, at, rows, columns)
        return causal & (torch.arange(columns) >= call.prefix[at])
    if mode == 5:
        mode = 1
    elif mode == 7:  # A long sequence was cut between devices, and its first part is the last one here.
        mode = 4 if at == len(problem.lengths) - 1 else 3
    elif mode == 8:  # Likewise, and its last part is the first one here.
        mode = 4 if at == 0 else 2
    return sequences.hidden_keys(call.atten_mask, mode, band, at, rows, columns)


def _dropout_factors(call: Call, problem: _Problem) -> Iterator[Tensor | float]:
    """Yield what dropout multiplies each sequence's probabilities by. The seed and the offset alone decide that."""
    generator = np.random.default_rng([call.seed % 2**64, call.offset % 2**64]) if call.keep_prob < 1 else None
    start = 0
    for rows, columns in problem.lengths:
        shape = problem.query.heads, rows, columns
        if generator is None:
            yield 1.0
        elif call.dropout_mask is None:
            yield torch.from_numpy(generator.random(shape, np.float32) < call.keep_prob) / call.keep_prob
        else:
            bits = torch.arange(start, start + math.prod(shape)).view(shape)
            yield (call.dropout_mask.flatten()[bits // 8] >> bits % 8 & 1) / call.keep_prob
        start += math.prod(shape)


def _scores(call: Call, problem: _Problem, at: int, query: Tensor, key: Tensor, scale: float) -> Tensor:
    scores = wide(query) @ for_each_head(key, len(query)).mT
    if call.pse is not None:
        scores += wide(sequences.of_sequence(call.pse, at, *problem.lengths[at]))
    return sequences.masked(scores * scale, _hidden(call, problem, at))


def _by_query(call: Call, problem: _Problem, tensor: Tensor, layout: str = "") -> list[Tensor]:
    return sequences.split(tensor, layout or problem.layout, problem.query.heads, call.actual_seq_qlen)


def _by_key(call: Call, problem: _Problem, tensor: Tensor) -> list[Tensor]:
    return sequences.split(tensor, problem.layout, problem.key.heads, call.actual_seq_kvlen)


def _forward(call: Call) -> tuple[Tensor, ...]:
    problem = _problem(call)
    out, peak, total = (torch.zeros(result.shape) for result in _describe(call))
    queries, outs = (_by_query(call, problem, tensor) for tensor in (call.query, out))
    keys, values = (_by_key(call, problem, tensor) for tensor in (call.key, call.value))
    peaks, totals = (_by_query(call, problem, tensor, _statistics_layout(problem)) for tensor in (peak, total))
    for at, factor in enumerate(_dropout_factors(call, problem)):
        found = sequences.softmax(_scores(call, problem, at, queries[at], keys[at], call.scale), call.sink)
        outs[at].copy_(found.weights * factor @ for_each_head(values[at], problem.query.heads))
        peaks[at].copy_(found.peak)
        totals[at].copy_(found.total)
    return out, peak, total


def _describe_gradients(call: Call) -> tuple[Result, ...]:
    out, statistics, _ = _describe(call)
    for name in ("softmax_max", "softmax_sum", "attention_in"):
        require(getattr(call, name) is not None, f"it needs {name}, which npu_fusion_attention returned")
    require_one_type(call, "query dy attention_in", FLOATS)
    require_shape(call, "dy attention_in", out.shape)
    require_shape(call, "softmax_max softmax_sum", statistics.shape)
    optional = (Result((0,), call.query.dtype) if one is None else like(one) for one in (call.pse, call.sink))
    return like(call.query), like(call.key), like(call.value), *optional


def _gradients(call: Call) -> tuple[Tensor, ...]:
    """Compute the gradients from the given statistics, which may cover more keys than this call has."""
    problem = _problem(call)
    heads = problem.query.heads
    results = tuple(torch.zeros(result.shape) for result in _describe_gradients(call))
    of_query, of_key, of_value, of_pse, of_sink = results
    by_query = (call.query, call.dy, call.attention_in, of_query)
    queries, upstreams, outs, of_queries = (_by_query(call, problem, tensor) for tensor in by_query)
    keys, values, of_keys, of_values = (_by_key(call, problem, one) for one in (call.key, call.value, of_key, of_value))
    statistics = call.softmax_max, call.softmax_sum
    peaks, totals = (_by_query(call, problem, one[..., :1], _statistics_layout(problem)) for one in statistics)
    groups = problem.key.heads, heads // problem.key.heads
    for at, factor in enumerate(_dropout_factors(call, problem)):
        upstream = wide(upstreams[at])
        total = totals[at].clamp(min=torch.finfo(torch.float32).tiny)
        weights = (_scores(call, problem, at, queries[at], keys[at], call.scale_value) - peaks[at]).exp() / total
        expected = (upstream * wide(outs[at])).sum(-1, keepdim=True)
        of_scores = weights * (upstream @ for_each_head(values[at], heads).mT * factor - expected) * call.scale_value
        of_queries[at].copy_(of_scores @ for_each_head(keys[at], heads))
        of_keys[at].copy_((of_scores.mT @ wide(queries[at])).unflatten(0, groups).sum(1))
        of_values[at].copy_(((weights * factor).mT @ upstream).unflatten(0, groups).sum(1))
        if call.pse is not None:
            part = sequences.of_sequence(of_pse, at, *problem.lengths[at])
            part += of_scores.sum_to_size(part.shape)
        if call.sink is not None:
            of_sink -= ((wide(call.sink)[:, None, None] - peaks[at]).exp() / total * expected).sum((1, 2))
    return results


def _backward(call: Call, upstream: Tensor, *_: None) -> dict[str, Tensor | None]:
    renamed = {"out": "attention_in", "scale": "scale_value"}
    arguments: dict[str, Any] = {renamed.get(name, name): value for name, value in vars(call).items()}
    del arguments["shapes"]
    gradients = torch.ops.npu.npu_fusion_attention_backward(dy=upstream, **arguments)
    return dict(zip(("query", "key", "value", "pse", "sink"), gradients, strict=True))


_STATISTICS = "softmax_max", "softmax_sum"
_KEPT = "query", "key", "value", "pse", "atten_mask", "sink", "dropout_mask", "out", *_STATISTICS
OPERATORS = (
    Fused(
        f"npu_fusion_attention.seeded{_SEEDED} -> (Tensor out, Tensor softmax_max, Tensor softmax_sum)",
        _describe,
        _forward,
        Backward(_KEPT, _backward, _STATISTICS),
        unsimulated=("padding_mask",),
    ),
    # Programs call the first name. Autograd's tasks have the second.
    Fused(f"npu_fusion_attention_grad{_BACKWARD}", _describe_gradients, _gradients, unsimulated=("padding_mask",)),
    Fused(f"npu_fusion_attention_backward{_BACKWARD}", _describe_gradients, _gradients),
)
