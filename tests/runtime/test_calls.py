import inspect
import pickle

import gk
import numpy as np
import pytest
from harness import assert_same, raises
from runtime_helpers import KERNELS, floats, kernels


def up(device, *hosts):
    return [gk.asarray(host, device=device) for host in hosts]


def test_attributes():
    m = gk.load(KERNELS, constants={"TILE": np.int32(32)})
    assert m.TILE == 32
    assert m.__doc__ == "Kernels for the runtime's tests."
    assert m.axpy.__doc__ == "Adds a * x to y."
    assert list(inspect.signature(m.add).parameters) == ["x", "k"]
    assert inspect.signature(m.add).parameters["k"].default == 1
    assert {"axpy", "Params", "g", "TILE"} <= set(dir(m))
    assert m.Particle.dtype.fields["mass"][1] == 8
    with raises(AttributeError, "did you mean 'axpy'"):
        m.axpi  # noqa: B018
    with raises(AttributeError, "uniform"):
        m.TILE = 3
    with raises(ValueError, "'double'"):
        gk.load(KERNELS, precision="quad")


def test_struct_instances():
    m = kernels()
    p = m.Particle(1, mass=2, at=[1, 2, 3])
    p.at[1] = 5
    p.id = 7
    assert_same(p, {"id": 7, "mass": 2.0, "at": [1, 5, 3]})
    assert pickle.loads(pickle.dumps(p)) == p != m.Particle(1, 2, [1, 2, 3])
    assert pickle.loads(pickle.dumps(m.Params)) is m.Params
    assert m.Params(0.1).gain == np.float32(0.1)
    assert repr(m.Params(2)) == "Params(gain=2.0, bias=0.5)"
    with raises(TypeError, "'gain'"):
        m.Params()
    with raises(TypeError, "Particle.id", "i32", "float"):
        p.id = 1.5
    with raises(ValueError, "3 items"):
        p.at = [1, 2]
    with raises(AttributeError, "speed"):
        p.speed = 1


def test_fields_and_parameters_may_have_pythons_names(device):
    m = gk.compile(
        "struct S:\n    dtype: i32\n    _data: i32\n    self: i32\n"
        "kernel f(self: S, named: i32) -> S:\n    return S(self._data, self.self, named)\n",
        device=device,
    )
    result = m.f(self=m.S(1, 2, self=3), named=4)
    assert (result.dtype, result._data, result.self, m.S.dtype.itemsize) == (2, 3, 4, 12)


def test_keywords_and_defaults(device):
    m, (x,) = kernels(), up(device, np.zeros(3, np.int32))
    for _ in range(2):
        m.add(x)
        m.add(x, 10)
        m.add(k=100, x=x)
    assert_same(x, [222] * 3)
    for args, named, text in [
        ((), {}, "needs 'x'"),
        ((x, 1, 2), {}, "takes 2"),
        ((x,), {"x": x}, "'x' twice"),
        ((x,), {"j": 1}, "no parameter 'j'"),
    ]:
        with raises(TypeError, text):
            m.add(*args, **named)


def test_a_repeated_call_is_still_checked(device):
    m, (x, y) = kernels(), up(device, np.zeros(3, np.int32), floats(8))
    m.add(x, 1)
    with raises(ValueError, "'k'", "i32"):
        m.add(x, 1 << 31)
    with raises(TypeError, "'k'", "float"):
        m.add(x, 1.0)
    m.axpy(0, y[:4], y[4:])
    with raises(ValueError, "'y'", "overlaps 'x'"):
        m.axpy(0, y[:4], y[:4][::-1])
    z = gk.asarray(floats(12), device=device)
    m.axpy(0, z[:6], gk.asarray(floats(6), device=device))
    with raises(ValueError, "overlaps"):
        m.axpy(1, z[:6], z[4:10])
    with pytest.raises(ValueError):
        m.axpy(1, y, z)
    assert_same((x, y, z), ([1] * 3, floats(8), floats(12)))


def test_scalars_that_change(device):
    m, (x, y) = kernels(), up(device, np.ones(1, np.float32), np.zeros(1, np.float32))
    for a in (0.1, 0.0, -0.0, 1e300, 3, 2**40 + 1, np.float32(7), True, np.nan, 0.1):
        y[...] = -0.0
        m.axpy(a, x, y)
        with np.errstate(over="ignore"):
            assert_same(y, np.array([a], np.float32))


def test_a_changed_integer_is_tested_against_what_was_proved(device):
    m, (x, y) = kernels(), up(device, floats(8), floats(2))
    for start in (0, 6, 7, 3, -1, 3, 1 << 32, 7, 0):
        if 0 <= start <= 6:
            m.pick(x, y, start)
            assert_same(y, [start, start + 1])
        else:
            with pytest.raises(gk.BoundsError):
                m.pick(x, y, start)
                device.synchronize()


