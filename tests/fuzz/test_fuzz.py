"""Random programs give the interpreter's answers on every device.

`GK_FUZZ_SEEDS=1000:2000` runs those seeds in place of the usual few, as `make fuzz` does. A failure
prints its program.
"""

import os

import harness
import pytest
from compare import check

SEEDS = range(*map(int, os.environ.get("GK_FUZZ_SEEDS", "0:16").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    """Each GPU takes every program, and the CPUs' schedules and limits take turns."""
    devices = harness.all_devices()
    names = [name for name in harness.selected(devices) if name != "reference"]
    if not names:
        pytest.skip("there is only the oracle")
    cpus = [name for name in names if not devices[name].is_gpu]
    chosen = [name for name in names if name not in cpus]
    chosen += [cpus[seed % len(cpus)]] if cpus else []
    check(seed, {name: devices[name] for name in chosen}, fuse=seed % 7 != 0)
