"""Each tiled schedule is chosen for its kind of kernel, and gives the interpreter's bits."""

import numpy as np
import pytest
from passes import assert_exact, floats

PRODUCT = """
kernel run[T](a: T[n, k], b: T[k, m], c: mut T[n, m]):
    for i, j in parallel(n, m):
        s = c[i, j]
        for p in range(k):
            s += a[i, p] * b[p, j]
        c[i, j] = s
"""
SPARSE = """
kernel run(starts: i32[n + 1], columns: i32[l], values: f32[l], x: f32[m], y: mut f32[n]):
    for i in parallel(n):
        s = f32(0)
        for p in {}:
            s += values[p] * x[columns[p]]
        y[i] = s
"""
ROW = "range(starts[i], starts[i + 1])"


def products(*sizes, dtype=np.float32):
    shapes = ([(n, k), (k, m), (n, m)] for n, k, m in sizes)
    return [[floats(*shape, dtype=dtype) for shape in call] for call in shapes]


def sparse(lengths, first=0):
    starts = np.cumsum([first, *lengths], dtype=np.int32)
    columns = np.random.default_rng(0).integers(0, 50, starts[-1], np.int32)
    return [starts, columns, floats(starts[-1]), floats(50), floats(len(lengths))]


def sparse_calls():
    lengths = [3, 0, 0, 31, 64, 1, 129, 128, 5, 1030, 4100, 0] + [2] * 300
    calls = [sparse(lengths), sparse(lengths, first=7), sparse(lengths), sparse([0] * 312)]
    calls[2][0][[5, 7, 270]] = 2, 0, 3000  # rows that overlap and rows that run backwards
    return calls


def test_products(tuned_device):
    calls = products((131, 35, 133), (3, 37, 5), (130, 40, 36))
    assert_exact(tuned_device, PRODUCT, calls, gpu=["products"], cpu=["jam on a CPU"])


def test_products_of_halves_that_run_backwards(tuned_device):
    calls = products((35, 37, 67), dtype=np.float16)
    assert_exact(tuned_device, PRODUCT, calls, view=lambda a: a[::-1, ::-1], gpu=["products"])


def test_a_tile_that_is_wider_than_its_group(tuned_device):
    device = tuned_device._with_target(group_limit=32, grid_limit=(3, 1, 1))
    assert_exact(device, PRODUCT, products((35, 37, 131)), gpu=["products"])


def test_transposes(tuned_device):
    source = """
kernel run(a: f32[k, m, n], b: u8[k, m, n], c: mut f32[k, n, m]):
    for h, i, j in parallel(k, n, m):
        c[h, i, j] += a[h, j, i] - b[h, m - 1 - j, n - 1 - i]
"""
    sizes = [(2, 67, 131), (2, 3, 70), (3, 64, 64)]
    calls = [
        (floats(k, m, n), floats(k, m, n).view("u1")[..., :n], floats(k, n, m)) for k, n, m in sizes
    ]
    assert_exact(tuned_device, source, calls, gpu=["transposes"], cpu=["transposes on a CPU"])


def test_sparse_rows(tuned_device):
    assert_exact(tuned_device, SPARSE.format(ROW), sparse_calls(), gpu=["ragged terms"])


def test_sparse_rows_as_parallel_loops(tuned_device):
    source = SPARSE.format(f"parallel({ROW})")
    assert_exact(tuned_device, source, sparse_calls(), gpu=["ragged groups"])


@pytest.mark.parametrize("loop", [ROW, f"parallel({ROW})"], ids=["sequential", "parallel"])
def test_a_bad_column_is_reported(tuned_device, loop):
    calls = [sparse([3, 200, 5, 4200]) for _ in range(3)]
    for call, place in zip(calls, [1, 100, 4000], strict=True):
        call[1][place] = 50 + place
    for message in assert_exact(tuned_device, SPARSE.format(loop), calls):
        assert "out of bounds" in message


