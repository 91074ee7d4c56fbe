"""The command language. The interface, `--batch` and a live run all go through `execute`."""

from npudbg.analysis.structure import module_names
from npudbg.debugger.commands import asking, breaking, comparing, inside, moving, values
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.errors import NpudbgError
from npudbg.settings.policies import POLICIES
from npudbg.text import suggestion
from npudbg.trace.queries import names, structure
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Task


def _help(_: Debugger, rest: str) -> Reply:
    chosen = {name: command for name, command in COMMANDS.items() if rest in ("", name)} or COMMANDS
    text = "\n".join(f"{command.usage}\n    {command.meaning}" for command in chosen.values())
    return Reply({"commands": list(chosen)}, text)


COMMANDS = moving.COMMANDS | inside.COMMANDS | breaking.COMMANDS | asking.COMMANDS | values.COMMANDS
COMMANDS |= comparing.COMMANDS
COMMANDS["help"] = Command(_help, "help [COMMAND]", "List the commands.")
_ALIASES = {command.alias: name for name, command in COMMANDS.items() if command.alias}


def execute(debugger: Debugger, line: str) -> Reply:
    word, _, rest = " ".join(line.split(None, 1)).partition(" ")
    command = COMMANDS.get(_ALIASES.get(word, word))
    if command is None:
        raise NpudbgError(f"Unknown command {word!r}.{suggestion(word, COMMANDS)} `help` lists the commands.")
    try:
        return command.run(debugger, rest.strip())
    except Usage:
        raise NpudbgError(f"Usage: {command.usage}") from None


def _arguments(trace: Trace, task: Task | None, name: str, typed: str) -> list[str]:
    """Return what can follow a command's name. The long lists are read only once their word has been typed."""
    if name == "break" and typed.startswith("module "):
        return [f"module {path}" for path in module_names(trace)]
    if name == "break" and typed.startswith("node "):
        return [f"node {node}" for node in structure.node_names(trace)]
    if name in ("find", "filter"):
        return [op_type.rpartition("::")[2] for op_type in names.operator_types(trace)]
    if name in ("print", "origin", "watch", "save"):
        return [row.name for row in trace.launch(task.launch_id).operands] if task else []
    if name == "break":
        operators = [f"op {op_type}" for op_type in names.operator_types(trace)]
        files = [f"{file.rpartition('/')[2]}:" for file in names.source_files(trace)]
        return ["error", "nonfinite", "oom", "op ", "stream ", "module ", "node ", *operators, *files]
    fixed_words = {
        "info": [*asking.TOPICS, "locals", *inside.TOPICS],
        "help": list(COMMANDS),
        "goto": ["start", "end", "time ", "step "],
        "step": ["module", "iteration", "memory"],
        "reverse-step": ["module", "iteration", "memory"],
        "what-if": ["all", *POLICIES],
    }
    return fixed_words.get(name, [])


def completions(trace: Trace, task: Task | None, line: str) -> list[str]:
    """Return the longer command lines that begin with this one."""
    word, space, typed = line.partition(" ")
    options = list(COMMANDS)
    if space:
        options = [f"{word} {argument}" for argument in _arguments(trace, task, _ALIASES.get(word, word), typed)]
    return [option for option in options if option.lower().startswith(line.lower()) and len(option) > len(line)]
