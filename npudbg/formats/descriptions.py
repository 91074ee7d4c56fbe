"""msprof's words for tasks and tensors, to and from npudbg's."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from npudbg.formats.builder import Builder
from npudbg.trace.rows import Launch, Operand

About = Mapping[str, Any]
"""What is known of a task, under the names of op_summary's columns. `Kind` overrides the task type."""

TENSOR_COLUMNS = [f"{side} {what}" for side in ("Input", "Output") for what in ("Shapes", "Data Types", "Formats")]
COLUMNS = ["Kind", "OP Type", "Task Type", "Block Num", "Mix Block Num", "HF32 Eligible", *TENSOR_COLUMNS]
KINDS = ("kernel", "copy", "memset", "record", "wait", "callback", "collective", "control")
_CORES = {"cube": "AI_CORE", "vector": "AI_VECTOR_CORE", "aicpu": "AI_CPU"}
_DTYPES = {"FLOAT": "float32", "DOUBLE": "float64", "BF16": "bfloat16"}
_KINDS_BY_WORD = {
    "collective": "^(HCCL|COMMUNICATION)$",
    "wait": "WAIT",
    "record": "RECORD",
    "memset": "MEMSET",
    "copy": "MEMCPY|DMA|REDUCE_ASYNC",
    "kernel": "^(AI_?(VECTOR_)?(CORE|CPU)|AI[CV]$|MIX_|KERNEL|DSA|DVPP|FFTS|HCCL_AI_CPU)",
}


def known(value: object) -> str | None:
    return None if value is None or str(value).strip().upper() in ("", "N/A") else str(value).strip()


def _word(text: str) -> str:
    return text.upper().replace(" ", "_")


def kind_of(name: str | None, about: About) -> str:
    task_type = _word(known(about.get("Task Type")) or "")
    if about.get("Kind") in KINDS:
        return str(about["Kind"])
    if not task_type:
        return "collective" if (name or "").lower().startswith("hcom") else "kernel" if name else "control"
    words = _word(name or "") if task_type.startswith(("PLACE_HOLDER", "STARS_COMMON")) else task_type
    if task_type.startswith("STARS_COMMON") and "DSA" in words:
        return "kernel"
    return next((kind for kind, mark in _KINDS_BY_WORD.items() if re.search(mark, words)), "control")


def _resource(kind: str, task_type: str) -> str | None:
    if kind != "kernel":
        return {"copy": "copy", "memset": "copy", "collective": "link"}.get(kind)
    if "CPU" in task_type:
        return "aicpu"
    return "vector" if re.search("VEC|AIV", task_type) else "cube" if re.search("CORE|AIC", task_type) else "core"


def dtype_name(word: str) -> str:
    word = word.strip().upper().removeprefix("DT_")
    return _DTYPES.get(word, word.lower())


def _tensors(about: About, side: str) -> Iterator[tuple[str, list[int], str]]:
    shapes, dtypes, formats = (
        (known(about.get(f"{side} {what}")) or "").strip('"').split(";") for what in ("Shapes", "Data Types", "Formats")
    )
    for slot in range(max(len(shapes), len(dtypes)) if shapes != [""] or dtypes != [""] else 0):
        shape, dtype, layout = ((parts[slot] if slot < len(parts) else "") for parts in (shapes, dtypes, formats))
        sizes = [int(size) for size in re.findall(r"-?[0-9]{1,18}", shape)]
        yield dtype_name(dtype) or "undefined", sizes, layout.strip().upper().removeprefix("FORMAT_")


def item_bytes(dtype: str) -> int:
    bits = re.search("[0-9]{1,3}", dtype)
    return max(int(bits[0]) // 8, 1) if bits else int(dtype == "bool")


def add_launch(builder: Builder, name: str | None, about: About) -> tuple[int, str]:
    """Returns its id and its kind."""
    kind, task_type = kind_of(name, about), known(about.get("Task Type"))
    blocks = known(about.get("Block Num")) or ""
    attrs = {"task type": task_type, "mix blocks": known(about.get("Mix Block Num"))}
    attrs["hf32"] = known(about.get("HF32 Eligible"))
    plan_id = builder.add(
        "_plan", kind, name or task_type or "unnamed", known(about.get("OP Type")),
        json.dumps({key: value for key, value in attrs.items() if value not in (None, "0", "NO")}),
        _resource(kind, _word(task_type or "")), int(blocks) if re.fullmatch("[0-9]{1,9}", blocks) else 0, 0, 0, False,
    )  # fmt: skip
    launch_id = builder.add("_launch", plan_id, None)
    for is_output, side in enumerate(("Input", "Output")):
        for slot, (dtype, shape, layout) in enumerate(_tensors(about, side)):
            size_bytes = item_bytes(dtype)
            for size in shape:
                size_bytes = min(size_bytes * max(size, 0), 1 << 62)
            row = dtype, json.dumps(shape), layout, "unknown", None, size_bytes, None, None, None
            builder.row("_operand", launch_id, is_output, slot, *row)
    return launch_id, kind


def _dtype_word(dtype: str) -> str:
    word = next((word for word, name in _DTYPES.items() if name == dtype), dtype.upper())
    return f"DT_{word}" if word in ("BF16", "UNDEFINED") else word


def _tensor_columns(side: str, operands: list[Operand]) -> dict[str, str]:
    shapes = ";".join(",".join(map(str, operand.shape)) for operand in operands)
    cells = f'"{shapes}"', ";".join(_dtype_word(o.dtype) for o in operands), ";".join(o.format for o in operands)
    return dict(zip((f"{side} {what}" for what in ("Shapes", "Data Types", "Formats")), cells, strict=True))


def about_launch(launch: Launch) -> dict[str, str]:
    """The way back, for exports."""
    plan = launch.plan
    by_kind = {"copy": "MEMCPY_ASYNC", "memset": "MEMSET", "record": "EVENT_RECORD", "wait": "EVENT_WAIT"}
    by_kind |= {"collective": "COMMUNICATION", "kernel": _CORES.get(plan.resource or "", "N/A")}
    about = {
        "Kind": plan.kind, "OP Type": plan.op_type,
        "Task Type": plan.attrs.get("task type") or by_kind.get(plan.kind, plan.kind.upper()),
        "Block Num": plan.units if plan.kind == "kernel" else None, "Mix Block Num": plan.attrs.get("mix blocks"),
        "HF32 Eligible": plan.attrs.get("hf32"),
    }  # fmt: skip
    for side in ("Input", "Output"):
        if operands := [operand for operand in launch.operands if operand.is_output == (side == "Output")]:
            about |= _tensor_columns(side, operands)
    return {key: str(value) for key, value in about.items() if value is not None}
