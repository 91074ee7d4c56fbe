"""The work of attention: which sequences a kernel has, and how much of a paged cache they use."""

import re
from collections.abc import Mapping, Sequence
from math import ceil, prod
from typing import Any, NamedTuple

from npudbg.chips.shapes import Shaped, Work, bytes_of, elements_of, from_ends

_QUERIES_IN_A_PIECE = 128
_MOST_QUERIES_OF_A_DECODE = 16
_USUAL_HEAD_SIZE = 128
_STATISTICS_WIDTH = 8
_QUERY_LENGTHS = ("actual_seq_qlen", "actual_seq_lengths")
_KEY_LENGTHS = ("actual_seq_kvlen", "actual_seq_lengths_kv", "context_lens")

Attrs = Mapping[str, Any]


class _Sequences(NamedTuple):
    queries: Sequence[float]
    """The number of queries in each sequence."""
    keys: Sequence[float]
    width: int
    """The elements of one query, over all of its heads."""


def _given(attrs: Attrs, names: Sequence[str]) -> Sequence[int]:
    return next((attrs[name] for name in names if isinstance(attrs.get(name), list | tuple) and attrs[name]), ())


def _length_vector(inputs: Sequence[Shaped]) -> int | None:
    """Return the size of the vector of lengths that a profile shows, which is the number of sequences."""
    vectors = [one for one in inputs[3:] if len(one.shape) == 1 and one.dtype in ("int64", "int32")]
    return next((abs(vector.shape[0]) for vector in vectors if vector.shape[0]), None)


def _block_table(inputs: Sequence[Shaped]) -> Shaped | None:
    return next((one for one in inputs[3:] if one.dtype == "int32" and len(one.shape) == 2 and all(one.shape)), None)


def _joined(inputs: Sequence[Shaped], attrs: Attrs) -> _Sequences | None:
    """Return the sequences if they are joined along one axis. Without their lengths, they count as equally long."""
    query, key = inputs[0].shape, inputs[1].shape
    layout = str(attrs.get("input_layout", "")).upper()
    ends = _given(attrs, _QUERY_LENGTHS)
    if layout.startswith("TND") and ends:
        return _Sequences(from_ends(ends), from_ends(_given(attrs, _KEY_LENGTHS) or ends), prod(query[1:]))
    count = _length_vector(inputs)
    if layout or count is None or len(query) != 3 or len(key) != 3:
        return None
    has_heads_in_the_middle = query[2] == key[2] <= 4 * _USUAL_HEAD_SIZE and query[1] % max(key[1], 1) == 0
    if not has_heads_in_the_middle or count > query[0] or (count == query[0] and query[1] > 2 * _USUAL_HEAD_SIZE):
        return None
    return _Sequences([query[0] / count] * count, [key[0] / count] * count, query[1] * query[2])


