"""A kernel that meets thousands of sizes compiles a handful of variants, and keeps its results."""

from unittest import mock

import gk
import harness
import numpy as np
import pytest
from gk.codegen import lower
from gk.dsl import ir
from passes import assert_exact, floats

FILTERS = {
    1: """
kernel run(x: f32[n], taps: f32[k], y: mut f32[n]):
    for i in parallel(n - k + 1):
        s = f32(0)
        for p in range(k):
            s += x[i + p] * taps[p]
        y[i] = s
""",
    2: """
kernel run(x: f32[h, w], taps: f32[r, c], y: mut f32[h, w]):
    for i, j in parallel(h - r + 1, w - c + 1):
        s = f32(0)
        for a in range(r):
            for b in range(c):
                s += x[i + a, j + b] * taps[a, b]
        y[i, j] = s
""",
    3: """
kernel run(x: f32[d, h, w], taps: f32[q, r, c], y: mut f32[d, h, w]):
    for k, i, j in parallel(d - q + 1, h - r + 1, w - c + 1):
        s = f32(0)
        for z in range(q):
            for a in range(r):
                for b in range(c):
                    s += x[k + z, i + a, j + b] * taps[z, a, b]
        y[k, i, j] = s
""",
}


@pytest.fixture(params=["gpu", "cpu"])
def variants(request):
    """Gives the variants that calls on arrays of these shapes need. No driver compiles them."""
    if not (cpu := harness.default_cpu()):
        pytest.skip("it needs a CPU's driver")
    device = cpu._with_target(schedule=request.param, units=132 if request.param == "gpu" else 8)
    made, usual = [], lower.lower

    def counted(*args):
        made.append(usual(*args))
        return made[-1]

    def run(source, calls):
        kernel = gk.compile(source).run
        with mock.patch.object(lower, "lower", counted):
            for shapes in calls:
                kernel.explain(*(gk.empty(shape, np.float32, device=device) for shape in shapes))
        return made

    return run


def spread(most, count):
    """Rows of sizes up to `most`, with as many in each octave."""
    return (2 ** np.random.default_rng(0).uniform(0, np.log2(most), (count, len(most)))).astype(int)


def pins(variant):
    tests = [test.args for test in variant.guard if getattr(test, "name", "") == "eq"]
    return {size.name: value.value for size, value in tests if isinstance(size, ir.Var)}


@pytest.mark.parametrize(
    ("shape", "most"),
    [
        ((2**20,), 2000),
        pytest.param((1024, 1024), 100, marks=pytest.mark.slow),
        pytest.param((160,) * 3, 40, marks=pytest.mark.slow),
    ],
)
def test_a_filter_of_many_sizes(variants, shape, most):
    sizes = spread([most] * len(shape), 600).tolist()
    assert len(variants(FILTERS[len(shape)], [(shape, size, shape) for size in sizes])) <= 6


@pytest.mark.slow
def test_every_width_in_turn(variants):
    assert len(variants(FILTERS[1], [(2**20, k, 2**20) for k in range(1, 2001)])) <= 4


def test_many_signals_and_many_filters(variants):
    """Short signals, and those shorter than their filter, need variants of their own too."""
    calls = [(n, k, n) for n, k in spread([2**20, 2**9], 2000).tolist()]
    assert len(variants(FILTERS[1], calls)) <= 7


def test_the_first_sizes_are_constants(variants):
    made = variants(FILTERS[1], [(2**20, k, 2**20) for k in (5, 100, 3, 5, 7, 9, 200)])
    assert list(map(pins, made)) == [{"k": 5}, {}, {"k": 3}, {}]


def test_a_size_that_never_changes_stays_a_constant(variants):
    made = variants(FILTERS[2], [((1024, 1024), (r, 3), (1024, 1024)) for r in range(2, 30)])
    assert [pins(variant) for variant in made[2:]] == [{"r": 4, "c": 3}, {"c": 3}]


@pytest.mark.slow
def test_a_general_variant_serves_every_shape(tuned_device):
    shapes = [(2, 2), (1, 3), (3, 1), (4, 5), (5, 1), (1, 1), (5, 5), (2, 4), (0, 2)]
    calls = [(floats(12, 40), floats(*shape), floats(12, 40)) for shape in shapes]
    assert_exact(
        tuned_device, FILTERS[2], calls, gpu=["general variants"], cpu=["general variants"]
    )
