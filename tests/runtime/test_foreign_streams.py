"""Calls that run on another library's stream (runtime/core/foreign.py).

The earlier work is always slow, so a missing wait gives old values. `Pretend` is a library made of
gk's own queues, so that the rules are tested with no GPU too.
"""

import contextlib
import ctypes
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import gk
import numpy as np
import pytest
from gk.runtime.arrays import direct, exchange
from gk.runtime.core import foreign, scope
from gk.runtime.core.memory import Block
from gk.runtime.core.queue import Peer
from harness import assert_same, raises
from runtime_helpers import floats, kernels

N = 64


def slow(device):
    """Rounds that keep `churn` busy for a few milliseconds."""
    return 1_000_000 if device.is_gpu else 50_000


class Pretend(Peer):
    class Array:
        def __init__(self, library, memory):
            self.library, self.memory = library, memory

        def view(self, direct=True):
            memory = self.memory
            block = Block(memory.block.handle, memory.address, memory.block.size, owner=self)
            block.peer = self.library
            return gk.Array.over(
                memory.layout, block, memory.address, (self, self) if direct else None
            )

    def __init__(self, device):
        self.device, self.backend, self.local = device, device._backend, threading.local()
        self.default = self.new_stream()

    def stream(self):
        return getattr(self.local, "stream", self.default)

    def before(self, queue):
        queue.follow(self.stream().queue.mark)

    def after(self, queue):
        self.stream().queue.follow(queue.mark)

    def bytes_to_hold(self, lease):
        return lease[0].memory.nbytes

    def new_stream(self):
        return foreign.ForeignStream(self.backend.new_queue())

    @contextlib.contextmanager
    def on(self, stream):
        outer, self.local.stream = self.stream(), stream
        yield
        self.local.stream = outer

    def array(self, host):
        memory = gk.asarray(host, device=self.device)
        self.device.synchronize()
        return self.Array(self, memory)

    def wrap(self, x):
        return x.view(direct=False)

    def add_slowly(self, x):
        with scope.diverted(self.stream().queue):
            kernels().churn(x.memory, slow(self.device))

    def read(self, x):
        self.stream().queue.finish()
        return x.memory.host_view().copy()

    def allocation(self, x):
        return x


class PyTorch:
    def __init__(self, device):
        self.device, self.torch = device, pytest.importorskip("torch")
        self.new_stream, self.on = self.torch.cuda.Stream, self.torch.cuda.stream
        self.wrap = gk.asarray

    def array(self, host):
        x = self.torch.tensor(host, device="cuda")
        self.torch.cuda.synchronize()
        return x

    def add_slowly(self, x):
        self.torch.cuda._sleep(20_000_000)
        x.view(self.torch.int32).add_(1)

    def read(self, x):
        return x.cpu().numpy()

    def allocation(self, x):
        return x.untyped_storage()


class CuPy:
    def __init__(self, device):
        self.device, self.cupy, self.wrap = device, pytest.importorskip("cupy"), gk.asarray
        code = "long long t = clock64(); while (clock64() - t < 2e7); y += 1;"
        self.add_slowly = self.cupy.ElementwiseKernel("", "uint32 y", code)

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def on(self, stream):
        return stream

    def array(self, host):
        x = self.cupy.asarray(host)
        self.cupy.cuda.Device().synchronize()
        return x

    def read(self, x):
        return x.get()


@pytest.fixture(params=[Pretend, PyTorch, CuPy])
def library(request, real_device, monkeypatch):
    if real_device.is_gpu if request.param is Pretend else real_device.backend != "cuda":
        pytest.skip("the pretended library needs a CPU, and the real ones need CUDA")
    monkeypatch.setitem(direct.views, Pretend.Array, Pretend.Array.view)
    streams = real_device._backend.foreign
    yield request.param(real_device)
    real_device.synchronize()
    if request.param is Pretend:
        streams.take_turn(real_device._backend.queue)
        streams.queues.clear()


@pytest.fixture(params=["argument", "wrapped"])
def passed(request, library):
    """Gives what a kernel is passed for one of the library's arrays."""
    return library.wrap if request.param == "wrapped" else lambda x: x


