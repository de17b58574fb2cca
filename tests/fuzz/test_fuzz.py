"""Random programs give the interpreter's answers on every device.

`GK_FUZZ_SEEDS=1000:2000` runs those seeds in place of the usual few, as `make fuzz` does. A failure
prints its program.
"""

import os

import harness
import pytest
from compare import check

SEEDS = range(*map(int, os.environ.get("GK_FUZZ_SEEDS", "0:10").split(":")))


def cpu_devices():
    """Each driver as a user gets it, and the quickest under each schedule: tuned, plain and small.

    PoCL can take minutes over the GPU schedule's barriers in a random program's branches.
    """
    found = {name: d for name, d in harness.real_devices().items() if not d.is_gpu}
    if small := harness.small_devices().get("small-cpu"):
        quickest = next(d for d in found.values() if d.name == small.name)
        found["tuned-cpu"] = quickest._with_target(tuned_from=0)
        found["small-cpu"] = small
        if not quickest.name.startswith(("pthread-", "cpu-")):
            found["tuned-twin"] = quickest._with_target(schedule="gpu", tuned_from=0)
            found["plain-twin"] = quickest._with_target(schedule="gpu")
            found["small-twin"] = harness.small_devices()["small-twin"]
    return found


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    """Each GPU takes every program, and the CPUs' schedules and limits take turns."""
    gpus = {name: d for name, d in harness.all_devices().items() if d.is_gpu}
    cpus = cpu_devices()
    devices = {name: gpus[name] for name in harness.selected(gpus)}
    if names := harness.selected(cpus):
        name = names[seed % len(names)]
        devices[name] = cpus[name]
    if not devices:
        pytest.skip("there is only the oracle")
    check(seed, devices, fuse=seed % 5 != 0)
