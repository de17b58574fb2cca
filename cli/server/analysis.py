"""One file as the checker sees it: its errors, and the value of each expression."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ...dsl import syntax
from ...dsl.checker import calls, declarations, kernels
from ...dsl.checker.context import Context
from ...dsl.checker.frame import Merged
from ...dsl.checker.modules import Loader
from ...dsl.checker.refusals import Refusal
from ...dsl.checker.values import POISON, Def, Entry, Local, Module, Place, Value
from ...dsl.errors import CompileError, Diagnostic
from ...dsl.program import Program, elaborating
from ...dsl.signature import Options
from ...dsl.span import Source, Span
from ...dsl.syntax import source
from ...dsl.types import F32, I32, SCALARS, Type
from ...runtime import LIBRARY, cache
from . import scopes
from .repair import repaired


@dataclass(frozen=True)
class Seen:
    """The value that the checker gave a syntax node. Generic code has one for each set of types."""

    value: Value
    cx: Context
    direct: bool  # the definition was checked on its own, not for a call


def _held(local: Local) -> Value:
    """A local's present value. Unlike the checker's way of reading a local, this emits no IR."""
    if isinstance(local.value, tuple):
        return tuple(map(_held, local.parts))
    if local.memory:
        return local.memory
    return local.value if local.type is None else Place(local, local.type, local.name)


class Analysis:
    """Checks `text`, and remembers what the checker found at each expression.

    `unsaved` has the text of the files open in the editor. Imports read that, not the disk.
    If `text` does not parse, its syntax errors are reported, and a repaired copy is checked so that
    the other lines still have types.
    """

    def __init__(
        self, text: str, path: Path | None, unsaved: Mapping[Path, str], options: Options
    ) -> None:
        self.path, self._unsaved, self._options = path, unsaved, options
        self.errors: tuple[Diagnostic, ...] = ()
        self.assumed: dict[str, Type] = {}  # the type guessed for each uncalled generic definition
        self._seen: dict[Span, dict[object, Seen]] = {}
        self._tried: set[str] = set()
        name, where = (path.name, path.as_posix()) if path else ("<source>", "")
        try:
            self.written = source.from_text(text, name, where)
        except CompileError as error:
            self.written, self.errors = Source(name, "\n", where), error.diagnostics
        self.source, self.file = repaired(self.written, cache.folder())
        self.errors += self._check(self.written)
        if self.source is not self.written:
            self._check(self.source)
        self.module: Module = self.loader.modules[False, ""]

    def _check(self, text: Source) -> tuple[Diagnostic, ...]:
        folder = self.path and self.path.parent
        self.loader = Loader(self._options, LIBRARY, cache.folder(), folder, None)
        self.world = self.loader.world
        self.world.observer = self._observe
        self.loader.files |= {
            path.relative_to(folder).as_posix(): unsaved
            for path, unsaved in self._unsaved.items()
            if folder and path.is_relative_to(folder)
        }
        try:
            Program(text, self.loader)
        except CompileError as error:
            return error.diagnostics
        return ()

    def _observe(self, cx: Context, node: syntax.Node, value: Value) -> None:
        if node.span.source is not self.source:
            return
        found = [(node, value)] if isinstance(node, syntax.Expr) else []
        for name in scopes.assigned(node):
            held = cx.frame.lookup(name.id)
            held = held.stand_in if isinstance(held, Merged) else held
            if held is not None:
                found.append((name, _held(held) if isinstance(held, Local) else held))
        for part, known in found:
            if known is not POISON:
                # The checker repeats a body until its types are stable. Only the last pass counts.
                seen = Seen(known, cx, cx.world.depth <= 1)
                self._seen.setdefault(part.span, {})[cx.frame.hints] = seen

    def seen(self, node: syntax.Node) -> list[Seen]:
        """The node's value in each instance of its definition. Unchecked code has none."""
        owner = scopes.owner_at(self.file, node.span.line)
        if node.span not in self._seen and isinstance(owner, syntax.Definition):
            self._instantiate(owner)
        found = list(self._seen.get(node.span, {}).values())
        return [each for each in found if each.direct] or found

    def _instantiate(self, node: syntax.Definition) -> None:
        """Checks a generic definition that nothing calls, for `f32` or else for `i32`."""
        callee = self.value_of(node.name)
        if not isinstance(callee, Def) or node.name in self._tried or not calls.is_generic(callee):
            return
        self._tried.add(node.name)
        if any(part.span in self._seen for part in syntax.walk(node.body)):
            return
        before = dict(self._seen)
        for type in (F32, I32, F32):  # if neither fits, the first is the better guess
            self._seen = {span: dict(seen) for span, seen in before.items()}
            self.assumed[node.name] = type
            with contextlib.suppress(Refusal, CompileError), elaborating(self.loader, node.span):
                params = [
                    p for p in declarations.describe(self.world, callee).params if p.kind == "const"
                ]
                consts = {p.name: p.default if p.has_default else 1 for p in params}
                types = dict.fromkeys(node.type_params, type)
                arguments = declarations.sample_arguments(self.world, callee, types, consts)
                kernels.elaborate(self.world, callee, arguments, None)
                return

    def entry(self, name: str) -> Entry | None:
        """The declaration of a name: in this file, or in the library if it needs no import."""
        if name in self.module.names:
            return self.module.names[name]
        if name in self.loader.prelude_names(private=False):
            return self.loader.library_def(name).module.names[name]
        return None

    def value_of(self, name: str) -> Value:
        """What a top-level or built-in name means, or None if it is unknown or wrong."""
        span = Span(self.source, 1, 1, 1, 1)
        with contextlib.suppress(KeyError, Refusal, CompileError), elaborating(self.loader, span):
            return self.loader.lookup(self.module, name)
        return None

    def bindings(self, line: int) -> dict[str, scopes.Binding]:
        """The locals that are in scope on a line."""
        owner = scopes.owner_at(self.file, line)
        if owner is None:
            return {}
        types = {"real", "int", *SCALARS}
        return scopes.visible(scopes.bindings(owner, {*self.module.names, *types}), line)

    def read_module(self, title: str) -> Source | None:
        """The file that `from title import ...` would read."""
        standard = title.startswith("std.")
        folder = LIBRARY if standard else self.path and self.path.parent
        if folder is None or not re.fullmatch(r"\w+(\.\w+)*", title):
            return None
        path = folder / f"{title.removeprefix('std.').replace('.', '/')}.gk"
        with contextlib.suppress(OSError, CompileError):
            if path in self._unsaved:
                return source.from_text(self._unsaved[path], path.name, path.as_posix())
            return source.read(path, path.name)
        return None

    def import_of(self, other: Source) -> Span:
        """The import in this file that leads to another, however indirectly."""
        imports = [n.module for n in self.file.declarations if isinstance(n, syntax.Import)]
        home = self.path.parent if self.path else Path()
        wanted = Path(os.path.relpath(other.path or other.name, home)).as_posix()
        for title in imports:
            keys = [f"{title.id.replace('.', '/')}.gk"]
            for key in keys:  # the loop appends the imports of each file to `keys`
                for inner in re.findall(r"(?m)^from +([\w.]+)", self.loader.files.get(key, "")):
                    beside = f"{PurePosixPath(key).parent / inner.replace('.', '/')}.gk"
                    keys += [beside] * (beside not in keys)
            if wanted in keys:
                return title.span
        return imports[0].span if imports else Span(self.source, 1, 1, 1, 1)
