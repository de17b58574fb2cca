"""Which races are compile errors, and when one view may be passed twice."""

import dataclasses

import numpy as np
import pytest
from gk.dsl import ir
from gk.dsl.analysis.ownership import doubtful_loops
from gk.dsl.analysis.races import check_races, touches_own_element
from gk.dsl.errors import SanitizerError
from gk.dsl.ir import build
from gk.dsl.ir.build import index, op
from gk.dsl.ir.show import show
from gk.dsl.types import I64
from trees import (
    AFFINE,
    ALIAS,
    DATA,
    SUM,
    WRITE,
    L,
    N,
    Y,
    call,
    dim,
    kernel_of,
    load,
    loop,
    parallel,
    store,
    var,
)

A, M = ir.Buffer("a", I64, 2), var("m")
P = ir.Buffer("p", AFFINE, 1)


def plus(i, k):
    return op("add", i, k)


def shift(k):
    return lambda i: [store(Y, [i], load(Y, plus(i, k)))]


def first(i):
    return [store(Y, [0], i)]


@pytest.mark.parametrize(
    ("nest", "races"),
    [
        (parallel([N], first), True),
        (parallel([1], first), False),
        (parallel([op("min", N, 1)], first), False),
        (parallel([op("max", op("sub", N, 1), 0)], shift(-1), start=1), True),
        (parallel([N], shift(-1), start=M), True),
        (parallel([N], shift(0)), False),
        (parallel([4], shift(4)), False),
        (parallel([5], shift(4)), True),
        (parallel([N], shift(1), step=2), False),
        (parallel([N], shift(2), step=2), True),
        (parallel([N], shift(M)), False),
        (parallel([N], lambda i: [store(Y, [i], load(Y, 0))]), True),
        (parallel([N], lambda i: [store(Y, [i], load(Y, 0))], start=1), False),
        (parallel([N], lambda i: [store(Y, [op("mul", i, 2)], load(Y, i))]), True),
        (parallel([N], lambda i: [ir.If(DATA, (store(Y, [0], i),))]), False),
        (parallel([N], lambda i: [ir.Scope(L, (*first(i), ir.Break(L)))]), True),
        (parallel([N], lambda i: [ir.Scope(L, (ir.If(DATA, (ir.Break(L),)), *first(i)))]), False),
        (
            parallel([N], lambda i: [store(Y, [i], build.select(op("lt", i, M), load(Y, 0), i))]),
            False,
        ),
        (parallel([N], lambda i: [WRITE, WRITE]), False),
        (parallel([N], lambda i: [WRITE, dataclasses.replace(WRITE, op="max")]), True),
        (parallel([N], lambda i: [WRITE, store(A, [i, 0], load(Y, 0))]), True),
        (parallel([N], lambda i: [ir.Alloc(ALIAS, (N,)), store(ALIAS, [0], i)]), False),
        (parallel([N], lambda i: [store(P, [i], load(P, 0, path=("a",)), ("b",))]), False),
        (parallel([N], lambda i: [store(P, [i], load(P, 0, path=("a",)), ("a",))]), True),
        (parallel([N, N], lambda i, j: [store(A, [i, j], load(A, j, i))]), True),
        (parallel([N, N], lambda i, j: [store(Y, [i], j)]), True),
        (parallel([N, 1], lambda i, j: [store(Y, [i], j)]), False),
        (parallel([N], lambda i: [store(A, [i, i], load(A, i, plus(i, 1)))]), False),
        (parallel([N], lambda i: [store(A, [i, 0], load(A, plus(i, 1), 1))]), False),
        (parallel([N], lambda i: [parallel([M], lambda j: [store(Y, [j], i)])]), True),
        (parallel([N], lambda i: [parallel([M], lambda j: [store(Y, [i], j)])]), True),
        (
            parallel([N], lambda i: [parallel([M], lambda j: [store(Y, [i], j)], serial=True)]),
            False,
        ),
        (parallel([N], lambda i: [parallel([M], lambda j: [store(A, [i, j], j)])]), False),
        (parallel([N], lambda i: [loop(plus(i, 1), lambda k: [store(Y, [k], i)], start=i)]), False),
        (parallel([N], lambda i: [loop(i, lambda k: [store(A, [i, k], load(A, k, i))])]), False),
        (dataclasses.replace(parallel([N], first), explicit=False), False),
    ],
)
def test_which_races_are_compile_errors(nest, races):
    kernel = kernel_of([N, M, Y, A, P], [nest])
    assert [d.span.line for d in check_races(kernel, doubtful_loops(kernel.body))] == [2] * races


def test_compile_time_races_are_those_that_the_sanitizer_sees():
    rng = np.random.default_rng(2)
    seen = set()
    for _ in range(300):

        def body(i, j):
            at = [plus([i, j, index(0)][rng.integers(3)], int(rng.integers(3))) for _ in range(4)]
            return [store(A, at[:2], load(A, *at[2:]))]

        kernel = kernel_of([A], [parallel(rng.integers(0, 4, 2).tolist(), body, start=1)])
        try:
            call(kernel, np.zeros((8, 8), np.int64), sanitize=True)
            raced = False
        except SanitizerError:
            raced = True
        assert bool(check_races(kernel, doubtful_loops(kernel.body))) == raced, show(kernel)
        seen.add(raced)
    assert seen == {False, True}


def scale(*at):
    return [store(A, at, op("mul", load(A, *at), 2))]


def softmax(r):
    total = parallel([M], lambda j: [ir.Fold(SUM.var, load(A, r, j))], SUM)
    return [total, parallel([M], lambda j: [store(A, [r, j], op("sub", load(A, r, j), SUM.var))])]


def in_turn(nest):
    return dataclasses.replace(nest, serial=True)


def tiles(width):
    return parallel([N], lambda p: [parallel([width], lambda i: scale(plus(p, i), 0))], step=8)


@pytest.mark.parametrize(
    ("nest", "allowed"),
    [
        (parallel([N, M], scale), True),
        (parallel([N, M], scale, start=1, step=M), True),
        (parallel([N, M], lambda i, j: scale(plus(op("mul", i, M), j), 0)), True),
        (parallel([N, M], lambda i, j: scale(plus(i, j), 0)), False),
        (parallel([N, M], lambda i, j: scale(i, 0)), False),
        (parallel([N, 1], lambda i, j: scale(i, 0)), True),
        (parallel([N], lambda i: scale(op("mul", i, M), 0)), False),
        (parallel([N], lambda i: scale(load(Y, i), 0)), False),
        (parallel([N, M], lambda i, j: [store(A, [i, j], load(A, j, i))]), False),
        (parallel([N], lambda i: [store(A, [i, 0], load(A, op("spread", i, dim(A)), 0))]), True),
        (parallel([N], lambda i: [store(Y, [i], load(A, 0, i))]), True),
        (parallel([N], lambda i: [loop(M, lambda k: scale(i, k))]), True),
        (parallel([N], softmax), True),
        (
            parallel([N], lambda r: [parallel([M], lambda j: [store(A, [r, j], load(A, r, 0))])]),
            False,
        ),
        (parallel([N], lambda r: [in_turn(stmt) for stmt in softmax(r)]), True),
        (tiles(8), True),
        (tiles(9), False),
    ],
)
def test_when_one_view_may_be_passed_twice(nest, allowed):
    assert touches_own_element(kernel_of([N, M, Y, A, A], [nest]), A) is allowed