def test_aliasing(device):
    for x in (floats(8), *up(device, floats(8))):
        kernels(device).axpy(2, x, x)
        kernels(device).axpy(1, x[::2], x[1::2])
        assert_same(x, [0, 3, 6, 15, 12, 27, 18, 39])


def test_arrays_that_cannot_be_written(device):
    m, frozen = kernels(device), floats(4)
    frozen.flags.writeable = False
    sliding = np.lib.stride_tricks.as_strided(np.zeros(6, np.int32), (3, 3), (4, 4))
    with raises(ValueError, "'y'", "read-only"):
        m.axpy(1, floats(4), frozen)
    with raises(ValueError, "'x'", "repeat"):
        m.mark(sliding)
    y = floats(4)
    m.axpy(1, frozen, y)
    assert_same(y, 2 * floats(4))


def test_a_read_only_file_mapping(device, tmp_path):
    np.save(tmp_path / "x.npy", np.ones(100_000, np.float32))
    assert kernels(device).total(np.load(tmp_path / "x.npy", mmap_mode="r")) == 100_000


def test_two_devices(real_device):
    with raises(ValueError, "'x'", "'y'", "reference", str(real_device)):
        kernels().axpy(1, *up(real_device, floats(2)), *up("reference", floats(2)))


def test_host_and_device_arrays_mix(device):
    host, (array,) = floats(6).astype(">f4")[::-1], up(device, floats(6))
    kernels().axpy(1, array, host)
    kernels().axpy(2, host, array)
    assert host.tolist() == [5] * 6
    assert_same(array, floats(6) + 10)


def test_results(device):
    m = kernels(device)
    assert m.total(floats(5)) == 10 and type(m.total(floats(5))) is np.float32
    assert type(m.doubled(floats(2))) is np.ndarray
    (x,) = up(device, floats(5) + 1)
    for _ in range(2):
        results = (m.total(x), m.doubled(x), *m.length(x))
        assert all(isinstance(result, gk.Array) for result in results)
        assert_same(results, (np.float32(15), 2 * floats(5) + 2, np.int64(5), np.float32(1)))


def test_results_pass_on_as_scalars(device):
    m, (x, y) = kernels(), up(device, floats(3), floats(3))
    for _ in range(2):
        m.axpy(m.total(x), x, y)
    m.scale(y, up(device, np.array(m.Params(1, 1)))[0])
    assert_same(y, [1, 8, 15])
    total, small, wide = up(device, np.zeros(1, np.int64), np.int8(3), np.int64(3))
    m.count(total, small)
    assert_same(total, [12])
    with raises(TypeError, "'k'", "i32", "i64"):
        m.add(*up(device, np.zeros(1, np.int32)), wide)


def test_struct_arguments(device):
    m, (x,) = kernels(device), up(device, floats(2))
    record = np.array((0.5, 2.0), [("bias", "f8"), ("gain", ">f4")])[()]
    for p in (m.Params(2), {"gain": 2}, record) * 2:
        x[...] = floats(2)
        m.scale(x, p)
        assert_same(x, [0.5, 2.5])
    with raises(TypeError, "'p'", "'gian'"):
        m.scale(x, {"gian": 2})
    assert_same(m.spread(m.Pair[np.int16](2)), np.int16(7))
    assert_same(m.spread({"a": 1.0, "b": 3.0}), np.float32(2))
    assert_same(m.spread(np.array((1, 5), [("a", "u1"), ("b", "u1")])), np.uint8(4))


def test_const_arguments(device):
    m, (x,) = kernels(), up(device, floats(2))
    for times in (1, 3, 1, 3):
        m.mapped(x, m.twice, times)
    assert_same(x, [0, 144])
    with raises(TypeError, "'f'", "const"):
        m.mapped(x, print)


def test_a_const_may_hold_lists(device):
    m = gk.compile("kernel add(x: mut f32[n], w: const):\n    x += w[1][0]\n")
    (x,), w = up(device, floats(2)), [[1, 2], [3, 4]]
    m.add(x, w)
    w[1][0] = 10
    m.add(x, w)
    assert_same(x, [13, 14])


def test_dump_takes_a_parameter_named_target():
    m, x = (
        gk.compile("kernel f(x: f32[n], target: mut f32[n]): target[:] = x", device="reference"),
        floats(2),
    )
    y = x.copy()
    assert m.f.dump(x=x, target=y) == m.f.dump(x, y) == m.f.dump(x, y, target=None)
    assert "__global__" in m.f.dump(x, y, target="cuda")
    with raises(TypeError, "needs 'target'"):
        m.f.dump(x, target="cuda")
    with raises(ValueError, "must be one of"):
        m.f.dump(x, y, target=y)


