"""The reference interpreter, on IR written by hand."""

import itertools
import re
from functools import reduce

import numpy as np
import pytest
from gk.dsl import ir
from gk.dsl.errors import BoundsError, KernelAssertionError, SanitizerError
from gk.dsl.interpreter import interpret, machine
from gk.dsl.ir import build, order
from gk.dsl.ir.build import cast, const, index, op
from gk.dsl.ir.verify import verify
from gk.dsl.types import BOOL, C64, F32, I8, I16, I32, I64, U8, Fixed, Struct
from trees import (
    AFFINE,
    call,
    checked,
    dim,
    kernel_of,
    line,
    load,
    loop,
    named,
    parallel,
    store,
    var,
    whole,
)


@pytest.fixture(params=["one batch", "small batches"])
def batches(request, monkeypatch):
    if request.param == "small batches":
        monkeypatch.setattr(machine, "_MOST_TASKS", order.BLOCK)
        monkeypatch.setattr(machine, "_MOST_BYTES", 256)


def in_order(combine, identity, items, commutative=True):
    """`dsl.ir.order`, word for word."""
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


@pytest.mark.parametrize("n", [0, 1, 2, 127, 129, 1023, 1024, 1025, 3000, 7 * 1024 + 5, 70001])
def test_a_float_sum_follows_the_order(n, batches):
    x, total = ir.Buffer("x", F32, 1), named("add", F32)
    nest = parallel([dim(x)], lambda i: [ir.Fold(total.var, load(x, i))], total)
    [found] = call(kernel_of([x], [nest], total.var), noise(n))
    assert found.shape == ()
    assert found.tobytes() == in_order(np.add, np.float32(-0.0), noise(n)).tobytes()


def in_blocks(terms):
    total = part = np.float32(-0.0)
    for count, term in enumerate(terms, 1):
        part += term
        if count % 64 == 0:
            total, part = total + part, part - (total + part - total)
    return total + part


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
    right = [in_blocks(r) if serial else in_order(np.add, zero, r) for r in rows]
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
