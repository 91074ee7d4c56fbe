"""What a kernel has to do, from its operator type, shapes, dtypes and formats alone."""

import re
from collections.abc import Mapping, Sequence
from math import isqrt, prod
from typing import Any, Literal

from npudbg.chips.attention import attention_work
from npudbg.chips.families import CUBE_FAMILIES, kind_of
from npudbg.chips.shapes import Product, Shaped, Work, bytes_of, elements_of, from_ends, item_bytes, padded

WORKSPACE = "WORKSPACE"
"""The format of the last output of a task to which the program has given a workspace. It is no result."""
_WEIGHT_LAYOUT_PASSES = 8  # FRACTAL_Z reorders all four axes of a filter, in runs as short as its window.
_EXTRA_ROWS_OF_A_GROUP = 75  # A grouped product takes as long as if each group in use had this many more rows.
_AICPU_TYPES = ("float64", "uint16", "uint32", "uint64")
_CUBE_TYPES = ("float16", "bfloat16", "float32", "int8", "uint8", "int4", "hifloat8", "float8_e5m2", "float8_e4m3fn")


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
        return max(count_a, count_b) * prod(map(padded, a + b)) // max(padded(inner), 1)
    count_c, *c = _matrices(outputs[0])
    if count_b > max(count_a, count_c):  # Groups of rows, each with its own weights.
        count_b = 1
    sizes = count_a * count_b * count_c * prod(map(padded, a + b + c))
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
    elif "backprop" in name:  # MindSpore gives the gradient first.
        weights, image = (data[1], data[0]) if "FRACTAL" in data[1].format else (data[0], data[1])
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
        return positions * elements_of(weights)
    channel_axes = {"HWCN": (2, 3), "NHWC": (0, 3)}.get(weights.format, (0, 1))
    return positions * prod(padded(n) if axis in channel_axes else abs(n) for axis, n in enumerate(weights.shape))


def _traffic(family: str, name: str, inputs: Sequence[Shaped], outputs: Sequence[Shaped]) -> tuple[int, int]:
    """Return the bytes that a kernel reads and writes. One that indexes touches only a part of its largest input."""
    read, written = bytes_of(inputs), bytes_of(outputs)
    largest = max((bytes_of([tensor]) for tensor in inputs), default=0)
    if not outputs:  # It works in place, on all but the last of its large inputs.
        written = max(read - largest, largest)
    if re.search("like$|(^|::)fill", name):
        return 0, written
    if re.search("scatter|index_?(put|add|copy|fill)|densegrad|cache|viewcopy", name):
        # Its tables are as large as its largest output, or in place as its largest input. The rest is the update.
        table_bytes = max(map(bytes_of, ([one] for one in outputs)), default=largest)
        sizes = [bytes_of([tensor]) for tensor in inputs]
        smallest_table = table_bytes // 8 if "cache" in name else table_bytes
        updates = sum(size for size in sizes if size < smallest_table) or min(sizes, default=0)
        if sum(size >= smallest_table for size in sizes) > len(outputs or [0]) + ("cache" in name):
            updates = read - largest
        return updates, updates
    if family in ("gather", "slice") and not re.search("grad|backward", name):
        return min(read, written + read - largest), written
    return read, written


