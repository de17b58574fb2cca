"""Short ways to write IR by hand, and to run it."""

from functools import reduce

import numpy as np
from gk.dsl import ir
from gk.dsl.interpreter import interpret
from gk.dsl.ir import build
from gk.dsl.ir.build import index, op
from gk.dsl.ir.show import show
from gk.dsl.ir.verify import verify
from gk.dsl.span import Source, Span
from gk.dsl.types import BOOL, F64, I8, I64, Struct

SOURCE = Source("t.gk", "\n".join(f"line {k}" for k in range(1, 20)))
AFFINE = Struct("Affine", (("tag", I8), ("a", F64), ("b", F64)))


def line(number):
    return Span(SOURCE, number, 1, number, 5)


def expr(value):
    return index(value) if isinstance(value, int) else value


def var(name="v", type=I64):
    return ir.Var(type, name)


def dim(buffer, axis=0):
    return ir.Dim(I64, buffer, axis)


def load(buffer, *at, path=(), on=1):
    type = reduce(build.member_type, path, buffer.type)
    return ir.Load(type, buffer, tuple(map(expr, at)), path, None, line(on))


def checked(buffer, at):
    failure = ir.Failure("bounds", ("index ", " of ", ""), line(3))
    guard = ir.InBounds(BOOL, (at,), (dim(buffer),), failure)
    return ir.Load(buffer.type, buffer, (at,), (), guard)


def store(buffer, at, value, path=(), on=2):
    return ir.Store(buffer, tuple(map(expr, at)), expr(value), path, span=line(on))


def check(condition, text="bad", kind="value"):
    return ir.Check(condition, ir.Failure(kind, (text,), line(4)))


def parallel(counts, body, *reductions, start=0, step=1, names="ijk", **options):
    """An explicit nest. `body` maps the indices to statements."""
    axes = tuple(ir.Axis(var(f"{i}_axis"), expr(n)) for i, n in zip(names, counts, strict=False))
    indices = [var(name) for name in names[: len(axes)]]
    lets = [
        ir.Let(i, op("add", start, op("mul", step, axis.var)))
        for i, axis in zip(indices, axes, strict=True)
    ]
    return ir.Nest(axes, (*lets, *body(*indices)), reductions, explicit=True, **options)


def loop(stop, body, start=0, step=1, label=None):
    k = var("k")
    return ir.For(k, expr(start), expr(stop), expr(step), tuple(body(k)), label)


def named(name, type):
    return ir.Reduction(var("total", type), ir.Reducer(name, build.identity(name, type)))


def kernel_of(params, body, *results):
    kernel = ir.Kernel("k", tuple(params), tuple(body), results, len(results) > 1, span=line(1))
    verify(kernel)
    return kernel


def call(kernel, *args, sanitize=False):
    assert show(kernel).startswith("kernel k(")
    return interpret(kernel, [np.asarray(arg) for arg in args], {}, (), sanitize=sanitize)


def whole(buffer, source, start=0, step=1):
    return ir.View(buffer, source, (index(4),), (index(start),), ((index(step),),))


V, N, Y, L = var("v"), var("n"), ir.Buffer("y", I64, 1), ir.Label()
SUM = named("add", I64)
WRITE = ir.Scatter(Y, (index(0),), index(1), "add", span=line(2))
DATA = op("gt", load(Y, 1), 0)
ALIAS = ir.Buffer("alias", I64, 1)
