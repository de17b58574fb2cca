"""Every device gives the interpreter's bits, at the sizes and alignments where schedules change."""

from dataclasses import replace
from pathlib import Path

import gk
import numpy as np
import pytest
from harness import assert_same, compile_cuda

KERNELS = gk.load(Path(__file__).with_name("schedules.gk"))
LENGTHS = [0, 1, 5, 127, 1024, 1029, 8191, 20000, 70001]


@pytest.fixture
def check(any_device):
    """Runs a kernel on views of arrays, and compares its results and the whole arrays."""
    if any_device.backend == "reference":
        pytest.skip("it is the oracle")

    def run(kernel, arrays, view, device):
        copies = [gk.asarray(array, device=device) for array in arrays]
        result = kernel(*(view(copy) for copy in copies))
        results = result if isinstance(result, tuple) else () if result is None else (result,)
        return tuple(np.asarray(value) for value in (*results, *copies))

    def check(kernel, *arrays, view=lambda array: array):
        where = f"{kernel.__name__} on {arrays[0].shape}"
        want = run(kernel, arrays, view, "reference")
        assert_same(run(kernel, arrays, view, any_device), want, where)

    return check


def random(*shape, dtype=np.float32):
    values = np.random.default_rng(shape).random(shape)
    return (values if np.dtype(dtype).kind == "f" else values * 256).astype(dtype)


@pytest.mark.parametrize("name", ["stencil", "residual"])
def test_planes(check, name):
    kernel = getattr(KERNELS, name)
    for shape in [(2, 2), (3, 7), (67, 132), (45, 61)]:
        check(kernel, random(*shape), random(*shape) - 1)
    whole = random(50, 136), random(50, 136) - 1
    for view in (lambda a: a[1:, 1:-2], lambda a: a[:, 2:], lambda a: a.T, lambda a: a[::-1, ::2]):
        check(kernel, *whole, view=view)


def test_boxes(check):
    for shape in [(13, 23, 36), (4, 5, 19)]:
        check(KERNELS.box, random(*shape), random(*shape) - 1)


def test_mixed_widths(check):
    for n, start in [(256, 0), (1001, 0), (1001, 3), (1001, 6)]:
        arrays = [random(n, dtype=t) for t in (np.uint8, np.float64, np.int16, np.float32)]
        check(KERNELS.widths, *arrays, view=lambda a, start=start: a[start:])
        check(KERNELS.flip_bytes, arrays[0], arrays[0] * 0, view=lambda a, start=start: a[start:])


@pytest.mark.parametrize("name", ["chained", "every_kind"])
def test_operators_that_do_not_commute(check, name):
    for n in LENGTHS:
        check(getattr(KERNELS, name), random(n))


@pytest.mark.parametrize("transposed", [False, True])
def test_rows(check, transposed):
    shapes = [(3, 0), (300, 3), (70, 30), (33, 128), (600, 132), (9, 1000), (2, 40000), (132, 2500)]
    for n, m in shapes:
        x = random(m, n) if transposed else random(n, m)
        view = (lambda a: a.T) if transposed else (lambda a: a)
        check(KERNELS.rows, x, random(n), random(n), view=view)


def test_rows_in_order(check):
    for n, m in [(70, 6), (9, 1000), (2, 20000)]:
        check(KERNELS.chained_rows, random(n, m), random(n))


def test_groups(check):
    for shape in [(9, 5), (5, 1024), (3, 4099), (2, 20000)]:
        check(KERNELS.normalise, random(*shape), random(*shape))


def test_a_length_that_only_the_device_knows(check):
    for count in LENGTHS:
        check(KERNELS.prefix, random(70001), np.array([count], np.int32))


def test_private_copies(check):
    for n, k in [(20001, 7), (70000, 2000), (500, 9000)]:
        check(KERNELS.tally, random(n), random(k, dtype=np.int32))


def test_large_contiguous_arrays_get_wide_accesses_and_no_checks():
    plane = np.zeros((4, 4), np.float32)
    source = KERNELS.stencil.dump(plane, plane.copy(), target="cuda")
    assert "gk_load_f32x4(" in source and "gk_store_f32x4(" in source
    assert "gk_report" not in source and "long long" not in source
    compile_cuda(source)


def test_new_lengths_and_regions_select_among_few_variants(real_device, monkeypatch):
    from gk.codegen import lower

    made = []
    original = lower.lower
    monkeypatch.setattr(lower, "lower", lambda *args: made.append(args) or original(*args))
    kernel = gk.load(Path(__file__).with_name("schedules.gk")).stencil
    u, v = (gk.zeros((300, 300), np.float32, device=real_device) for _ in range(2))
    rng = np.random.default_rng(0)
    for _ in range(200):
        (a, b), (c, d) = np.sort(rng.integers(0, 300, (2, 2))).tolist()
        kernel(u, v, region=np.s_[a:b, c:d])
    assert 0 < len(made) <= 12


LARGE_GROUP = """
kernel f(x: f32[n, 9000]) -> f32[n, 9000]:
    y = empty((n, 9000), f32)
    for r in parallel(n):
        odd = empty(50001, u8)
        wide = empty(9000, f64)
        beyond = empty(60000, f32)
        for k in range(2):  # by halves, so that they are stored
            for j in parallel(range(k, 50001, 2)):
                odd[j] = u8(j + r)
            for j in parallel(range(k, 9000, 2)):
                wide[j] = x[r, j]
        beyond[::6] = f32(arange(10000))
        for j in parallel(9000):
            y[r, j] = f32(wide[8999 - j]) + odd[50000 - j] + beyond[6 * (j + 1)]
    return y
"""


