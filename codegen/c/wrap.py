"""Breaks long lines of C, for people."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator

_WIDTH = 100
_SHORTEST = 20  # characters of code before a break
# The places to break at, with those that bind least first.
_BREAKS = (",", "?", ":", "||", "&&", "+", "-", "*", "/")
_PARTS = re.compile(r'"(?:\\.|[^"\\])*"|[(\[{]|[)\]}]|,(?= )|(?<= )(?:\|\||&&|[-+*/?:])(?= )')


def _breaks(line: str) -> Iterator[tuple[int, tuple[int, int]]]:
    """Each blank at which the line may break, with a cost: its depth, then its operator's rank."""
    depth = 0
    for found in _PARTS.finditer(line):
        part = found[0]
        depth += (part in "([{") - (part in ")]}")
        if part in _BREAKS:
            rank = _BREAKS.index("+" if part == "-" else "*" if part == "/" else part)
            yield (found.end() if part == "," else found.start() - 1), (depth, rank)


def _pieces(line: str) -> Iterator[str]:
    code = line.lstrip()
    indent = more = line[: len(line) - len(code)]
    breaks, start = list(_breaks(code)), 0
    while len(more) + len(code) - start > _WIDTH:
        room = max(_WIDTH - len(more), 2 * _SHORTEST)
        first, end = (bisect_left(breaks, (start + k,)) for k in (_SHORTEST, room + 1))
        if first == len(breaks):
            break
        fitting = [(cost, -at) for at, cost in breaks[first:end]]
        at = -min(fitting)[1] if fitting else breaks[first][0]
        yield more + code[start:at]
        start, more = at + 1, indent + "    "
    yield more + code[start:]


def wrapped(source: str) -> str:
    """The source with its long lines broken at blanks. Comments and directives are left alone."""
    lines: list[str] = []
    for line in source.split("\n"):
        plain = len(line) > _WIDTH and "//" not in line and not line.lstrip().startswith("#")
        lines += _pieces(line) if plain else [line]
    return "\n".join(lines)
