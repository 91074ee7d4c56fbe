"""VPC: resizing, cropping and pasting, of one picture or of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from npudbg.chips.dvpp import generation_of
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.media import tasks
from npudbg.frontends.acl.media.base import DVPP, MEDIA, Calls, Descriptor, c_name, declare
from npudbg.frontends.acl.media.descriptors import LARGEST_BATCH, Batch, Picture, Roi, open_channel
from npudbg.frontends.acl.media.tasks import Buffer
from npudbg.frontends.acl.table import lookup
from npudbg.frontends.native.structs import read_array
from npudbg.kernels.media import rules
from npudbg.kernels.media.layouts import BY_NUMBER, NV12, NV21
from npudbg.kernels.media.pixels import BILINEAR, CORNER_BILINEAR, NEAREST
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state.process import HostThread

Ids = tuple[int, ...]
_FILTERS = (BILINEAR, BILINEAR, NEAREST)
_FIRST_FILTERS = (*_FILTERS, CORNER_BILINEAR, NEAREST)
"""The filter for each interpolation on the 310 and the 910. Their own, number 0, is not published."""


@dataclass(eq=False)
class ResizeConfig(Descriptor):
    noun = "resize config"
    interpolation: int = 0


def _filter(me: HostThread, config: int | None) -> str:
    if config is None:
        return BILINEAR
    number = lookup(me, config, ResizeConfig).interpolation
    filters = _FIRST_FILTERS if generation_of(me.cluster.chip).is_first else _FILTERS
    if number >= len(filters):
        why = f"the interpolation is {number}, but {me.cluster.chip.name} has 0 to {len(filters) - 1}"
        raise NpuError(Code.INVALID_PARAM, why)
    return filters[number]


def _queue(
    me: HostThread,
    op_type: str,
    channel_handle: int,
    source_handle: int,
    target_handle: int,
    stream: int,
    crop: int | None = None,
    paste: int | None = None,
    config: int | None = None,
) -> None:
    """Queue the task for one output. Without `crop` or `paste`, the region is the whole picture."""
    channel = open_channel(me, channel_handle)
    dvpp = generation_of(me.cluster.chip)
    source = lookup(me, source_handle, Picture)
    target = lookup(me, target_handle, Picture)
    old = source.layout(BY_NUMBER.values(), "VPC reads")
    writable = (NV12, NV21) if dvpp.is_first else BY_NUMBER.values()
    new = target.layout(writable, f"the VPC of {me.cluster.chip.name} writes")
    cropped = old.whole if crop is None else lookup(me, crop, Roi).region
    pasted = new.whole if paste is None else lookup(me, paste, Roi).region
    filter = _filter(me, config)
    reads = Buffer.at(me, "input", source.data, source.size)
    writes = Buffer.at(me, "output", target.data, target.size)
    try:
        rules.check_vpc_input(dvpp, old)
        rules.check_vpc_output(dvpp, new)
        reads.check(old)
        writes.check(new)
        if crop is not None:
            rules.check_region("crop", cropped, old)
        if paste is not None:
            rules.check_region("paste", pasted, new)
        rules.check_scale(cropped, pasted)
    except rules.Refusal as refusal:
        task = tasks.queue_failure(me, stream, op_type, reads, writes, refusal)
    else:
        inputs = [reads.holding(old)] if paste is None else [reads.holding(old), writes.holding(new)]
        attrs = {"crop": tuple(cropped), "paste": tuple(pasted), "filter": filter}
        task = tasks.queue(me, stream, op_type, inputs, writes.filled_with(me, new, paste is not None), None, **attrs)
    channel.note(task, source, target)


def _resize(me: HostThread, channel: int, source: int, target: int, config: int, stream: int) -> None:
    _queue(me, "VpcResize", channel, source, target, stream, config=config)


def _convert_color(me: HostThread, channel: int, source: int, target: int, stream: int) -> None:
    _queue(me, "VpcConvertColor", channel, source, target, stream)


def _crop(me: HostThread, channel: int, source: int, target: int, crop: int, *rest: int) -> None:
    *config, stream = rest
    _queue(me, "VpcCrop", channel, source, target, stream, crop, None, *config)


def _paste(me: HostThread, channel: int, source: int, target: int, crop: int, paste: int, *rest: int) -> None:
    *config, stream = rest
    _queue(me, "VpcPaste", channel, source, target, stream, crop, paste, *config)


@compound
def _batch(
    me: HostThread, channel: int, sources: int, counts: Ids, targets: int, regions: Sequence[Ids], rest: Ids
) -> None:
    """Queue a task for each output. `regions` has the crops, and then the pastes if there are any."""
    inputs = lookup(me, sources, Batch).handles
    outputs = lookup(me, targets, Batch).handles
    total = sum(counts)
    if not 0 < total <= LARGEST_BATCH or len(counts) > len(inputs) or total > min(map(len, (outputs, *regions))):
        raise NpuError(
            Code.INVALID_PARAM,
            f"the counts ask for {total} outputs of {len(counts)} inputs. The batches have {len(outputs)} and "
            f"{len(inputs)}, there are {min(map(len, regions))} regions, and 1 to {LARGEST_BATCH} are allowed",
        )
    repeated = [source for source, count in zip(inputs, counts, strict=False) for _ in range(count)]
    for source, target, *areas in zip(repeated, outputs, *regions, strict=False):
        (_crop if len(areas) == 1 else _paste)(me, channel, source, target, *areas, *rest)


def _declare_batch(name: str, pastes: bool, has_config: bool) -> None:
    """Declare a call for batches. Python's take lists, and those with no config also return the batch of outputs."""
    lists = 2 if pastes else 1

    def body(me: HostThread, channel: int, sources: int, counts: Ids, targets: int, *rest: object) -> int:
        regions: Sequence[Ids] = rest[:lists]  # type: ignore[assignment]
        _batch(me, channel, sources, counts, targets, regions, rest[lists:])  # type: ignore[arg-type]
        return targets

    def checking_lists(me: HostThread, *arguments: object) -> int:
        if any(isinstance(one, tuple) and not 0 < len(one) <= LARGEST_BATCH for one in arguments):
            raise ValueError(f"acl.media.{name}: each list must have 1 to {LARGEST_BATCH} entries")
        return body(me, *arguments)  # type: ignore[arg-type]

    def with_arrays(channel: int, sources: int, counts: Ids, targets: int, *rest: int) -> tuple[object, ...]:
        regions = [tuple(read_array("uint64_t", one, min(sum(counts), LARGEST_BATCH))) for one in rest[:lists]]
        return channel, sources, counts, targets, *regions, *rest[lists:]

    if has_config:
        MEDIA.code(name, f"KKLK{'L' * lists}KK", body, "launch")
    else:
        MEDIA.values(name, f"KKLK{'L' * lists}K", checking_lists, "launch")
    parameters = [
        f"{_CHANNEL}, acldvppBatchPicDesc *srcBatchPicDescs, in(size) uint32_t *roiNums, uint32_t size",
        "acldvppBatchPicDesc *dstBatchPicDescs, acldvppRoiConfig *cropAreas[]",
        "acldvppRoiConfig *pasteAreas[]" if pastes else "",
        _CONFIG if has_config else "",
        _STREAM,
    ]
    DVPP.call(f"{c_name(name)}({', '.join(filter(None, parameters))})", body, "launch", before=with_arrays)


