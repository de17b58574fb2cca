"""Ctrl-C, a lack of memory or a bad index loses nothing, and leaves later work right."""

import contextlib
import gc
import itertools
import signal
import sys

import gk
import gk.array_api as xp
import numpy as np
import pytest
from gk.runtime.core.memory import Pool
from gk.runtime.lazy import pending
from harness import assert_same, raises

HOST = np.arange(8)


def in_place(ns, x, y):
    x += 1
    return (x,)


def with_readers_and_a_total(ns, x, y):
    earlier, d = x * 2, y * 3
    x += d
    return x, earlier, ns.sum(d)


def overlapping(ns, x, y):
    x[1:] = x[:-1] + y[1:]
    return (x,)


def into_another(ns, x, y):
    d = y * 3
    x[...] = d + 1
    return x, ns.max(d), d


def chained(ns, x, y):
    z = x + y
    z += 1
    return z, z - ns.sum(z)


def alone(ns, x, y):
    return x * y, ns.sum(x)


def on_elements(ns, x, y):
    old = x[2]
    x[2] += y[3]
    return x, old


PROGRAMS = [in_place, with_readers_and_a_total, overlapping, into_another, chained]
PROGRAMS += [alone, on_elements]


def survives(device, program, trouble):
    """Troubles the start of the work at each point in turn, and gives the number of points."""
    want = program(np, HOST.copy(), HOST.copy())
    for point in itertools.count(-1):  # nothing at first, which compiles
        results = program(xp, *(xp.asarray(HOST, device=device) for _ in range(2)))
        with trouble(point) as happened:
            gk.eval(*results[::-1])
        assert [np.asarray(x).tolist() for x in results] == [x.tolist() for x in want], point
        if point >= 0 and not happened:
            return point


@contextlib.contextmanager
def ctrl_c(point):
    events, happened = itertools.count(), []

    def watch(frame, event, argument):
        # Python looks for signals as a function starts, and after a call into C.
        in_gk = "gk" in frame.f_globals.get("__name__", "gk")
        if event in ("call", "c_return") and in_gk and not happened:
            if frame.f_code.co_name != "__del__" and next(events) == point:
                happened.append(True)
                signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # Python drops an interrupt that comes during a collection
    sys.setprofile(watch)
    try:
        yield happened
    except KeyboardInterrupt:
        assert happened
    finally:
        sys.setprofile(None)
        gc.enable()
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("program", PROGRAMS)
def test_ctrl_c_at_any_point(real_device, program):
    assert survives(real_device, program, ctrl_c) > 20


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_while_recording_or_reading_leaves_no_lock_held(real_device):
    x, y = (xp.asarray(HOST, device=real_device) for _ in range(2))
    locks = pending.backlog.lock, real_device._backend.lock
    for point in itertools.count(-3):  # nothing at first, which compiles
        earlier = x + 0
        want = np.asarray(x)
        with ctrl_c(point) as happened:
            x[1:] = y[1:] * int(x[0] + y[1]) + point
        assert not any(lock._is_owned() for lock in locks), point
        assert_same(earlier, want)
        assert np.asarray(x).tolist() in (want.tolist(), [0, *(HOST[1:] + point)])
        if point >= 0 and not happened:
            break
    assert point > 50


@pytest.mark.parametrize("program", PROGRAMS[1:])
def test_no_memory_at_any_point(real_device, program, monkeypatch):
    @contextlib.contextmanager
    def no_memory(point):
        calls, happened, take = itertools.count(), [], Pool.take

        def refuse(*args):
            if next(calls) == point:
                happened.append(True)
                raise gk.OutOfMemoryError("none left")
            return take(*args)

        with monkeypatch.context() as patch, contextlib.suppress(gk.OutOfMemoryError):
            patch.setattr(Pool, "take", refuse)
            yield happened

    assert survives(real_device, program, no_memory) > 0


@pytest.fixture
def cramped(monkeypatch):
    """A device with room for two and a half arrays of 8,192 doubles."""
    device = gk.device("reference")._with_target(tuned_from=0)
    backend, allocate = device._backend, device._backend.allocate
    backend.pool.empty()
    room = backend.pool.reserved + 5 * 32768
    monkeypatch.setattr(
        backend,
        "allocate",
        lambda size: allocate(size) if backend.pool.reserved + size <= room else None,
    )
    return device


def test_an_assignment_with_no_room_for_its_copy_fails_at_the_call(cramped):
    x, other = (xp.asarray(np.arange(8192.0), device=cramped) for _ in range(2))
    with pytest.raises(gk.OutOfMemoryError):
        x[1:] = x[:-1] + 1
    other[:2] += 1
    assert_same((x, other[:3]), (np.arange(8192.0), [1, 2, 2]))


def test_pending_work_gives_up_its_memory_when_there_is_no_other(cramped):
    sums = [xp.sum(xp.asarray(np.full(8192, k), device=cramped)[:4]) for k in range(6)]
    assert [int(total) for total in sums] == [4 * k for k in range(6)]


def test_an_assignment_outlives_a_reader_that_cannot_start():
    x = xp.arange(3, device="reference")
    huge = xp.broadcast_to(x, (1 << 56, 3)) + 1
    x += 1
    with pytest.raises(gk.OutOfMemoryError):
        gk.eval(x)
    del huge
    assert_same(x, [1, 2, 3])


@pytest.mark.parametrize("key", [([1, 0], [7, 2]), ([7, 0], [1, 2]), ([-3, 0], [-4, 2])])
def test_a_bad_position_writes_no_other_element(device, key):
    x = xp.asarray(np.zeros((2, 3), int), device=device)
    with raises(gk.BoundsError, "out of bounds"):
        x[key] = 5
    assert not np.asarray(x).any()
    with pytest.raises(gk.BoundsError):
        x[tuple(xp.asarray(k, device=device) for k in key)] = 5
        device.synchronize()
    assert not np.asarray(x).ravel()[[0, 1, 3, 4, 5]].any()
