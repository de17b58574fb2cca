"""The passes of the Fourier transform, against NumPy in higher precision."""

import gk
import harness
import numpy as np
import pytest
from algorithms import SWEPT, up
from gk.stdlib._load import load
from gk.stdlib.internal import fft
from harness import assert_same, is_thinned


def random(shape, dtype):
    x = np.random.default_rng(shape).standard_normal((2, *shape))
    return (x[0] + 1j * x[1] if np.dtype(dtype).kind == "c" else x[0]).astype(dtype)


def check(got, want):
    """The error's norm is a few roundings, as in the best libraries."""
    got = np.asarray(got)
    assert got.shape == want.shape
    assert np.linalg.norm(got - want) <= 5 * np.finfo(got.dtype).eps * np.linalg.norm(want)


def forward(x, axis, device):
    return fft.transform(up(x, device), axis, x.shape[axis], inverse=False, scale=1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_every_kind_of_length(real_device, dtype):
    if is_thinned(real_device) and dtype is np.complex128:
        pytest.skip("the default driver covers this case")
    direct, passes = [343, 1001, 61 * 59 * 2], [2048, 4096, 8192, 3**9, 5**6, 100_000]
    for n in [*range(2, 70), *direct, *passes, 4099, 2 * 65537]:
        x = random((2, n), dtype)
        check(forward(x, 1, real_device), np.fft.fft(x.astype(np.clongdouble)))


@pytest.mark.parametrize("shape", [(3, 120, 1), (2, 1200, 3), (2, 67, 3)], ids=str)
def test_every_device_gives_the_same_bits(device, shape):
    if is_thinned(device) and shape[1] != 120:
        pytest.skip("the default driver covers this case")
    x = random(shape, np.complex64)
    got = forward(x, 1, device)
    check(got, np.fft.fft(x.astype(complex), axis=1))
    assert_same(got, forward(x, 1, next(iter(harness.real_devices().values()), "reference")))


def test_groups_take_turns_with_scratch(small_device):
    x = random((40, 48, 3), np.complex64)
    check(forward(x, 1, small_device), np.fft.fft(x.astype(complex), axis=1))


@pytest.mark.parametrize("on", SWEPT, ids=str)
@pytest.mark.parametrize("n", [1, 12, 15, 67, 134, 1200])
@pytest.mark.parametrize("given", [0, 5, 1300])
def test_halves_are_cut_and_padded(on, n, given):
    x, z = random((given, 2), np.float32), random((given, 2), np.complex64)
    got = fft.transform(up(x, on)[::-1], 0, n, inverse=False, scale=2, half_out=True)
    check(got, 2 * np.fft.rfft(np.r_[x[::-1], np.zeros((1, 2))], n, 0))
    got = fft.transform(up(z, on), 0, n, inverse=True, scale=1 / n, half_in=True)
    assert got.dtype == np.float32
    check(got, np.fft.irfft(np.r_[z, np.zeros((1, 2))], n, 0))


def test_a_pass_has_no_races_and_needs_no_checks():
    x = random((3, 2 * 3 * 5 * 7 * 8, 1), np.complex64)
    y, form = np.empty_like(x), {"n": x.shape[1], "mirrored": False, "inverse": False, "scale": 1}
    load("fft", sanitize=True).radix_pass(x, y, form, x.shape[1], 1, 2, 256)
    check(y, np.fft.fft(x.astype(complex), axis=1))
    source = load("fft").radix_pass.dump(x, y, form, x.shape[1], 1, 2, 256, target="cuda")
    assert "report" not in source
    harness.compile_cuda(source)


def test_three_passes(real_device):
    if not real_device.is_gpu:
        pytest.skip("it takes a CPU too long")
    x = random((3 * 2**20,), np.complex64)
    check(
        fft.transform(gk.asarray(x, device=real_device), 0, x.size, inverse=True, scale=1),
        np.fft.ifft(x.astype(complex), norm="forward"),
    )
