"""Parsing a file that is being typed, by replacing or blanking the lines that do not parse.

For example, `total = x[i +` becomes `total = gk_unknown_`, so later lines still know `total`. No
line is added or removed, so positions in the repaired text are those in the editor.
"""

from __future__ import annotations

import re
from pathlib import Path

from ...dsl import syntax
from ...dsl.errors import CompileError, Diagnostic
from ...dsl.span import Source
from ...dsl.syntax import parser

# No file defines it, so whatever is made from it has no type rather than a wrong one.
UNKNOWN = "gk_unknown_"
_MOST_ROUNDS = 12
_TARGETS = r"\w+(?:\s*,\s*\w+)*"
_DECLARATION = re.compile(r"@|(def|kernel|struct|const|uniform|from)\b")


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _is_code(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("#")


def has_block(lines: list[str], row: int) -> bool:
    """Whether the next line of code is indented further."""
    following = next(filter(_is_code, lines[row + 1 :]), "")
    return len(indent_of(following)) > len(indent_of(lines[row]))


def stand_in(lines: list[str], row: int, value: str = UNKNOWN) -> str:
    """A valid replacement for line `row`: it binds the same names, and evaluates `value`.

    If the line opens a block, so does its replacement.
    """
    indent, text = indent_of(lines[row]), lines[row].strip()
    block = ":" if has_block(lines, row) else ": pass"
    if loop := re.match(rf"for\s+({_TARGETS})\s+in\b", text):
        return f"{indent}for {loop[1]} in parallel({value}){block}"
    if word := re.match(r"(if|elif|else|while|for)\b", text):
        return f"{indent}{'elif' if word[1].startswith('el') else 'if'} {value}{block}"
    assigned = re.match(rf"({_TARGETS})\s*(:[^=]*)?=(?!=)", text)
    return f"{indent}{assigned[1]} = {value}" if assigned else indent + value


def _drop_declaration(lines: list[str], row: int) -> None:
    starts = [k for k, line in enumerate(lines) if _DECLARATION.match(line)]
    first = max((k for k in starts if k <= row), default=0)
    stop = next((k for k in starts if k > row), len(lines))
    lines[first:stop] = [""] * (stop - first)


def _mend(lines: list[str], error: Diagnostic, tries: dict[int, int]) -> None:
    """Fixes one syntax error in place.

    If a line keeps failing, it is first replaced, then blanked, and then its whole declaration is.
    """
    row = min(error.span.line, len(lines)) - 1
    tries[row] = tries.get(row, 0) + 1
    if error.message == "expected an indented block" and tries[row] == 1:
        codes = {k: lines[k].partition("#")[0].rstrip() for k in range(row + 1)}
        empty = [k for k, code in codes.items() if code.endswith(":") and not has_block(lines, k)]
        if empty:
            lines[empty[-1]] = f"{codes[empty[-1]]} pass"
            del tries[row]
            return
    if indent_of(lines[row]) and tries[row] == 1:
        lines[row] = stand_in(lines, row)
    elif tries[row] <= 2 and not (_DECLARATION.match(lines[row]) and has_block(lines, row)):
        lines[row] = ""
    else:
        _drop_declaration(lines, row)


def repaired(source: Source, cache_dir: Path | None) -> tuple[Source, syntax.File]:
    """The source and its syntax tree. If the source does not parse, a repaired copy is used."""
    lines = list(source.lines)
    tries: dict[int, int] = {}
    for _ in range(_MOST_ROUNDS):
        try:
            return source, parser.parse(source, cache_dir)
        except CompileError as failure:
            for error in {d.span.line: d for d in failure.diagnostics}.values():
                _mend(lines, error, tries)
        source = Source(source.name, "\n".join(lines), source.path)
    return Source(source.name, "\n", source.path), syntax.File(None, ())
