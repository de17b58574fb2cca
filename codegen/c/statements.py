"""Prints the body of a function or of an entry point."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.span import Span
from ...dsl.types import BOOL, F16, F32, F64, FLOAT_FORMATS, I32, I64, U64, Scalar
from .. import low
from ..low import Memory
from .arithmetic import AND, COMPARE
from .expressions import FAULTS, Expressions, File
from .lines import Line
from .names import Names, comment, format_text

# A shared array of at least this size is aligned for wide reads.
_TILE_BYTES = 1024

_UPDATES = {"add": "+", "sub": "-", "mul": "*"}
_SHORT = 100  # characters of a branch that is printed on one line


@dataclass
class _Enclosing:
    """A loop or a scope that is being printed.

    `end` and `again` are the C labels for a `break` and a `continue` that need a `goto`. Each is
    empty until a jump needs it.
    """

    label: ir.Label | None
    is_loop: bool
    end: str = ""
    again: str = ""


def _initialises(first: ir.Stmt | None, second: ir.Stmt | None) -> bool:
    """Whether a declaration and the assignment after it can be printed as one statement."""
    return (
        isinstance(first, ir.Declare)
        and isinstance(second, ir.Assign)
        and first.name is second.var
        and not second.path
        and second.guard is None
        and second.var not in walk.names(second.value)
    )


def _place(span: Span) -> tuple[str, int]:
    return span.source.name, span.line


def _only_line(stmt: ir.Stmt) -> Span | None:
    """For a short loop or branch that the compiler made, the one source line of its whole body."""
    if isinstance(stmt, ir.For) or (isinstance(stmt, ir.If) and not stmt.otherwise):
        inner = stmt.body if isinstance(stmt, ir.For) else stmt.then
        spans = [each.span for each in inner if each.span]
        if 0 < len(spans) == len(inner) <= 4 and len(set(map(_place, spans))) == 1:
            return spans[0]
    return None


def _is_silent(stmt: ir.Stmt, span: Span) -> bool:
    """Whether a statement's source line is not worth quoting.

    That is so if it prints nothing here, or only declares a name or binds an inlined helper's
    parameter.
    """
    if isinstance(stmt, ir.Alloc):
        return getattr(stmt.buffer, "space", "") == "shared"
    heading = span.text.startswith(("def ", "kernel ")) and span.column <= len("kernel  ")
    return heading or isinstance(stmt, ir.Declare)


def _updates(stmt: ir.Assign | ir.Store) -> str | None:
    """The operator, if the statement can be printed as `x += e` or the like.

    That needs the form `x = x + e`, on a type that C does not promote.
    """
    value = stmt.value
    if not isinstance(value, ir.Op) or value.name not in _UPDATES or stmt.path:
        return None
    if value.type not in (F32, F64) and not (value.exact and value.type in (I32, I64)):
        return None
    if isinstance(stmt, ir.Assign):
        return _UPDATES[value.name] if value.args[0] is stmt.var else None
    # Only for private memory. `+=` loads its target after the right side, and for other memory that
    # would change the machine code.
    private = getattr(stmt.buffer, "space", "") == "private"
    same = private and value.args[0] == ir.Load(value.type, stmt.buffer, stmt.index)
    return _UPDATES[value.name] if same else None


class Statements:
    """Prints one body into `lines`, each with the source line that it comes from.

    A statement with no span takes that of the statement around it, or `span` at the top level.
    """

    def __init__(self, file: File, span: Span | None) -> None:
        self.file, self.unit = file, file.arithmetic.unit
        self.expressions = Expressions(file)
        self.lines: list[Line] = []
        self._span = span
        self._names, self._labels = Names(), Names()
        self._depth = 1
        self._enclosing: list[_Enclosing] = []
        self._mutable: set[ir.Var] = set()
        self._source_line: object = None

    def bind(self, name: ir.Var | ir.Buffer) -> str:
        self.expressions.names[name] = self._names.new(name.name)
        return self.expressions.names[name]

    def new_name(self, wanted: str) -> str:
        return self._names.new(wanted)

    def line(self, text: str) -> None:
        self.lines.append(("    " * self._depth + text, self._span))

    def body(self, block: ir.Block) -> None:
        self._mutable = {stmt.var for stmt in walk.find(block, ir.Assign)}
        # OpenCL allows shared arrays only in the outermost scope.
        allocs = {alloc.buffer: alloc for alloc in walk.find(block, ir.Alloc)}
        if any(getattr(memory, "extra", None) is not None for memory in allocs):
            self.line(self.unit.dialect.extra_shared.format(name="gk_shared"))
        for memory, alloc in allocs.items():
            if isinstance(memory, Memory) and memory.extra is not None:
                pointer = self.pointer(memory)
                start = f"({pointer})(gk_shared + {memory.extra})"
                self.line(f"{pointer} const {self.bind(memory)} = {start};")
            elif isinstance(memory, Memory) and memory.space == "shared":
                self.line(f"{self.unit.dialect.shared} {self._array(alloc)}")
        self._block(block)

    def _block(self, block: ir.Block) -> None:
        outer = self._span
        for before, stmt, after in zip((None, *block), block, (*block[1:], None), strict=False):
            self._span = stmt.span or outer
            self._quote(stmt)
            if isinstance(stmt, ir.Assign) and _initialises(before, stmt):
                value = self.expressions.braces(stmt.value)
                self.line(f"{self.unit.type(stmt.var.type)} {self.bind(stmt.var)} = {value};")
            elif not _initialises(stmt, after):
                self._statement(stmt)
        self._span = outer

    def _quote(self, stmt: ir.Stmt) -> None:
        """Quotes the user's line in a comment, unless it is the line that was quoted last."""
        span = stmt.span or _only_line(stmt)
        if span and not _is_silent(stmt, span) and _place(span) != self._source_line:
            self._source_line = _place(span)
            file = PurePath(span.source.name).name
            self.line(comment(f"{file}:{span.line}: {span.text.strip()}"))

    @contextmanager
    def _braces(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        with self._names.scope():
            outer, quoted = dict(self.expressions.names), self._source_line
            yield
            self.expressions.names = outer
            # A quoted line applies only until the end of the block that it was quoted in.
            self._source_line = quoted if self._source_line == quoted else None
        self._depth -= 1
        self.line("}")

    def _text(self, expr: ir.Expr) -> str:
        return self.expressions.code(expr).text

    def _array(self, alloc: ir.Alloc) -> str:
        type, length = alloc.buffer.type, build.value_of(alloc.shape[0])
        size, item = type.dtype.itemsize, self.unit.type(type)
        if getattr(alloc.buffer, "space", "") == "shared":
            # A large array is aligned so that neighbouring reads can merge into one of 16 bytes. An
            # array of narrow elements is aligned and padded to whole words, because an atomic swaps
            # the whole word around its element.
            if alignment := 16 if length * size >= _TILE_BYTES else 4 if size < 4 else 0:
                item = f"{self.unit.dialect.aligned.format(bytes=alignment)} {item}"
            length = length + 3 & ~3 if size < 4 else length
        return f"{item} {self.bind(alloc.buffer)}[{length}];"

    def pointer(self, memory: Memory, *, const: bool = False) -> str:
        item = "char" if memory.bytewise else self.unit.type(memory.type)
        return f"{self.unit.dialect.pointer_space[memory.space]}{'const ' * const}{item}*"

    def _statement(self, stmt: ir.Stmt) -> None:
        expressions, text = self.expressions, self._text
        match stmt:
            case ir.Let():
                value = expressions.braces(stmt.value)
                self.line(f"const {self.unit.type(stmt.var.type)} {self.bind(stmt.var)} = {value};")
            case ir.Declare(name=Memory() as memory):
                self.line(f"{self.pointer(memory)} {self.bind(memory)};")
            case ir.Declare():
                self.line(f"{self.unit.type(stmt.name.type)} {self.bind(stmt.name)};")
            case ir.Alloc(buffer=Memory(space="shared")):
                pass
            case ir.Alloc():
                self.line(self._array(stmt))
            case ir.Assign():
                place = expressions.names[stmt.var] + expressions.path(stmt.var.type, stmt.path)
                self._assign(stmt, place)
            case ir.Store(value=ir.Expr(type=low.Vector() as vector)):
                place = expressions.vector_at(vector, stmt.buffer, stmt.index[0])
                self.line(f"{place} = {text(stmt.value)};")
            case ir.Store():
                place = expressions.element(stmt.buffer, stmt.index[0], stmt.path)
                self._assign(stmt, place)
            case ir.Scatter():
                self._guarded(stmt.guard, f"{self._atomic(stmt)};")
            case ir.Atomic():
                value = self._atomic(stmt)
                if stmt.guard is not None:
                    value = f"{expressions.code(stmt.guard).at(AND + 1)} ? {value} : 0"
                self.line(f"const {self.unit.type(stmt.var.type)} {self.bind(stmt.var)} = {value};")
            case low.Move(source=Memory() as source):
                move = self.file.helpers.move(
                    source.type, stmt.count, load=source.space == "global"
                )
                ends = ((stmt.buffer, stmt.at), (source, stmt.source_at))
                self.line(f"{move}({', '.join(f'&{expressions.element(*end)}' for end in ends)});")
            case low.Point(buffer=Memory() as memory):
                place = expressions.element(stmt.source, stmt.at)
                self.line(f"{expressions.names[memory]} = ({self.pointer(memory)})&{place};")
            case ir.If():
                self._if(stmt)
            case ir.For() | ir.Loop() | ir.Scope():
                self._enclose(stmt)
            case ir.Break() | ir.Continue():
                self.line(self._jump(stmt))
            case ir.Return():
                self.line(f"return {text(stmt.value)};")
            case ir.Print():
                self._print(stmt)
            case low.Pragma():
                self.line(f"#pragma {stmt.text}")
            case low.Exit():
                self.line("return;")
            case low.Barrier():
                dialect = self.unit.dialect
                barrier = dialect.warp_barrier if type(stmt) is low.WarpBarrier else dialect.barrier
                if not self.lines or self.lines[-1][0] != "    " * self._depth + barrier:
                    self.line(barrier)
            case low.Evaluate():
                self.line(f"{text(stmt.value)};")
            case low.SetFailed():
                self.line(f"{FAULTS}->failed = {text(stmt.value)};")
            case _:
                raise AssertionError(f"cannot print {stmt}")

    def _assign(self, stmt: ir.Assign | ir.Store, place: str) -> None:
        value, sign = self._text(stmt.value), _updates(stmt)
        if sign and value.startswith(start := f"{place} {sign} "):
            self._guarded(stmt.guard, f"{place} {sign}= {value.removeprefix(start)};")
        else:
            self._guarded(stmt.guard, f"{place} = {value};")

    def _guarded(self, guard: ir.Expr | None, text: str) -> None:
        self.line(text if guard is None else f"if ({self._text(guard)}) {text}")

    def _atomic(self, stmt: ir.Scatter | ir.Atomic) -> str:
        assert isinstance(stmt.buffer, Memory)
        assert isinstance(stmt.value.type, Scalar)
        helper = self.file.helpers.atomic(stmt.op, stmt.value.type, stmt.buffer.space)
        if isinstance(stmt, low.Combined):
            helper = self.file.helpers.combined_add(stmt.value.type, helper)
        values = [v for v in (getattr(stmt, "expected", None), stmt.value) if v is not None]
        place = self.expressions.element(stmt.buffer, stmt.index[0], stmt.path)
        return f"{helper}(&{place}, {', '.join(map(self._text, values))})"

    def _if(self, stmt: ir.If, head: str = "if") -> None:
        if not stmt.then:
            stmt = ir.If(build.op("not", stmt.condition), stmt.otherwise)
        test = f"{head} ({self._text(stmt.condition)})"
        if head == "if" and not stmt.otherwise and len(stmt.then) == 1:
            if isinstance(only := stmt.then[0], ir.Break | ir.Continue):
                self.line(f"{test} {self._jump(only)}")
                return
        start = len(self.lines)
        with self._braces(test):
            self._block(stmt.then)
        plain = all(isinstance(s, ir.Assign | ir.Store | low.Move) for s in stmt.then)
        if head == "if" and plain and not stmt.otherwise and len(self.lines) == start + 3:
            (opening, _), (inner, span), _ = self.lines[start:]
            joined = opening.removesuffix("{") + inner.lstrip()
            if len(joined) <= _SHORT and not inner.lstrip().startswith("if "):
                self.lines[start:] = [(joined, span)]
        elif stmt.otherwise:
            self.lines.pop()
            if len(stmt.otherwise) == 1 and isinstance(stmt.otherwise[0], ir.If):
                self._span = stmt.otherwise[0].span or self._span
                self._if(stmt.otherwise[0], "} else if")
            else:
                with self._braces("} else"):
                    self._block(stmt.otherwise)

    def _enclose(self, stmt: ir.For | ir.Loop | ir.Scope) -> None:
        here = _Enclosing(stmt.label, not isinstance(stmt, ir.Scope))
        self._enclosing.append(here)
        inner_loops = (n for n in walk.find(stmt.body, ir.Stmt) if isinstance(n, ir.For | ir.Loop))
        jumps_in = stmt.label is not None and any(
            jump.label is stmt.label
            for loop in inner_loops
            for jump in walk.find(loop, ir.Continue)
        )
        with self._names.scope():
            head = (
                self._for(stmt) if isinstance(stmt, ir.For) else "for (;;)" if here.is_loop else ""
            )
            with self._braces(head):
                if jumps_in:
                    with self._braces():
                        self._block(stmt.body)
                    self.line(f"{here.again}:;")
                else:
                    self._block(stmt.body)
        self._enclosing.pop()
        if here.end:
            self.line(f"{here.end}:;")

    def _for(self, loop: ir.For) -> str:
        if isinstance(loop, low.Rolled):
            self.line("#pragma unroll 1")
        elif loop.unroll:
            fixed = all(isinstance(bound, ir.Const) for bound in (loop.start, loop.stop, loop.step))
            self.line("#pragma unroll" if fixed else f"#pragma unroll {self.file.choices.unroll}")
        start = self._text(loop.start)
        bounds, extra = [], ""
        for bound, role in ((loop.stop, "end"), (loop.step, "step")):
            text = self.expressions.code(bound).at(COMPARE + 1)
            if not isinstance(bound, ir.Const | ir.Var | low.Builtin) or bound in self._mutable:
                name = self._names.new(f"{loop.var.name}_{role}")
                extra, text = f"{extra}, {name} = {text}", name
            bounds.append(text)
        var, by = self.bind(loop.var), build.value_of(loop.step)
        advance = {1: f"{var}++", -1: f"{var}--"}.get(by, f"{var} += {bounds[1]}")
        test = f"{var} {'>' if by is not None and by < 0 else '<'} {bounds[0]}"
        return f"for ({self.unit.type(loop.var.type)} {var} = {start}{extra}; {test}; {advance})"

    def _jump(self, jump: ir.Break | ir.Continue) -> str:
        goal = next(e for e in reversed(self._enclosing) if e.label is jump.label)
        if goal is next((e for e in reversed(self._enclosing) if e.is_loop), None):
            return "break;" if isinstance(jump, ir.Break) else "continue;"
        if isinstance(jump, ir.Break):
            goal.end = goal.end or self._labels.new(jump.label.name)
            return f"goto {goal.end};"
        goal.again = goal.again or self._labels.new("again")
        return f"goto {goal.again};"

    def _print(self, stmt: ir.Print) -> None:
        template, args = "", list[str]()
        long, limit = self.unit.dialect.long_suffix.lower(), self.file.arithmetic.target.print_limit
        for piece in stmt.pieces:
            if isinstance(piece, str):
                template += format_text(piece)
                continue
            in_letters = piece.type is BOOL and not self.unit.dialect.prints_strings
            wanted = len("False") if in_letters else 1
            if limit and len(args) + wanted > limit:
                self.line(f'printf("{template}"{"".join(args)});')
                template, args = "", []
            if piece.type is BOOL and not in_letters:
                template += "%s"
                args.append(f', {self.expressions.code(piece).at(AND + 1)} ? "True" : "False"')
            elif piece.type is BOOL:
                # In OpenCL, `%s` takes only a literal, and a second `printf` could let another
                # thread's output into the line. So a bool is printed as four letters and a
                # hexadecimal number: 0xe gives the `e` of False, and 0 with a precision of 0 prints
                # nothing.
                truth = self.new_name("truth")
                self.line(f"const bool {truth} = {self._text(piece)};")
                template += "%c%c%c%c%.0x"
                args += [f", {truth} ? '{t}' : '{f}'" for t, f in zip("True", "Fals", strict=True)]
                args.append(f", {truth} ? 0U : 0xeU")
            else:
                wide = F32 if piece.type is F16 else piece.type
                if piece.type.dtype in FLOAT_FORMATS:
                    template += FLOAT_FORMATS[piece.type.dtype]
                else:
                    template += f"%{long}{'u' if wide is U64 else 'd'}"
                    wide = U64 if wide is U64 else I64
                args.append(f", {self._text(build.cast(piece, wide))}")
        self.line(f'printf("{template}\\n"{"".join(args)});')
