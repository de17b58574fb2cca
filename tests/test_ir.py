"""The interpreter and the analyses, on IR that is built by hand."""

import dataclasses
import itertools
import re
from functools import reduce

import numpy as np
import pytest
from gk.codegen import plan
from gk.dsl import build, ir, order, walk
from gk.dsl.build import cast, const, index, op
from gk.dsl.errors import BoundsError, KernelAssertionError, SanitizerError
from gk.dsl.interpreter import interpret, machine
from gk.dsl.preflight import hoist_checks
from gk.dsl.races import check_races, touches_own_element
from gk.dsl.show import show
from gk.dsl.span import Source, Span
from gk.dsl.types import BOOL, C64, F32, F64, I8, I16, I32, I64, U8, Fixed, Struct
from gk.dsl.verify import verify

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


@pytest.fixture(params=["one batch", "small batches"])
def batches(request, monkeypatch):
    if request.param == "small batches":
        monkeypatch.setattr(machine, "_MOST_LANES", order.BLOCK)
        monkeypatch.setattr(machine, "_MOST_BYTES", 256)


def in_order(combine, identity, items, commutative=True):
    """`dsl.order`, word for word."""
    runs = [combine(identity, item) for item in items]
    if commutative:
        runs += [identity] * (-len(runs) % order.BLOCK)
        runs = [
            reduce(combine, runs[block + lane : block + order.BLOCK : order.LANES])
            for block in range(0, len(runs), order.BLOCK)
            for lane in range(order.LANES)
        ]
    while len(runs) > 1:
        runs += [identity] * (len(runs) % 2)
        runs = [combine(a, b) for a, b in zip(runs[::2], runs[1::2], strict=True)]
    return runs[0] if runs else identity


