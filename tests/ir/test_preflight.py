"""Checks that need no device data come before any write."""

import itertools

import numpy as np
import pytest
from gk.dsl import ir
from gk.dsl.ir import walk
from gk.dsl.ir.build import index, op
from gk.dsl.ir.show import show
from gk.dsl.ir.verify import verify
from gk.dsl.passes.preflight import hoist_checks
from trees import (
    ALIAS,
    DATA,
    SUM,
    WRITE,
    L,
    N,
    V,
    Y,
    call,
    check,
    dim,
    kernel_of,
    loop,
    parallel,
    store,
    whole,
)

SMALL = check(op("lt", N, 3))
COUNT = [ir.Declare(V), ir.Assign(V, index(0))]
BUMP = ir.Assign(V, op("add", V, 2))


def outcome(kernel, n, flag):
    out = np.array([0, flag, 0, 0])
    try:
        call(kernel, n, out)
    except ValueError as error:
        return str(error), out[0]
    return None, out[0]


@pytest.mark.parametrize(
    "body",
    [
        [WRITE, SMALL],
        [WRITE, ir.Let(V, op("mul", N, dim(Y))), check(op("lt", V, 9)), check(op("lt", N, 2), "2")],
        [WRITE, ir.If(op("ne", N, 4), (SMALL,), (WRITE,))],
        [loop(op("sub", N, 3), lambda k: [WRITE, SMALL])],
        [loop(3, lambda k: [WRITE, SMALL], start=N, step=-1)],
        [loop(N, lambda k: [check(op("lt", k, 3)), WRITE])],
        [*COUNT, loop(N, lambda k: [BUMP, WRITE, check(op("lt", V, 7))])],
        [
            *COUNT,
            ir.Loop(L, (ir.If(op("ge", V, N), (ir.Break(L),)), BUMP, WRITE)),
            check(op("lt", V, 4)),
        ],
        [ir.Scope(L, (WRITE, ir.If(op("eq", N, 4), (ir.Break(L),)), SMALL))],
        [loop(2, lambda k: [WRITE, ir.If(op("eq", N, 4), (ir.Continue(L),)), SMALL], label=L)],
        [loop(2, lambda k: [WRITE, SMALL, ir.If(DATA, (ir.Continue(L),))], label=L)],
        [ir.Scope(L, (ir.If(DATA, (ir.Break(L),)), WRITE)), SMALL],
        [ir.Declare(ALIAS), whole(ALIAS, Y), store(ALIAS, [0], 1), SMALL],
        [WRITE, parallel([op("mod", N, 2)], lambda i: [ir.Let(V, N), check(op("lt", V, 3))])],
        [parallel([2], lambda i: [WRITE, parallel([2], lambda j: [ir.Scope(L, (SMALL,))])])],
    ],
)
def test_an_error_in_host_values_comes_before_any_write(body):
    before = kernel_of([N, Y], body)
    after = hoist_checks(before)
    verify(after)
    assert hoist_checks(after) is after
    raised = 0
    for n, flag in itertools.product(range(7), range(2)):
        error, written = outcome(before, n, flag)
        assert outcome(after, n, flag) == (error, 0 if error else written)
        raised += bool(error)
    assert raised


@pytest.mark.parametrize(
    "body",
    [
        [SMALL, WRITE],
        [ir.If(op("lt", N, 9), (WRITE,), (SMALL,))],
        [ir.Alloc(ALIAS, (N,)), store(ALIAS, [0], 1), SMALL, WRITE],
        [WRITE, check(DATA)],
        [WRITE, ir.If(DATA, (SMALL,))],
        [ir.Scope(L, (WRITE, ir.If(DATA, (ir.Break(L),)), SMALL))],
        [loop(N, lambda k: [WRITE, check(op("lt", k, 3)), ir.If(DATA, (ir.Break(L),))], label=L)],
        [*COUNT, loop(N, lambda k: [WRITE, check(op("lt", V, 3)), ir.If(DATA, (BUMP,))])],
        [WRITE, parallel([N], lambda i: [ir.Fold(SUM.var, i)], SUM), check(op("lt", SUM.var, 3))],
        [parallel([N], lambda i: [WRITE, check(op("lt", i, 3)), ir.If(DATA, (SMALL,))])],
    ],
)
def test_checks_that_come_first_or_need_data_stay(body):
    kernel = kernel_of([N, Y], body)
    assert hoist_checks(kernel) is kernel


def test_an_invariant_check_is_made_once():
    body = [*COUNT, loop(N, lambda k: [BUMP, WRITE, check(op("gt", dim(Y), 3))])]
    head = hoist_checks(kernel_of([N, Y], body)).body
    assert show(head[0]) == "if 0 < n:\n    check_value(y.shape[0] > 3, 'bad')"
    assert not walk.holds(head[1:], ir.Check)
