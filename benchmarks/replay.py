"""The Poisson example's V-cycle at 256 x 256: called kernel by kernel, and replayed."""

from __future__ import annotations

import argparse
import runpy
from pathlib import Path

import gk
import numpy as np
from timing import Timed, cells, heading, medians, verdict

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "poisson.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = gk.device(parser.parse_args().device)
    problem = runpy.run_path(str(EXAMPLE))["problem"]
    (_, called), (_, recorded) = problem(256, device), problem(256, device)
    with gk.record(device) as graph:
        recorded.v_cycle()

    # Compared after one cycle, as many would converge even if launches were lost.
    called.v_cycle()
    graph.replay()
    assert np.asarray(called.u).any()
    assert np.array_equal(np.asarray(called.u), np.asarray(recorded.u))
    with gk.profile() as profile:
        called.v_cycle()
    launches = sum(kernel.launches for kernel in profile.kernels.values())

    calls, replay = medians(
        Timed(called.v_cycle, device.synchronize), Timed(graph.replay, device.synchronize)
    )
    print(f"{device.name}; microseconds\n")
    heading("Job", "Launches", "Called", "Replayed", "Replayed / called")
    cells("V-cycle, 256^2", launches, calls, replay, verdict(replay / calls, 1 / 3))


if __name__ == "__main__":
    main()
