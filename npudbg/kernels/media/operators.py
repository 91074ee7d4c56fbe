"""DVPP's tasks as operators. Each picture's layout is in its operand, so a trace holds all that a task needs.

A task that its engine must fail carries the reason in its attributes `refusal` and `advice`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from npudbg.chips.chip import Chip
from npudbg.chips.cost import Cost
from npudbg.chips.dvpp import engine_cost
from npudbg.kernels.indexing import Indexing, Pick
from npudbg.kernels.media import pixels, stills
from npudbg.kernels.media.layouts import Layout, Region
from npudbg.kernels.operator import KernelFault, Operator, Problem, bad_input
from npudbg.kernels.tensors import Array, Shape, Spec

ENGINE_OF = {
    "VpcResize": "vpc",
    "VpcCrop": "vpc",
    "VpcPaste": "vpc",
    "VpcConvertColor": "vpc",
    "JpegDecode": "jpegd",
    "JpegEncode": "jpege",
    "PngDecode": "pngd",
    "VideoDecode": "vdec",
    "VideoEncode": "venc",
}


def cost_of(chip: Chip, op_type: str, problem: Problem) -> Cost:
    """Return the cost of a task of DVPP, which goes by the largest picture or region that it works on."""
    layouts = filter(None, map(Layout.of, (*problem.inputs, *problem.outputs)))
    regions = [Region(*problem.attrs[name]) for name in ("crop", "paste") if problem.attrs.get(name)]
    areas = [region.width * region.height for region in regions or [layout.whole for layout in layouts]]
    return engine_cost(chip, ENGINE_OF[op_type], max(areas, default=0))


def check_refusal(problem: Problem) -> None:
    """Fail a task that its engine refuses. That needs none of its values."""
    if why := problem.attrs.get("refusal"):
        raise KernelFault(why, advice=problem.attrs["advice"])


def _layout(spec: Spec | None) -> Layout:
    layout = Layout.of(spec)
    if layout is None:
        raise KernelFault(f"{spec} is no picture")
    return layout


def _region(problem: Problem, name: str, layout: Layout) -> Region:
    region = Region(*problem.attrs[name])
    if not (
        0 <= region.left <= region.right < layout.columns and 0 <= region.top <= region.bottom < layout.height_stride
    ):
        raise KernelFault(f"its {name} region is outside the buffer")
    return region


def _vpc(problem: Problem, arrays: Sequence[Any]) -> Array:
    """Stretch a region of in0 into one of out0. If there is an in1, that is what out0 held, and the rest keeps it."""
    source = _layout(problem.input(0))
    target = _layout(problem.outputs[0])
    planes = source.planes_in(arrays[0], _region(problem, "crop", source))
    result = np.array(arrays[1]) if problem.optional(1) else np.zeros(target.spec.shape, np.uint8)
    pixels.paste(planes, target, result, _region(problem, "paste", target), problem.attrs["filter"])
    return result


def _pasted_bytes(problem: Problem, _: Sequence[Any], shape: Shape) -> Pick:
    """Return the rows and columns of bytes that a paste writes, so that pastes side by side do not race."""
    layout = _layout(problem.outputs[0])
    region = _region(problem, "paste", layout)
    format = layout.format
    rows = np.arange(region.top, region.bottom + 1)
    if format.is_planar or (format.chroma and format.across == 1):  # Their colours lie in other columns.
        return slice(None), slice(None)
    if format.chroma:
        rows = np.r_[rows, layout.height_stride + np.unique(rows // format.down)]
    return rows, slice(region.left * format.pixel_bytes, (region.right + 1) * format.pixel_bytes)


def _decode(kind: str, problem: Problem, arrays: Sequence[Any]) -> Array:
    try:
        return stills.decode(kind, arrays[0].tobytes(), Layout.of(problem.outputs[0]))
    except stills.BadFile as error:
        raise KernelFault(str(error), advice=error.advice) from None


def _encode(problem: Problem, arrays: Sequence[Any]) -> Array:
    """Return the file, followed by zeros to the end of its buffer."""
    data = stills.encode_jpeg(_layout(problem.input(0)), arrays[0], problem.attrs["quality"])
    result = np.zeros(problem.outputs[0].size_bytes, np.uint8)
    if len(data) > result.size:
        raise KernelFault(
            f"the JPEG takes {len(data):,} bytes, but the size given for its buffer is {result.size:,}",
            advice="Allocate what dvpp_jpeg_predict_enc_size gives, and put that into the size before each call.",
        )
    result[: len(data)] = np.frombuffer(data, np.uint8)
    return result


def _operator(name: str, function: Callable[[Problem, Sequence[Any]], Array], **defaults: object) -> Operator:
    def infer(problem: Problem) -> Sequence[Spec]:
        if problem.input(0).format == "ND" or len(problem.outputs) != 1:
            raise bad_input("it is a task of DVPP, which only the calls of acl.media queue")
        return problem.outputs

    def compute(problem: Problem, arrays: Sequence[Any]) -> list[Array]:
        check_refusal(problem)
        return [function(problem, arrays)]

    indexing = Indexing((1, 2), (), _pasted_bytes) if name == "VpcPaste" else None
    return Operator((name,), (1, 2), ("uint8",), infer, compute, defaults, ("refusal", "advice"), indexing=indexing)


OPERATORS = {
    operator.names[0]: operator
    for operator in (
        *(
            _operator(name, _vpc, crop=(), paste=(), filter=pixels.BILINEAR)
            for name, engine in ENGINE_OF.items()
            if engine == "vpc"
        ),
        _operator("JpegDecode", partial(_decode, "JPEG")),
        _operator("PngDecode", partial(_decode, "PNG")),
        _operator("JpegEncode", _encode, quality=100),
    )
}
"""The operators by name. Video has none: a frame depends on earlier ones, so what its task writes is recorded."""
