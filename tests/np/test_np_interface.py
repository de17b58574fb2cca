"""What gk.np does where it cannot be compared with NumPy: refusals, files, devices and laziness."""

import pickle
import subprocess
import sys

import gk
import numpy
import pytest
from gk import np
from harness import assert_same, raises
from numpy_oracle import default_device


@pytest.fixture(autouse=True)
def on_the_interpreter():
    with default_device("reference"):
        yield


def test_importing_gk_imports_neither_this_nor_numpy():
    program = "import gk, sys; assert not {'gk.np', 'numpy'} & set(sys.modules); gk.np.linalg.norm"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "name", ["ma", "datetime64", "linalg.tensorinv", "random.zipf", "lib.stride_tricks.as_strided"]
)
def test_a_missing_name_says_that_it_is_numpys(name):
    with raises(AttributeError, "lacks NumPy's", name.rpartition(".")[2]):
        eval(f"np.{name}")
    with raises(AttributeError, "has no attribute"):
        eval(f"np.{name}_x")


REFUSED = [
    ("np.add(x, 1, order='F')", TypeError, "'order'"),
    ("np.sum(x, subok=True)", TypeError, "subok"),
    ("np.quantile(x, 0.5, weights=x)", TypeError, "weights"),
    ("np.quantile(x, 0.5, method='closest_observation')", ValueError, "'linear'"),
    ("np.pad(x, 1, 'reflect', reflect_type='odd')", ValueError, "'even'"),
    ("np.pad(x, 1, 'edge', constant_values=1)", ValueError, "constant_values"),
    ("np.linalg.pinv(x[None], 0.1, rtol=0.2)", ValueError, "only one"),
    ("np.matvec(x, x)", ValueError, "not matrices"),
    ("np.ravel(x, 'K')", ValueError, "order"),
    ("np.errstate(divide='raise')", ValueError, "divide"),
    ("np.seterr(all='raise')", ValueError, "'ignore'"),
    ("np.sin(x, out=numpy.zeros(3))", TypeError, "gk.Array"),
    ("np.add.at(numpy.zeros(3), [0], 1)", TypeError, "gk.Array"),
    ("np.power.at(x, [0], 2)", TypeError, "lacks power.at"),
    ("np.array(['a'])", TypeError, "dtype"),
    ("np.array([x, None])", (TypeError, ValueError), ""),
    ("setattr(x, 'shape', (3, 1))", AttributeError, "reshape"),
    ("x.T[::2].reshape(1, 2, order='A')", ValueError, "order"),
    ("np.zeros((2, 2)).T.reshape(4, copy=False)", ValueError, "copy=False"),
    ("numpy.put(x, [0], 1)", TypeError, "cannot write"),
    ("numpy.sum(numpy.ones((2, 3)), 0, out=x)", TypeError, "cannot write"),
]


@pytest.mark.parametrize(("line", "kind", "text"), REFUSED)
def test_what_is_not_supported_is_an_error(line, kind, text):
    with raises(kind, text):
        eval(line, {"np": np, "numpy": numpy, "x": np.zeros(3)})


def test_numpys_own_functions_still_give_numpy_arrays():
    """They would call the array's method of the same name, if it did not step in."""
    x = np.asarray([[3.0, 1.0], [2.0, 4.0]])
    names = (
        "sum mean std max amin any argmax cumsum transpose squeeze real imag round argsort ravel"
    )
    for name in names.split():
        got = getattr(numpy, name)(x)
        assert isinstance(got, numpy.ndarray | numpy.generic)
        assert_same(got, getattr(numpy, name)(numpy.asarray(x)))
    assert type(numpy.moveaxis(x, 0, 1)) is type(numpy.clip(x, 2, 3)) is numpy.ndarray


def test_host_operands_join_the_arrays_on_their_device(real_device):
    x = gk.asarray([1.0, 2.0], device=real_device)
    for result in (
        np.add([1, 2], x),
        np.hstack([[0], x]),
        np.where([True, False], 1, x),
        [1, 2] - x,
    ):
        assert result.device == real_device
    with raises(ValueError, "to_device"):
        np.add(x, np.ones(2))


def test_functions_and_methods_fuse():
    x, y = np.asarray([1.0, 4.0]), np.asarray([2.0, 3.0])
    with gk.profile() as profile:
        total = np.power(np.clip(np.maximum(x, y), 0, 3.5), 3).astype(np.float32).sum()
    assert [t.launches for t in profile.kernels.values()] == [1] and total.item() == 8 + 3.5**3


