"""Programs past a device's limits, and devices that lack a feature. Twins stand in for those."""

import gk
import harness
import numpy as np
import pytest
from gk.codegen.dump.listing import dump
from gk.codegen.lowering import frames
from gk.codegen.target import Target, with_ptx
from gk.stdlib import histogram, psf
from harness import assert_same, raises


def lacking(device, *features):
    return device._with_target(**dict.fromkeys(features, False))


# Clearing


def test_zeros_of_two_gibibytes(real_device):
    """NVIDIA's OpenCL never ends its own fill of this much."""
    if not real_device.is_gpu or real_device.memory_info().total < 2**34:
        pytest.skip("it takes a GPU with 16 GB")
    backend = real_device._backend
    if backend.kind == "opencl" and backend.target.tuning == "nvidia":
        assert backend.target.clear_limit == 2**31
    most = gk.compile("kernel f(x: u8[n]) -> u8:\n    return max(x)").f
    for n in (2**31, 2**31 + 5):
        assert int(most(gk.full(n, 7, np.uint8, device=real_device))) == 7  # and back to the pool
        assert int(most(gk.zeros(n, np.uint8, device=real_device))) == 0


def test_a_kernel_clears_past_the_limit_of_the_drivers_fill(real_device, monkeypatch):
    device = real_device._with_target(clear_limit=4096)
    queue, ends = type(device._backend.queue), []
    clear = queue.clear

    def noted(self, block, offset, size):
        ends.append(offset + size)
        return clear(self, block, offset, size)

    monkeypatch.setattr(queue, "clear", noted)
    record = np.dtype([("a", "u1"), ("b", "i2"), ("c", "u1")], align=True)
    for shape, dtype in [(4096, "u1"), ((41, 101), "u1"), (999, "c8"), (1001, record)]:
        gk.asarray(np.ones(shape, dtype), device=device)  # leaves its bytes in the pool
        assert_same(gk.zeros(shape, dtype, device=device), np.zeros(shape, dtype))
    x = gk.asarray(np.ones(5000, np.uint8), device=device)
    x[:8], x[4090:4100] = 0, 0
    assert np.flatnonzero(np.asarray(x) == 0).tolist() == [*range(8), *range(4090, 4100)]
    assert 8 in ends and max(ends) < 4096


# Large values


def test_a_fixed_array_of_twelve_megabytes(device):
    source = """
kernel f(at: int, out: mut f32[n]):
    for i in parallel(n):
        big: f32[3000000]
        big[at] = i + 1
        out[i] = big[7]
"""
    f, out = gk.compile(source, device=device).f, np.empty(3, np.float32)
    f(7, out)
    assert_same(out, [1, 2, 3])
    f(8, out)
    assert_same(out, [0, 0, 0])


LARGE = """
struct Bag:
    count: i32
    items: i32[300000]

def single(at: int, value: i32) -> Bag:
    bag: Bag
    bag.count = 1
    bag.items[at] = value
    return bag

def peek(bag: Bag, at: int) -> i32:
    if at < 0:
        return -1
    return bag.items[at] + bag.count

kernel f(at: int, out: mut i32[n]):
    for i in parallel(n):
        first = single(at, i32(i))
        chosen = first if i % 2 == 0 else single(at + 1, 50)
        first.items[at] = 1000
        out[i] = peek(Bag(chosen.count + 1, chosen.items), at) + peek(first, at - i)
"""


def test_large_values_are_passed_returned_chosen_and_copied(device):
    f, out = gk.compile(LARGE, device=device).f, np.empty(5, np.int32)
    f(2, out)
    assert_same(out, [2 + 1001, 2 + 1, 4 + 1, 2 - 1, 6 - 1])
    with raises(gk.BoundsError, "300000"):
        f(299999, out)


def test_many_iterations_take_turns_with_the_scratch(real_device):
    source = """
kernel f(at: i32[n]) -> i32[n]:
    out = empty(n, i32)
    for i in parallel(n):
        big: i32[270000]
        big[at[i]] += i32(i)
        out[i] = big[1]
    return out
"""
    at = np.arange(3000, dtype=np.int32) % 3
    f = gk.compile(source, device=real_device).f
    assert_same(f(at), np.where(at == 1, np.arange(3000, dtype=np.int32), 0))
    assert f.explain(at).temporary_bytes < 2**31


def test_a_reduction_too_large_for_the_stack(real_device):
    source = """
kernel f(x: i32[n]) -> f32:
    bins: f32[16384]
    for i in parallel(n):
        bins[x[i]] += 1
    return bins[x[0]]
"""
    x = np.arange(50, dtype=np.int32) % 7
    assert_same(gk.compile(source, device=real_device).f(x), 8)


