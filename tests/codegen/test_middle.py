"""Each pass of the middle end acts on its kind of kernel, and keeps the interpreter's results."""

import time

import gk
import numpy as np
import pytest
from passes import assert_exact, floats, outcome

FILTER = """
kernel run(x: f32[n], taps: f32[k], y: mut f32[n]):
    for i in parallel(n - k + 1):
        s = f32(0)
        for p in range(k):
            s += x[i + p] * taps[p]
        y[i] = s
"""
WINDOW = """
kernel run(x: f32[m], firsts: i32[n], length: int, y: mut f32[n]):
    for i in parallel(n):
        s, first = f32(0), int(firsts[i])
        for p in range(length - i % 2):
            s += x[first + p] - x[m - 1 - first - p]
        y[i] = s
"""
GATHER = """
kernel run(x: f32[m, 4], picks: i32[n, 3], y: mut f32[n]):
    for i in parallel(n):
        a, b = picks[i, 0], picks[i, 1]
        y[i] = x[a, 0] + x[a, 1] * x[a, 2] - x[a, 3]
        y[i] += x[b, 0] + x[picks[picks[i, 2], 0], 1]
"""


def both(*names):
    return {"gpu": names, "cpu": names}


def test_a_filters_width_is_a_constant(tuned_device):
    calls = [(floats(67), floats(k), floats(67)) for k in (7, 1, 0, 68)]
    assert_exact(tuned_device, FILTER, calls, **both("specialise", "unroll"))


def test_a_table_of_offsets(tuned_device):
    source = """
const SHIFT = [0, 1, -1, 2]

kernel run(u: f32[n], v: mut f32[n]):
    for i in parallel(n):
        for q in range(3, -1, -1):
            if u[i] > 10 * q:
                continue
            v[i] = v[i] * 0.5 + u[(i - SHIFT[q]) % n]
            if v[i] > 5:
                break
"""
    calls = [(floats(n), floats(n) + 1) for n in (67, 1, 2)]
    assert_exact(tuned_device, source, calls, **both("unroll"))


def test_a_short_inner_loop_keeps_its_order(tuned_device):
    source = """
kernel run(x: mut f32[n, k]):
    for i in parallel(n):
        total = f32(0)
        for j in parallel(k):
            total += x[i, j]
        x[i] /= total
"""
    calls = [[floats(35, k)] for k in (3, 13)]
    assert_exact(tuned_device, source, calls, **both("short inner loops"))


def test_an_element_stays_in_a_register(tuned_device):
    source = """
kernel run(x: f32[n], y: mut f32[n], at: int, turns: int):
    for i in parallel(n):
        for p in range(turns):
            y[i] += x[i] / x[at] + p
"""
    # With no turns, nothing may be read, even at a subscript that is far out of bounds.
    calls = [(floats(9), floats(9), at, turns) for at, turns in [(3, 40), (2**40, 0), (9, 40)]]
    assert_exact(tuned_device, source, calls, **both("registers"))


def test_structs_move_whole(tuned_device):
    source = """
struct Body:
    x: f32
    y: f32
    v: f32
    w: f32

kernel run(bodies: mut Body[n]):
    for i in parallel(n):
        bodies[i].x += bodies[i].v
        if bodies[i].x > 0:
            bodies[i].w = -bodies[i].w
        bodies[i].y += bodies[i].w
"""
    bodies = floats(37, 4).view(gk.compile(source).Body.dtype)[:, 0]
    assert_exact(tuned_device, source, [[bodies]], view=lambda a: a[::-2], gpu=["registers"])


def test_short_rows_move_whole(tuned_device):
    source = """
kernel run(x: f32[n, 4], y: mut f32[n, 4]):
    for i in parallel(n):
        j = (i * 7) % n
        y[i, 3] = x[j, 0]
        y[i, 0] = x[j, 1] + y[i, 3]
        y[i, 1] = y[i, 2] * x[j, 3]
        y[i, 2] = y[i, 0]
"""
    calls = [(floats(37, 4), floats(37, 4) + 1)]
    assert_exact(tuned_device, source, calls, gpu=["short rows", "wide accesses"])
    calls = [(floats(37, 8), floats(37, 8) + 1)]
    assert_exact(tuned_device, source, calls, view=lambda a: a[:, 4:], gpu=["wide accesses"])


