"""What programs mean, on the reference interpreter."""

import itertools
import textwrap

import numpy as np
import pytest
from gk.dsl import ir
from gk.dsl.ir import walk
from gk.dsl.signature import ArrayArg, ValueArg
from gk.dsl.types import F32, I64
from hypothesis import given, settings
from hypothesis import strategies as st
from on_reference import body_of, load

f16, f32, f64, i32 = np.float16, np.float32, np.float64, np.int32


def same(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


# Whole arrays

X = np.arange(12.0).reshape(3, 4) % 5 - 1
NUMPY = {**vars(np), "f64": f64, "x": X, "k": 2, "at": np.array([2, 0, 2])}


@pytest.mark.parametrize(
    "text",
    [
        "x[::-1, 1::2] + x[0, :2]",
        "x[None, ..., -1]",
        "x[k, k - 1 : k + 1]",
        "x[1:][:-1][0]",
        "x[:, k::-1]",
        "x[:, ::k]",
        "x[at]",
        "x[at, at]",
        "x[at[:, None], at]",
        "x[:, [0, -1]]",
        "x[None][0, :, at]",
        "(x * 2)[k]",
        "(x * 2)[at, 1:]",
        "x.T @ x",
        "x @ x[0]",
        "x[:, 0] @ x",
        "reshape(x, (2, 2, 3)) @ x",
        "x[:1] * x[:, :1]",
        "where(x > 0, x, 0.1)",
        "x * where(x > 0, 0.3, 0.1)",
        "clip(x, 0, 2)",
        "reshape(x.T, (2, -1))",
        "reshape(x, (3, 1, 2, 2))",
        "roll(x, 5)",
        "roll(x, (k, -1), (0, 1))",
        "flip(x, 1)",
        "take(x, at, axis=1)",
        "moveaxis(x[None], 0, -1)",
        "permute_dims(x[None], (2, 0, 1))",
        "squeeze(expand_dims(x, 1), 1)",
        "broadcast_to(x[0], (k, 4))",
        "arange(k, 9, 3) * x[0, :3]",
        "arange(7, -k, -k, dtype=f64)",
        "arange(0, 1, 0.25, dtype=f64)",
        "full((k, 2), x[1, 2]) + ones(2, f64) + zeros_like(x[0, :2])",
        "x + [1, 2, 3, 4.1]",
        "x // 2 + x % -3 + x**2",
        "sign(x) * square(x)",
        "sum(x, axis=0)",
        "sum(x[None], axis=(0, 2), keepdims=True)",
        "prod(x + 3, axis=-1)",
        "max(x, axis=1) - min(x, axis=1, keepdims=True)",
        "x - mean(x, axis=1, keepdims=True)",
        "var(x, axis=1) + std(x, axis=1, correction=1)",
        "argmax(x, axis=0) + 0 * x",
        "argmin(x, axis=-1, keepdims=True) + argmax(x) * x",
        "any(x > 2, axis=1) * x[:, 0] + all(x, axis=1) + count_nonzero(x, axis=1)",
        "vecdot(x, x[0])",
        "vecdot(x, x, axis=0)",
        "cumulative_sum(x, axis=1)",
        "cumulative_sum(x * 2, axis=0, include_initial=True)",
        "cumulative_prod(reshape(x + 2, (2, 3, 2)), axis=-1)",
        "x if k > 1 else -x",
    ],
)
def test_array_expressions_are_numpys(text):
    m = load(f"kernel f(x: f64[n, m], k: int, at: int[p]) -> f64[...]:\n    return {text}")
    same(m.f(X, 2, NUMPY["at"]), eval(text, dict(NUMPY)))


@pytest.mark.parametrize(
    "text",
    [
        "x[1:] += x[:-1]",
        "x[:, :3] = x[:, :3].T",
        "x[...] = x[::-1, ::-1]",
        "x -= x[0]",
        "x /= x[k, k] + 5",
        "x[at] += 1",
        "x[at[:2], 1] = [7, 8]",
        "x[:, :3] @= x[:, 1:]",
        "row = x[k]; k = 0; row[1:] = 9",
        "y = x + 1; x[...] = 0; x += y",
        "y = copy(x); y[0] = 5; x[1] = y[0] + x[0]",
        "x[0, 0], x[1, 1] = x[1, 1], x[0, 0]",
        "a, b = x[0], x[1]; a, b = b, a; a[:] = b",
        "reshape(x, -1)[5] = 3",
        "a, b, c = x; b[:] = a - c",
        "x[0] = 0.1 if k else 0.2",
        "v = [x[0, 0], x[0, 3]]; v[:] = where(x[0, :2] > 0, 0.1, 0.3); x[1, :2] = v",
        "at[at] = at[::-1] * 0 + 1; x[0, :3] = at",
    ],
)
def test_assignments_are_numpys(text):
    x, at = X.copy(), NUMPY["at"].copy()
    load(f"kernel f(x: mut f64[n, m], k: int, at: mut int[p]):\n    {text}").f(x, 2, at)
    names = {**NUMPY, "x": X.copy(), "at": NUMPY["at"].copy()}
    # NumPy 2.1 reads an index array while it overwrites it.
    exec(text.replace("at[at]", "at[at.copy()]"), names)
    same(x, names["x"])


BOUNDS = st.sampled_from(["", "0", "1", "3", "9", "-1", "-2", "-9"])
SLICES = st.tuples(BOUNDS, BOUNDS, st.sampled_from(["", "2", "-1", "-3"])).map(":".join)


@given(SLICES, SLICES)
def test_literal_slices_are_numpys(first, second):
    m = load(f"kernel f(x: int[n]) -> int[k]:\n    return x[{first}][{second}]")
    for n in range(7):
        same(m.f(np.arange(n)), eval(f"np.arange(n)[{first}][{second}]"))


def test_equal_extents_need_no_check():
    text = "kernel f(u: f32[n]) -> f32:\n    return sum(u[:-2] + u[2:] - u[1:-1] * u[1:][:-1])"
    body = body_of(text, ArrayArg(F32, 1))
    assert not walk.holds(body, ir.Check, ir.Alloc, ir.InBounds)
    assert "spread" not in {op.name for op in walk.find(body, ir.Op)}


def test_sizes_broadcast_at_run_time():
    m = load("kernel f(a: int[n], b: int[m]) -> int[k]:\n    return a + b")
    for n, k in [(1, 3), (3, 1), (2, 2), (0, 1)]:
        same(m.f(np.arange(n), np.arange(k)), np.arange(n) + np.arange(k))
    with pytest.raises(ValueError, match=r"\(2,\) and \(3,\)"):
        m.f(np.arange(2), np.arange(3))


def test_sizes_are_solved_for():
    m = load("kernel f(a: f32[2 * n + 1], b: f32[n * n]) -> int:\n    return n")
    assert m.f(np.zeros(7, f32), np.zeros(9, f32)) == 3
    for sizes in [(6, 4), (0, 0), (7, 8)]:
        with pytest.raises(ValueError, match="does not fit"):
            m.f(*(np.zeros(n, f32) for n in sizes))


SWAPS = """
    kernel f(u: mut f32[n], v: mut f32[n], steps: int):
        for _ in range(steps):
            v[1:-1] = u[:-2] + u[2:]
            {}
"""


@pytest.mark.parametrize(
    "rebind",
    [
        "u, v = v, u",
        "u = v",
        "t = u; u = v; v = t",
        "u, v = v, v",
        "u = v * 2",
        "u = v = u * 2",
        "v, u = u[::-1], v",
        "w = u; u, v = v, u; v[1:] = w[:-1]",
    ],
)
def test_arrays_rebound_in_a_loop(rebind):
    got, want = [np.arange(12, dtype=f32).reshape(2, 6) for _ in range(2)]
    load(SWAPS.format(rebind)).f(*got, 3)
    names = {"u": want[0], "v": want[1]}
    exec(f"for _ in range(3): v[1:-1] = u[:-2] + u[2:]; {rebind}", names)
    same(got, want)


def test_a_swap_needs_no_temporary():
    array = ArrayArg(F32, 1)
    assert not walk.holds(
        body_of(SWAPS.format("u, v = v, u"), array, array, ValueArg(I64)), ir.Alloc
    )


def test_a_swapped_name_may_be_the_array_it_started_as():
    m = load("""
        kernel f(a: mut int[n], b: mut int[n]):
            u, v = a, b
            for _ in range(2):
                v[1:] = a[:-1]
                u, v = v, u
    """)
    a, b = np.arange(4), np.zeros(4, int)
    m.f(a, b)
    assert a.tolist() == b.tolist() == [0, 0, 1, 2]


def test_a_scan_is_not_a_loop_of_the_region():
    m = load("""
        kernel f(x: mut int[n]):
            sums = cumulative_sum(x)
            for i in parallel(n):
                x[i] = sums[i]
    """)
    x = np.ones(4, int)
    m.f(x, region=np.s_[2:])
    assert x.tolist() == [1, 1, 3, 4]


def test_arrays_chosen_at_run_time():
    m = load("""
        def either(x: int[n], k: int):
            if k > 0:
                return x[k:]
            return x * 2

        kernel f(x: int[n], k: int) -> (int[a], int[b]):
            if k > 1:
                y = x[1:]
            else:
                y = zeros(2, int)
            return either(x, k), y

        kernel rows(x: mut int[n, 3], steps: int):
            for i in parallel(n):
                v = x[i] * 1
                for _ in range(steps):
                    v = v[::-1] + v
                x[i] = v
    """)
    x = np.arange(4)
    assert [r.tolist() for r in m.f(x, 2)] == [[2, 3], [1, 2, 3]]
    assert [r.tolist() for r in m.f(x, 0)] == [[0, 2, 4, 6], [0, 0]]
    rows = np.array([[1, 2, 4], [0, 1, 1]])
    m.rows(rows, 2)
    same(rows, np.array([[10, 8, 10], [2, 4, 2]]))


# Scalar code


@pytest.mark.parametrize(
    "body",
    [
        "r = 0\nwhile True:\n    r += 1\n    t = r * a\n    if r > b:\n        break\nreturn t",
        "for k in range(3):\n    t = k + a\nreturn t + k",
        "k = 7\nfor k in range(a):\n    k += 1\nreturn k",
        "for k in range(2): a += k\nfor k in range(b, -3, -2): a = a * 2 + k\nreturn a",
        "t = (a, 1)\nfor _ in range(3):\n    t = (t[1], t[0] + t[1])\nreturn t[0]",
        "if a > b:\n    return 1\nelse:\n    t = a\nreturn t * 2",
        "x, y = (a, b) if a < b else (b, a)\nreturn x * 10 + y",
        "return (a or b) + (a and 7) + (0 < a <= b) + (not a) + (a in (1, b))",
        "v = [0, 0, 0]\nv[a % 3] = b\nw = v[:]\nw[0] += 1\nreturn v[0] * 100 + w[0] * 10 + v[-1]",
        "r = 0\nfor i in range(4):\n    for j in range(4):\n        if j == a:\n"
        "            continue\n        if i * j > b: return r\n        r += j\nreturn -r",
        "done = False\nwhile not done:\n    a += 2\n    done = a > b\nreturn a",
        "".join(f"{'el' * (k > 0)}if a == {k}:\n    r = {k * k}\n" for k in range(300))
        + "else:\n    r = b\nreturn r",
    ],
    ids=lambda body: body[:24],
)
def test_control_flow_is_pythons(body):
    text = f"def g(a: int, b: int) -> int:\n{textwrap.indent(body, '    ')}\n"
    exec(text, names := {})
    direct = text.replace("def g", "kernel h")
    m = load(f"{text}{direct}kernel f(a: int, b: int) -> int:\n    return g(a, b)")
    for a, b in itertools.product((-1, 0, 1, 3), (0, 2)):
        assert m.f(a, b) == m.h(a, b) == names["g"](a, b)


@pytest.mark.parametrize(
    ("body", "type"),
    [
        ("t = 0; t += u8(1)", "i64"),
        ("t = 0; t = t * 31 + u64(1)", "u64"),
        ("t = 0; t += f16(1)", "f32"),
        ("t = 0.0; t = t * 0.5 + f32(1)", "f32"),
        ("t = 0.0; t += 1", "f64"),
        ("t = 0.0; t = i32(1)", "f64"),
        ("t = u8(1); t = i8(1)", "i16"),
        ("s = f16(1); t = s * 2; s = f32(1)", "f32"),
        ("s = 2.5; t = s * f16(1)", "f16"),
        ("t = [0.0, 0.0]; t[0] += f32(1)", "f32"),
        ("t = True + bool(a)", "i64"),
        ("t = u8(1) << a", "u8"),
        ("t = u8(1) / 300", "f64"),
        ("t = f32(1) * 1j", "c64"),
        ("t = u8(1) + (1 if a else 2)", "u8"),
    ],
)
def test_types_of_variables(body, type):
    text = f"kernel f(a: int) -> bool:\n    {body}\n    return typeof(t) == {type}"
    assert load(text, precision="double").f(1)


def test_operands_are_read_left_to_right():
    m = load("""
        def bump(k: mut int) -> int:
            k += 10
            return k

        kernel f(x: mut int[n]) -> (int, int, int):
            k = 1
            a = k + bump(k) + k
            b = x[0] + bump(x[0])
            c = 1 if a < 0 and bump(k) > 0 else k
            return a, b, c
    """)
    assert m.f(np.array([5])) == (23, 20, 11)


@pytest.mark.parametrize(
    ("declared", "given", "result"), [("[1, 2]", (5, 6), 10), ("(1, 2)", [5, 6], 5)]
)
def test_a_new_value_is_a_table_or_a_tuple_as_declared(declared, given, result):
    text = f"const W = {declared}\nkernel f() -> int:\n    return (W * 2)[0]"
    assert load(text, constants={"W": given}).f() == result


def test_mixed_precision_rounds_once():
    text = """
        struct P:
            v: real[2]

        kernel f(x: real[n], y: mut real[n], z: mut real[n], p: P) -> (real, real[n]):
            for i in parallel(n):
                y[i] += x[i] * p.v[0]
            z += x * p.v[0]
            return sum(x), x / 3
    """
    m = load(text, precision="mixed")
    x, y = np.random.default_rng(0).random((2, 100), f32)
    want, z = f32(f64(y) + f64(x) * f64(f32(0.1))), y.copy()
    total, thirds = m.f(x, y, z, m.P(v=[0.1, 0]))
    same(y, want)
    same(z, want)
    same(thirds, f32(f64(x) / 3))
    assert total == f64(x).sum()


def test_fixed_arrays():
    m = load("""
        const W = [0.1, 0.2, 0.7]
        const TURN = [[0, -1, 0], [1, 0, 0], [0, 0, 1]]

        struct Body:
            at: f64[3]
            mass: f64 = 2

        def norm(v: f64[3]):
            return sqrt(sum(v * v))

        def triangle(count: int) -> int:
            total = 0
            for k in range(count):
                total += k
            return total

        const SIX = triangle(4)

        kernel f(x: f64[n, 3], k: int) -> (f64[3], f64, f64[n], f64):
            centre = [0.0, 0.0, 0.0]
            bodies = Body(x)
            big: f64[100] = 1
            for i in parallel(n):
                centre += TURN @ bodies[i].at * bodies[i].mass
                big[i * 2 + k] += norm(x[i])
            return centre, W[k] * x[0, 1], bodies.at[:, 2], sum(big * SIX)
    """)
    x = np.array([[3.0, 4, 0], [2, 3, 6]])
    centre, weighted, last, total = m.f(x, 1)
    same(centre, np.array([-14.0, 10, 12]))
    same(last, x[:, 2])
    assert (weighted, total) == (0.2 * 4, 6 * 112)


def test_a_fixed_histogram_is_a_reduction():
    text = """
        kernel f(x: f32[n]) -> f32[4]:
            bins: f32[4]
            for i in parallel(n):
                bins[i % 4] += x[i]
            return bins
    """
    body = body_of(text, ArrayArg(F32, 1))
    assert walk.holds(body, ir.Fold)
    assert not walk.holds(body, ir.Scatter)


def test_mut_arguments():
    m = load("""
        def swap[T](a: mut T, b: mut T):
            a, b = b, a

        def accumulate(total: mut real, value: real):
            total += value

        def double(v: mut real[3]):
            v *= 2

        kernel f(x: mut real[n]) -> (real, real[3]):
            swap(x[0], x[1])
            double(x[3:])
            v = [1.0, 2.0, 3.0]
            double(v)
            total = 0.0
            for i in parallel(n):
                accumulate(total, x[i])
            return total, v
    """)
    x = np.arange(6, dtype=f32)
    total, v = m.f(x)
    assert (x.tolist(), total, v.tolist()) == ([1, 0, 2, 6, 8, 10], 27, [2, 4, 6])


def test_fixed_array_of_a_group():
    m = load("""
        kernel f(x: mut int[n, 4]):
            for r in parallel(n):
                tile: int[4]
                for j in parallel(4):
                    tile[j] += x[r, j]
                kept = tile
                for j in parallel(4):
                    tile[j] = 0
                x[r] = kept[::-1] + scan(add, kept, exclusive=True)
    """)
    x = np.array([[1, 2, 3, 4]])
    m.f(x)
    same(x, np.array([[4, 4, 5, 7]]))


STEPS = st.integers(-4, 4).filter(bool)


@settings(max_examples=40)
@given(
    st.integers(-5, 20),
    st.integers(-5, 20),
    STEPS,
    st.integers(0, 12),
    st.integers(0, 22),
    st.integers(1, 6),
)
def test_regions_meet_ranges(start, stop, step, begin, end, stride):
    total = "\n".join(
        ["    t = 0", "    for i in parallel({}):", "        t += 1 << i + 5", "    return t"]
    )
    text = f"kernel f(a: int, b: int, c: int) -> int:\n{total.format('range(a, b, c)')}\n"
    m = load(f"{text}kernel g(a: int, b: int) -> int:\n{total.format(f'range(a, b, {step})')}\n")
    want = sum(1 << i + 5 for i in range(start, stop, step) if i in range(begin, end, stride))
    assert m.f(start, stop, step, region=np.s_[begin:end:stride]) == want
    assert m.g(start, stop, region=np.s_[begin:end:stride]) == want


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize(
    "text",
    [
        *(
            f"{name}(z)"
            for name in [
                "sqrt",
                "exp",
                "exp2",
                "expm1",
                "log",
                "log1p",
                "log2",
                "log10",
                "sign",
                "conj",
                "round",
            ]
        ),
        *(
            f"{a}{name}(z)"
            for a in ("", "a")
            for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
        ),
        *(
            "z * z[::-1]",
            "z / z[::-1]",
            "z**3",
            "z**-2",
            "z**z",
            "z + prod(z[:5]) - mean(z) * var(z)",
        ),
    ],
)
def test_complex_functions(text, dtype):
    parts = [-2.5, -0.3, -0.0, 0.0, 0.6, 3.0]
    z = np.array([complex(a, b) for a in parts for b in parts if a or b], dtype)
    got = load(f"kernel f[T](z: T[n]) -> T[n]:\n    return {text}").f(z)
    want = eval(text, {**vars(np), "z": np.complex128(z)})
    np.testing.assert_allclose(got, want, rtol=40 * np.finfo(dtype).eps)
