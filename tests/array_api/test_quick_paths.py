"""The caches and shortcuts of small operations give what the long way gives, and stay bounded.

Most need a first call to set them up. So each case runs several times, on new data.
"""

import gc
import itertools
import threading
import weakref

import gk
import gk.array_api as xp
import numpy as np
import pytest
from gk.runtime.calls import binding
from gk.runtime.core import layout, views
from gk.runtime.launch import launcher
from gk.runtime.lazy import plans, windows
from harness import assert_same, raises
from hypothesis import given, settings
from hypothesis import strategies as st

RANDOM = np.random.default_rng(0)
M = gk.compile("""
kernel add[T](x: T[n], y: mut T[n]):
    y += x
""")


def whole(*shape):
    """Floats whose sums and products are exact."""
    return RANDOM.integers(-9, 9, shape).astype(np.float64)


def both(device, program, *shapes, rounds=3):
    for _ in range(rounds):
        hosts = [whole(*shape) for shape in shapes]
        mine = [xp.asarray(host, device=device) for host in hosts]
        got, want = program(xp, *mine), program(np, *hosts)
        for a, b in zip((*got, *mine), (*want, *hosts), strict=True):
            assert np.array_equal(np.asarray(a), b) and a.shape == b.shape


STRIDES = st.sampled_from([0, 2, 4, -4, 8, 12, 16, -16, 24, 48])
VIEWS = st.lists(st.tuples(st.integers(0, 4), STRIDES), max_size=3)


def covered(axes, start=0):
    """Every byte of every 4-byte element, with repeats."""
    offsets = itertools.product(*([k * stride for k in range(n)] for n, stride in axes))
    return [start + sum(each) + byte for each in offsets for byte in range(4)]


@settings(max_examples=150, deadline=None)
@given(VIEWS, VIEWS, st.integers(-40, 40))
def test_layouts_and_overlaps_agree_with_counting_bytes(axes, other, distance):
    (shape, strides), second = ([tuple(a[k] for a in v) for k in (0, 1)] for v in (axes, other))
    backend, used = gk.device("reference")._backend, covered(axes)
    found = layout.Layout(backend, np.dtype("f4"), shape, strides, 0, True)
    assert (found.low, found.high) == ((min(used), max(used) + 1) if used else (0, 0))
    assert found.contiguous == (used == list(range(len(used))))
    assert found.kind.assignable == (len(set(used)) == len(used) == found.nbytes)
    assert found.aligned == all(start % 4 == 0 for start in used[::4])
    shared = not set(used).isdisjoint(covered(other, distance))
    assert layout.windows_overlap((4, shape, strides), (4, *second), distance) == shared


ITEMS = [0, 2, 3, 4, -1, -3, -4, -5, np.uint8(1), np.int64(9), None, np.s_[:], np.s_[1:]]
ITEMS += np.s_[:-1, 2:1, 5:, -9:2, 1:2, ::2, ::-1, 1::-3, 2:3:2, 0:0:-1]


def test_the_quick_index_is_the_general_one():
    keys = [
        *ITEMS,
        (),
        *itertools.product(ITEMS, repeat=2),
        *itertools.product(ITEMS[::4], repeat=3),
    ]
    for shape, key in itertools.product([(), (3,), (0,), (3, 4), (3, 0), (3, 4, 2)], keys):
        array = shape, (120, -24, 8)[: len(shape)]
        try:
            want = views.index(*array, key)
        except IndexError:
            want = None
        assert views.plain_index(*array, key) == want, (shape, key)


def test_an_index_that_equals_an_integer_is_not_one():
    x = xp.arange(3, device="reference")
    assert (x[1].shape, x[True].shape) == ((), (1, 3))
    with raises(IndexError, "float"):
        x[1.0]


def changing_lengths(ns, a, x):
    for k in range(len(x)):
        a[k, : k + 1] += x[: k + 1] * a[0, k]
        x[:k] -= ns.flip(x[:k])
        a[k:, k] = a[k, k:]
        x[k] = ns.max(a[: k + 1, k] + a[k, : k + 1]) - a[k, :k] @ a[:k, k] % 7
    return ()


@pytest.mark.slow
def test_slices_of_changing_length(real_device):
    both(real_device, changing_lengths, (7, 7), (7,), rounds=2)


@pytest.mark.parametrize("tuned_from", [2**14, pytest.param(0, marks=pytest.mark.slow)])
def test_matrices_of_changing_shape_come_to_share_a_plan(real_device, tuned_from, monkeypatch):
    def program(ns, a):
        results = []
        for k in range(3, 11):
            if ns is xp and k == 7:
                monkeypatch.setattr(windows, "arrange", None)
            a[k:, k + 1 :] -= a[k:, 0, None] * a[0, k + 1 :] + a[:1, :1]
            results.append(np.array(a[:k, 1:k] + a[1, 1:k]))
            results.append(np.array(ns.sum(a[k:, 1:] * a[k:, :1])))
        return results

    monkeypatch.setattr(plans, "_MOST_MISSES", 2)
    both(real_device._with_target(tuned_from=tuned_from), program, (14, 14), rounds=1)


