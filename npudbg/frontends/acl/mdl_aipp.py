"""`acl.mdl`: the settings of dynamic AIPP, and what a model tells about its AIPP."""

from dataclasses import dataclass
from typing import Any

from msgspec import structs

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl import mdl
from npudbg.frontends.acl.model_descs import io_dims
from npudbg.frontends.acl.table import Body, destroyer, lookup, state
from npudbg.frontends.native import headers
from npudbg.kernels import aipp
from npudbg.kernels.aipp import Aipp
from npudbg.kernels.tensors import FORMAT_NUMBERS, TYPE_NUMBERS, Spec
from npudbg.models.preprocessing import Preprocessed, preprocessed
from npudbg.runtime.services import models
from npudbg.runtime.services.models import Loaded
from npudbg.runtime.state.process import HostThread
from npudbg.text import counted

_NONE, _STATIC, _DYNAMIC, _SETTINGS = range(4)
_NO_INDEX = 0xFFFFFFFF
_LARGEST_BATCH = 1 << 16
_MATRIX = [f"R{row}C{column}" for row in range(3) for column in range(3)]
_INFO = {
    "srcImageSizeW": ("int32_t", "src_image_size_w"),
    "srcImageSizeH": ("int32_t", "src_image_size_h"),
    "cropSwitch": ("int8_t", "crop"),
    "loadStartPosW": ("int32_t", "load_start_pos_w"),
    "loadStartPosH": ("int32_t", "load_start_pos_h"),
    "cropSizeW": ("int32_t", "crop_size_w"),
    "cropSizeH": ("int32_t", "crop_size_h"),
    "resizeSwitch": ("int8_t", None),
    "resizeOutputW": ("int32_t", None),
    "resizeOutputH": ("int32_t", None),
    "paddingSwitch": ("int8_t", "padding"),
    **{f"{side}PaddingSize": ("int32_t", f"{side}_padding_size") for side in aipp.SIDES},
    "cscSwitch": ("int8_t", "csc_switch"),
    "rbuvSwapSwitch": ("int8_t", "rbuv_swap_switch"),
    "axSwapSwitch": ("int8_t", "ax_swap_switch"),
    "singleLineMode": ("int8_t", None),
}
"""The single fields of aclAippInfo, each with its C type and the setting that it shows."""
_NUMBERED_INFO = {
    "matrix": ("int32_t", [f"matrix{place}" for place in _MATRIX]),
    "output_bias": ("int32_t", [f"outputBias{at}" for at in range(3)]),
    "input_bias": ("int32_t", [f"inputBias{at}" for at in range(3)]),
    "mean_chn": ("int32_t", [f"meanChn{at}" for at in range(4)]),
    "min_chn": ("float", [f"minChn{at}" for at in range(4)]),
    "var_reci_chn": ("float", [f"varReciChn{at}" for at in range(4)]),
}


@dataclass
class AippSet:
    noun = "set of AIPP settings"
    batch: list[Aipp]


def _create(me: HostThread, batch: int) -> int:
    if not 1 <= batch <= _LARGEST_BATCH:
        raise NpuError(Code.GE_AIPP_BATCH_EMPTY, f"the batch is {batch}, but must be from 1 to {_LARGEST_BATCH}")
    return state(me).handles.add(AippSet([Aipp()] * batch))


def _change(me: HostThread, handle: int, index: int | None, **changes: Any) -> None:
    """Change the settings of one picture, or with no index those of all."""
    batch = lookup(me, handle, AippSet).batch
    if index is not None and index >= len(batch):
        raise NpuError(Code.INVALID_PARAM, f"settings for {counted(len(batch), 'picture')} have no index {index}")
    if found := aipp.out_of_range(Aipp(**changes)):
        raise NpuError(Code.INVALID_PARAM, found.why)
    for at in range(len(batch)) if index is None else [index]:
        batch[at] = structs.replace(batch[at], **changes)


def _set_format(me: HostThread, handle: int, number: int) -> None:
    names = {known: name for name, known in aipp.FORMATS.items()}
    if number not in names:
        known = ", ".join(f"{known} ({name})" for known, name in names.items())
        raise NpuError(Code.INVALID_PARAM, f"the input format is {number}, but must be one of {known}")
    _change(me, handle, None, input_format=names[number])


