"""The OpenCL driver, on PyOpenCL."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache as once
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...codegen.plan import Entry
from ...codegen.target import Target, with_ptx
from ...dsl.errors import DeviceError, OutOfMemoryError
from ...dsl.signature import Math
from .. import cache
from ..core.array import Array
from ..core.backend import Candidate, Grid, host_bytes, starting_driver
from ..core.layout import dense, intern
from ..core.locks import Lock
from ..core.memory import Block
from ..core.queue import Command, Host, Peer, Queue, Step
from ..launch.launcher import ArgumentText, CompilingBackend, Launcher
from ..launch.pysource import indent
from . import environment, intel, selftest

_INSTALL = (
    "install a GPU's driver, or for the CPU `pip install 'gk[cpu]'` or PoCL "
    "(`apt install pocl-opencl-icd`, or `pocl` from conda-forge)"
)
# Buffers have no address, so each gets a made-up one, far above the host's.
_ADDRESS_SHIFT = 44


def _variables() -> dict[str, str]:
    """The environment in which PyOpenCL, the OpenCL loader and PoCL must start."""
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    variables = environment.writable_cache("POCL_CACHE_DIR", Path(usual, "pocl"))
    if cache.folder() is None or not os.access(usual, os.W_OK):
        variables["PYOPENCL_NO_CACHE"] = os.environ.get("PYOPENCL_NO_CACHE", "1")
    # Intel's wheels do not register their driver with the loader.
    listed = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    for place in ("lib/libintelocl.so", "Library/bin/intelocl64.dll"):
        if (path := Path(sys.prefix, place)).exists() and str(path) not in listed:
            variables["OCL_ICD_FILENAMES"] = os.pathsep.join([*listed, str(path)])
    return variables


@once
def _library() -> Any:
    """PyOpenCL, with the drivers started."""
    with environment.setting(_variables()):
        try:
            cl = importlib.import_module("pyopencl")
        except (ImportError, OSError) as error:
            raise DeviceError(
                f"PyOpenCL cannot be imported ({error}); `pip install pyopencl`"
            ) from None
        _handles(cl)  # the loader and PoCL read their variables at the first listing
    return cl


def _handles(cl: Any) -> list[Any]:
    """Every driver's devices. A driver that the loader lists twice counts once."""
    found: dict[int, Any] = {}
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found.update({handle.int_ptr: handle for handle in platform.get_devices()})
    return list(found.values())


def _translate(error: Exception) -> Exception:
    if isinstance(error, _library().MemoryError):
        return OutOfMemoryError(f"the OpenCL device ran out of memory: {error}")
    return DeviceError(f"the OpenCL driver failed: {error}")


@contextlib.contextmanager
def _driver_errors() -> Iterator[None]:
    try:
        yield
    except _library().Error as error:
        raise _translate(error) from None


def _sizes(threads: int, grid: Grid) -> tuple[Grid, Grid | None]:
    """The global and the local size."""
    return ((grid[0] * threads, grid[1], grid[2]), (threads, 1, 1)) if threads else (grid, None)


