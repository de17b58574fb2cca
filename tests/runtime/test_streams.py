import gc
import itertools
import weakref

import gk
import numpy as np
import pytest
from harness import assert_same, raises
from runtime_helpers import KERNELS, floats, kernels, python, slow


def counters(device, n=64):
    return gk.zeros(n, np.uint32, device=device)


def test_events_time_a_stream(device):
    m, x = kernels(), counters(device)
    m.churn(x, 1)
    with gk.Stream(device) as s:
        assert gk.empty(1).device is device
        start = s.record()
        m.churn(x, slow(device))
        end = s.record()
    assert 0 < end.seconds_since(start) < 60
    assert end.done
    assert_same(x, [2] * 64)


def test_a_launch_does_not_wait(real_device):
    m, x, y = kernels(), counters(real_device), gk.zeros(4, np.float32, device=real_device)

    def work(rounds):
        m.churn(x, rounds)
        m.axpy(m.total(y), floats(4), y)

    with gk.Stream(real_device) as s:
        for _ in range(2):
            work(1)
        s.synchronize()
        work(20 * slow(real_device) if real_device.is_gpu else slow(real_device))
        assert not s.record().done
        s.synchronize()


def test_streams_that_share_an_array_take_turns(device):
    m, x, streams = kernels(), counters(device), [gk.Stream(device) for _ in range(3)]
    seen = []
    for k in range(6):
        with streams[k % 3]:
            m.churn(x, slow(device) // 8)
        with streams[(k + 1) % 3]:
            seen.append(m.total(x))
    assert [int(total) for total in seen] == [64 * k for k in range(1, 7)]


def test_memory_is_not_reused_under_another_streams_work(device):
    m, side = kernels(), gk.Stream(device)
    x = counters(device)
    with side:
        m.churn(x, slow(device))
    del x
    y = counters(device)
    device.synchronize()
    assert_same(y, [0] * 64)


def test_a_failure_belongs_to_its_stream(device):
    m, side = kernels(), gk.Stream(device)
    x, at, y = (gk.asarray(a, device=device) for a in (floats(4), np.int32([4]), floats(1)))
    waits = [side.synchronize, device.synchronize, y.item, lambda: side.record().synchronize()]
    for wait in waits:
        with side:
            m.gather(x, at, y)
        assert float(m.total(x)) == 6
        with pytest.raises(gk.BoundsError):
            wait()
        side.synchronize()


def test_reading_what_a_failed_kernel_wrote_raises_after_it_has_ended(device):
    x, at, y = (gk.asarray(a, device=device) for a in (floats(4), np.int32([4]), floats(1)))
    with gk.Stream(device):
        kernels().gather(x, at, y)
        gk.asarray(floats(1 << 17))  # waits, but raises nothing
        gk.asarray(y, copy=True)
    with pytest.raises(gk.BoundsError):
        y.item()


@pytest.mark.parametrize("command", ["enqueue_marker", "enqueue_barrier"])
def test_a_drivers_failure_at_an_event_is_a_device_error(device, monkeypatch, command):
    if device.backend != "opencl":
        pytest.skip("this breaks PyOpenCL")
    cl, m, x = device._backend.cl, kernels(), counters(device)

    def broken(*args, **named):
        cl.Buffer(device._backend.context, cl.mem_flags.READ_WRITE, 0)

    monkeypatch.setattr(cl, command, broken)
    with gk.Stream(device), raises(gk.DeviceError, "OpenCL driver"):
        m.churn(x, 1)  # follows the stream that cleared x


def test_time_is_measured_from_an_event(device):
    with raises(TypeError, "event", "float"):
        gk.Stream(device).record().seconds_since(0.0)


@pytest.mark.parametrize("wait", [True, False])
def test_copies_in_every_direction(device, wait):
    want = floats(600).reshape(20, 30)
    pinned = gk.pinned_empty((20, 30), np.float32, device=device)
    chain = [
        want,
        gk.empty((20, 30), np.float32, device=device),
        pinned,
        gk.empty((30, 40), np.float32, device=device).T[::2],
        gk.empty((20, 30), np.float32, device=device)[::-1],
        gk.empty((20, 30), np.float32, device="reference"),
        np.empty((30, 20), ">f4").T,
    ]
    for source, to in itertools.pairwise(chain):
        event = gk.copy(to, source, wait=wait)
        if not wait:
            event.synchronize()
    assert chain[-1].tolist() == want.tolist()
    with raises(TypeError, "f32", "f64"):
        gk.copy(chain[1], np.zeros((20, 30)))
    with raises(ValueError, "(20, 30)", "(30,)"):
        gk.copy(chain[1], floats(30))


def test_a_copy_keeps_both_sides_alive(device):
    m, x = kernels(), gk.empty(1 << 18, np.float32, device=device)
    m.churn(counters(device), slow(device))
    source = floats(1 << 18)
    alive = weakref.ref(source)
    event = gk.copy(x, source, wait=False)
    del source
    assert alive() is not None
    event.synchronize()
    assert_same(x, floats(1 << 18))
    assert alive() is None


def test_lifetimes(device):
    m = kernels(device)
    m.total(gk.asarray(floats(1), device=device))
    m.churn(counters(device), slow(device))
    totals = [m.total(gk.asarray(floats(100) + k, device=device)) for k in range(3)]
    first = gk.asarray(floats(2000)[::2], device=device)
    second = gk.asarray(floats(2000)[1::2], device=device)
    gc.collect()
    assert [float(total) for total in totals] == [4950, 5050, 5150]
    assert_same((first, second), (floats(2000)[::2], floats(2000)[1::2]))


def test_a_copy_overlaps_a_kernel(cuda_device):
    m, n = kernels(), 1 << 24
    host = gk.pinned_empty(n, np.uint32, device=cuda_device)
    host[:] = 5
    x = counters(cuda_device, n + 64)
    m.churn(x[:64], 1)
    cuda_device.synchronize()
    with gk.Stream(cuda_device) as computing:
        start = computing.record()
        m.churn(x[:64], 50_000_000)
        computed = computing.record()
    with gk.Stream(cuda_device):
        copied = gk.copy(x[64:], host, wait=False)
    assert 0 < copied.seconds_since(start) < computed.seconds_since(start)
    assert_same(x[62:66], [2, 2, 5, 5])


def test_replay(device):
    m = gk.load(KERNELS)
    x, y, a = (gk.asarray(v, device=device) for v in (floats(4), floats(4), np.float32(1)))
    m.g = 1
    with gk.record(device) as graph:
        m.axpy(a, x, y)
        scratch = gk.zeros(4, np.float32)
        m.fall(scratch)
        m.axpy(1.0, scratch, y, region=np.s_[:2])
        total = m.total(m.doubled(y))
    m.g = 100
    del scratch
    assert_same(y, floats(4))
    graph.replay()
    assert_same((y, total), ([1, 3, 4, 6], 28))
    a[...] = 2
    del x
    with gk.Stream(device):
        graph.replay(times=2)
    assert_same((y, total), ([3, 9, 12, 18], 84))


def test_a_graph_owns_its_temporaries(device):
    m, u = kernels(), gk.asarray(floats(64), device=device)
    want = floats(64)
    for _ in range(12):
        want = np.roll(want + np.roll(want, -1), -1)
    with gk.record(device) as graph:
        m.smooth(u, 4)
    others = [gk.zeros(64, np.float32, device=device) for _ in range(8)]
    graph.replay(3)
    assert_same(u, want)
    assert_same(tuple(others), (np.zeros(64, np.float32),) * 8)


def test_many_replays_of_a_short_graph(device):
    x = gk.zeros(3, np.int32, device=device)
    with gk.record(device) as graph:
        kernels().add(x)
    for times in (0, 1, 64, 150):
        graph.replay(times)
    assert_same(x, [215] * 3)


def test_a_graph_keeps_another_graphs_result_alive(device):
    m, x = kernels(), gk.asarray(floats(64), device=device)
    with gk.record(device) as first:
        doubled = m.doubled(x)
    with gk.record(device) as second:
        total = m.total(doubled)
    first.replay()
    del first, doubled
    gc.collect()
    others = [gk.zeros(64, np.float32, device=device) for _ in range(64)]
    second.replay()
    assert (float(total), float(others[0][1])) == (4032, 0)


def test_a_replay_reports_failures(device):
    x, at, y = (gk.asarray(a, device=device) for a in (floats(4), np.int32([1]), floats(1)))
    with gk.record(device) as graph:
        kernels().gather(x, at, y)
    for _ in range(2):
        at[0] = 4
        graph.replay()
        with pytest.raises(gk.BoundsError):
            device.synchronize()
        at[0] = 3
        graph.replay()
        assert_same(y, [3])


def test_a_replays_failure_outlives_a_wait_for_another_stream(device):
    m, busy = kernels(), counters(device)
    x, at, y = (gk.asarray(a, device=device) for a in (floats(4), np.int32([1]), floats(1)))
    m.churn(busy, 1)
    with gk.record(device) as graph:
        m.gather(x, at, y)
    with gk.Stream(device) as first:
        graph.replay()
    with gk.Stream(device) as second:
        at[...] = np.int32([4])
        m.churn(busy, slow(device))
        graph.replay()
    with raises(gk.BoundsError):
        first.synchronize()
        second.synchronize()
    device.synchronize()


def test_a_replay_overwrites_a_result_that_the_host_knew(device):
    x = gk.asarray(floats(3), device=device)
    with gk.record(device) as graph:
        n, _ = kernels().length(x)
        n += 1
    graph.replay(times=3)
    assert int(n) == 4


def test_what_cannot_be_recorded(device):
    sized = gk.compile("kernel f(x: mut f32[n]):\n    x[0] = sum(x[: int(x[1]) // 4])\n")
    m, x = kernels(device), gk.full(4, 8, np.float32, device=device)
    with gk.record(device) as graph:
        for action in (
            lambda: m.total(floats(4)),
            lambda: gk.asarray(floats(4)),
            lambda: np.asarray(x),
            lambda: sized.f(x),
            device.synchronize,
            graph.replay,
        ):
            with raises(gk.Error, "gk.record"):
                action()
    graph.replay()
    assert_same(x, [8] * 4)


def test_profile(device):
    m, x = kernels(), counters(device)
    with gk.profile() as p:
        for _ in range(3):
            m.churn(x, slow(device) // 10)
        total = m.total(x)
    m.churn(x, 1)
    assert int(total) == 192
    assert set(p.kernels) == {"churn", "total"}
    assert p.kernels["churn"].launches == 3 and p.kernels["churn"].seconds > 0
    assert "churn" in str(p)


def test_timed_work_keeps_its_place(real_device):
    m, rounds = kernels(), slow(real_device) // 10
    x, y = counters(real_device), counters(real_device)
    with gk.record(real_device) as graph:
        m.churn(y, rounds)
    m.churn(x, rounds)
    with gk.profile() as p:
        m.churn(x, rounds)
        gk.copy(y, x)
        graph.replay()
        m.churn(y, rounds)
    m.churn(y, 1)
    assert_same(y, [5] * 64)
    assert {name: row.launches for name, row in p.kernels.items()} == {
        "churn": 2,
        "(copy)": 1,
        "(replay)": 1,
    }


def test_a_profiled_kernel_prints(real_device):
    code = """
        say = gk.compile("kernel say(x: i32[n]):\\n  for i in parallel(n):\\n    print(x[i])").say
        with gk.profile():
            say(gk.full(1, 7, np.int32))
        gk.device().synchronize()
        print("after")
    """
    assert python(code, real_device)[0].split() == ["7", "after"]


def test_dropped_streams_do_not_pile_up(real_device):
    for _ in range(30):
        with gk.Stream(real_device):
            gk.copy(gk.empty(10**5, np.float64), np.ones(10**5), wait=False).synchronize()
    assert len(real_device._backend.busy) <= 3
