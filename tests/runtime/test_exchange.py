import ctypes
import gc

import gk
import numpy as np
import pytest
from harness import assert_same, raises
from runtime_helpers import floats, kernels, slow


class Exporter:
    """A library of which gk knows nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_dlpack_exporter(device):
    host, m = floats(8), kernels(device)
    m.axpy(1, Exporter(floats(4)), Exporter(host[::2]))
    assert_same(host, [0, 1, 3, 3, 6, 5, 9, 7])
    host.flags.writeable = False
    with raises(ValueError, "read-only"):
        m.axpy(1, floats(8), Exporter(host))
    assert_same(gk.from_dlpack(Exporter(host), device=device), host)


def flags(capsule):
    """Of a DLManagedTensorVersioned, where they follow a version and two pointers."""
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.c_uint64.from_address(pointer(capsule, b"dltensor_versioned") + 24)


def test_an_exported_copy_says_so(device):
    x, is_copied = gk.zeros(4, np.float32, device=device), 2
    requests = [({"dl_device": (1, 0), "copy": True}, is_copied)]
    requests.append(({"dl_device": (1, 0)}, is_copied * (x.__dlpack_device__() != (1, 0))))
    if device.backend == "cuda":
        requests += [({"copy": True}, is_copied), ({}, 0)]
    for options, want in requests:
        capsule = x.__dlpack__(max_version=(1, 0), **options)
        assert flags(capsule).value == want


def test_an_exporters_copy_cannot_be_written():
    exporter = Exporter(host := floats(2))
    exporter.__dlpack__ = lambda **options: host.__dlpack__(**options, copy=True)
    assert kernels("reference").total(exporter) == 1
    with raises(ValueError, "read-only"):
        kernels("reference").fall(exporter)


def test_an_array_with_a_null_pointer_is_refused():
    def export(**options):
        capsule = floats(2).__dlpack__(**options)
        ctypes.c_void_p.from_address(ctypes.addressof(flags(capsule)) + 8).value = None
        return capsule

    exporter = Exporter(floats(2))
    exporter.__dlpack__ = export
    with raises(TypeError, "'x'", "no memory"):
        kernels("reference").total(exporter)


def test_a_cpu_device_shares_with_numpy(device):
    array = gk.zeros(64, np.uint32, device=device)
    kernels().churn(array, slow(device))
    if device.is_gpu:
        assert_same(np.from_dlpack(array, device="cpu"), [1] * 64)
        return
    host = np.from_dlpack(array)
    assert_same(host, [1] * 64)
    kernels().churn(array, slow(device))
    assert_same(host, [2] * 64)
    again = gk.from_dlpack(host, device=device)
    with raises(ValueError, "overlaps"):
        kernels().axpy(1, again[24:], array[:40])
    del array, again
    gc.collect()
    gk.zeros(64, np.uint32, device=device)
    assert_same(host, [2] * 64)


def test_a_repeated_call_on_numpy_arrays_is_still_checked(device):
    m, whole = kernels(device), np.ones(16, np.float32)
    for k in (1, 2, 3):
        m.axpy(1.0, floats(8), y := np.full(8, k, np.float32))
        assert_same(y, floats(8) + k)
        m.axpy(1.0, whole[::2], whole[1::2])
        m.axpy(1.0, y, y)
        assert_same((y, m.total(y)), (2 * floats(8) + 2 * k, np.float32(56 + 16 * k)))
        assert type(m.total(y)) is np.float32
    assert_same(whole, [1, 4] * 8)
    with raises(ValueError, "overlaps"):
        m.axpy(1.0, whole[:8], whole[4:12])
    with raises(ValueError, "read-only"):
        m.axpy(1.0, floats(8), np.frombuffer(bytes(32), np.float32))
    odd = np.zeros(33, np.uint8)[1:].view(np.float32)
    for y in (odd, np.zeros(8, ">f4")):
        m.axpy(1.0, floats(8), y)
        assert y.tolist() == floats(8).tolist()
    for _ in range(2):
        with raises(gk.BoundsError, "77"):
            m.gather(floats(4), np.int32([77]), floats(1))
        m.gather(floats(4), np.int32([1]), floats(1))
    with gk.record(device), raises(gk.Error, "host array"):
        m.axpy(1.0, floats(8), floats(8))


def test_pyopencl_arrays_in_their_own_context(real_device):
    if real_device.backend != "opencl":
        pytest.skip("not OpenCL")
    import pyopencl as cl
    import pyopencl.array

    context = cl.Context([real_device._backend.handle])
    queue = cl.CommandQueue(context)
    theirs = cl.array.to_device(queue, np.zeros(64, np.uint32))
    gate = cl.UserEvent(context)
    cl.enqueue_fill_buffer(queue, theirs.data, np.uint32(5), 0, 256, wait_for=[gate])
    view = gk.asarray(theirs)
    kernels().churn(theirs[32:], slow(real_device))
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert_same(theirs.get(), [5] * 32 + [6] * 32)
    assert int(kernels().total(theirs)) == 352
    with raises(ValueError, "overlaps"):
        kernels().axpy(1, view[1:], theirs[:-1])
    with raises(ValueError, "another device"):
        kernels().axpy(1, theirs, gk.zeros(64, np.uint32, device=real_device))


# Each side's work is slow, so a missing wait gives old values.


@pytest.fixture
def cupy(cuda_device):
    return pytest.importorskip("cupy")


@pytest.fixture
def torch(cuda_device):
    return pytest.importorskip("torch")


def test_cupy_side_stream(cuda_device, cupy):
    m = kernels()
    fill = cupy.ElementwiseKernel(
        "uint32 v", "uint32 y", "long long t = clock64(); while (clock64() - t < 1e8); y = v;"
    )
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(64, np.uint32)
        for k in (1, 2, 3):
            fill(np.uint32(k), x)
            total = m.total(x)
            m.churn(x[::-2], slow(cuda_device))
            assert (x + 0).get().tolist() == [k, k + 1] * 32
            assert cupy.from_dlpack(total).get() == 64 * k


def test_torch_side_stream(cuda_device, torch):
    m = kernels()
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(64, dtype=torch.int32, device="cuda")
        busy = gk.zeros(64, np.uint32, device=cuda_device)
        for k in (1, 2, 3):
            torch.cuda._sleep(100_000_000)
            x.fill_(k)
            total = m.total(x)
            m.churn(busy, slow(cuda_device))
            m.add(x[1::2], 10)
            assert (x + 0).tolist() == [k, k + 10] * 32
            assert torch.from_dlpack(total).item() == 64 * k


def test_torch_tensors_of_every_kind(cuda_device, torch):
    m = kernels(cuda_device)
    assert float(m.total(torch.ones(5, device="cuda", requires_grad=True))) == 5
    assert float(m.total(torch.ones(0, device="cuda"))) == 0
    host = torch.zeros(3, dtype=torch.int32)
    m.add(host)
    assert host.tolist() == [1] * 3
    with raises(TypeError, "'x'", "bfloat16"):
        m.total(torch.ones(2, device="cuda", dtype=torch.bfloat16))


@pytest.mark.parametrize("route", ["dlpack", "interface"])
def test_an_exported_array_stays_in_order(cuda_device, cupy, torch, route):
    m, x = kernels(), gk.zeros(64, np.int32, device=cuda_device)
    busy = gk.zeros(64, np.uint32, device=cuda_device)
    m.churn(busy, slow(cuda_device))
    m.add(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.from_dlpack(x) if route == "dlpack" else torch.as_tensor(x, device="cuda")
        assert tensor.tolist() == [1] * 64
        torch.cuda._sleep(100_000_000)
        tensor *= 10
        m.add(x)
        assert tensor.tolist() == [11] * 64
    other = cupy.from_dlpack(x[::2]) if route == "dlpack" else cupy.asarray(x[::2])
    assert other.data.ptr == tensor.data_ptr()
    del x, tensor
    gk.zeros(64, np.int32, device=cuda_device)
    cuda_device.synchronize()
    assert other.get().tolist() == [11] * 32


def test_an_unknown_cuda_exporter(cuda_device, cupy):
    class Interface:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros(64, np.uint32)
        kernels().churn(Exporter(x), slow(cuda_device))
        kernels().churn(Interface(x), slow(cuda_device))
        assert x.get().tolist() == [2] * 64


def test_jax(cuda_device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.arange(1000, dtype="float32") + 1
    doubled = kernels().doubled(x)
    assert doubled.device is cuda_device
    assert_same(np.asarray(jnp.from_dlpack(doubled)), 2 * floats(1000) + 2)
    with raises(ValueError, "read-only"):
        kernels().axpy(1, doubled, x)
