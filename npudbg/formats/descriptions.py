"""Translates between msprof's words for tasks and tensors and npudbg's."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from npudbg.chips.engines import ENGINES
from npudbg.chips.workload import WORKSPACE
from npudbg.trace.importing.records import Tensor, Work
from npudbg.trace.rows import Launch, Operand

About = Mapping[str, Any]
"""What is known of a task, under the names of op_summary's columns. `Kind` overrides the task type."""

_SIDES = ("Input", "Output")
_TENSOR_FACTS = ("Shapes", "Data Types", "Formats")
TENSOR_COLUMNS = [f"{side} {fact}" for side in _SIDES for fact in _TENSOR_FACTS]
COLUMNS = ["Kind", "OP Type", "Task Type", "Block Num", "Mix Block Num", "HF32 Eligible", *TENSOR_COLUMNS]
KINDS = ("kernel", "copy", "memset", "record", "wait", "callback", "collective", "control")
PIECE_OF = "piece of"
SIMULATED_PROCESS = "Simulated by npudbg"
_LARGEST_SIZE_BYTES = 1 << 62
_DTYPES = {"FLOAT": "float32", "DOUBLE": "float64", "BF16": "bfloat16"}
_TASK_TYPE_PATTERNS = {
    "collective": "^(HCCL|COMMUNICATION)$",
    "wait": "WAIT",
    "record": "RECORD",
    "memset": "MEMSET",
    "copy": "MEMCPY|DMA|REDUCE_ASYNC",
    "kernel": "^(AI_?(VECTOR_)?(CORE|CPU)|AI[CV]$|MIX_|KERNEL|DSA|DVPP|FFTS|HCCL_AI_CPU)",
}
_TASK_TYPES_BY_RESOURCE = {"cube": "AI_CORE", "vector": "AI_VECTOR_CORE", "aicpu": "AI_CPU"} | dict.fromkeys(
    ENGINES, "DVPP"
)
_TASK_TYPES_BY_KIND = {
    "copy": "MEMCPY_ASYNC",
    "memset": "MEMSET",
    "record": "EVENT_RECORD",
    "wait": "EVENT_WAIT",
    "collective": "COMMUNICATION",
}


def known(value: object) -> str | None:
    """Return the value as trimmed text, or None if it is one of msprof's ways to say nothing."""
    text = "" if value is None else str(value).strip()
    return None if text.upper() in ("", "N/A") else text


def _as_keyword(text: str) -> str:
    return text.upper().replace(" ", "_")


def kind_of(name: str | None, about: About) -> str:
    """Return the task's kind, which is one of `KINDS`."""
    if about.get("Kind") in KINDS:
        return str(about["Kind"])
    task_type = _as_keyword(known(about.get("Task Type")) or "")
    if not task_type:
        if not name:
            return "control"
        return "collective" if name.lower().startswith("hcom") else "kernel"
    # These two types say nothing, and the task's name then holds the real type.
    words = _as_keyword(name or "") if task_type.startswith(("PLACE_HOLDER", "STARS_COMMON")) else task_type
    if task_type.startswith("STARS_COMMON") and "DSA" in words:
        return "kernel"
    return next((kind for kind, pattern in _TASK_TYPE_PATTERNS.items() if re.search(pattern, words)), "control")


def _resource(kind: str, task_type: str) -> str | None:
    if kind != "kernel":
        return {"copy": "copy", "memset": "copy", "collective": "link"}.get(kind)
    if "CPU" in task_type:
        return "aicpu"
    if re.search("VEC|AIV", task_type):
        return "vector"
    return "cube" if re.search("CORE|AIC", task_type) else "core"


def dtype_name(word: str) -> str:
    word = word.strip().upper().removeprefix("DT_")
    return _DTYPES.get(word, word.lower())


