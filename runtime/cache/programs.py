"""A checked file whose answers come from the disk cache, so that the checker seldom has to run.

The runtime asks a program questions, such as "what is this kernel's IR for these types?". Each
answer is stored. The parser and the checker are imported, and the file is checked, only when some
answer is missing.

An answer can depend on earlier questions in one way: the checker keeps a table of the structs that
it has met, and a question may add to it. So the key of a question covers all earlier questions that
did. If those were answered from the disk, the checker is asked them too before it gets a new one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...dsl import ir
from ...dsl.errors import CompileError
from ...dsl.signature import Argument, KernelInfo, Options, StructInfo, UniformInfo
from ...dsl.span import Source
from ...dsl.syntax import source
from ...dsl.types import Struct, Type
from .. import LIBRARY, cache
from ..core.locks import Lock
from . import keys

if TYPE_CHECKING:
    from ...dsl.annotations import Path as TypePath
    from ...dsl.program import Program

Structs = dict[Struct, Mapping[str, ir.Const]]  # each with the defaults of its fields
Question = Callable[..., Any]  # takes a `Program` and further arguments


@dataclass(frozen=True)
class _Outline:
    """What checking a file finds out. `files` has the text of each file that it imports."""

    doc: str | None
    files: dict[str, str]
    kernels: dict[str, KernelInfo]
    defs: tuple[str, ...]
    structs: dict[str, StructInfo]
    constants: dict[str, object]
    uniforms: dict[str, UniformInfo]
    all_uniforms: dict[str, UniformInfo]
    met: Structs

    @staticmethod
    def of(program: Program) -> _Outline:
        return _Outline(
            program.doc,
            program.files,
            program.kernels,
            program.defs,
            program.structs,
            program.constants,
            program.uniforms,
            program.all_uniforms,
            _structs(program),
        )

    def agrees_with(self, folder: Path) -> bool:
        """Whether the imported files still have these texts."""
        try:
            return all(source.read(folder / k, k).text == text for k, text in self.files.items())
        except (OSError, CompileError):
            return False


def _structs(program: Program) -> Structs:
    return {type: declared.defaults for type, declared in program.world.structs.items()}


def _check(
    text: Source,
    options: Options,
    folder: Path | None,
    files: Mapping[str, str] | None,
    checked: bool,
) -> Program:
    from ...dsl.checker.modules import Loader
    from ...dsl.program import Program

    return Program(text, Loader(options, LIBRARY, cache.folder(), folder, files), checked)


class CachedProgram:
    """Stands for a `dsl.program.Program`, and has the attributes and methods that the runtime uses.

    Imports are found in `files` if that is given, and otherwise in `folder`.
    """

    def __init__(
        self,
        text: Source,
        options: Options,
        *,
        folder: Path | None = None,
        files: Mapping[str, str] | None = None,
        checked: bool = False,
    ) -> None:
        self._source, self._checked, self.options = text, checked, options
        self.name, self.text, self.path = text.name, text.text, text.path
        self._program: Program | None = None
        key = keys.first(text, options, folder and str(folder), files, checked)
        found = key.load()
        if not found or (folder and files is None and not found[0].agrees_with(folder)):
            self._program = _check(text, options, folder, files, checked)
            made = _Outline.of(self._program)
            found = made, key.store(made)
        outline: _Outline = found[0]
        self.doc, self.files, self.defs = outline.doc, outline.files, outline.defs
        self.kernels, self.structs = outline.kernels, outline.structs
        self.constants = outline.constants
        self.uniforms, self.all_uniforms = outline.uniforms, outline.all_uniforms
        self._met, self._history = outline.met, found[1]
        self._unasked: list[tuple[Question, tuple[Any, ...]]] = []
        self._kernels: dict[object, tuple[ir.Kernel, keys.Key]] = {}
        self._lock = Lock()

    @classmethod
    def load(cls, path: Path, options: Options) -> CachedProgram:
        return cls(source.read(path, str(path)), options, folder=path.parent)

    @classmethod
    def from_text(
        cls,
        text: str,
        name: str,
        options: Options,
        *,
        folder: Path | None = None,
        files: Mapping[str, str] | None = None,
        path: str = "",
        checked: bool = False,
    ) -> CachedProgram:
        read = source.from_text(text, name, path)
        return cls(read, options, folder=folder, files=files, checked=checked)

    def real(self) -> Program:
        """The program itself, as it would be if no answer had come from the disk."""
        with self._lock:
            return self._caught_up()

    def _caught_up(self) -> Program:
        if self._program is None:  # from the texts as they were loaded, whatever the files now hold
            self._program = _check(self._source, self.options, None, self.files, self._checked)
        while self._unasked:
            question, args = self._unasked[0]
            question(self._program, *args)
            del self._unasked[0]
        return self._program

    def _ask(self, question: Question, *args: Any) -> tuple[Any, keys.Key]:
        """The answer, and the key that stands for it."""
        with self._lock:
            key = self._history.then(question.__name__, *args)
            if found := key.load():
                (answer, met), stored = found
                # A parameter's default may name a def of a library file, which `_describe` reads.
                if met is not None or question is _describe:
                    self._unasked.append((question, args))
            else:
                answer, met = self._work_out(question, args)
                stored = key.store((answer, met))
            if met is not None:
                self._history, self._met = key, met
            return answer, stored

    def _work_out(self, question: Question, args: tuple[Any, ...]) -> tuple[Any, Structs | None]:
        """The checker's answer, and its table of structs if that has changed."""
        program = self._caught_up()
        try:
            answer = question(program, *args)
        except BaseException:
            if _structs(program) != self._met:  # no key describes a question that stopped half way
                self._history, self._met = keys.NO_KEY, _structs(program)
            raise
        met = _structs(program)
        return answer, None if met == self._met else met

    def specialise(
        self, name: str, args: tuple[Argument, ...], region_rank: int | None = None
    ) -> tuple[ir.Kernel, keys.Key]:
        """A kernel's IR for these argument types, and the key that stands for it."""
        call = name, args, region_rank
        return self._kernels.get(call) or self._kernels.setdefault(
            call, self._ask(_specialise, *call)
        )

    def describe(self, name: str) -> KernelInfo:
        info: KernelInfo = self._ask(_describe, name)[0]
        return info

    def struct_type(self, name: str, type_args: Sequence[Type] = ()) -> Struct:
        type: Struct = self._ask(_struct_type, name, tuple(type_args))[0]
        return type

    def struct_defaults(self, type: Struct) -> Mapping[str, ir.Const]:
        return self._met.get(type, {})

    def type_paths(self, name: str, param: str) -> list[tuple[str, TypePath]]:
        paths: list[tuple[str, TypePath]] = self._ask(_type_paths, name, param)[0]
        return paths

    def annotated_type(self, name: str, param: str, known: dict[str, object]) -> Type:
        type: Type = self._ask(_annotated_type, name, param, known)[0]
        return type

    def admit(self, guest: CachedProgram, prefix: str) -> None:
        """Lets this program take `DefRef(prefix + name)` for each def of `guest`."""
        args = guest._source, guest.options, guest.files, prefix
        with self._lock:
            self._history = self._history.then(_admit.__name__, *args)
            self._unasked.append((_admit, args))


# The questions. Their modules are imported late, because they import the whole checker.


def _specialise(
    program: Program, name: str, args: tuple[Argument, ...], region_rank: int | None
) -> ir.Kernel:
    return program.specialise(name, args, region_rank=region_rank)


def _describe(program: Program, name: str) -> KernelInfo:
    return program.describe(name)


def _struct_type(program: Program, name: str, type_args: Sequence[Type]) -> Struct:
    return program.struct_type(name, type_args)


def _type_paths(program: Program, name: str, param: str) -> list[tuple[str, TypePath]]:
    from ...dsl.annotations import type_paths

    return type_paths(program, name, param)


def _annotated_type(program: Program, name: str, param: str, known: dict[str, object]) -> Type:
    from ...dsl.annotations import annotated_type

    return annotated_type(program, name, param, known)


def _admit(
    program: Program, text: Source, options: Options, files: Mapping[str, str], prefix: str
) -> None:
    from ...dsl.guests import admit

    admit(program, text, options, files, prefix)
