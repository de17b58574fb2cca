"""The exceptions that gk raises, and how an error in a program is shown."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .span import Span

_WIDEST_EXCERPT = 160


class Error(Exception):
    """The base of gk's own errors."""


@dataclass(frozen=True)
class Diagnostic:
    """One error in a program. `notes` say how the line was reached, such as through a call."""

    span: Span
    message: str
    help: str | None = None
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.span}:{self.span.column}: error: {self.message}", *excerpt(self.span)]
        lines += [f"   note: {note}" for note in self.notes]
        if self.help:
            lines.append(f"   help: {self.help}")
        return "\n".join(lines)


def excerpt(span: Span) -> list[str]:
    """The span's first line, and a line of carets under it."""
    text = span.text
    start = span.column - 1
    stop = span.end_column - 1 if span.end_line == span.line else len(text.rstrip())
    if len(text) > _WIDEST_EXCERPT:
        cut = max(0, start - _WIDEST_EXCERPT // 2)
        text = text[cut : cut + _WIDEST_EXCERPT]
        start, stop = start - cut, min(stop - cut, len(text))
    text = "".join(c if c.isprintable() or c in "\t\xa0" else "?" for c in text)
    start, stop = (len(text[:k].expandtabs(4)) + max(0, k - len(text)) for k in (start, stop))
    number = f"{span.line:5}"
    return [
        f"{number} | {text.expandtabs(4)}".rstrip(),
        f"{' ' * len(number)} | {' ' * start}{'^' * max(1, stop - start)}",
    ]


def located(span: Span | None, message: str) -> str:
    """A message of a running kernel, with its place and its line of source if those are known."""
    return "\n".join([f"{span}: {message}", *excerpt(span)]) if span else message


class CompileError(Error):
    """Errors in a program. `file`, `line` and `column` give the place of the first error."""

    def __init__(self, diagnostics: Sequence[Diagnostic]) -> None:
        super().__init__(tuple(diagnostics))
        self.diagnostics = tuple(diagnostics)
        first = self.diagnostics[0].span
        self.file, self.line, self.column = first.source.name, first.line, first.column

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


class BoundsError(Error, IndexError):
    """A kernel used an index outside its array."""


class KernelAssertionError(Error, AssertionError):
    """An `assert` in a kernel failed."""


class SanitizerError(Error):
    """The sanitizer found a race, or a read of memory never written."""


class DeviceError(Error):
    """A device is missing, is broken, or lacks something that a kernel needs."""


class OutOfMemoryError(Error, MemoryError):
    """A device could not give the memory asked for."""