def test_a_new_length_needs_no_new_plan_or_check(real_device, monkeypatch):
    host = whole(3, 400)
    x = xp.asarray(host, device=real_device)

    def turn(ns, x, n):
        x[0, :n] += x[1, :n] * x[2, n]
        x[2, :n] = x[1, n:0:-1]
        return x[0, :n] @ x[1, :n]

    for n in range(40, 100):
        if n == 45:
            monkeypatch.setattr(windows, "arrange", None)
            monkeypatch.setattr(binding.Binder, "bind", None)
        assert float(turn(xp, x, n)) == turn(np, host, n)
    assert_same(x, host)


def test_operands_that_are_one_array_or_alike_but_for_strides(real_device):
    def program(ns, a, b):
        pairs = [
            (a, a),
            (a, b),
            (b, a),
            (a, a),
            (a.T, b),
            (a[:1], b),
            (a[0], b[:, 0]),
            (a[0], a[0]),
        ]
        pairs += [(a[0, :1], b[0]), (a[0, :1], b[:, 0]), (a[0, 0], b[1]), (2.0, b), (a, 3.0)]
        results = [x - y for x, y in pairs]
        for result in results if ns is xp else ():
            gk.eval(result)
        return results

    both(real_device, program, (4, 4), (4, 4))


@pytest.mark.slow
def test_large_neighbours_do_not_get_the_plan_of_other_distances(real_device):
    def program(ns, u, v):
        n = len(u) - 8
        pairs = [(u[:n], v[:n]), (u[:n], u[2 : n + 2]), (u[2 : n + 2], u[:n]), (u[:n], u[4:-4])]
        return [np.asarray(x - y) for x, y in [*pairs, (u[:n], v[2 : n + 2])]]

    both(real_device._with_target(tuned_from=0), program, (72,), (72,), rounds=2)


def test_a_small_loop_computes_its_own_scalars(real_device):
    def program(ns, x, m):
        s = x[0] + x[1]
        first, second, third = x * s, m + s, ns.sum(m * (s - 1), axis=0)
        x -= x[2] * 3
        m[0] = ns.where(x[0] > x[1], x, abs(x[2])) + ns.where(x[0], x[1], 3)
        return first, second, third, s, ns.sum(ns.ones_like(x) * (x[0] - 1))

    both(real_device, program, (4,), (4, 4), rounds=2)
    x = xp.asarray(np.ones(4), device=real_device)
    with gk.profile() as profile:
        gk.eval(2 * x[0] * x)
    assert sum(timing.launches for timing in profile.kernels.values()) == 1


def test_a_write_is_checked_for_overlap_at_every_call(real_device):
    def program(ns, x):
        for start in (20, 10, 1, 0, 9):
            x[start : start + 10] = x[:10] + 1
        return ()

    both(real_device, program, (30,))


def test_two_wrappings_of_one_memory_overlap(real_device):
    if real_device.is_gpu:
        pytest.skip("a GPU does not share the host's memory")
    for start in (600, 600, 1):
        host = whole(1200)
        want = host.copy()
        first, second = (gk.asarray(host, device=real_device, copy=False) for _ in range(2))
        want[start : start + 600] = want[:600] + 1
        first[start : start + 600] = second[:600] + 1
        assert_same(host, want)


def test_a_kernels_table_tells_kinds_and_overlaps_apart(real_device):
    x = xp.asarray(np.ones(12), device=real_device)
    M.add(x[:2], x[2:4])
    M.add(x[0:8:2], x[1:8:2])
    with raises(ValueError, "overlaps"):
        M.add(x[0:4], x[1:5])
    with raises(ValueError, "broadcast"):
        M.add(x[:3], xp.broadcast_to(x[5:6], (3,)))
    with raises(ValueError, "read-only"):
        M.add(x[:1], x[5][None])
    assert_same(x, [1, 2, 2, 4, 1, 2, 1, 2, 1, 1, 1, 1])


def test_a_view_waits_for_another_streams_write_to_its_block(real_device, monkeypatch):
    x, queue = xp.asarray(np.zeros(8), device=real_device), real_device._backend.queue
    waits, wait = [], type(queue).wait_event
    monkeypatch.setattr(type(queue), "wait_event", lambda q, e: (waits.append(q), wait(q, e)))
    for turn in range(1, 4):
        gk.eval(x[:2] + 1)
        with gk.Stream(real_device) as stream:
            x[4:] = turn
        waits.clear()
        assert_same(x[5:7] + 1, [turn + 1] * 2)
        assert queue in waits
        stream.synchronize()


def test_plans_keep_no_array_alive(real_device):
    for _ in range(3):
        host = np.ones((4, 4))
        x = gk.asarray(host, device=real_device, copy=False if not real_device.is_gpu else None)
        gk.eval(x + x.T)
        gone = weakref.ref(x), weakref.ref(host)
        del x, host
        real_device.synchronize()
        gc.collect()
        assert [ref() for ref in gone] == [None, None]


