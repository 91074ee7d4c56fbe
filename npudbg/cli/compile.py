"""The `compile` command, which builds a model for `acl.mdl` from an ONNX file."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from npudbg.cli.converter_options import converter_options, honoured, note_ignored
from npudbg.cli.output import PATH, force_option, json_option, note, say, say_json, whole_file
from npudbg.errors import NpudbgError
from npudbg.text import counted, size

if TYPE_CHECKING:
    from npudbg.models.compiler import Model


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
        "reference_nodes": None,
        "weight_bytes": len(model.block),
        "workspace_bytes": None,
    }
    if program := _program_for_largest_inputs(model):
        kernels = [step.kernel for step in program.schedule.steps if step.kernel]
        facts["tasks"] = len(kernels)
        facts["streams"] = program.schedule.lanes
        facts["events"] = len(program.schedule.events)
        facts["aicpu_nodes"] = [kernel.node for kernel in kernels if kernel.foreign and kernel.foreign.on_aicpu]
        facts["reference_nodes"] = [kernel.node for kernel in kernels if kernel.foreign]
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
        f"{counted(facts['tasks'], 'task')} ({len(facts['reference_nodes'])} from onnx.reference) on "
        f"{counted(facts['streams'], 'stream')} with {counted(facts['events'], 'event')}; "
        f"{size(facts['weight_bytes'])} of weights and a workspace of {size(facts['workspace_bytes'])}."
    )


def _write(output: Path, pieces: list[bytes | memoryview]) -> None:
    with whole_file(output) as partial, partial.open("wb") as file:
        file.writelines(pieces)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise NpudbgError(f"Cannot make the folder {folder}: {error.strerror}. Choose another --output.") from None


def _refuse_to_replace(output: Path, force: bool) -> None:
    if os.path.exists(output) and not (force and output.is_file()):
        raise NpudbgError(f"{output} exists. Pass --force to replace a file, or choose another name with -o.")


def compile_operators(options: dict[str, str], folder: Path, force: bool, as_json: bool) -> None:
    """Write one model into the folder for each operator that --singleop lists."""
    from npudbg.chips.catalog import DEFAULT_CHIP, load_chip
    from npudbg.models import graph, single_operators

    graphs = single_operators.compile_list(options["singleop"], load_chip(options["soc_version"] or DEFAULT_CHIP))
    for name in graphs:
        _refuse_to_replace(folder / name, force)
    make_folder(folder)
    for name, one in graphs.items():
        _write(folder / name, graph.encode(one, b""))
    if as_json:
        say_json({"models": [str(folder / name) for name in graphs]})
    if options["model"]:
        note(f"Ignored {options['model']}, since --singleop compiles operators in place of a model.")
    note(f"Wrote {counted(len(graphs), 'model')} into {folder}.")


def compiled(options: dict[str, str]) -> "Model":
    from npudbg.models import compiler
    from npudbg.models.settings import Settings

    source = Path(options["model"])
    if not os.path.isfile(source) or not os.access(source, os.R_OK):
        raise NpudbgError(f"{source} is not a file that can be read. Pass the path of an ONNX model.")
    settings = Settings(**{name: value for name, value in options.items() if name not in ("model", "singleop")})
    return compiler.model_from(source.read_bytes(), str(source), source.parent, settings)


def write_model(model: "Model", output: Path, as_json: bool) -> None:
    from npudbg.models import graph

    _write(output, graph.encode(model.graph, model.block))
    for text in model.notes:
        note(text)
    if as_json:
        say_json(_facts(model))
    else:
        _print(_facts(model))
    note(f"Wrote {output}.")


def _model_path(source: Path, output: Path | None, stem: str | None) -> Path:
    if stem:
        return Path(stem if stem.endswith(".om") or os.path.isdir(stem) else f"{stem}.om")
    if output is None:
        return source.parent / f"{source.stem}.om"
    return output if output.suffix or os.path.isdir(output) else output.with_suffix(".om")


@click.command("compile", short_help="Compile an ONNX model, with the options of atc.")
@click.argument("source", metavar="MODEL.onnx", type=PATH, required=False)
@click.option("-o", "output", type=PATH, metavar="MODEL.om", help="The model to write. By default, beside the source.")
@click.option("--output", "stem", metavar="NAME", help="The same, but .om is added to a name that does not end in it.")
@force_option
@converter_options
@json_option
def command(
    source: Path | None, output: Path | None, stem: str | None, force: bool, as_json: bool, **given: str | None
) -> None:
    """Compile an ONNX model for acl.mdl, with the options of the vendor's converter.

    Unlike `atc`, it keeps the model's own types unless a precision mode is given.
    """
    if source and given["model"]:
        raise click.UsageError("Give the model once, as an argument or with --model")
    options = honoured(given | {"model": str(source)} if source else given)
    if options["singleop"]:
        compile_operators(options, Path(stem or output or "."), force, as_json)
    elif options["model"]:
        output = _model_path(Path(options["model"]), output, stem)
        _refuse_to_replace(output, force)
        write_model(compiled(options), output, as_json)
    else:
        raise click.UsageError("Missing argument 'MODEL.onnx'")
    note_ignored(given)
