"""Reading a program's files, following their imports, and finding what top-level names mean.

The prelude is the part of the standard library that needs no import, such as `sum`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache, partial
from pathlib import Path, PurePosixPath

from .. import syntax
from ..errors import CompileError, Diagnostic
from ..ir import build
from ..signature import Options
from ..span import Source
from ..syntax import parser, source
from ..types import F32, F64
from . import (
    arrays,
    builtins,
    calls,
    constants,
    expressions,
    parameters,
    products,
    statements,
    structs,
)
from .context import World
from .precision import DType, Soft, computed
from .refusals import Refusal, suggestion
from .values import Builtin, Def, Entry, Generic, Module, Uniform, Value

# The files of the prelude. The defs in scan.gk are for the compiler alone.
_PRELUDE = ("core.gk", "complex.gk", "reduce.gk", "scan.gk")
# The start of a declaration in a library file. Imports and uniforms have no `name`.
_HEAD = re.compile(
    r"^(?:@.*\n(?:[ )].*\n)*)?"
    r"(?:(?:def|kernel|struct|const) (?P<name>\w+)(?:[(\[:]| =)|from [\w.]+ import |uniform \w+:)",
    re.MULTILINE,
)
_parse_library = lru_cache(maxsize=1024)(parser.parse)


class Loader:
    """Reads one program's files. As the top of the checker, it is also the `context.Checker`."""

    evaluate = staticmethod(expressions.evaluate)
    run = staticmethod(statements.run)
    call = staticmethod(calls.call)
    element = staticmethod(arrays.element)
    to_fixed = staticmethod(arrays.to_fixed)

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
        self.world = World(self, options, reals[options.precision], library)
        self.modules: dict[tuple[bool, str], Module] = {}
        self.prefix = ""  # that of its main module, which is empty unless it is a guest
        self.errors: list[Diagnostic] = []
        self.overrides: dict[Entry, object] = {}  # the values given in `constants=`
        self._importing: list[Module] = []

    # Files

    def add(self, text: Source, key: str = "", in_library: bool = False) -> Module:
        """Reads a file's declarations, and the files that it imports."""
        dotted = key and f"{'std.' * in_library}{key.removesuffix('.gk').replace('/', '.')}."
        module = Module(text, key, self.prefix + dotted, in_library, in_library and key in _PRELUDE)
        self.modules[in_library, key] = self.world.modules[module.prefix] = module
        self._importing.append(module)
        try:
            self._declare(module)
        except CompileError:
            del self.modules[in_library, key]
            raise
        finally:
            self._importing.pop()
        return module

    def _declarations(self, module: Module) -> Iterator[syntax.Declaration]:
        """Parses a file. A program uses little of the library, so most of that is parsed later."""
        if not module.in_library:
            file = parser.parse(module.source, self.cache_dir)
            module.doc = file.doc
            yield from file.declarations
            return

        def parse(start: int, end: int) -> syntax.Declaration:
            return _parse_library(module.source, self.cache_dir, (start, end)).declarations[0]

        heads = list(_HEAD.finditer(module.source.text))
        ends = [*(head.start() for head in heads[1:]), len(module.source.text)]
        for head, end in zip(heads, ends, strict=False):
            part = head.start(), end
            if head["name"]:
                module.names[head["name"]] = Entry(partial(parse, *part), module, self._value)
            else:
                yield from _parse_library(module.source, self.cache_dir, part).declarations

    def _declare(self, module: Module) -> None:
        lines: dict[str, int] = {}
        for node in self._declarations(module):
            if node.name in lines:
                message = f"`{node.name}` is already defined, on line {lines[node.name]}"
                self.errors.append(Diagnostic(node.span, message))
                continue
            lines[node.name] = node.span.line
            module.names[node.name] = Entry(node, module, self._value)
        for name, entry in module.names.items():
            if isinstance(entry.written, syntax.Import):
                try:
                    module.names[name] = self._imported(module, entry.written)
                except (Refusal, CompileError) as error:
                    self.errors += error.diagnostics
                    entry.outcome = Refusal(*error.diagnostics)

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

    def _imported(self, importer: Module, node: syntax.Import) -> Entry:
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

    # Names

    def _value(self, entry: Entry) -> Value:
        node, module = entry.node, entry.module
        cx = self.world.context(module, node)
        if isinstance(node, syntax.Definition):
            return Def(node, module)
        if isinstance(node, syntax.Struct):
            return Generic(node, module) if node.type_params else structs.define(cx, node, module)
        assert isinstance(node, syntax.Constant | syntax.Uniform)
        dtype = parameters.type_of(cx, cx.frame, node.annotation) if node.annotation else None
        type = computed(dtype) if dtype else None
        if isinstance(node, syntax.Uniform):
            assert type is not None
            default = build.filled(type, 0)
            if node.value:
                default = constants.typed(cx, cx.frame, node.value, type)
            return Uniform(module.prefix + node.name, node.name, default)
        if entry in self.overrides:
            value = constants.override(cx, node, self.overrides[entry], type)
        else:
            value = constants.evaluate(cx, cx.frame, node.value, type)
        return constants.named(cx, value, node.name)

    def lookup(self, module: Module, name: str) -> Value:
        if name in module.names:
            return module.names[name].value
        if name == "real":
            return self.world.real
        if name in builtins.names():
            return builtins.names()[name]
        if name == "_sum_products" and module.prelude:
            return Builtin(name, products.sum_products)
        if name not in self.prelude_names(private=module.prelude):
            raise KeyError(name)
        return self.library_def(name)

    def visible_names(self, module: Module) -> set[str]:
        return {*module.names, "real", *builtins.names(), *self.prelude_names(module.prelude)}

    @cached_property
    def _prelude(self) -> dict[str, str]:
        """The file of each of the prelude's defs, found without parsing."""
        texts = {key: (self.library / key).read_text(encoding="utf-8") for key in _PRELUDE}
        return {name: key for key in texts for name in re.findall(r"(?m)^def (\w+)", texts[key])}

    def prelude_names(self, private: bool) -> list[str]:
        """The names of the prelude's defs. Users see no `private` one."""
        public = (n for n, key in self._prelude.items() if n[0] != "_" and key != _PRELUDE[-1])
        return list(self._prelude if private else public)

    def library_def(self, name: str, file: str | None = None) -> Def:
        return self._library_module(file or self._prelude[name]).names[name].definition
