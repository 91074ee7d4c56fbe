"""aclnn's attention for serving."""

from typing import Any

import numpy as np

from npudbg.kernels.aclnn.definition import Call, Definition, require, require_choice, require_rank, require_type
from npudbg.kernels.aclnn.products import tiles_in_flight
from npudbg.kernels.tensors import Array, Shape, Spec, widened

_LAYOUTS = ("BSH", "BSND", "BNSD", "BNSD_BSND")
_COMPRESSED_MASK = (2048, 2048)
_RARE_TENSORS = (
    *("deqScale1", "quantScale1", "deqScale2", "quantScale2", "quantOffset2", "antiquantScale", "antiquantOffset"),
    *("blockTable", "queryPaddingSize", "kvPaddingSize", "keyAntiquantScale", "keyAntiquantOffset"),
    *("valueAntiquantScale", "valueAntiquantOffset", "keySharedPrefix", "valueSharedPrefix"),
)


def _sizes(call: Call, name: str) -> Shape:
    """Return the batch, the heads, the length and the width of a query, a key or a value."""
    layout = call.inputLayout.partition("_")[0]
    heads = call.numHeads if name == "query" else call.numKeyValueHeads or call.numHeads
    shape = getattr(call, name).shape
    require_rank(call, name, len(layout))
    size = dict(zip(layout, shape, strict=True))
    wrong = f"{name} has the shape {list(shape)}, which is not {heads} heads in the layout {layout}"
    require(heads > 0 and (size["H"] % heads == 0 if "H" in size else size["N"] == heads), wrong)
    return size["B"], heads, size["S"], size["H"] // heads if "H" in size else size["D"]


def _lengths(given: Shape | None, batch: int, longest: int) -> Shape:
    lengths = tuple(given or (longest,))
    fit = (len(lengths) == 1 or len(lengths) >= batch) and all(0 <= length <= longest for length in lengths[:batch])
    require(fit, f"the lengths {list(lengths)} do not fit {batch} sequences of at most {longest} tokens")
    return lengths * batch if len(lengths) == 1 else lengths[:batch]


def _is_compressed(call: Call) -> bool:
    return bool(call.sparseMode > 1 and call.attenMask.shape[-2:] == _COMPRESSED_MASK)


def _infer(call: Call) -> tuple[Spec, Spec]:
    require_choice(call, "inputLayout", *_LAYOUTS)
    require_choice(call, "sparseMode", *range(5))
    require_type(call, "query pseShift", ("float16", "bfloat16"))
    require_type(call, "key value", (call.query.dtype,))
    require_type(call, "attenMask", ("bool", "int8", "uint8"))
    (batch, heads, rows, width), key, value = (_sizes(call, name) for name in ("query", "key", "value"))
    fit = (key[0], key[3]) == (batch, width) and heads % key[1] == 0 and key[:3] == value[:3]
    require(fit, "query, key and value differ in their batch, their heads or their lengths")
    _lengths(call.actualSeqLengths if rows > 1 else None, batch, rows)
    _lengths(call.actualSeqLengthsKv, batch, key[2])
    if call.attenMask and call.sparseMode > 1 and rows > 1:
        require(_is_compressed(call), f"sparseMode {call.sparseMode} needs an attenMask of {list(_COMPRESSED_MASK)}")
    for name in ("attenMask", "pseShift"):
        if (spec := getattr(call, name)) and not (name == "attenMask" and _is_compressed(call)):
            require_rank(call, name, 2, 3, 4)
            *leading, height, length = spec.shape
            fit = all(size in (1, whole) for size, whole in zip(leading, (batch, heads), strict=False))
            wrong = f"{name} has the shape {list(spec.shape)}, which does not cover {[batch, heads, rows, key[2]]}"
            require(fit and height >= rows and length >= key[2], wrong)
    size = {"B": batch, "N": heads, "S": rows, "D": value[3], "H": heads * value[3]}
    shape = tuple(size[axis] for axis in call.inputLayout.rpartition("_")[2])
    sums = (batch, heads, rows, 1) if call.softmaxLseFlag else call.outputs[1].shape if len(call.outputs) > 1 else ()
    return Spec(call.query.dtype, shape), Spec("float32", sums)