def _batched(inputs: Sequence[Shaped], outputs: Sequence[Shaped], attrs: Attrs) -> _Sequences:
    """Return the sequences of tensors that have an axis for the batch, wherever that is."""
    query, key = inputs[0].shape, inputs[1].shape
    # The softmax's statistics, [batch, heads, length, 8], tell which of the query's sizes is the sequence's length.
    statistics = [one.shape for one in (*outputs, *inputs[3:]) if one.shape[3:] == (_STATISTICS_WIDTH,)]
    layout = str(attrs.get("input_layout", "")).upper().partition("_")[0]
    if "S" in layout and len(layout) == len(query):
        axis = layout.index("S")
    elif statistics and statistics[0][2] in query:
        axis = query.index(statistics[0][2])
    elif len(query) == 4:  # Of heads and length, the keys have more of the length.
        axis = 2 if len(key) != 4 or key[2] >= key[1] else 1
    else:
        axis = 1 if len(key) != len(query) or key[1] >= key[0] or query[1] == 1 else 0
    queries = max(abs(query[axis]), 1)
    keys = abs(key[axis]) if len(key) == len(query) else queries
    count = max(abs(query[1 if axis == 0 else 0]), 1) if len(query) > 2 else 1
    return _Sequences([queries] * count, [keys] * count, elements_of(inputs[0]) // (queries * count))


def _is_causal(inputs: Sequence[Shaped], attrs: Attrs) -> bool:
    """A mask is taken to be causal."""
    has_mask = any(one.dtype in ("bool", "uint8", "int8") and len(one.shape) >= 2 for one in inputs[3:])
    return has_mask or bool(attrs.get("is_causal"))


def _of_sequences(name: str, work: Work, inputs: Sequence[Shaped], attrs: Attrs, sequences: _Sequences) -> Work:
    """Count two products forwards and five backwards, over the scores that a causal mask leaves."""
    pairs = list(zip(sequences.queries, sequences.keys, strict=False))
    scores = sum(queries * keys for queries, keys in pairs)
    if _is_causal(inputs, attrs):
        scores -= sum(min(queries, keys) ** 2 / 2 for queries, keys in pairs if queries > 1)
    products = 5 if re.search("grad|backward", name) else 2
    head_size = abs(inputs[0].shape[-1])
    if head_size == sequences.width and head_size > 2 * _USUAL_HEAD_SIZE:
        head_size = _USUAL_HEAD_SIZE
    heads = max(sequences.width // max(head_size, 1), 1)
    work = work._replace(operations=int(products * scores * sequences.width))
    if max(sequences.queries) <= _MOST_QUERIES_OF_A_DECODE < max(sequences.keys) or work.variant == "decode":
        key_heads = max(_key_width(inputs, attrs, sequences) // max(head_size, 1), 1)
        return work._replace(variant="decode", pieces=len(pairs) * min(key_heads, heads))
    pieces = heads * sum(ceil(queries / _QUERIES_IN_A_PIECE) for queries in sequences.queries)
    return work._replace(pieces=pieces * products // 2)


def _block_size(key: Shaped, attrs: Attrs) -> int:
    if attrs.get("block_size"):
        return int(attrs["block_size"])
    has_heads_first = len(key.shape) == 4 and abs(key.shape[1]) < 16 <= abs(key.shape[2])
    return max(abs(key.shape[2 if has_heads_first else 1]), 1)


def _key_width(inputs: Sequence[Shaped], attrs: Attrs, sequences: _Sequences) -> int:
    """Return the elements of one key, over all of its heads."""
    key = inputs[1]
    rows = abs(key.shape[0]) * _block_size(key, attrs) if _block_table(inputs) else sum(sequences.keys)
    return int(elements_of(key) // max(rows, 1))


def _paged(name: str, work: Work, inputs: Sequence[Shaped], attrs: Attrs, table: Shaped) -> Work:
    """A paged cache is a pool, and the work follows the rows in use. Only lengths or a full pool tell those."""
    query, key, value = inputs[:3]
    count, most_blocks = map(abs, table.shape)
    block_size = _block_size(key, attrs)
    pool_rows = max(abs(key.shape[0]) * block_size, 1)
    ends = _given(attrs, _QUERY_LENGTHS) if str(attrs.get("input_layout")).upper().startswith("TND") else ()
    if len(query.shape) == 3 and (ends or query.shape[0] != count or query.shape[2] <= 4 * _USUAL_HEAD_SIZE):
        tokens = abs(query.shape[0])
    else:
        tokens = count * min(map(abs, query.shape[1:-1]), default=1)
    queries: Sequence[float] = from_ends(ends) if ends else [tokens / count] * count

    def with_lengths(lengths: Sequence[float]) -> Work:
        sequences = _Sequences(queries, lengths, elements_of(query) // max(tokens, 1))
        read_bytes = bytes_of([query, table]) + int(sum(lengths) / pool_rows * bytes_of([key, value]))
        return _of_sequences(name, work._replace(read_bytes=read_bytes), inputs, attrs, sequences)

    if lengths := _given(attrs, _KEY_LENGTHS):
        within_table = [min(length, most_blocks * block_size) for length in lengths]
        return with_lengths(within_table if len(lengths) > 1 else within_table * count)
    most = with_lengths([min(most_blocks * block_size, pool_rows / count)] * count)
    is_full = count * most_blocks == abs(key.shape[0])
    return most if is_full else most._replace(least=with_lengths(queries))


def attention_work(name: str, work: Work, inputs: Sequence[Shaped], outputs: Sequence[Shaped], attrs: Attrs) -> Work:
    """Return the work with its multiply-adds and its pieces, and for a paged cache with the bytes that are read."""
    if len(inputs) < 2 or min(len(one.shape) for one in inputs[:2]) < 2 or not elements_of(inputs[0]):
        return work._replace(operations=0)
    if len(inputs) > 3 and (table := _block_table(inputs)):
        return _paged(name, work, inputs, attrs, table)
    return _of_sequences(name, work, inputs, attrs, _joined(inputs, attrs) or _batched(inputs, outputs, attrs))