class _Queue(Queue):
    """An OpenCL command queue.

    Profiling doubles the cost of NVIDIA's launches, so it is off. A command that must be timed runs
    on a second queue, the clock, which has profiling on.
    """

    backend: OpenCL

    def __init__(self, backend: OpenCL, *, keeps_time: bool = False) -> None:
        self._cl = cl = backend.cl
        properties = cl.command_queue_properties.PROFILING_ENABLE if keeps_time else 0
        with _driver_errors():
            self.handle = cl.CommandQueue(backend.context, backend.handle, properties)
        # Held while adding work, so that no other thread's work runs beside a command on the clock.
        self.turn = Lock()
        self._clock: _Queue | None = None
        super().__init__(backend)

    def _on_clock(self, command: Step) -> Any:
        """Runs one command on the clock, in its place among this queue's, and gives its event."""
        with self.backend.lock:
            clock = self._clock = self._clock or _Queue(self.backend, keeps_time=True)
            # Nothing need wait for the clock, since this queue follows its work.
            self.backend.queues.discard(clock)
        with self.turn, _driver_errors():
            try:
                clock.wait_event(self.record_event(False))
                event = command(clock)
                clock.handle.flush()
                self.wait_event(event)
            except KeyboardInterrupt:
                clock.finish()  # later work may not have been told to wait
                raise
        return event

    def finish(self) -> None:
        with _driver_errors():
            self.handle.finish()

    def record_event(self, timed: bool) -> Any:
        if timed:
            return self._on_clock(lambda clock: clock.record_event(False))
        try:  # cheaper than `_driver_errors`, and some launches come here
            event = self._cl.enqueue_marker(self.handle)
            self.handle.flush()  # an event that was never flushed may never end
        except self._cl.Error as error:
            raise _translate(error) from None
        return event

    def wait_event(self, event: Any) -> None:
        try:
            self._cl.enqueue_barrier(self.handle, wait_for=[event])
        except self._cl.Error as error:
            raise _translate(error) from None

    def _copy(self, to: Any, source: Any, **options: Any) -> object:
        with self.turn, _driver_errors():
            return self._cl.enqueue_copy(self.handle, to, source, **options)

    def write(self, block: Block, offset: int, host: Host) -> object:
        data = host.reshape(-1).view(np.uint8)
        return self._copy(block.handle, data, dst_offset=offset, is_blocking=False)

    def read(self, host: Host, block: Block, offset: int) -> object:
        data = host.reshape(-1).view(np.uint8)
        return self._copy(data, block.handle, src_offset=offset, is_blocking=False)

    def move(self, to: Block, to_offset: int, source: Block, offset: int, size: int) -> object:
        return self._copy(
            to.handle, source.handle, byte_count=size, src_offset=offset, dst_offset=to_offset
        )

    def clear(self, block: Block, offset: int, size: int) -> object:
        pattern = np.zeros(next(n for n in (16, 4, 1) if not (offset | size) % n), np.uint8)
        with self.turn, _driver_errors():
            return self._cl.enqueue_fill_buffer(self.handle, block.handle, pattern, offset, size)

    def timed(self, step: Step) -> tuple[Any, Any]:
        if not isinstance(step, Command):
            return super().timed(step)
        event = self._on_clock(step)
        return event, event