def _set_conversion(me: HostThread, handle: int, is_on: int, *numbers: int) -> None:
    changes = {"matrix": numbers[:9], "output_bias": numbers[9:12], "input_bias": numbers[12:]} if is_on else {}
    _change(me, handle, None, csc_switch=bool(is_on), **changes)


def _of_all(*keys: str) -> Body:
    return lambda me, handle, *values: _change(me, handle, None, **dict(zip(keys, values, strict=True)))


def _switched(switch: str, *keys: str) -> Body:
    """Return the call that turns a step on or off for one picture, whose index comes last."""

    def set_step(me: HostThread, handle: int, is_on: int, *given: int) -> None:
        changes = dict(zip(keys, given[:-1], strict=True)) if is_on else {}
        _change(me, handle, given[-1], **{switch: bool(is_on)}, **changes)

    return set_step


def _by_channel(key: str) -> Body:
    return lambda me, handle, *given: _change(me, handle, given[-1], **{key: given[:-1]})


def _set_scaling(me: HostThread, handle: int, is_on: int, *_: int) -> None:
    lookup(me, handle, AippSet)
    if is_on:
        raise NpuError(Code.FEATURE_UNSUPPORTED, "AIPP does not resize. Resize with DVPP before it")


def _check_index(loaded: Loaded, index: int) -> None:
    graph = loaded.model.graph
    count = len(graph.inputs) + bool(graph.gear_kind)
    if index >= count:
        raise NpuError(Code.INVALID_PARAM, f"{loaded.name} has {counted(count, 'input')}, and so no index {index}")


def _checked(loaded: Loaded, found: Preprocessed, given: list[Aipp], batch: int) -> list[Aipp]:
    """Return the settings for a run of so many pictures, if the model can take what they make."""
    channels, height, width = aipp.sizes_of(found.shape, found.layout)
    if len(given) != batch:
        why = f"the settings are for {counted(len(given), 'picture')}, but {loaded.name} runs a batch of {batch}"
        raise NpuError(Code.INVALID_PARAM, why)
    if not given[0].src_image_size_w or not given[0].src_image_size_h:
        raise NpuError(Code.INVALID_PARAM, "the source's size is not set. Call set_aipp_src_image_size")
    sized = [settings.sized_for(height, width) for settings in given]
    for at, settings in enumerate(sized):
        if objection := aipp.objection_to(settings, channels, height, width):
            raise NpuError(Code.INVALID_PARAM, f"for picture {at} of {loaded.name}, {objection.why}")
    needed = batch * sized[0].picture_bytes
    room = (loaded.model.graph.inputs[found.picture_index].shape or (0,))[-1]
    if needed > room:
        why = f"the pictures take {needed:,} bytes, but {loaded.name} was compiled with max_src_image_size {room}"
        raise NpuError(Code.INVALID_PARAM, why)
    return sized


def _setter(by_settings_index: bool) -> Body:
    """Return the call that writes settings into a data set. Its index is the extra input's or the picture's."""

    def set_aipp(me: HostThread, model_id: int, handle: int, index: int, settings: int) -> None:
        loaded = models.find(me, model_id)
        graph = loaded.model.graph
        _check_index(loaded, index)
        known = preprocessed(graph)
        dynamic = {
            one.settings_index if by_settings_index else at: one
            for at, one in known.items()
            if one.settings_index is not None
        }
        if not dynamic:
            code = Code.GE_AIPP_MODE_INVALID if known else Code.GE_AIPP_NOT_EXIST
            raise NpuError(code, f"{loaded.name} was not compiled with `aipp_mode: dynamic`")
        if index not in dynamic:
            whose = "the input that holds the settings" if by_settings_index else "the picture"
            raise NpuError(Code.INVALID_PARAM, f"the index must be that of {whose}: {', '.join(map(str, dynamic))}")
        found = dynamic[index]
        assert found.settings_index is not None
        dataset = mdl.dataset_with(me, handle, found.settings_index)
        given = lookup(me, settings, AippSet).batch
        batches = [gear.inputs[found.settings_index][0] for gear in graph.gears] or [found.shape[0]]
        batch = len(given) if len(given) in batches else max(batches)
        checked = _checked(loaded, found, given, batch)
        mdl.write_input(me, dataset, found.settings_index, aipp.packed(checked))
        loaded.picture_bytes[graph.inputs[found.picture_index].tensor] = sum(one.picture_bytes for one in checked)

    return set_aipp


