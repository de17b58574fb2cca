"""The Pygments lexer for `.gk` files, and colours for generated code on a terminal."""

from __future__ import annotations

import keyword

import pygments
from pygments.formatters import TerminalFormatter
from pygments.lexer import RegexLexer, bygroups, include, words
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

_NAME = r"[^\W\d]\w*"
_CONSTANTS = ("True", "False", "None")
_LOGIC = ("and", "or", "not", "in", "is")


class GkLexer(RegexLexer):
    """For the gk kernel language."""

    name = "gk"
    aliases = ["gk"]  # noqa: RUF012
    filenames = ["*.gk"]  # noqa: RUF012
    mimetypes = ["text/x-gk"]  # noqa: RUF012

    tokens = {  # noqa: RUF012
        "root": [
            # gk's own words are keywords only where a declaration expects them.
            (rf"^(kernel|def)([ \t]+)({_NAME})", bygroups(Keyword, Whitespace, Name.Function)),
            (rf"^(struct)([ \t]+)({_NAME})", bygroups(Keyword, Whitespace, Name.Class)),
            (rf"^(const|uniform)([ \t]+)({_NAME})", bygroups(Keyword, Whitespace, Name.Constant)),
            (r"^(from)([ \t]+)([\w.]+)", bygroups(Keyword.Namespace, Whitespace, Name.Namespace)),
            (rf"^@{_NAME}", Name.Decorator),
            (
                r"(:)([ \t]*)(mut(?=[ \t]+[^\W\d])|const(?=[ \t]*[,)=]))",
                bygroups(Punctuation, Whitespace, Keyword),
            ),
            (r"\n|[^\S\n]+|\\\n", Whitespace),
            (r"#.*", Comment.Single),
            include("literals"),
            (rf"(\.)({_NAME})", bygroups(Operator, Name)),
            (words(_CONSTANTS, suffix=r"\b"), Keyword.Constant),
            (words(_LOGIC, suffix=r"\b"), Operator.Word),
            (words(keyword.kwlist, suffix=r"\b"), Keyword),
            (r"(bool|int|real|[iu](8|16|32|64)|f(16|32|64)|c(64|128))\b", Keyword.Type),
            (r"(parallel|range|reduce|scan|print)(?=\()|(inf|nan|pi)\b", Name.Builtin),
            (_NAME, Name),
            (r"\.\.\.|->|!=|[-+*/%@&|^~<>=.]", Operator),
            (r"[()\[\],:;]", Punctuation),
        ],
        "literals": [
            (r'(?s)[rR]?"""(\\.|[^\\])*?"""', String.Doc),
            (r"(?s)[rR]?'''(\\.|[^\\])*?'''", String.Doc),
            (r'[rRfF]?"(\\.|[^"\\\n])*"', String.Double),
            (r"[rRfF]?'(\\.|[^'\\\n])*'", String.Single),
            (r"0[xX][\da-fA-F_]+|0[bB][01_]+|0[oO][0-7_]+", Number.Integer),
            (r"\d[\d_]*(?![\d_.eEjJ])", Number.Integer),
            (r"(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?[jJ]?", Number.Float),
        ],
    }


def highlight(text: str, target: str) -> str:
    """Colours the output of `gk dump` for a terminal."""
    language = "cuda" if target == "cuda" else "c"
    lexer = GkLexer() if target == "ir" else get_lexer_by_name(language)
    return pygments.highlight(text, lexer, TerminalFormatter())
