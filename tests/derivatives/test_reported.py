"""Gradients that are known exactly, on every device."""

import json
import math
from pathlib import Path

import gk
import numpy as np
import pytest

HERE = Path(__file__).parent
CASES = {
    "product": ([2, 3, 4], [12, 8, 6]),
    "squared_total": ([2, 3, 4], [20, 20, 20]),
    "value_before_a_loop": ([3, 5], [60, 18]),
    "squares_until": ([2], [32]),
    "maximum_with_a_gap": ([1, 5, 9, 2], [0, 1, 0, 0]),
    "overwritten": ([2, 3], [9, 12]),
    "fixed_array": ([7, 1, 1, 1], [4, 0, 0, 0]),
    "scattered_maximum": ([1, 4, 2], [0, 2, 0]),
    "not_chosen": ([0, 2], [0, 1]),
    "power": ([0, 1], [1, 0]),
}


def _check(device, name):
    kernel = getattr(gk.load(HERE / "reported.gk", device=device), name)
    x, wanted = (np.array(each, np.float32) for each in CASES[name])
    value, gradient = gk.value_and_grad(kernel, "x")(x)
    np.testing.assert_array_equal(gradient, wanted, strict=True)
    direction = np.arange(1, len(x) + 1, dtype=np.float32)
    assert gk.jvp(kernel, x, tangents={"x": direction}) == (value, wanted @ direction)
    assert value == kernel(x)


@pytest.mark.parametrize("name", CASES)
def test_on_the_interpreter(name):
    _check("reference", name)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_on_a_device(device, name):
    _check(device, name)


def _check_mixture(device):
    """The numbers are those of ADBench's own test."""
    data = json.loads((HERE.parent / "data" / "adbench_gmm.json").read_text(encoding="utf-8"))
    alpha, mean, factor, x = (np.array(data[name]) for name in ("alpha", "mean", "factor", "x"))
    (count, d), gamma, w = mean.shape, data["gamma"], mean.shape[1] + data["m"] + 1
    log_gamma = d * (d - 1) / 4 * math.log(math.pi)
    log_gamma += sum(math.lgamma((w - j) / 2) for j in range(d))
    rest = -x.size * math.log(2 * math.pi) / 2
    rest -= count * (w * d * math.log(gamma / math.sqrt(2)) - log_gamma)
    kernel = gk.load(HERE / "reported.gk", device=device).mixture
    both = gk.value_and_grad(kernel, ("alpha", "mean", "factor"))
    value, gradients = both(alpha, mean, factor, x, gamma, data["m"], rest)
    assert value == pytest.approx(data["objective"], abs=1e-10)
    flat = np.concatenate([gradient.ravel() for gradient in gradients])
    np.testing.assert_allclose(flat, data["gradient"], rtol=0, atol=1e-10)


def test_the_mixture_on_the_interpreter():
    _check_mixture("reference")


@pytest.mark.slow
def test_the_mixture_on_a_device(device):
    _check_mixture(device)
