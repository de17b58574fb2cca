"""`std.math`, and that `math="reproducible"` leaves no way to a vendor's or a host's functions."""

import dataclasses
import functools
import math
import re
import runpy
import types
import warnings
from fractions import Fraction

import gk
import numpy as np
import pytest
from gk.dsl.ir import ops
from gk.dsl.types import F32, F64
from gk.runtime.launch.pysource import Source
from harness import ROOT, assert_same, compile_cuda, near, raises

pytest.importorskip("mpmath")
measure = types.SimpleNamespace(**runpy.run_path(str(ROOT / "tools" / "measure_math.py")))

MOST_ULP = {"erfc": 4}  # and 2 for the others
EVERY_CALL = [f"{n}(x, y)" if n in measure.OF_TWO else f"{n}(x)" for n in measure.NAMES]
VENDORS = re.compile(rf"(?<!\w)(native_)?({'|'.join(measure.NAMES)}|rsqrt)f?\(")


def code(source):
    return re.sub(r"//.*", "", source)


@functools.cache
def all_at_once(precision="single"):
    lines = "".join(f"        out[{k}, i] = {call}\n" for k, call in enumerate(EVERY_CALL))
    return gk.compile(
        f"kernel f[T](xs: T[n], ys: T[n]) -> T[{len(EVERY_CALL)}, n]:\n"
        f"    out = empty(({len(EVERY_CALL)}, n), T)\n"
        f"    for i in parallel(n):\n        x, y = xs[i], ys[i]\n{lines}    return out\n",
        math="reproducible",
        precision=precision,
        device="reference",
    ).f


@pytest.mark.slow
def test_the_tables_are_what_the_script_derives():
    derive = runpy.run_path(str(ROOT / "tools" / "derive_math.py"))
    assert derive["TABLES"].read_text(encoding="ascii") == derive["source"]()


def test_every_vendor_operation_has_a_version():
    vendors = {name for name, row in ops.OPERATIONS.items() if row.vendor}
    assert vendors == {*measure.NAMES, "rsqrt"}  # which is exactly `1 / sqrt(x)`


@pytest.mark.parametrize("name", measure.NAMES)
def test_accuracy_and_special_values(name):
    """On the interpreter. The digest shows that devices have the same bits."""
    kernel = measure.kernel_of(name, device="reference")
    for dtype, most in ((np.float16, 0.501), (np.float32, 0), (np.float64, 0)):
        x, y = measure.inputs(name, dtype, 1200)
        errors = measure.errors(name, x, y, kernel(x, y))
        k = errors.argmax()
        assert errors[k] <= (most or MOST_ULP.get(name, 2)), (dtype, x[k], y[k])


def test_the_measure_sees_errors():
    x = np.float32([1, 1, -np.inf, np.nan])
    found = np.float32([np.e, np.e + 3 * 2**-22, -0.0, 1])
    assert_same(measure.errors("exp", x, x, found), near([0.35, 2.65, np.inf, np.inf], 0, 0.01))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_that_are_floats_come_out_exactly(dtype):
    def run(name, x, y=0):
        x, y = (np.array(a, dtype) for a in np.broadcast_arrays(x, y))
        return measure.kernel_of(name, device="reference")(x, y)

    k, info = np.arange(11), np.finfo(dtype)
    every = np.arange(info.minexp - info.nmant, info.maxexp)
    assert_same(run("exp2", every), np.ldexp(dtype(1), every))
    assert_same(run("log2", np.ldexp(dtype(1), every)), every.astype(dtype))
    assert_same(run("log10", 10**k), k.astype(dtype))
    base, power = (a.ravel() for a in np.meshgrid(np.arange(-15, 16), np.arange(7)))
    assert_same(run("pow", base, power), (base**power).astype(dtype))
    assert_same(run("pow", k * k, 0.5), k.astype(dtype))
    assert_same(run("hypot", 3 * k, 4 * k), (5 * k).astype(dtype))


