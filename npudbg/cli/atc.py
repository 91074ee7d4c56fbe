"""The toolkit's `atc`: the compiler of `npudbg compile`, with the habits of the vendor's converter."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from npudbg.cli import run_command
from npudbg.cli.compile import compile_operators, compiled, make_folder, write_model
from npudbg.cli.converter_options import converter_options, honoured, note_ignored
from npudbg.cli.output import note, say
from npudbg.text import listed

if TYPE_CHECKING:
    from npudbg.models.compiler import Model


def _note_float32_matrices(model: "Model") -> None:
    """Say so if the chip's cube, which has no float32 before the A2, could not run the model as it was compiled."""
    from npudbg.chips.catalog import chip_names, load_chip
    from npudbg.models.precision import MATRIX_OPERATORS

    graph = model.graph
    if graph.chip not in chip_names() or load_chip(graph.chip).features.bf16:
        return
    wide = {name for name, weight in graph.weights.items() if weight.dtype == "float32"}
    if nodes := [node.name for node in graph.nodes if node.op in MATRIX_OPERATORS and wide.intersection(node.inputs)]:
        note(f"A real {graph.chip} multiplies matrices in float16 only, so its converter may refuse: {listed(nodes)}.")


@click.command("atc", context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--output", required=True, metavar="NAME", help="The model to write, to which .om is added.")
@converter_options
def command(output: str, **given: str | None) -> None:
    """Compile an ONNX model for npudbg's simulated runtime. No card can load the result.

    A float32 model computes in float16 unless a precision mode says otherwise. An existing output is replaced.
    """
    options = honoured(given)
    if options["singleop"]:
        compile_operators(options, Path(output), force=True, as_json=False)
    elif options["model"]:
        if not options["precision_mode"] and not options["precision_mode_v2"]:
            options["precision_mode"] = "force_fp16"
        model = compiled(options)
        path = Path(f"{output}.om")
        make_folder(path.parent)
        write_model(model, path, as_json=False)
        _note_float32_matrices(model)
    else:
        raise click.UsageError("Missing option '--model', or '--singleop'")
    note_ignored(given)
    say("ATC run success")  # Build scripts look for these words.


if __name__ == "__main__":
    run_command(command)
