"""Runs small programs on Mesa's Rusticl, even if it fails the self-test, for `test_rusticl.py`.

Rusticl has no f64 and no 64-bit atomics, so it is the real thing for gk's handling of both. These
programs keep clear of what the self-test finds wrong with it.
"""

import contextlib

import gk
import numpy as np
from gk.runtime.drivers import selftest
from gk.stdlib import histogram, psf

SOURCE = """
kernel truths(x: i32[2]):
    print(x[0] > 0, x[1] > 0)

kernel totals(keys: i32[n], x: int[n], out: mut int[m]):
    for i in parallel(n):
        out[keys[i]] += x[i]

kernel scaled(x: mut f32[n], dt: f64):
    x *= f32(dt / 2)

kernel wide(x: mut f32[n], dt: f64):
    x[:] = f32(x * dt)
"""


def open_anyway():
    run = selftest.run

    def lenient(*args):
        with contextlib.suppress(gk.DeviceError):
            return run(*args)
        return selftest.Outcome(keeps_subnormals=False, works_in_place=False)

    selftest.run = lenient
    selftest.require_fixed_reductions = lambda backend, array: None
    return next(device for device in gk.devices() if "llvmpipe" in device.name)


def main():
    device, rng = open_anyway(), np.random.default_rng(0)
    module = gk.compile(SOURCE, device=device, name="narrow.gk")
    module.truths(np.array([1, 0], np.int32))
    device.synchronize()

    keys, x = rng.integers(0, 3, 999, np.int32), rng.integers(-(2**50), 2**50, 999)
    out = np.zeros(3, np.int64)
    module.totals(keys, x, out)
    assert out.tolist() == [x[keys == k].sum() for k in range(3)]

    y = np.ones(5, np.float32)
    module.scaled(y, 3.0)
    assert y.tolist() == [1.5] * 5
    try:
        module.wide(y, 3.0)
    except gk.DeviceError as error:
        print(error)

    values = rng.random(200, np.float32)
    there = gk.asarray(values, device=device)
    counts = np.asarray(histogram.histogram(there, 7, 0, 1))
    assert counts.tolist() == np.histogram(values, 7, (0, 1))[0].tolist()

    table, images = psf.moffat(fwhm=2.0, beta=3.0, radius=3, phases=2), []
    for where in (device, "reference"):
        renderer = psf.Renderer(16, 16, table, method="atomic", precision="single", device=where)
        renderer.add(*[gk.asarray(values * 15, device=where)] * 3)
        images.append(np.asarray(renderer.image()))
    np.testing.assert_allclose(*images, rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    main()
