"""Each part of the language, and each function, against central differences."""

import functools
from pathlib import Path

import gk
import numpy as np
import pytest
from comparing import agree

PROGRAMS = Path(__file__).with_name("programs.gk")
NAMES = [
    line.split("(")[0][7:] for line in PROGRAMS.read_text().splitlines() if line[:7] == "kernel "
]
REAL = [
    "x + y",
    "x - y",
    "x * y",
    "x * x",
    "x / y",
    "-x",
    "abs(x - y)",
    "fma(x, y, x)",
    "x ** y",
    "x ** 3",
    "x % y",
    "fmod(x, y)",
    "x // y + x",
    "copysign(x, y - 0.5)",
    "min(x, y)",
    "max(x, y)",
    "fmin(x, y)",
    "fmax(x, y)",
    "clip(x, 0.3, y)",
    "sqrt(x)",
    "rsqrt(x)",
    "hypot(x, y)",
    "atan2(x, y)",
    "exp(x)",
    "exp2(x)",
    "expm1(x)",
    "log(x)",
    "log2(x)",
    "log10(x)",
    "log1p(x)",
    "logaddexp(x, y)",
    "sin(x)",
    "cos(x)",
    "tan(x)",
    "asin(x)",
    "acos(x)",
    "atan(x)",
    "sinh(x)",
    "cosh(x)",
    "tanh(x)",
    "asinh(x)",
    "acosh(1 + x)",
    "atanh(x)",
    "erf(x)",
    "erfc(x)",
    "x * floor(9 * y)",
    "x * sign(y)",
    "nextafter(x, y)",
    "reciprocal(x)",
]
COMPLEX = [
    "x * y",
    "x / y",
    "x ** y",
    "x ** 2",
    "sqrt(x)",
    "rsqrt(x)",
    "exp(x)",
    "exp2(x)",
    "expm1(x)",
    "log(x)",
    "log1p(x)",
    "log2(x)",
    "log10(x)",
    "sin(x)",
    "cos(x)",
    "tan(x)",
    "sinh(x)",
    "cosh(x)",
    "tanh(x)",
    "asin(x)",
    "acos(x)",
    "atan(x)",
    "asinh(x)",
    "acosh(x + 1)",
    "atanh(x)",
    "sign(x)",
    "conj(x) * abs(y)",
]


@functools.cache
def _programs(device):
    return gk.load(PROGRAMS, device=device, precision="double")


def _check(device, name, m, n):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-1.2, 1.2, n), rng.uniform(-1.2, 1.2, (m, n))
    agree(getattr(_programs(device), name), x, y)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "scans"])
def test_programs_on_the_interpreter(name):
    _check("reference", name, 4, 5)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_programs_on_a_device(real_device, name):
    _check(real_device, name, 5, 40)


def _functions(expressions, type, device="reference", math="ieee"):
    lines = [f"kernel f(x: {type}[n], y: {type}[n]) -> {type}[{len(expressions)}, n]:"]
    lines.append(f"    out = empty(({len(expressions)}, n), {type})")
    lines += [f"    out[{k}] = {text}" for k, text in enumerate(expressions)]
    return gk.compile("\n".join([*lines, "    return out"]), device=device, math=math).f


@pytest.mark.parametrize("math", ["ieee", pytest.param("reproducible", marks=pytest.mark.slow)])
def test_real_functions(math):
    agree(_functions(REAL, "f64", math=math), *np.random.default_rng(0).uniform(0.1, 0.9, (2, 20)))


@pytest.mark.slow
def test_complex_functions_also_on_the_axes():
    """The library has special cases for a part that is zero, where the functions are smooth."""
    x = np.array([0.3 + 0.4j, -0.7 + 0.2j, 0.5, 0.6j, 0.2 - 0.9j])
    agree(_functions(COMPLEX, "c128"), x, np.array([0.8j, 2, 3, 1 - 1j, 0.5]))


def test_logaddexp_is_smooth_where_its_operands_are_equal():
    agree(_functions(["logaddexp(x, y)"], "f64"), np.ones(2), np.ones(2))