def test_even_rows(tuned_device):
    source = """
kernel run(a: f32[n, m], x: f32[m], y: mut f32[n]):
    for i in parallel(n):
        for p in range(1, m):
            y[i] = y[i] * 0.5 + a[i, p] * x[p]
"""
    calls = [(floats(n, m), floats(m), floats(n)) for n, m in [(37, 67), (3, 1031), (64, 34)]]
    assert_exact(tuned_device, source, calls, gpu=["even terms"], cpu=["jam on a CPU"])


def test_all_pairs(tuned_device):
    source = """
kernel run(x: f32[m, 2], y: mut f32[n], nearest: mut i32[n]):
    for i in parallel(n):
        least, which = f32(inf), 0
        for p in range(m):
            d = abs(x[p, 0] - y[i]) + x[p, 1]
            if d < least:
                least, which = d, p
        y[i], nearest[i] = least, i32(which)
"""
    calls = [(floats(m, 2), floats(n), np.zeros(n, np.int32)) for n, m in [(131, 259), (1, 35)]]
    assert_exact(tuned_device, source, calls, gpu=["common terms"], cpu=["jam on a CPU"])


def test_a_long_filter(tuned_device):
    source = """
kernel run(x: f32[n, m], taps: f32[k], y: mut f32[n, m]):
    for i, j in parallel(n, m - k + 1):
        s = f32(0)
        for p in range(k):
            s += x[i, j + p] * taps[p]
        y[i, j] = s
"""
    device = tuned_device._with_target(shared_limit=512)  # no room to stage the taps
    calls = [(floats(n, m), floats(k), floats(n, m)) for n, m, k in [(5, 107, 35), (4, 103, 40)]]
    assert_exact(device, source, calls, gpu=["jam on a GPU"], cpu=["jam on a CPU"])


def test_a_wide_stencil(tuned_device):
    source = """
kernel run(u: f32[n, m], v: mut f32[n, m]):
    for i, j in parallel(range(3, n - 3), range(3, m - 3)):
        v[i, j] = u[i - 3, j] - u[i + 3, j] + u[i, j - 3] * u[i + 1, j + 3]
"""
    calls = [(floats(n, m), floats(n, m) + 1) for n, m in [(45, 140), (73, 269)]]
    assert_exact(tuned_device, source, calls, gpu=["boxes"])


def test_a_reduction_that_one_thread_runs(tuned_device):
    source = """
kernel run(x: f32[m], y: f32[n]) -> f32[n]:
    return sum(abs(y[:, None] - x[None]), axis=1)
"""
    calls = [(floats(m), floats(9)) for m in (127, 129, 1025, 3001)]
    assert_exact(tuned_device, source, calls, gpu=["one thread"])


def test_a_table_of_distances(tuned_device):
    source = """
kernel run(p: f32[n, k], q: f32[m, k]) -> f32[n, m]:
    return sum(abs(p[:, None] - q), axis=2)
"""
    calls = [(floats(67, k), floats(9, k)) for k in (37, 128)]
    assert_exact(tuned_device, source, calls, gpu=["tiled reductions"])


def test_turns_that_store_to_one_element_keep_their_order(tuned_device):
    source = """
kernel run(x: f32[m], y: f32[n], out: mut f32[m + 1, n]):
    for i in parallel(n):
        for p in range(m):
            out[p, i] = x[p] + y[i]
            out[p + 1, i] = x[p] - y[i]
"""
    device = tuned_device._with_target(shared_limit=512)
    calls = [(floats(35), floats(37), floats(36, 37))]
    assert_exact(device, source, calls, gpu=["jam on a GPU"], cpu=["jam on a CPU"])


def test_a_turn_reads_what_an_earlier_turn_stored(tuned_device):
    source = """
kernel run(x: f32[m], y: mut f32[m, n], apart: u8):
    for i in parallel(n):
        for p in range(m):
            y[p * min(int(apart), 1), i] += x[p]
"""
    device = tuned_device._with_target(shared_limit=512)
    assert_exact(device, source, [(floats(35), floats(35, 37), 0)])


