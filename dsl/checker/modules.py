"""Files, their imports and their top-level names, each worked out when first needed."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from .. import syntax
from ..errors import CompileError, Diagnostic
from ..ir import build
from ..signature import Options
from ..span import Source
from ..syntax import parser, source
from ..types import F32, F64, Struct, Type
from . import builtins, constants, parameters, structs
from .context import Context, Frame, Refusal, suggestion
from .hints import Hints
from .values import Def, DType, Generic, Soft, Uniform, Value, computed

if TYPE_CHECKING:
    from .calls import Compiled

# The library files whose helpers need no import. Those of the last are for the compiler alone.
_PRELUDE = ("core.gk", "complex.gk", "reduce.gk", "scan.gk")
_UNSET = object()
# The start of a declaration in a library file. Imports and uniforms have no `name`.
_HEAD = re.compile(
    r"^(?:@.*\n(?:[ )].*\n)*)?"
    r"(?:(?:def|kernel|struct|const) (?P<name>\w+)(?:[(\[:]| =)|from [\w.]+ import |uniform \w+:)",
    re.MULTILINE,
)
_parse_library = lru_cache(maxsize=1024)(parser.parse)


@dataclass(eq=False)
class Entry:
    """A declaration, and once it has been worked out, its value or its error."""

    written: syntax.Declaration | tuple[int, int]  # the offsets of one that is not parsed yet
    module: Module
    outcome: Value = _UNSET

    @property
    def node(self) -> syntax.Declaration:
        if isinstance(self.written, tuple):
            (self.written,) = self.module.parse(self.written).declarations
        return self.written

    @property
    def value(self) -> Value:
        if self.outcome is _UNSET:
            try:
                with self.module.defining(self.node):
                    self.outcome = self._work_out()
            except Refusal as refusal:
                self.outcome = refusal
        if isinstance(self.outcome, Refusal):
            raise Refusal(*self.outcome.diagnostics)
        return self.outcome

    def _work_out(self) -> Value:
        node, module = self.node, self.module
        cx = module.context(node)
        if isinstance(node, syntax.Definition):
            return Def(node, module)
        if isinstance(node, syntax.Struct):
            return Generic(node, module) if node.type_params else structs.define(cx, node, module)
        assert isinstance(node, syntax.Constant | syntax.Uniform)
        dtype = parameters.type_of(cx, cx.frame, node.annotation) if node.annotation else None
        type = computed(dtype) if dtype else None
        if isinstance(node, syntax.Uniform):
            assert type is not None
            value = module.constant(node.value, type) if node.value else build.filled(type, 0)
            return Uniform(module.prefix + node.name, node.name, value)
        if self in module.world.overrides:
            value = constants.override(cx, node, module.world.overrides[self], type)
        else:
            value = module.constant(node.value, type)
        return constants.named(cx, value, node.name)


class Module:
    def __init__(self, world: World, text: Source, key: str, in_library: bool) -> None:
        self.world, self.source, self.key = world, text, key
        self.doc: str | None = None
        self.in_library = in_library
        self.prelude = in_library and key in _PRELUDE
        dotted = key and f"{'std.' * in_library}{key.removesuffix('.gk').replace('/', '.')}."
        self.prefix = world.prefix + dotted
        self.names: dict[str, Entry] = {}
        self._open: list[syntax.Declaration] = []

    def parse(self, part: tuple[int, int] | None = None) -> syntax.File:
        parse = _parse_library if self.in_library else parser.parse
        return parse(self.source, self.world.cache_dir, part)

    def _declarations(self) -> Iterator[syntax.Declaration]:
        """Most of the library is left unparsed, because a program uses little of it."""
        if not self.in_library:
            file = self.parse()
            self.doc = file.doc
            yield from file.declarations
            return
        heads = list(_HEAD.finditer(self.source.text))
        ends = [*(head.start() for head in heads[1:]), len(self.source.text)]
        for head, end in zip(heads, ends, strict=False):
            if head["name"]:
                self.names[head["name"]] = Entry((head.start(), end), self)
            else:
                yield from self.parse((head.start(), end)).declarations

    def declare(self) -> None:
        lines: dict[str, int] = {}
        for node in self._declarations():
            if node.name in lines:
                message = f"`{node.name}` is already defined, on line {lines[node.name]}"
                self.world.errors.append(Diagnostic(node.span, message))
                continue
            lines[node.name] = node.span.line
            self.names[node.name] = Entry(node, self)
        for name, entry in self.names.items():
            if isinstance(entry.written, syntax.Import):
                try:
                    self.names[name] = self.world.imported(self, entry.written)
                except (Refusal, CompileError) as error:
                    self.world.errors += error.diagnostics
                    entry.outcome = Refusal(*error.diagnostics)

    def context(self, node: syntax.Node, statics: Mapping[str, Value] | None = None) -> Context:
        return Context(self.world, Frame(self, dict(statics or {})), node.span)

    @contextmanager
    def defining(self, node: syntax.Declaration) -> Iterator[None]:
        if any(node is other for other in self._open):
            raise Refusal(Diagnostic(node.span, f"`{node.name}` is defined in terms of itself"))
        self._open.append(node)
        try:
            yield
        finally:
            self._open.pop()

    def constant(
        self,
        node: syntax.Expr,
        type: Type | None = None,
        statics: Mapping[str, Value] | None = None,
    ) -> Value:
        """The value of an expression that must be known when compiling."""
        return constants.evaluate(self.context(node, statics), node, type)

    def lookup(self, name: str) -> Value:
        """A top-level or built-in name. It raises KeyError if there is none."""
        if name in self.names:
            return self.names[name].value
        if name in self.world.guests:
            return self.world.guests[name].value
        if name == "real":
            return self.world.real
        if name in builtins.names():
            return builtins.names()[name]
        if name not in self.world.prelude_names(private=self.prelude):
            raise KeyError(name)
        return self.world.library_def(name)

    def visible_names(self) -> set[str]:
        return {*self.names, "real", *builtins.names(), *self.world.prelude_names(self.prelude)}

    def is_generic_struct(self, node: syntax.Expr) -> bool:
        entry = self.names.get(node.id) if isinstance(node, syntax.Name) else None
        return (
            entry is not None
            and isinstance(entry.node, syntax.Struct)
            and bool(entry.node.type_params)
        )

    def is_value(self, name: str) -> bool:
        entry = self.names.get(name)
        return entry is not None and not isinstance(entry.node, syntax.Definition | syntax.Struct)


class World:
    """All that one program's files share."""

    def __init__(
        self,
        options: Options,
        library: Path,
        cache_dir: Path | None,
        folder: Path | None,
        files: Mapping[str, str] | None,
    ) -> None:
        self.options, self.library, self.cache_dir = options, library, cache_dir
        self.folder = folder if files is None else None
        self.files = dict(files or {})
        reals: dict[str, DType] = {"single": F32, "double": F64, "mixed": Soft()}
        self.real = reals[options.precision]
        self.modules: dict[tuple[bool, str], Module] = {}
        self.guests: dict[str, Entry] = {}  # other programs' defs; see `guests.admit`
        self.prefix = ""  # of the keys of its uniforms
        self.errors: list[Diagnostic] = []
        self.overrides: dict[Entry, object] = {}
        self.structs: dict[Struct, structs.Declared] = {}
        self.functions: dict[Hashable, Compiled | Refusal | None] = {}
        self.hints: dict[Hashable, Hints] = {}
        # For editors: it is told each expression's value, and of each statement once it has run.
        self.observer: Callable[[Context, syntax.Node, Value], None] | None = None
        self.depth = 0  # of the calls being elaborated
        self.inlined = 0  # calls so far in this kernel
        self._importing: list[Module] = []
        self._prelude: dict[str, str] = {}

    def add(self, text: Source, key: str = "", in_library: bool = False) -> Module:
        module = self.modules[in_library, key] = Module(self, text, key, in_library)
        self._importing.append(module)
        try:
            module.declare()
        except CompileError:
            del self.modules[in_library, key]
            raise
        finally:
            self._importing.pop()
        return module

    def _library_module(self, key: str) -> Module:
        if (True, key) not in self.modules:
            self.add(source.read(self.library / key, f"std/{key}"), key, in_library=True)
        return self.modules[True, key]

    def _user_module(self, key: str) -> Module:
        if (False, key) not in self.modules:
            if key not in self.files and self.folder is not None:
                self.files[key] = source.read(self.folder / key, key).text
            if key not in self.files:
                raise FileNotFoundError(key)
            main = self.modules[False, ""].source
            path = main.path and str(PurePosixPath(main.path).parent / key)
            name = str(Path(main.name).parent / key)
            self.add(source.from_text(self.files[key], name, path), key)
        return self.modules[False, key]

    def imported(self, importer: Module, node: syntax.Import) -> Entry:
        title, parts = node.module.id, node.module.id.split(".")
        standard = parts[0] == "std" and len(parts) > 1
        beside = PurePosixPath("" if standard else importer.key).parent
        key = f"{beside.joinpath(*parts[standard:])}.gk"
        in_library = standard or importer.in_library
        try:
            module = (self._library_module if in_library else self._user_module)(key)
        except OSError as error:
            folder = self.library if in_library else self.folder
            nearby = ["std." * standard + p.stem for p in folder.glob("*.gk")] if folder else []
            where = "in the standard library" if in_library else "beside this file"
            message = f"there is no module `{title}`: {PurePosixPath(key).name} is not {where}"
            if not isinstance(error, FileNotFoundError):
                message = f"cannot read the module `{title}`: {error.strerror}"
            python = title in ("math", "cmath", "numpy")
            help = "`sqrt`, `pi` and the like need no import" if python else None
            raise Refusal(
                Diagnostic(node.module.span, message, help or suggestion(title, nearby))
            ) from None
        if module in self._importing:
            raise Refusal(Diagnostic(node.module.span, f"importing `{title}` here makes a cycle"))
        if node.original not in module.names:
            message = f"the module `{title}` has no `{node.original}`"
            raise Refusal(Diagnostic(node.span, message, suggestion(node.original, module.names)))
        return module.names[node.original]

    def prelude_names(self, private: bool) -> list[str]:
        """The library's helpers that need no import, found without parsing it."""
        if not self._prelude:
            for key in _PRELUDE:
                text = (self.library / key).read_text(encoding="utf-8")
                self._prelude |= dict.fromkeys(re.findall(r"^def (\w+)", text, re.MULTILINE), key)
        public = (n for n, key in self._prelude.items() if n[0] != "_" and key != _PRELUDE[-1])
        return list(self._prelude if private else public)

    def library_def(self, name: str, file: str | None = None) -> Def:
        """One of those helpers, or one of a library file. It raises KeyError if there is none."""
        self.prelude_names(private=True)
        helper: Def = self._library_module(file or self._prelude[name]).names[name].value
        return helper