SMALL_FRAMES = ("structs/values", "regressions/tallies")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "case"),
    [
        pytest.param(program, case, id=f"{program.name}:{case}")
        for program in harness.programs()
        if program.name in SMALL_FRAMES
        for case in program.cases
    ],
)
def test_programs_are_right_with_every_value_in_scratch(program, case, small_device, monkeypatch):
    monkeypatch.setattr(frames, "_FRAME_BYTES", {"cpu": 0, "gpu": 0})
    monkeypatch.setattr(frames, "_LEAST_MOVED", 9)
    program.run(case, program.option_sets[0], small_device._with_target(units=3))


# Tables

TABLES = """
const BIG = {big}
const FEW = {few}

def inner(k: int) -> f32:
    return BIG[k]

def outer(k: int) -> f32:
    return inner(k) + f32(FEW[k % 40])

kernel f(keys: int[n]) -> f32[n]:
    out = empty(n, f32)
    for i in parallel(n):
        out[i] = outer(keys[i]) - BIG[keys[0]]
    return out
"""


@pytest.mark.parametrize(("length", "limit"), [(20_000, None), (100, 300), (100, 16)])
def test_tables_past_constant_memory(real_device, length, limit):
    big, few = np.arange(length, dtype=np.float32) / 2, np.arange(40) ** 2
    source = TABLES.format(big=big.tolist(), few=few.tolist())
    device = real_device._with_target(constant_limit=limit) if limit else real_device
    f, keys = gk.compile(source, device=device).f, np.array([3, length - 1, 0, 57])
    want = big[keys] + few[keys % 40].astype(np.float32) - big[3]
    assert_same(f(keys), want)
    on_device = gk.asarray(keys, device=device)
    with gk.record(device) as graph:
        recorded = f(on_device)
    graph.replay()
    assert_same(recorded, want)
    with raises(gk.BoundsError, str(length)):
        f(np.array([0, length]))


def source_for(target, source, *args):
    """What the kernel `f` becomes on a target that is not present."""
    kernel = gk.compile(source, device="reference", name="lacks.gk").f
    return dump([kernel._dry(args, None)[0].kernel], target, "ieee")


def test_the_source_has_no_more_tables_than_constant_memory_holds():
    source = TABLES.format(big=(np.arange(20_000) / 2).tolist(), few=list(range(40)))
    text = source_for(Target("opencl", constant_limit=65536), source, np.zeros(3, np.int64))
    assert "gk_table_FEW" in text and "gk_table_BIG" not in text and "9999.5" not in text


# Subnormals


def test_the_reproducible_mode_needs_subnormals(real_device):
    source = "kernel f(x: f32[n]) -> f32[n]:\n    return x + x"
    device, x = lacking(real_device, "subnormals"), np.ones(3, np.float32)
    with raises(gk.DeviceError, 'math="reproducible"', "subnormals"):
        gk.compile(source, device=device, math="reproducible").f(x)
    assert_same(gk.compile(source, device=device).f(x), [2, 2, 2])


# 64-bit atomics


@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
def test_wide_integer_scatters_need_only_narrow_atomics(real_device, schedule):
    if real_device.is_gpu and schedule == "cpu":
        pytest.skip("a GPU has one schedule")
    source = """
kernel f(keys: int[n], x: int[n], a: mut int[m], b: mut int[m], c: mut int[m], d: mut int[m]):
    for i in parallel(n):
        a[keys[i]] += x[i]
        b[keys[i]] &= x[i] | ~(1 << 40) - 2
        c[keys[i]] |= x[i] & (1 << 40) + 2
        d[keys[i]] ^= x[i]
"""
    device = real_device._with_target(atomics64=False, schedule=schedule)
    rng = np.random.default_rng(0)
    keys, x = rng.integers(0, 5, 50_000), rng.integers(-(2**62), 2**62, 50_000)
    got = list(rng.integers(-(2**62), 2**62, (4, 7)))
    want = [row.copy() for row in got]
    f = gk.compile(source, device=device).f
    f(keys, x, *got)
    np.add.at(want[0], keys, x)
    np.bitwise_and.at(want[1], keys, x | ~(1 << 40) - 2)
    np.bitwise_or.at(want[2], keys, x & (1 << 40) + 2)
    np.bitwise_xor.at(want[3], keys, x)
    assert_same(tuple(got), tuple(want))
    assert "int64" not in source_for(Target("opencl", atomics64=False), source, keys, x, *got)


