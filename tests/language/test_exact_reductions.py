"""`@reduction(exact=True)` frees the order, and the library's reductions that say so keep to it."""

import gk
import numpy as np
import pytest
from gk.dsl import ir
from gk.dsl.ir import walk
from gk.dsl.program import Program
from gk.dsl.signature import ArrayArg, Options
from gk.dsl.types import F64
from gk.runtime import LIBRARY
from harness import assert_same

SOURCE = """
from std.stats import minmax

@reduction(identity=0, exact=True)
def farthest(a: f64, b: f64) -> f64:
    return max(abs(a), abs(b))

@reduction(identity=0, commutative=True)
def length(a: f64, b: f64) -> f64:
    return sqrt(a * a + b * b)

kernel declared(x: f64[n, m]) -> f64:
    return reduce(farthest, abs(x))

kernel undeclared(x: f64[n, m]) -> f64:
    return reduce(length, x)

kernel best[T](x: T[n, m]) -> (int, int, int[m], int[m], int[n], int[n]):
    return argmin(x), argmax(x), argmin(x, 0), argmax(x, 0), argmin(x, 1), argmax(x, 1)

kernel ends[T](x: T[n, m]) -> (T[m], T[m]):
    return minmax(x, 0)
"""


@pytest.mark.parametrize("name", ["declared", "undeclared", "best", "ends"])
def test_which_reducers_are_exact(name):
    program = Program.from_text(SOURCE, "t", Options(), LIBRARY, None)
    body = program.specialise(name, (ArrayArg(F64, 2),)).body
    found = {reduction.reducer.exact for reduction in walk.find(body, ir.Reduction)}
    assert found == {name != "undeclared"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ties_zeros_and_nan(any_device, dtype):
    kernels, rng = gk.compile(SOURCE, device=any_device), np.random.default_rng(0)
    pools = [0.0, -0.0], [-np.inf], [np.inf], [1, 2, -np.inf], [*range(200), np.nan, -np.nan]
    for pool in pools:
        for shape in [(3, 2100), (1500, 7)]:
            x = rng.choice(np.array(pool, dtype), shape)
            want = (f(x, axis) for axis in (None, 0, 1) for f in (np.argmin, np.argmax))
            assert_same(kernels.best(x), tuple(want))
            low, high = x.min(0), x.max(0)
            if pool[0] == pool[-1] == 0:  # where NumPy may pick either zero
                low = np.where(np.signbit(x).any(0), dtype(-0.0), dtype(0))
                high = np.where(np.signbit(x).all(0), dtype(-0.0), dtype(0))
            assert_same(kernels.ends(x), (low, high))
            assert_same(kernels.declared(x.astype(np.float64)), np.float64(abs(x).max()))
