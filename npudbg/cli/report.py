"""The `report` command, which prints a profile with advice."""

from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Any

import click

from npudbg.cli.inputs import open_trace, rank_option, workers_options
from npudbg.cli.output import PATH, json_option, say, say_json, showing_progress
from npudbg.cli.tables import print_table, screen_width, shortened
from npudbg.spreading import workers_at
from npudbg.text import counted, duration

if TYPE_CHECKING:
    from npudbg.analysis.profile.blocks import Blocks
    from npudbg.analysis.profile.report import Profile

_CAUSES = {"compute": "slow compute", "host": "a slow host", "link": "a slow link", None: "not profiled"}
_NAME_WIDTH = 60
_PROSE_WIDTH = 100
_MOST_DEVICES = 16
_MOST_BLOCKS = 8


def _devices_shown(profile: "Profile") -> list[int]:
    """Return all devices, or of very many the slow ones, the usual one, and those that compute the most and least."""
    devices = profile.devices
    if len(devices) <= _MOST_DEVICES:
        return list(devices)
    slow = {straggler.rank for straggler in profile.job.stragglers[: _MOST_DEVICES // 2]}
    by_compute = sorted(devices, key=lambda device: devices[device].compute_ns)
    picked = {*by_compute[:2], by_compute[len(devices) // 2], *by_compute[-2:]}
    return sorted(picked | {device for device in devices if profile.job.number(device) in slow})


def _print_time(profile: "Profile") -> None:
    from npudbg.analysis.profile.report import SPLIT_NAMES, untold_note

    job = profile.job
    slow = {straggler.rank for straggler in job.stragglers}
    has_ranks = len(profile.devices) > 1 and bool(job.ranks)
    rows = []
    for device in _devices_shown(profile):
        time = profile.devices[device]
        cells = [f"{duration(ns)} {ns / max(sum(time), 1):4.0%}" for ns in time]
        if device in job.times.untold:
            cells = ["-", duration(time.exposed_communication_ns), "-", "-"]
        mark = "▲ " if job.number(device) in slow else ""
        rows.append([f"{mark}{job.number(device) if has_ranks else device}", *cells])
    say("")
    header = ["rank" if has_ranks else "device", *(name.replace("comm", "exposed comm") for name in SPLIT_NAMES)]
    print_table(header, rows, [True] * 5)
    if len(rows) < len(profile.devices):
        say(f"Of {len(profile.devices):,} ranks, these are the slow, the extremes and the median. --json has all.")
    if untold := untold_note(job):
        say(untold)
    elif profile.path.length and any(sum(time) < 0.99 * profile.span_ns for time in profile.devices.values()):
        say("Each row leaves out the time before its device's first kernel or collective, and after its last.")


def _print_blocks(kernel: "Blocks") -> None:
    imbalance = f" The slowest takes {kernel.imbalance:.1f} times as long as the fastest." if kernel.imbalance else ""
    count = len({block.block for block in kernel.blocks})
    say(f"\n{kernel.kernel} takes {duration(kernel.duration_ns)}, in {counted(count, 'block')}.{imbalance}")
    slowest = sorted(kernel.blocks, key=lambda block: -block.time_ns)
    rows = [
        [
            str(block.block),
            block.core,
            duration(block.time_ns) if block.time_ns else "-",
            block.bound or "",
            _busiest(block.pipes, 4),
        ]
        for block in (slowest if len(slowest) <= _MOST_BLOCKS else [*slowest[: _MOST_BLOCKS - 2], *slowest[-2:]])
    ]
    print_table(["block", "core", "time", "bound by", "busiest pipes"], rows, [True, False, True, False, False])
    if len(rows) < len(slowest):
        say("These are the slowest and the fastest. `npudbg open` and --json have all.")


def _busiest(pipes: dict[str, float], most: int) -> str:
    return " ".join(f"{pipe} {share:.0%}" for pipe, share in list(pipes.items())[:most])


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
            _busiest(group["pipes"], 2),
        ]
        for group in groups
    ]
    say("")
    header = ["operator", "runs", "total", "share", "mean", "bound by", "busiest pipes"]
    print_table(header, rows, [False, True, True, True, True, False, False])


def _print(title: str, profile: "Profile", result: dict[str, Any]) -> None:
    from npudbg.analysis.profile.report import caveats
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
    if slow := profile.job.stragglers:
        causes = " and ".join(dict.fromkeys(_CAUSES[one.cause] for one in slow))
        cost = duration(sum(one.cost_ns for one in slow))
        say(f"Slow: {profile.job.names([one.rank for one in slow])} ({causes}), which cost the others {cost}.")
    if profile.served:
        say(str(profile.served))
    if profile.devices:
        _print_time(profile)
    if result["top_ops"]:
        _print_operators(result["top_ops"])
    for kernel in sorted(profile.blocks, key=lambda kernel: -kernel.duration_ns)[:3]:
        _print_blocks(kernel)
    if profile.idle_by_cause:
        say("\nIdle time, by cause:")
        say("\n".join(f"  {duration(ns):>10}  {CAUSES[cause]}" for cause, ns in profile.idle_by_cause.items()))
    if profile.path.time_ns:
        parts = ", ".join(f"{name} {duration(ns)}" for name, ns in profile.path.time_ns.items())
        say(f"\nCritical path: {counted(profile.path.length, 'task')}; {parts}.")
    for advice in result["advice"]:
        place = f" ({Path(advice['file']).name}:{advice['line']})" if advice["file"] else ""
        task = f": task {advice['task_id']}{place}" if advice["task_id"] else ""
        say(f"\n{advice['kind']}{task}")
        say(fill(advice["message"], min(_PROSE_WIDTH, screen_width()), initial_indent="  ", subsequent_indent="  "))
    if profile.path.length and not result["advice"]:
        say("\nNo advice: no rule found 5% of the time to save.")
    for text in caveats(profile):
        say("\n" + fill(text, min(_PROSE_WIDTH, screen_width())))


@click.command("report")
@click.argument("paths", metavar="PATH...", type=PATH, nargs=-1, required=True)
@click.option("--by", type=click.Choice(["type", "shape", "line"]), default="type", help="How to group operators.")
@click.option("--sort", type=click.Choice(["total", "runs", "mean", "name"]), default="total", help="Their order.")
@click.option("--top", type=click.IntRange(1), default=15, show_default=True, help="How many operators and gaps.")
@click.option("--step", type=int, metavar="N", help="Only this training step or inference.")
@rank_option
@workers_options
@json_option
def command(
    paths: tuple[Path, ...],
    by: str,
    sort: str,
    top: int,
    step: int | None,
    rank: int | None,
    cluster: str | None,
    worker_count: int | None,
    as_json: bool,
) -> None:
    """Show where the time of a run or a profile went, with advice."""
    from npudbg.analysis.profile import report
    from npudbg.analysis.profile.profiler import profile_of

    with workers_at(cluster, worker_count) as workers:
        trace = open_trace(*paths, rank=rank, workers=workers)
    with trace:
        with showing_progress():
            profile = profile_of(trace, step)
        result = report.as_json(trace, profile, sorted(profile.groups[by], key=report.ORDERS[sort]), top, as_json)
        if as_json:
            say_json(result)
        elif nothing := report.nothing_to_profile(profile):
            say(nothing)
        else:
            _print(trace.name_shown, profile, result)
