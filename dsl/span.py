"""Source text and positions in it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Source:
    """A decoded file whose lines end in a line feed. `name` is its name in messages.

    `path` tells profilers where the file is. It is absolute, with forward slashes, or else empty.
    """

    name: str
    text: str = field(repr=False)
    path: str = field(default="", repr=False, compare=False)

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of source. Lines and columns count from 1, and `end_column` is exclusive."""

    source: Source
    line: int
    column: int
    end_line: int
    end_column: int

    @property
    def text(self) -> str:
        """The whole of the span's first line."""
        lines = self.source.lines
        return lines[self.line - 1] if 0 < self.line <= len(lines) else ""

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}"