class OpenCL(CompilingBackend):
    kind = "opencl"
    options = "-cl-std=CL1.2 -w"  # PoCL prints a count of warnings on standard error

    def __init__(self, spec: str, handle: Any, context: Any = None) -> None:
        starting_driver()
        self.cl = cl = _library()
        self.spec, self.handle = spec, handle
        with _driver_errors():
            with environment.setting(intel.variables_for(handle)):
                self.context = context or cl.Context([handle])
            self.name = handle.name.strip()
            self.is_gpu = bool(handle.type & cl.device_type.GPU)
            self.allocation_limit = handle.max_mem_alloc_size
            self.idle_limit = handle.global_mem_size // (4 if self.is_gpu else 8)
            self.target = self._describe()
            platform = handle.platform
            self._identity = [platform.name, platform.version, self.name, handle.driver_version]
            exact = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
            self._has_exact_divide = bool(handle.single_fp_config & exact)
            self.start()
            self._self_test()

    def _describe(self) -> Target:
        handle = self.handle
        extensions = handle.extensions.split()
        ptx = 0
        if "cl_nv_device_attribute_query" in extensions:
            ptx = 10 * handle.compute_capability_major_nv + handle.compute_capability_minor_nv
        schedule = os.environ.get("GK_SCHEDULE", "")
        if schedule not in ("", "cpu", "gpu"):
            raise ValueError(f"GK_SCHEDULE is {schedule!r}, but it must be 'gpu' or 'cpu'")
        group = min(handle.max_work_group_size, handle.max_work_item_sizes[0], 1024)
        # Some drivers count work-items in 32 bits.
        across = 2**31 - 1 if ptx else (2**32 - 1) // group
        is_intel_cpu = not self.is_gpu and "Intel" in handle.platform.vendor
        target = Target(
            "opencl",
            schedule="gpu" if self.is_gpu or schedule == "gpu" else "cpu",
            units=handle.max_compute_units,
            group_limit=group,
            grid_limit=(across, 65535, 65535),
            # NVIDIA's driver takes a few bytes for itself.
            shared_limit=handle.local_mem_size - (64 if ptx else 0),
            argument_limit=min(handle.max_parameter_size, 4096),
            constant_limit=handle.max_constant_buffer_size,
            clear_limit=2**31 if ptx else None,  # NVIDIA's fill of that much never ends
            f64="cl_khr_fp64" in extensions,
            atomics64="cl_khr_int64_base_atomics" in extensions,
            subnormals=bool(handle.single_fp_config & self.cl.device_fp_config.DENORM),
            vectorises_items=is_intel_cpu,
            vector_math_agrees=is_intel_cpu,
            rewrites_unsafely=is_intel_cpu,
        )
        return with_ptx(target, ptx) if ptx else target

    def _self_test(self) -> None:
        """Tests the driver, and finds out whether kernels work on the host's memory in place."""
        block = self.allocate_on_host(4 * selftest.SIZE)
        assert block is not None
        array = Array.over(dense(self, np.dtype(np.float32), (selftest.SIZE,)), block, 0, None)
        outcome = selftest.run(self, array, "reinstall the driver (PoCL needs `ld`)")
        self.shares_host = outcome.works_in_place and not self.is_gpu
        if not outcome.keeps_subnormals:
            self.target = replace(self.target, subnormals=False)
        if intel.is_suspect(self.handle):
            self._avoid_faulty_passes(array)
        if "Mesa" in self.handle.platform.vendor:
            selftest.require_fixed_reductions(self, array)

    def _avoid_faulty_passes(self, array: Array) -> None:
        """If one of Intel's faulty passes is still on, turns off the optimiser or gives up."""
        # Bypass the cache: a cached binary shows the passes of the process that built it.
        absent = selftest.intel_faults_absent(self, array, self._compile)
        self._identity += intel.options_for(self.handle)
        if all(absent):
            return
        advice = intel.advice(self.handle, absent)
        self.options += " -cl-opt-disable"
        if not all(selftest.intel_faults_absent(self, array, self._compile)):
            raise DeviceError(f"it gives wrong results, since {advice}")
        message = f"{self.spec} will be slow: gk builds without its optimiser, since {advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def new_queue(self) -> Queue:
        return _Queue(self)

    def has_ended(self, event: Any) -> bool:
        return bool(event.command_execution_status <= self.cl.command_execution_status.COMPLETE)

    def await_event(self, event: Any) -> None:
        with _driver_errors():
            event.wait()

    def seconds(self, earlier: Any, later: Any) -> float:
        with _driver_errors():
            start = earlier.profile.start if earlier is later else earlier.profile.end
            return float(later.profile.end - start) * 1e-9

    def memory(self) -> tuple[None, int]:
        return None, self.handle.global_mem_size

    def allocate(self, size: int) -> Block | None:
        cl = self.cl
        assert self.allocation_limit is not None
        if size > self.allocation_limit or self.pool.reserved + size > self.memory()[1]:
            return None
        if self.shares_host:
            return self.allocate_on_host(size)
        try:
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)
            # A driver may put off allocating until the first use, when it is too late to retry.
            self.side_queue.clear(
                block := Block(buffer, buffer.int_ptr << _ADDRESS_SHIFT, size), 0, 16
            )
            self.side_queue.finish()
        except (cl.MemoryError, OutOfMemoryError):
            return None
        except cl.Error as error:
            raise _translate(error) from None
        return block

    def share(self, address: int, size: int, owner: object) -> Block:
        flags = self.cl.mem_flags.READ_WRITE | self.cl.mem_flags.USE_HOST_PTR
        with _driver_errors():
            buffer = self.cl.Buffer(self.context, flags, hostbuf=host_bytes(address, size, owner))
        return Block(buffer, address, size, on_host=True, owner=owner)

    def pinned(self, size: int) -> Host:
        if not self.is_gpu:
            return super().pinned(size)
        cl, side = self.cl, self.side_queue
        assert isinstance(side, _Queue)
        with _driver_errors():
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
            buffer = cl.Buffer(self.context, flags, size)
            access = cl.map_flags.READ | cl.map_flags.WRITE
            mapped: Host = cl.enqueue_map_buffer(side.handle, buffer, access, 0, (size,), np.uint8)[
                0
            ]
        return mapped

    def _options(self, math: Math) -> str:
        if math == "fast":
            return f"{self.options} -cl-mad-enable -cl-denorms-are-zero"
        return self.options + " -cl-fp32-correctly-rounded-divide-sqrt" * self._has_exact_divide

    def _compile(self, source: str, math: Math) -> Any:
        # PyOpenCL's public `Program` would add options from the environment, a cache and warnings.
        cl = self.cl
        program = cl._cl._Program(self.context, source)
        try:
            program._build(self._options(math).encode(), [self.handle])
        except cl.Error as error:
            log = program.get_build_info(self.handle, cl.program_build_info.LOG)
            raise DeviceError(
                f"{self.spec} could not compile gk's source ({error}):\n{log}"
            ) from None
        return program

    def cache_entry(self, *key: str) -> cache.Entry:
        return cache.Entry(*self._identity, self.options, *key)

    def build(self, source: str, math: Math) -> Any:
        self.check()
        cl, devices, options = self.cl, [self.handle], self._options(math)
        key = cache.key([*self._identity, options, source])
        if binary := cache.load(key):
            with contextlib.suppress(cl.Error):
                program = cl._cl._Program(self.context, devices, [binary])
                program._build(options.encode(), devices)
                return program
        program = self._compile(source, math)
        if cache.folder() is not None:
            position = program.get_info(cl.program_info.DEVICES).index(self.handle)
            cache.store(key, program.get_info(cl.program_info.BINARIES)[position])
        return program

    def freeze(
        self, program: Any, entry: Entry, grid: Grid, arguments: Sequence[Array | bytes]
    ) -> Step:
        with _driver_errors():
            kernel = self.cl.Kernel(program, entry.name)
            for position, argument in enumerate(arguments):
                if isinstance(argument, bytes):
                    kernel._set_arg_buf(position, argument)
                else:
                    kernel.set_arg(position, argument.block.handle)
        enqueue, failed = self.cl.enqueue_nd_range_kernel, self.cl.Error
        items, group = _sizes(entry.threads, grid)

        def step(queue: Any) -> object:
            try:
                with queue.turn:
                    return enqueue(queue.handle, kernel, items, group)
            except failed as error:
                raise _translate(error) from None

        return Command(step)

    def emit(
        self, out: Launcher, program: Any, entry: Entry, grid: str, arguments: list[ArgumentText]
    ) -> list[str]:
        """A kernel object remembers its arguments, so only those that changed are set."""
        with _driver_errors():
            kernel = self.cl.Kernel(program, entry.name)
        # The public `set_arg` is far slower for bytes, since it first tries them as other things.
        set_memory, set_bytes = out.bind(kernel.set_arg), out.bind(kernel._set_arg_buf)
        lines, fixed = [], []
        for position, argument in enumerate(arguments):
            if argument.type is None:
                last, block = out.state(), f"{argument.text}.block"
                lines.append(
                    f"if {last} != {block}.serial: "
                    f"{set_memory}({position}, {block}.handle); {last} = {block}.serial"
                )
            elif argument.fixed:
                fixed += [str(position), out.packed(argument.type, argument.text)]
            else:
                # Floats are compared by identity, because equality cannot tell 0.0 from -0.0.
                last, differs = out.state(), "is not" if argument.type.dtype.kind == "f" else "!="
                lines.append(
                    f"if {last} {differs} (value := {argument.text}): "
                    f"{set_bytes}({position}, {out.packed(argument.type, 'value')}); {last} = value"
                )
        if fixed:
            last, values = out.state(), out.prepared(f"({', '.join(fixed)})")
            set_all = out.bind(kernel._set_arg_buf_multi)
            lines.append(f"if {last} is not {values}: {set_all}({values}); {last} = {values}")
        sizes = out.prepared(f"{out.bind(_sizes)}({entry.threads}, {grid})")
        queue, items, group = map(out.prepared, ("q.handle", f"{sizes}[0]", f"{sizes}[1]"))
        enqueue = out.bind(self.cl.enqueue_nd_range_kernel)
        launch = f"{enqueue}({queue}, {out.bind(kernel)}, {items}, {group})"
        return [
            *lines,
            "try:",
            *indent(out.locked("q.turn", [launch])),
            f"except {out.bind(self.cl.Error)} as error:",
            f"    raise {out.bind(_translate)}(error) from None",
        ]


