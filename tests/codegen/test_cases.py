"""Inputs that broke other kernel compilers.

`programs/arithmetic` runs each operation on run-time operands; here they are typed constants.
"""

import itertools

import gk
import harness
import numpy as np
import pytest
from harness import assert_same, raises
from numpy import inf, nan

INTEGERS = {
    **{
        f"{T}({a}) {op} {T}({b})": want
        for T in ("i8", "i16", "i32", "i64")
        for a, op, b, want in [
            (-7, "//", 2, -4),
            (7, "//", -2, -4),
            (-6, "%", 5, 4),
            (6, "%", -5, -4),
            (2, "//", 0, 0),
            (2, "%", 0, 0),
            (-2, ">>", 1, -1),
            (-2, ">>", 64, -1),
            (-2, ">>", -1, -1),
            (1, "<<", -1, 0),
            (-1, "**", -3, -1),
            (1, "**", -2, 1),
        ]
    },
    **{
        text: want
        for bits in (8, 16, 32, 64)
        for T, U, top in [(f"i{bits}", f"u{bits}", 2 ** (bits - 1))]
        for text, want in [
            (f"{T}({-top}) // {T}(-1)", -top),
            (f"{T}({-top}) % {T}(-1)", 0),
            (f"{T}({top - 1}) + 1 > {T}({top - 1})", 0),
            (f"abs({T}({-top}))", -top),
            (f"{U}(7) // {U}(0) + {U}(7) % {U}(0)", 0),
            (f"{U}(255) << {bits}", 0),
            (f"({U}(0) - 1) >> 1", top - 1),
            (f"{T}(f32(nan))", 0),
            (f"{T}(f32(inf))", top - 1),
            (f"{T}(f64(-inf))", -top),
            (f"{U}(f32(-3.0))", 0),
        ]
    },
    "i64(1000) >> 64": 0,
    "u8(255) << 32": 0,
    "u16(65535) * u16(65535)": 1,
    "i8(i32(200))": -56,
}

FLOATS = {
    "f64(pi)": np.pi,
    "f64(3) * 0.1": 3 * 0.1,
    "f64(1 + 2**-52)": 1 + 2**-52,
    "min(f32(-1), f32(nan))": nan,
    "min(f32(nan), f32(-1))": nan,
    "max(f64(nan), f64(inf))": nan,
    "clip(f32(nan), 0, 1)": nan,
    "fmin(f32(nan), f32(-1))": -1,
    "min(f32(0.0), f32(-0.0))": -0.0,
    "max(f32(-0.0), f32(0.0))": 0.0,
    "f32(1 + 2**-12) * f32(1 + 2**-12) - (1 + 2**-11)": 0,
    "f32(2**-126) / 2": 2.0**-127,
    "f16(2048) + f16(1) + f16(1)": 2048,
    "f32(1) / f32(-0.0)": -inf,
    "f32(-7.5) % f32(2)": 0.5,
    "f64(1) // f64(0.1)": 9,
}


@pytest.mark.parametrize(("type", "table"), [("i64", INTEGERS), ("f64", FLOATS)], ids=["i", "f"])
def test_typed_constants(device, type, table):
    body = "".join(f"    out[{k}] = {text}\n" for k, text in enumerate(table))
    module = gk.compile(f"kernel f(out: mut {type}[{len(table)}]):\n{body}", device=device)
    out = np.ones(len(table), harness.DTYPES[type])
    module.f(out)
    for got, (text, want) in zip(out, table.items(), strict=True):
        assert_same(got, want, text)