@pytest.mark.parametrize("meddles", ["pass", "rows[i, 0] = 1"])
def test_a_rebound_row(tuned_device, meddles):
    source = f"""
kernel run(rows: mut f32[n, 3]):
    for i in parallel(n):
        y = rows[i]
        {meddles}
        for step in range(i % 3):
            y = y[::-1] + y * 0.5
        rows[i] = y[::-1]
"""
    passes = both("copied views") if meddles == "pass" else {}
    assert_exact(tuned_device, source, [[floats(37, 3)]], **passes)


def test_rows_fuse_across_their_reductions(tuned_device):
    source = """
kernel run(x: f32[n, m], y: mut f32[n, m]):
    centred = x - mean(x, axis=1, keepdims=True)
    y[:, :] = centred / max(abs(centred), axis=1, keepdims=True)
"""
    calls = [(floats(5, m), floats(5, m)) for m in (3, 1031)]
    assert_exact(tuned_device, source, calls, **both("row fusion"))


def test_a_reduction_over_a_reduction(tuned_device):
    source = """
kernel run(p: f32[n, k], q: f32[m, k]) -> int[n]:
    return argmin(sum((p[:, None] - q) ** 2, axis=2), axis=1)
"""
    calls = [(floats(9, k), floats(131, k)) for k in (3, 19)]
    assert_exact(tuned_device, source, calls, **both("row fusion"))


def test_a_hoisted_check_reports_the_first_bad_subscript(tuned_device):
    def call(first, length):
        return floats(100), np.int32([0, 3, first, 1]), length, floats(4)

    calls = [call(60, 40), call(61, 40), call(-1, 40), call(2**31 - 1, 40), call(200, -40)]
    outcomes = assert_exact(tuned_device, WINDOW, calls, **both("hoisted checks"))
    assert [isinstance(found, str) for found in outcomes] == [False, True, True, True, False]


def test_a_deferred_check_reports_the_first_bad_subscript(tuned_device):
    calls = [(floats(9, 4), np.ones((5, 3), np.int32), floats(5)) for _ in range(5)]
    for call, row in zip(calls[1:], [(9, -1, 5), (0, -1, 0), (0, 0, 5), (0, 9, -1)], strict=True):
        call[1][3] = row
    good, *bad = assert_exact(tuned_device, GATHER, calls, gpu=["shared checks", "deferred checks"])
    assert not isinstance(good, str) and all("out of bounds" in message for message in bad)


MERGE = """
kernel run(x: f32[m], ends: {type}[n, 3], picks: i32[n], y: mut f32[n]):
    for i in parallel(n):
        a, b, s = ends[i, 0], ends[i, 1], f32(0)
        while a < ends[picks[i], 2] and b >= 1 and x[b - 1] < 1000:
            s += x[a] * x[b]
            if x[a] < x[b]:
                a += 2
                s -= x[a - 1]
            else:
                b -= 1
        y[i] = s
"""


@pytest.mark.parametrize("type", ["i32", "i64"])
def test_a_while_loops_counters_are_checked_once(tuned_device, type):
    dtype = {"i32": np.int32, "i64": np.int64}[type]
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = floats(40)
    x[39] = x[0] = -99  # so that `a` moves on from both

    def call(first, other, end, pick=1):
        return x, np.array([(0, 9, 9), (first, other, end)], dtype), np.int32([0, pick]), floats(2)

    good = [call(0, 39, 39), call(3, 1, 1000), call(most, 5, most), call(least, 0, 5)]
    bad = [call(39, 38, 40), call(-1, 5, 9), call(0, 40, 9), call(0, 5, 9, pick=2)]
    bad += [call(most - 1, 5, most), call(0, most, 9), call(least, 5, most)]
    source = MERGE.format(type=type)
    outcomes = assert_exact(tuned_device, source, good + bad, **both("hoisted counters"))
    assert [isinstance(found, str) for found in outcomes] == [False] * 4 + [True] * 7