def test_a_scalar_type_stands_for_numpys():
    assert np.float32 == numpy.float32 == np.zeros(1, np.float32).dtype.type != np.float64
    assert {numpy.uint8: 1}[np.uint8] == 1 and type(np.float64(2)) is numpy.float64
    assert isinstance(numpy.int32(1), np.int32) and numpy.issubdtype(numpy.int32, np.int32)
    assert numpy.zeros(1, np.int16).dtype == "i2" and np.float64("inf") == np.inf
    assert pickle.loads(pickle.dumps([np.float32, np.add])) == [np.float32, np.add]


def test_records_can_be_made_and_copied():
    points = np.zeros(3, [("x", "f4"), ("n", "i4")])
    points["n"] += 2
    assert points.copy()[::2].ravel().tolist() == [(0.0, 2)] * 2


def test_files(tmp_path):
    x = np.asarray([[1.5, 2], [3, 4]])
    np.save(tmp_path / "a.npy", x)
    np.savez(tmp_path / "b.npz", x, named=x.T)
    np.savez_compressed(tmp_path / "c.npz", named=x)
    np.savetxt(tmp_path / "d.csv", x, delimiter=",")
    with np.load(tmp_path / "b.npz") as archive:
        assert sorted(archive.files) == ["arr_0", "named"]
        found = [np.load(tmp_path / "a.npy"), archive["arr_0"], archive["named"].T]
    found += [np.load(tmp_path / "c.npz")["named"], np.loadtxt(tmp_path / "d.csv", delimiter=",")]
    for array in (*found, np.genfromtxt(tmp_path / "d.csv", delimiter=",")):
        assert type(array) is gk.Array
        np.testing.assert_array_equal(array, x)
    numpy.save(tmp_path / "e.npy", numpy.array([{}]))
    with raises(ValueError, "allow_pickle"):
        np.load(tmp_path / "e.npy")


def test_print_options_and_errors_are_numpys():
    with np.printoptions(), np.errstate(divide="ignore"):
        np.set_printoptions(precision=2)
        assert np.get_printoptions()["precision"] == 2
        assert str(np.log([0, 2])) == "[-inf 0.69]"
    with pytest.raises(np.linalg.LinAlgError):
        np.linalg.inv(np.zeros((2, 2)))
    with pytest.raises(np.exceptions.AxisError):
        np.zeros(2).sum(1)


def test_a_device_without_double_precision_works_in_single():
    device = gk.device("reference")._with_target(f64=False)
    host = numpy.array([3, 1, 4, 1, 5, 9], numpy.float32)
    x = gk.asarray(host, device=device)
    calls = "np.quantile(x, [0.2, 0.5]), np.cov(x), np.histogram(x, 3, density=True)[0]"
    calls += ", np.interp(x, [0, 9], [1, 2]), np.pad(x, 1, 'linear_ramp'), np.std(x > 2, ddof=1)"
    got, want = eval(calls, {"np": np, "x": x}), eval(calls, {"np": numpy, "x": host})
    for mine, theirs in zip(got, want, strict=True):
        assert mine.dtype == np.float32
        numpy.testing.assert_allclose(mine, theirs, rtol=1e-6)


@pytest.mark.slow
def test_colliding_updates_and_long_convolutions(real_device):
    """Sizes at which many threads meet, which the lines that Hypothesis draws do not reach."""
    rng = numpy.random.default_rng(0)
    places, values = rng.integers(-50, 50, 200_003), rng.integers(-9, 99, 200_003)
    on_device = gk.asarray(places, device=real_device)
    for name, dtype in [("add", "u1"), ("add", "c8"), ("maximum", "f4"), ("bitwise_xor", "i2")]:
        want, got = numpy.zeros(50, dtype), np.zeros(50, dtype, device=real_device)
        getattr(numpy, name).at(want, places, values.astype(dtype))
        getattr(np, name).at(got, on_device, values.astype(dtype))
        assert_same(got, want)
    assert_same(np.bincount(abs(on_device), values), numpy.bincount(abs(places), values))
    assert_same(np.histogram(on_device, 7)[0], numpy.histogram(places, 7)[0])
    for length in (5, 700):
        got = np.convolve(on_device, values[:length], "same")
        assert_same(got, numpy.convolve(places, values[:length], "same"))
