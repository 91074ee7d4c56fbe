"""Findings about a buffer whose size shows that it does not hold the pictures that a model's static AIPP takes."""

from math import prod

from npudbg.kernels.aipp import AippPort
from npudbg.runtime.checks.accesses import allocation_site, call_site
from npudbg.runtime.checks.pictures import KIND
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.objects import Allocation
from npudbg.runtime.state.process import HostThread

_BITS_OF_A_PIXEL = {"YUV400_U8": 8, "YUV420SP_U8": 12, "RGB888_U8": 24, "XRGB8888_U8": 32}
_BYTES_OF_A_FLOAT = {"float32": 4, "float16": 2}


def _pictures_of(port: AippPort) -> str:
    count, rows, width, _ = port.spec.shape
    height = rows * 2 // 3 if port.input_format == "YUV420SP_U8" else rows
    return f"{port.input_format} of {width} × {height}" + (f", {count} times" if count > 1 else "")


def _floats_of_size(port: AippPort, size_bytes: int) -> str | None:
    """Return the type in which the model's own input has this size, if there is one."""
    elements = prod(port.own_shape) if min(port.own_shape) > 0 else 0
    return next((name for name, item in _BYTES_OF_A_FLOAT.items() if elements * item == size_bytes), None)


def _format_of_size(port: AippPort, size_bytes: int) -> str | None:
    """Return the format in which the same pictures have this size, if there is one."""
    pixels = port.spec.size_bytes * 8 // _BITS_OF_A_PIXEL[port.input_format]
    return next((name for name, bits in _BITS_OF_A_PIXEL.items() if pixels * bits == size_bytes * 8), None)


def check(me: HostThread, what: str, port: AippPort, size_bytes: int, buffer: Allocation | None, is_full: bool) -> None:
    """Report a buffer that is too small, or one that is full and has just the size of another kind of input.

    A larger buffer is legal, so that only warns. DVPP's output is judged by its layout when AIPP reads it.
    """
    is_too_small = size_bytes < port.spec.size_bytes
    takes = _pictures_of(port)
    floats = None if is_too_small else _floats_of_size(port, size_bytes)
    other_format = _format_of_size(port, size_bytes)
    may_be_roomy = not floats and (not other_format or buffer is None or buffer.pool == "dvpp")
    if not is_too_small and (may_be_roomy or not is_full):
        return
    if floats:
        guess = f", the size of the model's own input in {floats}"
        advice = "Pass the pixels as bytes, since AIPP normalises them. Or convert the model without --insert_op_conf."
    elif other_format:
        guess = f", the size in {other_format}"
        advice = f"Convert the picture to {port.input_format}, or the model with input_format: {other_format}."
    else:
        guess = ""
        advice = f"AIPP does not resize. Give it {takes}, or change src_image_size_w and src_image_size_h."
    if finding := me.cluster.findings.first_or_graver(is_too_small, KIND, me.call.stack_id, what):
        outcome = "So the call fails" if is_too_small else "If that is what it holds, the model gets noise"
        summary = (
            f"At {at(me.call.stack_id)}, {what} goes through AIPP, which takes {takes} in {port.spec.size_bytes:,} "
            f"bytes. But its buffer holds {size_bytes:,}{guess}. {outcome}."
        )
        sites = [call_site(me, "call", "the model is run"), *([allocation_site(buffer)] if buffer else [])]
        finding.tell(summary, advice, sites, is_too_small)
