"""Each function beside array-api-strict's. The interpreter runs all, and devices a sample."""

import inspect

import array_api_strict as strict
import gk
import gk.array_api as xp
import numpy as np
import pytest
from harness import assert_same, near, raises

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, np.inf, -np.inf, np.nan]
SAMPLES = {
    "bool": np.array([True, False, True]),
    "int8": np.array([-128, -7, -1, 0, 1, 2, 127], np.int8),
    "uint32": np.array([0, 1, 2, 31, 2**32 - 1], np.uint32),
    "float32": np.array(EDGES, np.float32),
    "complex128": np.array([0.5 + 0.25j, -2 + 1j, 3 - 4j, -0.3 - 0.1j]),
}
ELEMENTWISE = [
    name
    for name in strict.__all__
    if getattr(getattr(strict, name), "__module__", "").endswith("elementwise_functions")
    and name != "clip"
]


def same(got, want):
    if isinstance(want, tuple | list):
        assert isinstance(got, tuple) and len(got) == len(want)
        for pair in zip(got, want, strict=True):
            same(*pair)
        return
    host = np.from_dlpack(want)
    assert isinstance(got, gk.Array) and got.dtype == host.dtype
    assert_same(got, near(host, 2e-6, 1e-12) if host.dtype.kind in "fc" else host)


def test_every_name_is_there():
    extra = {name for name in strict.__all__ if "strict" in name.lower()}
    missing = set(strict.__all__) - set(xp.__all__) - extra - {"Device", "__version__"}
    assert not missing


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(name):
    compared = 0
    for sample in SAMPLES.values():
        hosts = [sample]
        if len(inspect.signature(getattr(strict, name)).parameters) == 2:
            second = sample
            if "shift" in name or (sample.dtype.kind == "i" and name == "pow"):
                second = sample[sample.real >= 0]
            if sample.dtype.kind == "f" and name == "floor_divide":
                # With infinities NumPy follows Python, and gk the standard.
                sample = second = sample[np.isfinite(sample)]
            hosts = [sample[:, None], second]
        try:
            with np.errstate(all="ignore"):
                want = getattr(strict, name)(*map(strict.asarray, hosts))
        except TypeError:
            continue
        same(getattr(xp, name)(*(xp.asarray(x, device="reference") for x in hosts)), want)
        compared += 1
    assert compared


CALLS = """
xp.arange(5)
xp.arange(7, -3, -4, dtype=xp.int8)
xp.arange(0.5, 2.0, 0.25)
xp.linspace(1, 2, 7), xp.linspace(0, 1j, 4, endpoint=False), xp.linspace(3, 4, 1)
xp.eye(3, 4, k=1), xp.eye(3, k=-1, dtype=xp.bool), xp.eye(2, k=5)
xp.zeros((2, 0)), xp.ones(2, dtype=xp.complex64), xp.full((), 7), xp.full(2, -0.0)
xp.zeros_like(k), xp.ones_like(x), xp.full_like(k, 3), xp.empty_like(x)[:0, ...]
xp.asarray([[1, 2], [3, 4]]), xp.asarray(True), xp.asarray(k, dtype=xp.int64), xp.asarray(1j)
xp.tril(x, k=1), xp.triu(x, k=-1)
xp.meshgrid(v, v[:2], v[:1]), xp.meshgrid(v, v[:2], indexing="ij")
xp.astype(x * 9, xp.int16), xp.astype(k, xp.bool), xp.astype(x, xp.complex64)
xp.broadcast_to(v, (2, 4)), xp.broadcast_arrays(v, x[..., :1])
xp.concat([x, x[:, :1, :] * 2], axis=1), xp.concat([v, x], axis=None)
xp.stack([x, -x], axis=-1), xp.unstack(x, axis=1)
xp.expand_dims(v, axis=(0, -1)), xp.squeeze(x[:1, ...], axis=0), xp.flip(x, axis=(0, 2))
xp.moveaxis(x, (0, 1), (2, 0)), xp.permute_dims(x, (1, 0, 2)), x.mT, x[0, ...].T
xp.reshape(x.mT, (-1, 2)), xp.reshape(x + 1, (24,), copy=True)
xp.repeat(x, 2, axis=1), xp.repeat(v, i + 2), xp.repeat(v, 0), xp.tile(x[0, ...], (2, 1, 2))
xp.roll(x, 5), xp.roll(x, (1, -1), axis=(0, 2))
xp.take(x, i, axis=2), xp.take(v, i), xp.take_along_axis(x, xp.astype(k % 3, i.dtype), axis=1)
x[i, i + 1, -1], x[x > 0], x[x[:, :, 0] > 0], x[xp.asarray(True)], x[1, ::-2, None, ...]
xp.sum(x), xp.sum(k, axis=(0, 2), keepdims=True), xp.sum(x, axis=()), xp.sum(x[:0, ...], axis=0)
xp.prod(k, axis=1), xp.prod(x, dtype=xp.float32), xp.max(x, axis=1), xp.min(k)
xp.mean(x, axis=0), xp.mean(x * 1j), xp.var(x, axis=-1, correction=1), xp.std(x)
xp.cumulative_sum(k, axis=1, include_initial=True), xp.cumulative_prod(v)
xp.argmax(x), xp.argmin(k, axis=1, keepdims=True), xp.count_nonzero(k, axis=0)
xp.all(k), xp.any(x > 1, axis=2), xp.all(x[:0, ...]), xp.sum(v[0])
xp.diff(x, n=2), xp.diff(v, prepend=v[:1], append=v)
xp.where(x > 0, x, 0), xp.where(v > 0, 1, k), xp.clip(x, -1.5, v), xp.clip(k, max=2), xp.clip(v)
1 - x, 2 / x, 2 ** v, x ** 2, x ** 0.5, 7 // k, k % 3, -k, +k, abs(k), ~k, k + i
1 << k % 4, k >> 1, k & 3, 3 | k, k ^ k, x <= v, 0 < x, x == x, k != 2, x >= 0
""".strip().splitlines()