_configs = Calls(ResizeConfig, "dvpp_resize_config")
_configs.lifetime()
_configs.fields(uint32_t="interpolation")

_CHANNEL = "acldvppChannelDesc *channelDesc"
_PICTURES = f"{_CHANNEL}, acldvppPicDesc *inputDesc, acldvppPicDesc *outputDesc"
_CROP = f"{_PICTURES}, acldvppRoiConfig *cropArea"
_PASTE = f"{_CROP}, acldvppRoiConfig *pasteArea"
_CONFIG = "acldvppResizeConfig *resizeConfig"
_STREAM = "aclrtStream stream"
declare("dvpp_vpc_resize_async", f"{_PICTURES}, {_CONFIG}, {_STREAM}", _resize, "launch")
declare("dvpp_vpc_convert_color_async", f"{_PICTURES}, {_STREAM}", _convert_color, "launch")
declare("dvpp_vpc_crop_async", f"{_CROP}, {_STREAM}", _crop, "launch")
declare("dvpp_vpc_crop_resize_async", f"{_CROP}, {_CONFIG}, {_STREAM}", _crop, "launch")
declare("dvpp_vpc_crop_and_paste_async", f"{_PASTE}, {_STREAM}", _paste, "launch")
declare("dvpp_vpc_crop_resize_paste_async", f"{_PASTE}, {_CONFIG}, {_STREAM}", _paste, "launch")
_declare_batch("dvpp_vpc_batch_crop_async", pastes=False, has_config=False)
_declare_batch("dvpp_vpc_batch_crop_resize_async", pastes=False, has_config=True)
_declare_batch("dvpp_vpc_batch_crop_and_paste_async", pastes=True, has_config=False)
_declare_batch("dvpp_vpc_batch_crop_resize_paste_async", pastes=True, has_config=True)
DVPP.unsimulated(f"""
acldvppVpcPyrDownAsync({_PICTURES}, void *reserve, {_STREAM});
acldvppVpcEqualizeHistAsync({_PICTURES}, const acldvppLutMap *lutMap, {_STREAM});
acldvppVpcMakeBorderAsync({_PICTURES}, const acldvppBorderConfig *borderConfig, {_STREAM});
acldvppVpcCalcHistAsync({_CHANNEL}, acldvppPicDesc *srcPicDesc, acldvppHist *hist, void *reserve, {_STREAM});
acldvppBorderConfig *acldvppCreateBorderConfig(); acldvppDestroyBorderConfig(acldvppBorderConfig *config);
acldvppLutMap *acldvppCreateLutMap(); acldvppDestroyLutMap(acldvppLutMap *lutMap);
acldvppHist *acldvppCreateHist(); acldvppDestroyHist(acldvppHist *hist);
""")
