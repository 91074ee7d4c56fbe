"""Turns preprocessed Ascend C into C++. Only the entries and the launches need it, and every line keeps its number.

An entry's body becomes a lambda, which `npudbg::enter` runs in a kernel and only stashes on the host. A launch becomes
a plain call, so that C++ itself converts the arguments, followed by `npudbg::fire` with the configuration.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_SKIPPED = (
    r"""R"(?P<tag>[^(\s"]{0,16})\((?s:.*?)\)(?P=tag)"|"(?:[^"\\\n]|\\.)*"|(?<![0-9a-fA-F])'(?:[^'\\\n]|\\.)+'|^\#.*"""
)
_TOKEN = re.compile(rf"{_SKIPPED}|\w+|::|\.\.\.|->|\S", re.M)
_INTEREST = re.compile(
    rf"{_SKIPPED}|(?P<found><<<|\b__npudbg_global__\b|\bconstexpr(?=\s*\([^;{{]*npudbg_core_type))", re.M
)
_LAUNCH_END = re.compile(">>>(?!>)")
_MARK = re.compile(r'^# (\d+) ("(?:[^"\\]|\\.)*")(.*)$', re.M)
_WORDS = re.compile(r"\b__npudbg_(?:global|cores_([a-z]+)(\d*))__\b")
_CUBE_CALLS = re.compile(r"\b(Mmad|Fixpipe|LoadData)\b")
_OWN_HEADER = re.compile(r"/include/(ascendc/|kernel_operator\.h)")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_QUALIFIERS = {"const", "volatile", "struct", "class", "enum", "typename", "__restrict", "__restrict__"}
_TYPE_WORDS = {"int", "long", "short", "char", "unsigned", "signed", "float", "double", "bool", "void"}
_MIXES = {"12": "MIX_1_2", "11": "MIX_1_1", "10": "CUBE", "01": "VECTOR"}


class Parameter(NamedTuple):
    name: str
    type_text: str
    is_pack: bool


class Entry(NamedTuple):
    """A kernel that is no template, which hosts can also launch by its name."""

    name: str
    parameters: list[tuple[str, str]]
    """The type that a host passes for each parameter, and its name."""

    @property
    def launcher(self) -> str:
        listed = "".join(f", {type_text} {name}" for type_text, name in self.parameters)
        return f'extern "C" uint32_t aclrtlaunch_{self.name}(uint32_t npudbg_blocks, void *npudbg_stream{listed})'


