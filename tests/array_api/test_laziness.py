"""Operations fuse and wait, and apart from speed no program can tell."""

import functools
import gc
import pickle
import threading
import tracemalloc

import gk
import gk.array_api as xp
import numpy as np
import pytest
from gk.dsl.program import Program
from gk.runtime.lazy import cuts, kernel_text, pending
from harness import assert_same, compile_cuda, near, raises

SOURCE = """
uniform gain: f32 = 2

struct Spring:
    k: f32
    rest: f32 = 1

kernel scale(x: mut f32[n], by: f32):
    for i in parallel(n):
        x[i] *= by

kernel total(x: f32[n]) -> f32:
    return sum(x)

def relu[T](x: T, slope: T = 0):
    return x if x > 0 else slope * x

def amplified(x: f32):
    return gain * x

def force(x: f32, s: Spring):
    return s.k * (s.rest - x)

def spring(k: f32):
    return Spring(k, 2)

def twice[T](f: const, x: T, plus: const = 0):
    return f(f(x)) + plus

def max(a: f32, b: f32):
    return a - b

def both(x: f32):
    return x, x

def first(x: f32[n]):
    return x[0]
"""


@functools.cache
def module():
    return gk.compile(SOURCE)


def floats(*shape):
    return np.random.default_rng(sum(shape)).random(shape, np.float32)


def launches(profile):
    return sum(timing.launches for timing in profile.kernels.values())


def settled(device):
    """The bytes in use, once earlier tests' work and garbage are gone."""
    gc.collect()
    device.synchronize()
    return device.memory_info().used


@pytest.fixture
def sources(monkeypatch):
    """The kernels that are written during the test."""
    texts, write = [], kernel_text.write
    monkeypatch.setattr(kernel_text, "write", lambda *a: texts.append(write(*a)) or texts[-1])
    return texts


def heat(xp, u, v):
    d = 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    v[1:-1, 1:-1] = u[1:-1, 1:-1] + d
    return xp.max(xp.abs(d)), d


def test_an_expression_is_one_launch_and_allocates_only_its_result(real_device):
    host = floats(2, 1 << 16)
    a, b = xp.asarray(host, device=real_device)
    before = settled(real_device)
    with gk.profile() as profile:
        result = xp.sqrt(a * a + b * b) * 0.5 + xp.tanh(a)
        assert real_device.memory_info().used == before
    assert launches(profile) == 1
    assert real_device.memory_info().used == before + result.nbytes
    assert_same(result, near(np.hypot(*host) / 2 + np.tanh(host[0])))


def test_the_heat_step_is_one_pass_over_one_argument(real_device, sources):
    hosts = [floats(140, 144), floats(140, 144)]
    u, v = (xp.asarray(x, device=real_device) for x in hosts)
    before = settled(real_device)
    for _ in range(4):
        (change, d), (want, want_d) = heat(xp, u, v), heat(np, *hosts)
        u, v, hosts = v, u, hosts[::-1]
    assert_same(change, want)
    assert real_device.memory_info().used - before < d.nbytes / 2
    (text,) = sources
    kernel = gk.compile(text.source).fused
    report = kernel.explain(v, u[2:], 4, 0.2)
    assert report.launches <= 2 and report.temporary_bytes < d.nbytes / 2
    cuda = kernel.dump(v, u[2:], 4, 0.2, target="cuda")
    assert "gk_load_f32x4(&a0" in cuda and "gk_store_f32x4(&a1" in cuda
    compile_cuda(cuda)
    assert_same((u, d), (hosts[0], want_d))


def test_a_steady_loop_builds_nothing(real_device, monkeypatch):
    def iterate(n, rounds):
        x = xp.asarray(floats(n), device=real_device)
        for k in range(rounds):
            x = x * 0.5 + k
            assert float(xp.sum(x)) > 0

    iterate(100, 4)
    monkeypatch.setattr(Program, "specialise", None)
    monkeypatch.setattr(Program, "__init__", None)
    iterate(77, 40)


def test_counting_keeps_memory_flat(real_device):
    x = xp.asarray(np.zeros(1000, np.float32), device=real_device)
    for _ in range(99_000):
        x = x + 1
    used = real_device.memory_info()
    tracemalloc.start()
    for _ in range(1000):
        x = x + 1
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    now = real_device.memory_info()
    assert held < 50_000 and now.used + now.pooled <= used.used + used.pooled + 2 * x.nbytes
    assert_same(x, np.full(1000, 100_000, np.float32))


