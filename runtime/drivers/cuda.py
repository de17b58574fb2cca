"""The CUDA driver: CuPy's bindings for most calls, and libcuda itself for those that they lack.

All work is in the device's primary context, which CuPy, PyTorch and JAX use too. gk's own streams
are non-blocking, so nothing is ordered by way of the legacy default stream.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache as once
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from ...codegen.plan import Entry
from ...codegen.target import Target, with_ptx
from ...dsl import ir
from ...dsl.errors import DeviceError, OutOfMemoryError
from ...dsl.signature import Math
from ...dsl.types import I64
from .. import cache, values
from ..core.array import Array
from ..core.backend import Candidate, Grid, host_bytes, starting_driver
from ..core.memory import Block
from ..core.queue import Host, Queue, Runner, Step
from ..launch.launcher import ArgumentText, CompilingBackend, Launcher
from . import cuda_graphs, cuda_peers, environment, nvrtc, selftest

_OUT_OF_MEMORY = 2  # in both the driver's and the runtime's numbering
_NOT_READY = 600
_MOST_DYNAMIC_SHARED = 8  # a function's attribute
_GRID = struct.Struct("=3I")  # packing one tests that it fits the driver's types
_ONE = ir.Const(I64, 1)
_GATE = Entry("gate", (), (), 1, (_ONE, _ONE, _ONE))


@once
def _libraries() -> tuple[Any, Any]:
    """libcuda, and `cupy.cuda`."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        raise DeviceError("no NVIDIA driver is installed") from None
    if not hasattr(driver, "cuLaunchKernelEx"):
        raise DeviceError("the NVIDIA driver is older than CUDA 12; update it")
    usual = Path(os.path.expanduser("~/.cupy/kernel_cache"))
    try:
        with environment.setting(environment.writable_cache("CUPY_CACHE_DIR", usual)):
            return driver, importlib.import_module("cupy.cuda")
    except (ImportError, OSError) as error:
        raise DeviceError(f"CuPy cannot be imported ({error}); {nvrtc.INSTALL}") from None


