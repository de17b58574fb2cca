import gk
import gk.array_api as xp
import numpy as np
import pytest
from agreement import agree, everywhere, sample

REAL_INPUT = ("rfft", "ihfft", "rfftn")


@everywhere
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_along_an_axis(on, name):
    x = sample((3, 6), "f4" if name in REAL_INPUT else "c8")
    for options in ({}, {"n": 5, "axis": 0, "norm": "ortho"}, {"n": 3, "norm": "forward"}):
        agree(on, lambda xp, x, o=options: getattr(xp.fft, name)(x, **o), x, roundings=8)


@everywhere
@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
def test_along_axes(on, name):
    x = sample((2, 3, 4), "f8" if name in REAL_INPUT else "c16")
    for options in ({}, {"s": (3, -1), "axes": (2, -2), "norm": "ortho"}):
        agree(on, lambda xp, x, o=options: getattr(xp.fft, name)(x, **o), x, roundings=8)


@everywhere
def test_other_dtypes_are_converted(on):
    for dtype, result in [("i2", "c16"), ("f2", "c8"), ("f4", "c8")]:
        got = xp.fft.fft(xp.asarray([1, 2], dtype=dtype, device=on))
        assert got.dtype == result and np.asarray(got).tolist() == [3, -1]
    assert xp.fft.fft(xp.ones((0, 4), device=on)).shape == (0, 4)


def test_transforms_replay(real_device):
    x = xp.zeros((2, 67), dtype=xp.complex64, device=real_device)
    with gk.record(real_device) as graph:
        spectrum = xp.fft.fft(x)
    x[:, 0] = 2
    graph.replay()
    np.testing.assert_allclose(np.asarray(spectrum), 2, rtol=1e-5)


@everywhere
@pytest.mark.parametrize("name", ["fftfreq", "rfftfreq"])
def test_frequencies(on, name):
    def frequencies(xp, like, n):
        return getattr(xp.fft, name)(n, d=0.3, dtype=like.dtype, device=like.device)

    for n, dtype in [(1, "f8"), (6, "f8"), (7, "f4")]:
        agree(on, lambda xp, x, n=n: frequencies(xp, x, n), np.zeros(1, dtype), roundings=0)


@everywhere
@pytest.mark.parametrize("name", ["fftshift", "ifftshift"])
@pytest.mark.parametrize("axes", [None, -1, (0, 1)], ids=str)
def test_shifts(on, name, axes):
    agree(on, lambda xp, x: getattr(xp.fft, name)(x, axes=axes), sample((3, 4, 5)), roundings=0)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda a: xp.fft.fft(a, n=0), ValueError, "length of 0"),
        (lambda a: xp.fft.fft(a, n=-1), ValueError, "length of -1"),
        (lambda a: xp.fft.irfft(a[:, :1]), ValueError, "length of 0"),
        (lambda a: xp.fft.fft(a, axis=2), ValueError, "axis 2"),
        (lambda a: xp.fft.fft(a, norm="unit"), ValueError, "'unit'"),
        (lambda a: xp.fft.rfft(a * 1j), TypeError, "complex128"),
        (lambda a: xp.fft.fftn(a, s=(2,), axes=(0, 1)), ValueError, "each of 2 axes"),
        (lambda a: xp.fft.rfftn(a, axes=()), ValueError, "one axis"),
        (lambda a: xp.fft.fftfreq(0, device=a.device), ValueError, "n=0"),
        (lambda a: xp.fft.fftfreq(3, dtype=xp.int32, device=a.device), TypeError, "int32"),
    ],
)
def test_mistakes(call, error, text):
    with pytest.raises(error, match=text):
        call(xp.ones((2, 3), device="reference"))
