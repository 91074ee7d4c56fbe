"""Attention and its gradients, tile by tile with a running softmax, on a cube core together with a vector core."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from npudbg.kernels.tile.models.given import Given, Stage, named, permuted, require
from npudbg.kernels.tile.models.serial import Core
from npudbg.kernels.tile.tracer import Tensor

_HIDDEN = -3e38
_GREATER = 1
_TILE_ELEMENTS = 4096
_INSTRUCTIONS_OF_A_STEP = 100


class _Heads(NamedTuple):
    """A problem's tensors by batch, head, position and feature."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    mask: Tensor | None
    """A bool mask is true where a key is hidden. Any other is added to the scores."""
    diagonal: int | None
    """If it is causal: how many keys past its own position a query sees."""

    @property
    def side(self) -> int:
        return max(min(_TILE_ELEMENTS // max(self.query.shape[3], self.value.shape[3]), 64), 1)

    def tiles(self, tensor: Tensor) -> list[slice]:
        return [slice(start, min(start + self.side, tensor.shape[2])) for start in range(0, tensor.shape[2], self.side)]

    def sees(self, rows: slice, columns: slice) -> bool:
        return self.diagonal is None or columns.start <= rows.stop - 1 + self.diagonal

    def shared(self, head: int) -> int:
        return head // (self.query.shape[1] // self.key.shape[1])


def _scores(core: Core, heads: _Heads, batch: int, head: int, rows: slice, columns: slice) -> Tensor:
    keys = heads.key[batch, heads.shared(head), columns]
    scores = core.product("scores", heads.query[batch, head, rows], keys.T)
    core.compute("mul", scores, scores, heads.scale)
    if heads.mask is not None:
        mask = core.load("mask", heads.mask[batch, head, rows, columns])
        core.compute(
            *(("where", scores, mask, _HIDDEN, scores) if mask.dtype == "bool" else ("add", scores, scores, mask))
        )
    if heads.diagonal is not None and columns.stop - 1 > rows.start + heads.diagonal:
        own = core.compute("count_up", core.tile("own", len(scores), 1), rows.start + heads.diagonal)
        other = core.compute("count_up", core.tile("other", 1, scores.shape[1]), columns.start)
        is_later = core.compute("test", core.tile("is_later", *scores.shape), other, own, _GREATER)
        core.compute("where", scores, is_later, _HIDDEN, scores)
    return scores


def _forward(heads: _Heads, out: Tensor, statistics: dict[str, Tensor]) -> list[Stage]:
    grid = *heads.query.shape[:2], len(heads.tiles(heads.query))

    def body(pieces: range) -> None:
        core = Core(heads.side, _TILE_ELEMENTS)
        for batch, head, tile in (map(int, np.unravel_index(piece, grid)) for piece in pieces):
            rows = heads.tiles(heads.query)[tile]
            peak, total, part, higher = (
                core.tile(name, rows.stop - rows.start, 1) for name in ("peak", "total", "part", "higher")
            )
            mixed = core.compute("fill", core.tile("mixed", len(peak), out.shape[3]), 0)
            core.compute("fill", peak, _HIDDEN)
            core.compute("fill", total, 0)
            for columns in (columns for columns in heads.tiles(heads.key) if heads.sees(rows, columns)):
                scores = _scores(core, heads, batch, head, rows, columns)
                core.compute("maximum", higher, peak, core.compute("reduce_max", part, scores))
                core.compute("exp", scores, core.compute("sub", scores, scores, higher))
                shrink = core.compute("exp", peak, core.compute("sub", peak, peak, higher))
                core.compute("mul_add", total, total, shrink, core.compute("reduce_sum", part, scores))
                added = core.product("added", scores, heads.value[batch, heads.shared(head), columns])
                core.compute("mul_add", mixed, mixed, shrink, added)
                core.compute("cast", peak, higher)
            core.store(out[batch, head, rows], core.compute("div", mixed, mixed, total))
            values = {
                "max": peak,
                "sum": total,
                "log": core.compute("add", part, core.compute("log", part, total), peak),
            }
            for name, target in statistics.items():
                core.store(target[batch, head, rows], values[name])

    return [Stage(int(np.prod(grid)), len(heads.tiles(heads.key)) * _INSTRUCTIONS_OF_A_STEP, body)]


def _backward(heads: _Heads, grad: Tensor, out: Tensor, peak: Tensor, total: Any, results: list[Tensor]) -> list[Stage]:
    def slopes(core: Core, batch: int, head: int, rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        """Return a tile's weights, and the gradient of its scores."""
        weights = _scores(core, heads, batch, head, rows, columns)
        core.compute("sub", weights, weights, core.load("peak", peak[batch, head, rows, :1]))
        core.compute("exp", weights, weights)
        if total is not None:
            core.compute("div", weights, weights, core.load("total", total[batch, head, rows, :1]))
        given, made = core.load("given", grad[batch, head, rows]), core.load("made", out[batch, head, rows])
        mean = core.compute(
            "reduce_sum",
            core.tile("mean", len(given), 1),
            core.compute("mul", core.tile("added", *made.shape), given, made),
        )
        slope = core.product("slope", grad[batch, head, rows], heads.value[batch, heads.shared(head), columns].T)
        core.compute("mul", slope, core.compute("sub", slope, slope, mean), weights)
        return weights, core.compute("mul", slope, slope, heads.scale)

    def places(tensor: Tensor, pieces: range) -> Iterator[tuple[int, int, slice]]:
        for batch, head, tile in (
            np.unravel_index(piece, (*tensor.shape[:2], len(heads.tiles(tensor)))) for piece in pieces
        ):
            yield int(batch), int(head), heads.tiles(tensor)[tile]

    def to_queries(pieces: range) -> None:
        core = Core(heads.side, _TILE_ELEMENTS)
        for batch, head, rows in places(heads.query, pieces):
            summed = core.compute("fill", core.tile("summed", *results[0][batch, head, rows].shape), 0)
            for columns in (columns for columns in heads.tiles(heads.key) if heads.sees(rows, columns)):
                _, slope = slopes(core, batch, head, rows, columns)
                core.compute(
                    "add", summed, summed, core.product("added", slope, heads.key[batch, heads.shared(head), columns])
                )
            core.store(results[0][batch, head, rows], summed)

    def to_keys_and_values(pieces: range) -> None:
        core = Core(heads.side, _TILE_ELEMENTS)
        for batch, shared, columns in places(heads.key, pieces):
            targets = [result[batch, shared, columns] for result in results[1:3]]
            keys, values = (
                core.compute("fill", core.tile(name, *one.shape), 0)
                for name, one in zip(("keys", "values"), targets, strict=True)
            )
            for head in (head for head in range(heads.query.shape[1]) if heads.shared(head) == shared):
                for rows in (rows for rows in heads.tiles(heads.query) if heads.sees(rows, columns)):
                    weights, slope = slopes(core, batch, head, rows, columns)
                    core.compute("add", keys, keys, core.product("added", slope.T, heads.query[batch, head, rows]))
                    core.compute("add", values, values, core.product("added", weights.T, grad[batch, head, rows]))
            core.store(targets[0], keys)
            core.store(targets[1], values)

    return [
        Stage(
            one.shape[0] * one.shape[1] * len(heads.tiles(one)),
            len(heads.tiles(other)) * 2 * _INSTRUCTIONS_OF_A_STEP,
            body,
        )
        for one, other, body in ((heads.query, heads.key, to_queries), (heads.key, heads.query, to_keys_and_values))
    ]


def _by_heads(given: Given, tensor: Any) -> Tensor:
    """Return a tensor in any layout by batch, head, position and feature."""
    (tensor,) = tensor if isinstance(tensor, tuple | list) else (tensor,)
    layout = given.get("input_layout", "BNSD")
    require(layout in ("BNSD", "BSND", "BSH", "SBH"))
    if layout.endswith("H"):
        width = given.get("query").shape[2] // given.get("head_num num_heads")
        tensor = tensor.reshape(*tensor.shape[:2], -1, width)
    return permuted(tensor, [layout.replace("H", "ND").index(axis) for axis in "BNSD"])


def _heads(given: Given) -> _Heads:
    query, key, value = (_by_heads(given, given.get(name)) for name in ("query", "key", "value"))
    require(
        not given.get("dropout_p")
        and given.get("keep_prob", 1) == 1
        and not given.get("actual_seq_qlen actual_seq_lengths actual_seq_lengths_kv")
    )
    mask = given.get("attn_mask atten_mask")
    mode = given.get("sparse_mode", 0)
    require(mode in (0, 1, 2, 3))
    diagonal = 0 if given.get("is_causal") or mode == 2 else key.shape[2] - query.shape[2] if mode == 3 else None
    mask = None if mask is None or mode > 1 else mask.broadcast_to((*query.shape[:3], key.shape[2]))
    return _Heads(query, key, value, given.get("scale scale_value", query.shape[3] ** -0.5), mask, diagonal)


def _attention(given: Given) -> list[Stage]:
    out, *others = given.outputs
    statistics = {"log": others[0][..., None]} if "scaled_dot" in given.op_type else {}
    if "fusion" in given.op_type:
        statistics = {"max": others[0], "sum": others[1]}
    return _forward(_heads(given), _by_heads(given, out), statistics)


def _attention_backward(given: Given) -> list[Stage]:
    grad, out = (_by_heads(given, given.get(name)) for name in ("grad_out dy", "out attention_in"))
    logarithms = given.get("logsumexp")
    peak = given.get("softmax_max") if logarithms is None else logarithms[..., None]
    return _backward(
        _heads(given), grad, out, peak, given.get("softmax_sum"), [_by_heads(given, one) for one in given.outputs[:3]]
    )


_FOR_SDPA = "_scaled_dot_product_flash_attention_for_cpu"
MODELS = named(
    {
        f"{_FOR_SDPA} fusion_attention prompt_flash_attention incre_flash_attention": _attention,
        "fused_infer_attention_score FusedInferAttentionScoreV2": _attention,
        f"{_FOR_SDPA}_backward fusion_attention_grad fusion_attention_backward": _attention_backward,
    }
)
