"""Rewrites a CPU's parallel loops with OpenCL's vector types, eight iterations at a time.

The drivers' own vectorisers give up on many loops, and each on different ones. This pass takes
loops of plain arithmetic on neighbouring elements, and leaves all others as they are. For `y[i] = a
* x[i]`:

    edge = first + (last - first) // 8 * 8
    for i in range(first, edge, 8):
        y[i:i + 8] = splat(a) * x[i:i + 8]
    for i in range(edge, last):
        y[i] = a * x[i]

Each value in the loop is one of three kinds:

- The same in every iteration, as `a` is. It stays a scalar, and is copied to all lanes (a splat)
  where a vector is needed.
- Moving: an integer that grows by a constant with each iteration, as `i` does. It stays a scalar
  too, and holds the first lane's value.
- Wide: any other value. It becomes a vector, and a bool becomes a mask.

An iteration gives the same bits in a vector as it does alone.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ....dsl import ir
from ....dsl.ir import build, walk
from ....dsl.ir.poly import Poly
from ....dsl.types import BOOL, F16, F32, F64, I32, Scalar, Type, is_integer, scalar
from ... import low
from ...low import WIDTH, Memory, Vector, vector_of
from ...lowering.context import Context

_ON_FLOATS = {"add", "sub", "mul", "div", "neg", "abs", "sqrt", "fma", "floor", "ceil", "trunc"}
_ON_FLOATS |= {"copysign"}
_ON_INTEGERS = {"add", "sub", "mul", "neg", "and", "or", "xor", "not", "min", "max"}
_FUNCTIONS = {"log", "tanh", "sin", "cos"}  # much faster on vectors
_TESTS = {"eq", "ne", "lt", "le", "gt", "ge"}
_MASK = vector_of(I32)  # -1 for true, 0 for false


class _Unsuited(Exception):
    """The loop does something that this pass cannot vectorise."""


def vectorise(context: Context, body: ir.Block) -> ir.Block:
    """Rewrites each `low.Independent` loop that suits."""

    def change(node: ir.Node) -> ir.Node | ir.Block:
        if isinstance(node, low.Independent):
            with suppress(_Unsuited):
                return _Loop(context, node).result()
        return node

    return walk.rewrite(body, change)


def match_functions(body: ir.Block) -> ir.Block:
    """Computes each scalar `log`, `sin` and the like as one lane of the vector function.

    On PoCL the scalar and the vector functions differ in their last bits. Without this, an
    element's result would depend on whether it fell in a vector or in a loop's tail.
    """

    def change(node: ir.Node) -> ir.Node:
        if isinstance(node, ir.Op) and node.name in _FUNCTIONS and node.type in (F32, F64):
            whole = _op(_vector(node.type), node.name, _splat(node.args[0]))
            return _op(node.type, "lane", whole, low.to(0, I32))
        return node

    return walk.rewrite(body, change)


def _op(type: Type, name: str, *args: ir.Expr) -> ir.Expr:
    return ir.Op(type, name, args)


def _vector(type: Type) -> Vector:
    if not isinstance(type, Scalar) or type.kind in ("bool", "complex") or type is F16:
        raise _Unsuited
    return vector_of(type)


def _test(name: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    assert isinstance(a.type, Vector)
    own = _op(vector_of(scalar("int", a.type.bits)), name, a, b)
    return own if own.type is _MASK else _op(_MASK, "cast", own)


def _choose(mask: ir.Expr, then: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
    assert isinstance(then.type, Vector)
    fitted = vector_of(scalar("int", then.type.bits))
    mask = mask if fitted is _MASK else _op(fitted, "cast", mask)
    return _op(then.type, "select", otherwise, then, mask)


def _extreme(name: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """A float `min` or `max` that keeps NaN.

    Equal floats differ at most in the sign of a zero, so a tie is settled by combining their bits.
    """
    assert isinstance(a.type, Vector)
    bits = vector_of(scalar("uint", a.type.bits))
    signs = _op(bits, "or" if name == "min" else "and", *(_op(bits, "bitcast", x) for x in (a, b)))
    wins = _op(_MASK, "or", _test("lt" if name == "min" else "gt", a, b), _test("ne", a, a))
    return _choose(_test("eq", a, b), _op(a.type, "bitcast", signs), _choose(wins, a, b))


def _splat(value: ir.Expr) -> ir.Expr:
    if isinstance(value.type, Vector):
        return value
    if value.type is BOOL:
        return _op(_MASK, "splat", build.op("neg", build.cast(value, I32), exact=True))
    return _op(_vector(value.type), "splat", value)


class _Loop:
    """Vectorises one loop, or raises `_Unsuited`.

    `moving` has the step of each moving integer, and `wide` has the vector that replaces each wide
    variable. `totals` has the operator of each integer reduction.
    """

    def __init__(self, context: Context, loop: ir.For) -> None:
        self.loop, self.most_calls = loop, context.choices.vector_calls
        # PoCL vectorises its scalar `exp` by itself.
        exp = {"exp"} if context.target.vector_math_agrees else set()
        self.on_floats = _ON_FLOATS | _FUNCTIONS | exp
        self.inside = set(walk.bound(loop.body))
        self.moving: dict[ir.Expr, int] = {loop.var: 1}
        self.wide: dict[ir.Var, ir.Var] = {}
        self.totals: dict[ir.Var, str] = {}
        self.out: list[ir.Stmt] = []
        self.calls = 0
        self.retreat: ir.Label | None = None
        self.may_retreat = True  # nothing has been written yet, so the lanes can start again

    def result(self) -> ir.Block:
        if any(isinstance(expr.type, Vector) for expr in walk.find(self.loop, ir.Expr)):
            raise _Unsuited
        loop, body = self.loop, self._block(self.loop.body)
        if self.retreat:
            done, one = ir.Label(), replace(loop.var)
            each = walk.fresh(loop.body, {loop.var: one})
            singly = low.loop(one, loop.var, low.add(loop.var, WIDTH), each)
            body = (ir.Scope(done, (ir.Scope(self.retreat, (*body, ir.Break(done))), *singly)),)
        first, last = self._named(loop.start, "first"), self._named(loop.stop, "last")
        whole = low.mul(low.div(build.op("max", low.sub(last, first), 0), WIDTH), WIDTH)
        edge = self._named(low.add(first, whole), "edge")
        out = self.out
        joins = []
        for var, op in self.totals.items():
            wide = self.wide[var]
            out += (ir.Declare(wide), ir.Assign(wide, _splat(build.identity(op, var.type))))
            total: ir.Expr = var
            for k in range(WIDTH):
                total = build.op(op, total, _op(var.type, "lane", wide, low.to(k, I32)))
            joins.append(ir.Assign(var, total))
        out += (*low.loop(loop.var, first, edge, body, step=WIDTH, unroll=loop.unroll), *joins)
        return (*out, *(low.loop(loop.var, edge, last, loop.body) if edge != last else ()))

    def _block(self, block: ir.Block) -> ir.Block:
        outer, self.out = self.out, []
        for stmt in block:
            new = self._statement(stmt)
            self.out.append(new)
        inner, self.out = self.out, outer
        return tuple(inner)

    def _statement(self, stmt: ir.Stmt) -> ir.Stmt:
        match stmt:
            case ir.Let() if not self._varies(stmt.value) and not build.can_fail(stmt):
                return stmt
            case ir.Let() if step := self._step(stmt.value):
                self.moving[stmt.var] = step
                return stmt
            case ir.Let():
                value = self._expr(stmt.value)
                self.wide[stmt.var] = ir.Var(value.type, stmt.var.name)
                return replace(stmt, var=self.wide[stmt.var], value=value)
            case ir.Declare(name=ir.Var() as var):
                self.wide[var] = ir.Var(_vector(var.type), var.name)
                return ir.Declare(self.wide[var])
            case ir.Assign(path=(), guard=None):
                if stmt.var not in self.inside:
                    self._accumulate(stmt)
                stmt = replace(stmt, var=self.wide[stmt.var], value=self._expr(stmt.value))
                self.may_retreat &= not self.totals
                return stmt
            case ir.Store(path=(), guard=None) if self._stride(stmt) == 1:
                stmt = replace(stmt, value=self._expr(stmt.value))
                self.may_retreat = False
                return stmt
            case ir.For() if not self._varies((stmt.start, stmt.stop, stmt.step)):
                self.may_retreat &= not walk.holds(stmt, ir.Store) and self.inside.issuperset(
                    assign.var for assign in walk.find(stmt, ir.Assign)
                )
                return replace(stmt, body=self._block(stmt.body))
        raise _Unsuited

    def _accumulate(self, update: ir.Assign) -> None:
        """Gives each lane its own total, for a variable from outside the loop.

        Such a variable is a reduction's accumulator. Only integers qualify, since their order does
        not matter.
        """
        var, value = update.var, update.value
        if not is_integer(var.type) or not isinstance(value, ir.Op) or value.args[0] is not var:
            raise _Unsuited
        known = self.totals.setdefault(var, value.name)
        if known != value.name or known not in _ON_INTEGERS - {"sub", "neg", "not"}:
            raise _Unsuited
        self.wide.setdefault(var, ir.Var(_vector(var.type), f"{var.name}_lanes"))

    def _varies(self, tree: object) -> bool:
        return any(var in self.moving or var in self.wide for var in walk.find(tree, ir.Var))

    def _step(self, expr: ir.Expr) -> int | None:
        """How far an integer moves with each iteration, if that is a constant."""
        if not is_integer(expr.type):
            return None
        poly, step = Poly.of(expr, wrapping=False), 0
        for atom in filter(self._varies, poly.atoms):
            slope, poly = poly.split(atom) or (Poly.atom(atom), poly)
            if atom not in self.moving or slope.constant is None:
                return None
            step += slope.constant * self.moving[atom]
        return None if build.can_fail(expr) else step

    def _stride(self, access: ir.Load | ir.Store) -> int | None:
        plain = isinstance(access.buffer, Memory) and not access.buffer.bytewise
        _vector(access.buffer.type)
        return self._step(access.index[0]) if plain else None

    def _named(self, expr: ir.Expr, name: str = "lanes") -> ir.Expr:
        if not isinstance(expr, ir.Var | ir.Const):
            self.out.append(ir.Let(var := ir.Var(expr.type, name), expr))
            return var
        return expr

    def _expr(self, expr: ir.Expr) -> ir.Expr:
        if build.can_fail(expr):
            raise _Unsuited
        if not self._varies(expr):
            return _splat(expr)
        match expr:
            case ir.Var() if expr in self.wide:
                return self.wide[expr]
            case ir.Var():
                type = _vector(expr.type)
                ramp = _op(type, "ramp", build.const(expr.type, self.moving[expr]))
                return _op(type, "add", _splat(expr), ramp)
            case ir.Load(path=(), guard=None):
                return self._load(expr)
            # A vector computes both sides, so each must be safe whatever the condition is.
            case ir.Select() if all(map(_is_harmless, (expr.then, expr.otherwise))):
                return _choose(*map(self._expr, (expr.condition, expr.then, expr.otherwise)))
            case ir.Op():
                return self._operation(expr, [self._expr(arg) for arg in expr.args])
            case ir.Call():
                return self._call(expr)
        raise _Unsuited

    def _call(self, call: ir.Call) -> ir.Expr:
        """Inlines a helper that has no loops, and that branches only to call out for a rare case.

        The sine of a huge angle is such a case. If any lane takes the branch, the code retreats: it
        runs all eight iterations again, one at a time.
        """
        self.calls += 1
        params = {param: replace(param) for param in call.function.params}
        *stmts, last = walk.fresh(call.function.body, params)
        if self.calls > self.most_calls or not isinstance(last, ir.Return):
            raise _Unsuited
        self.inside.update(walk.bound(stmts))
        for stmt in (*map(ir.Let, params.values(), call.args), *stmts):
            if isinstance(stmt, ir.Let | ir.Declare | ir.Assign):
                new = self._statement(stmt)
            elif isinstance(stmt, ir.If) and not stmt.otherwise and walk.holds(stmt.then, ir.Call):
                if not self.may_retreat:
                    raise _Unsuited
                self.retreat = self.retreat or ir.Label("singly")
                taken = _op(BOOL, "any", self._expr(stmt.condition))
                new = ir.If(taken, (ir.Break(self.retreat),))
            else:
                raise _Unsuited
            self.out.append(new)
        return self._expr(last.value)

    def _load(self, load: ir.Load) -> ir.Expr:
        stride, type = self._stride(load), _vector(load.type)
        if stride == 1:
            return replace(load, type=type)
        if stride != 2 or getattr(load.buffer, "space", "") != "private":
            raise _Unsuited
        # A stride of 2 comes from a level of a reduction's tree, whose pairs start at even offsets.
        # So this loads 16 elements, and takes the even or the odd ones.
        odd = Poly.of(load.index[0], wrapping=False).offset % 2
        pairs = replace(load, type=vector_of(load.type, 2), index=(low.sub(load.index[0], odd),))
        return _op(type, "odd" if odd else "even", pairs)

    def _operation(self, op: ir.Op, args: list[ir.Expr]) -> ir.Expr:
        name, source, a = op.name, op.args[0].type, args[0]
        assert isinstance(source, Scalar)
        floats = source.kind == "float"
        if source is BOOL:
            if name in ("and", "or", "xor", "not"):
                return _op(_MASK, name, *args)
            if name == "cast":
                return _op(_vector(op.type), "cast", _op(_MASK, "neg", a))
        elif name in _TESTS:
            return _test(name, *args)
        elif name == "rsqrt":
            return _op(a.type, "div", _splat(build.const(source, 1)), _op(a.type, "sqrt", a))
        elif name == "isnan":
            return _test("ne", a := self._named(a), a)
        elif name in ("min", "max") and floats:
            return _extreme(name, self._named(a), self._named(args[1]))
        elif name == "abs" and source.kind == "int":
            return _op(a.type, "max", a := self._named(a), _op(a.type, "neg", a))
        elif name == "cast" and floats and is_integer(op.type):
            return self._saturate(self._named(a), source, _vector(op.type))
        elif name in ("cast", "bitcast") or name in (self.on_floats if floats else _ON_INTEGERS):
            return _op(_vector(op.type), name, *args)
        elif name in ("shl", "shr") and build.value_of(op.args[1]) in range(source.bits):
            return _op(a.type, name, *args)
        raise _Unsuited

    def _saturate(self, a: ir.Expr, source: Scalar, to: Vector) -> ir.Expr:
        """Converts floats to integers, clipped to the type's limits. NaN gives 0."""
        least, most = to.limits
        low_end, high_end = (_splat(build.const(source, n)) for n in (least, most + 1))
        inside = _op(_MASK, "and", _test("gt", a, low_end), _test("lt", a, high_end))
        result = _op(to, "cast", _choose(inside, a, _splat(build.const(source, 0))))
        for test, end, value in (("le", low_end, least), ("ge", high_end, most)):
            result = _choose(_test(test, a, end), _splat(build.const(to.item, value)), result)
        return result


def _is_harmless(expr: ir.Expr) -> bool:
    divides = any(op.name in ("floordiv", "mod") for op in walk.find(expr, ir.Op))
    return not divides and not walk.holds(expr, ir.Load, ir.Member, ir.Call)
