"""What all forms of attention share: layouts, masks, and the softmax over the scores of one sequence."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from npudbg.kernels.pytorch.fused.definition import require, wide

UNLIMITED = 2**31 - 1
COMPRESSED_MASK = (2048, 2048)
_TILE = 128


class Sizes(NamedTuple):
    """The sizes of a query, key or value. Packed sequences count as one batch."""

    batch: int
    heads: int
    length: int
    width: int


class Softmax(NamedTuple):
    """The probabilities (N, Sq, Skv) of one sequence, and each row's largest score and sum of exponentials."""

    weights: Tensor
    peak: Tensor
    total: Tensor


def sizes_of(name: str, tensor: Tensor, layout: str, heads: int) -> Sizes:
    """Return a tensor's sizes. `heads` says how to split H, in a layout that has it."""
    shape = list(tensor.shape)
    require(len(shape) == len(layout), f"{name} has the shape {shape}, which does not fit the layout {layout}")
    size = dict(zip(layout.replace("T", "S"), shape, strict=True))
    if "H" in size:
        require(heads > 0 and size["H"] % heads == 0, f"{name} has the shape {shape}, which is not {heads} heads wide")
        size |= {"N": heads, "D": size["H"] // heads}
    return Sizes(size.get("B", 1), size["N"], size["S"], size["D"])


def shape_of(sizes: Sizes, layout: str) -> list[int]:
    size = dict(zip("BNSD", sizes, strict=True)) | {"T": sizes.length, "H": sizes.heads * sizes.width}
    return [size[axis] for axis in layout]


def split(tensor: Tensor, layout: str, heads: int, ends: Sequence[int] | None) -> list[Tensor]:
    """Return a view (N, S, D) of each sequence. `ends` are the cumulative lengths of packed sequences."""
    if "H" in layout:
        tensor = tensor.unflatten(-1, (heads, tensor.shape[-1] // heads))
        layout = layout.replace("H", "ND")
    if "T" not in layout:
        return list(tensor.permute([layout.index(axis) for axis in "BNSD"]))
    packed = tensor.permute([layout.index(axis) for axis in "NTD"])
    return [packed[:, start:stop] for start, stop in pairwise([0, *(ends or ())])]


def require_heads(query: Sizes, key: Sizes, value: Sizes) -> None:
    require(key.heads and query.heads % key.heads == 0, f"{query.heads} heads are no multiple of the key's {key.heads}")
    require(query.width == key.width, f"query's heads are {query.width} wide, but key's are {key.width}")
    require(key[:3] == value[:3], f"key has the sizes {list(key[:3])} (B, N, S), but value has {list(value[:3])}")


def require_ends(name: str, ends: Sequence[int] | None, tokens: int) -> list[int]:
    """Check the cumulative lengths of packed sequences, and return the length of each."""
    require(ends, f"the layout TND needs {name}, the cumulative end of each sequence")
    lengths = [stop - start for start, stop in pairwise([0, *(ends or ())])]
    require(min(lengths) >= 0, f"{name} must hold cumulative ends, but it falls")
    require(sum(lengths) <= tokens, f"{name} ends at {sum(lengths)}, but there are {tokens} tokens")
    return lengths


def of_sequence(tensor: Tensor, at: int, rows: int, columns: int) -> Tensor:
    """Return the part of a mask or a bias that belongs to one sequence. It broadcasts to (N, Sq, Skv)."""
    if tensor.dim() > 2:
        tensor = tensor[at if len(tensor) > 1 else 0]
    return tensor[..., :rows, :columns]


def distances(rows: int, columns: int, from_the_end: bool) -> Tensor:
    """Return how far each key lies after each query. `from_the_end` aligns the last query with the last key."""
    return torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows if from_the_end else 0)


def outside_band(mask: Tensor, ahead: Tensor, before: int, after: int) -> Tensor:
    """Return which keys a query does not see, as the kernel finds that from a compressed mask.

    The kernel skips or takes whole the tiles far from the band's edges, and reads the mask only near them. So a mask
    that is not the upper triangle gives wrong results here too.
    """
    rows = (torch.arange(len(ahead)) % _TILE + _TILE)[:, None]

    def is_past(distance: Tensor) -> Tensor:
        if not (distance.numel() and distance.max() > -_TILE):
            return torch.zeros((), dtype=torch.bool)
        near = mask[rows, rows + distance.clamp(-_TILE, _TILE)].bool()
        return torch.where(distance.abs() < _TILE, near, distance > 0)

    return is_past(ahead - after) | is_past(-ahead - before)


def hidden_keys(mask: Tensor, mode: int, band: tuple[int, int], at: int, rows: int, columns: int) -> Tensor:
    """Return which keys each query of a sequence does not see, in the sparse modes 0 to 4."""
    ahead = distances(rows, columns, from_the_end=mode > 2)
    if mode < 2:
        hidden = of_sequence(mask, at, rows, columns).bool()
        return hidden if mode == 1 else hidden | (ahead > band[1]) | (-ahead > band[0])
    before, after = band if mode == 4 else (UNLIMITED, 0)
    return outside_band(mask.reshape(COMPRESSED_MASK), ahead, before, after)


def for_each_head(tensor: Tensor, heads: int) -> Tensor:
    """Return a key or a value (N, S, D) in float32, with each of its heads repeated for its group of queries."""
    return wide(tensor).repeat_interleave(heads // len(tensor), 0)


def masked(scores: Tensor, hidden: Tensor | None) -> Tensor:
    return scores if hidden is None else scores.masked_fill(hidden, -math.inf)


def softmax(scores: Tensor, sink: Tensor | None) -> Softmax:
    """Normalise the scores. A sink is one more score for each head, with no value. A row that sees no key is zero."""
    lowest = torch.finfo(torch.float32).min
    extra = torch.full((*scores.shape[:2], 1), -math.inf)
    if sink is not None:
        extra[:] = wide(sink)[:, None, None]
    scores = torch.cat([scores, extra], -1)
    peak = scores.amax(-1, keepdim=True).clamp(min=lowest)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    return Softmax(weights[..., :-1] / total.clamp(min=1), peak, total)