SOURCE = """
kernel total[T](x: T[n]) -> T:
    s = T(0)
    for i in parallel(n):
        s += x[i]
    return s

kernel total_arrays[T](x: T[n]) -> T:
    return sum(x)

kernel squares(x: f32[n]) -> f32:
    s = 0.0
    for i in parallel(n):
        s += x[i] * x[i]
    return s

kernel squares_arrays(x: f32[n]) -> f32:
    return sum(x * x)

kernel largest(x: f32[n]) -> f32:
    top = -inf
    for i in parallel(n):
        top = max(top, x[i])
    return top

kernel largest_arrays(x: f32[n]) -> f32:
    return max(x)

kernel where_largest(x: f32[n]) -> int:
    return argmax(x)

kernel symmetrise(x: mut i64[n, n]):
    old = empty((n, n), i64)
    for i, j in parallel(n, n):
        old[i, j] = x[i, j]
    for i, j in parallel(n, n):
        x[i, j] += old[j, i]

kernel symmetrise_arrays(x: mut i64[n, n]):
    x += x.T

kernel clip_and_contract(x: f32[n], out: mut f32[n, 2]):
    for i in parallel(n):
        out[i, 0] = clip(x[i], 0, 1)
        out[i, 1] = x[i] * x[i] - (1 + 2**-11)

kernel visit(x: mut u8[a, b, c]):
    for i, j, k in parallel(a, b, c):
        x[i, j, k] += 1

kernel fill_ones(x: mut u8[n]):
    for i in parallel(n):
        x[i] = 1

kernel count(x: u8[n]) -> int:
    s = 0
    for i in parallel(n):
        s += x[i]
    return s

kernel assign(dst: mut i32[n, m], src: i32[n, m]):
    for i, j in parallel(n, m):
        dst[i, j] = src[i, j]
"""

both_forms = pytest.mark.parametrize("form", ["", "_arrays"], ids=["loop", "arrays"])


def kernel(name, device):
    return getattr(harness.new_module(SOURCE, device), name)


def f32(*values):
    return np.array(values, np.float32)


def test_clip_of_nan_and_no_contraction(device):
    out = np.ones((2, 2), np.float32)
    kernel("clip_and_contract", device)(f32(nan, 1 + 2**-12), out)
    assert_same(out, [[nan, nan], [1, 0]])


@both_forms
def test_reductions(device, form):
    largest, total = kernel(f"largest{form}", device), kernel(f"total{form}", device)
    assert_same(largest(f32(-3, -2)), np.float32(-2))
    assert_same(largest(f32(3.4e38)), np.float32(3.4e38))
    assert_same(total(f32()), np.float32(0))
    assert_same(total(np.ones(4097, np.float32)), np.float32(4097))
    for place in (0, 1500, 4096):
        x = np.ones(4097, np.float32)
        x[place] = nan
        assert_same(largest(x), nan)


def test_argmax(any_device):
    argmax = kernel("where_largest", any_device)
    assert argmax(f32(-inf)) == 0
    assert argmax(f32(1, nan, 3, nan)) == 1
    assert argmax(np.tile(f32(1, 2, 0), 1500)[2:]) == 2
    for name in ("where_largest", "largest_arrays"):
        with raises(ValueError, "empty"):
            kernel(name, any_device)(f32())


@both_forms
def test_sum_from_an_offset(any_device, form):
    x = gk.asarray(np.ones(2052, np.float32), device=any_device)
    assert float(kernel(f"total{form}", any_device)(x[4:])) == 2048


@both_forms
def test_partial_results_are_not_squared_again(any_device, form):
    assert kernel(f"squares{form}", any_device)(np.full(100_000, 2, np.float32)) == 400_000


@both_forms
def test_adding_the_transpose_in_place(device, form):
    x = np.arange(10_000).reshape(100, 100)
    want = x + x.T
    kernel(f"symmetrise{form}", device)(x)
    assert x.sum() == 99_990_000
    assert_same(x, want)


@both_forms
def test_float_sums_have_one_order(any_device, form):
    total = kernel(f"total{form}", any_device)
    rng = np.random.default_rng(1)
    host = np.ldexp(rng.standard_normal(300_000, np.float32), rng.integers(-8, 8, 300_000))
    x = gk.asarray(host, device=any_device)
    lengths = [1, 2, 31, 127, 128, 129, 1023, 1024, 1025, 3072, 4097, 33_000, 299_990]
    views = [np.s_[start : start + n] for n in lengths for start in (0, 1)]
    for view in [*views, np.s_[2:5000], np.s_[3:5000], np.s_[::3], np.s_[::-1], np.s_[9000:5:-7]]:
        assert_same(total(x[view]), harness.sum_in_order(host[view]), str(view))


def test_double_sums_have_one_order(device):
    x = np.random.default_rng(2).standard_normal(70_001)
    assert_same(kernel("total", device)(x), harness.sum_in_order(x))


