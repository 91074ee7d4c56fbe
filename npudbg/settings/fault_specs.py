"""The language of `--inject`."""

from typing import NamedTuple

from npudbg.errors import NpudbgError
from npudbg.text import suggestion

KINDS = {
    "fault": "the task raises its core's exception, such as 507035",
    "timeout": "the task runs until the kernel timeout, then fails with its core's timeout code",
    "hang": "the task never ends",
    "nan": "the first element of the kernel's first float output becomes NaN",
    "inf": "that element becomes infinity",
    "ecc": "the task meets an uncorrectable HBM error (507054), which stops the device",
    "heartbeat": "the device loses its heartbeat (507010) at the end of the task, and stops",
    "oom": "the allocation fails with 207001",
    "link": "a transfer between devices breaks its link (507056); `device` and `peer` are the link's ends",
    "slow": "the kernels of `device` take `factor` (4) times as long; with `peer`, the transfers between the two do",
    "kill": "the process that submits the task is killed with SIGKILL",
    "delay": "the thread that submits the task first stalls for `ms` (1,000) milliseconds of simulated time",
}
_TASK_KEYS = ("task", "op", "stream", "device", "rank", "nth")
_OTHER_KEYS = {
    "oom": ("alloc", "device", "rank"),
    "delay": (*_TASK_KEYS, "ms"),
    "link": ("device", "peer", "task", "nth"),
    "slow": ("device", "peer", "factor"),
}
_EXAMPLE = "Write it like ecc@task=40, oom@alloc=7 or nan@op=Add,nth=3."


class FaultSpec(NamedTuple):
    text: str
    kind: str
    op: str | None
    numbers: dict[str, int]


def parse_spec(text: str) -> FaultSpec:
    kind, at, selectors = (part.strip() for part in text.partition("@"))
    kind = kind.lower()
    if kind not in KINDS:
        raise NpudbgError(
            f"--inject {text}: {kind!r} is no kind of fault.{suggestion(kind, KINDS)} "
            f"The kinds are {', '.join(KINDS)}. {_EXAMPLE}"
        )
    if not at or not selectors:
        raise NpudbgError(f"--inject {text}: it does not say where. {_EXAMPLE}")
    keys = _OTHER_KEYS.get(kind, _TASK_KEYS)
    op = None
    numbers = {}
    for selector in selectors.split(","):
        key, _, value = (part.strip() for part in selector.partition("="))
        if key not in keys:
            raise NpudbgError(f"--inject {text}: {kind} selects by {', '.join(keys)}, not by {key!r}. {_EXAMPLE}")
        lowest = 0 if key in ("stream", "device", "peer", "rank") else 1
        if key == "op" and value:
            op = value
        elif value.isdecimal() and len(value) < 19 and int(value) >= lowest:
            numbers[key] = int(value)
        else:
            wanted = "an operator" if key == "op" else f"a whole number from {lowest} up"
            raise NpudbgError(f"--inject {text}: {key} must be {wanted}, not {value!r}.")
    if kind == "slow" and ("device" not in numbers or numbers.get("factor", 1) > 10**6):
        raise NpudbgError(
            f"--inject {text}: it needs a device, and a factor up to a million, like slow@device=1,factor=3."
        )
    if numbers.get("ms", 1) > 10**9:
        raise NpudbgError(f"--inject {text}: ms may be up to a billion.")
    return FaultSpec(text, kind, op, numbers)


def operator_names(word: str) -> list[str]:
    """Return the operators, in lower case, that a word stands for. `MatMul` also means MatMulV2, and `mm` aten::mm."""
    word = word.lower()
    names = [word + suffix for suffix in ("", "v2", "v3", "v2d", "2d")]
    if len(word) > 2:  # Otherwise `ad` would mean Add.
        names.append(f"{word}d")
    in_aclnn = f"aclnn{word}", f"aclnninplace{word}"
    return [*names, f"onnx.{word}", f"aten::{word}", f"aten::{word}_", f"npu::{word}", *in_aclnn]