def test_pending_work_holds_bounded_memory(real_device, monkeypatch):
    monkeypatch.setattr(pending, "FREELY_HELD", 0)
    device = real_device
    before, total, sums = settled(device), xp.zeros(4096, device=device), []
    for k in range(40):
        part = xp.asarray(np.full(4096, k, float), device=device)
        total = total + part
        sums.append(xp.sum(part))
        assert device.memory_info().used - before <= (pending.MOST_HELD + 3) * part.nbytes
    assert float(total[0]) == 780 and [float(s) for s in sums] == [4096 * k for k in range(40)]


def test_few_arrays_are_pending_at_once():
    x = xp.arange(3, device="reference")
    results = [x + k for k in range(400)]
    assert sum(y.node is not None for y in results) <= 2 * pending.MOST_PENDING + 1
    assert [int(y[1]) for y in results] == list(range(1, 401))


def test_a_named_value_is_computed_at_most_twice():
    y = xp.exp(xp.arange(3.0, device="reference"))
    float(xp.sum(y))
    assert y.node is not None
    float(xp.max(y))
    assert y.node is None


def test_shared_subexpressions_do_not_grow_exponentially():
    x, host = xp.arange(5, device="reference"), np.arange(5)
    for _ in range(200):
        x, host = x * x + x, host * host + host
    assert_same(x, host)


