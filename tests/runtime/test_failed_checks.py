"""A failed check reaches the thread that made the call, and whoever reads what depends on it."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import gk
import gk.array_api as xp
import numpy as np
import pytest
from harness import assert_same, raises
from runtime_helpers import floats, kernels, start


def gathered(device, at=4):
    """One element of four, so the default fails."""
    x, index, y = (gk.asarray(a, device=device) for a in (floats(4), np.int32([at]), floats(1)))
    kernels().gather(x, index, y)
    return y


@contextlib.contextmanager
def other_thread():
    """Gives a function that calls its argument on one other thread, which lives until the end."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda work, *args: pool.submit(work, *args).result()


def unrelated_waits(device):
    m, x = kernels(device), gk.asarray(floats(4), device=device)
    assert float(m.total(x)) == m.total(floats(4)) == 6
    assert int(m.shrink(gk.full(1, 4, np.float32, device=device))) == 2
    assert gathered(device, 3).item() == 3
    device.synchronize()


def test_a_failure_belongs_to_its_thread(device):
    with other_thread() as on_a:
        for _ in range(3):  # the later rounds take the quick path
            y = on_a(gathered, device)
            unrelated_waits(device)
            with raises(gk.BoundsError, "4"):
                on_a(y.item)
            on_a(device.synchronize)


def test_threads_that_share_a_stream_get_their_own_failures(device):
    stream = gk.Stream(device)

    def fail(at):
        with stream:
            gathered(device, at)

    with other_thread() as on_a:
        on_a(fail, 77)
        fail(88)
        with raises(gk.BoundsError, "88"):
            stream.synchronize()
        with raises(gk.BoundsError, "77"):
            on_a(stream.synchronize)


def test_many_threads_at_once(device):
    def work(k):
        for n in range(20):
            y = gathered(device, 100 + k if (n + k) % 3 == 0 else 2)
            with (
                raises(gk.BoundsError, str(100 + k))
                if (n + k) % 3 == 0
                else contextlib.nullcontext()
            ):
                assert y.item() == 2

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_another_thread_that_reads_the_output_gets_the_failure_too(device):
    with other_thread() as on_a:
        y = on_a(gathered, device)
        with raises(gk.BoundsError):
            (y + 1).item()
        on_a(unrelated_waits, device)
        with raises(gk.BoundsError):
            on_a(y.item)


def test_what_the_failing_thread_made_apart_is_good(device):
    with other_thread() as on_a:
        checked = on_a(gathered, device, 3)
        on_a(device.synchronize)
        on_a(gathered, device)
        apart = on_a(lambda: kernels().doubled(gk.asarray(floats(2), device=device)))
        assert_same((checked, apart), ([3], [0, 2]))
        with raises(gk.BoundsError):
            on_a(device.synchronize)


def test_synchronize_raises_the_failure_of_a_thread_that_has_ended(device):
    with other_thread() as on_a:
        on_a(gathered, device)
    assert gathered(device, 3).item() == 3
    with raises(gk.BoundsError):
        device.synchronize()
    device.synchronize()


def test_lazy_work_fails_in_the_thread_that_wrote_it(device):
    m = gk.compile("const T = [1.0, 2.0]\ndef look(k: i32): return T[k]")
    with other_thread() as on_a:
        y = on_a(lambda: m.look(gk.asarray(np.int32([5]), device=device)))
        unrelated_waits(device)  # which starts it
        with raises(gk.BoundsError):
            on_a(y.item)


def test_threads_that_never_wait_leave_no_records(device):
    for _ in range(80):
        with other_thread() as on_a:
            on_a(gathered, device, 0)
    assert len(device._backend.queue.watched) <= 64
    device.synchronize()


def through_a_kernel(y):
    z = gk.zeros(1, np.float32, device=y.device)
    kernels().axpy(1.0, y, z)
    return z


def through_the_quick_path(y):
    m, (z, out) = kernels(), (gk.zeros(1, np.float32, device=y.device) for _ in range(2))
    m.axpy(1.0, z, out), m.axpy(1.0, z, out), m.axpy(1.0, y, z), m.axpy(1.0, z, out)
    return out


def through_a_replay(y):
    with gk.record(y.device) as graph:
        z = kernels().doubled(y)
    graph.replay()
    return z


def through_a_profile(y):
    with gk.profile():
        return kernels().doubled(y)


