"""Describes npudbg's public surface as plain facts, one a line.

With `--add` it adds today's facts to surface-next.txt and takes none away. Otherwise it prints them.
It changes PyTorch and `sys.modules` for good, so tests run it as a program.
"""

import contextlib
import importlib
import inspect
import io
import json
import os
import re
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import click
import numpy as np

import npudbg
from npudbg import pytest_plugin
from npudbg.cli import root
from npudbg.debugger.commands import COMMANDS
from npudbg.runtime import simulate

FOLDER = Path(__file__).parent
TRACES = FOLDER.parents[1] / "traces"
PUBLIC_MODULES = ("npudbg", "npudbg.runtime", "npudbg.hccl", "npudbg.tile")
PROTOCOL_METHODS = ("__call__", "__enter__", "__exit__", "__getitem__", "__len__", "__iter__")
LOG = (
    "[ERROR] RUNTIME(41,python3):2025-05-08-09:56:18.522.534 [a.cc:1]41 Print:The error from device(chipId:3, dieId:0),"
    " serial number is 1, there is an aivec error exception, core id is 5, error code = 0x800000, dump info:\n"
    "[ERROR] RUNTIME(41,python3):2025-05-08-09:56:18.522.600 [a.cc:2]41 Print:Aicore kernel execute failed, "
    "device_id=1, stream_id=2, report_stream_id=9, task_id=6, flip_num=0, fault kernel_name=Gather, program id=0\n"
    "[ERROR] ASCENDCL(41,python3):2025-05-08-09:56:18.522.700 [a.cc:3]41 Sync:failed, runtime result = 507035\n"
)
SUMMARY = (
    "Device_id,Task ID,Stream ID,Op Name,OP Type,Task Type,Task Start Time(us),Task Duration(us),Block Dim,"
    "Input Shapes,Input Data Types,Input Formats,Output Shapes,Output Data Types,Output Formats\n"
    '0,7,2,mm,MatMulV2,AI_CORE,100.0,10.5,20,"""32,64;64,8""",FLOAT16;FLOAT16,ND;ND,"""32,8""",FLOAT16,ND\n'
    '0,8,2,add,Add,AI_VECTOR_CORE,900.0,6.5,8,"""8;8""",FLOAT;FLOAT,ND;ND,"""8""",FLOAT,ND\n'
)
# Command lines whose JSON is described. Between them their inputs fill the lists that the commands print.
JSON_COMMANDS = [
    ["check", "format-1.db"],
    ["check", "format-1-services.db"],
    ["check", "--explore", "2", "format-1-services.db"],
    ["dump", "format-1.db"],
    ["dump", "format-1-services.db"],
    ["dump", "plog.log"],
    ["replay", "format-1.db"],
    ["replay", "--chip", "Ascend910B4", "format-1-pyacl.db"],
    ["replay", "--minimize", "-o", "small.db", "format-1.db"],
    ["memory", "format-1-services.db"],
    ["memory", "format-1-pytorch.db"],
    ["memory", "--what-if", "caching", "format-1-services.db"],
    ["memory", "--what-if", "all", "format-1-services.db"],
    ["report", "format-1.db"],
    ["report", "format-1-services.db"],
    ["report", "format-1-pytorch-loader.db"],
    ["report", "op_summary.csv"],
    ["predict", "--chip", "Ascend910B3", "op_summary.csv"],
    ["diff", "format-1.db", "format-1-services.db"],
    ["diff", "format-1-pytorch.db", "format-1-pytorch-loader.db"],
    ["compile", "relu.onnx", "--dynamic_batch_size", "1,2", "--input_shape", "x:-1,4"],
]
DEBUGGER_SESSIONS = {
    "format-1.db": [
        *("help", "step", "step 2", "next", "reverse-next", "reverse-step", "goto end", "goto time 0", "goto start"),
        *("break op Twice", "continue", "into", "step", "info pipes", "info buffers", "info lines", "print src0"),
        *("block 0", "finish", "break error", "break nonfinite", "break stream 99", "break format_1.py:1 if id > 1"),
        *("info breakpoints", "continue", "bt", "why", "info streams", "info events", "info pools", "print in1[0]"),
        *("save in1 to ids.npy", "watch in1", "origin", "reverse-continue", "delete", "filter kernel"),
    ],
    "format-1-services.db": ["break oom", "continue", "what-if all", "x 0x12c000000000 uint8 4"],
}
# Objects whose keys come from the trace, and so are no part of the surface.
DATA_KEYED = (".source_lines", ".stall_cycles", ".critical_path.time_ns", ".idle_by_cause", ".top_ops[].pipes")


