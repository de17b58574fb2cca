"""Float scatters under `math="reproducible"`, against their definition in exact arithmetic."""

import math
from fractions import Fraction
from pathlib import Path

import gk
import harness
import numpy as np
import pytest
from gk.dsl.ir import ops
from gk.dsl.ir.verify import verify
from harness import assert_same, compile_cuda, raises

SOURCE = Path(__file__).with_name("scatters.gk")
KERNELS = gk.load(SOURCE, math="reproducible")
BINS = {2: 2, 4: 3, 8: 4}  # by the size of a float


# The pass knows no device, so most of its cases leave out a second CPU driver.
QUICK = {name: d for name, d in harness.devices().items() if not harness.is_thinned(d)}


@pytest.fixture(params=harness.selected(QUICK))
def quick_device(request):
    return QUICK[request.param]


def defined_sum(values):
    """What docs/numerics.md says."""
    info, type = np.finfo(values.dtype), values.dtype.type
    with np.errstate(all="ignore"):
        if not np.isfinite(values).all():
            return values[~np.isfinite(values)].sum()
        if not values.any():
            return type(-0.0 if np.signbit(values).all() else 0.0)
        least = Fraction(float(info.smallest_subnormal))
        units = [int(Fraction(value) / least) for value in values.tolist()]
        top = (max(map(abs, units)).bit_length() - 1) // 23
        lost = max(top + 1 - BINS[values.itemsize], 0) * 23
        total = sum((abs(u) >> lost << lost) * (1 if u > 0 else -1) for u in units)
        step = 2 ** max(abs(total).bit_length() - info.nmant - 1, 0)
        rounded = round(Fraction(total, step)) * step * least
        return type(float(rounded) if abs(rounded) < 2**1024 else math.inf * ((total > 0) - 0.5))


def scattered(old, keys, x):
    return np.array([defined_sum(np.append(x[keys == k], old[k])) for k in range(len(old))])


def sample(shape, bins, dtype=np.float32):
    rng = np.random.default_rng(1)
    x = rng.standard_normal(shape) * 2 ** rng.uniform(-30, 30, shape)
    return rng.integers(0, bins, shape, np.int32), x.astype(dtype)


def call(device, kernel, *args, **named):
    """Runs a kernel on a device, and copies the arrays back."""
    there = [gk.asarray(a, device=device) if isinstance(a, np.ndarray) else a for a in args]
    result = kernel(*there, **named)
    for host, array in zip(args, there, strict=True):
        if isinstance(host, np.ndarray):
            host[...] = np.asarray(array)
    return result


def hard_sums(dtype):
    """Rows of addends: every special value, ties, cancellation, and every spread of sizes."""
    info, rng = np.finfo(dtype), np.random.default_rng(2)
    tiny, eps, most = float(info.smallest_subnormal), float(info.eps), float(info.max)
    pool = [0.0, -0.0, 1, -1, tiny, -tiny, eps / 2, 1 + eps, most, -most, np.inf, -np.inf, np.nan]
    rows = [*rng.choice(pool, (400, 3)), *([a, b, b] for a in pool for b in pool)]
    for spread in rng.integers(1, 120, 600):
        powers = rng.integers(info.minexp - info.nmant, info.maxexp) - rng.integers(0, spread, 8)
        row = np.ldexp(rng.uniform(-1, 1, 8), powers)
        rows.append([*row, -row[0], -row[1]] if spread % 2 else row)
    return [np.array(row, dtype) for row in rows]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_sums_follow_the_definition(device, dtype):
    rows = hard_sums(dtype)
    keys = np.concatenate([np.full(len(row) - 1, k, np.int32) for k, row in enumerate(rows)])
    x, out = np.concatenate([row[1:] for row in rows]), np.array([row[0] for row in rows])
    order = np.random.default_rng(3).permutation(len(x))
    call(device, KERNELS.deposit, keys[order], x[order], out)
    assert_same(out, np.array(list(map(defined_sum, rows))))


@pytest.mark.parametrize("bins", [3, 9000])
def test_crowded_elements_in_any_order(any_device, bins):
    """Few bins get private copies. Rising sizes keep raising the bins while others add."""
    keys, x = sample(60_000, 3)
    want = np.ones(bins, np.float32)
    want[:3] = scattered(want[:3], keys, x)
    for order in (np.argsort(abs(x)), np.argsort(-x), np.arange(len(x))):
        out = np.ones(bins, np.float32)
        call(any_device, KERNELS.deposit, keys[order], x[order], out)
        assert_same(out, want)


