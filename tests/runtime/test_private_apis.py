"""Each private or undocumented API that gk uses, and the privacy of gk's own layers.

pyproject.toml puts a ceiling on each package named here. Run this file before raising one.
PyTorch's `_is_zerotensor` is tested in test_pytorch.py. How PyTorch and CuPy mark a stream that is
not their own is tested in test_foreign_streams.py.
"""

import ast
import dis
import inspect
import signal
import struct
import sys
import threading
from pathlib import Path

import gk
import numpy as np
import pytest
from gk.runtime.core.locks import Lock
from runtime_helpers import python


def test_pyopencl_builds_programs_and_sets_raw_arguments(real_device):
    if real_device.backend != "opencl":
        pytest.skip("needs OpenCL")
    backend = real_device._backend
    cl, context, devices = backend.cl, backend.context, [backend.handle]
    source = "kernel void f(global int *y, int a, int b, int c) { *y = 100 * a + 10 * b + c; }"
    built = cl._cl._Program(context, source)
    built._build(b"-w", devices)
    loaded = cl._cl._Program(context, devices, built.get_info(cl.program_info.BINARIES))
    loaded._build(b"-w", devices)

    kernel, y = cl.Kernel(loaded, "f"), np.zeros(1, np.int32)
    buffer, queue = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4), cl.CommandQueue(context)
    kernel.set_arg(0, buffer)
    kernel._set_arg_buf(1, struct.pack("=i", 1))
    kernel._set_arg_buf_multi((2, struct.pack("=i", 2), 3, struct.pack("=i", 3)))
    cl.enqueue_nd_range_kernel(queue, kernel, (1,), None)
    cl.enqueue_copy(queue, y, buffer)
    assert y[0] == 123
    # A forked child finds the driver's objects by their module.
    assert {type(x).__module__ for x in (context, loaded, kernel, buffer, queue)} == {
        "pyopencl._cl"
    }


def test_cupy_loads_a_cubin_and_launches_it(cuda_device):
    import cupy
    from cupy.cuda.function import Module
    from gk.runtime.drivers import nvrtc

    source = 'extern "C" __global__ void f(int* y) { y[blockIdx.x] = blockDim.x; }'
    with cuda_device._backend.current():
        module = Module()
        module.load(nvrtc.compile_cuda(source, "ieee", cuda_device._backend._capability))
        function, y = module.get_function("f"), cupy.zeros(3, np.int32)
        argument = np.uint64([y.data.ptr])
        pointers = np.uint64([argument.ctypes.data])
        cupy.cuda.driver.launchKernel(function.ptr, 2, 1, 1, 5, 1, 1, 0, 0, pointers.ctypes.data, 0)
        assert y.tolist() == [5, 5, 0]


def test_pytorch_counts_a_write():
    torch = pytest.importorskip("torch")
    with torch.inference_mode():
        frozen = torch.zeros(1)
    x = torch.zeros(1)
    torch._C._increment_version((x, frozen))
    assert x._version == 1


def test_pytorch_gives_its_raw_stream(cuda_device):
    torch = pytest.importorskip("torch")
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream()):
        with torch.cuda.stream(stream):
            assert torch._C._cuda_getCurrentRawStream(stream.device_index) == stream.cuda_stream


def test_the_raw_signal_module_swaps_handlers():
    import _signal

    def handler(*details):
        pass

    before = _signal.signal(_signal.SIGINT, handler)
    try:
        assert _signal.getsignal(_signal.SIGINT) is signal.getsignal(signal.SIGINT) is handler
    finally:
        _signal.signal(_signal.SIGINT, before)
    assert _signal.default_int_handler is signal.default_int_handler


def test_a_worker_of_multiprocessing_runs_its_finalisers():
    out, _ = python("""
        import functools, multiprocessing
        from gk.runtime.core.exit import also_in_worker
        handler = functools.partial(print, "ended", flush=True)
        worker = multiprocessing.get_context("spawn").Process(target=also_in_worker, args=[handler])
        worker.start()
        worker.join()
    """)
    assert out == "ended"


def test_a_signature_may_have_a_default_before_a_field_with_none():
    struct_class = gk.compile("struct S:\n    a: f32 = 1\n    b: f32").S
    assert list(inspect.signature(struct_class).parameters) == ["a", "b"]


def test_a_lock_is_reentrant_and_only_its_holder_can_abandon_it():
    lock, taken = Lock(), []

    def other():
        lock.abandon()
        taken.append(lock.acquire(blocking=False))

    with lock, lock:
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
    assert taken == [False]


def _with_inner(code):
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _with_inner(inner)


def test_no_loop_under_a_lock_jumps_outside_its_protection():
    """core/locks.py explains this fault of Python 3.14."""
    found = []
    for path in (Path(gk.__file__).parent / "runtime").rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        blocks = [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.With) and ast.unparse(node.items[0]).endswith(("lock", "turn"))
        ]
        for code in _with_inner(compile(tree, path, "exec")):
            listing = dis.Bytecode(code)
            for jump in (each for each in listing if each.opname == "JUMP_BACKWARD"):
                line = jump.positions.lineno or 0
                if not any(e.start <= jump.offset < e.end for e in listing.exception_entries):
                    locked = (code.co_firstlineno < b.lineno < line <= b.end_lineno for b in blocks)
                    found += [f"{path}:{line}"] * any(locked)
    # Python 3.12 has more such jumps, but gk runs there only in tests.
    assert not found or sys.version_info < (3, 14)


def test_no_folder_reaches_into_the_runtimes_private_names():
    root = Path(gk.__file__).parent
    packages = ("runtime", "stdlib", "array_api", "np", "cli")
    owned, reached = {}, {}
    for path in (path for package in packages for path in (root / package).rglob("*.py")):
        own = owned.setdefault(path.parent, set())
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                own.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                own.add(node.id)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                own.add(node.attr)
            elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                reached[node.attr, path.parent] = f"{path}:{node.lineno}: {node.attr}"
    runtime = [own for folder, own in owned.items() if folder.is_relative_to(root / "runtime")]
    # These belong to `os` and to a kernel of psf.gk.
    private = set().union(*runtime) - {"_exit", "_count"}
    assert not [
        place
        for (name, folder), place in reached.items()
        if name in private and name not in owned[folder] and not name.startswith("__")
    ]


def test_an_array_lists_only_its_public_names():
    names = [name for name in dir(gk.zeros(1, device="reference")) if not name.startswith("_")]
    assert {"T", "device", "dtype", "item", "reshape", "shape", "strides", "sum"} <= set(names)
    assert set(names) <= set(dir(np.ndarray))
