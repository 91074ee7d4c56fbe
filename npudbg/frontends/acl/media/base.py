"""The table of `acl.media`, its C header, and how the calls of a descriptor are declared."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from npudbg._core.engine import Task
from npudbg.frontends.acl.rt.base import located, with_last
from npudbg.frontends.acl.table import Body, Table, creator, lookup, state
from npudbg.frontends.native.declarations import Header
from npudbg.kernels.media import layouts
from npudbg.runtime.ops import memory
from npudbg.runtime.state.process import HostThread

ADDRESS_MULTIPLE = 128
_SIZE_MULTIPLE = 32

DVPP = Header("acl/ops/acl_dvpp.h", "acl_dvpp", "acl/acl.h")
DVPP.opaque(
    """acldvppPicDesc acldvppBatchPicDesc acldvppRoiConfig acldvppResizeConfig acldvppBorderConfig acldvppLutMap
    acldvppChannelDesc acldvppJpegeConfig aclvdecChannelDesc acldvppStreamDesc aclvdecFrameConfig aclvencChannelDesc
    aclvencFrameConfig acldvppHist"""
)
DVPP.callback("aclvdecCallback", "acldvppStreamDesc *input, acldvppPicDesc *output, void *userData")
DVPP.callback("aclvencCallback", "acldvppPicDesc *input, acldvppStreamDesc *output, void *userData")
DVPP.enum(
    "acldvppPixelFormat",
    "PIXEL_FORMAT_",
    " ".join(f"{one.constant}={one.number}" for one in layouts.BY_NUMBER.values())
    + f" YUV_SEMI_PLANNER_420_10BIT=18 YVU_SEMI_PLANNER_420_10BIT=19 UNKNOWN={layouts.UNKNOWN_FORMAT}",
)
DVPP.enum("acldvppStreamFormat", "", "H265_MAIN_LEVEL H264_BASELINE_LEVEL H264_MAIN_LEVEL H264_HIGH_LEVEL")
DVPP.enum("acldvppJpegFormat", "ACL_JPEG_CSS_", "444 422 420 GRAY 440 411 UNKNOWN=1000")
DVPP.enum("acldvppChannelMode", "DVPP_CHNMODE_", "VPC=1 JPEGD=2 JPEGE=4 PNGD=8")

MEDIA = Table("acl.media", DVPP)


@dataclass(eq=False)
class Descriptor:
    """An object of `acl.media` that a program knows by a handle."""

    noun: ClassVar[str]
    users: dict[int, Task] = field(default_factory=dict, init=False)
    """The latest task of each stream that needs it to stay as it is."""

    def lend_to(self, task: Task | None) -> None:
        if task:
            self.users[task.stream.id] = task

    def touch(self, me: HostThread, how: str) -> None:
        """Note that the thread's call changes or destroys it, as `how` says."""
        for task in self.users.values():
            me.cluster.observer.descriptor_touched(me, task, self.noun, how)


def c_name(name: str) -> str:
    """Return the C function for one of Python's: `dvpp_set_pic_desc_size` is `acldvppSetPicDescSize`."""
    prefix, *words = name.replace("entype", "en_type").split("_")
    return f"acl{prefix}{''.join(word.title() for word in words)}"


def declare(name: str, parameters: str, body: Body, cost: str = "local") -> None:
    """Declare a call that returns `ret`."""
    MEDIA.code(name, f"{c_name(name)}({parameters})", body, cost)


def change(me: HostThread, descriptor: Descriptor, name: str, value: object) -> None:
    if getattr(descriptor, name) != value:
        descriptor.touch(me, f"changes the {name.replace('_', ' ')} of")
        setattr(descriptor, name, value)


def destroy(me: HostThread, handle: int, kind: type[Descriptor]) -> None:
    lookup(me, handle, kind).touch(me, "destroys")
    state(me).handles.remove(handle)


class Calls:
    """Declares the calls of one kind of descriptor. For the name `dvpp_pic_desc`, one is `dvpp_set_pic_desc_size`."""

    def __init__(self, kind: type[Descriptor], name: str) -> None:
        self._kind = kind
        self._prefix, _, self._noun = name.partition("_")
        self._c_type = c_name(name)

    def _name(self, verb: str, *rest: str) -> str:
        return "_".join((self._prefix, verb, self._noun, *rest))

    def lifetime(self, parameters: str = "") -> None:
        """Declare the calls that create and destroy it."""
        name = self._name("create")
        MEDIA.value(name, f"{self._c_type} *{c_name(name)}({parameters})", creator(self._kind))
        declare(self._name("destroy"), f"{self._c_type} *descriptor", with_last(destroy, self._kind))

    def getter(self, c_type: str, name: str) -> None:
        kind = self._kind
        call = self._name("get", name)
        prototype = f"{c_type} {c_name(call)}(const {self._c_type} *descriptor)"
        MEDIA.value(call, prototype, lambda me, handle: getattr(lookup(me, handle, kind), name))

    def setter(self, c_type: str, name: str) -> None:
        kind = self._kind

        def set_field(me: HostThread, handle: int, value: Any) -> None:
            change(me, lookup(me, handle, kind), name, value)

        declare(self._name("set", name), f"{self._c_type} *descriptor, {c_type} value", set_field)

    def fields(self, **names_by_c_type: str) -> None:
        """Declare a getter and a setter for each of these fields. The type `pointer` stands for `void *`."""
        for c_type, names in names_by_c_type.items():
            for name in names.split():
                self.getter("void *" if c_type == "pointer" else c_type, name)
                self.setter("void *" if c_type == "pointer" else c_type, name)


def allocate(me: HostThread, size_bytes: int) -> int:
    return memory.allocate_in(me, "dvpp", layouts.aligned(size_bytes, _SIZE_MULTIPLE), ADDRESS_MULTIPLE)


MEDIA.values("dvpp_malloc", "acldvppMalloc(out void **devPtr, size_t size)", allocate, "create")
declare("dvpp_free", "void *devPtr", located(with_last(memory.free, "dvpp"), 0), "launch")
