"""What only C does with graphs: building them from bound streams, branches, and replacing their tasks."""

import json
from pathlib import Path

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.rt.base import located, with_last
from npudbg.frontends.native.headers import RT
from npudbg.runtime.ops import branches, graphs, steering, streams
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state.capture import Capture
from npudbg.runtime.state.process import HostThread

_HEAD, _NOT_HEAD = 0, 0x7FFFFFFF


class _Names(dict[int, str]):
    """The names that a process has given its graphs, by handle."""


def _bind(me: HostThread, graph: int, stream: int, flag: int) -> None:
    if flag not in (_HEAD, _NOT_HEAD):
        raise NpuError(Code.PARAM_INVALID, f"{flag:#x} is no flag of a graph's stream")
    steering.bind(me, graph, stream, flag == _HEAD)


@compound
def _execute_and_wait(me: HostThread, graph: int, timeout_ms: int) -> None:
    graphs.execute(me, graph, 0)
    streams.synchronize(me, 0, timeout_ms)


def _set_name(me: HostThread, handle: int, name: str) -> None:
    me.process.handles.get(handle, Capture)
    me.process.part(_Names)[handle] = name


def _name(me: HostThread, handle: int, _: int) -> str:
    me.process.handles.get(handle, Capture)
    return me.process.part(_Names).get(handle, "")


def _write_tasks(me: HostThread, handle: int, path: str, _: int) -> None:
    """Write the graph's tasks as events for Chrome's viewer, one after the other on each stream."""
    graph = me.process.handles.get(handle, Capture)
    ends_us = [0.0] * len(graph.streams)
    listed = []
    for captured in graph.tasks:
        duration_us = captured.work.duration_ns / 1000
        where = {"pid": f"{graph.name} (simulated)", "tid": str(graph.streams[captured.lane])}
        listed.append(
            {"name": captured.work.plan.title, "ph": "X", "ts": ends_us[captured.lane], "dur": duration_us} | where
        )
        ends_us[captured.lane] += duration_us
    try:
        Path(path).write_text(json.dumps(listed, indent=1))
    except (OSError, ValueError):
        raise NpuError(Code.FILE_OPEN, f"cannot write {path}") from None


RT.call("aclmdlRIBuildBegin(out aclmdlRI *modelRI, uint32_t flag)", lambda me, _: steering.begin_building(me), "create")
RT.call("aclmdlRIBindStream(aclmdlRI modelRI, aclrtStream stream, uint32_t flag)", _bind)
RT.call("aclmdlRIUnbindStream(aclmdlRI modelRI, aclrtStream stream)", steering.unbind)
RT.call("aclmdlRIEndTask(aclmdlRI modelRI, aclrtStream stream)", steering.end_task, "launch")
RT.call(
    "aclmdlRIBuildEnd(aclmdlRI modelRI, void *reserve)", lambda me, graph, _: steering.end_building(me, graph), "create"
)
RT.call("aclmdlRIExecute(aclmdlRI modelRI, int32_t timeout)", _execute_and_wait, "launch")
RT.call("aclmdlRISetName(aclmdlRI modelRI, const char *name)", _set_name, "local")
RT.call("aclmdlRIGetName(aclmdlRI modelRI, uint32_t maxLen, out(maxLen) char *name)", _name, "local")
RT.call("aclmdlRIDebugJsonPrint(aclmdlRI modelRI, const char *path, uint32_t flags)", _write_tasks, "create")

RT.call("aclmdlRICaptureTaskGrpBegin(aclrtStream stream)", steering.begin_group)
RT.call("aclmdlRICaptureTaskGrpEnd(aclrtStream stream, out aclrtTaskGrp *handle)", steering.end_group)
RT.call("aclmdlRICaptureTaskUpdateBegin(aclrtStream stream, aclrtTaskGrp handle)", steering.begin_update)
RT.call("aclmdlRICaptureTaskUpdateEnd(aclrtStream stream)", steering.end_update)

RT.call("aclrtActiveStream(aclrtStream activeStream, aclrtStream stream)", branches.activate, "launch")
RT.call(
    "aclrtSwitchStream(void *leftValue, aclrtCondition cond, void *rightValue, aclrtCompareDataType dataType, "
    "aclrtStream trueStream, aclrtStream falseStream, aclrtStream stream)",
    located(branches.switch, 0, 2),
    "launch",
)
RT.call("aclrtCreateLabel(out aclrtLabel *label)", branches.create_label)
RT.call("aclrtDestroyLabel(aclrtLabel label)", with_last(branches.destroy, False))
RT.call("aclrtSetLabel(aclrtLabel label, aclrtStream stream)", branches.set_label, "launch")
RT.call(
    "aclrtCreateLabelList(in(num) aclrtLabel *labels, size_t num, out aclrtLabelList *labelList)",
    lambda me, labels: branches.create_label_list(me, *labels),
)
RT.call("aclrtDestroyLabelList(aclrtLabelList labelList)", with_last(branches.destroy, True))
RT.call(
    "aclrtSwitchLabelByIndex(void *ptr, uint32_t maxValue, aclrtLabelList labelList, aclrtStream stream)",
    located(branches.switch_label, 0),
    "launch",
)