def test_more_than_two_gigabytes(real_device):
    try:
        x = gk.empty(2**31 + 1, np.uint8, device=real_device)
    except gk.OutOfMemoryError:
        pytest.skip("the device cannot allocate 2 GiB at once")
    kernel("fill_ones", real_device)(x)
    assert int(kernel("count", real_device)(x)) == 2**31 + 1


@pytest.mark.parametrize("axis", range(3))
def test_one_long_axis(device, axis):
    x = np.zeros(np.roll((2**24, 1, 1), axis), np.uint8)
    kernel("visit", device)(x)
    assert (x == 1).all()


def test_more_groups_than_the_grid_holds(small_device):
    for shape in [(700, 1, 1), (1, 700, 1), (1, 1, 7000), (11, 13, 170)]:
        x = np.zeros(shape, np.uint8)
        kernel("visit", small_device)(x)
        assert_same(x, np.ones(shape, np.uint8))


VIEWS = {
    "column": (np.s_[:, 3:4], np.s_[:, :1]),
    "reversed": (np.s_[:, :], np.s_[::-1, ::-1]),
    "from 1": (np.s_[:, 1:], np.s_[:, :-1]),
    "stepped": (np.s_[::2, 1::3], np.s_[3:, 4:8]),
    "empty": (np.s_[:0, :2], np.s_[4:4, 2:4]),
}


@pytest.mark.parametrize("on_device", [False, True], ids=["host", "device"])
def test_views(device, on_device):
    for name, (to, source) in VIEWS.items():
        src = np.arange(72, dtype=np.int32).reshape(6, 12)
        dst, want = -src, -src
        want[to] = src[source]
        if on_device:
            src, dst = (gk.asarray(a, device=device) for a in (src, dst))
        kernel("assign", device)(dst[to], src[source])
        assert_same(dst, want, name)


def test_host_arrays_in_any_layout(device):
    src = np.arange(72, dtype=np.int32).reshape(6, 12)
    layouts = [
        np.zeros((6, 12), np.int32, order="F"),
        np.zeros((6, 12), ">i4"),
        np.zeros(72 * 4 + 1, np.uint8)[1:].view(np.int32).reshape(6, 12),
        np.zeros((6, 12), [("pad", "u1"), ("x", "i4")])["x"],
    ]
    for odd in layouts:
        back = np.zeros_like(src)
        kernel("assign", device)(odd, src)
        kernel("assign", device)(back, odd)
        assert odd.tolist() == back.tolist() == src.tolist()


def test_broadcast(device):
    ones = np.broadcast_to(np.float32(1), 10**6)
    assert kernel("total", device)(ones) == 10**6
    cell = np.zeros(1, np.uint8)
    with raises(ValueError, "x"):
        kernel("fill_ones", device)(np.lib.stride_tricks.as_strided(cell, (10**6,), (0,)))
    assert cell == 0


def test_names_that_c_reserves(device):
    kernels = ["double", "dot", "step", "norm", "y1", "main", "Δ"]
    variables = ["kernel", "local", "half", "new", "NULL", "α", "β", "struct", "const", "mut"]
    variables += ["uniform", "global_", "threadIdx", "get_global_id", "M_PI", "__x", "_", "sqrt"]
    variables += ["float4", "restrict", "linux", "INFINITY", "_u03b1", "asm", "true", "long"]
    chain = "".join(f"        {b} = {a} + 1\n" for a, b in itertools.pairwise(variables))
    module = gk.compile(
        "struct union:\n    char: i32\n    λ: i32\n\n"
        "def length(this: union) -> i32:\n    return this.char * this.λ\n\n"
        + "".join(
            f"kernel {name}(short: mut i32[signed], template: union):\n"
            f'    """Ends a comment */ and a line \\\\"""\n'
            f"    for auto in parallel(signed):\n"
            f"        kernel = short[auto] + length(template)  # */ é ??/\n{chain}"
            f"        short[auto] = {' + '.join(variables)}\n\n"
            for name in kernels
        ),
        name='a "*/ naïve\\name.gk',
        device=device,
    )
    for name in kernels:
        args = np.arange(8, dtype=np.int32), module.union(2, 3)
        getattr(module, name)(*args)
        assert_same(args[0], [sum(range(k + 6, k + 6 + len(variables))) for k in range(8)])
        if device.backend == "reference":
            source = getattr(module, name).dump(*args, target="cuda")
            assert source.isascii()
            harness.compile_cuda(source)