def _check(status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        _libraries()[0].cuGetErrorName(status, ctypes.byref(name))
        kind = OutOfMemoryError if status == _OUT_OF_MEMORY else DeviceError
        raise kind(f"the CUDA driver failed: {(name.value or b'').decode()} ({status})")


class _Owned:
    """A driver's handle, which is destroyed with this object."""

    def __init__(self, backend: Cuda, handle: int, destroy: Callable[[int], None]) -> None:
        self.backend, self.handle, self._destroy = backend, handle, destroy

    def __del__(self) -> None:
        if not self.backend.closed:
            with contextlib.suppress(DeviceError):
                self.backend.call(self._destroy, self.handle)


# When the garbage collector frees a cycle that holds an array, the array's block goes back to the
# pool. The block still lists the streams and events that its next user must wait for, but their
# finalisers may have run. So a stream is kept for reuse and never destroyed, and a destroyed event
# is replaced by a new one on the same stream.


class _Event(_Owned):
    def __init__(self, backend: Cuda, handle: int, stream: int) -> None:
        super().__init__(backend, handle, backend.runtime.eventDestroy)
        self.stream, self.destroyed = stream, False

    def __del__(self) -> None:
        self.destroyed = True
        super().__del__()


class _Call:
    """An entry point, and a buffer for its arguments. `pointers` is the list of their addresses."""

    def __init__(self, backend: Cuda, program: Any, entry: Entry, sizes: Sequence[int]) -> None:
        self._backend, self._program = backend, program
        self._function = backend.call(program.module.get_function, entry.name)
        self.block = (entry.threads, 1, 1, entry.extra_shared)
        if entry.extra_shared:
            allow = backend.driver.cuFuncSetAttribute
            function = ctypes.c_void_p(self._function.ptr)
            _check(backend.call(allow, function, _MOST_DYNAMIC_SHARED, entry.extra_shared))
        self.offsets, end = [], 0
        for size in sizes:
            self.offsets.append(end)
            end += -(-size // 8) * 8
        self.buffer = (ctypes.c_uint64 * max(end // 8, 1))()
        base = ctypes.addressof(self.buffer)
        self._pointers = (ctypes.c_void_p * (len(sizes) + 1))(*(base + at for at in self.offsets))
        self.function: int = self._function.ptr
        self.pointers = ctypes.addressof(self._pointers)

    def as_node(self, grid: Grid) -> bytes:
        """The parameters of a graph's node. The driver copies the arguments when it is added."""
        return cuda_graphs.KERNEL_NODE.pack(self.function, *grid, *self.block, self.pointers)

    def retry(self, grid: Grid, stream: int) -> None:
        """Repeats a failed launch with the context current, and raises if it fails again.

        The usual reason is that this thread had no context, or another device's.
        """
        backend = self._backend
        backend.call(backend.launch, self.function, *grid, *self.block, stream, self.pointers, 0)


class _Launch(cuda_graphs.Node):
    """A step that launches one entry point."""

    def __init__(self, call: _Call, grid: Grid, data: Sequence[bytes]) -> None:
        _GRID.pack(*grid)
        self._call, self._grid = call, grid
        for offset, item in zip(call.offsets, data, strict=True):
            struct.pack_into(f"{len(item)}s", call.buffer, offset, item)

    def __call__(self, queue: Any) -> None:
        call = self._call
        try:
            queue.backend.launch(
                call.function, *self._grid, *call.block, queue.handle, call.pointers, 0
            )
        except queue.backend.errors:
            call.retry(self._grid, queue.handle)

    def add(self, builder: cuda_graphs.Builder, graph: int, after: Sequence[int]) -> int:
        return builder.kernel(graph, after, self._call.as_node(self._grid))


class _Repeat(cuda_graphs.Node):
    """A step that repeats launches on the device. `Backend.repeat` says until when."""

    def __init__(
        self, runner: Runner, steps: Sequence[Any], running: Array, patience: float | None
    ) -> None:
        assert isinstance(runner.backend, Cuda)
        self._backend, self._steps = runner.backend, steps
        self._program = self._backend.gate
        self._start = runner.constant(np.zeros(1, np.uint64))
        nanoseconds = 2**64 - 1 if patience is None else max(int(patience * 1e9), 1)
        cells = (running, runner.fault_cell(), self._start)
        self._arguments = (*(cell.address for cell in cells), nanoseconds)
        self._alone: Step | None = None

    def _gate(self, handle: int, is_first: bool) -> _Launch:
        data = [struct.pack("=Q", word) for word in (handle, is_first, *self._arguments)]
        call = _Call(self._backend, self._program, _GATE, [len(item) for item in data])
        return _Launch(call, (1, 1, 1), data)

    def add(self, builder: cuda_graphs.Builder, graph: int, after: Sequence[int]) -> int:
        return builder.loop(graph, after, self._steps, self._gate)

    def __call__(self, queue: Any) -> None:
        backend = self._backend
        if not backend.call(backend.graphs.capture, queue.handle, self):
            self._alone = self._alone or backend.bundle([self])
            self._alone(queue)


class _Queue(Queue):
    backend: Cuda

    def __init__(self, backend: Cuda, handle: int, owner: object) -> None:
        self._runtime, self.handle, self._owner = backend.runtime, handle, owner
        super().__init__(backend)

    def finish(self) -> None:
        self.backend.call(self._runtime.streamSynchronize, self.handle)

    def record_event(self, timed: bool) -> _Event:
        return self.backend.event_on(self.handle, timed)

    def wait_event(self, event: _Event) -> None:
        if event.destroyed:
            event = self.backend.event_on(event.stream, False)
        self.backend.call(self._runtime.streamWaitEvent, self.handle, event.handle)

    def _copy(self, to: int, source: int, size: int) -> None:
        runtime = self._runtime
        self.backend.call(runtime.memcpyAsync, to, source, size, runtime.memcpyDefault, self.handle)

    def write(self, block: Block, offset: int, host: Host) -> object:
        self._copy(block.address + offset, host.ctypes.data, host.nbytes)
        return host

    def read(self, host: Host, block: Block, offset: int) -> object:
        self._copy(host.ctypes.data, block.address + offset, host.nbytes)
        return host

    def move(self, to: Block, to_offset: int, source: Block, offset: int, size: int) -> None:
        self._copy(to.address + to_offset, source.address + offset, size)

    def clear(self, block: Block, offset: int, size: int) -> None:
        self.backend.call(self._runtime.memsetAsync, block.address + offset, 0, size, self.handle)


class Cuda(CompilingBackend):
    kind = "cuda"
    is_gpu = True
    has_graphs = True

    def __init__(self, ordinal: int) -> None:
        starting_driver()
        self.driver, self._cupy = _libraries()
        self.runtime = runtime = self._cupy.runtime
        # `cuLaunchKernel`. Through ctypes, a launch would take 5% longer.
        self.launch: Callable[..., None] = self._cupy.driver.launchKernel
        self.errors = (runtime.CUDARuntimeError, self._cupy.driver.CUDADriverError)
        self.ordinal, self.spec = ordinal, f"cuda:{ordinal}"
        handle, self._context = ctypes.c_int(), ctypes.c_void_p()
        _check(self.driver.cuDeviceGet(ctypes.byref(handle), ordinal))
        _check(self.driver.cuDevicePrimaryCtxRetain(ctypes.byref(self._context), handle))
        properties = self.call(runtime.getDeviceProperties, ordinal)
        self.name = properties["name"].decode()
        self._total = properties["totalGlobalMem"]
        self.idle_limit = self._total // 4
        across, down, deep = properties["maxGridSize"]
        self._capability = 10 * properties["major"] + properties["minor"]
        target = Target(
            "cuda",
            units=properties["multiProcessorCount"],
            group_limit=properties["maxThreadsPerBlock"],
            grid_limit=(across, down, deep),
            shared_limit=properties["sharedMemPerBlock"],
            extra_shared=properties["sharedMemPerBlockOptin"] - properties["sharedMemPerBlock"],
            argument_limit=4096,
        )
        self.target = with_ptx(target, self._capability)
        version = self.call(runtime.driverGetVersion)
        self._identity = ("cuda", nvrtc.version(), str(version))
        self.has_graph_loops = version >= cuda_graphs.LOOPS_FROM
        self.graphs = cuda_graphs.Builder(self.driver, self._context.value or 0, _check)
        self._spare_streams: list[int] = []
        self._spare_events: list[int] = []  # for `link`
        self.start()
        array = self.queue.allocate(np.dtype(np.float32), (selftest.SIZE,))
        if not selftest.run(self, array, "reinstall the NVIDIA driver").keeps_subnormals:
            self.target = replace(self.target, subnormals=False)

    def start(self) -> None:
        super().start()
        self.peers = cuda_peers.peers(self, self._cupy)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current. On a thread that had no context, it then stays current."""
        pushed = self._enter()
        try:
            yield
        finally:
            if pushed:
                self.driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def _enter(self) -> bool:
        """Makes the context current, and returns whether the caller must pop it."""
        context = ctypes.c_void_p()
        self.driver.cuCtxGetCurrent(ctypes.byref(context))
        if context.value == self._context.value:
            return False
        if context.value is None:
            _check(self.driver.cuCtxSetCurrent(self._context))
            return False
        _check(self.driver.cuCtxPushCurrent_v2(self._context))
        return True

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls into CuPy with this device current, and with gk's errors."""
        self.check()
        pushed = self._enter()
        try:
            return function(*args)
        except self.errors as error:
            full = getattr(error, "status", 0) == _OUT_OF_MEMORY
            raise (OutOfMemoryError if full else DeviceError)(f"{self.spec}: {error}") from None
        finally:
            if pushed:
                self.driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def factorise(self, name: str, arrays: Sequence[Array], options: dict[str, Any]) -> list[Any]:
        """The CuPy arrays that `cupy.linalg.NAME` gives, once its work has ended.

        The arrays are row-major, and their values are ready. CuPy reads them on its own stream.
        """
        cupy, cupyx = map(importlib.import_module, ("cupy", "cupyx"))

        def view(array: Array) -> Any:
            memory = self._cupy.UnownedMemory(array.address, array.nbytes, array, self.ordinal)
            return cupy.ndarray(array.shape, array.dtype, self._cupy.MemoryPointer(memory, 0))

        def run() -> Any:
            # By default CuPy gives garbage for a singular matrix.
            with self._cupy.Device(self.ordinal), cupyx.errstate(linalg="raise"):
                try:
                    return getattr(cupy.linalg, name)(*map(view, arrays), **options)
                finally:
                    self._cupy.get_current_stream().synchronize()

        try:
            found = self.call(run)
        except MemoryError as error:
            raise OutOfMemoryError(f"{self.spec}: linalg.{name}: {error}") from None
        except (ImportError, OSError, RuntimeError) as error:
            wheel = f"cupy-cuda{self.runtime.runtimeGetVersion() // 1000}x[ctk]"
            raise DeviceError(
                f"{self.spec}: CuPy could not run linalg.{name} ({error}). It needs cuSOLVER and "
                f"cuBLAS, which come with the CUDA toolkit or with `pip install '{wheel}'`"
            ) from error
        return list(found) if isinstance(found, tuple) else [found]

    def new_queue(self) -> _Queue:
        try:
            handle = self._spare_streams.pop()
        except IndexError:
            handle = self.call(self.runtime.streamCreateWithFlags, self.runtime.streamNonBlocking)
        return self.queue_on(handle, _Owned(self, handle, self._spare_streams.append))

    def queue_on(self, stream: int, owner: object) -> _Queue:
        """A queue over a raw stream, which must last for as long as the queue holds `owner`.

        Inside `scope.diverted(queue)`, all of gk's work goes to that stream.
        """
        return _Queue(self, stream, owner)

    def event_on(self, stream: int, timed: bool) -> _Event:
        runtime = self.runtime

        def record() -> _Event:
            flags = runtime.eventDefault if timed else runtime.eventDisableTiming
            event = _Event(self, runtime.eventCreateWithFlags(flags), stream)
            runtime.eventRecord(event.handle, stream)
            return event

        event: _Event = self.call(record)
        return event

    def link(self, earlier: int, later: int) -> None:
        """Makes the stream `later` wait for the work so far on the stream `earlier`."""
        if earlier != later:
            self.call(self._link, earlier, later)

    def _link(self, earlier: int, later: int) -> None:
        runtime = self.runtime
        try:
            event = self._spare_events.pop()
        except IndexError:
            event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        runtime.eventRecord(event, earlier)
        runtime.streamWaitEvent(later, event)
        self._spare_events.append(event)  # recording it again does not change this wait

    def is_capturing(self, stream: int) -> bool:
        status = ctypes.c_int()
        self.driver.cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status))
        return status.value != 0

    def has_ended(self, event: _Owned) -> bool:
        # Not through the runtime, which may leave "not ready" as the thread's last error.
        return bool(
            self.call(self.driver.cuEventQuery, ctypes.c_void_p(event.handle)) != _NOT_READY
        )

    def await_event(self, event: _Owned) -> None:
        self.call(self.runtime.eventSynchronize, event.handle)

    def seconds(self, earlier: _Owned, later: _Owned) -> float:
        return float(self.call(self.runtime.eventElapsedTime, earlier.handle, later.handle)) * 1e-3

    def memory(self) -> tuple[int, int]:
        free, total = self.call(self.runtime.memGetInfo)
        return free, total

    def allocate(self, size: int) -> Block | None:
        if size > self._total:
            return None
        try:
            address = self.call(self.runtime.malloc, size)
        except OutOfMemoryError:
            return None
        return Block(None, address, size)

    def release(self, block: Block) -> None:
        self.call(self.runtime.free, block.address)

    def pinned(self, size: int) -> Host:
        address = self.call(self.runtime.hostAlloc, size, self.runtime.hostAllocPortable)
        return host_bytes(address, size, _Owned(self, address, self.runtime.freeHost))

    def cache_entry(self, *key: str) -> cache.Entry:
        return cache.Entry(*self._identity, self.name, *key)

    def build(self, source: str, math: Math) -> Any:
        key = cache.key([*self._identity, *nvrtc.options(math, self._capability), source])
        binary = cache.load(key)
        if binary is None:
            binary = nvrtc.compile_cuda(source, math, self._capability)
            cache.store(key, binary)
        program = _Program(self, self._cupy.function.Module())
        self.call(program.module.load, binary)
        return program

    def freeze(
        self, program: Any, entry: Entry, grid: Grid, arguments: Sequence[Array | bytes]
    ) -> Step:
        data = [a if isinstance(a, bytes) else struct.pack("=Q", a.address) for a in arguments]
        return _Launch(_Call(self, program, entry, [len(item) for item in data]), grid, data)

    def emit(
        self, out: Launcher, program: Any, entry: Entry, grid: str, arguments: list[ArgumentText]
    ) -> list[str]:
        """One `pack_into` and one call. Each run of fixed arguments is packed beforehand."""
        codes = [
            "Q" if argument.type is None else values.code(argument.type) for argument in arguments
        ]
        call = _Call(self, program, entry, [struct.calcsize("=" + code) for code in codes])
        # Runs of adjacent arguments that are all fixed or all varying. Each argument is a `struct`
        # code, an offset and Python for the value.
        runs: list[tuple[bool, list[tuple[str, int, str]]]] = []
        for argument, code, offset in zip(arguments, codes, call.offsets, strict=True):
            if not runs or argument.fixed != runs[-1][0]:
                runs.append((argument.fixed, []))
            runs[-1][1].append(
                (
                    code,
                    offset,
                    f"{argument.text}.address" if argument.type is None else argument.text,
                )
            )
        fields = []
        for fixed, run in runs:
            if fixed:
                start = run[0][1]
                format = values.layout_format([(code, at - start) for code, at, _ in run])
                data = out.prepared(f"{out.packer(format)}({', '.join(text for *_, text in run)})")
                fields.append((f"{struct.calcsize(format)}s", start, data))
            else:
                fields += run
        pack = struct.Struct(values.layout_format([field[:2] for field in fields])).pack_into
        buffer, stream = out.bind(memoryview(call.buffer).cast("B")), out.prepared("q.handle")
        out.prepared(f"{out.bind(_GRID.pack)}(*{grid})")
        sizes = [*(out.prepared(f"{grid}[{axis}]") for axis in range(3)), *map(str, call.block)]
        launch = f"{call.function}, {', '.join(sizes)}, {stream}, {call.pointers}, 0"
        return [
            f"{out.bind(pack)}({buffer}, 0, {', '.join(text for *_, text in fields)})",
            f"try: {out.bind(self.launch)}({launch})",
            f"except {out.bind(self.errors)}: {out.bind(call)}.retry({grid}, {stream})",
        ]

    @cached_property
    def gate(self) -> Any:
        return self.build(cuda_graphs.GATE, "ieee")

    def repeat(
        self, runner: Runner, steps: Sequence[Step], running: Array, patience: float | None
    ) -> Step:
        return _Repeat(runner, steps, running, patience)

    def _captured(self, steps: Sequence[Step]) -> _Owned:
        """Captures the steps into a graph, on a stream that nothing else knows."""
        runtime, queue = self.runtime, self.new_queue()
        self.queues.discard(queue)  # waiting for it would end the capture
        self.call(runtime.streamBeginCapture, queue.handle, runtime.streamCaptureModeRelaxed)
        try:
            for step in steps:
                step(queue)
        finally:
            graph = _Owned(
                self, self.call(runtime.streamEndCapture, queue.handle), runtime.graphDestroy
            )
        return graph

    def bundle(self, steps: Sequence[Step]) -> Step:
        if not steps:
            return super().bundle(steps)
        runtime = self.runtime
        if all(isinstance(step, cuda_graphs.Node) for step in steps):
            graph = _Owned(self, self.call(self.graphs.new_graph), runtime.graphDestroy)
            self.call(self.graphs.chain, graph.handle, (), steps)
        else:  # a recording with copies or fills
            graph = self._captured(steps)
        ready = _Owned(
            self, self.call(runtime.graphInstantiate, graph.handle), runtime.graphExecDestroy
        )

        def replay(queue: Any, _keep: object = steps) -> None:
            self.call(runtime.graphLaunch, ready.handle, queue.handle)

        return replay


class _Program:
    """A loaded module. It is unloaded only once the work that was started has ended."""

    def __init__(self, backend: Cuda, module: Any) -> None:
        self.module = module
        weakref.finalize(self, _retired.append, (backend, module)).atexit = False
        while len(_retired) > _MOST_RETIRED:
            owner, old = _retired.pop(0)
            for queue in list(owner.queues):
                queue.drain()
            with owner.current():
                del old


_MOST_RETIRED = 32
_retired: list[tuple[Cuda, Any]] = []


def ordinal_of(address: int) -> int:
    """The device that holds an address. An empty array has none, and counts as the first's."""
    starting_driver()
    return max(_libraries()[1].runtime.pointerGetAttributes(address).device, 0) if address else 0


def candidates() -> list[Candidate]:
    starting_driver()
    driver, cupy = _libraries()
    try:
        _check(driver.cuInit(0))
        count = cupy.runtime.getDeviceCount()
        names = [cupy.runtime.getDeviceProperties(k)["name"].decode() for k in range(count)]
    except (DeviceError, RuntimeError) as error:
        raise DeviceError(
            f"CUDA lists no device ({error}); check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
            f"and that the packages match the driver: {nvrtc.INSTALL}"
        ) from None
    return [Candidate(f"cuda:{k}", name, True, partial(Cuda, k)) for k, name in enumerate(names)]
