"""The runner of long campaigns, and its shrinker."""

import json
import subprocess
import sys

import campaign
import harness
import pytest
from compare import driver
from reduce import reduce


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it limits processor time with a signal")
def test_a_campaign_outlives_its_worker_and_resumes(tmp_path):
    cpus = [harness.real_devices()[name] for name in harness.selected(harness.real_devices())]
    if harness.default_cpu() not in cpus:
        pytest.skip("it needs a CPU's driver")
    name, log = driver(harness.default_cpu()), tmp_path / "log"

    def run(*options):
        command = [sys.executable, campaign.__file__, "run", log, f"--drivers={name}", *options]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "0 agreed, 0 refused, 2 cut off" in run("--seeds=0:2", "--cpu-seconds=0.001")
    with log.open("a") as file:
        file.write('{"seed": 2, "dri')
    printed = run("--seeds=0:4", "--optimise")
    assert "2 agreed, 0 refused, 2 cut off, 0 crashed, 0 failed" in printed
    assert "2 with the driver's optimiser on" in printed


def test_only_values_count_as_compared(tmp_path, capsys):
    agreed = {"outcome": "agreed", "optimised": True, "variants": 1}
    records = [
        agreed | {"oracle": 3, "reported": 1},
        agreed | {"oracle": 1, "interpreter": 2, "optimised": False},
        agreed | {"interpreter": 2},
        agreed | {"reported": 5},
        {"outcome": "cut off"},
    ]
    log = tmp_path / "log"
    lines = [json.dumps({"seed": k, "driver": "d", **record}) for k, record in enumerate(records)]
    log.write_text("\n".join(lines))
    assert campaign.counts([log]) == 0
    assert capsys.readouterr().out.splitlines()[1:7] == [
        "  2 had values compared with the oracle, in 4 calls",
        "    1 with the driver's optimiser on",
        "    0 needed no device code",
        "  1 had values compared with the interpreter alone",
        "  1 only failed their checks, on both sides",
        "  1 were skipped: cut off, or not run",
    ]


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
