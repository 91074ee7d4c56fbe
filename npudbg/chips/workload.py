"""What a kernel has to do, from its operator type, shapes, dtypes and formats alone."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import isqrt, prod
from typing import Any, Literal, NamedTuple, Protocol

from npudbg.chips.families import CUBE_FAMILIES, kind_of

CUBE_STEP = 16
WORKSPACE = "WORKSPACE"
"""The format of the last output of a task to which the program has given a workspace. It is no result."""
_WEIGHT_LAYOUT_PASSES = 8  # FRACTAL_Z reorders all four axes of a filter, in runs as short as its window.
_NAMES_OF_ENDS = (("actual_seq_qlen", "actual_seq_lengths"), ("actual_seq_kvlen", "actual_seq_lengths_kv"))
_AICPU_TYPES = ("float64", "uint16", "uint32", "uint64")
_CUBE_TYPES = ("float16", "bfloat16", "float32", "int8", "uint8", "int4", "hifloat8", "float8_e5m2", "float8_e4m3fn")


class Shaped(Protocol):
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def format(self) -> str: ...


class Work(NamedTuple):
    """The amount of work in one kernel, which is all that the cost model looks at."""

    family: str
    core: Literal["cube", "vector", "aicpu"]
    read_bytes: int
    written_bytes: int
    operations: int
    """Multiply-adds on a cube core, else steps on single elements."""
    elements: int
    """The elements of the largest tensor that it goes through."""
    dtype: str


def item_bytes(dtype: str) -> float:
    bits = re.search(r"\d+", dtype)
    return min(max(int(bits[0][:4]), 1), 128) / 8 if bits else 1


def _elements(tensor: Shaped) -> int:
    return prod(abs(size) for size in tensor.shape)


def _bytes(tensors: Sequence[Shaped]) -> int:
    return int(sum(_elements(tensor) * item_bytes(tensor.dtype) for tensor in tensors))


def _padded(size: int) -> int:
    """Round a size up to whole tiles of the cube."""
    return (abs(size) + CUBE_STEP - 1) // CUBE_STEP * CUBE_STEP


def _matrices(tensor: Shaped) -> tuple[int, int, int]:
    """Return how many matrices a tensor holds, and the two sizes of each."""
    shape = [1, 1, *map(abs, tensor.shape)]
    if "FRACTAL" in tensor.format and len(shape) >= 6:
        return prod(shape[:-4]), shape[-3] * shape[-2], shape[-4] * shape[-1]
    return prod(shape[:-2]), shape[-2], shape[-1]


def _product(inputs: Sequence[Shaped], outputs: Sequence[Shaped]) -> int:
    """Return the multiply-adds of a matrix product.

    Each of M, K and N is in two of the three matrices, however they are transposed. So M × K × N is the square root
    of the product of all their sizes.
    """
    if len(inputs) < 2:
        return 0
    count_a, *a = _matrices(inputs[0])
    count_b, *b = _matrices(inputs[1])
    if not outputs:
        inner = next((size for size in (a[1], a[0]) if size in b), a[1])
        return max(count_a, count_b) * prod(map(_padded, a + b)) // max(_padded(inner), 1)
    count_c, *c = _matrices(outputs[0])
    if count_b > max(count_a, count_c):  # Groups of rows, each with its own weights.
        count_b = 1
    sizes = count_a * count_b * count_c * prod(map(_padded, a + b + c))
    return isqrt(sizes // max(min(count_a, count_b), 1))


def _convolution(name: str, inputs: Sequence[Shaped], outputs: Sequence[Shaped]) -> int:
    """Return the multiply-adds of a convolution, in which every position of the image meets every weight."""
    data = [tensor for tensor in inputs if len(tensor.shape) >= 3]
    if len(data) < 2:
        return 0
    result = outputs[0] if outputs else data[0]
    if "convolution_backward" in name and len(data) > 2:  # One pass for each gradient that it gives.
        passes = len([tensor for tensor in outputs if len(tensor.shape) >= 3])
        return passes * _convolution("", data[1:], data[:1])
    if "filter" in name or "weight" in name:
        weights, image = result, data[1]
    elif "backprop" in name:
        weights, image = data[0], data[1]
    elif "transpose" in name or "deconv" in name:
        weights, image = data[1], data[0]
    else:
        weights, image = data[1], result
    shape = [abs(size) for size in image.shape]
    if "C1HWC0" in image.format and len(shape) >= 5:
        positions = prod(shape) // max(shape[-4] * shape[-1], 1)
    else:
        channels = weights.shape[-1 if weights.format == "HWCN" else 0]
        channels_last = image.format.endswith("C") or (shape[1] != channels == shape[-1])
        positions = prod(shape) // max(shape[-1 if channels_last else 1], 1)
    if "FRACTAL" in weights.format:
        return positions * _elements(weights)
    channel_axes = {"HWCN": (2, 3), "NHWC": (0, 3)}.get(weights.format, (0, 1))
    return positions * prod(_padded(n) if axis in channel_axes else abs(n) for axis, n in enumerate(weights.shape))


def _attention(name: str, inputs: Sequence[Shaped], outputs: Sequence[Shaped]) -> int:
    """Return the multiply-adds of attention: two products forwards, and five backwards.

    A mask is taken to be causal, which halves them.
    """
    if len(inputs) < 2 or len(inputs[0].shape) < 2 or not inputs[1].shape:
        return 0
    query, key = inputs[0].shape, inputs[1].shape
    # The softmax's statistics, [batch, heads, length, 8], tell which of the query's sizes is the sequence's length.
    statistics = [tensor.shape for tensor in (*outputs, *inputs[3:]) if len(tensor.shape) == 4 and tensor.shape[3] == 8]
    candidates = query[1:3] if len(query) == 4 else query[:2]
    length = statistics[0][2] if statistics and statistics[0][2] in query else max(candidates)
    keys = key[query.index(length)] if len(key) == len(query) else length
    if length == 1 or "incre" in name:
        keys = max(key[1:-1], default=1)
    masked = length > 1 and any(tensor.dtype in ("bool", "uint8") and len(tensor.shape) >= 2 for tensor in inputs[3:])
    products = 5 if re.search("grad|backward", name) else 2
    operations = products * _elements(inputs[0]) * abs(keys)
    return operations // 2 if masked else operations


def _traffic(family: str, name: str, inputs: Sequence[Shaped], outputs: Sequence[Shaped]) -> tuple[int, int]:
    """Return the bytes that a kernel reads and writes. One that indexes touches only a part of its largest input."""
    read, written = _bytes(inputs), _bytes(outputs)
    largest = max((_bytes([tensor]) for tensor in inputs), default=0)
    if not outputs:  # It works in place, on all but the last of its large inputs.
        written = max(read - largest, largest)
    if re.search("like$|(^|::)fill", name):
        return 0, written
    if re.search("scatter|index_?(put|add|copy|fill)|densegrad|cache|viewcopy", name):
        updates = read - largest if largest >= written else read
        return updates, updates
    if family in ("gather", "slice") and not re.search("grad|backward", name):
        return min(read, written + read - largest), written
    return read, written


def _paged_attention(inputs: Sequence[Shaped], attrs: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return the multiply-adds and the bytes read of attention over a paged cache, or None if it has no block table.

    Lengths that lie on the device are not known at the launch, so each sequence then counts as filling its table.
    """
    table = next((tensor for tensor in inputs[3:] if tensor.dtype == "int32" and len(tensor.shape) == 2), None)
    if table is None or not inputs[1].shape:
        return None
    query, key, value = inputs[:3]
    block_size = attrs.get("block_size") or key.shape[1]
    names = "actual_seq_lengths_kv", "actual_seq_kvlen", "context_lens"
    lengths = next((attrs[name] for name in names if attrs.get(name)), [table.shape[1] * block_size])
    mean_length = sum(lengths) / len(lengths)
    share_read = table.shape[0] * mean_length / max(key.shape[0] * block_size, 1)
    return int(2 * _elements(query) * mean_length), _bytes([query, table]) + int(share_read * _bytes([key, value]))


