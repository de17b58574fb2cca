"""Cuts source into tokens by Python's rules, and reports characters that do not belong in code."""

from __future__ import annotations

import keyword
import re
import unicodedata
from dataclasses import dataclass

from .. import syntax
from ..errors import CompileError, Diagnostic
from ..span import Source, Span

MOST_ERRORS = 50

_TOKEN = re.compile(
    r"""
      (?P<blank>[ \t\f]+|\#[^\n]*|\\[ \t]*\n)
    | (?P<NEWLINE>\n)
    | (?P<STRING>[rRfFbBuU]{0,2}(?:
          \"\"\"[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*\"\"\"
        | '''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''
        | "(?!"")[^"\\\n]*(?:\\.[^"\\\n]*)*" | '(?!'')[^'\\\n]*(?:\\.[^'\\\n]*)*'))
    | (?P<NUMBER>0[xX]\w*|(?:[0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)(?:[eE][-+]?[0-9]+)?\w*)
    | (?P<symbol>is[ \t]+not\b|\.\.\.|->|(?:\*\*|//|<<|>>|[-+*/%@&|^<>=])=?|!=|[~()\[\],:;.])
    | (?P<NAME>[^\x00-/:-@\[-^`{-\x7f]+)  # letters, digits, `_` and all that is not ASCII
    | (?P<open_string>\"\"\".*|'''.*|["'][^\n]*)
    | (?P<other>.)
    """,
    re.VERBOSE | re.DOTALL,
)
_DECLARING = ("kernel", "struct", "const", "uniform")
_CLOSERS = {"(": ")", "[": "]"}
_LOOKALIKES = {
    **dict.fromkeys("\xa0\u202f", ("a non-breaking space", "replace it with a plain space")),
    **dict.fromkeys("“”„", ("a curly quote", 'replace it with a straight quote, "')),
    **dict.fromkeys("‘’", ("a curly quote", "replace it with a straight quote, '")),
    **dict.fromkeys("−–—", ("a typographic dash", "replace it with a minus sign, -")),
    **dict.fromkeys("{}", ("a brace", "blocks start with `:` and are indented")),
    "?": ("a question mark", "write `a if condition else b`"),
    "!": ("the character `!`", "write `not`"),
}


@dataclass(slots=True)
class Token:
    """`kind` is NAME, NUMBER, STRING, NEWLINE, INDENT, DEDENT, or a keyword or symbol itself."""

    kind: str
    text: str
    span: Span
    type: str = ""  # the parser's name for `kind`