def run(code, namespace):
    random = np.random.default_rng(1)
    hosts = {"x": random.normal(size=(2, 3, 4)), "v": np.array([0.5, -1, 2, 0])}
    hosts |= {"k": random.integers(-4, 5, (2, 3, 4), np.int16), "i": np.array([0, -1, 1, -2])}
    with np.errstate(all="ignore"):
        return eval(code, {"xp": namespace, **{n: namespace.asarray(a) for n, a in hosts.items()}})


@pytest.mark.parametrize("code", CALLS)
def test_calls(code):
    with gk.Stream("reference"):
        same(run(code, xp), run(code, strict))


@pytest.mark.parametrize("word", ["linspace", "take_along_axis", "x[i,", "repeat", "argmax"])
def test_calls_on_devices(real_device, word):
    (code,) = (code for code in CALLS if word in code)
    with gk.Stream(real_device):
        same(run(code, xp), run(code, strict))


def test_dtype_functions():
    names = list(strict.__array_namespace_info__().dtypes())
    assert set(xp.__array_namespace_info__().dtypes(device="reference")) == set(names)
    for a in names:
        mine, theirs = getattr(xp, a), getattr(strict, a)
        for kind in ("integral", "numeric", ("bool", "complex floating")):
            assert xp.isdtype(mine, kind) == strict.isdtype(theirs, kind)
        for b in names:
            try:
                want = strict.result_type(theirs, getattr(strict, b))
            except TypeError:
                continue
            assert xp.can_cast(mine, getattr(xp, b)) == strict.can_cast(theirs, getattr(strict, b))
            assert getattr(strict, xp.result_type(mine, getattr(xp, b)).name) == want
    assert xp.finfo(xp.complex64).eps == strict.finfo(strict.complex64).eps
    assert xp.iinfo(xp.uint64).max == 2**64 - 1
    assert xp.broadcast_shapes((2, 1), (3,), ()) == (2, 3)


def test_promotion_beyond_the_standard():
    k, x = (xp.ones(2, dtype=dtype, device="reference") for dtype in (xp.int64, xp.float32))
    results = k * x, k / k, k * 0.5, xp.sqrt(k), (k > 0) * x, (k > 0) + 1, x * np.float64(2), x * 1j
    assert " ".join(r.dtype.str[1:] for r in results) == "f8 f8 f8 f8 f4 i8 f8 c8"
    assert_same((np.float32(3) * x, np.arange(2) + k), ([3, 3], [1, 2]))
    assert_same(xp.sum(xp.full(4096, 8, dtype=xp.float16, device=x.device)), np.float16(32768))


