"""What a new process pays for a first result, with a warm cache: `python startup.py [DEVICE]`."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import cells, heading, verdict

HEAT = Path(__file__).parent.parent / "examples" / "heat.gk"
PROCESS = """
import sys, time
marks = [time.perf_counter()]
import numpy as np
marks.append(time.perf_counter())
import gk
marks.append(time.perf_counter())
device = gk.device(sys.argv[1] or None)
marks.append(time.perf_counter())
heat = gk.load(sys.argv[2], device=device)
u = np.eye(256, dtype=np.float32)
assert heat.step(u, u.copy(), heat.Params(1.0, 0.25, 1.0)) == 1
marks.append(time.perf_counter())
print(*(1e3 * (b - a) for a, b in zip(marks, marks[1:])))
"""
# Prints the processor time of a first call of the library, with the download of its result.
LIBRARY_CALL = """
import sys, time
import numpy as np
import gk
import gk.array_api as xp
data = np.random.default_rng(0).random(2**20, np.float32)
x = xp.asarray(data, device=gk.device(sys.argv[1] or None))
start = time.process_time()
result = np.asarray(xp.sort(x) if sys.argv[2] == "sort" else xp.fft.fft(x))
print(1e3 * (time.process_time() - start))
if sys.argv[2] == "sort":
    assert np.array_equal(result, np.sort(data))
else:
    assert np.allclose(result, np.fft.fft(data.astype(float)), rtol=1e-4, atol=1e-2)
"""


def medians(folder: str, code: str, *args: str) -> list[float]:
    """Of each figure that the code prints, over five processes after one that fills the caches."""
    # An installed package has its bytecode compiled.
    env = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", code, *args]
    runs = [subprocess.check_output(command, env=env, text=True).split() for _ in range(6)]
    return [statistics.median(map(float, column)) for column in zip(*runs[1:], strict=True)]


def main(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        numpy, package, opening, first = medians(folder, PROCESS, device, str(HEAT))
        calls = {name: medians(folder, LIBRARY_CALL, device, name) for name in ("sort", "fft")}
    heading("Step", "Milliseconds", "Against its target")
    cells("import numpy", numpy, "")
    cells("import gk, with NumPy", numpy + package, verdict((numpy + package) / numpy, 1.5))
    cells("open the device, which tests it with a kernel", opening, "")
    cells("load heat.gk and get a first result", first, verdict(first / 150, 1))
    for name, (taken,) in calls.items():
        cells(f"a first {name} of 2^20 f32, in processor time", taken, verdict(taken / 150, 1))


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "")