def test_a_step_that_is_itself_a_calculation(tuned_device):
    source = """
kernel run(x: f32[m], y: mut f32[n], t: int):
    for i in parallel(n):
        y[i] = x[i * min(t % 4, 2)] + y[i]
"""
    assert_exact(tuned_device, source, [(floats(80), floats(37), t) for t in (-3, 7)])


def test_the_iterations_of_a_tile_do_not_share_scratch(tuned_device):
    source = """
kernel run(x: f32[m], y: mut f32[n]):
    for i in parallel(n):
        own = empty(m, f32)
        for p in range(m):
            own[p] = x[p] * y[i]
        y[i] = own[i % m]
"""
    device = tuned_device._with_target(shared_limit=512)
    assert_exact(device, source, [(floats(35), floats(37))], gpu=["scratch"])


def test_short_rows_do_not_share_a_groups_scratch(tuned_device):
    source = """
kernel run(starts: i32[n + 1], x: f32[m], y: mut f32[n]):
    for i in parallel(n):
        s = f32(0)
        for p in parallel(range(starts[i], starts[i + 1])):
            s += x[p]
        own = empty(m, f32)
        for p in range(m):
            own[p] = s + p
        y[i] = own[i % m]
"""
    calls = [(np.arange(0, 100, 3, np.int32), floats(100), floats(33))]
    assert_exact(tuned_device, source, calls, gpu=["scratch"], never=["ragged groups"])


def test_rows_with_costly_work_stage_only_their_loads(tuned_device):
    source = """
kernel run(x: f32[n, 3], near: i32[n, m], y: mut f32[n]):
    for i in parallel(n):
        s = f32(0)
        for k in range(m):
            gap = x[i] - x[near[i, k]]
            s += sqrt(sum(gap * gap)) / (1 + k)
        y[i] = s
"""
    near = np.random.default_rng(0).integers(0, 133, (133, 37), np.int32)
    wrong = near.copy()
    wrong[130, 35] = 133
    calls = [(floats(133, 3), picks, floats(133)) for picks in (near, wrong)]
    assert_exact(tuned_device, source, calls, gpu=["staged rows"])


def test_rows_that_start_where_the_data_says_share_no_loads(tuned_device):
    source = """
kernel run(x: f32[m], firsts: i32[n], y: mut f32[n]):
    for i in parallel(n):
        s, first = f32(0), firsts[i] % (m // 2)
        for p in range(m // 2):
            s += x[first + p]
        y[i] = s
"""
    calls = [(floats(80), np.arange(64, dtype=np.int32) * 7, floats(64))]
    assert_exact(tuned_device, source, calls, never=["jam on a GPU"])


@pytest.mark.parametrize("type", ["f32", "f64"])
def test_a_warp_adds_up_its_terms_before_it_scatters(tuned_device, type):
    if not tuned_device._backend.target.matches:
        pytest.skip("its warps cannot compare addresses")
    source = f"""
kernel run(x: f32[n], mass: {type}[n], grid: mut {type}[m, 2]):
    for q in parallel(n):
        cell = int(x[q])
        grid[cell + 3, 1] += 2 * mass[q]
        for k in range(q % 3):
            grid[cell + k, 0] += mass[q]
        if mass[q] != 3:
            grid[cell, 1] -= mass[q]
"""
    rng, dtype = np.random.default_rng(0), {"f32": np.float32, "f64": np.float64}[type]
    mass, grid = rng.integers(-5, 6, 1003).astype(dtype), np.zeros((20000, 2), dtype)
    calls = [
        (rng.uniform(0, cells, 1003).astype("f4"), mass, grid) for cells in (1, 2, 9, 40, 9999)
    ]
    assert_exact(tuned_device, source, calls, gpu=["combined scatters"])