def _by_head(call: Call, name: str) -> Array:
    """Return a view (B, N, S, D) of a query, a key or a value."""
    batch, heads, length, width = _sizes(call, name)
    tensor: Array = getattr(call, name)
    return tensor if call.inputLayout.startswith("BNSD") else tensor.reshape(batch, length, heads, width).swapaxes(1, 2)


def _of_sequence(tensor: Array, at: int, rows: int, columns: int) -> Array:
    return (tensor[min(at, len(tensor) - 1)] if tensor.ndim > 2 else tensor)[..., :rows, :columns]


def _hidden(call: Call, at: int, rows: int, columns: int, is_decoding: bool) -> Any:
    """Return which keys each query does not see. With one query for each sequence, the sparse mode is ignored."""
    mask = call.attenMask
    if is_decoding and _is_compressed(call):
        return False
    if is_decoding:
        return _of_sequence(mask[:, None] if mask.ndim == 2 else mask, at, rows, columns) != 0
    mode = call.sparseMode
    ahead = np.arange(columns) - np.arange(rows)[:, None] - (columns - rows if mode > 2 else 0)
    outside = (ahead > call.nextTokens) | (-ahead > call.preTokens) if mode in (0, 4) else (ahead > 0) & (mode > 1)
    return outside if mode > 1 else outside | (_of_sequence(mask, at, rows, columns) != 0)


def _attend(call: Call) -> tuple[Array, Array]:
    query, key, value = (_by_head(call, name) for name in ("query", "key", "value"))
    batch, heads, longest, _ = query.shape
    out = np.zeros((batch, heads, longest, value.shape[3]), np.float32)
    sums = np.zeros((batch, heads, longest, 1), np.float32)
    of_queries = _lengths(call.actualSeqLengths if longest > 1 else None, batch, longest)
    of_keys = _lengths(call.actualSeqLengthsKv, batch, key.shape[2])
    group = heads // key.shape[1]
    for at, (rows, columns) in enumerate(zip(of_queries, of_keys, strict=True)):
        shape = heads, rows, columns
        keys, values = widened(key[at, :, :columns]), widened(value[at, :, :columns])
        hidden = (
            None if call.attenMask is None else np.broadcast_to(_hidden(call, at, rows, columns, longest == 1), shape)
        )
        shifts = (
            None if call.pseShift is None else np.broadcast_to(_of_sequence(call.pseShift, at, rows, columns), shape)
        )
        for head in range(heads):  # The scores of all heads together may not fit into this machine.
            scores = widened(query[at, head, :rows]) * call.scaleValue @ keys[head // group].T
            if shifts is not None:
                scores += widened(shifts[head])
            if hidden is not None:
                scores[hidden[head]] = -np.inf
            peak = scores.max(1, keepdims=True, initial=np.finfo(np.float32).min)
            scores -= peak
            weights = np.exp(scores, out=scores)
            total = np.maximum(weights.sum(1, keepdims=True), 1)  # A row that sees no key gives zeros.
            out[at, head, :rows] = weights @ values[head // group] / total
            sums[at, head, :rows] = peak + np.log(total)
    if not call.softmaxLseFlag:
        sums = np.zeros(call.outputs[1].shape if len(call.outputs) > 1 else (), np.float32)
    return out if call.inputLayout == "BNSD" else out.swapaxes(1, 2), sums


DEFINITIONS = [
    Definition(
        "FusedInferAttentionScoreV2",
        "query, tensors key, tensors value, pseShift?, attenMask?, ints actualSeqLengths?, ints actualSeqLengthsKv?, "
        + "".join(f"{name}?, " for name in _RARE_TENSORS)
        + "ints actualSharedPrefixLen?, int64_t numHeads, double scaleValue, int64_t preTokens, int64_t nextTokens, "
        "text inputLayout, int64_t numKeyValueHeads, int64_t sparseMode, int64_t innerPrecise, int64_t blockSize, "
        "int64_t antiquantMode, bool softmaxLseFlag, int64_t keyAntiquantMode, int64_t valueAntiquantMode, "
        "const_out attentionOut, const_out softmaxLse?",
        _infer,
        _attend,
        scratch=tiles_in_flight,
        unsimulated=(*_RARE_TENSORS, "actualSharedPrefixLen"),
    )
]