def test_the_library_counts_without_f64_or_wide_atomics(real_device):
    device = lacking(real_device, "f64", "atomics64")
    x = np.random.default_rng(0).random(500, np.float32)
    there, want = gk.asarray(x, device=device), np.histogram(x, 7, (0, 1))[0]
    counts = histogram.histogram(there, 7, 0, 1)
    histogram.add_to_histogram(there, counts, 0, 1)
    assert_same(counts, 2 * want)
    table, at = (
        psf.moffat(fwhm=2.0, beta=3.0, radius=3, phases=2),
        gk.asarray(x * 30, device=device),
    )
    images = []
    for where, events in ((device, at), ("reference", x * 30)):
        renderer = psf.Renderer(32, 32, table, method="atomic", precision="single", device=where)
        renderer.add(events, events, events)
        images.append(np.asarray(renderer.image()))
    assert_same(images[0], harness.near(images[1], 1e-4, 1e-4))


def test_a_bad_event_is_found_past_what_a_counter_holds(real_device, monkeypatch):
    monkeypatch.setattr("gk.stdlib.psf._events._DEVICE_PIECE", 10)
    table, x = psf.moffat(fwhm=2.0, beta=3.0, radius=3, phases=2), np.ones(35, np.float32)
    x[[23, 31]] = np.nan
    renderer = psf.Renderer(8, 8, table, precision="single", device=real_device)
    with raises(ValueError, "event 23 has y nan"):
        renderer.add(1, gk.asarray(x, device=real_device), 1)


def test_a_private_copy_is_merged_by_the_atomic_that_keeps_subnormals():
    """CUDA's pointers do not name their space, but only the global instruction flushes."""
    source = """
kernel f(keys: int[n], x: f32[n], y: mut f32[4]):
    for i in parallel(n):
        y[keys[i]] += x[i]
"""
    arrays = np.arange(2**16) % 4, np.ones(2**16, np.float32), np.zeros(4, np.float32)
    text = source_for(with_ptx(Target("cuda"), 90), source, *arrays)
    assert "y_copy" in text and "atomic_add_tiny" in text


def test_an_f64_scatter_below_sm_60(real_device):
    """There `atomicAdd` takes no double."""
    source = """
kernel f(keys: int[n], y: mut f64[m]):
    for i in parallel(n):
        y[keys[i]] += 0.5
"""
    keys, y = np.arange(1000) % 4, np.zeros(4)
    for dialect, native in (("cuda", "atomicAdd"), ("opencl", "add.f64")):
        assert native in source_for(with_ptx(Target(dialect), 60), source, keys, y)
        assert native not in source_for(with_ptx(Target(dialect), 52), source, keys, y)
    if real_device._backend.target.atomic_add_f64:
        gk.compile(source, device=real_device._with_target(atomic_add_f64=False)).f(keys, y)
        assert_same(y, [125] * 4)


# Refusals

LACKS = """struct Body:
    mass: f64
    spin: i32

def third(k: int) -> f32:
    return f32(f64(k) / 3)

kernel f(x: mut f32[n], total: mut i64[2], bodies: mut Body[n], dt: f64, body: Body):
    for i in parallel(n):
        {}
"""


def call(device, line):
    x, total = gk.zeros(4, np.float32, device=device), gk.zeros(2, np.int64, device=device)
    module = gk.compile(LACKS.format(line), name="lacks.gk")
    bodies = gk.zeros(4, module.Body.dtype, device=device)
    module.f(x, total, bodies, 0.1, module.Body(0.3, 5))
    return np.asarray(x)


@pytest.mark.parametrize(
    ("statement", "line"),
    [
        ("bodies[i].spin += 1", 10),
        ("x[i] = f64(x[i]) / 3", 10),
        ("x[i] = f32(x[i] * dt)", 10),
        ("x[i] = f32(sqrt(f64(i)) * 0.1)", 10),
        ("x[i] = f32(abs(c128(i, 1)))", 10),
        ("x[i] = third(i)", 6),
        ("print(dt)", 10),
    ],
)
def test_f64_that_is_left_on_the_device_is_refused_by_its_line(real_device, statement, line):
    with raises(gk.DeviceError, f"lacks.gk:{line}: this line needs f64"):
        call(lacking(real_device, "f64"), statement)


@pytest.mark.parametrize(
    ("statement", "value"),
    [
        ("x[i] = f32(dt * dt)", 0.1 * 0.1),
        ("half = dt / 2\n        x[i] = f32(half + body.mass) + x[i]", 0.05 + 0.3),
        ("x[i] = body.spin + third(n) * x[i]", 5),
        ("for k in range(int(dt * 30)):\n            x[i] += 1", 3),
    ],
)
def test_f64_that_the_host_works_out_is_not_refused(real_device, statement, value):
    assert_same(call(lacking(real_device, "f64"), statement), [value] * 4)


@pytest.mark.parametrize(
    "statement", ["x[i] = atomic_add(total[0], 1)", "total[i % 2] = max(total[i % 2], i)"]
)
def test_wide_atomics_are_refused_by_their_line(real_device, statement):
    with raises(gk.DeviceError, "lacks.gk:10: this line needs 64-bit atomics"):
        call(lacking(real_device, "atomics64"), statement)