def test_the_precision_mode_changes_nothing():
    for dtype in (np.float32, np.float64):
        x, y = measure.inputs("sin", dtype, 600)
        assert_same(all_at_once("double")(x, y), all_at_once()(x, y))


def test_emitted_code_holds_each_function_once_and_nothing_of_the_vendors():
    x = np.zeros(8, np.float32)
    for target in ("cuda", "opencl"):
        source = code(all_at_once("double").dump(x, x, target=target))
        assert not VENDORS.search(source)
        assert "double" not in source and "gk_faults" not in source
        for name in measure.NAMES:
            assert len(re.findall(rf"^static .* gk_def_{name}(_v?\d+)?\(", source, re.M)) == 1
    source = measure.kernel_of("tanh").dump(x, x, target="cuda")
    assert "gk_def_tanh(" in source and "log" not in code(source)
    compile_cuda(source, "reproducible")


ROUTES = """
from std.random import normal

const TYPED = sin(f32(0.7))
const LITERAL = exp(0.3) + 2.5**0.7 + abs(1 + 2j) + ((-2) ** 0.3).imag + (1j**0.4).real

kernel f(x: f32[n], a: f32) -> (f32[n], c64[n], f16[n], f32):
    on_host = tan(a) + a**a + TYPED + LITERAL + log(f32(3))
    y = empty(n, f32)
    for i in parallel(n):
        y[i] = on_host * x[i] ** 0.3 + logaddexp(x[i], a) + rsqrt(x[i]) + normal(1, 2, u64(i))
    z = complex(x, a)
    return y, sin(z) + abs(z) + z**z, exp(f16(x)), on_host
"""


ROOTS = """
kernel f[T](x: T[n], a: T) -> (T[n], T):
    return rsqrt(x), rsqrt(a)
"""


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_rsqrt_is_a_root_and_a_division(device, dtype):
    x = np.array([*np.linspace(0.01, 90, 200), 0, -0.0, -1, np.inf, 2.0**-20], dtype)
    with np.errstate(all="ignore"):
        want = (1 / np.sqrt(x.astype(np.promote_types(dtype, np.float32)))).astype(dtype)
    strict = gk.compile(ROOTS, math="reproducible", device=device).f
    assert_same(strict(x, x[7]), (want, want[7]))
    usual = gk.compile(ROOTS, device=device).f
    assert_same(usual(x, x[7])[0], near(want, 3 * np.finfo(dtype).eps))


@pytest.mark.parametrize(("dtype", "name"), [(np.float32, "rsqrtf("), (np.float64, "rsqrt(")])
def test_rsqrt_is_otherwise_a_gpus_own(dtype, name):
    usual = gk.compile(ROOTS, device="reference").f
    assert f"= {name}" in code(usual.dump(np.ones(9, dtype), dtype(2), target="cuda"))


def test_no_route_leads_to_the_hosts_or_the_vendors_functions(monkeypatch):
    x = np.linspace(0.1, 2, 50, dtype=np.float32)
    usual = gk.compile(ROUTES, device="reference").f
    want = usual(x, 0.9)
    assert VENDORS.search(code(usual.dump(x, 0.9, target="cuda")))
    for name in measure.NAMES:
        wrong = dataclasses.replace(ops.OPERATIONS[name], meaning=lambda *args: args[0] * 0 + 7)
        monkeypatch.setitem(ops.OPERATIONS, name, wrong)
    strict = gk.compile(ROUTES, math="reproducible", device="reference").f
    assert not VENDORS.search(code(strict.dump(x, 0.9, target="cuda")))
    assert_same(strict(x, 0.9), tuple(near(value, 1e-3) for value in want))