@pytest.mark.parametrize("precision", ["single", "double"])
@pytest.mark.parametrize("name", ["step", "step_arrays"])
def test_heat_equals_numpy(device, name, precision):
    heat = gk.load(harness.ROOT / "examples" / "heat.gk", device=device, precision=precision)
    real = np.float32 if precision == "single" else np.float64
    c = real(0.9) * real(0.02) / (real(0.3) * real(0.3))
    for shape in [(64, 128), (37, 53), (3, 3)]:
        want = np.random.default_rng(3).random(shape, real)
        u, v = (gk.asarray(want, device=device) for _ in range(2))
        for _ in range(3):
            change = getattr(heat, name)(u, v, heat.Params(alpha=0.9, dt=0.02, dx=0.3))
            u, v = v, u
            around = want[:-2, 1:-1] + want[2:, 1:-1] + want[1:-1, :-2] + want[1:-1, 2:]
            d = c * (around - 4 * want[1:-1, 1:-1])
            want[1:-1, 1:-1] += d
            assert_same(change, abs(d).max())
        assert_same(u, want)
    blown = np.zeros((37, 53), real)
    blown[20, 30] = nan
    assert_same(getattr(heat, name)(blown, blown.copy(), heat.Params(1, 0.2, 1)), real(nan))


def test_heat_on_whole_arrays_is_one_pass(real_device):
    heat = gk.load(harness.ROOT / "examples" / "heat.gk", device=real_device)
    u, v = (gk.zeros((1024, 1024), np.float32, device=real_device) for _ in range(2))
    loop, arrays = (k.explain(u, v, heat.Params(1, 0.2, 1)) for k in (heat.step, heat.step_arrays))
    assert arrays.launches == loop.launches <= 2
    assert arrays.temporary_bytes == loop.temporary_bytes < 100_000


BAD_ARGUMENTS = """
struct Gain:
    by: f32

kernel f(marks: mut i32[n], source: i32[n], level: u8, gain: Gain):
    for i in parallel(n):
        marks[i] = source[n - 1 - i] + level + i32(gain.by)
"""


@pytest.mark.parametrize("on_device", [False, True], ids=["host", "device"])
def test_bad_arguments_write_nothing(device, on_device):
    f = gk.compile(BAD_ARGUMENTS, device=device).f

    def array(shape, dtype=np.int32):
        x = np.zeros(shape, dtype)
        return gk.asarray(x, device=device) if on_device else x

    store = array(12)
    good = {"marks": store[:8], "source": array(8), "level": 1, "gain": {"by": 1}}
    frozen = np.zeros(8, np.int32)
    frozen.flags.writeable = False
    for change, kind, *texts in [
        ({"source": array(8, np.int64)}, TypeError, "source", "i32", "i64"),
        ({"source": array((8, 1))}, TypeError, "source"),
        ({"source": "text"}, TypeError, "source"),
        ({"source": None}, TypeError, "source"),
        ({"source": np.zeros(8, object)}, TypeError, "source"),
        ({"source": array(9)}, ValueError, "marks", "source", "8", "9"),
        ({"source": store[4:]}, ValueError, "marks", "source"),
        ({"source": good["marks"]}, ValueError, "marks", "source"),
        ({"marks": frozen}, ValueError, "marks"),
        ({"level": 256}, ValueError, "level", "256"),
        ({"level": -1}, ValueError, "level", "-1"),
        ({"level": 1.5}, TypeError, "level"),
        ({"level": array(8)}, TypeError, "level"),
        ({"gain": 1.0}, TypeError, "gain"),
        ({"gain": {}}, TypeError, "by"),
        ({"gain": {"by": 1, "extra": 2}}, TypeError, "extra"),
        ({"gain": {"by": "1"}}, TypeError, "by"),
        ({"levle": 1}, TypeError, "levle"),
    ]:
        with raises(kind, *texts):
            f(**good | change)
    with raises(TypeError, "level"):
        f(good["marks"], good["source"])
    assert_same(store, [0] * 12)
    f(**good)
    assert_same(store, [2] * 8 + [0] * 4)