def test_tables_are_bounded_and_can_be_emptied_at_any_time(real_device, monkeypatch):
    monkeypatch.setattr(plans, "_MOST_PLANS", 3)
    host = whole(3, 30)
    x = xp.asarray(host, device=real_device)
    for n in range(2, 30):
        x[:2, :n] = (part := x[:2, :n]) + 1
        host[:2, :n] += 1
        layout.intern.cache_clear()
        part -= x[:2, :n] * 0
        assert_same(x[1:, :n] + 1, host[1:, :n] + 1)
    assert max(len(plans._plans), len(plans.launches_alone)) <= 3


def test_a_full_memo_turns_launches_away_and_then_starts_afresh(monkeypatch):
    monkeypatch.setattr(launcher, "MOST_PREPARED", 2)
    monkeypatch.setattr(launcher, "_MOST_REFUSED", 3)
    memo = launcher.Memo()
    for k in range(5):
        memo.offer((k,), print)
    memo.offer((1,), repr)
    assert memo == {(0,): print, (1,): repr}
    for _ in range(2):
        memo.offer((5,), print)
    assert memo == {(5,): print}


def test_a_plan_with_no_inputs_is_for_one_device(real_device):
    for device in (real_device, gk.device("reference"), real_device):
        for shape in ((5,), (2, 3)):
            with gk.record(device) as graph:
                x = xp.full(shape, 3.0, device=device)
            graph.replay()
            assert_same(x, np.full(shape, 3.0))


def test_threads_share_plans(real_device):
    wrong = []

    def work(k):
        x = xp.asarray(np.full((3, 3), k, float), device=real_device)
        for turn in range(100):
            gk.eval(y := x + x.T)
            if float(y[turn % 3, 0]) != 2 * k:
                wrong.append(k)

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_a_shortcut_is_recorded_and_profiled(real_device):
    x = xp.asarray(np.ones((2, 2)), device=real_device)
    for _ in range(3):
        gk.eval(x + x.T)
    with gk.record(real_device) as graph:
        y = x + x.T
    with gk.profile() as profile:
        gk.eval(x + x.T)
    assert sum(timing.launches for timing in profile.kernels.values()) == 1
    x[...] = 4
    graph.replay()
    assert_same(y, [[8, 8], [8, 8]])


def test_a_failure_passes_through_a_shortcut(real_device):
    x = xp.asarray(np.ones(4), device=real_device)
    for _ in range(3):
        assert float(xp.sum(x[xp.asarray([1, 2], device=real_device)])) == 2
    with pytest.raises(gk.BoundsError):
        float(xp.sum(x[xp.asarray([1, 9], device=real_device)]))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "c8"])
@pytest.mark.parametrize("k", [0, 5, 32, 33, 1100])
def test_a_vector_gives_the_bits_of_a_thin_matrix(real_device, dtype, k):
    real = RANDOM.standard_normal((2, 3, k))
    a = xp.asarray(
        (real[0] + 1j * real[1] if dtype == "c8" else real[0]).astype(dtype), device=real_device
    )
    v = a[1] * 1
    assert_same(a @ v, (a @ v[:, None])[:, 0])
    assert_same(v @ a.T, (v[None] @ a.T)[0])
    assert_same(v @ a[2], (v[None] @ a[2][:, None])[0, 0])


def test_masks(real_device):
    def program(ns, x, y):
        mask = x > 0
        kept = x[mask], x.T[mask], x[0][mask[0]], x[x > 99]
        x[mask] = y[mask] * 2
        y[y < 0] = 7
        y[mask] = ns.reshape(y, (-1,))[: int(ns.count_nonzero(mask))].copy()
        return kept

    both(real_device, program, (6, 6), (6, 6), rounds=2)


def test_a_mask_that_overlaps_its_target_or_value():
    host = np.array([True, True, False, True])
    x, y = xp.asarray(host, device="reference"), xp.arange(4, device="reference")
    y[x] = y[:3]
    x[x] = xp.asarray([False, True, False], device="reference")
    assert_same((x, y), ([False, True, False, False], [0, 1, 2, 2]))
    with raises(ValueError, "(2,)", "(4,)"):
        y[y >= 0] = y[:2]


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "i8", "f2", "f4", "f8", "c8"])
def test_numbers_are_assigned_as_by_the_general_conversion(dtype):
    for value in (0, 1, -1, 300, 2**24 + 1, 2**63, 2**1100, -0.0, 2.0, 0.1, 1e39, np.nan):
        x, outcomes = gk.zeros(2, dtype, device="reference"), []
        for place in ((0, ...), (1, ...)):
            try:
                # A subclass takes the general way.
                x[place] = value if place[0] else type("Sub", (type(value),), {})(value)
                outcomes.append(x[place].tobytes())
            except (TypeError, ValueError) as error:
                outcomes.append(type(error))
        assert outcomes[0] == outcomes[1], value