def test_a_deep_expression_stays_within_the_languages_nesting():
    x = xp.arange(5, dtype=xp.int8, device="reference")
    for _ in range(cuts.MOST_NODES // 2):
        x = xp.astype(-xp.astype(x, xp.int64, copy=False) * xp.ones_like(x), xp.int8) // 1
    assert_same(x, np.arange(5, dtype=np.int8))


WRITES = {
    "element": lambda x: x.__setitem__(0, 9),
    "slice": lambda x: x.__setitem__(slice(1, None), x[:-1] * 2),
    "in place": lambda x: x.__imul__(3),
    "mask": lambda x: x.__setitem__(x >= 0, 5),
    "positions": lambda x: x.__setitem__([0, 2], 5),
    "kernel": lambda x: module().scale(x, 3),
    "kernel on a view": lambda x: module().scale(x[::2], 3),
    "copy": lambda x: gk.copy(x, np.ones(4, np.float32)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_later_write_does_not_change_an_earlier_result(real_device, write):
    x = xp.asarray(floats(4), device=real_device)
    for _ in range(2):  # the second call of a kernel takes its fast path
        old = np.asarray(x)
        y, total, same = x + 1, xp.max(x), xp.astype(x, xp.float32)
        WRITES[write](x)
        assert_same((y, total, same), (old + 1, old.max(), old))


def test_a_kernel_sees_a_deferred_assignment(real_device):
    x = xp.asarray(np.zeros(4, np.float32), device=real_device)
    for k in range(1, 4):
        x += 1
        assert float(module().total(x)) == 4 * k


def test_memory_shared_with_numpy_is_used_at_once(device):
    if device.is_gpu:
        pytest.skip("a GPU does not share the host's memory")
    host = floats(4)
    made = xp.asarray(host, device=device) * 1
    earlier = made + 1
    for x, shared in ((xp.from_dlpack(host, device=device), host), (made, np.from_dlpack(made))):
        old = shared.copy()
        y = x + 1
        shared[:] = 7
        assert_same(y, old + 1)
        x *= 2
        assert_same(shared, np.full(4, 14, np.float32))
    assert_same(earlier, floats(4) + 1)


def test_memory_shared_with_cupy_is_used_at_once(cuda_device):
    cupy = pytest.importorskip("cupy")
    theirs, made = cupy.ones(4), xp.ones(4, device=cuda_device) * 1
    for x, shared in ((xp.asarray(theirs), theirs), (made, cupy.asarray(made))):
        y = x + 1
        shared[:] = 7
        x *= 2
        assert_same((y, shared.get()), ([2] * 4, [14] * 4))


def test_views_of_a_pending_array_share_its_memory():
    y = xp.arange(4, device="reference") + 1
    whole, part = y[...], y[1:]
    whole += 1
    part *= 10
    assert_same(y, [2, 30, 40, 50])


def test_an_operation_keeps_its_stream(real_device):
    x = xp.asarray(floats(4), device=real_device)
    with gk.Stream(real_device) as stream:
        y = x * 2
    z = y + 1
    with gk.Stream(real_device):
        gk.eval(z)
    assert [a.block.home for a in (y, z)] == [stream._queue, real_device._backend.queue]
    assert_same(z, floats(4) * 2 + 1)


def test_waiting_for_a_stream_starts_its_results():
    with gk.Stream("reference") as stream:
        y = xp.arange(3) + 1
    stream.synchronize()
    assert y.node is None


def test_recording(device):
    x = xp.asarray(np.zeros(4, np.float32), device=device)
    step, earlier = x + 1, x + 5
    with gk.record(device) as recording:
        x += step * 2
        total = xp.sum(x * xp.ones_like(x))
    assert_same(x, [0] * 4)
    between = x + 7
    recording.replay(3)
    assert_same((x, total, earlier, between), ([6] * 4, 24, [5] * 4, [7] * 4))
    x *= 2
    recording.replay()
    assert_same(total, 56)


def test_threads(real_device):
    shared, results = xp.asarray(floats(8), device=real_device) + 1, {}

    def work(k):
        x = xp.zeros(8, dtype=xp.float32, device=real_device)
        for _ in range(300):
            x[1:] += k
            x[0] = xp.max(shared) * 0 + xp.max(x[1:])
        results[k] = np.asarray(x)

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [results[k].tolist() for k in range(4)] == [[300 * k] * 8 for k in range(4)]


def test_fusion_and_strides_do_not_change_a_sum(device):
    host = floats(40, 600)
    x, apart = xp.asarray(host, device=device), xp.asarray(host.T.copy(), device=device).T
    stored = x * x
    gk.eval(stored)
    for axis in (None, 0):
        want = xp.sum(stored, axis=axis)
        assert_same((xp.sum(x * x, axis=axis), xp.sum(apart * x, axis=axis)), (want, want))


def test_a_total_covers_the_axes_that_its_operands_lack():
    device = gk.device("reference")._with_target(tuned_from=0)
    row, matrix = xp.arange(3, device=device), xp.asarray(np.ones((4, 3), int), device=device)
    doubled = xp.broadcast_to(row, (4, 3)) * 2
    total, both = xp.sum(doubled), doubled + matrix
    assert_same((both, total), ([[1, 3, 5]] * 4, 24))


def test_reading_an_element_runs_no_kernel(real_device):
    x = xp.asarray(floats(3, 4), device=real_device)
    with gk.profile() as profile:
        assert float(x.T[2, 1]) == floats(3, 4)[1, 2]
    assert launches(profile) == 0


def test_running_out_of_memory_leaves_the_rest_usable():
    x = xp.arange(3, device="reference")
    huge = xp.broadcast_to(x, (1 << 56, 3)) + 1
    with pytest.raises(gk.OutOfMemoryError):
        gk.eval(huge)
    with pytest.raises(gk.OutOfMemoryError):
        x.device.synchronize()
    x.device.synchronize()
    assert_same(x + 1, [1, 2, 3])
    with raises(TypeError, "gk.eval", "list"):
        gk.eval([x])


def test_a_def_fuses(real_device):
    host = floats(100)
    x = xp.asarray(host, device=real_device)
    with gk.profile() as profile:
        y = module().relu(x - 0.5, slope=0.25) * 2
    assert launches(profile) == 1
    assert_same(y, np.where(host > 0.5, host - 0.5, 0.25 * (host - 0.5)) * 2)


def test_a_defs_arguments():
    m, x = gk.compile(SOURCE, device="reference"), xp.arange(-1, 3, device="reference")
    assert_same(m.relu(x, xp.asarray([[2], [3]], device=x.device)), [[-2, 0, 1, 2], [-3, 0, 1, 2]])
    assert_same(m.twice(m.amplified, xp.astype(x, xp.float32), 0.5), [-3.5, 0.5, 4.5, 8.5])
    assert_same(m.force(x, m.spring(x)), [-3, 0, 1, 0])
    assert_same(m.spring(x)["k"], [-1, 0, 1, 2])
    assert_same(xp.max(m.max(x, 1)), 1)  # the module's `max` is not the library's
    squares = m.relu(x[:, None] + x) * 1
    assert_same(xp.sum(squares * squares, axis=1), [1, 5, 14, 30])
    assert_same(module().relu(m.relu(x) - 1), [0, 0, 0, 1])
    assert_same(m.relu(np.array([-1.0, 2.0])), np.array([-0.0, 2.0]))
    assert m.amplified(3) == 6 and pickle.loads(pickle.dumps(m.relu))(-3) == 0


def test_a_def_sees_values_as_of_its_call():
    m, x = gk.compile(SOURCE), xp.ones(2, dtype=xp.float32, device="reference")
    spring = m.Spring(k=3, rest=2)
    loud, pull = m.amplified(x), m.force(x, spring)
    m.gain, spring.k = 5, 100
    assert_same((loud, pull, m.amplified(x)), ([2, 2], [3, 3], [5, 5]))
    assert_same(m.force(x, {"k": 3}), [0, 0])


def test_a_fast_modules_arithmetic_stays_in_its_def(sources):
    m, x = gk.compile(SOURCE, math="fast"), xp.arange(7.0, device="reference")
    gk.eval(m.relu(x * x + x) * x + x)
    assert [text.source.count("+") for text in sources if text.defs] == [0]


def test_bad_calls_of_a_def():
    m, x = module(), xp.ones(2, dtype=xp.float32, device="reference")
    with raises(TypeError, "both", "one number or struct"):
        m.both(x)
    with raises(TypeError, "first", "only a kernel"):
        m.first(x)
    with raises(TypeError, "amplified", "c64"):
        m.amplified(x * 1j)
    with raises(ValueError, "relu", "(2,)", "(3,)"):
        m.relu(x, xp.ones(3, dtype=x.dtype, device=x.device))


def test_a_def_that_prints_or_asserts_runs_once_at_its_call(capfd):
    m = gk.compile("""
def loud(x: int):
    print(x)
    return x

def positive(x: int):
    assert x > 0
    return x

def indirect(x: int):
    return positive(x) + 1
""")
    x = xp.arange(2, device="reference")
    y = m.loud(x)
    assert int(xp.sum(y)) == int(xp.max(y)) == 1
    assert sorted(capfd.readouterr().out.split()) == ["0", "1"]
    with pytest.raises(gk.KernelAssertionError):
        m.indirect(x)
        x.device.synchronize()


def test_numpy_on_the_left():
    x, host = xp.asarray([0.1, 2], dtype=xp.float32, device="reference"), np.ones(2)
    for got, want in ((host + x, np.float64), (np.float64(2) * x, np.float64), (host < x, bool)):
        assert isinstance(got, gk.Array) and got.dtype == want
    assert_same(np.float64(0.1) == x, [False, False])
    alias = host
    host *= x
    assert host is alias and host[1] == 2
    assert isinstance(np.sin(x), np.ndarray) and np.max(x) == 2 and np.add(x, host)[1] == 4
    for write in (lambda: np.sin(host, out=x), lambda: np.add.at(x, [0], 1)):
        with raises(TypeError, "cannot write"):
            write()


def test_in_and_sequences_as_positions():
    x = xp.reshape(xp.arange(6, device="reference"), (2, 3))
    assert 4 in x and 6 not in x
    assert_same(x[range(2), (2, 0)], [2, 3])


def test_operations_on_shared_memory_leave_nothing_behind():
    x = xp.asarray(np.ones(1), device="reference", copy=False)
    for _ in range(3 * pending.MOST_PENDING):
        x + 1
    assert len(pending.backlog._arrays) <= 2 * pending.MOST_PENDING


def test_stacking_along_the_last_axis_is_one_pass(real_device):
    host = floats(1 << 16)
    x = xp.asarray(host, device=real_device)
    with gk.profile() as profile:
        got = xp.stack([x * 2, x[::-1], xp.ones_like(x)], axis=1)
    assert launches(profile) == 1
    assert_same(got, np.stack([host * 2, host[::-1], np.ones_like(host)], axis=1))
    many = xp.stack([module().relu(x - k) if k % 2 else x + k for k in range(8)], axis=-1)
    want = [np.maximum(host - k, 0) if k % 2 else host + k for k in range(8)]
    assert np.array_equal(many, np.stack(want, axis=-1))
