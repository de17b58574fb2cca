"""The `%%gk` cell magic, which `%load_ext gk` installs."""

from __future__ import annotations

import ast
import inspect
import io
import tokenize
from pathlib import Path
from typing import Any

from ..dsl.errors import CompileError, Error
from ..dsl.signature import Options
from ..runtime import module
from ..runtime.cache.programs import CachedProgram

_USAGE = 'write `%%gk [MODULE] [OPTION=VALUE]...`, as in `%%gk heat precision="double"`'


class CellError(Error):
    """A cell did not compile. IPython shows the message in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def _with_commas(line: str) -> str:
    """Puts a comma before each `option=` that has none."""
    tokens = list(tokenize.generate_tokens(io.StringIO(line).readline))
    depth, cuts = 0, []
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        depth += (before.string in ("(", "[", "{")) - (before.string in (")", "]", "}"))
        if depth == 0 and after.string == "=" and before.string != ",":
            cuts.append(token.start[1])
    return ",".join(line[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))


def _arguments(line: str, namespace: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """Parses the `%%gk` line into a module name and options, evaluated in `namespace`."""
    try:
        call = ast.parse(f"gk({_with_commas(line.strip())}\n)", mode="eval").body
    except (SyntaxError, ValueError, tokenize.TokenError):
        call = ast.Constant(None)
    match call:
        case ast.Call(ast.Name(), [ast.Name(name)], keywords):
            title: str | None = name
        case ast.Call(ast.Name(), [], keywords):
            title = None
        case _:
            raise CellError(f"%%gk cannot read {line!r}; {_USAGE}")
    known = [name for name in inspect.signature(module.compile).parameters if name != "source"]
    options: dict[str, Any] = {}
    for keyword in keywords:
        if keyword.arg not in known:
            raise CellError(f"%%gk has no option {keyword.arg!r}; it has {', '.join(known)}")
        try:
            options[keyword.arg] = eval(ast.unparse(keyword.value), namespace)
        except Exception as error:
            raise CellError(f"%%gk cannot evaluate {keyword.arg}: {error}; {_USAGE}") from None
    return title, options


def run_cell(line: str, cell: str, namespace: dict[str, Any]) -> None:
    title, options = _arguments(line, namespace)
    name = options.pop("name", f"<{title or 'cell'}>")
    checked: list[CachedProgram] = []

    def check(chosen: Options) -> CachedProgram:
        # A blank line stands for the `%%gk` line, so that errors have the notebook's line numbers.
        text = f"\n{cell}"
        program = CachedProgram.from_text(text, name, chosen, folder=Path.cwd())
        checked.append(program)
        return program

    try:
        made = module.build(check, **options)
    except CompileError as error:
        raise CellError(str(error)) from None
    except (Error, TypeError, ValueError) as error:
        raise CellError(f"%%gk: {error}") from None
    (program,) = checked
    if title in program.kernels or title in program.structs:
        raise CellError(f"%%gk: the cell defines `{title}`, so the module needs another name")
    namespace |= {each: getattr(made, each) for each in (*program.kernels, *program.structs)}
    if title:
        namespace[title] = made


def install(shell: Any) -> None:
    from IPython.core.magic import no_var_expand

    def gk(line: str, cell: str) -> None:
        """Compiles the cell as a .gk file, and defines its kernels and structs in the notebook.

        %%gk [MODULE] [OPTION=VALUE]...

        The options are those of `gk.compile`, and their values are Python expressions. MODULE, if
        given, is set to the whole module, whose attributes include its uniforms and constants.
        """
        run_cell(line, cell, shell.user_ns)

    # Without `no_var_expand`, IPython would treat the braces of `constants={...}` as a template.
    shell.register_magic_function(no_var_expand(gk), "cell")