def command_line_facts():
    context = click.Context(root)
    commands = {"npudbg": root}
    commands |= {f"npudbg {name}": root.get_command(context, name) for name in root.list_commands(context)}
    for name, command in commands.items():
        yield f"command {name}"
        arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
        for position, argument in enumerate(arguments):
            yield f"command {name}: argument {position}"
            if argument.nargs < 0:
                yield f"command {name}: any number of arguments"
            if argument.required:
                yield f"command {name}: requires argument {position}"
        for parameter in command.params:
            if isinstance(parameter, click.Option):
                yield from option_facts(f"command {name}", parameter)


def option_facts(owner, option):
    for flag in (*option.opts, *option.secondary_opts):
        yield f"{owner}: {flag}" if option.is_flag else f"{owner}: {flag} VALUE"
        if option.multiple:
            yield f"{owner}: {flag} may be repeated"
        for choice in getattr(option.type, "choices", ()):
            yield f"{owner}: {flag} {choice}"
    if option.required:
        yield f"{owner}: requires {option.opts[-1]}"


def pytest_facts():
    flags = []
    group = SimpleNamespace(addoption=lambda *names, **_: flags.extend(names))
    pytest_plugin.pytest_addoption(SimpleNamespace(getgroup=lambda *_: group))
    return [f"pytest {flag}" for flag in flags]


def debugger_facts():
    for name, command in COMMANDS.items():
        yield f"debugger {name}"
        if command.alias:
            yield f"debugger {name}: alias {command.alias}"


def parameter_facts(owner, function, is_method=False):
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # A built-in that has no signature.
        return
    for position, parameter in enumerate(parameters[1:] if is_method else parameters):
        name = parameter.name
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield f"{owner}: any number of arguments"
        elif parameter.kind is parameter.VAR_KEYWORD:
            yield f"{owner}: any keywords"
        else:
            yield f"{owner}: parameter {name}"
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{owner}: parameter {name} at {position}"
            if parameter.default is parameter.empty:
                yield f"{owner}: requires {name}"
            elif isinstance(parameter.default, str | int | float):
                yield f"{owner}: parameter {name} defaults to {parameter.default!r}"


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("npudbg")


def class_facts(owner, kind):
    """The public methods, properties and fields that npudbg defines, and what the constructor sets."""
    for base in kind.__mro__[1:]:
        if issubclass(base, BaseException):
            yield f"{owner}: is a {base.__name__}"
    for base in kind.__mro__:
        if base.__module__ == "torch" and base.__name__ in ("Stream", "Event"):  # They stand on PyTorch's own.
            yield from (f"{owner}.{name}" for name in vars(base) if name[0] != "_" or name in PROTOCOL_METHODS)
    for base in filter(is_ours, kind.__mro__):
        fields = [*vars(base).get("__annotations__", ()), *attributes_set_by(vars(base).get("__init__"))]
        for name in [*vars(base), *fields]:
            if name.startswith("_") and name not in PROTOCOL_METHODS:
                continue
            yield f"{owner}.{name}"
            member = getattr(kind, name, None)
            if inspect.isroutine(member) and name not in PROTOCOL_METHODS:
                takes_self = inspect.isfunction(inspect.getattr_static(kind, name))
                yield from parameter_facts(f"{owner}.{name}", member, takes_self)


def attributes_set_by(constructor):
    if not inspect.isfunction(constructor) or not Path(constructor.__code__.co_filename).exists():
        return []
    targets = re.findall(r"^\s*(self\.[^=(\n]*)=", inspect.getsource(constructor), re.MULTILINE)
    return re.findall(r"self\.(\w+)", " ".join(targets))


def object_facts(owner, thing):
    yield owner
    if isinstance(getattr(thing, "__dict__", {}).get("__signature__"), inspect.Signature):  # A fused operator.
        yield from parameter_facts(owner, thing)
    if not is_ours(thing):
        return
    if inspect.isclass(thing):
        yield from class_facts(owner, thing)
    if inspect.isclass(thing) or inspect.isfunction(thing):
        yield from parameter_facts(owner, thing)


