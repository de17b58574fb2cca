"""A time loop's gradient keeps its bits under any `memory_limit`, and keeps to the limit."""

import gk
import numpy as np
import pytest
from harness import ROOT

KERNELS = ROOT / "benchmarks" / "derivatives" / "kernels.gk"


def _arguments(n, steps):
    rng = np.random.default_rng(0)
    shapes = (n, n), (n, n), (steps, n)
    return [rng.uniform(0.1, 0.2, shape).astype(np.float32) for shape in shapes]


def _check_bits(device, steps):
    wave, args = gk.load(KERNELS, device=device).wave, _arguments(8, steps)
    wanted = gk.grad(wave, ("speed", "start"))(*args)
    for grids in (5, 9, 30):  # the first leaves one checkpoint, and a tape of one turn
        found = gk.grad(wave, ("speed", "start"), memory_limit=grids * args[0].nbytes)(*args)
        assert [each.tobytes() for each in found] == [each.tobytes() for each in wanted]
    with pytest.raises(ValueError, match=r"kernels\.gk:8: `memory_limit` leaves this loop 1000 "):
        gk.grad(wave, ("speed", "start"), memory_limit=1000)(*args)


def test_the_same_bits_on_the_interpreter():
    _check_bits("reference", 23)


@pytest.mark.slow
def test_the_same_bits_on_a_device(real_device):
    _check_bits(real_device, 75)


@pytest.mark.slow
def test_a_long_run_keeps_to_its_limit(real_device):
    wave, args = gk.load(KERNELS, device=real_device).wave, _arguments(64, 2500)
    limit, grid = 200 * args[0].nbytes, args[0].nbytes
    report = gk.grad(wave, "speed", memory_limit=limit).explain(*args)
    assert report.temporary_bytes <= limit + 6 * grid  # the kernel's own arrays, and their adjoints
    found = gk.grad(wave, "speed", memory_limit=limit)(*args)
    assert found.tobytes() == gk.grad(wave, "speed")(*args).tobytes()
