"""The runner of long campaigns, and its shrinker."""

import subprocess
import sys

import campaign
import harness
import pytest
from compare import driver
from reduce import reduce


@pytest.mark.skipif(sys.platform == "win32", reason="it limits processor time with a signal")
def test_a_campaign_outlives_its_worker_and_resumes(tmp_path):
    cpus = [harness.real_devices()[name] for name in harness.selected(harness.real_devices())]
    if harness._quickest_cpu() not in cpus:
        pytest.skip("it needs a CPU's driver")
    name, log = driver(harness._quickest_cpu()), tmp_path / "log"

    def run(*options):
        command = [sys.executable, campaign.__file__, "run", log, f"--drivers={name}", *options]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "0 agreed, 0 refused, 2 cut off" in run("--seeds=0:2", "--cpu-seconds=0.001")
    with log.open("a") as file:
        file.write('{"seed": 2, "dri')
    assert "2 agreed, 0 refused, 2 cut off, 0 crashed, 0 failed" in run("--seeds=0:4")


def test_the_shrinker_keeps_only_what_fails():
    source = """\
const A = 1

kernel run(x: mut f32[n]):
    y = 2
    for i in parallel(n):
        if i > y:
            x[i] = max(x[i] * 3, sqrt(y + 4)) + 5
"""
    shrunk = reduce(source, lambda text: "kernel" in text and "sqrt(" in text)
    assert (
        shrunk.replace("(", "").replace(")", "") == "kernel runx: mut f32[n]:\n    x[i] = sqrt1\n"
    )