def test_those_routes_have_the_interpreters_bits(real_device):
    x = np.linspace(0.1, 2, 50, dtype=np.float32)
    found, want = (
        gk.compile(ROUTES, math="reproducible", device=device).f(x, 0.9)
        for device in (real_device, "reference")
    )
    assert_same(found, want)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scalars_on_the_host_have_the_same_bits(real_device, dtype):
    source = f"kernel f[T](x: T, y: T) -> ({'T, ' * len(EVERY_CALL)}):\n"
    source += f"    return {', '.join(EVERY_CALL)}\n"
    kernel = gk.compile(source, math="reproducible", device=real_device).f
    x, y = (values[::5] for values in measure.inputs("sin", dtype, 600))
    assert kernel.explain(x[0], y[0]).launches == 0
    assert_same(np.array(list(map(kernel, x, y))).T, all_at_once()(x, y))


def test_literals():
    source = "const A = (10**-3, 1.1**30, 2.0**-1074, 0.0**3, exp(1), 3**2, 2**0.5, log(0.0))"
    want = (0.001, float(Fraction(1.1) ** 30), 5e-324, 0.0, math.e, 9, math.sqrt(2), -math.inf)
    assert repr(gk.compile(source, math="reproducible").A) == repr(want)
    with raises(gk.CompileError, "divides by zero"):
        gk.compile("const A = 0.0**-1", math="reproducible")


@pytest.mark.parametrize("mode", ["ieee", "fast"])
def test_importing_in_another_mode(real_device, mode):
    source = "from std.math import sin\nkernel f[T](x: T[n]) -> T[n]:\n    return sin(x)\n"
    kernel = gk.compile(source, math=mode, device=real_device).f
    # A few huge angles among ordinary ones, which on a CPU leave their vectors.
    x = np.float32(np.where(np.arange(40_000) % 37, np.linspace(-9, 9, 40_000), 1e30))
    want = measure.kernel_of("sin", device="reference")(x, x)
    assert_same(kernel(x), want if mode == "ieee" else near(want))


def test_imported_functions_take_real_floats_only():
    source = "from std.math import exp\nkernel f[T](x: T) -> T:\n    return exp(x)\n"
    kernel = gk.compile(source, device="reference").f
    assert_same(kernel(np.float16(1)), np.float16(np.e))
    with raises(ValueError, "take f16, f32 or f64"):
        kernel(np.int32(1))


def test_the_sanitizer_reports_a_nan_result_and_no_other():
    log = measure.kernel_of("log", device="reference", sanitize=True)
    atanh = measure.kernel_of("atanh", device="reference", sanitize=True)
    with warnings.catch_warnings(action="error"):
        assert_same(atanh(np.float32([1]), np.float32([0])), [np.inf])
    with pytest.warns(RuntimeWarning, match=r"<source>:2: the first NaN is made here, by log\(-1"):
        log(np.float32([-1]), np.float32([0]))


@pytest.mark.parametrize("type", [F32, F64], ids=str)
def test_the_interpreters_and_the_hosts_fma_round_once(type):
    """Few bits make ties, and the addend often cancels the product or lies far below it."""
    rng, info, n = np.random.default_rng(0), np.finfo(type.dtype), 6000
    a, b, c = (1 + np.ldexp(rng.integers(-3, 4, n), -rng.integers(0, info.nmant, n)) for _ in "abc")
    scale = rng.integers(info.minexp - info.nmant, info.maxexp - 5, n)
    a, b = (
        np.ldexp(a, scale // 2).astype(type.dtype),
        np.ldexp(b, scale - scale // 2).astype(type.dtype),
    )
    c = np.ldexp(-c, scale - rng.integers(0, 3, n) * rng.integers(0, 2 * info.nmant, n)).astype(
        type.dtype
    )

    def exact(a, b, c):
        value = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
        exponent = value.numerator.bit_length() - value.denominator.bit_length()
        unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
        return math.copysign(round(value / unit) * unit, -1 if value < 0 else 1)

    want = np.array(list(map(exact, a, b, c)), type.dtype)
    with np.errstate(all="ignore"):
        assert_same(ops.apply("fma", type, [a, b, c]), want)
    on_host = Source().namespace[f"fma_{type}"]
    assert_same(np.array(list(map(on_host, *(v.tolist() for v in (a, b, c)))), type.dtype), want)
