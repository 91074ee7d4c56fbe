"""The `report` command, which prints a profile with advice."""

from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Any

import click

from npudbg.cli.inputs import open_trace
from npudbg.cli.output import PATH, json_option, say, say_json
from npudbg.cli.tables import print_table, screen_width, shortened
from npudbg.text import counted, duration

if TYPE_CHECKING:
    from npudbg.analysis.profile.report import Profile

_NAME_WIDTH = 60
_PROSE_WIDTH = 100


def _print_time(profile: "Profile") -> None:
    from npudbg.analysis.profile.report import SPLIT_NAMES

    rows = [
        [str(device), *(f"{duration(ns)} {ns / max(sum(time), 1):4.0%}" for ns in time)]
        for device, time in profile.devices.items()
    ]
    say("")
    print_table(["device", *(name.replace("comm", "exposed comm") for name in SPLIT_NAMES)], rows, [True] * 5)
    if any(sum(time) < 0.99 * profile.span_ns for time in profile.devices.values()):
        say("Each row leaves out the time before its device's first kernel or collective, and after its last.")


def _with_card_type(group: dict[str, Any]) -> str:
    """Return the group's name, and after it the type that a card's profile would list it under."""
    return f"{group['name']} ({group['card_type']})" if group["card_type"] else str(group["name"])


def _print_operators(groups: list[dict[str, Any]]) -> None:
    rows = [
        [
            shortened(_with_card_type(group), _NAME_WIDTH),
            f"{group['runs']:,}",
            duration(group["total_ns"]),
            f"{group['share']:.0%}",
            duration(group["total_ns"] / max(group["runs"], 1)),
            group["bound"] or "",
            " ".join(f"{pipe} {share:.0%}" for pipe, share in list(group["pipes"].items())[:2]),
        ]
        for group in groups
    ]
    say("")
    header = ["operator", "runs", "total", "share", "mean", "bound by", "busiest pipes"]
    print_table(header, rows, [False, True, True, True, True, False, False])


def _print(title: str, profile: "Profile", result: dict[str, Any]) -> None:
    from npudbg.analysis.profile.split import CAUSES
    from npudbg.analysis.profile.steps import describe_steps

    chip = f" on {result['chip']}" if result["chip"] else ""
    span = f", {duration(profile.span_ns)}" if profile.span_ns else ""
    step = "" if profile.step is None else f", step {profile.step}"
    say(f"{title}{step}: {result['source']}{chip}{span}.")
    if result["modelled"]:
        say(result["modelled"])
    if len(profile.steps) > 1:
        say(describe_steps(profile.steps) + (" --step N narrows to one." if profile.step is None else ""))
    if profile.served:
        say(str(profile.served))
    if profile.devices:
        _print_time(profile)
    if result["top_ops"]:
        _print_operators(result["top_ops"])
    if profile.idle_by_cause:
        say("\nIdle time, by cause:")
        say("\n".join(f"  {duration(ns):>10}  {CAUSES[cause]}" for cause, ns in profile.idle_by_cause.items()))
    if profile.path_ns:
        parts = ", ".join(f"{name} {duration(ns)}" for name, ns in profile.path_ns.items())
        say(f"\nCritical path: {counted(len(profile.path), 'task')}; {parts}.")
    for advice in result["advice"]:
        place = f" ({Path(advice['file']).name}:{advice['line']})" if advice["file"] else ""
        task = f": task {advice['task_id']}{place}" if advice["task_id"] else ""
        say(f"\n{advice['kind']}{task}")
        say(fill(advice["message"], min(_PROSE_WIDTH, screen_width()), initial_indent="  ", subsequent_indent="  "))
    if len(profile.path) and not result["advice"]:
        say("\nNo advice: no rule found 5% of the time to save.")


@click.command("report")
@click.argument("paths", metavar="PATH...", type=PATH, nargs=-1, required=True)
@click.option("--by", type=click.Choice(["type", "shape", "line"]), default="type", help="How to group operators.")
@click.option("--sort", type=click.Choice(["total", "runs", "mean", "name"]), default="total", help="Their order.")
@click.option("--top", type=click.IntRange(1), default=15, show_default=True, help="How many operators and gaps.")
@click.option("--step", type=int, metavar="N", help="Only this training step or inference.")
@json_option
def command(paths: tuple[Path, ...], by: str, sort: str, top: int, step: int | None, as_json: bool) -> None:
    """Show where the time of a run or a profile went, with advice."""
    from npudbg.analysis.profile import report

    with open_trace(*paths) as trace:
        profile = report.profile_of(trace, step)
        result = report.as_json(trace, profile, sorted(profile.groups[by], key=report.ORDERS[sort]), top)
        if as_json:
            say_json(result)
        elif nothing := report.nothing_to_profile(profile):
            say(nothing)
        else:
            _print(trace.name_shown, profile, result)
