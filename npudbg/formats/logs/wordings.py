"""The phrases by which CANN, HCCL and the frameworks tell of failures, across their releases.

A wording's named groups become the facts of a fault. Where several wordings fit a line, all give their facts, and the
first that has a kind gives that. Letter case does not count.
"""

import re
from typing import NamedTuple


class Wording(NamedTuple):
    mark: str
    """Text in lower case that a line must hold for the pattern to be tried."""
    pattern: re.Pattern[str]
    kind: str | None


_PLACEHOLDERS = {
    # What stands between a field's name and its value: `rank[3]`, `rank: [3]`, `rank=3` or `rank 3`.
    "~": r"\s{0,2}[:=]?\s{0,2}\[?",
    "NUMBER": r"\d{1,12}",
    "HEX": r"0x[0-9a-f]{1,48}",
    "ADDRESS": r"\d{1,3}(?:\.\d{1,3}){3}",
}


def _wording(mark: str, pattern: str | None = None, kind: str | None = None) -> Wording:
    pattern = pattern or re.escape(mark)
    for placeholder, text in _PLACEHOLDERS.items():
        pattern = pattern.replace(placeholder, text)
    return Wording(mark, re.compile(pattern, re.IGNORECASE), kind)


_HARDWARE = (
    _wording("ecc error", r"(?P<hardware>(?:HBM )?MULTI[- ]BIT ECC ERROR)", "hardware"),
    _wording("uce error", r"(?P<hardware>\bUCE ERROR)", "hardware"),
    _wording("suspect mem error", r"(?P<hardware>SUSPECT MEM ERROR)", "hardware"),
    _wording("link error", r"(?P<hardware>\b(?:HCCS|UB) LINK ERROR)", "hardware"),
    _wording("heartbeat", r"(?P<hardware>(?:device|driver|task scheduler) (?:has )?lost heartbeat)", "hardware"),
)
_COLLECTIVES_TASKS = (
    _wording("notify wait execute failed", kind="collective-timeout"),
    _wording("hccl fftsplus timeout", kind="collective-timeout"),
)
_DEVICE_FAULTS = (
    _wording("core id is", r"core id is (?P<core>\d{1,6}),", "kernel-fault"),
    _wording("core id is", r"core id is NUMBER, error code = (?P<error_bits>HEX|\d{1,30})\b(?!$)"),
    _wording("fault kernel_name", r"fault kernel_name=(?P<kernel>[^,\s\[]{1,500})", "kernel-fault"),
    _wording("fault op_name", r"fault op_name=(?P<kernel>[^,\s\[]{1,500})"),
    _wording("aicpu", r"(?P<aicpu>aicpu) (?:kernel execute failed|execution[,.]|kernel task happen)", "kernel-fault"),
    _wording("ai cpu", r"(?P<aicpu>ai cpu) kernel execution failed", "kernel-fault"),
    _wording("aicpu", r"aicpu execution.{0,80}errcode:\s?(?P<aicpu_code>NUMBER)"),
    _wording("aicpu", r"soName=(?P<library>[^,\s]{1,200}).{0,200}kernelName=(?P<kernel>[^,\s]{1,200})"),
    _wording("kernel exec", r"(?:aicore|ai core|aivec|aiv|vector core) kernel execut\w+ failed", "kernel-fault"),
    _wording("memory async copy failed", kind="copy-fault"),
    _wording("memory async copy failed", r"\blength=(?P<copy_bytes>\d{1,18})"),
    _wording("sdma error", r"there is an? (?:fftsplus )?sdma error", "copy-fault"),
    _wording("cqestatus", r"cqeStatus=(?P<sdma_status>HEX)"),
    _wording("retcode=", r"retCode=(?P<ret_code>0x[0-9a-f]{1,2})(?![0-9a-f]|$)"),
    _wording("pc start", r"pc start: ?(?P<pc_start>HEX),"),
    _wording("pc start", r"current: ?(?P<pc_current>HEX),"),
    _wording("errorstr", r"errorStr: ?(?P<error_text>.{1,900}?)\.?(?: fixp_error| dump info|\[FUNC|$)"),
    _wording("error string", r"error string = ?(?P<error_text>.{1,900}?)\.?(?: fixp_error| dump info|\[FUNC|$)"),
    _wording("error", r"\b(?P<core_kind>(?:fftsplus )?ai(?:core|vector|vec)) error"),
    _wording("error from device", r"device\((?:chipId:)?(?P<chip_id>\d{1,6})(?:, ?dieId:(?P<die_id>\d{1,6}))?"),
    _wording("blk:", r"\bblk:(?P<block>\d{1,9}),"),
    _wording("errcode:(", r"errcode:\((?P<error_words>(?:[0-9a-fx]{1,18}, ){2}[0-9a-fx]{1,18})\)"),
    _wording("dump exception to file", r"file, file: ?(?P<dump_file>\S{1,1000})"),
)
_OPERATORS = (
    _wording("call acl", r"call (?P<operator>acl\w{1,100}) failed"),
    _wording("aclnn", r"\b(?P<operator>aclnn\w{1,100}?)(?:GetWorkspaceSize)? (?:call |launch |run )?failed"),
    _wording("operator name is", r"operator name is (?P<operator>[\w:]{1,200})"),
    _wording("custom hand fail", r"name=(?P<operator>[\w:]{1,200})"),
    _wording("launch kernel failed", r"launch kernel failed(?:, name)?: ?(?P<operator>[^\s,]{1,500})"),
    _wording("[operator <", r"\[operator < ?(?P<operator>[\w.]{1,200}) ?> error"),
    _wording(") failed", r"\bCall (?P<call>(?:acl|Hccl)\w{1,100})\(.{0,500}\) failed"),
    _wording("hccl", r"function error: (?P<operator>Hccl\w{1,60})"),
    _wording("npu function error", r"function error: (?:[\w:]{1,40}::)?(?P<call>acl\w{1,100})"),
    _wording("failed", r"\b(?P<call>(?:acl(?:rt|mdl|op)|rts?)[A-Z]\w{1,80}|acl\.[a-z_.]{1,60})(?: execut\w+)? failed"),
    _wording("current device", r"current device: (?P<own_device>\d{1,6}), in function (?P<function>\w{1,200})"),
    _wording("mib on device", r"allocating [\d.]{1,20} MiB on device (?P<own_device>\d{1,6}):"),
    _wording("cann failure", r"NPU=(?P<own_device>\d{1,6})"),
    _wording("not in libopapi.so", r"(?P<cause>(?P<operator>aclnn\w{1,100}) .{0,200}libopapi\.so)", "no-kernel"),
)
_DEVICES = (
    _wording("open device", r"open device (?P<own_device>\d{1,6}) failed", "device-unavailable"),
    _wording("set device", r"set device(?: id)?~(?P<own_device>\d{1,6})\]? failed", "device-unavailable"),
    _wording("set device failed", r"set (?:drv )?device=(?P<own_device>\d{1,6})"),
    _wording("setdevice failed", r"device id\[(?P<own_device>\d{1,6})\]"),
    _wording("invalid device id", kind="device-unavailable"),
    _wording("malloc", r"(?P<cause>malloc device memory failed[^\[]{0,200}(?:\[\d{1,18}\])?)", "out-of-memory"),
    _wording("out of memory", r"reason=\[?(?P<cause>(?:driver error:)?out of memory)", "out-of-memory"),
    _wording(
        "out of memory", r"(?P<cause>NPU out of memory|Out of memory error on NPU[^.]{0,9}\..{0,200})", "out-of-memory"
    ),
)
_PORTS = (
    _wording(
        "listen on ip", r"listen on ip~(?P<ip>[^\]\s]{1,45})\].{0,30}port~(?P<port>\d{1,5})\] fail", "port-in-use"
    ),
    _wording("bound", r"(?:ha(?:ve|s) (?:already )?been|is already|already been) bound", "port-in-use"),
    _wording("bound", r"(?P<ip>ADDRESS)\]?[ ,](?:and| )? ?port~(?P<port>\d{1,5})"),
    _wording("already in use", r"(?P<host_socket>address already in use)", "port-in-use"),
    _wording("already in use", r"(?:port~|\]:|0\.0\.0\.0:|', )(?P<port>\d{2,5})\b"),
)
_WAITS = (
    _wording("notify register", r"notify register (?:times out|has not received)", "collective-timeout"),
    _wording("notify wait", r"(?:run failed|timeout).{0,200}taskType~Notify Wait", "collective-timeout"),
    _wording("remote rank", r"remote rank(?: ?id)?~(?P<peer>NUMBER)"),
    _wording("peer rank", r"waiting peer rank~(?P<peer>NUMBER)"),
    _wording("streamid", r"streamID~(?P<stream>\d{1,9})\]?, ?taskID~(?P<task>\d{1,9})"),
    _wording("tag[", r"\btag\[(?:Hcom|Hccl)?(?P<collective>[A-Za-z]{4,30})(?:_(?P<tag_group>[^\]\s,]{1,200}))?"),
    _wording("inconsistent", r"\b(?:tag|operator)~(?:Hcom|Hccl)?(?P<collective>[A-Za-z]{4,30})[_\],]"),
    _wording("group:[", r"group:\[(?P<group>[^\[\]\s,]{1,200})\]"),
    _wording("ranksize", r"rankSize~(?P<group_size>\d{1,6})\]?, ?(?:local)?rankId~(?P<group_rank>\d{1,6})"),
    _wording(
        "exception location",
        r"Exception Location\[IP/ID\]: ?\[(?P<guilty_card>[^\]]{1,80})\]"
        r"(?:.{0,200}ExceptionType: ?\[(?P<guilt>[^\]]+))?",
    ),
    _wording("serverid[", r"serverId\[(?P<guilty_card>[^\]]{1,60}\], ?deviceId\[\d{1,6})\], ?(?P<guilt>[\w ]{1,60}),"),
    _wording("crimer rank", r"crimer rank ?\[(?P<guilty_card>[^\]]{1,80})\]+ ?status ?\[(?P<guilt>\w{1,40})"),
    _wording(
        "operation timeout",
        r"(?:Rank (?P<group_rank>\d{1,6})\] )?(?P<watchdog>Watchdog) caught collective operation timeout",
        "collective-timeout",
    ),
    _wording("ccl(seqnum", r"SeqNum=(?P<seq>NUMBER), ?OpType=(?P<collective>\w{1,40})"),
    _wording("numelin", r"NumelIn=(?P<count_in>\d{1,18}), ?NumelOut=(?P<count_out>\d{1,18})"),
    _wording("timeout(ms)", r"Timeout\(ms\)=(?P<timeout_ms>NUMBER)"),
    _wording("[pg ", r"\[PG (?:ID \d{1,6} PG GUID )?(?P<group>[^\s(\]]{1,100}).{0,100}?Rank \d"),
    _wording("join collective", r"\[(?P<absent>[\d, ]{1,9000})\] finished collective #\d+, but didn't join"),
    _wording("monitoredbarrier", r"Ranks? (?P<absent>[\d, ]{1,9000}) failed to pass", "collective-timeout"),
)
_LINKS = (
    _wording("socket establish timeout", kind="link-timeout"),
    _wording("socket establish timeout", r"\brank~(?P<group_rank>\d{1,6})\]? ?timeout~(?P<timeout_s>NUMBER)"),
    _wording("socket time", r"get(?:ting)? socket time(?:s )?out", "link-timeout"),
    _wording("get socket timeout", r"timeout\[(?P<timeout_s>NUMBER) ?s"),
    _wording("localuserrank", r"localUserrank~(?P<group_rank>\d{1,6}).{0,200}remoteUserrank~(?P<peer>\d{1,6})"),
    _wording("time out", r"\(\s?(?P<peer>\d{1,6})\)\s*\|[^|]*\|[^|(]*\((?P<group_rank>\d{1,6})\)", "link-timeout"),
    _wording("no connect", r"\(\s?(?P<peer>\d{1,6})\)\s*\|[^|]*\|[^|(]*\((?P<group_rank>\d{1,6})\)", "link-timeout"),
    _wording(
        "is setting up",
        r"\[(?P<group_rank>\d{1,6})\] is setting up \w+ communicator.{0,60}? from \[(?P<peer>\d{1,6})\]",
        "link-timeout",
    ),
    _wording(
        "waiting for clients", r"(?P<cause>Timed out after \d+ seconds waiting for clients.{0,40})", "link-timeout"
    ),
    _wording("client socket has timed out", r"(?P<cause>The client socket has timed out.{0,100})", "link-timeout"),
    _wording("error cqe", kind="transfer-failed"),
    _wording("hccl op retry failed", kind="transfer-failed"),
)
_MISMATCHES = (
    _wording("inconsistent", r"inconsistent (?:between|among|across) ranks", "collective-mismatch"),
    _wording("cmd information", r"CMD information (?P<parameter>\w{1,40}) check fail", "collective-mismatch"),
    _wording("inconsistent", r"\bparameter~(?P<parameter>\w{1,60})\]?,"),
    _wording(
        "remote",
        r"\blocal(?: end| rank)?~(?P<local_value>[\w.-]{1,60})\]?, ?"
        r"remote(?: end| rank)?~(?P<remote_value>[\w-]{1,60})\]?(?:[.,]|$)",
    ),
)
_PEERS = (
    _wording("suspect remote error", kind="peer-fault"),
    _wording("by peer", r"(?P<cause>Connection (?:closed|reset) by peer)", "peer-fault"),
    _wording("force stop", r"function error: FORCE STOP", "aborted"),
)
_HCCL_RESULTS = (
    _wording("hcclret", r"hcclRet -> (?P<hccl_result>\d{1,2})\b"),
    _wording("hccl(", r"\bret\[(?P<hccl_result>\d{1,2})\]"),
    _wording("hccl", r"(?:HCCL function error|function error: Hccl).{0,300}error code is (?P<hccl_result>\d{1,2})\b"),
    _wording("hccl error", r"HCCL error(?: in)?.{0,200}?(?:code is|ret|error)~(?P<hccl_result>\d{1,2})\b"),
)

WORDINGS = (
    *_HARDWARE,
    *_COLLECTIVES_TASKS,
    *_DEVICE_FAULTS,
    *_OPERATORS,
    *_DEVICES,
    *_PORTS,
    *_MISMATCHES,
    *_WAITS,
    *_LINKS,
    *_PEERS,
    *_HCCL_RESULTS,
)