def python_facts():
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            yield from object_facts(f"python {module.__name__}.{name}", getattr(module, name))


def module_facts(path, module):
    """The names of a stand-in module and of its submodules."""
    for name, member in vars(module).items():
        is_listed = name in vars(module).get("__all__", ()) or name == "__version__"
        if (name.startswith("_") and not is_listed) or name == "install":
            continue
        if isinstance(member, ModuleType | SimpleNamespace):
            yield f"stand-in {path}.{name}"
            if f"{path}.{name}" in sys.modules:
                yield f"stand-in {path}.{name}: can be imported"
            if f"{path}.{name}" != "torch_npu.npu":  # It is torch.npu.
                yield from module_facts(f"{path}.{name}", member)
        else:
            yield from object_facts(f"stand-in {path}.{name}", member)


def stand_in_facts():
    sys.path.append(str(Path(npudbg.__file__).parent / "frontends/standins"))
    with simulate():
        yield from module_facts("acl", importlib.import_module("acl"))
        if find_spec("torch"):
            torch_npu = importlib.import_module("torch_npu")
            yield from module_facts("torch_npu", torch_npu)
            yield from module_facts("torch.npu", torch_npu.npu)
            if find_spec("torch_npu.contrib.transfer_to_npu"):
                yield "stand-in torch_npu.contrib.transfer_to_npu: can be imported"


def printed_objects(*arguments):
    """What a command prints with --json: one value a line."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        root.main([arguments[0], "--json", *arguments[1:]], prog_name="npudbg", standalone_mode=False)
    text = printed.getvalue()
    return [json.loads(line) for line in text.splitlines()] if arguments[0] == "open" else [json.loads(text)]


def key_paths(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith(DATA_KEYED):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from key_paths(item, f"{path}.{key}")


def write_inputs():
    from onnx import TensorProto, helper, numpy_helper, save

    for trace in TRACES.glob("format-1*.db"):
        Path(trace.name).write_bytes(trace.read_bytes())
    Path("plog.log").write_text(LOG)
    Path("op_summary.csv").write_text(SUMMARY)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 4]) for name in "xy")
    bias = numpy_helper.from_array(np.ones(4, np.float32), "bias")
    nodes = [helper.make_node("Add", ["x", "bias"], ["sum"]), helper.make_node("Relu", ["sum"], ["y"])]
    graph = helper.make_graph(nodes, "relu", [x], [y], [bias])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)]), "relu.onnx")


def json_facts():
    for arguments in JSON_COMMANDS:
        for path in key_paths(printed_objects(*arguments)[0]):
            yield f"json {arguments[0]} {path}"
    for trace, lines in DEBUGGER_SESSIONS.items():
        options = [word for line in lines for word in ("-ex", line)]
        for reply in printed_objects("open", "--batch", *options, trace):
            for path in key_paths(reply):
                yield f"json open -ex {reply['command'].split()[0]} {path}"


def view_facts():
    columns = "SELECT v.name AS view, c.name FROM sqlite_master v, pragma_table_info(v.name) c WHERE v.type = 'view'"
    for row in printed_objects("query", "op_summary.csv", columns)[0]:
        if not row["view"].startswith("_"):
            yield f"view {row['view']}.{row['name']}"


def current_facts():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XDG_CACHE_HOME"] = folder
        write_inputs()
        parts = (command_line_facts, pytest_facts, debugger_facts, python_facts, json_facts, view_facts, stand_in_facts)
        return {fact for part in parts for fact in part()}


def add_to_the_list(facts):
    listed = {line for path in FOLDER.glob("surface-*.txt") for line in path.read_text().splitlines()}
    # What a listed function or command requires can only shrink, so a new requirement of one is not let in.
    added = sorted(fact for fact in facts - listed if fact.partition(": requires ")[0] not in listed)
    with (FOLDER / "surface-next.txt").open("a") as file:
        file.writelines(f"{fact}\n" for fact in added)
    print(f"Added {len(added)} facts.")


if __name__ == "__main__":
    if sys.argv[1:] == ["--add"]:
        add_to_the_list(current_facts())
    else:
        print("\n".join(sorted(current_facts())))