@pytest.fixture(params=["default stream", "side stream"])
def either_stream(request, library):
    side = request.param == "side stream"
    with library.on(library.new_stream()) if side else contextlib.nullcontext():
        yield


def zeros(library):
    return library.array(np.zeros(N, np.uint32))


def churn(library, x):
    kernels().churn(x, slow(library.device))


# Each test takes several turns, because a first call compiles, and that takes long enough to hide
# a missing wait.
TURNS = (1, 2, 3)


def test_a_call_is_in_order_with_its_owners_work(library, passed, either_stream):
    x, y = zeros(library), zeros(library)
    a, b = passed(x), passed(y)
    for k in TURNS:
        library.add_slowly(x)
        kernels().axpy(1, a, b)
        churn(library, b)
        assert_same(library.read(y), [sum(range(k + 1)) + k] * N)


def test_repeated_calls_need_no_events(library, passed, either_stream, monkeypatch):
    x, y = passed(library.array(floats(N))), passed(sums := library.array(floats(N)))
    own = gk.zeros(N, np.float32, device=library.device)
    backend, events = library.device._backend, []

    def calls():
        for _ in range(100):
            kernels().axpy(1, x, y)
            kernels().axpy(1, x, own)

    def watched(method):
        return lambda *args, **named: (events.append(method), method(*args, **named))[1]

    calls()
    with monkeypatch.context() as patch:
        for owner in (type(backend.queue), type(backend)):
            for name in {"record_event", "_link"} & set(dir(owner)):
                patch.setattr(owner, name, watched(getattr(owner, name)))
        calls()
    assert not events
    assert_same((library.read(sums), own), (201 * floats(N), 200 * floats(N)))


def test_calls_stay_in_order_when_the_current_stream_changes(library, passed):
    x, first, second = passed(zeros(library)), library.new_stream(), library.new_stream()
    for k in TURNS:
        with library.on(first):
            churn(library, x)
        with library.on(second):
            total = kernels().total(x)
            churn(library, x)
        assert (int(kernels().total(x)), int(total)) == (2 * k * N, (2 * k - 1) * N)


def test_a_copy_under_another_stream_follows_a_call(library, passed):
    x, first, second = zeros(library), library.new_stream(), library.new_stream()
    a, b = passed(x), library.wrap(x)
    for k in TURNS:
        with library.on(first):
            churn(library, a)
        with library.on(second):
            assert_same(b, [k] * N)


def test_gks_own_arrays_keep_their_order(library, passed, either_stream):
    x, y = library.array(np.ones(N, np.uint32)), zeros(library)
    a, b = passed(x), passed(y)
    own, stream = gk.zeros(N, np.uint32, device=library.device), gk.Stream(library.device)
    want = 0
    for k, where in enumerate([contextlib.nullcontext(), stream] * 2):
        with where:
            churn(library, own)
        kernels().axpy(1, own, b)  # reads what gk wrote
        library.add_slowly(y)
        kernels().axpy(1, a, own)
        with where:
            total = kernels().total(own)  # reads what the foreign stream wrote
        want += 2 * k + 2
        assert int(total) == (2 * k + 2) * N
        assert_same(library.read(y), [want] * N)


def test_lazy_work_comes_before_a_call_that_conflicts_with_it(library, passed):
    x = library.array(np.ones(N, np.uint32))
    a, own = passed(x), gk.zeros(N, np.uint32, device=library.device)
    for k in TURNS:
        kernels().axpy(1, a, own)
        old = own * 2
        kernels().axpy(1, a, own)
        own += 1
        kernels().axpy(1, a, own)
        assert_same((old, own), ([8 * k - 6] * N, [4 * k] * N))


def test_a_result_is_not_reused_while_it_is_being_written(library, passed, either_stream):
    x, busy = passed(library.array(floats(N))), zeros(library)
    for _ in TURNS:
        library.add_slowly(busy)
        kernels().doubled(x)  # its memory goes back to the pool at once
        with gk.Stream(library.device):
            blank = [gk.zeros(N, np.float32) for _ in range(12)]
        kept = kernels().doubled(x)
        assert_same((kept, *blank), (2 * floats(N), *[np.zeros(N, np.float32)] * 12))


