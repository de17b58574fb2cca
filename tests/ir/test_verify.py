"""The IR as text, and the check of its invariants."""

from functools import reduce

import pytest
from gk.codegen import plan
from gk.dsl import ir
from gk.dsl.ir.build import const, op
from gk.dsl.ir.show import show
from gk.dsl.types import I32, I64
from trees import (
    SUM,
    L,
    N,
    V,
    Y,
    kernel_of,
    loop,
    parallel,
    store,
    var,
)


def test_show_gives_distinct_names_and_needed_brackets():
    a, b, c, y = var("t"), var("t"), var("t_2"), ir.Buffer("y", I64, 1)
    value = op("mul", op("sub", a, op("sub", b, c)), 2)
    assert show(kernel_of([a, b, c, y], [ir.If(op("lt", a, b), (store(y, [0], value),))])) == (
        "kernel k(t: i64, t_2: i64, t_2_2: i64, y: i64[:]):\n"
        "    if t < t_2:\n"
        "        y[0] = (t - (t_2 - t_2_2)) * 2"
    )


def test_show_lays_out_nodes_it_does_not_know():
    y = ir.Buffer("y", I64, 1)
    nest = parallel([3], lambda i: [store(y, [i], plan.Misalignment(I64, y))])
    text = show(
        (plan.Launch(plan.Site("fill", nest, (y,), frozenset({y}), ()), (y,)), plan.Free(y))
    )
    assert text.startswith("Launch(site=Site(name='fill', buffers=[y], written={y}")
    assert text.endswith("        y[i] = Misalignment(buffer=y)\nFree(buffer=y)")


SET = ir.Assign(V, N)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ([store(Y, [0], V)], "v is not in scope"),
        ([ir.Scope(L, (ir.Let(V, N),)), store(Y, [0], V)], "v is not in scope"),
        ([ir.Scope(L, (ir.Let(V, N),)), ir.Let(V, N)], "v is bound twice"),
        ([ir.Let(V, N), SET], "not declared"),
        ([ir.Declare(V), ir.If(op("lt", N, 0), (SET,)), store(Y, [0], V)], "before it is assigned"),
        ([ir.Declare(V), loop(N, lambda k: [SET]), store(Y, [0], V)], "before it is assigned"),
        ([ir.Declare(V), parallel([2], lambda i: [SET])], "from outside the nest"),
        ([store(Y, [0], const(I32, 1))], "is i32 where i64 belongs"),
        ([store(Y, [0, 0], 1)], "2 operands where 1"),
        ([store(Y, [0], ir.Op(I64, "sqrt", (N,)))], "sqrt does not take i64"),
        ([store(Y, [0], ir.Op(I64, "lt", (N, N)))], "gives bool"),
        ([store(Y, [0], 2**63)], "does not hold"),
        ([store(Y, [0], reduce(lambda e, _: op("neg", e), range(ir.DEEPEST), N))], "levels deep"),
        ([ir.Store(Y, (N,), N, (), op("lt", N, 1))], "conjunction of InBounds"),
        ([ir.Scope(L, (parallel([2], lambda i: [ir.Break(L)]),))], "label is not around"),
        ([ir.Scope(L, (ir.Continue(L),))], "only a loop"),
        ([ir.Return(N)], "a kernel returns"),
        ([ir.Let(V, ir.Call(I64, ir.Function("f", (), I64, ()), ()))], "does not end in a return"),
        ([parallel([2], lambda i: [store(Y, [i], SUM.var)], SUM)], "total is not in scope"),
        ([parallel([2], lambda i: [parallel([2], lambda j: [ir.Fold(SUM.var, j)])], SUM)], "inner"),
        ([parallel([2], lambda i: [], serial=True)], "not inside another"),
        (
            [parallel([2], lambda i: [parallel([2], lambda j: [parallel([], list)])])],
            "two parallel",
        ),
    ],
)
def test_verify_refuses(body, complaint):
    with pytest.raises(AssertionError, match=complaint):
        kernel_of([N, Y], body)


def test_verify_shows_the_statement():
    with pytest.raises(AssertionError, match=r"kernel k at t\.gk:2: .*\n    y\[0\] = v"):
        kernel_of([Y], [store(Y, [0], V)])