class _Rewriter:
    def __init__(self, text: str) -> None:
        self._text = text
        self._edits: list[tuple[int, int, str]] = []
        self._trailers: dict[str, list[tuple[int, Entry, str]]] = {}
        marks = list(_MARK.finditer(text))
        ends = [mark.start() for mark in marks[1:]] + [len(text)]
        parts = [(mark.end(), end) for mark, end in zip(marks, ends, strict=True) if not _OWN_HEADER.search(mark[2])]
        self._may_use_cube = any(_CUBE_CALLS.search(text, start, stop) for start, stop in parts)

    def _tokens(self, start: int) -> Iterator[re.Match[str]]:
        return (token for token in _TOKEN.finditer(self._text, start) if not token[0].startswith("#"))

    def _closer(self, opener: re.Match[str]) -> re.Match[str] | None:
        depth = 0
        for token in self._tokens(opener.start()):
            depth += (token[0] == opener[0]) - (token[0] == _CLOSERS[opener[0]])
            if depth == 0:
                return token
        return None

    def _mark_for(self, position: int) -> str:
        """Return the lines that make what follows them count as being at this position's line."""
        start = position
        while (start := self._text.rfind("\n# ", 0, start)) >= 0:
            if mark := _MARK.match(self._text, start + 1):
                line = int(mark[1]) + self._text.count("\n", mark.end() + 1, position)
                return f"\n# {line} {mark[2]}\n"
        return ""

    def _launch(self, start: int) -> None:
        depth = 0
        for token in self._tokens(start + 3):
            if depth == 0 and _LAUNCH_END.match(self._text, token.start()):
                opener = next(self._tokens(token.start() + 3), None)
                closer = self._closer(opener) if opener and opener[0] == "(" else None
                if closer:
                    inner = self._text[start + 3 : token.start()]
                    fire = f", ::npudbg::fire({' '.join(_MARK.sub('', inner).split(chr(10)))})"
                    self._edits.append(
                        (start, token.start() + 3, self._mark_for(token.start()) if "\n" in inner else "")
                    )
                    self._edits.append(
                        (closer.end(), closer.end(), self._mark_for(start) + fire + self._mark_for(closer.start()))
                    )
                return
            depth += (token[0] in _CLOSERS) - (token[0] in _CLOSERS.values())
            if depth < 0 or token[0] == ";":  # As in `operator<<<T>`, or a mistake that the compiler will name.
                return

    def _parameters(self, opener: re.Match[str], closer: re.Match[str]) -> list[Parameter]:
        """Return a definition's parameters. One that has no name gets one."""
        groups: list[list[re.Match[str]]] = [[]]
        depth = 0
        for token in self._tokens(opener.end()):
            if token.start() >= closer.start():
                break
            depth += (token[0] in "([{<") - (token[0] in ")]}>")
            if depth == 0 and token[0] == ",":
                groups.append([])
            else:
                groups[-1].append(token)
        found: list[Parameter] = []
        for group in groups:
            words = [token[0] for token in group]
            words = words[: min((words.index(end) for end in "=[" if end in words), default=len(words))]
            if words in ([], ["void"]):
                continue
            *before, last = words
            has_type = any(word not in _QUALIFIERS for word in before) and before[-1] != "::"
            if not (has_type and last.isidentifier() and last not in _TYPE_WORDS | _QUALIFIERS):
                before, last = words, f"npudbg_unnamed{len(found)}"
                end = group[len(words) - 1].end()
                self._edits.append((end, end, f" {last}"))
            is_array = len(group) > len(words) and group[len(words)][0] == "["
            found.append(Parameter(last, " ".join(before) + (" *" if is_array else ""), "..." in before))
        return found

    def _host_type(self, parameter: Parameter) -> tuple[str, str]:
        """Return the type that a host passes for a parameter, and the expression that gives the kernel's value."""
        own = f"std::decay_t<{parameter.type_text}>"
        if "*" in parameter.type_text:
            return "const void *", f"({own}){parameter.name}"
        *_, last = "", *re.findall(r"\w+", parameter.type_text.replace("const", ""))
        is_struct = re.search(rf"(?<!enum )\b(struct|class)\s+{last}\b[^;]*{{|}}\s*{last}\s*;", self._text)
        if is_struct and not last.endswith("_t") and last != "half":
            return "const void *", f"*({own} *){parameter.name}"
        return parameter.type_text, parameter.name

    def _entry(self, start: int) -> None:
        """Rewrite a kernel's definition. A mere declaration stays as it is."""
        tokens = self._tokens(start)
        name = previous = ""
        depth = 0
        for token in tokens:
            if token[0] in ";{":
                return
            if token[0] == "(" and depth == 0 and not previous.startswith("__"):
                break
            depth += (token[0] in "(<") - (token[0] in ")>")
            previous = token[0]
            name = previous if depth == 0 and previous.isidentifier() else name
        else:
            return
        closer = self._closer(token)
        body = next((one for one in self._tokens(closer.end()) if one[0] in ";{"), None) if closer else None
        end = self._closer(body) if body and body[0] == "{" else None
        if closer is None or body is None or end is None:
            return
        head = self._text[max(self._text.rfind(mark, 0, start) for mark in ";}{") + 1 : token.start()]
        cores = "UNNAMED"
        for kind, ratio in _WORDS.findall(head):
            cores = _MIXES.get(ratio, "MIX_1_2") if kind == "mix" else kind.upper() or cores
        parameters = self._parameters(token, closer)
        dots = ["..." if one.is_pack else "" for one in parameters]
        declared = ", ".join(
            f"decltype({one.name}){pack} {one.name}" for one, pack in zip(parameters, dots, strict=True)
        )
        given = "".join(f", {one.name}{pack}" for one, pack in zip(parameters, dots, strict=True))
        names = " ".join(one.name for one in parameters)
        facts = (
            f'"{name}", "{names}", __builtin_FILE(), __builtin_LINE(), NPUDBG_CORES_{cores}, {int(self._may_use_cube)}'
        )
        opening = (
            f" static npudbg_kernel npudbg_facts{{{facts}}}; ::npudbg::enter(npudbg_facts, +[]({declared}) -> void {{"
        )
        self._edits.append((body.end(), body.end(), opening))
        self._edits.append((end.start(), end.start(), f"}}{given}); "))
        if not re.search(r"\b(template|static)\b", _MARK.sub("", head)):
            passed = [self._host_type(one) for one in parameters]
            entry = Entry(name, [(type_text, one.name) for (type_text, _), one in zip(passed, parameters, strict=True)])
            exported = '__attribute__((weak, visibility("default")))'
            trailer = (
                f" {entry.launcher.replace('uint32_t', exported + ' uint32_t', 1)} {{"
                f" {name}({', '.join(value for _, value in passed)});"
                " return npudbg_fire(npudbg_blocks, npudbg_stream); }"
                f' extern "C" {exported} const npudbg_kernel *npudbg_describe_{name}(void (**npudbg_body)()) {{'
                f" return ::npudbg::describe({name}, npudbg_body); }}"
            )
            self._trailers.setdefault(name, []).append((end.end(), entry, trailer))

    def run(self) -> tuple[str, list[Entry]]:
        for match in _INTEREST.finditer(self._text):
            if match["found"] == "<<<":
                self._launch(match.start())
            elif match["found"] == "constexpr":  # Which core this is is known only while the kernel runs.
                self._edits.append((*match.span(), ""))
            elif match["found"]:
                self._entry(match.start())
        # A name that several kernels share cannot stand for one of them.
        unique = [found[0] for found in self._trailers.values() if len(found) == 1]
        self._edits += [(position, position, trailer) for position, _, trailer in unique]
        pieces = []
        done = 0
        for start, stop, text in sorted(self._edits, key=lambda edit: edit[0]):
            pieces += [self._text[done:start], text]
            done = stop
        text = _WORDS.sub("", "".join(pieces) + self._text[done:])
        return text, [entry for _, entry, _ in unique]


def rewrite(text: str) -> tuple[str, list[Entry]]:
    """Return the C++ for a preprocessed file, and the kernels in it that can be launched by name."""
    return _Rewriter(text).run()
