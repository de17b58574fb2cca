"""Finds the steady flow in a lid-driven cavity, and draws its speed and streamlines."""

import argparse
import math
from pathlib import Path

import gk
import numpy as np
from gk.stdlib.grid import sample
from PIL import Image

kernels = gk.load(Path(__file__).with_name("cavity.gk"), precision="double")


def solve(cells, reynolds, device=None, tolerance=1e-4, longest=500.0):
    """Steps until the vorticity settles. Returns psi, u and v on the nodes, and the step count."""
    h = 1 / cells
    # An explicit step is limited by diffusion, and by advection with central differences.
    dt = min(0.2 * h * h * reynolds, 2 / reynolds)
    flow = kernels.Flow(viscosity=1 / reynolds, h=h, dt=dt)
    psi, w, other = (gk.zeros((cells + 1, cells + 1), device=device) for _ in range(3))
    with gk.record(psi.device) as two_steps:
        kernels.step(psi, w, other, flow)
        rate = kernels.step(psi, other, w, flow)

    for steps in range(200, int(longest / dt) + 200, 200):
        two_steps.replay(times=100)
        if float(rate) < tolerance:
            return psi, *kernels.velocities(psi, h), steps
        if not math.isfinite(float(rate)):
            break
    raise RuntimeError(f"the flow does not settle at Re {reynolds:g}; try a finer grid")


def picture(psi, u, v, pixels=640):
    """Speed from dark blue to yellow, under white streamlines."""
    n = psi.shape[0]
    h = 1 / (n - 1)
    nodes = gk.Domain((-h / 2, -h / 2), (1 + h, 1 + h), (n, n))  # a cell around each node
    psi, u, v = (
        np.asarray(sample(field, nodes, (0, 0), (1, 1), (pixels, pixels), method="linear")).T[::-1]
        for field in (psi, u, v)
    )
    speed = np.sqrt(np.hypot(u, v))
    ramp = [(15, 40, 50, 250), (15, 80, 170, 230), (50, 150, 140, 60)]
    rgb = np.stack([np.interp(speed, (0, 0.35, 0.65, 1), channel) for channel in ramp], axis=-1)
    levels = [*np.linspace(-0.115, -0.01, 8), -3e-3, -3e-4, 1e-7, 1e-6, 5e-6, 1e-4, 5e-4, 1.5e-3]
    band = np.digitize(psi, levels)
    rgb[1:, 1:][(band[1:, 1:] != band[:-1, 1:]) | (band[1:, 1:] != band[1:, :-1])] = 255
    return Image.fromarray(rgb.astype(np.uint8))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=128, help="cells along a side")
    parser.add_argument("--reynolds", type=float, default=100)
    parser.add_argument("--device", help="such as cuda or opencl:cpu")
    parser.add_argument("--out", type=Path, default=Path("out/cavity.png"))
    args = parser.parse_args(argv)
    if args.size < 4 or not 0 < args.reynolds < math.inf:
        parser.error("the size must be at least 4, and the Reynolds number positive")

    psi, u, v, steps = solve(args.size, args.reynolds, args.device)

    args.out.parent.mkdir(parents=True, exist_ok=True)
    picture(psi, u, v).save(args.out)
    print(f"{steps} steps of {args.size} x {args.size} on {psi.device.name}")
    print(f"The lowest u on the centre line is {np.asarray(u[args.size // 2]).min():.4f}")
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