def _packed_attention(name: str, inputs: Sequence[Shaped], attrs: Mapping[str, Any]) -> int | None:
    """Return the multiply-adds of attention over sequences that are packed into one axis, or None for others."""
    ends = [attrs.get(one) or attrs.get(other) or () for one, other in _NAMES_OF_ENDS]
    if not (str(attrs.get("input_layout")).upper().startswith("TND") and ends[0] and ends[1]):
        return None
    rows, columns = ([stop - start for start, stop in pairwise([0, *one])] for one in ends)
    scores = sum(one * other for one, other in zip(rows, columns, strict=False))
    products = 5 if re.search("grad|backward", name) else 2
    return products * scores * prod(inputs[0].shape[1:]) // (2 if attrs.get("sparse_mode") else 1)


def _fused(
    name: str, work: Work, inputs: Sequence[Shaped], outputs: Sequence[Shaped], attrs: Mapping[str, Any]
) -> Work:
    """Correct the work of those of torch_npu's operators whose shapes alone would mislead."""
    if work.family == "attention" and len(inputs) > 2:
        if paged := _paged_attention(inputs, attrs):
            return work._replace(operations=paged[0], read_bytes=paged[1])
        return work._replace(operations=_packed_attention(name, inputs, attrs) or work.operations)
    if name == "npu::npu_transpose_batchmatmul" and outputs:
        return work._replace(operations=_elements(inputs[0]) * _padded(outputs[0].shape[-1]))
    if name == "npu::npu_grouped_matmul" and outputs:
        # Each row meets one group's weight. Split along the inner axis, all groups together make one product.
        counted = sum(prod(tensor.shape[-2:] if attrs.get("group_type") == 2 else tensor.shape) for tensor in outputs)
        return work._replace(operations=counted * _padded(inputs[0].shape[-1]))
    if re.search("cache$|scatter_nd_update_$", name):
        stored = _bytes(inputs[:2] if "cache" in name else inputs[-1:])
        elements = int(stored / item_bytes(work.dtype))
        return work._replace(read_bytes=stored, written_bytes=stored, operations=elements, elements=elements)
    return work