def candidates() -> list[Candidate]:
    starting_driver()
    cl = _library()
    found = _handles(cl)
    if not found:
        raise DeviceError(f"no OpenCL driver lists a device; {_INSTALL}")

    def is_gpu(handle: Any) -> bool:
        return bool(handle.type & cl.device_type.GPU)

    def rank(handle: Any) -> tuple[bool, bool, bool]:
        """GPUs, then Intel's CPU runtime, which compiles five times as fast as PoCL, then PoCL."""
        cpu, platform = not is_gpu(handle), handle.platform
        return cpu, cpu and "Intel" not in platform.vendor, "Portable" not in platform.name

    handles = sorted(found, key=rank)
    return [
        Candidate(f"opencl:{k}", h.name.strip(), is_gpu(h), partial(OpenCL, f"opencl:{k}", h))
        for k, h in enumerate(handles)
    ]


class _ArrayPeer(Peer):
    """A PyOpenCL array's queue and events."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def before(self, queue: Queue) -> None:
        events = list(self._array.events)
        if (theirs := self._array.queue) is not None:
            events.append(_library().enqueue_marker(theirs))
            theirs.flush()
        for event in events:
            queue.wait_event(event)

    def after(self, queue: Queue) -> None:
        event = queue.close().event
        if (theirs := self._array.queue) is not None:
            _library().enqueue_barrier(theirs, wait_for=[event])
        # This event follows all the listed ones, so it can replace them and keep the list short.
        self._array.events[:] = [event]


_adopted: dict[tuple[int, int], OpenCL] = {}
_adopting = Lock()


def from_pyopencl(array: Any) -> Array:
    """A view of a PyOpenCL array, on a device that works in the array's own context."""
    cl, context, buffer = _library(), array.context, array.base_data
    handle = array.queue.device if array.queue is not None else context.devices[0]
    with _adopting:
        key = (context.int_ptr, handle.int_ptr)
        if key not in _adopted:
            spec = f"opencl (PyOpenCL context {context.int_ptr:#x})"
            _adopted[key] = OpenCL(spec, handle, context)
    backend = _adopted[key]
    if buffer is None:
        return backend.queue.allocate(array.dtype, array.shape)
    if not isinstance(buffer, cl.MemoryObjectHolder):
        raise TypeError("a PyOpenCL array in shared virtual memory is not supported; use a Buffer")
    parent = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    start = ((parent or buffer).int_ptr << _ADDRESS_SHIFT) + buffer.get_info(cl.mem_info.OFFSET)
    block = Block(buffer, start, buffer.size, owner=array)
    block.peer = _ArrayPeer(array)
    address, writable = start + array.offset, not buffer.flags & cl.mem_flags.READ_ONLY
    shape, strides = (tuple(map(int, lengths)) for lengths in (array.shape, array.strides))
    return Array.over(
        intern(backend, array.dtype, shape, strides, address % 16, writable), block, address, None
    )