def test_addends_of_like_size_give_the_correctly_rounded_sum():
    x = np.random.default_rng(4).uniform(-1, 1, 50_000)
    for dtype in (np.float32, np.float64):
        out = np.zeros(1, dtype)
        call("reference", KERNELS.deposit, np.zeros(len(x), np.int32), x.astype(dtype), out)
        assert_same(out, [math.fsum(x.astype(dtype))])


def test_joining_words_is_associative_and_commutative():
    a, b, c = np.random.default_rng(5).integers(0, 2**64, (3, 5000), np.uint64) & ~np.uint64(28)
    join = ops.OPERATIONS["add_binned"].meaning
    assert_same(join(join(a, b), c), join(b, join(c, a)))


def test_several_scatters_in_an_iteration_that_has_other_effects(quick_device):
    (keys, x), out = sample(500, 5), np.ones(5, np.float32)
    doubled = 2 * x
    all_keys = np.concatenate([keys, (keys + 1) % 5, (keys + 2) % 5, 0 * keys])
    want = scattered(out, all_keys, np.concatenate([*[-doubled] * 3, doubled]))
    assert_same(call(quick_device, KERNELS.several, keys, x, out, 3), doubled.max())
    assert_same((x, out), (doubled, want))


def test_fields_and_complex_numbers(quick_device):
    (keys, x), cells = sample(500, 5), np.zeros(5, KERNELS.Cell.dtype)
    call(quick_device, KERNELS.fields, keys, x, cells)
    zeros = np.zeros(5, np.float32)
    want = {
        "hits": np.int32(np.bincount(keys)),
        "force": np.stack([scattered(zeros, keys[k::2], x[k::2]) for k in (0, 1)], 1),
        "phase": scattered(zeros, keys, x) * np.complex64(1 - 1j),
        "mass": scattered(np.zeros(5), keys, np.float64(x)),
    }
    assert_same(cells, want)


def test_groups(any_device):
    keys, x = sample((5, 300), 7)
    want = np.stack([scattered(np.zeros(7, np.float32), *row) for row in zip(keys, x, strict=True)])
    for size in (8, 128):
        out = np.ones((5, 7), np.float32)
        call(any_device, KERNELS.in_shared, keys, x, out, size)
        assert_same(out, want)
    out, seen = np.ones((5, 7), np.float32), np.zeros(5, np.float32)
    call(any_device, KERNELS.in_rows, keys, x, out, seen)
    assert_same((out, seen), (want, want.max(axis=1)))


def test_an_iteration_sees_its_own_scatters(quick_device):
    order = np.random.default_rng(6).permutation(100).astype(np.int32)
    x = np.arange(-50, 50, dtype=np.float32)
    cells, seen = np.ones((2, 100), KERNELS.Cell.dtype)
    call(quick_device, KERNELS.alone, order, x, cells, seen)
    assert_same(seen["force"], np.stack([np.ones_like(x), x + 1], 1))
    assert_same(cells["force"][order, 1], np.maximum(x + 1, 0) + 1)
    assert_same(cells["mass"], np.full(100, 3.0))


def test_sequential_loops_around_the_scatters(quick_device):
    keys, x = sample(200, 6)
    out = np.float32([x[:6], *np.zeros((3, 6))])
    want = out.copy()
    for t in range(1, 4):
        want[t] = scattered(want[t], keys, np.resize(want[t - 1], 200))
    call(quick_device, KERNELS.history, keys, out)
    assert_same(out, want)

    a, b = u, v = x[:6].copy(), x[6:12].copy()
    for _ in range(4):
        u, v = scattered(v, keys, np.resize(u, 200)), u
    call(quick_device, KERNELS.swapping, keys, a, b, 4)
    assert_same((a, b), (u, v))


def test_a_target_that_each_iteration_chooses(quick_device):
    (keys, x), a = sample(300, 6), np.ones(6, np.float32)
    third = np.arange(300) % 3 == 0
    want = scattered(a, keys[~third], x[~third]), scattered(0 * a, keys[third], x[third])[::-1]
    b = call(quick_device, KERNELS.either, keys, x, a)
    assert_same((a, b), want)