@pytest.mark.parametrize("test", ["k + 1 < m", "k >= 0 and k < m - 1"])
def test_a_subscript_from_a_float_may_be_anything(tuned_device, test):
    source = f"""
kernel run(x: f32[m], places: f32[n, c], y: mut f32[n], seen: mut i64[n]):
    for i in parallel(n):
        for p in range(c):
            k = int(places[i, p])
            seen[i] += k
            if {test}:
                y[i] += x[k] - x[k + 1]
"""

    def call(*odd):
        places = abs(floats(3, 40))
        places[1, 5 : 5 + len(odd)] = odd
        return floats(20), places, floats(3), np.zeros(3, np.int64)

    calls = [call(np.nan, -0.5, 2**30 - 64, 2**30, 2**31, 2**32, 1e18)]
    calls += [call(odd) for odd in (-1, -(2**30), -(2**32), np.inf, -np.inf)]
    assert_exact(tuned_device, source, calls, gpu=["narrow conversions"])


@pytest.mark.parametrize(
    "loop", ["range({})", pytest.param("parallel(range({}))", marks=pytest.mark.slow)]
)
def test_a_corrupt_row_is_reported_soon(tuned_device, loop):
    source = f"""
kernel run(starts: i32[n + 1], x: f32[z], y: mut f32[n]):
    for i in parallel(n):
        s = f32(0)
        for k in {loop.format("starts[i], starts[i + 1]")}:
            s += x[k]
        y[i] = s
"""
    kernel, starts = gk.compile(source).run, np.arange(0, 31, 3, dtype=np.int32)
    assert not isinstance(outcome(kernel, (starts, floats(30), floats(10)), tuned_device), str)
    began = time.process_time()
    for place, wrong in [(10, 2**31 - 5000), (10, 2**31 - 1), (4, 2**31 - 1), (4, -(2**31))] * 3:
        corrupt = starts.copy()
        corrupt[place] = wrong
        assert "out of bounds" in outcome(kernel, (corrupt, floats(30), floats(10)), tuned_device)
    assert time.process_time() - began < 10  # each row would take seconds to run to its end


def test_a_ticket_is_one_atomic(tuned_device):
    source = """
kernel run(keys: i32[n], counts: mut i32[m], tickets: mut i32[n]):
    for i in parallel(n):
        seen = counts[keys[i]]
        counts[keys[i]] = seen + 1
        tickets[i] = seen
"""
    kernel, keys = gk.compile(source).run, np.arange(3000, dtype=np.int32) % 3
    args = keys, np.zeros(3, np.int32), np.zeros(3000, np.int32)
    _, counts, tickets = outcome(kernel, args, tuned_device)
    assert counts.tolist() == [1000] * 3
    assert (np.arange(1000) == np.sort(tickets.reshape(-1, 3), axis=0).T).all()
    assert "atomic_cas" not in kernel.dump(*args, target="cuda")


@pytest.mark.parametrize("shape", [(3, 1, 7), (5, 33, 64)])
def test_indices_are_found_without_dividing(tuned_device, shape):
    source = """
kernel run(y: mut i64[a, b, c]):
    for i, j, k in parallel(a, b, c):
        if j + k != 2:  # so that a thread takes one iteration
            y[i, j, k] = (i * 1000 + j) * 1000 + k
"""
    assert_exact(tuned_device, source, [[np.zeros(shape, np.int64)]], gpu=["quick indices"])


def test_a_loop_that_rebinds_its_own_arrays_is_not_written_out(tuned_device):
    source = """
kernel run(x: f32[n, 4], c: f32[k], y: mut f32[n]):
    for i in parallel(n):
        for p in range(4):
            old, new = c + x[i, p], c * 2
            if i > p:
                old, new = new, old
                new[0] = 1
            y[i] += sum(old) - new[0]
"""
    assert_exact(tuned_device, source, [(floats(9, 4), floats(3), floats(9))])


@pytest.mark.parametrize("outer", ["sum", pytest.param("argmin", marks=pytest.mark.slow)])
def test_a_short_sum_inside_a_small_reduction(real_device, outer):
    source = f"""
kernel run(p: f32[n, 3], q: f32[m, 3], y: mut f32[n]):
    y[:] = f32({outer}(sum(p[:, None] + q, axis=2), axis=1))
"""
    device = real_device._with_target(schedule="gpu", tuned_from=2**40)
    assert_exact(device, source, [(floats(5, 3), floats(m, 3), floats(5)) for m in (4, 200)])