def _sizes(operations: int, inputs: Sequence[Shaped], outputs: Sequence[Shaped]) -> Product | None:
    """Return the sizes of a product with these multiply-adds. Matrices that share their second factor count as one."""
    if not (operations and outputs):
        return None
    count, rows, columns = _matrices(outputs[0])
    depth = max(operations // max(count * padded(rows) * padded(columns), 1), 1)
    if _matrices(inputs[1])[0] == 1:
        return Product(1, count * rows, columns, depth)
    return Product(count, rows, columns, depth)


def _grouped(work: Work, inputs: Sequence[Shaped], outputs: Sequence[Shaped], attrs: Mapping[str, Any]) -> Work:
    """Return the work of products in which each row meets the weights of one group.

    `group_list` among the attributes has each group's end or rows. Without it, the rows may be padding.
    """
    depth = padded(inputs[0].shape[-1])
    if attrs.get("group_type") == 2:  # Split along the inner axis, all groups together make one product.
        return work._replace(operations=sum(prod(one.shape[-2:]) for one in outputs) * depth, product=None)
    weights = inputs[1]
    groups = _matrices(weights)[0]
    if groups == 1 or len(outputs[0].shape) != 2:
        return work._replace(operations=sum(map(elements_of, outputs)) * depth, product=None)
    all_rows, columns = map(abs, outputs[0].shape)

    def with_rows(rows: int, groups_used: int) -> Work:
        share = rows / max(all_rows, 1)
        return work._replace(
            operations=(rows + _EXTRA_ROWS_OF_A_GROUP * groups_used) * columns * depth,
            read_bytes=int(share * bytes_of(inputs[:1]) + groups_used * bytes_of([weights]) / groups),
            written_bytes=int(share * work.written_bytes),
            product=None,
        )

    if isinstance(listed := attrs.get("group_list"), list | tuple):
        counts = listed if attrs.get("group_list_type") else from_ends(listed)
        return with_rows(min(max(sum(counts), 0), all_rows), sum(count > 0 for count in counts))
    return with_rows(all_rows, min(groups, all_rows))._replace(least=with_rows(1, 1))


def _of_product(name: str, work: Work, inputs: Sequence[Shaped], outputs: Sequence[Shaped], attrs: Any) -> Work:
    starts_with_vector = len(inputs) == 3 and len(inputs[0].shape) == 1
    has_bias_first = starts_with_vector or re.match("(aten::|aclnn(inplace)?)b?add", name)
    factors = inputs[-2:] if has_bias_first else inputs
    if re.search("grouped_?m(atmul|m)", name) and outputs and len(inputs) > 1 and inputs[0].shape:
        return _grouped(work, inputs, outputs, attrs)
    if "transpose_batchmatmul" in name and outputs:
        return work._replace(operations=elements_of(inputs[0]) * padded(outputs[0].shape[-1]))
    operations = _product(factors, outputs)
    return work._replace(operations=operations, product=_sizes(operations, factors, outputs))


def _of_vector_kernel(name: str, work: Work, inputs: Sequence[Shaped], outputs: Sequence[Shaped]) -> Work:
    family, steps, _ = kind_of(name)
    data = [tensor for tensor in inputs if tensor.shape and tensor.dtype != "bool"]
    read_bytes = work.read_bytes
    elements = work.elements
    if family == "pool" and data:  # The mask of a backward pass is declared far larger than it is.
        elements = elements_of(data[0])
        read_bytes = min(read_bytes, 3 * bytes_of(data[:1]))
    if "foreach" in name:
        widest = max((item_bytes(one.dtype) for one in (*data[:1], *outputs[:1])), default=2)
        elements = int(work.written_bytes / widest)
    if family == "layout" and any("FRACTAL_Z" in tensor.format for tensor in (*inputs, *outputs)):
        steps *= _WEIGHT_LAYOUT_PASSES
    if family == "elementwise":  # An operand that is broadcast, or of another type, is first made to fit.
        steps += len([one for one in data[:3] if 1 < elements_of(one) < elements or one.dtype != work.dtype])
    goes_by_rows = work.variant == "sort" or re.search("softmax|(rms|layer)_?norm", name)
    pieces = elements // max(abs(data[0].shape[-1]), 1) if goes_by_rows and data else 0
    core: Literal["vector", "aicpu"] = "aicpu" if work.dtype in _AICPU_TYPES else "vector"
    operations = int(elements * steps)
    return work._replace(core=core, read_bytes=read_bytes, operations=operations, elements=elements, pieces=pieces)


def describe(
    op_type: str, inputs: Sequence[Shaped], outputs: Sequence[Shaped], attrs: Mapping[str, Any] | None = None
) -> Work:
    """Return the work of a kernel. Only attention and grouped products look at their attributes."""
    outputs = [tensor for tensor in outputs if tensor.format != WORKSPACE]
    family, _, variant = kind_of(op_type)
    name = op_type.lower()
    least_rank = 2 if family == "convolution" else 1
    data = [tensor for tensor in inputs if len(tensor.shape) >= least_rank and tensor.dtype != "bool"]
    dtype = next((tensor.dtype for tensor in (*data, *outputs, *inputs)), "float16")
    read, written = _traffic(family, name, inputs, outputs)
    largest = max(map(elements_of, (*inputs, *outputs)), default=0)
    elements = min(largest, int(max(read, written, 1) / item_bytes(dtype)))
    work = Work(family, "cube" if dtype in _CUBE_TYPES else "aicpu", read, written, 0, elements, dtype, variant)
    if family not in CUBE_FAMILIES:
        return _of_vector_kernel(name, work, inputs, outputs)
    if family == "matmul":
        return _of_product(name, work, inputs, outputs, attrs or {})
    if family == "convolution":
        return work._replace(operations=_convolution(name, inputs, outputs))
    return attention_work(name, work, inputs, outputs, attrs or {})
