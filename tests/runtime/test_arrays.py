import copy
import pickle

import gk
import gk.array_api
import numpy as np
import pytest
from gk.runtime.dtypes import may_hide_data
from harness import assert_same, raises
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from runtime_helpers import floats, kernels

PARTICLE = np.dtype([("id", "i4"), ("mass", "f8"), ("at", "f4", 3)], align=True)


def particles(n, dtype=PARTICLE):
    p = np.zeros(n, dtype)
    p["id"], p["mass"], p["at"] = np.arange(n), np.arange(n) / 4, floats(3 * n).reshape(n, 3)
    return p


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "f2", "i4", "f8", "c16"])
def test_round_trip(device, dtype):
    host = np.arange(24).reshape(2, 3, 4).astype(dtype)
    array = gk.asarray(host, device=device)
    assert (array.shape, array.dtype, array.strides) == (host.shape, host.dtype, host.strides)
    assert array.device is device
    assert_same(array, host)
    assert_same(array[::-1, 1:, ::2], host[::-1, 1:, ::2])


def test_odd_host_arrays(device):
    unaligned = np.zeros(41, np.uint8)[1:].view(np.float32)
    unaligned[:] = floats(10)
    for host in (floats(10).astype(">f4"), unaligned, floats(20)[::-2], np.zeros((0, 2), "f4")):
        assert_same(gk.asarray(host, device=device), host.astype("=f4"))


def test_asarray_copies_host_data(device):
    for n in (4, 1 << 18):
        host = np.ones(n, np.float32)
        array = gk.asarray(host, device=device)
        host[:] = 2
        assert_same(array, np.ones(n, np.float32))
    assert gk.asarray(array) is array
    other = gk.asarray(array, copy=True)
    other[...] = 0
    assert float(array[3]) == 1
    assert_same(gk.asarray(array[:2], np.int32), np.ones(2, np.int32))


def test_asarray_without_a_copy(device):
    host = floats(100)
    if device.is_gpu:
        with raises(ValueError, "copy=False"):
            gk.asarray(host, device=device, copy=False)
        return
    array = gk.asarray(host[1::2], device=device, copy=False)
    kernels().axpy(1, array, array)
    assert_same(host[1::2], 2 * floats(100)[1::2])
    with raises(ValueError, "copy=False"):
        gk.asarray(host.astype(">f4"), device=device, copy=False)


@given(st.data())
def test_views_match_numpy(data):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    host = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    array = gk.asarray(host, device="reference")
    for _ in range(2):
        key = data.draw(hnp.basic_indices(host.shape, allow_newaxis=True))
        host, array = np.asarray(host[key]).T, array[key].T
        assert_same(array, host)
    to = data.draw(st.sampled_from([(-1,), (1, -1), (2, -1), (-1, 2, 1), (3, -1)]))
    try:
        want = np.reshape(host, to, copy=False)
    except ValueError:
        with pytest.raises(ValueError):
            array.reshape(to, copy=False)
    else:
        assert_same(array.reshape(to, copy=False), want)


def test_bad_indices():
    array = gk.zeros((2, 3), device="reference")
    for key in (2, (0, -4), (0, 0, 0), 1.0, (..., ...)):
        with pytest.raises(IndexError):
            array[key]
    with raises(KeyError, "no field 'x'"):
        array["x"]


def test_assignment(device):
    host = floats(48).reshape(6, 8)
    array = gk.asarray(host, device=device)
    for target in (host, array):
        target[1] = 7
        target[:, 2] = floats(6)
        target[::2, ::3] = [1, 2, 3]
        target[1:] = target[:-1]
        target[:, :6] = target[:, :6].T
        target[4, 4:] = -0.0
        target[5] = np.arange(8)
    assert_same(array, host)
    with raises(ValueError, "(3,)", "(8,)"):
        array[0] = floats(3)
    with raises(TypeError, "f32", "i32"):
        gk.zeros(3, np.int32, device=device)[...] = floats(3)


def test_imaginary_parts_are_never_dropped(device):
    z = np.array([1 + 2j])
    for value in (z, z[0], [z], [z[0]], [1j], gk.asarray(z, device=device)):
        for make in (gk.asarray, gk.array_api.asarray):
            with raises(TypeError):
                make(value, dtype=np.float32, device=device)
        with raises(TypeError):
            gk.zeros((1, 1), np.int32, device=device)[...] = value
    assert_same(gk.asarray(z, np.complex64, device=device), z.astype(np.complex64))


def test_fills(device):
    for _ in range(2):  # the second round gets used memory
        assert_same(gk.zeros((3, 5), np.int16, device=device), np.zeros((3, 5), np.int16))
        assert_same(gk.full((3, 5), -3, np.int16, device=device), np.full((3, 5), -3, np.int16))
    assert_same(gk.full(3, 1 + 2j, device=device), np.full(3, 1 + 2j))
    assert_same(gk.full((), True, device=device), np.array(True))
    with raises(ValueError, "300", "u8"):
        gk.full(3, 300, np.uint8, device=device)
    with raises(ValueError, "negative"):
        gk.empty(-1, device=device)
    with raises(TypeError, "object"):
        gk.empty(1, object, device=device)


def test_field_views(device):
    host = particles(5)
    array = gk.asarray(host, device=device)
    assert_same(array["at"], host["at"])
    for target in (host, array):
        target["mass"] = 2
        target[1:3] = (9, 1.5, [1, 2, 3])
    host["at"][:, 0] += 2 * host["at"][:, 1]
    kernels().axpy(2, array["at"][:, 1], array["at"][:, 0])
    assert_same(array, host)


