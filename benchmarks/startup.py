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


def main(device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode compiled.
        env = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", PROCESS, device, str(HEAT)]
        runs = [subprocess.check_output(command, env=env, text=True).split() for _ in range(6)]
    numpy, package, opening, first = (
        statistics.median(map(float, column)) for column in zip(*runs[1:], strict=True)
    )
    heading("Step", "Milliseconds", "Against its target")
    cells("import numpy", numpy, "")
    cells("import gk, with NumPy", numpy + package, verdict((numpy + package) / numpy, 1.5))
    cells("open the device, which tests it with a kernel", opening, "")
    cells("load heat.gk and get a first result", first, verdict(first / 150, 1))


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "")
