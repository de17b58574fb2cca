"""Runs one expression in gk and in array-api-strict, and compares the results."""

import array_api_strict as strict
import gk
import gk.array_api as xp
import harness
import numpy as np
import pytest

# The interpreter and the GPUs. These functions are Python around the library's kernels, and the
# library's own tests run those kernels on the CPU drivers.
everywhere = pytest.mark.parametrize(
    "on",
    [
        pytest.param(harness.devices()[name], id=name)
        for name in harness.selected(harness.devices())
        if name == "reference" or name.endswith("-gpu")
    ],
)


def sample(shape, dtype="f8", seed=0):
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind in "biu":
        return rng.integers(-9 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 10, shape, dtype)
    x = rng.standard_normal((2, *shape))
    return np.asarray(x[0] + 1j * x[1] if dtype.kind == "c" else x[0], dtype)


def agree(on, expression, *arrays, roundings=100):
    """`expression(namespace, *arrays)` gives the same fields, shapes, dtypes and values."""
    got = expression(xp, *(xp.asarray(x, device=on) for x in arrays))
    want = expression(strict, *map(strict.asarray, arrays))
    if isinstance(want, tuple):
        assert getattr(got, "_fields", None) == getattr(want, "_fields", None)
    else:
        got, want = (got,), (want,)
    for ours, theirs in zip(got, want, strict=True):
        assert isinstance(ours, gk.Array) and ours.device == on
        ours, theirs = np.asarray(ours), np.from_dlpack(theirs)
        if theirs.dtype.kind in "fc" and roundings:
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            slack = roundings * np.finfo(theirs.dtype).eps * scale
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=slack, strict=True)
        else:
            harness.assert_same(ours, theirs)