def noise(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


# The interpreter


@pytest.mark.parametrize("n", [0, 1, 2, 127, 129, 1023, 1024, 1025, 3000, 7 * 1024 + 5, 70001])
def test_a_float_sum_follows_the_order(n, batches):
    x, total = ir.Buffer("x", F32, 1), named("add", F32)
    nest = parallel([dim(x)], lambda i: [ir.Fold(total.var, load(x, i))], total)
    [found] = call(kernel_of([x], [nest], total.var), noise(n))
    assert found.shape == ()
    assert found.tobytes() == in_order(np.add, np.float32(-0.0), noise(n)).tobytes()


@pytest.mark.parametrize("serial", [False, True])
def test_inner_sums_of_ragged_rows(serial, batches):
    x, y, n = ir.Buffer("x", F32, 2), ir.Buffer("y", F32, 1), ir.Buffer("n", I64, 1)
    total = named("add", F32)

    def row(r):
        inner = parallel(
            [load(n, r)], lambda j: [ir.Fold(total.var, load(x, r, j))], total, serial=serial
        )
        return [inner, store(y, [r], total.var)]

    lengths, data = [300, 0, 1100, 5, 300, 1100, 1], noise(7, 1100)
    out = np.ones(7, np.float32)
    call(kernel_of([x, y, n], [parallel([dim(y)], row)]), data, out, lengths)
    zero = np.float32(-0.0)
    rows = [data[r, :length] for r, length in enumerate(lengths)]
    right = [reduce(np.add, r, zero) if serial else in_order(np.add, zero, r) for r in rows]
    assert out.tobytes() == np.array(right).tobytes()


@pytest.mark.parametrize("commutative", [False, True])
def test_a_function_reduces_structs_in_the_order(commutative, batches):
    f, g = var("f", AFFINE), var("g", AFFINE)
    fa, fb, ga, gb = (build.member(v, name) for v in (f, g) for name in "ab")
    both = build.make(AFFINE, [const(I8, 0), op("mul", fa, ga), op("add", op("mul", ga, fb), gb)])
    compose = ir.Function("compose", (f, g), AFFINE, (ir.Return(both),))
    reducer = ir.Reducer(compose, ir.Const(AFFINE, (0, 1.0, 0.0)), commutative)
    x, total = ir.Buffer("x", AFFINE, 1), ir.Reduction(var("total", AFFINE), reducer)
    nest = parallel([dim(x)], lambda i: [ir.Fold(total.var, load(x, i))], total)
    data = np.zeros(3333, AFFINE.dtype)
    data["a"], data["b"] = 1 + noise(3333) / 100, noise(3333)[::-1]
    [found] = call(kernel_of([x], [nest], total.var), data)
    right = in_order(
        lambda f, g: (0, f[1] * g[1], g[1] * f[2] + g[2]), (0, 1.0, 0.0), data.tolist(), commutative
    )
    assert found.dtype == AFFINE.dtype
    assert found.item() == right


def test_folds_into_elements_of_a_fixed_array(batches):
    x, bins = ir.Buffer("x", I64, 1), named("add", Fixed(I64, 5))
    nest = parallel([dim(x)], lambda i: [ir.Fold(bins.var, i, (load(x, i),))], bins)
    data = np.arange(2500) ** 2 % 5
    [found] = call(kernel_of([x], [nest], bins.var), data)
    assert found.tolist() == np.bincount(data, np.arange(2500), 5).tolist()


def test_lanes_leave_loops_and_functions_at_their_own_time():
    n, now, steps, label = var("n"), var("now"), var("steps"), ir.Label()
    halve = (ir.Assign(now, op("floordiv", now, 2)), ir.Continue(label))
    body = (
        ir.If(op("le", now, 1), (ir.Break(label),)),
        ir.If(op("gt", steps, 50), (ir.Return(index(-1)),)),
        ir.Assign(steps, op("add", steps, 1)),
        ir.If(op("eq", op("mod", now, 2), 0), halve),
        ir.Assign(now, op("add", op("mul", now, 3), 1)),
    )
    start = (ir.Declare(now), ir.Declare(steps), ir.Assign(now, n), ir.Assign(steps, index(0)))
    collatz = ir.Function("collatz", (n,), I64, (*start, ir.Loop(label, body), ir.Return(steps)))
    y = ir.Buffer("y", I64, 1)
    nest = parallel([dim(y)], lambda i: [store(y, [i], ir.Call(I64, collatz, (i,)))])

    def model(n):
        for steps in range(52):
            if n <= 1:
                return steps
            n = 3 * n + 1 if n % 2 else n // 2
        return -1

    out = np.zeros(200, np.int64)
    call(kernel_of([y], [nest]), out)
    assert out.tolist() == [model(n) for n in range(200)]


def test_for_is_pythons_range():
    big = 2**63 - 1
    ends = [-big - 1, -7, 0, 5, big]
    cases = [
        bounds
        for bounds in itertools.product(ends, ends, [-big - 1, -(2**62), -3, -1, 1, 2, 2**62, big])
        if len(range(*bounds)[:20]) < 20
    ]
    x, y, mix = ir.Buffer("x", I64, 2), ir.Buffer("y", I64, 1), var()

    def body(i):
        start, stop, step = (load(x, i, k) for k in range(3))
        each = loop(stop, lambda k: [ir.Assign(mix, op("add", op("mul", mix, 3), k))], start, step)
        return [ir.Declare(mix), ir.Assign(mix, index(1)), each, store(y, [i], mix)]

    out = np.zeros(len(cases), np.int64)
    call(kernel_of([x, y], [parallel([dim(y)], body)]), cases, out)
    right = [const(I64, reduce(lambda m, k: 3 * m + k, range(*c), 1)).value for c in cases]
    assert out.tolist() == right


def test_only_lanes_that_get_there_fail_or_print(capsys):
    x, y = ir.Buffer("x", I64, 1), ir.Buffer("y", I64, 1)

    def shifted(limit):
        def body(i):
            value = build.select(op("lt", i, limit), checked(x, op("add", i, 2)), index(-1))
            said = ir.Print(("i = ", i, " ", const(F32, 0.1), " ", build.TRUE))
            return [store(y, [i], value), ir.If(op("eq", i, 3), (said,))]

        return kernel_of([x, y], [parallel([dim(y)], body)])

    out = np.zeros(4, np.int64)
    call(shifted(2), [5, 6, 7, 8], out)
    assert out.tolist() == [7, 8, -1, -1]
    assert capsys.readouterr().out == "i = 3 0.100000001 True\n"
    with pytest.raises(BoundsError, match=r"t\.gk:3: index 4 of 4"):
        call(shifted(4), [5, 6, 7, 8], out)


@pytest.mark.parametrize("at", [(-1, 0), (0, 3), (2, 0)])
def test_an_unguarded_access_never_wraps(at):
    y, out = ir.Buffer("y", I64, 2), np.zeros((2, 3), np.int64)
    with pytest.raises(BoundsError, match=r"t\.gk:2: unchecked index .* 'y' of shape \(2, 3\)"):
        call(kernel_of([y], [store(y, at, 1)]), out)
    assert not out.any()


def test_a_failed_check_gives_the_values_of_its_lane():
    failure = ir.Failure("assert", ("at ", ""), line(5))
    nest = parallel([9], lambda i: [ir.Check(op("lt", i, 6), failure, (i,))])
    with pytest.raises(KernelAssertionError, match=r"t\.gk:5: at 6"):
        call(kernel_of([], [nest]))


def test_arguments_of_any_strides_and_byte_order():
    x, y = ir.Buffer("x", I32, 2), ir.Buffer("y", I32, 2)
    nest = parallel([3, 4], lambda i, j: [store(y, [i, j], op("abs", load(x, i, j)))])
    data = -np.arange(24).astype(">i4").reshape(4, 6).T[::-2]
    records = np.zeros((4, 3), [("pad", "u1"), ("y", "i4")])
    call(kernel_of([x, y], [nest]), data, records["y"].T)
    assert records["y"].T.tolist() == (-data).tolist()
    assert not records["pad"].any()


def test_values_copy_and_paths_reach_into_them():
    inner = Struct("Inner", (("n", I16), ("z", C64), ("w", Fixed(F32, 2))))
    outer = Struct("Outer", (("flag", BOOL), ("items", Fixed(inner, 3))))
    x, y = ir.Buffer("x", outer, 1), ir.Buffer("y", outer, 1)
    now, before = var("now", outer), var("before", outer)

    def body(i):
        return [
            ir.Declare(now),
            ir.Assign(now, load(x, i)),
            ir.Assign(now, cast(i, F32), ("items", i, "z", "imag")),
            ir.Let(before, now),
            ir.Assign(now, const(F32, 9), ("items", i, "w", index(1))),
            store(x, [i], before),
            store(y, [i], now),
            store(y, [i], build.TRUE, ("flag",)),
        ]

    first, second = np.zeros((2, 3), outer.dtype)
    call(kernel_of([x, y], [parallel([3], body)]), first, second)
    assert (first["items"]["z"] == np.diag([0, 1j, 2j])).all()
    assert not first["items"]["w"].any()
    assert (second["items"]["w"] == np.eye(3)[..., None] * [0, 9]).all()
    assert second["flag"].all()


def whole(buffer, source, start=0, step=1):
    return ir.View(buffer, source, (index(4),), (index(start),), ((index(step),),))


def test_lanes_may_view_different_arrays():
    a, b, seen = (ir.Buffer(name, I64, 1) for name in ("a", "b", "seen"))

    def body(i):
        pick = ir.If(op("lt", i, 2), (whole(seen, a),), (whole(seen, b, 3, -1),))
        return [ir.Declare(seen), pick, store(seen, [i], op("add", load(seen, i), i))]

    first, second = np.full(4, 10), np.full(4, 20)
    call(kernel_of([a, b], [parallel([4], body)]), first, second, sanitize=True)
    assert (first.tolist(), second.tolist()) == ([10, 11, 10, 10], [23, 22, 20, 20])


def test_a_view_outlives_its_allocation_and_is_returned():
    x, u, new = (ir.Buffer(name, I64, 1) for name in ("x", "u", "new"))
    fill = parallel([4], lambda i: [store(new, [i], op("add", load(u, i), i))])
    rounds = loop(3, lambda k: [ir.Alloc(new, (index(4),)), fill, whole(u, new, 3, -1)])
    [found] = call(kernel_of([x], [ir.Declare(u), whole(u, x), rounds], u), [1, 20, 300, 4000])
    assert found.tolist() == [4006, 305, 24, 4]


def transpose(skip_column=None):
    a, b, tile = (ir.Buffer(name, F32, 2) for name in ("a", "b", "tile"))

    def group(p, q):
        def fill(i, j):
            put = store(tile, [i, j], load(a, op("add", p, i), op("add", q, j)))
            return [put if skip_column is None else ir.If(op("ne", j, skip_column), (put,))]

        def drain(i, j):
            return [store(b, [op("add", q, i), op("add", p, j)], load(tile, j, i, on=7))]

        shape = (index(4), index(5))
        return [ir.Alloc(tile, shape), parallel([4, 4], fill), parallel([4, 4], drain)]

    return kernel_of([a, b], [parallel([3, 5], group, step=4, names="pq")])


def test_a_group_has_its_own_arrays_and_its_phases_do_not_race(batches):
    out = np.zeros((20, 12), np.float32)
    call(transpose(), noise(12, 20), out, sanitize=True)
    assert (out == noise(12, 20).T).all()


def test_memory_never_written_is_junk_and_the_sanitizer_says_so():
    out = np.zeros((20, 12), np.float32)
    call(transpose(2), noise(12, 20), out)
    assert (abs(out[2]) > 1e6).all()
    message = "t.gk:7: iteration (p=0, q=0, i=2, j=0) reads tile[0, 2], which was never written"
    with pytest.raises(SanitizerError, match=re.escape(message)):
        call(transpose(2), noise(12, 20), out, sanitize=True)


@pytest.mark.parametrize("name", ["min", "max"])
def test_scatters_order_zeros_and_keep_nan(name):
    x, y = ir.Buffer("x", F32, 2), ir.Buffer("y", F32, 1)
    nest = parallel([dim(y), 2], lambda i, j: [ir.Scatter(y, (i,), load(x, i, j), name)])
    cases = np.array(list(itertools.product([0.0, -0.0, 1, -1, np.nan], repeat=3)), np.float32)
    out = cases[:, 2].copy()
    call(kernel_of([x, y], [nest]), cases, out, sanitize=True)
    pick = {"min": min, "max": max}[name]
    for row, found in zip(cases, out, strict=True):
        right = pick(row, key=lambda v: (v, not np.signbit(v)))
        assert np.isnan(found) if np.isnan(row).any() else found.tobytes() == right.tobytes()


def test_atomics_hand_out_tickets_and_a_lock_does_not_hang():
    state, y = ir.Buffer("state", I64, 1), ir.Buffer("y", I64, 1)
    ticket, held, label = var(), var(), ir.Label()
    acquire = ir.Atomic(held, state, (index(1),), index(1), "cas", index(0))

    def body(i):
        return [
            ir.Atomic(ticket, state, (index(0),), index(1), "add"),
            store(y, [ticket], i),
            ir.Loop(label, (acquire, ir.If(op("eq", held, 0), (ir.Break(label),)))),
            store(state, [2], op("add", load(state, 2), i)),
            ir.Atomic(var(), state, (index(1),), index(0), "exchange"),
        ]

    cells, out = np.zeros(3, np.int64), np.zeros(50, np.int64)
    call(kernel_of([state, y], [parallel([50], body)]), cells, out)
    assert cells.tolist() == [50, 0, sum(range(50))]
    assert sorted(out) == list(range(50))


def test_uniforms_regions_and_arrays_of_no_axes():
    table, region = var("table", Fixed(U8, 2)), (var(), var(), var())
    cell = ir.Buffer("cell", U8, 0)
    body = (ir.Alloc(cell, ()), store(cell, [], build.member(table, 1)))
    kernel = ir.Kernel("k", (), body, (cell, table, region[2]), True, (("m.t", table),), (region,))
    verify(kernel)
    found = interpret(kernel, [], {"m.t": np.array([3, 4], np.uint8)}, [(0, 9, 2)])
    assert [result.tolist() for result in found] == [4, [3, 4], 2]


def test_the_sanitizer_finds_a_race_between_batches(batches):
    y = ir.Buffer("y", I64, 1)

    def body(i):
        return [ir.If(op("eq", i, 4001), (store(y, [0], load(y, 7, on=9)),)), store(y, [i], i)]

    kernel = kernel_of([y], [parallel([2500], body, start=1, step=2)])
    with pytest.raises(SanitizerError, match=r"race on y\[7\]") as caught:
        call(kernel, np.zeros(5000, np.int64), sanitize=True)
    assert re.search(r"t\.gk:9: .*\(i=4001\) reads", str(caught.value))
    assert re.search(r"t\.gk:2: .*\(i=7\) writes", str(caught.value))


# Text and invariants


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
    nest = parallel([3], lambda i: [store(y, [i], plan.Stride(I64, y, 0))])
    text = show(
        (plan.Launch(plan.Site("fill", nest, (y,), frozenset({y}), ()), (y,)), plan.Free(y))
    )
    assert text.startswith("Launch(site=Site(name='fill', buffers=[y], written={y}")
    assert text.endswith("        y[i] = Stride(buffer=y, axis=0)\nFree(buffer=y)")


V, N, Y, L = var("v"), var("n"), ir.Buffer("y", I64, 1), ir.Label()
SUM = named("add", I64)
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


# Checks come before writes

WRITE = ir.Scatter(Y, (index(0),), index(1), "add", span=line(2))
SMALL = check(op("lt", N, 3))
DATA = op("gt", load(Y, 1), 0)
COUNT = [ir.Declare(V), ir.Assign(V, index(0))]
BUMP = ir.Assign(V, op("add", V, 2))
ALIAS = ir.Buffer("alias", I64, 1)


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


# Races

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
        (parallel([N], shift(2), step=2), False),
        (parallel([N], shift(M)), False),
        (parallel([N], lambda i: [store(Y, [i], load(Y, 0))]), True),
        (parallel([N], lambda i: [store(Y, [i], load(Y, 0))], start=1), False),
        (parallel([N], lambda i: [store(Y, [op("mul", i, 2)], load(Y, i))]), False),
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
    assert [d.span.line for d in check_races(kernel_of([N, M, Y, A, P], [nest]))] == [2] * races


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
        assert bool(check_races(kernel)) == raced, show(kernel)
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
