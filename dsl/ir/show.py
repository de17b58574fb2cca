"""The IR as Python-like text, for people."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from .. import ir
from ..types import BOOL, I64, Fixed, Type, members
from . import walk
from .effects import Access

# Each operator's sign, and how tightly it binds.
_INFIX = {
    **{"eq": ("==", 2), "ne": ("!=", 2), "lt": ("<", 2), "le": ("<=", 2)},
    **{"gt": (">", 2), "ge": (">=", 2), "or": ("|", 3), "xor": ("^", 4), "and": ("&", 5)},
    **{"shl": ("<<", 6), "shr": (">>", 6), "add": ("+", 7), "sub": ("-", 7)},
    **{"mul": ("*", 8), "div": ("/", 8), "floordiv": ("//", 8), "mod": ("%", 8)},
}
_TIGHTEST = 9


def show(tree: ir.Kernel | ir.Block | ir.Node) -> str:
    """The IR as text. Variables, buffers, labels and functions that share a name get suffixes."""
    printer = _Printer()
    if isinstance(tree, ir.Kernel):
        called = walk.functions((tree.body, tree.results))
        parts = [list(printer.kernel(tree)), *(list(printer.function(f)) for f in called)]
        return "\n\n".join("\n".join(lines) for lines in parts)
    if isinstance(tree, tuple | ir.Stmt):
        return "\n".join(printer.lines(tree if isinstance(tree, tuple) else (tree,)))
    return printer.text(tree)


def _literal(type: Type, value: object) -> str:
    if not isinstance(value, tuple):
        return repr(value)
    items = ", ".join(_literal(t, v) for (_, t), v in zip(members(type), value, strict=False))
    return f"[{items}]" if isinstance(type, Fixed) else f"{type}({items})"


class _Printer:
    def __init__(self) -> None:
        self.names: dict[object, str] = {}
        self.taken: set[str] = set()
        self.repeats: dict[str, int] = {}

    def name(self, thing: ir.Var | ir.Buffer | ir.Label | ir.Function) -> str:
        if thing not in self.names:
            name = stem = thing.name or "t"
            while name in self.taken:
                self.repeats[stem] = self.repeats.get(stem, 1) + 1
                name = f"{stem}_{self.repeats[stem]}"
            self.taken.add(name)
            self.names[thing] = name
        return self.names[thing]

    def typed(self, thing: ir.Var | ir.Buffer) -> str:
        axes = f"[{', '.join(':' * thing.rank) or '()'}]" if isinstance(thing, ir.Buffer) else ""
        return f"{self.name(thing)}: {thing.type}{axes}"

    def joined(self, items: Iterable[object]) -> str:
        return ", ".join(map(self.text, items))

    def part(self, whole: str, node: Access | ir.Member | ir.Assign | ir.Fold) -> str:
        """The text `whole`, followed by the node's path, inside the node's guard."""
        path = (f".{key}" if isinstance(key, str) else f"[{self.text(key)}]" for key in node.path)
        text = whole + "".join(path)
        return text if node.guard is None else f"guarded({text}, {self.text(node.guard)})"

    def place(self, node: Access) -> str:
        return self.part(f"{self.name(node.buffer)}[{self.joined(node.index) or '()'}]", node)

    def text(self, node: object, tightness: int = 0) -> str:
        """One line for a node or a value, in brackets if it binds less tightly than `tightness`."""
        own, text = self.operator(node) or (_TIGHTEST, self.primary(node))
        return f"({text})" if own < tightness else text

    def operator(self, node: object) -> tuple[int, str] | None:
        match node:
            case ir.Op(name=name, args=(left, right)) if name in _INFIX:
                sign, own = _INFIX[name]
                first = self.text(left, own + (own == 2))
                return own, f"{first} {sign} {self.text(right, own + 1)}"
            case ir.Select(condition=condition, then=then, otherwise=otherwise):
                if otherwise == ir.Const(BOOL, False):
                    return 1, f"{self.text(condition, 2)} and {self.text(then, 2)}"
                if then == ir.Const(BOOL, True):
                    return 1, f"{self.text(condition, 2)} or {self.text(otherwise, 2)}"
                test = self.text(condition, 1)
                return 0, f"{self.text(then, 1)} if {test} else {self.text(otherwise)}"
        return None

    def primary(self, node: object) -> str:
        match node:
            case ir.Var() | ir.Buffer() | ir.Label() | ir.Function():
                return self.name(node)
            case ir.Const():
                text = _literal(node.type, node.value)
                if node.name and len(text) > 60:
                    return node.name
                bare = node.type in (I64, BOOL) or isinstance(node.value, tuple)
                return text if bare else f"{node.type}({text})"
            case ir.Op(name="cast"):
                return f"{node.type}({self.joined(node.args)})"
            case ir.Op(name="bitcast"):
                return f"bitcast({self.joined(node.args)}, {node.type})"
            case ir.Op():
                return f"{node.name}({self.joined(node.args)})"
            case ir.Make():
                items = self.joined(node.items)
                return f"[{items}]" if isinstance(node.type, Fixed) else f"{node.type}({items})"
            case ir.Member():
                return self.part(self.text(node.value, _TIGHTEST), node)
            case ir.Load():
                return self.place(node)
            case ir.Dim():
                return f"{self.name(node.buffer)}.shape[{node.axis}]"
            case ir.Stride():
                return f"{self.name(node.buffer)}.strides[{node.axis}]"
            case ir.InBounds():
                return f"in_bounds([{self.joined(node.index)}], [{self.joined(node.shape)}])"
            case ir.Call():
                return f"{self.name(node.function)}({self.joined(node.args)})"
            case tuple() | list():
                return f"[{self.joined(node)}]"
            case frozenset():
                return f"{{{', '.join(sorted(map(self.text, node)))}}}"
            case ir.Node():
                return self.unknown(node, [])
        return repr(node)

    def unknown(self, node: object, inner: list[ir.Stmt]) -> str:
        """Shows a dataclass that has no rule here, field by field. Its statements go to `inner`."""
        parts = []
        assert dataclasses.is_dataclass(node)
        for field in dataclasses.fields(node):
            value = getattr(node, field.name)
            items = value if isinstance(value, tuple) else (value,)
            if not field.repr or field.name == "type":
                continue
            if items and all(isinstance(item, ir.Stmt) for item in items):
                inner += items
            elif dataclasses.is_dataclass(value) and not isinstance(
                value, ir.Node | ir.Label | ir.Function | ir.Failure
            ):
                parts.append(f"{field.name}={self.unknown(value, inner)}")
            else:
                parts.append(f"{field.name}={self.text(value)}")
        return f"{type(node).__name__}({', '.join(parts)})"

    def lines(self, block: Iterable[ir.Stmt]) -> Iterator[str]:
        for stmt in block:
            yield from self.statement(stmt)

    def suite(self, head: str, block: Iterable[ir.Stmt]) -> Iterator[str]:
        yield f"{head}:"
        yield from [f"    {line}" for line in self.lines(block)] or ["    pass"]

    def statement(self, stmt: ir.Stmt) -> Iterator[str]:
        match stmt:
            case ir.If():
                yield from self.suite(f"if {self.text(stmt.condition)}", stmt.then)
                if stmt.otherwise:
                    yield from self.suite("else", stmt.otherwise)
            case ir.For():
                bounds = self.joined([stmt.start, stmt.stop, stmt.step])
                head = f"for {self.name(stmt.var)} in range({bounds})" + " unrolled" * stmt.unroll
                label = f" as {self.name(stmt.label)}" if stmt.label else ""
                yield from self.suite(head + label, stmt.body)
            case ir.Loop() | ir.Scope():
                head = f"{type(stmt).__name__.lower()} as {self.name(stmt.label)}"
                yield from self.suite(head, stmt.body)
            case ir.Nest():
                yield from self.suite(self.nest(stmt), stmt.body)
            case ir.Composite():
                if stmt.setup:
                    yield from self.suite("setup", stmt.setup)
                how = f", {self.operation(stmt.reducer)}, axis={stmt.axis}" if stmt.reducer else ""
                call = f"{stmt.op}({self.joined(stmt.operands)}{how})"
                yield from self.suite(f"{self.joined(stmt.results)} = {call}", stmt.body)
            case ir.Update():
                head = f"{self.typed(stmt.var)} = update({self.place(stmt)})"
                yield from self.suite(head, (*stmt.body, ir.Return(stmt.value)))
            case _:
                inner: list[ir.Stmt] = []
                line = self.simple(stmt) or self.unknown(stmt, inner)
                yield from self.suite(line, inner) if inner else [line]

    def nest(self, nest: ir.Nest) -> str:
        kind = "serial" if nest.serial else "parallel" if nest.explicit else "elements"
        counts = [self.text(axis.count) for axis in nest.axes]
        counts += [f"threads={nest.threads}"] if nest.threads else []
        head = f"for {self.joined(a.var for a in nest.axes) or '()'} in {kind}({', '.join(counts)})"
        for reduction in nest.reductions:
            op, identity = self.operation(reduction.reducer), self.text(reduction.reducer.identity)
            head += f" reduce({self.typed(reduction.var)}, {op}, {identity})"
        return head

    def operation(self, reducer: ir.Reducer) -> str:
        op = reducer.op if isinstance(reducer.op, str) else self.name(reducer.op)
        return op if reducer.commutative else f"{op} in order"

    def simple(self, stmt: ir.Stmt) -> str | None:
        match stmt:
            case ir.Let():
                return f"{self.typed(stmt.var)} = {self.text(stmt.value)}"
            case ir.Declare():
                return f"var {self.typed(stmt.name)}"
            case ir.Assign():
                return f"{self.part(self.name(stmt.var), stmt)} = {self.text(stmt.value)}"
            case ir.Fold():
                return f"fold({self.part(self.name(stmt.var), stmt)}, {self.text(stmt.value)})"
            case ir.Alloc():
                return f"{self.typed(stmt.buffer)} = alloc({self.joined(stmt.shape)})"
            case ir.View():
                window = self.joined([stmt.source, stmt.shape, stmt.origin, stmt.steps])
                return f"{self.name(stmt.buffer)} = view({window})"
            case ir.Store():
                return f"{self.place(stmt)} = {self.text(stmt.value)}"
            case ir.Scatter():
                return f"scatter_{stmt.op}({self.place(stmt)}, {self.text(stmt.value)})"
            case ir.Atomic():
                operands = self.joined(e for e in (stmt.expected, stmt.value) if e is not None)
                return f"{self.typed(stmt.var)} = atomic_{stmt.op}({self.place(stmt)}, {operands})"
            case ir.Break() | ir.Continue():
                return f"{type(stmt).__name__.lower()} {self.name(stmt.label)}"
            case ir.Return():
                return f"return {self.text(stmt.value)}"
            case ir.Check():
                parts = stmt.condition, "{}".join(stmt.failure.pieces), *stmt.values
                return f"check_{stmt.failure.kind}({self.joined(parts)})"
            case ir.Print():
                return f"print({self.joined(stmt.pieces)})"
        return None

    def function(self, function: ir.Function) -> Iterator[str]:
        params = ", ".join(map(self.typed, function.params))
        return self.suite(f"def {self.name(function)}({params}) -> {function.type}", function.body)

    def kernel(self, kernel: ir.Kernel) -> Iterator[str]:
        params = [self.typed(param) for param in kernel.params]
        params += [f"{self.typed(var)} = uniform({key!r})" for key, var in kernel.uniforms]
        params += [f"region={self.text(kernel.region)}"] if kernel.region else []
        yield from self.suite(f"kernel {kernel.name}({', '.join(params)})", kernel.body)
        if kernel.results:
            results = self.joined(kernel.results)
            yield f"    return ({results},)" if kernel.returns_tuple else f"    return {results}"
