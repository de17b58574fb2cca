"""From source to syntax. This is the only module that uses Lark."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import syntax
from ..errors import CompileError, Diagnostic
from ..span import Source
from .lexer import MOST_ERRORS, Token, tokenize
from .treebuilder import TreeBuilder, between

if TYPE_CHECKING:
    from lark import Lark

_GRAMMAR = Path(__file__).with_name("grammar.lark")
# The lexer limits nesting by counting brackets, but these rules can nest with no open bracket. Each
# maps to the position of its child that nests.
_NESTING = {"unary": -1, "exponent": -1, "conditional": -1}
_NESTING |= {"call": 0, "subscript": 0, "attribute": 0}
_DECLARING = ("def", "kernel", "struct", "const", "uniform", "from")
_WORDS = {
    "NEWLINE": "the end of the line",
    "DEDENT": "the end of the block",
    "INDENT": "indentation",
}
# Advice for habits from other languages. A key is the unexpected token, or the last two tokens.
_HABITS = {
    "class": "write `struct`",
    "lambda": "declare a `def`, and pass it to a `const` parameter",
    "& &": "write `and`",
    "| |": "write `or`",
    "import *": "list the names to import",
}

_lock = threading.Lock()
_parser: Lark | None = None


def _load_tables(cache_dir: Path | None) -> Lark:
    """Builds the LALR tables, or reads them from the cache. A damaged entry is rebuilt."""
    import lark

    grammar = _GRAMMAR.read_text(encoding="utf-8")
    key = hashlib.sha256(f"{lark.__version__}\n{grammar}".encode()).hexdigest()[:32]
    path = cache_dir / f"grammar-{key}.lalr" if cache_dir else None
    if path:
        with contextlib.suppress(OSError):
            data = path.read_bytes()
            if hashlib.sha256(data[32:]).digest() == data[:32]:
                return lark.Lark.load(io.BytesIO(data[32:]))
    parser = lark.Lark(
        grammar, parser="lalr", lexer="basic", start="declaration", keep_all_tokens=True
    )
    if path:
        saved = io.BytesIO()
        parser.save(saved)
        draft = path.with_suffix(f".{os.getpid()}.tmp")
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(saved.getvalue()).digest() + saved.getvalue())
            draft.replace(path)
    return parser


def _declarations(tokens: list[Token]) -> Iterator[list[Token]]:
    """Splits the tokens into top-level declarations. A decorator stays with its `def`."""
    start = depth = line = 0
    for k, token in enumerate(tokens):
        depth += (token.kind == "INDENT") - (token.kind == "DEDENT")
        if token.kind in ("NEWLINE", "DEDENT"):
            following = tokens[k + 1].kind if k + 1 < len(tokens) else None
            goes_on = following == "INDENT" or (following and tokens[line].kind == "@")
            line = k + 1
            if depth == 0 and not goes_on:
                yield tokens[start : k + 1]
                start = k + 1


def _unexpected(tokens: list[Token], at: int, expected: set[str]) -> Diagnostic:
    """The error for `tokens[at]`, where the parser wanted one of the kinds in `expected`."""
    token = tokens[min(at, len(tokens) - 1)]
    found = _WORDS.get(token.kind, f"`{token.text[:30]}`")
    help = None
    if token.kind == "import":
        message, help = "a whole module cannot be imported", "write `from module import name`"
    elif not token.type:
        message = f"{found} is not part of gk"
    elif token.kind == "INDENT":
        message = "unexpected indentation"
    elif at == 0:
        message = f"expected a declaration, but found {found}"
        help = "a file holds `kernel`, `def`, `struct`, `const`, `uniform` and `from ... import`"
    elif expected == {"INDENT"} or at == len(tokens):
        message = "expected an indented block" if "INDENT" in expected else "expected a `def`"
    elif token.kind in _DECLARING:
        message = f"`{token.text}` belongs at the top level of a file, with no indentation"
    elif token.kind == "NEWLINE" and ":" in expected and "NEWLINE" not in expected:
        message = "expected `:` at the end of this line"
    elif {"NAME", "NUMBER"} <= expected and "pass" not in expected:
        message = f"expected an expression, but found {found}"
    elif len(expected) <= 4:
        words = {**_WORDS, "NAME": "a name"}
        wanted = " or ".join(sorted(words.get(kind, f"`{kind}`") for kind in expected))
        message = f"expected {wanted}, but found {found}"
    else:
        message = f"invalid syntax: did not expect {found} here"
        help = "compare with `==`" if token.kind == "=" and ":" in expected else None
    return Diagnostic(token.span, message, _habit(tokens, at) or help)


def _habit(tokens: list[Token], at: int) -> str | None:
    """Advice for a syntax error that would have been valid Python or C, if this is one."""
    before, this, after = (
        tokens[k].text if 0 <= k < len(tokens) else "" for k in (at - 1, at, at + 1)
    )
    if at == 0 and after == "=":
        return f"write `const {this} = ...`, or `uniform` for a value that Python sets"
    if before == "mut" and after == ":":
        return f"`mut` goes before the type, as in `{this}: mut f32[n]`"
    if this == "for" and at and tokens[at - 1].kind not in ("NEWLINE", "INDENT", "DEDENT", ":"):
        return "there are no comprehensions: write a loop, or an expression on whole arrays"
    if before in ("+", "-") and at > 1 and tokens[at - 2].text == before:
        return f"write `x {before}= 1`"
    return _HABITS.get(this) or _HABITS.get(f"{before} {this}")


def _tree(parser: Lark, tokens: list[Token], kinds: dict[str, str]) -> Any:
    from lark import UnexpectedToken

    state: Any = parser.parse_interactive("")
    at = 0
    try:
        for token in tokens:
            state.feed_token(token)
            at += 1
        return state.feed_eof()
    except UnexpectedToken:
        # The parser may have reduced rules before it failed. So a new one, which stops before the
        # bad token, says which tokens were expected.
        state = parser.parse_interactive("")
        for token in tokens[:at]:
            state.feed_token(token)
        expected = {kinds.get(name, name) for name in state.accepts()}
        raise CompileError([_unexpected(tokens, at, expected)]) from None


def _build(root: Any) -> Any:
    """Turns Lark's tree into syntax nodes, leaves first. A loop, so that depth cannot overflow."""
    builder = TreeBuilder()
    order, stack = [], [root]
    while stack:
        order.append(item := stack.pop())
        stack += getattr(item, "children", ())
    done: list[tuple[Any, Any, int]] = []  # each value, with its span and its depth
    for item in reversed(order):
        if item is None or isinstance(item, Token):
            done.append((item, item and item.span, 0))
            continue
        count = len(item.children)
        values, spans, depths = zip(*done[-count:], strict=True)
        present = [span for span in spans if span]
        span, depth = between(present[0], present[-1]), max(depths)
        if item.data in _NESTING:
            depth = max(depth, depths[_NESTING[item.data]] + 1)
        if depth > syntax.DEEPEST:
            raise CompileError([Diagnostic(span, syntax.TOO_DEEP)])
        done[-count:] = [(getattr(builder, item.data)(span, list(values)), span, depth)]
    return done[0][0]


def parse(
    source: Source, cache_dir: Path | None = None, part: tuple[int, int] | None = None
) -> syntax.File:
    """Parses the whole source, or the declarations between the two offsets in `part`."""
    global _parser
    tokens = tokenize(source, part)
    with _lock:
        parser = _parser = _parser or _load_tables(cache_dir)
    types = {terminal.pattern.value: terminal.name for terminal in parser.terminals}
    types |= {kind: kind for kind in ("NAME", "NUMBER", "STRING", *_WORDS)}
    kinds = {name: kind for kind, name in types.items()}
    for token in tokens:
        token.type = types.get(token.kind, "")

    doc = None
    declarations: list[syntax.Declaration] = []
    errors: list[Diagnostic] = []
    for position, piece in enumerate(_declarations(tokens)):
        try:
            result = _build(_tree(parser, piece, kinds))
        except CompileError as error:
            errors += error.diagnostics
            if len(errors) >= MOST_ERRORS:
                break
        else:
            if not isinstance(result, str):
                declarations += result
            elif position == 0:
                doc = result
    if errors:
        raise CompileError(errors)
    return syntax.File(doc, tuple(declarations))
