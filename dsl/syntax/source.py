"""Reading a program's text, whatever editor saved it."""

from __future__ import annotations

import codecs
from pathlib import Path

from ..errors import CompileError, Diagnostic
from ..span import Source, Span

MOST_BYTES = 4 * 1024 * 1024


def _refusal(name: str, message: str) -> CompileError:
    return CompileError([Diagnostic(Span(Source(name, "\n"), 1, 1, 1, 1), message)])


def _check_size(name: str, size: int) -> None:
    if size > MOST_BYTES:
        raise _refusal(name, "the source is larger than the limit of 4 MB")


def _decode_line(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace")


def read(path: Path, name: str) -> Source:
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    _check_size(name, len(data))
    where = path.absolute().as_posix()
    if not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        lines = data.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
        return _normalised("".join(map(_decode_line, lines)), name, where)
    try:
        return _normalised(data.decode("utf-16"), name, where)
    except UnicodeDecodeError as error:
        raise _refusal(name, f"the file starts as UTF-16 but is not: {error.reason}") from None


def from_text(text: str, name: str, path: str = "") -> Source:
    _check_size(name, len(text.encode(errors="replace")))
    return _normalised(text, name, path)


def _normalised(text: str, name: str, path: str) -> Source:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return Source(name, text if text.endswith("\n") else text + "\n", path)
