"""Devices, forks, threads, interrupts and leaks."""

import contextlib
import gc
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import gk
import numpy as np
import pytest
from harness import assert_same, raises
from runtime_helpers import KERNELS, floats, kernels, python

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def test_loading_opens_no_device():
    out, _ = python("import sys; print({'pyopencl', 'cupy', 'cuda'} & set(sys.modules))")
    assert out == "set()"


def test_specs():
    devices = gk.devices()
    assert devices[-1] is gk.device("reference")
    for device in devices:
        assert gk.device(str(device)) is gk.device(device) is pickle.loads(pickle.dumps(device))
        assert device.name and str(device).startswith(device.backend)
    with raises(gk.DeviceError, "'gpu'", "'opencl:gpu'"):
        gk.load(KERNELS, device="gpu")
    with raises(gk.DeviceError, "'opencl:99'"):
        gk.device("opencl:99")


def test_without_drivers_there_is_one_warning():
    out, errors = python("""
        import sys
        sys.modules["pyopencl"] = sys.modules["cupy"] = None
        print(m.total(np.ones(3)), m.total(np.ones(4)), gk.device())
    """)
    assert out == "3.0 4.0 reference"
    assert errors.count("RuntimeWarning") == 1 and "pip install" in errors


@pytest.mark.slow
@linux
def test_fork(real_device):
    out, _ = python(
        """
        import os, signal, sys
        def in_child(work):
            if os.fork() == 0:
                signal.alarm(60)
                try:
                    print(work(), flush=True)
                except gk.DeviceError as error:
                    print("spawn" in str(error), flush=True)
                sys.exit()
            assert os.wait()[1] == 0
        in_child(lambda: m.total(np.ones(3)))
        x = gk.zeros(3, np.int32)
        m.add(x), m.add(x)
        m.churn(gk.zeros(64, np.uint32), 2_000_000)  # under way at the first fork
        for work in (lambda: m.add(x), x.__array__, lambda: m.total(np.ones(3)), gk.Stream):
            in_child(work)
        print(x)
        """,
        real_device,
    )
    assert out.split("\n") == ["3.0", "True", "True", "True", "True", "[2 2 2]"]


@contextlib.contextmanager
def _switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def test_eight_threads_share_a_kernel(real_device):
    m = gk.load(KERNELS)
    shared = gk.zeros(1, np.int64, device=real_device)

    def work(k):
        own = gk.zeros(1, np.int64, device=real_device)
        for n in range(10_000):
            m.count(own if n % 2 else shared, k + n % 3)
        return int(own[0])

    with _switching_often(), ThreadPoolExecutor(8) as pool:
        totals = list(pool.map(work, range(8)))
    assert totals == [4 * sum(k + n % 3 for n in range(1, 10_000, 2)) for k in range(8)]
    assert int(shared[0]) == 4 * sum(k + n % 3 for k in range(8) for n in range(0, 10_000, 2))


def test_a_profiled_thread_takes_turns_with_the_others(real_device):
    m, x = kernels(), gk.zeros(64, np.uint32, device=real_device)

    def work(scope):
        with scope():
            for _ in range(300):
                m.churn(x, 20_000)

    with _switching_often(), ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [gk.profile, contextlib.nullcontext]))
    assert_same(x, [600] * 64)


def test_threads_with_streams_of_their_own(device):
    m, x = kernels(), gk.asarray(floats(100), device=device)

    def work(k):
        with gk.Stream(device):
            y = gk.zeros(100, np.float32)
            totals = []
            for _ in range(30):
                m.axpy(k, x, y)
                totals.append(m.total(m.doubled(y)))
            return [float(total) for total in totals]

    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(work, range(4)))
    assert_same(np.array(totals), 9900.0 * np.outer(range(4), range(1, 31)))


def test_memory_that_the_garbage_collector_frees_with_its_stream(real_device):
    m, x = kernels(), gk.asarray(floats(100), device=real_device)
    for _ in range(40):
        with gk.Stream(real_device) as stream:
            cycle = [m.doubled(x), m.doubled(x)]
            stream.record()
            cycle += [m.doubled(x), cycle]
    del cycle, stream
    gc.collect()
    for doubled in [m.doubled(x) for _ in range(120)]:
        assert_same(doubled, 2 * floats(100))


@linux
def test_ctrl_c_leaves_the_process_usable(real_device):
    out, _ = python(
        """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        x, y = gk.full(100, 1, "f4"), gk.zeros(100, "f4")
        def work():
            m.smooth(y, 3), m.axpy(0.0, x, y), float(m.total(x)), m.total(np.ones(9, "f4"))
        work()
        for k in range(60):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002 + k * 1e-5)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    work()
                signal.pthread_sigmask(signal.SIG_BLOCK, [])  # runs a pending handler
            except KeyboardInterrupt:
                pass
            z = gk.zeros(100, "f4")
            m.axpy(2.0, x, z)
            assert float(m.total(z)) == 200
        print("usable")
        """,
        real_device,
    )
    assert out == "usable"


@linux
def test_ctrl_c_leaves_no_lock_held(real_device):
    out, _ = python(
        """
        import signal, threading
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        x = gk.full(100, 1, "f4")
        def work():
            m.axpy(0.0, x, x), m.doubled(x), x + x
        work()
        for k in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + k * 1e-7)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    work()
                signal.pthread_sigmask(signal.SIG_BLOCK, [])  # runs a pending handler
            except KeyboardInterrupt:
                pass
        other = threading.Thread(target=work, daemon=True)
        other.start()
        other.join(30)
        print("hangs" if other.is_alive() else "runs")
        """,
        real_device,
    )
    assert out == "runs"


@pytest.mark.slow
@pytest.mark.parametrize("has_home", [True, False])
def test_opening_devices_leaves_the_environment_as_it_was(has_home, tmp_path):
    (tmp_path / "file").touch()
    unset = ["GK_CACHE_DIR", "XDG_CACHE_HOME", "POCL_CACHE_DIR", "CUPY_CACHE_DIR"]
    homeless = {"HOME": tmp_path / "file" / "home", **dict.fromkeys(unset)}
    code = """
        import os
        before = dict(os.environ)
        print(len(gk.devices()), dict(os.environ.items() ^ before.items()))
    """
    out, _ = python(code, **({} if has_home else homeless))
    assert out == f"{len(gk.devices())} {{}}"


GROWTH = """
import gc
def resident():
    gk.device().synchronize()
    gc.collect()
    info = gk.device().memory_info()
    return int(open("/proc/self/statm").read().split()[1]) * 4096 + info.used + info.pooled
def growth(work, warm, rounds):
    for k in range(warm):
        work(k)
    before = resident()
    for k in range(warm, warm + rounds):
        work(k)
    print(resident() - before)
"""


@pytest.mark.slow
@linux
def test_launches_do_not_leak(real_device):
    code = """
x, y = gk.full(64, 1, "f4"), gk.zeros(64, "f4")
def work(k):
    for n in range(500):
        m.axpy(float(n), x, y)
        total = m.total(x)
    float(total)
growth(work, 10, 100)
"""
    assert int(python(GROWTH + code, real_device)[0]) < 4 << 20


@pytest.mark.slow
@linux
def test_modules_do_not_leak(real_device):
    code = """
x = gk.zeros(64, "i4")
def work(k):
    source = f"kernel f(x: mut i32[n]):\\n    for i in parallel(n):\\n        x[i] += {k % 3}"
    gk.compile(source).f(x)
    gk.device().synchronize()
    if k % 10 == 0:
        gc.collect()
growth(work, 60, 200)
"""
    assert int(python(GROWTH + code, real_device)[0]) < 16 << 20