class _Lexer:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.tokens: list[Token] = []
        self.errors: list[Diagnostic] = []
        self.brackets: list[Token] = []
        # As in Python, each indentation is measured twice: with a tab as 8 columns, and as 1. It is
        # ambiguous unless both measures put the lines in the same blocks.
        self.indents = [(0, 0)]

    def error(self, span: Span, message: str, help: str | None = None, fatal: bool = False) -> None:
        self.errors.append(Diagnostic(span, message, help))
        if fatal or len(self.errors) >= MOST_ERRORS:
            raise CompileError(self.errors)

    def run(self, start: int, stop: int) -> list[Token]:
        line, line_start, fresh = 1 + self.source.text.count("\n", 0, start), start, True
        for match in _TOKEN.finditer(self.source.text, start, stop):
            kind, text = match.lastgroup or "", match.group()
            first_line, column = line, match.start() - line_start + 1
            if "\n" in text:
                line += text.count("\n")
                line_start = match.start() + text.rindex("\n") + 1
            if kind == "blank" or (kind == "NEWLINE" and (fresh or self.brackets)):
                continue
            if kind == "NEWLINE":
                span = Span(self.source, first_line, column, first_line, column + 1)
            else:
                span = Span(self.source, first_line, column, line, match.end() - line_start + 1)
            if fresh and not text[0].isspace():
                self.indent(span)
            fresh = kind == "NEWLINE"
            self.add(kind, text, span)
        if self.brackets:
            self.error(self.brackets[0].span, f"this `{self.brackets[0].text}` is never closed")
        if self.errors:
            raise CompileError(self.errors)
        if not fresh:
            self.tokens.append(Token("NEWLINE", "", self.tokens[-1].span))
        for _ in self.indents[1:]:
            self.tokens.append(Token("DEDENT", "", self.tokens[-1].span))
        return self.tokens

    def indent(self, span: Span) -> None:
        """Adds the INDENT or DEDENT tokens for a line whose first token is at `span`."""
        blanks = span.text[: span.column - 1].rpartition("\f")[2]
        wide, narrow = len(blanks.expandtabs(8)), len(blanks)
        where = Span(self.source, span.line, 1, span.line, max(span.column, 2))
        if wide > self.indents[-1][0]:
            agree = narrow > self.indents[-1][1]
            self.indents.append((wide, narrow))
            self.tokens.append(Token("INDENT", "", span))
            if len(self.indents) > syntax.DEEPEST + 1:
                self.error(span, syntax.TOO_DEEP, fatal=True)
        else:
            while len(self.indents) > 1 and wide <= self.indents[-2][0]:
                self.indents.pop()
                self.tokens.append(Token("DEDENT", "", span))
            agree = (wide, narrow) == self.indents[-1]
            if wide != self.indents[-1][0] and "\t" not in self.source.text:
                self.error(where, "this indentation matches no enclosing block")
                return
        if not agree:
            message = "ambiguous indentation: it matches no block, or mixes tabs and spaces"
            self.error(where, message, "indent with only spaces or only tabs")

    def add(self, kind: str, text: str, span: Span) -> None:
        if kind == "open_string":
            self.error(span, "this string is never closed")
        elif kind == "other" or (kind == "NAME" and not text.isidentifier()):
            self.stray(text, span)
        elif kind == "symbol":
            self.tokens.append(Token(" ".join(text.split()), text, span))
            self.bracket(self.tokens[-1])
        elif kind == "NAME" and keyword.iskeyword(text):
            self.tokens.append(Token(text, text, span))
        elif kind == "NAME":
            self.soft_keyword()
            self.tokens.append(Token(kind, unicodedata.normalize("NFKC", text), span))
        else:
            self.tokens.append(Token(kind, text, span))

    def soft_keyword(self) -> None:
        """Makes the last token a keyword, if it is one here. Call this before adding a name.

        Words such as `kernel` and `mut` are also allowed as names. No expression has two names in a
        row, so such a word is a keyword only if a name follows it.
        """
        if self.tokens and self.tokens[-1].kind == "NAME":
            word = self.tokens[-1]
            before = self.tokens[-2].kind if len(self.tokens) > 1 else "NEWLINE"
            starts_line = before in ("NEWLINE", "INDENT", "DEDENT")
            if (word.text in _DECLARING and starts_line) or (word.text == "mut" and before == ":"):
                word.kind = word.text

    def bracket(self, token: Token) -> None:
        if token.kind in _CLOSERS:
            self.brackets.append(token)
            if len(self.brackets) > syntax.DEEPEST:
                self.error(token.span, syntax.TOO_DEEP, fatal=True)
        elif token.kind in (")", "]"):
            if not self.brackets:
                self.error(token.span, f"this `{token.kind}` closes nothing")
            elif _CLOSERS[(opener := self.brackets.pop()).kind] != token.kind:
                where = f"the `{opener.kind}` on line {opener.span.line}"
                self.error(token.span, f"this `{token.kind}` does not match {where}")

    def stray(self, text: str, span: Span) -> None:
        """Reports the first character of `text` that cannot be in a name, at most once a line."""
        at = next(k for k, c in enumerate(text) if not (("a" if k else "") + c).isidentifier())
        character, column = text[at], span.column + at
        title = unicodedata.name(character, "").lower()
        what, help = _LOOKALIKES.get(character, (f"the character {title}".strip(), None))
        if not self.errors or self.errors[-1].span.line != span.line:
            where = Span(self.source, span.line, column, span.line, column + 1)
            self.error(where, f"{what} (U+{ord(character):04X}) is not allowed in code", help)


def tokenize(source: Source, part: tuple[int, int] | None = None) -> list[Token]:
    """The tokens of the source, or of the whole lines between the two offsets in `part`."""
    return _Lexer(source).run(*(part or (0, len(source.text))))