def test_an_explicit_stream_is_in_order_with_the_owners(library, passed, either_stream):
    x, stream = zeros(library), gk.Stream(library.device)
    a = passed(x)
    for k in TURNS:
        churn(library, a)
        with stream:
            churn(library, a)
        total = kernels().total(a)
        assert_same(library.read(x), [2 * k] * N)
        assert int(total) == 2 * k * N


def test_a_replay_is_in_order_with_calls(library, passed):
    x, side = zeros(library), library.new_stream()
    a = passed(x)
    churn(library, a)
    with gk.record(library.device) as graph:
        churn(library, a)
    for k in TURNS:
        with library.on(side):
            churn(library, a)
        graph.replay()
        with library.on(side):
            assert int(kernels().total(a)) == (2 * k + 1) * N


def test_a_copy_that_is_a_kernel_is_waited_for(library):
    x, side = zeros(library), library.new_stream()
    source, to = library.wrap(x)[::2], library.wrap(y := zeros(library))[::2]
    for k in TURNS:
        with library.on(side):
            library.add_slowly(x)
            gk.copy(to, source) if k == 2 else gk.copy(to, source, wait=False).synchronize()
        assert_same(library.read(y), [k, 0] * (N // 2))


def test_memory_is_held_until_its_call_has_ended(library, passed, either_stream):
    if isinstance(library, CuPy):
        pytest.skip("its allocations have no weak references, so only the next test covers it")
    busy = zeros(library)
    for _ in TURNS:
        x = zeros(library)
        held, a = weakref.ref(library.allocation(x)), passed(x)
        library.add_slowly(busy)
        total = kernels().total(a)
        del x, a
        assert held() is not None
        assert int(total) == 0
        assert held() is None


@pytest.mark.parametrize("size", [N, 1 << 20])  # a large tensor is not held, but recorded
def test_dropped_memory_is_not_reused_by_its_allocator_too_soon(library, passed, size):
    if isinstance(library, Pretend):
        pytest.skip("it has no allocator")
    side, busy, ones = library.new_stream(), zeros(library), np.ones(size, np.uint32)
    module = library.torch if isinstance(library, PyTorch) else library.cupy
    for _ in TURNS:
        like, x = library.array(floats(size)), passed(library.array(ones))  # for the default stream
        with library.on(side):
            library.add_slowly(busy)
            total = kernels().total(x)
        del x
        others = [module.zeros_like(like) for _ in range(20)]
        assert int(total) == size
        del others


def test_held_memory_is_bounded(library, monkeypatch):
    streams = library.device._backend.foreign
    arrays = [zeros(library) for _ in range(3 * foreign.MOST_HELD)]
    for x in arrays:
        kernels().churn(x, 1)
        library.read(x)  # so the call has ended, though gk has not waited
    assert sum(len(held) for _, held in streams.held) <= foreign.MOST_HELD + 1
    monkeypatch.setattr(foreign, "MOST_HELD_BYTES", 100)
    for x in arrays[:3]:
        kernels().churn(x, 1)
        library.read(x)
    assert sum(len(held) for _, held in streams.held) <= 1


def test_a_failure_is_raised_as_on_the_default_stream(library, passed, either_stream):
    x, at = passed(library.array(floats(4))), passed(library.array(np.int32([77])))
    y, own = passed(library.array(floats(1))), gk.zeros(1, np.float32, device=library.device)
    unrelated = gk.zeros(1, device=library.device)
    for wait in [lambda: np.asarray(unrelated), library.device.synchronize, own.item]:
        with raises(gk.BoundsError, "77"):
            kernels().gather(x, at, y)  # the library would read y without asking
        kernels().gather(x, at, own)
        with raises(gk.BoundsError, "77"):
            wait()


def test_one_wait_names_the_failures_on_both_streams(library):
    x, at = library.array(floats(4)), library.array(np.int32([77]))
    hosts = floats(4), np.int32([88]), floats(1), floats(1)
    own, far, y, z = (gk.asarray(a, device=library.device) for a in hosts)
    kernels().gather(x, at, y)
    kernels().gather(own, far, z)
    with pytest.raises(gk.BoundsError, match=r"(?s)77.*failed too.*88"):
        library.device.synchronize()


def test_threads_with_their_own_streams_share_an_array(library, passed):
    ones, sums = library.array(np.ones(N, np.uint32)), zeros(library)
    x, y, turn = passed(ones), passed(sums), threading.Lock()

    def work(stream):
        mine = zeros(library)
        with library.on(stream):
            for k in range(60):
                kernels().axpy(1, x, mine)
                with turn:
                    kernels().churn(y, slow(library.device) // 100 * (k % 2))
            return library.read(mine)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(work, [library.new_stream() for _ in range(3)]))
    assert_same((*results, library.wrap(sums)), (*[[60] * N] * 3, [180] * N))


# What only the real libraries can show


@pytest.fixture
def cupy(cuda_device):
    return pytest.importorskip("cupy")


@pytest.fixture
def torch(cuda_device):
    return pytest.importorskip("torch")


def test_a_direct_view_agrees_with_the_protocols(cupy, torch):
    names = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
    for name in [*names.split(), "complex64", "complex128"]:
        tensor = torch.empty((6, 10), dtype=getattr(torch, name), device="cuda")
        array = cupy.empty((6, 10), name)
        views = [v for a in (tensor, array) for v in (a, a.T, a[1:, 3::2], a[2], a[2, 3])]
        views += [tensor[0].expand(3, 10), array[::-1, ::-3], cupy.broadcast_to(array[0], (3, 10))]
        for theirs in views:
            quick, usual = direct.view(theirs), exchange.adopt(theirs)
            assert (quick.layout, quick.address) == (usual.layout, usual.address)
            assert quick.block.peer is usual.block.peer


def test_refusals_hold_once_the_call_is_known(cupy, torch):
    m, x, y = kernels(), torch.ones(4, device="cuda"), torch.ones(4, device="cuda")
    z, rows = torch.ones(4, dtype=torch.complex64, device="cuda") * 1j, cupy.ones((2, 4), "f4")
    for _ in TURNS:
        m.axpy(1.0, x, y), m.axpy(1.0, x, z.imag), m.axpy(1.0, rows[0], rows[1])
        m.axpy(1.0, y[:1].expand(4), x)
    assert_same(m.doubled(z.conj().imag), -2 * z.imag.cpu().numpy())
    with raises(ValueError, "'y' is written", "conj()"):
        m.axpy(1.0, x, z.conj().imag)
    with raises(ValueError, "broadcast"):
        m.axpy(1.0, x, y[:1].expand(4))
    for whole in (torch.ones(12, device="cuda"), cupy.ones(12, "f4")):
        m.axpy(1.0, whole[:4], whole[4:8]), m.axpy(1.0, whole[:8], cupy.ones(8, "f4"))
        with raises(ValueError, "overlaps"):
            m.axpy(1.0, whole[:8], whole[4:])
    with raises(ValueError, "another device"):
        m.axpy(1.0, x, gk.zeros(4, np.float32, device="reference"))
    with raises(BufferError, "layout"):
        m.total(x.to_sparse())


def test_a_tensor_is_read_afresh_at_each_call(torch):
    m, x = kernels(), torch.ones(4, device="cuda")
    assert [float(m.total(x)) for _ in TURNS] == [4] * 3
    assert float(m.total(x.resize_(4000).fill_(2))) == 8000
    assert float(m.total(x.set_(torch.full((4,), 3.0, device="cuda")))) == 12
    x.data = torch.full((4,), 5, device="cuda")
    assert m.total(x).item() == 20


def test_a_large_tensor_is_not_held_unless_another_library_allocated_it(cupy, torch):
    m, size = kernels(), 1 << 20
    with torch.inference_mode():
        frozen = torch.ones(size, device="cuda")
    for x in (frozen, torch.ones(size, device="cuda", requires_grad=True)):
        assert [float(m.total(x)) for _ in TURNS] == [size] * 3
    assert x._version == 0
    for make, is_held in [
        (lambda: torch.ones(size, device="cuda"), False),
        (lambda: torch.from_dlpack(cupy.ones(size, "f4")), True),
    ]:
        storage = weakref.ref((x := make()).untyped_storage())
        total = m.total(x)
        del x
        assert (storage() is not None, float(total)) == (is_held, size)


def test_every_call_tells_autograd_of_its_write(torch):
    class Subclass(torch.Tensor):
        pass

    x = torch.ones(4, device="cuda")
    for y in (x + 1, torch.nn.Parameter(x + 1), (x + 1).as_subclass(Subclass)):
        for passed in [y] * 3 + [gk.asarray(y)] * 3:
            before = y._version
            kernels().axpy(1.0, x, passed)
            assert y._version > before
        assert (y.tolist(), x._version) == ([8] * 4, 0)


@pytest.mark.parametrize("side", [False, True])
def test_two_libraries_in_one_call(cuda_device, side):
    one, other = PyTorch(cuda_device), CuPy(cuda_device)
    x, y = zeros(one), zeros(other)
    with one.on(one.new_stream()) if side else contextlib.nullcontext():
        for k in TURNS:
            one.add_slowly(x)
            kernels().axpy(1, x, y)
            assert_same(other.read(y), [k * (k + 1) // 2] * N)
        for _ in TURNS:
            before = one.read(x)
            other.add_slowly(y)
            kernels().axpy(1, y, x)
            assert_same(one.read(x), before + other.read(y))


def test_a_stream_that_may_be_destroyed_is_not_kept(cuda_device, cupy, torch):
    class Protocol:
        def __cuda_stream__(self):
            return 0, handle

    runtime, queues = cupy.cuda.runtime, cuda_device._backend.foreign.queues
    handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
    wrappers = [
        (PyTorch(cuda_device), torch.cuda.ExternalStream(handle)),
        (CuPy(cuda_device), cupy.cuda.Stream.from_external(Protocol())),
        (CuPy(cuda_device), cupy.cuda.Stream(ptds=True)),
    ]
    for library, stream in wrappers:
        x, count = zeros(library), len(queues)
        with library.on(stream):
            for k in TURNS:
                library.add_slowly(x)
                churn(library, x)
                assert_same(library.read(x), [2 * k] * N)
        assert len(queues) == count


def test_a_dropped_cupy_stream_lasts(cuda_device):
    library = CuPy(cuda_device)
    x = zeros(library)
    for _ in TURNS:
        with library.new_stream():
            churn(library, x)
        gc.collect()
    assert int(kernels().total(x)) == 3 * N
    cuda_device.synchronize()


def test_a_call_is_refused_while_its_owner_captures_a_graph(torch):
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    kernels().fall(y := x + 1), kernels().fall(y)
    with torch.cuda.graph(graph):
        x += 1
        with raises(gk.Error, "PyTorch is capturing"):
            kernels().fall(y)
    graph.replay()
    assert float(kernels().total(x)) == 8


def test_a_loop_runs_as_a_graph_on_the_owners_stream(cuda_device, torch):
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            x = torch.empty(N, device="cuda")
            for _ in range(4):
                kernels().smooth(x.fill_(2.0**-120), 200)
                assert x.tolist() == [2.0**80] * N
                assert int(kernels().shrink(x)) == 80
                assert x.tolist() == [1] * N


def test_a_call_works_whichever_context_is_current(cuda_device):
    """Stream 0 means the default stream of the current context, which may be another device's."""
    library, driver = CuPy(cuda_device), cuda_device._backend.driver
    x, context = zeros(library), ctypes.c_void_p()
    for k in TURNS:
        library.add_slowly(x)
        with ThreadPoolExecutor(1) as pool:  # a new thread has no context
            pool.submit(churn, library, x).result()
        assert_same(library.read(x), [2 * k] * N)
    assert driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    library.add_slowly(x)
    driver.cuCtxPushCurrent_v2(context)
    try:
        churn(library, x)
    finally:
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    assert_same(library.read(x), [8] * N)
    driver.cuCtxDestroy_v2(context)


def test_a_raw_stream_can_be_a_queue(cuda_device):
    library = CuPy(cuda_device)
    x, stream = zeros(library), library.new_stream()
    queue = cuda_device._backend.queue_on(stream.ptr, stream)
    own = gk.zeros(N, np.uint32, device=cuda_device)
    for k in TURNS:
        with stream, scope.diverted(queue):
            library.add_slowly(x)
            kernels().axpy(1, x, own)
        assert queue in {mark.queue for mark, _ in own.block.uses}
        assert_same(own, [k * (k + 1) // 2] * N)