def test_a_group_may_have_more_than_48_kib_of_arrays(real_device):
    kernel, x, j = gk.compile(LARGE_GROUP).f, random(5, 9000), np.arange(9000)
    odd = (50000 - j + np.arange(5)[:, None]).astype(np.uint8)
    want, there = x[:, ::-1] + odd + np.float32(j + 1), gk.asarray(x, device=real_device)
    assert_same(np.asarray(kernel(there)), want)
    with gk.record(real_device) as graph:
        recorded = kernel(there)
    graph.replay()
    assert_same(np.asarray(recorded), want)
    if real_device._backend.target.extra_shared > 128 * 1024:
        report = str(kernel.explain(there))
        assert "`wide` lives in shared memory" in report and "`beyond` lives in global" in report


def test_cuda_asks_for_extra_shared_memory(monkeypatch):
    from gk.codegen.dump import listing

    roomy = replace(listing.GENERIC_CUDA, extra_shared=160 * 1024)
    monkeypatch.setitem(listing._TARGETS, "cuda", roomy)
    source = gk.compile(LARGE_GROUP).f.dump(random(5, 9000), target="cuda")
    assert "(gk_shared + 0)" in source and "(gk_shared + 50016)" in source
    compile_cuda(source)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_the_magnitude_of_the_least_integer_wraps_in_a_vector(real_device, dtype):
    source = "kernel f[T](x: T[n]) -> T[n]:\n    return abs(x)\n"
    x = np.resize(np.array([np.iinfo(dtype).min, -3, 0, 5, np.iinfo(dtype).max], dtype), 20007)
    assert_same(gk.compile(source, device=real_device).f(x), np.abs(x))


def test_a_function_has_one_result_in_a_vector_in_its_tail_and_in_a_branch(real_device):
    # Not of one argument: Intel's compiler would call its `sincos`, which rounds differently.
    calls = ["exp(x[i])", "log(x[i])", "tanh(x[i])", "sin(x[i])", "cos(x[i] + 1)"]
    module = gk.compile(
        "kernel straight[T](x: T[n], y: mut T[5, n]):\n    for i in parallel(n):\n"
        + "".join(f"        y[{k}, i] = {call}\n" for k, call in enumerate(calls) if k)
        + f"    for i in parallel(range(1, n)):\n        y[0, i] = {calls[0]}\n"
        + "kernel branching[T](x: T[n], y: mut T[5, n]):\n    for i in parallel(n):\n"
        + "        for k in range(5):\n"
        + "".join(
            f"            if k == {k}:\n                y[k, i] = {c}\n"
            for k, c in enumerate(calls)
        ),
        device=real_device,
    )
    for dtype in (np.float32, np.float64):
        x = random(20007, dtype=dtype) * 20
        results = np.zeros((2, 5, x.size), dtype)
        module.straight(x, results[0])
        module.branching(x, results[1])
        assert_same(results[0, :, 1:], results[1, :, 1:])


def test_lengths_past_four_billion(real_device):
    if not real_device.is_gpu or real_device.memory_info().total < 2**35:
        pytest.skip("it takes a GPU with 32 GB")
    module = gk.compile("""
kernel survey(x: mut u8[n]) -> (u64, f64, int, u8):
    x[:] = 1
    x[n - 3] = 7
    return sum(x), sum(f64(x)), argmax(x), cumulative_sum(x, dtype=u8)[n - 1]
""")
    n = 2**32 + 4101
    results = module.survey(gk.empty(n, np.uint8, device=real_device))
    assert [np.asarray(value).item() for value in results] == [n + 6, n + 6, n - 3, (n + 6) % 256]


@pytest.mark.parametrize(
    ("lacking", "line", "feature"), [("f64", 5, "f64"), ("atomics64", 7, "64-bit atomics")]
)
def test_a_device_that_lacks_a_feature_names_the_line(real_device, lacking, line, feature):
    source = """kernel f(x: mut f32[n], total: mut i64[1]):
    for i in parallel(n):
        x[i] += 1
    for i in parallel(n):
        x[i] = f64(x[i]) / 3
    for i in parallel(n):
        x[i] = atomic_add(total[0], i)
"""
    device = real_device._with_target(**{lacking: False})
    x, total = gk.zeros(4, np.float32, device=device), gk.zeros(1, np.int64, device=device)
    with pytest.raises(gk.DeviceError, match=f"lacks.gk:{line}: this line needs {feature}"):
        gk.compile(source, name="lacks.gk").f(x, total)
    assert not np.asarray(x).any()


ENDLESS = """
def halved(most: int) -> int:
    k = 2**30
    while True:
        if k <= most:
            return k
        k //= 2

kernel f(x: i64[n], y: mut i64[n]):
    for i in parallel(n):
        y[i] = halved(x[i + 1])
"""


def test_a_helper_whose_loop_a_failure_ends_still_returns():
    """In C++, a function that reaches its end without a `return` may do anything."""
    x = np.zeros(3, np.int64)
    source = gk.compile(ENDLESS).f.dump(x, x.copy(), target="cuda")
    assert "    }\n    return 0LL;\n}" in source


def test_no_printf_has_more_values_than_cuda_takes():
    values = ", ".join(f"x[{k}]" for k in range(70))
    kernel = gk.compile(f"kernel f(x: i64[70]):\n    print({values})\n").f
    source = kernel.dump(np.arange(70), target="cuda")
    assert [call.count("%lld") for call in source.split("printf(")[1:]] == [32, 32, 6]
    assert source.count("\\n") == 1