def test_odd_arguments_are_named():
    with raises(TypeError, "constants", "list"):
        gk.load(KERNELS, constants=[32])
    with raises(TypeError, "'p'", "list"):
        kernels("reference").spread({"a": [], "b": []})


def test_a_launch_sees_the_uniforms_of_its_call(device):
    m, (x,) = gk.load(KERNELS), up(device, np.zeros(2, np.float32))
    assert m.g == np.float32(9.81)
    m.g = 1
    m.fall(x)
    m.g, m.setup.gain = 2, 10
    m.fall(x)
    m.setup = {"gain": 3}
    m.fall(x)
    m.g = 1000
    assert_same(x, [38, 38])
    with raises(TypeError, "'g'", "str"):
        m.g = "much"


def test_pickling_needs_no_files(device, tmp_path):
    (tmp_path / "util.gk").write_text("uniform k: i32 = 1\ndef f(v: i32):\n    return v + k\n")
    (tmp_path / "main.gk").write_text(
        "from util import f, k\nconst N = 1\nkernel run(v: i32) -> i32:\n    return f(v) * N\n"
    )
    m = gk.load(tmp_path / "main.gk", device=device, constants={"N": 10})
    m.k = 5
    data = pickle.dumps((m, m.run))
    for path in tmp_path.iterdir():
        path.unlink()
    other, run = pickle.loads(data)
    assert run(1) == 60
    other.k = 6
    assert (run(1), m.run(1), pickle.loads(data)[1](1)) == (70, 60, 60)


def test_regions(device):
    x, want = gk.zeros((6, 7), np.int32, device=device), np.zeros((6, 7), np.int32)
    for region in [np.s_[1:3, ::2], (3, 4), (2, 4), np.s_[:, 5:99], np.s_[2:2, :], (3, 4)]:
        kernels().mark(x, region=region)
        want[region] += 1
    assert_same(x, want)
    for region in (np.s_[-1:, :], np.s_[::-1, :], np.s_[:], ()):
        with raises(ValueError, "region"):
            kernels().mark(x, region=region)


def test_a_failure_is_raised_once_at_the_next_wait(device):
    m = kernels()
    x, bad, good, y = up(device, floats(4), np.int32([0, 9]), np.int32([1, 2]), floats(2))
    for wait in (device.synchronize, lambda: np.asarray(y), lambda: m.total(x).item()):
        m.gather(x, bad, y)
        m.gather(x, good, y)
        with raises(gk.BoundsError, "kernels.gk", "9"):
            wait()
        assert_same(y, [1, 2])


def test_the_host_waits_where_it_must(device):
    x = gk.full(3, 20, np.float32, device=device)
    assert int(kernels().shrink(x)) == 5
    assert "wait" in str(kernels().shrink.explain(x))


def test_explain_and_dump_run_nothing(device):
    m, x = kernels(device), gk.zeros(1000, np.float32, device=device)
    report = m.doubled.explain(x)
    assert (report.launches, report.temporary_bytes) == (1, 0)
    report = m.smooth.explain(x, rounds=3)
    assert (report.launches, report.temporary_bytes) == (6, 4000)
    host = floats(4)
    assert m.axpy.explain(1, host, host).launches == 1
    assert "axpy" in m.axpy.dump(1, host, host)
    assert "__global__" in m.axpy.dump(1, host, host, target="cuda")
    assert_same(host, floats(4))


def test_sanitizing_device_arrays(device):
    m = gk.compile(
        "kernel put(x: mut i32[n], at: i32[k]):\n    for i in parallel(k):\n        x[at[i]] = i\n",
        sanitize=True,
    )
    x, fine, racy = up(device, np.zeros(3, np.int32), np.int32([2, 0]), np.int32([1, 1]))
    m.put(x[::-1], fine)
    assert_same(x, [0, 0, 1])
    with pytest.raises(gk.SanitizerError):
        m.put(x, racy)


def test_a_kernel_imported_under_another_name(tmp_path):
    (tmp_path / "lib.gk").write_text("kernel one() -> int:\n    return 1\n")
    (tmp_path / "main.gk").write_text("from lib import one as uno\n")
    assert gk.load(tmp_path / "main.gk", device="reference").uno() == 1


def test_views_that_differ_only_in_their_offset(tuned_device):
    """Code for arrays that start their allocations must not be reused for the rows further on."""
    kernel = gk.compile("kernel bump(x: f32[n], y: mut f32[n]):\n    y += x\n").bump
    source = np.arange(192, dtype=np.float32).reshape(3, 64)
    expected = np.zeros_like(source)
    x, y = (gk.asarray(a, device=tuned_device, copy=True) for a in (source, expected))
    for read, written in [(0, 0), (0, 0), (1, 0), (0, 2), (0, 0), (2, 1), (0, 0)]:
        kernel(x[read], y[written])
        expected[written] += source[read]
    np.testing.assert_array_equal(np.asarray(y), expected)
