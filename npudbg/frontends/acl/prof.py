"""`acl.prof`: marks and ranges become spans. The whole run is recorded, whatever is started or stopped."""

from dataclasses import dataclass

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.table import Body, Table, creator, destroyer, lookup, state
from npudbg.frontends.native import headers
from npudbg.runtime.ops import spans, streams
from npudbg.runtime.state.process import HostThread

_STEP_START = 0
_STEP_END = 1


@dataclass
class Config:
    noun = "profiler configuration"
    running: bool = False


@dataclass
class Stamp:
    message: str = ""


@dataclass
class StepInfo:
    noun = "step info"
    span: int | None = None


def _set_ready(ready: bool) -> Body:
    def switch(me: HostThread, *_: object) -> None:
        if state(me).profiler_ready == ready:
            code = Code.PROF_ALREADY_RUN if ready else Code.PROF_NOT_RUN
            raise NpuError(code, f"the profiler is {'already' if ready else 'not'} initialised")
        state(me).profiler_ready = ready

    return switch


def _create_config(me: HostThread, device_list: tuple[int, ...], *__: int) -> int:
    if not device_list:
        raise NpuError(Code.INVALID_PARAM, "the list of devices is empty")
    for number in device_list:
        me.process.share(number)
    return state(me).handles.add(Config())


def _set_running(running: bool) -> Body:
    def switch(me: HostThread, handle: int) -> None:
        config = lookup(me, handle, Config)
        if not state(me).profiler_ready:
            raise NpuError(Code.PROF_NOT_RUN, "the profiler is not initialised. Call acl.prof.init first")
        if config.running == running:
            code = Code.PROF_ALREADY_RUN if running else Code.PROF_NOT_RUN
            raise NpuError(code, f"profiling has {'already' if running else 'not'} been started")
        config.running = running
        spans.mark(me, "mark", "profiling starts" if running else "profiling stops")

    return switch


def _set_message(me: HostThread, handle: int, message: str, length: int) -> None:
    # Programs pass len(message), which counts characters and would cut Chinese text in bytes.
    lookup(me, handle, Stamp).message = message[:length]


def _mark_stream(me: HostThread, message: str, stream: int) -> None:
    streams.find(me, stream, any_context=True)
    spans.mark(me, "mark", message)


def _step(me: HostThread, handle: int, tag: int, _: int) -> None:
    info = lookup(me, handle, StepInfo)
    expected = _STEP_START if info.span is None else _STEP_END
    if tag != expected:
        raise NpuError(Code.INVALID_PARAM, "a step's tags are ACL_STEP_START (0), then ACL_STEP_END (1)")
    if info.span is None:
        info.span = spans.start(me, "step", f"step {me.cluster.recording.new_id('step')}")
    else:
        spans.stop(me, info.span)
        info.span = None


PROF = Table("acl.prof", headers.PROF)
PROF.code("init", "s", _set_ready(True), "create")
PROF.header.call("aclprofInit(const char *resultPath, size_t length)", _set_ready(True), "create")
PROF.code("finalize", "aclprofFinalize()", _set_ready(False), "create")
PROF.value(
    "create_config",
    "aclprofConfig *aclprofCreateConfig(in(deviceNums) uint32_t *deviceIdList, uint32_t deviceNums, "
    "aclprofAicoreMetrics metrics, const aclprofAicoreEvents *events, uint64_t dataTypeConfig)",
    _create_config,
)
PROF.code("start", "aclprofStart(const aclprofConfig *config)", _set_running(True))
PROF.code("stop", "aclprofStop(const aclprofConfig *config)", _set_running(False))
PROF.code("destroy_config", "aclprofDestroyConfig(const aclprofConfig *config)", destroyer(Config), "local")
PROF.code("set_config", "is", lambda *_: None, "local")
PROF.header.call(
    "aclprofSetConfig(aclprofConfigType type, const char *config, size_t length)", lambda *_: None, "local"
)
PROF.value("create_stamp", "void *aclprofCreateStamp()", creator(Stamp))
PROF.value("destroy_stamp", "void aclprofDestroyStamp(void *stamp)", destroyer(Stamp), None)
PROF.code(
    "set_stamp_trace_message",
    "aclprofSetStampTraceMessage(void *stamp, const char *msg, uint32_t msgLen)",
    _set_message,
    "local",
)
PROF.code(
    "mark",
    "aclprofMark(void *stamp)",
    lambda me, stamp: spans.mark(me, "mark", lookup(me, stamp, Stamp).message),
    "local",
)
PROF.code("mark_ex", "sK", _mark_stream, "local")
PROF.header.call(
    "aclprofMarkEx(const char *msg, size_t msgLen, aclrtStream stream)",
    lambda me, message, length, stream: _mark_stream(me, message[:length], stream),
    "local",
)
PROF.code(
    "push", "aclprofPush(void *stamp)", lambda me, stamp: spans.push(me, lookup(me, stamp, Stamp).message), "local"
)
PROF.code("pop", "aclprofPop()", spans.pop, "local")
PROF.values(
    "range_start",
    "aclprofRangeStart(void *stamp, out uint32_t *rangeId)",
    lambda me, stamp: spans.start(me, "range", lookup(me, stamp, Stamp).message),
    "local",
)
PROF.code("range_stop", "aclprofRangeStop(uint32_t rangeId)", spans.stop, "local")
PROF.value("create_step_info", "aclprofStepInfo *aclprofCreateStepInfo()", creator(StepInfo))
PROF.code(
    "get_step_timestamp",
    "aclprofGetStepTimestamp(aclprofStepInfo *stepInfo, aclprofStepTag tag, aclrtStream stream)",
    _step,
    "local",
)
PROF.value("destroy_step_info", "void aclprofDestroyStepInfo(aclprofStepInfo *stepInfo)", destroyer(StepInfo), None)