def test_regions_and_replay(quick_device):
    (keys, x), out = sample(400, 5), np.ones(5, np.float32)
    part = np.s_[30:350:3]
    want = scattered(scattered(out, keys[part], x[part]), keys[part], x[part])
    arrays = [gk.asarray(a, device=quick_device) for a in (keys, x, out)]
    with gk.record(quick_device) as graph:
        KERNELS.deposit(*arrays, region=part)
    graph.replay(times=2)
    assert_same(arrays[2], want)


@pytest.mark.parametrize("region", [None, np.s_[::1]])
def test_scatters_that_cannot_collide_are_plain_additions(quick_device, region):
    x = np.float32([2**-24, 1e-45, 3])
    y, z = np.float32([[1, 0, 1], [1, 1e-45, 1]])
    want = y + x + x, z + x
    assert KERNELS.own.explain(x, y, z, region=region).temporary_bytes == 0
    call(quick_device, KERNELS.own, x, y, z, region=region)
    assert_same((y, z), want)


def test_memory_goes_by_the_part_of_the_array_that_is_reached():
    keys, out = np.zeros(10, np.int32), np.zeros((50, 1024), np.float32)
    assert KERNELS.history.explain(keys, out[:2]).temporary_bytes == 1024 * 24


def test_minimum_and_maximum_need_no_order(quick_device):
    keys = np.repeat(np.arange(3, dtype=np.int32), 3)
    x = np.float32([1, np.nan, -1, 0, -0.0, 0, 1e-45, 3e-45, 2e-45])
    for step in (1, -1):
        low, high = np.float32([[np.inf] * 3, [-np.inf] * 3])
        call(quick_device, KERNELS.extremes, keys[::step].copy(), x[::step].copy(), low, high)
        assert_same((low, high), ([np.nan, -0.0, 1e-45], [np.nan, 0, 3e-45]))


def test_a_bad_index_is_reported_in_the_users_terms(quick_device):
    with raises(gk.BoundsError, "scatters.gk:5", "index 4", "`out`", "(4,)"):
        call(
            quick_device,
            KERNELS.deposit,
            np.int32([0, 4]),
            np.ones(2, np.float32),
            np.ones(4, np.float32),
        )


@pytest.mark.slow
def test_the_ir_is_sound_and_compiles_for_cuda():
    f, i = np.zeros((7, 7), np.float32), np.zeros((7, 7), np.int32)
    cases = {
        "deposit": (i[0], np.float64(f[0]), np.float64(f[0])),
        "in_shared": (i, f, f.copy(), 64),
        "in_rows": (i, f, f.copy(), f[0].copy()),
        "either": (i[0], f[0], f[1]),
    }
    module = gk.load(SOURCE, math="reproducible")
    for name, args in cases.items():
        compile_cuda(getattr(module, name).dump(*args, target="cuda"), "reproducible")
    for kernel in module.deposit._state.compiled.program.real()._specialised.values():
        verify(kernel)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a[atomic_add(a[0], 1)] = 1", "the value that `atomic_add` returns depends on timing"),
        ("a[i + 1] = atomic_min(a[0], 1)", "the value that `atomic_min` returns"),
        ("atomic_exchange(a[0], i)", "what `atomic_exchange` leaves in the array"),
        ("atomic_cas(a[0], 0, i)", "what `atomic_cas` leaves in the array"),
        ("atomic_add(a[0], 1)\n        atomic_max(a[0], i)", "race"),
    ],
)
def test_atomics_whose_order_shows_are_refused(line, message):
    source = f"kernel f(a: mut i32[n]):\n    for i in parallel(n - 1):\n        {line}\n"
    gk.compile(source)
    with raises(gk.CompileError, "<source>:3:", message):
        gk.compile(source, math="reproducible")


def test_the_sanitizer_finds_real_races_only():
    checked = gk.load(SOURCE, math="reproducible", sanitize=True, device="reference")
    keys, x = sample((3, 20), 7)
    checked.in_shared(keys, x, np.zeros((3, 7), np.float32), 8)
    checked.in_rows(keys, x, np.zeros((3, 7), np.float32), np.zeros(3, np.float32))
    cells = np.zeros((2, 3), checked.Cell.dtype)
    checked.alone(np.int32([2, 0, 1]), x[0, :3], *cells)
    with raises(gk.SanitizerError, "race on cells[1].force[1]", "(i=0)", "(i=2)"):
        checked.alone(np.int32([1, 0, 1]), x[0, :3], *cells)