def item_bytes(dtype: str) -> int:
    """Return the size of one element, or 0 if the type is unknown."""
    if bits := re.search("[0-9]{1,3}", dtype):
        return max(int(bits[0]) // 8, 1)
    return 1 if dtype == "bool" else 0


def _tensors(about: About, side: str) -> Iterator[Tensor]:
    """Yield the inputs or the outputs. Each of their three cells lists all tensors, with semicolons between."""
    shapes, dtypes, formats = (
        (known(about.get(f"{side} {fact}")) or "").strip('"').split(";") for fact in _TENSOR_FACTS
    )
    if shapes == dtypes == [""]:
        return
    for slot in range(max(len(shapes), len(dtypes))):
        sizes, word, layout = (parts[slot] if slot < len(parts) else "" for parts in (shapes, dtypes, formats))
        shape = [int(size) for size in re.findall(r"(-?[0-9]{1,18})(?:\.0+)?", sizes)]
        dtype = dtype_name(word) or "undefined"
        size_bytes = item_bytes(dtype)
        for size in shape:
            size_bytes = min(size_bytes * max(size, 0), _LARGEST_SIZE_BYTES)
        yield Tensor(side == "Output", dtype, shape, layout.strip().upper().removeprefix("FORMAT_"), size_bytes)


def _count(value: object) -> int:
    """Return a number of blocks, which may be written as 16 or as 16.0. Anything else counts as 0."""
    found = re.fullmatch(r"([0-9]{1,9})(\.0*)?", known(value) or "")
    return int(found[1]) if found else 0


def work_of(name: str | None, about: About) -> Work:
    """Return what a task does, in npudbg's words."""
    kind = kind_of(name, about)
    task_type = known(about.get("Task Type"))
    attrs = {
        "task type": task_type,
        "mix blocks": str(_count(about.get("Mix Block Num"))),
        "hf32": known(about.get("HF32 Eligible")),
        PIECE_OF: about.get(PIECE_OF),
    }
    return Work(
        kind=kind,
        name=name or task_type or "unnamed",
        op_type=known(about.get("OP Type")),
        attrs={key: value for key, value in attrs.items() if value not in (None, "0", "NO")},
        resource=_resource(kind, _as_keyword(task_type or "")),
        units=_count(about.get("Block Num")),
        tensors=[tensor for side in _SIDES for tensor in _tensors(about, side)],
    )


def _dtype_word(dtype: str) -> str:
    word = next((word for word, name in _DTYPES.items() if name == dtype), dtype.upper())
    return f"DT_{word}" if word in ("BF16", "UNDEFINED") else word


def _tensor_columns(side: str, operands: list[Operand]) -> dict[str, str]:
    shapes = ";".join(",".join(map(str, operand.shape)) for operand in operands)
    return {
        f"{side} Shapes": f'"{shapes}"',
        f"{side} Data Types": ";".join(_dtype_word(operand.dtype) for operand in operands),
        f"{side} Formats": ";".join(operand.format for operand in operands),
    }


def about_launch(launch: Launch) -> dict[str, str]:
    """Return what a launch does in msprof's words, for exports. This is the reverse of `work_of`."""
    plan = launch.plan
    if plan.kind == "kernel":
        task_type = _TASK_TYPES_BY_RESOURCE.get(plan.resource or "", "N/A")
    else:
        task_type = _TASK_TYPES_BY_KIND.get(plan.kind, plan.kind.upper())
    about = {
        "Kind": plan.kind,
        "OP Type": plan.op_type,
        "Task Type": plan.attrs.get("task type") or task_type,
        "Block Num": plan.units if plan.kind == "kernel" else None,
        "Mix Block Num": plan.attrs.get("mix blocks"),
        "HF32 Eligible": plan.attrs.get("hf32"),
    }
    tensors = [operand for operand in launch.operands if operand.format != WORKSPACE]
    for side in _SIDES:
        if operands := [operand for operand in tensors if operand.is_output == (side == "Output")]:
            about |= _tensor_columns(side, operands)
    return {key: str(value) for key, value in about.items() if value is not None}
