"""The pictures that a model's AIPP takes its input for, in the terms of DVPP."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npudbg.kernels import aipp
from npudbg.kernels.media.layouts import BY_NAME, Layout, Region
from npudbg.kernels.operator import Problem
from npudbg.kernels.tensors import Array


class AippInput(NamedTuple):
    """One picture of a batch. AIPP has no strides, so the layout has no padding, and the region is what is read."""

    settings: aipp.Aipp
    layout: Layout
    region: Region
    offset: int


def _takes_v_first(settings: aipp.Aipp) -> bool:
    """Return whether the settings are for NV21. A matrix says so too: U has the largest weight in every standard."""
    weights = np.abs(np.reshape(settings.matrix, (3, 3))).max(0)
    return settings.rbuv_swap_switch != bool(settings.csc_switch and weights[2] > weights[1])


def _format_name(settings: aipp.Aipp) -> str:
    if settings.input_format == "YUV420SP_U8":
        return "NV21" if _takes_v_first(settings) else "NV12"
    if settings.input_format == "XRGB8888_U8":
        return "RGBA" if settings.ax_swap_switch else "ARGB"
    return "RGB" if settings.input_format == "RGB888_U8" else "GREY"


def inputs_of_aipp(problem: Problem, arrays: Sequence[Array | None]) -> list[AippInput]:
    """Return the pictures of a task of AIPP, or nothing if its settings are not known or cannot work."""
    sizes = aipp.sizes_of(problem.attrs["shape"], problem.attrs["layout"])
    found = []
    offset = 0
    for settings in aipp.settings_of(problem, arrays) or ():
        if aipp.objection_to(settings, *sizes):
            return []
        layout = Layout.padded(BY_NAME[_format_name(settings)], settings.src_image_size_w, settings.src_image_size_h)
        left, top, width, height = settings.region
        found.append(AippInput(settings, layout, Region(left, left + width - 1, top, top + height - 1), offset))
        offset += layout.size_bytes
    return found if offset <= problem.input(0).size_bytes else []
