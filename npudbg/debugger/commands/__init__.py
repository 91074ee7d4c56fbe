"""The command language. The interface, `--batch` and a live run all go through `execute`."""

from npudbg.debugger.commands import asking, breaking, inside, moving, values
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.errors import NpudbgError
from npudbg.settings.policies import POLICIES
from npudbg.text import suggestion
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Task


def _help(_: Debugger, rest: str) -> Reply:
    chosen = {name: command for name, command in COMMANDS.items() if rest in ("", name)} or COMMANDS
    text = "\n".join(f"{command.usage}\n    {command.meaning}" for command in chosen.values())
    return Reply({"commands": list(chosen)}, text)


COMMANDS = moving.COMMANDS | inside.COMMANDS | breaking.COMMANDS | asking.COMMANDS | values.COMMANDS
COMMANDS["help"] = Command(_help, "help [COMMAND]", "List the commands.")
_NAMES = {name: name for name in COMMANDS} | {c.alias: name for name, c in COMMANDS.items() if c.alias}


def execute(debugger: Debugger, line: str) -> Reply:
    word, _, rest = " ".join(line.split(None, 1)).partition(" ")
    if word not in _NAMES:
        raise NpudbgError(f"Unknown command {word!r}.{suggestion(word, COMMANDS)} `help` lists the commands.")
    command = COMMANDS[_NAMES[word]]
    try:
        return command.run(debugger, rest.strip())
    except Usage:
        raise NpudbgError(f"Usage: {command.usage}") from None


def _arguments(trace: Trace, task: Task | None, name: str | None) -> list[str]:
    if name in ("print", "origin", "watch", "save"):
        return [row.name for row in trace.launch(task.launch_id).operands] if task else []
    if name == "break":
        types = trace.all(str, "SELECT DISTINCT op_type FROM _plan WHERE op_type NOT NULL LIMIT 500")
        files = [f"{file.rpartition('/')[2]}:" for file in trace.all(str, "SELECT file FROM _source")]
        return ["error", "nonfinite", "oom", "op ", "stream ", *(f"op {name}" for name in types), *files]
    return {
        "info": [*asking.TOPICS, *inside.TOPICS],
        "help": list(COMMANDS),
        "goto": ["start", "end", "time "],
        "what-if": ["all", *POLICIES],
    }.get(name or "", [])


def completions(trace: Trace, task: Task | None, line: str) -> list[str]:
    """Longer lines that begin with this one."""
    word, space, _ = line.partition(" ")
    options = [f"{word} {rest}" for rest in _arguments(trace, task, _NAMES.get(word))] if space else list(COMMANDS)
    return [option for option in options if option.lower().startswith(line.lower()) and len(option) > len(line)]