def test_a_device_without_double_precision():
    device = gk.device("reference")._with_target(f64=False)
    x = xp.asarray([1.5], device=device)
    assert x.dtype == (xp.arange(2, device=device) / 2).dtype == xp.float32
    k = xp.asarray([1700000001, 1700000003], device=device)
    assert_same(xp.var(k), np.float32(1))
    for work in (lambda: xp.astype(x, xp.float64), lambda: x * k, lambda: k > 1.7e9):
        with raises(gk.DeviceError, "double precision", "astype"):
            work()


def test_special_cases_where_numpy_differs(device):
    x = xp.asarray([np.inf, 1.0], device=device)
    assert_same(x // xp.asarray([2.0, -np.inf], device=device), [np.inf, -0.0])
    z = xp.asarray([complex(np.inf, 2), complex(30, np.inf)], device=device)
    assert_same(xp.tanh(z), [1 + 0j, complex(np.nan, np.nan)])


def test_complex_special_cases():
    nan, inf = np.nan, np.inf
    for function, z, want in [
        (xp.acos, complex(0, nan), complex(np.pi / 2, nan)),
        (xp.asinh, complex(nan, 0), complex(nan, 0)),
        (xp.atanh, complex(inf, nan), complex(0, nan)),
        (xp.atanh, complex(1e30, nan), complex(nan, nan)),
        (xp.expm1, complex(-0.0, 0), 0j),
    ]:
        assert_same(function(xp.asarray(z, device="reference")), want)


@pytest.mark.parametrize(("dtype", "far", "tiny"), [("c8", 89.5, 1e-25), ("c16", 710.6, 1e-200)])
def test_complex_results_that_are_finite_stay_so(device, dtype, far, tiny):
    large = np.array([far + 1j, -far + 1j, -far - 2.2j], dtype)
    pole = np.array([complex(1, tiny), complex(-1, -tiny), complex(1, 1e-3)], dtype)
    for name, z in [("sinh", large), ("cosh", large), ("atanh", pole)]:
        got = np.asarray(getattr(xp, name)(xp.asarray(z, device=device)))
        want = getattr(np, name)(z)
        assert_same(got.view(want.real.dtype), near(want.view(want.real.dtype), 2e-6))


@pytest.mark.parametrize("n", [7, 5000, 10**6])
def test_a_repeated_position_takes_its_last_value(device, n):
    rng = np.random.default_rng(0)
    positions = rng.choice(rng.integers(-n, n, 700), (30, 100))
    values = rng.random((30, 100, 2), np.float32)
    want, x = np.zeros((n, 2), "f4"), xp.zeros((n, 2), dtype=xp.float32, device=device)
    for position, value in zip(positions.ravel(), values.reshape(-1, 2), strict=True):
        want[position] = value
    x[xp.asarray(positions, device=device)] = values
    assert_same(x, want)
    x[[0, 0, 1], [1, -1, 0]] = [1, 2, 3]
    assert_same(x[[0, 1], [1, 0]], [2, 3])
    with raises(gk.BoundsError, str(n)):
        x[xp.asarray([1, n], device=device)] = values[0, :2]
        np.asarray(x)


KEYS = [
    np.s_[[1, 0]],
    np.s_[:, [2, -1, 0]],
    np.s_[[0, 1], :, [3, 0]],
    np.s_[:, [[0], [2]], [1, 3]],
    np.s_[1, ::2, [1, 2]],
    np.s_[None, ..., [0, 2]],
    np.s_[:, np.array([True, False, True])],
    np.s_[..., np.arange(12).reshape(3, 4) % 3 == 0],
    np.s_[np.array([True, True]), 1:, [0, 3]],
    np.s_[[]],
    np.s_[:, True],
    np.s_[np.array(1), np.array([0, 1], np.uint8)],
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_indexing_and_assignment_follow_numpy(key):
    for make in (lambda a: a, lambda a: a[::-1, :, ::-1]):
        host = make(np.arange(24).reshape(2, 3, 4))
        x = make(xp.asarray(np.arange(24).reshape(2, 3, 4), device="reference"))
        assert_same(x[key], host[key])
        for target in (x, host):
            target[key] = -target[key]
        assert_same(x, host)
        for target in (x, host):
            target[key] = 5
        assert_same(x, host)


def test_assignment_through_positions(real_device):
    x = xp.arange(6, device=real_device)
    x[x[:3] + 3] = x[2:5]
    x[x > 2] = [7, 8]
    assert_same(x, [0, 1, 2, 2, 7, 8])


def test_a_0d_array_is_an_integer_index():
    x = xp.zeros((2, 2), device="reference")
    x[xp.argmax(x) + 1][0] = 3
    assert_same(x, [[0, 0], [3, 0]])


def test_buffers_and_wide_ranges():
    assert_same(xp.asarray(b"ab", device="reference"), np.array([97, 98], np.uint8))
    assert_same(xp.linspace(-5, 5, 4, dtype=xp.int64, device="reference"), [-5, -2, 1, 5])
    assert_same(xp.linspace(-1e308, 1e308, 3, device="reference"), [-1e308, 0, 1e308])
    wide = xp.linspace(-(2.0**1023), 3 * 2.0**1022, 5, endpoint=False, device="reference")
    assert_same(wide, np.arange(-2, 3) * 2.0**1022)


def test_records_can_be_picked():
    host = np.array([(1, 2.0), (3, 4.0)], np.dtype([("a", "i4"), ("b", "f8")], align=True))
    x = xp.asarray(host, device="reference")
    assert_same(x[x["a"] > 1], host[1:])
    x[[0]] = (5, 6.0)
    assert_same(xp.concat([x, x])["a"], [5, 3, 5, 3])


def test_a_bad_position_is_an_index_error(device):
    x = xp.zeros((2, 3), device=device)
    for key in (np.s_[:, [3]], np.s_[[0], [-4]]):
        with pytest.raises(IndexError, match="out of bounds"):
            np.asarray(x[key])


ERRORS = [
    ("x + v[:3]", ValueError, "(2, 3, 4) and (3,)"),
    ("k + 40000", OverflowError, "int16"),
    ("x & x", TypeError, "float64"),
    ("x * 1j < 0", TypeError, "complex128"),
    ("xp.astype(i, xp.uint64) & i", TypeError, "uint64 and int64"),
    ("xp.add(1, 2)", TypeError, "gk.Array"),
    ("xp.sin([1.0])", TypeError, "list"),
    ("v == [1, 2]", ValueError, "broadcast"),
    ("x + 'a'", TypeError, "str"),
    ("k.__iadd__(0.5)", TypeError, "float64"),
    ("v.__iadd__(x)", ValueError, "(4,)"),
    ("xp.broadcast_to(v, (2, 4)).__iadd__(1)", ValueError, "broadcast"),
    ("xp.max(x[:0])", ValueError, "no elements"),
    ("xp.sum(x, axis=3)", ValueError, "axis 3"),
    ("xp.reshape(x.mT, (-1,), copy=False)", ValueError, "copy=False"),
    ("xp.astype(x * 1j, xp.float64)", TypeError, "imaginary"),
    ("xp.concat([x, v])", ValueError, "(4,)"),
    ("xp.repeat(v, i)", ValueError, "negative"),
    ("xp.repeat(v, [1, 2, 3, 4])", TypeError, "asarray"),
    ("k.__setitem__(0, 40000)", ValueError, "40000"),
    ("xp.clip(k, 1j)", TypeError, "complex"),
    ("xp.arange(0, 300, dtype=xp.uint8)", OverflowError, "299"),
    ("x[v]", IndexError, "float64"),
    ("x[v > 0]", IndexError, "mask"),
    ("x[i, i[:3]]", IndexError, "broadcast"),
    ("x.__array_namespace__(api_version='1999.12')", ValueError, "2025.12"),
]


@pytest.mark.parametrize(("code", "error", "text"), ERRORS)
def test_errors_come_at_the_call(code, error, text):
    with gk.Stream("reference"), raises(error, text):
        run(code, xp)


def test_devices(real_device):
    x = xp.ones(2, device="reference") + 1
    moved = x.to_device(real_device)
    assert moved.device is real_device and x.to_device(x.device) is x
    assert moved.__array_namespace__() is xp and xp.zeros_like(moved).device is real_device
    assert_same(moved, [2, 2])
    with raises(ValueError, "reference", str(real_device)):
        x + moved
