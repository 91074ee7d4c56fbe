"""Rewrites the generated parts of docs/: whatever stands between `<!-- NAME -->` and `<!-- end -->`."""

import inspect
import re
from collections.abc import Iterable
from pathlib import Path

import click

from npudbg import tile
from npudbg.cli import root
from npudbg.debugger.commands import COMMANDS
from npudbg.diagnosis import kinds
from npudbg.frontends.acl import build
from npudbg.frontends.native import catalog
from npudbg.kernels.aclnn import DEFINITIONS
from npudbg.kernels.registry import OPERATORS
from npudbg.kernels.tile import language
from npudbg.kernels.tile.builtin import LIMITS
from npudbg.settings.fault_specs import KINDS
from npudbg.trace.query import views
from npudbg.trace.recipes import RECIPES
from npudbg.tui.screens.help import key_groups
from npudbg.tui.screens.trace import TraceScreen

DOCS = Path(__file__).parent.parent / "docs"


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def command_line() -> str:
    context = click.Context(root)
    commands = []
    options = {}
    for name in root.list_commands(context):
        command = root.get_command(context, name)
        usage = " ".join(command.collect_usage_pieces(context)[1:])
        commands.append((f"`npudbg {name} {usage}`", " ".join(command.help.split())))
        for parameter in command.params:
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
                options.setdefault(record, []).append(name)
    rows = [(f"`{flag}`", ", ".join(names), " ".join(text.split())) for (flag, text), names in options.items()]
    return table(("Command", "Does"), commands) + "\n\n" + table(("Option", "Of", "Meaning"), rows)


def debugger_commands() -> str:
    rows = [
        (f"`{command.usage}`", f"`{command.alias}`" if command.alias else "", command.meaning)
        for command in COMMANDS.values()
    ]
    return table(("Command", "Short", "Does"), rows)


def keys() -> str:
    rows = [(where, f"`{key}`", does) for where, group in key_groups(TraceScreen).items() for key, does in group]
    return table(("Where", "Key", "Does"), rows)


def sql_views() -> str:
    return "\n\n".join(
        f"### {view.name}\n\n{view.meaning}\n\n"
        + table(("Column", "Meaning"), ((f"`{name}`", text) for name, text in view.columns.items()))
        for view in views()
    )


def acl_calls() -> str:
    acl = build()
    return table(
        ("Module", "Calls"),
        (
            (f"`{module.__name__}`", ", ".join(sorted(name for name, f in vars(module).items() if hasattr(f, "cost"))))
            for module in (acl, acl.rt, acl.mdl, acl.op, acl.util, acl.prof, acl.media)
        ),
    )


def c_calls() -> str:
    """List the functions of each header. aclnn's operators, which have a header each, have a table of their own."""
    rows = []
    for header in catalog.all_headers():
        if header.functions and not header.is_private and not header.path.startswith("aclnnop/"):
            simulated = sorted(one.name for one in header.functions if one.body)
            others = sorted(one.name for one in header.functions if not one.body)
            rows.append((f"`{header.path}`", ", ".join(simulated), ", ".join(others)))
    return table(("Header", "Simulated", "Fails by name"), rows)


def aclnn_operators() -> str:
    """List the operators by header. A star marks one that also has a form in place."""
    by_header: dict[str, list[str]] = {}
    for name, definition in sorted(DEFINITIONS.items()):
        if not (name.startswith("aclnnInplace") and name.replace("Inplace", "") in DEFINITIONS):
            star = "\\*" if f"aclnnInplace{definition.name}" in DEFINITIONS else ""
            by_header.setdefault(definition.header, []).append(definition.name + star)
    own = ", ".join(by_header.pop(""))
    others = ((f"`aclnn_{header}.h`", ", ".join(names)) for header, names in sorted(by_header.items()))
    return table(("Header", "Operators"), [("Its name in snake case, such as `aclnn_add_rms_norm.h`", own), *others])


def _types_in_a_word(dtypes: Iterable[str]) -> str:
    if "bool" in dtypes:
        return "all"
    return "numbers" if "int8" in dtypes else "floats"


def operators() -> str:
    rows = []
    for operator in {operator.names: operator for operator in OPERATORS.values()}.values():
        if operator.names[0] in DEFINITIONS:
            continue
        attrs = [f"`{name}={value}`" for name, value in operator.defaults.items()]
        attrs += [f"`{name}`" for name in operator.other_attrs]
        rows.append((", ".join(operator.names), _types_in_a_word(operator.dtypes), ", ".join(attrs)))
    return table(("Operator", "Types", "Attributes"), rows)


def finding_kinds() -> str:
    return table(("Kind", "Means"), ((f"`{kind}`", text) for kind, text in kinds.KINDS.items()))


def faults() -> str:
    return table(("Kind", "Effect"), ((f"`{kind}`", effect) for kind, effect in KINDS.items()))


def tile_calls() -> str:
    rows = []
    for name, call in vars(language).items():
        if name in tile.__all__ and inspect.isfunction(call):
            given = inspect.signature(call).parameters.values()
            words = [one.name + ("" if one.default is one.empty else f"={one.default}") for one in given]
            rows.append((f"`{name}({', '.join(words)})`", call.__doc__ or ""))
    return table(("Call", "Does"), rows)


def tiled_operators() -> str:
    return table(("Operator", "For its tiled form"), LIMITS.items())


def recipes() -> str:
    return "```sql\n" + "\n\n".join(f"-- {title}\n{sql};" for title, sql in RECIPES.items()) + "\n```"


PARTS = {
    part.__name__: part
    for part in (command_line, debugger_commands, keys, sql_views, acl_calls, operators, faults, finding_kinds)
} | {part.__name__: part for part in (aclnn_operators, c_calls, tile_calls, tiled_operators, recipes)}


def regenerated(text: str) -> str:
    pattern = r"<!-- (\w+) -->\n.*?<!-- end -->"
    return re.sub(
        pattern, lambda found: f"<!-- {found[1]} -->\n{PARTS[found[1]]()}\n<!-- end -->", text, flags=re.DOTALL
    )


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(regenerated(page.read_text()))
