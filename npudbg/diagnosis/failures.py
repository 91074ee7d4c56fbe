"""The kinds of failures that a card's log can tell of, which codes stand for each, and what to do about it."""

from typing import NamedTuple


class Kind(NamedTuple):
    title: str
    advice: str


_CHECK_THE_CARD = (
    "This is a hardware fault: check the card, not the program. `npu-smi info -t health -i ID` and `npu-smi info -t "
    "ecc -i ID` show its state. Reset it or leave it out, and resume from a checkpoint."
)
_CHECK_THE_NETWORK = (
    "Check the ports, cables and switch between the two cards with `hccn_tool -i ID -link -g` and `-net_health -g`."
)
_FIND_THE_LINE = (
    "To find the line that launched it, run the program under `npudbg check`, or on the card with "
    "ASCEND_LAUNCH_BLOCKING=1."
)
_READ_THE_PLOG = "The debug plog of this process, under ~/ascend/log/debug/plog, tells more. Give it beside this log."

CAUSES = {
    "hardware": Kind("a hardware fault", _CHECK_THE_CARD),
    "out-of-memory": Kind(
        "out of device memory",
        "See with `npu-smi info` who holds the card's memory. Stop leftover processes, or hold less at once. Memory "
        "for HCCL and for workspaces comes from outside PyTorch's allocator, so leave some of the card unreserved.",
    ),
    "kernel-fault": Kind("a kernel failed", _FIND_THE_LINE),
    "copy-fault": Kind(
        "a copy failed",
        "Check the copy's addresses and length, and that neither buffer is freed before the copy has run. "
        f"{_FIND_THE_LINE}",
    ),
    "bad-argument": Kind(
        "an operator rejected its arguments",
        "Change the arguments as the reason says: their types, shapes, formats or values. The kernel was never "
        "launched, so the fault is in this very call.",
    ),
    "no-kernel": Kind(
        "no kernel could be found or built for an operator",
        "Check that the operator supports these types and shapes on this chip, and that the kernels package for the "
        "chip is installed, in the same version as the toolkit, with its set_env.sh sourced.",
    ),
    "device-unavailable": Kind(
        "the device could not be opened",
        "See with `npu-smi info` that the card is there, healthy and not held by another job. Check "
        "ASCEND_RT_VISIBLE_DEVICES, and in a container the devices and the driver that are mapped into it.",
    ),
    "resource-exhausted": Kind(
        "the device ran out of a resource",
        "Make fewer streams, events, communicators or captured graphs, destroy those that are done with, and stop "
        "other processes on the card.",
    ),
    "port-in-use": Kind(
        "a port is in use",
        "Stop the process that holds {port}, often an earlier job (`ss -ltnp` and `npu-smi info` list them), or choose "
        "other ports with {port_setting}.",
    ),
    "earlier-job": Kind(
        "an earlier job still holds the card's network",
        "Stop the processes of the last job on every node (`npu-smi info` lists them), wait ten seconds, and start "
        "again.",
    ),
    "network-down": Kind("the card's network port is down", _CHECK_THE_NETWORK),
    "hccl-setting": Kind(
        "HCCL rejected its set-up",
        "Mend the setting, rank table or version that the reason names, and keep it the same on every node.",
    ),
    "collective-mismatch": Kind(
        "ranks disagree on a collective",
        "Make every rank call the same collectives in the same order, with the same counts and types. Look for a "
        "branch, a shape or a number of batches that differs between ranks.",
    ),
    "exception": Kind("the program raised an exception", "Mend the exception where it is raised."),
    "killed": Kind(
        "a process was killed",
        "SIGKILL most often comes from the host running out of memory: see `dmesg` and the container's limit. For "
        "another signal, run with PYTHONFAULTHANDLER=1 to get the stack.",
    ),
    "failed-call": Kind("a call failed", _READ_THE_PLOG),
    "error": Kind("an error line", "This is the log's first error. Give the plog and the console text together."),
}
"""The kinds that start a failure."""

_LOOK_AT_SUSPECTS = "Read the log of {suspects}: it died, hangs on the host, or skipped this collective."
FOLLOWERS = {
    "transfer-failed": Kind(
        "a transfer between two cards failed", f"See first whether the other end died. If not: {_CHECK_THE_NETWORK}"
    ),
    "link-timeout": Kind(
        "links between ranks were not set up in time",
        "See that {suspects} started and reached its first collective, and that the nodes reach each other "
        "(HCCL_IF_IP, HCCL_SOCKET_IFNAME, firewall, TLS setting). If it is only slow, raise HCCL_CONNECT_TIMEOUT.",
    ),
    "collective-timeout": Kind(
        "a collective timed out",
        f"{_LOOK_AT_SUSPECTS} If it is only slow, as when it saves a checkpoint, raise {{timeout_setting}}.",
    ),
    "hccl-error": Kind("a call to HCCL failed", _READ_THE_PLOG),
    "wait-timeout": Kind(
        "a wait for the device timed out",
        "A task on that stream never ended, most often a collective whose peer is stuck. Give the logs of all ranks.",
    ),
    "peer-fault": Kind("another rank failed first", "The cause is on another rank. Give the logs of all ranks."),
    "aborted": Kind("the device's tasks were aborted", "Something stopped the job. Look earlier in all ranks' logs."),
}
"""The kinds that a process also reports when something else went wrong first. The more telling come first."""

KINDS = CAUSES | FOLLOWERS
ON_THE_DEVICE = ("kernel-fault", "copy-fault")
"""The kinds that surface later than the call that caused them."""