def describe(
    op_type: str, inputs: Sequence[Shaped], outputs: Sequence[Shaped], attrs: Mapping[str, Any] | None = None
) -> Work:
    """Return the work of a kernel. Only a few fused operators need their attributes for that."""
    outputs = [tensor for tensor in outputs if tensor.format != WORKSPACE]
    work = _by_shapes(op_type, inputs, outputs)
    return _fused(op_type, work, inputs, outputs, attrs or {}) if op_type.startswith("npu::") and inputs else work


def _by_shapes(op_type: str, inputs: Sequence[Shaped], outputs: Sequence[Shaped]) -> Work:
    family, steps = kind_of(op_type)
    name = op_type.lower()
    data = [
        tensor
        for tensor in inputs
        if tensor.shape and tensor.dtype != "bool" and (family != "convolution" or len(tensor.shape) > 1)
    ]
    dtype = next((tensor.dtype for tensor in (*data, *outputs, *inputs)), "float16")
    read, written = _traffic(family, name, inputs, outputs)
    widest = max((item_bytes(tensor.dtype) for tensor in (*data[:1], *outputs[:1])), default=2)
    elements = min(max(map(_elements, (*inputs, *outputs)), default=0), int(max(read, written, 1) / item_bytes(dtype)))
    if family == "pool" and data:  # The mask of a backward pass is declared far larger than it is.
        elements = _elements(data[0])
        read = min(read, 3 * _bytes(data[:1]))
    if "foreach" in name:
        elements = int(written / widest)
    if family == "layout" and any("FRACTAL_Z" in tensor.format for tensor in (*inputs, *outputs)):
        steps *= _WEIGHT_LAYOUT_PASSES
    if family == "elementwise":  # An operand that is broadcast, or of another type, is first made to fit.
        steps += len([tensor for tensor in data[:3] if 1 < _elements(tensor) < elements or tensor.dtype != dtype])
    if family not in CUBE_FAMILIES:
        core: Literal["vector", "aicpu"] = "aicpu" if dtype in _AICPU_TYPES else "vector"
        return Work(family, core, read, written, int(elements * steps), elements, dtype)
    if family == "matmul":
        starts_with_vector = len(inputs) == 3 and len(inputs[0].shape) == 1
        has_bias_first = starts_with_vector or re.match("(aten::|aclnn(inplace)?)b?add", name)
        operations = _product(inputs[-2:] if has_bias_first else inputs, outputs)
    elif family == "convolution":
        operations = _convolution(name, inputs, outputs)
    else:
        operations = _attention(name, inputs, outputs)
    return Work(family, "cube" if dtype in _CUBE_TYPES else "aicpu", read, written, operations, elements, dtype)
