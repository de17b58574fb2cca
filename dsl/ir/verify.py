"""Checks the invariants that `ir` states. A failure is a bug in the compiler, not in a program.

With `GK_VERIFY=1` in the environment, the compiler checks the result of every pass.
"""

from __future__ import annotations

import math
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from weakref import WeakSet

from .. import ir
from ..types import BOOL, F16, I64, Fixed, Scalar, Type, is_integer, member_type, members
from . import build, effects, ops, walk
from .show import show
from .unwritten import unwritten_reads

_Name = ir.Var | ir.Buffer
# The declared names that are set on every path to some point, or None if the point is unreachable.
_Set = frozenset[_Name] | None

_SCATTERS = ("add", "min", "max", "and", "or", "xor")
_ATOMICS = ("add", "min", "max", "exchange", "cas", "load")
_COMPOSITES = {"scan": 1, "exclusive_scan": 1, "matmul": 2}  # with the number of operands

# The functions that each verifier has accepted. A function never changes, and most passes keep it.
_passed: defaultdict[type[Verifier], WeakSet[ir.Function]] = defaultdict(WeakSet)
# The latest tables that were accepted. One may have millions of elements.
_tables: deque[ir.Const] = deque(maxlen=16)
# The last kernel that `verify_pass` found to keep the invariants, with its verifier.
_latest: tuple[type[Verifier] | None, ir.Kernel] | None = None


def is_wanted() -> bool:
    return os.environ.get("GK_VERIFY", "0") not in ("", "0")


def verify(kernel: ir.Kernel, checker: type[Verifier] | None = None) -> None:
    """Raises AssertionError, with the offending statement, if `kernel` breaks an invariant."""
    checker = checker or Verifier
    checker(f"kernel {kernel.name}", None).kernel(kernel)
    for function in walk.functions((kernel.body, kernel.results)):
        if function not in _passed[checker]:
            checker(f"def {function.name}", function.type).function(function)
            _passed[checker].add(function)


def verify_pass(
    name: str, before: ir.Block, after: ir.Kernel, checker: type[Verifier] | None = None
) -> None:
    """Verifies the kernel that a pass made from the code `before`, if `GK_VERIFY` is set.

    It also fails if the pass moved a read of an array ahead of the first write. A program that
    already read an unwritten array is exempt, since that is the user's doing.
    """
    global _latest
    if not is_wanted():
        return
    if _latest != (checker, after):  # most passes find nothing to change in most kernels
        verify(replace(after, name=f"{after.name}, after the pass `{name}`"), checker)
        _latest = checker, after
    reads = [] if after.body is before else unwritten_reads(after.body)
    if reads and not unwritten_reads(before):
        raise AssertionError(
            f"bad IR in kernel {after.name}, after the pass `{name}`: {reads[0].buffer.name} "
            f"is read at {reads[0].span} before its storage is written"
        )


def _meet(states: Iterable[_Set]) -> _Set:
    """The names that are set on all of these paths."""
    reached = [state for state in states if state is not None]
    return reached[0].intersection(*reached) if reached else None


def _is_real(type: Type) -> bool:
    return isinstance(type, Scalar) and type.kind != "complex"


def _holds(type: Type, value: object) -> bool:
    """Whether `value` is a valid value for a `Const` of this type."""
    if type is I64 and value.__class__ is int:  # most constants
        return -(1 << 63) <= value < 1 << 63
    if isinstance(type, Fixed):  # checks each object once, as large arrays repeat them
        whole = isinstance(value, tuple) and len(value) == type.length
        items = {id(item): item for item in value} if isinstance(value, tuple) else {}
        return whole and all(_holds(type.item, item) for item in items.values())
    if not _is_real(type):
        parts = members(type)
        if not isinstance(value, tuple) or len(value) != len(parts):
            return False
        return all(_holds(part, item) for (_, part), item in zip(parts, value, strict=True))
    assert isinstance(type, Scalar)
    if value.__class__ is not {"bool": bool, "float": float}.get(type.kind, int):
        return False
    is_nan = isinstance(value, float) and math.isnan(value)
    return is_nan or build.const(type, value).value == value


