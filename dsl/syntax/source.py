"""Reads a program's text: UTF-8, UTF-16 or Windows-1252, with any line ends."""

from __future__ import annotations

import codecs
import json
from pathlib import Path

from ..errors import CompileError, Diagnostic
from ..span import Source, Span

MOST_BYTES = 4 * 1024 * 1024


def _refusal(name: str, message: str) -> CompileError:
    return CompileError([Diagnostic(Span(Source(name, "\n"), 1, 1, 1, 1), message)])


def _check_size(name: str, size: int) -> None:
    if size > MOST_BYTES:
        raise _refusal(name, "the source is larger than the limit of 4 MB")


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """A codec's error handler: where a line stops being UTF-8, the rest of it is Windows-1252.

    The choice is made for each line, since two editors may have written parts of one file.
    """
    if not (isinstance(error, UnicodeDecodeError) and error.encoding == "utf-8"):
        raise error
    end = error.object.find(b"\n", error.start) + 1 or len(error.object)
    return error.object[error.start : end].decode("cp1252", errors="replace"), end


codecs.register_error("gk.windows-1252", _as_windows_1252)


def read(path: Path, name: str) -> Source:
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    _check_size(name, len(data))
    try:
        # `json` has the standard library's test for UTF-8 and UTF-16, with or without a mark.
        text = data.decode(json.detect_encoding(data), errors="gk.windows-1252")
    except UnicodeDecodeError as error:
        raise _refusal(name, f"the file starts as UTF-16 but is not: {error.reason}") from None
    return _normalised(text, name, path.absolute().as_posix())


def from_text(text: str, name: str, path: str = "") -> Source:
    _check_size(name, len(text.encode(errors="replace")))
    return _normalised(text, name, path)


def _normalised(text: str, name: str, path: str) -> Source:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return Source(name, text if text.endswith("\n") else text + "\n", path)
