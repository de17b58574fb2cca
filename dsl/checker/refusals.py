"""How the checker reports an error in a program."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from ..errors import Diagnostic

MOST_ERRORS = 100


class Refusal(Exception):
    """Errors in the program. With no diagnostics, the cause has been reported already.

    If the fault lies in the arguments of a call from Python, `python` is the exception to raise in
    place of a CompileError.
    """

    def __init__(self, *diagnostics: Diagnostic, python: Exception | None = None) -> None:
        self.diagnostics, self.python = diagnostics, python


class TooBig(Exception):
    """The program is past a limit on its size, so checking stops at once."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        self.diagnostic = diagnostic


def suggestion(name: str, candidates: Iterable[str], closeness: float = 0.6) -> str | None:
    close = difflib.get_close_matches(name, sorted(candidates), n=1, cutoff=closeness)
    return f"did you mean `{close[0]}`?" if close else None
