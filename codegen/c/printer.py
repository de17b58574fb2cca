"""Prints a source file: entry points, the functions they call, and only the helpers they use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...dsl import ir
from ...dsl.ir import walk
from ...dsl.signature import Math
from ...dsl.span import Span
from ...dsl.types import I64
from .. import low
from ..choices import Choices
from ..common.footprint import reaches, uses_faults
from ..target import Target
from . import lines
from .arithmetic import Arithmetic, Code, call
from .dialects import DIALECTS
from .expressions import FAULTS, TABLES
from .helpers import MemoryHelpers
from .names import ascii_name, comment, paragraph
from .statements import Statements
from .unit import Unit

_NAME = "\0"  # stands for a function's name until it has one


class Printer:
    """Builds one source file. With `directives`, the code has `#line`s that name the `.gk` lines.

    The target, `math` and `choices` are also those with which `lower_into` lowers the file's sites.
    """

    def __init__(
        self,
        target: Target,
        math: Math,
        choices: Choices | None = None,
        *,
        directives: bool = False,
    ) -> None:
        self.choices = choices or Choices.usual(target)
        self.target, self.math, self._directives = target, math, directives
        self.unit = Unit(DIALECTS[target.dialect])
        self.arithmetic = Arithmetic(self.unit, target, math)
        self.helpers = MemoryHelpers(self.arithmetic)
        self.failures: dict[ir.Failure, int] = {}
        self._functions: dict[ir.Function, str] = {}
        self._passed_on: dict[ir.Function, list[str]] = {}  # the extra arguments of each function

    def failure_number(self, failure: ir.Failure) -> int:
        return self.failures.setdefault(failure, len(self.failures))

    def call(self, function: ir.Function, args: list[Code]) -> Code:
        if function not in self._functions:
            # Passes copy a function for each site, and most of the copies print alike. Using the
            # text as the key defines those only once.
            text = self._function(function)
            self._functions[function] = self.unit.define(
                text, f"def_{ascii_name(function.name)}", lambda name: text.replace(_NAME, name)
            )
        return call(self._functions[function], *args, *self._passed_on[function])

    def _function(self, function: ir.Function) -> str:
        unit, out = self.unit, Statements(self, function.span)
        passed_on = self._passed_on[function] = []
        params = [f"{unit.type(param.type)} {out.bind(param)}" for param in function.params]
        if reaches(function.body, low.Table):
            passed_on.append(TABLES)
            params.append(f"{unit.dialect.pointer_space['global']}const char* {TABLES}")
        if uses_faults(function.body):
            passed_on.append(FAULTS)
            params.append(f"{self.helpers.faults_type()}* {FAULTS}")
        out.body(function.body)
        head = f"{unit.dialect.function} {unit.type(function.type)} {_NAME}"
        return self._definition(f"{head}({', '.join(params) or 'void'})", out, function.span)

    def _definition(self, head: str, body: Statements, span: Span | None) -> str:
        whole = [(f"{head} {{", span), *body.lines, ("}", span)]
        return "\n".join(
            lines.with_directives(whole) if self._directives else (text for text, _ in whole)
        )

    def entry(
        self,
        entry: low.EntryPoint,
        span: Span | None,
        remarks: Sequence[str],
        meanings: Mapping[ir.Var, str],
    ) -> list[str]:
        """Adds an entry point to the file, and gives the names of its arguments."""
        unit, dialect, out = self.unit, self.unit.dialect, Statements(self, span)
        # Print the functions first, callees before callers, so that a long chain of calls does not
        # become a deep recursion here.
        for function in walk.functions(entry.body):
            self.call(function, [])
        space, long = dialect.pointer_space["global"], unit.type(I64)
        params: dict[str, str] = {}
        for array in entry.arrays:
            name = out.bind(array.memory)
            pointer = out.pointer(array.memory, const=not array.written)
            params[name] = f"{pointer} {dialect.restrict}" if array.unaliased else pointer
            if array.offset:
                params[offset := out.new_name(f"{name}_offset")] = long
                as_bytes = f"({space}{'' if array.written else 'const '}char*){name}"
                out.line(f"{name} = ({pointer})({as_bytes} + {offset});")
        notes: dict[str, str] = {}
        for var in entry.values:
            params[name := out.bind(var)] = f"const {unit.type(var.type)}"
            if meanings.get(var, name) != name:
                notes[name] = f"  {comment(meanings[var])}"
        if entry.spilled:
            params["gk_values"] = f"{space}const char* {dialect.restrict}"
        for var, at in entry.spilled:
            name, pointer = out.bind(var), f"{space}const {unit.type(var.type)}*"
            out.line(f"{pointer} {name} = ({pointer})(gk_values + {at});")
            out.expressions.names[var] = f"(*{name})"
        if entry.has_tables:
            params[TABLES] = f"{space}const char* {dialect.restrict}"
        if entry.has_faults:
            params |= {"gk_record": f"{space}{long}*", "gk_first_failure": "const int"}
            state = self.helpers.faults_type()
            out.line(f"{state} {FAULTS}[1] = {{{{gk_record, gk_first_failure, 0}}}};")
        for array in entry.arrays:
            unit.check_layout(array.memory.type)
        for var in (*entry.values, *dict(entry.spilled)):
            unit.check_layout(var.type)
        out.body(entry.body)
        # Where the groups have a size, the schedule has written its own loops. Vectorising across
        # work-items as well is slow, and at times crashes.
        hint = dialect.scalar_hint if self.target.vectorises_items else ""
        head = dialect.entry if entry.threads else dialect.free_entry
        resident = f", {entry.resident}" if entry.resident > 1 else ""
        head = head.format(threads=entry.threads, hint=hint, resident=resident)
        listed = "".join(
            f"\n    {type} {name}{',' * (k < len(params))}{notes.get(name, '')}"
            for k, (name, type) in enumerate(params.items(), 1)
        )
        listed += "\n" * bool(params)
        definition = self._definition(f"{head} {entry.name}({listed})", out, span)
        unit.sections.append("\n".join([*map(paragraph, remarks), definition]))
        return list(params)

    def source(self, remarks: Sequence[str] = ()) -> str:
        head = list(map(paragraph, remarks))
        if pragma := self.unit.dialect.contraction:
            head.append(pragma.format(state="ON" if self.math == "fast" else "OFF"))
        head += self.unit.pragmas
        sections = filter(None, ["\n".join(head), *self.unit.sections])
        return lines.join(sections) if self._directives else "\n\n".join(sections) + "\n"