class Verifier:
    """Checks one kernel or function. The code generator extends it for its own nodes."""

    def __init__(self, title: str, result: Type | None) -> None:
        self.title = title
        self.result = result  # the function's result type, or None in a kernel
        self.at: ir.Node | None = None
        self.params: set[_Name] = set()
        self.bound: set[_Name] = set()
        self.scope: dict[_Name, int] = {}  # with the number of nests around the binding
        self.declared: set[_Name] = set()
        self.assigned: _Set = frozenset()
        self.labels: dict[ir.Label, tuple[ir.Stmt, list[_Set]]] = {}
        self.nests: list[ir.Nest] = []

    def need(self, condition: object, complaint: str, *values: object) -> None:
        """`values` fill the `{}` in the complaint. That spares the formatting if all is well."""
        if not condition:
            complaint = complaint.format(*values) if values else complaint
            lines = [] if self.at is None else show(self.at).split("\n")[:8]
            span = f" at {self.at.span}" if isinstance(self.at, ir.Stmt) and self.at.span else ""
            head = f"bad IR in {self.title}{span}: {complaint}"
            raise AssertionError("\n    ".join([head, *lines]))

    def kernel(self, kernel: ir.Kernel) -> None:
        self.params = set(kernel.params)
        arrays = dict.fromkeys(p for p in kernel.params if isinstance(p, ir.Buffer))
        values = [p for p in kernel.params if isinstance(p, ir.Var)]
        region = [var for axis in kernel.region for var in axis]
        self.need(all(var.type is I64 for var in region), "a region is not i64")
        self.need(len(dict(kernel.uniforms)) == len(kernel.uniforms), "a uniform is listed twice")
        names: list[_Name] = [*arrays, *values, *region, *(var for _, var in kernel.uniforms)]
        for name in names:
            self.bind(name)
        for stmt in kernel.body:
            self.statement(stmt)
        self.need(kernel.returns_tuple or len(kernel.results) <= 1, "results need a tuple")
        for result in kernel.results:
            self.at = result
            if isinstance(result, ir.Buffer):
                self.read(result)
                self.need(result not in self.params, "an array result is a parameter")
            else:
                self.expr(result)

    def function(self, function: ir.Function) -> None:
        arrays = walk.holds(function.body, ir.Buffer, ir.Nest)
        self.need(not arrays, "a function holds an array or a nest")
        self.block(function.body, function.params)
        self.need(self.assigned is None, "a path does not end in a return")

    # Names

    def bind(self, name: _Name) -> None:
        self.need(name not in self.bound, "{} is bound twice", name.name)
        if isinstance(name, ir.Buffer):
            self.need(not isinstance(name.type, Fixed), f"{name.name} has fixed arrays as elements")
        self.bound.add(name)
        self.scope[name] = len(self.nests)

    def read(self, name: _Name) -> None:
        self.need(name in self.scope, "{} is not in scope", name.name)
        if name in self.declared and self.assigned is not None:
            self.need(name in self.assigned, "{} may be read before it is assigned", name.name)

    def assign(self, name: _Name) -> None:
        self.need(name in self.scope, f"{name.name} is not in scope")
        self.need(name in self.declared, f"{name.name} is assigned but not declared")
        self.need(self.scope[name] == len(self.nests), f"{name.name} is from outside the nest")
        if self.assigned is not None and name not in self.assigned:
            self.assigned |= {name}

    # Expressions

    def typed(self, exprs: Sequence[ir.Expr], types: Sequence[Type], depth: int = 1) -> None:
        if len(exprs) != len(types):
            self.need(False, f"{len(exprs)} operands where {len(types)} belong")
        for k, expr in enumerate(exprs):
            self.expr(expr, depth)
            if expr.type != (type := types[k]):
                self.need(False, f"{show(expr)} is {expr.type} where {type} belongs")

    def indices(self, exprs: Sequence[ir.Expr], count: int, depth: int = 1) -> None:
        self.typed(exprs, [I64] * count, depth)

    def is_guard(self, expr: ir.Expr) -> bool:
        match expr:
            case ir.Select():
                both = self.is_guard(expr.condition) and self.is_guard(expr.then)
                return both and expr.otherwise == build.FALSE
            case ir.Op(name="and"):
                return all(map(self.is_guard, expr.args))
        return isinstance(expr, ir.InBounds) or expr == build.TRUE

    def part(self, type: Type, path: ir.Path, guard: ir.Expr | None, depth: int = 1) -> Type:
        """The type at the end of `path`."""
        if guard is not None:
            self.typed([guard], [BOOL], depth)
            self.need(self.is_guard(guard), "a guard is not a conjunction of InBounds")
        for key in path:
            if isinstance(key, str):
                fields = () if isinstance(type, Fixed) else members(type)
                self.need(key in dict(fields), f"{type} has no field {key}")
            else:
                self.need(isinstance(type, Fixed), f"{type} has no items")
                self.indices([key], 1, depth)
            type = member_type(type, key)
        return type

    def place(self, node: ir.Load | ir.Store | ir.Scatter | ir.Atomic, depth: int = 1) -> Type:
        self.read(node.buffer)
        self.indices(node.index, node.buffer.rank, depth)
        return self.part(node.buffer.type, node.path, node.guard, depth)

    def operator(self, name: str, type: Type) -> None:
        kinds = ops.OPERATIONS[name].kinds
        takes = isinstance(type, Scalar) and type.kind in kinds
        self.need(takes, "{} does not take {}", name, type)

    def op(self, op: ir.Op, depth: int) -> Type:
        self.need(op.args, "{} has no operands", op.name)
        operand = op.args[0].type
        if op.name in ops.CONVERSIONS:
            self.typed(op.args, [operand], depth)
            self.need(_is_real(operand) and _is_real(op.type), f"{op.name} needs real scalars")
            same_size = operand.dtype.itemsize == op.type.dtype.itemsize
            self.need(op.name == "cast" or same_size, "bitcast changes the size")
            return op.type
        self.need(op.name in ops.OPERATIONS, "there is no operation {}", op.name)
        row = ops.OPERATIONS[op.name]
        self.typed(op.args, [operand] * row.arity, depth)
        self.operator(op.name, operand)
        self.need(op.name != "nextafter" or operand is not F16, "nextafter does not take f16")
        return BOOL if row.test else operand

    def const(self, const: ir.Const) -> None:
        is_table = isinstance(const.type, Fixed)
        if is_table and id(const) in map(id, _tables.copy()):
            return
        self.need(_holds(const.type, const.value), "{} does not hold {!r}", const.type, const.value)
        if is_table:
            _tables.append(const)

    def expr(self, expr: ir.Expr, depth: int = 1) -> None:
        if not isinstance(expr, ir.Expr):
            self.need(False, f"a {type(expr).__name__} is not an expression")
        if depth > ir.DEEPEST:
            self.need(False, f"an expression is more than {ir.DEEPEST} levels deep")
        depth += 1
        found = expr.type
        match expr:
            case ir.Var():
                self.read(expr)
            case ir.Const():
                self.const(expr)
            case ir.Op():
                found = self.op(expr, depth)
            case ir.Select():
                self.typed([expr.condition, expr.then, expr.otherwise], [BOOL, found, found], depth)
            case ir.Make():
                self.need(not _is_real(found), f"{found} has no members")
                self.typed(expr.items, [part for _, part in members(found)], depth)
            case ir.Member():
                self.expr(expr.value, depth)
                found = self.part(expr.value.type, expr.path, expr.guard, depth)
            case ir.Load():
                found = self.place(expr, depth)
            case ir.Dim():
                self.need(expr.buffer in self.params, f"{expr.buffer.name} is not a parameter")
                self.need(0 <= expr.axis < expr.buffer.rank, f"there is no axis {expr.axis}")
                found = I64
            case ir.Stride():
                self.read(expr.buffer)
                found = I64
            case ir.InBounds():
                self.indices(expr.index + expr.shape, 2 * len(expr.index), depth)
                self.message(expr.failure, 2 * len(expr.index))
                found = BOOL
            case ir.Call():
                self.typed(expr.args, [param.type for param in expr.function.params], depth)
                found = expr.function.type
            case _:
                self.need(False, f"a {type(expr).__name__} does not belong in a kernel")
        if found != expr.type:
            self.need(False, f"{show(expr)} gives {found} but is marked {expr.type}")

    def message(self, failure: ir.Failure, values: int) -> None:
        self.need(len(failure.pieces) == values + 1, f"a message does not take {values} values")

    def extents(self, exprs: Sequence[ir.Expr], count: int) -> None:
        self.indices(exprs, count)
        self.need(all((build.value_of(e) or 0) >= 0 for e in exprs), "an extent is negative")

    # Statements

    def block(
        self, block: ir.Block, binds: Iterable[ir.Var] = (), reads: Iterable[_Name] = ()
    ) -> None:
        """`binds` come into scope at the block's start, and `reads` must be in scope at its end."""
        self.need(isinstance(block, tuple), "a block is not a tuple")
        outside, at = len(self.scope), self.at
        for var in binds:
            self.bind(var)
        for stmt in block:
            self.statement(stmt)
        self.at = at
        for name in reads:
            self.read(name)
        while len(self.scope) > outside:
            self.scope.popitem()

    def labelled(self, stmt: ir.For | ir.Loop | ir.Scope, *binds: ir.Var) -> list[_Set]:
        """Checks the body, and returns the names that are set at each `Break` out of it."""
        label = stmt.label or ir.Label()
        self.need(label not in self.labels, f"label {label.name} is inside itself")
        self.labels[label] = stmt, []
        self.block(stmt.body, binds)
        return self.labels.pop(label)[1]

    def statement(self, stmt: ir.Stmt) -> None:
        self.need(isinstance(stmt, ir.Stmt), "a {} is not a statement", type(stmt).__name__)
        self.at, before = stmt, self.assigned
        match stmt:
            case ir.Let():
                self.typed([stmt.value], [stmt.var.type])
                self.bind(stmt.var)
            case ir.Declare():
                self.bind(stmt.name)
                self.declared.add(stmt.name)
            case ir.Assign():
                # Members are not told apart: setting one counts as setting the variable.
                self.typed([stmt.value], [self.part(stmt.var.type, stmt.path, stmt.guard)])
                self.assign(stmt.var)
            case ir.Alloc():
                self.extents(stmt.shape, stmt.buffer.rank)
                self.bind(stmt.buffer)
            case ir.View():
                self.view(stmt)
            case ir.Store():
                self.typed([stmt.value], [self.place(stmt)])
            case ir.Scatter():
                self.typed([stmt.value], [self.place(stmt)])
                self.need(stmt.op in (*_SCATTERS, "add_binned"), f"there is no scatter {stmt.op}")
                self.operator(stmt.op, stmt.value.type)
            case ir.Atomic():
                self.atomic(stmt)
            case ir.Update():
                self.update(stmt)
            case ir.If():
                self.typed([stmt.condition], [BOOL])
                self.block(stmt.then)
                after_then, self.assigned = self.assigned, before
                self.block(stmt.otherwise)
                self.assigned = _meet([after_then, self.assigned])
            case ir.For():
                self.need(is_integer(stmt.var.type), "a loop's index is not an integer")
                self.typed([stmt.start, stmt.stop, stmt.step], [stmt.var.type] * 3)
                self.need(build.value_of(stmt.step) != 0, "a loop's step is 0")
                self.labelled(stmt, stmt.var)
                bounds = [build.value_of(e) for e in (stmt.start, stmt.stop, stmt.step)]
                if None in bounds or not range(*bounds) or stmt.label:
                    self.assigned = before
            case ir.Loop():
                self.assigned = _meet(self.labelled(stmt))
            case ir.Scope():
                self.assigned = _meet([*self.labelled(stmt), self.assigned])
            case ir.Break() | ir.Continue():
                self.need(stmt.label in self.labels, "the label is not around it in this nest")
                target, breaks = self.labels[stmt.label]
                if isinstance(stmt, ir.Break):
                    breaks.append(before)
                else:
                    self.need(not isinstance(target, ir.Scope), "only a loop can continue")
                self.assigned = None
            case ir.Return():
                self.need(self.result, "a kernel returns")
                self.typed([stmt.value], [self.result or stmt.value.type])
                self.assigned = None
            case ir.Check():
                self.typed([stmt.condition], [BOOL])
                self.indices(stmt.values, len(stmt.values))
                self.message(stmt.failure, len(stmt.values))
                allowed = self.result is None or stmt.failure.kind == "assert"
                self.need(allowed, "a function holds a check that is not an assert")
            case ir.Print():
                for piece in stmt.pieces:
                    if not isinstance(piece, str):
                        self.expr(piece)
                        self.need(_is_real(piece.type), f"{piece.type} cannot be printed")
            case ir.Fold():
                self.fold(stmt)
            case ir.Nest():
                self.nest(stmt)
            case ir.Composite():
                self.composite(stmt)
            case _:
                self.need(False, f"a {type(stmt).__name__} does not belong in a kernel")

    def view(self, view: ir.View) -> None:
        self.read(view.source)
        self.need(view.buffer.type == view.source.type, "a view changes the type of elements")
        self.extents(view.shape, view.buffer.rank)
        self.need(len(view.steps) == view.buffer.rank, "a view needs a step for each axis")
        for subscripts in (view.origin, *view.steps):
            self.indices(subscripts, view.source.rank)
        self.assign(view.buffer)

    def atomic(self, atomic: ir.Atomic) -> None:
        type = self.place(atomic)
        self.need(atomic.op in _ATOMICS, f"there is no atomic {atomic.op}")
        self.need(_is_real(type) and atomic.var.type == type, "an atomic gives its real scalar")
        operands = [e for e in (atomic.value, atomic.expected) if e is not None]
        self.typed(operands, [type] * (2 if atomic.op == "cas" else 1))
        if atomic.op in ops.OPERATIONS:
            self.operator(atomic.op, type)
        self.bind(atomic.var)

    def update(self, update: ir.Update) -> None:
        where = update.buffer, update.index, update.path, update.guard
        type = self.place(ir.Load(update.var.type, *where))
        self.need(_is_real(type) and update.var.type == type, "an update gives its real scalar")
        outward: set[_Name] = set(effects.written(update.body))
        outward |= {assign.var for assign in walk.find(update, ir.Assign)}
        outward -= set(walk.bound(update.body))
        self.need(not outward and not effects.jumps_out(update), "an update has other effects")
        self.bind(update.var)
        self.block((*update.body, ir.Let(ir.Var(type, "new"), update.value)))

    def fold(self, fold: ir.Fold) -> None:
        reducers = {r.var: r.reducer for nest in self.nests[-1:] for r in nest.reductions}
        self.need(fold.var in reducers, f"{fold.var.name} is no reduction of the innermost nest")
        self.typed([fold.value], [self.part(fold.var.type, fold.path, fold.guard)])
        if fold.path:
            self.need(isinstance(reducers[fold.var].op, str), "a function folds whole values")
            self.need(_is_real(fold.value.type), "a fold's path does not pick one element")

    def reduction(self, reduction: ir.Reduction) -> None:
        reducer, type = reduction.reducer, reduction.var.type
        self.need(isinstance(reducer.identity, ir.Const), "an identity is not a constant")
        self.typed([reducer.identity], [type])
        if isinstance(reducer.op, ir.Function):
            types = [*(param.type for param in reducer.op.params), reducer.op.type]
            self.need(types == [type] * 3, f"{reducer.op.name} does not combine two of {type}")
        else:
            self.need(reducer.op in (*_SCATTERS, "mul"), f"there is no reduction {reducer.op}")
            self.operator(reducer.op, ir.element_of(type))
            exact = reducer.identity == build.identity(reducer.op, type)
            self.need(exact, f"this is not the identity of {reducer.op}")

    def composite(self, whole: ir.Composite) -> None:
        self.need(len(whole.operands) == _COMPOSITES.get(whole.op), f"{whole.op} has bad operands")
        self.need((whole.reducer is None) == (whole.op == "matmul"), "only a scan has a reducer")
        self.block(whole.setup, reads=whole.operands)
        for stmt in whole.body:
            self.statement(stmt)
        self.at = whole
        for result in whole.results:
            self.read(result)

    def is_axis(self, var: ir.Var) -> bool:
        return var.type is I64

    def nest(self, nest: ir.Nest) -> None:
        if nest.serial:
            self.need(self.nests, "a serial nest is not inside another")
        else:
            levels = 2 if nest.explicit else 3
            self.need(len(self.nests) < levels, "there are more than two parallel levels")
            self.need(not any(n.serial for n in self.nests), "a serial nest holds a parallel one")
        self.need(nest.threads is None or nest.threads > 0, "a group has no threads")
        self.need(all(self.is_axis(axis.var) for axis in nest.axes), "an axis is not i64")
        self.extents([axis.count for axis in nest.axes], len(nest.axes))
        for reduction in nest.reductions:
            self.reduction(reduction)
        outside = self.labels, self.assigned
        self.labels = {}
        self.nests.append(nest)
        self.block(nest.body, [axis.var for axis in nest.axes])
        self.nests.pop()
        self.labels, self.assigned = outside
        for reduction in nest.reductions:
            self.bind(reduction.var)