def test_records_are_repacked(device):
    shuffled = np.dtype([("at", "f4", 3), ("id", ">i4"), ("mass", "f8")])
    want = particles(5)
    want["mass"] = want["mass"] * want["id"] + want["at"][:, 2]
    host = particles(5, shuffled)
    array = gk.asarray(host, device=device)
    kernels(device).weigh(host)
    kernels(device).weigh(array)
    assert_same(host.astype(array.dtype), want)
    assert_same(array, want)


def test_fields_that_a_view_hides_are_kept(device):
    names, formats = ["id", "hidden", "mass", "at"], ["i4", "i4", "f8", ("f4", 3)]
    host = particles(4, np.dtype({"names": names, "formats": formats, "itemsize": 32}))
    host["hidden"] = 77
    view = host[["id", "mass", "at"]]
    kernels(device).weigh(view)
    gk.copy(view, gk.asarray(particles(4), device=device))
    assert_same(host["hidden"], [77] * 4)


@pytest.mark.parametrize("raw", [False, True])
def test_fields_that_a_view_of_an_aligned_dtype_hides_are_kept(device, raw):
    m = gk.compile(
        """
struct P:
    a: i32
    c: f64

kernel reset(p: mut P[n]):
    for i in parallel(n):
        p[i] = P(1, 2.0)
""",
        device=device,
    )
    dtype = np.dtype([("a", "i4"), ("hidden", "i4"), ("c", "f8")], align=True)
    host = np.zeros(32, np.uint8).view(dtype) if raw else np.zeros(2, dtype)
    host["hidden"] = 77
    view = host[["a", "c"]]
    assert view.dtype == m.P.dtype
    m.reset(view)
    assert host.tolist() == [(1, 77, 2.0)] * 2
    gk.copy(view, gk.zeros(2, m.P.dtype, device=device), wait=False).synchronize()
    assert host.tolist() == [(0, 77, 0.0)] * 2


def test_whole_records_are_written_in_place(device):
    pinned = gk.pinned_empty((2, 3), PARTICLE, device=device)
    assert (pinned.shape, pinned.dtype, pinned.flags.writeable) == ((2, 3), PARTICLE, True)
    assert gk.pinned_empty((0, 2), ("f4", 3), device=device).shape == (0, 2, 3)
    for host in (pinned, pinned[1], particles(4)[1:]):
        assert not may_hide_data(host)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_floats_become_integers_as_in_the_language(device, dtype):
    host, limits = np.float32([np.nan, 2.0**31, -3e10, -1.5, 2.5]), np.iinfo(dtype)
    want = [0, limits.max, limits.min, max(limits.min, -1), 2]
    for source in (host, gk.asarray(host, device=device)):
        assert np.asarray(gk.asarray(source, dtype, device=device)).tolist() == want
    assert gk.asarray(host[1:2], dtype, device=device).item() == limits.max


def test_a_sequence_is_assigned_as_its_items_would_be(device):
    array = gk.zeros(np.array(2), np.int8, device=device)
    array[:] = [1.0, 2]
    with raises(TypeError, "f64", "i8"):
        array[:] = [1.5, 2]
    with raises(ValueError, "300", "int8"):
        array[:] = [300, 2]
    assert_same(array, [1, 2])
    with raises(ValueError, "2 items", "mass"):
        gk.zeros(2, PARTICLE, device=device)[:] = (1, 2.0)


def test_a_numpy_scalar_cannot_be_written():
    with raises(ValueError, "dst", "read-only"):
        gk.copy(np.float32(0), np.ones((), np.float32))


def test_python_scalars(device):
    array = gk.asarray([3, 4], device=device)
    assert (int(array[0]), float(array[1]), complex(array[0]), bool(array[0])) == (3, 4, 3, True)
    assert "abcde"[array[0]] == "d"
    assert f"{array[1]:03}" == "004"
    assert [int(item) for item in array] == [3, 4]
    with raises(ValueError, "(2,)"):
        bool(array)


def test_pickling_and_copying(device):
    array = gk.asarray(particles(6), device=device)[::2]
    for other in (pickle.loads(pickle.dumps(array)), copy.copy(array), copy.deepcopy(array)):
        assert other.device is device
        assert_same(other, particles(6)[::2])
        other["id"] = -1
    assert_same(array, particles(6)[::2])


def test_the_pool_reuses_memory(device):
    gk.empty(1 << 20, np.uint8, device=device)
    before = device.memory_info()
    arrays = [gk.empty((1 << 20) - 7, np.uint8, device=device)]
    during = device.memory_info()
    assert during.used - before.used == before.pooled - during.pooled == 1 << 20
    assert arrays[0].address % 256 == 0
    arrays = [arrays[0][5:]]
    assert device.memory_info().used == during.used
    arrays.clear()
    assert device.memory_info().used == before.used


def test_the_pool_can_be_emptied(device):
    kept, size = gk.full(1000, 7, np.uint32, device=device), 64 << 20
    busy = gk.empty(size // 4, np.uint32, device=device)
    gk.copy(busy[:1000], np.zeros(1000, np.uint32), wait=False)  # the queue holds it for now
    del busy
    before = device.memory_info()
    device.empty_pool()
    after = device.memory_info()
    assert after.pooled == 0
    assert after.used <= before.used + before.pooled - size
    assert_same(kept, [7] * 1000)
    with gk.record(device), raises(gk.Error, "emptying the pool"):
        device.empty_pool()


def test_running_out_of_memory(device):
    gk.empty(1000, device=device)
    gk.copy(gk.empty(5000, np.float64, device=device), np.ones(5000), wait=False)  # still held
    with raises(gk.OutOfMemoryError, f"{1 << 60:,} bytes") as caught:
        gk.empty(1 << 60, np.uint8, device=device)
    assert isinstance(caught.value, MemoryError)
    assert device.memory_info().pooled == 0
    assert_same(gk.full(2, 1.0, device=device), [1, 1])
