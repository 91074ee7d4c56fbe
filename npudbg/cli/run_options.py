"""The options of every command that runs a program."""

from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import click
from msgspec import structs

from npudbg.chips.catalog import DEFAULT_CHIP, chip_names
from npudbg.chips.topology import load_server
from npudbg.cli.output import among, force_option, output_option
from npudbg.errors import NpudbgError
from npudbg.runner.programs import MODULE
from npudbg.settings.options import MAX_RANKS, Options, chip_with, topology_of, with_host_cost
from npudbg.text import parse_duration, parse_size

PROGRAM_SETTINGS = {"allow_interspersed_args": False}
Command = Callable[..., Any]


_DECORATORS = [
    output_option,
    force_option,
    click.option(
        "--chip",
        shell_complete=among(chip_names),
        default=DEFAULT_CHIP,
        show_default=True,
        help="A name from `npudbg chips`, or a TOML file.",
    ),
    click.option("--devices", type=int, default=1, show_default=True, help="How many devices there are."),
    click.option(
        "--topology", metavar="SERVER", help="910a, 910b, a3, pcie or a TOML file. By default it fits the chip."
    ),
    click.option("--hbm", metavar="SIZE", help="Memory per device, such as 64MiB, in place of the chip's."),
    click.option("--external-memory", metavar="SIZE", default="0", help="Memory per device that other processes hold."),
    click.option(
        "--allocator",
        metavar="POLICY",
        default="tiered",
        show_default=True,
        help="tiered, best-fit, caching or expandable, with options after commas.",
    ),
    click.option(
        "--run-mode",
        type=click.Choice(["host", "device"]),
        default="host",
        show_default=True,
        help="device: a board, where host and device share memory.",
    ),
    click.option("--seed", type=int, default=0, help="Another legal schedule. 0 is the natural one."),
    click.option(
        "--fidelity",
        type=click.Choice(["fast", "pipeline"]),
        default="fast",
        show_default=True,
        help="pipeline: run the built-in kernels that have a tiled form instruction by instruction.",
    ),
    click.option(
        "--host-cost", metavar="TIME", help="The host's time for each operator, such as 150us. `report` estimates it."
    ),
    click.option("--virtual-clock", is_flag=True, help="Let time.perf_counter and its kin read simulated time."),
    click.option("--sample-interval", metavar="TIME", help="Sample HBM and link bandwidth this often, such as 100us."),
    click.option("--timing-only", is_flag=True, help="Compute and record no tensor values."),
    click.option(
        "--ranks",
        type=click.IntRange(1, MAX_RANKS),
        metavar="N",
        help="With --timing-only: run rank 0 of a job of N, and model the others as its twins.",
    ),
    click.option(
        "--max-data",
        metavar="SIZE",
        default="1GiB",
        show_default=True,
        help="The most tensor data to record.",
    ),
    click.option("--no-checks", is_flag=True, help="Look for no findings but deadlocks."),
    click.option(
        "--inject", metavar="SPEC", multiple=True, help="Cause a fault, such as ecc@task=40. May be repeated."
    ),
    click.option(
        "--model",
        "models",
        metavar="VENDOR.om=SOURCE.onnx",
        multiple=True,
        help="Load the second file where the program loads the first. May be repeated.",
    ),
    click.option("-m", "is_module", is_flag=True, help="PROG.py is the name of a module, as in `python -m`."),
    click.argument("program", metavar="PROG.py", type=click.Path(readable=False)),
    click.argument("arguments", nargs=-1, type=click.UNPROCESSED),
]


def given_run_options(leave_out: Sequence[str] = ()) -> list[str]:
    """Return the run options that were given on this command line, as words for another command line."""
    context = click.get_current_context()
    bare_command = click.command()(runs_a_program(lambda: None))
    names = {parameter.name for parameter in bare_command.params} - {"is_module", *leave_out}
    words = []
    for parameter in context.command.params:
        name = parameter.name or ""
        is_given = context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE
        if not (isinstance(parameter, click.Option) and name in names and is_given):
            continue
        values = context.params[name] if parameter.multiple else [context.params[name]]
        for value in values:
            words.append(parameter.opts[-1])
            if not parameter.is_flag:
                words.append(str(value))
    return words


def _substitution(text: str) -> tuple[str, str]:
    """Parse a --model option into the file that the program loads and the file that takes its place."""
    loaded, _, other = text.rpartition("=")
    if not loaded or not Path(other).is_file():
        problem = f"{other} is not a file" if loaded else "it names one file"
        raise NpudbgError(f"--model {text}: {problem}. Write it like vendor.om=source.onnx.")
    return loaded, str(Path(other).absolute())


def runs_a_program(command: Command) -> Command:
    """Add the run options to a command, which then gets `program`, `arguments`, `options`, `output` and `force`."""

    @wraps(command)
    def with_options(
        chip: str,
        devices: int,
        hbm: str | None,
        run_mode: Any,
        seed: int,
        timing_only: bool,
        max_data: str,
        inject: tuple[str, ...],
        allocator: str,
        external_memory: str,
        no_checks: bool,
        fidelity: Any,
        sample_interval: str | None,
        models: tuple[str, ...],
        topology: str | None,
        ranks: int | None,
        host_cost: str | None,
        virtual_clock: bool,
        is_module: bool,
        **rest: Any,
    ) -> Any:
        if is_module:
            rest |= {"program": MODULE, "arguments": (rest["program"], *rest["arguments"])}
        options = Options(
            chip=chip_with(chip, None if hbm is None else parse_size(hbm)),
            devices=devices,
            run_mode=run_mode,
            timing_only=timing_only,
            seed=seed,
            max_data_bytes=min(parse_size(max_data), 1 << 60),
            inject=inject,
            allocator=allocator,
            external_bytes=parse_size(external_memory),
            checks=not no_checks,
            fidelity=fidelity,
            # An interval of 0 turns sampling off, so a given 0 becomes 1, which Options refuses as too short.
            sample_interval_ns=0 if sample_interval is None else max(parse_duration(sample_interval), 1),
            models=tuple(map(_substitution, models)),
            server=None if topology is None else load_server(topology),
            ranks=ranks or 0,
            virtual_clock=virtual_clock,
        )
        if host_cost is not None:
            options = structs.replace(options, chip=with_host_cost(options.chip, parse_duration(host_cost)))
        if ranks:  # Programs ask how many devices their server has.
            options = structs.replace(options, devices=max(devices, min(ranks, topology_of(options).server.devices)))
        return command(options=options, **rest)

    decorated: Command = with_options
    for decorator in reversed(_DECORATORS):
        decorated = decorator(decorated)
    return decorated
