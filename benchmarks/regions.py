"""What a one-point region of a large grid costs, beside a launch over a tiny one."""

from __future__ import annotations

import argparse
import itertools

import gk
import numpy as np
from timing import Timed, cells, heading, medians

SOURCE = """
kernel bump(u: mut f32[n, m]):
    for i, j in parallel(n, m):
        u[i, j] += 1

kernel total(u: f32[n, m]) -> f32:
    return sum(u)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", type=int, default=16384, help="cells along a side")
    args = parser.parse_args()
    device, n, module = gk.device(args.device), args.size, gk.compile(SOURCE)
    bump = module.bump
    tiny, grid = (gk.zeros((side, side), np.float32, device=device) for side in (8, n))
    points = np.random.default_rng(0).integers(0, n, (1000, 2)).tolist()
    moving, fixed = itertools.cycle(map(tuple, points)), (n // 3, n // 2)

    small, same, new = medians(
        Timed(lambda: bump(tiny), device.synchronize),
        Timed(lambda: bump(grid, region=fixed), device.synchronize),
        Timed(lambda: bump(grid, region=next(moving)), device.synchronize),
        calls=len(points),
    )
    calls = float(tiny[0, 0])
    assert float(grid[fixed]) >= calls > 0
    assert float(module.total(grid)) == 2 * calls
    (whole,) = medians(Timed(lambda: bump(grid), device.synchronize), calls=5)

    print(f"{device.name}; microseconds\n")
    heading("Job", "Time", "Time / small launch")
    for job, time in [
        ("all of 8^2", small),
        (f"the same point of {n}^2", same),
        (f"a new point of {n}^2 at each call", new),
        (f"all of {n}^2", whole),
    ]:
        cells(job, time, f"{time / small:.2f}")


if __name__ == "__main__":
    main()
