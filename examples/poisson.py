"""Solves Poisson's equation by multigrid, and draws the solution and its error."""

import argparse
from pathlib import Path

import gk
import numpy as np
from PIL import Image

kernels = gk.load(Path(__file__).with_name("poisson.gk"), precision="double")


class Multigrid:
    """Solves laplacian(u) = rhs(x, y) on a square domain, with u = boundary(x, y) on its faces."""

    def __init__(self, domain, rhs, boundary, device=None):
        n = domain.shape[0]
        if domain.shape != (n, n) or domain.size[0] != domain.size[1] or n & (n - 1):
            raise ValueError("the domain must be square, with a power of 2 of cells along a side")
        grids = [domain.coarsen(level) for level in range(n.bit_length())]
        self.levels = [
            (
                gk.zeros(grid.shape, device=device),
                gk.zeros(grid.shape, device=device),
                grid.size[0] / grid.shape[0],
            )
            for grid in grids
        ]
        self.u, f, h = self.levels[0]
        (x0, y0), side = domain.origin, domain.size[0]
        x, y = centres(domain)
        f[...] = rhs(x[:, None], y)
        faces = [boundary(x0, y), boundary(x0 + side, y), boundary(x, y0), boundary(x, y0 + side)]
        kernels.impose(f, np.array(faces), h)

    def v_cycle(self, level=0):
        """Only launches kernels and never waits, so `gk.record` can record it."""
        u, f, h = self.levels[level]
        if level == len(self.levels) - 1:
            kernels.relax(u, f, h, 0)  # exact for one cell
            return
        e, r, _ = self.levels[level + 1]
        for colour in (0, 1, 0, 1):
            kernels.relax(u, f, h, colour)
        kernels.restrict(u, f, h, e, r)
        self.v_cycle(level + 1)
        kernels.correct(u, e)
        for colour in (0, 1, 0, 1):
            kernels.relax(u, f, h, colour)

    def solve(self, reduction=1e-10, most_cycles=30):
        """Cycles until the residual has shrunk by `reduction`. Returns the residuals so far."""
        residuals = [float(kernels.largest_residual(*self.levels[0]))]
        with gk.record(self.u.device) as cycle:
            self.v_cycle()
            residual = kernels.largest_residual(*self.levels[0])
        while not residuals[-1] <= reduction * residuals[0]:
            if len(residuals) > most_cycles:
                raise RuntimeError(f"the residual is {residuals[-1]} after {most_cycles} cycles")
            cycle.replay()
            residuals.append(float(residual))
        return residuals


def centres(domain):
    axes = zip(domain.origin, domain.size, domain.shape, strict=True)
    return [origin + size * (np.arange(n) + 0.5) / n for origin, size, n in axes]


def exact(x, y):
    return np.cos(3 * np.pi * x) * np.cos(3 * np.pi * y)


def problem(n, device=None):
    """The domain and solver for which `exact` is the solution."""
    domain = gk.Domain((-0.5, -0.5), (1, 1), (n, n))
    return domain, Multigrid(domain, lambda x, y: -18 * np.pi**2 * exact(x, y), exact, device)


def colour(field):
    """Blue through white to red, with x to the right and y up."""
    t = (field / abs(field).max()).T[::-1, :, None]
    end = np.where(t > 0, (178, 24, 43), (33, 102, 172))
    return (255 + abs(t) * (end - 255)).astype(np.uint8)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512, help="cells along a side")
    parser.add_argument("--device", help="such as cuda or opencl:cpu")
    parser.add_argument("--out", type=Path, default=Path("out/poisson.png"))
    args = parser.parse_args(argv)
    if args.size < 2 or args.size & (args.size - 1):
        parser.error("the size must be a power of 2, and at least 2")

    domain, solver = problem(args.size, args.device)
    # Rounding leaves a residual that grows with the square of the size.
    residuals = solver.solve(reduction=1e-10 * max(1, args.size / 512) ** 2)
    x, y = centres(domain)
    u = np.asarray(solver.u)
    error = u - exact(x[:, None], y)

    args.out.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.hstack([colour(u), colour(error)])).save(args.out)
    print(f"{len(residuals) - 1} V-cycles of {args.size} x {args.size} on {solver.u.device.name}")
    print("Residuals:", *(f"{residual:.1e}" for residual in residuals))
    print(f"The largest error is {abs(error).max():.5e}")
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