def _aipp_type(me: HostThread, model_id: int, index: int) -> tuple[int, int]:
    loaded = models.find(me, model_id)
    _check_index(loaded, index)
    known = preprocessed(loaded.model.graph)
    if index not in known:
        return _SETTINGS if any(one.settings_index == index for one in known.values()) else _NONE, _NO_INDEX
    extra = known[index].settings_index
    return (_STATIC, _NO_INDEX) if extra is None else (_DYNAMIC, extra)


def _shapes_info(name: str, found: Preprocessed, batch: int, height: int, width: int) -> dict[str, Any]:
    sizes = {"N": batch, "C": found.shape[found.layout.index("C")], "H": height, "W": width}
    own = Spec(found.dtype, tuple(sizes[axis] for axis in found.layout))
    return {
        "srcDims": io_dims(name, own.shape),
        "srcSize": own.size_bytes,
        "aippOutdims": io_dims(name, own.shape),
        "aippOutSize": own._replace(dtype="float16").size_bytes,
    }


def _static_info(me: HostThread, model_id: int, index: int) -> dict[str, Any]:
    loaded = models.find(me, model_id)
    graph = loaded.model.graph
    _check_index(loaded, index)
    found = preprocessed(graph).get(index)
    if found is None or found.settings_index is not None:
        raise NpuError(Code.NOT_STATIC_AIPP, f"the input {index} of {loaded.name} has no static AIPP")
    size = aipp.sizes_of(found.shape, found.layout)[1:]
    settings = found.settings.sized_for(*size) if min(size) > 0 else found.settings
    info: dict[str, Any] = {"inputFormat": aipp.FORMATS[settings.input_format]}
    info |= {name: int(getattr(settings, key)) if key else 0 for name, (_, key) in _INFO.items()}
    for key, (_, names) in _NUMBERED_INFO.items():
        info |= zip(names, getattr(settings, key), strict=True)
    choices = [
        (gear.inputs[index][0], *(gear.sizes if graph.gear_kind == "image" else size)) for gear in graph.gears
    ] or [(max(found.shape[0], 0), *size)]
    return info | {
        "srcFormat": FORMAT_NUMBERS[found.layout],
        "srcDatatype": TYPE_NUMBERS[found.dtype],
        "srcDimNum": len(found.shape),
        "shapeCount": len(choices),
        "outDims": [_shapes_info(graph.inputs[index].name, found, *choice) for choice in choices],
    }


def _parameters(c_type: str, names: str) -> str:
    return ", ".join(f"{c_type} {name}" for name in names.split())


def _declare_setter(name: str, c_name: str, body: Body, *parameters: str) -> None:
    MDL.code(
        f"set_aipp_{name}", f"aclmdlSetAIPP{c_name}(aclmdlAIPP *aippParmsSet, {', '.join(parameters)})", body, "local"
    )


MDL = mdl.MDL
MDL.header = _HEADER = headers.MDL
_HEADER.enum("aclAippInputFormat", "ACL_", "YUV420SP_U8=1 XRGB8888_U8 RGB888_U8 YUV400_U8 AIPP_RESERVED=0xFFFF")
_HEADER.enum(
    "aclmdlInputAippType", "ACL_", "DATA_WITHOUT_AIPP DATA_WITH_STATIC_AIPP DATA_WITH_DYNAMIC_AIPP DYNAMIC_AIPP_NODE"
)
_HEADER.opaque("aclAippExtendInfo")
_HEADER.struct("aclAippDims", "aclmdlIODims srcDims; size_t srcSize; aclmdlIODims aippOutdims; size_t aippOutSize")
_HEADER.struct(
    "aclAippInfo",
    "; ".join(
        [
            "aclAippInputFormat inputFormat",
            *(f"{c_type} {name}" for name, (c_type, _) in _INFO.items()),
            *(f"{c_type} {name}" for c_type, names in _NUMBERED_INFO.values() for name in names),
            "aclFormat srcFormat; aclDataType srcDatatype; size_t srcDimNum; size_t shapeCount",
            "aclAippDims outDims[128]; aclAippExtendInfo *aippExtend",
        ]
    ),
)