_KINDS_BY_CODES = {
    "hardware": (507010, 507053, 507054, 507055, 507056, 507914),
    "out-of-memory": (207001, 207018),
    "kernel-fault": (
        *(207003, 207016, 507011, 507014, 507015, 507016, 507017, 507018, 507034, 507035, 507036),
        *(507042, 507043, 507044, 507045, 507049, 507050, 507916),
    ),
    "copy-fault": (507013, 507052),
    "bad-argument": (161001, 161002, 561001, 561002),
    "no-kernel": (100024, 100025, 148049, 561003, 561107, 561112),
    "device-unavailable": (107001, 200002, 207004, 507008, 507033),
    "resource-exhausted": (207005, 207007, 207008, 207009, 207010, 207011),
    "transfer-failed": (507904,),
    "collective-timeout": (507048, 507915),
    "wait-timeout": (107019, 107020, 507046, 507047),
    "peer-fault": (507057,),
    "aborted": (107022, 107023, 107035),
}
KIND_OF_CODE = {code: kind for kind, codes in _KINDS_BY_CODES.items() for code in codes}
VAGUE_CODES = frozenset(
    (100000, 107000, 107002, 145000, 361001, 561000, 561103, 507000, 507899, 507900, *range(500000, 500006))
)
"""Codes that each layer passes on when the one below it has failed, whatever the cause."""

E_CODES = {
    "EI0001": ("hccl-setting", "an HCCL setting is invalid"),
    "EI0002": ("collective-timeout", "a running collective waited too long for a peer"),
    "EI0003": ("bad-argument", "an argument of a collective is invalid"),
    "EI0004": ("hccl-setting", "the rank table is invalid"),
    "EI0005": ("collective-mismatch", "ranks disagree on an argument of a collective"),
    "EI0006": ("link-timeout", "links between ranks were not set up in time"),
    "EI0007": ("resource-exhausted", "HCCL ran out of memory or of another resource"),
    "EI0008": ("hccl-setting", "the ranks' versions of HCCL differ"),
    "EI0009": ("network-down", "a link between two cards could not be made"),
    "EI0010": ("transfer-failed", "a peer-to-peer transfer failed"),
    "EI0011": ("out-of-memory", "HCCL could not allocate memory"),
    "EI0012": ("transfer-failed", "an SDMA transfer failed"),
    "EI0013": ("transfer-failed", "a RoCE transfer failed"),
    "EI0014": ("hccl-setting", "the rank table is invalid"),
    "EI0015": ("link-timeout", "discovery of the ranks failed"),
    "EI0016": ("hccl-setting", "an HCCL setting is invalid"),
    "EI0017": ("hccl-setting", "the rank table is invalid"),
    "EJ0001": ("earlier-job", "HCCL's helper process could not start, as when an earlier job still runs"),
    "EJ0002": ("network-down", "the card's network port is down"),
    "EJ0003": ("port-in-use", "the IP port is taken"),
    "EL0001": ("device-unavailable", "there is no such device"),
    "EL0002": ("device-unavailable", "there is no such device"),
    "EL0003": ("failed-call", "the driver was given an invalid argument, often only after another fault"),
    "EL0004": ("out-of-memory", "the driver could not allocate memory"),
    "EL0005": ("device-unavailable", "the device is busy"),
    "EL0008": ("resource-exhausted", "the device has no event left"),
    "EL0009": ("resource-exhausted", "the device has no stream left"),
    "EL0010": ("resource-exhausted", "the device has no notify left"),
    "EL0011": ("resource-exhausted", "the device has no room for another model or graph"),
    "EE1001": ("failed-call", "the runtime was given an invalid argument, often only after another fault"),
    "EE1002": ("wait-timeout", "a stream's synchronise timed out"),
    "EZ1001": ("bad-argument", "an aclnn operator rejected its arguments"),
    "EZ3002": ("no-kernel", "no kernel supports the operator with these types and formats"),
    "EZ3003": ("no-kernel", "no engine has a kernel for the operator"),
    "EZ9903": ("failed-call", "a runtime call inside an aclnn operator failed"),
}
"""The kind and the meaning of each E-code that npudbg knows."""
_ECHOING_E_CODES = ("EL0003", "EE1001", "EZ9903")

HCCL_RESULTS = {
    1: "an argument is invalid",
    2: "a pointer is null",
    3: "memory could not be allocated",
    4: "internal error",
    5: "not supported",
    6: "a resource was not found",
    7: "a resource is not available",
    8: "a system call failed",
    9: "timed out",
    10: "a file could not be opened",
    11: "a TCP connection failed",
    12: "a RoCE connection failed",
    13: "a TCP transfer failed",
    14: "a RoCE transfer failed",
    15: "a call to the runtime failed",
    16: "a call to the driver failed",
    19: "a call to the network layer failed",
    20: "try again",
    21: "a peer failed",
}
"""HCCL's own results, which are not the runtime's codes."""


def main_code(codes: list[int]) -> int | None:
    """Return the first code that has a meaning of its own, or else the first."""
    return min(codes, key=VAGUE_CODES.__contains__, default=None)


def is_empty(e_code: str) -> bool:
    """Return whether an E-code says no more than that there was an internal error."""
    return e_code.endswith(("9999", "8888"))


def is_vague(e_code: str) -> bool:
    """Return whether an E-code is one that follows faults of any kind."""
    return is_empty(e_code) or e_code in _ECHOING_E_CODES
