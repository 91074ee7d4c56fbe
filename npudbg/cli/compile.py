"""The `compile` command, which builds a model for `acl.mdl` from an ONNX file."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from npudbg.cli.output import PATH, force_option, json_option, note, say, say_json, whole_file
from npudbg.errors import NpudbgError
from npudbg.text import counted, size

if TYPE_CHECKING:
    from npudbg.models.compiler import Model

_SETTINGS = {
    "input_shape": "Shapes of inputs, such as x:1,3,224,224;y:-1,8. -1 leaves a size open, and 1~8 bounds it.",
    "dynamic_batch_size": "The batch sizes to choose from at run time, such as 1,2,4.",
    "dynamic_image_size": "The heights and widths to choose from, such as 224,224;448,448.",
    "dynamic_dims": "The choices for all open sizes, such as 1,16;2,32.",
    "input_fp16_nodes": "Inputs that take float16, such as x;y.",
    "output_type": "FP32, FP16, UINT8 or INT8, for all float outputs or as NODE:INDEX:TYPE.",
    "soc_version": "The chip that it is meant for.",
}


def _program_for_largest_inputs(model: "Model") -> Any:
    """Return the model's program for its largest gear, or None if its input shapes are known only at run time."""
    from npudbg.kernels.tensors import Spec

    graph = model.graph
    shapes = graph.largest.inputs if graph.largest else [port.spec and port.shape for port in graph.inputs]
    specs = [Spec(port.dtype, shape) for port, shape in zip(graph.inputs, shapes, strict=True) if shape is not None]
    return model.program(specs) if len(specs) == len(shapes) else None


def _facts(model: "Model") -> dict[str, Any]:
    """Return what --json prints. The facts of the schedule are null where they are known only at run time."""
    graph = model.graph
    facts: dict[str, Any] = {
        "inputs": [{"name": port.name, "dtype": port.dtype, "shape": port.shape} for port in graph.inputs],
        "outputs": [{"name": port.name, "dtype": port.dtype, "shape": port.shape} for port in graph.outputs],
        "nodes": len(graph.nodes),
        "gears": [gear.sizes for gear in graph.gears] if graph.gear_kind else [],
        "tasks": None,
        "streams": None,
        "events": None,
        "aicpu_nodes": None,
        "weight_bytes": len(model.block),
        "workspace_bytes": None,
    }
    if program := _program_for_largest_inputs(model):
        kernels = [step.kernel for step in program.schedule.steps if step.kernel]
        facts["tasks"] = len(kernels)
        facts["streams"] = program.schedule.lanes
        facts["events"] = len(program.schedule.events)
        facts["aicpu_nodes"] = [kernel.node for kernel in kernels if kernel.foreign]
        facts["workspace_bytes"] = graph.workspace_bytes
    return facts


def _print(facts: dict[str, Any]) -> None:
    for side in ("inputs", "outputs"):
        for port in facts[side]:
            shape = "[?]" if port["shape"] is None else list(port["shape"])
            say(f"{side.removesuffix('s'):<7}{port['name']}: {port['dtype']}{shape}")
    if facts["gears"]:
        say(f"gears  {'; '.join(','.join(map(str, sizes)) for sizes in facts['gears'])}")
    if facts["tasks"] is None:
        say(f"{counted(facts['nodes'], 'node')} and {size(facts['weight_bytes'])} of weights; scheduled at run time.")
        return
    say(
        f"{counted(facts['tasks'], 'task')} ({len(facts['aicpu_nodes'])} from onnx.reference) on "
        f"{counted(facts['streams'], 'stream')} with {counted(facts['events'], 'event')}; "
        f"{size(facts['weight_bytes'])} of weights and a workspace of {size(facts['workspace_bytes'])}."
    )


def _with_settings(command: Any) -> Any:
    """Add the vendor converter's options, each spelled with underscores and with dashes."""
    for name, text in reversed(_SETTINGS.items()):
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}"))
        command = click.option(*spellings, name, default="", metavar="TEXT", help=text)(command)
    return command


@click.command("compile")
@click.argument("source", metavar="MODEL.onnx", type=PATH)
@click.option(
    "-o", "--output", type=PATH, metavar="MODEL.om", help="The model to write. By default, beside the source."
)
@force_option
@_with_settings
@click.option("--framework", type=click.Choice(["5"]), hidden=True, expose_value=False)
@click.option("--input_format", type=click.Choice(["NCHW", "ND"]), hidden=True, expose_value=False)
@json_option
def command(source: Path, output: Path | None, force: bool, as_json: bool, **settings: str) -> None:
    """Compile an ONNX model for acl.mdl, with the options of the vendor's converter."""
    from npudbg.chips.catalog import load_chip
    from npudbg.models import compiler, graph
    from npudbg.models.settings import Settings

    output = output or source.parent / f"{source.stem}.om"
    if not output.suffix and not output.is_dir():
        output = output.with_suffix(".om")  # The vendor's converter adds the suffix too.
    if output.exists() and not (force and output.is_file()):
        raise NpudbgError(f"{output} exists. Pass --force to replace a file, or choose another name with -o.")
    if not source.is_file() or not os.access(source, os.R_OK):
        raise NpudbgError(f"{source} is not a file that can be read. Pass the path of an ONNX model.")
    if settings["soc_version"]:
        settings["soc_version"] = load_chip(settings["soc_version"]).name
    model = compiler.model_from(source.read_bytes(), str(source), source.parent, Settings(**settings))
    with whole_file(output) as partial, partial.open("wb") as file:
        file.writelines(graph.encode(model.graph, model.block))
    if as_json:
        say_json(_facts(model))
    else:
        _print(_facts(model))
    note(f"Wrote {output}.")