_PICTURE = "uint64_t batchIndex"
MDL.value("create_aipp", "aclmdlAIPP *aclmdlCreateAIPP(uint64_t batchSize)", _create)
MDL.code("destroy_aipp", "aclmdlDestroyAIPP(const aclmdlAIPP *aippParmsSet)", destroyer(AippSet), "local")
_declare_setter("input_format", "InputFormat", _set_format, "aclAippInputFormat inputFormat")
_declare_setter(
    "src_image_size",
    "SrcImageSize",
    _of_all("src_image_size_w", "src_image_size_h"),
    _parameters("int32_t", "srcImageSizeW srcImageSizeH"),
)
_declare_setter(
    "csc_params",
    "CscParams",
    _set_conversion,
    "int8_t cscSwitch",
    *(f"int16_t cscMatrix{place}" for place in _MATRIX),
    *(f"uint8_t csc{side}BiasR{row}" for side in ("Output", "Input") for row in range(3)),
)
_declare_setter("rbuv_swap_switch", "RbuvSwapSwitch", _of_all("rbuv_swap_switch"), "int8_t rbuvSwapSwitch")
_declare_setter("ax_swap_switch", "AxSwapSwitch", _of_all("ax_swap_switch"), "int8_t axSwapSwitch")
_declare_setter(
    "scf_params",
    "ScfParams",
    _set_scaling,
    "int8_t scfSwitch",
    _parameters("int32_t", "scfInputSizeW scfInputSizeH scfOutputSizeW scfOutputSizeH"),
    _PICTURE,
)
_declare_setter(
    "crop_params",
    "CropParams",
    _switched("crop", "load_start_pos_w", "load_start_pos_h", "crop_size_w", "crop_size_h"),
    "int8_t cropSwitch",
    _parameters("int32_t", "cropStartPosW cropStartPosH cropSizeW cropSizeH"),
    _PICTURE,
)
_declare_setter(
    "padding_params",
    "PaddingParams",
    _switched("padding", *(f"{side}_padding_size" for side in ("top", "bottom", "left", "right"))),
    "int8_t paddingSwitch",
    _parameters("int32_t", "paddingSizeTop paddingSizeBottom paddingSizeLeft paddingSizeRight"),
    _PICTURE,
)
for _name, _c_name, _key, _c_type in (
    ("dtc_pixel_mean", "DtcPixelMean", "mean_chn", "int16_t"),
    ("dtc_pixel_min", "DtcPixelMin", "min_chn", "float"),
    ("pixel_var_reci", "PixelVarReci", "var_reci_chn", "float"),
):
    _declare_setter(_name, _c_name, _by_channel(_key), _parameters(_c_type, "chn0 chn1 chn2 chn3"), _PICTURE)
_INTO = "(uint32_t modelId, aclmdlDataset *dataset, size_t index, const aclmdlAIPP *aippParmsSet)"
MDL.code("set_input_aipp", f"aclmdlSetInputAIPP{_INTO}", _setter(by_settings_index=True))
MDL.code("set_aipp_by_input_index", f"aclmdlSetAIPPByInputIndex{_INTO}", _setter(by_settings_index=False))
MDL.values(
    "get_aipp_type",
    "aclmdlGetAippType(uint32_t modelId, size_t index, out aclmdlInputAippType *type, "
    "out size_t *dynamicAttachedDataIndex)",
    _aipp_type,
    "local",
    (0, 0),
)
MDL.values(
    "get_first_aipp_info",
    "aclmdlGetFirstAippInfo(uint32_t modelId, size_t index, out aclAippInfo *aippInfo)",
    _static_info,
    "local",
    None,
)