ROUTES = {
    "operator": lambda y: y + 1,
    "result": lambda y: kernels().total(kernels().doubled(y)),
    "copy": lambda y: gk.asarray(y, copy=True),
    "cast": lambda y: xp.astype(y, xp.int32),
    "kernel": through_a_kernel,
    "quick": through_the_quick_path,
    "replay": through_a_replay,
    "profile": through_a_profile,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_failure_follows_the_data_to_other_streams(device, route):
    for _ in range(2):
        with gk.Stream(device):
            y = gathered(device)
        with gk.Stream(device):
            z = ROUTES[route](y)
        unrelated = gk.asarray(floats(2), device=device)
        assert_same(unrelated, [0, 1])
        with raises(gk.BoundsError):
            z.item()
        device.synchronize()


def test_a_failed_calls_result_raises_on_another_stream(device):
    m = gk.compile("kernel at(x: f32[n], k: i32[1]) -> f32: return x[k[0]]")
    x, k = gk.asarray(floats(4), device=device), gk.asarray(np.int32([4]), device=device)
    for _ in range(3):
        with gk.Stream(device):
            result = m.at(x, k)
        with raises(gk.BoundsError):
            float(result + 1)


def test_a_failure_is_raised_before_the_data_leaves_gk(device):
    with gk.Stream(device):
        y = gathered(device)
    with raises(gk.BoundsError):
        np.from_dlpack(y + 1, device="cpu") if device.backend != "cuda" else (y + 1).__dlpack__()
    with gk.Stream(device):
        y = gathered(device)
    with raises(gk.BoundsError):
        kernels().axpy(1.0, y, floats(1))


@pytest.mark.parametrize("polling", [False, True])
def test_the_event_of_a_copy_raises_the_failure_behind_it(device, polling):
    with gk.Stream(device):
        y = gathered(device)
    event = gk.copy(gk.pinned_empty(1, np.float32, device=device), y, wait=False)
    with raises(gk.BoundsError):
        while polling and not event.done:
            pass
        assert not polling
        event.synchronize()


def test_a_call_that_writes_another_librarys_array_raises_its_failure(cuda_device):
    cupy = pytest.importorskip("cupy")
    x, y = cupy.arange(4, dtype="f4"), cupy.zeros(1, "f4")
    for _ in range(3):
        with raises(gk.BoundsError):
            kernels().gather(x, cupy.array([4], "i4"), y)


def test_each_replay_fails_for_the_thread_that_made_it(device):
    x, at, y = (gk.asarray(a, device=device) for a in (floats(4), np.int32([77]), floats(1)))
    with gk.record(device) as graph:
        kernels().gather(x, at, y)
    with other_thread() as on_a:
        on_a(graph.replay)
        at[...] = np.int32([1])
        with gk.Stream(device) as stream:
            graph.replay()
        stream.synchronize()
        with raises(gk.BoundsError, "77"):
            on_a(device.synchronize)
    assert_same(y, [1])


def test_one_wait_names_every_failure(real_device):
    x, at, y = (gk.asarray(a, device=real_device) for a in (floats(4), np.int32([77]), floats(1)))
    with gk.record(real_device) as graph:
        kernels().gather(x, at, y)
    graph.replay()
    gathered(real_device, 88)
    with pytest.raises(gk.BoundsError, match=r"(?s)77.*failed too.*88"):
        real_device.synchronize()
    real_device.synchronize()


def test_a_recorded_result_has_no_value_before_a_replay(device):
    m, x = kernels(), gk.asarray(floats(4), device=device)
    m.doubled(x), m.doubled(x)
    with gk.record(device) as graph:
        results = [m.doubled(x), x + 1, gk.zeros(4, np.float32), gk.asarray(x, copy=True)]
        given = gk.empty(4, np.float32)
        total = m.total(given)
    with gk.record(device) as second:
        again = m.doubled(results[0])
    given[...] = 2
    graph.replay(times=0)
    uses = [np.asarray, m.doubled, lambda a: np.asarray(a[1:] * 2), lambda a: gk.copy(x, a)]
    for result in results:
        for use in uses:
            with raises(gk.Error, "gk.record", "replay"):
                use(result)
    for use in (second.replay, again.__array__):
        with raises(gk.Error, "gk.record", "replay"):
            use()
    graph.replay(), second.replay()
    want = ([0, 2, 4, 6], [1, 2, 3, 4], [0] * 4, [0, 1, 2, 3], 8, [0, 4, 8, 12])
    assert_same((*results, total, again), want)


def test_a_recording_that_raised_has_no_results(device):
    x = gk.asarray(floats(4), device=device)
    with contextlib.suppress(KeyError), gk.record(device):
        result = kernels().doubled(x)
        raise KeyError
    with raises(gk.Error, "gk.record"):
        np.asarray(result)


FAIL = """
def fail():
    m.gather(gk.zeros(4, "f4"), gk.asarray(np.int32([4])), gk.zeros(1, "f4"))
"""


def ending(code, device):
    process = start(FAIL + code, device)
    out, errors = process.communicate(timeout=300)
    return process.returncode, out.strip(), errors


def test_a_failure_that_nothing_waited_for_fails_the_process(device, tmp_path):
    code = f"""
import atexit, threading
atexit.register(print, "handler")
log = open({str(tmp_path / "log")!r}, "w")
log.write("unflushed")
with gk.Stream():
    fail()
threading.Thread(target=fail).start()
"""
    status, out, errors = ending(code, device)
    assert (status, errors.count("nothing waited for it\nBoundsError")) == (1, 2)
    if sys.platform != "win32":
        assert (out, (tmp_path / "log").read_text()) == ("handler", "unflushed")


def test_a_failure_that_was_caught_does_not():
    code = "try: fail(), gk.device().synchronize()\nexcept gk.BoundsError: print('caught')"
    assert ending(code, "reference") == (0, "caught", "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_worker_fails_too():
    code = """
import multiprocessing
worker = multiprocessing.get_context("fork").Process(target=fail)
worker.start(), worker.join()
print(worker.exitcode)
"""
    status, out, errors = ending(code, "reference")
    assert (status, out) == (0, "1") and "BoundsError" in errors
